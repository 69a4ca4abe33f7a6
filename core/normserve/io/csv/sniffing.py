"""Detects the separator and decimal mark of a CSV file, and rejects JSON that is read as CSV.

Ambiguous input raises an error with hints. `csv.Sniffer` and Arrow guess instead, and support
neither titles nor decimal commas.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain, groupby, islice
from typing import NamedTuple

from normserve.data.tables.number_format import (
    GROUPING_CHARACTERS,
    SPACES,
    UNIT_SYMBOLS,
    NumberFormat,
    is_number,
)
from normserve.errors import DecodeError, InvalidData
from normserve.io.csv.syntax import Row, open_lines, split_rows

_SAMPLE_CHARACTERS = 2**14
_MAX_CANDIDATE_LINES = 20
_OPENING_LINE = re.compile(r"^[ \t]*+(?=[\[{])", re.MULTILINE)
# Such as the end of a Markdown code block, or of a JSONP call.
_CLOSING_TEXT = re.compile(r"[`);\s]*")
# The length of the longest token, other than a string, that the sample's end may cut.
_MAX_TOKEN_LENGTH = len("-Infinity")


def check_not_json(text: str, first_row: int) -> None:
    """Raise `DecodeError` if `text` is JSON or JSON Lines from one of its first lines on."""
    sample = text[:_SAMPLE_CHARACTERS]
    is_truncated = len(text) > _SAMPLE_CHARACTERS
    for match in islice(_OPENING_LINE.finditer(sample), _MAX_CANDIDATE_LINES):
        if _is_json(sample[match.end() :], is_truncated):
            line_number = first_row + sample.count("\n", 0, match.start())
            hint = (
                f"Remove the text above line {line_number}, and read" if line_number > 1 else "Read"
            )
            raise DecodeError(
                f"This is JSON from line {line_number} on, and not CSV. {hint} it as JSON: "
                "name the file *.json, or send it as application/json."
            )


def _is_json(text: str, is_truncated: bool) -> bool:
    """Return whether `text` is a sequence of arrays and objects, and no footnote such as [1]."""
    if "," not in text and ":" not in text:
        return False
    decoder, offset = json.JSONDecoder(), 0
    while text.startswith(("[", "{"), offset):
        try:
            offset = decoder.raw_decode(text, offset)[1]
        except json.JSONDecodeError as error:
            is_at_end = error.pos >= len(text) - _MAX_TOKEN_LENGTH
            is_in_string = error.msg.startswith("Unterminated string")
            is_long = len(text) > _SAMPLE_CHARACTERS // 2
            return is_truncated and is_long and (is_at_end or is_in_string)
        except RecursionError, ValueError:
            return False
        offset = len(text) - len(text[offset:].lstrip())
    return offset > 0 and bool(_CLOSING_TEXT.fullmatch(text, offset))


SAMPLE_ROWS = 200
_SAMPLE_NUMBERS = 400
# In order of preference, for separators with equal scores.
_SEPARATORS = "\t;|, "
# Currencies whose amounts often have a point between thousands.
_POINT_GROUPED = frozenset("€₺₫")
# Not a spreadsheet's error, such as #DIV/0!.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/?A$)|//|%|!|;")
_QUOTED_CELL = re.compile(r'"[^"]*"')


class Line(NamedTuple):
    """A non-empty row with trimmed cells."""

    number: int
    cells: Row
    # For each cell, whether it is a number.
    is_number: list[bool]
    # Whether its first cell is quoted although its numbers are not, as R writes a row name.
    has_quoted_label: bool

    @staticmethod
    def from_row(number: int, row: Row, source: str = "") -> Line:
        """`source` is the row's text, with its quotes."""
        cells = list(map(str.strip, row))
        has_quoted_label = source.startswith('"') and any(
            map(str.isdigit, _QUOTED_CELL.sub("", source))
        )
        return Line(number, cells, list(map(bool, map(is_number, cells))), has_quoted_label)

    @property
    def comment_mark(self) -> str | None:
        match = _COMMENT.match(self.cells[0])
        return match[0] if match else None

    @property
    def filled_width(self) -> int:
        """The cell count without the empty cells at the end."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)


def iter_non_empty_lines(text: str, separator: str, first_row: int = 1) -> Iterator[Line]:
    """Yield the non-empty rows of `text`, numbered from `first_row`."""
    lines, start = open_lines(text), 0
    for number, row in enumerate(split_rows(lines, separator), first_row):
        end = lines.tell()
        if any(map(str.strip, row)):
            yield Line.from_row(number, row, text[start:end])
        start = end


def sample_lines(text: str, separator: str, *, first_row: int, header_row: int) -> list[Line]:
    """Return the rows of `text` up to `header_row`, and enough after it to detect the dialect."""
    lines: list[Line] = []
    row_count = number_count = data_row_count = 0
    for line in iter_non_empty_lines(text, separator, first_row):
        lines.append(line)
        if line.number > header_row:
            count = sum(line.is_number)
            row_count += 1
            number_count += count
            data_row_count += count > 0
        if row_count == SAMPLE_ROWS or (number_count > _SAMPLE_NUMBERS and data_row_count >= 8):
            break
    return lines


def find_table_body(lines: list[Line]) -> list[Line]:
    """Return the best run of consecutive `lines` of equal width.

    Widths, and then runs of that width, are ranked by their count of numbers and then of rows.
    """

    def score_lines(candidate: list[Line]) -> tuple[int, int]:
        return sum(sum(line.is_number) for line in candidate), len(candidate)

    if len({len(line.cells) for line in lines}) <= 1:
        return lines
    by_width: dict[int, list[list[Line]]] = {}
    for width, segment in groupby(lines, lambda line: len(line.cells)):
        by_width.setdefault(width, []).append(list(segment))
    # On a tie, the later run is less likely to be a preamble.
    best_segments = max(
        reversed(by_width.values()), key=lambda segments: score_lines([*chain(*segments)])
    )
    return max(reversed(best_segments), key=score_lines)


def detect_separator(
    text: str, sample: Callable[[str], list[Line]], number_format: NumberFormat
) -> str:
    """Return the separator that gives a long run of equally wide rows, with the most numbers.

    `sample` returns the first rows of `text`, split by a separator.
    """
    prefix = "".join(islice(open_lines(text), 2 * SAMPLE_ROWS))
    present = [candidate for candidate in _SEPARATORS if candidate in prefix]
    if present in ([], [","]):
        return ","
    scores = {}
    for separator in present:
        if score := _score_separator(separator, sample, number_format):
            scores[separator] = score
            # No other separator can beat nearly all numbers in every row.
            if score[1] > 0.9 and score[0] >= min(prefix.count("\n"), SAMPLE_ROWS) > 0:
                return separator
    # Spaces are common inside cells, so they need stronger evidence. A tab that separates no
    # numbers is not an alternative, because it counts as a space.
    has_alternative = any(
        candidate not in " \t" or (candidate == "\t" and scores[candidate][1])
        for candidate in scores
    )
    is_regular = " " in scores and scores[" "][0] == len(sample(" "))
    threshold = 0.9 if has_alternative or (len(scores) > 1 and not is_regular) else 0.3
    if " " in scores and scores[" "][1] <= threshold:
        del scores[" "]
    max_rows = max((row_count for row_count, _ in scores.values()), default=0)
    finalists = [
        candidate for candidate, (row_count, _) in scores.items() if 3 * row_count >= 2 * max_rows
    ]
    return max(
        finalists,
        key=lambda candidate: (scores[candidate][1], candidate != " ", scores[candidate][0]),
        default=",",
    )


def _score_separator(
    separator: str, sample: Callable[[str], list[Line]], number_format: NumberFormat
) -> tuple[int, float] | None:
    """Return the count of equally wide rows with `separator`, and their fraction of numbers."""
    try:
        body = find_table_body(sample(separator))
    except DecodeError:
        return None
    if not body or len(body[0].cells) < 2:
        return None
    data = [line for line in body if any(line.is_number)]
    missing = set(number_format.missing_words)
    # The separator has split quoted cells.
    if not data and all('"' in "".join(line.cells) for line in body):
        return None
    value_count = sum(len(line.cells) - sum(map(missing.__contains__, line.cells)) for line in data)
    number_count = sum(sum(line.is_number) for line in data)
    return len(body), min(1, number_count / max(1, value_count))


def detect_decimal_mark(text: str, separator: str) -> str | None:
    """Return the decimal mark, or None if no number in `text` determines it."""
    ambiguous_number = None
    for sample in (text[:65536].rpartition("\n")[0], text):
        for mark in (".", ","):
            for match in (
                _compile_number_pattern(mark, separator).finditer(sample) if mark in sample else ()
            ):
                integer_part = match["integer"] or "0"
                if mark in integer_part:  # A date, or groups of thousands.
                    continue
                could_be_grouped = (
                    len(match["fraction"]) == 3
                    and not match["exponent"]
                    and re.fullmatch("[1-9][0-9]{0,2}", integer_part)
                )
                has_point_groups = separator == ";" or not _POINT_GROUPED.isdisjoint(match[0])
                if not could_be_grouped or (mark == "." and not has_point_groups):
                    return mark
                ambiguous_number = ambiguous_number or (
                    f"{integer_part}{mark}{match['fraction']}",
                    mark,
                )
    if ambiguous_number:
        name = "point" if ambiguous_number[1] == "." else "comma"
        raise build_ambiguity_error(
            f"In {ambiguous_number[0]}, the {name} could be for decimals or for thousands",
            [f"decimal={name}", f"thousands={name}"],
        )
    return None


@lru_cache
def _compile_number_pattern(mark: str, separator: str) -> re.Pattern[str]:
    """Return a pattern for a numeric cell with `mark` before its last digits."""
    edges = '\n\r"' + (" \t" if separator == " " else re.escape(separator))
    # If `mark` is also the separator, it is part of a number only within quotes.
    before, after = ('"', '"') if mark == separator else (f"(?:^|[{edges}])", f"[{edges}]|$")
    groups = (
        GROUPING_CHARACTERS if mark == separator else GROUPING_CHARACTERS.replace(separator, "")
    )
    around = f"[-+\N{MINUS SIGN}(){UNIT_SYMBOLS}{SPACES.replace(separator, '')}]*+"
    return re.compile(
        f"{before}{around}(?P<integer>[0-9][0-9{groups}]*)?[{mark}]"
        f"(?P<fraction>[0-9]+)(?P<exponent>[eE][-+]?[0-9]+)?{around}(?={after})"
    )


def build_ambiguity_error(reason: str, suggestions: list[str]) -> InvalidData:
    """Return the error for an ambiguous table. One of `suggestions` must read it correctly."""
    return InvalidData(
        f"The table is ambiguous. {reason}. Resolve it with {' or '.join(suggestions)}"
    )
