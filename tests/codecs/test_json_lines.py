"""JSON Lines in the library, the client, the command line and over HTTP."""

import gzip
import io
import json
import tracemalloc

import httpx
import msgpack
import numpy as np
import pandas as pd
import pytest

import normserve
from normserve.errors import DecodeError, InvalidData, InvalidTensor, LimitExceeded
from tests.support import Server, assert_problem, run_cli

NDJSON = {"Content-Type": "application/x-ndjson"}
PEOPLE = '{"id": "é7", "age": 20, "data": 1}\n{"data": 3, "age": 40, "id": "b"}\n'


def format_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def parse_lines(content):
    return list(map(json.loads, content.splitlines()))


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.jsonl", PEOPLE.encode()),
        ("a.NDJSON", PEOPLE.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", PEOPLE.strip().encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(PEOPLE.encode())),
        ("part-0.json", PEOPLE.replace("é", "x" * 5000).encode()),
    ],
    ids=["plain", "windows", "utf-16", "gzip", "long first line"],
)
def test_a_file_is_fitted_by_path_and_by_directory(tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content)
    for source in (tmp_path / file_name, tmp_path):
        normalizer = normserve.fit(source, kind="standardize")
        assert normalizer.columns == ("age", "data")
        assert normalizer.spec["mean"] == [30, 2]


def test_a_single_line_is_a_row_or_a_record(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("[1, 2]\n")
    assert normserve.load_tensor(path).data.shape == (1, 2)
    path.write_text('{"data": 5}\n')
    assert normserve.load_tensor(path).columns == ("data",)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (b'{"a": 1', DecodeError),
        (b'{"a": 1}, {"a": 2}', DecodeError),
        (b'{"a": 1, "a": 2}', DecodeError),
        (b'{"a": "\xe9"}', DecodeError),
        (b"[1]", InvalidTensor),
        (b"7", InvalidTensor),
    ],
)
def test_an_error_names_the_line_in_a_later_block(tmp_path, line, error):
    (path := tmp_path / "a.jsonl").write_bytes(format_lines([{"a": 1, "b": "x" * 999}] * 1500))
    with path.open("ab") as stream:
        stream.write(b"\n" + line + b'\n{"a": 1}\n')
    with pytest.raises(error, match="line 1502"):
        normserve.fit(path, kind="standardize")


def test_memory_does_not_grow_with_the_file(tmp_path):
    block = format_lines({"x": index, "note": "ü" * 300} for index in range(1000))
    (path := tmp_path / "a.jsonl").write_bytes(block)
    normserve.fit(path, kind="standardize")
    path.write_bytes(block * 32)
    tracemalloc.start()
    try:
        normalizer = normserve.fit(path, kind="standardize")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert normalizer.spec["mean"] == pytest.approx([499.5])
    assert peak_bytes < path.stat().st_size / 3


@pytest.mark.service
def test_a_fit_streams_past_the_body_limit(tmp_path):
    records = [{"shop": f"é{index % 2}", "x": index} for index in range(5000)]
    body = "\n".join(json.dumps(record, ensure_ascii=False) for record in records).encode()
    with Server(tmp_path, "--max-body-bytes", "10000") as server:
        url = f"{server.url}/v1/normalizers/a/fit?kind=standardize&by=shop"
        for headers in (NDJSON, {}):
            reply = httpx.post(url, content=iter([body]), headers=headers, timeout=60)
            assert reply.raise_for_status().json()["stats"]["count"] == [5000]
        long_line = format_lines([{"shop": "x" * 20000, "x": 1}])
        reply = httpx.post(url, content=long_line, headers=NDJSON, timeout=60)
        assert_problem(reply, 413, LimitExceeded.code, "Line 1")


@pytest.mark.service
def test_apply_and_revert_answer_with_lines(http, client, name, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(PEOPLE)
    client.fit(name, path, kind="standardize", select=["age"])
    body = b'{"age":35,"price":1.10}\n{"age":null}\n'
    for headers in (NDJSON, {}):
        reply = http.post(f"/{name}/apply", content=body, headers=headers)
        assert reply.headers["Content-Type"] == NDJSON["Content-Type"]
        assert reply.content == b'{"age":0.5,"price":1.10}\n{"age":null}\n'
    assert parse_lines(http.post(f"/{name}/revert", content=reply.content).content) == parse_lines(
        body
    )
    assert http.post(f"/{name}/apply", content=b"[20]\n[40]").content == b"[-1.0]\n[1.0]\n"
    reply = http.post(f"/{name}/apply", content=body, headers={"Accept": "application/json"})
    assert reply.json() == [{"age": 0.5, "price": 1.1}, {"age": None}]


@pytest.mark.service
def test_the_command_line_transforms_a_file_of_several_blocks(tmp_path):
    records = [{"x": index, "note": "n" * 1000} for index in range(2500)]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(format_lines(records), 1))
    run_cli(tmp_path, "fit", "a.jsonl.gz", "--kind", "maxabs", "-o", "a.norm")
    run_cli(tmp_path, "apply", "a.norm", "a.jsonl.gz", "-o", "b.ndjson")
    scaled = pd.read_json(tmp_path / "b.ndjson", lines=True)
    assert np.allclose(scaled["x"], np.arange(2500) / 2499)
    assert set(scaled["note"]) == {"n" * 1000}
    # Each result depends on all rows, so the blocks must not be transformed separately.
    spec = {"kind": "unit", "norm": "max", "over": [0]}
    normserve.save(normserve.from_spec(spec), tmp_path / "b.norm")
    rows = b"".join(b"[%d]%b\n" % (index, b" " * 1000) for index in range(2500))
    (tmp_path / "rows.jsonl").write_bytes(rows)
    result = parse_lines(run_cli(tmp_path, "apply", "b.norm", "rows.jsonl").stdout)
    assert np.allclose(result, scaled[["x"]])


@pytest.mark.service
def test_convert_keeps_every_field(tmp_path, http):
    records = [{"id": "007", "n": 2**60 + 1, "x": 0.5}, {"id": "b", "n": 2, "x": None}]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(format_lines(records)))
    run_cli(tmp_path, "convert", "a.jsonl.gz", "b.parquet")
    assert pd.read_parquet(tmp_path / "b.parquet")["n"].tolist() == [2**60 + 1, 2]
    run_cli(tmp_path, "convert", "b.parquet", "c.jsonl.gz")
    assert parse_lines(gzip.decompress((tmp_path / "c.jsonl.gz").read_bytes())) == records

    def convert(content, target):
        url = http.base_url.copy_with(path="/v1/tensors/convert")
        return http.post(url, params={"to": target}, content=content)

    assert convert(format_lines(records), "json").json() == records
    assert parse_lines(convert(json.dumps(records), "jsonl").content) == records
    assert parse_lines(convert(b"a,b\n007,1.5\n", "jsonl").content) == [{"a": "007", "b": 1.5}]
    assert np.load(io.BytesIO(convert(b"[1, 2]\n[3, 4]", "npy").content)).tolist() == [
        [1, 2],
        [3, 4],
    ]
    assert_problem(convert(b'{"a": 1}\n{"a": "x"}', "csv"), 422, InvalidData.code, "'a'")


@pytest.mark.service
@pytest.mark.parametrize(
    "fields", [{"signature_name": "serving_default"}, {"parameters": {"k": 1}}]
)
@pytest.mark.parametrize("wrap", [lambda age: {"age": age}, lambda age: [age]], ids=["map", "row"])
def test_the_other_envelope_keys_pass_through(http, name, fields, wrap):
    body = fields | {"instances": [wrap(20), wrap(40)]}
    expected = fields | {"instances": [wrap(-1), wrap(1)]}
    http.post(f"/{name}/fit?kind=standardize", json=body).raise_for_status()
    assert http.post(f"/{name}/apply", json=body).json() == expected
    reply = http.post(f"/{name}/apply", content=msgpack.packb(body))
    assert msgpack.unpackb(reply.content) == expected
