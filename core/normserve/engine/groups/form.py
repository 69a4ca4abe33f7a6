"""Steps with per-group parameters, and the compiled pass for a single such affine step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from normserve.data.dtypes import FLOAT32, FLOAT64, Array, DType, Floats
from normserve.data.layout import Ints, Layout
from normserve.engine import compiler
from normserve.engine.form import AffineForm, Form
from normserve.engine.kernels.group_constants import LANE_COUNT
from normserve.engine.operands import Operands
from normserve.engine.traceable_ops import look_up


@dataclass(frozen=True, eq=False)
class GroupedForm(Form):
    """A step that looks up the parameters of each row's group.

    Both rows of `table` hold feature indices. `table_at` converts the second into flat indices into
    `parameters`.
    """

    takes_rows = True

    # The wrapped step. Only the table rows that all groups share are valid.
    inner: Form
    # Per row of `inner.table`, a flat (groups, features) array, or (features,) if all groups share
    # it.
    parameters: tuple[Floats, ...]
    feature_count: int

    @staticmethod
    def from_stacked_form(stacked_form: Form, shape: Ints, shared_arrays: list[Floats]) -> Form:
        """Return the step for `stacked_form`, whose first feature axis indexes the groups.

        Equal parameters reuse the flat arrays in `shared_arrays`. New arrays are appended to it.
        """
        feature_count = math.prod(shape)
        table = stacked_form.table.reshape(
            len(stacked_form.table), stacked_form.feature_shape[0], feature_count
        )
        parameters = tuple(_deduplicate_parameters(row, shared_arrays) for row in table)
        shared_rows = [
            parameter if len(parameter) == feature_count else np.full(feature_count, np.nan)
            for parameter in parameters
        ]
        inner = replace(stacked_form, table=np.reshape(shared_rows, (len(table), *shape)))
        if all(len(parameter) == feature_count for parameter in parameters):
            return inner
        feature_indices = np.tile(np.arange(feature_count, dtype=np.float64), 2).reshape(2, *shape)
        return GroupedForm(feature_indices, inner, parameters, feature_count)

    def for_source(self, source: DType) -> Self:
        return replace(self, inner=self.inner.for_source(source))

    def table_at(self, table: Any, rows: Array) -> Any:
        return [table[0], rows * self.feature_count + table[1].astype(np.int64)]

    def run(self, x: Array, table: Array) -> Array:
        feature_indices, flat_indices = (row.astype(np.int64) for row in table)
        row_parameters: Any = [
            look_up(row, feature_indices if len(row) == self.feature_count else flat_indices)
            for row in self.parameters
        ]
        return self.inner.run(x, row_parameters)

    def bind_kernel(
        self,
        dtype: DType,
        features: Array,
        source_offsets: Array,
        target_offsets: Array,
        row_steps: tuple[int, int],
    ) -> Callable[[Array, Array, Array], object] | None:
        """Return a function of `(source, target, rows)`, or None if there is no kernel.

        Per element of the first row, `features` has its feature index (-1 skips it), and
        `source_offsets` and `target_offsets` its offsets in the two buffers. `row_steps` has the
        row strides of the buffers.
        """
        kernel = (
            compiler.get_group_affine_kernel(dtype) if isinstance(self.inner, AffineForm) else None
        )
        if kernel is None:
            return None
        index_table = np.array(
            [indices.ravel() for indices in (features, source_offsets, target_offsets)], np.int64
        )
        lanes = index_table[0, : len(index_table[0]) // LANE_COUNT * LANE_COUNT].reshape(
            -1, LANE_COUNT
        )
        is_consecutive = (lanes[:, 0] >= 0) & (np.diff(lanes) == 1).all(axis=1)
        vectorized_count = LANE_COUNT * int(np.append(is_consecutive, False).argmin())
        group_strides = (
            self.feature_count * (len(parameter) > self.feature_count)
            for parameter in self.parameters
        )
        tables = (
            index_table,
            np.array([*group_strides, *row_steps, vectorized_count]),
            *self.parameters,
        )
        return lambda source, target, rows: kernel(source, target, rows, *tables)


def _deduplicate_parameters(row: Floats, shared_arrays: list[Floats]) -> Floats:
    """Flatten `row`, of shape (groups, features), reusing one of `shared_arrays` if it is equal."""
    bits = row.view(np.int64)
    if _is_equal_array(bits[1:].ravel(), bits[:-1].ravel()):
        return np.array(row[0])
    for candidate in shared_arrays:
        if _is_equal_array(candidate.view(np.int64), bits.ravel()):
            return candidate
    shared_arrays.append(row.flatten())
    return shared_arrays[-1]


def _is_equal_array(first: Array, second: Array) -> bool:
    # Unequal arrays usually differ in their first elements.
    return np.array_equal(first[:64], second[:64]) and np.array_equal(first, second)


def needs_group_rows(forms: Sequence[object]) -> bool:
    """Return whether any of `forms` needs the group index of each row."""
    return any(isinstance(form, Form) and form.core.takes_rows for form in forms)


# The kernel's index table has one entry per element of a row, and should fit the CPU cache.
_MAX_ROW_SIZE = 2**12


class DirectPass(NamedTuple):
    """A compiled pass without a scratch buffer. `with_group_rows` binds the groups of a call."""

    kernel: Callable[[Array, Array, Array], object]
    nbytes: int
    in_place: bool
    rows: Array = np.empty(0, np.int64)

    @staticmethod
    def try_create(
        form: Form, operands: Operands, source: DType, target: DType
    ) -> DirectPass | None:
        """Return the pass, or None if the kernel does not support `form` on these `operands`."""
        source_layout, target_layout = operands.source, operands.target
        is_plain = (
            operands.mask is None and operands.passthrough_mask is None and not operands.row_axis
        )
        if not (
            isinstance(form, GroupedForm) and is_plain and source == target in (FLOAT32, FLOAT64)
        ):
            return None
        if form.table.shape[1] > 1 or source_layout.size > _MAX_ROW_SIZE * source_layout.shape[0]:
            return None
        source_offsets, target_offsets = map(_get_first_row_offsets, (source_layout, target_layout))
        if operands.order is not None:
            source_offsets = source_offsets.take(operands.order, operands.column_axis)
        features = np.broadcast_to(form.table[-1], target_offsets.shape)
        row_steps = source_layout.steps[0], target_layout.steps[0]
        if (
            kernel := form.bind_kernel(source, features, source_offsets, target_offsets, row_steps)
        ) is None:
            return None
        in_place = source_layout == target_layout and operands.order is None
        return DirectPass(kernel, 3 * target_offsets.nbytes, in_place)

    def with_group_rows(self, rows: Array) -> DirectPass:
        return DirectPass(self.kernel, self.nbytes, self.in_place, rows)

    def run(self, source: Array, target: Array, mask: Array | None) -> None:
        self.kernel(source, target, self.rows)


def _get_first_row_offsets(layout: Layout) -> Array:
    """Return the buffer offsets of the elements of `layout` at index 0 of axis 0."""
    return layout.slice_axis(0, slice(0, 1)).compute_positions().reshape(1, *layout.shape[1:])
