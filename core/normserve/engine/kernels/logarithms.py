"""Runs `log1p` or `expm1` over a block, in place."""

from numba.extending import register_jitable

from normserve.data.dtypes import FLOAT32, FLOAT64, Array
from normserve.engine.kernels.log_formulas import build_log_functions, evaluate_polynomial
from normserve.engine.kernels.pointers import get_pointer, jit_inline, select

register_jitable(forceinline=True)(evaluate_polynomial)
_log1p_32, _expm1_32 = map(jit_inline, build_log_functions(FLOAT32, select))
_log1p_64, _expm1_64 = map(jit_inline, build_log_functions(FLOAT64, select))


def run_float32(values: Array, is_inverse: bool) -> None:
    x = get_pointer(values)
    for i in range(len(values)):
        x[i] = _expm1_32(x[i]) if is_inverse else _log1p_32(x[i])


def run_float64(values: Array, is_inverse: bool) -> None:
    x = get_pointer(values)
    for i in range(len(values)):
        x[i] = _expm1_64(x[i]) if is_inverse else _log1p_64(x[i])
