"""The native body of normalizers and summaries. See docs/format.md.

It consists of a format number, a msgpack map, and a SHA-256 of both.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import msgpack

from normserve.data.dtypes import Array, get_dtype_name
from normserve.errors import DamagedBlob, DecodeError, InvalidInput, Truncated, UnsupportedFormat
from normserve.io.codecs.jvm.stream import DataInputReader, encode_int32
from normserve.io.codecs.msgpack_reader import MsgpackReader
from normserve.io.codecs.tensor_maps import parse_array
from normserve.kinds.groups.grouped import Grouped
from normserve.kinds.registry import load_kinds
from normserve.limits import LOCAL_LIMITS, Limits
from normserve.normalizer import Normalizer
from normserve.serializer.container import CUSTOM, Strategy, encode_header
from normserve.serializer.documents import (
    Document,
    decode_normalizer,
    decode_summary,
    encode_normalizer,
    encode_summary,
)
from normserve.stats.summary import Summary
from normserve.utils.files import Buffer
from normserve.utils.messages import check_type

FORMAT = 1
_CHECKSUM_BYTES = 32


class NativeStrategy(Strategy):
    """Stores any registered kind, with its summary and warnings."""

    name = "normserve.Native"

    def supports(self, normalizer: Normalizer) -> bool:
        kind = normalizer.plain_kind if isinstance(normalizer, Grouped) else type(normalizer)
        return load_kinds().get(normalizer.kind) is kind

    def write(self, normalizer: Normalizer) -> bytes:
        return pack_document(encode_normalizer(normalizer))

    def read(self, body: memoryview, limits: Limits) -> Normalizer:
        return unpack_document(body, limits, decode_normalizer)


def pack_document(document: Document) -> bytes:
    content: bytes = encode_int32(FORMAT) + msgpack.packb(document, default=_encode_array)
    return content + hashlib.sha256(content).digest()


def unpack_document[Value](
    body: memoryview, limits: Limits, decode: Callable[[Any], Value]
) -> Value:
    if len(body) <= _CHECKSUM_BYTES + 4:
        raise Truncated(f"The file is truncated: its body has only {len(body)} bytes.")
    content, checksum = body[:-_CHECKSUM_BYTES], body[-_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        raise DamagedBlob(
            "The file fails its checksum, so it is truncated or damaged. Fetch or copy it again."
        )
    if (format_number := DataInputReader(content).read_int32("the format number")) != FORMAT:
        raise UnsupportedFormat(
            f"The file has format {format_number}, but this release reads format {FORMAT}. Upgrade "
            "normserve."
        )
    try:
        return decode(_decode_arrays(MsgpackReader(content[4:], limits).read_all(), limits))
    except (DecodeError, InvalidInput) as error:
        raise DamagedBlob(f"The file has a valid checksum, but invalid content. {error}") from error


def _encode_array(array: Array) -> dict[str, object]:
    return {"dtype": get_dtype_name(array.dtype), "shape": array.shape, "data": array.tobytes()}


def _decode_arrays(value: object, limits: Limits) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_decode_arrays(item, limits) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("data"), memoryview):
        return parse_array(value, limits)
    return {key: _decode_arrays(item, limits) for key, item in value.items()}


SUMMARY_HEADER = encode_header(CUSTOM, "normserve.Summary")


def dumps_summary(summary: Summary) -> bytes:
    """Return `summary` as checksummed bytes. Above 2,000 values per feature, it has sketches."""
    check_type("summary", summary, Summary)
    return SUMMARY_HEADER + pack_document(encode_summary(summary))


def loads_summary(data: Buffer, *, limits: Limits = LOCAL_LIMITS) -> Summary:
    if data[: len(SUMMARY_HEADER)] != SUMMARY_HEADER:
        raise DecodeError("These bytes are not a summary from dumps_summary.")
    return unpack_document(memoryview(data)[len(SUMMARY_HEADER) :], limits, decode_summary)
