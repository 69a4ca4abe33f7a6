"""The non-affine steps of recipes, and the binding of steps to blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from normserve.data.dtypes import Array, DType
from normserve.data.layout import Ints
from normserve.engine import compiler
from normserve.engine.form import UNBOUNDED, AffineForm, Form, SampleForm
from normserve.engine.groups.form import GroupedForm
from normserve.engine.operands import Operands
from normserve.engine.rounding import UNIT_ROUNDOFF, RoundingBound
from normserve.engine.traceable_ops import DomainError, is_traced, refuse
from normserve.errors import InvalidData


class MarkerForm(Form):
    """Replaces the markers of `na` with NaN, before all other steps.

    Each row of `table` is one marker. It is NaN for a passthrough column.
    """

    def run(self, x: Array, table: Array) -> Array:
        for marker in table:
            np.copyto(x, np.nan, where=x == marker)
        return x

    def rounding(self, before: RoundingBound, table: Array) -> RoundingBound:
        return before


def align_markers(form: Form, operands: Operands) -> Form:
    """Reorder `form`, which broadcasts against the input, for the target columns of `operands`."""
    table = form.table
    if table.size == len(table):
        return replace(form, table=table.reshape(-1, *[1] * operands.source.rank))
    if operands.order is None:
        return form
    return replace(form, table=table.take(operands.order, operands.column_axis + 1))


# Parameters are repeated to about this length, so that a few features still fill the vectors.
_TILE_LENGTH, _MIN_RUN_LENGTH = 512, 16


class FillForm(Form):
    """The step that replaces NaN with its one parameter."""

    def run(self, x: Array, table: Array) -> Array:
        np.copyto(x, table[0], where=np.isnan(x))
        return x

    def rounding(self, before: RoundingBound, table: Array) -> RoundingBound:
        return before.with_constants(*table)


class ClipForm(Form):
    """The step that clips each feature to its two parameters. NaN stays NaN."""

    def run(self, x: Array, table: Array) -> Array:
        np.copyto(x, table[0], where=x < table[0])
        np.copyto(x, table[1], where=x > table[1])
        return x

    def rounding(self, before: RoundingBound, table: Array) -> RoundingBound:
        return before.with_constants(*table)


class UnaryFunction(NamedTuple):
    """A monotonically increasing function without parameters."""

    name: str
    # Called as `compute(x, out=x)`.
    compute: Callable[..., Any]
    # Returns a mask of the values outside the domain, which `domain` describes.
    find_invalid: Callable[[Any], Any] | None = None
    domain: str = ""
    # The float32 error, as in `RoundingBound`. NumPy's vectorized functions are within 4 ulp.
    absolute_error: float = 0.0
    relative_error: float = 8.0
    # NumPy's functions fall back to scalar code for each NaN.
    is_slow_on_nan: bool = True

    def format_domain_error(self, value: float) -> str:
        """Return the error message for a `value` outside the domain."""
        return (
            f"{self.name} needs {self.domain}, but got {value}. If such values are valid, "
            "use asinh, which takes any number, or put a clip step first."
        )


@dataclass(frozen=True, eq=False)
class UnaryForm(Form):
    """The step of a `UnaryFunction`. Its table has no rows."""

    function: UnaryFunction

    def run(self, x: Array, table: Array) -> Array:
        function, checked = self.function, x
        if function.find_invalid is not None:
            invalid_mask = function.find_invalid(x)
            checked = refuse(
                x, invalid_mask, lambda: function.format_domain_error(x[invalid_mask][0])
            )
        result: Array = function.compute(checked, out=x)
        return result

    def rounding(self, before: RoundingBound, table: Array) -> RoundingBound:
        absolute = np.zeros(())
        for constant in before.constants:
            exact, rounded = (
                self.function.compute(values, out=values)
                for values in (constant.copy(), constant.astype(np.float32).astype(np.float64))
            )
            same = (exact == rounded) | (np.isnan(exact) & np.isnan(rounded))
            absolute = np.maximum(
                absolute, np.where(same, 0.0, np.abs(exact - rounded) / UNIT_ROUNDOFF)
            )
        absolute = np.where(before.is_exact_input, before.absolute + absolute, np.inf)
        return RoundingBound(
            absolute + self.function.absolute_error,
            self.function.relative_error,
            False,
            before.constants,
        )


@dataclass(frozen=True, eq=False)
class PartialForm(Form):
    """Runs `inner` on the features that `table[0]` selects. The other rows are those of `inner`."""

    inner: Form

    @property
    def core(self) -> Form:
        return self.inner

    def rearranged(self, order: Ints) -> Self:
        inner = self.inner.rearranged(order) if isinstance(self.inner, SampleForm) else self.inner
        return replace(super().rearranged(order), inner=inner)

    def for_source(self, source: DType) -> Self:
        return replace(self, inner=self.inner.for_source(source))

    def table_at(self, table: Any, rows: Array) -> Any:
        return [table[0], *self.inner.table_at(table[1:], rows)]

    def rounding(self, before: RoundingBound, table: Array) -> RoundingBound:
        return self.inner.rounding(before, table[1:]).select_by_mask(table[0] != 0, before)

    def run(self, x: Array, table: Array) -> Array:
        if is_traced(x) or not self.can_gather(table):
            selected_mask = table[0] != 0
            # Every step accepts NaN, and sample statistics ignore it.
            np.copyto(
                x,
                self.inner.run(np.where(selected_mask, x, np.nan), table[1:]),
                where=selected_mask,
            )
        else:
            self.bind_gathered(table)(x)
        return x

    def can_gather(self, table: Array) -> bool:
        """Return whether the mask `table[0]` varies along one axis, and `inner` is elementwise."""
        is_elementwise = not (isinstance(self.inner, SampleForm) or self.inner.takes_rows)
        return is_elementwise and table[0].size in table[0].shape

    def bind_gathered(self, table: Array) -> Callable[[Array], object]:
        """Return a function that runs `inner` on a copy of only the selected features."""
        selected_mask, inner = table[0] != 0, self.inner
        if selected_mask.all():
            return partial(inner.run, table=table[1:])
        indices = np.flatnonzero(selected_mask)
        trailing_axis_count = selected_mask.shape[::-1].index(selected_mask.size)
        if not indices.size:
            return lambda x: None
        is_contiguous = indices[-1] - indices[0] < len(indices)
        selection = (
            ...,
            slice(indices[0], indices[-1] + 1) if is_contiguous else indices,
            *[slice(None)] * trailing_axis_count,
        )
        selected_table = table[1:][selection]

        def run(x: Array) -> None:
            try:
                x[selection] = inner.run(x.take(indices, -1 - trailing_axis_count), selected_table)
            except DomainError as error:
                invalid_mask = np.zeros(x.shape, bool)
                invalid_mask[selection] = error.invalid_mask
                raise DomainError(str(error), invalid_mask) from None

        return run


@dataclass(frozen=True, eq=False)
class UnboundSampleForm(Form):
    """A per-sample step before the data's rank is known. Its table is a mask of the features."""

    create_for_rank: Callable[[int], Form]

    def along(self, axes: Ints, rank: int) -> Any:
        inner = self.create_for_rank(rank)
        if self.table.all():
            return replace(inner, blame=self.blame)
        return PartialForm(super().along(axes, rank).table, inner, blame=self.blame)

    def run(self, x: Array, table: Array) -> Array:
        raise InvalidData("A per-sample step cannot be evaluated on a single feature.")


def bind_form(form: Form, table: Array, shape: Ints) -> Callable[[Array], object]:
    """Return the fastest function that runs `form` in place on dense blocks of `shape`."""
    if isinstance(form, PartialForm) and form.can_gather(table):
        return form.bind_gathered(table)
    if (
        isinstance(form, UnaryForm)
        and form.function.is_slow_on_nan
        and math.prod(shape) > _TILE_LENGTH
    ):
        return partial(_run_skipping_nan, form, compiler.get_nan_swap_kernel(table.dtype))
    is_simple = type(form) in (FillForm, ClipForm, AffineForm)
    is_simple &= form.clip == form.input_clip == UNBOUNDED
    kernel = compiler.get_step_kernel(table.dtype) if is_simple else None
    varying = [axis for axis, length in enumerate(table.shape[1:]) if length > 1]
    first, last = (varying[0], varying[-1] + 1) if varying else (0, 0)
    if kernel is None or table.shape[1:][first:last] != shape[first:last]:
        return partial(form.run, table=table)
    rows, run_length = table.reshape(len(table), -1), math.prod(shape[last:])
    if run_length < _MIN_RUN_LENGTH:
        rows, run_length = rows.repeat(run_length, axis=1), 1
        repeats = min(_TILE_LENGTH // rows.shape[1], math.prod(shape[:first]))
        rows = np.tile(rows, repeats) if repeats > 1 else rows
    rows = np.ascontiguousarray(rows)
    return lambda x: kernel(rows, run_length, x.ravel())


def bind_grouped_form(
    form: Form, table: Array, shape: Ints, row_axis: int
) -> Callable[[Array, Array], object]:
    """Like `bind_form`, for a per-group `form`.

    The function takes a block and its group indices.
    """
    core = form.core
    features = table[-1] if form.core is form else np.where(table[0], table[-1], -1)
    assert isinstance(core, GroupedForm)
    if math.prod(shape[:row_axis]) == features.shape[row_axis] == 1:
        row_features = np.broadcast_to(features, (1,) * (row_axis + 1) + shape[row_axis + 1 :])
        indices, steps = np.arange(row_features.size), (row_features.size, row_features.size)
        if kernel := core.bind_kernel(table.dtype, row_features, indices, indices, steps):
            return lambda x, rows: kernel(x.ravel(), x.ravel(), rows)
    rows_shape = (-1, *[1] * (len(shape) - row_axis - 1))
    return lambda x, rows: form.run(x, form.table_at(table, rows.reshape(rows_shape)))


def _run_skipping_nan(form: UnaryForm, kernel: compiler.Kernel | None, x: Array) -> None:
    """Run `form` on `x`. If `x` starts with any NaN, use `kernel` to hide all NaN from `form`."""
    if kernel is None or not math.isnan(x.ravel()[:_TILE_LENGTH].min()):
        form.run(x, form.table)
        return
    nan_mask = np.empty(x.size, np.uint8)
    kernel(x.ravel(), nan_mask, False)
    form.run(x, form.table)
    kernel(x.ravel(), nan_mask, True)
