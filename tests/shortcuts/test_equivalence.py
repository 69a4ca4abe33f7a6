"""A server with its shortcuts answers just as one without them does."""

import gzip
import io
import json
import random
import sys

import msgpack
import numpy as np
import pytest

from normserve_client import Client
from normserve_service.api.http.headers import RELEVANT_HEADERS
from tests.support import (
    NUMPY_BACKEND_ENV,
    RawConnection,
    Server,
    pack_tensor,
    scrape_metrics,
    to_tensor_map,
)

KEYS = {"NORMSERVE_READ_KEYS": "reader", "NORMSERVE_WRITE_KEYS": "writer"}
READER, MSGPACK = "Authorization: Bearer reader", "Content-Type: application/vnd.msgpack"
NAMED = {"kind": "standardize", "mean": [1, 2], "std": [2, 4], "columns": ["a", "b"]}
SPECS = {
    "named": NAMED,
    "unit": {"kind": "unit"},
    "window": {"kind": "per_sample"},
    "pair": {"kind": "multi", "members": [NAMED | {"name": "x"}, {"name": "y", "kind": "unit"}]},
}
# A line for each header that the service heeds, and some that it does not. Most change the reply.
EXTRA_LINES = [
    *("Host: elsewhere", "Origin: http://elsewhere", "Authorization: Bearer wrong"),
    *("Cookie: normserve=1.x", "X-Request-ID: given", "Content-Type: text/csv"),
    *("Content-Encoding: gzip", "Inference-Header-Content-Length: 0", "Accept: application/json"),
    *("Accept-Encoding: gzip", "Range: bytes=0-1", "X-Trace: \xe9", "If-None-Match: *"),
    *("Expect: nothing", "Upgrade: h2c"),
]
# Runs the command after some lines that change a module.
PATCHED = "import normserve_service.cli as cli\n{}\ncli.main()"


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def infer(*arrays, **more):
    inputs = [
        {"name": name, "shape": rows.shape, "datatype": "FP32", "data": rows.ravel().tolist()}
        for name, rows in zip(("x", "context"), arrays, strict=False)
    ]
    return json.dumps({"inputs": inputs, **more}).encode()


def any_request(choose):
    """A path, a body and header lines, from so few forms that most of them come again."""
    rows = np.float32([[choose.uniform(-9, 9) for _ in "ab"] for _ in range(choose.randint(1, 2))])
    if choose.random() < 0.1:
        rows[0, 0] = choose.choice([np.nan, np.inf])
    v1, v2 = f"/v1/normalizers/{choose.choice(['named', 'unit'])}", "/v2/models/named/infer"
    window = np.float32([[0, 1, choose.randint(2, 3)]] * len(rows))
    members = {"tensors": {"x": to_tensor_map(rows), "y": to_tensor_map(rows)}}
    path, body, *lines = choose.choice(
        [
            (f"{v1}/apply", pack_tensor(rows), MSGPACK),
            (f"{v1}/apply", pack_tensor(rows, columns=choose.sample("ab", 2)), MSGPACK),
            (f"{v1}/apply", pack_tensor(rows, mask=to_tensor_map(rows > 0)), MSGPACK),
            (f"{v1}/apply", pack_tensor(rows.view(choose.choice(["int32", "uint32"]))), MSGPACK),
            (f"{v1}/apply", pack_tensor(rows)[:-1], MSGPACK),
            (f"{v1}/apply", npy(rows)),
            (f"{v1}/apply", json.dumps(rows.tolist()).encode()),
            (
                f"{v1}/apply",
                json.dumps(
                    dict(zip(choose.sample("ab", 2), rows[0].tolist(), strict=True))
                ).encode(),
            ),
            (f"{v1}/apply", b"b,a\n%f,%f\n" % tuple(rows[0]), "Content-Type: text/csv"),
            (f"{v1}/apply", gzip.compress(pack_tensor(rows)), "Content-Encoding: gzip"),
            (f"{v1}/revert?dtype=int8", pack_tensor(rows), MSGPACK),
            ("/v1/normalizers/pair/apply", msgpack.packb(members), MSGPACK),
            ("/v1/normalizers/pair/apply?member=y", pack_tensor(rows), MSGPACK),
            (
                "/v1/normalizers/window/revert",
                pack_tensor(rows, context=to_tensor_map(window)),
                MSGPACK,
            ),
            ("/v1/normalizers/window/revert", pack_tensor(rows), MSGPACK),
            ("/v2/models/window/infer", infer(rows, window, parameters={"direction": "revert"})),
            ("/v1/normalizers/absent/apply", pack_tensor(rows), MSGPACK),
            (v2, infer(rows, id=str(choose.random()))),
            (
                v2,
                infer(rows, id=choose.choice(["a", "a:b"])).replace(
                    b'"data"', choose.choice([b'"data"', b'"data": [], "data"'])
                ),
            ),
            (v2, infer(rows, parameters={"direction": "revert"})),
        ]
    )
    lines += [READER] * (choose.random() < 0.95)
    lines += [choose.choice(EXTRA_LINES)] * (choose.random() < 0.3)
    return path, body, *lines


def comparable(reply):
    head, body = reply
    headers = {name: value for name, value in head.headers.items() if name != "date"}
    headers["x-request-id"] = headers["x-request-id"] == "given"
    return head.status, headers, body


def events(server):
    found = scrape_metrics(server.url, headers={"Authorization": "Bearer reader"})
    names = ("shortcut_replies", "template_replies", "shortcut_failures")
    return [found[f"normserve_{name}_total"] for name in names]


def test_each_heeded_header_is_tried():
    tried = {line.partition(":")[0].lower().encode() for line in EXTRA_LINES}
    assert RELEVANT_HEADERS - tried == {b"content-length"}


@pytest.mark.service
def test_a_mixed_stream_gets_the_same_replies(tmp_path):
    choose, env = random.Random(0), KEYS | NUMPY_BACKEND_ENV
    with (
        Server(tmp_path, env=env) as quick,
        Server(tmp_path, "--no-shortcuts", env=env) as plain,
        Client(quick.url, key="writer") as client,
        RawConnection(quick.port) as to_quick,
        RawConnection(plain.port) as to_plain,
    ):
        for name, spec in SPECS.items():
            client.register(name, spec)
        # Drift has all the samples that it can pay for, so that templates need not stand aside.
        for _ in range(3):
            client.apply("named", np.zeros((2**18, 2)))
        statuses = set()
        for number in range(2000):
            if number == 1000:
                client.register("named", NAMED | {"std": [3, 5]})
            request = any_request(choose)
            to_quick.post(*request), to_plain.post(*request)
            reply = comparable(to_plain.read_response())
            assert comparable(to_quick.read_response()) == reply, request
            statuses.add(reply[0])
        assert statuses >= {200, 400, 401, 404, 422}
        bypassed, from_templates, failures = events(quick)
        assert bypassed > 500
        assert from_templates > 100
        assert (failures, events(plain)) == (0, [0, 0, 0])


@pytest.mark.service
def test_no_template_serves_a_request_with_a_context(tmp_path):
    rows = np.float32([[1, -1]])
    body = pack_tensor(rows, context=to_tensor_map(np.float32([[1, 5]])))
    with (
        Server(tmp_path, env=KEYS | NUMPY_BACKEND_ENV) as server,
        Client(server.url, key="writer") as client,
        RawConnection(server.port) as wire,
    ):
        client.register("window", SPECS["window"])
        for _ in range(50):
            wire.post("/v1/normalizers/window/revert", body, MSGPACK, READER)
            assert msgpack.unpackb(wire.read_response()[1])["data"] == np.float32([5, 1]).tobytes()
        bypassed, from_templates, _ = events(server)
    assert bypassed > 0
    assert from_templates == 0


@pytest.mark.service
def test_a_broken_shortcut_is_logged_and_changes_no_reply(tmp_path):
    patch = (
        "from normserve_service.server.shortcuts import direct_replies\n"
        "del direct_replies.wire_reply"
    )
    command = (sys.executable, "-c", PATCHED.format(patch))
    with (
        Server(tmp_path, env=KEYS | NUMPY_BACKEND_ENV, command=command) as server,
        Client(server.url, key="writer") as client,
    ):
        client.register("named", NAMED)
        with RawConnection(server.port) as wire:
            for _ in range(50):
                wire.post("/v1/normalizers/named/apply", b"[3, 10]", READER)
                assert json.loads(wire.read_response()[1])["data"] == [1, 2]
        bypassed, _, failures = events(server)
    assert bypassed == 0
    assert server.log.read_text().count("A shortcut failed") == failures > 0
