"""Apply keeps the other fields when it converts between records and tables."""

import io
import json

import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import normserve
from tests.support import assert_problem, run_cli

SPEC = {"kind": "standardize", "columns": ["age"], "mean": [30], "std": [10], "na": -999}
RECORDS = [{"id": 2**60 + 1, "age": 35, "code": "007"}, {"id": -999, "age": None, "code": "b"}]
EXPECTED = [RECORDS[0] | {"age": 0.5}, RECORDS[1]]
EXPECTED_CSV = f"id,age,code\n{2**60 + 1},0.5,007\n-999,,b\n"
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
PARQUET = "application/vnd.apache.parquet"


@pytest.fixture
def post_apply(http, client, name):
    client.register(name, SPEC)

    def send_request(body, accept, **params):
        return http.post(f"/{name}/apply", content=body, params=params, headers={"Accept": accept})

    return send_request


def read_parquet(response):
    return pq.read_table(io.BytesIO(response.raise_for_status().content))


def parse_lines(text):
    return list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize(
    "body",
    [json.dumps(RECORDS), JSON_LINES, msgpack.packb(RECORDS)],
    ids=["json", "jsonl", "msgpack"],
)
@pytest.mark.service
def test_records_keep_all_fields_in_a_table(post_apply, body):
    assert post_apply(body, "text/csv").text == EXPECTED_CSV
    assert read_parquet(post_apply(body, PARQUET)).to_pylist() == EXPECTED
    stream = post_apply(body, "application/vnd.apache.arrow.stream").content
    assert pa.ipc.open_stream(stream).read_all().to_pylist() == EXPECTED
    assert np.load(io.BytesIO(post_apply(body, "application/x-npy").content)).shape == (2, 1)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
@pytest.mark.service
def test_only_a_transformed_field_has_the_result_dtype(post_apply, dtype):
    body = json.dumps([{"id": 2**63 + 1, "age": 50}, {"id": 1, "age": None}])
    table = read_parquet(post_apply(body, PARQUET, dtype=dtype))
    assert table.schema.types == [pa.uint64(), pa.from_numpy_dtype(dtype)]
    assert table.to_pydict() == {"id": [2**63 + 1, 1], "age": [2, None]}


@pytest.mark.service
def test_a_field_of_mixed_types_is_text_in_csv_and_an_error_in_parquet(post_apply):
    body = json.dumps([{"id": 1, "age": 40}, {"id": "b", "age": 20, "tags": [1]}])
    assert post_apply(body, "text/csv").text == "id,age,tags\n1,1,\nb,-1,[1]\n"
    assert_problem(post_apply(body, PARQUET), 422, "invalid_data", "'id'")


@pytest.mark.service
def test_a_table_keeps_all_columns_in_json_lines(post_apply):
    frame = pd.DataFrame(RECORDS)
    for body in (frame.to_csv(index=False), frame.to_parquet()):
        assert parse_lines(post_apply(body, "application/x-ndjson").text) == EXPECTED
        assert post_apply(body, "application/json").json()["data"] == [[0.5], [None]]
    response = post_apply("id,age\n1,30\n2,30\n3,30\nx,30\n", "application/x-ndjson")
    assert [record["id"] for record in parse_lines(response.text)] == ["1", "2", "3", "x"]


@pytest.mark.service
def test_the_command_line_keeps_all_fields_in_both_directions(tmp_path):
    normserve.save(normserve.from_spec(SPEC), tmp_path / "a.norm")
    (tmp_path / "in.jsonl").write_text(JSON_LINES)
    run_cli(tmp_path, "apply", "a.norm", "in.jsonl", "-o", "out.csv")
    assert (tmp_path / "out.csv").read_text() == EXPECTED_CSV
    run_cli(tmp_path, "revert", "a.norm", "out.csv", "-o", "out.jsonl")
    assert parse_lines((tmp_path / "out.jsonl").read_text()) == RECORDS
