"""Checks during a fit whether revert will recover the fitted values."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from normserve.data.dtypes import FLOAT32, FLOAT64, DType, Floats
from normserve.data.features import describe_features
from normserve.kinds.base import FeatureKind
from normserve.stats.moments import Moments

Function = Callable[[Floats], Floats]

# The largest round-trip error without a warning, as a fraction of the feature's range.
_MAX_RELATIVE_ERROR = 1e-3


def compute_round_trip_error(
    forward: Function, backward: Function, extremes: Floats, dtype: DType
) -> Floats:
    """Return each feature's round-trip error for results that are rounded to `dtype`.

    `extremes` has the minima and the maxima, where a formula saturates or overflows first. The
    error is a fraction of the range, and infinite if a value does not revert to a finite number.
    """
    with np.errstate(all="ignore"):
        results = forward(extremes.copy()).astype(dtype).astype(FLOAT64)
        rounding = results * float(np.finfo(dtype).epsneg)
        errors = [abs(backward(results + offset) - extremes) for offset in (rounding, -rounding)]
        # Allow for the rounding error of input data in `dtype`.
        allowed = 4 * float(np.finfo(dtype).eps) * abs(extremes).max(axis=0)
        error = np.max(errors, axis=(0, 1)) - allowed
        span = extremes[1] - extremes[0]
        return np.where(np.isfinite(error), np.where(span > 0, error / span, 0.0), np.inf)


def add_round_trip_warnings[Fitted: FeatureKind](
    normalizer: Fitted, moments: Moments, backward: Function | None = None
) -> Fitted:
    """Return `normalizer` with a warning for the features that revert cannot recover.

    `backward` replaces a revert that would raise an error.
    """
    forward_form, backward_form = normalizer.forward_form(), normalizer.backward_form()
    extremes = np.array([moments.min, moments.max])
    warnings = list(normalizer.warnings)
    is_lossy, is_lossy_in_float32 = (
        compute_round_trip_error(
            lambda x: forward_form.run(x, forward_form.table),
            backward or (lambda y: backward_form.run(y, backward_form.table)),
            extremes,
            dtype,
        )
        > _MAX_RELATIVE_ERROR
        for dtype in (FLOAT64, FLOAT32)
    )
    # Data outside the float32 range was float64, so its results are float64 too.
    is_lossy_in_float32 &= ~is_lossy & (abs(extremes).max(axis=0) <= np.finfo(FLOAT32).max)
    for flags, dtype, hint in (
        (is_lossy, "float64", "Another kind may suit them."),
        (is_lossy_in_float32, "float32", "Ask apply for dtype=float64."),
    ):
        if np.any(flags):
            warnings.append(
                f"Revert cannot give back the fitted extremes from {dtype} results: "
                f"{describe_features(flags, normalizer.columns)}. {hint}"
            )
    is_same = len(warnings) == len(normalizer.warnings)
    return normalizer if is_same else replace(normalizer, warnings=tuple(warnings))
