"""Remembers the request heads (the request line and the headers) that have been let in."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from normserve.errors import NormserveError
from normserve.utils.cache import BoundedCache
from normserve_service.api.http.headers import (
    RELEVANT_HEADERS,
    REQUEST_ID,
    HeaderList,
    Headers,
    filter_headers,
)
from normserve_service.api.http.transforms import TransformRoute

# The middleware's `admit`: from a path, a query and headers to their route, or an error.
type Admit = Callable[[bytes, bytes, Headers], TransformRoute | None]

_CACHE_BYTES = 32 * 2**20
# These change how the body arrives, so a request with one is always left to uvicorn.
_UNUSUAL = frozenset((b"content-encoding", b"transfer-encoding", b"expect"))
# The heeded headers that may differ between requests with one known head. The id is read anew each
# time. A cookie can only ever let a caller in, and a head is admitted without its cookie.
_MAY_DIFFER = frozenset((REQUEST_ID, b"cookie"))
# A head is known by these lines: all that the service or uvicorn would act on.
_DECIDING = RELEVANT_HEADERS - _MAY_DIFFER | _UNUSUAL | {b"connection", b"proxy-connection"}
# Any other line that is well formed, such as the ids that proxies and tracers set each time.
_OTHER_LINE = re.compile(
    rb"\r\n(?!(?:%b):)[\w-]+:[\t -~]*(?=\r\n)" % b"|".join(sorted(_DECIDING)), re.IGNORECASE
)
_LENGTH = re.compile(rb"\r\ncontent-length: ?([0-9]{1,7})\r\n", re.IGNORECASE)
_ID = re.compile(rb"\r\n%b:([^\r]*)" % REQUEST_ID, re.IGNORECASE)


@dataclass(frozen=True, eq=False, slots=True)
class KnownHead:
    """What the middleware made of a head, which holds for any length of body."""

    route: TransformRoute
    headers: Headers


class Recognized(NamedTuple):
    """One request's head, cut around the digits of its Content-Length, and what is known of it."""

    before: bytes
    after: bytes
    known: KnownHead
    request_id: bytes | None


class KnownHeads:
    def __init__(self, admit: Admit) -> None:
        self._admit = admit
        self._known: BoundedCache[bytes, KnownHead] = BoundedCache(_CACHE_BYTES)

    def recognize(self, head: bytes) -> Recognized | None:
        """Look up a head that may differ from a known one in its length and its other lines."""
        before, after = _around_length(head)
        if not after or (known := self._known.get(_OTHER_LINE.sub(b"", before + after))) is None:
            return None
        ids = _ID.findall(head)
        return Recognized(before, after, known, ids[-1].strip() if ids else None)

    def learn(self, head: bytes, url: bytes, parsed: HeaderList) -> None:
        """Remember the head of a POST that the parser has accepted, if the middleware does too."""
        before, after = _around_length(head)
        if not after or any(name in _UNUSUAL for name, _ in parsed):
            return
        headers = filter_headers(pair for pair in parsed if pair[0] not in _MAY_DIFFER)
        del headers[b"content-length"]
        path, _, query = url.partition(b"?")
        with suppress(NormserveError):  # The middleware is about to answer with the same error.
            if route := self._admit(path, query, headers):
                key = _OTHER_LINE.sub(b"", before + after)
                self._known.put(key, KnownHead(route, headers), 1024 + 8 * len(key))


def _around_length(head: bytes) -> tuple[bytes, bytes]:
    """Return the head before and after its Content-Length. Without one, nothing comes after."""
    found = _LENGTH.search(head)
    return (head[: found.start(1)], head[found.end(1) :]) if found else (head, b"")
