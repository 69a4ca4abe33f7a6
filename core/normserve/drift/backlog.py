"""A bounded queue of aggregates that are pending storage or upload."""

from collections.abc import Hashable, Iterable

from normserve.drift.timeline import Timeline

MAX_BACKLOG_BYTES = 32 * 2**20
# A client's request has at most `MAX_REQUEST_PARTS` timelines, and takes no further timeline once
# it has reached `MAX_REQUEST_BYTES`.
MAX_REQUEST_PARTS = 256
MAX_REQUEST_BYTES = 8 * 2**20


class Backlog[Owner: Hashable]:
    """One timeline per owner and time slot. Above `MAX_BACKLOG_BYTES`, the oldest are dropped."""

    def __init__(self) -> None:
        self._timelines: dict[tuple[Owner, int], Timeline] = {}

    def add(self, timelines: Iterable[tuple[tuple[Owner, int], Timeline]]) -> None:
        """Merge each of `timelines` into the entry with its key, which is (owner, slot start)."""
        stored = self._timelines
        for key, timeline in timelines:
            stored[key] = Timeline.merge_all([stored[key], timeline]) if key in stored else timeline
        excess_bytes = sum(timeline.nbytes for timeline in stored.values()) - MAX_BACKLOG_BYTES
        # The newest entry is retained even if it alone exceeds the limit.
        for key in self.list_keys()[:-1]:
            if excess_bytes > 0:
                excess_bytes -= stored.pop(key).nbytes

    def list_keys(self) -> list[tuple[Owner, int]]:
        """Return the keys, the oldest first."""
        return sorted(self._timelines, key=lambda key: key[1])

    def pop(self, key: tuple[Owner, int]) -> Timeline:
        return self._timelines.pop(key)
