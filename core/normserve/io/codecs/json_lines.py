"""JSON Lines (https://jsonlines.org), in which each line is one record or one row."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from normserve.data.dtypes import DType
from normserve.data.layout import Ints
from normserve.data.python_values import UnusedColumnFinder
from normserve.data.tables.records import NumericFieldSelector
from normserve.data.tensor import Batch, Tensor
from normserve.errors import DecodeError, InvalidTensor
from normserve.io.codecs.base import Codec, TensorStream
from normserve.io.codecs.json import encode_records_json
from normserve.io.codecs.json_text import encode_array_json, estimate_nested_size, read_json
from normserve.io.codecs.records import RecordBody
from normserve.io.codecs.tensor_maps import parse_batch
from normserve.limits import Limits, MemoryCategory
from normserve.spec.columns import Columns
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value, prefix_errors

# A stream is parsed in blocks of this size. Its Python objects take up to 100 times as much.
_BLOCK_BYTES = 2**20
# No JSON document matches: it would have a comma between the brackets.
_TWO_VALUES = re.compile(rb"[\s\xef\xbb\xbf\xff\xfe]*+[\[{][^\n]*[\]}][ \t\r]*+\n\s*+[\[{]")
# Detection needs the complete first line, and the start of the second.
FIRST_LINE_BYTES = 2**20


class JsonLinesCodec(Codec):
    """Decodes each line as an item of a JSON array.

    As a tensor, records are their numeric fields.
    """

    name = "jsonl"
    media_types = (
        "application/x-ndjson",
        "application/ndjson",
        "application/jsonl",
        "application/jsonlines",
        "application/x-jsonlines",
    )
    relative_cost = 100
    supports_streaming = True

    def __init__(self, *, writes_rows: bool = False) -> None:
        """With `writes_rows`, a tensor is written as arrays even if it has column names."""
        self._writes_rows = writes_rows

    def matches_signature(self, prefix: bytes) -> bool:
        # Without its zero bytes, UTF-16 matches as ASCII does.
        return b"\n" in prefix and bool(_TWO_VALUES.match(prefix.replace(b"\0", b"")))

    def read_body(
        self, body: Buffer, limits: Limits, find_unused: UnusedColumnFinder | None = None
    ) -> tuple[Batch | RecordBody, Codec]:
        content = JsonLinesReader(limits, find_unused).read_all(body)
        return content, get_reply_codec(content)

    def decode(self, body: Buffer, limits: Limits) -> tuple[Batch, Codec]:
        content, reply_codec = self.read_body(body, limits)
        if isinstance(content, RecordBody):
            return NumericFieldSelector().extract_tensor(content.rows), reply_codec
        return content, reply_codec

    def encode(self, batch: Batch) -> list[Buffer]:
        if (
            not isinstance(batch, Tensor)
            or batch.mask is not None
            or batch.context is not None
            or batch.groups is not None
        ):
            raise InvalidTensor(
                f"{self.name} holds the rows of one tensor, without members, groups, a mask or a "
                "context. Use msgpack or JSON."
            )
        if not batch.data.size:
            return []
        rows = np.atleast_2d(batch.data)
        columns = batch.columns
        if self._writes_rows or columns is None or rows.shape[1:] != (len(columns),):
            return [b"".join(encode_array_json(row) + b"\n" for row in rows)]
        if rows.dtype.kind == "c":
            raise InvalidTensor(f"A {self.name} record holds no complex numbers. Use JSON.")
        records = [dict(zip(columns, row, strict=True)) for row in rows.tolist()]
        return self.write_records(RecordBody(records, "list", transformed=Tensor(rows, columns)))

    def write_records(self, records: RecordBody) -> list[Buffer]:
        return [encode_records_json(records, as_lines=True)]

    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int:
        # A record repeats the column names, and a dict is larger than a list.
        return estimate_nested_size(shape) * (1 if self._writes_rows else 3)

    def create_stream(
        self, limits: Limits, selected_columns: Columns | None = None, by: Columns | None = None
    ) -> TensorStream:
        return _JsonLinesStream(self, limits, selected_columns, by)


def get_reply_codec(content: Batch | RecordBody) -> JsonLinesCodec:
    """Return the codec that writes a result in the form of `content`: records or rows."""
    return JsonLinesCodec(writes_rows=not isinstance(content, RecordBody))


class JsonLinesReader:
    """Splits a byte stream into blocks of complete lines, and parses each block."""

    def __init__(self, limits: Limits, find_unused: UnusedColumnFinder | None = None) -> None:
        self._limits = limits
        self._find_unused = find_unused
        self._block_bytes = min(_BLOCK_BYTES, limits.max_body_bytes)
        self._undecoded = bytearray()
        self._decoder: codecs.IncrementalDecoder | None = None
        self._partial_line = bytearray()
        self._line_count = 0
        # dict or list, as the first line decides.
        self._value_type: type | None = None

    def read_all(self, body: Buffer) -> Batch | RecordBody:
        """Parse a complete body as one block."""
        content = self._parse_block(self._decode_text(body, is_last=True))
        return Tensor(np.empty(0)) if content is None else content

    def feed(self, chunk: Buffer, *, is_last: bool = False) -> Iterator[Batch | RecordBody]:
        """Yield the content of each block that `chunk` completes."""
        self._undecoded += chunk
        while len(self._undecoded) >= self._block_bytes or is_last:
            block = self._undecoded[: self._block_bytes]
            del self._undecoded[: self._block_bytes]
            is_final = is_last and not self._undecoded
            lines = self._take_complete_lines(self._decode_text(block, is_last=is_final), is_final)
            if (content := self._parse_block(lines)) is not None:
                yield content
            if is_final:
                return

    def _take_complete_lines(self, text: bytes, is_final: bool) -> bytes:
        """Return the lines that `text` completes, and buffer the partial line at its end."""
        end = len(text) if is_final else text.rfind(b"\n") + 1
        line_bytes = len(self._partial_line) + len(text.partition(b"\n")[0])
        self._limits.reserve(MemoryCategory.FRAME, line_bytes, f"Line {self._line_count + 1}")
        if not end and not is_final:
            self._partial_line += text
            return b""
        lines = bytes(self._partial_line) + text[:end]
        self._partial_line = bytearray(text[end:])
        return lines

    def _decode_text(self, block: Buffer, *, is_last: bool) -> bytes:
        """Return `block` as UTF-8 without a byte order mark."""
        if self._decoder is None:
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(bytes(block[:4])))()
        try:
            return self._decoder.decode(block, is_last).encode()
        except UnicodeDecodeError as error:
            line_number = self._line_count + error.object.count(b"\n", 0, error.start) + 1
            raise DecodeError(
                f"Cannot decode line {line_number} as {error.encoding}. Convert the text to UTF-8."
            ) from error

    def _parse_block(self, text: bytes) -> Batch | RecordBody | None:
        """Return the records or rows of complete lines, or None if all lines are blank."""
        first_line_number = self._line_count + 1
        self._line_count += text.count(b"\n")
        # Each line costs an object before `read_json` can estimate the rest.
        self._limits.reserve(
            MemoryCategory.PARSED, 64 * text.count(b"\n"), "Parsing this many lines"
        )
        lines = text.split(b"\n")
        value_lines = list(filter(bytes.strip, lines))
        if not value_lines:
            return None
        # One call on a JSON array is several times faster than one call for each line.
        document = b"[%b]" % b",\n".join(value_lines)
        values = []
        with suppress(DecodeError):
            values = read_json(document, self._limits)
        value_types = set(map(type, values)) | {self._value_type} - {None}
        if len(values) != len(value_lines) or value_types not in ({dict}, {list}):
            values = self._parse_lines_separately(lines, first_line_number)
        self._value_type = type(values[0])
        if self._value_type is dict:
            return RecordBody(values, "list", document)
        is_first = first_line_number == 1
        with nullcontext() if is_first else prefix_errors(f"From line {first_line_number} on"):
            return parse_batch(values, self._limits, self._find_unused)

    def _parse_lines_separately(self, lines: list[bytes], first_line_number: int) -> list[Any]:
        """Parse the lines separately, so that an error names the invalid line."""
        values = []
        for line_number, line in enumerate(lines, first_line_number):
            if not line.strip():
                continue
            with prefix_errors(f"In line {line_number} of the JSON Lines"):
                value = read_json(line, self._limits)
                self._value_type = self._value_type or type(value)
                if type(value) is not self._value_type or not isinstance(value, dict | list):
                    raise InvalidTensor(
                        "Expected an object in every line, or an array in every line, but got "
                        f"{format_value(value)}."
                    )
            values.append(value)
        return values


class _JsonLinesStream(TensorStream):
    """Yields a batch for each block of lines. The size limit holds for each line."""

    def __init__(
        self, codec: Codec, limits: Limits, selected_columns: Columns | None, by: Columns | None
    ) -> None:
        super().__init__(codec, limits, selected_columns, by)
        self._reader = JsonLinesReader(limits)

    def feed(self, chunk: Buffer) -> Iterator[Batch]:
        return map(self._to_numeric_batch, self._reader.feed(chunk))

    def finish(self) -> Iterator[Batch]:
        return map(self._to_numeric_batch, self._reader.feed(b"", is_last=True))
