"""Each group's parameters equal those of a separate fit, however the rows are batched."""

import pickle

import numpy as np
import pandas as pd
import pytest

import normserve
from normserve import Tensor
from normserve.engine import compiler
from normserve.errors import InvalidData, InvalidGroup, InvalidSpec, LimitExceeded
from normserve.fitting.fitter import Fitter
from normserve.kinds.groups import fit as group_fit
from tests.groups.data import (
    FEATURES,
    PANDAS_REFERENCES,
    assert_equal,
    compute_expected,
    make_shops,
)

SPECS = {
    "ddof": {"kind": "standardize", "ddof": 1, "clip": [-1, 2]},
    "no mean": {"kind": "standardize", "with_mean": False},
    "range": {"kind": "minmax", "range": [-1, 1], "quantiles": [0.1, 0.9]},
    "power": {"kind": "power"},
    "quantile": {"kind": "quantile", "n_quantiles": 20, "distribution": "normal"},
    "fill": {"kind": "fill", "strategy": "median"},
    "clip": {"kind": "clip", "quantiles": [0.1, 0.8]},
    "chain": {"kind": "fill,log1p,standardize"},
    "fixed first": {"kind": "log1p,standardize,minmax"},
    "nonlinear": {"kind": "clip,power,robust"},
    "samples": {
        "kind": "chain",
        "steps": [{"kind": "fill", "value": 1}, {"kind": "unit"}, {"kind": "minmax"}],
    },
    "branches": {
        "kind": "per_column",
        "branches": [{"columns": ["sales"], "kind": "log1p,standardize"}],
        "rest": {"kind": "robust"},
    },
    "one feature": {"kind": "standardize", "feature_axis": None},
    "chain of one feature": {"kind": "log1p,minmax", "feature_axis": None},
}


@pytest.mark.system
@pytest.mark.parametrize("kind", PANDAS_REFERENCES)
@pytest.mark.parametrize("by", ["month", "cbwd", ["cbwd", "month"]], ids=str)
def test_a_real_table_matches_pandas_however_it_is_split(corpus, kind, by):
    path, features = corpus / "tables/beijing_pm25.csv", ["pm2.5", "DEWP", "TEMP", "PRES", "Iws"]
    frame = pd.read_csv(path)
    expected, shuffled = (
        compute_expected(frame, kind, by, features),
        frame.sample(frac=1, random_state=1),
    )
    in_order = frame.sort_values(by)
    for data in (
        frame,
        path,
        shuffled,
        (in_order[start : start + 999] for start in range(0, len(frame), 999)),
    ):
        fitted = normserve.fit(data, kind=kind, by=by, select=features)
        result = fitted.apply(frame)
        assert_equal(result[features], expected)
        assert_equal(fitted.revert(result)[features], frame[features].to_numpy())


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_grouped_fit_matches_separate_fits(spec, monkeypatch):
    monkeypatch.setattr(group_fit, "_CHUNK_FEATURES", 8)
    frame = make_shops()
    fitted = normserve.fit([frame[:100], frame[100:]], by="shop", **spec)
    copies = [
        normserve.loads(normserve.dumps(fitted)),
        normserve.loads(normserve.dumps(fitted, summary=True)),
        normserve.loads(normserve.dumps(fitted, format="spec")),
        pickle.loads(pickle.dumps(fitted)),
    ]
    result = fitted.apply(frame)
    for copy in copies:
        assert copy == fitted
        pd.testing.assert_frame_equal(copy.apply(frame), result, check_exact=True)
    for name, group_frame in frame.groupby("shop"):
        alone = normserve.fit(group_frame[FEATURES], **spec)
        expected = alone.apply(group_frame[FEATURES]).to_numpy()
        assert_equal(result.loc[group_frame.index, FEATURES], expected, 1e-6)
        assert_equal(fitted.group(name).apply(group_frame[FEATURES]), expected, 1e-6)
        if "unit" not in str(spec):
            reverted = alone.revert(expected)
            assert_equal(fitted.revert(expected, group=name), reverted, 1e-6)


def test_only_the_branch_with_by_has_groups():
    frame = make_shops()
    branch = {"columns": ["sales"], "kind": "standardize", "by": "shop"}
    fitted = normserve.fit(frame, kind="per_column", branches=[branch], rest={"kind": "minmax"})
    result = normserve.loads(normserve.dumps(fitted)).apply(frame)
    assert_equal(result[["sales"]], compute_expected(frame, features=["sales"]))
    assert_equal(result["price"], PANDAS_REFERENCES["minmax"](frame["price"]))
    assert normserve.from_spec(fitted.spec) == fitted


def test_a_step_on_all_data_may_come_before_one_by_groups_but_not_after():
    frame, steps = make_shops(), [{"kind": "fill"}, {"kind": "standardize", "by": "shop"}]
    result = normserve.fit(frame, kind="chain", steps=steps).apply(frame)
    assert_equal(result[FEATURES], compute_expected(frame.fillna(frame[FEATURES].mean())))
    with pytest.raises(InvalidSpec, match=r"step 2 \(fill\).*step 1 \(standardize\)"):
        normserve.fit(frame, kind="chain", steps=steps[::-1])


def test_the_order_and_the_types_of_the_groups_do_not_change_the_spec():
    x = np.arange(8.0).reshape(4, 2) ** 2
    fitted = normserve.fit(x, kind="minmax", groups=[7, "007", 7.0, "7"])
    assert fitted == normserve.fit(x[::-1], kind="minmax", groups=["7", 7, "007", 7])
    assert fitted.spec["groups"] == [7, "007"]
    assert fitted.min.tolist() == [[0, 1], [4, 9]]
    assert fitted.group("7") == normserve.from_spec(
        {"kind": "minmax", "min": [0, 1], "max": [36, 49]}
    )


def test_summaries_merge_with_new_groups_on_either_side():
    frame = make_shops().sort_values("shop")
    parts = [frame[:150], frame[100:][50:400], frame[500:]]
    summaries = [normserve.summarize(part, kind="robust", by="shop") for part in parts]
    first, second, third = (normserve.loads_summary(normserve.dumps_summary(s)) for s in summaries)
    fitted = normserve.from_summary(third.merge(first).merge(second))
    assert_equal(fitted.apply(frame)[FEATURES], compute_expected(frame, "robust"))


@pytest.mark.parametrize("prefix", ["s", "shop-", "a long prefix that all of them share/é"])
def test_names_are_sorted_by_their_bytes_whatever_they_share(prefix):
    rng = np.random.default_rng(0)
    parts = ["a", "b", "é", "-the-same-middle-"]
    names = [prefix + "".join(rng.choice(parts, rng.integers(6))) for _ in range(400)]
    fitted = normserve.fit(np.ones((400, 1)), kind="maxabs", groups=names)
    assert list(fitted.groups) == sorted(set(names), key=str.encode)


def test_a_stored_fit_extends_with_reordered_columns():
    frame = make_shops()
    stored = normserve.loads(
        normserve.dumps(normserve.fit(frame[:9], kind="minmax", by="shop"), summary=True)
    )
    new_summary = normserve.summarize(
        frame[9:][["price", "shop", "sales"]], kind="minmax", by="shop"
    )
    fitted = normserve.from_summary(stored.summary.merge(new_summary))
    assert fitted == normserve.fit(frame, kind="minmax", by="shop")


def test_masked_sequences_have_one_group_per_sequence():
    random = np.random.default_rng(0)
    x, speakers = random.normal(size=(6, 3, 50)), np.array([5, 9, 5, 9, 2, 2])
    mask = np.arange(50) < random.integers(5, 50, size=(6, 1))
    fitted = normserve.fit(x, mask=mask, groups=speakers, kind="standardize", feature_axis=1)
    result = fitted.apply(x, mask=mask, groups=speakers)
    for speaker in set(speakers):
        is_speaker = speakers == speaker
        masked = np.ma.array(
            x[is_speaker], mask=np.broadcast_to(~mask[is_speaker, None], x[is_speaker].shape)
        )
        expected = (masked - masked.mean((0, 2), keepdims=True)) / masked.std((0, 2), keepdims=True)
        assert_equal(result[is_speaker], expected.filled(0))


@pytest.mark.parametrize("kind", ["standardize", "robust", "power", "fill,log1p,minmax"])
def test_a_group_with_too_few_values_gets_the_pooled_statistics(kind):
    frame = make_shops()
    frame.loc[frame["shop"] == "north", "sales"] = np.nan
    frame.loc[len(frame)] = ["tiny", 3.0, 4.0]
    fitted = normserve.fit(frame, kind=kind, by="shop", min_count=2)
    result, pooled = fitted.apply(frame.fillna(2)), normserve.fit(frame[FEATURES], kind=kind)
    expected = pooled.apply(frame.fillna(2))
    is_north, is_tiny = frame["shop"] == "north", frame["shop"] == "tiny"
    assert fitted.pooled == pooled
    assert_equal(result["sales"][is_north | is_tiny], expected["sales"][is_north | is_tiny])
    assert_equal(result["price"][is_tiny], expected["price"][is_tiny])
    assert not np.allclose(result["price"][is_north], expected["price"][is_north])
    assert any(
        "fewer than 2 values" in warning and "2 of 7 groups" in warning
        for warning in fitted.warnings
    )


def test_a_warning_has_the_group_index_and_an_error_has_the_group_name():
    x, groups = np.array([[1.0, 5], [2, 6], [3, 7], [4, 7]]), ["anna", "anna", "bob", "bob"]
    [warning] = normserve.fit(x, groups=groups, kind="standardize", columns=["a", "b"]).warnings
    assert "group number 1" in warning
    assert "feature 1 ('b')" in warning
    assert "bob" not in warning
    with pytest.raises(InvalidData, match=r"group 'bob'.*ddof=2.*feature 0\b"):
        normserve.fit(np.r_[x[:1], x], groups=["anna", *groups], kind="standardize", ddof=2)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"groups": [1, 2]}, r"2 groups.*\(3, 3\)"),
        ({"groups": [1, None, 2]}, "index 1.*null"),
        ({"groups": [1, np.nan, 2]}, "index 1.*null"),
        ({"groups": ["a", "", "b"]}, "index 1.*empty"),
        ({"groups": [1, 2.5, 2]}, r"2\.5"),
        ({"groups": [True, False, True]}, "True"),
        ({"groups": np.array([2**24 + 1] * 3, np.float32)}, "float32"),
        ({"groups": "shop"}, r"\bby\b"),
        ({"by": "shop"}, "'shop'"),
        ({"min_count": 2}, "groups="),
        ({"groups": [1, 2, 3], "group": 1}, " group="),
    ],
)
def test_invalid_groups_are_rejected(options, pattern):
    with pytest.raises(InvalidGroup, match=pattern):
        normserve.fit(np.eye(3), kind="standardize", **options)


@pytest.mark.parametrize(
    ("spec", "pattern"),
    [
        ({"kind": "unit", "by": "shop"}, "unit.*group"),
        ({"kind": "log1p,sqrt", "by": "shop"}, "chain.*group"),
        ({"kind": "minmax", "by": "shop", "select": ["shop", "price"]}, r"'shop'.*\bby\b.*select"),
        ({"kind": "minmax", "by": "shop", "unseen": "raw"}, "unseen.*'raw'"),
        ({"kind": "minmax", "by": "shop", "min_count": 0}, r"min_count.*\b1\b"),
        (
            {"kind": "chain", "by": "shop", "steps": [{"kind": "minmax", "by": "day"}]},
            r"\bby\b.*'shop'.*'day'",
        ),
    ],
)
def test_invalid_specs_are_rejected(spec, pattern):
    with pytest.raises(InvalidSpec, match=pattern):
        normserve.fit(make_shops(), **spec)


@pytest.mark.parametrize("groups", [["a", "b", "c"], ["c", "b", "a"]])
def test_single_numbers_are_not_taken_for_the_first_groups_row(groups):
    with pytest.raises(InvalidSpec, match=r"pooled.*3 groups"):
        normserve.from_spec({"kind": "fill", "value": -1, "pooled": {"value": 5}, "groups": groups})


def test_data_with_and_without_groups_does_not_mix():
    with pytest.raises(InvalidGroup, match=r"batches.*groups"):
        normserve.fit([Tensor.of(np.eye(2), groups=[1, 2]), Tensor.of(np.eye(2))], kind="minmax")


def test_too_many_groups_are_rejected_across_batches():
    fitter = Fitter({"kind": "minmax"}, normserve.Limits(max_groups=5))
    fitter.add(Tensor.of(np.eye(4), groups=[1, 2, 3, 4]))
    fitter.add(Tensor.of(np.eye(4), groups=[4, 5, 6, 6]))
    with pytest.raises(LimitExceeded, match="5 groups"):
        _ = fitter.summary


def test_quantiles_have_a_lower_group_limit():
    with pytest.raises(LimitExceeded, match=r"quantiles.*50000 groups"):
        normserve.fit(np.ones((50_001, 1)), groups=np.arange(50_001), kind="robust")


def test_members_are_grouped_independently():
    frame = make_shops()
    members = [
        {"name": "x", "kind": "standardize", "by": "shop"},
        {"name": "y", "kind": "minmax"},
        {"name": "z", "kind": "maxabs"},
    ]
    price = frame[["price"]].to_numpy()
    data, groups = {"x": frame, "y": price, "z": price}, {"y": frame["shop"]}
    fitted = normserve.loads(
        normserve.dumps(
            normserve.fit(data, groups=groups, kind="multi", members=members), summary=True
        )
    )
    result = fitted.apply(data, groups=groups)
    assert_equal(result["x"][FEATURES], compute_expected(frame))
    assert_equal(result["y"], compute_expected(frame, "minmax", features=["price"]))
    assert_equal(result["z"], price / price.max())
    assert normserve.from_summary(fitted.summary) == fitted


@pytest.mark.parametrize("features", [1, 4, 11])
@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_any_width_with_missing_values_and_a_large_offset(features, kernels, monkeypatch):
    if kernels == "numpy":
        monkeypatch.setattr(compiler, "is_enabled", lambda: False)
    random = np.random.default_rng(features)
    near = random.integers(-999, 999, size=(3000, features)) / 8
    near[random.random(near.shape) < 0.1] = np.nan
    groups = [f"a long name that ends in {index}" for index in random.integers(50, size=len(near))]
    for kind in ("standardize", "minmax"):
        expected = compute_expected(
            pd.DataFrame(near), kind, np.array(groups), list(range(features))
        )
        fitted = normserve.fit(near + 1e9, groups=groups, kind=kind)
        assert_equal(fitted.apply(near + 1e9, groups=groups), expected, 1e-8)
