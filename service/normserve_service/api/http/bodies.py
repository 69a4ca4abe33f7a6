"""Receives and decompresses request bodies, within the size limits."""

import asyncio
import zlib
from collections.abc import AsyncIterator

import numpy as np
from starlette.types import Message, Receive, Scope

from normserve.errors import DecodeError, Truncated, UnsupportedFormat
from normserve.limits import Limits, MemoryCategory
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value
from normserve_service.api.http.headers import Headers

_GZIP_BITS = 16 + zlib.MAX_WBITS
WINDOW_BITS = {b"gzip": _GZIP_BITS, b"x-gzip": _GZIP_BITS, b"deflate": zlib.MAX_WBITS}
# Decompressing this many bytes blocks the event loop for about a millisecond.
_DECOMPRESSED_CHUNK_BYTES = 2**18
_MAX_GROWABLE_BYTES = 2**20
# The OS may back a large buffer with huge pages of this size.
_HUGE_PAGE_BYTES = 2**21


async def read_body(receive: Receive, headers: Headers, limits: Limits) -> Buffer:
    """Receive the complete body, and decompress it according to Content-Encoding."""
    check_declared_length(headers, limits)
    if b"content-encoding" in headers:
        chunks = iter_body_chunks(receive, headers, limits)
        return await _collect_chunks(bytearray(), chunks, limits.max_body_bytes, limits)
    message = await receive()
    body: bytes = message.get("body", b"")
    # Fast path: a small body arrives in one message.
    if body and not message.get("more_body"):
        limits.reserve(MemoryCategory.BODY, len(body))
        return body
    remaining_chunks = _iter_raw_chunks(receive, message.get("more_body", False))
    max_bytes = int(headers.get(b"content-length", limits.max_body_bytes))
    buffer = bytearray(_get_chunk(message))
    del message, body  # Otherwise a stalled request would hold its first chunk twice.
    return await _collect_chunks(buffer, remaining_chunks, max_bytes, limits)


async def discard_body(scope: Scope, receive: Receive) -> None:
    """Receive and discard the body, if the request declares one.

    An incomplete body raises `Truncated`, so that the request is never executed.
    """
    if any(name in (b"content-length", b"transfer-encoding") for name, _ in scope["headers"]):
        async for _ in _iter_raw_chunks(receive):
            pass


def iter_body_chunks(receive: Receive, headers: Headers, limits: Limits) -> AsyncIterator[bytes]:
    """Yield the body's chunks. `limits` apply only if it is compressed, and so cheap to send."""
    encoding = headers.get(b"content-encoding", b"").lower()
    if encoding in (b"", b"identity"):
        return _iter_raw_chunks(receive)
    if encoding not in WINDOW_BITS:
        raise UnsupportedFormat(
            "Content-Encoding must be gzip or deflate, "
            f"but is {format_value(encoding.decode('latin-1'))}."
        )
    return _decompress_chunks(_iter_raw_chunks(receive), encoding, limits)


def check_declared_length(headers: Headers, limits: Limits) -> None:
    # The HTTP parser has already rejected a non-numeric Content-Length.
    limits.check_size(MemoryCategory.BODY, int(headers.get(b"content-length", 0)))


def _get_chunk(message: Message) -> bytes:
    if message["type"] != "http.request":
        raise Truncated("The connection was closed before the body was complete.")
    chunk: bytes = message.get("body", b"")
    return chunk


async def _iter_raw_chunks(receive: Receive, has_more: bool = True) -> AsyncIterator[bytes]:
    while has_more:
        message = await receive()
        has_more = message.get("more_body", False)
        yield _get_chunk(message)
        del message


async def _collect_chunks(
    buffer: bytearray, remaining_chunks: AsyncIterator[bytes], max_bytes: int, limits: Limits
) -> Buffer:
    """Concatenate `buffer` and `remaining_chunks`, which total at most `max_bytes`."""
    limits.reserve(MemoryCategory.BODY, len(buffer))
    async for chunk in remaining_chunks:
        limits.reserve(MemoryCategory.BODY, len(buffer) + len(chunk))
        buffer += chunk
        del chunk
        if len(buffer) > _MAX_GROWABLE_BYTES:
            break
    else:
        return buffer
    # More reallocation would fragment the heap. `np.empty` commits pages only on write.
    body = np.empty(max_bytes, np.uint8).data
    length = len(buffer)
    body[:length] = buffer
    buffer.clear()
    async for chunk in remaining_chunks:
        end = length + len(chunk)
        limits.reserve(MemoryCategory.BODY, max(end, min(max_bytes, end + _HUGE_PAGE_BYTES)))
        body[length:end] = chunk
        length = end
    return body[:length]


async def _decompress_chunks(
    chunks: AsyncIterator[bytes], encoding: bytes, limits: Limits
) -> AsyncIterator[bytes]:
    decompressor = zlib.decompressobj(WINDOW_BITS[encoding])
    received_bytes = decompressed_bytes = 0
    async for chunk in chunks:
        received_bytes += len(chunk)
        limits.reserve(MemoryCategory.BODY, received_bytes)
        pending, decompressed = chunk, b""
        # After a full chunk, zlib may have buffered output even with no pending input.
        while pending or (len(decompressed) == _DECOMPRESSED_CHUNK_BYTES and not decompressor.eof):
            if decompressor.eof:  # A gzip stream may have several concatenated members.
                decompressor = zlib.decompressobj(WINDOW_BITS[encoding])
            try:
                decompressed = decompressor.decompress(pending, _DECOMPRESSED_CHUNK_BYTES)
            except zlib.error as error:
                raise DecodeError(f"The body is not valid {encoding.decode()}: {error}.") from error
            pending = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            decompressed_bytes += len(decompressed)
            limits.reserve(
                MemoryCategory.DECOMPRESSED, decompressed_bytes, "Once decompressed, the body"
            )
            yield decompressed
            await asyncio.sleep(0)
    if not decompressor.eof:
        raise Truncated(f"The {encoding.decode()} body is truncated.")
