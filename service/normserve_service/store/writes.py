"""Write operations on the store."""

import re
from itertools import pairwise

from normserve.errors import Conflict, InvalidInput
from normserve.refs import MAX_VERSION, Ref
from normserve.utils.messages import format_values
from normserve_service.store.database import Query, insert_content, prepare_deletion
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.records import NewVersion, Version, make_timestamp
from normserve_service.store.replies import ReplyTable

MAX_COMMENT_LENGTH = 1024
# NUL and surrogates, which the databases cannot store as text.
UNSTORABLE_CHARACTERS = re.compile("[\0\ud800-\udfff]")


def check_comment(comment: str | None) -> None:
    if comment and (len(comment) > MAX_COMMENT_LENGTH or UNSTORABLE_CHARACTERS.search(comment)):
        raise InvalidInput(
            f"comment must be text of up to {MAX_COMMENT_LENGTH} characters, without NUL."
        )


class WriteTransaction(ReadTransaction):
    """Modifies the store in one atomic transaction, which excludes other writers."""

    def __init__(self, query: Query, actor: str | None = None) -> None:
        super().__init__(query)
        self.actor = actor

    def add_version(self, name: str, new_version: NewVersion) -> Version:
        self._query(
            "INSERT INTO names (name, last_version) VALUES (?, 1)"
            " ON CONFLICT (name) DO UPDATE SET last_version = names.last_version + 1",
            name,
        )
        self._mark_changed(name)
        [(version,)] = self._query("SELECT last_version FROM names WHERE name = ?", name)
        row = (
            name,
            version,
            new_version.kind,
            new_version.digest,
            new_version.checksum,
            make_timestamp(),
        )
        insert_content(self._query, "versions", *row, content=new_version.blob)
        for key, value in new_version.labels.items():
            self._query("INSERT INTO labels VALUES (?, ?, ?, ?)", name, version, key, value)
        if self.actor:
            self._query("INSERT INTO version_actors VALUES (?, ?, ?)", name, version, self.actor)
        return self.get_version(Ref(name, version))

    def set_alias(
        self,
        name: str,
        alias: str,
        version: int,
        expected_version: int | None = None,
        comment: str | None = None,
    ) -> None:
        """Point `alias` at `version`. An `expected_version` of 0 means that it must not exist."""
        self.resolve_ref(Ref(name, version))
        self._move_alias(name, alias, version, expected_version, comment)

    def roll_back_alias(
        self, name: str, alias: str, expected_version: int | None = None, comment: str | None = None
    ) -> int:
        """Point `alias` at the result of `find_rollback_target`, and return that version."""
        self._check_expected_version(name, alias, expected_version)
        target = self.find_rollback_target(name, alias)
        self._move_alias(name, alias, target, expected_version, comment, is_rollback=True)
        return target

    def delete_alias(
        self, name: str, alias: str, expected_version: int | None = None, comment: str | None = None
    ) -> None:
        self.resolve_ref(Ref(name, alias=alias))
        # This must succeed on a full disk too, since an alias prevents deleting its version.
        prepare_deletion(self._query)
        self._move_alias(name, alias, None, expected_version, comment)

    def delete(self, name: str, version: int | None) -> None:
        """Delete one `version` of `name`, or all versions if it is None."""
        self.resolve_ref(Ref(name, version))
        blocking_aliases = [
            alias for alias, target in self.get_aliases(name).items() if version in (None, target)
        ]
        if blocking_aliases:
            description = repr(name) if version is None else f"version {version} of {name!r}"
            raise Conflict(
                f"Aliases still point at {description}: {format_values(blocking_aliases)}. "
                "Move or delete them first."
            )
        first, last = (1, MAX_VERSION) if version is None else (version, version)
        self._delete_range(name, first, last)

    def delete_older_versions(self, name: str, kept_versions: list[int]) -> None:
        """Delete the versions before and between `kept_versions`, which includes aliased ones."""
        for before, after in pairwise([0, *sorted(kept_versions)]):
            if after - before > 1:
                self._delete_range(name, before + 1, after - 1)

    def _delete_range(self, name: str, first: int, last: int) -> None:
        condition = "name = ? AND version BETWEEN ? AND ?"
        values = (name, first, last)
        prepare_deletion(self._query)
        self._mark_changed(name)
        ReplyTable(self._query).delete_for_versions(condition, *values)
        # A committed fit stores the reply to its commit. An open fit has no version yet.
        for table in ("fits", "versions"):
            self._query(f"DELETE FROM {table} WHERE {condition}", *values)
        if self.get_latest_version(name) is None:
            self.drift_policies.delete(name)

    def _mark_changed(self, name: str) -> None:
        """Include `name` in the `RefChanges` since any earlier revision."""
        sql = "UPDATE names SET changed_at = (SELECT number FROM revision) WHERE name = ?"
        self._query(sql, name)

    def _check_expected_version(
        self, name: str, alias: str, expected_version: int | None
    ) -> int | None:
        current = self.get_alias_target(name, alias)
        if expected_version is not None and expected_version != (current or 0):
            state = f"points at version {current}" if current else "does not exist"
            raise Conflict(
                f"expected_version is {expected_version}, but the alias {alias!r} {state}."
            )
        return current

    def _move_alias(
        self,
        name: str,
        alias: str,
        version: int | None,
        expected_version: int | None,
        comment: str | None,
        *,
        is_rollback: bool = False,
    ) -> None:
        """Point `alias` at `version` (None deletes it), and record the move if it is a change."""
        check_comment(comment)
        if (previous := self._check_expected_version(name, alias, expected_version)) == version:
            return
        self._mark_changed(name)
        self._query("DELETE FROM aliases WHERE name = ? AND alias = ?", name, alias)
        if version is not None:
            self._query("INSERT INTO aliases VALUES (?, ?, ?)", name, alias, version)
        move_key = name, alias, self.get_revision_number()
        sql = "INSERT INTO alias_moves VALUES (?, ?, ?, ?, ?, ?)"
        self._query(sql, *move_key, version, previous, make_timestamp())
        sql = "INSERT INTO move_notes VALUES (?, ?, ?, ?, ?, ?)"
        self._query(sql, *move_key, self.actor, comment or None, int(is_rollback))
