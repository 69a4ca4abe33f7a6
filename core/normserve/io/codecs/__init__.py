"""Codecs for tensors. To add an encoding, write a `Codec` and list it in `CODECS`."""

from pathlib import Path

from normserve.errors import DecodeError, UnsupportedFormat
from normserve.io.codecs.archives import NpzCodec, SafetensorsCodec
from normserve.io.codecs.base import Codec
from normserve.io.codecs.json import JsonCodec
from normserve.io.codecs.json_lines import FIRST_LINE_BYTES, JsonLinesCodec
from normserve.io.codecs.jvm.jblas import JblasCodec
from normserve.io.codecs.jvm.nd4j import Nd4jCodec
from normserve.io.codecs.msgpack import MsgpackCodec
from normserve.io.codecs.npy import NpyCodec
from normserve.io.codecs.table_codecs import ArrowCodec, CsvCodec, ParquetCodec, XlsxCodec
from normserve.io.codecs.unsupported_formats import reject_pickle, reject_unsupported_file
from normserve.utils.files import Buffer, StrPath
from normserve.utils.messages import format_value

MSGPACK = MsgpackCodec()
JSON = JsonCodec()
JSON_LINES = JsonLinesCodec()
SAFETENSORS = SafetensorsCodec()

# Detection uses the first matching codec, so the most specific signatures come first.
CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (
        NpyCodec(),
        NpzCodec(),
        SAFETENSORS,
        Nd4jCodec(),
        JblasCodec(),
        ParquetCodec(),
        ArrowCodec(),
        MSGPACK,
        JSON,
        CsvCodec(),
        JSON_LINES,
    )
}
# `CODECS` and the read-only formats.
READERS: dict[str, Codec] = {XlsxCodec.name: XlsxCodec(), **CODECS}
MEDIA_TYPES: dict[str, Codec] = {
    media_type: codec for codec in READERS.values() for media_type in codec.media_types
}

_CODECS_BY_SUFFIX = {f".{name}": codec for name, codec in READERS.items()} | {
    ".ndjson": JSON_LINES,
    ".tsv": CsvCodec(sep="\t"),
    ".arrow": ArrowCodec(container="file"),
    ".feather": ArrowCodec(container="file"),
}

_CODECS_WITH_SIGNATURE = [READERS[name] for name in ("xlsx", "npy", "npz", "parquet", "arrow")]

# The prefix length that `detect_codec` inspects, except to distinguish JSON Lines from JSON.
DETECTION_BYTES = 1024


def get_codec_by_name(name: str) -> Codec:
    if name not in READERS:
        raise UnsupportedFormat(
            f"Unknown tensor format {format_value(name)}. Choose one of {', '.join(CODECS)}."
        )
    return READERS[name]


def get_codec_by_suffix(path: StrPath) -> Codec | None:
    """Return the codec for the suffix of `path`, or None if it is unknown."""
    return _CODECS_BY_SUFFIX.get(Path(path).suffix.lower())


def detect_file_codec(path: StrPath, prefix: Buffer) -> Codec:
    """Detect a file's codec from `prefix`. `path` decides only for formats without a signature."""
    head = bytes(prefix[:DETECTION_BYTES])
    reject_unsupported_file(head, Path(path))
    suffix_codec = get_codec_by_suffix(Path(path).name.removesuffix(".gz"))
    has_signature = any(codec.matches_signature(head) for codec in _CODECS_WITH_SIGNATURE)
    if suffix_codec is not None and suffix_codec.name in ("csv", "jsonl") and not has_signature:
        return CODECS[suffix_codec.name]
    return detect_codec(prefix)


def detect_codec(body: Buffer) -> Codec:
    """Detect the codec of a `body` whose media type is absent or generic."""
    prefix = bytes(body[:DETECTION_BYTES])
    reject_pickle(prefix)
    reject_unsupported_file(prefix)
    for codec in READERS.values():
        if codec.matches_signature(prefix):
            is_json_lines = codec is JSON and JSON_LINES.matches_signature(
                bytes(body[:FIRST_LINE_BYTES])
            )
            return JSON_LINES if is_json_lines else codec
    problem = f"starts with {format_value(prefix[:16])}" if prefix else "is empty"
    raise DecodeError(f"Expected a tensor as one of {', '.join(CODECS)}, but the body {problem}.")
