"""Binary search kernels for rows of quantiles."""

from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.engine.kernels.pointers import (
    allocate_on_stack,
    get_pointer,
    jit_inline,
    offset_pointer,
    select,
)

# The number of interleaved searches.
_SEARCH_BATCH_SIZE = 256


def compute_ranks(values: Array, features: Array, rows: Array, ranks: Array) -> None:
    """Write the rank of each of `values` in its feature's row to `ranks`; see `reference`."""
    x = get_pointer(values)
    feature = get_pointer(features)
    table = get_pointer(rows)
    out = get_pointer(ranks)
    count, indices = rows.shape[1], allocate_on_stack(feature)
    for start in range(0, len(values), _SEARCH_BATCH_SIZE):
        width = min(_SEARCH_BATCH_SIZE, len(values) - start)
        _search_batch(
            table,
            count,
            offset_pointer(x, start),
            offset_pointer(feature, start),
            width,
            False,
            indices,
        )
        for i in range(width):
            value, first = x[start + i], feature[start + i] * count
            row, below = offset_pointer(table, first), indices[i] - first
            if not row[0] < value < row[count - 1]:
                out[start + i] = value if np.isnan(value) else 0.0 if value <= row[0] else 1.0
            elif row[below + 1] > value:
                out[start + i] = (below + (value - row[below]) / (row[below + 1] - row[below])) / (
                    count - 1
                )
            else:
                out[start + i] = (
                    (below + 1 + _find_last_less_equal(row, count, value)) / 2 / (count - 1)
                )


def snap_to_targets(
    values: Array, features: Array, lower: Array, upper: Array, targets: Array, results: Array
) -> None:
    """Replace `values` within an interval by its entry of `targets`; see `engine.reference`."""
    x, feature, out = get_pointer(values), get_pointer(features), get_pointer(results)
    low, high, target = get_pointer(lower), get_pointer(upper), get_pointer(targets)
    count, indices = lower.shape[1], allocate_on_stack(feature)
    for start in range(0, len(values), _SEARCH_BATCH_SIZE):
        width = min(_SEARCH_BATCH_SIZE, len(values) - start)
        _search_batch(
            low,
            count,
            offset_pointer(x, start),
            offset_pointer(feature, start),
            width,
            True,
            indices,
        )
        for i in range(width):
            value, index = x[start + i], indices[i]
            is_inside = (low[index] <= value) & (value <= high[index])
            out[start + i] = select(is_inside, target[index], value)


@jit_inline
def _search_batch(
    table: Any, count: int, x: Any, feature: Any, width: int, is_inclusive: bool, indices: Any
) -> None:
    """Write to `indices` the last entry below `x[i]` in each row of `table`, or else the first."""
    for i in range(width):
        indices[i] = feature[i] * count
    # The searches are interleaved and branch-free, so that their loads overlap.
    while count > 1:
        half = count // 2
        for i in range(width):
            entry = table[indices[i] + half]
            indices[i] += select(entry <= x[i] if is_inclusive else entry < x[i], half, 0)
        count -= half


@jit_inline
def _find_last_less_equal(row: Any, count: int, value: float) -> int:
    index = 0
    while count > 1:
        half = count // 2
        index += select(row[index + half] <= value, half, 0)
        count -= half
    return index
