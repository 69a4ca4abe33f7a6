"""Parquet, and Arrow's IPC streams and files."""

import io
import struct
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np

from normserve.utils.imports import guard_optional_import

with guard_optional_import("pyarrow", "A table"):
    import pyarrow as pa
    import pyarrow.parquet as pq

from normserve.data.arrow_columns import replace_dictionary_views
from normserve.data.tables.number_format import NumberFormat
from normserve.data.tables.table import Table
from normserve.errors import DecodeError, InvalidData, NormserveError, Truncated
from normserve.io.size_estimation import arrow
from normserve.io.size_estimation.arrow import estimate_batch_bytes
from normserve.io.size_estimation.parquet import ParquetSizeEstimator, get_batch_row_count
from normserve.limits import Limits, MemoryCategory
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value

_CONTINUATION, _FILE_MAGIC = b"\xff\xff\xff\xff", b"ARROW1\0\0"
_END_MARKER = _CONTINUATION + bytes(4)
# After a file's footer come its length and the magic.
_TRAILER_BYTES = 10
# The overhead of Python objects for a deferred message.
_MESSAGE_BYTES = 256
# pyarrow's writer and reader use different names for these. It cannot write Hadoop's LZ4.
_PARQUET_COMPRESSION_NAMES = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4", "UNKNOWN": "LZ4"}
# The maximum precision of a decimal, by its byte width.
_DECIMAL_DIGITS = {4: 9, 8: 18, 16: 38, 32: 76}


@contextmanager
def _translate_decode_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except NormserveError:
        raise
    except (
        pa.ArrowException,
        OSError,
        ValueError,
        IndexError,
        OverflowError,
        struct.error,
    ) as error:
        raise DecodeError(
            f"The {subject} is truncated or damaged: {format_value(str(error))}."
        ) from error


def read_parquet_tables(
    source: Any, number_format: NumberFormat, limits: Limits | None, *, keeps_all: bool = False
) -> Iterator[Table]:
    """Yield the tables of a Parquet file.

    With `limits`, `source` must be a `BytesIO`, and its decoded size is estimated first.
    """
    with (
        _translate_decode_errors("Parquet file"),
        _open_parquet(source, limits, keeps_all=keeps_all) as file,
    ):
        _check_decimals(file.schema_arrow)
        metadata, next_row = file.metadata, 1
        compression: dict[str, Any] = {}
        if not metadata.num_rows:
            yield Table.from_arrow(file.schema_arrow.empty_table(), number_format)
        for batch in file.iter_batches(get_batch_row_count(metadata), use_threads=False):
            # Only after a batch is read: on a damaged column the reader raises, but this aborts the
            # process.
            compression = compression or {"parquet": _get_parquet_compression(metadata)}
            yield replace(
                _convert_validated_batch(batch, number_format, next_row, limits),
                compression=compression,
            )
            next_row += batch.num_rows
        if next_row - 1 != metadata.num_rows:
            raise DecodeError(
                f"The Parquet file is damaged: it declares {metadata.num_rows} rows, but has "
                f"{next_row - 1}."
            )


def _open_parquet(source: Any, limits: Limits | None, *, keeps_all: bool) -> pq.ParquetFile:
    open_file = partial(pq.ParquetFile, source, pre_buffer=False, buffer_size=2**20)
    if limits is None:
        return open_file()
    return ParquetSizeEstimator(memoryview(source.getvalue()), limits, keeps_all=keeps_all).open(
        open_file
    )


def _convert_validated_batch(
    batch: pa.RecordBatch, number_format: NumberFormat, first_row: int, limits: Limits | None
) -> Table:
    """Validate `batch` and convert it to a table.

    Its size is checked against `limits` first, because full validation reads every repeated string.
    """
    nbytes = 0
    if limits is not None:
        batch.validate()
        nbytes = estimate_batch_bytes(batch)
        limits.reserve(MemoryCategory.DECODED, nbytes, "The decoded batch")
    batch.validate(full=True)
    return replace(Table.from_arrow(batch, number_format, first_row), nbytes=nbytes)


def _get_parquet_compression(metadata: pq.FileMetaData) -> str | dict[str, str]:
    """Return the `compression` argument for `ParquetWriter`: one name, or one per column."""
    columns = map(metadata.row_group(0).column, range(metadata.num_columns))
    by_column = {
        column.path_in_schema: _PARQUET_COMPRESSION_NAMES.get(
            column.compression, column.compression
        )
        for column in columns
    }
    return by_column if len(set(by_column.values())) != 1 else next(iter(by_column.values()))


class ArrowReader:
    """An incremental IPC reader.

    pyarrow's reader is pull-based, so it receives complete messages.
    """

    def __init__(
        self, number_format: NumberFormat, limits: Limits, *, keeps_all: bool = False
    ) -> None:
        """With `keeps_all`, memory for all batches is reserved before the first is decompressed."""
        self._number_format = number_format
        self._limits = limits
        self._keeps_all = keeps_all
        self._pending = bytearray()
        self._pipe = _MessagePipe()
        self._reader: Any = None
        self._row_count = self._batch_count = self._nbytes = 0
        # The size of each dictionary. A replaced one counts until the next batch is read.
        self._dictionary_bytes: Counter[int] = Counter()
        self._has_ended = self._is_file = self._has_schema = False
        # Polars writes a file's dictionaries after its batches, which are deferred until then.
        self._deferred_batches: deque[arrow.Message] = deque()
        self._deferred_bytes = self._expected_dictionary_count = self._searched_bytes = 0
        self._compression: dict[str, str | None] = {}

    def feed(self, chunk: Buffer, *, is_last: bool = False) -> Iterator[Table]:
        self._pending += b"" if self._has_ended else chunk
        if self._reader is None and self._pending.startswith(_FILE_MAGIC):
            del self._pending[: len(_FILE_MAGIC)]
            self._is_file = True
        with _translate_decode_errors("Arrow data"):
            messages: Iterable[arrow.Message] = self._iter_messages(is_last)
            for message in list(messages) if self._keeps_all else messages:
                self._pipe.chunks.append(memoryview(message.content))
                if self._reader is None:
                    self._reader = pa.ipc.open_stream(self._pipe)
                    _check_decimals(self._reader.schema)
                elif message.kind == arrow.RECORD_BATCH:
                    yield self._convert_batch(self._reader.read_next_batch(), message.compression)
                elif message.kind != arrow.DICTIONARY:
                    raise DecodeError(
                        f"The Arrow data is damaged: unexpected message type {message.kind}."
                    )
            if is_last and (self._pending or self._reader is None):
                raise Truncated("The Arrow data is truncated: it ends within a message.")
            if is_last and self._is_file and not self._has_ended:
                raise Truncated("The Arrow file is truncated: it has no footer.")
            if is_last and not self._batch_count:
                yield Table.from_arrow(self._reader.read_all(), self._number_format)

    def _convert_batch(self, batch: pa.RecordBatch, compression: str | None) -> Table:
        table = _convert_validated_batch(
            batch, self._number_format, self._row_count + 1, self._limits
        )
        self._row_count += batch.num_rows
        self._batch_count += 1
        if compression:
            self._compression = {"arrow": compression}
        return replace(table, compression=self._compression)

    def _iter_messages(self, is_last: bool) -> Iterator[arrow.Message]:
        """Yield the complete messages in stream order, and reserve the memory for each."""
        while message := self._read_next_message(is_last):
            if self._is_file and not self._has_schema:
                arrow_types = _walk_types(pa.ipc.read_schema(pa.py_buffer(message.content)).types)
                self._expected_dictionary_count = sum(map(pa.types.is_dictionary, arrow_types))
            self._has_schema = True
            if message.kind == arrow.RECORD_BATCH and self._is_missing_dictionaries():
                self._deferred_batches.append(message)
                self._deferred_bytes += len(message.content) + _MESSAGE_BYTES
                continue
            yield self._reserve_message_memory(message)
            if not self._is_missing_dictionaries():
                yield from self._release_deferred_batches()
        if is_last:
            yield from self._release_deferred_batches()

    def _is_missing_dictionaries(self) -> bool:
        return len(self._dictionary_bytes) < self._expected_dictionary_count

    def _release_deferred_batches(self) -> Iterator[arrow.Message]:
        while self._deferred_batches:
            yield self._reserve_message_memory(self._deferred_batches.popleft())
        self._deferred_bytes = 0

    def _read_next_message(self, is_last: bool) -> arrow.Message | None:
        """Remove and return the next message, or return None if it is incomplete."""
        pending = self._pending
        if len(pending) < 8:
            return None
        if self._is_file and not self._has_schema and not self._prepare_schema(is_last):
            return None
        if not pending.startswith(_CONTINUATION):
            if self._is_file and not is_last:  # Some writers put no end marker before the footer.
                self._limits.reserve(MemoryCategory.FRAME, len(pending), "An Arrow file's footer")
                return None
            if not self._is_file or _find_footer(pending) != 0:
                raise DecodeError("The Arrow data is damaged, or older than Arrow 0.15.")
            pending[:] = _END_MARKER
        end = 8 + int.from_bytes(pending[4:8], "little")
        self._limits.check_size(MemoryCategory.FRAME, end, "An Arrow message")
        if end == 8:  # A file's footer may follow, and is redundant.
            self._has_ended = True
            self._pending = bytearray()
            return None
        if len(pending) >= end:
            end += arrow.get_body_length(pending)
            self._limits.check_size(MemoryCategory.FRAME, end, "An Arrow batch")
        subject = (
            "An Arrow file whose dictionaries come last"
            if self._deferred_batches
            else "An Arrow batch"
        )
        self._limits.reserve(
            MemoryCategory.FRAME, self._deferred_bytes + min(end, len(pending)), subject
        )
        if len(pending) < end:
            return None
        message = arrow.parse_message(bytes(memoryview(pending)[:end]))
        del pending[:end]
        return message

    def _prepare_schema(self, is_last: bool) -> bool:
        """Make a file's bytes start with a schema message, or return False to wait for more."""
        pending = self._pending
        # DataFusion pads the magic to 64 bytes.
        if pending.startswith(bytes(8)):
            del pending[: (len(pending) - len(pending.lstrip(b"\0"))) // 8 * 8]
        if len(pending) < 8 or not self._add_schema_prefix():
            return False
        head_bytes = 8 + int.from_bytes(pending[4:8], "little")
        if len(pending) < head_bytes or (
            head_bytes > 8 and arrow.get_message_kind(pending) == arrow.SCHEMA
        ):
            return True
        # Arrow JS writes the schema only in the footer.
        self._limits.reserve(
            MemoryCategory.FRAME, len(pending), "An Arrow file whose schema comes last"
        )
        if is_last:
            footer_offset = _find_footer(pending)
            message = arrow.build_schema_message(bytes(pending[footer_offset:-_TRAILER_BYTES]))
            pending[footer_offset:] = _END_MARKER
            pending[:0] = _CONTINUATION + len(message).to_bytes(4, "little") + message
        return is_last

    def _add_schema_prefix(self) -> bool:
        """Add the schema's length prefix, which Polars omits, or return False to wait for more."""
        pending = self._pending
        if not pending.startswith(_CONTINUATION):
            # The schema ends where the next message begins.
            start = self._searched_bytes
            self._searched_bytes = len(pending) // 4 * 4
            is_marker = np.frombuffer(pending[start : self._searched_bytes], np.int32) == -1
            if not is_marker.any():
                self._limits.reserve(MemoryCategory.FRAME, len(pending), "An Arrow message")
                return False
            length = start + 4 * int(is_marker.argmax())
            pending[:0] = _CONTINUATION + length.to_bytes(4, "little")
        return True

    def _reserve_message_memory(self, message: arrow.Message) -> arrow.Message:
        self._nbytes += message.nbytes
        subject = "The Arrow data" if self._keeps_all else "An Arrow batch with its dictionaries"
        self._limits.reserve(MemoryCategory.PARSED, self._nbytes, f"{subject}, once decompressed,")
        if message.kind == arrow.DICTIONARY:
            previous_bytes = self._dictionary_bytes[message.id] if message.is_delta else 0
            self._dictionary_bytes[message.id] = previous_bytes + message.nbytes
        elif not self._keeps_all:
            self._nbytes = self._dictionary_bytes.total()
        return message


def _find_footer(content: bytearray) -> int:
    """Return the offset of the footer in the last bytes of an Arrow file."""
    footer_bytes = int.from_bytes(content[-_TRAILER_BYTES:][:4], "little")
    offset = len(content) - _TRAILER_BYTES - footer_bytes
    if offset < 0 or not content.endswith(b"ARROW1"):
        raise Truncated("The Arrow file is truncated or damaged: it has no footer.")
    return offset


def _walk_types(arrow_types: Iterable[pa.DataType]) -> Iterator[pa.DataType]:
    """Yield `arrow_types` and all types nested in them."""
    for declared_type in arrow_types:
        arrow_type = getattr(declared_type, "storage_type", declared_type)
        yield arrow_type
        if pa.types.is_dictionary(arrow_type):
            yield from _walk_types([arrow_type.value_type])
        elif arrow_type.num_fields:
            yield from _walk_types(
                arrow_type.field(index).type for index in range(arrow_type.num_fields)
            )


def _check_decimals(schema: pa.Schema) -> None:
    """Raise `ValueError` for a decimal scale in `schema` that can crash pyarrow's formatter."""
    for arrow_type in filter(pa.types.is_decimal, _walk_types(schema.types)):
        if abs(arrow_type.scale) > _DECIMAL_DIGITS[arrow_type.byte_width]:
            raise ValueError(f"the scale of {arrow_type} is out of range")


class _MessagePipe(io.RawIOBase):
    """A queue of messages for pyarrow to read. A read never crosses a message boundary."""

    def __init__(self) -> None:
        self.chunks: deque[memoryview] = deque()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if not (self.chunks and size):
            return b""
        first = self.chunks.popleft()
        if size < len(first):
            self.chunks.appendleft(first[size:])
        return first[:size]


def write_tables(
    tables: Iterable[Table], sink: IO[bytes], container: str, metadata: dict[str, str] | None = None
) -> None:
    """Write `tables` to `sink`, with `metadata` added to their schema.

    `container` is "parquet", or "stream" or "file" for Arrow IPC.
    """
    remaining_tables = iter(tables)
    first = next(remaining_tables)
    first_arrow = first.to_arrow()
    original_metadata = first_arrow.schema.metadata or {}
    added_metadata = {key.encode(): value.encode() for key, value in (metadata or {}).items()}
    schema = (
        first_arrow.schema.with_metadata(original_metadata | added_metadata)
        if added_metadata
        else first_arrow.schema
    )
    schema = replace_dictionary_views(schema) if container == "parquet" else schema
    with _translate_encode_errors(container):
        writer = _create_writer(sink, schema, container, first.compression)
    with writer:
        for part in chain([first_arrow], (table.to_arrow() for table in remaining_tables)):
            conformed = part if part.schema.equals(schema) else _cast_to_schema(part, schema)
            with _translate_encode_errors(container):
                writer.write_table(conformed)


def _cast_to_schema(part: pa.Table, schema: pa.Schema) -> pa.Table:
    try:
        return part.cast(schema)
    except (pa.ArrowException, ValueError) as error:
        raise InvalidData(
            "A column's type changes between batches, which this format cannot hold: "
            f"{format_value(str(error))}."
        ) from error


@contextmanager
def _translate_encode_errors(container: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # An error of the sink. pyarrow's errors have no errno.
            raise
        subject = "Parquet" if container == "parquet" else f"An Arrow {container}"
        raise InvalidData(
            f"{subject} cannot hold this table: {format_value(str(error))}. Choose another format."
        ) from error


def _create_writer(
    sink: IO[bytes], schema: pa.Schema, container: str, compression: Mapping[str, Any]
) -> pq.ParquetWriter | pa.ipc.RecordBatchWriter:
    if container == "parquet":
        return pq.ParquetWriter(sink, schema, compression=compression.get("parquet", "SNAPPY"))
    options = pa.ipc.IpcWriteOptions(compression=compression.get("arrow"), use_threads=False)
    new_writer = pa.ipc.new_file if container == "file" else pa.ipc.new_stream
    return new_writer(sink, schema, options=options)
