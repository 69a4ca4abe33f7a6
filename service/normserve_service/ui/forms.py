"""Parses form bodies, and the free-text options field."""

import json
import re

from fastapi import Request

from normserve.errors import InvalidInput
from normserve.limits import Limits
from normserve.utils.messages import format_value
from normserve_service.api.http.bodies import read_body
from normserve_service.api.http.queries import parse_query

MAX_OPTION_CHARACTERS = 8192
# A quote opens only at the start of a value, so that a name may contain an apostrophe.
_QUOTED = r"""(?<![^\s=,:\[{])(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_QUOTED_OR_KEY = re.compile(rf"{_QUOTED}|(?<![^\s&,;?])(?:--)?(?P<key>[A-Za-z_]\w*+)\s*+=")
_LIST_ITEM = re.compile(rf"(?:\A|,)\s*+(?:({_QUOTED})\s*+(?=,|\Z)|([^,]*+))")
# The values of these keys are never split at commas.
_SCALAR_KEYS = ("spec", "label", "group", "member", "sheet", "sep", "decimal", "thousands")


async def read_form(request: Request, max_bytes: int) -> dict[str, str]:
    """Read and parse a form of at most `max_bytes`. A long one would block the event loop."""
    return parse_form(await read_form_body(request, max_bytes))


async def read_form_body(request: Request, max_bytes: int) -> bytes:
    headers = dict(request.scope["headers"])
    return bytes(await read_body(request.receive, headers, Limits(max_body_bytes=max_bytes)))


def parse_form(body: bytes) -> dict[str, str]:
    return {key: values[-1] for key, values in parse_query(body).items()}


def parse_option_text(text: str) -> dict[str, list[str]]:
    """Parse the free-text options in `text` into query parameters.

    An option ends where the next `key=` begins, so a value may contain spaces. A value that
    contains a comma or an equals sign must be quoted.

    >>> parse_option_text("select = floor area, price  na='n. a.'")
    {'select': ['floor area,price'], 'na': ['n. a.']}
    """
    if len(text) > MAX_OPTION_CHARACTERS:
        raise InvalidInput(f"The options may be at most {MAX_OPTION_CHARACTERS} characters long.")
    key_matches = [match for match in _QUOTED_OR_KEY.finditer(text) if match["key"]]
    if leading_text := text[: key_matches[0].start() if key_matches else None].strip(" \t?&"):
        raise InvalidInput(
            "Write each option as key=value, as in select=age,income, "
            f"but got {format_value(leading_text)}."
        )
    query: dict[str, list[str]] = {}
    for match, end in zip(
        key_matches, [*(key.start() for key in key_matches[1:]), None], strict=False
    ):
        value = text[match.end() : end].strip()
        # Strip the separator before the next option, unless it is the entire value, as in `sep=;`.
        value = value[:1] + value[1:].rstrip("&,; \t")
        query.setdefault(match["key"], []).append(_to_query_value(match["key"], value))
    return query


def _to_query_value(key: str, value: str) -> str:
    if key in _SCALAR_KEYS or value.startswith(('["', "{")):
        return _unquote(value) if re.fullmatch(_QUOTED, value) else value
    if value.startswith("[") and value.endswith("]"):
        value = value[1:-1]
    items = [
        _unquote(quoted) if quoted else plain.strip() for quoted, plain in _LIST_ITEM.findall(value)
    ]
    return json.dumps(items) if any("," in item for item in items) else ",".join(items)


def _unquote(quoted: str) -> str:
    return re.sub(r"""\\(["'\\])""", r"\1", quoted[1:-1])
