"""The time from the command to the first response of /readyz, with a cold or warm kernel cache."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory

from benchmarks.measure import ResultRow, format_timings
from benchmarks.servers import run_normserve_server


def run() -> Iterator[ResultRow]:
    cold, warm = [], []
    for _ in range(3):
        with TemporaryDirectory() as cache_directory:
            cold.append(_time_startup(cache_directory))
            warm.append(_time_startup(cache_directory))
    help_seconds = [_time_help() for _ in range(9)]
    yield ResultRow(
        "normserve --help",
        format_timings(help_seconds),
        target="at most 0.5 s",
        is_met=statistics.median(help_seconds) <= 0.5,
    )
    for cache, seconds, limit in (("warm", warm, 3), ("cold", cold, 30)):
        is_met = statistics.median(seconds) <= limit
        yield ResultRow(
            f"ready, {cache} kernel cache",
            format_timings(seconds),
            target=f"at most {limit} s",
            is_met=is_met,
        )


def _time_help() -> float:
    start = time.perf_counter()
    subprocess.check_output([sys.executable, "-m", "normserve_service", "--help"])
    return time.perf_counter() - start


def _time_startup(kernel_cache: str) -> float:
    start = time.perf_counter()
    with run_normserve_server(env={"NUMBA_CACHE_DIR": kernel_cache}):
        return time.perf_counter() - start
