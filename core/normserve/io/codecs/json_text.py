"""Parses untrusted JSON within the limits, and writes JSON.

msgspec is ten times as fast on numbers, but the standard library is the reference. It parses what
msgspec rejects (an unquoted NaN), supplies the error messages, and is the fallback if msgspec is
not installed.
"""

import json
import math
import re
from collections import Counter
from typing import Any

import numpy as np

from normserve.data.dtypes import FLOAT64, Array
from normserve.data.layout import Ints
from normserve.data.python_values import to_nested
from normserve.errors import DecodeError, InvalidTensor, NormserveError
from normserve.limits import Limits, MemoryCategory
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value

try:
    import msgspec

    # Its EncodeError is not a ValueError.
    MSGSPEC_ERRORS: tuple[type[Exception], ...] = (ValueError, msgspec.MsgspecError)
    msgspec_json: Any = msgspec.json
except ImportError:
    MSGSPEC_ERRORS, msgspec_json = (), None

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[{,:"))
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
# A body whose worst-case parsed size is at most this needs no size estimate.
_MAX_UNCHECKED_BYTES = 2**20
# Python's memory use for a number in a list, for a list and for a dict.
_NUMBER_BYTES, _LIST_BYTES, _DICT_BYTES = 40, 72, 200
_JSON_LINES_HINT = (
    " Another JSON value follows the first. If this is data in JSON Lines, put each value on one "
    "line, and name the file *.jsonl or send it as application/x-ndjson (with curl, use "
    "--data-binary)."
)


def write_json(value: object) -> bytes:
    """Encode `value`, which must have no NaN or infinity, as compact ASCII."""
    return _ENCODER.encode(value).encode()


def encode_array_json(array: Array) -> bytes:
    """Encode `array` as nested lists, with null for NaN and strings for infinities."""
    if msgspec_json is None:
        return write_json(to_nested(array))
    # msgspec also writes null for an infinity, so any null requires the slow path.
    text: bytes = b"null" if array.dtype.kind == "c" else msgspec_json.encode(array.tolist())
    return bytes(msgspec_json.encode(to_nested(array))) if b"n" in text else text


def estimate_nested_size(shape: Ints) -> int:
    """Estimate the bytes of an array of `shape` as nested lists plus their JSON text."""
    list_count, element_count = 0, 1
    for length in shape:  # Even an empty tensor, of shape (n, 0), needs a list for each row.
        list_count += element_count
        element_count = element_count * length
    return 2 * _NUMBER_BYTES * element_count + _LIST_BYTES * list_count


def try_read_rows(body: Buffer, limits: Limits) -> Array | None:
    """Parse a short `body` of numbers, or of rows of numbers, as float64. Otherwise return None.

    The typed decoder checks each number as it parses, which halves the time for a few rows.
    """
    is_small = _LIST_BYTES * len(body) <= min(_MAX_UNCHECKED_BYTES, limits.max_result_bytes)
    if _ROWS_DECODER is None or not is_small or body[:1] != b"[":
        return None
    try:
        rows = np.array(_ROWS_DECODER.decode(body), FLOAT64)
    except MSGSPEC_ERRORS:
        return None
    limits.check_rank(rows.shape)
    return rows


def read_json(body: Buffer, limits: Limits) -> Any:
    """Parse `body` in any Unicode encoding, after checking its depth and size against `limits`."""
    is_utf8 = json.detect_encoding(bytes(body[:4])) == "utf-8"
    text = bytes(body) if is_utf8 else decode_text(body).encode()
    punctuation = text.translate(None, _NOT_PUNCTUATION)
    list_count = punctuation.count(b"[")
    dict_count = punctuation.count(b"{")
    colon_count = punctuation.count(b":")
    if list_count + dict_count > limits.max_nesting:
        limits.check_nesting(_measure_depth(text))
    comma_count = len(punctuation) - list_count - dict_count - colon_count
    parsed_bytes = _NUMBER_BYTES * comma_count + _LIST_BYTES * list_count + _DICT_BYTES * dict_count
    limits.reserve(
        MemoryCategory.PARSED, parsed_bytes, "Parsing this much JSON (msgpack needs far less)"
    )
    if msgspec_json is not None:
        try:
            value = msgspec_json.decode(text)
        except MSGSPEC_ERRORS:
            pass
        else:
            if not dict_count or _has_unique_keys(value, text, colon_count):
                return value
    try:
        return _DECODER.decode(decode_text(body))
    except NormserveError:
        raise
    except ValueError as error:
        hint = _JSON_LINES_HINT if _is_json_lines(error) else ""
        raise DecodeError(f"Not valid JSON: {error}.{hint}") from error


def _is_json_lines(error: ValueError) -> bool:
    """Return whether `error` was caused by a second object or array after the first."""
    if not isinstance(error, json.JSONDecodeError) or error.msg != "Extra data":
        return False
    return error.doc[error.pos] in "{["


def read_verbatim(body: Buffer) -> Any:
    """Parse a validated `body`, with each float as `msgspec.Raw` to preserve its text."""
    return msgspec_json.Decoder(float_hook=msgspec.Raw).decode(body)


def _has_unique_keys(value: Any, text: bytes, colon_count: int) -> bool:
    """Return whether `text` has no duplicate key, of which msgspec would silently keep the last.

    Each key has one colon. Any other colon is within a string, and is preserved by re-encoding.
    """
    maps = value if isinstance(value, list) else [value]
    if set(map(type, maps)) == {dict} and sum(map(len, maps)) == colon_count:
        return True
    return b"\\u003" not in text and msgspec_json.encode(value).count(b":") == colon_count


def decode_text(body: Buffer) -> str:
    """Decode `body` from any Unicode encoding, with or without a byte order mark."""
    encoding = json.detect_encoding(bytes(body[:4]))
    try:
        return str(body, encoding)
    except UnicodeDecodeError as error:
        raise DecodeError(
            f"Cannot decode byte {error.start} as {encoding}. Save the text as UTF-8."
        ) from error


def _measure_depth(text: bytes) -> int:
    brackets = _STRING.sub(b"", text).translate(_DEPTH_CHANGE, _NOT_BRACKETS)
    depth = max_depth = 0
    for start in range(0, len(brackets), 2**16):
        depths = depth + np.frombuffer(brackets[start : start + 2**16], np.int8).cumsum()
        depth = int(depths[-1])
        max_depth = max(max_depth, int(depths.max()))
    return max_depth


def _build_unique_dict(pairs: list[tuple[str, object]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DecodeError(f"The key {format_value(repeated)} occurs twice in one object.")
    return entries


def _parse_finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise InvalidTensor(
            f'{format_value(text)} is too large for float64. Write infinity as "Infinity".'
        )
    return number


_ROWS_DECODER = msgspec_json.Decoder(list[float | list[float]]) if msgspec_json else None
_DECODER = json.JSONDecoder(object_pairs_hook=_build_unique_dict, parse_float=_parse_finite_float)
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
