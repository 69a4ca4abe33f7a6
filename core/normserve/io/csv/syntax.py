"""Splits CSV into rows and cells with Arrow or `csv`, and validates its quotes.

Both libraries are pull-based, so neither can find row boundaries in pushed chunks. Both also let an
unclosed quote consume the following rows.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

import pyarrow as pa
import pyarrow.csv

from normserve.data.arrow_columns import combine_chunks
from normserve.errors import DecodeError, InvalidData
from normserve.utils.messages import format_value

Row = list[str]

# A quote opens a cell only at the cell's start. Elsewhere it is a character, as in 5" nail.
_QUOTED_CELL_TAIL = rb'(?:[^"]++|"")*+(?P<closed>"?)'
_QUOTED = rb'(?<![^%b\r\n]) *+(?P<cell>"' + _QUOTED_CELL_TAIL + b")"
# The same without leading spaces. A pattern that starts with a literal is much faster.
_UNPADDED = rb'(?P<cell>"(?<![^%b\r\n]")' + _QUOTED_CELL_TAIL + b")"
# Spreadsheets write #N/A for a missing value, also in the first column.
_COMMENT = rb"(?<![^\r\n])[ \t]*+(?!#N/?A\b)%b[^\r\n]*"
# Placeholder for "", which `csv` cannot distinguish from an empty cell. Valid text has no
# surrogates.
_EMPTY_TEXT = "\ud800"


def open_lines(text: str) -> io.StringIO:
    return io.StringIO(text, newline="")


def split_rows(lines: Iterable[str], separator: str, *, trim: bool = True) -> Iterator[Row]:
    """Split `lines` into cells.

    If `separator` is a space, it matches any run of spaces and tabs.
    """
    if separator == " ":
        lines, trim = map(_replace_tabs, lines), True
    try:
        yield from csv.reader(lines, delimiter=separator, skipinitialspace=trim)
    except csv.Error as error:
        raise DecodeError(
            f"The CSV cannot be read: {error}. Look for a quote that is never closed."
        ) from error


def _replace_tabs(line: str) -> str:
    if "\t" in line:
        line = re.sub(r'("[^"]*")|\t', lambda match: match[1] or " ", line)
    return line.strip()


@lru_cache
def _compile_pattern(separator: str | None, comment: bytes, is_padded: bool) -> re.Pattern[bytes]:
    separators = {None: ",;|\t", " ": " \t"}.get(separator, separator or "")
    quoted = (_QUOTED if is_padded else _UNPADDED) % re.escape(separators.encode())
    return re.compile(b"%b|%b" % (_COMMENT % re.escape(comment), quoted) if comment else quoted)


class CsvScanner:
    """Finds a text's quoted cells and comments, neither of which can start within the other."""

    def __init__(self, separator: str | None, comment: str | None) -> None:
        self._separator = separator
        self._comment = (comment or "").encode()

    def _get_pattern(self, text: bytes | bytearray) -> re.Pattern[bytes]:
        comment = self._comment if self._comment in text else b""
        return _compile_pattern(self._separator, comment, b' "' in text)

    def find_last_row_end(self, text: bytearray, limit: int) -> int:
        """Return the end offset of the last row in `text` that is complete before `limit`."""

        def find_line_end(before: int) -> int:
            # A final carriage return may be half of a line ending.
            carriage_return = text.rfind(b"\r", 0, max(0, min(before, limit - 1)))
            return max(text.rfind(b"\n", 0, before), carriage_return) + 1

        end = find_line_end(limit)
        for match in reversed(
            list(self._get_pattern(text).finditer(text, 0, limit)) if b'"' in text else []
        ):
            if match.end() <= end and (match["closed"] or not match["cell"]):
                break
            if match.start() < end:
                end = find_line_end(match.start())
        return end

    def strip_comments(self, block: bytes) -> bytes:
        """Return the block with a space for each comment, so that the rows keep their numbers."""
        if not self._comment or self._comment not in block:
            return block
        return self._get_pattern(block).sub(
            lambda match: match[0] if match["cell"] else b" ", block
        )

    def normalize_quotes(self, block: bytes, first_row: int, separator: str) -> bytes:
        """Reject an unclosed quote in `block`, and strip the spaces before opening quotes."""
        if b'"' not in block:
            return block
        for cell in self._get_pattern(block).finditer(block):
            spans_rows = block[cell.end() : cell.end() + 1].isalnum() and b"\n" in cell[0]
            if cell["cell"] and (not cell["closed"] or spans_rows):
                row = first_row + block.count(b"\n", 0, cell.start())
                start = max(block.rfind(end, 0, cell.start()) for end in b"\r\n") + 1
                is_comment = block.startswith(b"#", start)
                hint = " Give comment=# if the row is a comment." if is_comment else ""
                raise InvalidData(
                    f"Near row {row} a quote is never closed: "
                    f"{format_value(cell[0][:40].decode(errors='replace'))}.{hint}"
                )
        is_padded = separator != " " and b' "' in block
        return self._get_pattern(block).sub(rb"\g<cell>", block) if is_padded else block

    def iter_rows(self, block: bytes, separator: str) -> Iterator[list[str | None]]:
        """Yield the rows of `block`, of any width.

        An empty cell is None, and "" is an empty string.
        """
        if has_empty_text := b'""' in block:
            marker = _EMPTY_TEXT.encode(errors="surrogatepass")
            block = self._get_pattern(block).sub(
                lambda match: marker if match["cell"] == b'""' else match[0], block
            )
        for row in split_rows(
            open_lines(block.decode(errors="surrogatepass")), separator, trim=False
        ):
            if has_empty_text:
                yield [cell.replace(_EMPTY_TEXT, "") if cell else None for cell in row]
            else:
                yield [cell or None for cell in row]


def read_arrow_columns(block: bytes, separator: str, width: int) -> list[pa.Array] | None:
    """Return the columns of `block` as strings, or None unless all rows have `width` cells."""
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=min(len(block) + 1, 2**30)
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                check_utf8=False,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    return list(map(combine_chunks, table.columns))
