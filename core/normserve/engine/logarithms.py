"""`log1p` and `expm1` from basic arithmetic, so that every CPU gives the same bits.

NumPy's are vectorized only with AVX-512. On other CPUs they round differently, and take several
times as long as these.
"""

import numpy as np

from normserve.data.dtypes import Array
from normserve.engine import compiler
from normserve.engine.kernels.log_formulas import build_log_functions
from normserve.engine.traceable_ops import is_traced


def log1p(x: Array, out: Array | None = None) -> Array:
    """Return `log(1 + x)` of float32 or float64. `out` is `x` itself, or None."""
    return np.log1p(x, out=out) if is_traced(x) else _run_log_function(x, out, is_inverse=False)


def expm1(x: Array, out: Array | None = None) -> Array:
    """Return `exp(x) - 1` of float32 or float64. `out` is `x` itself, or None."""
    return np.expm1(x, out=out) if is_traced(x) else _run_log_function(x, out, is_inverse=True)


def _run_log_function(x: Array, out: Array | None, *, is_inverse: bool) -> Array:
    values = x if out is x and x.flags.carray else np.array(x, order="C")
    if kernel := compiler.get_logarithm_kernel(values.dtype):
        kernel(values.ravel(), is_inverse)
    else:
        with np.errstate(all="ignore"):
            values[...] = build_log_functions(values.dtype, np.where)[is_inverse](values)
    if out is None or out is values:
        return values
    out[...] = values
    return out
