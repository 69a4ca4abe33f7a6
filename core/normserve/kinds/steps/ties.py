"""Snaps the input of a quantile step to its tied quantiles.

The rank function jumps at a repeated quantile, and the normal output is very steep at both ends.
There, the last bits of an earlier step would decide the result. So a value that is within the
rounding error of those steps from such a quantile is replaced by that quantile.

scikit-learn, ONNX Runtime, torch and this library round the earlier steps differently. The error
bound depends only on the spec and the input's precision, so it is the same in every runtime.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from normserve.data.dtypes import FLOAT64, Array, DType, Floats
from normserve.data.layout import Ints
from normserve.engine.form import AffineForm, Form, FunctionForm
from normserve.engine.groups.form import GroupedForm
from normserve.engine.steps import ClipForm, FillForm
from normserve.engine.traceable_ops import DomainError
from normserve.errors import NotRevertible
from normserve.kinds.quantile import Quantile
from normserve.kinds.steps.merging import split_clips
from normserve.kinds.steps.step import Step
from normserve.kinds.tie_snapping import (
    SnapFunction,
    convert_precision,
    create_snap_function,
    find_snap_targets,
    is_float32,
    is_long_float32,
)
from normserve.normalizer import Normalizer

_FLOAT32_ROUNDOFF = 2.0**-24
# Twice the unit roundoff, because two implementations each contribute an error.
_FLOAT64_ROUNDOFF = 2.0**-52
# In roundoffs of a step's input: one for the input itself, and one for a center that cancels it.
_INPUT_ERROR = 2
# In roundoffs of max(1, |y|), for a step whose error cannot be derived from its input.
_NON_INVERTIBLE_ERROR = 64
# The relative error that is allowed for in an input which was recovered through the inverses.
_RECOVERY_ERROR = 2.0**-40


class EarlierForm(NamedTuple):
    """One arithmetic operation before the quantile step."""

    # Selects the affected columns of the quantile step.
    column_index: tuple[Any, ...]
    forward: Form
    # None if the input cannot be recovered from the result.
    inverse: Form | None
    # Whether the result has an absolute error even near 0. Only used without an inverse.
    has_absolute_error: bool = False


def compute_conversion_errors(
    values: Floats, earlier_forms: Sequence[EarlierForm], *, to_float32: bool
) -> Floats:
    """Return how far the input behind each of `values` moves in the other float precision."""
    with np.errstate(all="ignore"):
        inputs = _recover_intermediates(values, earlier_forms)[0]
        converted = convert_precision(inputs, to_float32=to_float32, relative_error=_RECOVERY_ERROR)
        return _zero_non_finite(np.abs(converted - inputs))


def compute_tolerances(
    values: Floats, earlier_forms: Sequence[EarlierForm], input_errors: Floats
) -> Floats:
    """Return an error bound for each of `values`, which are results of `earlier_forms`.

    Axis 0 of `values` has the values of one feature. `input_errors` are those before any form.
    """
    with np.errstate(all="ignore"):
        intermediates = _recover_intermediates(values, earlier_forms)
        is_float32 = _was_fitted_in_float32(values, intermediates[0], earlier_forms)
        roundoff = np.where(is_float32, _FLOAT32_ROUNDOFF, _FLOAT64_ROUNDOFF)
        errors = input_errors.copy()
        for earlier, inputs, results in zip(
            earlier_forms, intermediates[:-1], intermediates[1:], strict=True
        ):
            index = earlier.column_index
            errors[index] = _propagate_error(
                earlier, inputs[index], results[index], errors[index], roundoff[index]
            )
    return errors


def _recover_intermediates(values: Floats, earlier_forms: Sequence[EarlierForm]) -> list[Floats]:
    """Return the input of each form, followed by `values`. An unknown input is NaN."""
    intermediates = [values]
    for index, _, inverse, _ in reversed(earlier_forms):
        inputs = intermediates[0].copy()
        inputs[index] = np.nan if inverse is None else _run_or_nan(inverse, inputs[index])
        intermediates.insert(0, inputs)
    return intermediates


def _propagate_error(
    earlier: EarlierForm, inputs: Floats, results: Floats, input_errors: Floats, roundoff: Floats
) -> Floats:
    form = earlier.forward
    errors = roundoff * form.estimate_error(results)
    if earlier.inverse is not None:
        radius = input_errors + _INPUT_ERROR * roundoff * np.abs(inputs)
        center = _run_or_nan(form, inputs)
        below, above = (_run_or_nan(form, inputs + sign * radius) for sign in (-1, 1))
        errors += _zero_non_finite(np.fmax(np.abs(below - center), np.abs(above - center)))
    elif earlier.has_absolute_error:
        errors += roundoff * _NON_INVERTIBLE_ERROR * np.maximum(1, np.abs(results))
    return _zero_non_finite(errors)


def _was_fitted_in_float32(
    values: Floats, raw_values: Floats, earlier_forms: Sequence[EarlierForm]
) -> Array:
    """Flag the features whose earlier steps ran in float32 during the fit, as scikit-learn's do.

    All `values` of such a feature are float32 numbers. Exact float64 arithmetic can give those
    too, such as 0 and 1 from `minmax`, so there must also be evidence of rounding to float32.
    """
    has_evidence = is_long_float32(values).any(axis=0, keepdims=True)
    for index, form, _, _ in earlier_forms:
        has_evidence[index] |= is_long_float32(form.table).any(axis=0)
    is_exact = np.all(raw_values == np.rint(raw_values), axis=0, keepdims=True)
    is_representable = np.all(values.astype(np.float32) == values, axis=0, keepdims=True)
    return np.asarray(is_representable & has_evidence & ~is_exact)


def _run_or_nan(form: Form, values: Floats) -> Floats:
    """Return the form's result for a copy of `values`, with NaN outside its domain."""
    try:
        return form.run(values.copy(), form.table)
    except DomainError as error:
        return form.run(np.where(error.invalid_mask, np.nan, values), form.table)


def _zero_non_finite(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values, 0.0)


# By step label, a function that returns the step with its groups as the first feature axis.
type WideNormalizers = Mapping[str, Callable[[], Normalizer]]


def add_tie_snapping(
    steps: Sequence[Step], shape: Ints, wide_normalizers: WideNormalizers
) -> list[Step]:
    """Return the `steps` of a pipeline with this feature `shape`, with `get_snap_form` set."""
    return [
        step._replace(
            get_snap_form=cache(
                partial(_create_snap_form, step, steps[:index], shape, wide_normalizers)
            )
        )
        if isinstance(step.normalizer, Quantile)
        else step
        for index, step in enumerate(steps)
    ]


def _create_snap_form(
    step: Step, earlier_steps: Sequence[Step], shape: Ints, wide_normalizers: WideNormalizers
) -> Form | None:
    """Return the form to run before the quantile `step`, or None if its input is never rounded."""
    earlier_steps = [
        other for other in earlier_steps if np.isin(other.column_indices, step.column_indices).any()
    ]
    if not earlier_steps:
        return None
    *earlier_normalizers, quantile = (
        wide_normalizers[other.label]() if other.label in wide_normalizers else other.normalizer
        for other in (*earlier_steps, step)
    )
    earlier_forms = [
        form
        for other, normalizer in zip(earlier_steps, earlier_normalizers, strict=True)
        for form in _list_earlier_forms(other, normalizer, step.column_indices if shape else None)
    ]
    if not earlier_forms:
        return None
    assert isinstance(quantile, Quantile)
    feature_shape = (*shape[:-1], len(step.column_indices)) if shape else ()
    group_shape = max(
        normalizer.feature_shape[:1] if len(normalizer.feature_shape) > len(shape) else ()
        for normalizer in (*earlier_normalizers, quantile)
    )
    targets = find_snap_targets(quantile.quantiles, group_shape + feature_shape)
    form = _create_form(targets, earlier_forms, converts_precision=quantile.converts_precision)
    return GroupedForm.from_stacked_form(form, feature_shape, []) if group_shape else form


def _list_earlier_forms(
    step: Step, normalizer: Normalizer, columns: Array | None
) -> Iterator[EarlierForm]:
    """Yield the arithmetic of `step` on these input `columns`, or on all features for None."""
    index: tuple[Any, ...] = (...,)
    if columns is not None:
        _, column_indices, parameter_indices = np.intersect1d(
            columns, step.column_indices, return_indices=True
        )
        index = (..., column_indices)

    def select_columns(form: Form) -> Form:
        return form.take(parameter_indices) if columns is not None and form.feature_shape else form

    if step.is_samplewise or isinstance(normalizer, Quantile):
        # A sample's other values are unknown, and a rank is not continuous in its input.
        has_absolute_error = normalizer.takes_context or not step.is_samplewise
        yield EarlierForm(index, AffineForm.of(0.0, 1.0), None, has_absolute_error)
        return
    for form in map(select_columns, _list_arithmetic(normalizer.build_forms("apply"))):
        inverse: Form | None = None
        if isinstance(form, AffineForm):
            inverse = form.inverse()
        else:
            with suppress(NotRevertible):
                [inverse] = map(select_columns, _list_arithmetic(normalizer.build_forms("revert")))
        yield EarlierForm(index, form, inverse, has_absolute_error=True)


def _list_arithmetic(forms: Sequence[Form]) -> list[Form]:
    """Return the forms that round their result. Fills and clips only copy values."""
    return [form for form in split_clips(forms) if not isinstance(form, FillForm | ClipForm)]


def _create_form(
    targets: Floats, earlier_forms: Sequence[EarlierForm], *, converts_precision: bool
) -> FunctionForm:
    @cache
    def get_snap_function(to_float32: bool) -> SnapFunction:
        input_errors = np.zeros(targets.shape)
        if converts_precision:
            input_errors = compute_conversion_errors(targets, earlier_forms, to_float32=to_float32)
        tolerances = compute_tolerances(targets, earlier_forms, input_errors)
        return create_snap_function(*_compute_intervals(targets, tolerances), targets)

    def snap_values(x: Floats, feature: Array, source: DType = FLOAT64) -> Array:
        return get_snap_function(is_float32(source))(x, feature)

    feature_indices = np.arange(targets[0].size).reshape(targets.shape[1:])
    form = FunctionForm.of(snap_values, feature_indices)
    return replace(form, held_bytes=6 * targets.nbytes, takes_source=True)


def _compute_intervals(targets: Floats, tolerances: Floats) -> tuple[Floats, Floats]:
    lower, upper = targets - tolerances, targets + tolerances
    # Where two intervals overlap, each value goes to the nearer target.
    previous, current = targets[:-1], targets[1:]
    midpoints = np.maximum(previous / 2 + current / 2, np.nextafter(previous, np.inf))
    lower[1:] = np.maximum(lower[1:], np.minimum(midpoints, current))
    return lower, upper
