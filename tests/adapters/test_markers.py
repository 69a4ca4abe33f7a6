"""`na` is stored by the fit, and every way of applying the normalizer honours it."""

import io
import json
from collections import namedtuple

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import normserve
from normserve.errors import InvalidSpec, NotExportable
from normserve_client import Client
from tests.client.test_watching import apply_rows_slowly
from tests.drift.test_service import wait_until_sampled
from tests.support import import_onnxruntime, run_cli

TRAIN = pd.DataFrame({"depth": [1.0, -999.0, 3.0], "wind": [10.0, 30.0, -999.0]})
LIVE = pd.DataFrame({"depth": [-999, 3], "wind": [10, -999]})
RECIPE = {"kind": "fill,minmax", "na": [-999, "MM"]}
EXPECTED = [[0.5, 0.0], [1.0, 0.5]]
Row = namedtuple("Row", ["depth", "wind"])


@pytest.fixture(scope="module")
def normalizer():
    return normserve.fit(TRAIN, **RECIPE)


def test_the_spec_stores_canonical_markers(frontend):
    fitted = frontend.fit(TRAIN, kind="minmax", na=["MM", "-999.0", -999])
    assert fitted.spec["na"] == [-999, "MM"]
    assert fitted.spec["min"] == [1, 10]
    assert normserve.loads(normserve.dumps(fitted)) == normserve.from_spec(fitted.spec) == fitted
    assert "na" not in frontend.fit(TRAIN, kind="minmax").spec


@pytest.mark.parametrize(
    "data",
    [
        LIVE,
        LIVE.to_numpy(),
        LIVE.to_numpy(np.float32),
        np.asfortranarray(LIVE.to_numpy(">i2")),
        pl.from_pandas(LIVE),
        pa.table(LIVE),
        xr.DataArray(LIVE.to_numpy(), {"name": list(LIVE)}, ["row", "name"]),
        [Row("MM", 10), Row(3, -999)],
        pd.DataFrame({"depth": ["MM", 3], "wind": ["10", "MM"]}),
    ],
)
def test_apply_treats_markers_as_missing(frontend, normalizer, data):
    assert_allclose(np.asarray(frontend.serve(normalizer).apply(data)), EXPECTED)


def test_records_and_dask_arrays_honour_markers(frontend, normalizer):
    records = [{"id": -999, "depth": "MM", "wind": -999}]
    assert frontend.serve(normalizer).apply(records) == [{"id": -999, "depth": 0.5, "wind": 0.5}]
    assert_allclose(normalizer.apply(da.from_array(LIVE.to_numpy())).compute(), EXPECTED)


@pytest.mark.parametrize(
    "spec",
    [
        {"kind": "standardize"},
        {"kind": "quantile"},
        {"kind": "log1p"},
        {"kind": "unit"},
        {"kind": "per_sample"},
        {"kind": "image"},
        {"kind": "fill,log1p,robust"},
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_marker_gives_the_result_of_nan_also_in_onnx(spec, dtype):
    with_nan = np.random.default_rng(0).uniform(1, 9, (2, 4, 5, 3)).astype(dtype)
    with_nan[0, 1, 2, 0] = with_nan[1, 0, 0, 2] = np.nan
    with_nan = with_nan if spec["kind"] == "image" else with_nan.reshape(-1, 3)
    data = np.nan_to_num(with_nan, nan=-999.9)
    expected = normserve.fit(with_nan, **spec).apply(with_nan)
    fitted = normserve.fit(data, na=-999.9, **spec)
    assert_allclose(fitted.apply(data), expected, atol=1e-4)
    graph = normserve.dumps(fitted, format="onnx", input_dtype=dtype)
    assert_allclose(
        import_onnxruntime().InferenceSession(graph).run(None, {"raw": data})[0],
        expected,
        atol=1e-4,
    )
    assert np.count_nonzero(data < 0) == 2


@pytest.mark.system
def test_a_torch_module_honours_markers(torch, normalizer):
    from normserve.torch import to_module

    assert_allclose(to_module(normalizer)(torch.tensor(LIVE.to_numpy(np.float32))), EXPECTED)


def test_markers_match_in_mixed_float32_and_float64_columns(frontend):
    frame = pd.DataFrame({"a": np.float32([1, -999.9, 3]), "b": [1, -999.9, 3]})
    result = frontend.serve(frontend.fit(frame, kind="minmax", na=-999.9)).apply(frame)
    assert_array_equal(result, [[0, 0], [np.nan, np.nan], [1, 1]])


def test_columns_that_pass_through_keep_a_marker():
    fitted = normserve.fit(TRAIN, kind="minmax", select=["depth"], na=-999)
    result = fitted.apply([[-999.0, -999.0]], columns=["id", "depth"], extra="keep")
    assert_array_equal(result, [[np.nan, -999]])
    branches = [{"kind": "minmax", "columns": [1]}]
    recipe = normserve.fit(TRAIN.to_numpy(), kind="per_column", branches=branches, na=-999)
    rows = np.float32([[-999, -999]])
    assert_array_equal(recipe.apply(rows), [[-999, np.nan]])
    session = import_onnxruntime().InferenceSession(normserve.dumps(recipe, format="onnx"))
    assert_array_equal(session.run(None, {"raw": rows})[0], [[-999, np.nan]])


@pytest.mark.parametrize("dtype", [None, "int32", "float64"])
def test_identity_keeps_a_marker(dtype):
    identity = normserve.from_spec({"kind": "identity", "na": -999})
    assert identity.apply(np.array([-999, 1]), dtype=dtype).tolist() == [-999, 1]


def test_identity_with_na_keeps_int64_ids(frontend):
    frame = pd.DataFrame({"id": [2**60 + 1, -999], "x": [1.5, -999]})
    identity = frontend.serve(frontend.fit(frame, kind="identity", na=-999))
    pd.testing.assert_frame_equal(identity.apply(frame), frame)
    assert repr(identity.apply(frame.to_dict("records"))) == repr(frame.to_dict("records"))


@pytest.mark.service
@pytest.mark.parametrize(
    ("query", "body", "expected"),
    [
        ("", f"id,x\n{2**60 + 1},MM\n-999,-999\n", f"id,x\n{2**60 + 1},MM\n-999,-999\n"),
        ("?dtype=float32", "id,x\n1,MM\n-999,-999\n", "id,x\n1,NaN\n-999,-999\n"),
    ],
)
def test_identity_keeps_a_marker_in_csv(http, client, name, query, body, expected):
    client.register(name, {"kind": "identity", "columns": ["id", "x"], "na": [-999, "MM"]})
    assert http.post(f"/{name}/apply{query}", content=body).text == expected


def test_revert_has_no_markers_except_in_its_context():
    assert normserve.fit([[0], [2], [4]], kind="minmax", na=0).revert([0.0]) == [2]
    windows = normserve.from_spec({"kind": "per_sample", "na": -999})
    assert_allclose(windows.revert([[0.0]], context=[[1.0, -999.0, 3.0]]), [[2]])


def test_groups_and_members_honour_markers(frontend):
    frame = pd.DataFrame({"shop": [-999] * 3 + [1] * 2, "sold": [1, -999, 3, 10, 30]})
    grouped = frontend.serve(frontend.fit(frame, kind="minmax", by="shop", na=-999))
    assert_array_equal(grouped.apply(frame)["sold"], [0, np.nan, 1, 0, 1])
    members = [{"name": "x", "kind": "minmax"}, {"name": "y", "kind": "log1p"}]
    data = dict.fromkeys("xy", np.array([[0.0], [-999.0], [3.0]]))
    result = frontend.serve(frontend.fit(data, kind="multi", members=members, na=-999)).apply(data)
    assert_allclose(
        [result["x"].ravel(), result["y"].ravel()], [[0, np.nan, 1], [0, np.nan, np.log(4)]]
    )


@pytest.mark.service
def test_every_encoding_and_route_honours_markers(client, http, server, name, normalizer):
    client.register(name, normalizer)
    accept = {"Accept": "application/json"}
    parquet = io.BytesIO()
    pq.write_table(pa.table(LIVE), parquet)
    for body in (b"depth,wind\nMM,10\n3,-999\n", b"MM,10\n3,-999.0\n", parquet.getvalue()):
        reply = http.post(f"/{name}/apply", content=body, headers=accept)
        assert reply.raise_for_status().json()["data"] == EXPECTED
    # A repeated request is answered from a reply template.
    for rows, expected in [([[3, 10]], [[1, 0]])] * 3 + [([[-999, 10]], [[0.5, 0]])] * 3:
        assert client.apply(name, np.float32(rows)).tolist() == expected
        tensor = {"name": "raw", "datatype": "FP32", "shape": [1, 2], "data": rows[0]}
        reply = http.post(f"{server.url}/v2/models/{name}/infer", json={"inputs": [tensor]})
        assert reply.raise_for_status().json()["outputs"][0]["data"] == expected[0]


@pytest.mark.service
@pytest.mark.parametrize(
    "body", [[{"ozone": 10}, {"ozone": -999}, {"ozone": "MM"}, {"ozone": 30}], [[10], [-999], [30]]]
)
def test_a_json_body_takes_na(http, name, body):
    reply = http.post(f"/{name}/fit?kind=fill&na=-999,MM", json=body)
    assert reply.raise_for_status().json()["spec"]["value"] == [20]
    reply = http.post(f"/{name}/apply?na=-1", json=[[-1], [-999], [5]])
    assert reply.raise_for_status().json()["data"] == [[20], [20], [5]]


def test_a_json_file_takes_text_markers(frontend, tmp_path):
    (path := tmp_path / "rows.json").write_text('[{"a": 1}, {"a": "MM"}, {"a": 3}]')
    assert frontend.fit(path, kind="fill", na="MM").spec["value"] == [2]


def test_a_marker_is_read_in_the_number_format_of_its_file(frontend, tmp_path):
    (path := tmp_path / "rows.csv").write_text("a;b\n1.000;1\n-9.999;-99,5\n3.000;3\n")
    fitted = frontend.fit(path, kind="fill", thousands="point", na=["-9.999", -99.5])
    assert (fitted.spec["na"], fitted.spec["value"]) == ([-9999, -99.5], [2000, 2])


@pytest.mark.service
def test_extend_uses_the_stored_markers(client, http, name):
    client.fit(name, TRAIN, kind="minmax", na=[-999, "MM"])
    client.fit(name, [{"depth": -999, "wind": "MM"}, {"depth": 5, "wind": 0}], extend=True)
    reply = http.post(f"/{name}/fit?extend=true", content=b"depth,wind\nMM,-999\n7,1\n")
    spec = reply.raise_for_status().json()["spec"]
    assert (spec["min"], spec["max"], spec["na"]) == ([1, 0], [7, 30], [-999, "MM"])
    with pytest.raises(InvalidSpec, match="na"):
        client.fit(name, TRAIN, extend=True, na=-1)


@pytest.mark.service
def test_an_extension_adds_markers_to_the_members_of_a_multi(client, name):
    members = [{"name": "x", "kind": "minmax"}, {"name": "id", "kind": "identity"}]
    client.fit(name, {"x": TRAIN[:1]}, kind="multi", members=members)
    member, _ = client.fit(name, {"x": TRAIN}, extend=True, na=-999)["spec"]["members"]
    assert (member["min"], member["na"]) == ([1, 10], [-999])


@pytest.mark.service
def test_data_without_markers_merges_with_data_that_has_some(client, name):
    fit_id = client.open_fit(name, kind="minmax")
    client.put_part(fit_id, 1, TRAIN[:1])
    client.put_part(fit_id, 2, TRAIN[1:], na=-999)
    spec = client.commit_fit(fit_id, 2)["spec"]
    assert (spec["min"], spec["na"]) == ([1, 10], [-999])
    polluted = normserve.summarize(TRAIN, kind="minmax")
    with pytest.raises(InvalidSpec, match="'depth'"):
        polluted.merge(normserve.summarize(TRAIN, kind="minmax", na=-999))


@pytest.mark.service
@pytest.mark.parametrize("source", ["server", "batch", "rows"])
def test_drift_counts_markers_as_missing(server, client, name, source):
    rows = np.random.default_rng(0).normal(size=(200, 2))
    rows[::4, 0] = -999
    client.fit(name, rows, kind="standardize", na=-999)
    with Client(server.url) as watching_client:
        if source == "server":
            client.apply(name, rows)
        else:
            watched = watching_client.load(name, watch=True)
            apply_rows_slowly(watched.apply, rows if source == "rows" else [rows])
    feature, _ = wait_until_sampled(client, name, 200)["features"]
    assert feature["missing"] == 0.25


@pytest.mark.service
def test_the_command_line_stores_markers_and_takes_more(tmp_path):
    (tmp_path / "train.csv").write_text("a\n1\nMM\n-999\n3\n")
    (tmp_path / "live.json").write_text('[{"a": "MM"}, {"a": -999}, {"a": -1}]')
    run_cli(
        tmp_path, "fit", "train.csv", "--kind", "fill", "--na", "MM", "--na", "-999", "-o", "a.norm"
    )
    assert run_cli(tmp_path, "apply", "a.norm", "train.csv").stdout == "a\n1\n2\n2\n3\n"
    result = run_cli(tmp_path, "apply", "a.norm", "live.json", "--na", "-1").stdout
    assert json.loads(result) == [{"a": 2}] * 3


def test_markers_are_rejected_where_they_would_be_lost():
    spec = {"kind": "standardize", "mean": [0], "std": [1], "na": -999}
    with pytest.raises(NotExportable, match=r"\bna\b"):
        normserve.dumps(normserve.from_spec(spec), format="nd4j")
    with pytest.raises(InvalidSpec, match=r"\bna\b"):
        normserve.from_spec({"kind": "chain", "steps": [spec]})
