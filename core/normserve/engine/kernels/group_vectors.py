"""Vector intrinsics that process `LANE_COUNT` adjacent features of a group.

A row is too short for LLVM to vectorize its loop. These are bit-identical to the scalar loops.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from normserve.engine.kernels.group_constants import LANE_COUNT
from normserve.engine.kernels.vector_emitter import INDEX_TYPE, LANE_TYPE, VectorEmitter

_DOUBLE = ir.DoubleType()


@intrinsic
def scale_lanes(
    _: Any, x: Any, source_offsets: Any, y: Any, target_offsets: Any, parameters: Any
) -> Any:
    """Run the affine step on `x` at `source_offsets`, and store to `y` at `target_offsets`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code, element = VectorEmitter(builder, LANE_COUNT), context.get_value_type(x.dtype)
        sources, targets = (
            [
                code.offset_pointer(
                    buffer, code.load(code.offset_pointer(pointers, lane), INDEX_TYPE)
                )
                for lane in range(LANE_COUNT)
            ]
            for buffer, pointers in (args[:2], args[2:4])
        )
        double_vector, is_narrow = code.get_vector_type(_DOUBLE), element != _DOUBLE
        center, spread, gain, shift = (
            code.load(builder.extract_value(args[4], n), double_vector) for n in range(4)
        )
        values = code.gather([code.load(item, element) for item in sources])
        values = builder.fpext(values, double_vector) if is_narrow else values
        values = builder.fadd(
            builder.fmul(builder.fdiv(builder.fsub(values, center), spread), gain), shift
        )
        values = builder.fptrunc(values, code.get_vector_type(element)) if is_narrow else values
        for lane, item in enumerate(targets):
            code.store(builder.extract_element(values, LANE_TYPE(lane)), item)

    return types.void(x, source_offsets, y, target_offsets, parameters), codegen


@intrinsic
def accumulate_lanes(_: Any, state: Any, state_stride: Any, x: Any) -> Any:
    """Add the non-NaN values of `x` to the `state` of `accumulate_group_moments`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = VectorEmitter(builder, LANE_COUNT)
        pointers = [
            code.offset_pointer(args[0], statistic_index, args[1]) for statistic_index in range(6)
        ]
        value, *old = (
            code.load(item, code.get_vector_type(_DOUBLE)) for item in (args[2], *pointers)
        )
        count, pivot, mean, squares, low, high = old
        is_first = builder.fcmp_ordered("==", count, code.create_constant(_DOUBLE, 0))
        count = builder.fadd(count, code.create_constant(_DOUBLE, 1))
        pivot, low, high = (builder.select(is_first, value, item) for item in (pivot, low, high))
        offset = builder.fsub(value, pivot)
        delta = builder.fsub(offset, mean)
        mean = builder.fadd(mean, builder.fdiv(delta, count))
        squares = builder.fadd(squares, builder.fmul(delta, builder.fsub(offset, mean)))
        low = builder.select(builder.fcmp_ordered("<", value, low), value, low)
        high = builder.select(builder.fcmp_ordered(">", value, high), value, high)
        is_number = builder.fcmp_ordered("==", value, value)
        new = (count, pivot, mean, squares, low, high)
        for pointer, after, before in zip(pointers, new, old, strict=True):
            code.store(builder.select(is_number, after, before), pointer)

    return types.void(state, types.intp, x), codegen
