"""Reads and writes jblas matrices, real and complex, in the format of its `save`.

The format is parsed here because its only library is jblas itself, which needs a JVM.
"""

import numpy as np

from normserve.data.dtypes import FLOAT64, Array
from normserve.data.layout import Layout
from normserve.errors import DecodeError, InvalidTensor
from normserve.io.codecs.base import ArrayCodec, Codec
from normserve.io.codecs.jvm.stream import (
    PRECISION_DTYPES,
    DataInputReader,
    as_floats,
    encode_int32,
    encode_utf,
    get_complex_dtype,
    get_precision_name,
    to_big_endian_bytes,
)
from normserve.limits import Limits
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value


class JblasCodec(ArrayCodec):
    name = "jblas"
    media_types = ("application/x-jblas",)
    relative_cost = 4

    def matches_signature(self, prefix: bytes) -> bool:
        return prefix.startswith(tuple(map(encode_utf, PRECISION_DTYPES)))

    def read(self, body: Buffer, limits: Limits) -> tuple[Array, Codec]:
        reader = DataInputReader(body)
        precision = reader.read_utf("the precision")
        if precision not in PRECISION_DTYPES:
            raise DecodeError(
                f"A jblas matrix starts with double or float, but got {format_value(precision)}."
            )
        columns, rows, count = map(reader.read_count, ("the columns", "the rows", "the length"))
        if count not in (rows * columns, 2 * rows * columns):
            raise DecodeError(f"A {rows} x {columns} matrix cannot have {count} numbers.")
        # Up to 1.2.3, jblas wrote the numbers of a float matrix as doubles.
        is_widened = precision == "float" and count and reader.remaining == 8 * count
        dtype = FLOAT64 if is_widened else PRECISION_DTYPES[precision]
        # Only `count` distinguishes a complex matrix from a real one.
        dtype = dtype if count == rows * columns else get_complex_dtype(dtype)
        buffer = reader.read_array(rows * columns, dtype, "the data")
        reader.check_end("the matrix")
        if is_widened:
            with np.errstate(all="ignore"):
                narrowed = buffer.astype(
                    PRECISION_DTYPES[precision]
                    if dtype == FLOAT64
                    else get_complex_dtype(PRECISION_DTYPES[precision])
                )
            if np.any(np.isfinite(buffer) & ~np.isfinite(narrowed)):
                raise DecodeError("The float matrix holds a number that is too large for a float.")
            buffer = narrowed
        return Layout.create((rows, columns), strides=(1, rows)).create_view(buffer), self

    def write(self, array: Array) -> list[Buffer]:
        if array.ndim > 2:
            raise InvalidTensor(
                f"A jblas matrix has two axes, but this tensor has the shape {array.shape}."
            )
        # One sample is one row.
        matrix = as_floats(np.atleast_2d(array), "jblas")
        rows, columns = matrix.shape
        count = matrix.size * (2 if matrix.dtype.kind == "c" else 1)
        return [
            encode_utf(get_precision_name(matrix))
            + encode_int32(columns)
            + encode_int32(rows)
            + encode_int32(count),
            to_big_endian_bytes(matrix.T),
        ]
