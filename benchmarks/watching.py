"""The overhead of `load(ref, watch=True)` on an in-process apply."""

from collections.abc import Iterator
from functools import partial
from time import perf_counter, sleep
from typing import Any

import numpy as np

from benchmarks.measure import OURS, ResultRow, measure_interleaved, report_time_ratio
from benchmarks.servers import WRITE_KEY, run_normserve_server
from benchmarks.workloads import make_rows
from normserve import Normalizer
from normserve.drift.watcher import ROUND_SECONDS
from normserve_client import Client

_UNWATCHED = "unwatched"
_NAMES = [f"x{index}" for index in range(64)]
_BURSTS_PER_SECOND, _SECONDS = 200, 4 * ROUND_SECONDS


def run() -> Iterator[ResultRow]:
    train, narrow = make_rows(5000), make_rows(5000)[:, :8]
    wide = np.tile(train[:500], 16)
    shops = np.arange(len(train)) % 100
    workloads: dict[str, tuple[Any, dict[str, Any], Any, dict[str, Any]]] = {
        "one row of 8": (narrow, {}, narrow[:1].copy(), {}),
        "one row of 64": (train, {}, train[:1], {}),
        "one row of 1,024": (wide, {}, wide[:1], {}),
        "one record of 64": (
            train,
            {"columns": _NAMES},
            dict(zip(_NAMES, train[0].tolist(), strict=True)),
            {},
        ),
        "one row of 64 in a group": (train, {"groups": shops}, train[:1], {"group": 7}),
        "1,000 rows of 64": (train, {}, train[:1000], {}),
    }
    with run_normserve_server() as server, Client(server.url, key=WRITE_KEY) as client:
        for workload, (fit_data, spec, data, options) in workloads.items():
            client.fit("a", fit_data, kind="standardize", **spec)
            loaded = {OURS: client.load("a", watch=True), _UNWATCHED: client.load("a")}
            timers = {
                contender: partial(_time_apply_burst, normalizer, data, options)
                for contender, normalizer in loaded.items()
            }
            samples = measure_interleaved(timers, int(_SECONDS * _BURSTS_PER_SECOND / 2))
            yield report_time_ratio(f"Watched, {workload}", samples, _UNWATCHED, 1.2)
            if workload == "one row of 64":
                timers = {
                    contender: partial(_time_apply_after_pause, normalizer, data)
                    for contender, normalizer in loaded.items()
                }
                paused = measure_interleaved(timers, 2000)
                yield report_time_ratio(
                    f"Watched, {workload} each millisecond", paused, _UNWATCHED, 1.2
                )
            loaded[OURS].close()


def _time_apply_after_pause(normalizer: Normalizer, data: Any) -> float:
    """Return the seconds of one apply in slow traffic, of which nearly every row is sampled."""
    sleep(0.0005)
    started_at = perf_counter()
    normalizer.apply(data)
    return perf_counter() - started_at


def _time_apply_burst(normalizer: Normalizer, data: Any, options: dict[str, Any]) -> float:
    """Return the mean seconds per apply over one short burst."""
    count, started_at = 0, perf_counter()
    while (now := perf_counter()) < started_at + 1 / _BURSTS_PER_SECOND:
        for _ in range(20):
            normalizer.apply(data, **options)
        count += 20
    return (now - started_at) / count
