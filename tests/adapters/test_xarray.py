import numpy as np
import pytest
import xarray as xr

import normserve
from normserve.errors import FeatureMismatch, InvalidTensor

VALUES = np.random.default_rng(0).normal(size=(3, 3, 3)) * [[1], [10], [100]]
CUBE = xr.DataArray(
    VALUES,
    {"time": [5, 6, 7], "band": [450, 550, 650], "lat": [-0.1, 0, 0.1], "site": "Ulm"},
    ("time", "band", "lat"),
    name="radiance",
    attrs={"source": "sensor"},
)


def standardize(data, over):
    return (data - data.mean(over)) / data.std(over)


def shuffle_axes(data):
    return data.transpose("band", "lat", "time").isel(band=[2, 0, 1], lat=[2, 1, 0])


@pytest.mark.parametrize("axis", ["band", 1, ["lat", "band"], ["band", "lat"]], ids=str)
def test_dimensions_and_coordinates_match_by_name(frontend, axis):
    fitted = frontend.fit([CUBE[:1], shuffle_axes(CUBE[1:])], kind="standardize", feature_axis=axis)
    expected = standardize(CUBE, "time" if isinstance(axis, list) else ["time", "lat"])
    served = frontend.serve(normserve.loads(normserve.dumps(fitted)))
    result = served.apply(shuffle_axes(CUBE))
    xr.testing.assert_allclose(result, shuffle_axes(expected))
    assert (result.name, result.attrs) == (CUBE.name, CUBE.attrs)
    xr.testing.assert_allclose(served.revert(result), shuffle_axes(CUBE))
    xr.testing.assert_allclose(served.apply(CUBE[0]), expected[0])
    np.testing.assert_allclose(served.apply(VALUES), expected)
    np.testing.assert_allclose(served.apply([CUBE[0], CUBE[1].T, CUBE[2, ::-1]]), expected)


def test_dimensions_match_without_coordinates_too():
    bare = xr.DataArray(VALUES, dims=CUBE.dims)
    fitted = normserve.fit(bare, kind="standardize")
    xr.testing.assert_allclose(fitted.apply(bare.T), standardize(bare, ["time", "band"]).T)
    with pytest.raises(FeatureMismatch, match=r"'lat'.*'y'"):
        fitted.apply(bare.rename(lat="y"))


def test_columns_of_another_fit_find_their_dimension_and_others_pass_through(frontend):
    served = frontend.serve(
        normserve.from_spec({"kind": "maxabs", "max_abs": [4, 2], "columns": ["650", "450"]})
    )
    xr.testing.assert_equal(served.apply(CUBE), CUBE / np.array([[2], [1], [4]]))
    with pytest.raises(FeatureMismatch, match=r"'550'.*extra=keep"):
        served.apply(CUBE, extra="error")


def test_other_coordinates_are_rejected():
    fitted = normserve.fit(CUBE, kind="minmax", feature_axis=["lat", "band"])
    with pytest.raises(FeatureMismatch, match=r"'lat'.*'1', '2', '3'"):
        fitted.apply(CUBE.assign_coords(lat=[1, 2, 3]))
    renamed = normserve.fit(CUBE, kind="minmax", feature_axis="band", columns=["b", "g", "r"])
    xr.testing.assert_equal(renamed.apply(shuffle_axes(CUBE)), shuffle_axes(renamed.apply(CUBE)))


def test_on_dask_it_stays_lazy():
    lazy = CUBE.chunk(time=1, band=2)
    mask = (CUBE.time > 5) & (CUBE.lat >= 0)
    fitted = normserve.fit(lazy, kind="standardize", feature_axis="band", mask=mask)
    result = fitted.apply(shuffle_axes(lazy), mask=mask)
    assert result.chunks is not None
    expected = standardize(CUBE.where(mask), ["time", "lat"]).fillna(0)
    xr.testing.assert_allclose(result.compute(), shuffle_axes(expected))


DATASET = xr.Dataset(
    {
        "hot": CUBE,
        "note": ("time", list("abc")),
        "height": CUBE[0, 0].drop_vars(["time", "band"]),
        "wet": CUBE.T * 2 + 1,
        "crs": 4326,
    }
)


@pytest.mark.parametrize("chunks", [None, {"time": 2}])
def test_the_variables_of_a_dataset_are_its_columns(chunks):
    data = DATASET.chunk(chunks) if chunks else DATASET
    fitted = normserve.fit(data, kind="standardize")
    assert (fitted.columns, fitted.stats["count"]) == (("hot", "height", "wet"), [27, 3, 27])
    assert "'note', 'crs'" in fitted.warnings[0]
    result = fitted.apply(data[["wet", "crs", "note", "height", "hot"]])
    assert bool(result.chunks) == bool(chunks)
    expected = DATASET.assign({name: standardize(DATASET[name], ...) for name in fitted.columns})
    xr.testing.assert_allclose(result.compute(), expected)


def test_statistics_per_variable_and_level(frontend):
    data = DATASET[["hot", "wet"]]
    fitted = frontend.fit(data, kind="standardize", feature_axis="band")
    result = frontend.serve(fitted).apply(shuffle_axes(data))
    xr.testing.assert_allclose(result, shuffle_axes(standardize(data, ["time", "lat"])))


@pytest.mark.service
@pytest.mark.parametrize("chunks", [None, {"time": 2}])
def test_the_variables_of_a_dataset_as_members(chunks, client, name):
    members = [{"name": "wet", "kind": "standardize", "feature_axis": "band"}]
    fitted = normserve.fit(
        DATASET.chunk(chunks) if chunks else DATASET, kind="multi", members=members
    )
    client.register(name, fitted)
    expected = DATASET.assign(wet=standardize(DATASET.wet, ["time", "lat"]))
    for result in (fitted.apply(DATASET), client.apply(name, DATASET)):
        xr.testing.assert_allclose(result, expected)


@pytest.mark.service
def test_extend_uses_the_fitted_dimensions(client, name):
    client.fit(name, CUBE[:1], kind="minmax", feature_axis=["lat", "band"])
    client.fit(name, shuffle_axes(CUBE[1:]), extend=True)
    assert client.load(name) == normserve.fit(CUBE, kind="minmax", feature_axis=["lat", "band"])


def test_packing_and_fill_values_do_no_harm():
    packed = CUBE.copy()
    packed.encoding = {"dtype": "int16", "scale_factor": 10}
    assert normserve.fit(CUBE, kind="minmax").apply(packed).encoding == {}
    with pytest.raises(InvalidTensor, match="decode_cf"):
        normserve.fit(CUBE.assign_attrs(_FillValue=-999), kind="minmax")


def test_a_bare_variable_is_an_array_unless_that_would_misread_it(frontend):
    served = frontend.serve(normserve.fit(CUBE, kind="standardize", feature_axis="band"))
    np.testing.assert_allclose(served.apply(CUBE.variable), standardize(CUBE, ["time", "lat"]))
    with pytest.raises(FeatureMismatch, match=r"xarray\.DataArray"):
        served.apply(CUBE.variable.transpose("band", "time", "lat"))
    undecoded = CUBE.assign_attrs(_FillValue=-999).variable
    for call in (served.apply, lambda data: frontend.fit([data], kind="minmax")):
        with pytest.raises(InvalidTensor, match="_FillValue"):
            call(undecoded)
