"""The overhead of drift sampling over HTTP, and the latency of the UI pages."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import httpx
import numpy as np

from benchmarks.load import compare_servers, get_server_core
from benchmarks.measure import (
    OURS,
    ResultRow,
    Samples,
    format_timings,
    report_time_ratio,
    time_calls,
)
from benchmarks.over_http import build_apply_request, decode_result
from benchmarks.servers import AUTHORIZATION, WRITE_KEY, run_normserve_server
from benchmarks.workloads import make_images, make_rows
from normserve_client import Client

_DRIFT_DISABLED = "`--no-drift`"
_PAIR_COUNT, _ROUNDS = 4, 7


def run() -> Iterator[ResultRow]:
    workloads = {
        "one row of 64": ("standardize", make_rows(5000), make_rows(1)),
        "1,000 rows of 64": ("standardize", make_rows(5000), make_rows(1000)),
        "one 224x224x3 image": ("image", make_images(4), make_images(1)[0]),
    }
    samples: dict[str, Samples] = {
        workload: {OURS: [], _DRIFT_DISABLED: []} for workload in workloads
    }
    # The persistent difference between two processes can exceed the effect, so use several pairs.
    for pair in range(_PAIR_COUNT):
        with ExitStack() as stack:
            order = (OURS, _DRIFT_DISABLED) if pair % 2 else (_DRIFT_DISABLED, OURS)
            urls = {contender: _start_server(stack, drift=contender == OURS) for contender in order}
            for workload, (kind, train, data) in workloads.items():
                for url in urls.values():
                    with Client(url, key=WRITE_KEY) as client:
                        client.fit("a", train, kind=kind)
                posts = {
                    contender: build_apply_request(url, "a", data)
                    for contender, url in urls.items()
                }
                for contender, seconds in compare_servers(
                    posts, decode_result, rounds=_ROUNDS
                ).items():
                    samples[workload][contender] += seconds
    for workload in workloads:
        yield report_time_ratio(
            f"HTTP with drift, {workload}", samples[workload], _DRIFT_DISABLED, 1.05
        )
    with ExitStack() as stack:
        yield from _benchmark_pages(_start_server(stack, drift=True))


def _start_server(stack: ExitStack, *, drift: bool) -> str:
    server = run_normserve_server(core=get_server_core(), env={"NORMSERVE_DRIFT": str(drift)})
    return stack.enter_context(server).url


def _benchmark_pages(url: str) -> Iterator[ResultRow]:
    wide = np.random.default_rng(0).standard_normal((200, 10_000), np.float32)
    with Client(url, key=WRITE_KEY) as client, ThreadPoolExecutor(16) as pool:
        client.fit("wide", wide, kind="standardize")
        client.apply("wide", wide)
        spec = {"kind": "maxabs", "max_abs": [1]}
        list(pool.map(lambda number: client.register(f"n{number}", spec), range(1000)))
    paths = {
        "the list, of 1,000 normalizers": "/ui",
        "the page of 10,000 features": "/ui/normalizers/wide",
    }
    with httpx.Client(base_url=url, headers=AUTHORIZATION, timeout=60) as http:
        calls = {workload: partial(_fetch_page, http, path) for workload, path in paths.items()}
        for workload, seconds in time_calls(calls, 5).items():
            yield ResultRow(workload, format_timings(seconds))


def _fetch_page(http: httpx.Client, path: str) -> None:
    http.get(path).raise_for_status()
