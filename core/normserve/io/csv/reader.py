"""An incremental CSV reader, which parses one block of complete rows at a time."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from normserve.utils.imports import guard_optional_import

with guard_optional_import("pyarrow", "A table"):
    import pyarrow as pa
    import pyarrow.compute as pc

from normserve.data.dtypes import Array
from normserve.data.tables.column_runs import ColumnRun, PackedColumns
from normserve.data.tables.number_format import NumberFormat
from normserve.data.tables.table import Table
from normserve.data.tensor import Tensor
from normserve.engine import compiler
from normserve.errors import InvalidData
from normserve.io.csv.error_hints import TOTAL_LABEL, RowHints
from normserve.io.csv.header import Dialect, detect_dialect
from normserve.io.csv.sniffing import (
    SAMPLE_ROWS,
    Line,
    build_ambiguity_error,
    check_not_json,
    detect_decimal_mark,
    detect_separator,
    sample_lines,
)
from normserve.io.csv.syntax import CsvScanner, open_lines, read_arrow_columns, split_rows
from normserve.io.csv.text_encoding import Utf8Transcoder
from normserve.limits import Limits, MemoryCategory
from normserve.spec.columns import parse_columns
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value

# Each block is one batch of a fit, which has an overhead of 1 to 2 ms.
_BLOCK_BYTES = 2**22
# Arrow's reader takes some microseconds for each column, so `csv` is faster for fewer rows.
_MAX_PYTHON_SPLIT_ROWS = 32
# The number of final rows that are searched for a row of totals.
_TOTAL_SEARCH_ROWS = 20
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])
# A final carriage return may be half of a line ending.
_LINE_END = re.compile(rb"\r\n|\n|\r(?=.)", re.DOTALL)
# Excel writes and honors a first line that declares the separator.
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w"\r\n])"?(?=[\r\n])', re.ASCII)


class _SplitBlock(NamedTuple):
    """A block as columns of text, without its empty rows."""

    arrays: PackedColumns
    # The numbers of the non-empty rows, and of the last row that was read.
    row_numbers: Sequence[int] | Array
    last_row: int
    # For each column, whether it has anything but spaces.
    has_values: list[bool]


class CsvReader:
    """Splits CSV into blocks of complete rows, and parses each into a table.

    With `numbers_only`, a block of plain numbers is returned as a tensor, which is faster.
    """

    def __init__(
        self, options: Mapping[str, Any], limits: Limits, *, numbers_only: bool = False
    ) -> None:
        self._options = options
        self._limits = limits
        self._numbers_only = numbers_only
        self._transcoder = Utf8Transcoder(
            options.get("encoding"), min(2**16, limits.max_body_bytes // 4)
        )
        self._scanner = CsvScanner(options.get("sep"), options.get("comment"))
        self._pending = bytearray()
        self._required_bytes = self._block_bytes = min(_BLOCK_BYTES, limits.max_body_bytes)
        self._row_count = 0
        self._used_indices: list[int] | None = None
        self._may_have_comments = False
        self.number_format = NumberFormat.from_options(options)
        self.dialect: Dialect | None = None

    def feed(self, chunk: Buffer, *, is_last: bool = False) -> Iterator[Table | Tensor]:
        pending = self._pending
        pending += self._transcoder.feed(chunk, is_last)
        if len(pending) < self._required_bytes and not is_last:
            return
        if self.dialect is None and not self._skip_leading_rows(is_last):
            return
        # The last rows stay buffered, because they may be a footer.
        retained_bytes = 0 if is_last else self._required_bytes // 8
        end = (
            len(pending)
            if is_last
            else self._scanner.find_last_row_end(pending, max(0, len(pending) - retained_bytes))
        )
        subject = "A row of the CSV, or a quote that is never closed,"
        self._limits.reserve(MemoryCategory.FRAME, len(pending) - end - retained_bytes, subject)
        self._required_bytes = (
            self._block_bytes if end else max(self._block_bytes, 2 * len(pending))
        )
        if end or (is_last and self.dialect is None):
            block = bytes(memoryview(pending)[:end])
            del pending[:end]
            yield self._parse_block(block, is_last)

    def _skip_leading_rows(self, is_last: bool) -> bool:
        """Drop the first `skip` lines, and return whether parsing can start."""
        pending = self._pending
        skip = self._options.get("skip", 0)
        if pending.startswith(b"\xef\xbb\xbf"):
            del pending[:3]
        if self._row_count < skip:
            ends = [
                end.end() for end in islice(_LINE_END.finditer(pending), skip - self._row_count)
            ]
            del pending[: ends[-1] if ends else 0]
            self._row_count += len(ends)
            self._limits.reserve(
                MemoryCategory.FRAME, 0 if ends else len(pending), "A row of the CSV"
            )
            if is_last and (self._row_count < skip or not pending.strip()):
                raise InvalidData(f"skip={skip} leaves out all of the table.")
            return is_last or (self._row_count == skip and len(pending) >= self._required_bytes)
        return True

    def _parse_block(self, raw_block: bytes, is_last: bool) -> Table | Tensor:
        block = self._scanner.strip_comments(raw_block)
        if is_last and (footer := self._options.get("footer")):
            block = _strip_footer(block, footer)
        if self.dialect is None:
            self.dialect, block = self._parse_preamble(block, raw_block)
        dialect = self.dialect
        block = block if block.endswith((b"\n", b"\r")) or not block else block + b"\n"
        if self._may_have_comments and re.search(rb"(?<![^\r\n])#(?!N/?A\b)", block):
            reason = "Rows in the data start with #, like the comments above it"
            raise build_ambiguity_error(reason, ["comment=#", "comment=none"])
        if self.number_format.decimal is None:
            decimal = detect_decimal_mark(block.decode(), dialect.separator)
            self.number_format = replace(self.number_format, decimal=decimal)
        if self._numbers_only and (tensor := self._try_parse_plain_numbers(block, dialect)):
            return tensor
        self._numbers_only = False
        block = self._scanner.normalize_quotes(block, self._row_count + 1, dialect.separator)
        row_hints = RowHints(block, self._row_count + 1, dialect, self._options, is_last)
        table = self._build_table(block, dialect, row_hints)
        if is_last and "footer" not in self._options:
            _reject_total_row(table, block)
        return table

    def _parse_preamble(self, block: bytes, raw_block: bytes) -> tuple[Dialect, bytes]:
        """Detect the dialect, and return it with `block` from the first data row on."""
        text = block.decode()
        options = self._options
        first_row = self._row_count + 1
        check_not_json(text, first_row)
        separator = options.get("sep")
        if (declared := _SEPARATOR_LINE.match(text)) and declared[1].isascii():
            text = text[declared.end() :]
            separator = separator or declared[1]
            options = {**options, "sep": separator}
        header_row = self._row_count + options.get("header", 0)
        sample = cache(partial(sample_lines, text, first_row=first_row, header_row=header_row))
        separator = separator or detect_separator(text, sample, self.number_format)
        comments = _parse_comment_lines(raw_block, options.get("comment"), separator, first_row)
        dialect = detect_dialect(sample(separator), separator, options, comments)
        self._limits.check_features((dialect.width,))
        self._scanner = CsvScanner(separator, options.get("comment"))
        lines = open_lines(text)
        leading_rows = list(
            islice(split_rows(lines, separator), dialect.last_skipped - self._row_count)
        )
        self._may_have_comments = "comment" not in options and any(
            row[0].startswith("#") and number != dialect.header_row
            for number, row in enumerate(leading_rows, first_row)
            if row
        )
        self._row_count = dialect.last_skipped
        return dialect, text[lines.tell() :].encode()

    def _try_parse_plain_numbers(self, block: bytes, dialect: Dialect) -> Tensor | None:
        kernel = compiler.get_parse_kernel()
        if kernel is None or not block.endswith(b"\n") or not all(dialect.names or ["named"]):
            return None
        cells = np.empty((len(block) // (2 * dialect.width) + 1, dialect.width))
        decimal_byte = (
            -1
            if self.number_format.marks[0] == dialect.separator
            else ord(self.number_format.marks[0])
        )
        row_count = kernel(
            np.frombuffer(block, np.uint8),
            cells,
            _POWERS_OF_TEN,
            ord(dialect.separator),
            decimal_byte,
        )
        if row_count < 0:
            return None
        self._row_count += row_count
        self._used_indices = list(range(dialect.width))
        return Tensor(
            self.number_format.replace_markers_with_nan(cells[:row_count]),
            dialect.names and parse_columns(dialect.names),
        )

    def _build_table(self, block: bytes, dialect: Dialect, row_hints: RowHints) -> Table:
        """Build a table from `block`, without empty rows and unnamed empty columns."""
        split = self._split_with_arrow(block, dialect) or self._split_with_csv_module(
            block, dialect, row_hints
        )
        names, arrays = dialect.names, split.arrays
        used_indices = [
            index
            for index, has_value in enumerate(split.has_values)
            if has_value or (names and names[index])
        ]
        self._used_indices = used_indices if self._used_indices is None else self._used_indices
        # Without a header, a column that gains values later would shift the others.
        if names is None and (late_indices := set(used_indices) - set(self._used_indices)):
            raise InvalidData(
                f"Column {min(late_indices) + 1} is empty in the first {self._row_count} rows, but "
                "not after. Give the file a header."
            )
        kept_indices = used_indices if names else self._used_indices
        if len(kept_indices) < dialect.width:
            arrays = arrays.select(kept_indices)
            names = names and tuple(names[index] for index in kept_indices)
        self._row_count = split.last_row
        return Table(arrays, names, split.row_numbers, self.number_format, row_hints=row_hints)

    def _split_with_arrow(self, block: bytes, dialect: Dialect) -> _SplitBlock | None:
        """Split a block with Arrow, unless it is short, ragged or mostly empty lines."""
        line_count = max(block.count(b"\n"), block.count(b"\r") if b"\r" in block else 0)
        width = dialect.width
        is_short = line_count <= _MAX_PYTHON_SPLIT_ROWS and len(block) < 2**17
        if is_short or dialect.separator == " " or line_count * width > 4 * len(block):
            return None
        if (columns := read_arrow_columns(block, dialect.separator, width)) is None:
            return None
        arrays = PackedColumns.from_columns(columns)
        is_filled = np.empty((width, len(columns[0])), bool)
        for run in arrays.iter_runs(range(width)):
            lengths = pc.binary_length(pc.utf8_trim_whitespace(run.cells))
            is_filled[list(run.indices)] = run.reshape_by_column(lengths) > 0
        row_indices = np.flatnonzero(is_filled.any(axis=0))
        if len(row_indices) < is_filled.shape[1]:
            arrays = arrays.select(range(width), row_indices)
        last_row = self._row_count + is_filled.shape[1]
        return _SplitBlock(
            arrays, row_indices + self._row_count + 1, last_row, is_filled.any(axis=1).tolist()
        )

    def _split_with_csv_module(
        self, block: bytes, dialect: Dialect, row_hints: RowHints
    ) -> _SplitBlock:
        """Split a block with `csv`. A row may lack, or add, empty cells that have no name."""
        width, row_number = dialect.width, self._row_count
        rows: dict[int, list[str | None]] = {}
        for row_number, row in enumerate(
            self._scanner.iter_rows(block, dialect.separator), self._row_count + 1
        ):
            if not _has_value(row):
                continue
            if len(row) != width:
                if _has_value(row[width:]) or _has_value(
                    (dialect.names or "?" * width)[len(row) :]
                ):
                    preview = format_value([cell or "" for cell in row])
                    problem = f"Row {row_number} has {len(row)} cells, but the table has {width}"
                    hint = " ".join(row_hints(row_number)) or "Correct the row."
                    raise InvalidData(f"{problem}: {preview}. {hint}")
                row = row[:width] + [None] * (width - len(row))
            self._limits.reserve(MemoryCategory.DECODED, 8 * (len(rows) + 1) * width, "The table")
            rows[row_number] = row
        columns = list(zip(*rows.values(), strict=True)) or [()] * width
        cells = pa.array(list(chain.from_iterable(columns)), pa.string())
        # A column with a name is kept in any case.
        has_values = (
            [True] * width if all(dialect.names or [""]) else list(map(_has_value, columns))
        )
        return _SplitBlock(
            PackedColumns([ColumnRun(range(width), cells)]), list(rows), row_number, has_values
        )


def _has_value(cells: Iterable[str | None]) -> bool:
    return any(map(str.strip, filter(None, cells)))


def _parse_comment_lines(
    block: bytes, comment_prefix: str | None, separator: str, first_row: int
) -> list[Line]:
    """Return the comments near the top as rows, since the last of them may be the header."""
    if not comment_prefix:
        return []
    lines = enumerate(
        map(str.strip, islice(open_lines(block.decode()), 50 * SAMPLE_ROWS)), first_row
    )
    return [
        Line.from_row(number, row)
        for number, line in lines
        if line.startswith(comment_prefix)
        for row in split_rows([line.removeprefix(comment_prefix)], separator)
        if any(row)
    ]


def _strip_footer(block: bytes, row_count: int) -> bytes:
    lines = block.splitlines(keepends=True)
    non_empty_indices = [index for index, line in enumerate(lines) if line.strip(b' ,;|\t\r\n"')]
    if row_count > len(non_empty_indices):
        raise InvalidData(
            f"footer={row_count} exceeds the {len(non_empty_indices)} non-empty rows in the last "
            "block."
        )
    return b"".join(lines[: non_empty_indices[-row_count]])


def _reject_total_row(table: Table, block: bytes) -> None:
    """Raise `InvalidData` for a final row of totals, which would be fitted as an outlier."""
    # The regex search is slow per character, so remove the characters of numbers first.
    words = block[-(2**16) :].translate(None, b"0123456789+-.,;")
    if len(table.row_numbers) < 3 or not TOTAL_LABEL.search(words.decode(errors="ignore")):
        return
    for row in range(max(2, len(table.row_numbers) - _TOTAL_SEARCH_ROWS), len(table.row_numbers)):
        cells = [(array[row].as_py() or "").strip() for array in table.arrays]
        if (label := next(filter(TOTAL_LABEL.fullmatch, cells), None)) and _is_sum_row(table, row):
            raise InvalidData(
                f"The table is ambiguous. Row {table.row_numbers[row]}, {format_value(label)}, "
                "looks like the sum of the others. Leave it out with "
                f"footer={len(table.row_numbers) - row} or keep it with footer=0"
            )


def _is_sum_row(table: Table, row: int) -> bool:
    """Return whether, in some column, `row` is the last value and at least the sum of the rest."""
    for array in table.arrays:
        with suppress(InvalidData):
            column = (
                Table([array], None, table.row_numbers, table.number_format)
                .extract_numbers([0])
                .data[:, 0]
            )
            is_last = np.isnan(column[row + 1 :]).all()
            if is_last and abs(column[row]) >= 0.99 * abs(np.nansum(column[:row])) > 0:
                return True
    return False
