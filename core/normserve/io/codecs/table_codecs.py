"""The codecs for CSV, Parquet, Arrow and Excel. Their readers are imported on first use."""

import io
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import IO, TYPE_CHECKING, Any, Protocol

import numpy as np

from normserve.data.dtypes import DType
from normserve.data.layout import Ints
from normserve.data.tables.number_format import (
    CSV_OPTIONS,
    TABLE_OPTIONS,
    WORKBOOK_OPTIONS,
    NumberFormat,
    escape_formula,
)
from normserve.data.tensor import Batch, Tensor
from normserve.errors import DecodeError, InvalidTensor, UnsupportedFormat
from normserve.io.codecs import zips
from normserve.io.codecs.base import Codec, TensorStream
from normserve.io.codecs.json_lines import JsonLinesCodec
from normserve.io.codecs.records import RecordBody
from normserve.io.csv.text_encoding import detect_encoding
from normserve.limits import LOCAL_LIMITS, Limits, MemoryCategory
from normserve.spec.columns import Columns
from normserve.spec.options import parse_options
from normserve.utils.files import Buffer

if TYPE_CHECKING:
    from normserve.data.tables.table import Table

# Metadata key of an Arrow or Parquet result, for the indices of the transformed columns.
TRANSFORMED_KEY = "normserve.transformed"


class TableReader(Protocol):
    def feed(self, chunk: Buffer, *, is_last: bool = False) -> Iterator[Table | Tensor]: ...


class TableCodec(Codec):
    """Reads and writes a format of tables. As a tensor, a table is its numeric columns."""

    # Even a small file may decompress to a large table, so always use a thread.
    relative_cost = 2**22
    options = MappingProxyType(TABLE_OPTIONS)
    has_types = True

    def __init__(self, **option_values: Any) -> None:
        self._option_values = option_values

    def with_options(self, options: Mapping[str, object]) -> TableCodec:
        parsed = parse_options(f"The format {self.name}", self.options, options)
        return type(self)(**self._option_values | parsed) if parsed else self

    @abstractmethod
    def create_reader(
        self, limits: Limits, *, numbers_only: bool = False, keeps_all: bool = False
    ) -> TableReader:
        """Return an incremental reader.

        `keeps_all` means that the caller retains all of its tables.
        """

    @abstractmethod
    def write_tables(
        self, tables: Iterable[Table], sink: IO[bytes], metadata: dict[str, str] | None = None
    ) -> None: ...

    def get_reply_codec(self, reader: TableReader, prefix: bytes) -> TableCodec:
        """Return the codec that writes the input's dialect. `reader` must have yielded a table."""
        return self

    def read_tables(self, body: Buffer, limits: Limits) -> tuple[list[Table], TableCodec]:
        reader = self.create_reader(limits, keeps_all=True)
        tables = []
        nbytes = 0
        for table in reader.feed(body, is_last=True):
            if not isinstance(table, Tensor):
                nbytes += max(table.nbytes, 8 * len(table.row_numbers) * len(table.arrays))
                limits.reserve(MemoryCategory.DECODED, nbytes, "The decoded table")
                tables.append(table)
        return tables, self.get_reply_codec(reader, bytes(body[:8]))

    def decode(self, body: Buffer, limits: Limits) -> tuple[Batch, Codec]:
        from normserve.data.tables.numeric_columns import NumericColumnSelector

        tables, reply_codec = self.read_tables(body, limits)
        return concatenate_tensors(
            list(map(NumericColumnSelector().extract_tensor, tables))
        ), reply_codec

    def encode(self, batch: Batch) -> list[Buffer]:
        from normserve.data.tables.table import Table

        if not isinstance(batch, Tensor) or batch.groups is not None:
            raise InvalidTensor(
                f"{self.name} holds one table, without members or groups. Use msgpack or JSON."
            )
        sink = io.BytesIO()
        self.write_tables([Table.from_tensor(batch)], sink)
        return [sink.getvalue()]

    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int:
        # Each column has a fixed overhead, even in a table without rows.
        return 64 * math.prod(shape) + 1024 * math.prod(shape[-1:])

    def create_stream(
        self, limits: Limits, selected_columns: Columns | None = None, by: Columns | None = None
    ) -> TensorStream:
        return _TableStream(self, limits, selected_columns, by)


def concatenate_tensors(parts: list[Tensor]) -> Tensor:
    if len({part.data.shape[1] for part in parts}) > 1:
        raise InvalidTensor(
            "A column is empty in the first rows and has text later, so the table is not one "
            "tensor."
        )
    return replace(parts[-1], data=np.concatenate([part.data for part in parts]))


def write_results(
    tables: Iterable[Table], codec: Codec, sink: IO[bytes], limits: Limits = LOCAL_LIMITS
) -> None:
    """Write transformed tables. A codec of tensors gets only the transformed columns."""
    if isinstance(codec, TableCodec):
        codec.write_tables(tables, sink)
        return
    if isinstance(codec, JsonLinesCodec):
        tables = list(tables)
        if tables[0].names is not None:
            _write_json_lines(tables, codec, sink, limits)
            return
    sink.writelines(
        codec.encode(concatenate_tensors([table.extract_results() for table in tables]))
    )


def _write_json_lines(
    tables: list[Table], codec: JsonLinesCodec, sink: IO[bytes], limits: Limits
) -> None:
    """Write a record with all columns for each row."""
    from normserve.io.codecs.record_tables import convert_table_to_records, parse_numeric_columns

    if tables[0].schema is None:  # All rows of a CSV column decide its type.
        tables = [parse_numeric_columns(tables[0].concatenate(tables))]
    for table in tables:
        records = RecordBody(convert_table_to_records(table, limits), "list")
        sink.write(b"".join(codec.write_records(records)))


def write_record_table(
    records: RecordBody, codec: TableCodec, sink: IO[bytes], limits: Limits
) -> None:
    """Write transformed records as a table with all of their fields."""
    from normserve.io.codecs.record_tables import convert_records_to_table

    table = convert_records_to_table(records, limits, has_types=codec.has_types)
    codec.write_tables([table], sink)


class _TableStream(TensorStream):
    def __init__(
        self,
        codec: TableCodec,
        limits: Limits,
        selected_columns: Columns | None,
        by: Columns | None,
    ) -> None:
        from normserve.io.untyped_groups import FileColumnSelector

        self._reader = codec.create_reader(limits, numbers_only=not by)
        self._numeric_columns = FileColumnSelector(selected_columns, by=by)

    def feed(self, chunk: Buffer) -> Iterator[Batch]:
        return map(self._numeric_columns.extract_tensor, self._reader.feed(chunk))

    def finish(self) -> Iterator[Batch]:
        return map(self._numeric_columns.extract_tensor, self._reader.feed(b"", is_last=True))


class CsvCodec(TableCodec):
    name = "csv"
    media_types = ("text/csv", "text/tab-separated-values", "application/csv")
    options = MappingProxyType(CSV_OPTIONS)
    relative_cost = 1000
    supports_streaming = True
    has_types = False

    def matches_signature(self, prefix: bytes) -> bool:
        # The patterns below are ASCII, so only UTF-16 and UTF-32 need detection.
        encoding = detect_encoding(prefix) if 0 in prefix else "ascii"
        text = prefix.decode(encoding, "ignore") if encoding else ""
        has_cells = re.search(r"[\r\n,;\t]|^[0-9]", text)
        # One unterminated line without a digit is more likely a message than a header.
        is_message = len(prefix) < 256 and not re.search(r"[\r\n0-9]", text)
        return bool(has_cells) and not is_message and not re.search(r"[\x00-\x08\x0e-\x19]", text)

    def create_reader(
        self, limits: Limits, *, numbers_only: bool = False, keeps_all: bool = False
    ) -> TableReader:
        from normserve.io.csv.reader import CsvReader

        return CsvReader(self._option_values, limits, numbers_only=numbers_only)

    def encode(self, batch: Batch) -> list[Buffer]:
        # The names may come from a stored normalizer, which the user of the file does not control.
        if isinstance(batch, Tensor) and batch.columns:
            batch = replace(batch, columns=tuple(map(escape_formula, batch.columns)))
        return super().encode(batch)

    def get_reply_codec(self, reader: Any, prefix: bytes) -> TableCodec:
        return CsvCodec(sep=reader.dialect.separator)

    def write_tables(
        self, tables: Iterable[Table], sink: IO[bytes], metadata: dict[str, str] | None = None
    ) -> None:
        from normserve.io.csv.writer import write_csv

        for index, table in enumerate(tables):
            sink.write(write_csv(table, self._option_values.get("sep", ","), header=index == 0))


class ArrowCodec(TableCodec):
    name = "arrow"
    media_types = ("application/vnd.apache.arrow.stream", "application/vnd.apache.arrow.file")
    supports_streaming = True

    def matches_signature(self, prefix: bytes) -> bool:
        return prefix.startswith((b"ARROW1", b"\xff\xff\xff\xff"))

    def create_reader(
        self, limits: Limits, *, numbers_only: bool = False, keeps_all: bool = False
    ) -> TableReader:
        from normserve.io.arrow_files import ArrowReader

        return ArrowReader(
            NumberFormat.from_options(self._option_values), limits, keeps_all=keeps_all
        )

    def get_reply_codec(self, reader: TableReader, prefix: bytes) -> TableCodec:
        return ArrowCodec(container="file" if prefix.startswith(b"ARROW1") else "stream")

    def write_tables(
        self, tables: Iterable[Table], sink: IO[bytes], metadata: dict[str, str] | None = None
    ) -> None:
        from normserve.io.arrow_files import write_tables

        write_tables(tables, sink, self._option_values.get("container", "stream"), metadata)


class ParquetCodec(TableCodec):
    name = "parquet"
    media_types = ("application/vnd.apache.parquet", "application/x-parquet")

    def matches_signature(self, prefix: bytes) -> bool:
        return prefix.startswith(b"PAR1\x15")

    def create_reader(
        self, limits: Limits, *, numbers_only: bool = False, keeps_all: bool = False
    ) -> TableReader:
        return BufferedFileReader(partial(self.iter_tables, keeps_all=keeps_all), limits)

    def iter_tables(
        self, source: Any, limits: Limits | None = None, *, keeps_all: bool = False
    ) -> Iterator[Table]:
        from normserve.io.arrow_files import read_parquet_tables

        return read_parquet_tables(
            source, NumberFormat.from_options(self._option_values), limits, keeps_all=keeps_all
        )

    def write_tables(
        self, tables: Iterable[Table], sink: IO[bytes], metadata: dict[str, str] | None = None
    ) -> None:
        from normserve.io.arrow_files import write_tables

        write_tables(tables, sink, "parquet", metadata)


class BoundedSink(io.BytesIO):
    """An output buffer that reserves memory as it grows."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._limits = limits

    def write(self, chunk: Any, /) -> int:
        self._limits.reserve(MemoryCategory.RESULT, self.tell() + len(chunk), "The result")
        return super().write(chunk)


class BufferedFileReader:
    """Buffers a complete file before parsing it, for formats that are read from the end."""

    def __init__(
        self, read: Callable[[io.BytesIO, Limits], Iterator[Table | Tensor]], limits: Limits
    ) -> None:
        self._read = read
        self._limits = limits
        self._content = io.BytesIO()

    def feed(self, chunk: Buffer, *, is_last: bool = False) -> Iterator[Table | Tensor]:
        self._limits.reserve(MemoryCategory.BODY, self._content.tell() + len(chunk))
        self._content.write(chunk)
        return self._read(self._content, self._limits) if is_last else iter(())


_XLSX_FIRST_ENTRY = re.compile(rb"\[Content_Types\]\.xml|_rels/|docProps/|xl/")


class XlsxCodec(TableCodec):
    """A read-only codec for Excel workbooks. The reply is CSV."""

    name = "xlsx"
    media_types = ("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",)
    options = MappingProxyType(WORKBOOK_OPTIONS)
    has_types = False

    def matches_signature(self, prefix: bytes) -> bool:
        return prefix.startswith(zips.MAGIC[0]) and bool(_XLSX_FIRST_ENTRY.match(prefix, 30))

    def create_reader(
        self, limits: Limits, *, numbers_only: bool = False, keeps_all: bool = False
    ) -> TableReader:
        return BufferedFileReader(self._read_sheet_tables, limits)

    def get_reply_codec(self, reader: TableReader, prefix: bytes) -> TableCodec:
        return CsvCodec()

    def write_tables(
        self, tables: Iterable[Table], sink: IO[bytes], metadata: dict[str, str] | None = None
    ) -> None:
        raise UnsupportedFormat("Workbooks are read, but not written. Ask for csv or parquet.")

    def _read_sheet_tables(self, content: io.BytesIO, limits: Limits) -> Iterator[Table | Tensor]:
        from normserve.io.csv.reader import CsvReader
        from normserve.io.workbooks import convert_sheet_to_csv

        with zips.open_zip(content.getvalue()) as archive:
            entries = [
                member
                for member in archive.infolist()
                if member.filename.endswith((".xml", ".rels"))
            ]
            size = sum(entry.file_size for entry in entries)
            limits.reserve(MemoryCategory.FRAME, size, "The decompressed workbook")
            parts = {
                member.filename: zips.read_entry(archive, member.filename, limits)
                for member in entries
            }
        if not any(name.endswith("workbook.xml") for name in parts):
            raise DecodeError("The zip is not an .xlsx workbook. Save the sheet as one, or as CSV.")
        options = self._option_values
        text = convert_sheet_to_csv(
            parts, options.get("sheet"), NumberFormat.from_options(options).marks[0], limits
        )
        return CsvReader(options | {"sep": ",", "encoding": "utf-8"}, limits).feed(
            text, is_last=True
        )
