"""Reads data files of any size in batches: tables, arrays and images."""

import gzip
import math
import mmap
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np

from normserve.data.python_values import UnusedColumnFinder
from normserve.data.tables.number_format import CSV_OPTIONS, WORKBOOK_OPTIONS
from normserve.data.tables.records import NumericFieldSelector
from normserve.data.tensor import Batch, Tensor, list_tensors
from normserve.errors import DecodeError, InvalidData
from normserve.io.codecs import CODECS, JSON, JSON_LINES, detect_file_codec
from normserve.io.codecs.archives import NPZ_OPTIONS
from normserve.io.codecs.base import Codec
from normserve.io.codecs.images import is_image, read_image, read_pages
from normserve.io.codecs.json_lines import FIRST_LINE_BYTES, JsonLinesReader
from normserve.io.codecs.npy import NpyCodec, check_length, read_header
from normserve.io.codecs.records import RecordBody
from normserve.io.codecs.table_codecs import ParquetCodec, TableCodec
from normserve.io.files import partitions
from normserve.limits import LOCAL_LIMITS
from normserve.spec import options
from normserve.spec.columns import Columns
from normserve.utils.messages import format_value, prefix_errors

if TYPE_CHECKING:
    from normserve.data.tables.table import Table

# The query parameters, command line flags and OpenAPI document are generated from this.
READ_OPTIONS: dict[str, options.Option] = {
    **CSV_OPTIONS,
    **WORKBOOK_OPTIONS,
    **NPZ_OPTIONS,
    "image_mode": options.Option(
        options.OneOf("RGB", "RGBA", "L"), "Images: RGB (the default), RGBA or L."
    ),
}
_CHUNK_BYTES = 2**21

Progress = Callable[[int], object]


@contextmanager
def translate_gzip_errors() -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DecodeError(f"The gzip file is truncated or damaged: {error}.") from error


class DataFile:
    """Reads one file, using the `read_options` that its format supports."""

    def __init__(
        self, path: Path, read_options: Mapping[str, Any], progress: Progress = lambda _: None
    ) -> None:
        self.path = path
        self._read_options = read_options
        self._progress = progress
        self.codec: Codec | None = None
        # Passed to `Codec.read_body`, so that unused columns of rows may hold text.
        self.find_unused: UnusedColumnFinder | None = None
        self._partition: partitions.Partition = {}
        # The partition columns that were added to the latest table or records.
        self.added_columns: partitions.Partition = {}
        if path.is_fifo() or path.is_char_device():
            raise InvalidData(
                f"{format_value(str(path))} is a pipe or a device, which cannot be opened twice. "
                "Write the data to a file first."
            )
        if not is_image(path):
            with self.prefix_errors(), self._open() as stream:
                self._head = stream.read(FIRST_LINE_BYTES)
                codec = detect_file_codec(path, self._head)
            self.codec = codec.with_options(
                {name: value for name, value in read_options.items() if name in codec.options}
            )

    def prefix_errors(self) -> AbstractContextManager[None]:
        return prefix_errors(f"In {format_value(str(self.path))}")

    def request_columns(self, features: Columns | None, by: Columns | None) -> None:
        """Read the `features` and `by` columns that the file lacks from its Hive partition path."""
        self._partition = partitions.parse_partition(self.path, features, by)

    def iter_batches(
        self,
        selected_columns: Columns | None,
        by: Columns | None,
        split: Callable[[Batch], Iterable[Batch]],
    ) -> Iterator[Batch]:
        """Yield batches of the `selected_columns` and `by`. `split` divides a mapped array."""
        self.request_columns(selected_columns, by)
        partition_columns = () if selected_columns else partitions.list_partition_columns(self.path)
        for batch in self._read_batches(selected_columns, by, split):
            if partition_columns and isinstance(batch, Tensor) and batch.columns:
                known_columns = {*batch.columns, *batch.left_out, *(by or ())}
                unused = (name for name in partition_columns if name not in known_columns)
                batch = replace(batch, left_out=(*batch.left_out, *unused))
            yield batch

    def _read_batches(
        self,
        selected_columns: Columns | None,
        by: Columns | None,
        split: Callable[[Batch], Iterable[Batch]],
    ) -> Iterator[Batch]:
        codec = self.codec
        markers = self._read_options.get("na", ())
        if codec is None:
            yield from map(Tensor, read_pages(self.path, self._read_options.get("image_mode")))
            self._progress(self.path.stat().st_size)
        elif isinstance(codec, ParquetCodec) or (self._partition and isinstance(codec, TableCodec)):
            from normserve.io.untyped_groups import FileColumnSelector

            yield from map(
                FileColumnSelector(selected_columns, by=by).extract_tensor, self.iter_tables()
            )
        elif self._partition and codec.name in (JSON.name, JSON_LINES.name):
            fields = NumericFieldSelector(selected_columns, by=by)
            for block in self.read_blocks():
                yield (
                    fields.extract_tensor(block.rows, markers)
                    if isinstance(block, RecordBody)
                    else block
                )
        elif isinstance(codec, NpyCodec) and self.path.suffix != ".gz":
            yield from self._iter_mapped_batches(split)
        else:
            stream = codec.create_stream(LOCAL_LIMITS, selected_columns, by)
            stream.set_record_markers(markers)
            for chunk in self._iter_chunks():
                yield from stream.feed(chunk)
            yield from stream.finish()

    def adapt_batch(self, batch: Batch, layout: object, *, takes_members: bool) -> Batch:
        """Transpose an image to `layout`, and unwrap a single member unless `takes_members`."""
        if isinstance(batch, Tensor):
            is_chw_image = self.codec is None and layout == "CHW"
            return Tensor(np.moveaxis(batch.data, -1, -3)) if is_chw_image else batch
        return next(iter(batch.values())) if len(batch) == 1 and not takes_members else batch

    def read_all(self) -> tuple[Batch | RecordBody, Codec]:
        if self.codec is None:
            return Tensor(read_image(self.path, self._read_options.get("image_mode"))), CODECS[
                "npy"
            ]
        body = b"".join(self._iter_chunks())
        content, dialect = self.codec.read_body(body, LOCAL_LIMITS, self.find_unused)
        return self._add_partition_fields(content), dialect

    def read_blocks(self) -> Iterator[Batch | RecordBody]:
        """Yield JSON Lines in blocks of lines, and any other non-table file as one block."""
        if self.codec is None or self.codec.name != JSON_LINES.name:
            yield self.read_all()[0]
            return
        reader = JsonLinesReader(LOCAL_LIMITS, self.find_unused)
        for chunk in chain(self._iter_chunks(), [b""]):
            yield from map(self._add_partition_fields, reader.feed(chunk, is_last=not chunk))

    def iter_tables(self) -> Iterator[Table]:
        """Yield the file as tables. After the first, `codec` writes in this file's dialect."""
        for table in self._read_tables():
            if table.names is not None:
                self._choose_added_columns(table.names)
            yield partitions.add_table_columns(table, self.added_columns)

    def _add_partition_fields(self, content: Batch | RecordBody) -> Batch | RecordBody:
        if not isinstance(content, RecordBody):
            return content
        self._choose_added_columns(content.rows[0])
        return partitions.add_record_fields(content, self.added_columns)

    def _choose_added_columns(self, stored_columns: Collection[str]) -> None:
        self.added_columns = {
            name: value for name, value in self._partition.items() if name not in stored_columns
        }

    def _read_tables(self) -> Iterator[Table]:
        codec = self.codec
        if isinstance(codec, ParquetCodec):
            yield from codec.iter_tables(self.path)
            self._progress(self.path.stat().st_size)
        elif isinstance(codec, TableCodec):
            reader = codec.create_reader(LOCAL_LIMITS)
            for chunk in chain(self._iter_chunks(), [b""]):
                for table in reader.feed(chunk, is_last=not chunk):
                    self.codec = codec.get_reply_codec(reader, self._head)
                    yield cast("Table", table)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as self._raw, translate_gzip_errors():
            is_gzip = self.path.suffix == ".gz"
            yield cast(IO[bytes], gzip.GzipFile(fileobj=self._raw)) if is_gzip else self._raw

    def _iter_chunks(self) -> Iterator[bytes]:
        with self._open() as stream:
            reported_bytes = 0
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk
                self._progress(self._raw.tell() - reported_bytes)
                reported_bytes = self._raw.tell()

    def _iter_mapped_batches(self, split: Callable[[Batch], Iterable[Batch]]) -> Iterator[Batch]:
        with self.path.open("rb") as stream:
            shape, fortran_order, dtype = read_header(stream, LOCAL_LIMITS)
            memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            start = stream.tell()
        check_length(len(memory) - start, math.prod(shape) * dtype.itemsize)
        for part in split(
            Tensor(np.ndarray(shape, dtype, memory, start, order="F" if fortran_order else "C"))
        ):
            yield part
            self._progress(sum(tensor.data.nbytes for tensor in list_tensors(part)))
            if hasattr(mmap, "MADV_DONTNEED"):  # Pages that were read would count toward the RSS.
                memory.madvise(mmap.MADV_DONTNEED)
