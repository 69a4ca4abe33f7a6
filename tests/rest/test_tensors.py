"""Fit, apply and revert in each encoding."""

import gzip
import json
import zlib

import msgpack
import msgpack_numpy
import numpy as np
import pytest

import normserve
from tests.strategies import REAL_DTYPES, generate_values
from tests.support import (
    MSGPACK,
    assert_problem,
    assert_same_bits,
    pack_tensor,
    to_tensor_map,
    unpack_tensor,
)

pytestmark = pytest.mark.service


SPEC = {"kind": "standardize", "mean": [1, 2, 3], "std": [1, 2, 4], "columns": ["a", "b", "c"]}
LOCAL = normserve.from_spec(SPEC)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def apply(http):
    http.put("/tensors", json=SPEC).raise_for_status()
    return lambda content=None, **options: http.post("/tensors/apply", content=content, **options)


@pytest.mark.parametrize("dtype", [*REAL_DTYPES, np.dtype(">i2"), np.dtype(">f8")], ids=str)
def test_the_server_is_bit_identical_to_the_library(apply, dtype):
    for seed in range(3):
        x = generate_values(np.random.default_rng(seed), (5, 3), dtype, special=[np.nan])
        assert_same_bits(unpack_tensor(apply(pack_tensor(x), headers=MSGPACK)), LOCAL.apply(x))


@pytest.mark.parametrize("rows", [0, 10_000, 400_000])
def test_any_size_works_twice(apply, rows):
    for seed in range(2):
        x = np.random.default_rng(seed).random((rows, 3), np.float32)
        assert np.array_equal(unpack_tensor(apply(pack_tensor(x))), LOCAL.apply(x))


def test_bodies_of_one_length_are_not_confused(apply):
    for x, columns in [
        (X, "abc"),
        (X, "cba"),
        (X.astype(np.int32).astype("<u4"), "abc"),
        (X.astype(">f4"), "abc"),
        (X.astype(">i4"), "abc"),
    ] * 2:
        body = pack_tensor(x, columns=list(columns))
        for dtype in ("float32", "float64"):
            assert_same_bits(
                unpack_tensor(apply(body, params={"dtype": dtype})),
                LOCAL.apply(x, columns=list(columns), dtype=dtype),
            )
        assert apply(
            body, params={"dtype": "float64"}, headers={"Accept": "application/json"}
        ).json()["shape"] == [2, 3]
    assert apply(pack_tensor(np.ones((1, 3), bool))).status_code == 200
    assert_problem(
        apply(pack_tensor(np.ones((1, 3), bool))[:-1] + b"\2"), 422, "invalid_tensor", "0 or 1"
    )


def test_a_reply_names_its_version_and_columns(http, apply):
    reply = apply(pack_tensor(X[:, :2], columns=["c", "a"]), params={"subset": True})
    assert (reply.headers["Normalizer-Version"], msgpack.unpackb(reply.content)["columns"]) == (
        "1",
        ["a", "c"],
    )
    reply = http.post(
        "/tensors@1/revert?extra=keep&dtype=int8", json={"data": [[9, 1.1]], "columns": ["id", "c"]}
    )
    assert reply.json() == {
        "dtype": "int8",
        "shape": [1, 2],
        "data": [[9, 7]],
        "columns": ["id", "c"],
    }


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ({"strides": [1, 2]}, np.arange(6).reshape(3, 2).T),
        ({"strides": [6, 1], "spread": [2, 2], "offset": [1, 1]}, [[7, 9, 11], [19, 21, 23]]),
        ({"spread": [-1, 1], "offset": [1, 0]}, [[3, 4, 5], [0, 1, 2]]),
        ({"strides": [0, 1]}, [[0, 1, 2], [0, 1, 2]]),
        ({"offset": [2, 0]}, [[6, 7, 8], [9, 10, 11]]),
    ],
)
def test_a_view_of_a_buffer(apply, view, expected):
    for scale in (1, 2):
        body = pack_tensor(np.arange(24, dtype=np.float32) * scale, shape=[2, 3], view=view)
        assert_same_bits(unpack_tensor(apply(body)), LOCAL.apply(np.float32(expected) * scale))


def test_masks_in_both_encodings(apply):
    expected = [[-1, -0.5, -0.25], [0, 0, 0]]
    assert (
        unpack_tensor(apply(pack_tensor(X, mask=to_tensor_map([True, False])))).tolist() == expected
    )
    assert apply(json={"data": X.tolist(), "mask": [1, 0]}).json()["data"] == expected


def test_json_encodes_nan_and_infinity(apply):
    reply = apply(json=[[None, "Infinity", "-Infinity"]])
    assert reply.json()["data"] == [[None, "Infinity", "-Infinity"]]
    assert reply.json()["dtype"] == "float64"
    assert (
        apply(json={"dtype": "uint8", "shape": [1, 3], "data": [1, 2, 3.0]}).json()["dtype"]
        == "float32"
    )


def test_a_msgpack_numpy_request_gets_a_msgpack_numpy_reply(apply):
    reply = apply(msgpack_numpy.packb(X.astype(">f4")), headers=MSGPACK)
    assert_same_bits(msgpack_numpy.unpackb(reply.content), LOCAL.apply(X))


@pytest.mark.parametrize("key", [str.encode, str])
def test_an_openpi_request_gets_an_openpi_reply(apply, key):
    entries = {"__ndarray__": True, "data": X.tobytes(), "dtype": "<f4", "shape": [2, 3]}
    reply = msgpack.unpackb(apply(msgpack.packb({key(k): v for k, v in entries.items()})).content)
    expected = entries | {"data": LOCAL.apply(X).tobytes(), "columns": ["a", "b", "c"]}
    assert reply == {key(k): v for k, v in expected.items()}


@pytest.mark.parametrize(
    ("body", "content_type", "accept", "expected"),
    [
        (pack_tensor(X), "application/x-msgpack", "*/*", "application/x-msgpack"),
        (pack_tensor(X), "application/octet-stream", "text/html", "application/vnd.msgpack"),
        (
            pack_tensor(X),
            "Application/MsgPack",
            "application/json, application/msgpack",
            "application/msgpack",
        ),
        (
            pack_tensor(X),
            "application/msgpack",
            "application/msgpack;q=0.5, application/json",
            "application/json",
        ),
        (b"[1,2,3]", "application/x-www-form-urlencoded", "*/*", "application/json"),
        (
            b"[1,2,3]",
            "application/json; charset=utf-8",
            "application/vnd.msgpack",
            "application/vnd.msgpack",
        ),
    ],
)
def test_the_reply_follows_the_request_unless_accept_differs(
    apply, body, content_type, accept, expected
):
    reply = apply(body, headers={"Content-Type": content_type, "Accept": accept})
    assert reply.headers["Content-Type"] == expected
    assert (json.loads if "json" in expected else msgpack.unpackb)(reply.content)["shape"][-1] == 3


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_compressed_bodies(http, apply, name, encoding, compress):
    x, headers = np.ones((100_000, 3), np.float32), {"Content-Encoding": encoding}
    assert np.array_equal(
        unpack_tensor(apply(compress(pack_tensor(x)), headers=headers)), LOCAL.apply(x)
    )
    reply = http.post(
        f"/{name}/fit?kind=maxabs", content=compress(pack_tensor(x)) * 2, headers=headers
    )
    assert reply.json()["stats"]["count"] == [200_000] * 3


@pytest.mark.parametrize(
    ("query", "spec"),
    [
        (
            "kind=standardize&ddof=1&with_mean=False&feature_axis=2,1",
            {"kind": "standardize", "ddof": 1, "with_mean": False, "feature_axis": [2, 1]},
        ),
        (
            "kind=minmax&range=-1,1&clip=-1&clip=none&feature_axis=none",
            {"kind": "minmax", "range": [-1, 1], "clip": [-1, None], "feature_axis": None},
        ),
        (
            "kind=maxabs&columns=1,true,%C3%A4&select=true",
            {"kind": "maxabs", "columns": ["1", "true", "ä"], "select": ["true"]},
        ),
        (
            'spec={"kind":"maxabs","columns":["a,b","c","d"]}&select=["a,b"]',
            {"kind": "maxabs", "columns": ["a,b", "c", "d"], "select": ["a,b"]},
        ),
        (
            "kind=image&rescale=0.5&out_layout=CHW&dtype=bfloat16",
            {"kind": "image", "rescale": 0.5, "out_layout": "CHW", "dtype": "bfloat16"},
        ),
    ],
)
def test_a_fit_takes_its_options_from_the_query(http, name, query, spec):
    x = np.random.default_rng(0).normal(0, 1, (9, 2, 3))
    reply, local = (
        http.post(f"/{name}/fit?{query}", content=pack_tensor(x)),
        normserve.fit(x, **spec),
    )
    assert reply.status_code == 201
    assert (reply.json()["spec"], reply.json()["stats"], reply.json()["digest"]) == (
        local.spec,
        local.stats,
        local.digest,
    )
