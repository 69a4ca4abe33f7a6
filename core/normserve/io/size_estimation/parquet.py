"""Estimates the decoded size of a Parquet file before pyarrow decompresses it.

The sizes in the footer are not enforced, and ignore strings that are stored once for many rows, so
the sizes in the page headers are summed instead. Repeated strings start with an upper bound, which
is refined only while it is large.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.parquet as pq

from normserve.io.size_estimation.arrow import CELL_BYTES, ITEM_BYTES, estimate_array_bytes
from normserve.io.size_estimation.parquet_pages import (
    DICTIONARY,
    ColumnChunk,
    Page,
    count_prefix_bytes,
    get_footer_length,
    get_max_entry_length,
    iter_pages,
    read_column_chunks,
)
from normserve.limits import Limits, MemoryCategory

BATCH_VALUES = 2**20
_MEMORY_LABEL = "The Parquet file, once decompressed,"
# Reserving this much in excess is cheaper than refining the estimate.
_REFINEMENT_THRESHOLD_BYTES = 2**25
_PAGE_BYTES, _ENTRY_BYTES = 1024, 16
# A failed refinement leaves the estimate unchanged. Damage is reported when the file is read.
_READ_ERRORS = (pa.ArrowException, OSError, ValueError, IndexError, OverflowError, struct.error)


def get_batch_row_count(metadata: pq.FileMetaData) -> int:
    """Return how many rows are read at once."""
    return max(1, BATCH_VALUES // max(1, int(metadata.num_columns)))


@dataclass
class _StringChunk:
    """A string column in one row group, with upper bounds on the size of its repeated strings."""

    row_group: int
    column_index: int
    compression: str
    pages: list[Page]
    max_length: int = 0
    dictionary_bytes: int = 0
    prefix_bytes: int = 0

    def __post_init__(self) -> None:
        self.max_length = max(
            page.nbytes for page in self.pages if page.kind == DICTIONARY or page.is_delta_encoded
        )
        self.dictionary_bytes = self.dictionary_value_count * max(
            (page.nbytes for page in self.dictionary_pages), default=0
        )
        self.prefix_bytes = sum(page.value_count * page.nbytes for page in self.delta_pages)

    @property
    def dictionary_pages(self) -> list[Page]:
        return [page for page in self.pages if page.kind == DICTIONARY]

    @property
    def delta_pages(self) -> list[Page]:
        return [page for page in self.pages if page.is_delta_encoded]

    @property
    def dictionary_value_count(self) -> int:
        return sum(page.value_count for page in self.pages if page.is_dictionary_encoded)


class ParquetSizeEstimator:
    """Reserves memory for a Parquet file: first for its footer, and then for its pages."""

    def __init__(self, content: memoryview, limits: Limits, *, keeps_all: bool) -> None:
        """Without `keeps_all`, the caller holds one batch at a time."""
        self._content = content
        self._limits = limits
        self._keeps_all = keeps_all
        self._nbytes = 0
        self._string_chunks: list[_StringChunk] = []

    def open(self, open_file: Callable[..., pq.ParquetFile]) -> pq.ParquetFile:
        """Reserve memory for the file, and return the `ParquetFile` that `open_file` creates."""
        chunks = read_column_chunks(self._content, self._add_bytes)
        self._reserve(self._nbytes)
        file = open_file(thrift_container_size_limit=min(get_footer_length(self._content), 10**6))
        self._metadata = metadata = file.metadata
        self._columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
        for chunk in chunks:
            self._add_chunk(chunk)
        self._reserve(self._nbytes)
        threshold_bytes = min(
            _REFINEMENT_THRESHOLD_BYTES, self._limits.max_result_bytes - self._nbytes
        )
        for refine in (
            self._refine_from_prefixes,
            self._refine_from_dictionary,
            self._refine_from_indices,
        ):
            if self._estimate_repeated_bytes() > threshold_bytes:
                for string_chunk in self._string_chunks:
                    with suppress(*_READ_ERRORS):
                        refine(string_chunk)
        self._reserve(self._nbytes + self._estimate_repeated_bytes())
        return file

    def _reserve(self, nbytes: int) -> None:
        self._limits.reserve(MemoryCategory.PARSED, nbytes, _MEMORY_LABEL)

    def _add_bytes(self, nbytes: int) -> None:
        """Add `nbytes` to the estimate, and raise as soon as it exceeds `max_result_bytes`."""
        self._nbytes += nbytes
        if self._nbytes > self._limits.max_result_bytes:
            self._reserve(self._nbytes)

    def _add_chunk(self, chunk: ColumnChunk) -> None:
        column = self._columns[chunk.column_index]
        pages = []
        initial_bytes = self._nbytes
        width = _estimate_value_bytes(column)
        for page in iter_pages(self._content, chunk, self._add_bytes):
            value_bytes = max(width, _ENTRY_BYTES) if page.kind == DICTIONARY else width
            self._add_bytes(_PAGE_BYTES + max(page.nbytes, value_bytes * page.value_count))
            pages.append(page)
        # pyarrow allocates memory for the declared row count.
        self._add_bytes(max(0, width * chunk.row_count - (self._nbytes - initial_bytes)))
        has_repeats = any(page.kind == DICTIONARY or page.is_delta_encoded for page in pages)
        if has_repeats and column.physical_type == "BYTE_ARRAY":
            self._string_chunks.append(
                _StringChunk(chunk.row_group, chunk.column_index, chunk.compression, pages)
            )

    def _estimate_repeated_bytes(self) -> int:
        """Return an upper bound on the memory that repeated strings take at one time."""
        totals = [0] * len(self._columns)
        longest = [0] * len(self._columns)
        for string_chunk in self._string_chunks:
            totals[string_chunk.column_index] += (
                string_chunk.dictionary_bytes + string_chunk.prefix_bytes
            )
            longest[string_chunk.column_index] = max(
                longest[string_chunk.column_index], string_chunk.max_length
            )
        row_count = get_batch_row_count(self._metadata)
        return sum(
            total
            if self._keeps_all or column.max_repetition_level
            else min(total, row_count * length)
            for column, total, length in zip(self._columns, totals, longest, strict=True)
        )

    def _refine_from_prefixes(self, string_chunk: _StringChunk) -> None:
        column = self._columns[string_chunk.column_index]
        string_chunk.prefix_bytes = sum(
            count_prefix_bytes(page, string_chunk.compression, column)
            for page in string_chunk.delta_pages
        )

    def _refine_from_dictionary(self, string_chunk: _StringChunk) -> None:
        longest = max(
            get_max_entry_length(page, string_chunk.compression)
            for page in string_chunk.dictionary_pages
        )
        string_chunk.dictionary_bytes = string_chunk.dictionary_value_count * longest
        string_chunk.max_length = max(
            [longest, *(page.nbytes for page in string_chunk.delta_pages)]
        )

    def _refine_from_indices(self, string_chunk: _StringChunk) -> None:
        """Sum the lengths of the strings that the rows reference, without expanding them."""
        if (
            string_chunk.delta_pages
            or string_chunk.dictionary_bytes <= _ENTRY_BYTES * string_chunk.dictionary_value_count
        ):
            return
        reader = self._dictionary_file.reader
        column_indices = [string_chunk.column_index]
        if not _has_dictionary(reader.read_row_groups([], column_indices).schema[0].type):
            return
        data_pages = [page for page in string_chunk.pages if page.kind != DICTIONARY]
        # A writer falls back to plain encoding once its dictionary is full.
        while not data_pages[-1].is_dictionary_encoded:
            data_pages.pop()
        remaining_values = sum(page.value_count for page in data_pages)
        nbytes = 0
        row_count = min(remaining_values, BATCH_VALUES)
        for batch in reader.iter_batches(
            row_count, [string_chunk.row_group], column_indices, use_threads=False
        ):
            nbytes += estimate_array_bytes(batch.column(0))
            remaining_values -= batch.num_rows
            if remaining_values <= 0 or nbytes > self._limits.max_result_bytes:
                break
        if remaining_values <= 0 or nbytes <= self._limits.max_result_bytes:
            string_chunk.dictionary_bytes = min(string_chunk.dictionary_bytes, nbytes)

    @cached_property
    def _dictionary_file(self) -> pq.ParquetFile:
        return pq.ParquetFile(
            pa.BufferReader(self._content),
            metadata=self._metadata,
            read_dictionary=sorted(
                {string_chunk.column_index for string_chunk in self._string_chunks}
            ),
            arrow_extensions_enabled=False,
        )


def _estimate_value_bytes(column: pq.ColumnSchema) -> int:
    """Return the decoded size of one value of `column`, null or not, without string data."""
    widths = {"FIXED_LEN_BYTE_ARRAY": column.length, "INT64": 8, "INT96": 8, "DOUBLE": 8}
    min_bytes = ITEM_BYTES * column.max_repetition_level or CELL_BYTES
    return int(max(min_bytes, widths.get(column.physical_type, 0)))


def _has_dictionary(arrow_type: pa.DataType) -> bool:
    inner = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
    return pa.types.is_dictionary(arrow_type) or any(map(_has_dictionary, inner))
