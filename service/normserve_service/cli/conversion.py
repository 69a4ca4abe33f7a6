"""Distinguishes tensor files from normalizer files, and chooses the output format."""

import gzip
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import normserve
from normserve.errors import DecodeError, InvalidInput, NormserveError
from normserve.formats import describe_readable_formats, infer_format
from normserve.interop.base import FileContent
from normserve.interop.cmvn import ESPNET, is_kaldi_matrix
from normserve.interop.nd4j import add_to_model
from normserve.interop.registry import FORMATS
from normserve.interop.robots import LEROBOT_EPISODES
from normserve.io.codecs import (
    CODECS,
    JSON,
    JSON_LINES,
    MSGPACK,
    READERS,
    detect_codec,
    detect_file_codec,
    get_codec_by_name,
    get_codec_by_suffix,
)
from normserve.io.codecs.base import Codec
from normserve.io.codecs.table_codecs import CsvCodec
from normserve.io.codecs.tensor_files import convert_tensor
from normserve.io.codecs.unsupported_formats import reject_pickle, reject_unsupported_file
from normserve.io.files.sources import translate_gzip_errors
from normserve.limits import LOCAL_LIMITS
from normserve.normalizer import Normalizer
from normserve.utils.files import write_bytes


def decompress_content(path: Path, content: bytes) -> bytes:
    """Return `content`, decompressed if `path` ends in .gz."""
    with translate_gzip_errors():
        return gzip.decompress(content) if path.suffix == ".gz" else content


def is_tensor_file(
    path: Path, data: bytes, source_format: str | None, options: Mapping[str, object]
) -> bool:
    """Return whether the file content `data` is a tensor rather than a normalizer."""
    if source_format is not None and (source_format in READERS) != (source_format in FORMATS):
        return source_format in READERS
    content = FileContent(data, LOCAL_LIMITS)
    # An npy file may be either. Only `with_std` marks it as Kaldi statistics.
    if "with_std" in options or ESPNET.matches_signature(content) or is_kaldi_matrix(content):
        return False
    reject_pickle(content.head)
    reject_unsupported_file(content.head)
    codec = next(
        (codec for codec in READERS.values() if codec.matches_signature(content.head)), None
    )
    if isinstance(codec, CsvCodec):  # Almost any text matches the CSV signature.
        return not any(entry.matches_signature(content) for entry in FORMATS.values())
    if codec is JSON and detect_file_codec(path, data) is JSON_LINES:
        return not LEROBOT_EPISODES.matches_signature(content)
    if codec not in (JSON, MSGPACK):
        return codec is not None
    try:
        document = content.document
    except DecodeError:
        return False  # The normalizer loader's error lists the formats.
    if isinstance(document, list):
        return not any(isinstance(item, dict) for item in document[:1])
    return not content.entries.keys().isdisjoint(("data", "tensors"))


@contextmanager
def explain_csv_fallback_errors(
    path: Path, data: bytes, source_format: str | None
) -> Iterator[None]:
    """Add the supported formats to an error if `data` was only auto-detected as CSV."""
    is_format_detected = source_format is None and get_codec_by_suffix(path) is None
    try:
        yield
    except NormserveError as error:
        if not is_format_detected or not isinstance(detect_codec(data), CsvCodec):
            raise
        raise type(error)(
            "This is not a normalizer or a tensor that normserve reads. "
            f"{describe_readable_formats()} Or a tensor as one of {', '.join(READERS)}. "
            f"If it is meant as a table: {error}"
        ) from error


def choose_output_codec(destination: Path, to: str | None) -> Codec | None:
    """Return the codec named by `to`, or else by the suffix of `destination`."""
    if zipfile.is_zipfile(destination) and destination.suffix != ".npz":
        raise InvalidInput(
            f"{destination} is a model or another zip, and is not overwritten with data."
        )
    return (
        get_codec_by_name(to) if to else get_codec_by_suffix(destination.name.removesuffix(".gz"))
    )


def write_tensor(
    path: Path,
    content: bytes,
    source_format: str | None,
    destination: Path,
    to: str | None,
    options: Mapping[str, object],
) -> None:
    source = get_codec_by_name(source_format) if source_format else detect_file_codec(path, content)
    target = choose_output_codec(destination, to)
    if target is None:
        raise InvalidInput(
            f"Cannot infer a format from the name {destination.name}. Give --to, as one of "
            f"{', '.join(CODECS)}."
        )
    with explain_csv_fallback_errors(path, content, source_format):
        converted = convert_tensor(content, source, target, LOCAL_LIMITS, options)
    write_bytes(destination, gzip.compress(converted) if destination.suffix == ".gz" else converted)


def write_normalizer(
    normalizer: Normalizer,
    destination: Path,
    to: str | None,
    options: Mapping[str, Any],
    default: str | None = None,
) -> None:
    # A model zip is updated, never overwritten, regardless of its suffix.
    if zipfile.is_zipfile(destination) or (destination.suffix == ".zip" and to is None):
        if to not in (None, "nd4j"):
            raise InvalidInput(
                f"{destination} is a zip, and a model zip takes only the format nd4j."
            )
        add_to_model(normalizer, destination, **options)
    else:
        writable = [name for name, entry in FORMATS.items() if entry.write]
        to = to or infer_format(destination) or default
        if to is None:
            raise InvalidInput(
                f"Cannot infer a format from the name {destination.name}. Give --to, as one of "
                f"{', '.join(writable)}."
            )
        normserve.save(normalizer, destination, format=to, **options)
