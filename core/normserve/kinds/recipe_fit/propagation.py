"""Derives the summary of a step's input from the summary at an earlier step."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.engine.form import AffineForm, Form
from normserve.engine.traceable_ops import DomainError
from normserve.errors import InvalidData
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.step import Step
from normserve.stats.moments import Moments
from normserve.stats.quantiles import SortedValues, WeightedQuantiles
from normserve.stats.summary import FeatureSummary


class ProbeValues:
    """Tracks each feature's minimum, maximum and missing value through the steps.

    Every step is monotonic, so if these are in its domain, all of the data is.
    """

    def __init__(self, pipeline: StepPipeline, raw: Moments) -> None:
        self._pipeline = pipeline
        shape = (3, *(pipeline.shape or (1,)))
        self._is_known = np.reshape([raw.count > 0, raw.count > 0, raw.missing > 0], shape)
        self._values = np.reshape([raw.min, raw.max, np.full(raw.shape, np.nan)], shape)
        self._values[~self._is_known] = np.nan

    def get_fill_values(self, column_indices: Array) -> Floats:
        """Return the current value of a missing input at `column_indices`, or NaN if unfilled."""
        return self._values[2:].take(column_indices, axis=-1)

    def apply_step(self, step: Step) -> None:
        values = self._values[..., step.column_indices]
        is_known = self._is_known[..., step.column_indices]
        if step.is_samplewise:
            is_known &= np.isnan(values)
        else:
            for form in replace(self._pipeline, steps=[step]).forms("apply", step.column_indices):
                _run_checked(form, values)
                values[~is_known] = np.nan
        self._values[..., step.column_indices] = np.where(is_known, values, np.nan)
        self._is_known[..., step.column_indices] = is_known


def _run_checked(form: Form, values: Floats) -> None:
    try:
        with np.errstate(all="ignore"):
            form.run(values, form.table)
    except DomainError as error:
        column = int(np.argwhere(np.broadcast_to(error.invalid_mask, values.shape))[0, -1])
        raise InvalidData(f"{form.blame(column)}: {error}" if form.blame else str(error)) from None


def propagate_summary(
    summary: FeatureSummary,
    forms: Sequence[Form],
    is_nonlinear: Array,
    fill_values: Floats,
    needs_quantiles: bool,
) -> FeatureSummary:
    """Return `summary` after `forms`, with missing values set to `fill_values` unless NaN.

    The moments of a feature are computed from its quantiles only where `is_nonlinear`.
    """
    shape = summary.moments.shape
    fill_values = np.where(summary.moments.missing > 0, fill_values.reshape(shape), np.nan)
    is_nonlinear = np.broadcast_to(is_nonlinear if shape else is_nonlinear[0], shape)
    if not forms and np.isnan(fill_values).all():
        return replace(summary, quantiles=summary.quantiles if needs_quantiles else None)
    with np.errstate(all="ignore"):
        samples = (
            _propagate_samples(summary, forms) if needs_quantiles or is_nonlinear.any() else []
        )
        moments = _add_filled_values(
            _propagate_moments(summary.moments, forms, is_nonlinear, samples), fill_values
        )
    if not needs_quantiles:
        return replace(summary, moments=moments, quantiles=None)
    filled = tuple(
        sample
        if math.isnan(fill_value)
        else SortedValues.from_parts([sample, SortedValues(*np.array([[fill_value], [count]]))])
        for sample, fill_value, count in zip(
            samples, fill_values.flat, summary.moments.missing.flat, strict=True
        )
    )
    return replace(
        summary, moments=moments, quantiles=WeightedQuantiles(len(filled), per_feature=filled)
    )


def pool_features(summary: FeatureSummary) -> FeatureSummary:
    """Return `summary` with all features pooled into one."""
    quantiles = summary.quantiles
    if quantiles is not None:
        joined = SortedValues.from_parts(
            [SortedValues(*sample) for sample in quantiles.iter_samples()]
        )
        quantiles = WeightedQuantiles(1, per_feature=(joined,))
    return replace(
        summary, columns=None, moments=summary.moments.merge_features(), quantiles=quantiles
    )


def _flatten_table(form: Form) -> Floats:
    return form.table.reshape(len(form.table), math.prod(form.feature_shape))


def _propagate_samples(summary: FeatureSummary, forms: Sequence[Form]) -> list[SortedValues]:
    samples = []
    for feature, (values, weights) in enumerate(summary.distributions.iter_samples()):
        for form in forms if len(values) else ():
            form.run(values, _flatten_table(form)[:, feature : feature + 1])
        samples.append(SortedValues.from_parts([SortedValues(values, weights)]))
    return samples


def _propagate_moments(
    moments: Moments, forms: Sequence[Form], is_nonlinear: Array, samples: Sequence[SortedValues]
) -> Moments:
    mean, residual, std, low, high = (
        np.array(array, np.float64).ravel()
        for array in (moments.mean, moments.residual, moments.std, moments.min, moments.max)
    )
    # Non-affine forms change only the nonlinear features, which are handled below.
    for form in (form for form in forms if isinstance(form, AffineForm)):
        table = _flatten_table(form)
        _, scale, gain, _ = table
        mean, *extremes = form.run(np.array([mean, low, high]), table)
        mean, residual = mean + residual / scale * gain, np.zeros_like(residual)
        std, low, high = np.abs(std / scale * gain), np.minimum(*extremes), np.maximum(*extremes)
    for feature in np.flatnonzero(is_nonlinear & (moments.count > 0)).tolist():
        sample = samples[feature]
        mean[feature], std[feature] = sample.compute_mean_and_std()
        residual[feature] = 0.0
        low[feature], high[feature] = sample.values[[0, -1]]
    statistics = np.reshape([mean, residual, std, low, high], (5, *moments.shape))
    return _create_moments(moments.count, moments.missing, statistics)


def _add_filled_values(moments: Moments, fill_values: Floats) -> Moments:
    filled = np.where(np.isnan(fill_values), 0, moments.missing)
    zeros = np.zeros(moments.shape)
    return moments.merge(
        _create_moments(filled, -filled, [fill_values, zeros, zeros, fill_values, fill_values])
    )


def _create_moments(count: Array, missing: Array, statistics: Sequence[Floats] | Floats) -> Moments:
    pairs = zip(statistics, (0.0, 0.0, 0.0, np.inf, -np.inf), strict=True)
    return Moments(
        count, missing, *(np.where(count > 0, array, default) for array, default in pairs)
    )
