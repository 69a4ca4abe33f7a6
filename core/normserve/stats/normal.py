"""The standard normal distribution on arrays, so that the core needs no SciPy."""

import math
from functools import reduce
from typing import Any

import numpy as np

from normserve.data.dtypes import Floats
from normserve.engine.traceable_ops import is_traced

# Wichura's algorithm AS 241 (1988): numerators and denominators, highest power first.
CENTRAL = (
    (2509.0809287301226727, 33430.575583588128105, 67265.770927008700853,
     45921.953931549871457, 13731.693765509461125, 1971.5909503065514427,
     133.14166789178437745, 3.387132872796366608),
    (5226.495278852854561, 28729.085735721942674, 39307.89580009271061,
     21213.794301586595867, 5394.1960214247511077, 687.1870074920579083,
     42.313330701600911252, 1.0),
)  # fmt: skip
TAIL = (
    (7.7454501427834140764e-4, 0.0227238449892691845833, 0.24178072517745061177,
     1.27045825245236838258, 3.64784832476320460504, 5.7694972214606914055,
     4.6303378461565452959, 1.42343711074968357734),
    (1.05075007164441684324e-9, 5.475938084995344946e-4, 0.0151986665636164571966,
     0.14810397642748007459, 0.68976733498510000455, 1.6763848301838038494,
     2.05319162663775882187, 1.0),
)  # fmt: skip


# Within this radius, the truncation error of this many terms is below the rounding error.
_SERIES_RADIUS, _SERIES_TERMS = 5.3, 70


def inverse_cdf(p: Floats) -> Floats:
    """Return the quantiles at the ranks `p`, to 16 digits from 1e-11 to 1 - 1e-11."""
    offset = p - 0.5
    result: Floats = offset * _evaluate_rational(CENTRAL, 0.180625 - offset * offset)
    tail = np.abs(offset) > 0.425
    if is_traced(p):
        return np.where(tail, _compute_tail_quantiles(p), result)
    result[tail] = _compute_tail_quantiles(p[tail])
    return result


def cdf(z: Floats) -> Floats:
    """Return the ranks of `z`. Exported graphs have no float64 erfc, so they use a series."""
    if not is_traced(z):
        tails = map(math.erfc, (z.ravel() / -math.sqrt(2)).tolist())
        return 0.5 * np.fromiter(tails, np.float64, z.size).reshape(z.shape)
    z = z.clip(-_SERIES_RADIUS, _SERIES_RADIUS)
    square, series = z * z, np.ones(())
    for term in range(_SERIES_TERMS, 0, -1):
        series = series * square / (2 * term + 1) + 1
    return np.exp(square * -0.5) * z * series / math.sqrt(2 * math.pi) + 0.5


def _compute_tail_quantiles(p: Floats) -> Floats:
    depth = np.sqrt(-np.log(np.minimum(p, 1 - p)))
    magnitude: Floats = _evaluate_rational(TAIL, depth - 1.6)
    return magnitude * np.sign(p - 0.5)


def _evaluate_rational(coefficients: tuple[tuple[float, ...], ...], x: Floats) -> Any:
    numerator, denominator = (
        reduce(lambda total, term: total * x + term, polynomial)  # type: ignore[arg-type, return-value]
        for polynomial in coefficients
    )
    return numerator / denominator
