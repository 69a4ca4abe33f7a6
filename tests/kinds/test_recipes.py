"""Recipes with explicit parameters: their results, their columns and their errors."""

import dask.array
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray
from scipy import special

import normserve
from normserve.drift.baseline import build_baseline
from normserve.drift.comparison import compare_normalizers
from normserve.engine.form import AffineForm, prepare
from normserve.errors import (
    FeatureMismatch,
    InvalidData,
    InvalidSpec,
    LimitExceeded,
    NotExportable,
    NotRevertible,
)
from normserve.interop.base import get_exportable_affine
from normserve.sklearn import NormalizerTransformer
from tests.kinds.test_recipe_fits import (
    FILL,
    LOG1P,
    NAMES,
    STANDARDIZE,
    make_chain,
    make_skewed_data,
)
from tests.strategies import use_numpy_backend
from tests.support import assert_close, assert_same_bits, import_onnxruntime

NAN = float("nan")
SIZES = np.array([1e-30, 1e-9, 1e-3, 0.3, 0.5, 0.5 + 2**-20, 1 - 2**-20])
WIDE = np.concatenate([SIZES, 1 / SIZES])
FUNCTIONS = {
    "log": (np.log, WIDE),
    "log1p": (np.log1p, np.r_[WIDE, 0, -SIZES]),
    "sqrt": (np.sqrt, np.r_[WIDE, 0]),
    "asinh": (np.arcsinh, np.r_[WIDE, 0, -WIDE]),
    "logit": (special.logit, SIZES),
    "symlog": (lambda x: np.sign(x) * np.log1p(np.abs(x)), np.r_[WIDE, 0, -WIDE]),
}
# It drops "id", and gives sqrt(debt) before (age - 40) / 10.
MODEL = {
    "kind": "per_column",
    "order": "branches",
    "branches": [
        make_chain({"kind": "fill", "value": 16}, {"kind": "sqrt"}, columns=[2]),
        {"columns": [1], "kind": "standardize", "mean": [40], "std": [10]},
    ],
}
INPUTS, ROWS = ["id", "age", "debt"], np.array([[7, 50, NAN], [8, 20, 9]])


def run_onnx(normalizer, x, direction="apply"):
    model = normserve.dumps(
        normalizer, format="onnx", direction=direction, input_dtype=x.dtype.name
    )
    session = import_onnxruntime().InferenceSession(model)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


@pytest.mark.parametrize("kind", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-9)])
def test_functions_and_inverses_in_the_library_and_in_onnx(kind, dtype, tolerance):
    (function, values), normalizer = FUNCTIONS[kind], normserve.from_spec({"kind": kind})
    x = np.r_[values, NAN].astype(dtype)[None]
    expected = function(x.astype(np.float64))
    for y in (normalizer.apply(x), run_onnx(normalizer, x)):
        np.testing.assert_allclose(y, expected, rtol=tolerance)
    for reverted in (normalizer.revert(expected), run_onnx(normalizer, expected, "revert")):
        np.testing.assert_allclose(reverted, x, rtol=1e-9)


@pytest.mark.parametrize(
    ("kind", "value"), [("log", 0), ("log1p", -1), ("sqrt", -1e-30), ("logit", 0), ("logit", 1)]
)
def test_a_value_outside_the_domain_is_named_unless_it_is_masked(kind, value):
    x = np.full((20_000, 4), 0.5)
    x[-1, 3], x[::3, 1] = value, NAN
    branches = [make_chain({"kind": "identity"}, {"kind": kind}, columns=["d", "b"])]
    normalizer = normserve.from_spec(
        {"kind": "per_column", "columns": NAMES[:4], "branches": branches}
    )
    for data in (x, np.asfortranarray(x), x[-1]):
        with pytest.raises(InvalidData, match=rf"branch 1, step 2 \({kind}\), feature 3 \('d'\)"):
            normalizer.apply(data)
        with pytest.raises(InvalidData, match=rf"feature 3.*{kind}"):
            normserve.from_spec({"kind": kind}).apply(data)
    assert normalizer.apply(x, mask=x != value)[-1, 3] == 0
    assert np.isnan(run_onnx(normalizer, x[-1:])).tolist() == [[False, False, False, True]]


@pytest.mark.parametrize("inputs", [INPUTS, 3])
def test_an_array_gets_the_models_order_and_width(inputs):
    normalizer, expected = normserve.from_spec(MODEL | {"inputs": inputs}), [[4, 1], [3, -2]]
    reverted = [[NAN, 50, 16], [NAN, 20, 9]]
    lazy = normalizer.apply(dask.array.from_array(ROWS, chunks=1))
    for y in (
        normalizer.apply(ROWS),
        normalizer.apply(ROWS, out=np.empty((2, 2)).T),
        run_onnx(normalizer, ROWS),
        lazy,
    ):
        assert_close(y, expected, 0)
    assert (lazy.shape, normalizer.apply(ROWS[1], dtype="int8").tolist()) == ((2, 2), [3, -2])
    for x in (
        normalizer.revert(np.array(expected, float)),
        run_onnx(normalizer, np.array(expected, float), "revert"),
    ):
        assert_close(x, reverted, 0)
    with pytest.raises(FeatureMismatch, match="3 features"):
        normalizer.apply(ROWS[:, 1:])


@pytest.mark.parametrize("inputs", [INPUTS, 3])
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: pd.DataFrame(x, columns=INPUTS),
        lambda x: pl.DataFrame(x, schema=INPUTS, nan_to_null=True),
        pd.DataFrame,
    ],
)
def test_a_frame_starts_with_the_models_columns(inputs, convert):
    normalizer = normserve.from_spec(MODEL | {"inputs": inputs})
    assert_close(normalizer.apply(convert(ROWS)).to_numpy(), [[4, 1, 7], [3, -2, 8]], 0)
    reverted = normalizer.revert(normalizer.apply(convert(ROWS)))[list(convert(ROWS).columns)]
    assert_close(reverted.to_numpy(), [[7, 50, 16], [8, 20, 9]], 0)


@pytest.mark.parametrize("inputs", [INPUTS, 3])
def test_a_data_array_keeps_the_input_order(inputs):
    normalizer = normserve.from_spec(MODEL | {"inputs": inputs})
    assert_close(result := normalizer.apply(xarray.DataArray(ROWS)), [[7, 1, 4], [8, -2, 3]], 0)
    assert_close(normalizer.revert(result), [[7, 50, 16], [8, 20, 9]], 0)


def test_named_columns_in_any_order_and_subset():
    normalizer = normserve.from_spec(MODEL | {"inputs": INPUTS})
    assert (normalizer.output_columns, normalizer.input_columns) == (("debt", "age"), tuple(INPUTS))
    assert normalizer.apply([[50, 7, 4]], columns=["age", "id", "debt"]).tolist() == [[2, 1]]
    assert normalizer.apply(
        [[7, 50]], columns=["x", "age"], subset=True, extra="keep"
    ).tolist() == [[1, 7]]
    assert normalizer.revert([[1, 3]], columns=["age", "debt"]).tolist() == [[50, 9]]
    record = {"debt": None, "id": "007", "age": None}
    assert list(normalizer.apply(record).items()) == [("debt", 4), ("age", None), ("id", "007")]
    with pytest.raises(FeatureMismatch, match="'debt'"):
        normalizer.apply([[50]], columns=["age"])


def test_a_column_that_is_dropped_after_unit_still_counts():
    keep = {"kind": "per_column", "order": "branches"}
    keep["branches"] = [{"columns": ["b"], "kind": "identity"}]
    normalizer = normserve.from_spec(make_chain({"kind": "unit"}, keep, inputs=["a", "b"]))
    x = np.array([[3.0, 4.0]])
    assert_close([normalizer.apply(x), run_onnx(normalizer, x)], [[[0.8]]] * 2, 1e-15)
    assert normalizer.apply({"a": 3, "b": 4}) == {"a": 3, "b": 0.8}
    with pytest.raises(FeatureMismatch, match=r"step 1 \(unit\)"):
        normalizer.apply({"b": 4}, subset=True)
    with pytest.raises(NotRevertible, match=r"step 1 \(unit\)"):
        normalizer.revert([[0.8]])


def test_masked_and_passthrough_elements_are_not_filled_into_a_sample():
    normalizer = normserve.from_spec(
        make_chain({"kind": "fill", "value": 4}, {"kind": "unit"}, columns=NAMES[:3])
    )
    y = normalizer.apply([[3, NAN, 9, 5]], columns=NAMES[:4], mask=[[1, 1, 0, 1]], extra="keep")
    assert_close(y, [[0.6, 0.8, 0, 5]], 1e-15)


def test_an_id_outside_the_branches_stays_exact_or_is_rejected():
    normalizer = normserve.from_spec(
        {"kind": "per_column", "branches": [{"columns": [0], "kind": "sqrt"}]}
    )
    x = np.array([[9, 2**60 + 1]])
    assert normalizer.apply(x, dtype="int64").tolist() == [[3, 2**60 + 1]]
    with pytest.raises(InvalidData, match="float32"):
        normalizer.apply(x)


def test_affine_branches_are_one_step_that_other_formats_take_only_in_order():
    branches = [
        {"columns": [index], "kind": kind} for index, kind in enumerate(["minmax", "robust"])
    ]
    normalizer = normserve.fit(
        make_skewed_data(), kind="per_column", branches=branches, rest=STANDARDIZE
    )
    assert [
        type(form) for form in normalizer.build_forms("apply") + normalizer.build_forms("revert")
    ] == [AffineForm] * 2
    assert get_exportable_affine(normalizer, "A format").feature_shape == (6,)
    moved = normalizer.spec | {"order": "branches", "branches": normalizer.spec["branches"][::-1]}
    with pytest.raises(NotExportable):
        get_exportable_affine(normserve.from_spec(moved), "A format")


@pytest.mark.parametrize(
    ("steps", "work_dtype"),
    [
        (
            [{"kind": "fill", "value": 3.3}, LOG1P, STANDARDIZE | {"mean": [2], "std": [1]}],
            "float32",
        ),
        ([LOG1P, STANDARDIZE | {"mean": [11.5], "std": [1e-3]}], "float64"),
        ([{"kind": "fill", "value": -0.9999999}, LOG1P], "float64"),
        ([{"kind": "fill", "value": 1e-60}, {"kind": "log"}], "float64"),
        ([{"kind": "affine", "center": [99_999.9]}, {"kind": "asinh"}], "float64"),
    ],
)
def test_float32_is_used_only_where_it_keeps_the_tolerance(steps, work_dtype):
    normalizer, narrow = normserve.from_spec(make_chain(*steps)), np.dtype("float32")
    x = np.r_[np.linspace(98_000, 100_001, 999), 0.01, NAN].astype(narrow)[:, None]
    assert prepare(normalizer.build_forms("apply"), narrow, narrow)[0] == work_dtype
    assert_close(normalizer.apply(x), normalizer.apply(x.astype(np.float64)))


@pytest.mark.parametrize("shape", [(1, 3), (700, 3), (9, 3, 5), (4, 3, 40), (2, 3, 40_000)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_kernels_give_the_bits_of_numpy(shape, dtype):
    x = np.random.default_rng(0).lognormal(size=shape).astype(dtype)
    x.ravel()[::7] = NAN
    bounds = {"kind": "clip", "low": [0.1, None, 0.5], "high": 1.5}
    scaler = {"kind": "minmax", "min": [0, 0.1, 0.2], "max": [1, 2, 3]}
    spec = make_chain(LOG1P, {"kind": "fill", "value": [1, 2, 0.3]}, bounds, scaler, feature_axis=1)
    with use_numpy_backend():
        expected = normserve.from_spec(spec).apply(x)
    normalizer, in_place = normserve.from_spec(spec), x.copy()
    columns_first = np.asfortranarray(x)
    normalizer.apply(in_place, out=in_place)
    for actual in (
        normalizer.apply(x),
        in_place,
        normalizer.apply(columns_first, out=np.empty_like(columns_first)),
    ):
        assert_same_bits(actual, expected)


def make_nested_chain(depth):
    return make_chain(make_nested_chain(depth - 1)) if depth else LOG1P


def make_per_column(*branches, **options):
    return {"kind": "per_column", "branches": list(branches), **options}


A = {"columns": ["a"], "kind": "log"}


@pytest.mark.parametrize(
    ("spec", "error", "pattern"),
    [
        (make_per_column(A, A), InvalidSpec, "'a'.*branch 1.*branch 2"),
        (
            make_per_column(A, columns=["b"]),
            InvalidSpec,
            r"branch 1 \(log\).*'a'",
        ),
        (make_per_column(A | {"columns": [5]}, inputs=2), InvalidSpec, "branch 1.*column 5"),
        (make_per_column(A | {"columns": ["a", 1]}), InvalidSpec, "branch 1.*columns"),
        (make_per_column(LOG1P), InvalidSpec, "branch 1.*columns"),
        (make_per_column(A, rest=LOG1P), InvalidSpec, "columns"),
        (make_chain(), InvalidSpec, "steps"),
        (make_chain(LOG1P, FILL), InvalidSpec, r"step 2 \(fill\).*value"),
        (make_chain({"kind": "image"}), InvalidSpec, "step 1.*image"),
        (make_chain(LOG1P | {"dtype": "int8"}), InvalidSpec, "step 1.*dtype"),
        ({"kind": "log,lgo"}, InvalidSpec, "'lgo'"),
        ({"kind": "fill,log", "stratgy": "mean"}, InvalidSpec, "'stratgy'.*strategy"),
        ({"kind": "clip,robust", "quantiles": [0, 1]}, InvalidSpec, "quantiles.*kind=chain"),
        (
            make_chain(FILL | {"value": [1]}, FILL | {"value": [1, 2]}),
            InvalidSpec,
            r"step 2.*\b2 features",
        ),
        ({"kind": "clip", "low": [0, 2], "high": 1}, InvalidSpec, "high.*low.*feature 1"),
        ({"kind": "fill", "value": [NAN]}, InvalidSpec, "value.*finite"),
        (make_nested_chain(9), LimitExceeded, r"\b8\b"),
        (make_chain(*[LOG1P] * 33), LimitExceeded, r"32 steps.*step 33 \(log1p\)"),
        (make_chain(*[LOG1P] * 1025), LimitExceeded, "1024 steps"),
        (make_chain(LOG1P, inputs=2**40), LimitExceeded, str(2**40)),
    ],
)
def test_invalid_specs(spec, error, pattern):
    with pytest.raises(error, match=pattern):
        normserve.from_spec(spec)


def test_the_deepest_recipe_is_stored_and_fitted_inside_a_multi():
    x = make_skewed_data()
    members = [
        {"name": "x"} | make_chain(FILL, make_nested_chain(7), STANDARDIZE),
        {"name": "y", "kind": "log"},
    ]
    normalizer = normserve.loads(
        normserve.dumps(normserve.fit({"x": x}, kind="multi", members=members))
    )
    summary = normserve.loads_summary(normserve.dumps_summary(normalizer.summary))
    expected = normserve.fit(x, kind="fill,log1p,standardize").apply(x)
    assert_close(
        normserve.from_summary(summary.merge(summary)).apply(x, member="x"), expected, 1e-12
    )


def test_dask_xarray_and_the_transformer_fit_the_same():
    x, kind = make_skewed_data(), "fill,log1p,robust"
    expected = normserve.fit(x, kind=kind).apply(x)
    assert_close(
        normserve.fit(dask.array.from_array(x, (70, 2)), kind=kind).apply(x), expected, 1e-12
    )
    labelled = xarray.DataArray(x, dims=["time", "band"])
    assert_close(
        normserve.fit(labelled, kind=kind, feature_axis="band").apply(labelled.T).T, expected, 1e-12
    )
    frame = pd.DataFrame(x, columns=NAMES)
    transformer = NormalizerTransformer(kind).fit(frame[:50]).partial_fit(frame[50:])
    assert_close(transformer.transform(frame), expected, 1e-12)


def test_diff_names_the_step_and_the_feature():
    def fit_recipe(x, strategy):
        logged = make_chain(FILL | {"strategy": strategy}, LOG1P, STANDARDIZE, columns=["b"])
        return normserve.fit(x, **make_per_column(logged, rest={"kind": "minmax"}, columns=NAMES))

    comparison = compare_normalizers(
        fit_recipe(make_skewed_data(), "mean"), fit_recipe(make_skewed_data(), "median")
    )
    assert [option["option"] for option in comparison.options] == ["branch 1, step 1 (fill)"]
    [feature] = comparison.features
    assert (feature["name"], feature["effect"] > 0) == ("b", True)
    assert list(feature["after"]) == ["fill value", "standardize mean", "standardize std"]


def test_drift_knows_the_raw_input():
    x = make_skewed_data()
    normalizer = normserve.fit(x, kind="fill,log1p,standardize")
    known = build_baseline(normalizer, "")
    assert_close([known.mean, known.missing], [np.nanmean(x, 0), np.isnan(x).mean(0)], 1e-12)
    assert_close(known.normalized, [np.zeros(6), np.ones(6)], 1e-12)
    from_parameters, logs = (
        build_baseline(normserve.from_spec(normalizer.spec), ""),
        normalizer.spec["steps"][2],
    )
    assert_close(
        from_parameters.high, np.expm1(np.add(logs["mean"], np.multiply(2, logs["std"]))), 1e-12
    )
    assert np.isnan(from_parameters.mean).all()


def test_transform_without_options_applies_as_in_scikit_learn():
    root = normserve.from_spec({"kind": "sqrt"})
    assert root.transform([[4.0]]).tolist() == [[2.0]]
    with pytest.raises(InvalidData, match=r"-4\.0.*asinh"):
        root.transform([[-4.0]])
