"""The latency of one row while the same worker processes image batches and a fit."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import httpx
import numpy as np

from benchmarks.load import PostRequest, run_wrk
from benchmarks.measure import (
    NO_SHORTCUTS,
    OURS,
    ResultRow,
    measure_interleaved,
    pin_to_core,
    report_speedup,
)
from benchmarks.over_http import (
    PLAIN,
    SHORTCUTS_OFF,
    build_apply_request,
    decode_result,
    start_normserve,
    start_normserve_and_fastapi,
)
from benchmarks.servers import WRITE_KEY
from benchmarks.workloads import check_agreement, make_images, make_rows

_SECONDS, _ROUNDS = 4, 5
_PAUSE_SECONDS = 0.005


def run() -> Iterator[ResultRow]:
    with ExitStack() as stack:
        urls = dict(zip((OURS, PLAIN), start_normserve_and_fastapi(stack), strict=True))
        urls[NO_SHORTCUTS] = start_normserve(stack, env=SHORTCUTS_OFF)
        check_agreement(
            {
                contender: decode_result(build_apply_request(url, "row", make_rows(1)).send())
                for contender, url in urls.items()
            }
        )
        with pin_to_core(-1):
            samples = measure_interleaved(
                {contender: partial(_measure_p99, url) for contender, url in urls.items()}, _ROUNDS
            )
    yield report_speedup("p99 of one row, during image batches and fits", samples, PLAIN, 5)


def _measure_p99(url: str) -> float:
    row = build_apply_request(url, "row", make_rows(1))
    batch = build_apply_request(url, "image", make_images(32))
    fit = build_apply_request(url, "fitted", make_rows(100_000))
    fit = PostRequest(
        fit.url.replace("/apply", "/fit?kind=standardize"),
        fit.body,
        {**fit.headers, "Authorization": f"Bearer {WRITE_KEY}"},
    )
    latencies = []
    with ThreadPoolExecutor(2) as pool, httpx.Client(timeout=60) as http:
        loads = [pool.submit(run_wrk, batch, 2, _SECONDS), pool.submit(run_wrk, fit, 1, _SECONDS)]
        deadline = time.perf_counter() + _SECONDS
        while (started_at := time.perf_counter()) < deadline:
            http.post(row.url, content=row.body, headers=row.headers).raise_for_status()
            latencies.append(time.perf_counter() - started_at)
            time.sleep(_PAUSE_SECONDS)
        for load in loads:
            load.result()
    return float(np.quantile(latencies, 0.99))
