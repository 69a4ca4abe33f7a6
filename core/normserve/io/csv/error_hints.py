"""Suggests the options that would read a table with an invalid row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress, islice, pairwise, takewhile
from typing import Any

from normserve.data.tables.number_format import (
    format_option_hint,
    is_number,
)
from normserve.io.csv.header import Dialect
from normserve.io.csv.sniffing import SAMPLE_ROWS, Line, find_table_body, iter_non_empty_lines
from normserve.utils.messages import format_value

TOTAL_LABEL = re.compile(
    r"((grand |sub-?)?totals?|totale|totaal|sum|summe|somme|gesamt|suma) *:?", re.IGNORECASE
)
_ROW_NAMES_HINT = (
    "Every row has one cell more than the header. If the first is a row name, as R's write.table "
    'gives, start the header with an empty name, "", or save with col.names=NA.'
)
_MAX_UNIT_ROWS = 4


@dataclass(frozen=True)
class RowHints:
    """Maps a row number in `block` to error hints with the options that would skip that row."""

    block: bytes
    first_row: int
    dialect: Dialect
    options: Mapping[str, Any]
    is_last: bool

    def __call__(self, row_number: int) -> list[str]:
        lines = self.parse_lines()
        index = next(index for index, line in enumerate(lines) if line.number == row_number)
        if self.dialect.names == tuple(lines[index].cells):
            return ["The row repeats the header. Remove it, or pass the parts as separate files."]
        if self._is_split_by_spaces(lines):
            return ["Give sep=space if spaces and tabs separate the cells."]
        if self._has_decimal_comma(lines[index]):
            return ["Give sep=semicolon if this is one column, and the comma is part of a number."]
        if self._has_extra_separator(lines, index):
            separator = format_value(self.dialect.separator)
            return [
                f"Put a cell that contains {separator} in quotes, or remove the extra {separator}."
            ]
        suggestions = {
            "the row is a comment": self._suggest_comment(lines[index]),
            "the rows under the header are units": self._suggest_units(lines, index),
            "the table starts further down": self._suggest_skip(lines, index),
            "the last rows are notes": self._suggest_footer(lines, index),
        }
        hints = [
            f"Give {' or '.join(options)} if {condition}."
            for condition, options in suggestions.items()
            if options
        ]
        if self._is_header_missing_one_name(lines):
            hints.insert(0, _ROW_NAMES_HINT)
        return hints

    def _has_decimal_comma(self, line: Line) -> bool:
        is_one_column = self.dialect.width == 1 and self.dialect.separator == ","
        is_split_number = len(line.cells) > 1 and bool(is_number(",".join(line.cells)))
        return is_one_column and is_split_number and "sep" not in self.options

    def _has_extra_separator(self, lines: list[Line], index: int) -> bool:
        """Return whether `lines[index]` is data, and wider than the header and most nearby rows."""
        line, width = lines[index], self.dialect.width
        if len(line.cells) <= width or line.comment_mark or not self._is_data(line, lines):
            return False
        # A first row without a header above it may be a preamble.
        if not index and self.dialect.names is None:
            return False
        nearby = lines[max(0, index - SAMPLE_ROWS) : index + SAMPLE_ROWS]
        regular = [row for row in nearby if len(row.cells) == width]
        has_later_header = any(not any(row.is_number) for row in lines[index + 1 : index + 3])
        is_rare = 2 * (len(regular) + bool(self.dialect.names)) > len(nearby) + 1
        return is_rare and not has_later_header and not self._suggest_footer(lines, index)

    def _is_header_missing_one_name(self, lines: list[Line]) -> bool:
        widths = {len(line.cells) for line in lines[:SAMPLE_ROWS]}
        name_count = len(self.dialect.names or ())
        return self._is_first_block and name_count > 0 and widths == {name_count + 1}

    def parse_lines(self) -> list[Line]:
        return list(
            iter_non_empty_lines(self.block.decode(), self.dialect.separator, self.first_row)
        )

    @property
    def _is_first_block(self) -> bool:
        return self.first_row == self.dialect.last_skipped + 1

    def _is_data(self, line: Line, lines: list[Line]) -> bool:
        """Return whether `line` has the table's width and over half the median number count."""
        counts = sorted(sum(row.is_number) for row in lines[:SAMPLE_ROWS] if any(row.is_number))
        median_count = counts[len(counts) // 2] if counts else 1
        return len(line.cells) >= self.dialect.width and 2 * sum(line.is_number) > median_count

    def _suggest_comment(self, line: Line) -> list[str]:
        mark = line.comment_mark
        return (
            [format_option_hint("comment", mark)] if mark and "comment" not in self.options else []
        )

    def _suggest_units(self, lines: list[Line], index: int) -> list[str]:
        if not (self._is_first_block and self.dialect.names) or index >= min(
            _MAX_UNIT_ROWS, len(lines) - 1
        ):
            return []
        # The only number that is a unit is 1.
        numbers = {
            cell for line in lines[: index + 1] for cell in compress(line.cells, line.is_number)
        }
        if not numbers <= {"1"} or not _has_numbers(lines[index + 1 : SAMPLE_ROWS]):
            return []
        further_unit_rows = takewhile(
            lambda line: not any(line.is_number), lines[index + 1 : _MAX_UNIT_ROWS]
        )
        return [f"units={self.options.get('units', 0) + index + 1 + len(list(further_unit_rows))}"]

    def _suggest_skip(self, lines: list[Line], index: int) -> list[str]:
        if not self._is_first_block or index >= SAMPLE_ROWS:
            return []
        body = find_table_body(lines[:SAMPLE_ROWS])
        row = lines[index]
        if not _has_numbers(body):
            return []
        data_indices = [position for position, line in enumerate(body) if self._is_data(line, body)]
        # A preamble as wide as the table ends at a row of words, or at an empty row.
        starts = [
            line.number
            for above, line in pairwise(body[: data_indices[-1] + 1 if data_indices else 0])
            if (line.number > row.number and line.number > above.number + 1)
            or (line.number >= row.number and not any(line.is_number) and all(line.cells[1:]))
        ]
        if len(body[0].cells) != self.dialect.width:
            starts += [line.number for line in lines if len(line.cells) == len(body[0].cells)][:1]
        elif body[0].number > row.number and len(body) > index + 1:
            has_data_above = any(self._is_data(line, body) for line in lines[:index])
            if not has_data_above:
                starts.append(body[0].number)
        return [f"skip={min(starts) - 1}"] if starts else []

    def _suggest_footer(self, lines: list[Line], index: int) -> list[str]:
        below = lines[index:]
        if not self.is_last or not index or len(below) > SAMPLE_ROWS:
            return []
        # After an empty row, some notes may look like data.
        follows_empty_row = lines[index].number > lines[index - 1].number + 1
        max_data_rows = len(below) // 2 if follows_empty_row else 0
        if sum(self._is_data(line, lines) for line in below) > max_data_rows:
            return []
        # Notes may start above the invalid row, and may follow a row of totals.
        start = index
        while start > 1 and (is_total_row(lines[start - 1]) or not any(lines[start - 1].is_number)):
            start -= 1
        starts = (
            [start] if any(map(is_total_row, lines[start:index])) else dict.fromkeys([start, index])
        )
        return [
            f"footer={self.options.get('footer', 0) + len(lines) - footer_start}"
            for footer_start in starts
        ]

    def _is_split_by_spaces(self, lines: list[Line]) -> bool:
        if self.dialect.separator == " " or "sep" in self.options:
            return False
        if self.dialect.separator != "\t" and self.dialect.width > 1:
            return False
        resplit = islice(iter_non_empty_lines(self.block.decode(), " "), SAMPLE_ROWS)
        space_split_rows = [line.cells for line in resplit]
        is_rectangular = (
            len(set(map(len, space_split_rows))) == 1
            and len(space_split_rows[0]) > 1
            and any(map(is_number, space_split_rows[-1]))
        )
        differs = any(len(line.cells) != len(space_split_rows[0]) for line in lines[:SAMPLE_ROWS])
        return is_rectangular and differs


def _has_numbers(lines: list[Line]) -> bool:
    return any(any(line.is_number) for line in lines)


def is_total_row(line: Line) -> bool:
    return any(map(TOTAL_LABEL.fullmatch, line.cells))
