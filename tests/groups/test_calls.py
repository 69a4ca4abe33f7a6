"""Apply and revert find each row's group by its value, in every container."""

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import normserve
from normserve.errors import FeatureMismatch, InvalidGroup, InvalidSpec, NormserveError
from tests.groups.data import FEATURES, assert_equal, compute_expected, make_shops

FRAME = make_shops()
X, SHOPS, EXPECTED = FRAME[FEATURES].to_numpy(), FRAME["shop"].tolist(), compute_expected(FRAME)
CONTAINERS = {
    "pandas": (lambda frame: frame, lambda frame: frame),
    "categories": (lambda frame: frame.astype({"shop": "category"}), lambda frame: frame),
    "index": (lambda frame: frame.set_index("shop"), pd.DataFrame.reset_index),
    "polars": (pl.from_pandas, pl.DataFrame.to_pandas),
    "arrow": (pa.Table.from_pandas, pa.Table.to_pandas),
    "records": (lambda frame: frame.to_dict("records"), pd.DataFrame),
    "dask": (lambda frame: dask.dataframe.from_pandas(frame, 7), lambda frame: frame.compute()),
}


@pytest.fixture(scope="module")
def fitted():
    return normserve.fit(FRAME, kind="standardize", by="shop")


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("names", [("a", "b", "c"), (30, 10, 20)], ids=["text", "numbers"])
def test_tables_round_trip_with_their_groups(container, names):
    (from_pandas, to_pandas), frame = CONTAINERS[container], make_shops(names=names).infer_objects()
    fitted = normserve.fit(from_pandas(frame), kind="standardize", by="shop")
    assert (fitted.columns, fitted.warnings) == (tuple(FEATURES), ())
    result = fitted.apply(from_pandas(frame), extra="error")
    assert_equal(to_pandas(result)[FEATURES], compute_expected(frame))
    assert to_pandas(result)["shop"].tolist() == frame["shop"].tolist()
    assert_equal(to_pandas(fitted.revert(result))[FEATURES], frame[FEATURES].to_numpy())


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        np.array,
        pd.Series,
        pl.Series,
        pa.array,
        lambda values: pa.array(values).dictionary_encode(),
    ],
    ids=["list", "tuple", "numpy", "pandas", "polars", "arrow", "dictionary"],
)
def test_an_array_takes_groups_in_any_container(fitted, convert):
    assert_equal(fitted.apply(X, groups=convert(SHOPS)), EXPECTED)


@pytest.mark.parametrize(
    "arrange", [np.asfortranarray, lambda x: np.repeat(x, 2, 0)[::2]], ids=["F", "strided"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_rows_in_any_layout(fitted, arrange, dtype):
    x, groups = arrange(np.tile(X, (200, 1)).astype(dtype)), SHOPS * 200
    result = fitted.apply(x, groups=groups)
    assert result.dtype == dtype
    assert_equal(result, np.tile(EXPECTED, (200, 1)), 2e-5 if dtype == np.float32 else 1e-9)
    assert fitted.apply(x, groups=groups, out=x) is x
    np.testing.assert_array_equal(x, result)


def test_one_row(fitted):
    row = FRAME.iloc[3]
    assert_equal(fitted.apply(X[3], group=SHOPS[3]), EXPECTED[3])
    assert_equal(fitted.apply(row), EXPECTED[3])
    assert_equal(fitted.apply(next(FRAME[3:].itertuples(index=False))), EXPECTED[3])
    assert_equal(fitted.apply([row, FRAME.iloc[4]]), EXPECTED[3:5])
    assert_equal(fitted.apply(row.to_dict())["price"], EXPECTED[3, 1])


def test_one_column_is_reverted_by_name(fitted):
    forecast = pd.DataFrame({"price": EXPECTED[:, 1], "shop": SHOPS})
    assert_equal(fitted.revert(forecast)["price"], X[:, 1])
    assert_equal(fitted.revert(EXPECTED[:, 1:], columns=["price"], groups=SHOPS), X[:, 1:])


def test_a_named_array_may_hold_its_groups():
    frame = make_shops(names=(4, 5, 6)).astype(float)
    x, names = frame.to_numpy(), list(frame)
    fitted = normserve.fit(x, kind="standardize", columns=names, by="shop")
    assert_equal(fitted.apply(x, columns=names), compute_expected(frame))
    assert_equal(fitted.apply(x[:, 1:], groups=x[:, 0]), compute_expected(frame))
    scaled = np.c_[x[:, 0], compute_expected(frame)]
    assert_equal(fitted.revert(scaled, columns=names), x)
    with pytest.raises(FeatureMismatch):
        fitted.apply(x, groups=x[:, 0])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_dask_arrays(is_lazy):
    codes = pd.factorize(FRAME["shop"])[0]
    x = dask.array.from_array(X, chunks=(70, 1))
    groups = dask.array.from_array(codes, chunks=110) if is_lazy else codes
    fitted = normserve.fit(x, kind="standardize", groups=groups)
    assert_equal(fitted.apply(x, groups=groups).compute(), EXPECTED)


def test_xarray():
    data = xr.DataArray(X, dims=("row", "feature"), coords={"feature": FEATURES})
    fitted = normserve.fit(data, kind="standardize", groups=SHOPS)
    assert_equal(fitted.apply(data.T, groups=SHOPS).T, EXPECTED)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "json"])
def test_files_distinguish_7_from_007(tmp_path, suffix, fitted):
    path = tmp_path / f"sales.{suffix}"
    frame = FRAME.replace("=1+1", "plus")
    writers = {"xlsx": frame.to_excel, "csv": frame.to_csv, "parquet": frame.to_parquet}
    if suffix == "json":
        frame.to_json(path, orient="records", double_precision=15)
    else:
        writers[suffix](path, index=False)
    normalizer = normserve.fit(path, kind="standardize", by="shop")
    assert list(normalizer.groups) == [7, "007", "Zürich, Ost", "north", "plus", "south"]
    assert_equal(normalizer.apply(frame)[FEATURES], EXPECTED)


def test_a_csv_may_pad_its_groups_but_not_have_fractions(tmp_path):
    (path := tmp_path / "a.csv").write_text("x,shop\n1, 7\n3,7.0 \n5,NA\n9,NA\n")
    assert normserve.fit(path, kind="minmax", by="shop").spec["groups"] == [7, "NA"]
    path.write_text("x,shop\n1,7\n3,7.5\n")
    with pytest.raises(InvalidGroup, match=r"7\.5"):
        normserve.fit(path, kind="minmax", by="shop")


def test_several_columns_match_by_name():
    frame = FRAME.assign(day=np.arange(len(FRAME)) % 2)
    fitted = normserve.fit(frame, kind="standardize", by=["shop", "day"])
    expected = compute_expected(frame, by=["shop", "day"])
    assert_equal(fitted.apply(X, groups=frame[["day", "shop"]]), expected)
    assert_equal(
        fitted.apply(X, groups=list(zip(frame["shop"], frame["day"], strict=True))), expected
    )
    assert fitted.group(("north", 1)) == fitted.group("north,1") != fitted.group(["north", 0])


@pytest.mark.parametrize(
    ("data", "options", "pattern"),
    [
        (X[:2], {"groups": ["north", "west"]}, r"'west'.*index 1.*\b6\b"),
        (X[:2], {"groups": ["north", None]}, "index 1.*null"),
        (X[:2], {"groups": [7, 7.5]}, r"7\.5"),
        (X[:2], {"groups": ["north"]}, r"\b1 group"),
        (X[:2], {"group": "07"}, "'07'"),
        (X[:2], {}, "'shop'"),
        (X[:2], {"groups": [7, 7], "group": 7}, "groups=.*group="),
        (X[:2], {"groups": [(7, 1), (7, 2)]}, r"\b1 (value|column)"),
        (FRAME, {"group": 7}, "groups=.*group="),
        (FRAME, {"groups": SHOPS}, "groups="),
        (FRAME[FEATURES], {}, "'shop'"),
        (FRAME[FEATURES], {"groups": FRAME["shop"][::-1]}, "index"),
        ([{"sales": 1, "price": 2, "shop": 7}, {"sales": 1, "price": 2}], {}, r"[Rr]ecord 2"),
    ],
    ids=range(13),
)
def test_invalid_groups_are_rejected_in_both_directions(fitted, data, options, pattern):
    for call in (fitted.apply, fitted.revert):
        with pytest.raises(InvalidGroup, match=pattern):
            call(data, **options)


def test_a_plain_normalizer_rejects_groups():
    with pytest.raises(InvalidGroup, match="minmax"):
        normserve.fit(X, kind="minmax").apply(X, groups=SHOPS)


def test_groups_that_all_agree_are_still_checked():
    fitted = normserve.fit(np.array([[0.0], [1], [0], [1]]), kind="minmax", groups=[1, 1, 2, 2])
    with pytest.raises(InvalidGroup, match=r"group 3\b"):
        fitted.apply([[0.5]], group=3)


def test_unseen_groups_may_get_the_pooled_statistics():
    fitted = normserve.fit(FRAME, kind="standardize", by="shop", unseen="pooled")
    pooled = (X[:2] - np.nanmean(X, 0)) / np.nanstd(X, 0)
    assert_equal(fitted.apply(X[:3], groups=["west", None, SHOPS[2]]), np.r_[pooled, EXPECTED[2:3]])
    assert_equal(fitted.revert(pooled, group="west"), X[:2])


def test_an_explicit_spec_may_list_its_groups_in_any_order():
    spec = {"kind": "standardize", "groups": ["b", "a"], "mean": [[1], [2]], "std": [[10], [20]]}
    normalizer = normserve.from_spec(spec)
    assert normalizer.apply([[42.0], [41.0]], groups=["a", "b"]).tolist() == [[2], [4]]
    assert (normalizer.spec["groups"], normalizer.spec["mean"], normalizer.pooled) == (
        ["a", "b"],
        [[2], [1]],
        None,
    )
    for change, pattern in [
        ({"groups": ["7", 7]}, r"groups.*\b7\b"),
        ({"groups": ["a"]}, r"mean.*\b1 groups"),
        ({"std": [[1], [0]]}, r"std.*\b0\b"),
        ({"unseen": "pooled"}, "unseen=pooled"),
        ({"mean": [1], "std": [1]}, "groups.*parameter"),
        ({"pooled": {"mean": [1, 2], "std": [1, 2]}}, "pooled.*shape"),
        ({"by": ["a", "b"]}, r"\bby\b.*2 columns"),
    ]:
        with pytest.raises(InvalidSpec, match=pattern):
            normserve.from_spec(spec | change)


def test_a_window_is_reverted_after_a_step_by_groups():
    random = np.random.default_rng(0)
    x, groups = random.normal(size=(4, 9, 2)) + 5, [1, 2, 1, 2]
    steps = [{"kind": "standardize"}, {"kind": "per_sample", "over": 1}]
    fitted = normserve.fit(x, kind="chain", steps=steps, groups=groups)
    result = fitted.apply(x, groups=groups)
    assert_equal(fitted.revert(result[:, :3], context=x, groups=groups), x[:, :3])


def test_a_format_without_groups_rejects_them(fitted):
    with pytest.raises(NormserveError, match=r"ND4J.*normalizer\.group\(name\)"):
        normserve.dumps(fitted, format="nd4j")


@pytest.mark.parametrize("shape", [(50, 9), (50, 3, 8), (50, 1)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_path_gives_the_same_bits(shape, dtype):
    random = np.random.default_rng(0)
    x, groups = random.normal(size=shape).astype(dtype), np.arange(50) % 7
    names = list("abcdefghi"[: shape[-1]])
    fitted = normserve.fit(x, groups=groups, kind="minmax", range=[-1, 3], columns=names)
    # A mask disables the direct pass.
    expected = fitted.apply(x, groups=groups, mask=np.ones(shape, bool))
    group_result = fitted.group(3).apply(x[groups == 3], dtype="float64")
    assert_equal(expected[groups == 3], group_result, 1e-6)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1).reshape(shape)
    for result in (
        fitted.apply(x, groups=groups),
        fitted.apply(unaligned, groups=groups),
        fitted.apply(x[::-1], groups=groups[::-1])[::-1],
        fitted.apply(x[..., ::-1], groups=groups, columns=names[::-1]),
        fitted.apply(np.asfortranarray(x), groups=groups, out=np.empty_like(x, order="F")),
        fitted.apply(same := x[..., ::-1].copy(), groups=groups, columns=names[::-1], out=same),
    ):
        np.testing.assert_array_equal(result, expected)
