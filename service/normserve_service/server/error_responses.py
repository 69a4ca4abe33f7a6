"""Error responses in each route's format: an RFC 9457 problem, a /v2 error or an HTML page."""

import asyncio
import re
from http import HTTPStatus
from typing import cast

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp

from normserve.errors import NormserveError, NotFound
from normserve.io.codecs.json_text import write_json
from normserve.utils.messages import format_value
from normserve_service.api.http.problems import MEDIA_TYPE, Problem, translate_validation_error
from normserve_service.api.http.root_path import add_root_path, get_route_path
from normserve_service.ui.rendering import is_page_path, render_response


def build_error_response(error: Exception, path: str) -> Response:
    problem = Problem.from_error(error)
    # The traceback's frames reference the body, and often the error too, through a future. That
    # cycle would keep the body alive until the garbage collector runs.
    error.__traceback__ = None
    return _build_problem_response(problem, path)


def build_method_not_allowed_response(method: str, allowed_methods: str, path: str) -> Response:
    status = HTTPStatus.METHOD_NOT_ALLOWED
    detail = f"This route takes {allowed_methods}, but got {format_value(method)}."
    headers = {"Allow": allowed_methods.replace("GET", "GET, HEAD")}
    return _build_problem_response(Problem(status, "method_not_allowed", detail, headers), path)


def install_error_handlers(api: FastAPI) -> None:
    """Make `api` use these error formats, and leave unexpected errors to the middleware."""

    async def handle_error(request: Request, error: Exception) -> Response:
        path = get_route_path(request)
        if isinstance(error, RequestValidationError):
            return build_error_response(translate_validation_error(error), path)
        if isinstance(error, HTTPException):
            if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
                # This may have to build the OpenAPI document.
                allowed_methods = await asyncio.to_thread(_get_allowed_methods, api, path, error)
                return build_method_not_allowed_response(request.method, allowed_methods, path)
            return build_error_response(_build_unknown_route_error(path), path)
        return build_error_response(error, path)

    # Starlette re-raises other errors after responding, so they would be reported twice.
    api.build_middleware_stack = lambda: _build_stack_without_catch_all(api)  # type: ignore[method-assign]
    for error_class in (NormserveError, RequestValidationError, HTTPException):
        api.add_exception_handler(error_class, handle_error)


def _build_stack_without_catch_all(api: FastAPI) -> ASGIApp:
    return cast(ServerErrorMiddleware, FastAPI.build_middleware_stack(api)).app


def _build_unknown_route_error(path: str) -> NotFound:
    hint = f"See {add_root_path('/docs')}."
    if (prefix := add_root_path("")) and f"{path}/".startswith(f"{prefix}/"):
        hint += f" The proxy must strip {prefix} (--root-path), and a direct call leave it out."
    return NotFound(f"There is no route {format_value(path)}. {hint}")


def _get_allowed_methods(api: FastAPI, path: str, error: HTTPException) -> str:
    # Starlette reports only the methods of the first route that matches.
    methods = [
        method.upper()
        for template, operations in api.openapi()["paths"].items()
        if re.fullmatch(re.sub(r"{\w+}", "[^/]+", template), path)
        for method in operations
    ]
    # The UI routes are not in the OpenAPI document.
    reported_methods = (error.headers or {}).get("Allow", "GET").split(", ")
    return ", ".join(sorted(methods or set(reported_methods) - {"HEAD"}))


def _build_problem_response(problem: Problem, path: str) -> Response:
    status, code, detail, headers = problem
    if path == "/v2" or path.startswith("/v2/"):
        # The protocol has no 422, and KServe reads the message only with exactly this media type.
        status = HTTPStatus.BAD_REQUEST if status == HTTPStatus.UNPROCESSABLE_ENTITY else status
        content = write_json({"error": detail, "code": code})
        return Response(content, status, headers, "application/json")
    title = HTTPStatus(status).phrase
    if is_page_path(path):
        template = "sign_in.html" if status == HTTPStatus.UNAUTHORIZED else "error.html"
        page = render_response(template, status, title=title, detail=detail, next="", failed=False)
        page.headers.update(headers)
        return page
    body = {"type": "about:blank", "title": title, "status": status, "code": code, "detail": detail}
    return Response(write_json(body), status, headers, MEDIA_TYPE)
