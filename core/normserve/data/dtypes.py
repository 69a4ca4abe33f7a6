"""The supported dtypes, their names, and their precision."""

from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from normserve.errors import InvalidTensor
from normserve.utils.messages import format_value

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type DType = np.dtype[Any]

UINT8: DType = np.dtype(np.uint8)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        np.dtype(bool),
        *(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)),
        FLOAT16,
        BFLOAT16,
        FLOAT32,
        FLOAT64,
        np.dtype(np.complex64),
        np.dtype(np.complex128),
    )
}

# Untrusted strings are only looked up here: np.dtype() would also accept object and record types.
_DTYPES_BY_STRING: dict[str, DType] = DTYPES | {
    order + dtype.str[1:]: np.dtype(order + dtype.str[1:])
    for dtype in DTYPES.values()
    for order in ("", "<", ">", "=", "|")
    if dtype != BFLOAT16
}
_NAMES_BY_DTYPE = {dtype: name for name, dtype in DTYPES.items()}
_NAMES_BY_DTYPE |= {dtype.newbyteorder(): name for dtype, name in _NAMES_BY_DTYPE.items()}


def parse_dtype(value: object) -> DType:
    """Return the dtype for a name (`float32`), NumPy string (`>i2`), dtype or scalar type."""
    if isinstance(value, str) and value in _DTYPES_BY_STRING:
        return _DTYPES_BY_STRING[value]
    if isinstance(value, np.dtype) and value in _NAMES_BY_DTYPE:
        return value
    with suppress(TypeError):  # An abstract type, such as np.floating.
        if isinstance(value, type) and np.dtype(value) in _NAMES_BY_DTYPE:
            return np.dtype(value)
    raise InvalidTensor(
        f"Unsupported dtype {format_value(value)}. Use one of {', '.join(DTYPES)}, "
        "or a NumPy string such as '>i2'."
    )


def get_dtype_name(dtype: DType) -> str:
    """Return the name of a supported `dtype`, regardless of its byte order."""
    return _NAMES_BY_DTYPE.get(dtype) or _NAMES_BY_DTYPE[parse_dtype(dtype)]


def check_real_dtype(dtype: DType) -> None:
    """Raise `InvalidTensor` if `dtype` is complex or unsupported."""
    if parse_dtype(dtype).kind == "c":
        raise InvalidTensor(
            f"{dtype.name} data cannot be normalized. "
            "Send its magnitudes, or its real and imaginary parts as features."
        )


def parse_output_dtype(value: object) -> DType:
    """Parse `value`, and raise `InvalidTensor` for a boolean, complex or non-native dtype."""
    dtype = parse_dtype(value)
    if not dtype.isnative:
        raise InvalidTensor(f"A result is little-endian, so it cannot be {dtype.str}.")
    if dtype.kind in "bc":
        raise InvalidTensor(f"A result cannot be {dtype.name}. Use a float or integer dtype.")
    return dtype


def get_default_result_dtype(dtype: DType) -> DType:
    return FLOAT64 if dtype.kind == "f" and dtype.itemsize == 8 else FLOAT32


def is_exact_in_float32(dtype: DType) -> bool:
    """Return whether float32 represents every value of the real `dtype` exactly."""
    return dtype.itemsize <= 2 or (dtype.kind == "f" and dtype.itemsize == 4)


def is_float_dtype(name: str | None) -> bool:
    """Return whether `name`, the `dtype` of a spec, is set to a floating-point type."""
    return name is not None and parse_dtype(name).kind not in "iu"


CONSTANT_TOLERANCE = 4 * 2.0**-52


def is_constant(low: Floats, high: Floats) -> Array:
    """Return whether `low` and `high` differ only by rounding error, at any magnitude."""
    with np.errstate(all="ignore"):
        return high - low <= CONSTANT_TOLERANCE * np.maximum(np.abs(low), np.abs(high))
