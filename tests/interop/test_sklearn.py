import io
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing as sk
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import normserve
from normserve.errors import InvalidSpec, UnsupportedFormat
from normserve.sklearn import NormalizerTransformer
from tests.interop.test_onnx import assert_agrees
from tests.support import assert_close, assert_problem, assert_same_bits

WINE, CLASSES = load_wine(return_X_y=True, as_frame=True)
RNG = np.random.default_rng(0)
# A regular feature, a constant, and two that scikit-learn's absolute thresholds treat as constant.
AWKWARD = np.abs(RNG.normal([3, 5, 0, 0], [1, 0, 1e-16, 1e-8], (200, 4)))
SCALERS = [
    sk.StandardScaler(),
    sk.StandardScaler(with_mean=False),
    sk.StandardScaler(with_mean=False, with_std=False),
    sk.MinMaxScaler(),
    sk.MinMaxScaler((-2, 3), clip=True),
    sk.MaxAbsScaler(),
    sk.MaxAbsScaler(clip=True),
    sk.RobustScaler(),
    sk.RobustScaler(quantile_range=(10, 90), unit_variance=True),
    sk.RobustScaler(with_centering=False, with_scaling=False),
    sk.QuantileTransformer(n_quantiles=50),
    sk.QuantileTransformer(n_quantiles=50, output_distribution="normal"),
    sk.PowerTransformer(),
    sk.PowerTransformer("box-cox", standardize=False),
    *map(sk.Normalizer, ("l1", "l2", "max")),
]


@pytest.mark.parametrize("data", ["wine", "wine in float32", "awkward"])
@pytest.mark.parametrize("scaler", SCALERS, ids=repr)
def test_a_fitted_scaler_keeps_its_results(scaler, data):
    x = {"wine": WINE.to_numpy(), "wine in float32": WINE.to_numpy("f4"), "awkward": AWKWARD}[data]
    if isinstance(scaler, sk.PowerTransformer) and data == "awkward":
        x = x[:, :1]
    scaler = clone(scaler).fit(x)
    normalizer = normserve.from_sklearn(scaler)
    fresh = x.astype("f8") * np.random.default_rng(1).uniform(0.7, 1.3, x.shape)
    y = scaler.transform(fresh)
    assert_close(normalizer.apply(fresh), y, 1e-6 if x.dtype == "f4" else 1e-8)
    if hasattr(scaler, "inverse_transform"):
        assert_close(
            normalizer.revert(y), scaler.inverse_transform(y), 2e-5 if x.dtype == "f4" else 1e-7
        )
    assert_same_bits(normserve.from_spec(normalizer.spec).apply(fresh), normalizer.apply(fresh))
    assert normalizer.origin.describe() == {"format": "sklearn", "class": type(scaler).__name__}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_normalizer_leaves_tiny_samples_as_scikit_learn_does(dtype):
    x = np.array([[3, 4], [3e-8, 4e-8], [3e-17, 4e-17], [0, 0]], dtype)
    actual = normserve.from_sklearn(sk.Normalizer()).apply(x)
    np.testing.assert_allclose(actual, sk.Normalizer().transform(x), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 0), ("f4", 1000), ("f8", 1000), ("f8", 1e12)])
def test_ties_at_the_ends_of_a_normal_quantile(dtype, offset):
    x = (np.random.default_rng(0).integers(0, [1, 2, 5], (90, 3)) + offset).astype(dtype)
    scaler = sk.QuantileTransformer(n_quantiles=50, output_distribution="normal").fit(x)
    normalizer = normserve.from_sklearn(scaler)
    assert_close(assert_agrees(normalizer, x), scaler.transform(x))


def test_column_names_are_imported():
    scaler = sk.StandardScaler().fit(WINE)
    shuffled = normserve.from_sklearn(scaler).apply(WINE.iloc[:, ::-1])
    assert_close(shuffled[WINE.columns], scaler.transform(WINE), 1e-12)


class Doubling(sk.StandardScaler):
    def transform(self, x):
        return 2 * super().transform(x)


class Renamed(sk.StandardScaler):
    pass


def test_only_fitted_scalers_with_an_unmodified_formula_are_imported():
    assert normserve.from_sklearn(Renamed().fit(AWKWARD)).kind == "standardize"
    for estimator, mentions in (
        (sk.StandardScaler(), "not fitted"),
        (sk.Binarizer(), "Binarizer"),
        (sk.StandardScaler, r"StandardScaler.*<class"),
        (Doubling().fit(AWKWARD), r"Doubling.*\btransform\b"),
    ):
        with pytest.raises(InvalidSpec, match=mentions):
            normserve.from_sklearn(estimator)


def dump_with_joblib(compress):
    joblib.dump(sk.StandardScaler().fit(AWKWARD), stream := io.BytesIO(), compress=compress)
    return stream.getvalue()


PICKLES = [
    *(pickle.dumps(sk.StandardScaler(), protocol) for protocol in range(6)),
    pickle.dumps({"scaler": 1}, 0),
    *map(dump_with_joblib, (0, 3, "gzip", "bz2", "xz", "lzma")),
]


@pytest.mark.service
@pytest.mark.parametrize("content", PICKLES, ids=range(len(PICKLES)))
def test_a_pickle_is_never_opened(http, name, content):
    for reply in (
        http.put(f"/{name}", content=content),
        http.post(f"/{name}/fit?kind=minmax", content=content),
    ):
        assert_problem(reply, 415, "unsupported_format", "normserve.from_sklearn(scaler)")


def test_the_lines_in_the_message_convert_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scaler.pkl").write_bytes(dump_with_joblib(0))
    with pytest.raises(UnsupportedFormat) as raised:
        normserve.load("scaler.pkl")
    exec("\n".join(line[4:] for line in str(raised.value).splitlines() if line.startswith("  ")))
    assert_close(normserve.load("scaler.norm").mean, AWKWARD.mean(axis=0), 1e-12)


@parametrize_with_checks(
    [
        NormalizerTransformer(kind)
        for kind in ("standardize", "minmax", "robust", "quantile", "power", "unit")
    ]
)
def test_the_estimator_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline():
    actual, expected = (
        make_pipeline(scaler, LogisticRegression())
        .set_output(transform="pandas")
        .fit(WINE, CLASSES)
        for scaler in (
            NormalizerTransformer("minmax", options={"range": [-1, 1]}),
            sk.MinMaxScaler((-1, 1)),
        )
    )
    assert_close(actual.predict_proba(WINE), expected.predict_proba(WINE), 1e-8)
    assert actual[0].normalizer_.columns == tuple(WINE.columns)
    assert_close(actual[0].inverse_transform(actual[0].transform(WINE)), WINE, 1e-12)


def test_partial_fits_add_up():
    step = NormalizerTransformer().partial_fit(WINE[:50]).partial_fit(WINE[50:])
    assert_close(step.transform(WINE), sk.scale(WINE), 1e-12)


def test_a_supplied_normalizer_is_not_refitted_and_matches_by_name():
    normalizer = normserve.from_spec({"kind": "affine", "gain": [2, 3], "columns": ["a", "b"]})
    frame = pd.DataFrame({"b": [1.0], "other": [7.0], "a": [1.0]})
    step = clone(NormalizerTransformer(normalizer=normalizer)).fit(frame)
    assert step.transform(frame).tolist() == [[3, 7, 2]]
    assert step.inverse_transform([[3, 7, 2]]).tolist() == [[1, 7, 1]]
