"""Estimates the decoded size of Arrow arrays and of IPC messages.

Arrays are measured with every value expanded, as for CSV output or number parsing, because
dictionaries, views and run-end encoding can repeat a long value in a few bytes. IPC message headers
are parsed here, because pyarrow exposes them only after it decompresses the body.
"""

import struct
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

# A cell may become a float64, and a value within a list gets levels in Parquet.
CELL_BYTES, ITEM_BYTES = 8, 4
# The fixed overhead of a batch and of each of its columns.
BATCH_BYTES, ARRAY_BYTES = 4096, 512

_STRING_TYPE_IDS = {
    string_type.id
    for string_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
}
_VIEW_TYPE_IDS = {pa.string_view().id, pa.binary_view().id}


def estimate_batch_bytes(batch: pa.RecordBatch) -> int:
    """Estimate the expanded size of `batch`. Its offsets and indices need not be validated."""
    return BATCH_BYTES + sum(
        max(CELL_BYTES * len(column), estimate_array_bytes(column)) for column in batch.columns
    )


def estimate_array_bytes(array: pa.Array) -> int:
    """Estimate the expanded size of `array`.

    A dictionary counts too, because each batch validates it and may write it again.
    """
    arrow_type = array.type
    base_bytes = ARRAY_BYTES + ITEM_BYTES * len(array)
    if (width := _get_fixed_width(arrow_type)) is not None:
        return max(base_bytes, ARRAY_BYTES + width * len(array))
    if isinstance(array, pa.ExtensionArray):
        return estimate_array_bytes(array.storage)
    if (lengths := _get_string_lengths(array)) is not None:
        return base_bytes + int(lengths.sum())
    if types.is_dictionary(arrow_type):
        if (lengths := _get_string_lengths(array.dictionary)) is None:
            return base_bytes + _estimate_repeated_bytes(array.dictionary, len(array))
        referenced_bytes = pc.sum(pa.array(lengths).take(array.indices)).as_py() or 0
        return base_bytes + ITEM_BYTES * len(lengths) + int(lengths.sum()) + int(referenced_bytes)
    if types.is_run_end_encoded(arrow_type):
        return base_bytes + _estimate_repeated_bytes(array.values, len(array))
    if types.is_list_view(arrow_type) or types.is_large_list_view(arrow_type):
        item_count = int(np.asarray(array.sizes).clip(0).sum(dtype=np.float64))
        return base_bytes + _estimate_repeated_bytes(array.values, item_count)
    if types.is_struct(arrow_type) or types.is_union(arrow_type):
        return base_bytes + sum(
            estimate_array_bytes(array.field(index)) for index in range(arrow_type.num_fields)
        )
    return base_bytes + estimate_array_bytes(array.values)


def _estimate_repeated_bytes(values: pa.Array, repeat_count: int) -> int:
    """Estimate the size of `values`, plus `repeat_count` copies of the largest value."""
    total_bytes = estimate_array_bytes(values)
    largest_bytes = _get_fixed_width(values.type)
    if (lengths := _get_string_lengths(values)) is not None:
        largest_bytes = int(lengths.max(initial=0))
    return total_bytes + repeat_count * (
        total_bytes if largest_bytes is None else max(ITEM_BYTES, largest_bytes)
    )


def _get_fixed_width(arrow_type: pa.DataType) -> int | None:
    """Return the byte width of `arrow_type`, or None if it is variable."""
    if types.is_null(arrow_type):
        return 0
    is_fixed = types.is_primitive(arrow_type) or types.is_decimal(arrow_type)
    return (
        int(arrow_type.bit_width) // 8
        if is_fixed or types.is_fixed_size_binary(arrow_type)
        else None
    )


def _get_string_lengths(array: pa.Array) -> Any:
    """Return the byte length of each value, or None if `array` is not a string or binary array."""
    if array.type.id in _STRING_TYPE_IDS:
        lengths = np.asarray(pc.binary_length(array).fill_null(0))
    elif array.type.id in _VIEW_TYPE_IDS:
        # A view is four int32, the first of which is its length.
        views = np.frombuffer(array.buffers()[1] or b"", "<i4", 4 * (array.offset + len(array)))
        # Validation skips nulls, but pyarrow allocates memory for their lengths too.
        if (lengths := views[4 * array.offset :: 4]).min(initial=0) < 0:
            raise ValueError("a string view has a negative length")
    else:
        return None
    return np.maximum(lengths, 0, dtype=np.int64)


SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3
_COMPRESSIONS = {0: "lz4", 1: "zstd"}
_PAIR = struct.Struct("<QQ")
_MESSAGE_HEAD = struct.Struct("<I5H2xiIhB5x")


class Message(NamedTuple):
    """One complete IPC message."""

    content: bytes
    kind: int
    # The estimated size after decompression.
    nbytes: int = 0
    compression: str | None = None
    # For a dictionary: its id, and whether it extends or replaces the previous one.
    id: int = 0
    is_delta: bool = False


def get_body_length(buffer: bytes | bytearray) -> int:
    """Return the body length from the message header at the start of `buffer`."""
    return _read_integer(buffer, _find_field(buffer, _follow_offset(buffer, 8), 3), "<Q")


def get_message_kind(buffer: bytes | bytearray) -> int:
    """Return the message type from the complete header at the start of `buffer`."""
    return _read_integer(buffer, _find_field(buffer, _follow_offset(buffer, 8), 1), "<B")


def build_schema_message(footer: bytes) -> bytes:
    """Return a Message, without its prefix, whose header is the Schema within a file's footer.

    pyarrow can serialize a footer's schema too, but renumbers its dictionary ids.
    """
    root = int.from_bytes(footer[:4], "little")
    version = _read_integer(footer, _find_field(footer, root, 0), "<h")
    schema_offset = _MESSAGE_HEAD.size + _follow_offset(footer, _find_field(footer, root, 1))
    # The root offset; a vtable for version, header_type and header; and the table, at byte 16.
    head = _MESSAGE_HEAD.pack(16, 10, 12, 8, 10, 4, 12, schema_offset - 20, version, SCHEMA)
    return head + footer + bytes(-len(footer) % 8)


def parse_message(content: bytes) -> Message:
    """Parse the header in `content`, and estimate its size from the array and buffer lengths."""
    root = _follow_offset(content, 8)
    kind = get_message_kind(content)
    if kind not in (DICTIONARY, RECORD_BATCH):
        return Message(content, kind)
    batch = _follow_offset(content, _find_field(content, root, 2))
    id = 0
    is_delta = False
    if kind == DICTIONARY:
        id = _read_integer(content, _find_field(content, batch, 0), "<q")
        is_delta = bool(_read_integer(content, _find_field(content, batch, 2), "<B"))
        batch = _follow_offset(content, _find_field(content, batch, 1))
    row_count = _read_integer(content, _find_field(content, batch, 0), "<Q")
    arrays, buffers = (_read_pairs(content, _find_field(content, batch, index)) for index in (1, 2))
    compression = None
    buffer_bytes = sum(length for _, length in buffers)
    if compression_offset := _find_field(content, batch, 3):
        code = _read_integer(
            content, _find_field(content, _follow_offset(content, compression_offset), 0), "<B"
        )
        compression = _COMPRESSIONS.get(code)
    # Before version 5, compression was named in a message's own metadata.
    if compression_offset or _has_old_compression(content, root):
        body_offset = 8 + _read_integer(content, 4, "<I")
        buffer_bytes = sum(
            max(length, _read_integer(content, body_offset + offset, "<q"))
            for offset, length in buffers
            if length
        )
    cell_bytes = sum(
        length * (CELL_BYTES if length == row_count else ITEM_BYTES) for length, _ in arrays
    )
    nbytes = (
        BATCH_BYTES
        + ARRAY_BYTES * len(arrays)
        + max(buffer_bytes, cell_bytes, CELL_BYTES * row_count)
    )
    return Message(content, kind, nbytes, compression, id, is_delta)


def _has_old_compression(content: bytes, root: int) -> bool:
    header_bytes = 8 + _read_integer(content, 4, "<I")
    has_metadata = bool(_find_field(content, root, 4))
    return has_metadata and content.find(b"ARROW:experimental_compression", 0, header_bytes) >= 0


def _read_pairs(content: bytes, position: int) -> list[tuple[int, int]]:
    """Return the vector of uint64 pairs that the offset at `position` points to."""
    if not position:
        return []
    start = _follow_offset(content, position) + 4
    end = start + _PAIR.size * _read_integer(content, start - 4, "<I")
    return list(_PAIR.iter_unpack(content[start:end]))


def _read_integer(buffer: bytes | bytearray, position: int, struct_format: str) -> int:
    return int(struct.unpack_from(struct_format, buffer, position)[0]) if position else 0


def _follow_offset(buffer: bytes | bytearray, position: int) -> int:
    """Return the position that the relative offset at `position` points to."""
    return position + _read_integer(buffer, position, "<I")


def _find_field(buffer: bytes | bytearray, table: int, index: int) -> int:
    """Return the position of field `index` in a FlatBuffers `table`, or 0 if it has its default."""
    vtable = table - _read_integer(buffer, table, "<i")
    offset = (
        _read_integer(buffer, vtable + 4 + 2 * index, "<H")
        if 4 + 2 * index < _read_integer(buffer, vtable, "<H")
        else 0
    )
    return offset and table + offset
