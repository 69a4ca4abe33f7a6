"""Concatenates columns of one type, so that one Arrow call processes all of them.

A call has an overhead of microseconds, which far exceeds the work on a short column.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from normserve.data.arrow_columns import combine_chunks
from normserve.data.dtypes import Array

# Longer columns are not concatenated, because the copy would cost more than it saves.
_MAX_RUN_CELLS = 2**15
# Up to this cell count, a Python loop is faster than a few Arrow calls.
MAX_PYTHON_LOOP_CELLS = 512


class ColumnRun(NamedTuple):
    """The cells of the columns at `indices`, concatenated in that order."""

    indices: Sequence[int]
    cells: pa.Array

    def reshape_by_column(self, values: Array | pa.Array) -> Array:
        """Reshape `values`, which has one item per cell, to (column_count, row_count)."""
        flat = values if isinstance(values, np.ndarray) else values.to_numpy(zero_copy_only=False)
        return flat.reshape(len(self.indices), len(flat) // len(self.indices))

    def get_column(self, position: int) -> pa.Array:
        row_count = len(self.cells) // len(self.indices)
        return (
            self.cells
            if len(self.indices) == 1
            else self.cells.slice(position * row_count, row_count)
        )

    def select_columns(self, selected: set[int]) -> Iterator[ColumnRun]:
        """Yield a view of each contiguous range of columns whose indices are in `selected`."""
        start = 0
        row_count = len(self.cells) // len(self.indices)
        for is_selected, segment in groupby(self.indices, selected.__contains__):
            indices = list(segment)
            if is_selected:
                yield ColumnRun(
                    indices, self.cells.slice(start * row_count, len(indices) * row_count)
                )
            start += len(indices)


class PackedColumns(Sequence[Any]):
    """A table's columns as Arrow arrays, stored in runs and sliced on demand."""

    def __init__(self, runs: Iterable[ColumnRun]) -> None:
        self._runs = [run for run in runs if run.indices]
        self._width = sum(len(run.indices) for run in self._runs)

    @staticmethod
    def from_columns(columns: Iterable[pa.Array]) -> PackedColumns:
        if isinstance(columns, PackedColumns):
            return columns
        return PackedColumns(ColumnRun((index,), column) for index, column in enumerate(columns))

    def __len__(self) -> int:
        return self._width

    def __getitem__(self, index: Any) -> pa.Array:
        run, position = self._locations[index]
        return run.get_column(position)

    @cached_property
    def types(self) -> list[pa.DataType]:
        by_index = {
            index: arrow_type
            for run in self._runs
            for arrow_type in [run.cells.type]
            for index in run.indices
        }
        return [by_index[index] for index in range(len(by_index))]

    @property
    def has_nulls(self) -> bool:
        return any(run.cells.null_count for run in self._runs)

    def iter_runs(self, indices: Iterable[int]) -> Iterator[ColumnRun]:
        """Yield the columns at `indices` in few runs, in arbitrary order."""
        short_runs: list[ColumnRun] = []
        for run in self._select_runs(set(indices)):
            cells = run.cells
            if type(cells) is pa.ChunkedArray:
                run = ColumnRun(run.indices, combine_chunks(cells))
            if 2 * len(cells) > _MAX_RUN_CELLS:
                yield run
            else:
                short_runs.append(run)
        yield from _concatenate_runs(short_runs)

    def replace_run(self, new_run: ColumnRun) -> PackedColumns:
        return PackedColumns(
            [*self._select_runs(set(range(len(self))) - set(new_run.indices)), new_run]
        )

    def select(self, indices: Sequence[int], rows: Array | None = None) -> PackedColumns:
        """Return the columns at `indices`, restricted to the row indices `rows` if given."""
        new_indices = {index: position for position, index in enumerate(indices)}
        runs = []
        for run in self.iter_runs(indices):
            cells = run.cells
            if rows is not None:
                cells = cells.take(
                    pa.array(run.reshape_by_column(np.arange(len(cells)))[:, rows].ravel())
                )
            runs.append(ColumnRun([new_indices[index] for index in run.indices], cells))
        return PackedColumns(runs)

    @cached_property
    def _locations(self) -> list[tuple[ColumnRun, int]]:
        """For each column index, its run and its position in that run."""
        by_index = {
            index: (run, position)
            for run in self._runs
            for position, index in enumerate(run.indices)
        }
        return [by_index[index] for index in range(len(by_index))]

    def _select_runs(self, selected: set[int]) -> Iterator[ColumnRun]:
        for run in self._runs:
            if selected.issuperset(run.indices):
                yield run
            elif not selected.isdisjoint(run.indices):
                yield from run.select_columns(selected)


def _concatenate_runs(runs: list[ColumnRun]) -> Iterator[ColumnRun]:
    # Hashing a type formats it as a string. The id is enough for types without parameters.
    groups: dict[object, list[ColumnRun]] = {}
    for run in runs:
        type_id = run.cells.type.id
        groups.setdefault(type_id if type_id in _PLAIN_TYPES else id(run), []).append(run)
    for group in groups.values():
        step = max(1, _MAX_RUN_CELLS // max(1, len(group[0].cells)))
        for batch in (group[start : start + step] for start in range(0, len(group), step)):
            indices = [index for run in batch for index in run.indices]
            yield (
                ColumnRun(indices, pa.concat_arrays([run.cells for run in batch]))
                if len(batch) > 1
                else batch[0]
            )


_PLAIN_TYPES = {
    pa.type_for_alias(name).id
    for name in "null bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 string large_string".split()  # noqa: SIM905
}
