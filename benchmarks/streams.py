"""The memory and time of 0.4 GB and 4 GB fits, and the latency of apply meanwhile. Linux only."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.measure import ResultRow, read_memory_megabytes
from benchmarks.servers import WRITE_KEY, run_normserve_server
from benchmarks.workloads import ROW_SPEC, make_rows
from normserve_client import Client

# A batch is 40 MB.
_BATCH_ROWS, _BATCH_COUNTS = 156_250, (10, 100)
_FILE_FIT_SCRIPT = """
import sys, time, normserve
from benchmarks.measure import read_memory_megabytes
from normserve.engine.compiler import warm_up_kernels
warm_up_kernels()
before, start = read_memory_megabytes("self", "VmRSS"), time.perf_counter()
normserve.fit(sys.argv[2], kind=sys.argv[1])
print(read_memory_megabytes("self", "VmHWM") - before, time.perf_counter() - start)
"""


def run() -> Iterator[ResultRow]:
    batch = make_rows(_BATCH_ROWS)
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for count in _BATCH_COUNTS:
            with (directory / f"{count}.npy").open("wb") as file:
                np.lib.format.write_array_header_1_0(
                    file,
                    {"descr": "<f4", "fortran_order": False, "shape": (count * _BATCH_ROWS, 64)},
                )
                file.writelines(repeat(batch.data, count))
        for kind in ("standardize", "robust"):
            yield from _build_result_rows(
                f"`{kind}` from a file",
                *(_measure_file_fit(kind, directory / f"{count}.npy") for count in _BATCH_COUNTS),
            )
            small, large = (_measure_http_fit(kind, batch, count) for count in _BATCH_COUNTS)
            yield from _build_result_rows(f"`{kind}` over HTTP", small[:2], large[:2])
            yield ResultRow(
                f"p99 of a one-row apply during that 4 GB `{kind}` fit",
                f"{large[2] * 1e3:.1f} ms",
            )


def _build_result_rows(
    workload: str, small: tuple[float, ...], large: tuple[float, ...]
) -> Iterator[ResultRow]:
    yield ResultRow(
        f"memory added by 4 GB, {workload}",
        f"{large[0]:.0f} MB",
        "0.4 GB",
        f"{small[0]:.0f} MB",
        "",
        "under 400 MB",
        large[0] < 400,
    )
    ratio = large[1] / small[1]
    yield ResultRow(
        f"time of 4 GB, {workload}",
        f"{large[1]:.1f} s",
        "0.4 GB",
        f"{small[1]:.2f} s",
        f"{ratio:.1f}x its time",
        "at most 13x",
        ratio < 13,
    )


def _measure_file_fit(kind: str, path: Path) -> tuple[float, ...]:
    # Warm the page cache, or only the small file might be served from it.
    shutil.copyfile(path, os.devnull)
    return tuple(
        map(
            float,
            subprocess.check_output([sys.executable, "-c", _FILE_FIT_SCRIPT, kind, path]).split(),
        )
    )


def _measure_http_fit(kind: str, batch: np.ndarray, count: int) -> tuple[float, float, float]:
    with (
        run_normserve_server() as (url, pid),
        Client(url, key=WRITE_KEY) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        client.register("row", ROW_SPEC)
        before, start, latencies = read_memory_megabytes(pid, "VmRSS"), time.perf_counter(), []
        fit = pool.submit(client.fit, "big", repeat(batch, count), kind=kind)
        while not fit.done() and len(latencies) < 10_000:
            requested_at = time.perf_counter()
            client.apply("row", batch[:1])
            latencies.append(time.perf_counter() - requested_at)
            time.sleep(0.02)
        fit.result()
        return (
            read_memory_megabytes(pid, "VmHWM") - before,
            time.perf_counter() - start,
            float(np.quantile(latencies, 0.99)),
        )
