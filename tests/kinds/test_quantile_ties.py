"""The last bits of an earlier step do not decide a tie in a quantile step."""

import numpy as np
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    PowerTransformer,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)

import normserve
from tests.support import assert_same_bits

DISTRIBUTIONS = ["uniform", "normal"]
# Every level is tied, at both ends and in the middle. Each column is one feature.
LEVELS = np.array(
    [
        [0, 1, 2, 6, 9, 20],
        [0.1, 0.3, 1.79, 4.92, 37.3, 581.1],
        [91.3, 101.1, 102.7, 116.9, 130.3, 146.1],
    ]
).T
COUNTS = [90, 60, 30, 60, 30, 30]
TRAINING_ROWS = np.repeat(LEVELS, COUNTS, axis=0)
EARLIER_TRANSFORMERS = {
    "standard": lambda: [StandardScaler()],
    "centering": lambda: [RobustScaler(with_scaling=False)],
    "minmax": lambda: [MinMaxScaler()],
    "clipped minmax": lambda: [MinMaxScaler((-0.7, 0.9), clip=True)],
    "maxabs": lambda: [MaxAbsScaler()],
    "robust": lambda: [RobustScaler()],
    "log1p": lambda: [FunctionTransformer(np.log1p)],
    "sqrt, standard": lambda: [FunctionTransformer(np.sqrt), StandardScaler()],
    "standard, imputer, asinh": lambda: [
        StandardScaler(),
        SimpleImputer(strategy="most_frequent"),
        FunctionTransformer(np.arcsinh),
    ],
    "power": lambda: [PowerTransformer()],
    "minmax, box-cox": lambda: [MinMaxScaler((1, 9)), PowerTransformer("box-cox")],
    "unit": lambda: [Normalizer()],
    "quantile": lambda: [QuantileTransformer(n_quantiles=50, output_distribution="normal")],
    "branches": lambda: [
        ColumnTransformer(
            [("a", StandardScaler(), [2]), ("b", FunctionTransformer(np.log1p), [0])],
            remainder="passthrough",
        )
    ],
}
EARLIER_KINDS = ["log1p", "asinh,standardize", "fill,symlog,clip,robust", "power", "minmax,sqrt"]


def fit_pipeline(transformers, rows, distribution="uniform"):
    quantile = QuantileTransformer(n_quantiles=100, output_distribution=distribution)
    return make_pipeline(*transformers, quantile).fit(rows)


def run_onnx(normalizer, rows, **other_inputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    graph = normserve.dumps(normalizer, format="onnx", input_dtype=str(rows.dtype))
    return onnxruntime.InferenceSession(graph).run(None, {"raw": rows, **other_inputs})[0]


def run_torch(normalizer, rows, **other_inputs):
    torch = pytest.importorskip("torch")
    from normserve.torch import to_module

    tensors = {name: torch.from_numpy(values) for name, values in other_inputs.items()}
    return to_module(normalizer)(torch.from_numpy(rows), **tensors).numpy()


@pytest.mark.system
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("name", EARLIER_TRANSFORMERS)
def test_an_imported_pipeline_has_the_ties_of_scikit_learn(name, distribution, dtype):
    pipeline = fit_pipeline(EARLIER_TRANSFORMERS[name](), TRAINING_ROWS.astype(dtype), distribution)
    normalizer = normserve.loads(normserve.dumps(normserve.from_sklearn(pipeline)))
    levels = LEVELS.astype(dtype)
    np.testing.assert_allclose(normalizer.apply(levels), pipeline.transform(levels), atol=2e-5)


@pytest.mark.system
@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler, RobustScaler])
def test_a_pipeline_fitted_in_float32_finds_its_ties_in_float64_input(scaler):
    pipeline = fit_pipeline([scaler()], TRAINING_ROWS.astype("float32"))
    expected = pipeline.transform(LEVELS.astype("float32"))
    np.testing.assert_allclose(normserve.from_sklearn(pipeline).apply(LEVELS), expected, atol=1e-6)


@pytest.mark.system
@pytest.mark.parametrize("run_export", [run_onnx, run_torch])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("earlier_kinds", EARLIER_KINDS)
def test_an_export_has_the_ties_of_the_library(earlier_kinds, distribution, run_export):
    normalizer = normserve.fit(
        TRAINING_ROWS, kind=f"{earlier_kinds},quantile", distribution=distribution
    )
    expected = normserve.fit(TRAINING_ROWS, kind="quantile", distribution=distribution).apply(
        LEVELS
    )
    np.testing.assert_allclose(normalizer.apply(LEVELS), expected, atol=1e-9)
    np.testing.assert_allclose(run_export(normalizer, LEVELS), expected, atol=1e-9)


@pytest.mark.system
@pytest.mark.parametrize("run_export", [run_onnx, run_torch])
@pytest.mark.parametrize("earlier_kinds", EARLIER_KINDS)
def test_ties_are_per_group(earlier_kinds, run_export):
    factors = [1.0, 1.3, 7.0]
    rows = np.concatenate([TRAINING_ROWS * factor for factor in factors])
    groups = np.repeat(np.arange(3), len(TRAINING_ROWS))
    normalizer = normserve.fit(rows, kind=f"{earlier_kinds},quantile", groups=groups)
    expected = normserve.fit(rows, kind="quantile", groups=groups).apply(rows, groups=groups)
    np.testing.assert_allclose(normalizer.apply(rows, groups=groups), expected, atol=1e-9)
    np.testing.assert_allclose(run_export(normalizer, rows, groups=groups), expected, atol=1e-9)


@pytest.mark.parametrize("feature_axis", [None, -1])
def test_a_quantile_step_over_all_features_has_its_ties(feature_axis):
    steps = [{"kind": "power"}, {"kind": "quantile", "feature_axis": None}]
    normalizer = normserve.fit(TRAINING_ROWS, kind="chain", steps=steps, feature_axis=feature_axis)
    np.testing.assert_allclose(run_onnx(normalizer, LEVELS), normalizer.apply(LEVELS), atol=1e-9)


@pytest.mark.parametrize("kind", ["standardize", "minmax", "robust", "maxabs", "log1p", "power"])
@pytest.mark.parametrize("levels", [[0, 1, 2, 4], [0.1, 0.4, 0.4, 0.7]])
def test_a_value_close_to_a_tie_is_not_tied(kind, levels):
    rows = np.repeat(levels, 50)[:, None].astype(float)
    neighbors = np.array([[levels[0] + 1e-11], [levels[1] - 1e-11], [levels[2] + 1e-11]])
    actual = normserve.fit(rows, kind=f"{kind},quantile").apply(neighbors)
    expected = normserve.fit(rows, kind="quantile").apply(neighbors)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.system
@pytest.mark.parametrize(
    "levels",
    [
        np.float32([1e7, 1e7 + 1, 1e7 + 2, 1e7 + 5]),
        np.float32([1, 1.00001, 1.00002, 3]),
        np.float64([1.7e15, 1.7e15 + 1, 1.7e15 + 2, 1.7e15 + 5]),
    ],
)
def test_adjacent_tied_values_stay_distinct(levels):
    pipeline = fit_pipeline([StandardScaler()], np.repeat(levels, [50, 30, 40, 20])[:, None])
    actual = normserve.from_sklearn(pipeline).apply(levels[:, None])
    np.testing.assert_allclose(actual, pipeline.transform(levels[:, None]), atol=1e-6)


@pytest.mark.system
def test_large_integers_that_are_only_centered_are_not_taken_for_float32():
    levels = 1.7e9 + np.array([[0], [40001], [90003]])
    pipeline = fit_pipeline([RobustScaler(with_scaling=False)], np.repeat(levels, 50, axis=0))
    actual = normserve.from_sklearn(pipeline).apply(levels + 1)
    np.testing.assert_allclose(actual, pipeline.transform(levels + 1), atol=1e-9)


@pytest.mark.system
def test_the_kernels_equal_the_numpy_backend(monkeypatch):
    pipeline = fit_pipeline([PowerTransformer()], TRAINING_ROWS.astype("float32"), "normal")
    offsets = np.random.default_rng(0).normal(0, 1e-6, TRAINING_ROWS.shape)
    rows = np.concatenate([TRAINING_ROWS * (1 + offsets), np.full((1, 3), np.nan)])
    compiled_result = normserve.from_sklearn(pipeline).apply(rows)
    monkeypatch.setenv("NORMSERVE_KERNELS", "numpy")
    assert_same_bits(normserve.from_sklearn(pipeline).apply(rows), compiled_result)


@pytest.mark.system
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("kind", ["quantile", "fill,quantile", "log1p,standardize,quantile"])
@pytest.mark.parametrize(("fit_dtype", "dtype"), [("float64", "float32"), ("float32", "float64")])
def test_a_tie_matches_in_the_other_precision(fit_dtype, dtype, kind, distribution):
    rows = TRAINING_ROWS.astype(fit_dtype)
    normalizer = normserve.fit(rows, kind=kind, distribution=distribution)
    expected = normalizer.apply(LEVELS.astype(fit_dtype))
    levels = LEVELS.astype(dtype)
    np.testing.assert_allclose(normalizer.apply(levels), expected, atol=1e-6)
    np.testing.assert_allclose(run_onnx(normalizer, levels), expected, atol=1e-6)
    np.testing.assert_allclose(run_torch(normalizer, levels), expected, atol=1e-6)
    grouped = normserve.fit(rows, kind=kind, distribution=distribution, group="a")
    np.testing.assert_allclose(grouped.apply(levels, group="a"), expected, atol=1e-6)


@pytest.mark.system
def test_an_import_tells_the_precisions_apart_as_scikit_learn_does():
    pipeline, levels = fit_pipeline([], TRAINING_ROWS), LEVELS.astype("float32")
    actual = normserve.from_sklearn(pipeline).apply(levels)
    np.testing.assert_allclose(actual, pipeline.transform(levels), atol=1e-6)
