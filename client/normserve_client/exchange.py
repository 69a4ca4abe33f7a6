"""Sans-IO requests, responses and retries, shared by both clients.

Each call is a `RequestFlow`: a generator that yields a `Request` and is sent the
`BufferedResponse`. When wrapped in `run_with_retries`, it also yields the seconds to sleep.
"""

import json
import random
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from time import monotonic
from typing import Any, cast

import httpx
import numpy as np

from normserve.errors import NormserveError, Unavailable, get_error_class
from normserve.utils.cache import BoundedCache
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value

_RETRYABLE_STATUSES = (
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.2, 10.0
_ALIGNMENT = 64
# After each partial socket write, httpx copies the rest of the slice.
_SLICE_BYTES = 2**20
# A timeout restarts after each partial write, so the deadline is checked after this many bytes.
_DEADLINE_SLICE_BYTES = 2**16


@dataclass
class Request:
    """One HTTP request of a call, which either client can send."""

    method: str
    path: str
    query: Mapping[str, Any] = field(default_factory=dict)
    # Bytes, or a function that returns a new iterable of chunks for each attempt.
    body: bytes | Callable[[], Iterable[Buffer]] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    # False if the body has consumed an iterator, or if the caller does its own retrying.
    is_retryable: bool = True
    # The call's deadline on the monotonic clock.
    deadline_at: float | None = None

    def iter_until_deadline(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield `chunks`, and raise `httpx.TimeoutException` once the deadline has passed."""
        for chunk in chunks:
            if self.deadline_at is not None and monotonic() > self.deadline_at:
                raise httpx.TimeoutException("The deadline has passed.")
            yield chunk

    def with_idempotency_key(self) -> Request:
        """Add an idempotency key, so that the server applies a retried write only once."""
        self.headers["Idempotency-Key"] = str(uuid.uuid4())
        return self


class SlicedBody(httpx.SyncByteStream):
    """The body of a blocking request, in slices between which the deadline is checked."""

    def __init__(self, request: Request, chunks: Iterable[bytes]) -> None:
        self._request, self._chunks = request, chunks

    def __iter__(self) -> Iterator[bytes]:
        size = _SLICE_BYTES if self._request.deadline_at is None else _DEADLINE_SLICE_BYTES
        return self._request.iter_until_deadline(
            chunk[start : start + size]
            for chunk in self._chunks
            for start in range(0, len(chunk), size)
        )


class BufferedResponse:
    """A response whose body has been read completely."""

    def __init__(self, response: httpx.Response, chunks: list[bytes]) -> None:
        self.status = response.status_code
        self.headers = response.headers
        self._chunks = chunks

    def read_content(self) -> memoryview:
        """Return the body in aligned, writable memory, so that an array can be a view of it."""
        # A tensor's data comes last, so aligning the end aligns the array.
        length = sum(map(len, self._chunks))
        memory = np.empty(length + _ALIGNMENT, np.uint8)
        start = -(memory.ctypes.data + length) % _ALIGNMENT
        content = memory[start : start + length].data
        position = 0
        for chunk in self._chunks:
            content[position : position + len(chunk)] = chunk
            position += len(chunk)
        return content

    def parse_json(self) -> Any:
        try:
            return json.loads(b"".join(self._chunks))
        except ValueError as error:
            raise self._build_foreign_response_error() from error

    def get_version(self) -> int:
        try:
            return int(self.headers["Normalizer-Version"])
        except (KeyError, ValueError) as error:
            raise self._build_foreign_response_error() from error

    def to_error(self) -> NormserveError:
        if not self.headers.get("Content-Type", "").startswith("application/problem+json"):
            return self._build_foreign_response_error()
        problem = self.parse_json()
        hint = ""
        if self.status == HTTPStatus.UNAUTHORIZED:
            hint = " The client reads the key from NORMSERVE_KEY."
        return get_error_class(problem.get("code"))(f"{problem.get('detail', problem)}{hint}")

    def _build_foreign_response_error(self) -> NormserveError:
        start = b"".join(self._chunks[:1])[:200].decode(errors="replace")
        return (Unavailable if self.status in _RETRYABLE_STATUSES else NormserveError)(
            f"The response is not from normserve: status {self.status}, {format_value(start)}. "
            "Check the URL, and any proxy on the way."
        )


type RequestFlow[Result] = Generator[Request, BufferedResponse, Result]
type SendResult = BufferedResponse | httpx.RequestError
type CallSteps[Result] = Generator[Request | float, SendResult | None, Result]
# What a client caches for each ref between calls.
type Cache = BoundedCache[str, Any]

_CACHE_REQUEST = Request("", "")


def get_client_cache() -> RequestFlow[Cache]:
    """Return the cache of the client that runs this call."""
    return cast(Cache, (yield _CACHE_REQUEST))


def run_with_retries[Result](
    call: RequestFlow[Result], retries: int, cache: Cache, deadline: float | None
) -> CallSteps[Result]:
    """Run `call`, retrying each failed request up to `retries` times within `deadline`.

    Retries are safe, since writes have an idempotency key. The final error of a request is thrown
    into `call`, which may handle it.
    """
    deadline_at = None if deadline is None else monotonic() + deadline
    try:
        request = next(call)
        while True:
            try:
                response: Any = (
                    cache
                    if request is _CACHE_REQUEST
                    else (yield from _send_with_retries(request, retries, deadline_at))
                )
            except NormserveError as error:
                request = call.throw(error)
            else:
                request = call.send(response)
    except StopIteration as stop:
        result: Result = stop.value
        return result


def _send_with_retries(
    request: Request, retries: int, deadline_at: float | None
) -> CallSteps[BufferedResponse]:
    attempt = 0
    request.deadline_at = deadline_at
    while True:
        send_result = yield request
        if isinstance(send_result, BufferedResponse):
            is_success = send_result.status < HTTPStatus.MULTIPLE_CHOICES
            if is_success or send_result.status == HTTPStatus.NOT_MODIFIED:
                return send_result
            if send_result.status not in _RETRYABLE_STATUSES:
                raise send_result.to_error()
        backoff_seconds = _get_backoff_seconds(attempt, send_result)
        is_past_deadline = deadline_at is not None and monotonic() + backoff_seconds >= deadline_at
        if attempt >= retries or not request.is_retryable or is_past_deadline:
            if isinstance(send_result, BufferedResponse):
                raise send_result.to_error()
            raise _build_unreachable_error(
                send_result, attempt + 1, is_past_deadline
            ) from send_result
        yield backoff_seconds
        attempt += 1


def _get_backoff_seconds(attempt: int, send_result: SendResult | None) -> float:
    retry_after = (
        send_result.headers.get("Retry-After", "")
        if isinstance(send_result, BufferedResponse)
        else ""
    )
    seconds = (
        int(retry_after)
        if retry_after.isdecimal()
        else _INITIAL_BACKOFF_SECONDS * 2 ** min(attempt, 10)
    )
    # The jitter keeps clients that failed together from retrying together.
    return float(min(seconds, _MAX_BACKOFF_SECONDS) * random.SystemRandom().uniform(1, 1.5))


def _build_unreachable_error(
    error: httpx.RequestError | None, attempt_count: int, is_past_deadline: bool
) -> Unavailable:
    where = ""
    with suppress(RuntimeError):  # An error caused by the deadline has no request.
        where = f" from {error.request.url.netloc.decode()}" if error else ""
    if is_past_deadline:
        where += " before the deadline,"
    count = "1 attempt" if attempt_count == 1 else f"{attempt_count} attempts"
    return Unavailable(f"No response{where} in {count}: {error!r}.")
