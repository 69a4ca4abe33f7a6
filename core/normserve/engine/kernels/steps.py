"""Kernels for one step of a longer formula, in place on a cache-sized block."""

from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.engine.kernels.pointers import get_pointer, jit_inline, offset_pointer, select


def run_step(table: Array, run_length: int, values: Array) -> None:
    """Fill, clip or scale `values`, for a `table` of one, two or four rows respectively.

    The columns of `table` are used cyclically, each for `run_length` values.
    """
    row_count, feature_count = table.shape
    first, start, feature = get_pointer(table), 0, 0
    while start < len(values):
        x, remaining = offset_pointer(get_pointer(values), start), len(values) - start
        if run_length == 1:
            _run_segment(row_count, x, min(feature_count, remaining), first, feature_count, 1)
            start += feature_count
        else:
            _run_segment(row_count, x, run_length, offset_pointer(first, feature), feature_count, 0)
            start, feature = start + run_length, (feature + 1) % feature_count


@jit_inline
def _run_segment(row_count: int, x: Any, count: int, a: Any, width: int, step: int) -> None:
    b, c, d = offset_pointer(a, width), offset_pointer(a, 2 * width), offset_pointer(a, 3 * width)
    if row_count == 1:
        for i in range(count):
            x[i] = select(x[i] == x[i], x[i], a[i * step])
    elif row_count == 2:
        for i in range(count):
            raised = select(x[i] < a[i * step], a[i * step], x[i])
            x[i] = select(raised > b[i * step], b[i * step], raised)
    else:
        for i in range(count):
            x[i] = (x[i] - a[i * step]) / b[i * step] * c[i * step] + d[i * step]


def swap_nan(values: Array, nan_mask: Array, restore: bool) -> None:
    """Replace NaN in `values` by 0.5, and record it in `nan_mask`. If `restore`, undo that."""
    x, flags, float_type = get_pointer(values), get_pointer(nan_mask), values.dtype.type
    placeholder, nan = float_type(0.5), float_type(np.nan)
    if restore:
        for i in range(len(values)):
            x[i] = select(flags[i] != 0, nan, x[i])
    else:
        for i in range(len(values)):
            value = x[i]
            flags[i] = value != value
            x[i] = select(value == value, value, placeholder)
