"""Replies to writes with an idempotency key, stored for a day or until the version is deleted."""

import re
from datetime import timedelta

from normserve.errors import IdempotencyMismatch
from normserve.refs import Ref
from normserve.utils.messages import format_value
from normserve_service.store.database import Query
from normserve_service.store.records import IdempotencyKey, WriteReply, make_timestamp

REPLY_LIFETIME = timedelta(days=1)
# A longer description is truncated at the marker. The rest can be rebuilt from the version.
_MAX_FULL_REPLY_BYTES, _SPEC_MARKER = 4096, b',"spec":{'
# The fingerprint prefix of a truncated reply.
_SHORTENED_PREFIX = "shortened:"
_VERSION_REF_PATTERN = re.compile(rb'{"name":"([^"]+)",(?:"alias":"[^"]+",)?"version":([0-9]+)')


def find_version_ref(body: bytes) -> Ref | None:
    """Return the version that the reply `body` describes, or None."""
    match = _VERSION_REF_PATTERN.match(body)
    return Ref(match[1].decode(), int(match[2])) if match else None


class ReplyTable:
    def __init__(self, query: Query, actor: str | None = None) -> None:
        self._query = query
        # Idempotency keys are namespaced by actor. A header value cannot contain a line break.
        self._prefix = f"{actor}\n" if actor else ""

    def get(self, idempotency: IdempotencyKey) -> WriteReply | None:
        """Return the stored reply or None.

        Raise `IdempotencyMismatch` if the fingerprint differs.
        """
        sql = "SELECT fingerprint, status, body FROM replies WHERE key = ?"
        for fingerprint, status, body in self._query(sql, self._prefix + idempotency.key):
            if fingerprint.removeprefix(_SHORTENED_PREFIX) != idempotency.fingerprint:
                raise IdempotencyMismatch(
                    f"The Idempotency-Key {format_value(idempotency.key)} was already used for a "
                    "different request. Send a new key with each new write."
                )
            return WriteReply(status, bytes(body), fingerprint.startswith(_SHORTENED_PREFIX))
        return None

    def put(self, idempotency: IdempotencyKey, reply: WriteReply) -> None:
        (key, fingerprint) = idempotency
        body = reply.body
        version_ref = find_version_ref(reply.body)
        key = self._prefix + key
        if (
            version_ref
            and len(body) > _MAX_FULL_REPLY_BYTES
            and (end := body.find(_SPEC_MARKER)) > 0
        ):
            fingerprint, body = _SHORTENED_PREFIX + fingerprint, body[:end]
        row = key, fingerprint, make_timestamp(), reply.status, body
        self._query("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", *row)
        if version_ref:
            self._query("INSERT INTO reply_versions VALUES (?, ?, ?)", key, *version_ref[:2])

    def delete_for_versions(self, condition: str, *values: object) -> None:
        """Delete the replies whose `name` and `version` match the SQL `condition`."""
        keys_sql = f"SELECT key FROM reply_versions WHERE {condition}"
        self._query(f"DELETE FROM replies WHERE key IN ({keys_sql})", *values)

    def delete_expired(self) -> None:
        self._query("DELETE FROM replies WHERE created_at < ?", make_timestamp(ago=REPLY_LIFETIME))
