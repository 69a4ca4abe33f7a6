"""Per-feature descriptions of a recipe for drift, diff and the web page, derived from its steps."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.kinds.fill import Fill
from normserve.kinds.functions import Sqrt
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.step import Step
from normserve.stats.expectation import Expectation


def _create_row(pipeline: StepPipeline, value: float | Array = np.nan) -> Array:
    return np.full(pipeline.shape or (1,), value)


def _select_features(pipeline: StepPipeline, values: Array) -> Array:
    return values[..., pipeline.features].reshape(-1)


def list_feature_steps(pipeline: StepPipeline) -> list[tuple[str, ...]]:
    kinds: list[tuple[str, ...]] = [()] * pipeline.width
    for step in pipeline.steps:
        for index in step.column_indices.tolist():
            kinds[index] += (step.normalizer.kind,)
    return [kinds[index] for index in pipeline.features.tolist()] * math.prod(pipeline.shape[:-1])


def build_parameter_table(pipeline: StepPipeline) -> dict[str, Floats]:
    """Return the parameters under keys such as `fill value`, with NaN where a feature has none."""
    table: dict[str, Floats] = {}
    for step in pipeline.steps:
        normalizer = step.normalizer
        for name, values in normalizer.get_parameter_table().items():
            key, repeats = f"{normalizer.kind} {name}", 1
            while key in table and not np.isnan(table[key][..., step.column_indices]).all():
                repeats += 1
                key = f"{normalizer.kind} {name} {repeats}"
            if key not in table:
                table[key] = _create_row(pipeline)
            table[key][..., step.column_indices] = values.reshape(normalizer.feature_shape)
    return {key: _select_features(pipeline, values) for key, values in table.items()}


def compute_expectation(pipeline: StepPipeline, *, is_measured: bool) -> Expectation:
    """Return each feature's bounds from its first step that has any, reverted to the raw input."""
    result = np.array([_create_row(pipeline)] * 4)
    beyond, is_range = 0.0, True
    is_pending = _create_row(pipeline, True)
    is_raw = _create_row(pipeline, True)
    for step_index, step in enumerate(pipeline.steps):
        index = (..., step.column_indices)
        implied = step.normalizer.expectation(is_measured=is_measured)
        if implied.rows is not None:
            implied = Expectation(implied.rows[0], implied.rows[-1])
        is_resolved = is_pending[index] & ~(np.isnan(implied.low) | np.isnan(implied.high))
        if is_resolved.any():
            values = np.array([_create_row(pipeline)] * 4)
            for row, value in zip(
                values, (implied.low, implied.high, implied.mean, implied.std), strict=True
            ):
                row[index] = np.where(is_resolved, value, np.nan)
            # The mean and std do not describe the raw input after a fill or a function.
            values[2:] = np.where(is_raw & implied.is_measured, values[2:], np.nan)
            values[:2] = _revert_bounds(pipeline, pipeline.steps[:step_index], values[:2])
            result = np.where(np.isnan(result), values, result)
            beyond, is_range = max(beyond, implied.beyond), is_range and implied.is_range
        # After a clip, the bounds of a later step do not constrain the input.
        is_pending[index] &= ~is_resolved & (
            isinstance(step.normalizer, Fill) or _is_one_to_one(step)
        )
        is_raw[index] &= not step.is_samplewise and not step.normalizer.build_forms("apply")
    shape = pipeline.feature_shape
    low, high, mean, std = (_select_features(pipeline, row).reshape(shape) for row in result)
    return Expectation(low, high, beyond, mean, std, is_range)


def _is_one_to_one(step: Step) -> bool:
    normalizer = step.normalizer
    is_clipped = normalizer.kind == "clip" or normalizer.clip is not None
    return not (step.is_samplewise or is_clipped or normalizer.has_custom_revert)


def _make_revert_monotonic(step: Step) -> Step:
    """Return a `sqrt` step that reverts a negative lower bound to 0, and any other as it is."""
    if not isinstance(step.normalizer, Sqrt):
        return step
    return step._replace(normalizer=replace(step.normalizer, square_negatives=None))


def _revert_bounds(pipeline: StepPipeline, steps: Sequence[Step], bounds: Floats) -> Floats:
    """Return the inputs that `steps` map to `bounds`, in ascending order."""
    steps = [_make_revert_monotonic(step) for step in steps if _is_one_to_one(step)]
    if not steps:
        return bounds
    before = StepPipeline(steps, pipeline.shape, None, np.arange(pipeline.width))
    try:
        for form in before.forms("revert", before.outputs):
            form.run(bounds, form.table)
    except ValueError:  # A step is not revertible, or a bound is outside its range.
        return np.full_like(bounds, np.nan)
    return np.sort(bounds, axis=0)


def compute_normalized_moments(
    pipeline: StepPipeline, mean: Floats, std: Floats
) -> tuple[Floats, Floats]:
    """Propagate `mean` and `std` through `pipeline`.

    After a function they are unknown, until the parameters of a scaler imply them.
    """
    moments = np.array([_create_row(pipeline)] * 2)
    moments[..., pipeline.features] = np.reshape([mean, std], (2, *pipeline.shape[:-1], -1))
    for step in pipeline.steps:
        normalizer, step_moments = step.normalizer, moments[..., step.column_indices]
        implied = normalizer.expectation(is_measured=False)
        if normalizer.has_features and normalizer.feature_shape:
            for row, value in zip(step_moments, (implied.mean, implied.std), strict=True):
                row[...] = np.where(np.isnan(row), value, row)
            normalized = normalizer.get_normalized_moments(
                step_moments[0].ravel(), step_moments[1].ravel()
            )
            step_moments = np.array(
                [np.broadcast_to(value, step_moments[0].size) for value in normalized]
            ).reshape(step_moments.shape)
        elif step.is_samplewise or normalizer.build_forms("apply"):
            step_moments = (
                step_moments if isinstance(normalizer, Fill) else np.full_like(step_moments, np.nan)
            )
        moments[..., step.column_indices] = step_moments
    return _select_features(pipeline, moments[0]), _select_features(pipeline, moments[1])
