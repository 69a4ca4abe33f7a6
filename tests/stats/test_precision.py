"""The rules for statistics and precision, on the inputs that break other tools."""

import statistics
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import preprocessing

import normserve
from normserve.errors import InvalidData, InvalidTensor
from tests.strategies import generators
from tests.support import assert_close, assert_same_bits


def make_column(*numbers, dtype=np.float64):
    return np.array(numbers, dtype)[:, None]


@pytest.mark.parametrize(
    ("spec", "scaler"),
    [
        ({"kind": "standardize"}, preprocessing.StandardScaler()),
        (
            {"kind": "standardize", "with_mean": False},
            preprocessing.StandardScaler(with_mean=False),
        ),
        ({"kind": "standardize", "with_std": False}, preprocessing.StandardScaler(with_std=False)),
        ({"kind": "minmax", "range": [-3, 0.5]}, preprocessing.MinMaxScaler((-3, 0.5))),
        ({"kind": "minmax", "clip": [0, 1]}, preprocessing.MinMaxScaler(clip=True)),
        ({"kind": "maxabs"}, preprocessing.MaxAbsScaler()),
    ],
    ids=str,
)
def test_scikit_learn_agrees_with_nan_and_constants(spec, scaler):
    rng = np.random.default_rng(0)
    train, new_data = rng.normal(-4, 9, (2, 300, 6))
    train[:, 0], train[:, 1], train[::7, 2], new_data[5, 3] = 0, -2.5, np.nan, np.nan
    normalizer = normserve.fit(train, **spec)
    assert_close(normalizer.apply(new_data), scaler.fit(train).transform(new_data), 1e-12)
    assert_close(normalizer.revert(new_data), scaler.inverse_transform(new_data), 1e-12)


@pytest.mark.system
@given(
    generators,
    st.sampled_from([1e-300, 1e-170, 1e-20, 1, 1e170, 1e290]),
    st.sampled_from([0, 1e3, 1e12]),
    st.integers(1, 30),
)
def test_statistics_are_exact_in_any_unit_and_split(rng, unit, offset, parts):
    x = (np.sort(rng.lognormal(0, 1, 400)) + offset) * unit
    stats = normserve.fit(np.array_split(x[:, None], parts), kind="standardize").stats
    assert stats["mean"][0] == pytest.approx(statistics.mean(x.tolist()), rel=1e-15, abs=0)
    assert stats["std"][0] == pytest.approx(statistics.pstdev(x.tolist()), rel=1e-13, abs=0)


def test_an_outlier_in_the_first_row_costs_no_accuracy():
    x = np.random.default_rng(0).normal(0, 1, (100_000, 1))
    x[0] = 1e12
    assert normserve.fit(x, kind="standardize").stats["std"] == pytest.approx(
        x.std(axis=0), rel=1e-13
    )


def test_ddof():
    assert normserve.fit(make_column(1, 3, 8), kind="standardize", ddof=1).spec[
        "std"
    ] == pytest.approx([13**0.5])
    assert normserve.fit(make_column(4), kind="standardize", ddof=1).spec["std"] == [1]
    with pytest.raises(InvalidData, match="ddof=2"):
        normserve.fit(make_column(1, 3), kind="standardize", ddof=2)


@pytest.mark.parametrize("kind", ["standardize", "minmax"])
@pytest.mark.parametrize("level", [1.0, 2.0**-900, 2.0**900])
def test_constant_means_within_four_roundings(kind, level):
    x = level * np.array([[1, 1], [1 + 4 * 2**-52, 1 + 5 * 2**-52]])
    normalizer = normserve.fit(x, kind=kind, columns=["flat", "not"])
    assert normalizer.warnings == (
        "Constant, so divided by 1 instead of by a spread: feature 0 ('flat').",
    )
    flat, varying = normalizer.apply(x[1])
    assert abs(flat) <= 4 * 2**-52 * level
    assert varying > 0.5


def test_the_spec_has_the_divisor_and_stats_has_the_observed_std():
    normalizer = normserve.fit(make_column(0.7, np.nan, 0.7), kind="standardize")
    assert (normalizer.spec["mean"], normalizer.spec["std"]) == ([0.7], [1])
    assert normalizer.stats == {
        "count": [2],
        "missing": [1],
        "mean": [0.7],
        "std": [0],
        "min": [0.7],
        "max": [0.7],
    }


@pytest.mark.parametrize("kind", ["standardize", "minmax", "maxabs"])
@pytest.mark.parametrize(
    ("bad", "pattern"),
    [
        ([1, np.inf], "infinit"),
        ([-np.inf, np.nan], "infinit"),
        ([np.nan, np.nan], "NaN"),
        ([-1e308, 1.7e308], "float64"),
    ],
)
def test_a_fit_on_invalid_data_names_the_feature(kind, bad, pattern):
    x = np.array([[1, 2], bad]).T
    for data in (x, [x[:1], x[1:]]):
        with pytest.raises(InvalidData, match=pattern) as caught:
            normserve.fit(data, kind=kind, columns=["good", "bad"])
        assert "feature 1 ('bad')" in str(caught.value)


def test_masked_elements_are_not_counted():
    normalizer = normserve.fit(make_column(1, np.inf, np.nan, 3), mask=[1, 0, 0, 1], kind="minmax")
    assert (normalizer.stats["count"], normalizer.stats["missing"], normalizer.stats["max"]) == (
        [2],
        [0],
        [3],
    )


def test_a_rank_1_fit_is_ambiguous_unless_there_is_one_statistic():
    with pytest.raises(InvalidTensor, match=r"\(2,\).*feature_axis=none"):
        normserve.fit([1.0, 3.0], kind="standardize")
    normalizer = normserve.fit([1.0, 3.0], kind="standardize", feature_axis=None)
    assert (normalizer.apply(5.0), normalizer.apply([[0.0]]).tolist()) == (3, [[-2]])


@given(
    generators,
    st.floats(-35, 35).map(lambda power: 10**power),
    st.sampled_from([0, 1, 40, 290, 310, 1e4, 1e7]),
    st.sampled_from([1, 2, 1e-6, 255]),
    st.sampled_from([0, -1, 45, -1e4]),
)
def test_float32_results_are_within_the_bound(rng, scale, distance, gain, shift):
    center = scale * distance * rng.uniform(0.9, 1)
    x = np.clip(center + scale * (rng.normal(0, 1, 40) - shift) / gain, -3e38, 3e38).astype(
        np.float32
    )
    spec = {
        "kind": "affine",
        "center": center,
        "scale": scale,
        "gain": gain,
        "shift": shift,
        "feature_axis": None,
    }
    exact = [
        float(
            (Fraction(float(v)) - Fraction(center)) / Fraction(scale) * Fraction(gain)
            + Fraction(shift)
        )
        for v in x
    ]
    assert_close(normserve.from_spec(spec).apply(x), exact)


def test_wide_integers_keep_their_last_digits():
    seconds = make_column(1_700_000_000, 1_700_000_002, dtype=np.int64)
    normalizer = normserve.fit(seconds, kind="standardize")
    assert normalizer.apply(seconds).tolist() == [[-1], [1]]
    assert_same_bits(normalizer.revert(normalizer.apply(seconds), dtype="int64"), seconds)


@pytest.mark.parametrize(
    "dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
def test_integers_round_to_nearest_and_saturate(dtype):
    identity, limits = normserve.from_spec({"kind": "maxabs", "max_abs": [1]}), np.iinfo(dtype)
    actual = identity.revert(
        make_column(0.5, 1.5, 2.51, -np.inf, -1e30, np.inf, float(limits.max)), dtype=dtype
    )
    assert actual.ravel().tolist() == [0, 2, 3, limits.min, limits.min, limits.max, limits.max]
    with pytest.raises(InvalidData, match="NaN"):
        identity.revert(make_column(1, np.nan), dtype=dtype)
    assert identity.revert(make_column(1, np.nan), dtype=dtype, mask=[1, 0]).tolist() == [[1], [0]]


def test_clip_and_dtype_are_for_apply_only():
    normalizer = normserve.from_spec(
        {"kind": "maxabs", "max_abs": [2], "clip": [-1, 1], "dtype": "float16"}
    )
    assert_same_bits(normalizer.apply(make_column(9, 1)), make_column(1, 0.5, dtype=np.float16))
    assert_same_bits(normalizer.revert(make_column(9, 1)), make_column(18, 2))
    assert normalizer.apply(make_column(9), dtype=np.float64).dtype == np.float64
