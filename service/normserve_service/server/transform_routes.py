"""Serves apply, revert and infer as plain ASGI, since FastAPI's overhead would dominate them."""

import re
from typing import Any
from urllib.parse import unquote

from starlette.types import Receive, Send

from normserve.data.transform_options import Direction
from normserve.errors import InvalidName
from normserve.utils.cache import memoize
from normserve.utils.messages import format_value
from normserve_service.api.http.bodies import read_body
from normserve_service.api.http.dependencies import Caller
from normserve_service.api.http.headers import Headers
from normserve_service.api.http.transforms import (
    TransformRequest,
    TransformRoute,
    handle_transform,
    handle_transform_off_loop,
)
from normserve_service.api.inference.infer import parse_infer_route
from normserve_service.api.rest.transforms import parse_transform_route
from normserve_service.runtime.admission import NeedsThread, RequestLimits
from normserve_service.service import Service

_TRANSFORM_PATH = re.compile(r"/v1/normalizers/([^/]+)/(apply|revert)")
_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
# Up to this size, joining a response's chunks is cheaper than a system call for each.
_MAX_JOINED_BYTES = 2**16


def get_route_template(path: str) -> str | None:
    """Return the route template that `path` matches, even if its ref is invalid, or None."""
    if match := _TRANSFORM_PATH.fullmatch(path):
        return f"/v1/normalizers/{{ref}}/{match[2]}"
    return "/v2/models/{ref}/infer" if _INFER_PATH.fullmatch(path) else None


def reject_encoded_slash(raw_path: bytes) -> None:
    """Raise `InvalidName` if `raw_path` contains %2F, which would decode to a path separator."""
    if b"%2f" in raw_path.lower():
        path = unquote(raw_path.decode("latin-1"))
        raise InvalidName(
            f"A name must not contain a slash, but {format_value(path)} has an encoded one."
        )


@memoize(24 * 2**20)
def find_route(raw_path: bytes, query: bytes) -> TransformRoute | None:
    """Parse an apply, revert or infer URL. Return None for any other URL."""
    reject_encoded_slash(raw_path)
    path = unquote(raw_path.decode("latin-1"))
    template = get_route_template(path) or ""
    if match := _INFER_PATH.fullmatch(path):
        return parse_infer_route(template, match[1], match[2], query)
    if match := _TRANSFORM_PATH.fullmatch(path):
        direction: Direction = "apply" if match[2] == "apply" else "revert"
        return parse_transform_route(template, match[1], direction, query)
    return None


async def serve_route(
    service: Service,
    route: TransformRoute,
    headers: Headers,
    limits: RequestLimits,
    receive: Receive,
    send: Send,
    state: dict[str, Any],
) -> None:
    """Read the body, resolve the ref and send the response. Large work runs off the event loop."""
    body = await read_body(receive, headers, limits)
    resolved = await service.registry.resolve(route.ref)
    state["served"] = resolved.version_key  # For the log and the span, also if the rest fails.
    request = TransformRequest(route, headers, body, resolved, limits, service.sampler)
    try:
        reply = handle_transform(request)
    except NeedsThread:
        reply = None  # Retry outside this block, so that the traceback is released first.
    if reply is None:
        caller = Caller(receive, service.processes, state["identity"])
        reply = await caller.cancel_on_disconnect(handle_transform_off_loop(request, service))
    service.metrics.events["unseen_group_rows"] += reply.unseen_count
    content_length = sum(map(len, reply.chunks))
    *chunks, last_chunk = (
        [b"".join(reply.chunks)] if content_length <= _MAX_JOINED_BYTES else reply.chunks
    )
    response_headers = [*reply.headers, (b"content-length", b"%d" % content_length)]
    await send({"type": "http.response.start", "status": 200, "headers": response_headers})
    for chunk in chunks:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": last_chunk})
