"""A connection pool, and a statement timeout that also works on a frozen database server."""

import errno
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Protocol

from normserve.errors import NormserveError, Unavailable


class Closable(Protocol):
    def close(self) -> None: ...


class ConnectionPool[Connection: Closable]:
    """A connection pool. It needs no size limit or queue, as a worker has few store threads."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._idle: list[Connection] = []

    @contextmanager
    def acquire(self) -> Iterator[Connection]:
        """Yield a pooled connection. It is closed after any exception except a `NormserveError`."""
        try:
            with self._acquire() as connection:
                yield connection
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            raise Unavailable(f"The store cannot be used right now: {error.strerror}.") from error

    @contextmanager
    def _acquire(self) -> Iterator[Connection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            yield connection
        except NormserveError:
            self._idle.append(connection)
            raise
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)

    def close(self) -> None:
        """Close the idle connections."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class Watchdog:
    """Shuts down a connection whose server has not responded within the timeout.

    Server-side and TCP timeouts do not detect a frozen server, because its kernel still
    acknowledges every packet.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._deadlines: dict[int, float] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(
            target=self._poll_deadlines, name="normserve-watchdog", daemon=True
        ).start()

    @contextmanager
    def watch_socket(self, file_number: int) -> Iterator[None]:
        # Duplicate the descriptor: libpq may close its own, and another file reuse the number.
        descriptor = os.dup(file_number)
        self._deadlines[descriptor] = monotonic() + self._timeout_seconds
        try:
            yield
        finally:
            with self._lock:
                del self._deadlines[descriptor]
                os.close(descriptor)

    def close(self) -> None:
        self._closed.set()
        self._shutdown_overdue_sockets(math.inf)

    def _poll_deadlines(self) -> None:
        while not self._closed.wait(self._timeout_seconds / 10):
            self._shutdown_overdue_sockets(monotonic())

    def _shutdown_overdue_sockets(self, cutoff_time: float) -> None:
        with self._lock:
            for descriptor, deadline in self._deadlines.copy().items():
                if deadline < cutoff_time:
                    with (
                        suppress(OSError),
                        socket.socket(fileno=os.dup(descriptor)) as overdue_socket,
                    ):
                        overdue_socket.shutdown(socket.SHUT_RDWR)
