"""Slow work runs outside the worker. The tests check CPU time shares and ordering, not speed."""

import io
import json
import os
import re
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import msgpack
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import (
    NUMPY_BACKEND_ENV,
    ROOT,
    RawConnection,
    Server,
    assert_close,
    build_divisor_spec,
    find_free_port,
    pack_tensor,
    scrape_metrics,
    skip_unless_available,
    start_process,
    to_tensor_map,
    wait_until,
)

pytestmark = pytest.mark.system


NAMES = "/v1/normalizers"
ROWS = np.random.default_rng(0).normal(size=(100_000, 2))
MEMBERS = [f"m{number}" for number in range(1000)]
# How many large requests are worked on at once.
CONCURRENCY = max(2, min(8, os.cpu_count()))


@contextmanager
def start_server(directory, *flags):
    with (
        Server(directory, *flags, env=NUMPY_BACKEND_ENV) as server,
        httpx.Client(base_url=server.url, timeout=120) as server.http,
    ):
        server.worker = psutil.Process(server.process.pid)
        [server.forks] = server.worker.children()
        server.http.put(f"{NAMES}/half", json=build_divisor_spec(2)).raise_for_status()
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("stalls"), "--no-drift") as server:
        members = [{"name": name} | build_divisor_spec(2) for name in MEMBERS]
        for name, spec in {
            "pair": {"kind": "maxabs", "max_abs": [2, 4], "columns": ["a", "b"]},
            "multi": {"kind": "multi", "members": members},
            "wide": {"kind": "maxabs", "max_abs": (ROWS.ravel() ** 2).tolist()},
        }.items():
            server.http.put(f"{NAMES}/{name}", json=spec).raise_for_status()
            server.http.get(f"/v2/models/{name}/ready").raise_for_status()
        yield server


@contextmanager
def suspend_processes(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def get_cpu_seconds(server):
    """Return the CPU seconds of the worker and of its children, including terminated ones."""
    while True:
        with suppress(psutil.NoSuchProcess):
            alive = sum(sum(process.cpu_times()[:2]) for process in server.forks.children())
            ended = sum(server.forks.cpu_times()[:4])
            return np.array([sum(server.worker.cpu_times()[:2]), alive + ended])


def as_json(value):
    return json.dumps(value).encode()


def as_parquet(rows):
    pq.write_table(pa.table(list(rows.T), ["a", "b"]), sink := io.BytesIO())
    return sink.getvalue()


def make_records():
    return [{"a": a, "b": b} for a, b in ROWS.tolist()]


def make_infer_body():
    tensor = {"name": "input", "datatype": "FP64", "shape": ROWS.shape, "data": ROWS.tolist()}
    return as_json({"inputs": [tensor]})


def make_members_body():
    return msgpack.packb({"tensors": dict.fromkeys(MEMBERS, to_tensor_map(ROWS[:1, :1]))})


SLOW_REQUESTS = {
    "JSON": (f"POST {NAMES}/pair/apply", lambda: as_json(ROWS.tolist())),
    "JSON records": (f"POST {NAMES}/pair/revert", lambda: as_json(make_records())),
    "msgpack records": (f"POST {NAMES}/pair/apply", lambda: msgpack.packb(make_records())),
    "msgpack lists": (f"POST {NAMES}/pair/apply", lambda: msgpack.packb({"data": ROWS.tolist()})),
    "members": (f"POST {NAMES}/multi/apply", make_members_body),
    "infer": ("POST /v2/models/pair/infer", make_infer_body),
    "conversion": ("POST /v1/tensors/convert?to=json", lambda: pack_tensor(np.tile(ROWS, (3, 1)))),
    "fit": (f"POST {NAMES}/q/fit?kind=quantile", lambda: pack_tensor(ROWS.reshape(1000, 200))),
    "spec": (
        f"PUT {NAMES}/s",
        lambda: as_json(build_divisor_spec(2) | {"max_abs": [2.5] * 300_000}),
    ),
    "description": (f"GET {NAMES}/wide", bytes),
    "export": (f"GET {NAMES}/wide/blob?format=spec", bytes),
    "drift": (f"GET {NAMES}/multi/drift", bytes),
    "page": ("GET /ui/normalizers/multi", bytes),
}


@pytest.mark.parametrize("work", SLOW_REQUESTS)
def test_long_work_is_done_outside_the_worker(server, work):
    line, body = SLOW_REQUESTS[work]
    before = get_cpu_seconds(server)
    server.http.request(*line.split(), content=body()).raise_for_status()
    worker, children = get_cpu_seconds(server) - before
    assert worker < children


def test_a_child_gives_correct_results_for_alternating_normalizers(server):
    column = ROWS[:, :1]
    for name, data, expected in 2 * [("pair", ROWS, ROWS / [2, 4]), ("half", column, column / 2)]:
        reply = server.http.post(f"{NAMES}/{name}/apply", json=data.tolist())
        assert_close(reply.json()["data"], expected, 1e-15)


def test_very_many_names_pass_between_processes_in_order_and_may_not_repeat(server):
    names = [f"c{index}" for index in range(70_000)]
    spec = {"kind": "maxabs", "max_abs": [2] * len(names), "columns": names}
    server.http.put(f"{NAMES}/named", json=spec).raise_for_status()
    assert server.http.get(f"{NAMES}/named").json()["spec"]["columns"] == names
    names[-1] = "c7"
    assert "'c7'" in server.http.put(f"{NAMES}/named", json=spec).json()["detail"]


def test_quantiles_stay_exact_between_processes(server):
    first, rest = ROWS[:100], ROWS[100:5000]
    server.http.post(
        f"{NAMES}/median/fit?kind=robust", content=pack_tensor(first)
    ).raise_for_status()
    extended = server.http.post(f"{NAMES}/median/fit?extend=true", content=pack_tensor(rest)).json()
    assert extended["quantiles_exact"]
    assert_close(extended["spec"]["median"], np.median(ROWS[:5000], axis=0), 1e-15)


def occupy_all_children(server, stack):
    """Start fits that each hold a child, until none is idle. Sending `[[1]]` finishes one."""
    connections = [
        stack.enter_context(RawConnection(server.port)) for _ in server.forks.children() or [None]
    ]
    for connection in connections:
        connection.send(connection.build_head(f"{NAMES}/held/fit?kind=maxabs", 5))
    wait_until(lambda: scrape_metrics(server.url)["normserve_fits_in_flight"] == len(connections))
    return connections


def test_small_tables_overtake_large_ones_which_are_cancelled_on_disconnect(server):
    large = as_parquet(ROWS)
    with ExitStack() as stack:
        fit, *_ = occupy_all_children(server, stack)
        before = len(server.worker.net_connections("unix"))
        # No new child can start, so the large tables keep their queue full.
        with suspend_processes(server.forks):
            with ExitStack() as callers:
                for _ in range(CONCURRENCY + 2):
                    callers.enter_context(RawConnection(server.port)).post(
                        f"{NAMES}/pair/apply", large
                    )
                wait_until(
                    lambda: len(server.worker.net_connections("unix")) == before + CONCURRENCY
                )
                fit.send(b"[[1]]")
                assert fit.read_response()[0].status == 201
                small = server.http.post(f"{NAMES}/pair/apply", content=as_parquet(np.ones((1, 2))))
                assert pq.read_table(io.BytesIO(small.content)).to_pylist() == [
                    {"a": 0.5, "b": 0.25}
                ]
                assert server.http.post(f"{NAMES}/half/apply", json=[[4]]).json()["data"] == [[2]]
                assert server.http.get("/healthz").is_success
                assert scrape_metrics(server.url)["normserve_bytes_in_flight"] >= CONCURRENCY * len(
                    large
                )
            wait_until(lambda: scrape_metrics(server.url)["normserve_bytes_in_flight"] == 0)


def test_a_child_is_killed_when_its_client_disconnects(tmp_path):
    # The shared server may still be starting and ending the children of other tests.
    with start_server(tmp_path, "--no-drift") as server:
        server.http.get(f"{NAMES}/half").raise_for_status()
        [child] = server.forks.children()
        with suspend_processes(child):
            with RawConnection(server.port) as connection:
                connection.send(f"GET {NAMES}/half HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
                assert server.http.get("/healthz").is_success
            wait_until(lambda: not child.is_running())
        assert server.http.get(f"{NAMES}/half").is_success


def test_a_scrape_does_not_wait_for_verdicts_on_what_a_child_has_sampled(tmp_path):
    gauge = 'normserve_drift_sample_size{name="half",version="1"}'
    with start_server(tmp_path) as server:
        server.http.post(f"{NAMES}/half/apply", json=ROWS[:, :1].tolist()).raise_for_status()
        drift = f"{NAMES}/half/drift"
        size = wait_until(lambda: server.http.get(drift).json()["features"][0]["sample_size"])
        with suspend_processes(*server.forks.children()):
            assert gauge not in scrape_metrics(server.url, timeout=60)
        assert wait_until(lambda: scrape_metrics(server.url).get(gauge)) == size == 4096


def test_the_worker_outlives_its_children_but_not_they_the_worker(tmp_path):
    with start_server(tmp_path) as server, ExitStack() as stack:
        [fit] = occupy_all_children(server, stack)
        [child] = server.forks.children()
        child.kill()
        fit.send(b"[[1]]")
        head, body = fit.read_response()
        assert (head.status, json.loads(body)["code"]) == (503, "unavailable")
        assert head.headers["Retry-After"] == "1"
        assert server.http.get(f"{NAMES}/half").json()["version"] == 1

        descendants = [server.forks, *server.forks.children()]
        with suspend_processes(*descendants[1:]):
            server.worker.kill()
            wait_until(lambda: all(map(has_ended, descendants)))


def test_a_killed_fork_server_is_replaced(tmp_path):
    with start_server(tmp_path, "--no-drift") as server:
        for kill_children in (True, False):
            [fork_server] = server.worker.children()
            killed = [fork_server, *(fork_server.children() if kill_children else ())]
            for process in killed:
                process.kill()
            wait_until(lambda dead=fork_server: not dead.is_running())  # The worker reaps it.
            fitted = server.http.post(f"{NAMES}/b/fit?kind=maxabs", json=[[-3]]).json()
            assert fitted["spec"]["max_abs"] == [3]
            [replacement] = server.worker.children()
            assert replacement.pid != fork_server.pid
            assert replacement.children()
    assert has_ended(replacement)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_balancer_keeps_replicas_whose_checks_are_slow(tmp_path):
    haproxy = shutil.which("haproxy", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    skip_unless_available(haproxy, "haproxy")
    checks = []

    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/readyz":
                time.sleep(1)
                checks.append(self.path)
            with suppress(ConnectionError):
                self.send_response(204)
                self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as replica, ExitStack() as stack:
        threading.Thread(target=replica.serve_forever).start()
        stack.callback(replica.shutdown)
        balancer, config = (
            f"127.0.0.1:{find_free_port()}",
            (ROOT / "deploy/haproxy.cfg").read_text(),
        )
        config = re.sub(r"replica-\d:8000", f"127.0.0.1:{replica.server_port}", config)
        (tmp_path / "config").write_text(config.replace("bind :8000", f"bind {balancer}"))
        stack.enter_context(
            start_process([haproxy, "-f", "config"], f"http://{balancer}/", tmp_path)
        )
        wait_until(lambda: len(checks) >= 4)
        assert httpx.get(f"http://{balancer}/").status_code == 204
