"""Reads and writes the big-endian fields and float arrays of Java's DataOutputStream.

Python's libraries for Java streams handle serialized objects, not raw fields. `struct` parses the
numbers, but neither supports Java's modified UTF-8 nor reports which field was truncated.
"""

import struct
from typing import Any

import numpy as np

from normserve.data.dtypes import BFLOAT16, FLOAT32, FLOAT64, Array, DType, is_exact_in_float32
from normserve.errors import DecodeError, InvalidTensor, LimitExceeded, Truncated
from normserve.io.codecs.base import as_raw_bytes

# The precision names in ND4J and jblas files.
PRECISION_DTYPES = {"float": FLOAT32, "double": FLOAT64}


def get_precision_name(array: Array) -> str:
    """Return "float" or "double" for the real component type of `array`."""
    return "float" if array.real.itemsize == 4 else "double"


def as_floats(array: Array, encoding: str) -> Array:
    """Convert a real `array` to float32 or float64, for an `encoding` that has only floats."""
    if array.dtype.kind == "c" or (array.dtype.kind == "f" and array.itemsize >= 4):
        return array
    if array.dtype.kind in "iu" and array.size and max(int(array.max()), -int(array.min())) > 2**53:
        raise InvalidTensor(
            f"{encoding} holds only floats, which would round these large integers."
        )
    return array.astype(FLOAT32 if is_exact_in_float32(array.dtype) else FLOAT64)


def to_big_endian_bytes(array: Array) -> memoryview:
    """Return the elements as big-endian bytes, in row-major order."""
    if array.dtype == BFLOAT16:
        array = array.view(np.uint16)
    return as_raw_bytes(array.astype(array.dtype.newbyteorder(">"), order="C", copy=False))


def get_complex_dtype(real_dtype: DType) -> DType:
    return np.dtype(f"c{2 * real_dtype.itemsize}")


class DataInputReader:
    """A bounds-checked sequential reader. `field_name` identifies the field in error messages."""

    def __init__(self, buffer: bytes | bytearray | memoryview) -> None:
        self._buffer = memoryview(buffer)
        self.position = 0

    @property
    def remaining(self) -> int:
        return len(self._buffer) - self.position

    def read_bytes(self, count: int, field_name: str) -> memoryview:
        if count > self.remaining:
            raise Truncated(
                f"The file is truncated: {field_name} takes {count} bytes from byte "
                f"{self.position}, but only {self.remaining} are left."
            )
        self.position += count
        return self._buffer[self.position - count : self.position]

    def peek(self, count: int) -> bytes:
        return bytes(self._buffer[self.position : self.position + count])

    def check_end(self, field_name: str) -> None:
        if self.remaining:
            raise DecodeError(f"There are {self.remaining} surplus bytes after {field_name}.")

    def read_boolean(self, field_name: str) -> bool:
        return bool(self._read_number(">?", field_name))

    def read_float64(self, field_name: str) -> float:
        return float(self._read_number(">d", field_name))

    def read_count(self, field_name: str, *, is_64_bit: bool = False) -> int:
        """Read a non-negative 32-bit length, or a 64-bit one if `is_64_bit`."""
        if (number := int(self._read_number(">q" if is_64_bit else ">i", field_name))) < 0:
            raise DecodeError(f"The file is damaged: {field_name} is {number}.")
        return number

    def read_array(self, count: int, dtype: DType, field_name: str) -> Array:
        """Read the next `count` elements, without a copy where the dtype allows it."""
        raw = self.read_bytes(count * dtype.itemsize, field_name)
        if dtype == BFLOAT16:  # bfloat16 has no big-endian dtype.
            return np.frombuffer(raw, ">u2").astype(np.uint16).view(BFLOAT16)
        if dtype.kind == "b":
            return np.asarray(np.frombuffer(raw, np.uint8) != 0)
        return np.frombuffer(raw, dtype.newbyteorder(">"))

    def read_int32(self, field_name: str) -> int:
        return int(self._read_number(">i", field_name))

    def read_utf(self, field_name: str) -> str:
        raw = bytes(self.read_bytes(self._read_number(">H", field_name), field_name))
        try:
            # Java encodes NUL in two bytes, and each surrogate of a pair separately.
            with_surrogates = raw.replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
            return with_surrogates.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError as error:
            raise DecodeError(f"The file is damaged: {field_name} is not text.") from error

    def _read_number(self, struct_format: str, field_name: str) -> Any:
        return struct.unpack(
            struct_format, self.read_bytes(struct.calcsize(struct_format), field_name)
        )[0]


def encode_boolean(value: bool) -> bytes:
    return struct.pack(">?", value)


def encode_float64(value: float) -> bytes:
    return struct.pack(">d", value)


def encode_int64(value: int) -> bytes:
    return struct.pack(">q", value)


def encode_int32(value: int) -> bytes:
    if not -(2**31) <= value < 2**31:
        raise LimitExceeded(f"This format stores counts as int32, which cannot hold {value}.")
    return struct.pack(">i", value)


def encode_utf(text: str) -> bytes:
    units = struct.iter_unpack(">H", text.encode("utf-16-be"))
    with_surrogates = "".join(chr(unit) for (unit,) in units)
    raw = with_surrogates.encode("utf-8", "surrogatepass").replace(b"\0", b"\xc0\x80")
    return struct.pack(">H", len(raw)) + raw
