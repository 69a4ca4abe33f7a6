"""Gathers a connection's small writes, until the event loop has read every other connection.

Each write has to wake its caller, and leaves the caches cold, so they are cheaper back to back. A
reply's head also goes out with its body then, and a balancer can still try another replica if this
one dies before both.
"""

import asyncio
from typing import Any

from normserve.utils.files import Buffer

_MOST_GATHERED_BYTES = 2**16

_waiting: list[BatchingTransport] = []


class BatchingTransport:
    """Wraps a transport, and holds its small writes back until `flush`."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._pieces: list[Buffer] = []
        self._nbytes = 0
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, piece: Buffer) -> None:
        if not self._pieces:
            if not _waiting:
                self._loop.call_soon(_flush_all)
            _waiting.append(self)
        self._pieces.append(piece)
        self._nbytes += len(piece)
        if self._nbytes > _MOST_GATHERED_BYTES:
            self.flush()

    def flush(self) -> None:
        pieces, self._pieces, self._nbytes = self._pieces, [], 0
        if pieces and not self.is_closing():
            self._transport.writelines(pieces)

    def close(self) -> None:
        self.flush()
        self._transport.close()


def _flush_all() -> None:
    transports = _waiting.copy()
    _waiting.clear()
    for transport in transports:
        transport.flush()
