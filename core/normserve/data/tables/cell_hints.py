"""Error hints for a cell that cannot be parsed as a number."""

import re
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from normserve.data.tables.column_runs import ColumnRun
from normserve.data.tables.number_format import (
    UNCALCULATED_FORMULA,
    NumberFormat,
    format_option_hint,
    is_number,
)
from normserve.data.tables.text_cells import InvalidCellError, parse_cells

# `select` is an option of a fit only.
SELECT_HINT = ", or name the columns to fit with select="


_MARK_NAMES = {",": "comma", ".": "point", " ": "space", "'": "apostrophe"}


def get_cell_hint(cells: pa.Array, index: int, number_format: NumberFormat) -> str:
    """Return a suggested fix for `cells[index]`, which `number_format` cannot parse."""
    cell = cells[index].as_py().strip()
    if cell == UNCALCULATED_FORMULA:
        return (
            "The cell is a formula whose result was not saved. Open the workbook in a spreadsheet "
            "program, and save it again."
        )
    if not is_number(cell) and any(map(str.isdigit, cell)) and not cell.startswith("#"):
        return f"Write it as a plain number, such as -1.5, or leave the cell empty{SELECT_HINT}"
    if not is_number(cell):
        also = " too" if number_format.na else ""
        return (
            f"Give {format_option_hint('na', cell)}{also} if it marks a missing value. Otherwise "
            f"correct the cell{SELECT_HINT}"
        )
    suggestions = []
    for mark, name in _MARK_NAMES.items():
        candidates = {
            f"thousands={name}": NumberFormat.from_options(
                {"thousands": mark, "na": number_format.na}
            )
        }
        if mark in ".,":
            candidates[f"decimal={name}"] = replace(number_format, decimal=mark, thousands=None)
        elif number_format.decimal:
            candidates[f"thousands={name}"] = replace(number_format, thousands=mark)
        if mark not in re.sub(r"\s", " ", cell):
            continue
        for option, candidate in candidates.items():
            with suppress(InvalidCellError):
                parse_cells(ColumnRun([0], cells), candidate)
                suggestions.append(option)
    if suggestions:
        return f"Set the number format with {' or '.join(suggestions)}"
    return (
        f"The table is read with decimal={_MARK_NAMES[number_format.marks[0]]} and one unit symbol "
        f"per column. Use the same format for this number{SELECT_HINT}"
    )
