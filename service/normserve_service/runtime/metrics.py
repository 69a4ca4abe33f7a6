"""Prometheus metrics, aggregated across workers.

A request only increments a few Python numbers. With several workers, each writes its counters to a
file shortly after they change, and a scrape sums the files. prometheus_client's multiprocess mode,
a locked write to a mapped file per counter, would cost a fifth of a one-row request.
"""

import asyncio
import json
import logging
import os
import uuid
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric

from normserve_service.runtime.admission import AdmissionController

# The upper bounds of the duration histogram's buckets, in seconds.
_DURATION_BUCKETS = (
    *(1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3),
    *(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)
_PUBLISH_SECONDS = 0.05
_EVENTS = {
    "cache_hits": "Refs that were resolved and loaded without the store.",
    "cache_misses": "Refs that needed the store.",
    "stale_replies": "Refs that were served from the cache because the store was away.",
    "store_errors": "Reads and writes of the store that failed, or were given up on.",
    "unseen_group_rows": "Rows that got the pooled statistics, as the fit lacks their group.",
    "shortcut_replies": "Requests that were answered without the HTTP parser.",
    "template_replies": "Those of them that were answered from a template, without decoding.",
    "shortcut_failures": "Requests that went the whole way because a shortcut broke.",
}
_GAUGES = {
    "bytes_in_flight": "What large requests hold or have claimed.",
    "fits_in_flight": "Fits whose data is being received.",
    "workers": "Worker processes.",
}

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _RequestStats:
    buckets: list[int] = field(default_factory=lambda: [0] * (len(_DURATION_BUCKETS) + 1))
    seconds: float = 0.0
    received_bytes: int = 0
    sent_bytes: int = 0


class Metrics:
    """One worker's counters. They are accessed only from the event loop."""

    def __init__(self, admission: AdmissionController, shared_directory: Path | None) -> None:
        self.events = dict.fromkeys(_EVENTS, 0)
        self._admission = admission
        self._request_stats: defaultdict[tuple[str, str, int], _RequestStats] = defaultdict(
            _RequestStats
        )
        # The file outlives its worker, since a counter must never decrease.
        self._file = shared_directory and shared_directory / f"{uuid.uuid4().hex}.json"
        self._publish_timer: asyncio.TimerHandle | None = None
        self.publish()

    def record_request(
        self,
        route: str,
        method: str,
        status: int,
        seconds: float,
        received_bytes: int,
        sent_bytes: int,
    ) -> None:
        """Count a finished request. `route` is a template, so that the labels are bounded."""
        stats = self._request_stats[route, method, status]
        stats.buckets[bisect_left(_DURATION_BUCKETS, seconds)] += 1
        stats.seconds += seconds
        stats.received_bytes += received_bytes
        stats.sent_bytes += sent_bytes
        self.schedule_publish()

    def schedule_publish(self) -> None:
        """Schedule a call of `publish`, unless one is pending."""
        if self._file and self._publish_timer is None:
            self._publish_timer = asyncio.get_running_loop().call_later(
                _PUBLISH_SECONDS, self.publish
            )

    def publish(self) -> None:
        """Write this worker's counters to its file, for the other workers to read."""
        self._publish_timer = None
        if self._file:
            if self._admission.request_count:  # Requests in flight change the gauges silently.
                self.schedule_publish()
            partial_path = self._file.with_suffix(".partial")
            try:
                partial_path.write_text(json.dumps(self._take_snapshot()))
                partial_path.replace(self._file)
            except OSError as error:
                logger.debug("The metrics cannot be shared: %s", error)

    async def collect(self) -> list[Metric]:
        """Return the metrics, summed over the replica's workers."""
        snapshots = []
        if self._file:
            # Wait for the other workers to publish the requests that finished before the scrape.
            await asyncio.sleep(2 * _PUBLISH_SECONDS)
            other_files = set(self._file.parent.glob("*.json")) - {self._file}
            snapshots = [json.loads(path.read_bytes()) for path in other_files]
        return list(_build_metric_families([self._take_snapshot(), *snapshots]))

    def _take_snapshot(self) -> dict[str, Any]:
        gauges = self._admission.bytes_in_flight, len(self._admission.fits), 1
        return {
            "pid": os.getpid(),
            "events": self.events,
            "gauges": dict(zip(_GAUGES, gauges, strict=True)),
            "tallies": [
                (labels, stats.buckets, stats.seconds, stats.received_bytes, stats.sent_bytes)
                for labels, stats in self._request_stats.items()
            ],
        }


def _build_metric_families(snapshots: list[dict[str, Any]]) -> Iterator[Metric]:
    requests: Counter[tuple[str, ...]] = Counter()
    routes: defaultdict[str, _RequestStats] = defaultdict(_RequestStats)
    for snapshot in snapshots:
        for (route, method, status), buckets, seconds, received_bytes, sent_bytes in snapshot[
            "tallies"
        ]:
            requests[route, method, str(status)] += sum(buckets)
            total = routes[route]
            total.buckets = [a + b for a, b in zip(total.buckets, buckets, strict=True)]
            total.seconds += seconds
            total.received_bytes += received_bytes
            total.sent_bytes += sent_bytes

    label_names = ["route", "method", "status"]
    request_counter = CounterMetricFamily("normserve_requests", "Requests.", labels=label_names)
    for labels, count in sorted(requests.items()):
        request_counter.add_metric(labels, count)
    help_text = "From a request's head to its reply."
    durations = HistogramMetricFamily(
        "normserve_request_duration_seconds", help_text, labels=["route"]
    )
    request_bytes = CounterMetricFamily(
        "normserve_request_bytes", "Of bodies, as sent.", labels=["route"]
    )
    response_bytes = CounterMetricFamily(
        "normserve_response_bytes", "Of bodies, as sent.", labels=["route"]
    )
    bounds = [*(str(float(bound)) for bound in _DURATION_BUCKETS), "+Inf"]
    for route, total in sorted(routes.items()):
        cumulative = list(zip(bounds, accumulate(total.buckets), strict=True))
        durations.add_metric([route], cumulative, total.seconds)
        request_bytes.add_metric([route], total.received_bytes)
        response_bytes.add_metric([route], total.sent_bytes)
    yield from (request_counter, durations, request_bytes, response_bytes)

    for name, help_text in _EVENTS.items():
        count = sum(snapshot["events"][name] for snapshot in snapshots)
        yield CounterMetricFamily(f"normserve_{name}", help_text, count)
    live_snapshots = [snapshot for snapshot in snapshots if _is_process_alive(snapshot["pid"])]
    for name, help_text in _GAUGES.items():
        value = sum(snapshot["gauges"][name] for snapshot in live_snapshots)
        yield GaugeMetricFamily(f"normserve_{name}", help_text, value)


def _is_process_alive(pid: int) -> bool:
    if os.name == "posix":  # On other systems, signal 0 would terminate the process.
        with suppress(PermissionError):
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return False
    return True
