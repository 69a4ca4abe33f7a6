"""A connection that answers requests with a known head without the HTTP parser and without ASGI.

For one row those cost several times what the work does, and a caller sends the same headers again
and again. So a head that the parser and the middleware have accepted is remembered. When it comes
again, its body is answered directly. If that would mean waiting, or an error, uvicorn gets all of
the bytes as if nothing had happened.
"""

import asyncio
from time import monotonic
from typing import cast

from normserve.utils.files import Buffer
from normserve_service.runtime.admission import MAX_SMALL_REQUEST_BYTES
from normserve_service.server.shortcuts.bounds import BoundedConnection
from normserve_service.server.shortcuts.direct_replies import DirectReplies
from normserve_service.server.shortcuts.known_heads import Recognized
from normserve_service.server.shortcuts.write_batching import BatchingTransport

# A template reserves no memory, so even from bytes to float32 its request must stay a small one.
_LONGEST_BODY = MAX_SMALL_REQUEST_BYTES // 5
_LONGEST_HEAD = 2**13
# A body that takes longer is left to uvicorn, where it has a deadline.
_HOLD_SECONDS = 0.1


class BypassingConnection(BoundedConnection):
    _is_between_requests = True
    # The last head on this connection, if it was known.
    _last: Recognized | None = None
    # An unknown head that the parser is being given.
    _candidate: bytes | None = None
    # The reads so far of a request whose head is known, and how many bytes it still lacks.
    _held: list[bytes] | None = None
    _lacking = 0
    _hold_timer: asyncio.TimerHandle
    _answered_at = 0.0
    # The headers that uvicorn gives every reply, and how a reply starts with them.
    _usual: object = None
    _opening = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._batching = BatchingTransport(transport)
        super().connection_made(cast(asyncio.Transport, self._batching))
        if "direct_replies" not in (state := self.app_state):
            state["direct_replies"] = DirectReplies(self.service, state["admit"])
        self._direct: DirectReplies = state["direct_replies"]

    def eof_received(self) -> None:
        self._batching.flush()

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        if self._held is not None:
            self._held.append(data)
            self._lacking -= len(data)
            if self._lacking > 0:
                return
            data = self._stop_holding()
        start = 0
        while start < len(data):
            if not (taken := self._take(data, start)):
                return self._parse(data[start:])
            start += taken

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()  # It raises for a head that must not be learned.
        head, self._candidate, parser = self._candidate, None, self.parser
        stays_open = parser.get_http_version() == "1.1" and parser.should_keep_alive()
        # By the count, the parser has seen the head end where we did.
        is_whole = head and head.count(b"\r\n") == len(self.headers) + 2
        # Only the middleware writes the access log and makes spans.
        is_observed = self.service.settings.access_log or self.app_state["tracer"] is not None
        if head and is_whole and stays_open and not is_observed:
            self._direct.heads.learn(head, self.url, self.headers)

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        super().on_message_complete()

    def timeout_keep_alive_handler(self) -> None:
        """Close an idle connection. Setting the timer anew for each reply would be slow."""
        if (left := self._answered_at + self.timeout_keep_alive - monotonic()) > 0:
            again = self.loop.call_later(left, self.timeout_keep_alive_handler)
            self.timeout_keep_alive_task = again
        elif not self._hand_over():
            super().timeout_keep_alive_handler()

    def shutdown(self) -> None:
        self._hand_over()
        super().shutdown()

    def _take(self, data: bytes, start: int) -> int:
        """Answer or hold the request at `start`. Returns the bytes taken, or 0 to leave it."""
        if not (self._is_between_requests and self.has_answered()) or self.flow.write_paused:
            return 0
        if (now := monotonic()) >= self.deadline:  # uvicorn is to close it with its next reply.
            return 0
        if not (body := _body_after(self._last, data, start)):
            self._last = self._look_up(_head_at(data, start))
            body = _body_after(self._last, data, start)
        if not body or self._last is None:
            return 0
        end: int = body.stop
        if end > len(data):
            self._held, self._lacking = [data[start:]], end - len(data)
            self._hold_timer = self.loop.call_later(_HOLD_SECONDS, self._hand_over)
            self.stop_waiting_for_head()
            self.service.admission.partial_bodies.add(self._hand_over, end - start)
            return len(data) - start
        reply = self._direct.reply(self._last.known, data[body], self._last.request_id)
        if reply is None:
            return 0
        self._answered_at = now
        self._send(*reply)
        return end - start

    def _look_up(self, head: bytes) -> Recognized | None:
        """Recognize a head, or else note it to be learned once the parser has accepted it."""
        if not head.startswith(b"POST "):
            return None
        if (recognized := self._direct.heads.recognize(head)) is None:
            self._candidate = head
        return recognized

    def _send(self, headers: bytes, pieces: list[Buffer]) -> None:
        if (usual := self.server_state.default_headers) is not self._usual:  # Once a second.
            lines = b"".join(b"%b: %b\r\n" % pair for pair in usual)
            self._usual, self._opening = usual, b"HTTP/1.1 200 OK\r\n" + lines
        self.transport.write(b"".join((self._opening, headers, b"\r\n", pieces[0])))
        for piece in pieces[1:]:
            self.transport.write(piece)
        if self.timeout_keep_alive_task is None:
            self.stop_waiting_for_head()
            self.on_response_complete()

    def _parse(self, data: bytes) -> None:
        """Give bytes to uvicorn."""
        super().data_received(data)
        self._candidate = None

    def _hand_over(self) -> bool:
        """Give uvicorn the request that is being held, and tell whether there was one."""
        if self._held is None:
            return False
        held = self._stop_holding()
        if self.transport.is_closing():
            return False
        self._parse(held)
        return True

    def _stop_holding(self) -> bytes:
        held, self._held = self._held or [], None
        self._hold_timer.cancel()
        self.service.admission.partial_bodies.remove(self._hand_over)
        return b"".join(held)


def _body_after(head: Recognized | None, data: bytes, start: int) -> slice | None:
    """Return where the body lies, if the request at `start` has this head and a short body."""
    if head is None or not data.startswith(head.before, start):
        return None
    start += len(head.before)
    end = data.find(b"\r", start, start + 8)
    if end < 0 or not (digits := data[start:end]).isdigit() or not data.startswith(head.after, end):
        return None
    start, length = end + len(head.after), int(digits)
    return slice(start, start + length) if 0 < length <= _LONGEST_BODY else None


def _head_at(data: bytes, start: int) -> bytes:
    """Return the request head at `start`, with its blank line, or `b""` if it is incomplete."""
    end = data.find(b"\r\n\r\n", start, start + _LONGEST_HEAD)
    return b"" if end < 0 else data[start : end + 4]
