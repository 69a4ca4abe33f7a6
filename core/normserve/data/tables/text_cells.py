"""Parses text cells as numbers in a table's number format."""

import re
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from normserve.data.dtypes import Array
from normserve.data.tables.column_runs import MAX_PYTHON_LOOP_CELLS, ColumnRun
from normserve.data.tables.number_format import (
    BOOLEANS,
    GROUPING_CHARACTERS,
    NUMBER_LIKE,
    NUMBER_WITH_UNIT,
    SPACES,
    UNIT_SYMBOLS,
    NumberFormat,
)

_UNIT_SYMBOL = re.compile(f"[{UNIT_SYMBOLS}]")
_NUMBER_WITH_UNIT = re.compile(NUMBER_WITH_UNIT)
_BOOLEAN = "True or False"


class ColumnContent(Enum):
    """The content type of a column."""

    EMPTY = auto()
    NUMBERS = auto()
    # Amounts with a currency or percent sign, or True and False.
    MARKED = auto()
    # Integers with leading zeros.
    CODES = auto()
    OTHER = auto()


class InvalidCellError(Exception):
    """The cell at `index` is not a number in the format of its column."""

    def __init__(self, index: int) -> None:
        self.index = index


def classify_columns(run: ColumnRun, number_format: NumberFormat) -> list[ColumnContent]:
    """Classify each text column of `run` by the content of at least half of its values."""
    cells = replace_missing_with_null(run.cells, number_format)
    is_value = cells.is_valid() if cells.null_count else np.ones(len(cells), bool)
    value_counts = run.reshape_by_column(is_value).sum(axis=1)
    plain_counts = run.reshape_by_column(match_cells(cells, NUMBER_LIKE)).sum(axis=1)
    number_counts = plain_counts
    if np.any(2 * plain_counts < value_counts):
        pattern = f"{NUMBER_WITH_UNIT}|^({'|'.join(BOOLEANS)})$"
        number_counts = plain_counts + run.reshape_by_column(match_cells(cells, pattern)).sum(
            axis=1
        )
    has_codes = run.reshape_by_column(get_code_mask(cells)).any(axis=1)
    conditions = [
        value_counts == 0,
        2 * number_counts < value_counts,
        has_codes,
        2 * plain_counts < value_counts,
    ]
    outcomes = [
        ColumnContent.EMPTY,
        ColumnContent.OTHER,
        ColumnContent.CODES,
        ColumnContent.MARKED,
        ColumnContent.NUMBERS,
    ]
    return [
        outcomes[index] for index in np.argmax([*conditions, value_counts > 0], axis=0).tolist()
    ]


def get_code_mask(cells: pa.Array) -> Array:
    """Return a mask of the `cells` that are integers with a leading zero, such as 007."""
    if len(cells) <= MAX_PYTHON_LOOP_CELLS:
        return match_cells(cells, r"^\s*0[0-9]+\s*$")
    cells = pc.ascii_trim_whitespace(cells)
    starts = pc.and_(pc.starts_with(cells, "0"), pc.ascii_is_decimal(cells))
    flags: Array = pc.binary_length(cells).to_numpy(zero_copy_only=False) > 1
    return flags & _to_bool_array(starts)


def match_cells(cells: pa.Array, pattern: str) -> Array:
    """Return a mask of the `cells` that contain a match of `pattern`."""
    if len(cells) > MAX_PYTHON_LOOP_CELLS:
        return _to_bool_array(pc.match_substring_regex(cells, pattern))
    search = re.compile(pattern).search
    return np.array([bool(cell and search(cell)) for cell in cells.to_pylist()], bool)


def replace_missing_with_null(cells: pa.Array, number_format: NumberFormat) -> pa.Array:
    """Return `cells` trimmed of whitespace, with null for each missing-value marker."""
    if len(cells) <= MAX_PYTHON_LOOP_CELLS:
        missing = set(number_format.missing_words)
        texts = cells.to_pylist()
        texts = [(text or "").strip() for text in texts]
        return pa.array([None if text in missing else text for text in texts], cells.type)
    cells = pc.utf8_trim_whitespace(cells)
    is_missing = pc.is_in(cells, pa.array(number_format.missing_words, cells.type))
    return pc.if_else(is_missing, pa.scalar(None, cells.type), cells)


def parse_cells(run: ColumnRun, number_format: NumberFormat) -> pa.Array:
    """Return the cells of `run` as float64, with null if missing, or raise `InvalidCellError`."""
    if number_format.marks[0] == ".":
        with suppress(pa.ArrowInvalid):
            # A failing cast is slow for each invalid cell, so try a sample first.
            if len(run.cells) > MAX_PYTHON_LOOP_CELLS:
                pc.cast(run.cells[:: len(run.cells) // 64], pa.float64())
            return pc.cast(run.cells, pa.float64())
    cells = normalize_cells(run, number_format)
    try:
        return pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        raise InvalidCellError(_find_first_invalid_cell(cells)) from None


def normalize_cells(run: ColumnRun, number_format: NumberFormat) -> pa.Array:
    """Convert the cells of `run` from `number_format` to the syntax that Arrow parses."""
    cells = replace_missing_with_null(run.cells, number_format)
    (decimal, thousands) = number_format.marks
    is_non_plain = _get_non_plain_mask(cells, decimal)
    if is_non_plain.any():
        thousands = thousands or _detect_thousands_separator(cells.filter(is_non_plain), decimal)
        if thousands:
            cells = _strip_thousands_separators(cells, replace(number_format, thousands=thousands))
        cells = _strip_unit_symbols(
            run._replace(cells=cells), replace(number_format, thousands=thousands)
        )
    if decimal == ",":  # A remaining point must fail to parse, and not be read as a decimal point.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    return cells


def normalize_group_cells(cells: pa.Array, number_format: NumberFormat) -> pa.Array:
    """Return group `cells` with integers as plain digits, such as 1000 for 1.000,00."""
    cells = pc.utf8_trim_whitespace(cells)
    # Of the point and the comma, the one that is not the decimal mark can only group digits.
    thousands = number_format.thousands or {".": ",", ",": "."}.get(number_format.decimal or "")
    if thousands and _get_non_plain_mask(cells, "").any():
        cells = _strip_thousands_separators(cells, replace(number_format, thousands=thousands))
    if number_format.decimal != ",":
        return cells
    return pc.replace_substring_regex(cells, "^(0|-?[1-9][0-9]*),0+$", r"\1")


def _get_non_plain_mask(cells: pa.Array, marks: str) -> Array:
    """Return a mask of the `cells` with characters other than digits, signs, "eE" and `marks`."""
    plain = f"0123456789+-eE{marks}"
    if len(cells) <= MAX_PYTHON_LOOP_CELLS:
        return np.array([bool(text and text.strip(plain)) for text in cells.to_pylist()], bool)
    return np.asarray(pc.binary_length(pc.ascii_trim(cells, plain))) > 0


def _detect_thousands_separator(cells: pa.Array, decimal: str) -> str | None:
    """Return the thousands separator, if one of `cells` has both it and the `decimal` mark."""
    marks = GROUPING_CHARACTERS.replace(decimal, "")
    pattern = f"[0-9]([{marks}])[0-9]{{3}}[{decimal}][0-9]"
    matching_indices = np.flatnonzero(match_cells(cells, pattern))
    match = (
        re.search(pattern, cells[matching_indices[0]].as_py()) if len(matching_indices) else None
    )
    return match[1] if match else None


def _strip_thousands_separators(cells: pa.Array, number_format: NumberFormat) -> pa.Array:
    stripped = cells
    for mark in number_format.grouping_characters:
        stripped = pc.replace_substring(stripped, mark, "")
    return pc.if_else(match_cells(cells, number_format.grouped_pattern), stripped, cells)


def _strip_unit_symbols(run: ColumnRun, number_format: NumberFormat) -> pa.Array:
    """Strip unit symbols and convert booleans. A column must not mix them: $10 is not 10%."""
    is_non_plain = _get_non_plain_mask(run.cells, ".,")
    if not is_non_plain.any():
        return run.cells
    non_plain = run.cells.filter(is_non_plain).dictionary_encode()
    stripped, symbols = zip(
        *(_split_unit_symbol(cell, number_format) for cell in non_plain.dictionary.to_pylist()),
        strict=True,
    )
    cells = pc.replace_with_mask(
        run.cells, is_non_plain, pa.array(stripped, run.cells.type).take(non_plain.indices)
    )
    for symbol in dict.fromkeys(filter(None, symbols)):
        has_symbol, has_other = np.zeros((2, len(cells)), bool)
        dictionary_indices = non_plain.indices.to_numpy()
        is_same = np.array([other == symbol for other in symbols])
        is_different = np.array([other not in ("", symbol) for other in symbols])
        has_symbol[is_non_plain] = is_same[dictionary_indices]
        has_other[is_non_plain] = is_different[dictionary_indices]
        if symbol in ("%", _BOOLEAN):  # In a column with 5%, a plain 0.05 is ambiguous.
            unambiguous = pa.array(
                ["0"] if symbol == "%" else ["0", "1", "0.0", "1.0"], run.cells.type
            )
            has_other = (
                _to_bool_array(cells.is_valid())
                & ~has_symbol
                & ~_to_bool_array(pc.is_in(cells, unambiguous))
            )
        _reject_mixed_units(run.reshape_by_column(has_symbol), run.reshape_by_column(has_other))
    return cells


def _split_unit_symbol(cell: str, number_format: NumberFormat) -> tuple[str, str]:
    """Split `cell` into its number and its unit symbol.

    A non-numeric cell is returned unchanged.
    """
    if cell in BOOLEANS:
        return BOOLEANS[cell], _BOOLEAN
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER_WITH_UNIT.match(cell):
        return cell, ""
    symbol = "".join(_UNIT_SYMBOL.findall(cell))
    minus_count = cell.count("-") + cell.count("(")
    digits = cell.strip(f"{UNIT_SYMBOLS}{SPACES}()+-")
    if len(symbol) > 1 or minus_count > 1 or cell.count("(") != cell.count(")"):
        return cell, ""
    if number_format.thousands and re.match(number_format.grouped_pattern, digits):
        digits = re.sub(f"[{number_format.grouping_characters}]", "", digits)
    return "-" * minus_count + digits, symbol


def _reject_mixed_units(has_symbol: Array, has_other: Array) -> None:
    for column in np.flatnonzero(has_symbol.any(axis=1) & has_other.any(axis=1)):
        rarer = min(has_other[column], has_symbol[column], key=np.count_nonzero)
        raise InvalidCellError(int(column * len(rarer) + rarer.argmax()))


def _to_bool_array(booleans: pa.Array) -> Array:
    return np.asarray(booleans.fill_null(False) if booleans.null_count else booleans)


def _find_first_invalid_cell(cells: pa.Array) -> int:
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            pc.cast(cells[low:middle], pa.float64())
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
