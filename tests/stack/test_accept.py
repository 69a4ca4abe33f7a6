"""Accept and Accept-Encoding, as HTTP libraries and scrapers send them."""

import httpx
import numpy as np
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.support import assert_problem, build_divisor_spec, pack_tensor

pytestmark = pytest.mark.service


JSON, MSGPACK, CSV = "application/json", "application/vnd.msgpack", "text/csv"
OPENMETRICS = "application/openmetrics-text"


@pytest.fixture
def apply(http, client, name):
    client.register(name, build_divisor_spec(2))

    def post(*lines):
        headers = [("Content-Type", MSGPACK), *(("Accept", line) for line in lines)]
        return http.post(f"/{name}/apply", content=pack_tensor(np.float32([[4]])), headers=headers)

    return post


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([f"{JSON};q=0.5, */*"], MSGPACK),
        ([f"{JSON}, text/plain, */*"], JSON),
        (["text/html, image/gif, *; q=.2, */*; q=.2"], MSGPACK),
        (["text/*"], CSV),
        ([f"{MSGPACK};q=0"], JSON),
        ([f"{MSGPACK};q=0, */*"], JSON),
        ([f"*/*;q=0, {CSV};q=0.1"], CSV),
        ([f"{CSV}, {JSON}"], CSV),
        ([f"{JSON}, application/x-msgpack"], "application/x-msgpack"),
        ([JSON, "text/html"], JSON),
        ([f"{CSV};q=0.5", JSON], JSON),
    ],
)
def test_the_response_has_the_preferred_encoding(apply, lines, expected):
    # The later ones take the shortcuts.
    assert [apply(*lines).headers["Content-Type"] for _ in range(3)] == [expected] * 3


def test_refusing_every_encoding(apply):
    assert_problem(apply("*/*;q=0"), 406, "not_acceptable", "msgpack")


@pytest.mark.parametrize(
    ("accepted", "expected"),
    [
        ("gzip", None),
        ("gzip, deflate, br", None),
        ("deflate", "deflate"),
        ("gzip, identity;q=0", "gzip"),
        ("deflate, *;q=0", "deflate"),
        ("br, identity;q=0", None),
    ],
)
def test_floats_are_compressed_only_if_the_client_insists(server, client, name, accepted, expected):
    client.register(name, build_divisor_spec(2))
    body = {"inputs": [{"name": "x", "shape": [1, 1], "datatype": "FP32", "data": [4]}]}
    with httpx.Client(headers={"Accept-Encoding": accepted}) as session:
        for _ in range(3):
            reply = session.post(f"{server.url}/v2/models/{name}/infer", json=body)
            assert reply.headers.get("Content-Encoding") == expected
            assert reply.json()["outputs"][0]["data"] == [2]


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "text/plain; version=0.0.4"),
        (JSON, "text/plain; version=0.0.4"),
        ("text/plain;version=0.0.4", "text/plain; version=0.0.4"),
        ("text/plain;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.4", "text/plain; version=1"),
        (f"{OPENMETRICS};version=2.0.0,text/plain;version=0.0.4;q=0.5", "text/plain; version=0"),
        (f"{OPENMETRICS};version=1.0.0;q=0.5,*/*;q=0.1", f"{OPENMETRICS}; version=1.0.0"),
    ],
)
def test_metrics_come_in_the_version_that_was_asked_for(server, apply, accept, expected):
    apply().raise_for_status()
    reply = httpx.get(f"{server.url}/metrics", headers={"Accept": accept})
    assert reply.headers["Content-Type"].startswith(expected)
    assert "\nnormserve_requests_total{" in reply.text
    if expected.startswith(OPENMETRICS):
        assert list(text_string_to_metric_families(reply.text))
