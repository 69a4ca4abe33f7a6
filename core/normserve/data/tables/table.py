"""A table of Arrow columns of any type, and their conversion to numbers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from normserve.utils.imports import guard_optional_import

with guard_optional_import("pyarrow", "A table"):
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import types

from normserve.data.arrow_columns import decode_dictionary_and_views, to_arrow_array
from normserve.data.dtypes import BFLOAT16, FLOAT32, FLOAT64, Array, is_exact_in_float32
from normserve.data.features import find_column_indices
from normserve.data.row_groups import Groups
from normserve.data.tables import text_cells
from normserve.data.tables.cell_hints import get_cell_hint
from normserve.data.tables.column_runs import ColumnRun, PackedColumns
from normserve.data.tables.group_columns import extract_column_groups
from normserve.data.tables.number_format import NumberFormat, escape_formula
from normserve.data.tables.schemas import get_index_columns, update_schema_types
from normserve.data.tables.text_cells import ColumnContent, InvalidCellError
from normserve.data.tensor import Tensor, create_integer_nulls_error
from normserve.errors import InvalidData, InvalidTensor
from normserve.spec.columns import Columns, parse_columns
from normserve.utils.messages import format_value

_NUMERIC_TYPE_PREDICATES = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)


@dataclass(frozen=True, eq=False)
class Table:
    """Arrow arrays of equal length. Text is stored unchanged, and parsed as numbers on demand."""

    arrays: Sequence[pa.Array]
    # None without a header. A blank name marks an index, which is not a feature.
    names: Sequence[str] | None
    # Each row's number in its file, for messages.
    row_numbers: Sequence[int] | Array
    number_format: NumberFormat = field(default_factory=NumberFormat)
    # The names of the columns in which pandas has stored a frame's index.
    index_columns: tuple[str, ...] = ()
    # In a result: the indices of the transformed columns.
    transformed: Sequence[int] = ()
    # In a result of a recipe with passthrough columns: the table with those parsed as numbers too.
    computed: Table | None = None
    # The Arrow schema of the input, for its metadata. None for a file without types.
    schema: Any = None
    # The compression of the input file, keyed by the name of its format.
    compression: Mapping[str, Any] = field(default_factory=dict)
    # The size with dictionaries and views expanded, if the reader has estimated it.
    nbytes: int = 0
    # Maps a row number to error hints with the options that would skip that row.
    row_hints: Callable[[int], list[str]] = lambda _: []

    @cached_property
    def packed(self) -> PackedColumns:
        return PackedColumns.from_columns(self.arrays)

    @staticmethod
    def from_arrow(table: pa.Table, number_format: NumberFormat, first_row: int = 1) -> Table:
        rows = range(first_row, first_row + table.num_rows)
        schema = table.schema
        index_names = get_index_columns(schema)
        return Table(table.columns, schema.names, rows, number_format, index_names, schema=schema)

    @staticmethod
    def from_tensor(tensor: Tensor) -> Table:
        data = tensor.data
        if data.ndim not in (1, 2) or tensor.mask is not None or data.dtype.kind == "c":
            raise InvalidTensor(
                "A table needs two axes, a real dtype and no mask, but got a tensor of shape "
                f"{data.shape} and dtype {data.dtype}."
            )
        data = np.atleast_2d(data)
        column_indices = range(data.shape[1])
        rows = range(1, len(data) + 1)
        arrays = PackedColumns([ColumnRun(column_indices, _flatten_to_arrow(data))])
        return Table(arrays, tensor.columns, rows, transformed=column_indices)

    def to_arrow(self) -> pa.Table:
        if self.schema is not None:
            schema = update_schema_types(self.schema, self.packed.types, self.transformed)
            return pa.Table.from_arrays(list(self.arrays), schema=schema)
        names = map(str, range(len(self.arrays))) if self.names is None else self.names
        return pa.Table.from_arrays(list(self.arrays), names=list(names))

    def get_column_label(self, index: int) -> str:
        """Return a column's name for a message, or its number if it has no name."""
        return self.names[index] if self.names and self.names[index] else f"column {index + 1}"

    def align_names(self, selected_columns: Columns | None) -> Table:
        """Return the table with its names adjusted to match `selected_columns`.

        Generated names 0, 1, 2 count as no header, and apostrophes that escape formulas are
        removed.
        """
        if not selected_columns or self.names is None:
            return self
        if all(name == str(index) for index, name in enumerate(self.names)):
            return (
                replace(self, names=None) if set(selected_columns).isdisjoint(self.names) else self
            )
        if "'" not in "".join(self.names):
            return self
        stored = {escape_formula(name): name for name in selected_columns}
        stored |= {name: name for name in selected_columns}
        return replace(self, names=[stored.get(name, name) for name in self.names])

    def find_column_indices(self, selected_columns: Columns) -> list[int]:
        """Return the indices of `selected_columns`. Only unselected names may be duplicated."""
        names = self.names or ()
        column_indices: list[int] = find_column_indices(
            selected_columns, names, "The table"
        ).tolist()
        if len(set(names)) < len(names):
            parse_columns(list(filter(set(selected_columns).__contains__, names)))
        return column_indices

    def extract_groups(self, by: Columns | None) -> Groups | None:
        """Return the groups in the `by` columns, or None if the table has none of them."""
        is_untyped = self.schema is None

        def get_column(name: str) -> pa.Array:
            [run] = self._iter_plain_runs(self.find_column_indices((name,)))
            if not (is_untyped and is_text(run.cells.type)):
                return run.cells
            return text_cells.normalize_group_cells(run.cells, self.number_format)

        groups = extract_column_groups(self.names or (), by, get_column)
        return None if groups is None else replace(groups, is_untyped=is_untyped)

    def classify_columns(self, column_indices: Iterable[int]) -> dict[int, ColumnContent]:
        """Return the content type of each column at `column_indices`."""
        contents, text_indices = {}, []
        for index in column_indices:
            arrow_type = self.packed.types[index]
            if self.names and (not self.names[index] or self.names[index] in self.index_columns):
                contents[index] = ColumnContent.OTHER
            elif is_text(arrow_type) and self.schema is None:  # With a schema, text is declared.
                text_indices.append(index)
            elif types.is_null(arrow_type):
                contents[index] = ColumnContent.EMPTY
            else:
                contents[index] = (
                    ColumnContent.NUMBERS if _is_numeric(arrow_type) else ColumnContent.OTHER
                )
        for run in self._iter_plain_runs(text_indices):
            contents.update(
                zip(run.indices, text_cells.classify_columns(run, self.number_format), strict=True)
            )
        return contents

    def is_numeric(self, index: int) -> bool | None:
        """Return whether a column is mostly numbers, or None if it is empty."""
        content = self.classify_columns([index])[index]
        return (
            None
            if content is ColumnContent.EMPTY
            else content in (ColumnContent.NUMBERS, ColumnContent.MARKED)
        )

    def has_long_integers(self, index: int) -> bool:
        """Return whether column `index` is not float and has an integer of 16 or more digits."""
        [run] = self._iter_plain_runs([index])
        if types.is_floating(run.cells.type):
            return False
        texts = pc.cast(run.cells, pa.string())
        return bool(text_cells.match_cells(texts, r"^\s*[-+]?[0-9]{16,}\s*$").any())

    def reject_codes(self, column_indices: Iterable[int]) -> None:
        """Raise `InvalidData` for a code in `column_indices`, which were numeric until now."""
        for run in self._iter_plain_runs(
            index for index in column_indices if is_text(self.packed.types[index])
        ):
            for cell_index in np.flatnonzero(text_cells.get_code_mask(run.cells))[:1]:
                raise InvalidData(
                    f"{self._describe_cell(run, cell_index)}. That is a code, but earlier rows had "
                    "only numbers there. Name the columns to fit with select=."
                )

    def extract_numbers(self, column_indices: Sequence[int]) -> Tensor:
        """Return the columns at `column_indices` as a matrix, with NaN for missing values."""
        parts = [
            (run.indices, run.reshape_by_column(self._parse_run(run)))
            for run in self._iter_plain_runs(column_indices)
        ]
        is_float32 = all(is_exact_in_float32(part.dtype) for _, part in parts)
        matrix = np.empty(
            (len(column_indices), len(self.row_numbers)), FLOAT32 if is_float32 else FLOAT64
        )
        positions = {index: position for position, index in enumerate(column_indices)}
        for run_indices, part in parts:
            matrix[[positions[index] for index in run_indices]] = part
        names = (
            parse_columns([self.names[index] for index in column_indices]) if self.names else None
        )
        return Tensor(self.number_format.replace_markers_with_nan(matrix).T, names)

    def get_null_mask(self, column_indices: Sequence[int]) -> Array | None:
        """Return the null mask of the columns at `column_indices`, or None without nulls."""
        # In a file without types, null only represents an empty cell.
        if self.schema is None or not self.packed.has_nulls:
            return None
        null_mask = np.empty((len(column_indices), len(self.row_numbers)), bool)
        positions = {index: position for position, index in enumerate(column_indices)}
        for run in self._iter_plain_runs(column_indices):
            null_mask[[positions[index] for index in run.indices]] = run.reshape_by_column(
                run.cells.is_null()
            )
        return null_mask.T if null_mask.any() else None

    def extract_results(self) -> Tensor:
        """Return the columns that were transformed, as one tensor."""
        if self.computed is not None:
            return self.computed.extract_results()
        column_indices = self.transformed
        columns: dict[int, Array] = {}
        for run in self.packed.iter_runs(column_indices):
            if run.cells.null_count and types.is_integer(run.cells.type):
                raise create_integer_nulls_error("a table")
            columns.update(zip(run.indices, run.reshape_by_column(run.cells), strict=True))
        names = None if self.names is None else tuple(self.names[index] for index in column_indices)
        return Tensor(np.stack([columns[index] for index in column_indices], axis=1), names)

    def replace_columns(
        self, column_indices: Sequence[int], matrix: Array, nulls: Array | None = None
    ) -> Table:
        """Return the table with the columns at `column_indices` replaced by those of `matrix`."""
        arrays = self.packed.replace_run(
            ColumnRun(column_indices, _flatten_to_arrow(matrix, nulls))
        )
        return replace(self, arrays=arrays, transformed=column_indices)

    def permute_columns(self, order: Sequence[int]) -> Table:
        """Return the table with all of its columns permuted. `order` has their old indices."""
        new_indices = {old_index: new_index for new_index, old_index in enumerate(order)}
        schema = self.schema
        if schema is not None:
            schema = pa.schema([schema.field(index) for index in order], schema.metadata)
        return replace(
            self,
            arrays=self.packed.select(order),
            names=self.names and [self.names[index] for index in order],
            transformed=[new_indices[index] for index in self.transformed],
            schema=schema,
        )

    @staticmethod
    def concatenate(parts: Sequence[Table]) -> Table:
        """Concatenate the rows of `parts`."""
        if any(part.names != parts[0].names for part in parts):
            raise InvalidData(
                "An unnamed column is empty in the first rows, but has values later. Give it a "
                "name."
            )
        arrays = [
            pa.chunked_array(column)
            for column in zip(*(part.arrays for part in parts), strict=True)
        ]
        return replace(
            parts[-1],
            arrays=arrays,
            row_numbers=np.concatenate([part.row_numbers for part in parts]),
        )

    def convert_numeric_text(self) -> Table:
        """Return the table with its text columns converted to numbers where that is lossless."""
        arrays = list(self.arrays)
        for index, content in self.classify_columns(range(len(arrays))).items():
            if content is ColumnContent.NUMBERS and is_text(arrays[index].type):
                arrays[index] = self._convert_numeric_column(index)
        return replace(self, arrays=arrays)

    def _convert_numeric_column(self, index: int) -> pa.Array:
        [run] = self._iter_plain_runs([index])
        numbers = self.number_format.replace_markers_with_nan(self._parse_run(run).copy())
        cells = text_cells.normalize_cells(run, self.number_format)
        cells = pc.if_else(np.isnan(numbers), pa.scalar(None, cells.type), cells)
        with suppress(pa.ArrowInvalid):
            return pc.cast(cells, pa.int64())
        # Integers outside the int64 range are ids, which float64 would round.
        has_ids = np.any(text_cells.match_cells(cells, "^[-+]?[0-9]+$") & (abs(numbers) >= 2**53))
        return self.arrays[index] if has_ids else pa.array(numbers)

    def _iter_plain_runs(self, column_indices: Iterable[int]) -> Iterator[ColumnRun]:
        """Yield the columns at `column_indices` in runs, with dictionaries and views decoded."""
        for run_indices, cells in self.packed.iter_runs(column_indices):
            yield ColumnRun(run_indices, decode_dictionary_and_views(cells))

    def _parse_run(self, run: ColumnRun) -> Array:
        cells = run.cells
        if is_text(cells.type):
            try:
                cells = text_cells.parse_cells(run, self.number_format)
            except InvalidCellError as error:
                raise self._build_invalid_cell_error(run, error.index) from None
        elif not (_is_numeric(cells.type) or types.is_null(cells.type)):
            raise InvalidData(
                f"The column {format_value(self.get_column_label(run.indices[0]))} holds "
                f"{cells.type}, not numbers."
            )
        elif not types.is_floating(cells.type) and (
            cells.null_count or not types.is_integer(cells.type)
        ):
            cells = pc.cast(cells, pa.float64(), safe=False)
        return np.asarray(cells.to_numpy(zero_copy_only=False))

    def _build_invalid_cell_error(self, run: ColumnRun, cell_index: int) -> InvalidData:
        column, row = divmod(cell_index, len(self.row_numbers))
        cells = run.get_column(column)
        hints = [
            *self.row_hints(self.row_numbers[row]),
            get_cell_hint(cells, row, self.number_format),
        ]
        return InvalidData(f"{self._describe_cell(run, cell_index)}. {' '.join(hints)}")

    def _describe_cell(self, run: ColumnRun, cell_index: int) -> str:
        column, row = divmod(cell_index, len(self.row_numbers))
        return (
            f"Row {self.row_numbers[row]} has {format_value(run.cells[cell_index].as_py())} in the "
            f"numeric column {format_value(self.get_column_label(run.indices[column]))}"
        )


def is_text(arrow_type: pa.DataType) -> bool:
    return arrow_type.id in _TEXT_TYPE_IDS


_TEXT_TYPE_IDS = frozenset(
    text_type.id for text_type in (pa.string(), pa.large_string(), pa.string_view())
)


def _is_numeric(arrow_type: pa.DataType) -> bool:
    return any(predicate(arrow_type) for predicate in _NUMERIC_TYPE_PREDICATES)


def _flatten_to_arrow(matrix: Array, nulls: Array | None = None) -> pa.Array:
    """Flatten `matrix` to one Arrow array in column-major order."""
    dtype = FLOAT32 if matrix.dtype == BFLOAT16 else matrix.dtype.newbyteorder("=")
    cells = np.ascontiguousarray(matrix.T, dtype).ravel()
    return to_arrow_array(cells, None if nulls is None else nulls.T.ravel())
