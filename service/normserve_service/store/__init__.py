"""Stores versions and aliases. A new database needs a module here and an entry in `DATABASES`."""

from collections.abc import Callable

from normserve.errors import InvalidInput, UnsupportedFormat
from normserve.utils.imports import guard_optional_import
from normserve.utils.messages import format_value
from normserve_service.store.database import Database
from normserve_service.store.sqlite import SQLite
from normserve_service.store.store import Store


def _open_postgres(location: str) -> Database:
    with guard_optional_import("psycopg", "A PostgreSQL store"):
        from normserve_service.store.postgres import PostgreSQL
    return PostgreSQL(location)


DATABASES: dict[str, Callable[[str], Database]] = {
    "sqlite": SQLite,
    "postgresql": _open_postgres,
    "postgres": _open_postgres,
}


def open_database(location: str) -> Database:
    if "://" not in location and ("dbname=" in location or "host=" in location):
        raise InvalidInput("A PostgreSQL store must be a URL that starts with postgresql://.")
    scheme = location.partition("://")[0] if "://" in location else "sqlite"
    if scheme not in DATABASES:
        raise UnsupportedFormat(
            f"Unknown store type {format_value(scheme)}. Give the path of a SQLite file, "
            f"or a URL that starts with {' or '.join(f'{name}://' for name in DATABASES)}."
        )
    return DATABASES[scheme](location)


def open_store(location: str) -> Store:
    """Open the store at `location`, a URL or SQLite path, creating or migrating it as needed."""
    store = Store(open_database(location))
    try:
        store.open()
    except BaseException:
        store.close()
        raise
    return store
