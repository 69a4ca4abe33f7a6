"""Parses the footer and page headers of a Parquet file, and the string lengths in its pages.

The footer and the headers use Thrift's compact protocol.
"""

import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    import pyarrow.parquet as pq

# Field values, keyed by field id and type.
type Struct = dict[tuple[int, int], Any]

FLAG, _FALSE, _BYTE, _I16, I32, I64, _DOUBLE, _BINARY, LIST, _SET, _MAP, STRUCT = range(1, 13)
_MAX_DEPTH = 32
# pyarrow's allocation per list item. The largest struct is that of a column chunk.
_STRUCT_BYTES, _ITEM_BYTES = 768, 32


class ThriftReader:
    """Reads Thrift's compact protocol. Malformed input raises `ValueError` or `IndexError`."""

    def __init__(
        self, content: memoryview, offset: int, on_allocate: Callable[[int], None]
    ) -> None:
        """`on_allocate` receives pyarrow's allocation size for each list, before it is read."""
        self._content = content
        self.offset = offset
        self._on_allocate = on_allocate

    def read_varint(self) -> int:
        if (number := self._content[self.offset]) < 128:
            self.offset += 1
            return number
        number = 0
        for shift in range(0, 70, 7):
            byte = self._content[self.offset]
            self.offset += 1
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("a varint exceeds 10 bytes")

    def read_zigzag(self) -> int:
        number = self.read_varint()
        return (number >> 1) ^ -(number & 1)

    def read_bytes(self, length: int) -> memoryview:
        self.offset += length
        if self.offset > len(self._content):
            raise ValueError("unexpected end of data")
        return self._content[self.offset - length : self.offset]

    def read_struct(self, depth: int = 0) -> Struct:
        """Return a struct's fields.

        Strings, bytes and floats are skipped, and have the value None.
        """
        if depth > _MAX_DEPTH:
            raise ValueError(f"structs are nested more than {_MAX_DEPTH} deep")
        fields: Struct = {}
        field_id = 0
        while field_type := (byte := self._content[self.offset]) & 15:
            self.offset += 1
            field_id = field_id + (byte >> 4) if byte >> 4 else self.read_zigzag()
            # pyarrow would merge or wrap these fields, and read sizes that differ from the
            # estimate.
            if not 0 < field_id < 2**15 or (
                field_type == STRUCT and (field_id, field_type) in fields
            ):
                raise ValueError(f"field id {field_id} is repeated or out of range")
            if field_type <= _FALSE:
                fields[field_id, FLAG] = field_type == FLAG
            else:
                fields[field_id, field_type] = self._read_value(field_type, depth)
        self.offset += 1
        return fields

    def _read_value(self, field_type: int, depth: int) -> Any:
        if _I16 <= field_type <= I64:
            if abs(number := self.read_zigzag()) > 2**31 and field_type != I64:
                raise ValueError(f"the integer {number} exceeds 32 bits")
            return number
        if field_type == STRUCT:
            return self.read_struct(depth + 1)
        if field_type in (LIST, _SET) and depth <= _MAX_DEPTH:
            count, item_type = divmod(self.read_bytes(1)[0], 16)
            count = self.read_varint() if count == 15 else count
            self._on_allocate(count * (_STRUCT_BYTES if item_type == STRUCT else _ITEM_BYTES))
            return [self._read_value(item_type, depth + 1) for _ in range(count)]
        if field_type == _BINARY:
            self.read_bytes(self.read_varint())
        elif field_type in (FLAG, _FALSE, _BYTE, _DOUBLE):
            self.read_bytes(8 if field_type == _DOUBLE else 1)
        else:
            raise ValueError(f"unsupported field type {field_type}")
        return None


_DATA, DICTIONARY, _DATA_V2 = 0, 2, 3
# By page type: the field id of its header, and the id of the encoding field in that header.
_HEADERS = {_DATA: (5, 2), DICTIONARY: (7, 2), _DATA_V2: (8, 4)}
_RLE, _DELTA_BYTE_ARRAY, _DICTIONARY_ENCODINGS = 3, 7, (2, 8)
# pyarrow reads this many bytes past a column's end, for compatibility with an old writer.
_PADDING = 100
_CODECS = {0: "none", 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}
_MAX_MINIBLOCK_VALUES = 2**16


class Page(NamedTuple):
    """A page as described by its header, which is what pyarrow uses."""

    kind: int
    value_count: int
    encoding: int
    uncompressed_length: int
    header: Struct
    content: memoryview

    @property
    def nbytes(self) -> int:
        return max(self.uncompressed_length, len(self.content))

    @property
    def is_dictionary_encoded(self) -> bool:
        """Whether its values are dictionary indices."""
        return self.kind != DICTIONARY and self.encoding in _DICTIONARY_ENCODINGS

    @property
    def is_delta_encoded(self) -> bool:
        """Whether each string shares a prefix with the previous one."""
        return self.encoding == _DELTA_BYTE_ARRAY


class ColumnChunk(NamedTuple):
    """One column in one row group, as the footer describes it."""

    row_group: int
    column_index: int
    row_count: int
    value_count: int
    compression: str
    start: int
    length: int


def read_column_chunks(
    content: memoryview, on_allocate: Callable[[int], None]
) -> list[ColumnChunk]:
    """Return the column chunks of `content`. pyarrow's `column` aborts on a damaged chunk."""
    start = len(content) - 8 - get_footer_length(content)
    if bytes(content[-4:]) != b"PAR1" or start < 0:
        raise ValueError("it does not end with a plain footer")
    footer = ThriftReader(content, start, on_allocate).read_struct()
    try:
        return [
            _parse_column_chunk(number, column_index, group[3, I64], column[3, STRUCT])
            for number, group in enumerate(footer[4, LIST])
            for column_index, column in enumerate(group[1, LIST])
        ]
    except (KeyError, TypeError) as error:
        raise ValueError("its footer does not describe each column") from error


def get_footer_length(content: memoryview) -> int:
    return int.from_bytes(content[-8:-4], "little")


def _parse_column_chunk(
    row_group: int, column_index: int, row_count: int, fields: Struct
) -> ColumnChunk:
    start = fields[9, I64]
    dictionary = fields.get((11, I64), 0)
    start = dictionary if 0 < dictionary < start else start
    codec = _CODECS.get(fields[4, I32], "unknown")
    return ColumnChunk(
        row_group, column_index, row_count, fields[5, I64], codec, start, fields[7, I64]
    )


def iter_pages(
    content: memoryview, chunk: ColumnChunk, on_allocate: Callable[[int], None]
) -> Iterator[Page]:
    reader = ThriftReader(content, chunk.start, on_allocate)
    remaining_values = chunk.value_count
    end = chunk.start + chunk.length + _PADDING
    while remaining_values > 0 and 0 <= reader.offset < end:
        fields = reader.read_struct()
        kind, nbytes, stored_bytes = (fields.get((number, I32), -1) for number in (1, 2, 3))
        header_field, encoding_field = _HEADERS.get(kind, (0, 0))
        header = fields.get((header_field, STRUCT), {})
        value_count = header.get((1, I32), 0)
        if min(nbytes, stored_bytes, value_count) < 0:
            raise ValueError("a page size is missing or negative")
        remaining_values -= 0 if kind == DICTIONARY else value_count
        yield Page(
            kind,
            value_count,
            header.get((encoding_field, I32), 0),
            nbytes,
            header,
            reader.read_bytes(stored_bytes),
        )


def get_max_entry_length(page: Page, compression: str) -> int:
    """Return the length of the longest string in a dictionary `page`."""
    content = _decompress(page.content, page.uncompressed_length, compression)
    offset = 0
    longest = 0
    for _ in range(page.value_count):
        [length] = struct.unpack_from("<I", content, offset)
        offset = offset + 4 + length
        longest = max(longest, length)
    return min(longest, page.nbytes)


def count_prefix_bytes(page: Page, compression: str, column: pq.ColumnChunkMetaData) -> int:
    """Return the total length of the shared prefixes in a delta-encoded `page`."""
    reader = ThriftReader(_read_page_values(page, compression, column), 0, lambda _: None)
    block_size = reader.read_varint()
    miniblock_count = reader.read_varint()
    remaining_values = reader.read_varint()
    previous_length = reader.read_zigzag()
    miniblock_size = block_size // max(1, miniblock_count)
    if not (
        miniblock_count and 0 < miniblock_size <= _MAX_MINIBLOCK_VALUES and miniblock_size % 32 == 0
    ):
        raise ValueError(f"invalid miniblock size {miniblock_size}")
    total = max(0, previous_length)
    remaining_values = min(remaining_values, page.value_count) - 1
    while remaining_values > 0:
        min_delta = np.int32(reader.read_zigzag())
        for width in reader.read_bytes(miniblock_count)[: -(-remaining_values // miniblock_size)]:
            bits = np.unpackbits(
                np.asarray(reader.read_bytes(miniblock_size * width // 8)), bitorder="little"
            )
            deltas = (
                bits.reshape(miniblock_size, width)[:remaining_values] @ (1 << np.arange(width))
                + min_delta
            )
            lengths = (previous_length + deltas.cumsum()).astype(np.int32)
            total = total + int(np.maximum(lengths, 0).sum())
            previous_length = int(lengths[-1])
            remaining_values -= miniblock_size
    return total


def _read_page_values(page: Page, compression: str, column: pq.ColumnChunkMetaData) -> memoryview:
    """Return the decompressed values of a data `page`, without its level data."""
    header, nbytes = page.header, page.uncompressed_length
    if page.kind == _DATA_V2:
        levels = header.get((5, I32), 0) + header.get((6, I32), 0)
        used = compression if header.get((7, FLAG), True) else "none"
        return _decompress(page.content[levels:], nbytes - levels, used)
    content = _decompress(page.content, nbytes, compression)
    for depth, field in ((column.max_repetition_level, 4), (column.max_definition_level, 3)):
        if depth and header.get((field, I32)) != _RLE:
            raise ValueError("the levels are not RLE-encoded")
        content = content[4 + struct.unpack_from("<I", content)[0] :] if depth else content
    return content


def _decompress(content: memoryview, nbytes: int, compression: str) -> memoryview:
    if compression == "none":
        return content
    return memoryview(pa.decompress(content, nbytes, compression, asbytes=True))
