"""Bad input gets a 4xx that names the cause, stores nothing, and affects no later request."""

import gzip
import json
import pickle
import socket
import subprocess

import httpx
import msgpack
import msgpack_numpy
import numpy as np
import pytest

import normserve
from tests.support import MSGPACK, Server, assert_problem, pack_tensor, to_tensor_map, unpack_tensor

X = np.ones((2, 3), np.float32)
SPEC = {"kind": "maxabs", "max_abs": [1, 1, 1]}
BLOB = normserve.dumps(normserve.from_spec(SPEC))

BAD_TENSORS = {
    "truncated body": (pack_tensor(X)[:-3], 400, "truncated", "truncated"),
    "surplus body": (pack_tensor(X) + b"\0\0", 400, "undecodable", "surplus"),
    "short data": (
        pack_tensor(X, data=bytes(20)),
        422,
        "invalid_tensor",
        "24 bytes",
    ),
    "long data": (pack_tensor(X, data=bytes(28)), 422, "invalid_tensor", "surplus"),
    "negative shape": (pack_tensor(X, shape=[-1, 3]), 422, "invalid_layout", "negative"),
    "overflowing shape": (
        pack_tensor(X, shape=[2**32, 2**32], data=b""),
        422,
        "invalid_layout",
        "overflows",
    ),
    "float shape": (pack_tensor(X, shape=[2.5, 3]), 422, "invalid_layout", "2.5"),
    "no shape": (
        msgpack.packb({"dtype": "uint8", "data": b"abc"}),
        422,
        "invalid_tensor",
        "dtype and a shape",
    ),
    "rank 17": (pack_tensor(X, shape=[1] * 15 + [2, 3]), 413, "limit_exceeded", "max_rank"),
    "view past the end": (
        pack_tensor(X, view={"offset": [1, 0]}),
        422,
        "invalid_layout",
        "positions 3 to 8",
    ),
    "view before the start": (
        pack_tensor(X, view={"spread": [1, -1]}),
        422,
        "invalid_layout",
        "positions -2 to 3",
    ),
    "short view": (
        pack_tensor(X, view={"strides": [1]}),
        422,
        "invalid_layout",
        "[2, 3], but got [1]",
    ),
    "misspelled view": (
        pack_tensor(X, view={"stride": [3, 1]}),
        422,
        "invalid_layout",
        "strides",
    ),
    "huge view": (
        pack_tensor(X, shape=[2**40, 3], view={"strides": [0, 1]}),
        413,
        "limit_exceeded",
        "max_result_bytes",
    ),
    "object dtype": (pack_tensor(X, dtype="O"), 422, "invalid_tensor", "'O'"),
    "record dtype": (pack_tensor(X, dtype="f4,f4"), 422, "invalid_tensor", "'f4,f4'"),
    "pickled array": (msgpack_numpy.packb(np.array([None])), 422, "invalid_tensor", "unpickled"),
    "complex": (pack_tensor(X.astype(np.complex64)), 422, "invalid_tensor", "omplex"),
    "unknown key": (pack_tensor(X, colums=["a"]), 422, "invalid_tensor", "'colums'"),
    "repeated key": (b"\x84\xa4data\xc4\0" + pack_tensor(X)[1:], 400, "undecodable", "twice"),
    "extension": (pack_tensor(X, data=msgpack.ExtType(1, b"x")), 400, "undecodable", "extension"),
    "mask shape": (
        pack_tensor(X, mask=to_tensor_map([1, 1, 1])),
        422,
        "invalid_tensor",
        "shape (2, 3), or (2,)",
    ),
    "mask bytes": (
        pack_tensor(X, mask=to_tensor_map([1, 1], data=b"")),
        422,
        "invalid_tensor",
        "In the mask: Shape [2]",
    ),
    "deep msgpack": (b"\x91" * 5000, 413, "limit_exceeded", "max_nesting"),
    "huge array header": (b"\xdd\xff\xff\xff\xff", 413, "limit_exceeded", "too many"),
    "deep JSON": (b"[" * 100_000, 413, "limit_exceeded", "max_nesting"),
    "broken JSON": (b"[[1, 2, 3]", 400, "undecodable", "line 1 column 11"),
    "JSON in Latin-1": ('{"columns": ["ä"]}'.encode("latin-1"), 400, "undecodable", "UTF-8"),
    "ragged": (b"[[1, 2, 3], [4]]", 422, "invalid_tensor", "ragged"),
    "text": (b'[[1, "2", 3]]', 422, "invalid_tensor", "got '2'"),
    "true": (b"[[1, true, 3]]", 422, "invalid_tensor", "got True"),
    "past float64": (b"[[1, 1e999, 3]]", 422, "invalid_tensor", "too large"),
    "endless digits": (b"[[" + b"9" * 5000 + b"]]", 400, "undecodable", "digits"),
    "past float32": (
        b'{"dtype": "float32", "data": [[1, 1e39, 3]]}',
        422,
        "invalid_tensor",
        "float32",
    ),
    "past uint8": (b'{"dtype": "uint8", "data": [[1, 256, 3]]}', 422, "invalid_tensor", "got 256"),
    "fraction": (b'{"dtype": "int32", "data": [[1, 2.5, 3]]}', 422, "invalid_tensor", "got 2.5"),
    "other shape": (
        b'{"shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]}',
        422,
        "invalid_tensor",
        "[3, 2]",
    ),
    "no data": (b'{"inputs": []}', 422, "invalid_tensor", "'inputs'"),
    "empty": (b"", 400, "undecodable", "empty"),
}


@pytest.fixture(scope="module", autouse=True)
def registered_normalizer(http):
    http.put("/good", json=SPEC).raise_for_status()


@pytest.fixture(autouse=True)
def check_no_side_effects(http, name):
    yield
    assert http.get(f"/{name}").status_code == 404
    assert np.array_equal(unpack_tensor(http.post("/good/apply", content=pack_tensor(X))), X)


@pytest.mark.service
@pytest.mark.parametrize("route", ["good/apply", "good/revert", "{}/fit?kind=minmax"])
@pytest.mark.parametrize("case", BAD_TENSORS)
def test_a_bad_tensor(http, name, route, case):
    body, *problem = BAD_TENSORS[case]
    assert_problem(http.post("/" + route.format(name), content=body), *problem)


@pytest.mark.service
@pytest.mark.parametrize(
    ("method", "path", "options", "problem"),
    [
        (
            "POST",
            "good/apply",
            {"content": pack_tensor(X.T)},
            (422, "feature_mismatch", "3 features"),
        ),
        (
            "POST",
            "good/apply?dtpye=int8",
            {"json": [1]},
            (422, "invalid_spec", "'dtpye'"),
        ),
        ("POST", "good/apply?dtype=str", {"json": [1]}, (422, "invalid_spec", "'str'")),
        ("POST", "good/apply?subset=maybe", {"json": [1]}, (422, "invalid_spec", "'maybe'")),
        ("POST", "good/revert?dtype=uint8", {"json": [1, None, 1]}, (422, "invalid_data", "NaN")),
        (
            "POST",
            "good/apply",
            {"json": {"data": [], "shape": [2**40, 0, 3]}},
            (413, "limit_exceeded", "max_result_bytes"),
        ),
        (
            "POST",
            "good/apply",
            {"content": b"x", "headers": {"Content-Type": "image/png"}},
            (415, "unsupported_format", "image/png"),
        ),
        (
            "POST",
            "good/apply",
            {"content": b"x", "headers": {"Content-Encoding": "br"}},
            (415, "unsupported_format", "gzip"),
        ),
        (
            "POST",
            "good/apply",
            {"content": b"xyz", "headers": {"Content-Encoding": "gzip"}},
            (400, "undecodable", "gzip"),
        ),
        (
            "POST",
            "good/apply",
            {
                "content": gzip.compress(pack_tensor(X))[:-4],
                "headers": {"Content-Encoding": "gzip"},
            },
            (400, "truncated", "gzip"),
        ),
        ("GET", "good/apply", {}, (405, "method_not_allowed", "POST")),
        ("POST", "good", {}, (405, "method_not_allowed", "DELETE, GET, PUT")),
        ("GET", "good/nothing", {}, (404, "not_found", "no route")),
        ("POST", "{}/fit", {"content": pack_tensor(X)}, (422, "invalid_spec", "kind")),
        (
            "POST",
            "{}/fit?kind=minmax&axis=0",
            {"content": pack_tensor(X)},
            (422, "invalid_spec", "feature_axis"),
        ),
        (
            "POST",
            "{}/fit?kind=minmax&range=0,nan",
            {"content": pack_tensor(X)},
            (422, "invalid_spec", "finite"),
        ),
        (
            "POST",
            '{}/fit?kind=minmax&spec={{"kind":"maxabs"}}',
            {"content": pack_tensor(X)},
            (422, "invalid_spec", "both"),
        ),
        (
            "POST",
            "{}/fit?kind=minmax&columns=%ff",
            {"content": pack_tensor(X)},
            (400, "undecodable", "UTF-8"),
        ),
        (
            "POST",
            "{}/fit?kind=minmax&label=bare",
            {"content": pack_tensor(X)},
            (422, "invalid_name", "key:value"),
        ),
        (
            "POST",
            "{}/fit?kind=minmax",
            {"content": pack_tensor(X) + pack_tensor(X.T)},
            (422, "feature_mismatch", "In batch 2"),
        ),
        (
            "POST",
            "{}/fit?kind=minmax",
            {"content": pack_tensor(X) + pack_tensor(X)[:9]},
            (400, "truncated", "In frame 2"),
        ),
        (
            "POST",
            "{}/fit?kind=minmax",
            {"content": pack_tensor(X[:0], shape=[0, 2**30])},
            (413, "limit_exceeded", "max_features"),
        ),
        (
            "PUT",
            "{}",
            {"json": {"kind": "standardize", "mean": [0], "std": [0]}},
            (422, "invalid_spec", "std"),
        ),
        (
            "PUT",
            "{}",
            {"content": b'{"kind": "standardize", "mean": [0], "std": [NaN]}'},
            (422, "invalid_spec", "finite"),
        ),
        (
            "PUT",
            "{}",
            {"json": {"kind": "standardize", "mean": [0], "std": ["Infinity"]}},
            (422, "invalid_spec", "finite"),
        ),
        ("PUT", "{}", {"content": BLOB[:-1]}, (400, "damaged_blob", "checksum")),
        (
            "PUT",
            "{}",
            {"content": BLOB.replace(b"maxabs", b"minmax")},
            (400, "damaged_blob", "checksum"),
        ),
        (
            "PUT",
            "{}",
            {"content": BLOB.replace(b"normserve.Native", b"subprocess.Popen")},
            (415, "unsupported_format", "subprocess.Popen"),
        ),
        ("PUT", "{}?format=spec", {"content": BLOB}, (400, "undecodable", "UTF-8")),
        ("PUT", "{}", {"content": pickle.dumps(SPEC)}, (415, "unsupported_format", "pickle")),
        (
            "PUT",
            "{}?lable=a:b",
            {"json": SPEC},
            (422, "invalid_spec", "'lable'"),
        ),
        ("PUT", "good/aliases/latest", {"json": {"version": 1}}, (422, "invalid_name", "reserved")),
        ("PUT", "good/aliases/12", {"json": {"version": 1}}, (422, "invalid_name", "reserved")),
        (
            "PUT",
            "good/aliases/a",
            {"content": b'{"version": NaN}'},
            (422, "invalid_input", "version"),
        ),
        ("PUT", "good/aliases/a", {"json": {"version": 2**63}}, (422, "invalid_input", "version")),
        ("GET", "good@" + "9" * 30, {}, (422, "invalid_name", "too large")),
        ("GET", "good/versions?limit=0", {}, (422, "invalid_input", "limit")),
        ("GET", "good/versions?cursor=x", {}, (422, "invalid_input", "cursor")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request(http, name, method, path, options, problem):
    assert_problem(http.request(method, "/" + path.format(name), **options), *problem)


@pytest.mark.service
@pytest.mark.parametrize(
    "bad",
    [
        "-a",
        "a%20b",
        "a%0A",
        "a%00",
        "..%2Fa",
        "good%2Fapply",
        "%C3%A4",
        "%FF",
        "a" * 129,
        "a@",
        "a@b@c",
    ],
)
def test_a_bad_name(http, bad):
    for method, route in (
        ("PUT", ""),
        ("GET", ""),
        ("POST", "/fit?kind=minmax"),
        ("POST", "/apply"),
    ):
        assert_problem(http.request(method, f"/{bad}{route}", json=SPEC), 422, "invalid_name")


@pytest.mark.service
def test_a_fit_whose_connection_drops_stores_nothing(server, name):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /v1/normalizers/{name}/fit?kind=minmax HTTP/1.1\r\n"
        head += "Host: localhost\r\nContent-Length: 9999\r\n\r\n"
        connection.sendall(head.encode() + pack_tensor(X))
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""
    assert "Traceback" not in server.log.read_text()


@pytest.mark.service
def test_limits_are_settings(tmp_path):
    body = pack_tensor(np.ones((100, 3), np.uint8))
    flags = ("--max-body-bytes", str(len(body)), "--max-result-bytes", "2399")
    with (
        Server(tmp_path, *flags, env={"NORMSERVE_MAX_FEATURES": "3"}) as small,
        httpx.Client(base_url=f"{small.url}/v1/normalizers") as http,
    ):

        def assert_rejected(path, expected_text, **options):
            assert_problem(http.post(path, **options), 413, "limit_exceeded", expected_text)

        http.put("/a", json=SPEC).raise_for_status()
        assert unpack_tensor(http.post("/a/apply", content=body)).shape == (100, 3)
        assert_rejected("/a/apply", "max_body_bytes", content=body + b"\0")
        assert_rejected("/a/apply", "max_body_bytes", content=iter([body, b"\0"]))
        assert_rejected(
            "/a/apply",
            "decompressed",
            content=gzip.compress(bytes(10**5)),
            headers={"Content-Encoding": "gzip"},
        )
        assert_rejected("/a/apply?dtype=float64", "max_result_bytes", content=body)
        assert_rejected("/a/apply", "JSON", content=json.dumps([[]] * 60))

        assert (
            http.post("/a/fit?kind=minmax", content=body * 50, headers=MSGPACK).json()["stats"][
                "count"
            ]
            == [5000] * 3
        )
        assert_rejected(
            "/a/fit?kind=minmax", "frame", content=body + pack_tensor(np.ones((101, 3), np.uint8))
        )
        assert_rejected("/a/fit?kind=minmax", "max_body_bytes", content=b"[[1]]" + b" " * len(body))
        assert_rejected("/a/fit?kind=minmax", "max_features", content=pack_tensor(np.ones((1, 4))))
        assert_problem(
            http.put("/a", json={"kind": "maxabs", "max_abs": [1] * 4}), 413, "limit_exceeded"
        )


@pytest.mark.system
def test_a_csv_that_curl_has_joined_into_one_line_is_not_fitted(server, http, name, tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n3,4\n5,6\n")
    command = ["curl", "-s", f"{server.url}/v1/normalizers/{name}/fit?kind=minmax", "-d", "@a.csv"]
    assert "--data-binary" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert http.get(f"/{name}").status_code == 404
