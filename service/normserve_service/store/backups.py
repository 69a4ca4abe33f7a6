"""Backup and restore. A backup is itself a SQLite store, so migrations keep old ones readable."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from normserve.errors import Conflict, DamagedBlob, NotFound
from normserve.utils.files import sync_directory
from normserve_service.store import open_database
from normserve_service.store.database import Database, Query
from normserve_service.store.migrations import migrate, read_schema_version
from normserve_service.store.revisions import advance_revision, read_revision
from normserve_service.store.sqlite import SQLite

# Maps each table to its primary key (its leading columns), in foreign key dependency order.
TABLES = {
    "names": ("name",),
    "versions": ("name", "version"),
    "labels": ("name", "version", "key"),
    "aliases": ("name", "alias"),
    "alias_moves": ("name", "alias", "revision"),
    "version_actors": ("name", "version"),
    "move_notes": ("name", "alias", "revision"),
    "ended_sessions": ("id",),
    # Exists only in stores before schema 7.
    "drift": ("name", "version", "member", "width", "start"),
    "drift_timelines": ("name", "version", "member", "width", "start"),
    "drift_policies": ("name",),
    "replies": ("key",),
    "reply_versions": ("key",),
    "fits": ("id",),
    "fit_parts": ("id", "number"),
}
# The page size is small, because each row may hold a large blob.
_PAGE_ROWS = 8


def create_backup(location: str, file: Path, *, replace: bool = False) -> dict[str, int]:
    """Copy a snapshot of the store at `location` to `file`, and return the row count per table.

    The store is not modified. An existing `file` is overwritten only if `replace` is true.
    """
    with closing(open_database(location)) as source:
        if isinstance(source, SQLite) and file.exists() and file.resolve() == source.path.resolve():
            raise Conflict(f"The backup file {file} is the store itself. Choose another path.")
        if file.exists() and not replace:
            raise Conflict(f"{file} exists already. Give --replace to overwrite it.")
        if not file.parent.is_dir():
            raise NotFound(f"The directory {file.parent} does not exist.")
        with TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as temporary_directory:
            partial_path = Path(temporary_directory, "partial")
            row_counts = _copy_to_file(source, partial_path)
            partial_path.replace(file)
    sync_directory(file.parent)
    return row_counts


def restore_backup(file: Path, location: str) -> dict[str, int]:
    """Atomically restore `file` into the store at `location`, which must never have been used."""
    with (
        closing(SQLite(str(file), keep_permissions=True)) as backup,
        TemporaryDirectory() as temporary_directory,
    ):
        # Migrate a temporary copy, so that `file` is not modified.
        migrated_path = Path(temporary_directory, "current")
        _copy_to_file(backup, migrated_path)
        with (
            closing(SQLite(str(migrated_path))) as source,
            closing(open_database(location)) as target,
        ):
            migrate(source)
            migrate(target)
            with source.begin_read() as read, target.begin_write() as write:
                if write("SELECT 1 FROM names LIMIT 1"):
                    raise Conflict(
                        "The target store has held normalizers, whose version numbers would become "
                        "ambiguous. Restore into a new store."
                    )
                tables = _list_tables(target, write)
                for table in reversed(tables):
                    write(f"DELETE FROM {table}")
                # Exceed the revisions of both stores, so that a running replica invalidates its
                # cache.
                advance_revision(write, above=read_revision(read).number)
                return _copy_tables(read, write, tables)


def _copy_to_file(source: Database, file: Path) -> dict[str, int]:
    if isinstance(source, SQLite) and not source.path.is_file():
        raise NotFound(f"The file {source.path} does not exist.")
    with source.begin_read() as read, closing(SQLite(str(file))) as target:
        if not (schema_version := read_schema_version(source, read)):
            raise NotFound("The database contains no normserve store.")
        migrate(target, target_version=schema_version)
        with target.begin_write() as write:
            write("UPDATE revision SET number = ?", *read("SELECT number FROM revision")[0])
            return _copy_tables(read, write, _list_tables(target, write))


def _list_tables(database: Database, query: Query) -> list[str]:
    """Return the `TABLES` that exist in `database`, in dependency order."""
    existing_tables = {name for (name,) in query(database.list_tables_sql)}
    return [table for table in TABLES if table in existing_tables]


def _copy_tables(read: Query, write: Query, tables: list[str]) -> dict[str, int]:
    row_counts = dict.fromkeys(tables, 0)
    for table in tables:
        for row in _iter_rows(read, table):
            if table == "versions":
                _check_version(*row)
            write(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)
            row_counts[table] += 1
    return row_counts


def _iter_rows(read: Query, table: str) -> Iterator[Any]:
    key_length = len(TABLES[table])
    key_columns = ", ".join(TABLES[table])
    order_clause = f"ORDER BY {key_columns} LIMIT {_PAGE_ROWS}"
    after_condition = f"({key_columns}) > ({', '.join('?' * key_length)})"
    rows = read(f"SELECT * FROM {table} {order_clause}")
    while rows:
        yield from rows
        rows = read(
            f"SELECT * FROM {table} WHERE {after_condition} {order_clause}", *rows[-1][:key_length]
        )


def _check_version(name: str, version: int, *rest: object) -> None:
    _, _, checksum, _, content = rest
    if not isinstance(content, bytes) or hashlib.sha256(content).hexdigest() != checksum:
        raise DamagedBlob(f"{name}@{version} fails its checksum, so nothing was copied.")
