"""A SQLite file, shared safely by any number of processes on one machine."""

import errno
import logging
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any

from normserve.errors import InvalidInput, Unavailable
from normserve_service.store.connections import ConnectionPool
from normserve_service.store.database import DiskFullError, Query, commit_or_roll_back
from normserve_service.store.sqlite_files import SQLiteFiles

BUSY_TIMEOUT_SECONDS = 10.0
# Shorter than a request's timeout for an unresponsive store, so that a write reported as failed
# cannot commit later.
_COMMIT_TIMEOUT_SECONDS = 1.5
_BUSY_POLL_SECONDS = 0.002
# How long a deletion waits for readers before it defers the WAL truncation to a later read.
_CHECKPOINT_TIMEOUT_SECONDS = 0.5
_INCREMENTAL_VACUUM = 2
_MIN_VACUUM_PAGES, _MAX_VACUUM_PAGES = 8, 2048
# A deletion also adds a few rows, such as its reply.
_MAX_DELETION_GROWTH_PAGES = 8

logger = logging.getLogger(__name__)


def is_wal_safe(version: tuple[int, int, int]) -> bool:
    """Return whether SQLite `version` fixes the WAL corruption by a write during a checkpoint."""
    backported = {(3, 44): 6, (3, 50): 7}
    return version >= (3, 51, 3) or version[2] >= backported.get(version[:2], version[2] + 1)


class SQLite:
    column_types: Mapping[str, str] = MappingProxyType({"text": "TEXT", "bytes": "BLOB"})
    list_tables_sql = "SELECT name FROM sqlite_master WHERE type = 'table'"

    def __init__(self, location: str, *, keep_permissions: bool = False) -> None:
        path = location.removeprefix("sqlite:///")
        if path in ("", ":memory:") or "://" in path:
            raise InvalidInput(
                "A SQLite store is a file: give its path, or sqlite:///relative/path, "
                "or sqlite:////absolute/path."
            )
        self.path = Path(path).expanduser().absolute()
        self._files = SQLiteFiles(self.path)
        self._keep_permissions = keep_permissions
        self._connections = ConnectionPool(self._connect)
        self._is_journal_mode_set = False
        # The first write reclaims space: an earlier release or a crash may have left deleted data.
        self._has_reclaimed = False
        self._needs_checkpoint = False

    @contextmanager
    def begin_read(self) -> Iterator[Query]:
        with self._acquire_connection() as query:
            query("BEGIN")
            with commit_or_roll_back(query):
                yield query
            if self._needs_checkpoint:
                self._truncate_log(query, timeout_seconds=0)

    @contextmanager
    def begin_write(self) -> Iterator[Query]:
        query = None
        should_reclaim = False
        try:
            with self._acquire_connection() as query, self._open_write_transaction(query):
                yield query
            should_reclaim = not self._has_reclaimed
        except DiskFullError:
            should_reclaim = True
            raise
        finally:
            # Also after a rollback, so that a released reserve is allocated again.
            if should_reclaim or (query and (query.is_deletion or query.has_released_reserve)):
                self._reclaim_space()

    def close(self) -> None:
        self._connections.close()

    def _connect(self) -> sqlite3.Connection:
        self._files.create_private()
        connection = sqlite3.connect(
            self.path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            # EXTRA is FULL, plus a sync of the directory after the rollback journal is deleted.
            _execute(connection, "PRAGMA synchronous = EXTRA")
            _execute(connection, "PRAGMA foreign_keys = ON")
            if not self._keep_permissions:
                self._files.restrict_permissions()
        except sqlite3.Error, OSError:
            connection.close()
            raise
        return connection

    @contextmanager
    def _acquire_connection(self) -> Iterator[_SQLiteQuery]:
        try:
            with self._connections.acquire() as connection:
                try:
                    yield _SQLiteQuery(connection, self._files)
                except (OSError, sqlite3.DatabaseError) as error:
                    if not _is_disk_full(error):
                        raise
                    # The connection is kept, since opening one can need disk space.
                    connection.rollback()
                    raise DiskFullError(
                        f"The disk of the store {self.path.name} is full. Delete or prune "
                        "versions, or free other space on it."
                    ) from error
        except sqlite3.IntegrityError, sqlite3.ProgrammingError:
            raise
        except (OSError, sqlite3.DatabaseError) as error:
            raise Unavailable(f"The store {self.path.name} cannot be used: {error}.") from error

    @contextmanager
    def _open_write_transaction(self, query: _SQLiteQuery) -> Iterator[None]:
        self._prepare_to_write(query)
        # Upgrading a read transaction would fail immediately instead of waiting for the lock.
        query("BEGIN IMMEDIATE")
        with commit_or_roll_back(query):
            initial_page_count = query.get_pragma("page_count")
            yield
            growth_pages = query.get_pragma("page_count") - initial_page_count
            if not query.is_deletion or growth_pages > _MAX_DELETION_GROWTH_PAGES:
                self._files.allocate_reserve(query.get_database_bytes())
            is_log_covered = self._files.is_covered_by_reserve(query.get_database_bytes())
        if not is_log_covered:
            self._truncate_log(query, timeout_seconds=0)

    def _prepare_to_write(self, query: _SQLiteQuery) -> None:
        has_wal = is_wal_safe(sqlite3.sqlite_version_info)
        if not self._is_journal_mode_set:
            query(f"PRAGMA journal_mode = {'WAL' if has_wal else 'DELETE'}")
            self._is_journal_mode_set = True
        if not has_wal:
            # Wait for long readers such as a backup now, since a waiting commit blocks new readers.
            query("BEGIN EXCLUSIVE")
            query("ROLLBACK")
            if self._files.is_disk_full():
                # The first statement writes the journal, before it is known to be a deletion.
                query.release_reserve()
        query("PRAGMA secure_delete = ON")

    def _reclaim_space(self) -> None:
        """Remove the free pages and the WAL, which may hold deleted data. Log any failure."""
        self._has_reclaimed = True
        try:
            with self._acquire_connection() as query:
                try:
                    if self._files.is_space_low():
                        self._files.release_reserve()
                    self._vacuum(query)
                finally:
                    with suppress(OSError):  # The next write tries again.
                        self._files.allocate_reserve(query.get_database_bytes())
        except Unavailable as error:
            logger.warning("Deleted data stays in the store until the next deletion: %s", error)

    def _vacuum(self, query: _SQLiteQuery) -> None:
        self._truncate_log(query, _CHECKPOINT_TIMEOUT_SECONDS)
        if query.get_pragma("auto_vacuum") != _INCREMENTAL_VACUUM:
            # Changing the mode takes one rewrite of the whole file.
            query(f"PRAGMA auto_vacuum = {_INCREMENTAL_VACUUM}")
            query("VACUUM")
            self._truncate_log(query, _CHECKPOINT_TIMEOUT_SECONDS)
        while query.get_pragma("freelist_count"):
            # Each step writes pages to the WAL, so it must fit into the free disk space.
            page_count = self._files.get_free_bytes() // (4 * query.get_pragma("page_size"))
            page_count = min(max(page_count, _MIN_VACUUM_PAGES), _MAX_VACUUM_PAGES)
            query(f"PRAGMA incremental_vacuum({page_count})")
            self._truncate_log(query, 0 if self._needs_checkpoint else _CHECKPOINT_TIMEOUT_SECONDS)

    def _truncate_log(self, query: Query, timeout_seconds: float) -> None:
        """Truncate the WAL. If that fails within `timeout_seconds`, each later read retries."""
        deadline = time.monotonic() + timeout_seconds
        self._needs_checkpoint = True
        with suppress(sqlite3.OperationalError):  # The database file has no room to grow.
            while query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:  # It is 1 if blocked.
                if time.monotonic() >= deadline:
                    return
                time.sleep(_BUSY_POLL_SECONDS)
            self._needs_checkpoint = False


class _SQLiteQuery:
    """A `Query` with SQLite's blob I/O, which releases the GIL and avoids a copy."""

    def __init__(self, connection: sqlite3.Connection, files: SQLiteFiles) -> None:
        self._connection, self._files = connection, files
        self.is_deletion = self.has_released_reserve = False

    def __call__(self, sql: str, *values: object) -> list[Any]:
        return _execute(self._connection, sql, *values)

    def get_pragma(self, name: str) -> int:
        return int(self(f"PRAGMA {name}")[0][0])

    def get_database_bytes(self) -> int:
        """Return the database's size, including the pages that are only in the WAL."""
        return self.get_pragma("page_count") * self.get_pragma("page_size")

    def release_reserve(self) -> None:
        self._files.release_reserve()
        self.has_released_reserve = True

    def prepare_deletion(self) -> None:
        if not self.is_deletion and self._files.is_space_low():
            self.release_reserve()
            # Zeroing the freed pages would write all of them to the WAL. The vacuum removes them.
            self("PRAGMA secure_delete = FAST")
        self.is_deletion = True

    def read_content(self, table: str, condition: str, *values: object) -> bytes:
        [(row_id,)] = self(f"SELECT rowid FROM {table} WHERE {condition}", *values)
        with self._connection.blobopen(table, "content", row_id, readonly=True) as blob:
            return blob.read()

    def insert_content(self, table: str, *row: object, content: bytes) -> None:
        self(f"INSERT INTO {table} VALUES ({'?, ' * len(row)}zeroblob(?))", *row, len(content))
        [(row_id,)] = self("SELECT last_insert_rowid()")
        with self._connection.blobopen(table, "content", row_id) as blob:
            blob.write(content)


def _is_disk_full(error: OSError | sqlite3.DatabaseError) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOSPC
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL


def _execute(connection: sqlite3.Connection, sql: str, *values: object) -> list[Any]:
    """Execute `sql` and return its rows, polling while the database is locked.

    SQLite's busy handler backs off to 100 ms, during which a write could be acknowledged while this
    reader sleeps. It also does not cover a change of the journal mode.
    """
    deadline = time.monotonic() + (
        _COMMIT_TIMEOUT_SECONDS if sql == "COMMIT" else BUSY_TIMEOUT_SECONDS
    )
    while True:
        try:
            return connection.execute(sql, values).fetchall()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(_BUSY_POLL_SECONDS)
