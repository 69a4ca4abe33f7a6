"""Columns that are not fitted pass through exactly, and stored names cannot inject formulas."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from tests.support import assert_problem

pytestmark = pytest.mark.service


CSV = {"Content-Type": "text/csv"}


@pytest.fixture
def apply(http, name):
    spec = {"kind": "standardize", "columns": ["amount"], "mean": [20], "std": [8]}
    http.put(f"/{name}", json=spec).raise_for_status()
    return lambda content, **options: http.post(f"/{name}/apply", content=content, **options)


@pytest.mark.parametrize("amount", ["float64", "int64", "Int64"])
@pytest.mark.parametrize("index", [pd.RangeIndex(5, 9, 2), pd.Index(["p", "q"], name="key")])
def test_pandas_reads_back_all_but_the_fitted_column(apply, amount, index):
    ids, kinds = pd.array([2**60 + 1, None], "Int64"), pd.Categorical(["u", "v"], ordered=True)
    frame = pd.DataFrame({"amount": pd.array([10, 30], amount), "ref": ids, "kind": kinds}, index)
    frame = frame.astype({"amount": amount})
    frame.attrs["source"] = "shop"
    result = pd.read_parquet(io.BytesIO(apply(frame.to_parquet()).content))
    assert (result.pop("amount").tolist(), result.attrs) == ([-1.25, 1.25], frame.attrs)
    pd.testing.assert_frame_equal(result, frame.drop(columns="amount"))


TABLE = pa.table(
    [[28.0, None, np.nan], ["", None, "x"]],
    pa.schema(
        [pa.field("amount", pa.float64()), pa.field("note", pa.string(), metadata={"a": "b"})],
        metadata={"owner": "us"},
    ),
)


def assert_is_applied(result):
    assert str(result["amount"].to_pylist()) == "[1.0, None, nan]"
    assert result["note"].to_pylist() == ["", None, "x"]
    assert result.schema.field("note").metadata == {b"a": b"b"}
    assert result.schema.metadata[b"owner"] == b"us"


@pytest.mark.parametrize(
    "compression", ["none", "zstd", "lz4", {"amount": "gzip", "note": "brotli"}]
)
def test_parquet_keeps_its_nulls_metadata_and_compression(apply, compression):
    pq.write_table(TABLE, sink := io.BytesIO(), compression=compression)
    request_file, response_file = map(
        pq.ParquetFile, (sink, io.BytesIO(apply(sink.getvalue()).content))
    )
    assert_is_applied(response_file.read())
    for index in range(2):
        before, after = (
            file.metadata.row_group(0).column(index) for file in (request_file, response_file)
        )
        assert after.compression == before.compression


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
def test_arrow_keeps_its_nulls_metadata_and_compression(apply, compression):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_file(sink := io.BytesIO(), TABLE.schema, options=options) as writer:
        writer.write_table(TABLE)
    reply = apply(sink.getvalue()).content
    assert_is_applied(pa.ipc.open_file(reply).read_all())
    frames = {"zstd": b"\x28\xb5\x2f\xfd", "lz4": b"\x04\x22\x4d\x18"}
    assert [name for name in frames if frames[name] in reply] == [compression] * bool(compression)


@pytest.mark.parametrize("repeats", [1, 150])
def test_csv_passthrough_cells_are_unchanged(apply, repeats):
    rows = '{},"",, padded ,=1+1,89990000000000000001,"a ""b"", c"\n{},NA,007,,@x,1.10,é\n'
    header = "amount,=a,b,c,d,e,f\n"
    reply = apply(header + rows.format(28, "") * repeats, headers=CSV)
    assert reply.text == header + rows.format(1, "") * repeats


def test_converting_keeps_long_ids_and_empty_text(http):
    def convert(content, to):
        return http.post(
            http.base_url.join(f"/v1/tensors/convert?to={to}"), content=content
        ).content

    text = b'sim,v,note,zip\n89990000000000000001,1,"",01\n89990000000000000002,2,,02\n'
    parquet = convert(text, "parquet")
    assert pq.read_table(io.BytesIO(parquet)).to_pydict() == {
        "sim": ["89990000000000000001", "89990000000000000002"],
        "v": [1, 2],
        "note": ["", None],
        "zip": ["01", "02"],
    }
    assert convert(parquet, "csv") == text


def test_true_and_false_are_one_and_zero(http, name):
    http.put(f"/{name}", json={"kind": "affine", "columns": ["member"], "scale": [1], "shift": [0]})
    reply = http.post(f"/{name}/apply", content="member,spend\nTrue,1\nFalse,2\nTrue,6\n")
    assert reply.text == "member,spend\n1,1\n0,2\n1,6\n"


def test_a_stored_name_is_escaped_against_formula_injection(http, name):
    names = ["=cmd|x", "+a", "-b", "@c", " =d", "e;=f", "-1.5", "a-b"]
    http.put(f"/{name}", json={"kind": "maxabs", "columns": names, "max_abs": [2] * 8})
    reply = http.post(f"/{name}/apply", json=[[1] * 8], headers={"Accept": "text/csv"})
    assert reply.text.split("\n")[0] == "'=cmd|x,'+a,'-b,'@c,' =d,e;'=f,-1.5,a-b"
    reverted = http.post(
        f"/{name}/revert",
        content=reply.content,
        headers={"Content-Type": "text/csv; header=present"},
    )
    assert reverted.text == reply.text.replace("0.5", "1")


@pytest.mark.parametrize(
    ("parameters", "content", "columns", "count"),
    [
        ("header=present", b"1,2\n3,4\n5,7\n", ["1", "2"], 2),
        ("header=absent", b"0,1\n3,4\n5,7\n", None, 3),
        ('Charset="KOI8-R"; header=present', "вес,б\n1,2\n3,5\n".encode("koi8-r"), ["вес", "б"], 2),  # noqa: RUF001
    ],
)
def test_the_parameters_of_text_csv_are_applied(http, name, parameters, content, columns, count):
    request = {"content": content, "headers": {"Content-Type": f"text/csv; {parameters}"}}
    description = http.post(f"/{name}/fit?kind=minmax", **request).json()
    assert (description["spec"].get("columns"), description["stats"]["count"]) == (
        columns,
        [count] * 2,
    )
    applied = http.post(f"/{name}/apply", **request).text.splitlines()
    assert (len(applied), applied[-1]) == (3, "1,1")
    converted = http.post(http.base_url.join("/v1/tensors/convert?to=json"), **request).json()
    assert (converted.get("columns"), len(converted["data"])) == (columns, count)


@pytest.mark.parametrize("parameter", ["header=maybe", "charset=rot13"])
def test_an_unknown_parameter_value_is_rejected(apply, parameter):
    reply = apply("amount\n1\n", headers={"Content-Type": f"text/csv; {parameter}"})
    assert_problem(reply, 415, "unsupported_format", parameter.partition("=")[0])


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_a_null_stays_null_in_an_integer_result(apply, write):
    write(pa.table({"amount": [36, None, 20]}), sink := io.BytesIO())
    reply = apply(sink.getvalue(), params={"dtype": "int16"})
    read = pq.read_table if write is pq.write_table else feather.read_table
    assert read(io.BytesIO(reply.content))["amount"] == pa.chunked_array([[2, None, 0]], "int16")
    reply = apply(
        sink.getvalue(), params={"dtype": "int16"}, headers={"Accept": "application/json"}
    )
    assert_problem(reply, 422, "invalid_data", "null")


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("charset", ["UTF-16LE", "UTF-16BE", "GB2312", "IBM850", "macintosh"])
def test_a_charset_is_accepted_by_its_registered_name(apply, charset, bom):
    content = f"{bom}amount,at\n28,5°\n".encode(charset, "ignore")
    reply = apply(content, headers={"Content-Type": f"text/csv; charset={charset}"})
    assert reply.text == "amount,at\n1,5°\n"
