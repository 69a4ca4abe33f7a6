"""The base of the JSON and msgpack codecs. A body is one value with rows, tensors or records."""

from abc import abstractmethod
from typing import Any

from normserve.data.dtypes import Array, DType
from normserve.data.layout import Ints
from normserve.data.python_values import UnusedColumnFinder
from normserve.data.tables.records import NumericFieldSelector
from normserve.data.tensor import Batch, Tensor
from normserve.errors import InvalidTensor
from normserve.io.codecs.base import Codec
from normserve.io.codecs.json_text import estimate_nested_size
from normserve.io.codecs.records import INSTANCES, RecordBody, is_instances_envelope
from normserve.io.codecs.tensor_maps import parse_batch
from normserve.limits import Limits
from normserve.utils.files import Buffer


class DocumentCodec(Codec):
    """An encoding of maps and lists. As a tensor, records are their numeric fields."""

    @abstractmethod
    def read_body(
        self, body: Buffer, limits: Limits, find_unused: UnusedColumnFinder | None = None
    ) -> tuple[Batch | RecordBody, Codec]: ...

    @abstractmethod
    def write_records(self, records: RecordBody) -> list[Buffer]: ...

    @abstractmethod
    def write_instances(self, rows: Array, other_fields: dict[str, object]) -> bytes:
        """Encode `rows` as nested lists under `instances`, after the envelope's `other_fields`."""

    def decode(self, body: Buffer, limits: Limits) -> tuple[Batch, Codec]:
        batch, reply_codec = self.read_body(body, limits)
        if isinstance(batch, RecordBody):
            return NumericFieldSelector().extract_tensor(batch.rows), reply_codec
        return batch, reply_codec

    def parse_content(
        self,
        value: Any,
        limits: Limits,
        json: Buffer | None = None,
        find_unused: UnusedColumnFinder | None = None,
    ) -> tuple[Batch | RecordBody, Codec]:
        """Return the tensor or records in the decoded `value`, and the codec for the reply."""
        if records := RecordBody.try_create(value, json):
            return records, self
        if is_instances_envelope(value):
            other_fields = {key: field for key, field in value.items() if key != INSTANCES}
            batch = parse_batch(value[INSTANCES], limits, find_unused)
            return batch, _InstancesCodec(self, other_fields)
        return parse_batch(value, limits, find_unused), self


class _InstancesCodec(Codec):
    """The reply codec for a request with rows in an `instances` envelope."""

    relative_cost = 100

    def __init__(self, codec: DocumentCodec, other_fields: dict[str, Any]) -> None:
        self._codec = codec
        self._other_fields = other_fields

    def matches_signature(self, prefix: bytes) -> bool:
        return self._codec.matches_signature(prefix)

    def decode(self, body: Buffer, limits: Limits) -> tuple[Batch, Codec]:
        return self._codec.decode(body, limits)

    def encode(self, batch: Batch) -> list[Buffer]:
        if not isinstance(batch, Tensor):
            raise InvalidTensor("instances holds one tensor, without members.")
        return [self._codec.write_instances(batch.data, self._other_fields)]

    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int:
        return estimate_nested_size(shape)
