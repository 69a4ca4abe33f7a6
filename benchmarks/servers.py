"""Context managers that run servers on loopback."""

import os
import secrets
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import httpx

_STARTUP_TIMEOUT_SECONDS = 120
READ_KEY, WRITE_KEY = secrets.token_hex(24), secrets.token_hex(24)
# Sent to every contender, whether or not it checks the header.
AUTHORIZATION = {"Authorization": f"Bearer {READ_KEY}"}


class RunningServer(NamedTuple):
    url: str
    pid: int


@contextmanager
def run_normserve_server(
    *,
    core: int | None = None,
    env: Mapping[str, str] | None = None,
    module: str = "normserve_service",
    store: str | None = None,
) -> Iterator[RunningServer]:
    """Run normserve with API keys. Without `store`, it uses a new, empty database."""
    env = {"NORMSERVE_READ_KEYS": READ_KEY, "NORMSERVE_WRITE_KEYS": WRITE_KEY, **(env or {})}
    with TemporaryDirectory() as directory:
        command = [module, "serve", "--store", store or f"{directory}/bench.db"]
        with _run_on_uvicorn(command, "/readyz", core, env) as running:
            yield running


def run_uvicorn_server(
    name: str, ready_path: str, *, core: int
) -> AbstractContextManager[RunningServer]:
    """Run `peers/{name}.py` on uvicorn, with the same settings as `normserve serve`."""
    flags = ["--no-access-log", "--no-proxy-headers", "--no-server-header"]
    return _run_on_uvicorn(["uvicorn", f"benchmarks.peers.{name}:app", *flags], ready_path, core)


@contextmanager
def run_peer_server(name: str, ready_path: str, *, core: int) -> Iterator[RunningServer]:
    """Run `peers/run_{name}.py` in the virtual environment that `make bench` created for it."""
    port, python = _find_free_port(), Path(sys.prefix, "peers", name, "bin/python")
    # PyTriton's backend loads Python as a library.
    env = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    with TemporaryDirectory() as directory:
        command = [str(python), "-m", f"benchmarks.peers.run_{name}", str(port), directory]
        with _run_server(command, port, ready_path, core, env) as running:
            yield running


def _run_on_uvicorn(
    module: Sequence[str], ready_path: str, core: int | None, env: Mapping[str, str] | None = None
) -> AbstractContextManager[RunningServer]:
    port = _find_free_port()
    command = [sys.executable, "-m", *module, "--port", str(port), "--log-level", "warning"]
    return _run_server(command, port, ready_path, core, env)


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _run_server(
    command: list[str], port: int, ready_path: str, core: int | None, env: Mapping[str, str] | None
) -> Iterator[RunningServer]:
    """Run `command`, and yield the server once `ready_path` responds successfully."""
    url = f"http://127.0.0.1:{port}"
    pinned = command if core is None else ["taskset", "-c", str(core), *command]
    with (
        TemporaryFile() as log,
        subprocess.Popen(
            pinned, env=os.environ | dict(env or {}), stdout=log, stderr=log
        ) as process,
    ):
        try:
            if not _wait_until_ready(url + ready_path, process):
                log.seek(0)
                raise RuntimeError(f"{command} did not start:\n{log.read().decode()}")
            yield RunningServer(url, process.pid)
        finally:
            process.terminate()


def _wait_until_ready(url: str, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    with httpx.Client() as http:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(url).is_success:
                    return True
            time.sleep(0.02)
    return False
