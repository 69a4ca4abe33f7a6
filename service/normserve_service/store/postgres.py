"""A PostgreSQL database, shared by any number of replicas."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import MappingProxyType
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.sql import quote

from normserve.errors import InvalidInput, Unavailable
from normserve.utils.messages import format_values
from normserve_service.store.connections import ConnectionPool, Watchdog
from normserve_service.store.database import (
    Query,
    StoreMisconfiguredError,
    StoreUnavailableError,
    commit_or_roll_back,
)

# libpq gives connection failures no error code, so these are matched by their text. libpq's own
# text is English, since Python leaves LC_MESSAGES unset. The server's may be translated.
_TRANSIENT_FAILURE = re.compile(
    "|".join(
        (
            # libpq adds this hint to every error of a TCP socket's connect().
            "accepting TCP/IP connections|could not create socket",
            # The network, the resolver and the operating system
            "connection (refused|reset|abort)|timed out|timeout expired|unreachable",
            "no route to host|host is down|broken pipe|cannot assign requested address",
            "address family not supported|(resolve|translate) host",
            r"on socket .* failed: no such file|temporarily unavailable|too many open files",
            "closed (the connection )?unexpectedly|SSL SYSCALL|unexpected eof",
            "could not (send|receive)|error response during SSL exchange",
            # PostgreSQL
            "the database system is|standby|read-only|terminating connection",
            "too many (clients|connections)|connection slots|out of (shared )?memory",
            "could not fork|no space left|not currently accepting connections",
            # PgBouncer
            "cannot connect to server|no more connections|server conn crashed|shutting down",
            "login has been failing|(login|wait|connect)[_ ]timeout|database .*is disabled",
        )
    ),
    re.IGNORECASE,
)
# psycopg lists the failure of each address after this prefix, if it has tried several.
_ATTEMPT_PREFIX = re.compile(r"^- host: .*?hostaddr: (?:None|'[^']*'): ", re.MULTILINE)


def find_permanent_failure(error: psycopg.Error) -> str | None:
    """Return the reason of the first connection attempt that is not known to be transient."""
    for message in _ATTEMPT_PREFIX.split(str(error))[1:] or [str(error)]:
        if not _TRANSIENT_FAILURE.search(message):
            return _get_first_line(message)
    return None


def is_rejecting_connections(parameters: dict[str, Any]) -> bool:
    """Return whether the server is starting, stopping or recovering, in any `lc_messages`."""
    conninfo = make_conninfo(**parameters).encode()
    return psycopg.pq.PGconn.ping(conninfo) == psycopg.pq.Ping.REJECT


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise psycopg's errors as `Unavailable` or a subclass, except for `IntegrityError`."""
    try:
        yield
    except psycopg.IntegrityError:
        raise
    except psycopg.Error as error:
        message = f"The store cannot be used right now: {_get_first_line(str(error))}."
        if isinstance(error, psycopg.OperationalError):
            raise StoreUnavailableError(message) from error
        if isinstance(error, psycopg.ProgrammingError):  # Such as a missing schema or privilege.
            raise StoreMisconfiguredError(message) from error
        raise Unavailable(message) from error


def _get_first_line(message: str) -> str:
    return " ".join(message.partition("\n")[0].split())


_SELECT_STORE_SCHEMAS = """
    SELECT quote_ident(path.name)
    FROM unnest(current_schemas(false)) WITH ORDINALITY AS path (name, place)
    JOIN pg_namespace ON nspname = path.name
    JOIN pg_class ON relnamespace = pg_namespace.oid
    WHERE relname IN ('migrations', 'revision', 'names', 'alias_moves')
    GROUP BY path.name, place HAVING COUNT(DISTINCT relname) = 4 ORDER BY place
"""

logger = logging.getLogger(__name__)


def find_schema(query: Query) -> str | None:
    """Return the quoted name of the store's schema, or None if the search path has no store.

    If several schemas have a store, the first that has ever held a normalizer is chosen. A search
    path can change its meaning: the default one starts with a schema named after the role, which
    takes effect as soon as it is created.
    """
    schemas: list[str] = [schema for (schema,) in query(_SELECT_STORE_SCHEMAS)]
    if len(schemas) < 2:
        return next(iter(schemas), None)
    selected_schema = next(
        (schema for schema in schemas if _has_stored_names(query, schema)), schemas[0]
    )
    logger.warning(
        "The schemas %s each hold a store, and %s is used. To choose, add "
        "options=-csearch_path%%3DSCHEMA to the store's URL.",
        ", ".join(schemas),
        selected_schema,
    )
    return selected_schema


def check_no_misplaced_store(query: Query, search_path: str) -> None:
    """Check that a pooler that drops `search_path` does not hide a store in the default schema.

    Earlier releases created the store there, and a new store would reuse its version numbers, so
    this raises `StoreMisconfiguredError`. The transaction is left with the session's default search
    path.
    """
    query("SET LOCAL search_path TO DEFAULT")
    if query("SHOW search_path") == [(search_path,)]:
        return
    if (schema := find_schema(query)) and _has_stored_names(query, schema):
        raise StoreMisconfiguredError(
            f"The search_path {search_path!r} has no store, but the schema {schema} has one. The "
            "connection pooler drops the URL's options, so an earlier release may have created it "
            "there. To use that store, remove search_path from the URL or move its tables. To "
            "create a second store, start once without the pooler."
        )


def _has_stored_names(query: Query, schema: str) -> bool:
    [(is_readable,)] = query("SELECT has_table_privilege(?::text, 'SELECT')", f"{schema}.names")
    return bool(is_readable and query(f"SELECT 1 FROM {schema}.names LIMIT 1"))


# In `options`, whitespace separates arguments unless a backslash escapes it.
_ARGUMENT = re.compile(r"(?:\\.|\S)+")
_SEARCH_PATH = re.compile(r"(?:-c|--)?search[-_]path=(.*)", re.IGNORECASE)


def parse_url(location: str) -> dict[str, Any]:
    """Parse `location` into libpq parameters. Hide libpq's error, which may quote the password."""
    with suppress(psycopg.Error):
        parsed: dict[str, Any] = conninfo_to_dict(location)
        has_unescaped_at_sign = "@" in parsed.get("host", "") + parsed.get("dbname", "")
        if not has_unescaped_at_sign and re.fullmatch("[0-9,]*", parsed.get("port", "")):
            return parsed
    _check_parameter_names(location)
    raise InvalidInput(
        "The store's URL is not postgresql://user:password@host:port/database. "
        "Percent-encode any special characters."
    )


def get_search_path(parameters: dict[str, Any]) -> str | None:
    """Return the `search_path` that the parameter `options`, or else `PGOPTIONS`, sets."""
    search_path = None
    for argument in _ARGUMENT.findall(parameters.get("options", os.environ.get("PGOPTIONS", ""))):
        if match := _SEARCH_PATH.fullmatch(re.sub(r"\\(.)", r"\1", argument)):
            search_path = match[1]
    return search_path


def _check_parameter_names(location: str) -> None:
    """Raise `InvalidInput` for query parameters that libpq does not know."""
    known_names = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
    # Text before the last "@", or after "password=", may be part of a password.
    query = location.rpartition("@")[2].partition("password=")[0]
    if unknown_names := [
        name for name in re.findall(r"[?&](\w+)=", query) if name not in known_names
    ]:
        raise InvalidInput(
            f"The store's URL has parameters unknown to libpq: {format_values(unknown_names)}."
        )


type Connection = psycopg.Connection[tuple[Any, ...]]

STATEMENT_TIMEOUT_SECONDS = 15.0
_DEFAULT_PARAMETERS: dict[str, Any] = {
    "connect_timeout": "3",
    "application_name": "normserve",
    "client_encoding": "utf8",
}
# For PgBouncer compatibility, settings are transaction-local and no statement is prepared.
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_BEGIN_WRITING = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '10s';
    -- A replica that freezes within a write must not keep the others from theirs.
    SET LOCAL idle_in_transaction_session_timeout = '60s';
    SELECT set_config('synchronous_commit', 'on', true)
        WHERE current_setting('synchronous_commit') = 'off';
    SELECT pg_advisory_xact_lock({int.from_bytes(b"normserv")})
"""


class PostgreSQL:
    """Connects only to a primary, and keeps using the schema in which it first found the store."""

    column_types: Mapping[str, str] = MappingProxyType(
        {"text": 'TEXT COLLATE "C"', "bytes": "BYTEA", "added_key": "PRIMARY KEY"}
    )
    list_tables_sql = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"

    def __init__(self, location: str) -> None:
        self._parameters = _DEFAULT_PARAMETERS | parse_url(location)
        # `read-write` is the only other value that excludes standbys.
        if self._parameters.get("target_session_attrs") != "read-write":
            self._parameters["target_session_attrs"] = "primary"
        self._connections = ConnectionPool(self._connect)
        self._watchdog = Watchdog(STATEMENT_TIMEOUT_SECONDS)
        self._search_path = get_search_path(self._parameters)
        self._schema: str | None = None

    def begin_read(self) -> AbstractContextManager[Query]:
        return self._open_transaction(_BEGIN_READING)

    def begin_write(self) -> AbstractContextManager[Query]:
        return self._open_transaction(_BEGIN_WRITING)

    def read_single(self, sql: str, *values: object) -> list[Any]:
        """Run `sql` in one round trip. Statements that are sent together form one transaction."""
        with self._begin_with_retry(query_sql=sql, values=values) as (_, rows):
            return rows

    def close(self) -> None:
        self._watchdog.close()
        self._connections.close()

    def _connect(self, *, is_retry: bool = False) -> Connection:
        """Connect.

        Raise `StoreMisconfiguredError` if a failure is permanent, else psycopg's error.
        """
        try:
            return psycopg.connect(autocommit=True, prepare_threshold=None, **self._parameters)
        except psycopg.Error as error:
            if (reason := find_permanent_failure(error)) is None:
                raise
            if is_retry:
                raise StoreMisconfiguredError(
                    f"Cannot connect to the store: {reason}. Check the store's URL and the "
                    "database's configuration."
                ) from error
            if is_rejecting_connections(self._parameters):
                raise
        # The server may have finished starting or stopping between the failure and the ping.
        return self._connect(is_retry=True)

    @contextmanager
    def _open_transaction(self, begin_sql: str) -> Iterator[Query]:
        with self._begin_with_retry(begin_sql=begin_sql) as (query, _), commit_or_roll_back(query):
            if self._schema is None:
                self._schema = find_schema(query)
                if self._schema is None and self._search_path is not None:
                    check_no_misplaced_store(query, self._search_path)
                if statement := self._build_search_path_statement():
                    query(statement)
            yield query

    @contextmanager
    def _begin_with_retry(
        self, *, begin_sql: str = "", query_sql: str = "", values: Sequence[object] = ()
    ) -> Iterator[tuple[Query, list[Any]]]:
        """Send a transaction's first statements, and yield its `Query` and the rows of `query_sql`.

        They are retried once, since a restart or a failover invalidates the idle connections.
        """
        with translate_errors():
            for is_last_attempt in (False, True):
                with self._connections.acquire() as connection:
                    try:
                        rows = self._send_first_statements(connection, begin_sql, query_sql, values)
                    except psycopg.Error:
                        if is_last_attempt or not connection.closed:
                            raise
                    else:
                        yield partial(self._execute, connection), rows
                        return
                self._connections.close()

    def _send_first_statements(
        self, connection: Connection, begin_sql: str, query_sql: str, values: Sequence[object]
    ) -> list[Any]:
        cursor = psycopg.ClientCursor(connection)
        query_sql = cursor.mogrify(query_sql.replace("?", "%s"), values) if values else query_sql
        # Check for recovery each time: a pooler can switch the server behind an open connection.
        statements = (
            begin_sql,
            self._build_search_path_statement(),
            query_sql,
            "SELECT pg_is_in_recovery()",
        )
        with self._watchdog.watch_socket(connection.fileno()):
            cursor.execute(";".join(statements))
        results = [cursor.fetchall() if cursor.description else []]
        while cursor.nextset():
            results.append(cursor.fetchall() if cursor.description else [])
        if results[-1] == [(True,)]:
            connection.close()
            raise psycopg.OperationalError("the server is a standby, and only a primary is used")
        return results[-2]

    def _build_search_path_statement(self) -> str:
        """Return the statement that sets a transaction's search path, if one is needed."""
        if self._schema is not None:
            return f"SET LOCAL search_path = {self._schema}"
        if self._search_path is not None:
            # PgBouncer may have dropped the startup parameter `options`.
            return f"SELECT set_config('search_path', {quote(self._search_path)}, true)"
        return ""

    def _execute(self, connection: Connection, sql: str, *values: object) -> list[Any]:
        with self._watchdog.watch_socket(connection.fileno()):
            # The text format would double the size of a blob.
            sql = sql.replace("?", "%s") if values else sql
            cursor = connection.execute(sql, values or None, binary=bool(values))
            return cursor.fetchall() if cursor.description else []
