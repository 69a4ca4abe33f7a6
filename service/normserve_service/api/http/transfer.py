"""Per-request I/O state: the request id, byte counts, and the body timeout."""

import asyncio
from http import HTTPStatus
from time import perf_counter

from starlette.types import Message, Receive, Send

from normserve.errors import TooSlow, Unavailable
from normserve.limits import MemoryCategory
from normserve_service.api.http.headers import REQUEST_ID, Headers, choose_request_id
from normserve_service.runtime.admission import MAX_SMALL_REQUEST_BYTES, RequestLimits
from normserve_service.service import Service

# A transfer never times out while it sustains this rate.
_MIN_BYTES_PER_SECOND = 2**14
# A large reply is sent in slices, so that its memory stays reserved until the caller reads it.
_SLICE_BYTES = 2**22
# zlib's window and its first output, which no other reservation covers.
_DECOMPRESSOR_BYTES = 2**17


class Transfer:
    """Wraps ASGI `receive` and `send`, to count bytes and enforce the body's minimum rate."""

    _deadline: asyncio.Timeout
    _is_aborted = False

    def __init__(
        self,
        receive: Receive,
        send: Send,
        headers: Headers,
        service: Service,
        limits: RequestLimits,
        *,
        is_write: bool,
    ) -> None:
        self.id = choose_request_id(headers.get(REQUEST_ID))
        self._limits = limits
        self._partial_bodies = service.admission.partial_bodies
        self._is_write = is_write
        self._overhead_bytes = _DECOMPRESSOR_BYTES if b"content-encoding" in headers else 0
        self.started_at = perf_counter()
        self.status = self.received_bytes = self.sent_bytes = 0
        self._receive, self._send = receive, send
        self._timeout_seconds = self._seconds_left = service.settings.body_timeout_seconds
        self._is_body_complete = False
        # Such a caller sends its body only after the first `receive` triggers 100 Continue.
        self._expects_continue = headers.get(b"expect", b"").lower() == b"100-continue"

    async def receive(self) -> Message:
        if self._is_body_complete:  # This call only waits for a disconnect.
            return await self._receive()
        started_at = perf_counter()
        self._expects_continue = False
        try:
            async with asyncio.timeout(self._seconds_left) as self._deadline:
                # A larger body counts against the memory budget, or holds one of the few fit slots.
                if self.received_bytes:
                    held_bytes = max(self.received_bytes, self._limits.reserved_bytes)
                    if held_bytes <= MAX_SMALL_REQUEST_BYTES:
                        self._partial_bodies.add(self._abort, held_bytes + self._overhead_bytes)
                message = await self._receive()
        except TimeoutError:
            if self._is_aborted:
                raise Unavailable(
                    "The server is busy: too many bodies have only partly arrived "
                    "(max_in_flight_bytes), and this one has stalled longest. Try again."
                ) from None
            raise TooSlow(
                f"The body stalled, or fell {self._timeout_seconds:g} seconds behind "
                f"{_MIN_BYTES_PER_SECOND} bytes a second (body_timeout_seconds)."
            ) from None
        finally:
            self._partial_bodies.remove(self._abort)
        nbytes = len(message.get("body", b""))
        self._is_body_complete = not message.get("more_body")
        self.received_bytes += nbytes
        extra_seconds = nbytes / _MIN_BYTES_PER_SECOND - (perf_counter() - started_at)
        self._seconds_left = min(self._timeout_seconds, self._seconds_left + extra_seconds)
        return message

    def _abort(self) -> None:
        if not self._deadline.expired():
            self._is_aborted = True
            self._deadline.reschedule(0)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = message["headers"]
            # This is the last point at which a reply can be rejected for lack of memory. Writes are
            # exempt because they have committed, and error replies because they are small.
            if not self._is_write and message["status"] < HTTPStatus.BAD_REQUEST:
                self._limits.acquire_memory(
                    MemoryCategory.RESULT, int(dict(headers).get(b"content-length", 0))
                )
            self.status = message["status"]
            headers = [*headers, (REQUEST_ID, self.id)]
            if self._expects_continue:  # The caller's next request would be parsed as the body.
                headers.append((b"connection", b"close"))
            return await self._send({**message, "headers": headers})
        body = message.get("body", b"")
        self.sent_bytes += len(body)
        if len(body) <= MAX_SMALL_REQUEST_BYTES:
            return await self._send(message)
        for start in range(0, len(body), _SLICE_BYTES):
            chunk = memoryview(body)[start : start + _SLICE_BYTES]
            await self._send({**message, "body": chunk, "more_body": True})
        if not message.get("more_body"):
            await self._send({**message, "body": b""})
