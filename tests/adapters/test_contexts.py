"""The context of a revert may be in any container, as the data may."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import normserve
from normserve import Tensor
from normserve.errors import FeatureMismatch
from tests.support import assert_close

RNG = np.random.default_rng(0)
WINDOW = RNG.normal([10, 500], [1, 40], (20, 2))
FORECAST = RNG.normal(size=(6, 2))
EXPECTED = FORECAST * WINDOW.std(0) + WINDOW.mean(0)
OVER_ROWS = normserve.from_spec({"kind": "per_sample", "over": 0})


def to_columns(values, names="ab"):
    return {name: values[:, "ab".index(name)] for name in names}


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_is_reverted_by_the_columns_of_the_same_names(frame):
    window = frame({"note": ["x"] * 20} | to_columns(WINDOW, "ba"))
    actual = OVER_ROWS.revert(
        frame(to_columns(FORECAST, "a") | {"day": list("mtwtfs")}), context=window
    )
    assert_close(actual["a"].to_numpy(), EXPECTED[:, 0], 1e-12)
    assert_close(
        OVER_ROWS.revert(frame(to_columns(FORECAST)), context=WINDOW)["b"], EXPECTED[:, 1], 1e-12
    )


def test_records():
    forecast, window = (pd.DataFrame(to_columns(x)).to_dict("records") for x in (FORECAST, WINDOW))
    actual = OVER_ROWS.revert(forecast, context=window, columns=["b", "a"])
    assert_close(pd.DataFrame(actual), EXPECTED, 1e-12)


def test_xarray_matches_dimensions_and_labels():
    forecast = xr.DataArray(FORECAST, {"shop": ["a", "b"]}, ("time", "shop"))
    window = xr.DataArray(WINDOW.T[::-1], {"shop": ["b", "a"]}, ("shop", "time"))
    for data in (forecast, forecast.chunk(shop=1)):
        assert_close(OVER_ROWS.revert(data, context=window), EXPECTED, 1e-12)
    with pytest.raises(FeatureMismatch, match=r"'day'.*'time'"):
        OVER_ROWS.revert(forecast, context=window.rename(time="day"))


def test_dask_arrays_stay_lazy():
    forecast = da.from_array(FORECAST, (4, 1))
    valid_mask = np.ones(WINDOW.shape, bool)
    named = Tensor.of(WINDOW[:, ::-1], columns=["b", "a"], mask=valid_mask)
    for window, names in (
        (da.from_array(WINDOW, (7, 2)), None),
        (WINDOW, None),
        (named, ["a", "b"]),
    ):
        lazy = OVER_ROWS.revert(forecast, context=window, columns=names)
        assert_close(lazy.compute(), EXPECTED, 1e-12)
    with pytest.raises(FeatureMismatch, match=r"context.*\(20, 3\)"):
        OVER_ROWS.revert(forecast, context=da.ones((20, 3)))


def test_a_window_down_a_dask_frame_spans_its_partitions():
    window, forecast = (dd.from_pandas(pd.DataFrame(to_columns(x)), 3) for x in (WINDOW, FORECAST))
    assert_close(OVER_ROWS.apply(window).compute(), OVER_ROWS.apply(WINDOW), 1e-12)
    assert_close(OVER_ROWS.revert(forecast, context=window).compute(), EXPECTED, 1e-12)
