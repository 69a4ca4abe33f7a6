"""The single-pass moment kernels of a fit."""

from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.engine.kernels.pointers import (
    STACK_BUFFER_SIZE,
    allocate_on_stack,
    get_pointer,
    jit_inline,
    load_unaligned,
    offset_pointer,
    prefetch,
    select,
)
from normserve.engine.reference import BLOCK_ROWS

# Lanes per strip, so that their sums stay in the L1 cache.
_STRIP_LANES = STACK_BUFFER_SIZE // 8
# The sum of squares of this many uint8 values fits 32 bits.
_UINT8_BLOCK_ROWS = 4096


def accumulate_moments(data: Array, state: Array, repeats: int, run_length: int) -> None:
    """Add `data`, of shape (repeats, groups, run_length), to `state`; see `engine.reference`."""
    _, group_count, lane_count = state.shape
    block, has_nan = BLOCK_ROWS * lane_count, False
    for run_index in range(repeats * group_count):
        for start in range(0, run_length, block):
            for lane in range(0, lane_count, _STRIP_LANES):
                has_nan = _accumulate_strip(
                    offset_pointer(get_pointer(data), run_index * run_length + start + lane),
                    min(block, run_length - start) - lane,
                    lane_count,
                    min(_STRIP_LANES, lane_count - lane),
                    offset_pointer(get_pointer(state), run_index % group_count * lane_count + lane),
                    group_count * lane_count,
                    has_nan,
                )


@jit_inline
def _accumulate_strip(
    data: Any, size: int, pitch: int, width: int, state: Any, state_stride: int, has_nan: bool
) -> bool:
    """Add a strip of lanes to `state`. NaN checks are skipped until a sum has been NaN."""
    count = state
    mean = offset_pointer(state, state_stride)
    residual = offset_pointer(state, 2 * state_stride)
    squares = offset_pointer(state, 3 * state_stride)
    lowest = offset_pointer(state, 4 * state_stride)
    highest = offset_pointer(state, 5 * state_stride)
    # Constant offsets in stack buffers let LLVM prove that the sums do not alias.
    pivot, low = allocate_on_stack(state), allocate_on_stack(data)
    valid_count = offset_pointer(pivot, _STRIP_LANES)
    total = offset_pointer(pivot, 2 * _STRIP_LANES)
    total_squares = offset_pointer(pivot, 3 * _STRIP_LANES)
    high = offset_pointer(low, _STRIP_LANES)
    for i in range(width):
        pivot[i] = mean[i]
        if count[i] == 0:
            for position in range(i, size, pitch):
                x = load_unaligned(data, position)
                if not np.isnan(x):
                    pivot[i] = x
                    break
    if not has_nan:
        _sum_rows(data, size, pitch, width, pivot, low, False)
        for i in range(width):
            has_nan |= np.isnan(total[i])
    if has_nan:
        _sum_rows(data, size, pitch, width, pivot, low, True)
    for i in range(width):
        if valid_count[i]:
            residual_sum = count[i] * residual[i]
            count[i] += valid_count[i]
            step = (residual_sum + total[i]) / count[i]
            squares[i] += (
                residual_sum * residual[i] + total_squares[i] - (residual_sum + total[i]) * step
            )
            mean[i] = pivot[i] + step
            residual[i] = step - (mean[i] - pivot[i])
            lowest[i], highest[i] = min(lowest[i], low[i]), max(highest[i], high[i])
    return has_nan


@jit_inline
def _sum_rows(
    data: Any, size: int, pitch: int, width: int, pivot: Any, low: Any, skips_nan: bool
) -> None:
    valid_count = offset_pointer(pivot, _STRIP_LANES)
    total = offset_pointer(pivot, 2 * _STRIP_LANES)
    squares = offset_pointer(pivot, 3 * _STRIP_LANES)
    high = offset_pointer(low, _STRIP_LANES)
    for i in range(width):
        valid_count[i] = total[i] = squares[i] = 0.0
        low[i], high[i] = np.inf, -np.inf
    start = 0
    # Unrolling by four rows keeps the sums in registers, and preserves the order of additions.
    while start + 3 * pitch + width <= size:
        # The hardware prefetcher does not detect one stream in four interleaved rows.
        for row in range(12, 16):
            for i in range(0, width, 16):
                prefetch(offset_pointer(data, start + row * pitch + i))
        for i in range(width):
            sums = valid_count[i], total[i], squares[i], low[i], high[i]
            for row in range(4):
                sums = _add_to_sums(
                    sums, load_unaligned(data, start + row * pitch + i), pivot[i], skips_nan
                )
            new_count, total[i], squares[i], low[i], high[i] = sums
            if skips_nan:
                valid_count[i] = new_count
        start += 4 * pitch
    if not skips_nan:
        for i in range(width):
            valid_count[i] = start // pitch
    while start < size:
        for i in range(min(width, size - start)):
            sums = valid_count[i], total[i], squares[i], low[i], high[i]
            sums = _add_to_sums(sums, load_unaligned(data, start + i), pivot[i], True)
            valid_count[i], total[i], squares[i], low[i], high[i] = sums
        start += pitch


@jit_inline
def _add_to_sums(sums: Any, x: Any, pivot: Any, skips_nan: bool) -> Any:
    valid_count, total, squares, low, high = sums
    skipped = skips_nan & np.isnan(x)
    deviation = select(skipped, 0.0, np.float64(x) - pivot)
    return (
        valid_count + select(skipped, 0.0, 1.0),
        total + deviation,
        squares + deviation * deviation,
        select(x < low, x, low),
        select(x > high, x, high),
    )


def accumulate_uint8(data: Array, sums: Array, repeats: int, run_length: int) -> None:
    """Add uint8 `data` to the exact integer `sums`; see `engine.reference`."""
    _, group_count, lane_count = sums.shape
    block, state_stride = _UINT8_BLOCK_ROWS * lane_count, group_count * lane_count
    total = allocate_on_stack(np.uint32(0))
    low = allocate_on_stack(np.uint8(0))
    squares, high = offset_pointer(total, _STRIP_LANES), offset_pointer(low, _STRIP_LANES)
    for run_index in range(repeats * group_count):
        for start in range(0, run_length, block):
            for lane in range(0, lane_count, _STRIP_LANES):
                x = offset_pointer(get_pointer(data), run_index * run_length + start + lane)
                size = min(block, run_length - start) - lane
                width = min(_STRIP_LANES, lane_count - lane)
                for i in range(width):
                    total[i], squares[i], low[i], high[i] = 0, 0, 255, 0
                rows = 0
                while (rows + 3) * lane_count + width <= size:
                    _sum_uint8_rows(
                        offset_pointer(x, rows * lane_count), 4, lane_count, width, total, low
                    )
                    rows += 4
                while rows * lane_count + width <= size:
                    _sum_uint8_rows(
                        offset_pointer(x, rows * lane_count), 1, lane_count, width, total, low
                    )
                    rows += 1
                _sum_uint8_rows(
                    offset_pointer(x, rows * lane_count),
                    1,
                    lane_count,
                    size - rows * lane_count,
                    total,
                    low,
                )
                output = offset_pointer(
                    get_pointer(sums), run_index % group_count * lane_count + lane
                )
                for i in range(width):
                    output[i] += rows + (i < size - rows * lane_count)
                    output[state_stride + i] += total[i]
                    output[2 * state_stride + i] += squares[i]
                    output[3 * state_stride + i] = min(output[3 * state_stride + i], low[i])
                    output[4 * state_stride + i] = max(output[4 * state_stride + i], high[i])


@jit_inline
def _sum_uint8_rows(data: Any, rows: int, pitch: int, width: int, total: Any, low: Any) -> None:
    squares, high = offset_pointer(total, _STRIP_LANES), offset_pointer(low, _STRIP_LANES)
    for i in range(width):
        for row in range(rows):
            x = data[row * pitch + i]
            total[i] += x
            squares[i] += x * x
            low[i], high[i] = select(x < low[i], x, low[i]), select(x > high[i], x, high[i])
