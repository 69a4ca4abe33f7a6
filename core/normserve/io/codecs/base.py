"""The base classes of codecs and of their incremental decoders."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import ClassVar

import numpy as np

from normserve.data.dtypes import Array, DType
from normserve.data.layout import Ints
from normserve.data.python_values import UnusedColumnFinder
from normserve.data.tables.records import NumericFieldSelector
from normserve.data.tensor import Batch, Tensor
from normserve.errors import InvalidTensor
from normserve.io.codecs.records import RecordBody
from normserve.limits import Limits, MemoryCategory
from normserve.spec.columns import Columns
from normserve.spec.options import Parser, parse_options
from normserve.utils.files import Buffer


def as_raw_bytes(array: Array) -> memoryview:
    """Return the bytes of `array` in row-major order, without a copy if it is C-contiguous."""
    return array.ravel().view(np.uint8).data


class Codec(ABC):
    """Encodes tensors to bytes, and decodes them."""

    name: ClassVar[str]
    # The first is the preferred one.
    media_types: ClassVar[tuple[str, ...]]
    # Approximate time relative to a memory copy. Callers use it to offload slow work.
    relative_cost: ClassVar[int] = 1
    # Whether a body can be decoded incrementally, so that its length is unbounded.
    supports_streaming: ClassVar[bool] = False
    # The keywords of its constructor that callers may set.
    options: ClassVar[Mapping[str, Parser]] = MappingProxyType({})

    @abstractmethod
    def matches_signature(self, prefix: bytes) -> bool:
        """Return whether a body that starts with `prefix` is in this encoding."""

    @abstractmethod
    def decode(self, body: Buffer, limits: Limits) -> tuple[Batch, Codec]:
        """Return the tensor, which may be a view of `body`, and the codec for the reply."""

    @abstractmethod
    def encode(self, batch: Batch) -> list[Buffer]:
        """Return the chunks of the encoded `batch`. They may be views of its memory."""

    def read_body(
        self, body: Buffer, limits: Limits, find_unused: UnusedColumnFinder | None = None
    ) -> tuple[Batch | RecordBody, Codec]:
        """Decode `body` for an apply or a revert, and preserve all fields of records.

        In rows that are nested lists, the columns that `find_unused` returns need not be numbers.
        """
        return self.decode(body, limits)

    def write_records(self, records: RecordBody) -> list[Buffer]:
        """Encode transformed records. An encoding of tensors gets only the transformed fields."""
        return self.encode(records.as_tensor())

    def write_body(self, result: Batch | RecordBody) -> list[Buffer]:
        """Encode `result`, which has the type that `read_body` returned."""
        return self.write_records(result) if isinstance(result, RecordBody) else self.encode(result)

    def estimate_decoding_cost(self, body: Buffer) -> int:
        """Estimate the time to decode `body`, as the byte count of an equally slow copy."""
        return len(body) * self.relative_cost

    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int:
        """Estimate the bytes to encode a tensor of `shape` and `dtype`, including its data."""
        return math.prod(shape) * dtype.itemsize

    def with_options(self, options: Mapping[str, object]) -> Codec:
        parsed = parse_options(f"The format {self.name}", self.options, options)
        return type(self)(**parsed) if parsed else self

    def create_stream(
        self, limits: Limits, selected_columns: Columns | None = None, by: Columns | None = None
    ) -> TensorStream:
        """Return an incremental decoder for a fit, which needs only `selected_columns` and `by`."""
        return TensorStream(self, limits, selected_columns, by)


class ArrayCodec(Codec):
    """An encoding of a single array. It cannot store column names, and drops them."""

    @abstractmethod
    def read(self, body: Buffer, limits: Limits) -> tuple[Array, Codec]: ...

    @abstractmethod
    def write(self, array: Array) -> list[Buffer]: ...

    def decode(self, body: Buffer, limits: Limits) -> tuple[Batch, Codec]:
        array, reply_codec = self.read(body, limits)
        return Tensor(array), reply_codec

    def encode(self, batch: Batch) -> list[Buffer]:
        if (
            not isinstance(batch, Tensor)
            or batch.mask is not None
            or batch.context
            or batch.groups is not None
        ):
            raise InvalidTensor(
                f"{self.name} holds one array, without members, groups, a mask or a context. "
                "Use msgpack or JSON."
            )
        return self.write(batch.data)

    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int:
        # The tensor, and a copy that may be in a wider dtype.
        return math.prod(shape) * (dtype.itemsize + max(4, dtype.itemsize))


class TensorStream:
    """Decodes a body from chunks.

    This base class buffers them, and yields one tensor at the end.
    """

    _record_markers: tuple[str, ...] = ()

    def __init__(
        self,
        codec: Codec,
        limits: Limits,
        selected_columns: Columns | None = None,
        by: Columns | None = None,
    ) -> None:
        self._codec = codec
        self._limits = limits
        self._pending = bytearray()
        self._numeric_fields = NumericFieldSelector(selected_columns, by=by)

    def set_record_markers(self, markers: tuple[str, ...]) -> None:
        """Read `markers` as null in records. Table codecs take the option `na` instead."""
        self._record_markers = markers

    def feed(self, chunk: Buffer) -> Iterator[Batch]:
        self._limits.reserve(MemoryCategory.BODY, len(self._pending) + len(chunk))
        self._pending += chunk
        return iter(())

    def finish(self) -> Iterator[Batch]:
        yield self._to_numeric_batch(self._codec.read_body(self._pending, self._limits)[0])

    def _to_numeric_batch(self, content: Batch | RecordBody) -> Batch:
        if not isinstance(content, RecordBody):
            return content
        return self._numeric_fields.extract_tensor(content.rows, self._record_markers)
