"""The request headers that the service reads."""

import itertools
import re
import secrets
from collections.abc import Iterable

type Headers = dict[bytes, bytes]
type HeaderList = list[tuple[bytes, bytes]]

REQUEST_ID = b"x-request-id"
# For infer: the length in bytes of the JSON that precedes the binary tensors.
JSON_LENGTH = b"inference-header-content-length"

# Access control, apply, revert and infer receive only these headers, so no other can affect their
# reply. The parser bypass relies on that, and uses these as its cache key.
RELEVANT_HEADERS = frozenset(
    (
        *(b"host", b"origin", b"authorization", b"cookie", REQUEST_ID),
        *(b"content-length", b"content-type", b"content-encoding", JSON_LENGTH),
        *(b"accept", b"accept-encoding", b"expect"),
    )
)
# Repeated lines of these headers are joined. For other headers, the last line wins.
_LIST_HEADERS = frozenset((b"accept", b"accept-encoding"))

_is_valid_request_id = re.compile(rb"[\w.:=+/-]{1,128}").fullmatch
_id_prefix = secrets.token_hex(6).encode()
_id_counter = itertools.count(1)


def filter_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Return the `headers` that are in `RELEVANT_HEADERS`."""
    filtered: Headers = {}
    for name, value in headers:
        if name in RELEVANT_HEADERS:
            if name in filtered and name in _LIST_HEADERS:
                filtered[name] += b"," + value
            else:
                filtered[name] = value
    return filtered


def choose_request_id(caller_id: bytes | None) -> bytes:
    """Return `caller_id` if it is safe for a header and a log, and otherwise a new id."""
    if caller_id and _is_valid_request_id(caller_id):
        return caller_id
    return b"%b-%x" % (_id_prefix, next(_id_counter))
