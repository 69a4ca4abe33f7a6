"""Converts Arrow columns to and from NumPy, and to types that Arrow's compute functions support."""

from contextlib import suppress

import numpy as np

from normserve.data.dtypes import Array
from normserve.utils.imports import guard_optional_import

with guard_optional_import("pyarrow", "A table"):
    import pyarrow as pa

# Polars stores text as views, which few compute functions support.
_VIEW_REPLACEMENTS = {
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
}


def combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    """Return the chunked `column` as one array. A single chunk is not copied."""
    if column.num_chunks == 1:
        return column.chunk(0)
    return column.combine_chunks() if column.num_chunks else pa.nulls(0, column.type)


def to_values_and_nulls(column: pa.Array | pa.ChunkedArray) -> tuple[Array, Array | None]:
    """Return the values of a primitive `column` and its null mask. Null values are arbitrary."""
    array = combine_chunks(column) if isinstance(column, pa.ChunkedArray) else column
    if not array.null_count:
        return array.to_numpy(zero_copy_only=False), None
    # Arrow's conversions process nulls one at a time.
    (validity, data) = array.buffers()
    offset = array.offset
    length = len(array)
    non_null_array = pa.Array.from_buffers(array.type, length, [None, data], offset=offset)
    packed = np.frombuffer(validity, np.uint8)[offset // 8 :]
    bit_offset = offset % 8
    is_valid = np.unpackbits(packed, count=bit_offset + length, bitorder="little")[bit_offset:]
    return non_null_array.to_numpy(zero_copy_only=False), is_valid == 0


def to_arrow_array(values: Array, nulls: Array | None) -> pa.Array:
    """Return `values` as an Arrow array, with nulls where `nulls` is true."""
    non_null_array = pa.array(values)
    if nulls is None:
        return non_null_array
    validity = pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    return pa.Array.from_buffers(
        non_null_array.type, len(non_null_array), [validity, non_null_array.buffers()[1]]
    )


def decode_dictionary_and_views(array: pa.Array) -> pa.Array:
    """Return `array` without dictionary encoding or views, where Arrow supports the cast."""
    if pa.types.is_dictionary(array.type):
        with suppress(pa.ArrowNotImplementedError):
            return decode_dictionary_and_views(array.dictionary).take(array.indices)
    target_type = _VIEW_REPLACEMENTS.get(array.type.id)
    return array if target_type is None else array.cast(target_type)


def replace_dictionary_views(schema: pa.Schema) -> pa.Schema:
    """Return `schema` without views as dictionary values, as the Parquet writer requires."""
    fields = list(schema)
    for index, arrow_type in enumerate(schema.types):
        if pa.types.is_dictionary(arrow_type) and arrow_type.value_type.id in _VIEW_REPLACEMENTS:
            dictionary_type = pa.dictionary(
                arrow_type.index_type,
                _VIEW_REPLACEMENTS[arrow_type.value_type.id],
                arrow_type.ordered,
            )
            fields[index] = fields[index].with_type(dictionary_type)
    return pa.schema(fields, schema.metadata)
