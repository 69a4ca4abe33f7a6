"""Tensors as files, in any of the encodings that the service takes."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.data.dtypes import is_exact_in_float32
from normserve.data.tables.records import as_dicts
from normserve.data.tensor import Batch, Tensor, as_batch, list_tensors, map_batch
from normserve.errors import InvalidInput, InvalidTensor
from normserve.io.codecs import (
    CODECS,
    JSON_LINES,
    detect_codec,
    detect_file_codec,
    get_codec_by_name,
    get_codec_by_suffix,
)
from normserve.io.codecs.base import Codec
from normserve.io.codecs.documents import DocumentCodec
from normserve.io.codecs.jvm.stream import as_floats
from normserve.io.codecs.records import RecordBody
from normserve.io.codecs.table_codecs import BoundedSink, TableCodec
from normserve.limits import LOCAL_LIMITS, Limits, MemoryCategory
from normserve.spec.options import flag, parse_options
from normserve.utils.files import Buffer, Destination, Source, read_bytes, write_bytes
from normserve.utils.messages import format_values

if TYPE_CHECKING:
    from normserve.data.tables.table import Table


def load_tensor(
    source: Source | Buffer,
    *,
    format: str | None = None,
    complex: bool = False,
    limits: Limits = LOCAL_LIMITS,
    **options: Any,
) -> Batch:
    """Read a `Tensor`, or a map of them, from a path, a binary stream or bytes."""
    content = source if isinstance(source, Buffer) else read_bytes(source)
    if format is None and isinstance(source, str | os.PathLike):
        format = detect_file_codec(source, content).name
    return loads_tensor(content, format=format, complex=complex, limits=limits, **options)


def loads_tensor(
    data: Buffer,
    *,
    format: str | None = None,
    complex: bool = False,
    limits: Limits = LOCAL_LIMITS,
    **options: Any,
) -> Batch:
    """Decode a `Tensor`, or a map of them, from `data`. `complex` converts reals to complex."""
    codec = detect_codec(data) if format is None else get_codec_by_name(format)
    batch, _ = codec.with_options(options).decode(data, limits)
    return map_batch(
        batch,
        lambda tensor: _copy_to_native_layout(as_complex(tensor, limits) if complex else tensor),
    )


def dumps_tensor(data: Any, *, format: str, **options: Any) -> bytes:
    """Return the bytes of a file for an array, a `Tensor`, or a map of them."""
    return _encode_with_options(data, get_codec_by_name(format), options)


def save_tensor(
    data: Any, destination: Destination, *, format: str | None = None, **options: Any
) -> None:
    """Write a tensor to a stream, or atomically to a path, whose suffix may name the format."""
    suffix_codec = (
        get_codec_by_suffix(destination) if isinstance(destination, str | os.PathLike) else None
    )
    if (codec := suffix_codec if format is None else get_codec_by_name(format)) is None:
        raise InvalidInput(
            "Cannot infer the format from a file suffix. Give format= as one of "
            f"{', '.join(CODECS)}."
        )
    write_bytes(destination, _encode_with_options(data, codec, options))


def _encode_with_options(data: object, codec: Codec, options: Mapping[str, object]) -> bytes:
    return b"".join(codec.with_options(options).encode(as_batch(data)))


def convert_tensor(
    content: Buffer, source: Codec, target: Codec, limits: Limits, options: Mapping[str, Any]
) -> bytes:
    """Convert `content` from `source` to `target`.

    Each option goes to the codecs that accept it.
    """
    parsed_options = parse_options(
        f"Converting {source.name} to {target.name}",
        {"complex": flag, **source.options, **target.options},
        options,
    )
    source, target = (
        codec.with_options(
            {key: parsed_options[key] for key in parsed_options if key in codec.options}
        )
        for codec in (source, target)
    )
    if isinstance(source, TableCodec) and isinstance(target, TableCodec):
        return _write_tables(
            _read_tables(content, source, target.has_types, limits), target, limits
        )
    is_json_lines = JSON_LINES in (source, target) and not parsed_options.get("complex")
    if is_json_lines:
        converted = _convert_records(content, source, target, limits)
        if converted is not None:
            return converted
    batch, _ = source.decode(content, limits)
    if isinstance(batch, Tensor) and batch.left_out:
        raise InvalidTensor(
            f"{target.name} holds only numbers, so the columns {format_values(batch.left_out)} "
            "would be lost."
        )
    if parsed_options.get("complex"):
        batch = map_batch(batch, lambda tensor: as_complex(tensor, limits))
    arrays = [
        array
        for tensor in list_tensors(batch)
        for array in (tensor.data, tensor.mask)
        if array is not None
    ]
    limits.reserve(
        MemoryCategory.RESULT,
        sum(target.estimate_encoding_memory(array.shape, array.dtype) for array in arrays),
        "The result",
    )
    return b"".join(target.encode(batch))


def _read_tables(
    content: Buffer, source: TableCodec, infer_types: bool, limits: Limits
) -> list[Table]:
    """Read the tables in `content`. With `infer_types`, numeric text is converted to numbers."""
    tables = source.read_tables(content, limits)[0]
    return (
        [tables[0].concatenate(tables).convert_numeric_text()]
        if infer_types and not source.has_types
        else tables
    )


def _write_tables(tables: list[Table], target: TableCodec, limits: Limits) -> bytes:
    sink = BoundedSink(limits)
    target.write_tables(tables, sink)
    return sink.getvalue()


def _convert_records(content: Buffer, source: Codec, target: Codec, limits: Limits) -> bytes | None:
    """Convert `content` with all fields, or return None if `source` or `target` has no records."""
    if isinstance(source, TableCodec):
        from normserve.io.codecs.record_tables import convert_table_to_records

        tables = _read_tables(content, source, True, limits)
        sink = BoundedSink(limits)
        if tables[0].names is None:
            return None
        for table in tables:
            rows = convert_table_to_records(table, limits)
            sink.write(b"".join(target.write_records(RecordBody(rows, "list"))))
        return sink.getvalue()
    if not (isinstance(target, TableCodec | DocumentCodec) or target is JSON_LINES):
        return None
    records, _ = source.read_body(content, limits)
    if not isinstance(records, RecordBody):
        return None
    if isinstance(target, TableCodec):
        from normserve.io.codecs.record_tables import convert_records_to_table

        return _write_tables([convert_records_to_table(records, limits)], target, limits)
    return b"".join(target.write_records(replace(records, rows=list(as_dicts(records.rows)))))


def as_complex(tensor: Tensor, limits: Limits) -> Tensor:
    if tensor.data.dtype.kind == "c":
        return tensor
    dtype = np.dtype(np.complex64 if is_exact_in_float32(tensor.data.dtype) else np.complex128)
    limits.reserve(MemoryCategory.DECODED, tensor.data.size * dtype.itemsize, "The complex tensor")
    return replace(tensor, data=as_floats(tensor.data, "A complex tensor").astype(dtype))


def _copy_to_native_layout(tensor: Tensor) -> Tensor:
    """Return a writable, row-major copy of `tensor` in native byte order."""
    return replace(tensor, data=tensor.data.astype(tensor.data.dtype.newbyteorder("="), order="C"))
