"""An imported ColumnTransformer gives its model's columns first, in every kind of table."""

import io
import json
from functools import partial

import dask.dataframe
import msgpack
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import normserve
from normserve.errors import FeatureMismatch, InvalidInput, InvalidSpec
from tests.support import MSGPACK, assert_close, run_cli, unpack_tensor

FRAME = pd.DataFrame(
    {
        "id": [2**60 + 1, 2, 3],
        "age": [20.0, 40.0, 90.0],
        "city": ["Oslo", "Rome", "Oslo"],
        "debt": [0.0, 9.0, 1.0],
        "tier": [1, 2, 3],
    }
)
RESULT_ORDER = ["debt", "age", "tier", "id", "city"]
CSV_HEADERS = {"Content-Type": "text/csv"}
CONTAINERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "batch": pa.RecordBatch.from_pandas,
}


def import_transformer(*, has_names):
    """Return the normalizer, and the original's result for `FRAME` without the one-hot columns."""
    branches = [
        ("range", MinMaxScaler(), [3]),
        ("scaled", StandardScaler(), [1]),
        ("kept", "passthrough", [4]),
        ("encoded", OneHotEncoder(), [2]),
    ]
    original = ColumnTransformer(branches)
    expected = original.fit_transform(FRAME if has_names else FRAME.to_numpy())[:, :3]
    return normserve.from_sklearn(original, skip=["encoded"]), expected.astype(float)


def to_pandas(frame):
    return frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()


def assert_model_order(result, expected):
    assert list(result) == RESULT_ORDER
    assert_close(result.iloc[:, :3], expected, 1e-12)
    assert result["id"].tolist() == FRAME["id"].tolist()
    assert result["city"].tolist() == FRAME["city"].tolist()


@pytest.fixture(params=[True, False], ids=["names", "positions"])
def imported(request, client, name):
    normalizer, expected = import_transformer(has_names=request.param)
    client.register(name, normalizer)
    return normalizer, expected


@pytest.mark.service
@pytest.mark.parametrize("container", CONTAINERS)
def test_frames(imported, container, client, name):
    normalizer, expected = imported
    remote = partial(client.apply, name), partial(client.revert, name)
    for apply, revert in ((normalizer.apply, normalizer.revert), remote):
        result = apply(CONTAINERS[container](FRAME))
        assert_model_order(to_pandas(result), expected)
        pd.testing.assert_frame_equal(to_pandas(revert(result))[list(FRAME)], FRAME)


@pytest.mark.service
def test_a_dask_frame(imported):
    normalizer, expected = imported
    result = normalizer.apply(dask.dataframe.from_pandas(FRAME, npartitions=2))
    assert list(result.columns) == RESULT_ORDER
    assert_model_order(result.compute(), expected)


@pytest.mark.service
def test_a_frame_with_default_labels_is_reverted_to_its_input_order(imported):
    normalizer, expected = imported
    frame = FRAME.set_axis(range(5), axis=1)
    result = normalizer.apply(frame)
    assert list(result) == [3, 1, 4, 0, 2]
    assert_close(result.iloc[:, :3], expected, 1e-12)
    pd.testing.assert_frame_equal(normalizer.revert(result), frame)


def test_a_frame_is_reordered_even_if_the_training_frame_was_in_the_models_order():
    original = ColumnTransformer([("a", MinMaxScaler(), ["age"]), ("d", MinMaxScaler(), ["debt"])])
    expected = original.fit_transform(FRAME[["age", "debt"]])
    result = normserve.from_sklearn(original).apply(FRAME[["city", "debt", "age"]])
    assert list(result) == ["age", "debt", "city"]
    assert_close(result.iloc[:, :2], expected, 1e-12)


@pytest.mark.service
def test_records(client, http, name):
    normalizer, expected = import_transformer(has_names=True)
    client.register(name, normalizer)
    records = FRAME.to_dict("records")
    reply = http.post(f"/{name}/apply", json=records).json()
    for result in (normalizer.apply(records), client.apply(name, records), reply):
        assert_model_order(pd.DataFrame(result), expected)
    partial_records = [{"id": 1, "age": 50, "debt": 9}, {"id": 2, "age": 50}]
    result = normalizer.apply(partial_records, subset=True)
    assert list(map(list, result)) == [["debt", "age", "id"], ["age", "id"]]


@pytest.mark.service
@pytest.mark.parametrize("has_header", [True, False])
def test_csv_over_http(imported, has_header, http, name):
    _, expected = imported
    request = {"headers": CSV_HEADERS, "params": {} if has_header else {"header": "none"}}
    body = FRAME.to_csv(index=False, header=has_header)
    reply = http.post(f"/{name}/apply", content=body, **request).raise_for_status()
    read_csv = partial(pd.read_csv, header=0 if has_header else None)
    result = read_csv(io.StringIO(reply.text), names=None if has_header else RESULT_ORDER)
    assert_model_order(result, expected)
    reverted = http.post(f"/{name}/revert", content=reply.text, **request).raise_for_status()
    result = read_csv(io.StringIO(reverted.text), names=None if has_header else list(FRAME))
    pd.testing.assert_frame_equal(result[list(FRAME)], FRAME, check_dtype=False)


@pytest.mark.service
def test_a_table_as_a_tensor_has_only_the_models_columns(imported, http, name):
    headers = CSV_HEADERS | {"Accept": "application/x-npy"}
    reply = http.post(f"/{name}/apply", content=FRAME.to_csv(index=False), headers=headers)
    assert_close(np.load(io.BytesIO(reply.content)), imported[1], 1e-12)


@pytest.mark.service
def test_files_on_the_command_line(tmp_path):
    normalizer, expected = import_transformer(has_names=True)
    normserve.save(normalizer, tmp_path / "model.norm")
    frame = FRAME.set_axis(["x", "y", "z"])
    frame.to_csv(tmp_path / "input.csv")
    frame.to_parquet(tmp_path / "input.parquet")
    readers = {"csv": partial(pd.read_csv, index_col=0), "parquet": pd.read_parquet}
    for suffix, read_table in readers.items():
        run_cli(tmp_path, "apply", "model.norm", f"input.{suffix}", "-o", f"output.{suffix}")
        result = read_table(tmp_path / f"output.{suffix}")
        assert_model_order(result, expected)
        assert list(result.index) == ["x", "y", "z"]


ROWS = FRAME.to_numpy().tolist()


@pytest.mark.service
def test_rows_may_hold_text_in_an_unused_column(imported, client, name):
    normalizer, expected = imported
    for apply in (normalizer.apply, partial(client.apply, name)):
        for rows in (FRAME.to_numpy(), ROWS, list(FRAME.itertuples(index=False, name=None))):
            assert_close(apply(rows), expected, 1e-12)
        for row in (ROWS[0], FRAME.to_numpy()[0], pd.Series(ROWS[0])):
            assert_close(apply(row), expected[0], 1e-12)
        with pytest.raises(InvalidInput):
            apply([[1, "young", "Oslo", 0, 1]])


def test_named_rows_may_hold_text_in_an_unused_column():
    normalizer, expected = import_transformer(has_names=True)
    rows, columns = FRAME.to_numpy()[:, ::-1], list(FRAME)[::-1]
    assert_close(normalizer.apply(rows, columns=columns), expected, 1e-12)
    with pytest.raises(InvalidInput, match="'Oslo'"):
        normalizer.apply(rows, columns=columns, extra="keep")


@pytest.mark.service
def test_rows_with_text_over_http(imported, http, name):
    expected, url = imported[1], f"/{name}/apply"
    for body in (ROWS, {"data": ROWS}):
        assert_close(http.post(url, json=body).json()["data"], expected, 1e-12)
    assert_close(http.post(url, json={"instances": ROWS}).json()["instances"], expected, 1e-12)
    assert_close(
        unpack_tensor(http.post(url, content=msgpack.packb(ROWS), headers=MSGPACK)), expected
    )
    lines = "\n".join(map(json.dumps, ROWS))
    reply = http.post(url, content=lines, headers={"Content-Type": "application/x-ndjson"})
    assert_close(list(map(json.loads, reply.text.splitlines())), expected, 1e-12)
    assert "'young'" in http.post(url, json=[[1, "young", "Oslo", 0, 1]]).json()["detail"]


@pytest.mark.service
def test_rows_with_text_on_the_command_line(tmp_path):
    normalizer, expected = import_transformer(has_names=False)
    normserve.save(normalizer, tmp_path / "model.norm")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    reply = run_cli(tmp_path, "apply", "model.norm", "rows.json").stdout
    assert_close(json.loads(reply)["data"], expected, 1e-12)
    lines = run_cli(tmp_path, "apply", "model.norm", "rows.jsonl").stdout.splitlines()
    assert_close(list(map(json.loads, lines)), expected, 1e-12)


@pytest.mark.service
@pytest.mark.parametrize("has_names", [True, False])
def test_a_column_that_a_skipped_branch_reads_is_not_overwritten(has_names, client, http, name):
    frame = FRAME[["age", "tier"]]
    original = ColumnTransformer([("z", StandardScaler(), [0, 1]), ("hot", OneHotEncoder(), [1])])
    expected = original.fit_transform(frame if has_names else frame.to_numpy())[:, :2]
    normalizer = normserve.from_sklearn(original, skip=["hot"], sample=frame if has_names else None)
    client.register(name, normalizer)
    column = "'tier'" if has_names else " 1"
    for apply in (normalizer.apply, partial(client.apply, name), client.load(name).apply):
        assert_close(apply(frame.to_numpy()), expected, 1e-12)
        for container in CONTAINERS.values():
            with pytest.raises(FeatureMismatch, match=column):
                apply(container(frame))
        with pytest.raises(FeatureMismatch, match=column):
            apply({"age": 30, "tier": 2}, columns=None if has_names else ["age", "tier"])
    reply = http.post(f"/{name}/apply", content=frame.to_csv(index=False), headers=CSV_HEADERS)
    assert reply.json()["code"] == FeatureMismatch.code


def test_a_skipped_branch_may_read_a_column_that_is_passed_through():
    branches = [("z", MinMaxScaler(), ["age"]), ("kept", "passthrough", ["tier"])]
    original = ColumnTransformer([*branches, ("hot", OneHotEncoder(), ["tier"])]).fit(FRAME)
    result = normserve.from_sklearn(original, skip=["hot"]).apply(FRAME)
    assert result["tier"].equals(FRAME["tier"])


def test_read_only_must_list_inputs():
    spec = {"kind": "per_column", "branches": [{"columns": ["age"], "kind": "log"}]}
    with pytest.raises(InvalidSpec, match="'aeg'"):
        normserve.from_spec(spec | {"read_only": ["aeg"]})
