"""Read queries on the store."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from normserve.errors import Conflict, NotFound
from normserve.refs import Ref
from normserve.utils.messages import format_values
from normserve_service.store.database import Query, read_content
from normserve_service.store.drift_tables import DriftPolicyTable, DriftTimelineTable
from normserve_service.store.open_fits import OpenFitTable
from normserve_service.store.records import AliasMove, Version, VersionKey
from normserve_service.store.revisions import RefChanges, Revision, read_ref_changes, read_revision
from normserve_service.store.sessions import EndedSessionTable

# The page size once `is_visible` has filtered out some names.
_NAME_SCAN_BATCH_SIZE = 2000
_LABEL_CONDITION = (
    " AND EXISTS (SELECT 1 FROM labels l"
    " WHERE l.name = v.name AND l.version = v.version AND l.key = ? AND l.value = ?)"
)


class ReadTransaction:
    """Runs queries in one transaction, so that all results come from one snapshot."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self.fits = OpenFitTable(query)
        self.drift = DriftTimelineTable(query)
        self.drift_policies = DriftPolicyTable(query)
        self.ended_sessions = EndedSessionTable(query)

    def get_revision_number(self) -> int:
        """Return the store's revision number, which increases with every `Store.write`."""
        return self.get_revision().number

    def get_revision(self) -> Revision:
        """Return the revision and the lease durations, in one query."""
        return read_revision(self._query)

    def read_ref_changes(self, since: int) -> RefChanges:
        """Return the refs of the names that changed after the revision `since`, in one query."""
        return read_ref_changes(self._query, since)

    def resolve_ref(self, ref: Ref) -> int:
        """Return the version number of `ref`, or raise `NotFound`."""
        return self.get_version_key(ref).version

    def get_latest_version(self, name: str) -> int | None:
        [(version,)] = self._query("SELECT MAX(version) FROM versions WHERE name = ?", name)
        return None if version is None else int(version)

    def get_alias_target(self, name: str, alias: str) -> int | None:
        rows = self._query("SELECT version FROM aliases WHERE name = ? AND alias = ?", name, alias)
        return rows[0][0] if rows else None

    def get_aliases(self, name: str) -> dict[str, int]:
        sql = "SELECT alias, version FROM aliases WHERE name = ? ORDER BY alias"
        return dict(self._query(sql, name))

    def list_aliases_with_history(self, name: str) -> list[str]:
        """Return every alias that `name` has had, including the deleted ones."""
        sql = "SELECT DISTINCT alias FROM alias_moves WHERE name = ? ORDER BY alias"
        return [alias for (alias,) in self._query(sql, name)]

    def get_version(self, ref: Ref) -> Version:
        return self._read_version_record(ref.name, self.resolve_ref(ref))

    def get_version_key(self, ref: Ref) -> VersionKey:
        """Return the version key of `ref` in one query, or raise `NotFound`."""
        sql = "SELECT name, version, checksum FROM versions WHERE name = ?"
        if ref.alias is not None:
            target_sql = "SELECT version FROM aliases WHERE name = ? AND alias = ?"
            rows = self._query(f"{sql} AND version = ({target_sql})", ref.name, ref.name, ref.alias)
        elif ref.version is not None:
            rows = self._query(f"{sql} AND version = ?", ref.name, ref.version)
        else:
            rows = self._query(f"{sql} ORDER BY version DESC LIMIT 1", ref.name)
        if not rows:
            raise NotFound(self._describe_missing_ref(ref))
        return VersionKey(*rows[0])

    def read_blob(self, ref: Ref) -> bytes:
        condition = "name = ? AND version = ?"
        return read_content(self._query, "versions", condition, ref.name, self.resolve_ref(ref))

    def list_normalizers(
        self,
        *,
        after: str,
        limit: int,
        labels: Mapping[str, str],
        is_visible: Callable[[str], bool] = lambda _: True,
    ) -> list[Version]:
        """Return the newest version with `labels` of each visible name, sorted by name."""
        sql = (
            "SELECT name, MAX(version) FROM versions v WHERE name > ?"
            f"{_LABEL_CONDITION * len(labels)}"
            " GROUP BY name ORDER BY name LIMIT ?"
        )
        visible_rows: list[tuple[str, int]] = []
        batch_size = limit
        while True:
            rows = self._query(sql, after, *chain(*labels.items()), batch_size)
            visible_rows += [row for row in rows if is_visible(row[0])]
            if len(visible_rows) >= limit or len(rows) < batch_size:
                return [
                    self._read_version_record(name, version)
                    for name, version in visible_rows[:limit]
                ]
            after = rows[-1][0]
            batch_size = max(limit, _NAME_SCAN_BATCH_SIZE)

    def list_names(self) -> list[str]:
        return [name for (name,) in self._query("SELECT DISTINCT name FROM versions ORDER BY name")]

    def list_versions(
        self, name: str, *, after: int, limit: int, labels: Mapping[str, str]
    ) -> list[Version]:
        """Return the versions of `name` that have all `labels`, oldest first."""
        self.resolve_ref(Ref(name))
        where = f"name = ? AND version > ?{_LABEL_CONDITION * len(labels)}"
        sql = f"SELECT version FROM versions v WHERE {where} ORDER BY version LIMIT ?"
        rows = self._query(sql, name, after, *chain(*labels.items()), limit)
        return [self._read_version_record(name, version) for (version,) in rows]

    def list_version_numbers(self, name: str) -> list[int]:
        """Return the version numbers of `name`, oldest first."""
        self.resolve_ref(Ref(name))
        sql = "SELECT version FROM versions WHERE name = ? ORDER BY version"
        return [number for (number,) in self._query(sql, name)]

    def list_alias_moves(self, name: str, alias: str) -> list[AliasMove]:
        """Return the moves of `alias`, oldest first, even if it has been deleted."""
        if not (moves := self._select_moves("AND alias = ? ORDER BY revision", name, alias)):
            raise NotFound(self._describe_missing_ref(Ref(name, alias=alias)))
        return [move for _, move in moves]

    def list_recent_moves(self, name: str, *, skip: int, limit: int) -> list[tuple[str, AliasMove]]:
        """Return (alias, move) pairs for all aliases of `name`, newest first."""
        return self._select_moves(
            "ORDER BY revision DESC, alias LIMIT ? OFFSET ?", name, limit, skip
        )

    def find_rollback_target(self, name: str, alias: str) -> int:
        """Return the version that a rollback of `alias` would restore, or raise `Conflict`.

        A rollback undoes the last move that is not yet undone, so repeated rollbacks go further
        back.
        """
        undo_stack: list[int | None] = []
        for move in self.list_alias_moves(name, alias):
            if move.rollback:
                undo_stack.pop()
            else:
                undo_stack.append(move.previous_version)
        if not undo_stack or (target := undo_stack[-1]) is None:
            raise Conflict(f"{name}@{alias} has no earlier version to go back to.")
        if not self._query("SELECT 1 FROM versions WHERE name = ? AND version = ?", name, target):
            raise Conflict(
                f"{name}@{alias} would go back to version {target}, but that has been deleted. "
                "Point the alias at another version instead."
            )
        return target

    def _select_moves(self, clauses: str, *values: object) -> list[tuple[str, AliasMove]]:
        sql = (
            "SELECT alias, is_rollback, version, previous_version, moved_at, actor, comment"
            " FROM alias_moves LEFT JOIN move_notes USING (name, alias, revision)"
            f" WHERE name = ? {clauses}"
        )
        return [
            (alias, replace(AliasMove(*row), rollback=bool(is_rollback)))
            for alias, is_rollback, *row in self._query(sql, *values)
        ]

    def _read_version_record(self, name: str, version: int) -> Version:
        def select(columns_and_tables: str, order: str = "") -> list[Any]:
            sql = f"SELECT {columns_and_tables} WHERE name = ? AND version = ? {order}"
            return self._query(sql, name, version)

        [row] = select(
            "kind, digest, checksum, created_at, actor"
            " FROM versions LEFT JOIN version_actors USING (name, version)"
        )
        kind, digest, checksum, created_at, actor = row
        aliases = [alias for (alias,) in select("alias FROM aliases", "ORDER BY alias")]
        labels = dict(select("key, value FROM labels", "ORDER BY key"))
        return Version(name, version, kind, digest, checksum, created_at, aliases, labels, actor)

    def _describe_missing_ref(self, ref: Ref) -> str:
        latest = self.get_latest_version(ref.name)
        if latest is None:
            return f"There is no normalizer {ref.name!r}. GET /v1/normalizers lists all names."
        if ref.alias is None:
            return f"{ref.name!r} has no version {ref.version}. Its latest is {latest}."
        alias_list = format_values(self.get_aliases(ref.name)) or "none"
        return (
            f"{ref.name!r} has no alias {ref.alias!r}. Its aliases: {alias_list}. "
            f"To name a version, give only its number, as in {ref.name}@{latest}."
        )
