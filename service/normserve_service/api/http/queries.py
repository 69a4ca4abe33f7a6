"""Parses labels, and query parameters whose keys depend on the kind or the format."""

from collections.abc import Iterable
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl

from normserve.errors import DecodeError, InvalidName, InvalidSpec
from normserve.interop.base import PerMemberParser
from normserve.interop.registry import FORMATS
from normserve.io.codecs.json_text import read_json
from normserve.io.files.sources import READ_OPTIONS
from normserve.limits import Limits
from normserve.refs import check_name
from normserve.spec import options
from normserve.spec.options import Spec, parse_option_text
from normserve.utils.messages import format_value, format_values
from normserve_service.store.writes import UNSTORABLE_CHARACTERS

MAX_LABELS, MAX_LABEL_LENGTH = 64, 1024
# The values of these keys stay strings, even if they look like numbers.
_NAME_LIST_KEYS = ("columns", "select", "na", "by")
_TEXT_KEYS = ("member", "group", "format", "to", *READ_OPTIONS)


def parse_query(query: bytes) -> dict[str, list[str]]:
    """Return the values of each key in a query string, in order."""
    try:
        pairs = parse_qsl(query.decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError as error:
        raise DecodeError("The query is not percent-encoded UTF-8.") from error
    values: dict[str, list[str]] = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return values


def parse_labels(texts: Iterable[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        key, colon, value = text.partition(":")
        if not colon or len(value) > MAX_LABEL_LENGTH or UNSTORABLE_CHARACTERS.search(value):
            raise InvalidName(
                f"A label is key:value, with a value of up to {MAX_LABEL_LENGTH} characters and no "
                f"NUL, but got {format_value(text)}."
            )
        if labels.setdefault(check_name(key, "label key"), value) != value:
            raise InvalidName(
                f"The label {format_value(key)} is given twice, with different values."
            )
    if len(labels) > MAX_LABELS:
        raise InvalidName(f"At most {MAX_LABELS} labels are allowed, but got {len(labels)}.")
    return labels


def parse_names(texts: list[str], limits: Limits) -> Any:
    """Parse `texts` as comma-separated names, or as a JSON list if the names contain commas."""
    text = ",".join(texts)
    return read_json(text.encode(), limits) if text.startswith('["') else text.split(",")


def parse_query_options(query: dict[str, list[str]], limits: Limits) -> Spec:
    """Convert the strings of `query` to spec values. A list may be given by repeating its key."""

    def parse_values(key: str, texts: list[str]) -> Any:
        if key in _NAME_LIST_KEYS:
            return parse_names(texts, limits)
        if key == "group" and len(texts) > 1:  # Joining them would name a different group.
            return tuple(texts)
        text = ",".join(texts)
        return text if key in _TEXT_KEYS or _is_text_format_option(key) else parse_option_text(text)

    return {key: parse_values(key, texts) for key, texts in query.items()}


def _is_text_format_option(key: str) -> bool:
    tables = chain(*((entry.read_options, entry.write_options) for entry in FORMATS.values()))
    parsers = (table.get(key) for table in tables)
    return any(
        parse is options.parse_text or isinstance(parse, PerMemberParser) for parse in parsers
    )


def pop_body_options(query: dict[str, list[str]], limits: Limits) -> tuple[Spec, Any, Any]:
    """Remove and return the read options, `member` and `group` from `query`."""
    body_query = {key: query.pop(key) for key in ("member", "group", *READ_OPTIONS) if key in query}
    read_options = parse_query_options(body_query, limits)
    return read_options, read_options.pop("member", None), read_options.pop("group", None)


def parse_spec(query: dict[str, list[str]], limits: Limits) -> Spec:
    """Return the spec of a fit, from JSON in `spec`, from single options, or from both."""
    spec_texts = query.pop("spec", ["{}"])
    spec = read_json(spec_texts[0].encode(), limits)
    if len(spec_texts) > 1 or not isinstance(spec, dict):
        raise InvalidSpec(f"spec must be one JSON object, but got {format_values(spec_texts)}.")
    for key, value in parse_query_options(query, limits).items():
        if spec.setdefault(key, value) != value and [spec[key]] != value:
            raise InvalidSpec(
                f"{format_value(key)} is given both in spec and on its own, with different values."
            )
    return spec
