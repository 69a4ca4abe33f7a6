"""Runs any steps in NumPy, on blocks that are copied to scratch in the working precision."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from normserve.data.blocks import BLOCK_SIZE, Block, copy_block, iter_blocks, store_block
from normserve.data.dtypes import Array, DType
from normserve.data.layout import Ints, Layout
from normserve.engine.form import AffineForm, Form, FunctionForm
from normserve.engine.groups.form import GroupedForm
from normserve.engine.operands import Operands
from normserve.engine.steps import FillForm, bind_form, bind_grouped_form
from normserve.engine.traceable_ops import DomainError
from normserve.errors import InvalidData

# A step, the function that runs it on a block, and whether that takes the rows' groups too.
type _BoundStep = tuple[Form, Callable[..., object], bool]
_SMALL = 4096


class StagedPass:
    """A pass that takes each block through all steps while it is in the cache."""

    def __init__(
        self, forms: Sequence[Form], operands: Operands, work: DType, sample_size: int
    ) -> None:
        self._forms, self._operands, self._work = forms, operands, work
        functions = [form.core for form in forms if isinstance(form.core, FunctionForm)]
        self._may_refuse = not all(isinstance(form, AffineForm) for form in forms)
        sizes = [BLOCK_SIZE * 8 // work.itemsize, *(form.block_size for form in functions)]
        self._block_size = max(min(sizes), sample_size)
        shape = list(operands.target.shape)
        if operands.order is not None:
            shape[operands.column_axis] = len(operands.order)
        self._shape = tuple(shape)
        self.nbytes = sum(form.table.nbytes for form in forms)
        self.nbytes += sum(form.held_bytes for form in functions)
        moves = operands.order is not None or operands.passthrough_mask is not None
        self.in_place = operands.source == operands.target and not moves
        lengths = zip(*(form.feature_shape for form in forms), strict=True)
        self._feature_axes = [axis for axis, each in enumerate(lengths) if max(each) > 1]
        self._only_block, self._picks = None, None
        if operands.target.size <= _SMALL and self._is_dense():
            block = tuple(slice(0, length) for length in shape)
            self._only_block = block, self._bind(block, self._shape)
            positions = operands.source.compute_positions().reshape(operands.source.shape)
            picks = positions[self._source_index(block)].ravel()
            self._picks = None if operands.source == operands.target and not moves else picks
            self.nbytes += (8 + 32 * len(forms)) * picks.size

    def _is_dense(self) -> bool:
        """Tell whether the result is one run in memory, with nothing masked or kept."""
        operands = self._operands
        is_plain = operands.mask is None and operands.passthrough_mask is None
        return is_plain and operands.target == Layout.create(self._shape)

    def with_group_rows(self, rows: Array) -> _PassForRows:
        """Return the pass of one call, whose rows are in the groups of these numbers."""
        return _PassForRows(self, rows, self.nbytes, self.in_place)

    def run(self, source: Array, target: Array, mask: Array | None, rows: Any = None) -> None:
        with np.errstate(all="ignore"):
            if self._only_block is None:
                self._run_blocks(*self._operands.get_views(source, target, mask), rows)
                return
            # One row takes microseconds, so a lone dense block skips all of the cutting.
            block, steps = self._only_block
            target = target[: self._operands.target.size]  # A buffer may go on, as for a pad.
            values = target if target.dtype == self._work else np.empty(len(target), self._work)
            values[...] = source[: len(target)] if self._picks is None else source[self._picks]
            self._compute(values.reshape(self._shape), block, steps, (), rows)
            if values is not target:
                store_block(values, target)

    def _run_blocks(self, source: Array, target: Array, mask: Array | None, rows: Any) -> None:
        scratch = np.empty(min(self._block_size, math.prod(self._shape)), self._work)
        steps: list[_BoundStep] = []
        bound_for = None
        for block in iter_blocks(self._shape, self._block_size):
            output, picked = target[block], self._source_index(block)
            given = source[picked]
            masked = None if mask is None else mask[picked] == 0
            kept = self._kept_index(block)
            is_direct = (output.dtype, output.shape) == (self._work, given.shape)
            is_direct &= output.flags.c_contiguous and kept is None
            values = output if is_direct else scratch[: given.size].reshape(given.shape)
            copy_block(given, values)
            if bound_for != (key := (given.shape, [block[axis] for axis in self._feature_axes])):
                steps, bound_for = self._bind(block, given.shape), key
            unused = [each for each in (masked, kept) if each is not None]
            own = None if rows is None else rows[block[self._operands.row_axis]]
            self._compute(values, block, steps, unused if self._may_refuse else (), own)
            for places in unused:
                values[places] = 0
            if not is_direct:
                store_block(values[tuple(map(slice, output.shape))], output)
            if kept is not None:
                hidden = None if masked is None else masked[kept]
                output[kept] = _unchanged(given[kept], hidden, output.dtype)

    def _bind(self, block: Block, shape: Ints) -> list[_BoundStep]:
        tables = [table_for(block, form.table) for form in self._forms]
        if len(tables) == 1 and not self._may_refuse:  # This is the affine kernel's twin.
            return [(self._forms[0], partial(self._forms[0].run, table=tables[0]), False)]
        return [
            (form, bind_grouped_form(form, table, shape, self._operands.row_axis), True)
            if form.core.takes_rows
            else (form, bind_form(form, table, shape), False)
            for form, table in zip(self._forms, tables, strict=True)
        ]

    def _compute(
        self, values: Array, block: Block, steps: list[_BoundStep], unused: Sequence[Any], rows: Any
    ) -> None:
        """Take a block through the steps. Unused places are NaN, which no step counts."""
        for places in unused:
            values[places] = np.nan
        for form, run, takes_rows in steps:
            try:
                run(values, rows) if takes_rows else run(values)
            except DomainError as error:
                raise self._blamed(error, form, block, values) from None
            if unused and _fills(form.core):
                for places in unused:
                    values[places] = np.nan

    def _blamed(self, error: DomainError, form: Form, block: Block, values: Array) -> InvalidData:
        if form.blame is None:
            return InvalidData(str(error))
        axis = self._operands.column_axis
        first = np.unravel_index(
            np.broadcast_to(error.invalid_mask, values.shape).argmax(), values.shape
        )
        return InvalidData(f"{form.blame(block[axis].start + int(first[axis]))}: {error}")

    def _kept_index(self, block: Block) -> tuple[Any, ...] | None:
        axis, kept = self._operands.column_axis, self._operands.passthrough_mask
        if kept is None:
            return None
        return (*[slice(None)] * axis, np.flatnonzero(kept[block[axis]]))

    def _source_index(self, block: Block) -> tuple[slice | Array, ...]:
        axis, order = self._operands.column_axis, self._operands.order
        return block if order is None else (*block[:axis], order[block[axis]], *block[axis + 1 :])


class _PassForRows(NamedTuple):
    """A staged pass together with the groups of one call."""

    staged: StagedPass
    rows: Array
    nbytes: int
    in_place: bool

    def run(self, source: Array, target: Array, mask: Array | None) -> None:
        self.staged.run(source, target, mask, self.rows)


def _fills(form: Form) -> bool:
    return isinstance(form.inner if isinstance(form, GroupedForm) else form, FillForm)


def table_for(block: Block, table: Array) -> Array:
    """Return the parameters that broadcast against one block."""
    if table.size == len(table):
        return table
    lengths = zip(block, table.shape[1:], strict=True)
    return table[:, *(part if length > 1 else slice(None) for part, length in lengths)]


def _unchanged(values: Array, masked: Array | None, dtype: DType) -> Array:
    """Cast the columns that pass through. A float may round, but an id must keep every digit."""
    if masked is not None:
        values[masked] = 0
    cast = values.astype(dtype)
    whole = "i" in (values.dtype.kind, dtype.kind) or "u" in (values.dtype.kind, dtype.kind)
    if (
        whole
        and (lost := (cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))).any()
    ):
        raise InvalidData(
            f"A column that is kept holds {values[lost][0]}, which {dtype.name} cannot. "
            "Ask for a wider dtype, or leave the column out."
        )
    return cast
