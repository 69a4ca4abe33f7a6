"""Computes per-group moments of a tensor of any layout and dtype."""

import math
from collections.abc import Iterator

import numpy as np

from normserve.data.blocks import BLOCK_SIZE, copy_block
from normserve.data.dtypes import Array, Floats
from normserve.data.layout import Ints, move_features_last
from normserve.engine import compiler


def scan_groups(
    data: Array,
    axes: Ints,
    mask: Array | None,
    rows: Array,
    group_count: int,
    exponents: Array | None,
) -> Floats:
    """Return the state of `accumulate_group_moments`, of shape (6, group_count, features).

    `rows` has the group of each index of axis 0. If `exponents` is set, each group's features are
    first scaled by these powers of two.
    """
    state = np.zeros((6, group_count, math.prod(data.shape[axis] for axis in axes)))
    kernel = compiler.get_group_moments_kernel()
    # The cost per call of the NumPy fallback grows with `group_count`, so it gets larger chunks.
    chunk_size = BLOCK_SIZE if kernel else max(BLOCK_SIZE * 32, state[0].size)
    with np.errstate(all="ignore"):
        for row_slice, values in iter_dense_rows(data, axes, mask, chunk_size):
            if exponents is not None:
                np.ldexp(values, exponents[rows[row_slice], None], out=values)
            (kernel or _accumulate_reference)(values, rows[row_slice], state)
    return state


def iter_dense_rows(
    data: Array, axes: Ints, mask: Array | None, chunk_size: int
) -> Iterator[tuple[slice, Floats]]:
    """Yield slices of axis 0 as arrays of shape (rows, samples, features), NaN where masked.

    Each has about `chunk_size` elements, and overwrites the previous one.
    """
    if not data.size:
        return
    feature_count = math.prod(data.shape[axis] for axis in axes)
    mask = None if mask is None else move_features_last(np.broadcast_to(mask, data.shape), axes)[0]
    data = move_features_last(data, axes)[0]
    chunk_rows = max(1, chunk_size // data[:1].size)
    scratch = np.empty(data[:chunk_rows].shape)
    for start in range(0, len(data), chunk_rows):
        row_slice = slice(start, start + chunk_rows)
        values = scratch[: len(data[row_slice])]
        copy_block(data[row_slice], values)
        if mask is not None:
            np.copyto(values, np.nan, where=~mask[row_slice])
        yield row_slice, values.reshape(len(values), -1, feature_count)


def _accumulate_reference(values: Floats, rows: Array, state: Floats) -> None:
    """The NumPy reference of the kernel. It makes two passes, so its last bits differ."""
    count, pivot, mean, squares, low, high = state.reshape(6, -1)
    feature_count = values.shape[2]
    cells = np.broadcast_to(
        rows[:, None, None] * feature_count + np.arange(feature_count), values.shape
    )
    valid_mask = ~np.isnan(values)
    cells, values = cells[valid_mask], values[valid_mask]
    is_first = count[cells] == 0
    for statistic in (pivot, low, high):
        statistic[cells[is_first]] = values[is_first]
    np.minimum.at(low, cells, values)
    np.maximum.at(high, cells, values)
    batch_count, offsets = np.bincount(cells, minlength=len(count)), values - pivot[cells]
    batch_mean = np.bincount(cells, offsets, len(count)) / np.maximum(batch_count, 1)
    delta, weight = batch_mean - mean, batch_count / np.maximum(count + batch_count, 1)
    squares += np.bincount(cells, (offsets - batch_mean[cells]) ** 2, len(count))
    squares += delta * delta * count * weight
    mean += delta * weight
    count += batch_count
