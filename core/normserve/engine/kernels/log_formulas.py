"""The formulas of `log1p` and `expm1`, each within 2 ulp of the exact result.

The kernel compiles them for scalars, and the NumPy backend runs them on arrays.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from normserve.data.dtypes import DType

type Function = Callable[[Any], Any]

# These sum to log(2). The first has so few bits that its product with any exponent is exact.
_LOG_2 = 0.693145751953125, 1.4286068203094173e-06


@cache
def build_log_functions(dtype: DType, where: Callable[..., Any]) -> tuple[Function, Function]:
    """Return `log1p` and `expm1` for `dtype`. `where` has the signature of `np.where`."""
    float_type = dtype.type
    int_type = np.dtype(f"i{dtype.itemsize}").type
    is_float64 = dtype.itemsize == 8
    limits = np.finfo(dtype)
    mantissa_bits = int_type(limits.nmant)
    one, two, four, half, quarter, inf, nan = map(float_type, (1, 2, 4, 0.5, 0.25, np.inf, np.nan))
    log_2, log_2_tail, inverse_log_2 = map(float_type, (*_LOG_2, 1 / math.log(2)))
    root_bits, half_bits, four_bits = np.array([0.5**0.5, 0.5, 4], dtype).view(int_type)
    # Adding this rounds to an integer, which ends up in the low mantissa bits.
    rounder = float_type(1.5 * 2.0**limits.nmant)
    # expm1 is -1 below `lowest`, infinite above `highest`, and x if |x| is below `tiny`.
    lowest, highest, tiny = map(float_type, (-40, math.log(limits.max) + 0.1, limits.eps / 4))
    # The Taylor series of 2 * atanh from the third power on, and of exp from the second.
    atanh_terms = tuple(float_type(2 / n) for n in range(21 if is_float64 else 9, 1, -2))
    exp_terms = tuple(
        float_type(1 / math.factorial(n)) for n in range(13 if is_float64 else 7, 1, -1)
    )

    def log1p(x: Any) -> Any:
        # 1 + x is (1 + f) / 2**n, with 1 + f between sqrt(0.5) and sqrt(2).
        n = int_type(-(int_type(float_type(one + x).view(int_type) - root_bits) >> mantissa_bits))
        # This is 4 * 2**n, since 2**n itself is subnormal for the largest x.
        scale = int_type(four_bits + (n << mantissa_bits)).view(float_type)
        f = (x * scale - (four - scale)) * quarter
        # log(1 + f) is 2 * atanh(z), and 2 * z is f - z * f.
        z = f / (two + f)
        tail, n = z * z * evaluate_polynomial(atanh_terms, z * z), float_type(np.int32(n))
        y = f - (z * (f - tail) + n * log_2_tail) - n * log_2
        return where((x > -one) & (x < inf), y, where(x < -one, nan, x * inf))

    def expm1(x: Any) -> Any:
        # x is n * log(2) + r, where r is `exact - small`.
        bounded = where(x > highest, highest, where(x < lowest, lowest, x))
        rounded = float_type(bounded * inverse_log_2 + rounder)
        n = rounded - rounder
        exact, small = bounded - n * log_2, n * log_2_tail
        r = exact - small
        tail = r * r * evaluate_polynomial(exp_terms, r) - small
        # This is half of 2**n, since 2**n itself overflows for the largest x.
        scale = int_type(half_bits + (rounded.view(int_type) << mantissa_bits)).view(float_type)
        y = two * (scale - half + scale * exact + scale * tail)
        # The factor rounds to 1. A bare x would compile to a masked store, which is slow.
        return where(abs(x) > tiny, y, x * (one + half * x))

    return log1p, expm1


def evaluate_polynomial(terms: tuple[Any, ...], x: Any) -> Any:
    """Evaluate an even number of `terms`, highest first, as two independent Horner chains."""
    odd, even, square = terms[0], terms[1], x * x
    for index in range(2, len(terms), 2):
        odd, even = odd * square + terms[index], even * square + terms[index + 1]
    return odd * x + even
