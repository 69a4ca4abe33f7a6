"""Detects a table's header and first data row. Ambiguous input raises an error with hints."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, pairwise, takewhile
from typing import Any

from normserve.data.tables.number_format import (
    BOOLEANS,
    NumberFormat,
    format_option_hint,
    is_number,
)
from normserve.errors import DecodeError, InvalidData
from normserve.io.csv.sniffing import Line, build_ambiguity_error, find_table_body
from normserve.io.csv.syntax import Row
from normserve.utils.messages import format_value

_YEAR = re.compile("(18|19|20)[0-9][0-9]|2100")


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: tuple[str, ...] | None
    width: int
    # The number of the header's row in the file, or 0.
    header_row: int
    # The number of the last row before the data.
    last_skipped: int


def detect_dialect(
    lines: list[Line], separator: str, options: Mapping[str, Any], comments: list[Line]
) -> Dialect:
    """Return the dialect of a table from its first `lines` and the `comments` among them."""
    header = options.get("header")
    if not lines:
        raise DecodeError("The table is empty.")
    detector = _HeaderDetector(lines, options, separator)
    if header:
        header_row = options.get("skip", 0) + header
        header_line = next((line for line in lines + comments if line.number == header_row), None)
        if header_line is None:
            raise InvalidData(f"header={header}, but that row is empty, or past the table's end.")
    else:
        header_line = None if header == 0 else detector.find_header(comments)
    if header_line is None:
        start = lines[0 if header == 0 else detector.first_data_index].number
        return Dialect(separator, None, len(detector.body[0].cells), 0, start - 1)
    below = [line for line in lines if line.number > header_line.number]
    if header is None:
        detector.check_padded_header(header_line, below)
    units = options.get("units", detector.count_unit_rows(below) if header else 0)
    names = _get_column_names(header_line.cells, below[units:], separator)
    last_skipped = [header_line, *below[:units]][-1].number
    return Dialect(separator, names, len(names), header_line.number, last_skipped)


def _get_column_names(cells: Row, data: list[Line], separator: str) -> tuple[str, ...]:
    widths = {len(line.cells) for line in data if any(line.is_number)}
    if separator == " " and cells[0] == "#" and widths == {len(cells) - 1}:
        return tuple(cells[1:])
    return ("", *cells) if _has_row_names(cells, data) else tuple(cells)


def _has_row_names(header_cells: Row, data: list[Line]) -> bool:
    """Return whether each row starts with a row name, for which R writes no header cell.

    Row names are unique, and are quoted, or words, or count from 1.
    """
    numeric_rows = [line for line in data if any(line.is_number)]
    if {len(line.cells) for line in numeric_rows} != {len(header_cells) + 1}:
        return False
    labels = [line.cells[0] for line in data]
    if len(set(labels)) < len(labels) or not any(line.cells[-1] for line in data):
        return False
    if _are_labels_quoted(data):
        return True
    return len(data) > 2 and (_is_row_numbering(labels) or not any(map(is_number, labels)))


def _are_labels_quoted(data: list[Line]) -> bool:
    rows = [line for line in data if any(line.is_number[1:])]
    return bool(rows) and all(line.has_quoted_label for line in rows)


def _is_row_numbering(labels: list[str]) -> bool:
    return labels == [str(number) for number in range(1, len(labels) + 1)]


class _HeaderDetector:
    """Classifies the first rows of a table by their cells in the numeric columns."""

    def __init__(self, lines: list[Line], options: Mapping[str, Any], separator: str) -> None:
        self.lines = lines
        self.options = options
        self.separator = separator
        self.missing_markers = set(NumberFormat.from_options(options).missing_words)
        self._classified_rows: dict[int, tuple[Row, int]] = {}

    @cached_property
    def body(self) -> list[Line]:
        return find_table_body(self.lines)

    @cached_property
    def data_lines(self) -> list[Line]:
        """The rows that are most likely to be data."""
        data = [index for index, line in enumerate(self.body) if any(line.is_number)]
        return self.body[max(data[0], min((data[-1] + 1) // 2, 20)) : data[-1] + 1] if data else []

    @cached_property
    def numeric_indices(self) -> list[int]:
        """The indices of the columns in which at least half of the values are numbers."""
        data_lines = self.data_lines
        missing = self.missing_markers
        counts = map(sum, zip(*(line.is_number for line in data_lines), strict=True))
        return [
            index
            for index, count in enumerate(counts)
            if count == len(data_lines)
            or (count and 2 * count >= sum(line.cells[index] not in missing for line in data_lines))
        ]

    def get_words(self, line: Line) -> Row:
        """Return the cells of `line` in numeric columns that are not numbers or missing."""
        return self._classify_cells(line)[0]

    def count_numbers(self, line: Line) -> int:
        """Count the numbers of `line` in the numeric columns."""
        return self._classify_cells(line)[1]

    def _classify_cells(self, line: Line) -> tuple[Row, int]:
        if line.number not in self._classified_rows:
            number, cells, is_numeric, _ = line
            column_indices = self.numeric_indices[: bisect_left(self.numeric_indices, len(cells))]
            others = [cells[index] for index in column_indices if not is_numeric[index]]
            words = list(filterfalse(self.missing_markers.__contains__, others))
            if not any(is_numeric) and (words or self._has_column_title(line)):
                # In a header, a marker such as MM or NA is a column's name.
                words = list(filter(None, others))
            self._classified_rows[number] = words, len(column_indices) - len(others)
        return self._classified_rows[line.number]

    def get_invalid_words(self, line: Line) -> set[str]:
        """Return the cells that would be invalid if `line` were data."""
        return set(self.get_words(line)) - self.missing_markers

    def _has_column_title(self, line: Line) -> bool:
        """Return whether `line` is the first of its width and names a column of dates or codes."""
        if any(
            row.number < line.number and len(row.cells) == len(line.cells) for row in self.lines
        ):
            return False
        return any(
            cell not in self.missing_markers
            and index not in self.numeric_indices
            and not any(map(str.isdigit, cell))
            and all(any(map(str.isdigit, row.cells[index])) for row in self.data_lines)
            for index, cell in enumerate(line.cells[: len(self.body[0].cells)])
        )

    def is_comment(self, line: Line) -> bool:
        """Return whether `line` has a comment prefix and does not have one cell per column."""
        if line.comment_mark is None:
            return False
        has_mark_cell = self.separator == " " and line.cells[0] == "#"
        min_width = max(row.filled_width for row in self.data_lines)
        return not min_width <= line.filled_width <= len(self.body[0].cells) + has_mark_cell

    def has_all_numeric_columns(self, line: Line) -> bool:
        return len(line.cells) > self.numeric_indices[-1]

    def is_all_words(self, line: Line) -> bool:
        # An index column has no name.
        unnamed = (
            line.cells[0] == "" and self.numeric_indices[0] == 0 and len(self.numeric_indices) > 1
        )
        return len(self.get_words(line)) == len(self.numeric_indices) - unnamed

    @cached_property
    def first_data_index(self) -> int:
        """The index in `lines` of the first data row."""
        lines = self.lines
        if not self.numeric_indices:
            return 0
        first = next((index for index in range(len(lines)) if self._is_data(index)), len(lines) - 1)
        while first and self._is_data_without_numbers(first - 1):
            first -= 1
        # Below a clear header, a row with any numbers is data, and its words are invalid cells.
        for index in reversed(range(first - 1)):
            if self.is_all_words(lines[index]) and not self.is_all_words(lines[first - 1]):
                return index + 1 if self.count_numbers(lines[index + 1]) else first
        return first

    def _is_data(self, index: int) -> bool:
        line = self.lines[index]
        width = len(self.body[0].cells)
        if self.has_all_numeric_columns(line) and self.count_numbers(line) > len(
            self.get_words(line)
        ):
            return True
        # Under a header, an extra separator may have shifted the numbers out of their columns.
        is_shifted = len(line.cells) > width and sum(line.is_number) >= len(self.numeric_indices)
        if not is_shifted or not index or line.comment_mark:
            return False
        above = self.lines[index - 1]
        is_below_header = len(above.cells) == width > 1 and self.is_all_words(above)
        return is_below_header and any(map(self.count_numbers, self.lines[index + 1 : index + 2]))

    def _is_data_without_numbers(self, index: int) -> bool:
        """Return whether `lines[index]` is all missing, and has a marker or a header above it."""
        line = self.lines[index]
        if (
            not self.has_all_numeric_columns(line)
            or self.get_words(line)
            or self.count_numbers(line)
            or self.is_comment(line)
        ):
            return False
        return any(cell in self.missing_markers for cell in line.cells if cell) or any(
            self.get_words(above) for above in self.lines[:index] if len(above.cells) > 1
        )

    def find_header(self, comments: list[Line]) -> Line | None:
        """Return the header, or None if the table has none."""
        if not self.numeric_indices:
            widest = max(
                self.lines[: self.lines.index(self.body[0]) + 1], key=self._score_header_candidate
            )
            return None if BOOLEANS.keys() >= set(widest.cells) else widest
        line = self.lines[self.first_data_index]
        above = self.lines[: self.first_data_index]
        is_complete = self.has_all_numeric_columns(line)
        if above and self._is_header_over_row_names(above[-1]):
            return above[-1]
        if header_line := self._find_text_header(above):
            if is_complete and self._is_year_header(line, min_count=2):
                raise build_ambiguity_error(
                    f"Row {line.number}, {format_value(line.cells)}, could be the header, under a "
                    "title",
                    [self._suggest_header(line), self._suggest_header(header_line)],
                )
            return header_line
        for comment in [row for row in comments if row.number < line.number][-1:]:
            has_header_shape = len(comment.cells) == len(line.cells) and self.is_all_words(comment)
            if has_header_shape and not (above and above[-1].number > comment.number):
                self._check_comment_names(comment, comments)
                return comment
        if is_complete and self._is_numeric_header(line):
            return line
        if self.get_words(line):
            raise self._build_ambiguous_row_error(line)
        if above and not self.is_comment(above[-1]):
            self._check_title(above[-1])
        return None

    def check_padded_header(self, header_line: Line, data: list[Line]) -> None:
        """Raise if `header_line` may be from R, with an empty cell appended by a spreadsheet."""
        *names, last_name = header_line.cells
        if last_name or not names or not all(names) or not all(line.cells[-1] for line in data):
            return
        if _has_row_names(names, data):
            raise build_ambiguity_error(
                f"The header in row {header_line.number} has no name for the last column, so the "
                "first may hold R's row names. If so, move the header's empty cell to the start",
                [self._suggest_header(header_line)],
            )

    def _is_header_over_row_names(self, line: Line) -> bool:
        """Return whether `line` is a header in R's format. Without quotes, it may be a title."""
        data = self.lines[self.lines.index(line) + 1 :]
        if line.comment_mark or not all(line.cells) or not _has_row_names(line.cells, data):
            return False
        if _are_labels_quoted(data):
            return True
        is_one_word = len(line.cells) == 1 and " " not in line.cells[0]
        if is_one_word and _is_row_numbering([row.cells[0] for row in data]):
            self._check_title(line)
            raise self._build_ambiguous_row_error(line, could_be_title=True)
        return False

    def _check_comment_names(self, last: Line, comments: list[Line]) -> None:
        """Raise an ambiguity error if the comment `last` repeats a word, as a row of units does."""
        if len(set(last.cells)) == len(last.cells):
            return
        suggestions = [
            self._suggest_header(comment)
            for comment in comments
            if comment.number < last.number
            and len(set(comment.cells)) == len(comment.cells) == len(last.cells)
        ]
        raise build_ambiguity_error(
            f"The comment in row {last.number}, {format_value(last.cells)}, repeats a name",
            [*suggestions[-3:], "header=none"],
        )

    def _score_header_candidate(self, line: Line) -> int:
        return min(sum(map(bool, line.cells)), len(self.body[0].cells))

    def _find_text_header(self, above: list[Line]) -> Line | None:
        """Return the header among the text rows at the end of `above`, which precede the data."""
        candidates: list[Line] = []
        for line in reversed(above):
            is_adjacent = not candidates or line.number + 1 == candidates[0].number
            if not (
                is_adjacent and self.has_all_numeric_columns(line) and self.get_words(line)
            ) or self.count_numbers(line):
                break
            if self.is_comment(line):
                break
            candidates.insert(0, line)
        if not candidates:
            return None
        if units := self.options.get("units"):
            return candidates[max(0, len(candidates) - units - 1)]
        last = candidates[-1]
        alternatives = [line for line in candidates[:-1] if self._is_second_header(line, last)]
        is_clear = 2 * len(self.get_words(last)) > len(self.numeric_indices) - (last.cells[0] == "")
        if not alternatives:
            return last if is_clear else None
        suggestions = []
        for line in [*alternatives, last]:
            words = self.get_words(line)
            if len(set(words)) == len(words) or line is alternatives[0]:
                units = len(candidates) - candidates.index(line) - 1
                units_hint = f" with units={units}" if units else ""
                suggestions.append(self._suggest_header(line) + units_hint)
        if all(line.comment_mark for line in candidates):
            suggestions.append(f"skip={last.number} with header=none")
        if len(candidates) == 2:
            suggestions += self._suggest_na(last)
        raise build_ambiguity_error(
            f"Rows {alternatives[0].number} to {last.number}, {format_value(last.cells)}, could "
            "each be the header, with any rows below it as units",
            suggestions,
        )

    def _is_second_header(self, line: Line, last: Line) -> bool:
        """Return whether `line`, above the header `last`, resembles a header more than a title."""
        cells = line.cells
        is_title = " " in cells[0] if len(cells) == 1 else sum(map(bool, cells)) == 1
        is_title = (is_title and cells[0] != "") or cells[0].startswith("# ")
        same_width = len(cells) == len(last.cells) or not any(cells[len(last.cells) :] or "?")
        return self.is_all_words(line) and same_width and not is_title

    def count_unit_rows(self, below: list[Line]) -> int:
        """Count the leading rows of `below` that must be units, as their words do not recur."""
        if not below or any(below[0].is_number) or len(self.get_invalid_words(below[0])) < 2:
            return 0
        rows = list(takewhile(lambda line: self.get_words(line) and not any(line.is_number), below))
        later = {word for line in below[len(rows) :] for word in self.get_invalid_words(line)}
        return len(rows) if all(later.isdisjoint(self.get_words(line)) for line in rows) else 0

    def _is_numeric_header(self, line: Line) -> bool:
        """Return whether the numeric `line` is a header: 0, 1, 2, years or wavelengths."""
        data_lines = [row for row in self.data_lines if row is not line]
        column_indices = (
            [index for index in self.numeric_indices if line.cells[index]] if data_lines else []
        )
        cells = [line.cells[index] for index in column_indices]
        if not cells or not all(re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", cell) for cell in cells):
            return False
        value_indices = column_indices[1:] or column_indices
        values = [row.cells[index] for row in data_lines for index in value_indices]
        steps = {after - before for before, after in pairwise(map(float, cells))}
        is_sorted = len(cells) > 2 and (min(steps) > 0 or max(steps) < 0)
        are_integers = all(map(str.isdecimal, cells))
        over_fractions = are_integers and len(cells) > 2 and not any(map(str.isdecimal, values))
        is_counter = are_integers and steps == {1} and not 0 < int(cells[0]) < 1800
        if is_counter and over_fractions:
            return True
        has_more_digits = is_sorted and min(map(_count_integer_digits, cells)) > 1 + max(
            map(_count_integer_digits, values)
        )
        if (
            is_counter
            or self._is_year_header(line, min_count=1)
            or (is_sorted and over_fractions)
            or has_more_digits
        ):
            raise self._build_ambiguous_row_error(line)
        return False

    def _is_year_header(self, line: Line, min_count: int) -> bool:
        """Return whether `line` has at least `min_count` nearby years, above other numbers."""
        column_indices = [index for index in self.numeric_indices if line.is_number[index]]
        if len(column_indices) < min_count or not all(
            _YEAR.fullmatch(line.cells[index]) for index in column_indices
        ):
            return False
        years = [int(line.cells[index]) for index in column_indices]
        below = [
            row.cells[index]
            for row in self.data_lines
            if row is not line
            for index in column_indices
        ]
        are_close = all(0 < abs(after - before) <= 25 for before, after in pairwise(years))
        return are_close and 2 * sum(bool(_YEAR.fullmatch(cell)) for cell in below) < len(below)

    def _check_title(self, line: Line) -> None:
        """Raise an ambiguity error unless `line`, above headerless data, is clearly a title."""
        if self.count_numbers(line) or (self.get_words(line) and sum(map(bool, line.cells)) > 1):
            raise self._build_ambiguous_row_error(line, could_be_title=True)
        if len(line.cells) > 1 or "sep" in self.options or self.separator not in ", ":
            return
        joined = [self.separator.join(row.cells) for row in self.data_lines]
        if all(map(is_number, joined)):
            if self.separator == " ":
                suggestions = ["sep=space", "sep=semicolon with thousands=space"]
            else:
                suggestions = ["sep=comma", "sep=semicolon"]
            raise build_ambiguity_error(
                "This could be several columns under a title, or one column", suggestions
            )

    def _build_ambiguous_row_error(
        self, line: Line, *, could_be_title: bool = False
    ) -> InvalidData:
        as_data = "header=none"
        if line is not self.lines[0]:
            as_data = f"skip={line.number - 1} with {as_data}"
        fits = 0 <= len(self.body[0].cells) - len(line.cells) <= 1 or self.has_all_numeric_columns(
            line
        )
        is_short = len(line.cells) + 1 == len(self.body[0].cells)
        could_be_data = self.has_all_numeric_columns(line) and not (
            could_be_title and line.comment_mark
        )
        suggestions = [self._suggest_header(line)] if fits else []
        interpretations = [
            "a header that lacks its first name (as in R)" if is_short else "a header"
        ]
        if could_be_data:
            suggestions += [as_data, *self._suggest_na(line)]
            interpretations.append("data")
        if could_be_title:
            suggestions.append(
                f"skip={line.number}{' with header=none' if line.comment_mark else ''}"
            )
            interpretations.append("a note")
        reason = (
            f"Row {line.number}, {format_value(line.cells)}, could be "
            f"{' or '.join(interpretations)}"
        )
        return build_ambiguity_error(reason, suggestions)

    def _suggest_header(self, line: Line) -> str:
        return f"header={line.number - self.options.get('skip', 0)}"

    def _suggest_na(self, line: Line) -> list[str]:
        words = self.get_invalid_words(line)
        return [format_option_hint("na", *words)] if len(words) == 1 else []


def _count_integer_digits(cell: str) -> int:
    """Count the digits before a number's decimal mark."""
    return len(re.split("[.,eE]", cell.lstrip("+-0"))[0])
