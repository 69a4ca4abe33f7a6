"""Parses untrusted MessagePack.

The msgpack package copies every `bin`, allocates arrays at their declared size, and bounds each
container but not their total. That is safe only for a short body. `MsgpackReader` returns `bin`
values as views of the input, and counts every item against one budget.
"""

import struct
from itertools import chain
from typing import Any, NoReturn

import msgpack

from normserve.errors import DecodeError, LimitExceeded, Truncated
from normserve.io.codecs.records import ENVELOPE_KEYS
from normserve.limits import Limits
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value

_SCALAR, _STR, _BIN, _EXT, _ARRAY, _MAP = "scalar", "str", "bin", "ext", "array", "map"


def _build_sized_tags(tag_type: str, struct_formats: str) -> list[tuple[str, Any, struct.Struct]]:
    return [(tag_type, None, struct.Struct(f">{code}")) for code in struct_formats]


# By tag byte: the type, and either its value or length, or the format of the field that holds it.
_TAGS: list[tuple[str | None, Any, struct.Struct | None]] = [
    *((_SCALAR, number, None) for number in range(128)),
    *(
        (tag_type, n, None)
        for tag_type, tag_count in ((_MAP, 16), (_ARRAY, 16), (_STR, 32))
        for n in range(tag_count)
    ),
    *((_SCALAR, None, None), (None, 0, None), (_SCALAR, False, None), (_SCALAR, True, None)),
    *(*_build_sized_tags(_BIN, "BHI"), *_build_sized_tags(_EXT, "BHI")),
    *(*_build_sized_tags(_SCALAR, "fdBHIQbhiq"), *((_EXT, 2**power, None) for power in range(5))),
    *(
        *_build_sized_tags(_STR, "BHI"),
        *_build_sized_tags(_ARRAY, "HI"),
        *_build_sized_tags(_MAP, "HI"),
    ),
    *((_SCALAR, number, None) for number in range(-32, 0)),
]
# An empty map takes one byte here and 64 in Python, so containers cost more of the budget.
_CONTAINER_COST = 4
# Reading one item takes as long as copying this many bytes.
_ITEM_WORK = 1000
# The msgpack package is ten times as fast, and is used up to these sizes: a body whose `bin` values
# it would copy, a body of many small items, and the item count of one container.
_SHORT_TENSOR_BYTES, _SHORT_LIST_BYTES, _SHORT_LENGTH = 2**16, 2**20, 1024
_MAX_TENSOR_KEYS = 15
_PACKED_ENVELOPE_KEYS = tuple(map(msgpack.packb, ENVELOPE_KEYS))
_CONTAINERS = frozenset((list, dict))


def has_many_items(body: Buffer) -> bool:
    """Return whether `body` is a list, `instances` or a large map, and not a binary tensor."""
    tag_type, length, trailing_field = _TAGS[body[0] if body else 0]
    # The tag is not enough, because the encoder may give a short map a long tag for alignment.
    start = 1 + trailing_field.size if trailing_field else 1
    length = int.from_bytes(body[1:start]) if trailing_field else length
    has_instances = bytes(body[start : start + 16]).startswith(_PACKED_ENVELOPE_KEYS)
    return tag_type is not _MAP or length > _MAX_TENSOR_KEYS or has_instances


def read_msgpack(body: Buffer, limits: Limits) -> tuple[Any, MsgpackReader | None]:
    """Return the value in `body` and the reader, which is None if the msgpack package parsed it.

    `bin` values may be copied only if `body` is `bytes`. Otherwise they are views of it.
    """
    size = len(body)
    is_short = size <= _SHORT_TENSOR_BYTES or (size <= _SHORT_LIST_BYTES and has_many_items(body))
    if is_short and size <= limits.max_features and type(body) is bytes:
        try:
            return _unpack_plain(body), None
        except ValueError, TypeError:
            pass  # MsgpackReader accepts it, or raises a specific error.
    reader = MsgpackReader(body, limits, allow_extensions=True)
    return reader.read_all(), reader


def check_nesting(value: Any, limits: Limits) -> None:
    """Apply `limits.max_nesting` to a `value` that the msgpack package parsed."""
    level = [value] if type(value) in _CONTAINERS else []
    depth = 1
    while level:
        limits.check_nesting(depth)
        items = [
            *chain.from_iterable(item.values() if type(item) is dict else item for item in level)
        ]
        is_flat = _CONTAINERS.isdisjoint(map(type, items))
        level = [] if is_flat else [item for item in items if type(item) in _CONTAINERS]
        depth += 1


def _build_plain_map(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    "".join(entries)  # A TypeError, unless all keys are text.
    if len(entries) < len(pairs):
        raise ValueError
    return entries


def _unpack_plain(body: bytes) -> Any:
    return msgpack.unpackb(
        body,
        object_pairs_hook=_build_plain_map,
        ext_hook=_reject_extension,
        max_ext_len=0,
        max_array_len=_SHORT_LENGTH,
        max_map_len=_SHORT_LENGTH,
    )


def _reject_extension(*_: object) -> NoReturn:
    raise ValueError


class MsgpackReader:
    """Reads successive values from `buffer`.

    Map keys are returned as str, even if they are `bin`.
    """

    def __init__(self, buffer: Buffer, limits: Limits, *, allow_extensions: bool = False) -> None:
        self._allow_extensions = allow_extensions
        self._buffer = memoryview(buffer)
        self._limits = limits
        # Enough for a name and four parameters for each feature.
        self._budget = self._total_budget = 5 * limits.max_features + 1024
        self.position = 0
        self.had_bin_key = False
        # The error for the first extension type, which the caller raises if the value is not
        # records.
        self.extension_error: DecodeError | None = None

    @property
    def remaining(self) -> int:
        return len(self._buffer) - self.position

    def read(self) -> Any:
        """Read the next value."""
        self._budget = self._total_budget
        return self._read_values(1, 0)[0]

    def read_all(self) -> Any:
        """Read the one value that fills the rest of the buffer."""
        value = self.read()
        if self.remaining:
            raise DecodeError(
                f"There are {self.remaining} surplus bytes after the msgpack value, which ends at "
                f"byte {self.position}."
            )
        return value

    def _build_truncated_error(self, end: int) -> Truncated:
        return Truncated(
            f"The msgpack data is truncated: it needs at least {end} bytes, "
            f"but has {len(self._buffer)}.",
            needed=end,
        )

    def _read_values(self, count: int, depth: int) -> list[Any]:
        """Read `count` values in one loop, because a call per value would dominate the time."""
        buffer = self._buffer
        offset = self.position
        size = len(self._buffer)
        values: list[Any] = []
        for _ in range(count):
            if offset >= size:
                raise self._build_truncated_error(offset + 1)
            tag_type, length, trailing_field = _TAGS[buffer[offset]]
            offset += 1
            if trailing_field:
                if offset + trailing_field.size > size:
                    raise self._build_truncated_error(offset + trailing_field.size)
                [length] = trailing_field.unpack_from(buffer, offset)
                offset += trailing_field.size
            if tag_type is _SCALAR:
                values.append(length)
            elif tag_type is _STR or tag_type is _BIN:
                if (offset := offset + length) > size:
                    raise self._build_truncated_error(offset)
                raw = buffer[offset - length : offset]
                values.append(raw if tag_type is _BIN else _decode_utf8(raw))
            else:
                self.position = offset
                is_container = tag_type is _ARRAY or tag_type is _MAP
                values.append(
                    self._read_container(tag_type, length, depth + 1)
                    if is_container
                    else self._read_extension(tag_type, length)
                )
                offset = self.position
        self.position = offset
        return values

    def _read_extension(self, tag_type: str | None, length: int) -> Any:
        """Read an extension type like the msgpack package, so that it can be re-encoded."""
        start = self.position
        end = self.position + 1 + length
        error = DecodeError(
            f"The tag before byte {start} is an extension type, or is not msgpack. Outside of "
            "records, only plain maps, arrays, numbers, str and bin are read."
        )
        if tag_type is None or not self._allow_extensions:
            raise error
        if end > len(self._buffer):
            raise self._build_truncated_error(end)
        self.position = end
        self.extension_error = self.extension_error or error
        code = self._buffer[start]
        data = bytes(self._buffer[start + 1 : end])
        try:
            return (
                msgpack.Timestamp.from_bytes(data) if code == 255 else msgpack.ExtType(code, data)
            )
        except ValueError:
            raise error from None

    def _read_container(
        self, tag_type: str | None, length: int, depth: int
    ) -> list[Any] | dict[str, Any]:
        self._limits.check_nesting(depth)
        count = 2 * length if tag_type is _MAP else length
        self._budget -= count + _CONTAINER_COST
        if self._budget < 0:
            raise LimitExceeded(
                "The msgpack data has too many separate items for max_features. "
                "Send a tensor's data as one bin value."
            )
        if (spent := self._total_budget - self._budget) > _SHORT_LENGTH:
            self._limits.announce_work(spent * _ITEM_WORK, holds_gil=True)
        items = self._read_values(count, depth)
        if tag_type is not _MAP:
            return items
        entries: dict[str, Any] = {}
        for index in range(0, count, 2):
            if type(key := items[index]) is not str:
                key = self._decode_bin_key(key)
            if key in entries:
                raise DecodeError(f"The key {format_value(key)} occurs twice in one map.")
            entries[key] = items[index + 1]
        return entries

    def _decode_bin_key(self, key: object) -> str:
        if not isinstance(key, memoryview):
            raise DecodeError(f"Map keys must be text, but got {format_value(key)}.")
        self.had_bin_key = True
        return _decode_utf8(key)


def _decode_utf8(raw: memoryview) -> str:
    try:
        return str(raw, "utf-8")
    except UnicodeDecodeError as error:
        raise DecodeError(
            f"The str {format_value(raw)} is not UTF-8. Pack raw bytes as bin."
        ) from error
