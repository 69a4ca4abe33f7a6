"""The interface of normalizer file formats, and helpers for their options and exports."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from normserve.engine.form import AffineForm
from normserve.errors import InvalidSpec, NotExportable
from normserve.io.codecs import DETECTION_BYTES, JSON, MSGPACK, SAFETENSORS
from normserve.io.codecs.json_text import read_json
from normserve.io.codecs.msgpack_reader import MsgpackReader
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.spec.options import Parser, parse_option_text
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value, format_values


class FileContent:
    """Holds a file's bytes, and parses them only once for the many formats that are JSON."""

    def __init__(self, data: Buffer, limits: Limits) -> None:
        self.data = data
        self.limits = limits
        self.head = bytes(data[:DETECTION_BYTES])

    @property
    def text_head(self) -> bytes:
        """Return `head` without zero bytes and a byte order mark, so that UTF-16 matches ASCII."""
        return self.head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")

    @property
    def is_document(self) -> bool:
        # A safetensors file starts with a length, whose first byte is arbitrary.
        if SAFETENSORS.matches_signature(self.head):
            return False
        return JSON.matches_signature(self.head) or MSGPACK.matches_signature(self.head)

    @cached_property
    def document(self) -> Any:
        """Return the content, parsed as msgpack or JSON."""
        if MSGPACK.matches_signature(self.head):
            return MsgpackReader(self.data, self.limits).read_all()
        return read_json(self.data, self.limits)

    @property
    def entries(self) -> dict[str, Any]:
        """Return the document if it is a map, and otherwise an empty dict."""
        return self.document if self.is_document and isinstance(self.document, dict) else {}

    @property
    def is_spec(self) -> bool:
        return not self.entries.keys().isdisjoint(("kind", "preset"))

    @property
    def foreign_entries(self) -> dict[str, Any]:
        """Return `entries`, or an empty dict if they are a normserve spec."""
        return {} if self.is_spec else self.entries

    def require_entries(self, description: str) -> dict[str, Any]:
        if not isinstance(self.document, dict):
            raise InvalidSpec(
                f"{description} must be a map, but got {format_value(self.document)}."
            )
        return self.document


@dataclass(frozen=True)
class Format:
    name: str
    _: KW_ONLY
    matches_signature: Callable[[FileContent], bool] = lambda _: False
    # Called with the content and the options that were set. Raises `DecodeError` for corrupt files.
    read: Callable[..., Normalizer] | None = None
    read_options: Mapping[str, Parser] = field(default_factory=dict)
    # Called with the normalizer and the options that were set.
    write: Callable[..., bytes] | None = None
    write_options: Mapping[str, Parser] = field(default_factory=dict)
    media_type: str = "application/octet-stream"
    suffix: str = ""


def get_exportable_affine(
    normalizer: Normalizer, format_name: str, dtypes: tuple[str, ...] = ("float32", "float64")
) -> AffineForm:
    """Return the affine form of `normalizer`, or raise `NotExportable` if it does anything else.

    The format `format_name` has no clip, and can only produce results of `dtypes`.
    """
    if normalizer.groups is not None:
        raise NotExportable(
            f"{format_name} does not support per-group statistics. Export one "
            "normalizer.group(name)."
        )
    form, *others = normalizer.build_forms("apply") if normalizer.has_features else (None,)
    if others or normalizer.reorders_columns or not isinstance(form, AffineForm):
        raise NotExportable(f"{format_name} does not support the kind {normalizer.kind}.")
    if normalizer.clip is not None:
        raise NotExportable(
            f"{format_name} does not support clip, so the results would change. Export it without "
            "clip."
        )
    if normalizer.na is not None:
        raise NotExportable(
            f"{format_name} does not support missing-value markers, so it would scale those of na. "
            "Export it without na."
        )
    if normalizer.dtype not in (None, *dtypes):
        raise NotExportable(
            f"{format_name} does not support the output dtype {normalizer.dtype} here, so the "
            "results would change. Export it without dtype."
        )
    if normalizer.has_custom_revert:
        raise NotExportable(
            f"{format_name} does not support a revert with separate parameters or clip."
        )
    return form


@dataclass(frozen=True)
class MemberValues:
    """An option's default for all members of a multi, and its overrides by member name."""

    default: Any = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def resolve(self, option_name: str, members: Collection[str]) -> dict[str, Any]:
        if unknown := [name for name in self.overrides if name not in members]:
            raise InvalidSpec(
                f"{option_name} is given for {format_values(unknown)}, but the members are "
                f"{format_values(members, 64)}."
            )
        return {name: self.overrides.get(name, self.default) for name in members}

    def __str__(self) -> str:
        overrides = [f"{name}:{value}" for name, value in self.overrides.items()]
        return ",".join(overrides if self.default is None else [str(self.default), *overrides])


class PerMemberParser:
    """A parser for one value, a map from members to values, or text as in `value,name:value`."""

    def __init__(self, parse: Parser) -> None:
        self._parse = parse

    def __call__(self, value: object) -> MemberValues:
        if isinstance(value, MemberValues):
            return value
        if isinstance(value, str) and value.startswith("{"):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, str):
            pairs = [part.strip().rpartition(":")[::2] for part in value.split(",")]
            value = {name: parse_option_text(text) for name, text in pairs}
            if len(value) < len(pairs):
                raise ValueError("given once for all, and once for each member")
        elif not isinstance(value, Mapping):
            value = {"": value}
        overrides = {name: self._parse(item) for name, item in value.items()}
        return MemberValues(overrides.pop("", None), overrides)
