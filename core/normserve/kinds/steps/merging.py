"""Converts a recipe's steps to a formula, merging steps of the same type across branches."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from normserve.data.dtypes import FLOAT64, Array
from normserve.data.layout import Ints
from normserve.data.transform_options import Direction
from normserve.engine.form import UNBOUNDED, AffineForm, Form
from normserve.engine.samples.context import ContextColumns, ContextForm
from normserve.engine.steps import ClipForm, FillForm, PartialForm, UnaryForm, UnboundSampleForm
from normserve.errors import FeatureMismatch, NotRevertible
from normserve.kinds.steps.step import Step, find_required_columns
from normserve.normalizer import Normalizer
from normserve.spec.columns import Columns
from normserve.utils.messages import prefix_errors

# The neutral parameters of each form type that has them, which leave a feature unchanged.
_NEUTRAL: dict[type[Form], tuple[float, ...]] = {
    AffineForm: (0.0, 1.0, 1.0, -0.0),
    FillForm: (np.nan,),
    ClipForm: UNBOUNDED,
}


class _StepForm(NamedTuple):
    """A form, and the indices of the result columns that it applies to."""

    label: str
    form: Form
    columns: Array


def split_clips(forms: Iterable[Form]) -> Iterator[Form]:
    """Yield `forms`, with the `input_clip` and `clip` of each as separate forms."""
    for form in forms:
        before, after = (
            [ClipForm(np.multiply.outer(bounds, np.ones(form.feature_shape)))]
            if bounds != UNBOUNDED
            else []
            for bounds in (form.input_clip, form.clip)
        )
        yield from (*before, replace(form, clip=UNBOUNDED, input_clip=UNBOUNDED), *after)


def merge_step_forms(
    steps: Sequence[Step],
    direction: Direction,
    column_indices: Array,
    shape: Ints,
    describe_feature: Callable[[int], str],
    create_window_form: Callable[[Step], Form] | None = None,
) -> list[Form]:
    """Return the forms for columns that map to the input `column_indices`, or to none if -1.

    Their tables have the feature `shape`. `describe_feature` names a column in an error message,
    and `create_window_form` returns the revert of a step that takes a context.
    """
    output_indices = np.full(max(step.column_indices.max(initial=0) for step in steps) + 2, -1)
    known = np.flatnonzero((column_indices >= 0) & (column_indices < len(output_indices) - 1))
    output_indices[column_indices[known]] = known
    # Scalers usually come last, so branches are aligned from their ends.
    step_forms = [
        step_form
        for step in steps[::-1]
        for step_form in _list_step_forms(step, direction, output_indices, create_window_form)
    ]
    layers: list[list[_StepForm]] = []
    last_layers = np.full(len(column_indices), -1)
    for step_form in step_forms:
        candidates = range(last_layers[step_form.columns].max() + 1, len(layers))
        key = _get_merge_key(step_form.form)
        index = next(
            (i for i in candidates if _get_merge_key(layers[i][0].form) == key), len(layers)
        )
        if index == len(layers):
            layers.append([])
        layers[index].append(step_form)
        last_layers[step_form.columns] = index
    forms = [_merge_layer(layer, shape, describe_feature) for layer in layers]
    cast = AffineForm.of(np.zeros(shape), 1.0)
    return (forms[::-1] if direction == "apply" else forms) or [cast]


def _list_step_forms(
    step: Step,
    direction: Direction,
    output_indices: Array,
    create_window_form: Callable[[Step], Form] | None,
) -> list[_StepForm]:
    """Return the forms of `step` for the columns in `output_indices`, output side first."""
    columns = output_indices[step.column_indices]
    present = np.flatnonzero(columns >= 0)
    if not present.size:
        return []
    with prefix_errors(f"In {step.label}"):
        if create_window_form and direction == "revert" and step.takes_context:
            forms = [create_window_form(step)]
        elif step.is_samplewise:
            forms = [_create_sample_form(step, direction, is_complete=len(present) == len(columns))]
        else:
            get_forms = step.get_group_forms or step.normalizer.build_forms
            forms = list(split_clips(get_forms(direction)))
        if direction == "apply" and step.get_snap_form and (snap_form := step.get_snap_form()):
            forms.insert(0, snap_form)
    return [
        _StepForm(step.label, form.take(present) if form.feature_shape else form, columns[present])
        for form in (forms[::-1] if direction == "apply" else forms)
        if not _is_neutral(form)
    ]


def _create_sample_form(step: Step, direction: Direction, *, is_complete: bool) -> Form:
    if direction == "revert":
        raise NotRevertible(
            "The step cannot be reverted, because the per-sample statistics are not stored."
        )
    if not is_complete:
        raise FeatureMismatch("The step is samplewise, so it needs all of its columns.")
    return UnboundSampleForm(np.ones(1), partial(get_sample_form, step.normalizer, direction))


def get_sample_form(normalizer: Normalizer, direction: Direction, rank: int) -> Form:
    """Return the single form of a samplewise `normalizer`, for data of `rank`."""
    [form] = normalizer.build_formula(direction, rank)
    assert isinstance(form, Form)
    return form


def _is_neutral(form: Form) -> bool:
    neutral = _NEUTRAL.get(type(form))
    return neutral is not None and bool(np.all(np.equal(form.table.T, neutral)))


def _get_merge_key(form: Form) -> Hashable:
    """Return a key that is equal for two forms if they can be merged."""
    if type(form) in _NEUTRAL:
        return type(form)
    return form.function if isinstance(form, UnaryForm) else form


def _merge_layer(
    layer: list[_StepForm], shape: Ints, describe_feature: Callable[[int], str]
) -> Form:
    first = layer[0].form
    table = np.zeros((len(first.table), *(shape or (1,))))
    owners = np.full(table.shape[-1], -1)
    if type(first) in _NEUTRAL:
        table.T[...] = _NEUTRAL[type(first)]
    elif not isinstance(first, UnboundSampleForm):
        # Any valid parameters work for the other columns, because their results are not used.
        table[...] = _expand_table(first.table, table.ndim)[..., :1]
    for index, step_form in enumerate(layer):
        table[..., step_form.columns] = _expand_table(step_form.form.table, table.ndim)
        owners[step_form.columns] = index
    table = table.reshape(len(table), *shape)
    labels = [step_form.label for step_form in layer]

    def describe_column(column: int) -> str:
        label = labels[owners[column] if shape else 0]
        return (
            f"In {label}, {describe_feature(column)}" if label else f"In {describe_feature(column)}"
        )

    if isinstance(first, AffineForm):
        is_wide = any(getattr(step_form.form, "precision", None) is not None for step_form in layer)
        return AffineForm(table, FLOAT64 if is_wide else None)
    if type(first) in _NEUTRAL or isinstance(first, UnboundSampleForm) or owners.min() >= 0:
        return replace(first, table=table, blame=describe_column)
    flags = np.broadcast_to(owners >= 0, (1, *shape))
    return PartialForm(np.concatenate([flags, table]), first, blame=describe_column)


def _expand_table(table: Array, rank: int) -> Array:
    return table.reshape(len(table), *[1] * (rank - table.ndim), *table.shape[1:])


@dataclass(frozen=True, eq=False, kw_only=True)
class UnboundWindowForm(UnboundSampleForm):
    """The revert of the last of `steps`, a `per_sample`, before the axes are known.

    Its context is raw input, so the earlier steps are applied to the context first.
    """

    steps: Sequence[Step]
    # The feature shape and column names of the recipe's input. A context has the same shape.
    shape: Ints
    names: Columns | None
    # The input column index of each column of the data, or -1.
    column_indices: Array
    # Returns the apply forms of a list of steps, for an array of input column indices.
    get_apply_forms: Callable[[Sequence[Step], Array], list[Form]]

    def along(self, axes: Ints, rank: int) -> Any:
        form = self.create_for_rank(rank)
        *earlier, window = self.steps
        assert isinstance(form, ContextForm)
        form = replace(form, label=window.label)
        if not self.shape:
            before = self.get_apply_forms(earlier, np.zeros(1, np.intp)) if earlier else []
            return replace(
                form, preceding_steps=tuple(earlier_form.along((), rank) for earlier_form in before)
            )
        all_indices = np.arange(self.shape[-1])
        indices = np.where(
            np.isin(self.column_indices, window.column_indices), self.column_indices, -1
        )
        is_measured = np.isin(
            all_indices, window.column_indices if axes[-1] in form.axes else indices
        )
        is_required = find_required_columns(earlier, is_measured)
        before = (
            self.get_apply_forms(earlier, np.where(is_required, all_indices, -1)) if earlier else []
        )
        if not is_measured.all():
            others = np.broadcast_to(np.where(is_measured, 0.0, np.nan), self.shape)
            before.append(AffineForm.of(0.0, 1.0, 1.0, others))
        return replace(
            form,
            preceding_steps=tuple(earlier_form.along(axes, rank) for earlier_form in before),
            columns=ContextColumns(axes, self.names, is_required, indices),
        )
