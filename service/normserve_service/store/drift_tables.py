"""The drift tables: input aggregates as opaque bytes per time bucket, and policies as JSON."""

import json
from collections.abc import Collection
from dataclasses import asdict
from typing import NamedTuple

from normserve.drift.policy import Policy
from normserve_service.store.database import Query
from normserve_service.store.records import VersionKey


class Bucket(NamedTuple):
    """A time interval in which the inputs of one member are aggregated."""

    member: str
    # Both are in seconds. `start` is a Unix time.
    width: int
    start: int


class DriftTimelineTable:
    def __init__(self, query: Query) -> None:
        self._query = query

    def get(self, version_key: VersionKey, bucket: Bucket) -> bytes | None:
        sql = (
            "SELECT content FROM drift_timelines"
            " WHERE name = ? AND version = ? AND member = ? AND width = ? AND start = ?"
        )
        rows = self._query(sql, version_key.name, version_key.version, *bucket)
        return bytes(rows[0][0]) if rows else None

    def list_buckets_since(
        self, version_key: VersionKey, width: int, since_time: float
    ) -> list[tuple[str, int, bytes]]:
        """Return (member, start, content) of the `width` buckets that end after `since_time`."""
        sql = (
            "SELECT member, start, content FROM drift_timelines"
            " WHERE name = ? AND version = ? AND width = ? AND start > ? ORDER BY start"
        )
        return self._query(
            sql, version_key.name, version_key.version, width, int(since_time) - width
        )

    def list_recently_used(
        self, width: int, since_time: float
    ) -> list[tuple[VersionKey, str | None]]:
        """Return each version with inputs after `since_time` and its actor, most recent first."""
        sql = (
            "SELECT v.name, v.version, v.checksum, a.actor FROM versions v JOIN"
            " (SELECT name, version, MAX(start) AS latest FROM drift_timelines"
            " WHERE width = ? AND start > ? GROUP BY name, version) d"
            " ON d.name = v.name AND d.version = v.version"
            " LEFT JOIN version_actors a ON a.name = v.name AND a.version = v.version"
            " ORDER BY d.latest DESC, v.name, v.version DESC"
        )
        rows = self._query(sql, width, int(since_time) - width)
        return [(VersionKey(*version_key), actor) for *version_key, actor in rows]

    def list_used_versions(self, name: str, width: int, since_time: float) -> list[int]:
        """Return the version numbers of `name` that have had inputs after `since_time`."""
        sql = (
            "SELECT DISTINCT version FROM drift_timelines"
            " WHERE name = ? AND width = ? AND start > ?"
        )
        return sorted(
            number for (number,) in self._query(sql, name, width, int(since_time) - width)
        )

    def has_version(self, version_key: VersionKey) -> bool:
        sql = "SELECT 1 FROM versions WHERE name = ? AND version = ? AND checksum = ?"
        return bool(self._query(sql, *version_key))

    def put(self, version_key: VersionKey, bucket: Bucket, content: bytes, expires_at: int) -> None:
        sql = (
            "INSERT INTO drift_timelines VALUES (?, ?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (name, version, member, width, start)"
            " DO UPDATE SET content = excluded.content"
        )
        self._query(sql, version_key.name, version_key.version, *bucket, expires_at, content)

    def delete_expired(self, now: float) -> None:
        self._query("DELETE FROM drift_timelines WHERE expires < ?", int(now))


class DriftPolicyTable:
    def __init__(self, query: Query) -> None:
        self._query = query

    def get(self, name: str) -> Policy:
        """Return the policy of `name`, or the default policy if none is stored."""
        return self.get_many([name])[name]

    def get_many(self, names: Collection[str]) -> dict[str, Policy]:
        placeholders = ", ".join("?" * len(names))
        sql = f"SELECT name, policy FROM drift_policies WHERE name IN ({placeholders})"
        stored = dict(self._query(sql, *names)) if names else {}
        return {name: Policy(**json.loads(stored.get(name, "{}"))) for name in names}

    def put(self, name: str, policy: Policy) -> None:
        self.delete(name)
        self._query("INSERT INTO drift_policies VALUES (?, ?)", name, json.dumps(asdict(policy)))

    def delete(self, name: str) -> None:
        self._query("DELETE FROM drift_policies WHERE name = ?", name)
