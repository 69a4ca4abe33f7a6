"""The state that both clients share: settings, and a connection pool for each process."""

import os
import re
from collections.abc import Callable
from time import monotonic
from typing import Any
from weakref import WeakSet, finalize

import httpx

from normserve.errors import InvalidInput, LimitExceeded, NormserveError
from normserve.spec.options import parse_positive_number, parse_value
from normserve.utils.cache import BoundedCache
from normserve.utils.messages import format_value
from normserve_client.exchange import Cache, CallSteps, Request, RequestFlow, run_with_retries
from normserve_client.watching import Watch

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT_SECONDS = 30.0
DEFAULT_RETRIES = 3
_MAX_QUERY_LENGTH = 60_000
_CACHE_BYTES = 64 * 2**20
# Pools inherited through fork. They stay referenced, so that the parent's sockets are not closed.
_inherited_pools: list[object] = []
# Maps the id of a custom transport to the pid that first used it. Clients may share a transport.
_transport_owner_pids: dict[int, int] = {}
_SOCKETLESS_TRANSPORTS = (httpx.MockTransport, httpx.ASGITransport, httpx.WSGITransport)


class BaseClient[Pool: (httpx.Client, httpx.AsyncClient)]:
    """The part of a client that does no I/O."""

    _pool_class: Callable[..., Pool]

    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
        retries: int = DEFAULT_RETRIES,
        deadline: float | None = None,
        **httpx_options: Any,
    ) -> None:
        self._url = _resolve_url(url)
        self._authorization = _build_authorization_header(key)
        self._retries = retries
        self._deadline = _parse_deadline(deadline)
        self._options = {"timeout": timeout, **httpx_options}
        # A key from the environment stays out of pickles.
        self._settings = self._options | {"key": key, "retries": retries, "deadline": deadline}
        custom_transports = (
            httpx_options.get("transport"),
            *(httpx_options.get("mounts") or {}).values(),
        )
        self._transports = [
            transport
            for transport in custom_transports
            if transport is not None and type(transport) not in _SOCKETLESS_TRANSPORTS
        ]
        self._followers: WeakSet[Any] = WeakSet()
        self._watches: WeakSet[Watch] = WeakSet()
        self._connect()

    def __getstate__(self) -> dict[str, Any]:
        return {"url": self._url, **self._settings}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        BaseClient.__init__(self, **settings)

    def _connect(self) -> None:
        pool = self._pool_class(base_url=self._url, **self._options)
        pool.headers.update(self._authorization)
        self._pool: Pool = pool
        self._cache: Cache = BoundedCache(_CACHE_BYTES)
        self._pid = os.getpid()

    def _start_call[Result](
        self, call: RequestFlow[Result], deadline: float | None
    ) -> CallSteps[Result]:
        """Start `call`, after replacing a connection pool that was inherited through fork."""
        for transport in self._transports:
            _claim_transport(transport)
        if self._pid != os.getpid():
            _inherited_pools.append(self._pool)
            self._connect()
        seconds = self._deadline if deadline is None else _parse_deadline(deadline)
        return run_with_retries(call, self._retries, self._cache, seconds)

    def _adopt(self, follower: object) -> None:
        self._followers.add(follower)

    def _close_watches(self) -> None:
        for watch in list(self._watches):
            watch.close_with_client()

    def _close_followers(self) -> bool:
        """Close the followers, and return whether this process owns the connection pool."""
        for follower in list(self._followers):
            follower.close()
        return self._pid == os.getpid()

    def _build_request_arguments(self, request: Request) -> dict[str, Any]:
        query = {key: value for key, value in request.query.items() if value is not None}
        if len(str(httpx.QueryParams(query))) > _MAX_QUERY_LENGTH:
            raise LimitExceeded(
                "The options are too long for a URL. Send only the columns to be fitted, instead "
                "of naming so many."
            )
        arguments = {
            "method": request.method,
            "url": request.path,
            "params": query or None,
            "headers": request.headers,
        }
        if request.deadline_at is None:
            return arguments
        timeouts = _DeadlineTimeouts(self._pool.timeout.as_dict(), request.deadline_at)
        return arguments | {"extensions": {"timeout": timeouts}}


class _DeadlineTimeouts(dict[str, Any]):
    """Caps the timeout that httpx reads for each request phase at the time until the deadline."""

    def __init__(self, base_timeouts: dict[str, Any], deadline_at: float) -> None:
        super().__init__(base_timeouts)
        self._deadline_at = deadline_at

    def get(self, phase: str, default: Any = None, /) -> float:
        # A timeout of 0 would make the socket non-blocking instead.
        remaining_seconds = max(self._deadline_at - monotonic(), 1e-4)
        return float(min(super().get(phase) or remaining_seconds, remaining_seconds))


def _claim_transport(transport: object) -> None:
    """Record that this process uses `transport`. Raise an error if a parent process used it."""
    if id(transport) not in _transport_owner_pids:
        finalize(transport, _transport_owner_pids.pop, id(transport), None)
    if _transport_owner_pids.setdefault(id(transport), os.getpid()) != os.getpid():
        raise NormserveError(
            "The client's transport was used before this process was forked, so replies could go "
            "to the wrong process. Make a new client here, with a new transport."
        )


def _parse_deadline(deadline: float | None) -> float | None:
    return (
        None
        if deadline is None
        else min(parse_value("deadline", parse_positive_number, deadline), 1e6)
    )


def _resolve_url(url: str | None) -> str:
    url = url or os.environ.get("NORMSERVE_URL") or DEFAULT_URL
    if not url.lower().startswith(("http://", "https://")):
        raise InvalidInput(
            f"The URL must start with http:// or https://, but got {format_value(url)}."
        )
    return url


def _build_authorization_header(key: str | None) -> dict[str, str]:
    if not (key := os.environ.get("NORMSERVE_KEY") if key is None else key):
        return {}
    # Validate here, since httpx would include an invalid key in its error message.
    if not re.fullmatch("[!-~]+", key := key.strip()):
        raise InvalidInput("A key is printable ASCII without spaces.")
    return {"Authorization": f"Bearer {key}"}
