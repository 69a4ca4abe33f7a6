"""The records that the store accepts and returns, and its timestamp format."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import NamedTuple


@dataclass(frozen=True)
class NewVersion:
    kind: str
    digest: str
    blob: bytes
    labels: dict[str, str]

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(self.blob).hexdigest()


@dataclass(frozen=True)
class Version:
    name: str
    version: int
    kind: str
    digest: str
    # The SHA-256 of the blob, which also covers the summary and the warnings.
    checksum: str
    created_at: str
    aliases: list[str]
    labels: dict[str, str]
    # The name of the API key that created this version, or None for an unnamed key.
    actor: str | None = None

    @property
    def version_key(self) -> VersionKey:
        return VersionKey(self.name, self.version, self.checksum)


@dataclass(frozen=True)
class AliasMove:
    # `version` is None if the move deleted the alias, and `previous_version` if it created it.
    version: int | None
    previous_version: int | None
    moved_at: str
    actor: str | None = None
    comment: str | None = None
    rollback: bool = False


class VersionKey(NamedTuple):
    """Identifies a version. It includes the checksum, as a restored database can reuse a number."""

    name: str
    version: int
    checksum: str


class WriteReply(NamedTuple):
    """The reply to a write, stored so that a repeated request gets the same reply."""

    status: int
    body: bytes = b""
    # Whether `body` is a description that was truncated before its spec.
    is_shortened: bool = False


class IdempotencyKey(NamedTuple):
    key: str
    # Distinguishes a replay from a different request with the same key.
    fingerprint: str


def make_timestamp(ago: timedelta = timedelta()) -> str:
    """Return now minus `ago` as fixed-width RFC 3339 in UTC, which sorts chronologically."""
    return _format_rfc3339(datetime.now(UTC) - ago)


def format_timestamp(unix_time: float) -> str:
    return _format_rfc3339(datetime.fromtimestamp(unix_time, UTC))


def _format_rfc3339(value: datetime) -> str:
    return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
