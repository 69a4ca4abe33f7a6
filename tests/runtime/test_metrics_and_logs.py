"""Metrics and logs."""

import json

import httpx
import numpy as np
import pytest

from tests.support import (
    NUMPY_BACKEND_ENV,
    RawConnection,
    Server,
    build_divisor_spec,
    list_workers,
    pack_tensor,
    scrape_metrics,
    wait_until,
)

pytestmark = pytest.mark.service


APPLY = 'route="/v1/normalizers/{ref}/apply"'
ROW = pack_tensor(np.float32([[4]]))


def test_metrics_add_up_across_workers_and_outlive_one(tmp_path):
    with Server(tmp_path, "--workers", "2", env=NUMPY_BACKEND_ENV) as server:
        httpx.put(f"{server.url}/v1/normalizers/a", json=build_divisor_spec(2))
        wait_until(lambda: scrape_metrics(server.url)["normserve_workers"] == 2)
        workers, sizes = set(), []

        def send_requests():
            with RawConnection(server.port) as connection:
                for _ in range(3):
                    connection.post("/v1/normalizers/a/apply", ROW)
                    reply, body = connection.read_response()
                    sizes.append(len(body))
            workers.add(reply.headers["X-Request-ID"].partition("-")[0])
            return len(workers) == 2

        def get_totals():
            metrics = scrape_metrics(server.url)
            return [
                metrics[f'normserve_requests_total{{method="POST",{APPLY},status="200"}}'],
                metrics[f'normserve_request_duration_seconds_bucket{{le="+Inf",{APPLY}}}'],
                metrics["normserve_cache_hits_total"] + metrics["normserve_cache_misses_total"],
                metrics[f"normserve_request_bytes_total{{{APPLY}}}"] / len(ROW),
                metrics[f"normserve_response_bytes_total{{{APPLY}}}"] / sizes[0],
            ]

        wait_until(send_requests)
        wait_until(lambda: get_totals() == [len(sizes)] * 5)
        (worker := list_workers(server)[0]).kill()
        wait_until(
            lambda: not worker.is_running() and scrape_metrics(server.url)["normserve_workers"] == 2
        )
        assert get_totals() == [len(sizes)] * 5


def test_callers_cannot_make_new_labels(tmp_path):
    def collect_labels(word):
        with httpx.Client(base_url=server.url) as http:
            for path in (
                f"/{word}",
                f"/v1/normalizers/{word}",
                f"/v2/models/{word}/infer",
                f"/static/{word}",
            ):
                for method in ("GET", "POST", "PATCH" if word == "first" else "LINK"):
                    http.request(method, path)
        return scrape_metrics(server.url).keys()

    # On the shared server, the drift gauges of other tests' names come and go.
    with Server(tmp_path, env=NUMPY_BACKEND_ENV) as server:
        scrape_metrics(server.url)
        assert collect_labels("first") == collect_labels("second")


def test_every_write_is_logged_with_its_request_id(server, http, name):
    created = http.put(
        f"/{name}", json=build_divisor_spec(2), headers={"X-Request-ID": f"{name}-mine"}
    )
    invalid = http.put(f'/{name}%0A"', json={}, headers={"X-Request-ID": 'a" b'})
    http.get(f"/{name}")
    assert created.headers["X-Request-ID"] == f"{name}-mine"
    lines = [json.loads(line) for line in server.log.read_text().splitlines() if name in line]
    assert [
        (line["message"], line["request_id"], line["status"], line.get("version")) for line in lines
    ] == [
        ("write", f"{name}-mine", 201, 1),
        ("write", invalid.headers["X-Request-ID"], 422, None),
    ]
    assert '"' not in invalid.headers["X-Request-ID"]
