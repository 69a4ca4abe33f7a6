"""Reverts with the statistics of a second input, the context: the window that was applied."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from normserve.data.blocks import BLOCK_SIZE, copy_block, iter_blocks
from normserve.data.dtypes import FLOAT64, Array, DType, check_real_dtype
from normserve.data.features import check_column_count, find_column_indices
from normserve.data.layout import NEW_AXIS, Ints
from normserve.data.tensor import Tensor, get_mask_broadcast_shape
from normserve.engine.form import AffineForm, Form, Move, SampleForm, prepare
from normserve.engine.operands import Pass
from normserve.engine.staged import StagedPass, table_for
from normserve.errors import FeatureMismatch
from normserve.spec.columns import Columns
from normserve.utils.messages import prefix_errors


class ContextColumns(NamedTuple):
    """Maps the columns of a recipe's context, which are its input columns, to the data's."""

    # The feature axes. The last is the column axis.
    axes: Ints
    names: Columns | None
    # The columns that the step reads. A context with names may omit the others.
    required_mask: Array
    # The context index of each data column, or -1 if the step does not run on it.
    context_indices: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class ContextForm(Form):
    """The step `x * scale + center`, whose parameters are computed from the context."""

    # The axes of one sample.
    axes: Ints
    # Returns the center and the scale of samples, which it may overwrite.
    compute_center_and_scale: Callable[[Array, Ints], tuple[Array, Array]]
    # The steps of apply that first run on the context, broadcast to its axes.
    preceding_steps: tuple[Form, ...] = ()
    columns: ContextColumns | None = None
    # The step's name in error messages.
    label: str

    def prepare_preceding_steps(self, source: DType) -> list[Form]:
        """Return `preceding_steps`, prepared for a context of dtype `source`."""
        return prepare([*self.preceding_steps, self], source, FLOAT64)[1][:-1]

    def align_to_data(self, center: Array, scale: Array) -> tuple[Array, Array]:
        """Return the context's `center` and `scale`, aligned with the data's columns."""
        if self.columns is None:
            return center, scale
        axis, indices = self.columns.axes[-1], self.columns.context_indices
        if axis not in self.axes:
            center, scale = (
                np.take(statistic, indices.clip(0), axis) for statistic in (center, scale)
            )
        is_active = (indices >= 0).reshape(-1, *[1] * (len(self.feature_shape) - 1 - axis))
        return np.where(is_active, center, 0.0), np.where(is_active, scale, 1.0)

    def run(self, x: Array, table: Array) -> Array:
        center, scale = table
        x *= scale
        x += center
        return x


def get_context_lengths(steps: Sequence[Form | Move], shape: Sequence[Any]) -> list[Any]:
    """Return the context's shape for data of `shape`, with None for axes of any length."""
    forms = [step for step in steps if isinstance(step, ContextForm)]
    columns = forms[0].columns
    free_axes = set.intersection(*(set(form.axes) for form in forms)) - set(
        columns.axes if columns else ()
    )
    lengths = [None if axis in free_axes else length for axis, length in enumerate(shape)]
    if columns:
        lengths[columns.axes[-1]] = len(columns.required_mask)
    return lengths


@dataclass(frozen=True, eq=False)
class ContextPass:
    """A pass that computes its parameters from the context before it runs."""

    forms: Sequence[Form]
    shape: Ints
    # Plans the pass for steps whose context is resolved.
    plan_pass: Callable[[Sequence[Form]], Pass | None]
    context: Tensor | None = None
    in_place = False

    @property
    def nbytes(self) -> int:
        earlier = [step for form in self._context_forms for step in form.preceding_steps]
        return sum(form.table.nbytes for form in (*self.forms, *earlier))

    @property
    def _context_forms(self) -> list[ContextForm]:
        return [form for form in self.forms if isinstance(form, ContextForm)]

    def with_context(
        self, context: Tensor, columns: Columns | None, mask_axes: Ints
    ) -> ContextPass:
        """Return the pass for one call with `context`, whose data has the names `columns`."""
        data = context.data
        mask = context.mask
        expected_lengths = get_context_lengths(self.forms, self.shape)
        check_real_dtype(data.dtype)
        if data.ndim != len(expected_lengths):
            raise self._create_shape_error(data.shape, expected_lengths)
        if mask is not None:
            with prefix_errors("In the context"):
                mask = mask.reshape(get_mask_broadcast_shape(mask.shape, data.shape, mask_axes))
            mask = np.broadcast_to(mask, data.shape)
        axis, required_mask = data.ndim - 1, np.ones(len(columns or ()), bool)
        if context_columns := [form.columns for form in self._context_forms if form.columns]:
            axis, columns = context_columns[0].axes[-1], context_columns[0].names
            required_mask = np.any([entry.required_mask for entry in context_columns], axis=0)
        if (
            columns
            and context.columns not in (None, columns)
            and expected_lengths[axis] is not None
        ):
            indices = _find_context_columns(columns, required_mask, context, axis)
            data = data.take(indices, axis)
            mask = None if mask is None else mask.take(indices, axis)
        lengths = zip(data.shape, expected_lengths, strict=True)
        if not all(
            length > 0 if expected_length is None else length == expected_length
            for length, expected_length in lengths
        ):
            raise self._create_shape_error(context.data.shape, expected_lengths)
        return replace(self, context=Tensor(data, mask=mask))

    def with_group_rows(self, rows: Array) -> ContextPass:
        """Return the pass for one call, where `rows` has the group index of each row."""
        broadcast_rows = rows.reshape(-1, *[1] * (len(self.shape) - 1))

        def resolve_parameters(step: Form) -> Form:
            table = step.table_at(step.table, broadcast_rows)
            return (
                replace(step, table=np.array(np.broadcast_arrays(*table))) if len(table) else step
            )

        def plan_pass(forms: Sequence[Form]) -> Pass | None:
            executor = self.plan_pass(forms)
            return executor.with_group_rows(rows) if isinstance(executor, StagedPass) else executor

        forms = [
            replace(form, preceding_steps=tuple(map(resolve_parameters, form.preceding_steps)))
            if isinstance(form, ContextForm)
            else form
            for form in self.forms
        ]
        return replace(self, forms=forms, plan_pass=plan_pass)

    def run(self, source: Array, target: Array, mask: Array | None) -> None:
        assert self.context is not None  # Planning fails without a context.
        with prefix_errors("In the context"):
            forms = [
                _resolve_context_form(form, self.context) if isinstance(form, ContextForm) else form
                for form in self.forms
            ]
        if executor := self.plan_pass(forms):
            executor.run(source, target, mask)

    def _create_shape_error(
        self, shape: Ints, expected_lengths: list[int | None]
    ) -> FeatureMismatch:
        label = self._context_forms[0].label
        constraint = " with n at least 1" if None in expected_lengths else ""
        expected_shape = ", ".join(
            "n" if length is None else str(length) for length in expected_lengths
        )
        return FeatureMismatch(
            f"To revert data of shape {self.shape} by {label}, context must hold each sample's "
            f"window, in the shape ({expected_shape}){constraint}. It has the shape {shape}."
        )


def _find_context_columns(
    columns: Columns, required_mask: Array, context: Tensor, axis: int
) -> Array:
    """Return the index in `context` of each of `columns`, or 0 outside `required_mask`."""
    names, indices = context.columns or (), np.zeros(len(columns), np.intp)
    check_column_count(names, context.data.shape, (axis,))
    indices[required_mask] = find_column_indices(
        list(compress(columns, required_mask)), names, "The context"
    )
    return indices


def _fill_masked_with_nan(values: Array, masked: Array | None) -> None:
    """Set the `masked` elements of `values` to NaN, which a fill step may have replaced."""
    if masked is not None:
        values[masked] = np.nan


def _resolve_context_form(form: ContextForm, context: Tensor) -> AffineForm:
    """Return `form` as an affine step with the center and scale of each sample of `context`."""
    shape, preceding_steps = context.data.shape, form.prepare_preceding_steps(context.data.dtype)
    sample_forms = [step.core for step in preceding_steps if isinstance(step.core, SampleForm)]
    sample_axes = {*form.axes, *(axis for step in sample_forms for axis in step.axes)}
    # The same axis order as in apply, so that the sums are bit-identical.
    order = sorted(range(len(shape)), key=sample_axes.__contains__)
    preceding_steps = [step.rearranged((NEW_AXIS, *order)) for step in preceding_steps]
    axes = tuple(sorted(1 + order.index(axis) for axis in form.axes))
    center, scale = np.empty((2, *(1 if axis in form.axes else n for axis, n in enumerate(shape))))
    windows, *targets = (array.transpose(order)[None] for array in (context.data, center, scale))
    mask = None if context.mask is None else context.mask.transpose(order)[None]
    size = max(BLOCK_SIZE, math.prod(shape[axis] for axis in sample_axes))
    scratch = np.empty(min(size, windows.size))
    with np.errstate(all="ignore"):
        for block in iter_blocks(windows.shape, size):
            values = scratch[: windows[block].size].reshape(windows[block].shape)
            copy_block(windows[block], values)
            masked = None if mask is None else mask[block] == 0
            for step in preceding_steps:
                _fill_masked_with_nan(values, masked)
                step.run(values, table_for(block, step.table))
            _fill_masked_with_nan(values, masked)
            for target, statistic in zip(
                targets, form.compute_center_and_scale(values, axes), strict=True
            ):
                target[block] = statistic
    center, scale = form.align_to_data(center, scale)
    return replace(AffineForm.of(0.0, 1.0, scale, center), precision=FLOAT64)
