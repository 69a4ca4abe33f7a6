"""Reads and writes ND4J arrays in the format of `Nd4j.write`.

The format is parsed here because its only library is ND4J itself, which needs a JVM. docs/jvm.md
describes the format's generations, G0 to G4.
"""

import math
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from normserve.data.dtypes import DTYPES, FLOAT32, FLOAT64, Array, get_dtype_name
from normserve.data.layout import Ints, Layout, compute_row_major_strides
from normserve.errors import DecodeError, Truncated, UnsupportedFormat
from normserve.io.codecs.base import ArrayCodec, Codec
from normserve.io.codecs.jvm.stream import (
    PRECISION_DTYPES,
    DataInputReader,
    as_floats,
    encode_int32,
    encode_int64,
    encode_utf,
    get_complex_dtype,
    get_precision_name,
    to_big_endian_bytes,
)
from normserve.limits import Limits
from normserve.spec import options
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value

_UNSIGNED = 1 << 23
# Each dtype's name in a file, and its bits in the `extras` field of G4's shape information.
_TYPES = {
    "bfloat16": ("BFLOAT16", 1 << 11),
    "float16": ("HALF", 1 << 12),
    "float32": ("FLOAT", 1 << 13),
    "float64": ("DOUBLE", 1 << 14),
    "int8": ("BYTE", 1 << 15),
    "int16": ("SHORT", 1 << 16),
    "int32": ("INT", 1 << 17),
    "int64": ("LONG", 1 << 18),
    "bool": ("BOOL", 1 << 19),
    "uint8": ("UBYTE", 1 << 15 | _UNSIGNED),
    "uint16": ("UINT16", 1 << 16 | _UNSIGNED),
    "uint32": ("UINT32", 1 << 17 | _UNSIGNED),
    "uint64": ("UINT64", 1 << 18 | _UNSIGNED),
}
_DTYPES_BY_NAME = {name: DTYPES[dtype] for dtype, (name, _) in _TYPES.items()}
_TYPE_BITS = (1 << 21) - (1 << 11) | _UNSIGNED
_SPARSE, _EMPTY = 2, 8
_G2_MODES = dict.fromkeys(("HEAP", "DIRECT", "JAVACPP"), "G2")
_GENERATIONS = _G2_MODES | {"LONG_SHAPE": "G3", "MIXED_DATA_TYPES": "G4"}
ALLOCATION_MODES = tuple(map(encode_utf, _GENERATIONS))
# Only G1, G2 and G4 are written. A reply uses the one that the sender's ND4J can read.
_REPLY_GENERATION = {"G0": "G1", "G1": "G1", "G2": "G2", "G3": "G2", "G4": "G4"}


class Nd4jCodec(ArrayCodec):
    name = "nd4j"
    media_types = ("application/x-nd4j",)
    relative_cost = 2
    options = MappingProxyType(
        {"generation": options.OneOf("G1", "G2", "G4"), "swapped_widths": options.flag}
    )

    def __init__(self, *, generation: str = "G4", swapped_widths: bool = False) -> None:
        self._generation = generation
        self._swapped_widths = swapped_widths

    def matches_signature(self, prefix: bytes) -> bool:
        precision_offset = 4 + 8 * int.from_bytes(prefix[:4])
        return prefix.startswith(ALLOCATION_MODES) or prefix[precision_offset:].startswith(
            tuple(map(encode_utf, PRECISION_DTYPES))
        )

    def read(self, body: Buffer, limits: Limits) -> tuple[Array, Codec]:
        reader = DataInputReader(body)
        if body[:2] == b"\0\0":
            array, generation = _read_legacy_array(reader, limits, self._swapped_widths)
        else:
            array, generation = read_array(reader, limits)
        reader.check_end("the array")
        return array, _CODECS[_REPLY_GENERATION[generation]]

    def write(self, array: Array) -> list[Buffer]:
        # Only the legacy layout supports complex numbers.
        if self._generation == "G1" or array.dtype.kind == "c":
            return _write_legacy_array(array)
        return write_array(array, self._generation)


_CODECS = {name: Nd4jCodec(generation=name) for name in _REPLY_GENERATION.values()}


def read_array(reader: DataInputReader, limits: Limits) -> tuple[Array, str]:
    """Read an array of G2, G3 or G4 (a shape buffer, then data), and return its generation too."""
    shape_buffer, generation = _read_buffer(reader, "the shape")
    rank = int(shape_buffer[0]) if len(shape_buffer) and shape_buffer.dtype.kind == "i" else -1
    if rank < 0 or (len(shape_buffer) != 2 * rank + 4 and (rank, len(shape_buffer)) != (0, 6)):
        preview = format_value(shape_buffer[:17].tolist())
        raise DecodeError(f"The array's shape information is damaged: {preview}.")
    limits.check_rank(range(rank))
    info = shape_buffer.tolist()
    shape = tuple(info[1 : rank + 1])
    strides = info[rank + 1 : 2 * rank + 1]
    extras = info[-3]
    if generation == "G2" and extras:
        raise DecodeError(
            f"The array is a view at offset {extras}, which ND4J itself reads wrongly. Save a "
            "dup() of it."
        )
    if extras & _SPARSE:
        raise UnsupportedFormat("The array is sparse. Save it as a dense one.")
    if extras & _EMPTY and not rank:
        shape, strides = (0,), [1]
    if extras & _EMPTY and not reader.remaining:
        type_bits = extras & _TYPE_BITS
        matching_dtypes = (
            DTYPES[dtype] for dtype, (_, bits) in _TYPES.items() if bits == type_bits
        )
        return _create_strided_view(
            np.empty(0, next(matching_dtypes, FLOAT32)), shape, strides
        ), generation
    data, _ = _read_buffer(reader, "the data")
    name, bits = _TYPES[get_dtype_name(data.dtype)]
    if extras & _TYPE_BITS not in (0, bits):
        raise DecodeError(
            f"The array's data is {name}, but its shape information names another dtype."
        )
    return _create_strided_view(data, shape, strides), generation


def write_array(array: Array, generation: str) -> list[Buffer]:
    """Encode an array in row-major order, as G2 or G4."""
    if generation == "G2" and array.dtype.name != "float16":
        array = as_floats(array, "G2")
    if generation == "G2" and array.ndim < 2:  # G2 releases require a rank of at least 2.
        array = array.reshape(1, -1)
    name, bits = _TYPES[get_dtype_name(array.dtype)]
    is_vector = array.ndim == 2 and 1 in array.shape
    extras = 0 if generation == "G2" else bits | (0 if array.size else _EMPTY)
    strides = (1, 1) if is_vector else compute_row_major_strides(array.shape)
    info = [array.ndim, *array.shape, *strides, extras, 1, ord("c")]
    mode, shape_type, encode_integer = (
        ("JAVACPP", "INT", encode_int32)
        if generation == "G2"
        else ("MIXED_DATA_TYPES", "LONG", encode_int64)
    )
    shape_buffer = (
        encode_utf(mode)
        + encode_integer(len(info))
        + encode_utf(shape_type)
        + b"".join(map(encode_integer, info))
    )
    return [
        shape_buffer + encode_utf(mode) + encode_integer(array.size) + encode_utf(name),
        to_big_endian_bytes(array),
    ]


def _read_buffer(reader: DataInputReader, field_name: str) -> tuple[Array, str]:
    mode = reader.read_utf(f"the mode of {field_name}")
    if mode not in _GENERATIONS:
        raise DecodeError(
            f"Expected an ND4J buffer for {field_name}, but its mode is {format_value(mode)}."
        )
    generation = _GENERATIONS[mode]
    count = reader.read_count(f"the length of {field_name}", is_64_bit=generation != "G2")
    name = reader.read_utf(f"the dtype of {field_name}")
    if name == "COMPRESSED":
        raise UnsupportedFormat(
            "The array is compressed. Decompress it in ND4J before it is saved."
        )
    if name not in _DTYPES_BY_NAME:
        raise UnsupportedFormat(
            f"Unsupported array dtype {format_value(name)}. Use one of "
            f"{', '.join(_DTYPES_BY_NAME)}."
        )
    return reader.read_array(count, _DTYPES_BY_NAME[name], field_name), generation


def _create_strided_view(buffer: Array, shape: Ints, strides: Sequence[int]) -> Array:
    """View `buffer` by `strides` alone, because the order flag in real files is often wrong."""
    layout = Layout.create(shape, strides=strides)
    if layout.size != len(buffer):
        raise DecodeError(
            f"The array has the shape {list(shape)}, but {len(buffer)} elements. It is damaged, "
            "or was saved from a view: save a dup() of it."
        )
    view = layout.create_view(buffer)
    if not view.transpose(layout.memory_order).flags.c_contiguous:
        raise DecodeError(
            f"The strides {list(strides)} make elements of shape {list(shape)} overlap or leave "
            "gaps."
        )
    return view


def _read_legacy_array(
    reader: DataInputReader, limits: Limits, swapped_widths: bool
) -> tuple[Array, str]:
    """Read an array of G0 or G1, or one from `writeComplex`, and return its generation too."""
    rank = reader.read_count("the rank")
    limits.check_rank(range(rank))
    shape = tuple(reader.read_count("the shape") for _ in range(rank))
    strides = [reader.read_int32("the strides") for _ in range(rank)]
    precision = reader.read_utf("the precision")
    number_kind = reader.read_utf("the word real or complex")
    if precision not in PRECISION_DTYPES or number_kind not in ("real", "complex"):
        raise DecodeError(
            f"Expected float or double, and real or complex, but got {format_value(precision)} and "
            f"{format_value(number_kind)}."
        )
    size = math.prod(shape)
    dtype = PRECISION_DTYPES[precision]
    if number_kind == "complex":  # Its strides count real and imaginary parts.
        data = reader.read_array(size, get_complex_dtype(dtype), "the data")
        return _create_strided_view(data, shape, [stride // 2 for stride in strides]), "G1"
    next_bytes = reader.peek(10)
    if next_bytes.startswith(ALLOCATION_MODES) or (
        size and any(mode.startswith(next_bytes) for mode in ALLOCATION_MODES)
    ):
        return _create_strided_view(_read_buffer(reader, "the data")[0], shape, strides), "G1"
    # ND4J 0.0.3.5 to 0.0.3.5.5.2 wrote "float" before doubles, and "double" before floats.
    if size and precision == "float" and reader.remaining == 8 * size:
        dtype = FLOAT64
    elif size and precision == "double" and reader.remaining == 4 * size:
        if not swapped_widths:
            raise Truncated(
                "The array has half the bytes that its doubles need. It is truncated, unless ND4J "
                "0.0.3.5 wrote it: then convert it with swapped_widths=true."
            )
        dtype = FLOAT32
    return _create_strided_view(reader.read_array(size, dtype, "the data"), shape, strides), "G0"


def _write_legacy_array(array: Array) -> list[Buffer]:
    array = as_floats(np.atleast_2d(array), "G1")
    component_count = 2 if array.dtype.kind == "c" else 1
    is_vector = array.ndim == 2 and 1 in array.shape
    strides = [
        component_count * stride
        for stride in ((1, 1) if is_vector else compute_row_major_strides(array.shape))
    ]
    header = b"".join(map(encode_int32, [array.ndim, *array.shape, *strides])) + encode_utf(
        get_precision_name(array)
    )
    if component_count == 2:
        return [header + encode_utf("complex"), to_big_endian_bytes(array)]
    buffer = (
        encode_utf("HEAP")
        + encode_int32(array.size)
        + encode_utf(get_precision_name(array).upper())
    )
    return [header + encode_utf("real") + buffer, to_big_endian_bytes(array)]
