"""The `power` kind: Yeo-Johnson and Box-Cox transforms, fitted by maximum likelihood."""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from normserve.data.dtypes import FLOAT32, FLOAT64, Array, Floats
from normserve.data.features import describe_features
from normserve.data.parameters import parameter, parse_numbers
from normserve.engine.form import FunctionForm
from normserve.engine.logarithms import expm1, log1p
from normserve.engine.traceable_ops import is_traced, refuse
from normserve.errors import InvalidData
from normserve.kinds.per_feature import PerFeatureKind
from normserve.kinds.round_trip import add_round_trip_warnings, compute_round_trip_error
from normserve.spec import options
from normserve.spec.options import Spec, option
from normserve.stats.expectation import CHEBYSHEV_TAIL_FRACTION, DEVIATIONS, Expectation
from normserve.stats.power_transform import (
    SampleBatch,
    batch_samples,
    compute_exponents,
    compute_mean_and_std,
    compute_power,
    estimate_lambdas,
    select_by_sign,
)
from normserve.stats.summary import FeatureSummary

BOX_COX = "box-cox"


class _PowerForm(FunctionForm):
    def estimate_error(self, results: Floats) -> Floats:
        above, below, mean, std = self.table
        powered = results * std + mean
        errors = np.abs(results * std) + np.abs(powered)
        # expm1 amplifies the error of the logarithm. Yeo-Johnson mirrors negative values.
        for exponent, is_used in ((above, True), (-below, powered < 0)):
            growth = exponent * powered
            amplified = np.abs((1 + growth) * np.log1p(growth) / exponent)
            errors = np.fmax(errors, np.where(is_used, amplified, 0.0))
        return np.asarray(12 * errors / std)


class Power(PerFeatureKind):
    """`(power(x, lambdas) - mean) / std`, where `power` is Yeo-Johnson or Box-Cox."""

    kind = "power"

    lambdas: Floats = parameter()
    mean: Floats = parameter()
    std: Floats = parameter()
    method: str = option(options.OneOf("yeo-johnson", BOX_COX), "yeo-johnson")
    standardize: bool = option(options.flag, True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_parameter("std", self.std > 0, "above 0")
        if not self.standardize:
            self._set_frozen_field("mean", parse_numbers(np.zeros_like(self.mean)))
            self._set_frozen_field("std", parse_numbers(np.ones_like(self.std)))

    def forward_form(self) -> FunctionForm:
        form = _PowerForm(np.array(self._table), partial(_apply_power, self.method))
        return replace(form, block_size=2 * form.block_size)  # It has few temporaries.

    def backward_form(self) -> FunctionForm:
        return FunctionForm.of(partial(_revert_power, self.method), *self._table)

    @property
    def _table(self) -> tuple[Floats, Floats, Floats, Floats]:
        return *compute_exponents(self.lambdas), self.mean, self.std

    def expectation(self, *, is_measured: bool) -> Expectation:
        if not self.standardize:
            return Expectation()
        with np.errstate(all="ignore"):
            low, high = (self._revert_or_nan(np.array(z)) for z in (-DEVIATIONS, DEVIATIONS))
        return Expectation(low, high, CHEBYSHEV_TAIL_FRACTION, is_range=False)

    @classmethod
    def needs_quantiles(cls, fit_options: Spec) -> bool:
        return True

    @classmethod
    def from_summary(cls, summary: FeatureSummary) -> Self:
        method, standardize = summary.options["method"], summary.options["standardize"]
        moments, columns = summary.moments, summary.columns
        if method == BOX_COX and np.any(moments.min <= 0):
            raise InvalidData(
                "Box-Cox needs values above 0, but there are values of 0 or less in "
                f"{describe_features(moments.min <= 0, columns)}. Use yeo-johnson."
            )
        results = np.empty((4, moments.min.size))
        is_constant = moments.is_constant.ravel()
        with np.errstate(all="ignore"):
            for rows in batch_samples(summary.distributions.iter_samples()):
                constant = is_constant[rows.features, None]
                results[:, rows.features] = _fit_power(method, standardize, rows, constant)[..., 0]
        lambdas, mean, std, is_damped = results.reshape(4, *moments.shape)
        unscaled = (std == 0) & standardize
        normalizer = cls.fitted(
            summary, unscaled, lambdas=lambdas, mean=mean, std=np.where(std == 0, 1.0, std)
        )
        if is_damped.any():
            warning = (
                "The best lambda is too extreme for float64, so a milder one serves "
                f"{describe_features(is_damped > 0, columns)}."
            )
            normalizer = replace(normalizer, warnings=(*normalizer.warnings, warning))
        return add_round_trip_warnings(normalizer, moments, normalizer._revert_or_nan)

    def _revert_or_nan(self, y: Floats) -> Floats:
        return _revert_power(self.method, y, *self._table, strict=False)


def _compute_signs(x: Floats) -> Floats | float:
    """Return -1 where `x` is negative, and 1 elsewhere. If none is negative, return 1.0."""
    is_negative = x < 0
    return 1.0 - 2.0 * is_negative if is_traced(x) or is_negative.any() else 1.0


def _compute_logs(method: str, x: Floats) -> tuple[Floats, Floats | float]:
    """Return the logarithms of `x` that reduce `method` to Box-Cox, and the signs of `x`."""
    if method != BOX_COX:
        magnitudes = np.abs(x)
        return log1p(magnitudes, out=magnitudes), _compute_signs(x)
    x = refuse(x, x <= 0, lambda: f"Box-Cox needs values above 0, but got {x[x <= 0][0]}.")
    return np.log(x), 1.0


def _apply_power(
    method: str, x: Floats, above: Floats, below: Floats, mean: Floats, std: Floats
) -> Floats:
    y = compute_power(*_compute_logs(method, x), above, below)
    y -= mean
    y /= std
    return y


def _revert_power(
    method: str,
    y: Floats,
    above: Floats,
    below: Floats,
    mean: Floats,
    std: Floats,
    *,
    strict: bool = True,
) -> Floats:
    """Invert the power transform of `y`.

    With a negative exponent, the transform's range is bounded. A value outside it raises an error
    if `strict`, and otherwise gives NaN.
    """
    powered = y * std + mean
    signs = 1.0 if method == BOX_COX else _compute_signs(powered)
    exponent = select_by_sign(signs, above, below)
    growth = exponent * signs * powered
    if not strict:
        growth = np.where(growth <= -1, np.nan, growth)
    else:
        growth = refuse(
            growth,
            growth <= -1,
            lambda: (
                f"The value {y[growth <= -1][0]} is outside the range of the power transform, so "
                "it cannot be reverted. Clip predictions to the range of apply, or mask it."
            ),
        )
    logs = log1p(growth) / exponent
    return np.exp(logs) if method == BOX_COX else signs * expm1(logs)


def _fit_power(method: str, standardize: bool, rows: SampleBatch, constant: Array) -> Floats:
    """Return four columns: lambda, mean, std (0 if `constant`), and whether lambda was damped."""
    logs, signs = _compute_logs(method, rows.values)
    extremes = rows.values.T[[0, -1], :, None]
    constant = constant | np.equal(*(signs * logs).T[[0, -1], :, None])
    best = lambdas = np.where(constant, 1.0, estimate_lambdas(logs, signs, rows.weights))
    # The lambda that loses no precision: 0 (the logarithm) for Box-Cox, else 1 (the identity).
    lossless_lambda = 0.0 if method == BOX_COX else 1.0
    is_saturated = np.zeros_like(constant)
    while True:
        above, below = compute_exponents(lambdas)
        powered = compute_power(logs, signs, above, below)
        mean, std = compute_mean_and_std(powered, rows.weights)
        table = {
            "above": above,
            "below": below,
            "mean": mean * standardize,
            "std": std**standardize,
        }
        forward = partial(_apply_power, method, **table)
        backward = partial(_revert_power, method, **table, strict=False)
        # An extreme lambda can overflow, or map all values to nearly the same number.
        is_flat = ~(std > 1e-10 * abs(mean))
        # It can also saturate only the extremes at the bound of its range. Lambda must then change
        # anyway, so it is damped enough for float32 too.
        is_saturated |= ~is_flat & (
            compute_round_trip_error(forward, backward, extremes, FLOAT64) > 1e-4
        )
        is_lossy_in_float32 = is_saturated & (
            compute_round_trip_error(forward, backward, extremes, FLOAT32) > 1e-5
        )
        target = np.where(is_saturated, lossless_lambda, 1.0)
        is_extreme = (is_flat | is_lossy_in_float32) & ~constant & (abs(lambdas - target) >= 1e-3)
        if not is_extreme.any():
            break
        lambdas = np.where(is_extreme, target + (lambdas - target) * 0.9, lambdas)
    mean, std = np.where(constant, powered[:, :1], mean), np.where(constant, 0.0, std)
    return np.array([lambdas, mean, std, lambdas != best])
