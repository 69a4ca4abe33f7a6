"""Normalizers as ONNX graphs of standard operators. Writing one needs the extra `onnx`."""

from typing import Any

from normserve.data.dtypes import DTYPES
from normserve.interop.base import Format, PerMemberParser
from normserve.normalizer import Normalizer
from normserve.spec import options
from normserve.spec.options import OneOf
from normserve.utils.imports import guard_optional_import


def _write_onnx(normalizer: Normalizer, **write_options: Any) -> bytes:
    with guard_optional_import("onnx", "Writing ONNX"):
        from normserve.interop.onnx.models import build_model
    content: bytes = build_model(normalizer, **write_options).SerializeToString()
    return content


ONNX = Format(
    "onnx",
    write=_write_onnx,
    write_options={
        "direction": OneOf("apply", "revert"),
        "member": options.parse_text,
        "input_dtype": PerMemberParser(
            OneOf(*(name for name in DTYPES if DTYPES[name].kind != "c"))
        ),
        "rank": PerMemberParser(options.count),
        "opset": options.count,
    },
    suffix=".onnx",
)
