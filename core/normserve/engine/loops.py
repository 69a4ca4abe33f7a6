"""Turns the layouts of a call into the loop nest of the affine kernel.

The kernel's unit of work is a *line*: up to `chunk` elements along one axis. A nest has six
integers per row. The middle four are for the source, the target and the mask, in bytes, and for the
table of parameters, in entries:

    row 0       the number of rows, the first position in each of the four, and 0
    row 1       the line axis: its length, its step in each of the four, and `chunk`
    rows 2...   the loops around it, innermost first: the iteration count, a stride in each of the
                four, and the distance that one iteration advances along the line axis

The table's step along a line is 1, or 0 when the entire line shares its parameters.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.layout import Ints, compute_row_major_strides
from normserve.engine.operands import Operands

# Parameters are tiled to about this length, so that three channels still fill the vector lanes.
_TILE_LENGTH = 768
# A shorter axis does not amortize the cost of starting a line.
_MIN_LINE_LENGTH = 8
# (max run length, max table size): within these, a parameter is repeated for each element of a run.
_REPEAT_LIMITS = ((128, 2**13), (31, 2**15), (_MIN_LINE_LENGTH - 1, 2**17))
# Lines with a small stride are chunked, so that the next line finds the skipped elements in cache.
_STRIDED_CHUNK, _SMALL_STRIDE_LIMIT = 384, 16
# A transposing line touches one cache line per element, and the next lines reuse all of them.
_TRANSPOSED_CHUNK = 128
# Contiguous lines are chunked only to distribute them among threads.
_CONTIGUOUS_CHUNK = 65536


class Axis(NamedTuple):
    """The length of an axis, and the stride of each operand in elements."""

    length: int
    source: int
    target: int
    mask: int
    table: int

    @property
    def steps(self) -> Ints:
        return self[1:]

    def is_contiguous_with(self, inner: Axis) -> bool:
        return self.steps == tuple(step * inner.length for step in inner.steps)


class LoopNest(NamedTuple):
    """A loop nest in the kernel's format, with its line axis and its line count."""

    nest: list[int]
    line: Axis
    line_count: int
    # The feature index of each table entry.
    features: Array


def plan_loop_nest(
    operands: Operands, feature_shape: Ints, itemsizes: tuple[int, int, int]
) -> LoopNest:
    """Plan the loops over `operands`, whose axes are in the target's memory order.

    `feature_shape` broadcasts against them.
    """
    source, target, mask = operands.source, operands.target, operands.mask
    mask_steps = mask.steps if mask else (0,) * source.rank
    steps = source.steps, target.steps, mask_steps, _compute_table_steps(feature_shape)
    axes = _coalesce_axes(map(Axis, source.shape, *steps, strict=True))
    axes, features = _repeat_parameters(axes, math.prod(feature_shape))

    period = len(features)
    if len(axes) > 1 and _is_periodic(axes[-2], axes[-1], period):
        *outer, rows, line = axes
        line = line._replace(length=rows.length * period)
        # A multiple of the vector width of 32 leaves no remainder.
        aligned_period = (
            math.lcm(period, 32) if math.lcm(period, 32) <= 2 * _TILE_LENGTH else period
        )
        chunk = min(aligned_period * max(1, _TILE_LENGTH // aligned_period), line.length)
        features = np.tile(features, chunk // period)
        loops = [_create_chunk_loop(line._replace(table=0), chunk), *_create_loops(outer)]
    else:
        line = axes.pop(_choose_line_axis(axes))
        chunk = _choose_chunk_length(line)
        # Axes with smaller strides than the line are iterated first, while that memory is in cache.
        read_step, write_step = abs(line.source), abs(line.target)
        inner_axes = [
            axis for axis in axes if abs(axis.source) < read_step or abs(axis.target) < write_step
        ]
        inner_axes.sort(key=lambda axis: -abs(axis.source))
        outer_axes = [axis for axis in axes if axis not in inner_axes]
        loops = [
            *_create_loops(inner_axes),
            _create_chunk_loop(line, chunk),
            *_create_loops(outer_axes),
        ]

    loops = [loop for loop in loops if loop[0] != 1] or loops[:1]
    origin = (2 + len(loops), source.start, target.start, mask.start if mask else 0, 0, 0)
    units = (1, *itemsizes, 1, 1)
    table = (origin, (*line, chunk), *loops)
    nest = [number * unit for row in table for number, unit in zip(row, units, strict=True)]
    return LoopNest(nest, line, math.prod(loop[0] for loop in loops), features)


def _compute_table_steps(feature_shape: Ints) -> Ints:
    """Return the strides of a table that is broadcast along its axes of length 1."""
    strides = zip(feature_shape, compute_row_major_strides(feature_shape), strict=True)
    return tuple(step if length > 1 else 0 for length, step in strides)


def _coalesce_axes(axes: Iterable[Axis]) -> list[Axis]:
    """Merge adjacent `axes` that are contiguous, so that dense data needs only one loop."""
    joined: list[Axis] = []
    for axis in axes:
        if axis.length == 1:
            continue
        if joined and joined[-1].is_contiguous_with(axis):
            axis = axis._replace(length=joined.pop().length * axis.length)
        joined.append(axis)
    return joined or [Axis(1, 1, 1, 0, 0)]


def _repeat_parameters(axes: list[Axis], feature_count: int) -> tuple[list[Axis], Array]:
    """Repeat each parameter if that merges short runs of one feature into one line."""
    run_length, features = axes[-1].length, np.arange(feature_count)
    if axes[-1].table or not any(
        run_length <= max_run and run_length * feature_count <= max_size
        for max_run, max_size in _REPEAT_LIMITS
    ):
        return axes, features
    outer = [axis._replace(table=axis.table * run_length) for axis in axes[:-1]]
    joined = _coalesce_axes([*outer, axes[-1]._replace(table=1)])
    return (joined, features.repeat(run_length)) if len(joined) < len(axes) else (axes, features)


def _is_periodic(rows: Axis, line: Axis, period: int) -> bool:
    """Return whether `rows` are contiguous, and each `line` covers the table exactly once."""
    covers_table = period < _TILE_LENGTH and (line.length, line.table, rows.table) == (period, 1, 0)
    return covers_table and rows.is_contiguous_with(line._replace(table=0))


def _choose_line_axis(axes: list[Axis]) -> int:
    """Return the index of the innermost of `axes` that is long enough, or else of the longest."""
    usable = [index for index, axis in enumerate(axes) if axis.table in (0, 1)]
    return max(usable, key=lambda index: (min(axes[index].length, _MIN_LINE_LENGTH), index))


def _choose_chunk_length(line: Axis) -> int:
    if (line.source, line.target) == (1, 1):
        return _CONTIGUOUS_CHUNK
    return (
        _STRIDED_CHUNK
        if max(abs(line.source), abs(line.target)) < _SMALL_STRIDE_LIMIT
        else _TRANSPOSED_CHUNK
    )


def _create_chunk_loop(line: Axis, chunk: int) -> Ints:
    return (-(-line.length // chunk), *(step * chunk for step in line.steps), chunk)


def _create_loops(axes: list[Axis]) -> list[Ints]:
    return [(*axis, 0) for axis in reversed(axes)]
