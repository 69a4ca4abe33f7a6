"""The affine kernel: iterates a loop nest, and dispatches each line by its `KernelConfig`."""

from functools import partial
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from normserve.data.dtypes import FLOAT16, Array
from normserve.engine import cpu
from normserve.engine.kernels.kernel_config import (
    PASSTHROUGH,
    REAL_DTYPES,
    SPECIALIZED_CONFIGS,
    KernelConfig,
)
from normserve.engine.kernels.line import LineOperands, StridedPointer, emit_line
from normserve.engine.kernels.pointers import get_pointer, offset_pointer
from normserve.engine.kernels.vector_emitter import INDEX_TYPE, VectorEmitter

# The general loop uses wider vectors, to amortize the cost of its branches.
_SPECIALIZED_WIDTHS, _GENERAL_WIDTHS = [8, 4, 2, 1], [32, 8, 1]
# A program is the loop index, the `KernelConfig` fields, and then the nest of `loops.py`.
_NEST_OFFSET, _NEST_ROW_SIZE = 1 + len(KernelConfig._fields), 6


def run_affine(
    source: Array,
    target: Array,
    mask: Array,
    table: Array,
    column_offsets: Array,
    program: Array,
    bounds: Array,
    first: int,
    last: int,
) -> int:
    """Transform the lines in `range(first, last)`. Return 1 if an integer result was NaN, or 0."""
    origin = offset_pointer(get_pointer(program), _NEST_OFFSET)
    line = offset_pointer(origin, _NEST_ROW_SIZE)
    inner = offset_pointer(origin, 2 * _NEST_ROW_SIZE)
    has_nan = 0
    while first < last:
        source_offset = origin[1]
        target_offset = origin[2]
        mask_offset = origin[3]
        table_offset = origin[4]
        line_offset = 0
        quotient = first
        for level in range(2, origin[0]):
            loop = offset_pointer(origin, level * _NEST_ROW_SIZE)
            quotient, iteration = divmod(quotient, loop[0])
            source_offset += iteration * loop[1]
            target_offset += iteration * loop[2]
            mask_offset += iteration * loop[3]
            table_offset += iteration * loop[4]
            line_offset += iteration * loop[5]
        line_count = min(inner[0] - first % inner[0], last - first)
        first += line_count
        starts = (
            offset_pointer(get_pointer(source), source_offset),
            offset_pointer(get_pointer(target), target_offset),
            offset_pointer(get_pointer(mask), mask_offset),
            offset_pointer(get_pointer(table), table_offset),
            offset_pointer(get_pointer(column_offsets), table_offset),
        )
        settings = get_pointer(program), get_pointer(bounds), table.shape[1]
        has_nan |= _run_lines(starts, settings, line_count, line[0] - line_offset)
    return has_nan


@intrinsic
def _run_lines(_: Any, starts: Any, settings: Any, line_count: Any, remaining_length: Any) -> Any:
    """Run the innermost loop `line_count` times, with `remaining_length` left on the line axis."""
    work_dtype = np.dtype(starts[3].dtype.name)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = VectorEmitter(builder, 1)
        nan_flag = cgutils.alloca_once_value(builder, INDEX_TYPE(0))
        source, target, mask, table, column_offsets = cgutils.unpack_tuple(builder, args[0])
        program, limits, width = cgutils.unpack_tuple(builder, args[1])

        def load_values(pointer: Any, first: int, count: int) -> list[Any]:
            return [
                builder.load(code.offset_pointer(pointer, first + index)) for index in range(count)
            ]

        def emit_loop(config: KernelConfig, widths: list[int]) -> None:
            *steps, table_step, chunk = load_values(
                program, _NEST_OFFSET + _NEST_ROW_SIZE + 1, _NEST_ROW_SIZE - 1
            )
            *strides, table_stride, line_stride = load_values(
                program, _NEST_OFFSET + 2 * _NEST_ROW_SIZE + 1, _NEST_ROW_SIZE - 1
            )
            bounds = load_values(limits, 0, 4)
            with cgutils.for_range(builder, args[2]) as loop:
                iteration = loop.index
                remaining = builder.sub(args[3], builder.mul(iteration, line_stride))
                length = builder.select(
                    builder.icmp_signed("<", remaining, chunk), remaining, chunk
                )
                operands = zip((source, target, mask), strides, steps, strict=True)
                strips = [
                    StridedPointer(code.offset_pointer(pointer, iteration, stride), step)
                    for pointer, stride, step in operands
                ]
                features = code.offset_pointer(table, iteration, table_stride)
                rows = [code.offset_pointer(features, row, width) for row in range(PASSTHROUGH + 1)]
                line_column_offsets = code.offset_pointer(column_offsets, iteration, table_stride)
                line = LineOperands(
                    length,
                    strips[0],
                    strips[1],
                    strips[2],
                    rows,
                    line_column_offsets,
                    table_step,
                    bounds,
                    nan_flag,
                )
                emit_line(builder, line, config, work_dtype, widths)

        specialized_loops = {
            loop_index: partial(emit_loop, config, _SPECIALIZED_WIDTHS)
            for loop_index, config in enumerate(SPECIALIZED_CONFIGS[work_dtype])
            if REAL_DTYPES[config.target] != FLOAT16 or cpu.has_float16()
        }
        loop_index, *fields = load_values(program, 0, _NEST_OFFSET)
        code.emit_switch(
            loop_index,
            specialized_loops,
            partial(emit_loop, KernelConfig(*fields), _GENERAL_WIDTHS),
        )
        return builder.load(nan_flag)

    return types.int64(starts, settings, types.intp, types.intp), codegen
