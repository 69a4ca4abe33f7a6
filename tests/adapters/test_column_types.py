"""Columns that were empty in the fit, columns of text, and columns that are not rows."""

import io
from collections import namedtuple
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import normserve
from normserve.errors import FeatureMismatch, InvalidData, InvalidTensor
from normserve.sklearn import NormalizerTransformer

TRAIN = pd.DataFrame({"bonus": [np.nan] * 3, "age": [20.0, 30.0, 40.0]})
LIVE = pd.DataFrame({"bonus": [np.nan, 5000.0], "age": [30.0, 30.0]})
FRAME_TYPES = [pd.DataFrame, pl.from_pandas, pa.table]
MASKED = pd.DataFrame({"a": [1.0, 2.0, 999.0], "b": [10.0, 20.0, 30.0]})
MASK = (MASKED != 999)[["b", "a"]]


@pytest.mark.parametrize("spec", [{"kind": "minmax"}, {"kind": "fill,minmax"}])
@pytest.mark.parametrize(
    "convert",
    [
        *FRAME_TYPES,
        pd.DataFrame.to_xarray,
        lambda frame: frame.astype(object),
        lambda frame: frame.to_dict("records"),
        lambda frame: normserve.Tensor(frame.to_numpy(), tuple(frame)),
    ],
)
def test_a_number_in_a_column_that_was_empty_is_rejected(frontend, spec, convert):
    fitted = normserve.from_spec(frontend.fit(TRAIN, **spec).spec)
    served = frontend.serve(normserve.loads(normserve.dumps(fitted)))
    served.apply(convert(LIVE[:1]), extra="keep")
    with pytest.raises(FeatureMismatch, match=r"'bonus'.*5000"):
        served.apply(convert(LIVE), extra="keep")


def test_a_column_that_was_empty_takes_text_markers_and_masked_values():
    fitted = normserve.fit(TRAIN, kind="minmax", na=-1)
    for cell in ("a note", -1, None):
        assert fitted.apply({"bonus": cell, "age": 30}) == {"bonus": cell, "age": 0.5}
    result = fitted.apply([[7.0, 30.0]], columns=list(LIVE), extra="keep", mask=[[0, 1]])
    assert_array_equal(result, [[0.5, 0]])
    selected = normserve.fit(TRAIN, kind="minmax", select=["age"])
    assert selected.apply(LIVE)["bonus"][1] == 5000


@pytest.mark.service
def test_groups_files_and_pipelines_reject_a_column_that_was_empty(http, name):
    with pytest.raises(FeatureMismatch, match="'bonus'"):
        normserve.fit(TRAIN.assign(shop=1), kind="minmax", by="shop").apply(LIVE.assign(shop=1))
    with pytest.raises(FeatureMismatch, match="'bonus'"):
        NormalizerTransformer("fill,standardize").fit(TRAIN).transform(LIVE)
    http.post(f"/{name}/fit?kind=minmax", content=TRAIN.to_csv(index=False)).raise_for_status()
    assert (
        http.post(f"/{name}/apply", content="bonus,age\nnote,30\n").text == "bonus,age\nnote,0.5\n"
    )
    for body in (LIVE.to_csv(index=False), LIVE.to_parquet()):
        reply = http.post(f"/{name}/apply", content=body)
        assert reply.json()["code"] == FeatureMismatch.code
        assert "'bonus'" in reply.json()["detail"]


@pytest.mark.parametrize("dtype", ["str", object, "category", pd.ArrowDtype(pa.string())])
@pytest.mark.parametrize("convert", FRAME_TYPES)
def test_declared_text_is_fitted_only_if_selected(frontend, dtype, convert):
    codes = pd.Series(["10001", None, "94103"], dtype=dtype)
    frame = convert(pd.DataFrame({"zip": codes, "area": [1.0, 2.0, 3.0]}))
    fitted = frontend.fit(frame, kind="minmax")
    assert fitted.columns == ("area",)
    assert "'zip'" in fitted.warnings[0]
    if dtype != "category":
        assert frontend.fit(frame, kind="minmax", select=["zip"]).spec["max"] == [94103]


def test_a_pipeline_step_rejects_declared_text():
    frame = pd.DataFrame({"zip": ["10001", "94103"], "area": [1.0, 2.0]})
    with pytest.raises(InvalidData, match="'zip'"):
        NormalizerTransformer().fit(frame)


@pytest.mark.service
@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_declared_text_in_a_file_is_not_fitted(http, name, write, dtype):
    write(
        pd.DataFrame({"zip": pd.Series(["1", "2"], dtype=dtype), "area": [1, 2]}),
        body := io.BytesIO(),
    )
    reply = http.post(f"/{name}/fit?kind=minmax", content=body.getvalue())
    assert reply.raise_for_status().json()["spec"]["columns"] == ["area"]


@pytest.mark.parametrize("convert", FRAME_TYPES)
def test_a_frame_masks_an_array_by_name(frontend, convert):
    mask = convert(MASK)
    rows = MASKED.to_numpy()
    fitted = frontend.fit(rows, columns=["a", "b"], kind="minmax", mask=mask)
    assert fitted.spec["max"] == [2, 30]
    labelled = xr.DataArray(rows, {"name": ["a", "b"]}, ["row", "name"])
    tensor = normserve.Tensor(rows, ("a", "b"))
    assert frontend.fit(labelled, kind="minmax", mask=mask).spec["max"] == [2, 30]
    served = frontend.serve(fitted)
    for data in (rows, rows.tolist(), tensor, labelled, list(MASKED.itertuples(index=False))):
        assert_array_equal(served.apply(data, mask=mask)[2], [0, 1])
    assert_array_equal(served.revert(np.ones((3, 2)), mask=mask)[2], [0, 30])
    assert_array_equal(served.apply(rows[2], mask=MASK.iloc[2]), [0, 1])
    assert_array_equal(fitted.apply(da.from_array(rows), mask=mask)[2], [0, 1])
    with pytest.raises(FeatureMismatch, match="'a'"):
        served.apply(rows, mask=convert(MASK.rename(columns={"a": "c"})))


def test_a_named_polars_series_is_not_a_row(frontend):
    fitted = normserve.fit(MASKED, kind="minmax")
    with pytest.raises(FeatureMismatch, match="'b'"):
        frontend.serve(fitted).revert(pl.Series("b", [0.0, 1.0]))
    pooled = normserve.fit(pl.Series("b", [10, 30]), kind="minmax", feature_axis=None)
    assert_array_equal(frontend.serve(pooled).revert(pl.Series("b", [0.0, 1.0])), [10, 30])


def test_a_polars_column_without_a_name_keeps_it(frontend):
    frame = pl.DataFrame({"": [0, 1], "column_0": [50, 70]})
    result = frontend.serve(normserve.fit(frame, kind="minmax")).apply(frame)
    assert result.to_dict(as_series=False) == {"": [0, 1], "column_0": [0, 1]}


@pytest.mark.parametrize("convert", [np.array, pd.DataFrame, list])
def test_inputs_and_targets_are_not_pooled(frontend, convert):
    pair = convert([[1.0], [3.0]]), convert([[900.0], [1100.0]])
    with pytest.raises(InvalidTensor, match="item=0"):
        frontend.fit(pair, kind="standardize")
    assert frontend.fit(pair, kind="standardize", item=0).spec["mean"] == [2]


def test_a_named_tuple_with_the_fitted_names_in_another_case_and_order_is_rejected():
    fitted = normserve.fit(
        [{"net income": 0, "age": 0}, {"net income": 100, "age": 10}], kind="minmax"
    )
    assert_array_equal(fitted.apply(namedtuple("Row", ["NetIncome", "Age"])(50, 10)), [0.5, 1])
    with pytest.raises(FeatureMismatch, match="'Age'"):
        fitted.apply(namedtuple("Row", ["Age", "NetIncome"])(10, 50))


def test_a_data_array_with_a_number_in_a_column_that_was_empty_is_rejected():
    with pytest.raises(FeatureMismatch, match=r"'bonus'.*5000"):
        normserve.fit(TRAIN, kind="minmax").apply(xr.DataArray(LIVE))


def test_revert_and_partial_fit_reject_a_column_that_was_empty():
    transformer = NormalizerTransformer(options={"na": -1}).fit(TRAIN)
    with pytest.raises(FeatureMismatch, match=r"'bonus'.*5000"):
        transformer.inverse_transform(LIVE.to_numpy())
    assert_array_equal(transformer.inverse_transform([[-1, 0]]), [[-1, 30]])
    with pytest.raises(FeatureMismatch, match=r"'bonus'.*select="):
        transformer.partial_fit(LIVE)


def test_a_version_without_the_option_empty_columns_finds_them_in_its_summary():
    stored = normserve.dumps(replace(normserve.fit(TRAIN, kind="minmax"), empty_columns=None))
    normalizer = normserve.loads(stored)
    assert "empty_columns" not in normalizer.spec
    with pytest.raises(FeatureMismatch, match=r"'bonus'.*5000"):
        normalizer.apply(LIVE)


def test_the_mask_of_a_tensor_without_columns_matches_the_fitted_names(frontend):
    tensor = normserve.Tensor.of(MASKED.to_numpy(), mask=MASK)
    normalizer = frontend.fit(tensor, kind="maxabs", columns=["a", "b"])
    assert_array_equal(normalizer.apply(tensor)[2], [0, 1])
    assert_array_equal(normalizer.apply(tensor)[:, 0], [0.5, 1, 0])
    assert_array_equal(normserve.Tensor.of(tensor, columns=["a", "b"]).mask, MASKED != 999)
