"""A minimal ASGI application: it reads the body, and responds to `/N` with N cached bytes."""

from functools import cache
from typing import Any


@cache
def _build_response(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    body = b"\1" * int(path[1:] or 0)
    headers = [(b"content-length", b"%d" % len(body))]
    return (
        {"type": "http.response.start", "status": 200, "headers": headers},
        {"type": "http.response.body", "body": body},
    )


async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
    if scope["type"] == "http":
        while (await receive()).get("more_body"):
            pass
        start, body = _build_response(scope["path"])
        await send(start)
        await send(body)
