"""Test helpers: real server processes, raw HTTP, msgpack tensors and assertions."""

import io
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from unittest.mock import patch

import httpx
import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import msgpack
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.forking import ForkedCommand

ROOT = Path(__file__).parent.parent
COMMAND = (sys.executable, "-m", "normserve_service")
MSGPACK = {"Content-Type": "application/vnd.msgpack"}
IMAGENET = {
    "kind": "image",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "rescale": 1 / 255,
}
# For tests that are about neither speed nor kernels, since it saves a second at each start.
NUMPY_BACKEND_ENV = {"NORMSERVE_KERNELS": "numpy"}


def build_divisor_spec(number):
    return {"kind": "maxabs", "max_abs": [number]}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launch_command(arguments, directory, env, stdout, stderr, command=None):
    """Start `normserve` with `env` added, appending its output to `stdout` and `stderr`.

    It uses a new interpreter if `command` is set, or if `env` may be read at import time.
    """
    arguments = list(map(str, arguments))
    env = env or {}
    if command is None and all(name.startswith("NORMSERVE_") for name in env):
        return ForkedCommand(arguments, directory, os.environ | env, stdout, stderr)
    return _spawn([*(command or COMMAND), *arguments], directory, os.environ | env, stdout, stderr)


def _spawn(command, directory, env, stdout, stderr):
    with stdout.open("ab") as output, stderr.open("ab") as errors:
        return subprocess.Popen(command, cwd=directory, env=env, stdout=output, stderr=errors)


class Server:
    def __init__(self, directory, *flags, env=None, command=None, ready_path="readyz"):
        self.port = find_free_port()
        scheme = "https" if "--ssl-certfile" in flags else "http"
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.store = directory / "normserve.db"
        self.log = directory / f"server-{self.port}.log"
        self._arguments = ["serve", "--port", self.port, *flags]
        self._env = env
        self._command = command
        self._ready_path = ready_path

    def __enter__(self):
        directory = self.store.parent
        log = self.log
        self.process = launch_command(
            self._arguments, directory, self._env, log, log, self._command
        )
        self._context = _manage_process(self.process, f"{self.url}/{self._ready_path}", log)
        self._context.__enter__()
        return self

    def __exit__(self, *_):
        self._context.__exit__(None, None, None)


def start_process(command, ready_url, directory, env=None):
    """Start `command`, and return a context that is entered once `ready_url` returns 2xx."""
    log = directory / f"{uuid.uuid4().hex}.log"
    return _manage_process(_spawn(command, directory, env, log, log), ready_url, log)


@contextmanager
def _manage_process(process, url, log):
    def is_ready():
        assert process.poll() is None, f"{url} did not start:\n{log.read_text()}"
        with suppress(httpx.TransportError):
            return probe.get(url, timeout=60).is_success

    try:
        with httpx.Client(verify=False) as probe:
            wait_until(is_ready, 120)
        yield process
    finally:
        process.terminate()
        process.wait(60)


class RawConnection:
    """A TCP connection, for requests that an HTTP client would not send."""

    def __init__(self, port):
        self._socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = self._socket.makefile("rb")
        self.send, self.read = self._socket.sendall, self._stream.read
        self.shutdown = self._socket.shutdown

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stream.close()
        self._socket.close()

    @staticmethod
    def build_head(path, length, *headers):
        host = [] if any(line.startswith("Host:") for line in headers) else ["Host: 127.0.0.1"]
        lines = [f"POST {path} HTTP/1.1", *host, f"Content-Length: {length}", *headers]
        return "\r\n".join([*lines, "", ""]).encode()

    def post(self, path, body, *headers):
        self.send(self.build_head(path, len(body), *headers) + body)

    def read_response(self):
        """Return the next response's status and headers, and its body."""
        status = int(self._stream.readline().split()[1])
        headers = httpx.Headers()
        while line := self._stream.readline().decode().strip():
            name, _, headers[name] = line.partition(": ")
        return SimpleNamespace(status=status, headers=headers), self.read(
            int(headers["Content-Length"])
        )

    def read_last_float(self):
        """Return the last float32 in the body of the next response."""
        return np.frombuffer(self.read_response()[1][-4:], "f4").item()


def scrape_metrics(url, **options):
    """Return sample values by name and labels, after validating with Prometheus's parser."""
    text = httpx.get(f"{url}/metrics", verify=False, **options).raise_for_status().text
    assert list(text_string_to_metric_families(text))
    samples = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, _, value in samples}


def list_workers(server):
    children = psutil.Process(server.process.pid).children()
    return [process for process in children if "spawn_main" in " ".join(process.cmdline())]


@contextmanager
def measure_memory_growth(server):
    """Yield an object whose `nbytes` is, on exit, the growth in peak RSS of the server."""
    worker = psutil.Process(server.process.pid)
    growth = SimpleNamespace()
    stop = threading.Event()

    def read_peaks():
        peaks = {}
        for process in (worker, *worker.children(recursive=True)):
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks[process.pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
        return peaks

    def watch():  # Poll, since a child that has grown is terminated.
        while not stop.wait(0.02):
            latest.update(read_peaks())

    first = read_peaks()
    latest = dict(first)
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield growth
    finally:
        stop.set()
        watcher.join()
    # A new child starts as a copy of the smallest process.
    increases = (
        peak - first.get(pid, min(first.values())) for pid, peak in (latest | read_peaks()).items()
    )
    growth.nbytes = sum(max(0, increase) for increase in increases)


def wait_until(condition, timeout=60):
    """Return the first truthy result of `condition`. `timeout` only ends a failed test."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.02)
    return result


def skip_unless_available(is_available, requirement):
    """Skip unless `is_available`. Fail in CI, which installs everything and must skip nothing."""
    if not is_available:
        (pytest.fail if os.environ.get("NORMSERVE_TEST_EVERYTHING") else pytest.skip)(
            f"Needs {requirement}."
        )


def import_onnxruntime():
    """Return the module, or skip the test on a Python release for which it has no build."""
    if sys.version_info >= (3, 15):
        return pytest.importorskip("onnxruntime")
    return import_module("onnxruntime")


def to_tensor_map(array, **extra_fields):
    array = np.asarray(array)
    dtype = array.dtype.name if array.dtype.isnative else array.dtype.str
    return {"dtype": dtype, "shape": array.shape, "data": array.tobytes(), **extra_fields}


def pack_tensor(array, **extra_fields):
    return msgpack.packb(to_tensor_map(array, **extra_fields))


def unpack_tensor(response):
    assert response.status_code == 200, response.text
    tensor = msgpack.unpackb(response.content)
    return np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def assert_problem(response, status, code, expected_text=""):
    assert response.headers["Content-Type"] == "application/problem+json", response.text
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code), (
        problem
    )
    assert expected_text in problem["detail"]


def assert_same_bits(actual, expected):
    """Assert bitwise equality, treating all NaNs as equal since their bits depend on the CPU."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
        is_valid = ~np.isnan(expected.astype(np.float64))
    assert actual[is_valid].tobytes() == expected[is_valid].tobytes()


def assert_close(actual, expected, tolerance=2e-5):
    """Assert equality within `tolerance * max(1, |expected|)`."""
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    scale = np.where(np.isfinite(expected), np.maximum(1, np.abs(expected)), 1)
    np.testing.assert_allclose(actual / scale, expected / scale, rtol=0, atol=tolerance)


def run_example(script, *arguments):
    """Run `script` from `examples/` in this process, to reuse imports, and return its output."""
    path = str(ROOT / "examples" / script)
    with patch("sys.argv", [path, *arguments]), redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(path, run_name="__main__")
    return printed.getvalue()


def run_cli(directory, *arguments, fails=False, lines=1, env=None):
    """Run the command line, and check its status. If it `fails`, stderr must have `lines` lines."""
    with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
        outputs = Path(stdout.name), Path(stderr.name)
        process = launch_command(arguments, directory, NUMPY_BACKEND_ENV | (env or {}), *outputs)
        try:
            status = process.wait()
        finally:
            process.kill()
        result = subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())
    assert result.returncode == fails, result.stderr
    assert not fails or result.stderr.count("\n") == lines, result.stderr
    return result
