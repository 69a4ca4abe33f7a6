"""Normalizers as files. The importers of other tools' formats are loaded on first use."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from normserve.errors import (
    DecodeError,
    InvalidInput,
    InvalidSpec,
    NormserveError,
    UnsupportedFormat,
)
from normserve.interop.base import FileContent, Format
from normserve.interop.native import NATIVE, SPEC
from normserve.io.codecs import JSON, MSGPACK, SAFETENSORS, get_codec_by_suffix, zips
from normserve.io.codecs.unsupported_formats import reject_pickle
from normserve.limits import LOCAL_LIMITS, Limits
from normserve.normalizer import Normalizer
from normserve.serializer.container import CUSTOM, encode_header
from normserve.spec.options import parse_options
from normserve.utils.files import Buffer, Destination, Source, StrPath, write_bytes
from normserve.utils.messages import check_type, format_value, format_values

_NATIVE_HEADER = encode_header(CUSTOM)
_UNRECOGNIZED_MESSAGE = "This is not a normalizer that normserve reads."


def dumps(normalizer: Normalizer, *, format: str = "native", **options: Any) -> bytes:
    """Serialize `normalizer` in `format`. The native format is checksummed.

    Raw training values, which only a further fit needs, are included only with `summary=True`. An
    export that would change the results raises `NotExportable`.
    """
    check_type("The first argument", normalizer, Normalizer)
    return export_normalizer(normalizer, format, options)


def export_normalizer(normalizer: Normalizer, format: str, options: Mapping[str, Any]) -> bytes:
    """Like `dumps`, but with `options` as a mapping, so that no key collides with a parameter."""
    entry = _find_format(format)
    if entry is None or entry.write is None:
        raise _create_unknown_format_error(
            format, "written", [entry.name for entry in _load_formats() if entry.write]
        )
    parsed = parse_options(f"Writing {format}", entry.write_options, options)
    return entry.write(normalizer, **parsed)


def loads(
    data: Buffer | str, *, format: str | None = None, limits: Limits = LOCAL_LIMITS, **options: Any
) -> Normalizer:
    """Read a normalizer from `data`. If `format` is None, it is detected from the content."""
    content = data.encode() if isinstance(data, str) else data
    return import_normalizer(content, format, limits, options)


def import_normalizer(
    data: Buffer, format: str | None, limits: Limits, options: Mapping[str, Any]
) -> Normalizer:
    """Like `loads`, but with `options` as a mapping, so that no key collides with a parameter."""
    content = FileContent(data, limits)
    reject_pickle(content.head)
    entry = detect_format(content) if format is None else _find_format(format)
    if entry is None or entry.read is None:
        raise _create_unknown_format_error(
            format, "read", [entry.name for entry in _load_formats() if entry.read]
        )
    parsed = parse_options(f"Reading {entry.name}", entry.read_options, options)
    normalizer = entry.read(content, **parsed)
    limits.check_features(normalizer.feature_shape)
    limits.check_groups(normalizer.group_count)
    return normalizer


def save(
    normalizer: Normalizer, destination: Destination, *, format: str | None = None, **options: Any
) -> None:
    """Write `normalizer` to a stream, or atomically to a path whose suffix may set `format`."""
    check_type("The first argument", normalizer, Normalizer)
    if format is None and isinstance(destination, str | os.PathLike):
        format = infer_format(destination)
    write_bytes(destination, export_normalizer(normalizer, format or "native", options))


def infer_format(path: StrPath) -> str | None:
    """Return the format for the suffix of `path`, if any. Reject the suffix of a data file."""
    suffix = Path(path).suffix.lower()
    if get_codec_by_suffix(path) not in (None, JSON, MSGPACK):
        raise InvalidInput(
            f"A {suffix} file is for data, so no normalizer is written to "
            f"{format_value(str(path))}. Give it a name that ends in {NATIVE.suffix}."
        )
    # Other formats use .json too, but here it selects a spec. .bin is ambiguous.
    candidates = chain((SPEC, NATIVE), _load_formats())
    format_names = (entry.name for entry in candidates if entry.write and entry.suffix == suffix)
    return None if suffix in ("", ".bin") else next(format_names, None)


def load(
    source: Source | Buffer,
    *,
    format: str | None = None,
    limits: Limits = LOCAL_LIMITS,
    **options: Any,
) -> Normalizer:
    """Read a normalizer from a path, a binary stream or bytes, as `loads` does."""
    data = source if isinstance(source, Buffer) else read_file(source, limits)
    return loads(data, format=format, limits=limits, **options)


def read_file(source: Source, limits: Limits = LOCAL_LIMITS) -> bytes:
    """Return the bytes of `source`. A normalizer that spans several files becomes one zip."""
    if not isinstance(source, str | os.PathLike):
        return source.read()
    path = Path(source)
    if _is_native_file(path):
        return path.read_bytes()
    from normserve.interop.robots.lerobot_processors import read_checkpoint_bundle

    return read_checkpoint_bundle(path, limits)


def _is_native_file(path: Path) -> bool:
    if not path.is_file():  # A pipe cannot be read twice.
        return False
    with path.open("rb") as file:
        return file.read(len(_NATIVE_HEADER)) == _NATIVE_HEADER


def _load_formats() -> Iterator[Format]:
    """Yield every format in detection order. The import is deferred until the first item."""
    from normserve.interop.registry import FORMATS

    yield from FORMATS.values()


def _find_format(name: str) -> Format | None:
    candidates = chain((NATIVE, SPEC), _load_formats())
    return next((entry for entry in candidates if entry.name == name), None)


def detect_format(content: FileContent) -> Format:
    if content.head.startswith(_NATIVE_HEADER):
        return NATIVE
    try:
        for entry in _load_formats():
            if entry.read and entry.matches_signature(content):
                return entry
    except DecodeError as error:  # It has the signature of JSON, msgpack or a zip, but is invalid.
        raise type(error)(
            f"{_UNRECOGNIZED_MESSAGE} {error} {describe_readable_formats()}"
        ) from error
    raise _create_unrecognized_error(content)


def describe_readable_formats() -> str:
    """Return a sentence that lists the readable formats."""
    names = sorted(entry.name for entry in _load_formats() if entry.read)
    return f"Expected a normalizer in one of the formats {', '.join(names)}."


def _create_unrecognized_error(content: FileContent) -> NormserveError:
    """Return the error for `content` that matches no format, describing its apparent type."""
    error: type[NormserveError] = DecodeError
    detail = (
        f"It starts with {format_value(content.head[:16])}, so it is damaged, or something else."
    )
    if content.is_document:
        keys = format_values(content.entries)
        description = f"has the keys {keys}" if keys else f"holds {format_value(content.document)}"
        error = InvalidSpec
        detail = f"It {description}, whereas a spec is a map with a kind."
    elif content.head.startswith(zips.MAGIC):
        with zips.open_zip(content.data) as archive:
            names = format_values(archive.namelist()) or "nothing"
        error = InvalidInput
        detail = f"The zip holds no normalizer, only {names}."
    elif SAFETENSORS.matches_signature(content.head):
        detail = "It is a safetensors file. If it is a LeRobot processor's state, read that JSON."
    return error(f"{_UNRECOGNIZED_MESSAGE} {detail} {describe_readable_formats()}")


def _create_unknown_format_error(
    name: str | None, action: str, choices: list[str]
) -> UnsupportedFormat:
    return UnsupportedFormat(
        f"No format {format_value(name)} can be {action}. Choose one of {', '.join(choices)}."
    )
