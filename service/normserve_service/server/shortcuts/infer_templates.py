"""A reply template for the usual infer in JSON, whose one input is a flat list of floats."""

import struct
from collections.abc import Hashable
from dataclasses import dataclass

import msgspec
import numpy as np

from normserve.data.dtypes import DType
from normserve.data.layout import Ints
from normserve.engine.plan import Plan
from normserve.limits import Limits
from normserve_service.api.http.headers import HeaderList
from normserve_service.api.http.transforms import TransformReply
from normserve_service.server.shortcuts.reply_templates import WireReply, wire_reply

# Up to this size, no JSON can take enough memory or stack to need weighing first.
_MAX_BODY_BYTES = 2**16
_ABSENT = msgspec.Raw()
_DATA = b'"data":'
_encode = msgspec.json.Encoder().encode


class _Input(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    shape: tuple[int, ...]
    datatype: str
    data: list[float]
    parameters: msgspec.Raw = _ABSENT


class UsualInfer(msgspec.Struct, forbid_unknown_fields=True):
    inputs: tuple[_Input]
    id: str | None = None
    model_name: str | None = None  # KServe sends it.
    outputs: msgspec.Raw = _ABSENT
    parameters: msgspec.Raw = _ABSENT

    def form(self, body: bytes) -> Hashable:
        """Return all of the request but its numbers and its id."""
        [given] = self.inputs
        unread = bytes(given.parameters), bytes(self.outputs), bytes(self.parameters)
        # A key that comes twice, which the general way refuses, shows as one more colon.
        colons = body.count(b":") - (self.id or "").count(":")
        return given.name, given.shape, given.datatype, self.model_name, unread, colons


_decode = msgspec.json.Decoder(UsualInfer).decode


def usual_infer(body: bytes, limits: Limits) -> UsualInfer | None:
    """Decode a body if it is of the usual form."""
    # An escape could hide a colon from `form`.
    if len(body) > min(_MAX_BODY_BYTES, limits.max_body_bytes) or b"\\" in body:
        return None
    try:
        return _decode(body)
    except ValueError, RecursionError, msgspec.MsgspecError:
        return None


@dataclass(frozen=True, eq=False, slots=True)
class InferTemplate:
    """Answers requests of the same form as the one that it was made from."""

    # It refuses another count of values, and any that is too large for the dtype.
    packing: struct.Struct
    shape: Ints
    dtype: DType
    plan: Plan
    # The reply's headers but for its length, and its text around the id and the data.
    headers: HeaderList
    before: bytes
    after: bytes

    @staticmethod
    def of(request: UsualInfer, reply: TransformReply) -> InferTemplate | None:
        """Make one, if the input is of floats and the reply is plain JSON."""
        [computed], (text, *binary) = reply.computed, reply.chunks
        data = computed.tensor.data
        if binary or data.dtype.char not in "fd":
            return None
        # Within a string its quotes would be escaped, so this can only be the key.
        head, _, rest = bytes(text).partition(_DATA)
        around = head.removeprefix(_opening(request)) + _DATA, rest.partition(b"]")[2]
        given = struct.Struct(f"<{data.size}{data.dtype.char}"), data.shape, data.dtype
        return InferTemplate(*given, computed.plan, reply.headers, *around)

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes + len(self.before) + len(self.after)

    def fill(self, request: UsualInfer) -> WireReply | None:
        """Return the reply to a request, unless its numbers need the general way's care."""
        try:
            data = np.ndarray(self.shape, self.dtype, self.packing.pack(*request.inputs[0].data))
        except struct.error, OverflowError:
            return None
        numbers = _encode(self.plan.run(data).ravel().tolist())
        if b"n" in numbers:  # A null may stand for an infinity.
            return None
        return wire_reply(self.headers, [_opening(request), self.before, numbers, self.after])


def _opening(request: UsualInfer) -> bytes:
    return b"{" if request.id is None else b'{"id":%b,' % _encode(request.id)
