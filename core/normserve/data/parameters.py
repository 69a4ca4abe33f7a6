"""Declares and parses the values of a spec that are NumPy arrays or dtypes."""

from dataclasses import MISSING, field
from typing import Any

from normserve.data.conversion import as_array
from normserve.data.dtypes import (
    FLOAT64,
    Floats,
    check_real_dtype,
    get_dtype_name,
    parse_output_dtype,
)
from normserve.data.python_values import from_nested


def parameter(*, required: bool = True) -> Any:
    """Declare a field of float64 numbers, one per feature, that is fitted or set in the spec."""
    default = MISSING if required else None
    return field(default=default, metadata={"parse": parse_numbers, "parameter": True})


def parse_numbers(value: object) -> Floats:
    if isinstance(value, list | tuple) or not hasattr(value, "__array__"):
        array = from_nested(value, FLOAT64)
    else:
        array = as_array(value)
        check_real_dtype(array.dtype)
        array = array.astype(FLOAT64, order="C")
    if not array.size:
        raise ValueError("one number for each feature")
    array.flags.writeable = False
    return array


def parse_output_dtype_name(value: object) -> str:
    return get_dtype_name(parse_output_dtype(value))
