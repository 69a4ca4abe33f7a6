"""Every kind reverts what it was fitted on, or warns during the fit that it cannot."""

import pickle

import numpy as np
import pytest

import normserve
from normserve.errors import InvalidData, LimitExceeded
from normserve.kinds import KINDS
from normserve.sklearn import NormalizerTransformer
from tests.support import assert_close, assert_same_bits

RNG = np.random.default_rng(0)
RARE_CLAIMS = np.repeat([0.0, 100, 500, 1500], [985, 5, 5, 5])
DIFFICULT_DATA = {
    "rare claims": RARE_CLAIMS,
    "rare losses": -RARE_CLAIMS,
    "rare claims above 0": RARE_CLAIMS + 1,
    "some claims": np.repeat([0.0, 100, 500, 1500], [910, 30, 30, 30]),
    "one outlier": np.r_[RNG.uniform(1, 2, 999), 1e30],
    "one low outlier": np.r_[RNG.uniform(1e3, 1.1e3, 999), 1e-20],
    "a tiny bulk": np.r_[RNG.uniform(1e-35, 2e-35, 999), 1e10],
    "heavy tails": RNG.standard_cauchy(1000) ** 3,
    "forty decades": 10 ** RNG.uniform(-20, 20, 1000),
    "years": 2000 + RNG.exponential(3, 1000),
    "timestamps": 1.7e9 + RNG.uniform(0, 1e5, 1000),
    "tiny": RNG.uniform(1e-30, 2e-30, 1000),
    "near the top": 100 - RNG.exponential(0.5, 1000),
    "two values": np.repeat([3.0, 4.0], [999, 1]),
    "constant": np.full(1000, 1e-30),
}
# These have no revert, are lossy, are tested with other data, or contain other kinds.
EXCLUDED_KINDS = {"unit", "fill", "clip", "logit", "affine", "image", "multi", "per_column"}
SPECS = [
    *({"kind": kind} for kind in ("standardize", "minmax", "maxabs", "robust", "identity")),
    *({"kind": kind} for kind in ("log", "log1p", "sqrt", "asinh", "symlog")),
    {"kind": "chain", "steps": [{"kind": "symlog"}, {"kind": "power"}, {"kind": "minmax"}]},
    {"kind": "per_sample", "over": 0, "center": "median", "scale": "range"},
    {"kind": "standardize", "with_mean": False},
    {"kind": "standardize", "with_std": False},
    {"kind": "minmax", "quantiles": [0.01, 0.99]},
    {"kind": "minmax", "range": [1e6, 1e6 + 1]},
    {"kind": "quantile"},
    {"kind": "quantile", "distribution": "normal", "n_quantiles": 20},
    {"kind": "power"},
    {"kind": "power", "standardize": False},
    {"kind": "power", "method": "box-cox"},
    {"kind": "power", "method": "box-cox", "standardize": False},
]


def test_every_kind_is_covered():
    assert {spec["kind"] for spec in SPECS} | EXCLUDED_KINDS == set(KINDS)


@pytest.mark.system
@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_difficult_data_round_trips_or_the_fit_warns(spec, dtype):
    checked = 0
    for name, values in DIFFICULT_DATA.items():
        needs_positive = spec.get("method") == "box-cox" or spec["kind"] in ("log", "log1p", "sqrt")
        if needs_positive and values.min() <= 0:
            continue
        x = values.astype(dtype)[:, None]
        normalizer = normserve.fit(x, **spec)
        warnings = " ".join(normalizer.warnings)
        if "from float64 results" not in warnings:
            result_dtype = "float64" if "from float32 results" in warnings else dtype
            context = x if normalizer.takes_context else None
            reverted = normalizer.revert(normalizer.apply(x, dtype=result_dtype), context=context)
            tolerance = 1e-3 * np.ptp(x) + 1e-6 * abs(x).max() + 1e-6 * (name == "constant")
            np.testing.assert_allclose(reverted, x, rtol=0, atol=tolerance, err_msg=name)
            checked += 1
    assert checked >= 7


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
def test_a_power_does_not_saturate_rare_values(dtype):
    x = RARE_CLAIMS.astype(dtype)[:, None]
    normalizer = normserve.fit(x, kind="power")
    [warning] = normalizer.warnings
    assert "milder" in warning
    np.testing.assert_allclose(normalizer.revert(normalizer.apply(x)), x, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("method", "power", "beyond"),
    [
        ("yeo-johnson", -1, 1.0),
        ("yeo-johnson", 3, -1.5),
        ("box-cox", -1, 7.0),
        ("box-cox", 2, -0.6),
    ],
)
def test_a_power_rejects_a_revert_outside_its_range(method, power, beyond):
    spec = {"kind": "power", "method": method, "lambdas": [power], "mean": [0], "std": [1]}
    normalizer = normserve.from_spec(spec)
    with pytest.raises(InvalidData, match=rf"feature 0.*{beyond}"):
        normalizer.revert([[0.1], [beyond]])
    assert_close(normalizer.revert([[np.nan], [beyond]], mask=[1, 0]), [[np.nan], [0]])


def test_a_feature_gets_the_same_power_among_others_as_alone():
    x = np.c_[*DIFFICULT_DATA.values(), RNG.normal(size=1000)]
    x[:7, 3], x[:7, 5], x[:100, 9] = np.nan, np.nan, np.nan
    alone = [normserve.fit(column[:, None], kind="power").lambdas for column in x.T]
    assert_same_bits(normserve.fit(x, kind="power").lambdas, np.concatenate(alone))


@pytest.mark.parametrize(
    "spec", [{"kind": "robust"}, {"kind": "minmax", "quantiles": [0.25, 0.75]}]
)
def test_a_feature_with_equal_quantiles_is_not_called_constant(spec):
    normalizer = normserve.fit(RARE_CLAIMS[:, None], columns=["claims"], **spec)
    [warning] = normalizer.warnings
    assert warning.startswith("The quantiles 0.25 and 0.75 are equal")
    assert "feature 0 ('claims')" in warning
    assert normserve.loads(normserve.dumps(normalizer)).warnings == (warning,)


@pytest.mark.parametrize("is_prefitted", [False, True])
def test_a_pickled_transformer_leaves_the_raw_values_out(is_prefitted):
    x = np.random.default_rng(1).normal(size=(200, 1))
    fitted, secret = normserve.fit(x, kind="robust") if is_prefitted else None, np.sort(x[:, 0])[17]
    assert secret.tobytes() in pickle.dumps(NormalizerTransformer("robust", summary=True).fit(x))
    step = NormalizerTransformer("robust", normalizer=fitted).fit(x)
    pickled = pickle.dumps(step)
    assert secret.tobytes() not in pickled
    assert_same_bits(pickle.loads(pickled).transform(x), step.transform(x))
    assert step.normalizer_.summary.quantiles is not None


@pytest.mark.parametrize("format", ["native", "spec"])
def test_too_many_features_to_load_names_the_limit_to_raise(format):
    blob = normserve.dumps(normserve.fit(np.eye(2, 500), kind="maxabs"), format=format)
    with pytest.raises(LimitExceeded, match=r"Limits\(max_features=500\)") as caught:
        normserve.loads(blob, limits=normserve.Limits(max_features=100))
    assert "feature_axis" not in str(caught.value)
    assert normserve.loads(blob, limits=normserve.Limits(max_features=500)).feature_shape == (500,)
