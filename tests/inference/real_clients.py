"""Tests with the unmodified clients of Triton and KServe. They run in an environment of their own,
against the server at NORMSERVE_URL."""

import asyncio
import os
import uuid

import httpx
import kserve
import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

URL = os.environ["NORMSERVE_URL"]
MEAN, STD = np.array([1.0, 20.0, -3.0]), np.array([2.0, 4.0, 0.5])
TABLE = {"kind": "standardize", "mean": MEAN.tolist(), "std": STD.tolist()}
ROWS = np.float32([[3, 24, 7], [1, 0, 100]])


def register_model(*specs):
    name = f"m{uuid.uuid4().hex}"
    for spec in specs:
        httpx.put(f"{URL}/v1/normalizers/{name}", json=spec).raise_for_status()
    return name


@pytest.fixture(scope="module")
def model():
    name = register_model({"kind": "affine", "gain": [10, 10, 10]}, TABLE)
    httpx.put(f"{URL}/v1/normalizers/{name}/aliases/old", json={"version": 1}).raise_for_status()
    return name


@pytest.fixture(scope="module")
def client():
    with triton.InferenceServerClient(URL.removeprefix("http://")) as opened:
        yield opened


def make_input(data, name="x", binary=True):
    infer_input = triton.InferInput(name, list(data.shape), np_to_triton_dtype(data.dtype))
    return infer_input.set_data_from_numpy(data, binary_data=binary)


def test_triton_metadata(client, model):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.is_model_ready(model, "1")
    assert not client.is_model_ready(model, "3")
    assert not client.is_model_ready("no such model")
    metadata = client.get_model_metadata(model)
    assert metadata["versions"] == ["1", "2"]
    assert metadata["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 3]}]
    assert client.get_model_metadata(f"{model}@old")["versions"] == ["1"]
    assert client.get_model_config(model, "2")["output"][0]["dims"] == [-1, 3]
    assert {"name": model, "version": "2", "state": "READY"} in client.get_model_repository_index()


@pytest.mark.parametrize("binary_out", [None, True, False])
@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize(
    "dtype", ["bool", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
)
def test_triton_dtypes(client, model, dtype, binary_in, binary_out):
    x = ROWS.astype(dtype)
    outputs = None if binary_out is None else [triton.InferRequestedOutput("y", binary_out)]
    result = client.infer(model, [make_input(x, binary=binary_in)], outputs=outputs, request_id="7")
    y = result.as_numpy("y" if outputs else "x")
    assert y.dtype == ("f8" if dtype == "f8" else "f4")
    np.testing.assert_array_equal(y, (x - MEAN) / STD)
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", "2")
    assert ("data" in result.get_response()["outputs"][0]) == (binary_out is False)


def test_triton_bfloat16_both_ways(client, model):
    x = ROWS.astype(ml_dtypes.bfloat16)
    y = client.infer(model, [make_input(x)], parameters={"dtype": "BF16"}).as_numpy("x")
    np.testing.assert_array_equal(y.astype("f8"), (ROWS - MEAN) / STD)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("reply", [None, "gzip", "deflate"])
@pytest.mark.parametrize("request_", ["gzip", "deflate"])
def test_triton_compression(client, model, request_, reply, binary):
    """The header's length counts uncompressed bytes, and is above the body's own."""
    x = np.zeros((2, 3), np.float32)
    result = client.infer(
        model,
        [make_input(x, "x" * 500, binary)],
        request_compression_algorithm=request_,
        response_compression_algorithm=reply,
    )
    np.testing.assert_array_equal(result.as_numpy("x" * 500), (x - MEAN) / STD)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    "x",
    [np.asfortranarray(ROWS), ROWS[:0], np.float32([[np.nan, np.inf, -np.inf]])],
    ids=["column-major", "empty", "not finite"],
)
def test_triton_odd_arrays(client, model, x, binary):
    outputs = [triton.InferRequestedOutput("x", binary)]
    y = client.infer(model, [make_input(x, binary=binary)], outputs=outputs).as_numpy("x")
    np.testing.assert_array_equal(y, np.float32((x - MEAN) / STD), strict=True)


def test_triton_refs_and_parameters(client, model):
    for name, version in ((f"{model}@old", ""), (f"{model}@1", ""), (model, "1")):
        assert (client.infer(name, [make_input(ROWS)], version).as_numpy("x") == ROWS * 10).all()
    parameters = {"direction": "revert", "dtype": "int16", "trace": "theirs"}
    y = client.infer(model, [make_input(ROWS)], parameters=parameters, priority=1, timeout=10**6)
    np.testing.assert_array_equal(
        y.as_numpy("x"), np.int16(np.rint(ROWS * STD + MEAN)), strict=True
    )


def test_triton_members(client):
    double = {"name": "b", "kind": "affine", "gain": [2, 2, 2]}
    name = register_model({"kind": "multi", "members": [TABLE | {"name": "a"}, double]})
    outputs = [triton.InferRequestedOutput("a", False), triton.InferRequestedOutput("b", True)]
    result = client.infer(
        name, [make_input(ROWS, "b", False), make_input(ROWS, "a")], outputs=outputs
    )
    np.testing.assert_array_equal(result.as_numpy("a"), (ROWS - MEAN) / STD)
    np.testing.assert_array_equal(result.as_numpy("b"), ROWS * 2)


@pytest.mark.parametrize(
    ("name", "x", "status", "expected_text"),
    [
        ("absent", ROWS, "404", "absent"),
        ("a b", ROWS, "400", "'a b'"),
        ("a/b", ROWS, "404", "no route"),
        (None, ROWS[:, :2], "400", "3 features"),
        (None, np.array([[b"a"]], object), "400", "'BYTES'"),
    ],
)
def test_triton_errors_are_readable(client, model, name, x, status, expected_text):
    with pytest.raises(InferenceServerException, match=expected_text) as raised:
        client.infer(name or model, [make_input(x)])
    assert raised.value.status() == status


def call_kserve(call):
    async def run():
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
            return await call(client)

    return asyncio.run(run())


def infer_with_kserve(model, x, binary=False, **options):
    infer_input = kserve.InferInput("x", list(x.shape), "FP32")
    infer_input.set_data_from_numpy(x, binary_data=binary)
    request = kserve.InferRequest(model, [infer_input], **options)
    # As a transformer sends it. A binary request then has two content types.
    headers = {"Content-Type": "application/json"}
    return call_kserve(lambda client: client.infer(URL, request, model, headers))


def test_kserve_health(model):
    assert call_kserve(lambda client: client.is_server_live(URL)) is True
    assert call_kserve(lambda client: client.is_server_ready(URL)) is True
    assert call_kserve(lambda client: client.is_model_ready(URL, model)) is True


@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize("binary", [True, False])
def test_kserve_infer(model, binary, binary_out):
    x = np.float32([[3, np.nan, 7]])
    reply = infer_with_kserve(
        model, x, binary, request_id="mine", parameters={"binary_data_output": binary_out}
    )
    np.testing.assert_array_equal(reply.outputs[0].as_numpy(), (x - MEAN) / STD)
    assert (reply.id, reply.model_name, reply.parameters["version"]) == ("mine", model, "2")


def test_kserve_reads_infinity(model):
    x = np.float32([[np.inf, -np.inf, 0]])
    y = infer_with_kserve(model, x, binary=True).outputs[0].as_numpy()
    np.testing.assert_array_equal(y, (x - MEAN) / STD)


def test_kserve_errors_are_readable(model):
    with pytest.raises(httpx.HTTPStatusError, match=r"^Expected 3 features"):
        infer_with_kserve(model, ROWS[:, :2])


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("names", [np.array(["é", "007"], object), np.int64([9, 7])], ids=str)
def test_triton_sends_groups(client, binary, names):
    parameters = {"mean": [MEAN.tolist(), [0, 0, 0]], "std": [STD.tolist(), [1, 1, 1]]}
    name = register_model(TABLE | parameters | {"groups": names.tolist()})
    groups_metadata = client.get_model_metadata(name)["inputs"][1]
    assert (groups_metadata["name"], groups_metadata["shape"]) == ("groups", [-1])
    groups = triton.InferInput("groups", [2], groups_metadata["datatype"])
    x = triton.InferInput("x", ROWS.shape, "FP32").set_data_from_numpy(ROWS)
    expected = (ROWS - MEAN) / STD
    result = client.infer(name, [groups.set_data_from_numpy(names, binary), x]).as_numpy("x")
    np.testing.assert_allclose(result, [expected[0], ROWS[1]])
    result = client.infer(name, [x], parameters={"group": names.tolist()[0]}).as_numpy("x")
    np.testing.assert_allclose(result, expected)
