"""Vector casts between the working precision and the bits of any dtype, rounded as by NumPy."""

import numpy as np
from llvmlite import ir

from normserve.data.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from normserve.engine.kernels.vector_emitter import Value, VectorEmitter

FLOAT_TYPES = {FLOAT16: ir.HalfType(), FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}
_INT32 = ir.IntType(32)
# Adding this to a float64 rounds it to an integer, which ends up in the low mantissa bits.
_ROUNDING_CONSTANT = 1.5 * 2**52


def get_int_type(itemsize: int) -> Value:
    return ir.IntType(8 * itemsize)


def from_bits(code: VectorEmitter, bits: Value, dtype: DType, work_dtype: DType) -> Value:
    builder, numbers = code.builder, code.get_vector_type(FLOAT_TYPES[work_dtype])
    if dtype.kind == "b":
        is_true = builder.icmp_unsigned("!=", bits, bits.type(None))
        return builder.select(
            is_true, code.create_constant(FLOAT_TYPES[work_dtype], 1.0), numbers(None)
        )
    if dtype == np.int64 and work_dtype == FLOAT64:
        return _from_int64(code, bits)
    if dtype.kind in "iu":
        return (builder.sitofp if dtype.kind == "i" else builder.uitofp)(bits, numbers)
    if dtype == BFLOAT16:
        bits = builder.shl(
            builder.zext(bits, code.get_vector_type(_INT32)), code.create_constant(_INT32, 16)
        )
        dtype = FLOAT32
    return _cast_float(
        code, builder.bitcast(bits, code.get_vector_type(FLOAT_TYPES[dtype])), dtype, work_dtype
    )


def to_bits(code: VectorEmitter, numbers: Value, work_dtype: DType, dtype: DType) -> Value:
    """Convert `numbers` to the bits of `dtype`. Integers are rounded to nearest, and saturate."""
    if dtype.kind in "iu":
        return _to_integers(code, _cast_float(code, numbers, work_dtype, FLOAT64), dtype)
    if dtype.itemsize == 2:
        # Always cast via float32, so that all code paths give the same bits.
        numbers, work_dtype = _cast_float(code, numbers, work_dtype, FLOAT32), FLOAT32
    if dtype == BFLOAT16:
        return _to_bfloat16(code, numbers)
    narrowed = _cast_float(code, numbers, work_dtype, dtype)
    return code.builder.bitcast(narrowed, code.get_vector_type(get_int_type(dtype.itemsize)))


def _cast_float(
    code: VectorEmitter, numbers: Value, source_dtype: DType, target_dtype: DType
) -> Value:
    if source_dtype == target_dtype:
        return numbers
    resize = (
        code.builder.fpext
        if source_dtype.itemsize < target_dtype.itemsize
        else code.builder.fptrunc
    )
    return resize(numbers, code.get_vector_type(FLOAT_TYPES[target_dtype]))


def _from_int64(code: VectorEmitter, bits: Value) -> Value:
    """Convert `bits` by 32-bit halves, as only AVX-512 has an instruction. It rounds only once."""
    builder, long, double = code.builder, get_int_type(8), FLOAT_TYPES[FLOAT64]

    def embed_in_mantissa(half: Value, exponent_bits: int) -> Value:
        return builder.bitcast(
            builder.xor(half, code.create_constant(long, exponent_bits)),
            code.get_vector_type(double),
        )

    # The values are 2**84 + 2**63 + upper * 2**32, and 2**52 + lower.
    upper = embed_in_mantissa(
        builder.lshr(bits, code.create_constant(long, 32)), 0x4530_0000_8000_0000
    )
    lower = embed_in_mantissa(
        builder.and_(bits, code.create_constant(long, 2**32 - 1)), 0x4330_0000_0000_0000
    )
    return builder.fadd(
        builder.fsub(upper, code.create_constant(double, 2.0**84 + 2.0**63 + 2.0**52)), lower
    )


def _to_integers(code: VectorEmitter, numbers: Value, dtype: DType) -> Value:
    if dtype.itemsize == 8:
        return _to_64_bit_integers(code, numbers, is_signed=dtype.kind == "i")
    builder = code.builder
    double = FLOAT_TYPES[FLOAT64]
    longs = code.get_vector_type(get_int_type(8))
    limits = np.iinfo(dtype)
    low, high = (code.create_constant(double, float(limit)) for limit in (limits.min, limits.max))
    rounded = builder.fadd(
        code.clip(numbers, low, high), code.create_constant(double, _ROUNDING_CONSTANT)
    )
    return builder.trunc(
        builder.bitcast(rounded, longs), code.get_vector_type(get_int_type(dtype.itemsize))
    )


def _to_64_bit_integers(code: VectorEmitter, numbers: Value, *, is_signed: bool) -> Value:
    """Use `_ROUNDING_CONSTANT` if all `numbers` are in range, as only AVX-512 has a vector cast."""
    builder = code.builder
    double = FLOAT_TYPES[FLOAT64]
    longs = code.get_vector_type(get_int_type(8))
    low, high, rounder = (
        code.create_constant(double, n)
        for n in (-(2.0**50) * is_signed, 2.0**50, _ROUNDING_CONSTANT)
    )
    is_out_of_range = builder.fcmp_unordered("!=", code.clip(numbers, low, high), numbers)

    def convert_by_addition() -> Value:
        return builder.sub(
            builder.bitcast(builder.fadd(numbers, rounder), longs), builder.bitcast(rounder, longs)
        )

    def convert_saturating() -> Value:
        saturating = "fptosi.sat" if is_signed else "fptoui.sat"
        return code.call_intrinsic(saturating, code.call_intrinsic("rint", numbers), longs)

    return code.emit_switch(
        builder.bitcast(is_out_of_range, ir.IntType(code.width)),
        {0: convert_by_addition},
        convert_saturating,
    )


def _to_bfloat16(code: VectorEmitter, numbers: Value) -> Value:
    builder = code.builder

    def create_constant(number: int) -> Value:
        return code.create_constant(_INT32, number)

    bits = builder.bitcast(numbers, code.get_vector_type(_INT32))
    upper = builder.lshr(bits, create_constant(16))
    to_nearest_even = builder.add(builder.and_(upper, create_constant(1)), create_constant(0x7FFF))
    rounded = builder.lshr(builder.add(bits, to_nearest_even), create_constant(16))
    quiet_nan = builder.or_(builder.and_(upper, create_constant(0x8000)), create_constant(0x7FC0))
    is_nan = builder.fcmp_unordered("uno", numbers, numbers)
    return builder.trunc(
        builder.select(is_nan, quiet_nan, rounded), code.get_vector_type(get_int_type(2))
    )
