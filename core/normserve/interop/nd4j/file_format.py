"""ND4J normalizer files: with a header, without one, or inside a Deeplearning4j model zip."""

import copy
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from normserve.errors import InvalidInput, UnsupportedFormat
from normserve.interop.base import FileContent, Format
from normserve.interop.native import SERIALIZER
from normserve.interop.nd4j import strategies
from normserve.interop.nd4j.arithmetic import FLOORED_STD
from normserve.interop.nd4j.strategies import FORMAT_NAME, GENERATION, STRATEGIES
from normserve.io.codecs import zips
from normserve.io.codecs.zips import open_zip, read_entry
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.serializer.container import encode_header
from normserve.spec.options import parse_value
from normserve.utils.files import Buffer, StrPath, open_atomic
from normserve.utils.messages import format_values

NORMALIZER_ENTRY = "normalizer.bin"
JAVA_SERIALIZATION_MAGIC = b"\xac\xed\x00\x05"


def create_java_serialization_error() -> UnsupportedFormat:
    return UnsupportedFormat(
        "The normalizer is a Java-serialized object, as Deeplearning4j 0.7 wrote them. Only a JVM "
        "can read that: load it there, and save it with NormalizerSerializer."
    )


def is_model_zip(content: Buffer) -> bool:
    """Return whether the zip `content` is a Deeplearning4j model, with or without a normalizer."""
    with open_zip(content) as model:
        return not {NORMALIZER_ENTRY, "preprocessor.bin", "configuration.json"}.isdisjoint(
            model.namelist()
        )


def read_normalizer_entry(content: Buffer, limits: Limits) -> bytes:
    with open_zip(content) as model:
        names = model.namelist()
        if NORMALIZER_ENTRY in names:
            return read_entry(model, NORMALIZER_ENTRY, limits)
    if "preprocessor.bin" in names:
        raise create_java_serialization_error()
    raise InvalidInput(
        f"The zip holds no normalizer: it has no {NORMALIZER_ENTRY}, only "
        f"{format_values(names) or 'nothing'}."
    )


def add_to_model(normalizer: Normalizer, model: StrPath, *, generation: str | None = None) -> None:
    """Add `normalizer` to the zip at the path `model`, atomically replacing any existing one."""
    generation = generation and parse_value("generation", GENERATION, generation)
    options = {"generation": generation} if generation else {}
    if not Path(model).is_file():
        raise InvalidInput(f"The model file {model} does not exist.")
    content = SERIALIZER.dumps(normalizer, format=FORMAT_NAME, **options)
    with (
        open_atomic(model) as stream,
        open_zip(model) as source_zip,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as target_zip,
    ):
        if "configuration.json" not in source_zip.namelist():
            raise InvalidInput(
                f"{model} is not a Deeplearning4j model: it has no configuration.json."
            )
        for entry in source_zip.infolist():
            if entry.filename.lower() != NORMALIZER_ENTRY:
                with (
                    source_zip.open(entry) as source,
                    target_zip.open(copy.copy(entry), "w") as target,
                ):
                    shutil.copyfileobj(source, target)
        target_zip.writestr(NORMALIZER_ENTRY, content)


_VGG16_HEADER = encode_header("IMAGE_VGG16")
_HEADERS = [encode_header(strategy.type_name) for strategy in STRATEGIES]
_SIGNATURES = (*_HEADERS, _VGG16_HEADER, JAVA_SERIALIZATION_MAGIC, *zips.MAGIC)


def _matches_signature(content: FileContent) -> bool:
    if content.head.startswith(zips.MAGIC):
        return is_model_zip(content.data)
    return content.head.startswith(_SIGNATURES) or bool(
        strategies.detect_headerless_strategy(content.head)
    )


def _read_nd4j(content: FileContent, **options: Any) -> Normalizer:
    if content.head.startswith(zips.MAGIC):
        content = FileContent(read_normalizer_entry(content.data, content.limits), content.limits)
    if content.head.startswith(JAVA_SERIALIZATION_MAGIC):
        raise create_java_serialization_error()
    if content.head.startswith(_VGG16_HEADER):
        raise UnsupportedFormat(
            "ND4J defines no body for IMAGE_VGG16. Use the preset vgg16, with the layout CHW."
        )
    strategy = strategies.detect_headerless_strategy(content.head)
    if strategy is None and not content.head.startswith(_SIGNATURES):
        # The type is CUSTOM, or the file is corrupt.
        return SERIALIZER.loads(content.data, limits=content.limits)
    if strategy is None:
        return SERIALIZER.loads(content.data, limits=content.limits, **options)
    normalizer = strategy.read(memoryview(content.data), content.limits, **options)
    origin = normalizer.origin
    origin = origin and replace(origin, details=origin.details | {"header": "none"})
    return replace(normalizer, origin=origin)


def _write_nd4j(normalizer: Normalizer, **options: Any) -> bytes:
    headerless = normalizer.origin and normalizer.origin.details.get("header") == "none"
    body = strategies.get_original_body(normalizer) if headerless and not options else None
    return body or SERIALIZER.dumps(normalizer, format=FORMAT_NAME, **options)


ND4J = Format(
    FORMAT_NAME,
    matches_signature=_matches_signature,
    read=_read_nd4j,
    read_options={"floored_std": FLOORED_STD},
    write=_write_nd4j,
    write_options={"generation": GENERATION},
    suffix=".bin",
)
