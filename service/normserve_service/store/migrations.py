"""The schema as numbered migrations. A released migration never changes."""

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import chain

import numpy as np

from normserve.drift.aggregates import InputAggregate
from normserve.drift.timeline import Timeline
from normserve.errors import UnsupportedFormat
from normserve_service.store.database import Database, Query

_BUCKET_CONDITION = "name = ? AND version = ? AND member = ? AND width = ? AND start = ?"
# A row of schema 3 or 4 has two float64 totals, the float64 moments, and then the uint32 counts.
_TOTALS_BYTES, _MOMENTS_BYTES, _COUNTS_PER_FEATURE = 16, 56, 130


def migrate_drift_rows(query: Query) -> None:
    """Convert the `drift` rows of schemas 3 to 5, and merge them into `drift_timelines`."""
    for *key, expires in query("SELECT name, version, member, width, start, expires FROM drift"):
        [(content,)] = query(f"SELECT content FROM drift WHERE {_BUCKET_CONDITION}", *key)
        newer_rows = query(f"SELECT content FROM drift_timelines WHERE {_BUCKET_CONDITION}", *key)
        # A corrupt row is unusable anyway, and must not prevent the store from opening.
        with suppress(zlib.error, ValueError):
            timelines = [_parse_drift_row(bytes(content), start_time=key[-1])]
            timelines += [Timeline.loads(bytes(newer)) for (newer,) in newer_rows]
            query(
                "INSERT INTO drift_timelines VALUES (?, ?, ?, ?, ?, ?, ?)"
                " ON CONFLICT (name, version, member, width, start)"
                " DO UPDATE SET content = excluded.content",
                *key,
                expires,
                Timeline.merge_all(timelines).dumps(),
            )


def _parse_drift_row(content: bytes, start_time: int) -> Timeline:
    """Parse a timeline of schema 5, or older aggregates, which lack times and `at_ends`."""
    if content.startswith(b"NST1"):
        return Timeline.loads(content)
    packed = zlib.decompress(content)
    feature_count = (len(packed) - _TOTALS_BYTES) // (_MOMENTS_BYTES + 4 * _COUNTS_PER_FEATURE)
    counts_offset = _TOTALS_BYTES + _MOMENTS_BYTES * feature_count
    counts = np.frombuffer(packed, "<u4", offset=counts_offset).reshape(feature_count, -1)
    padded = packed[:counts_offset] + np.pad(counts, [(0, 0), (0, 2)]).tobytes()
    return Timeline.from_aggregate(start_time, InputAggregate.from_bytes(padded, feature_count))


# Each migration is a sequence of SQL statements and of functions that convert rows.
MIGRATIONS: tuple[tuple[str | Callable[[Query], None], ...], ...] = (
    (
        # Increases with every write, so that one small query validates a reader's cache.
        "CREATE TABLE revision (number BIGINT NOT NULL)",
        "INSERT INTO revision VALUES (0)",
        # Outlives a name's versions, so that version numbers are never reused.
        "CREATE TABLE names (name {text} PRIMARY KEY, last_version BIGINT NOT NULL)",
        """CREATE TABLE versions (
            name {text} NOT NULL REFERENCES names,
            version BIGINT NOT NULL,
            kind {text} NOT NULL,
            digest {text} NOT NULL,
            checksum {text} NOT NULL,
            created_at {text} NOT NULL,
            content {bytes} NOT NULL,
            PRIMARY KEY (name, version)
        )""",
        """CREATE TABLE labels (
            name {text} NOT NULL,
            version BIGINT NOT NULL,
            key {text} NOT NULL,
            value {text} NOT NULL,
            PRIMARY KEY (name, version, key),
            FOREIGN KEY (name, version) REFERENCES versions ON DELETE CASCADE
        )""",
        """CREATE TABLE aliases (
            name {text} NOT NULL,
            alias {text} NOT NULL,
            version BIGINT NOT NULL,
            PRIMARY KEY (name, alias),
            FOREIGN KEY (name, version) REFERENCES versions
        )""",
        """CREATE TABLE alias_moves (
            name {text} NOT NULL,
            alias {text} NOT NULL,
            revision BIGINT NOT NULL,
            version BIGINT,
            previous_version BIGINT,
            moved_at {text} NOT NULL,
            PRIMARY KEY (name, alias, revision)
        )""",
        """CREATE TABLE replies (
            key {text} PRIMARY KEY,
            fingerprint {text} NOT NULL,
            created_at {text} NOT NULL,
            status INTEGER NOT NULL,
            body {bytes} NOT NULL
        )""",
        "CREATE INDEX replies_by_age ON replies (created_at)",
    ),
    (
        """CREATE TABLE fits (
            id {text} PRIMARY KEY,
            name {text} NOT NULL,
            spec {text} NOT NULL,
            labels {text} NOT NULL,
            expires_at {text} NOT NULL,
            version BIGINT,
            status INTEGER,
            body {bytes}
        )""",
        "CREATE INDEX fits_by_expiry ON fits (expires_at)",
        """CREATE TABLE fit_parts (
            id {text} NOT NULL REFERENCES fits ON DELETE CASCADE,
            number INTEGER NOT NULL,
            checksum {text} NOT NULL,
            content {bytes},
            PRIMARY KEY (id, number)
        )""",
    ),
    (
        """CREATE TABLE drift (
            name {text} NOT NULL,
            version BIGINT NOT NULL,
            member {text} NOT NULL,
            width BIGINT NOT NULL,
            start BIGINT NOT NULL,
            expires BIGINT NOT NULL,
            content {bytes} NOT NULL,
            PRIMARY KEY (name, version, member, width, start),
            FOREIGN KEY (name, version) REFERENCES versions ON DELETE CASCADE
        )""",
        "CREATE INDEX drift_by_expiry ON drift (expires)",
        "CREATE INDEX drift_by_time ON drift (width, start, name, version)",
    ),
    (
        # PostgreSQL refuses to update a published table that has no key.
        "ALTER TABLE revision ADD COLUMN id INTEGER NOT NULL DEFAULT 1 {added_key}",
        # The lease duration, and the time that a write waits for leases to expire.
        "ALTER TABLE revision ADD COLUMN lease_ms INTEGER NOT NULL DEFAULT 40",
        "ALTER TABLE revision ADD COLUMN wait_ms INTEGER NOT NULL DEFAULT 40",
        "ALTER TABLE revision ADD COLUMN lease_set_at BIGINT NOT NULL DEFAULT 0",
        """ALTER TABLE revision ADD COLUMN waited_number BIGINT NOT NULL DEFAULT 0
            CONSTRAINT upgrade_normserve_to_write_under_a_longer_lease
            CHECK (wait_ms <= 40 OR waited_number = number)""",
        """CREATE TABLE reply_versions (
            key {text} PRIMARY KEY REFERENCES replies ON DELETE CASCADE,
            name {text} NOT NULL,
            version BIGINT NOT NULL
        )""",
        "CREATE INDEX reply_versions_by_name ON reply_versions (name, version)",
    ),
    (
        """CREATE TABLE version_actors (
            name {text} NOT NULL,
            version BIGINT NOT NULL,
            actor {text} NOT NULL,
            PRIMARY KEY (name, version),
            FOREIGN KEY (name, version) REFERENCES versions ON DELETE CASCADE
        )""",
        """CREATE TABLE move_notes (
            name {text} NOT NULL,
            alias {text} NOT NULL,
            revision BIGINT NOT NULL,
            actor {text},
            comment {text},
            is_rollback INTEGER NOT NULL,
            PRIMARY KEY (name, alias, revision),
            FOREIGN KEY (name, alias, revision) REFERENCES alias_moves ON DELETE CASCADE
        )""",
        "CREATE TABLE ended_sessions (id {text} PRIMARY KEY, expires BIGINT NOT NULL)",
        """CREATE TABLE drift_policies (
            name {text} PRIMARY KEY REFERENCES names,
            policy {text} NOT NULL
        )""",
    ),
    (
        """CREATE TABLE drift_timelines (
            name {text} NOT NULL,
            version BIGINT NOT NULL,
            member {text} NOT NULL,
            width BIGINT NOT NULL,
            start BIGINT NOT NULL,
            expires BIGINT NOT NULL,
            content {bytes} NOT NULL,
            PRIMARY KEY (name, version, member, width, start),
            FOREIGN KEY (name, version) REFERENCES versions ON DELETE CASCADE
        )""",
        "CREATE INDEX drift_timelines_by_expiry ON drift_timelines (expires)",
        "CREATE INDEX drift_timelines_by_time ON drift_timelines (width, start, name, version)",
    ),
    (
        migrate_drift_rows,
        "DROP TABLE drift",
        "ALTER TABLE revision DROP COLUMN waited_number",
        # The revision of the last write that changed a name's versions or aliases.
        "ALTER TABLE names ADD COLUMN changed_at BIGINT NOT NULL DEFAULT 0",
        "CREATE INDEX names_by_change ON names (changed_at)",
    ),
)
_INITIAL_TABLES = frozenset(
    ("migrations", "revision", "names", "versions", "labels", "aliases", "alias_moves", "replies")
)
_STATEMENTS = " ".join(statement for statement in chain(*MIGRATIONS) if isinstance(statement, str))
_ALL_TABLES = _INITIAL_TABLES.union(re.findall(r"CREATE TABLE (\w+)", _STATEMENTS))


def read_schema_version(database: Database, query: Query) -> int:
    """Return the number of applied migrations. Raise `UnsupportedFormat` for a newer schema."""
    tables = {name for (name,) in query(database.list_tables_sql)}
    if not tables >= _INITIAL_TABLES:
        if conflicting_tables := sorted(tables & _ALL_TABLES):
            raise _build_foreign_tables_error(query, conflicting_tables)
        return 0
    schema_version: int = query("SELECT COALESCE(MAX(number), 0) FROM migrations")[0][0]
    if schema_version > len(MIGRATIONS):
        raise UnsupportedFormat(
            f"The store has schema {schema_version}, but this release supports only up to "
            f"{len(MIGRATIONS)}. Upgrade normserve."
        )
    return schema_version


def migrate(database: Database, target_version: int = len(MIGRATIONS)) -> None:
    """Migrate to `target_version` in one transaction, so that concurrent calls are safe."""
    # Check in a read transaction first: a write can modify a SQLite file with a newer schema.
    with database.begin_read() as query:
        if read_schema_version(database, query) >= target_version:
            return
    with database.begin_write() as query:
        if not (schema_version := read_schema_version(database, query)):
            query("CREATE TABLE migrations (number INTEGER PRIMARY KEY)")
        for number, statements in enumerate(
            MIGRATIONS[schema_version:target_version], start=schema_version + 1
        ):
            for statement in statements:
                if isinstance(statement, str):
                    query(statement.format_map({"added_key": "", **database.column_types}))
                else:
                    statement(query)
            query("INSERT INTO migrations VALUES (?)", number)


def _build_foreign_tables_error(query: Query, conflicting_tables: list[str]) -> UnsupportedFormat:
    upgrade_hint = ""
    with suppress(Exception):  # Another application's table may have any columns and any owner.
        [(number,)] = query("SELECT MAX(number) FROM migrations")
        if number > len(MIGRATIONS):
            upgrade_hint = f" If it is a store of schema {number} instead, upgrade normserve."
    return UnsupportedFormat(
        "The database has no complete store, but has tables with names that normserve uses: "
        f"{', '.join(conflicting_tables)}. They seem to be another application's. "
        "Use a separate database, or in PostgreSQL a separate schema, with "
        "options=-csearch_path%3DSCHEMA in the URL." + upgrade_hint
    )
