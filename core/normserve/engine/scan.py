"""Runs the moment kernels over a tensor of any layout and dtype."""

import math

import numpy as np

from normserve.data.blocks import copy_block, iter_blocks
from normserve.data.dtypes import FLOAT32, FLOAT64, UINT8, Array, is_exact_in_float32
from normserve.data.layout import Ints, Layout, LayoutClass, move_features_last
from normserve.engine import compiler, reference, threads

# A few features are distributed over about this many lanes: enough to fill the vectors, and few
# enough that the prefetcher treats the kernel's four unrolled rows as one stream.
_TARGET_LANES = 64
# Runs of one feature at least this long are summed separately. Shorter ones get a lane per element.
_MIN_LONG_RUN_LENGTH = 128
_MAX_LANES = 65536
_STAGED_BLOCK_SIZE = 2**17
# Large data is partitioned by its size alone, so that results do not depend on the thread count.
_PART_SIZE, _MAX_PARTS = 2**23, 4


def scan_moments(
    data: Array, axes: Ints, mask: Array | None = None, exponents: Array | None = None
) -> Array:
    """Return the state of `reference.accumulate_moments`, of shape (6, *features, lanes).

    `mask` is boolean and broadcasts against `data`. `exponents` first scales each feature by a
    power of two.
    """
    with np.errstate(all="ignore"):
        if mask is None and exponents is None and data.size:
            state = _scan_in_place(data, axes)
            if state is not None:
                return state
        return _scan_staged(data, axes, mask, exponents)


def _scan_in_place(data: Array, axes: Ints) -> Array | None:
    """Scan `data` in memory order. Return None unless it is dense and `axes` are adjacent."""
    if data.dtype not in (UINT8, FLOAT32, FLOAT64):
        return None
    layout = Layout.from_array(data)
    order = (
        tuple(range(data.ndim))
        if layout.layout_class is LayoutClass.SIMPLE
        else layout.memory_order
    )
    dense = data.transpose(order)
    positions = sorted(order.index(axis) for axis in axes)
    first = positions[0] if positions else data.ndim
    last = first + len(positions)
    if not dense.flags.c_contiguous or positions != list(range(first, last)):
        return None

    parts = dense.shape[:first], dense.shape[first:last], dense.shape[last:]
    repeats, feature_count, run_length = map(math.prod, parts)
    if run_length >= _MIN_LONG_RUN_LENGTH or (
        run_length > 1 and feature_count * run_length > _MAX_LANES
    ):
        lane_count = max(1, min(_TARGET_LANES, run_length // 16, _MAX_LANES // feature_count))
        state = _scan_parts(dense.reshape(repeats, -1), feature_count, lane_count).swapaxes(1, 2)
    else:
        state = _scan_parts(
            dense.reshape(repeats, -1), None, _choose_lane_count(feature_count * run_length)
        )
        state = state.reshape(6, -1, feature_count, run_length).swapaxes(1, 2)
    state = state.reshape(6, *dense.shape[first:last], -1)
    return state.transpose(0, *(order.index(axis) - first + 1 for axis in axes), -1)


def _scan_parts(rows: Array, group_count: int | None, lane_count: int) -> Array:
    """Return a state of shape (6, parts, groups, lanes).

    Without `group_count`, `rows` are one run.
    """
    is_uint8 = rows.dtype == UINT8
    create_state = reference.create_uint8_sums if is_uint8 else reference.create_moment_state
    compiled = (
        compiler.get_accumulate_uint8_kernel()
        if is_uint8
        else compiler.get_accumulate_kernel(rows.dtype)
    )
    kernel = compiled or (reference.accumulate_uint8 if is_uint8 else reference.accumulate_moments)
    part_count = max(1, min(_MAX_PARTS, rows.size // max(_PART_SIZE, 1024 * lane_count), len(rows)))
    parts = [
        (part, create_state(group_count or 1, lane_count))
        for part in np.array_split(rows, part_count)
    ]

    def scan_range(first: int, last: int) -> None:
        with np.errstate(all="ignore"):
            for part, state in parts[first:last]:
                shape = (len(part), part.shape[1] // group_count) if group_count else (1, part.size)
                kernel(part.ravel(), state, *shape)

    threads.run_in_parallel(scan_range, part_count, rows.size)
    state = np.stack([state for _, state in parts], axis=1)
    return _convert_sums_to_state(state) if is_uint8 else state


def _convert_sums_to_state(sums: Array) -> Array:
    count, total, squares, lowest, highest = sums
    # With an integer pivot near the mean, the sum of squares stays exact.
    pivot, remainder = np.divmod(total, np.maximum(count, 1))
    fraction = remainder / np.maximum(count, 1)
    mean, squares = pivot + fraction, squares - pivot * (total + remainder) - remainder * fraction
    extremes = np.where(count > 0, lowest, np.inf), np.where(count > 0, highest, -np.inf)
    return np.array([count, mean, fraction - (mean - pivot), squares, *extremes])


def _scan_staged(data: Array, axes: Ints, mask: Array | None, exponents: Array | None) -> Array:
    """Scan `data` in blocks that are copied to scratch, features last and NaN where masked."""
    mask = None if mask is None else move_features_last(np.broadcast_to(mask, data.shape), axes)
    data = move_features_last(data, axes)
    feature_shape = data.shape[data.ndim - len(axes) :]
    feature_count = math.prod(feature_shape)
    size = max(_STAGED_BLOCK_SIZE, feature_count)
    scratch = np.empty(
        min(size, data.size), FLOAT32 if is_exact_in_float32(data.dtype) else FLOAT64
    )
    state = reference.create_moment_state(1, _choose_lane_count(feature_count))
    accumulate = compiler.get_accumulate_kernel(scratch.dtype) or reference.accumulate_moments
    for block in iter_blocks(data.shape, size):
        source = data[block]
        values = scratch[: source.size].reshape(source.shape)
        copy_block(source, values)
        if mask is not None:
            np.copyto(values, np.nan, where=~mask[block])
        if exponents is not None:
            np.ldexp(values, exponents, out=values)
        accumulate(values.ravel(), state, 1, values.size)
    return np.moveaxis(state.reshape(6, -1, *feature_shape), 1, -1)


def _choose_lane_count(period: int) -> int:
    aligned_period = math.lcm(period, 16) if math.lcm(period, 16) <= _TARGET_LANES else period
    return aligned_period * max(1, _TARGET_LANES // aligned_period)
