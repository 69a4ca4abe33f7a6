"""Failures of a worker's environment: its supervisor, kernel cache and file descriptors."""

import os
import resource
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import psutil
import pytest

from tests.support import (
    NUMPY_BACKEND_ENV,
    RawConnection,
    Server,
    build_divisor_spec,
    list_workers,
    pack_tensor,
    wait_until,
)

pytestmark = pytest.mark.system


APPLY, ROW = "/v1/normalizers/a/apply", pack_tensor(np.float32([[4]]))
RUN_A_KERNEL = """
import logging.config, numpy
from normserve.engine import compiler
from normserve_service.runtime import logs
logging.config.dictConfig(logs.build_log_config("info"))
values, nan_mask = numpy.float64([1, numpy.nan, 3]), numpy.zeros(3, numpy.uint8)
compiler.get_nan_swap_kernel(values.dtype)(values, nan_mask, False)
print(values.tolist())
"""


def test_workers_give_up_the_port_when_the_supervisor_is_killed(tmp_path):
    def is_port_free():
        with suppress(OSError), socket.create_server(("127.0.0.1", server.port)):
            return True

    with Server(
        tmp_path, "--workers", "2", env=NUMPY_BACKEND_ENV | {"TMPDIR": str(tmp_path)}
    ) as server:
        workers = list_workers(server)
        assert len(workers) == 2
        server.process.kill()
        try:
            wait_until(is_port_free)
            wait_until(lambda: not any(map(is_running, workers)))
        finally:
            for worker in filter(is_running, workers):
                worker.kill()
    assert "The supervisor has died" in server.log.read_text()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_damaged_kernel_cache_is_rebuilt(tmp_path):
    def run_kernel():
        """Return the log of a process that has run a kernel from the cache."""
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NORMSERVE_KERNELS": ""}
        command = [sys.executable, "-c", RUN_A_KERNEL]
        completed = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        assert completed.stdout == "[1.0, 0.5, 3.0]\n"
        return completed.stderr

    assert "Compiling kernels" in run_kernel()
    for pattern in ("*.nbc", "*.nbi"):
        [file] = tmp_path.rglob(pattern)
        content = bytearray(file.read_bytes())
        content[200:700] = bytes(500)
        file.write_bytes(content)
        log = run_kernel()
        assert (log.count("is damaged"), log.count("Compiling kernels")) == (1, 1)
    assert run_kernel() == ""


@pytest.mark.parametrize("flag", ["--shortcuts", "--no-shortcuts"])
def test_cached_applies_outlast_a_flood_of_connections(tmp_path, location, flag):
    with ExitStack() as stack:
        server = stack.enter_context(
            Server(tmp_path, "--store", location, flag, env=NUMPY_BACKEND_ENV)
        )
        httpx.put(f"{server.url}/v1/normalizers/a", json=build_divisor_spec(2)).raise_for_status()
        open_connection = stack.enter_context(RawConnection(server.port))
        open_connection.post(APPLY, ROW)
        assert open_connection.read_last_float() == 2
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
        with ExitStack() as flood:
            silent = [flood.enter_context(RawConnection(server.port)) for _ in range(300)]
            # The server cannot hold them all, and has closed the oldest.
            assert silent[0].read() == b""
            for _ in range(20):
                time.sleep(0.02)  # So that the lease expires a few times.
                open_connection.post(APPLY, ROW)
                assert open_connection.read_last_float() == 2
            # This needs a module that is not imported yet.
            open_connection.post(
                APPLY, b"4\n", "Content-Type: text/csv", "Accept: application/x-parquet"
            )
            assert open_connection.read_response()[0].status in (200, 503)
            fit = httpx.post(f"{server.url}/v1/normalizers/b/fit?kind=robust", content=ROW)
            assert fit.status_code == 201

        def can_write():
            with suppress(httpx.TransportError):
                return httpx.put(
                    f"{server.url}/v1/normalizers/c", json=build_divisor_spec(2)
                ).is_success

        wait_until(can_write)
    assert "Traceback" not in server.log.read_text()
    assert len(server.log.read_text().splitlines()) < 40


def test_a_worker_that_dies_during_a_health_check_is_replaced(tmp_path):
    with Server(tmp_path, "--workers", "2", env=NUMPY_BACKEND_ENV) as server:
        wait_until(lambda: server.log.read_text().count("startup complete") == 2)
        worker = list_workers(server)[0]
        worker.suspend()
        time.sleep(1.5)  # The supervisor pings twice a second, and now waits for this worker.
        worker.kill()
        # The health check itself would end only after 60 s.
        wait_until(lambda: server.log.read_text().count("startup complete") == 3, timeout=40)
