"""NumPy's .npy files. Nothing is ever unpickled."""

import io
from typing import IO

from numpy.lib import format as npy

from normserve.data.dtypes import BFLOAT16, FLOAT32, Array, DType, parse_dtype
from normserve.data.layout import Ints, Layout
from normserve.errors import DecodeError, InvalidTensor, Truncated
from normserve.io.codecs.base import ArrayCodec, Codec, as_raw_bytes
from normserve.io.codecs.tensor_maps import view_bytes_as_array
from normserve.limits import Limits
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value

_MAX_HEADER_BYTES = 4096


class NpyCodec(ArrayCodec):
    name = "npy"
    media_types = ("application/x-npy", "application/npy")

    def matches_signature(self, prefix: bytes) -> bool:
        # Also match a truncated magic, whose first four bytes would be detected as a msgpack list.
        return len(prefix) > 1 and npy.MAGIC_PREFIX.startswith(prefix[: len(npy.MAGIC_PREFIX)])

    def read(self, body: Buffer, limits: Limits) -> tuple[Array, Codec]:
        header_stream = io.BytesIO(body[:_MAX_HEADER_BYTES])
        shape, fortran_order, dtype = read_header(header_stream, limits)
        data = memoryview(body)[header_stream.tell() :]
        expected = Layout.create(shape).size * dtype.itemsize
        check_length(len(data), expected)
        buffer = view_bytes_as_array(data, dtype)
        return buffer.reshape(shape, order="F" if fortran_order else "C"), self

    def write(self, array: Array) -> list[Buffer]:
        # The format has no name for bfloat16, and float32 holds it exactly.
        array = array.astype(FLOAT32) if array.dtype == BFLOAT16 else array
        header = io.BytesIO()
        npy.write_array_header_1_0(
            header, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
        )
        return [header.getvalue(), as_raw_bytes(array)]


def read_header(stream: IO[bytes], limits: Limits) -> tuple[Ints, bool, DType]:
    """Read the shape, whether the order is Fortran's, and the dtype."""
    try:
        major, _ = npy.read_magic(stream)
        parse = {
            1: npy.read_array_header_1_0,
            2: npy.read_array_header_2_0,
            3: npy.read_array_header_2_0,
        }[major]
        shape, fortran_order, dtype = parse(stream)
    # The header is a Python literal, whose parser raises many exception types.
    except Exception as error:
        raise DecodeError(
            f"The npy header is truncated or damaged: {format_value(error)}."
        ) from error
    if dtype.hasobject:
        raise InvalidTensor(
            "The npy file holds pickled objects. Only numbers are read, and nothing is ever "
            "unpickled."
        )
    limits.check_rank(shape)
    return Layout.create(tuple(map(int, shape))).shape, fortran_order, parse_dtype(dtype)


def check_length(actual: int, expected: int) -> None:
    if actual != expected:
        error_class, problem = (
            (Truncated, "is truncated") if actual < expected else (DecodeError, "has surplus bytes")
        )
        raise error_class(
            f"The npy file {problem}: its shape takes {expected} bytes, but it has {actual}."
        )
