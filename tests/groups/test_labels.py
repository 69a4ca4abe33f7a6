"""Groups with an index, a dimension or column names are never implicitly matched by position."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import normserve
from normserve import Tensor
from normserve.errors import InvalidGroup, InvalidSpec
from normserve.sklearn import NormalizerTransformer
from tests.groups.data import FEATURES, assert_equal, compute_expected, make_shops

FRAME = (
    make_shops(names=(3, 1, 20, 7)).astype({"shop": int}).assign(till=lambda value: value.index % 2)
)
X, SHOPS, EXPECTED = FRAME[FEATURES].to_numpy(), FRAME["shop"], compute_expected(FRAME)
BY, EXPECTED_BY_BOTH = ["shop", "till"], compute_expected(FRAME, by=["shop", "till"])
NUMBERS = FRAME[["sales", "shop", "price"]]
# As many series as steps, so that the lengths do not identify the group axis.
CUBE = xr.DataArray(
    np.random.default_rng(0).normal(size=(4, 4, 2)),
    dims=("series", "step", "feature"),
    coords={"series": list("wxyz"), "feature": FEATURES},
)


def fit_standardize(data, **spec):
    return normserve.fit(data, kind="standardize", **spec)


def test_a_series_is_checked_against_the_index_of_its_groups():
    fitted = fit_standardize(FRAME["price"], groups=SHOPS, feature_axis=None)
    assert_equal(fitted.apply(FRAME["price"], groups=SHOPS), EXPECTED[:, 1])
    with pytest.raises(InvalidGroup, match=r"groups\.loc\[data\.index\]"):
        fitted.apply(FRAME["price"], groups=SHOPS.sort_values())
    with pytest.raises(InvalidGroup, match=r"groups\.loc\[data\.index\]"):
        fit_standardize(FRAME["price"], groups=SHOPS.sort_values(), feature_axis=None)
    with pytest.raises(InvalidGroup, match=r"groups\.loc\[data\.index\]"):
        Tensor.of(FRAME[FEATURES], groups=SHOPS.sort_values())


@pytest.mark.parametrize(
    "convert", [lambda value: value, lambda value: value.to_dataset("feature")]
)
def test_a_data_array_of_groups_must_lie_along_the_rows(convert):
    data, groups = convert(CUBE), CUBE["series"]
    fitted = fit_standardize(data, groups=groups)
    expected = convert((CUBE - CUBE.mean("step")) / CUBE.std("step"))
    xr.testing.assert_allclose(fitted.apply(data, groups=groups), expected)
    for invalid, argument, pattern in (
        (data.transpose("step", ...), groups, "'series'"),
        (data, groups[::-1], "coordinates"),
    ):
        with pytest.raises(InvalidGroup, match=pattern):
            fitted.apply(invalid, groups=argument)
        with pytest.raises(InvalidGroup, match=pattern):
            fit_standardize(invalid, groups=argument)


def test_a_frame_of_groups_matches_by_name_or_is_rejected():
    with pytest.raises(InvalidGroup, match=r"'shop', 'till'.* by="):
        fit_standardize(X, groups=FRAME[BY])
    with pytest.raises(InvalidGroup, match=r"'shop', 'till'.* by="):
        fit_standardize(iter([Tensor.of(X, groups=FRAME[BY])]))
    spec = {"kind": "maxabs", "max_abs": [[1]], "groups": FRAME[BY[::-1]][:1], "by": BY}
    assert list(normserve.from_spec(spec).groups) == [(SHOPS[0], 0)]


@pytest.mark.service
def test_the_client_sends_a_frame_of_groups_in_the_order_of_by(client, name):
    swapped = FRAME[BY[::-1]]
    first = Tensor.of(X[:200], groups=swapped[:200])
    client.fit(name, iter([first]), kind="standardize", by=BY)
    client.fit(name, X[200:], groups=swapped[200:], extend=True)
    assert_equal(client.apply(name, Tensor.of(X, groups=swapped)), EXPECTED_BY_BOTH)
    assert_equal(client.apply(name, X, groups=FRAME[BY].to_numpy()), EXPECTED_BY_BOTH)


@pytest.mark.service
def test_the_client_takes_frames_for_members_with_groups(client, name):
    table = make_shops()
    members = [{"name": "x", "kind": "standardize", "by": "shop"}]
    members += [{"name": "y", "kind": "standardize"}]
    data = {"x": table, "y": FRAME[FEATURES]}
    client.fit(name, data, kind="multi", members=members, groups={"y": SHOPS})
    result = client.apply(name, data, groups={"y": SHOPS})
    assert_equal(result["x"][FEATURES], compute_expected(table))
    assert_equal(result["y"], EXPECTED)
    with pytest.raises(InvalidGroup, match=r"groups\.loc\[data\.index\]"):
        client.apply(name, data, groups={"y": SHOPS.sort_values()})


@pytest.mark.service
def test_the_client_fits_an_array_file_with_groups_among_its_columns(client, name, tmp_path):
    np.save(path := tmp_path / "a.npy", NUMBERS.to_numpy())
    client.fit(name, path, kind="standardize", by="shop", columns=list(NUMBERS))
    assert_equal(client.apply(name, NUMBERS)[FEATURES], EXPECTED)


@pytest.mark.service
def test_a_repeated_group_in_a_query_is_one_value_per_column(client, http, name):
    client.fit(name, NUMBERS, kind="standardize", by="shop", unseen="pooled")
    refused = http.post(f"/{name}/apply?group=7&group=3", json=[[1, 2]])
    assert (refused.status_code, refused.json()["code"]) == (422, "invalid_group")
    client.fit(name, FRAME, kind="standardize", by=BY)
    reply = http.post(f"/{name}/apply?group={SHOPS[0]}&group=0", json=X[:1].tolist())
    assert_equal(reply.json()["data"], EXPECTED_BY_BOTH[:1])


def test_an_empty_list_serves_for_groups_of_several_columns():
    batches = [Tensor.of(X[:0], groups=[]), Tensor.of(X, groups=FRAME[BY])]
    fitted = fit_standardize(iter(batches), by=BY)
    assert_equal(fitted.apply(X, groups=FRAME[BY]), EXPECTED_BY_BOTH)
    assert fitted.apply(X[:0], groups=[]).shape == (0, 2)


def test_a_dask_array_may_hold_its_groups():
    fitted, lazy = (
        fit_standardize(NUMBERS, by="shop"),
        dask.array.from_array(NUMBERS.to_numpy(), (70, 2)),
    )
    assert_equal(fitted.apply(lazy, columns=list(NUMBERS)).compute(), EXPECTED)
    with pytest.raises(InvalidGroup, match="compute_chunk_sizes"):
        fitted.apply(lazy[lazy[:, 1] > 0][:, :2], groups=SHOPS)


def test_integer_groups_may_have_decimal_commas(tmp_path):
    NUMBERS.astype(float).to_csv(path := tmp_path / "a.csv", sep=";", decimal=",", index=False)
    assert_equal(fit_standardize(path, by="shop").apply(NUMBERS)[FEATURES], EXPECTED)


def test_a_step_of_a_pipeline_takes_numbers_as_groups_and_rejects_text():
    step = NormalizerTransformer(options={"by": "shop"}).fit(NUMBERS)
    assert_equal(step.transform(NUMBERS), np.insert(EXPECTED, 1, SHOPS, axis=1))
    codes = pd.DataFrame({"sales": [1.0, 2.0], "shop": ["7", "007"], "price": [1.0, 2.0]})
    for call in (step.transform, step.inverse_transform, step.partial_fit, step.fit):
        with pytest.raises(InvalidGroup, match="'shop'"):
            call(codes)


def test_pooled_holds_only_parameters():
    spec = {"kind": "maxabs", "groups": ["a"], "max_abs": [[1]]}
    with pytest.raises(InvalidSpec, match=r"pooled.*'max_abs'"):
        normserve.from_spec(spec | {"pooled": {"max_abs": [2], "clip": [0, 1]}})
