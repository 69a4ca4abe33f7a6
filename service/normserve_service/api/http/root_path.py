"""The path prefix of a reverse proxy. The proxy strips it, and generated links must add it."""

from contextvars import ContextVar

from starlette.requests import Request

# The current request's prefix: empty, or like "/normserve".
ROOT_PATH: ContextVar[str] = ContextVar("root_path", default="")


def add_root_path(path: str) -> str:
    """Return the route `path` with the proxy's prefix."""
    return ROOT_PATH.get() + path


def get_route_path(request: Request) -> str:
    """Return a request's path without the prefix, which ASGI includes."""
    path: str = request.scope["path"]
    return path.removeprefix(ROOT_PATH.get())
