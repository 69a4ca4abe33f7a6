"""Aggregates samples and merges them into the store, in the background of all requests."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from normserve.drift.backlog import MAX_BACKLOG_BYTES, Backlog
from normserve.drift.baseline import build_baseline
from normserve.drift.sampler import SampleBuffer, Sampler, SampleSource
from normserve.drift.timeline import Timeline
from normserve.errors import Unavailable
from normserve.normalizer import Normalizer
from normserve.utils.cache import BoundedCache
from normserve_service.drift.windows import get_retention_tiers
from normserve_service.runtime.threads import ThreadPool
from normserve_service.serving.registry import Registry
from normserve_service.store.drift_tables import Bucket, DriftTimelineTable
from normserve_service.store.records import VersionKey
from normserve_service.store.store import Store

# Aggregates that are not stored yet, each with its version and its member.
type PendingTimelines = list[tuple[VersionKey, str, Timeline]]
# The versions that share a cost, each with its weight.
type CostShares = list[tuple[VersionKey, float]]

_ROUND_SECONDS = 2.0
# `close` waits this long for each of its writes.
_CLOSE_TIMEOUT_SECONDS = 1.0
# A timeline that ended longer ago than this was delayed, and is not moved to a later slot.
_RECENT_SECONDS = 10.0
# Each write puts the full bucket into the database's write-ahead log. After a large write, the
# version is therefore throttled, and its samples in the meantime are merged into one write.
_STORED_BYTES_PER_SECOND = 6000
_MAX_THROTTLE_SECONDS = 240
# A bucket's counts are stored in 32 bits, so a bucket with this many rows accepts no more.
_MAX_BUCKET_ROWS = 2**32 - 1
_MAX_RECEIVED_IDS = 20_000
# A write holds the store's only lock, so a multi with thousands of members is written in batches.
_TIMELINES_PER_WRITE = 32
_SECONDS_BETWEEN_WRITES = 0.005

logger = logging.getLogger(__name__)


class DriftRecorder:
    """Collects one worker's samples and its clients' aggregates, and stores them in rounds.

    A round runs every `round_seconds`. `clock` returns the Unix time, for retention and throttling.
    """

    def __init__(
        self,
        sampler: Sampler[VersionKey],
        registry: Registry,
        store: Store,
        retention_seconds: int,
        *,
        clock: Callable[[], float] = time.time,
        round_seconds: float = _ROUND_SECONDS,
    ) -> None:
        self._clock, self._round_seconds = clock, round_seconds
        self._sampler, self._registry, self._store = sampler, registry, store
        self._retention = retention_seconds
        self._tiers = get_retention_tiers(retention_seconds)
        # Two threads, so that samples are still aggregated on time while the store is frozen.
        self._aggregation_threads = ThreadPool("drift", 1)
        self._store_threads = ThreadPool("drift-store", 1)
        # Merging timelines runs on a thread, so they are queued here until the next round.
        self._incoming: PendingTimelines = []
        self._received_bytes = 0
        self._received_ids: BoundedCache[tuple[VersionKey, str], bool] = BoundedCache(
            _MAX_RECEIVED_IDS
        )
        # By version and member, in the finest buckets.
        self._backlog: Backlog[tuple[VersionKey, str]] = Backlog()
        self._throttled_until: dict[VersionKey, float] = {}
        self._is_failing = False
        self._store_task: asyncio.Task[None] | None = None

    def receive_aggregates(
        self, version_key: VersionKey, aggregates_id: str, timelines: list[tuple[str, Timeline]]
    ) -> None:
        """Queue a client's `timelines`, unless `aggregates_id` is a duplicate or they expired."""
        if self._received_ids.get((version_key, aggregates_id)):
            return
        if self._received_bytes > MAX_BACKLOG_BYTES:
            raise Unavailable(f"The queue of drift aggregates exceeds {MAX_BACKLOG_BYTES} bytes.")
        self._received_ids.put((version_key, aggregates_id), True, 1)
        oldest = self._clock() - self._retention
        for member, timeline in timelines:
            if all(segment.start_time > oldest for segment in timeline.segments):
                self._incoming.append((version_key, member, timeline))
                self._received_bytes += timeline.nbytes

    async def run(self) -> None:
        """Aggregate and store the samples every `round_seconds`, until cancelled."""
        while True:
            started_at = time.process_time()
            await asyncio.sleep(self._round_seconds)
            busy_seconds = time.process_time() - started_at
            try:
                await self._run_round(idle=max(0, self._round_seconds - busy_seconds))
            except Exception:
                logger.exception("A drift round failed, and its samples were dropped.")

    async def close(self) -> None:
        """Flush the pending aggregates, with a timeout for each write."""
        for _ in range(2):
            self._throttled_until = {}
            await self._run_round()
            if self._store_task:
                await asyncio.wait([self._store_task], timeout=_CLOSE_TIMEOUT_SECONDS)
        self._aggregation_threads.close()
        self._store_threads.close()

    async def _run_round(self, idle: float = 0) -> None:
        if buffers := self._sampler.drain(self._round_seconds, idle):
            loaded = {
                source.version_key: self._registry.get_cached(source.version_key)
                for source in buffers
            }
            estimates = [(source.version_key, buffer.seconds) for source, buffer in buffers.items()]
            try:
                await self._run_and_charge(
                    self._aggregation_threads,
                    estimates,
                    lambda: self._add_to_backlog(aggregate_samples(buffers, loaded)),
                )
            finally:
                # The estimates are refunded only now, or the names would appear debt-free while
                # aggregating.
                for version_key, seconds in estimates:
                    self._sampler.charge(version_key.name, -seconds)
        incoming, self._incoming, self._received_bytes = self._incoming, [], 0
        if incoming:
            await self._aggregation_threads.run(self._add_to_backlog, incoming)
        now = self._clock()
        self._throttled_until = {
            version_key: end for version_key, end in self._throttled_until.items() if end > now
        }
        due_keys = [
            key for key in self._backlog.list_keys() if key[0][0] not in self._throttled_until
        ]
        if due_keys and (self._store_task is None or self._store_task.done()):
            pending = [(*key[0], self._backlog.pop(key)) for key in due_keys]
            self._store_task = asyncio.create_task(self._store_timelines(pending))

    async def _store_timelines(self, pending: PendingTimelines) -> None:
        written_bytes: Counter[VersionKey] = Counter()
        try:
            while pending:
                batch = pending[:_TIMELINES_PER_WRITE]
                cost_shares: CostShares = [
                    (version_key, timeline.nbytes) for version_key, _, timeline in batch
                ]
                merge = partial(
                    self._merge_into_buckets, pending=batch, written_bytes=written_bytes
                )
                write = partial(self._store.write_drift, merge)
                await self._run_and_charge(self._store_threads, cost_shares, write)
                pending = pending[_TIMELINES_PER_WRITE:]
                if pending:
                    await asyncio.sleep(_SECONDS_BETWEEN_WRITES)
            self._is_failing = False
        except Unavailable as error:
            if not self._is_failing:
                logger.warning("Cannot store the drift aggregates, and will retry: %s", error)
            self._is_failing = True
            self._incoming += pending
            return
        for version_key, nbytes in written_bytes.items():
            throttle_seconds = min(nbytes / _STORED_BYTES_PER_SECOND, _MAX_THROTTLE_SECONDS)
            self._throttled_until[version_key] = (
                self._clock() + throttle_seconds - self._round_seconds
            )

    async def _run_and_charge(
        self, threads: ThreadPool, cost_shares: CostShares, work: Callable[[], object]
    ) -> None:
        """Run `work` on `threads`, and charge its processor time in proportion to `cost_shares`."""
        spent_seconds = 0.0

        def run_timed() -> None:
            nonlocal spent_seconds
            started_at = time.thread_time()
            try:
                work()
            finally:
                spent_seconds = time.thread_time() - started_at

        try:
            await threads.run(run_timed)
        finally:
            total = sum(weight for _, weight in cost_shares) or 1
            for version_key, weight in cost_shares:
                self._sampler.charge(version_key.name, spent_seconds * weight / total)

    def _add_to_backlog(self, timelines: PendingTimelines) -> None:
        min_width = min(self._tiers)
        recent_since = self._clock() - _RECENT_SECONDS

        def get_slot_start(version_key: VersionKey, end_time: float) -> int:
            # Aggregates that a client delayed during an outage keep their original time.
            throttled_until = (
                self._throttled_until.get(version_key, 0) if end_time > recent_since else 0
            )
            return int(max(end_time, throttled_until)) // min_width * min_width

        self._backlog.add(
            (
                ((version_key, member), get_slot_start(version_key, _get_end_time(timeline))),
                timeline,
            )
            for version_key, member, timeline in timelines
        )

    def _merge_into_buckets(
        self,
        table: DriftTimelineTable,
        pending: PendingTimelines,
        written_bytes: Counter[VersionKey],
    ) -> None:
        now = self._clock()
        table.delete_expired(now)
        parts: defaultdict[tuple[VersionKey, Bucket], list[Timeline]] = defaultdict(list)
        for version_key, member, timeline in pending:
            for width in self._tiers:
                start = int(_get_end_time(timeline)) // width * width
                parts[version_key, Bucket(member, width, start)].append(timeline)
        # A version may have been deleted since.
        existing_versions = {
            version_key
            for version_key in {version_key for version_key, _ in parts}
            if table.has_version(version_key)
        }
        for (version_key, bucket), timelines in parts.items():
            expires = bucket.start + bucket.width + self._tiers[bucket.width]
            if version_key in existing_versions and expires > now:
                stored = table.get(version_key, bucket)
                stored_timelines = [Timeline.loads(stored)] if stored else []
                total = Timeline.merge_all([*stored_timelines, *timelines])
                if sum(segment.aggregate.rows for segment in total.segments) <= _MAX_BUCKET_ROWS:
                    content = total.dumps()
                    table.put(version_key, bucket, content, expires)
                    written_bytes[version_key] += len(content)


def aggregate_samples(
    buffers: dict[SampleSource[VersionKey], SampleBuffer],
    loaded: dict[VersionKey, Normalizer | None],
) -> PendingTimelines:
    """Aggregate the samples of the versions that are still loaded."""
    timelines: PendingTimelines = []
    for source, buffer in buffers.items():
        if normalizer := loaded[source.version_key]:
            get_baseline = partial(build_baseline, normalizer, source.member)
            timelines.append(
                (
                    source.version_key,
                    source.member,
                    buffer.to_timeline(source.columns, get_baseline),
                )
            )
    return timelines


def _get_end_time(timeline: Timeline) -> float:
    return max(segment.end_time for segment in timeline.segments)
