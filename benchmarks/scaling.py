"""Scaling from one thread to two, and to ten times the rows, features and stored normalizers."""

import os
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import httpx
import numpy as np

import normserve
from benchmarks.load import compare_servers, get_server_core, run_wrk
from benchmarks.measure import (
    OURS,
    ResultRow,
    pin_to_core,
    read_memory_megabytes,
    report_speedup,
    report_time_ratio,
    time_calls,
)
from benchmarks.over_http import build_apply_request, decode_result
from benchmarks.servers import AUTHORIZATION, WRITE_KEY, run_normserve_server
from benchmarks.workloads import IMAGE_SPEC, ROW_SPEC, check_agreement, make_images, make_rows
from normserve_client import Client

_BASE_CASE = "a tenth"
# Ten times the work, plus a margin for noise and for data that no longer fits the cache.
_MAX_RATIO = 13


def run() -> Iterator[ResultRow]:
    yield from _benchmark_threads()
    with pin_to_core():
        yield from _benchmark_sizes()
    yield from _benchmark_stored_normalizers()


def _benchmark_threads() -> Iterator[ResultRow]:
    table = make_rows(1_000_000)

    def run_with_threads(count: int, call: Callable[[], Any]) -> Any:
        with mock.patch.dict(os.environ, NORMSERVE_THREADS=str(count)):
            return call()

    for workload, call in {
        "128 images": partial(normserve.from_spec(IMAGE_SPEC).apply, make_images(128)),
        "1,000,000x64 apply": partial(normserve.from_spec(ROW_SPEC).apply, table),
        "1,000,000x64 fit": lambda: normserve.fit(table, kind="standardize").std,
    }.items():
        calls = {
            OURS: partial(run_with_threads, 2, call),
            "one thread": partial(run_with_threads, 1, call),
        }
        check_agreement({name: call() for name, call in calls.items()})
        yield report_speedup(f"two threads, {workload}", time_calls(calls, 11), "one thread")


def _benchmark_sizes() -> Iterator[ResultRow]:
    base_table = make_rows(200_000)
    for dimension, large in (
        ("rows", np.tile(base_table, (10, 1))),
        ("features", np.tile(base_table, (1, 10))),
    ):
        tables = {OURS: large, _BASE_CASE: base_table}
        fits = {
            contender: partial(normserve.fit, x, kind="standardize")
            for contender, x in tables.items()
        }
        applies = {
            contender: partial(fits[contender]().apply, x) for contender, x in tables.items()
        }
        for workload, calls in (("fit", fits), ("apply", applies)):
            yield report_time_ratio(
                f"{workload}, 10x the {dimension}", time_calls(calls, 7), _BASE_CASE, _MAX_RATIO
            )
            ours, tenth = (
                _measure_scratch_memory(calls[contender]) / 1e6 for contender in (OURS, _BASE_CASE)
            )
            yield _report_memory(f"scratch of {workload}, 10x the {dimension}", ours, tenth)


def _measure_scratch_memory(call: Callable[[], Any]) -> int:
    """Return the peak bytes of `call`. A result this large is mmapped, and so is not traced."""
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _report_memory(workload: str, ours: float, tenth: float) -> ResultRow:
    result = f"{ours / tenth:.1f}x its size"
    figures = f"{ours:.3g} MB", _BASE_CASE, f"{tenth:.3g} MB"
    return ResultRow(
        workload, *figures, result, f"at most {_MAX_RATIO}x", ours <= _MAX_RATIO * tenth
    )


def _benchmark_stored_normalizers() -> Iterator[ResultRow]:
    """Every normalizer has been applied, so that it is in the worker's caches."""
    workload, added_megabytes = "10,000 stored normalizers", {}
    with ExitStack() as stack:
        urls, posts = {}, {}
        for contender, count in ((OURS, 10_000), (_BASE_CASE, 1000)):
            urls[contender], pid = stack.enter_context(run_normserve_server(core=get_server_core()))
            before = read_memory_megabytes(pid, "VmRSS")
            _fill_store(urls[contender], count)
            added_megabytes[contender] = read_memory_megabytes(pid, "VmRSS") - before
            round_robin_script = f'wrk.path = "/v1/normalizers/n" .. n % {count} .. "/apply"'
            posts[contender] = build_apply_request(urls[contender], "n0", make_rows(1))._replace(
                varying=round_robin_script
            )
            run_wrk(posts[contender], seconds=5)  # Two requests per name build its shortcuts.
        yield report_time_ratio(
            f"{workload}: one row, of each in turn",
            compare_servers(posts, decode_result),
            _BASE_CASE,
            _MAX_RATIO,
        )
        pages = {
            contender: partial(
                stack.enter_context(_create_http_client(url)).get, "/v1/normalizers?limit=100"
            )
            for contender, url in urls.items()
        }
        yield report_time_ratio(
            f"{workload}: a page of the list", time_calls(pages, 21), _BASE_CASE, _MAX_RATIO
        )
    yield _report_memory(
        f"{workload}: memory added", added_megabytes[OURS], added_megabytes[_BASE_CASE]
    )


def _create_http_client(url: str) -> Any:
    hooks = {"response": [httpx.Response.raise_for_status]}
    return httpx.Client(base_url=url, headers=AUTHORIZATION, event_hooks=hooks)


def _fill_store(url: str, count: int) -> None:
    names, row = [f"n{number}" for number in range(count)], make_rows(1)
    with Client(url, key=WRITE_KEY) as client, ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda name: client.register(name, ROW_SPEC), names))
        for name in names:
            client.apply(name, row)
