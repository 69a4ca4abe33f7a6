"""Writes a table as UTF-8 CSV, with the separator and the decimal mark of its input.

Arrow's writer has no decimal comma, and neither it nor `csv` distinguishes "" from null.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from normserve.utils.imports import guard_optional_import

with guard_optional_import("pyarrow", "A table"):
    import pyarrow as pa
    import pyarrow.compute as pc

from normserve.data.arrow_columns import decode_dictionary_and_views
from normserve.data.tables.column_runs import MAX_PYTHON_LOOP_CELLS, ColumnRun
from normserve.data.tables.table import Table
from normserve.errors import InvalidTensor


class _CsvStyle(NamedTuple):
    separator: str
    # The characters that require a cell to be quoted.
    special_characters: frozenset[str]
    # The text for a null.
    null_text: str

    def format_cells(self, texts: Sequence[Any]) -> Sequence[str]:
        """Return `texts` quoted as needed. One scan of all cells usually avoids per-cell checks."""
        is_plain = all(texts) and not any(map("".join(texts).__contains__, self.special_characters))
        return texts if is_plain else list(map(self._format_cell, texts))

    def _format_cell(self, text: str | None) -> str:
        if text is None:
            return self.null_text
        is_plain = text and self.special_characters.isdisjoint(text)
        return text if is_plain else '"' + text.replace('"', '""') + '"'


def write_csv(table: Table, separator: str, *, header: bool = True) -> bytes:
    """Return `table` as CSV. An empty string is written as "", and a null as an empty cell."""
    transformed_indices = set(table.transformed)
    is_space_separated = separator == " "
    passthrough_indices = set(range(len(table.arrays))) - transformed_indices
    # A row with only empty cells would be skipped when read.
    all_floats = all(
        pa.types.is_floating(table.packed.types[index]) for index in passthrough_indices
    )
    special_characters = frozenset('"\r\n' + (" \t" if is_space_separated else separator))
    style = _CsvStyle(
        separator, special_characters, "NaN" if all_floats or is_space_separated else ""
    )
    runs = [
        ColumnRun(
            run.indices,
            _cast_to_text(run.cells, table.number_format.marks[0], nan_is_missing=is_result),
        )
        for indices, is_result in ((transformed_indices, True), (passthrough_indices, False))
        for run in table.packed.iter_runs(indices)
    ]
    is_small = len(table.row_numbers) * len(table.arrays) <= MAX_PYTHON_LOOP_CELLS
    format_lines = _format_lines_with_python if is_small else _format_lines_with_arrow
    lines = list(format_lines(runs, style))
    if header and table.names is not None:
        names = table.names if is_space_separated else [name or None for name in table.names]
        lines.insert(0, separator.join(style._replace(null_text="").format_cells(names)))
    return "\n".join([*lines, ""]).encode()


def _cast_to_text(array: pa.Array, decimal: str, *, nan_is_missing: bool) -> pa.Array:
    try:
        cells = (
            array
            if pa.types.is_string(array.type)
            else decode_dictionary_and_views(array).cast(pa.string())
        )
    except pa.ArrowException as error:
        raise InvalidTensor(f"CSV cannot hold a column of {array.type}.") from error
    if not pa.types.is_floating(array.type):
        return cells
    if decimal != ".":
        cells = pc.replace_substring(cells, ".", decimal)
    if np.count_nonzero(np.isnan(array.to_numpy(zero_copy_only=False))) > array.null_count:
        nan = pa.scalar(None if nan_is_missing else "NaN", pa.string())
        cells = pc.if_else(pc.is_nan(array), nan, cells)
    return cells


def _format_lines_with_python(runs: list[ColumnRun], style: _CsvStyle) -> Iterator[str]:
    cells: list[str] = []
    indices: list[int] = []
    for run_indices, array in runs:
        cells += style.format_cells(array.to_pylist())
        indices += run_indices
    row_count = len(cells) // max(1, len(indices))
    order = sorted(range(len(indices)), key=indices.__getitem__)
    for row in range(row_count):
        yield style.separator.join(map(cells[row::row_count].__getitem__, order))


def _format_lines_with_arrow(runs: list[ColumnRun], style: _CsvStyle) -> Iterator[str]:
    columns: dict[int, pa.Array] = {}
    for indices, cells in runs:
        run = ColumnRun(
            indices, _quote_cells(cells, style.special_characters).fill_null(style.null_text)
        )
        columns |= {index: run.get_column(position) for position, index in enumerate(indices)}
    ordered = [columns[index] for index in sorted(columns)]
    yield from pc.binary_join_element_wise(*ordered, style.separator).to_pylist()


def _quote_cells(cells: pa.Array, special_characters: frozenset[str]) -> pa.Array:
    needs_quotes = pc.binary_length(cells).to_numpy(zero_copy_only=False) == 0
    # One scan of the data buffer usually avoids per-cell checks.
    text = bytes(cells.buffers()[2] or b"")
    for character in special_characters:
        if character.encode() in text:
            has_character = pc.match_substring(cells, character).fill_null(False)
            needs_quotes |= has_character.to_numpy(zero_copy_only=False)
    if not needs_quotes.any():
        return cells
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, cells)
