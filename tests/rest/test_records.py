"""Records over HTTP, in JSON and in msgpack."""

import json

import msgpack
import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

import normserve
from tests.support import MSGPACK, assert_close, assert_problem, unpack_tensor

pytestmark = pytest.mark.service


PEOPLE = {"kind": "standardize", "columns": ["age", "debt"], "mean": [30, 5], "std": [10, 5]}
ENCODINGS = {
    "json": (lambda value: json.dumps(value).encode(), json.loads, {}),
    "msgpack": (msgpack.packb, msgpack.unpackb, MSGPACK),
}


@pytest.fixture
def people_path(client, name):
    client.register(name, PEOPLE)
    return f"/{name}"


@pytest.fixture(params=ENCODINGS)
def post(request, http):
    dump, load, headers = ENCODINGS[request.param]

    def send(path, value):
        reply = http.post(path, content=dump(value), headers=headers)
        assert reply.is_success, reply.text
        return reply.json() if "/fit" in path else load(reply.content)

    return send


@pytest.mark.parametrize(
    "wrap",
    [
        lambda record: record,
        lambda record: [record, record],
        lambda record: {"instances": [record]},
    ],
)
def test_every_record_form_preserves_other_fields(post, people_path, wrap):
    others = {"id": "007", "big": 2**63 + 1, "tags": [{"a": 0.1}], "none": None, "at": "12:00"}
    sent = wrap({"debt": None} | others | {"age": 35})
    applied = post(f"{people_path}/apply", sent)
    assert repr(applied) == repr(wrap({"debt": None} | others | {"age": 0.5}))
    assert post(f"{people_path}/revert", applied) == sent


def test_rows_in_instances_are_returned_in_instances(post, people_path):
    assert post(f"{people_path}/apply", {"instances": [[35, 10]]}) == {"instances": [[0.5, 1]]}
    assert post(f"{people_path}/apply", {"instances": []}) == {"instances": []}


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"instances": rows}])
def test_a_fit_on_records_is_that_of_scikit_learn(post, name, wrap):
    rows = np.random.default_rng(0).lognormal(size=(1500, 2))
    rows[::7, 1] = np.nan
    records = [{"id": "x", "a": a, "b": None if np.isnan(b) else b} for a, b in rows.tolist()]
    records[1::2] = [dict(reversed(record.items())) for record in records[1::2]]
    description = post(f"/{name}/fit?kind=standardize", wrap(records))
    scaler = StandardScaler().fit(rows)
    assert description["spec"]["columns"] == ["a", "b"]
    assert_close(
        [description["spec"]["mean"], description["spec"]["std"]],
        [scaler.mean_, scaler.scale_],
        1e-12,
    )
    assert "'id'" in description["warnings"][0]
    assert post(f"/{name}/fit?kind=minmax&select=b", wrap(records))["spec"]["columns"] == ["b"]
    applied = post(f"/{name}@1/apply", records)
    assert_close(
        np.array([[record["a"], record["b"]] for record in applied], float),
        scaler.transform(rows),
        1e-12,
    )


def test_a_fit_takes_msgpack_records_back_to_back(http, name):
    body = b"".join(map(msgpack.packb, [{"a": 1, "b": 2}, [{"b": 6, "a": 3}], {"a": 5, "b": None}]))
    description = http.post(f"/{name}/fit?kind=standardize", content=body, headers=MSGPACK).json()
    assert description["spec"]["mean"] == [3, 4]


def test_the_options_hold_for_records(post, client, people_path, name):
    assert post(f"{people_path}/apply?subset=true&dtype=int8", {"age": 54}) == {"age": 2}
    client.register(f"{name}-m", {"kind": "multi", "members": [PEOPLE | {"name": n} for n in "xy"]})
    assert post(f"{people_path}-m/apply?member=y", [{"age": 40, "debt": 5, "data": 1}]) == [
        {"age": 1, "debt": 0, "data": 1}
    ]


@pytest.mark.parametrize(
    "text", ["0.12345678901234567890123", "1.10", "[1E2, -0.0]", "9" * 30, "NaN", '"\\ud800"']
)
def test_json_passthrough_fields_keep_their_exact_text(http, people_path, text):
    reply = http.post(f"{people_path}/apply", content=f'{{"x":{text},"age":35,"debt":null}}')
    assert reply.text.replace(" ", "") == f'{{"x":{text},"age":0.5,"debt":null}}'.replace(" ", "")


def test_msgpack_dates_and_bytes_pass_through(http, people_path):
    others = {"at": msgpack.Timestamp(1, 2), "own": msgpack.ExtType(5, b"x"), "raw": b"\xff"}
    body = msgpack.packb({"age": 35, "debt": 5} | others)
    reply = http.post(f"{people_path}/apply", content=body)
    assert msgpack.unpackb(reply.content) == {"age": 0.5, "debt": 0} | others
    as_json = http.post(
        f"{people_path}/apply", content=body, headers={"Accept": "application/json"}
    )
    assert_problem(as_json, 422, "invalid_tensor", "JSON")


def test_an_infinite_result_is_not_taken_for_null(http, client, name):
    client.register(name, PEOPLE | {"std": [1e-300, 1]})
    reply = http.post(f"/{name}/apply", json={"age": -1e300, "debt": None})
    assert reply.json() == {"age": "-Infinity", "debt": None}


def test_accept_chooses_the_encoding(http, people_path):
    def post_accepting(media_type):
        record = {"id": "007", "debt": 10, "age": 35}
        return http.post(f"{people_path}/apply", json=record, headers={"Accept": media_type})

    assert msgpack.unpackb(post_accepting("application/msgpack").content) == {
        "id": "007",
        "debt": 1,
        "age": 0.5,
    }
    assert post_accepting("text/csv").text == "id,debt,age\n007,1,0.5\n"


def test_records_convert_to_a_tensor(http, server):
    reply = http.post(f"{server.url}/v1/tensors/convert?to=msgpack", json=[{"a": 1, "b": None}])
    assert_close(unpack_tensor(reply), [[1, np.nan]])


@pytest.mark.parametrize(
    ("body", "status", "code", "expected_text"),
    [
        ('{"Age": 35, "debt": 1}', 422, "feature_mismatch", "'Age'"),
        ('[{"age": 1, "debt": 1}, {"age": 1}]', 422, "feature_mismatch", "Record 2"),
        ('{"age": "35", "debt": 1}', 422, "invalid_data", "'35'"),
        ('[{"age": 1, "debt": 1}, [1, 2]]', 422, "invalid_tensor", "Record 2"),
        ('{"age": 1, "debt": 1, "age": 2}', 400, "undecodable", "twice"),
        (
            '{"age": 1, "debt": 1, "x": ' + "[" * 40 + "]" * 40 + "}",
            413,
            "limit_exceeded",
            "nested",
        ),
        (b"\x81\xa1x" * 40 + b"\1", 413, "limit_exceeded", "nested"),
        (b"\x82\xa1y\1\xa1x" + b"\x91" * 40 + b"\1", 413, "limit_exceeded", "nested"),
    ],
)
def test_bad_records(http, people_path, body, status, code, expected_text):
    assert_problem(http.post(f"{people_path}/apply", content=body), status, code, expected_text)


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"inputs": [[1, 2]]},
        {"dtype": "float32", "values": [1, 2]},
        {"data": 1, "age": 2},
        {"tensors": [1]},
        {"instances": [[1, 2]], "signature": "x"},
    ],
    ids=str,
)
def test_an_error_about_the_form_shows_every_form(http, people_path, body):
    reply = http.post(f"{people_path}/apply", json=body)
    assert reply.status_code == 422
    for example in ("[[1, 2]]", '"dtype"', '{"age": 31}', '[{"age"', '{"instances"', '{"tensors"'):
        assert example in reply.json()["detail"]


@pytest.mark.parametrize("incomplete", [{"age": None, "debt": 1}, {"debt": 1}])
def test_a_null_does_not_become_zero_in_a_tensor_of_integers(http, people_path, incomplete):
    def revert(*records):
        headers = {"Accept": "application/x-npy"}
        return http.post(f"{people_path}/revert?dtype=int32", json=records, headers=headers)

    complete = {"age": 1, "debt": 1}
    assert normserve.load_tensor(revert(complete).content).data.tolist() == [[40, 10]]
    assert_problem(revert(complete, incomplete), 422, "invalid_data", "null")
