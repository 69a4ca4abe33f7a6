"""Recipes that are fitted in one pass, against scikit-learn, which takes a pass for each step."""

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing as sk
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import normserve
from normserve import Tensor
from normserve.errors import FeatureMismatch, InvalidData, InvalidSpec
from normserve.fitting.splitting import split_batch
from normserve.stats import quantiles
from tests.kinds.references import LinearQuantileTransformer
from tests.support import assert_close

NAMES = list("abcdef")
FILL, MEDIAN = {"kind": "fill"}, {"kind": "fill", "strategy": "median"}
LOG1P, STANDARDIZE = {"kind": "log1p"}, {"kind": "standardize"}


class Winsorizer(sk.MinMaxScaler):
    def fit(self, x, y=None):
        self.bounds_ = np.nanquantile(x, [0.1, 0.8], axis=0)
        return self

    def transform(self, x):
        return np.clip(x, *self.bounds_)


# These accept any value.
STEPS = [
    (FILL, SimpleImputer),
    (MEDIAN, lambda: SimpleImputer(strategy="median")),
    ({"kind": "fill", "value": 0.5}, lambda: SimpleImputer(strategy="constant", fill_value=0.5)),
    (STANDARDIZE, sk.StandardScaler),
    ({"kind": "minmax", "range": [-1, 2]}, lambda: sk.MinMaxScaler((-1, 2))),
    ({"kind": "maxabs"}, sk.MaxAbsScaler),
    ({"kind": "robust"}, sk.RobustScaler),
    ({"kind": "clip", "quantiles": [0.1, 0.8]}, Winsorizer),
    ({"kind": "clip", "high": 9}, lambda: sk.FunctionTransformer(lambda x: np.minimum(x, 9))),
    ({"kind": "asinh"}, lambda: sk.FunctionTransformer(np.arcsinh)),
    (
        {"kind": "symlog"},
        lambda: sk.FunctionTransformer(lambda x: np.sign(x) * np.log1p(np.abs(x))),
    ),
    (
        {"kind": "affine", "gain": -2, "feature_axis": None},
        lambda: sk.FunctionTransformer(lambda x: -2 * x),
    ),
]


def make_chain(*steps, **options):
    return {"kind": "chain", "steps": list(steps), **options}


def make_skewed_data(rows=300, width=6, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(1, 1, (rows, width))
    x[:, 1:][rng.random((rows, width - 1)) < 0.15] = np.nan
    return x


def make_ordered_transformer(branches, width):
    """Return a ColumnTransformer of `branches` that keeps the input's column order."""
    listed = [column for _, _, columns in branches for column in columns]
    inverse_order = np.argsort([*listed, *(c for c in range(width) if c not in listed)])
    transformer = ColumnTransformer(branches, remainder="passthrough")
    return make_pipeline(transformer, sk.FunctionTransformer(lambda x: x[:, inverse_order]))


def make_random_recipe(rng, names, by_name, depth=0):
    """Return a random spec for the columns `names`, and the equivalent estimator."""
    choice = rng.integers(0 if depth < 3 else 2, 4 if depth else 2)
    if choice == 0:
        parts = [
            make_random_recipe(rng, names, by_name, depth + 1) for _ in range(rng.integers(2, 5))
        ]
        return make_chain(*(spec for spec, _ in parts)), make_pipeline(*(step for _, step in parts))
    if choice > 1 or (depth and len(names) < 2):
        spec, make = STEPS[rng.integers(len(STEPS))]
        return spec, make()
    *groups, rest = np.array_split(rng.permutation(len(names)), min(3, len(names)))
    spec, branches = {"kind": "per_column", "branches": []}, []
    for group in [*groups, np.sort(rest)][: len(groups) + rng.integers(2)]:
        group_names = [names[index] for index in group]
        part, estimator = make_random_recipe(rng, group_names, by_name, depth + 1)
        if len(branches) == len(groups):
            spec["rest"] = part
        else:
            spec["branches"].append({"columns": group_names if by_name else group.tolist()} | part)
        branches.append((str(len(branches)), estimator, group.tolist()))
    return spec, make_ordered_transformer(branches, len(names))


@pytest.mark.system
@pytest.mark.parametrize("seed", range(40))
def test_random_recipes_in_random_splits_match_scikit_learn(seed):
    rng, by_name = np.random.default_rng(seed), seed % 2
    spec, reference = make_random_recipe(rng, NAMES, by_name)
    x, new_data = make_skewed_data(seed=seed), make_skewed_data(20, seed=seed + 1000)
    expected = reference.fit(x).transform(new_data)
    convert = (lambda rows: pd.DataFrame(rows, columns=NAMES)) if by_name else np.asarray
    first, *others = (
        normserve.loads_summary(normserve.dumps_summary(normserve.summarize(convert(part), **spec)))
        for part in np.split(x, np.sort(rng.integers(0, len(x), 3)))
    )
    for other in others:
        first = other.merge(first)
    normalizer = normserve.loads(normserve.dumps(normserve.from_summary(first)))
    assert_close(normalizer.apply(convert(new_data)), expected, 1e-9)
    narrow = new_data.astype(np.float32)
    assert_close(normalizer.apply(convert(narrow)), reference.transform(narrow.astype(np.float64)))


@pytest.mark.parametrize(
    ("spec", "last", "tolerance"),
    [
        ({"kind": "quantile", "n_quantiles": 40}, LinearQuantileTransformer(n_quantiles=40), 1e-9),
        ({"kind": "power"}, sk.PowerTransformer(), 1e-6),
    ],
)
def test_kinds_that_need_quantiles_follow_a_fill(spec, last, tolerance):
    x, new_data = make_skewed_data(), np.nan_to_num(make_skewed_data(seed=1), nan=2.0)
    reference = make_pipeline(SimpleImputer(), sk.FunctionTransformer(np.sqrt), last).fit(x)
    normalizer = normserve.fit(x, **make_chain(FILL, {"kind": "sqrt"}, spec))
    assert_close(normalizer.apply(new_data), reference.transform(new_data), tolerance)


@pytest.mark.parametrize("kind", ["fill,log1p,standardize", "standardize,fill,minmax"])
def test_a_mean_fill_and_affine_steps_need_no_quantiles(kind):
    normalizer = normserve.fit(make_skewed_data(), kind=kind)
    assert (normalizer.quantiles_exact, normalizer.summary.nbytes) == (None, 0)


def test_moments_are_exact_after_a_median_from_a_sketch(monkeypatch):
    monkeypatch.setattr(quantiles, "MAX_EXACT_VALUES", 0)
    x = make_skewed_data(30_000, 2)
    normalizer = normserve.fit(np.array_split(x, 3), **make_chain(MEDIAN, LOG1P, STANDARDIZE))
    assert normalizer.quantiles_exact is False
    assert_close(normalizer.spec["steps"][0]["value"], np.nanmedian(x, axis=0), 0.02)
    assert_close(
        [normalizer.apply(x).mean(axis=0), normalizer.apply(x).std(axis=0)], [[0, 0], [1, 1]], 1e-12
    )
    estimated = normserve.fit(x, kind="clip,log,standardize")
    assert estimated.quantiles_exact is False
    assert_close(np.nanstd(estimated.apply(x), axis=0), [1, 1], 0.01)


def test_large_batches_of_any_layout_are_summarized_in_chunks():
    x = make_skewed_data(400_000).astype(np.float32)
    wide = x.astype(np.float64)
    logs = np.log1p(np.where(np.isnan(x), np.nanmean(wide, axis=0), wide))
    for data in (x, np.asfortranarray(x)):
        last = normserve.fit(data, kind="fill,log1p,standardize").spec["steps"][2]
        assert_close([last["mean"], last["std"]], [logs.mean(axis=0), logs.std(axis=0)], 1e-11)


def test_a_unit_step_runs_before_the_summary_but_not_after_a_fit():
    x = np.nan_to_num(make_skewed_data(), nan=1.0)
    expected = make_pipeline(sk.Normalizer(), sk.StandardScaler(), sk.Normalizer()).fit_transform(x)
    assert_close(
        normserve.fit([x[:9], x[9:]], kind="unit,standardize,unit").apply(x), expected, 1e-9
    )
    with pytest.raises(InvalidSpec, match=r"step 3 \(minmax\).*step 2 \(unit\)"):
        normserve.fit(x, kind="fill,unit,minmax")


def test_columns_can_share_one_statistic():
    x = make_skewed_data()
    shared = make_chain(FILL, {"kind": "robust", "feature_axis": None}, columns=[1, 2])
    actual = normserve.fit(x, kind="per_column", branches=[shared]).apply(x)
    filled = SimpleImputer().fit_transform(x[:, 1:3])
    assert_close(actual[:, 1:3].ravel(), sk.robust_scale(filled.ravel()), 1e-9)
    np.testing.assert_array_equal(actual[:, 3:], x[:, 3:])


def test_masked_elements_do_not_count_as_missing():
    x = make_skewed_data()
    valid_mask = np.arange(len(x)) % 3 > 0
    corrupted = np.where(valid_mask[:, None], x, -5.0)
    spec = make_chain(MEDIAN, LOG1P, STANDARDIZE)
    for mask in (valid_mask, np.broadcast_to(valid_mask[:, None], x.shape)):
        normalizer = normserve.fit(corrupted, mask=mask, **spec)
        assert_close(normalizer.apply(x), normserve.fit(x[valid_mask], **spec).apply(x), 1e-12)


def test_only_the_branches_columns_are_fitted_without_rest():
    frame = pd.DataFrame(make_skewed_data(), columns=NAMES).assign(
        id=2**60 + 1, city="Oslo", f=np.inf
    )
    normalizer = normserve.fit(
        frame, kind="per_column", branches=[{"columns": ["c", "a"], **STANDARDIZE}]
    )
    assert (normalizer.columns, normalizer.warnings) == (("a", "c"), ())
    pd.testing.assert_frame_equal(
        normalizer.apply(frame).drop(columns=["a", "c"]), frame.drop(columns=["a", "c"])
    )
    with pytest.raises(FeatureMismatch, match="'city'"):
        normserve.fit(frame, kind="per_column", branches=[{"columns": [0], **STANDARDIZE}])


def test_batches_match_by_name_unless_a_step_is_positional():
    frame = pd.DataFrame(make_skewed_data(), columns=NAMES)
    parts = [frame[:100], frame[100:][NAMES[::-1]]]
    spec = {
        "kind": "per_column",
        "branches": [{"columns": ["e"], **MEDIAN}],
        "rest": make_chain(FILL, LOG1P, STANDARDIZE),
    }
    assert_close(
        normserve.fit(parts, **spec).apply(frame), normserve.fit(frame, **spec).apply(frame), 1e-12
    )
    spec = make_chain({"kind": "fill", "value": [1, 2, 3, 4, 5, 6]}, STANDARDIZE)
    with pytest.raises(FeatureMismatch, match=r"position.*columns="):
        normserve.fit(parts, **spec)
    assert normserve.fit(parts, **spec, columns=NAMES).columns == tuple(NAMES)


def test_an_empty_column_needs_an_explicit_fill_value():
    x = np.array([[1.0, np.nan], [3.0, np.nan]])
    normalizer = normserve.fit(x, kind="fill,standardize", value=7, columns=["a", "b"])
    assert normserve.loads(normserve.dumps(normalizer)).apply(x).tolist() == [[-1, 0], [1, 0]]
    assert normalizer.warnings[0].startswith("In step 2 (standardize): Constant")
    with pytest.raises(InvalidData, match=r"step 1 \(fill\).*feature 1 \('b'\)"):
        normserve.fit(x, kind="fill,standardize", columns=["a", "b"])


@pytest.mark.parametrize(
    ("kind", "step"),
    [("fill,log,standardize", 2), ("fill,log", 2), ("maxabs,log,minmax", 2), ("log,fill", 1)],
)
def test_a_value_outside_a_domain_stops_the_fit(kind, step):
    with pytest.raises(InvalidData, match=rf"step {step} \(log\), feature 1 \('b'\).*log"):
        normserve.fit([[1.0, 2.0], [3.0, -2.0]], kind=kind, columns=["a", "b"])


@pytest.mark.parametrize("kind", ["log", "log1p", "sqrt", "logit"])
def test_a_lone_function_checks_its_domain_in_a_fit(kind):
    frame = pd.DataFrame({"a": [0.5, np.nan], "city": "Oslo", "b": [0.5, -2.0]})
    with pytest.raises(InvalidData, match=rf"feature 1 \('b'\).*{kind}"):
        normserve.fit(frame, kind=kind)
    assert normserve.fit(frame, kind=kind, select=["a"]).columns == ("a",)
    assert normserve.fit([[0.5, 0.5], [-2.0, 0.5]], kind=kind, mask=[1, 0]).kind == kind


def test_all_of_a_large_batch_is_sent_to_a_function():
    x = np.ones((2**19, 3))
    assert sum(len(part.data) for part in split_batch(Tensor(x), {"kind": "log"})) == len(x)


def test_a_filled_column_that_affects_other_columns_is_not_dropped():
    x = make_skewed_data()[:, :2]
    frame = pd.DataFrame(x, columns=["a", "b"]).assign(note=np.nan)
    parts = [frame[:9].assign(note=None), frame[9:].assign(note="text")]
    fill = {"kind": "fill", "value": 3}
    spec = make_chain(fill, {"kind": "unit"}, STANDARDIZE)
    pooled = make_chain(fill, STANDARDIZE) | {"feature_axis": None}
    for data, case_spec in ((frame, spec), (parts, spec), (parts, pooled)):
        with pytest.raises(FeatureMismatch, match=r"'note'.*select"):
            normserve.fit(data, **case_spec)
    with pytest.raises(FeatureMismatch, match=r"'note'.*select"):
        normserve.summarize(parts[1], **spec).merge(normserve.summarize(parts[0], **spec))
    stored = normserve.loads_summary(normserve.dumps_summary(normserve.summarize(frame, **spec)))
    with pytest.raises(FeatureMismatch, match=r"'note'.*select"):
        normserve.from_summary(stored)
    expected = sk.scale(sk.normalize(np.where(np.isnan(x), 3, x)))
    assert_close(normserve.fit(parts, **spec, select=["a", "b"]).apply(x), expected, 1e-9)
    full = frame.dropna(subset=["a", "b"])
    actual = normserve.fit(full, kind="unit,standardize").apply(full)[["a", "b"]]
    assert_close(actual, sk.scale(sk.normalize(full[["a", "b"]])), 1e-9)
