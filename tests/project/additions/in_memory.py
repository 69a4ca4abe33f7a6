"""A database in the worker's own memory."""

import sqlite3
import threading
from contextlib import contextmanager


class InMemory:
    list_tables_sql = "SELECT name FROM sqlite_master WHERE type = 'table'"

    def __init__(self, location):
        self.column_types = {"text": "TEXT", "bytes": "BLOB"}
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        self._connection.execute("PRAGMA foreign_keys = ON")
        self._lock = threading.Lock()

    @contextmanager
    def begin_write(self):
        with self._lock, self._connection:
            yield lambda sql, *values: self._connection.execute(sql, values).fetchall()

    begin_read = begin_write

    def close(self):
        self._connection.close()
