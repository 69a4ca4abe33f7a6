"""The NumPy reference implementations of the kernels, which also run if numba is missing.

The reference of the affine kernel is `AffineForm.run`.
"""

from functools import partial

import numpy as np

from normserve.data.dtypes import Array
from normserve.engine.traceable_ops import look_up

# Rows that a fit sums before it updates its pivot. Cancellation costs at most this many roundings.
BLOCK_ROWS = 128


def create_moment_state(group_count: int, lane_count: int) -> Array:
    """Return an empty state: count, mean, mean's residual, sum of squared deviations, min, max."""
    state = np.zeros((6, group_count, lane_count))
    state[4], state[5] = np.inf, -np.inf
    return state


def accumulate_moments(data: Array, state: Array, repeats: int, run_length: int) -> None:
    """Add flat `data`, of shape (repeats, groups, run_length), to `state`, skipping NaN.

    The values of each run are distributed round-robin over the lanes of its group.
    """
    _, group_count, lane_count = state.shape
    for runs in data.reshape(repeats, group_count, run_length):
        for start in range(0, run_length, BLOCK_ROWS * lane_count):
            values = runs[:, start : start + BLOCK_ROWS * lane_count]
            block = np.full((group_count, -(-values.shape[1] // lane_count) * lane_count), np.nan)
            block[:, : values.shape[1]] = values
            _accumulate_block(block.reshape(group_count, -1, lane_count), state)


def _accumulate_block(block: Array, state: Array) -> None:
    # One pass is stable because deviations are taken from the running mean, or at first from a
    # value of the block itself (the shifted form in Chan, Golub and LeVeque, 1983).
    count, mean, residual, squares, lowest, highest = state
    valid_mask = ~np.isnan(block)
    first_valid = np.take_along_axis(block, valid_mask.argmax(axis=1, keepdims=True), axis=1)[:, 0]
    pivot = np.where(count == 0, first_valid, mean)
    deviations = np.where(valid_mask, block - pivot[:, None], 0.0)
    # cumsum adds strictly in order, like the kernel; sum may add pairwise.
    total = deviations.cumsum(axis=1)[:, -1]
    total_squares = (deviations * deviations).cumsum(axis=1)[:, -1]

    valid_count = valid_mask.sum(axis=1)
    residual_sum = count * residual
    step = (residual_sum + total) / (count + valid_count)
    updated = (
        count + valid_count,
        pivot + step,
        step - ((pivot + step) - pivot),
        squares + (residual_sum * residual + total_squares - (residual_sum + total) * step),
        np.fmin(lowest, np.fmin.reduce(block, axis=1)),
        np.fmax(highest, np.fmax.reduce(block, axis=1)),
    )
    np.copyto(state, updated, where=valid_count > 0)


def create_uint8_sums(group_count: int, lane_count: int) -> Array:
    """Return empty sums: count, sum, sum of squares, min and max."""
    sums = np.zeros((5, group_count, lane_count), np.int64)
    sums[3] = 255
    return sums


def accumulate_uint8(data: Array, sums: Array, repeats: int, run_length: int) -> None:
    """Like `accumulate_moments`, but for uint8 `data`, whose integer `sums` are exact."""
    _, group_count, lane_count = sums.shape
    for runs in data.reshape(repeats, group_count, run_length):
        for start in range(0, run_length, BLOCK_ROWS * lane_count):
            values = runs[:, start : start + BLOCK_ROWS * lane_count].astype(np.int64)
            aligned_length = values.shape[1] // lane_count * lane_count
            for block in (
                values[:, :aligned_length].reshape(group_count, -1, lane_count),
                values[:, None, aligned_length:],
            ):
                count, total, squares, lowest, highest = sums[..., : block.shape[2]]
                count += block.shape[1]
                total += block.sum(axis=1)
                squares += (block * block).sum(axis=1)
                np.minimum(lowest, block.min(axis=1, initial=255), out=lowest)
                np.maximum(highest, block.max(axis=1, initial=0), out=highest)


def compute_ranks(values: Array, features: Array, rows: Array) -> Array:
    """Return the ranks of `values`, from 0 to 1, in the ascending quantiles `rows[features]`.

    A value that equals several quantiles gets the midpoint of their ranks.
    """
    last, table, first = rows.shape[1] - 1, rows.ravel(), features * rows.shape[1]
    find_last = partial(_search_rows, table, first, last + 1, values)
    below = np.minimum(find_last(np.less) - first, last - 1)
    low, high = look_up(table, first + below), look_up(table, first + below + 1)
    tied = (below + 1 + find_last(np.less_equal) - first) / 2
    position = np.where(high == values, tied, below + (values - low) / (high - low))
    ranks = np.where(values >= look_up(table, first + last), 1.0, position / last)
    return np.where(values <= look_up(table, first), 0.0, ranks)


def snap_to_targets(
    values: Array, features: Array, lower: Array, upper: Array, targets: Array
) -> Array:
    """Replace each value that is within an interval from `lower` to `upper` by its target.

    The tables have an ascending row for each feature. Of overlapping intervals, the last wins.
    """
    width, lower_bounds = lower.shape[1], lower.ravel()
    index = _search_rows(lower_bounds, features * width, width, values, np.less_equal)
    is_inside = (look_up(lower_bounds, index) <= values) & (values <= look_up(upper.ravel(), index))
    return np.where(is_inside, look_up(targets.ravel(), index), values)


def _search_rows(table: Array, first: Array, width: int, values: Array, compare: np.ufunc) -> Array:
    """Return the last index in each row at which `compare(entry, value)` holds, or else `first`."""
    index = first
    while width > 1:
        index = index + width // 2 * compare(look_up(table, index + width // 2), values)
        width -= width // 2
    return index
