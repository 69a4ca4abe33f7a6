"""A kind without parameters remembers the columns that it was fitted on."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.preprocessing import Normalizer

import normserve
from normserve.errors import FeatureMismatch

TRAINING_FRAME = pd.DataFrame({"x": [0.3, 0.1], "y": [0.4, 0.2], "city": ["Oslo", "Rome"]})
LIVE_RECORD = {"id": 1234567890123456789, "y": 0.4, "x": 0.3}
SPECS = [
    {"kind": "unit"},
    {"kind": "per_sample"},
    {"kind": "identity", "clip": [0, 0.35]},
    *({"kind": kind} for kind in ("log", "log1p", "sqrt", "asinh", "logit", "symlog")),
]
parametrize_specs = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec["kind"])


@parametrize_specs
def test_another_numeric_column_passes_through(frontend, spec):
    normalizer = frontend.fit(TRAINING_FRAME, **spec)
    assert normalizer.columns == ("x", "y")
    x, y = normserve.from_spec(spec).apply([0.3, 0.4]).tolist()
    expected = LIVE_RECORD | {"x": x, "y": y}
    served = frontend.serve(normalizer)
    assert served.apply(LIVE_RECORD) == expected
    assert served.apply(pd.DataFrame([LIVE_RECORD])).to_dict("records") == [expected]


@parametrize_specs
def test_an_array_is_matched_by_its_names(spec):
    normalizer = normserve.fit(TRAINING_FRAME, **spec)
    row = [12, 0.4, 0.3]
    names = ["id", "y", "x"]
    expected = [*normserve.from_spec(spec).apply([0.3, 0.4]), 12]
    assert normalizer.apply([row], columns=names, extra="keep").tolist() == [expected]
    with pytest.raises(FeatureMismatch, match="'id'"):
        normalizer.apply([row], columns=names)
    with pytest.raises(FeatureMismatch, match="2 features"):
        normalizer.apply([row])


@parametrize_specs
def test_summaries_merge_by_name_and_survive_serialization(spec):
    first = normserve.summarize(TRAINING_FRAME.assign(city=np.nan), **spec)
    second = normserve.summarize(TRAINING_FRAME[["y", "city", "x"]], **spec)
    restored = normserve.loads_summary(normserve.dumps_summary(second))
    assert normserve.from_summary(first.merge(restored)).columns == ("x", "y")
    with pytest.raises(FeatureMismatch, match="'z'"):
        second.merge(normserve.summarize(TRAINING_FRAME.assign(z=0.5), **spec))


def test_select_chooses_the_columns_of_the_norm():
    normalizer = normserve.fit(pd.DataFrame([LIVE_RECORD]), kind="unit", select=["x", "y"])
    assert normalizer.apply(LIVE_RECORD) == LIVE_RECORD | {"x": 0.6, "y": 0.8}


def test_a_norm_needs_all_of_its_columns():
    with pytest.raises(FeatureMismatch, match="'y'"):
        normserve.fit(TRAINING_FRAME, kind="unit").apply({"x": 3}, subset=True)


def test_a_member_of_a_multi_remembers_its_columns(frontend):
    members = [{"name": "vector", "kind": "unit"}, {"name": "absent", "kind": "log"}]
    normalizer = frontend.fit({"vector": TRAINING_FRAME}, kind="multi", members=members)
    assert normalizer.apply(LIVE_RECORD, member="vector") == LIVE_RECORD | {"x": 0.6, "y": 0.8}


def test_the_summary_of_a_multi_keeps_the_columns_of_a_member():
    members = [{"name": "vector", "kind": "per_sample"}]
    summary = normserve.summarize({"vector": TRAINING_FRAME}, kind="multi", members=members)
    restored = normserve.loads_summary(normserve.dumps_summary(summary))
    assert normserve.from_summary(restored.merge(summary)).member().columns == ("x", "y")


def test_a_dataset_keeps_its_other_variables():
    dataset = xr.Dataset({name: ("time", [value]) for name, value in LIVE_RECORD.items()})
    result = normserve.fit(dataset, kind="unit", select=["x", "y"]).apply(dataset)
    assert {name: result[name].item() for name in result} == LIVE_RECORD | {"x": 0.6, "y": 0.8}


def test_an_imported_normalizer_remembers_its_columns():
    normalizer = normserve.from_sklearn(Normalizer().fit(TRAINING_FRAME[["x", "y"]]))
    assert normalizer.apply(LIVE_RECORD) == LIVE_RECORD | {"x": 0.6, "y": 0.8}


def test_windows_down_the_rows_revert_by_name():
    window = pd.DataFrame({"x": [1.0, 3.0], "y": [10.0, 30.0]})
    normalizer = normserve.fit(window, kind="per_sample", over=0)
    assert normalizer.apply(window.assign(id=[7, 8])).to_numpy().tolist() == [
        [-1, -1, 7],
        [1, 1, 8],
    ]
    forecast = pd.DataFrame({"id": [9], "y": [2.0]})
    assert normalizer.revert(forecast, context=window).to_numpy().tolist() == [[9, 40]]


def test_a_window_along_the_columns_reverts_a_forecast_of_any_length():
    window = pd.DataFrame({"t0": [10.0], "t1": [30.0]})
    normalizer = normserve.fit(window, kind="per_sample")
    result = normalizer.revert([[0.0, 1.0, 2.0]], context=window.assign(id=7))
    assert result.tolist() == [[20, 30, 40]]


def test_a_fit_on_data_without_names_takes_any_width():
    normalizer = normserve.fit(pd.DataFrame(np.ones((2, 3))), kind="unit")
    assert normalizer.apply([[3.0, 4.0]]).tolist() == [[0.6, 0.8]]


@parametrize_specs
@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("is_dataset", [False, True])
def test_a_fit_on_xarray_records_its_columns(spec, is_dataset, is_lazy):
    frame = TRAINING_FRAME[["x", "y"]]
    data = frame.to_xarray() if is_dataset else xr.DataArray(frame)
    normalizer = normserve.fit(data.chunk(1) if is_lazy else data, **spec)
    assert normalizer == normserve.fit(frame, **spec)


def test_numeric_coordinates_are_not_recorded_as_columns():
    window = xr.DataArray([[1.0, 2.0]], {"time": [10, 11]}, ("series", "time"))
    assert normserve.fit(window, kind="per_sample").columns is None


def test_a_stateless_recipe_in_a_multi_records_its_columns(frontend):
    recipe = {"kind": "chain", "steps": [{"kind": "log1p"}, {"kind": "unit"}], "na": [-1]}
    spec = {"kind": "multi", "members": [{"name": "features", **recipe}]}
    expected = normserve.fit(TRAINING_FRAME, **recipe).spec
    assert frontend.fit({"features": TRAINING_FRAME}, **spec).spec["members"] == [
        {"name": "features", **expected}
    ]
    summary = normserve.summarize({"features": TRAINING_FRAME}, **spec)
    assert normserve.from_summary(summary.merge(summary)).member().spec == expected
