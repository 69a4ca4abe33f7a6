"""The interface between the store and a SQL database, including reads and writes of blobs."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, runtime_checkable

from normserve.errors import NormserveError, Unavailable


class StoreUnavailableError(Unavailable):
    """The database is unreachable for a reason that may be transient."""


class StoreMisconfiguredError(Unavailable):
    """The store cannot be used until its URL or the database's configuration is changed."""


class DiskFullError(Unavailable):
    """A write was rolled back for lack of disk space. Unused space has been reclaimed since."""


class Query(Protocol):
    """Executes `sql`, with a `?` placeholder for each of `values`, and returns the rows."""

    def __call__(self, sql: str, *values: object) -> list[Any]: ...


class Database(Protocol):
    """A thread-safe SQL database. A failed read or write raises `Unavailable`."""

    # This database's names for the column types `text` (sorted by code point) and `bytes`. If it
    # can add a primary key to an existing table, `added_key` is the SQL clause for that.
    column_types: Mapping[str, str]
    # The query that lists the table names.
    list_tables_sql: str

    def begin_read(self) -> AbstractContextManager[Query]:
        """Open a transaction that reads one consistent snapshot."""

    def begin_write(self) -> AbstractContextManager[Query]:
        """Open a transaction that excludes all other writers and is durable once committed."""

    def close(self) -> None: ...


@runtime_checkable
class SupportsSingleRead(Protocol):
    """A database that can run a single query without the round trips of BEGIN and COMMIT."""

    def read_single(self, sql: str, *values: object) -> list[Any]: ...


@runtime_checkable
class SupportsSecureDelete(Protocol):
    """A `Query` whose database can remove deleted data from its files."""

    def prepare_deletion(self) -> None: ...


def prepare_deletion(query: Query) -> None:
    """Prepare `query` for a deletion that must erase its data and succeed on a full disk."""
    if isinstance(query, SupportsSecureDelete):
        query.prepare_deletion()


@contextmanager
def commit_or_roll_back(query: Query) -> Iterator[None]:
    """Commit, or roll back on a `NormserveError`. After other errors the connection is closed."""
    try:
        yield
    except NormserveError:
        query("ROLLBACK")
        raise
    query("COMMIT")


# Blobs are read in chunks, because a driver holds the GIL while it copies a value.
_CHUNK_BYTES = 32 * 2**20


@runtime_checkable
class SupportsBlobIO(Protocol):
    """A `Query` with native blob I/O for `read_content` and `insert_content`."""

    def read_content(self, table: str, condition: str, *values: object) -> bytes: ...
    def insert_content(self, table: str, *row: object, content: bytes) -> None: ...


def read_content(query: Query, table: str, condition: str, *values: object) -> bytes:
    """Return the `content` column of the single row of `table` that matches `condition`."""
    if isinstance(query, SupportsBlobIO):
        return query.read_content(table, condition, *values)
    chunk_expression = f"substr(content, CAST(? AS INTEGER), {_CHUNK_BYTES})"
    sql = f"SELECT {chunk_expression}, length(content) FROM {table} WHERE {condition}"
    [(first_chunk, length)] = query(sql, 1, *values)
    offsets = range(1 + _CHUNK_BYTES, 1 + length, _CHUNK_BYTES)
    return b"".join([first_chunk, *(query(sql, offset, *values)[0][0] for offset in offsets)])


def insert_content(query: Query, table: str, *row: object, content: bytes) -> None:
    """Insert `row` into `table`, with `content` as its last column."""
    if isinstance(query, SupportsBlobIO):
        query.insert_content(table, *row, content=content)
    else:
        query(f"INSERT INTO {table} VALUES ({'?, ' * len(row)}?)", *row, content)
