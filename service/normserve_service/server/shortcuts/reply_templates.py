"""Remembers all of a binary request and its reply but their numbers.

A caller's requests differ in little else. One that matches an earlier one byte for byte around its
data has the same options, shape and dtype, so it needs no decoding and no checks.
"""

from dataclasses import dataclass

import numpy as np

from normserve.data.dtypes import Array, DType
from normserve.data.layout import Ints
from normserve.engine.plan import Plan
from normserve.io.codecs.base import as_raw_bytes
from normserve.utils.files import Buffer
from normserve_service.api.http.headers import HeaderList
from normserve_service.api.http.transforms import TransformReply

# A reply's header lines as they are sent, and the pieces of its body.
type WireReply = tuple[bytes, list[Buffer]]

# Joining a reply's pieces up to this size is cheaper than a system call for each.
_JOIN_BYTES = 2**16
_MAX_ENVELOPE_BYTES = 2**14


def wire_reply(headers: HeaderList, pieces: list[Buffer]) -> WireReply:
    size = sum(map(len, pieces))
    lines = b"".join([b"%b: %b\r\n" % pair for pair in headers]) + b"content-length: %d\r\n" % size
    return lines, [b"".join(pieces)] if size <= _JOIN_BYTES else pieces


@dataclass(frozen=True, eq=False, slots=True)
class BinaryTemplate:
    """Answers bodies of the same length as the one that it was made from."""

    # The request's bytes around its data, and what they say of it.
    before: bytes
    after: bytes
    shape: Ints
    dtype: DType
    plan: Plan
    # The reply's header lines, and its bytes before the result.
    headers: bytes
    preamble: bytes

    @staticmethod
    def of(body: bytes, reply: TransformReply) -> BinaryTemplate | None:
        """Make one, if the data and the result lie in their bodies just as they do in memory."""
        *preamble, last = reply.chunks
        if len(reply.computed) != 1 or not isinstance(last, memoryview):
            return None
        [computed] = reply.computed
        data, result = computed.tensor.data, computed.result.data
        # Not every byte is a valid bool or mask, so those must be checked each time.
        if computed.tensor.mask is not None or data.dtype.kind == "b":
            return None
        # The plan holds this request's context, which it would keep alive, and use for others.
        if computed.tensor.context is not None:
            return None
        start = _offset(data, body) if len(body) - data.nbytes <= _MAX_ENVELOPE_BYTES else None
        if start is None or len(last) != result.nbytes or _offset(result, last) != 0:
            return None
        request = body[:start], body[start + data.nbytes :], data.shape, data.dtype
        headers, _ = wire_reply(reply.headers, reply.chunks)
        return BinaryTemplate(*request, computed.plan, headers, b"".join(preamble))

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes + len(self.before) + len(self.after) + len(self.preamble)

    def fill(self, body: bytes) -> WireReply | None:
        """Return the reply to a body, unless it differs in more than its numbers."""
        if not (body.startswith(self.before) and body.endswith(self.after)):
            return None
        result = self.plan.run(np.ndarray(self.shape, self.dtype, body, len(self.before)))
        if result.nbytes <= _JOIN_BYTES:
            return self.headers, [self.preamble + result.tobytes()]
        return self.headers, [self.preamble, as_raw_bytes(result)]


def _offset(array: Array, buffer: Buffer) -> int | None:
    """Return where in the buffer an array starts, if it is a dense view of it."""
    start: int = array.ctypes.data - np.frombuffer(buffer, np.uint8).ctypes.data
    inside = array.size and 0 <= start <= len(buffer) - array.nbytes
    return start if inside and array.flags.c_contiguous else None
