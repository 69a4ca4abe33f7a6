"""Renders templates as HTML responses. Every value is escaped."""

import json
import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from fastapi import Request, Response
from starlette.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from normserve.refs import NAME_PATTERN
from normserve_service.api.http.root_path import ROOT_PATH, add_root_path
from normserve_service.service import Service
from normserve_service.store.records import format_timestamp
from normserve_service.ui.forms import MAX_OPTION_CHARACTERS

if TYPE_CHECKING:
    from jinja2 import Environment

_HEADERS = {
    # Defense in depth: text that bypasses escaping still cannot run or fetch anything.
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Assets(StaticFiles):
    """Serves static files with `no-cache`, so that a new page never runs stale scripts."""

    def __init__(self) -> None:
        super().__init__(directory=Path(__file__).with_name("static"))

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        reply = super().file_response(*args, **kwargs)
        reply.headers["Cache-Control"] = "no-cache"
        return reply


def is_page_path(path: str) -> bool:
    return path in ("/", "/ui") or path.startswith("/ui/")


def render_response(template: str, status: int = 200, **values: object) -> HTMLResponse:
    return HTMLResponse(render_text(template, **values).encode(errors="replace"), status, _HEADERS)


def render_text(template: str, **values: object) -> str:
    return _get_environment().get_template(template).render({"root": ROOT_PATH.get()} | values)


def count_significant_digits(value: float, span: float | None, min_digits: int = 4) -> int:
    """Return the number of digits that distinguish `value` from others within `span`.

    A timestamp or a latitude varies only in its last digits, so it needs more than `min_digits`.
    """
    if not (value and span and math.isfinite(value) and math.isfinite(span)):
        return min_digits
    return min(17, max(min_digits, math.ceil(math.log10(abs(value)) - math.log10(abs(span))) + 3))


def format_number(value: object, digits: int = 4, span: float | None = None) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "\N{EN DASH}"
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    digits = count_significant_digits(value, span, digits)
    omits_fraction = 10 ** (digits - 1) <= abs(value) < 1e15
    text = f"{value:,.0f}" if omits_fraction else f"{value + 0:,.{digits}g}"
    return text.replace("-", "\N{MINUS SIGN}").replace("inf", "\N{INFINITY}")


def _format_fixed(value: float | None, sign: str = "") -> str:
    if value is None:
        return format_number(value)
    if abs(value) >= 100:
        return (sign if value > 0 else "") + format_number(value, 3)
    return f"{round(value, 2) + 0:{sign}.2f}".replace("-", "\N{MINUS SIGN}")


def _format_percentage(value: float | None) -> str:
    if value is None:
        return format_number(value)
    return f"{value:.1%}" if 0 < value < 0.1 else f"{value:.0%}"


def _format_setting(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e8 <= abs(value) < 1e15 else f"{value:.8g}"
    if isinstance(value, dict):
        value = (
            ", ".join(f"{key} {_format_setting(item)}" for key, item in value.items())
            or "no options"
        )
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:120]}\N{HORIZONTAL ELLIPSIS}"


def add_query(path: str, **query: object) -> str:
    query_string = urlencode({key: value for key, value in query.items() if value})
    return f"{path}?{query_string}" if query_string else path


@cache
def _get_environment() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        options_limit=MAX_OPTION_CHARACTERS,
        # Browsers ignore a pattern that has a bare dash in brackets.
        name_pattern=NAME_PATTERN.replace("_-]", r"_\-]"),
    )
    environment.filters.update(
        number=format_number,
        utc=format_timestamp,
        fixed=_format_fixed,
        share=_format_percentage,
        setting=_format_setting,
        with_query=add_query,
    )
    return environment


def create_renderer(request: Request, service: Service) -> Callable[..., Response]:
    """Return `render_response`, bound to the root path and the caller's identity."""
    # A page may be rendered in a child process, where `ROOT_PATH` is not set.
    root, identity = add_root_path(""), request.state.identity._replace(session=None)
    return partial(render_response, root=root, has_keys=service.access.has_keys, identity=identity)


def get_base_url(request: Request) -> str:
    return str(request.base_url).rstrip("/")
