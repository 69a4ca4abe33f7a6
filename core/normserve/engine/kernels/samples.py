"""The kernel that normalizes contiguous samples, and its vector loops; see `sample_statistics`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from normserve.data.dtypes import CONSTANT_TOLERANCE, Array
from normserve.engine.kernels.pointers import (
    STACK_BUFFER_SIZE,
    allocate_on_stack,
    get_pointer,
    jit_inline,
    load_unaligned,
    offset_pointer,
)
from normserve.engine.kernels.vector_emitter import INDEX_TYPE, Value, VectorEmitter
from normserve.engine.sample_statistics import CENTERS, NORMS, SCALES, SMALLEST_NORMAL

# The terms that `sum_deviations` can add: the deviations, their squares or their magnitudes.
PLAIN, SQUARED, ABSOLUTE = range(3)

_DOUBLE = ir.DoubleType()
# The number of accumulators in NumPy's summation.
_LANE_COUNT = 8
# The prefetch distance of `write_normalized`.
_PREFETCH_ELEMENTS = 2048


@intrinsic
def compute_extremes(_: Any, x: Any, size: Any) -> Any:
    """Return the minimum, the maximum and the count of the non-NaN values in `x[:size]`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (values, length), element = args, context.get_data_type(x.dtype)
        cursor, count = (cgutils.alloca_once_value(builder, INDEX_TYPE(0)) for _ in range(2))
        extremes = {"<": element(float("inf")), ">": element(float("-inf"))}
        for code in (VectorEmitter(builder, 512 // x.dtype.bitwidth), VectorEmitter(builder, 1)):
            lanes = {
                comparison: cgutils.alloca_once_value(builder, code.splat(extreme))
                for comparison, extreme in extremes.items()
            }
            with code.emit_vector_loop(cursor, length) as index:
                vector = code.load(
                    code.offset_pointer(values, index), code.get_vector_type(element)
                )
                for comparison, accumulator in lanes.items():
                    builder.store(
                        _create_extremum_emitter(builder, comparison)(
                            vector, builder.load(accumulator)
                        ),
                        accumulator,
                    )
                is_valid = builder.fcmp_ordered("ord", vector, vector)
                bits = builder.zext(builder.bitcast(is_valid, ir.IntType(code.width)), INDEX_TYPE)
                builder.store(builder.add(builder.load(count), builder.ctpop(bits)), count)
            extremes = {
                comparison: _reduce_lanes(
                    code, builder.load(accumulator), _create_extremum_emitter(builder, comparison)
                )
                for comparison, accumulator in lanes.items()
            }
        low, high = (builder.fpext(extreme, _DOUBLE) for extreme in extremes.values())
        return context.make_tuple(builder, signature.return_type, [low, high, builder.load(count)])

    return types.Tuple([types.float64, types.float64, types.intp])(x, types.intp), codegen


@intrinsic
def sum_deviations(_: Any, x: Any, size: Any, term: Any, has_nan: Any, shift: Any) -> Any:
    """Sum a `term` of each deviation of `x`, in the order in which NumPy sums up to 128 values."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, length, term_kind, skips_nan, shift_values = args
        cursor = cgutils.alloca_once_value(builder, INDEX_TYPE(0))

        def emit_sum_loop(code: VectorEmitter, start: Value, skips: bool) -> Value:
            sums = cgutils.alloca_once_value(builder, start)
            deviation = _create_deviation_emitter(code, values, shift_values)
            with code.emit_vector_loop(cursor, length) as index:
                vector = deviation(index)
                cases = {PLAIN: lambda: vector, SQUARED: lambda: builder.fmul(vector, vector)}
                terms = code.emit_switch(
                    term_kind, cases, lambda: code.call_intrinsic("fabs", vector)
                )
                before = builder.load(sums)
                added = builder.fadd(before, terms)
                if skips:
                    added = builder.select(builder.fcmp_ordered("ord", terms, terms), added, before)
                builder.store(added, sums)
            return _reduce_lanes(code, builder.load(sums), builder.fadd)

        wide, single = VectorEmitter(builder, _LANE_COUNT), VectorEmitter(builder, 1)
        zeros = wide.create_constant(_DOUBLE, 0.0)
        vector_sum = wide.emit_switch(
            skips_nan,
            {0: lambda: emit_sum_loop(wide, zeros, False)},
            lambda: emit_sum_loop(wide, zeros, True),
        )
        return emit_sum_loop(single, single.splat(vector_sum), True)

    return types.float64(x, types.intp, types.intp, types.boolean, shift), codegen


@intrinsic
def write_normalized(
    _: Any, x: Any, out: Any, size: Any, shift: Any, divisor: Any, is_plain: Any, gain_and_clip: Any
) -> Any:
    """Write each deviation of `x` over `divisor` to `out`. Unless `is_plain`, scale and clip it."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, target, length, shift_values, divisor_value, plain, gain_and_clip_values = args
        cursor, element = cgutils.alloca_once_value(builder, INDEX_TYPE(0)), values.type.pointee
        reciprocal = builder.fdiv(_DOUBLE(1.0), divisor_value)

        def emit_loop(code: VectorEmitter, has_gain_or_clip: bool) -> None:
            deviation = _create_deviation_emitter(code, values, shift_values)
            gain, low, high = map(code.splat, cgutils.unpack_tuple(builder, gain_and_clip_values))
            divisors, reciprocals = code.splat(divisor_value), code.splat(reciprocal)
            with code.emit_vector_loop(cursor, length) as index:
                code.prefetch(
                    code.offset_pointer(code.offset_pointer(values, index), _PREFETCH_ELEMENTS)
                )
                if element == _DOUBLE:
                    y = builder.fdiv(deviation(index), divisors)
                else:
                    y = _emit_division(code, deviation(index), divisors, reciprocals)
                if has_gain_or_clip:
                    y = code.clip(builder.fmul(y, gain), low, high)
                if element != _DOUBLE:
                    y = builder.fptrunc(y, code.get_vector_type(element))
                code.store(y, code.offset_pointer(target, index))

        wide = VectorEmitter(builder, _LANE_COUNT)
        wide.emit_switch(plain, {0: lambda: emit_loop(wide, True)}, lambda: emit_loop(wide, False))
        emit_loop(VectorEmitter(builder, 1), True)

    return types.void(
        x, out, types.intp, shift, types.float64, types.boolean, gain_and_clip
    ), codegen


def _create_deviation_emitter(
    code: VectorEmitter, values: Value, shift: Value
) -> Callable[[Value], Value]:
    """Return an emitter of `x * factor - origin - offset` in float64, with these from `shift`."""
    builder, element = code.builder, values.type.pointee
    factor, origin, offset = map(code.splat, cgutils.unpack_tuple(builder, shift))

    def emit_deviation(index: Value) -> Value:
        x = code.load(code.offset_pointer(values, index), code.get_vector_type(element))
        # float32 cannot overflow in float64, so its factor is always 1.
        x = (
            builder.fmul(x, factor)
            if element == _DOUBLE
            else builder.fpext(x, code.get_vector_type(_DOUBLE))
        )
        return builder.fsub(builder.fsub(x, origin), offset)

    return emit_deviation


def _emit_division(code: VectorEmitter, x: Value, divisor: Value, reciprocal: Value) -> Value:
    """Emit `x / divisor` as `x * reciprocal`, corrected by its exact remainder.

    This is Markstein's method, which avoids the slow instruction. It rounds like a division unless
    a step underflows, and such a small result is 0 in float32 either way.
    """
    builder = code.builder
    function_type = ir.FunctionType(x.type, [x.type] * 3)
    fma = cgutils.get_or_insert_function(
        builder.module, function_type, f"llvm.fma.v{code.width}f64"
    )
    estimate = builder.fmul(x, reciprocal)
    remainder = builder.call(fma, [estimate, divisor, builder.fneg(x)])
    return builder.call(fma, [builder.fneg(remainder), reciprocal, estimate])


def _create_extremum_emitter(builder: Any, comparison: str) -> Callable[[Value, Value], Value]:
    """Return the emitter of a minimum or a maximum, which ignores NaN in its first operand."""
    return lambda new, old: builder.select(builder.fcmp_ordered(comparison, new, old), new, old)


def _reduce_lanes(
    code: VectorEmitter, vector: Value, combine: Callable[[Value, Value], Value]
) -> Value:
    """Reduce `vector` with `combine`: adjacent lanes, then adjacent pairs, and so on."""
    distance = 1
    while distance < code.width:
        partners = [lane ^ distance for lane in range(code.width)]
        vector = combine(vector, code.shuffle(vector, vector, partners))
        distance *= 2
    return code.builder.extract_element(vector, INDEX_TYPE(0))


_MEAN, _LAST, _NONE = map(CENTERS.index, ("mean", "last", "none"))
_STD, _MEAN_ABS, _RANGE, _L1, _L2 = map(
    (SCALES + NORMS).index, ("std", "mean_abs", "range", "l1", "l2")
)
# Each stage processes a batch of samples, so that the latencies of their sums overlap.
_MAX_BATCH_SAMPLES, _MAX_BATCH_ELEMENTS = STACK_BUFFER_SIZE // 16, 1024
_EXPONENT_BITS = 0x7FF << 52


def normalize_samples(
    source: Array,
    target: Array,
    statistics: Array,
    leaves: Array,
    rule_codes: Array,
    constants: Array,
    first: int,
    last: int,
) -> bool:
    """Normalize the samples in `range(first, last)`, and return whether any contains infinity.

    If `target` is empty, the fields of `SampleStatistics` are written to `statistics` instead.
    """
    size = rule_codes[0]
    center = rule_codes[1]
    scale = rule_codes[2]
    is_float64 = source.itemsize == 8
    epsilon, tiny, floor, ceiling = constants[0], constants[1], constants[2], constants[3]
    clips, partial_sums = floor > -np.inf or ceiling < np.inf, allocate_on_stack(0.0)
    # One entry per sample of a batch. `factor` is 1 / unit, and the others are multiples of the
    # unit.
    factor = allocate_on_stack(0.0)
    low = offset_pointer(factor, _MAX_BATCH_SAMPLES)
    high = offset_pointer(factor, 2 * _MAX_BATCH_SAMPLES)
    count = offset_pointer(factor, 3 * _MAX_BATCH_SAMPLES)
    mean = offset_pointer(factor, 4 * _MAX_BATCH_SAMPLES)
    spread = offset_pointer(factor, 5 * _MAX_BATCH_SAMPLES)
    batch_size = max(1, min(_MAX_BATCH_SAMPLES, _MAX_BATCH_ELEMENTS // size))
    for start in range(first, last, batch_size):
        width, x = min(batch_size, last - start), offset_pointer(get_pointer(source), start * size)
        for i in range(width):
            factor[i], low[i], high[i], count[i] = _measure_extremes(
                offset_pointer(x, i * size), size, scale, is_float64
            )
            if not factor[i]:
                return True
        for i in range(width if center == _MEAN or scale == _STD else 0):
            shift = factor[i], low[i], 0.0
            total = _sum_pairwise(
                offset_pointer(x, i * size), leaves, partial_sums, PLAIN, count[i] < size, shift
            )
            mean[i] = total / max(count[i], 1.0)
        for i in range(width):
            extremes = factor[i], low[i], high[i], count[i]
            spread[i] = _compute_spread(
                offset_pointer(x, i * size), size, leaves, partial_sums, scale, extremes, mean[i]
            )
            if spread[i] == np.inf:
                return True
        for i in range(width):
            row, extremes = offset_pointer(x, i * size), (factor[i], low[i], high[i], count[i])
            shift = (
                factor[i],
                _compute_origin(row, size, center, extremes),
                mean[i] if center == _MEAN else 0.0,
            )
            if not len(target):
                for row_index, value in enumerate((1 / factor[i], shift[1], shift[2], spread[i])):
                    statistics[row_index, start + i] = value
                continue
            if scale >= _L1:
                divisor, gain = _compute_norm_divisor(spread[i], factor[i], epsilon, tiny)
            else:
                divisor, gain = _compute_scale_divisor(spread[i], center, epsilon, extremes)
            out = offset_pointer(get_pointer(target), (start + i) * size)
            write_normalized(
                row, out, size, shift, divisor, gain == 1 and not clips, (gain, floor, ceiling)
            )
    return False


@jit_inline
def _measure_extremes(x: Any, size: int, scale: int, is_float64: bool) -> Any:
    """Return the factor of the sample `x` (0 if it has infinity), its extremes and its count."""
    # Sums of float32 need no scaling, and reveal infinity themselves.
    if not is_float64 and _L1 <= scale <= _L2:
        return 1.0, 0.0, 0.0, 0.0
    low, high, count = compute_extremes(x, size)
    largest = max(-low, high)
    factor = 1 / _floor_power_of_two(largest) if is_float64 else 1.0 if largest < np.inf else 0.0
    return factor, low * factor + 0.0, high * factor, float(count)


@jit_inline
def _compute_spread(
    x: Any, size: int, leaves: Array, partial_sums: Any, scale: int, extremes: Any, mean: float
) -> Any:
    """Return the norm of the sample `x`, or its `SampleStatistics.spread`."""
    factor, low, high, count = extremes
    if scale == _L2:
        return math.sqrt(_sum_pairwise(x, leaves, partial_sums, SQUARED, True, (factor, 0.0, 0.0)))
    if scale in (_L1, _MEAN_ABS):
        total = _sum_pairwise(x, leaves, partial_sums, ABSOLUTE, count < size, (factor, 0.0, 0.0))
        return total if scale == _L1 else total / count
    if scale > _L2:
        return max(abs(low), abs(high)) if count else 0.0
    if not count or _is_constant(extremes):
        return 0.0 if count else np.nan
    if scale == _RANGE:
        return high - low
    return math.sqrt(
        _sum_pairwise(x, leaves, partial_sums, SQUARED, count < size, (factor, low, mean)) / count
    )


@jit_inline
def _compute_origin(x: Any, size: int, center: int, extremes: Any) -> Any:
    factor, low, _, count = extremes
    if center == _NONE or not count:
        return 0.0
    return _find_last_valid(x, size) * factor + 0.0 if center == _LAST else low


@jit_inline
def _compute_norm_divisor(norm: float, factor: float, epsilon: float, tiny: float) -> Any:
    """Return the divisor and the gain of a sample of the kind `unit`."""
    divisor = max(norm, epsilon * factor) if norm > 0 else 1.0
    return divisor, max(norm / factor, epsilon) if tiny and norm / factor < tiny else 1.0


@jit_inline
def _compute_scale_divisor(
    spread: float, center: int, root_of_epsilon: float, extremes: Any
) -> Any:
    """Return the divisor and the gain of a sample of the kind `per_sample`."""
    factor = extremes[0]
    if center != _NONE and _is_constant(extremes):
        return 1.0, 0.0
    divisor = math.hypot(spread, root_of_epsilon * factor) if root_of_epsilon else spread
    return divisor if divisor > 0 else factor, 1.0


@jit_inline
def _is_constant(extremes: Any) -> Any:
    _, low, high, _ = extremes
    return high - low <= CONSTANT_TOLERANCE * max(abs(low), abs(high))


@jit_inline
def _floor_power_of_two(largest: float) -> Any:
    if not largest > 0:
        return 0.5
    bits = np.float64(max(largest, SMALLEST_NORMAL)).view(np.int64)
    return np.int64(bits & _EXPONENT_BITS).view(np.float64)


@jit_inline
def _sum_pairwise(
    x: Any, leaves: Array, partial_sums: Any, term: int, has_nan: bool, shift: Any
) -> Any:
    """Sum `x` pairwise, like NumPy. A row of `leaves` is a length and a count of sums to merge."""
    if len(leaves) == 1:
        return sum_deviations(x, leaves[0, 0], term, has_nan, shift)
    depth = 0
    for leaf in range(len(leaves)):
        total = sum_deviations(x, leaves[leaf, 0], term, has_nan, shift)
        x = offset_pointer(x, leaves[leaf, 0])
        for _ in range(leaves[leaf, 1]):
            depth -= 1
            total += partial_sums[depth]
        partial_sums[depth] = total
        depth += 1
    return partial_sums[0]


@jit_inline
def _find_last_valid(x: Any, size: int) -> Any:
    """Return the last non-NaN value in `x[:size]`, which must have one."""
    while np.isnan(load_unaligned(x, size - 1)):
        size -= 1
    return load_unaligned(x, size - 1)
