"""uvicorn's HTTP connection, with the bounds that it lacks.

It limits the size of request headers and trailers, the time to receive the headers, the time that
a reply may stay unread, and the number of connections.
"""

import asyncio
import logging
import math
from time import monotonic

from normserve_service.runtime.resources import get_max_connections
from normserve_service.server.shortcuts.upgrades import NeverUpgradingConnection
from normserve_service.service import Service

_MAX_HEADER_BYTES = 2**17
_WARNING_SECONDS = 60

logger = logging.getLogger(__name__)


class _Crowd:
    """Keeps a worker's connections from using up its file descriptors."""

    def __init__(self) -> None:
        self._open: set[BoundedConnection] = set()
        # Those that have not sent a request yet, oldest first.
        self._silent: dict[BoundedConnection, None] = {}
        self._warned_at = -math.inf

    def add(self, connection: BoundedConnection) -> None:
        """Count a new connection. If it is one too many, close the one that is silent longest."""
        self._open.add(connection)
        self._silent[connection] = None
        if len(self._open) <= (most := get_max_connections()):
            return
        self.remove(oldest := next(iter(self._silent)))
        oldest.transport.abort()
        if monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = monotonic()
            logger.warning(
                "Connections are being closed, as the limit on open files allows only %d.", most
            )

    def note_request(self, connection: BoundedConnection) -> None:
        self._silent.pop(connection, None)

    def remove(self, connection: BoundedConnection) -> None:
        self._open.discard(connection)
        self._silent.pop(connection, None)


class BoundedConnection(NeverUpgradingConnection):
    # The bytes of the latest reads that have neither ended a head or a message, nor held any body.
    # The parser keeps those in memory, as headers or as the trailers of a chunked body.
    _header_bytes = 0
    _unread_timer: asyncio.TimerHandle | None = None
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.service: Service = self.app_state["service"]
        self._patience = self.service.settings.body_timeout_seconds
        self._wait_for_head()
        self._crowd: _Crowd = self.app_state.setdefault("crowd", _Crowd())
        self._crowd.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._unread_timer is not None:
            self._unread_timer.cancel()
        self.stop_waiting_for_head()
        self._crowd.remove(self)

    def pause_writing(self) -> None:
        super().pause_writing()
        # Closing would wait for the caller to read, and so keep the reply in memory.
        self._unread_timer = self.loop.call_later(self._patience, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer is not None:
            self._unread_timer.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self.timeout_keep_alive_task is None and self.has_answered():
            self._wait_for_head()
        if self._header_bytes > _MAX_HEADER_BYTES:
            self.send_400_response(
                f"The request's headers or trailers exceed {_MAX_HEADER_BYTES} bytes."
            )

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self.stop_waiting_for_head()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.cycle is not None and self.cycle.response_complete:
            self.cycle.body = bytearray()  # What a refused request had sent would stay otherwise.
        super().on_response_complete()

    def has_answered(self) -> bool:
        """Tell whether every request that uvicorn has parsed has had its reply."""
        return self.cycle is None or self.cycle.response_complete

    def stop_waiting_for_head(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None
            self._crowd.note_request(self)

    def _wait_for_head(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(self._patience, self.transport.close)
