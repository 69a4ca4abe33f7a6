import gzip
import json

import httpx
import numpy as np
import pytest

from tests.openapi.test_openapi import DOCUMENT, check_schema
from tests.support import IMAGENET, Server

pytestmark = pytest.mark.service


LENGTH_HEADER = "Inference-Header-Content-Length"
TABLE = {"kind": "standardize", "mean": [1, 2], "std": [2, 4], "columns": ["a", "b,c"]}
X = {"name": "x", "shape": [2, 2], "datatype": "FP32", "data": [3, 6, 5, 10]}
BINARY_INPUT = X | {"data": None, "parameters": {"binary_data_size": 16}}
BYTES = np.float32(X["data"]).tobytes()


@pytest.fixture(scope="module")
def v2(server, client):
    client.register("v2-table", TABLE)
    client.register("v2-image", IMAGENET | {"out_layout": "CHW", "dtype": "float16"})
    members = [TABLE | {"name": "x"}, {"name": "ids", "kind": "identity"}]
    client.register("v2-multi", {"kind": "multi", "members": members})
    with httpx.Client(base_url=f"{server.url}/v2/models") as session:
        yield session


def make_binary_request(request, data):
    header = json.dumps(request).encode()
    return {"content": header + data, "headers": {LENGTH_HEADER: str(len(header))}}


def make_request_with_input(**changes):
    return {"json": {"inputs": [X | changes]}}


def assert_error(reply, status, expected_text):
    assert (reply.status_code, reply.headers["Content-Type"]) == (status, "application/json")
    assert expected_text in reply.json()["error"]


@pytest.mark.parametrize("data", [X["data"], [[3, 6], [5.0, 10]]])
def test_a_reply(v2, data):
    reply = v2.post("/v2-table/infer", json={"id": "é", "inputs": [X | {"data": data}]})
    assert reply.json() == {
        "id": "é",
        "model_name": "v2-table",
        "model_version": "1",
        "parameters": {"version": "1"},
        "outputs": [X | {"data": [1, 1, 2, 2], "parameters": {"columns": '["a","b,c"]'}}],
    }
    assert "Content-Encoding" not in reply.headers
    check_schema(reply.json(), DOCUMENT["components"]["schemas"]["InferReply"])


def test_json_of_any_size_is_bit_identical_to_the_library(v2, client):
    for rows in (1, 20_000):
        x = np.random.default_rng(0).normal(size=(rows, 2)).astype("f4")
        reply = v2.post(
            "/v2-table/infer", **make_request_with_input(shape=[rows, 2], data=x.ravel().tolist())
        )
        y = np.float32(reply.json()["outputs"][0]["data"])
        assert y.tobytes() == client.load("v2-table").apply(x).tobytes()


def test_nan_and_null_inputs_return_null(v2):
    text = json.dumps({"inputs": [X | {"data": [np.nan, None, np.inf, 2]}]})
    reply = v2.post("/v2-table/infer", content=text)
    assert reply.json()["outputs"][0]["data"] == [None, None, "Infinity", 0]


def test_one_named_column_is_reverted(v2):
    request_input = X | {"shape": [1, 1], "data": [1], "parameters": {"columns": '["b,c"]'}}
    reply = v2.post(
        "/v2-table/infer", json={"inputs": [request_input], "parameters": {"direction": "revert"}}
    )
    assert reply.json()["outputs"][0]["data"] == [6]


def test_outputs_pick_members_and_an_identity_keeps_its_digits(v2):
    ids = {"name": "ids", "shape": [1], "datatype": "INT64", "data": [2**62 + 1]}
    reply = v2.post("/v2-multi/infer", json={"inputs": [X, ids], "outputs": [{"name": "ids"}]})
    assert reply.json()["outputs"] == [ids]


def test_a_raw_body_without_a_json_header(v2):
    reply = v2.post("/v2-table/infer", content=BYTES, headers={LENGTH_HEADER: "0"})
    length = int(reply.headers[LENGTH_HEADER])
    assert json.loads(reply.content[:length])["outputs"][0]["shape"] == [2, 2]
    assert np.frombuffer(reply.content[length:], "f4").tolist() == [1, 1, 2, 2]


def test_similar_binary_requests_use_their_data_and_the_newest_version(v2, client, name):
    request = {"inputs": [BINARY_INPUT], "parameters": {"binary_data_output": True}}
    for gain in (2, 3):
        client.register(name, {"kind": "affine", "gain": [gain, gain]})
        for start in range(3):
            x = np.arange(start, start + 4, dtype="f4")
            reply = v2.post(f"/{name}/infer", **make_binary_request(request, x.tobytes()))
            assert reply.content[int(reply.headers[LENGTH_HEADER]) :] == (x * gain).tobytes()


@pytest.mark.parametrize("datatype", ["FP32", "FP64", "FP16", "INT8"])
def test_similar_json_requests_are_validated_independently(v2, client, name, datatype):
    def post_infer(data, **fields):
        request_input = X | {"name": '"data":]', "datatype": datatype, "data": data}
        return v2.post(f"/{name}/infer", json={"inputs": [request_input], **fields})

    for gain in (2, 3):
        client.register(name, {"kind": "affine", "gain": [gain, gain]})
        for start, request_id in enumerate(['"data":[', None, "b", None, "c"]):
            reply = post_infer([start] * 4, id=request_id).json()
            assert (reply.get("id"), reply["outputs"][0]["data"]) == (
                request_id,
                [start * gain] * 4,
            )
        assert (
            post_infer([6] * 4, parameters={"direction": "revert"}).json()["outputs"][0]["data"][0]
            == 6 / gain
        )
        assert_error(post_infer([1] * 3), 400, "[3]")
    if datatype == "FP32":
        assert_error(post_infer([1e39] * 4), 400, "too large")
        assert post_infer([3e38] * 4).json()["outputs"][0]["data"] == ["Infinity"] * 4


def test_metadata_follows_layout_dtype_and_members(v2):
    image = v2.get("/v2-image/versions/latest").json()
    assert image["inputs"][0]["shape"] == [-1, -1, -1, 3]
    assert image["outputs"] == [{"name": "input", "datatype": "FP16", "shape": [-1, 3, -1, -1]}]
    assert [tensor["name"] for tensor in v2.get("/v2-multi").json()["inputs"]] == ["x", "ids"]


def make_request_with_length(length):
    return make_binary_request({"inputs": [BINARY_INPUT]}, BYTES) | {
        "headers": {LENGTH_HEADER: length}
    }


def make_request(**request):
    return {"json": {"inputs": [X]} | request}


MALFORMED_REQUESTS = [
    (make_request_with_input(shape=[3, 2]), "[3, 2]"),
    (make_request_with_input(shape=[4, 1], data=[[1, 2], [3, 4]]), "[2, 2]"),
    (make_request_with_input(shape=[-1, 2]), "negative"),
    (make_request_with_input(shape=[-2, -2]), "negative"),
    (make_request_with_input(shape=[2**63, 0], data=[]), "input 'x'"),
    (make_request_with_input(shape=[2**70, 2]), "overflows"),
    (make_request_with_input(shape=[2.5, 2]), "shape[0]"),
    (make_request_with_input(shape=[True, 4]), "shape[0]"),
    (make_request_with_input(datatype="FP8"), "'FP8'"),
    (make_request_with_input(datatype="BYTES"), "'BYTES'"),
    (make_request_with_input(data=["1", "2", "3", "4"]), "number"),
    (make_request_with_input(data=[True] * 4), "number"),
    (make_request_with_input(data=[[1, 2, 3], [4]]), "ragged"),
    (make_request_with_input(data=[1, [2], 3, 4]), "number"),
    (make_request_with_input(data="1234"), "number"),
    (make_request_with_input(data={}), "number"),
    (make_request_with_input(data=[1e39] * 4), "float32"),
    (make_request_with_input(data=[10**400] * 4), "too large"),
    (make_request_with_input(data=[1, 2, 3, 256], datatype="UINT8"), "256"),
    (make_request_with_input(data=[1.5] * 4, datatype="INT32"), "1.5"),
    (make_request_with_input(data=None), "binary_data_size"),
    (make_request_with_input(parameters={"binary_data_size": 16}), "binary_data_size"),
    (make_request_with_input(parameters={"shared_memory_region": "a"}), "shared_memory_region"),
    (make_request_with_input(parameters={"direction": "revert"}), "in the request's parameters"),
    (make_request(inputs=[X, X]), "'x'"),
    (make_request(inputs=[X, X | {"name": "y"}]), "takes one input"),
    (make_request(inputs=[]), "empty"),
    (make_request(outputs=[{"name": "a"}, {"name": "b"}]), "takes one input"),
    (make_request(outputs=[{"name": "a", "parameters": {"classification": 2}}]), "not supported"),
    (make_request(parameters={"direction": "back"}), "apply or revert"),
    (make_request(parameters={"directon": "revert"}), "mean direction"),
    (make_request(parameters={"dtpye": "FP16"}), "mean dtype"),
    (make_request(direction="revert"), "mean direction in the request's parameters"),
    (make_request(parameter={"direction": "revert"}), "mean parameters"),
    (make_request_with_input(parameters={"mask": "1,0"}), "/apply"),
    (make_request(parameters={"dtype": "BOOL"}), "FP16 or INT32"),
    (make_request(parameters={"dtype": []}), "dtype"),
    (make_request(id=5), "$.id"),
    (make_request() | {"params": {"direction": "revert"}}, "no query"),
    ({"content": json.dumps({"id": "\ud800", "inputs": [X]})}, "surrogate"),
    ({"json": []}, "not an inference request"),
    ({"content": b""}, "JSON"),
    ({"content": b'{"inputs": [\xff'}, "byte 12"),
    (make_request_with_length("-1"), "'-1'"),
    (make_request_with_length("9999"), "'9999'"),
    (make_request_with_length("1e2"), "'1e2'"),
    (make_request_with_length("5"), "JSON"),
    (make_binary_request({"inputs": [BINARY_INPUT]}, BYTES[:-1]), "15 follow"),
    (make_binary_request({"inputs": [BINARY_INPUT]}, BYTES + b"!"), "1 bytes"),
    (make_binary_request({"inputs": [BINARY_INPUT | {"shape": [1, 2]}]}, BYTES), "8 bytes"),
    (
        make_binary_request(
            {"inputs": [BINARY_INPUT | {"shape": [8, 2], "datatype": "BOOL"}]}, BYTES
        ),
        "0 or 1",
    ),
    ({"content": BYTES[:12], "headers": {LENGTH_HEADER: "0"}}, "[-1, 2]"),
    ({"content": b"not gzip", "headers": {"Content-Encoding": "gzip"}}, "gzip"),
    ({"content": gzip.compress(b"{}")[:-4], "headers": {"Content-Encoding": "gzip"}}, "truncated"),
]


@pytest.mark.parametrize(
    ("request_", "expected_text"),
    MALFORMED_REQUESTS,
    ids=[expected_text for _, expected_text in MALFORMED_REQUESTS],
)
def test_a_malformed_request(v2, request_, expected_text):
    assert_error(v2.post("/v2-table/infer", **request_), 400, expected_text)


def test_other_errors_take_the_protocols_form(v2):
    assert_error(v2.post("/v2-multi/infer", **make_request_with_input(name="y")), 400, "'y'")
    assert_error(
        v2.post("/v2-multi/infer", **make_request(outputs=[{"name": "ids"}])), 400, "output"
    )
    assert_error(
        v2.post("/v2-table@1/versions/2/infer", **make_request_with_input()),
        400,
        "'v2-table@1'",
    )
    assert_error(v2.post("/v2-table/infer", content=b"[" * 50_000), 413, "nested")
    assert_error(v2.post("/v2-table/infer", **make_request_with_input(shape=[1] * 17)), 413, "axes")
    assert_error(v2.get("/v2-table/infer"), 405, "POST")
    assert_error(v2.post("/v2-table/ready"), 405, "GET")
    assert_error(v2.get("/absent/config"), 404, "absent")
    assert_error(v2.get("/v2-table/stats"), 404, "no route")
    unknown = v2.post("/v2-table/infer", content=b"x", headers={"Content-Encoding": "br"})
    assert_error(unknown, 415, "gzip or deflate")
    assert unknown.headers["Accept-Encoding"] == "gzip, deflate"


def test_the_body_limit_applies_after_decompression(tmp_path):
    with Server(tmp_path, "--max-body-bytes", "10000") as server:
        reply = httpx.post(
            f"{server.url}/v2/models/a/infer",
            content=gzip.compress(bytes(10**6)),
            headers={"Content-Encoding": "gzip"},
        )
    assert_error(reply, 413, "decompressed")
