"""Records and tensors as MessagePack, also in the maps of msgpack-numpy and openpi."""

import struct
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from itertools import product

import msgpack

from normserve.data.dtypes import BFLOAT16, Array, DType, get_dtype_name
from normserve.data.python_values import UnusedColumnFinder
from normserve.data.tensor import Batch, Tensor, list_tensors
from normserve.errors import DecodeError, InvalidTensor, LimitExceeded, Truncated
from normserve.io.codecs.base import Codec, TensorStream, as_raw_bytes
from normserve.io.codecs.documents import DocumentCodec
from normserve.io.codecs.msgpack_reader import (
    MsgpackReader,
    check_nesting,
    has_many_items,
    read_msgpack,
)
from normserve.io.codecs.records import INSTANCES, RecordBody
from normserve.io.codecs.tensor_maps import (
    NATIVE,
    MapConvention,
    detect_convention,
    serialize_groups,
)
from normserve.limits import Limits, MemoryCategory
from normserve.spec.columns import Columns
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value, prefix_errors

_FIXSTR, _BIN32, _STR32, _MAP16, _MAP32 = 0xA0, 0xC6, 0xDB, 0xDE, 0xDF
# A tag with a length of 32 bits.
_SIZED32 = struct.Struct(">BI")
_ALIGNMENT = 8
# Lists and records are read an item at a time, which is this much slower than a copy.
_ITEM_COST = 100


class MsgpackCodec(DocumentCodec):
    """Decodes every `MapConvention`, and encodes with `convention`."""

    name = "msgpack"
    media_types = ("application/vnd.msgpack", "application/msgpack", "application/x-msgpack")
    supports_streaming = True

    def __init__(self, convention: MapConvention = NATIVE, *, bin_keys: bool = False) -> None:
        self._convention = convention
        self._bin_keys = bin_keys
        names = (
            "shape",
            "columns",
            "left_out",
            "mask",
            "context",
            "groups",
            convention.dtype_key,
            *dict(convention.markers),
        )
        self._packed_keys = {key: msgpack.packb(key.encode() if bin_keys else key) for key in names}
        self._get_padded_ends = cache(self._build_padded_ends)

    def matches_signature(self, prefix: bytes) -> bool:
        # The tag of a long list or map is also a letter that can start a Windows-1252 CSV header.
        return b"\x80" <= prefix < b"\xa0" or (
            b"\xdc" <= prefix < b"\xe0" and not prefix[1:2].isalpha()
        )

    def read_body(
        self, body: Buffer, limits: Limits, find_unused: UnusedColumnFinder | None = None
    ) -> tuple[Batch | RecordBody, Codec]:
        value, reader = read_msgpack(body, limits)
        content, codec = self.parse_checked_content(value, reader, limits, find_unused)
        if codec is self and not isinstance(content, RecordBody):
            convention = detect_convention(value)
            codec = _get_reply_codec(
                convention, convention is not NATIVE and bool(reader and reader.had_bin_key)
            )
        return content, codec

    def parse_checked_content(
        self,
        value: object,
        reader: MsgpackReader | None,
        limits: Limits,
        find_unused: UnusedColumnFinder | None = None,
    ) -> tuple[Batch | RecordBody, Codec]:
        """Call `parse_content` on `value`, and check its nesting and extension types.

        Only records may hold extension types, such as timestamps.
        """
        if reader and reader.extension_error and not RecordBody.try_create(value):
            raise reader.extension_error
        # The msgpack package has no depth limit. A valid tensor's depth is bounded by its rank.
        try:
            content, codec = self.parse_content(value, limits, find_unused=find_unused)
        except InvalidTensor:
            check_nesting(value, limits)
            raise
        if reader is None and (isinstance(content, RecordBody) or codec is not self):
            check_nesting(value, limits)
        return content, codec

    def estimate_decoding_cost(self, body: Buffer) -> int:
        return len(body) * (_ITEM_COST if has_many_items(body) else 1)

    def write_records(self, records: RecordBody) -> list[Buffer]:
        try:
            return [msgpack.packb(records.to_document())]
        except (OverflowError, ValueError) as error:
            raise InvalidTensor(
                f"msgpack cannot hold one of the fields: {format_value(str(error))}."
            ) from error

    def write_instances(self, rows: Array, other_fields: dict[str, object]) -> bytes:
        packed: bytes = msgpack.packb(other_fields | {INSTANCES: rows.tolist()})
        return packed

    def encode(self, batch: Batch) -> list[Buffer]:
        if isinstance(batch, Tensor):
            return self._encode_tensor(batch, 0)
        chunks: list[Buffer] = [b"\x81\xa7tensors" + _SIZED32.pack(_MAP32, len(batch))]
        offset = len(chunks[0])
        for name, tensor in batch.items():
            key = msgpack.packb(name)
            header, data = self._encode_tensor(tensor, offset + len(key))
            chunks += key + header, data
            offset += len(key) + len(header) + len(data)
        return chunks

    def _encode_tensor(self, tensor: Tensor, offset: int) -> list[Buffer]:
        """Return the header and the data of a map that starts at byte `offset` of the body.

        The data comes last, so that it is sent without a copy. It is 8-byte aligned, so that
        JavaScript's typed arrays can view it. The padding comes from longer encodings of three
        values.
        """
        data = tensor.data
        mask = tensor.mask
        keys = self._packed_keys
        if data.nbytes >= 2**32:
            raise LimitExceeded("msgpack holds at most 4 GiB in one tensor. Send smaller batches.")
        entries = [keys["shape"] + msgpack.packb(data.shape)]
        if tensor.columns is not None:
            entries.append(keys["columns"] + msgpack.packb(tensor.columns))
        if tensor.left_out:
            entries.append(keys["left_out"] + msgpack.packb(tuple(dict.fromkeys(tensor.left_out))))
        if mask is not None:
            entries.append(keys["mask"] + b"".join(self._encode_tensor(Tensor(mask), 0)))
        if tensor.context is not None:
            entries.append(keys["context"] + b"".join(self._encode_tensor(tensor.context, 0)))
        if tensor.groups is not None:
            entries.append(keys["groups"] + self._encode_groups(serialize_groups(tensor.groups)))
        middle = b"".join(entries)
        opening, closing = self._get_padded_ends(
            data.dtype, len(entries), (offset + len(middle)) % _ALIGNMENT
        )
        return [opening + middle + closing + _SIZED32.pack(_BIN32, data.nbytes), as_raw_bytes(data)]

    def _encode_groups(self, groups: Array | list[object]) -> bytes:
        is_list = isinstance(groups, list)
        return b"".join([msgpack.packb(groups)] if is_list else self.encode(Tensor.of(groups)))

    def _build_padded_ends(
        self, dtype: DType, inner_entry_count: int, offset: int
    ) -> tuple[bytes, bytes]:
        """Return a map's bytes up to its dtype, and its key `data`, padded to align the data."""
        markers, dtype_key = self._convention
        is_named = (self._convention is NATIVE and dtype.isnative) or dtype == BFLOAT16
        name = (get_dtype_name(dtype) if is_named else dtype.str).encode()
        packed_markers = b"".join(
            self._packed_keys[key] + msgpack.packb(value) for key, value in markers
        )
        entry_count = len(markers) + inner_entry_count + 2
        for map_tag, name_tag, key_tag in product(
            (struct.pack(">BH", _MAP16, entry_count), _SIZED32.pack(_MAP32, entry_count)),
            (bytes([_FIXSTR + len(name)]), _SIZED32.pack(_STR32, len(name))),
            (b"\xc4\x04", b"\xc5\0\x04") if self._bin_keys else (b"\xa4", b"\xd9\x04"),
        ):
            opening = map_tag + packed_markers + self._packed_keys[dtype_key] + name_tag + name
            closing = key_tag + b"data"
            if not (offset + len(opening + closing) + _SIZED32.size) % _ALIGNMENT:
                break
        return opening, closing

    def create_stream(
        self, limits: Limits, selected_columns: Columns | None = None, by: Columns | None = None
    ) -> TensorStream:
        return _MsgpackStream(self, limits, selected_columns, by)


@cache
def _get_reply_codec(convention: MapConvention, bin_keys: bool) -> MsgpackCodec:
    return MsgpackCodec(convention, bin_keys=bin_keys)


class _MsgpackStream(TensorStream):
    """Decodes concatenated maps.

    The size limit applies per map, and none is retained once yielded.
    """

    _codec: MsgpackCodec

    def __init__(
        self,
        codec: MsgpackCodec,
        limits: Limits,
        selected_columns: Columns | None,
        by: Columns | None,
    ) -> None:
        super().__init__(codec, limits, selected_columns, by)
        self._required_bytes = 1
        self._frame_count = 0
        self._expansion_bytes = 0

    def feed(self, chunk: Buffer) -> Iterator[Batch]:
        self._pending += chunk
        return (
            self._read_complete_frames(is_last=False)
            if len(self._pending) >= self._required_bytes
            else iter(())
        )

    def finish(self) -> Iterator[Batch]:
        return self._read_complete_frames(is_last=True)

    def _read_complete_frames(self, *, is_last: bool) -> Iterator[Batch]:
        remaining = memoryview(self._pending)
        self._required_bytes = 1
        while remaining:
            with (
                prefix_errors(f"In frame {self._frame_count + 1}")
                if self._frame_count
                else nullcontext()
            ):
                frame = self._read_next_frame(remaining, is_last)
            if frame is None:
                break
            tensor, length = frame
            remaining = remaining[length:]
            self._frame_count += 1
            yield tensor
        # A new buffer, because the tensors are views of the old one.
        self._pending = bytearray(remaining)

    def _read_next_frame(self, remaining: memoryview, is_last: bool) -> tuple[Batch, int] | None:
        reader = MsgpackReader(remaining, self._limits, allow_extensions=True)
        try:
            value = reader.read()
        except Truncated as error:
            if is_last:
                raise
            self._limits.reserve(MemoryCategory.FRAME, error.needed, "A frame of the body")
            # Doubling the required size avoids reparsing a frame of many small items too often.
            self._required_bytes = max(
                error.needed, min(2 * len(remaining), self._limits.max_body_bytes)
            )
            return None
        self._limits.reserve(MemoryCategory.FRAME, reader.position, "A frame of the body")
        if self._frame_count and not isinstance(value, dict | list):
            raise DecodeError(f"There are {len(remaining)} surplus bytes, which are not a tensor.")
        batch = self._to_numeric_batch(
            self._codec.parse_checked_content(value, reader, self._limits)[0]
        )
        # A view of a few bytes can expand to any size, so the total expansion is bounded.
        tensors = list_tensors(batch)
        if any(0 in tensor.data.strides or not tensor.data.flags.forc for tensor in tensors):
            self._expansion_bytes += max(
                0, sum(tensor.data.nbytes for tensor in tensors) - reader.position
            )
            self._limits.reserve(
                MemoryCategory.DECODED, self._expansion_bytes, "The dense copy of all views so far"
            )
        return batch, reader.position
