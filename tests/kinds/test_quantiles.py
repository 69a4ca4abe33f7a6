"""The kinds that need quantiles or per-sample statistics, compared with scikit-learn."""

import dataclasses
import pickle
from functools import reduce
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from sklearn import preprocessing as scikit

import normserve
from normserve import Summary
from normserve.errors import DecodeError, InvalidData, InvalidSpec
from normserve.stats import normal, quantiles
from tests.kinds.references import LinearQuantileTransformer
from tests.strategies import (
    array_views,
    dtypes,
    feature_axes,
    generate_values,
    generators,
    shapes,
    use_numpy_backend,
)
from tests.support import assert_close, assert_same_bits

CANCER = datasets.load_breast_cancer().data


@pytest.mark.system
@pytest.mark.parametrize(
    ("spec", "scaler", "tolerance"),
    [
        ({"kind": "robust"}, scikit.RobustScaler(), 1e-12),
        (
            {"kind": "robust", "quantiles": [0.1, 0.7]},
            scikit.RobustScaler(quantile_range=(10, 70)),
            1e-12,
        ),
        (
            {"kind": "quantile", "n_quantiles": 128},
            LinearQuantileTransformer(n_quantiles=128),
            1e-10,
        ),
        (
            {"kind": "quantile", "n_quantiles": 128, "distribution": "normal"},
            LinearQuantileTransformer(n_quantiles=128, output_distribution="normal"),
            1e-9,
        ),
        ({"kind": "power"}, scikit.PowerTransformer(), 1e-5),
        ({"kind": "power", "standardize": False}, scikit.PowerTransformer(standardize=False), 1e-5),
        ({"kind": "power", "method": "box-cox"}, scikit.PowerTransformer("box-cox"), 1e-5),
    ],
    ids=str,
)
def test_scikit_learn_agrees(spec, scaler, tolerance):
    x = CANCER + 0.001
    x[::9, 1], x[:, 2] = np.nan, np.round(x[:, 2], -1)
    if spec.get("method") != "box-cox":
        x[:, 3], x[:, 4], x[:, 5] = x[:, 3] - 600, -x[:, 4], 7
    normalizer, expected = normserve.fit(x[:301], **spec), scaler.fit(x[:301]).transform(x)
    assert normalizer.quantiles_exact
    assert_close(normalizer.apply(x), expected, tolerance)
    assert_close(normalizer.revert(expected), scaler.inverse_transform(expected), 10 * tolerance)


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_unit_agrees_in_any_unit(norm, unit):
    x = CANCER - 10
    x[3] = 0
    assert_close(
        normserve.fit(x, kind="unit", norm=norm).apply(x * unit), scikit.normalize(x, norm), 1e-14
    )


def test_per_sample_ignores_padding_and_other_samples():
    normalizer = normserve.from_spec({"kind": "per_sample"})
    assert_close(normalizer.apply(CANCER), scikit.scale(CANCER, axis=1), 1e-13)
    x = [[1e15 + 1, 1e15 + 3, np.inf, np.nan], [5, 5, 5, 5], [1, 2, 3, 4]]
    assert_close(
        normalizer.apply(x, mask=[[1, 1, 0, 1], [1] * 4, [0] * 4]),
        [[-1, 1, 0, np.nan], [0] * 4, [0] * 4],
        0,
    )
    with pytest.raises(InvalidData, match="infinit"):
        normalizer.apply(x)
    images = np.random.default_rng(0).random((3, 200, 150, 2))
    expected = (images - images.mean((1, 2), keepdims=True)) / np.sqrt(
        images.var((1, 2), keepdims=True) + 0.01
    )
    assert_close(
        normserve.from_spec({"kind": "per_sample", "over": [1, 2], "epsilon": 0.01}).apply(images),
        expected,
        1e-13,
    )


@pytest.mark.system
@given(st.data(), shapes(2, 20_000), dtypes, generators)
def test_exact_quantiles_and_the_rank_kernel_match_numpy(data, shape, dtype, rng):
    axes = [
        axis
        for axis in data.draw(feature_axes(len(shape)))
        if axis % len(shape) and shape[axis] < 100
    ][:2]
    x = data.draw(array_views(generate_values(rng, shape, dtype)))
    spec = {
        "kind": "quantile",
        "n_quantiles": data.draw(st.sampled_from([2, 7, 64])),
        "feature_axis": axes or None,
    }
    normalizer = normserve.fit(np.array_split(x, 3), **spec)
    by_feature = np.moveaxis(x.astype(np.float64), axes, range(len(axes))).reshape(
        *normalizer.feature_shape, -1
    )
    np.testing.assert_array_equal(
        normalizer.quantiles,
        np.quantile(by_feature, np.linspace(0, 1, len(normalizer.quantiles)), axis=-1),
    )
    new_data = np.where(
        rng.random(shape) < 0.5,
        x,
        generate_values(rng, shape, np.dtype(float), special=(np.nan, np.inf, -np.inf)),
    )
    actual = normalizer.apply(new_data)
    with use_numpy_backend():
        assert_same_bits(actual, normalizer.apply(new_data))


def test_the_normal_distribution_is_the_standard_librarys():
    ranks = np.concatenate([np.linspace(0.001, 0.999, 999), np.logspace(-11, -1, 50)])
    assert_close(normal.inverse_cdf(ranks), list(map(NormalDist().inv_cdf, ranks)), 1e-15)
    assert_close(normal.cdf(normal.inverse_cdf(ranks)), ranks, 1e-15)


def test_a_normal_quantile_works_in_small_units():
    x = np.random.default_rng(0).random((101, 1))
    results = [
        normserve.fit(x * unit, kind="quantile", distribution="normal").apply(x * unit)
        for unit in (1, 1e-12)
    ]
    assert_close(*results, 1e-9)


def test_box_cox_rejects_non_positive_values():
    with pytest.raises(InvalidData, match="feature 1"):
        normserve.fit([[1, 0], [2, 1]], kind="power", method="box-cox")
    normalizer = normserve.fit([[1.0], [2], [9]], kind="power", method="box-cox", columns=["a"])
    with pytest.raises(InvalidData, match=r"-3\.0"):
        normalizer.apply([[-3.0]])
    assert normalizer.apply(
        [[-3.0, -4]], mask=[[0, 1]], columns=["a", "id"], extra="keep"
    ).tolist() == [[0, -4]]


def test_a_power_never_makes_a_feature_constant():
    years = 2000 + np.random.default_rng(0).exponential(3, (500, 1))
    normalizer = normserve.fit(years, kind="power")
    assert "milder" in normalizer.warnings[0]
    assert_close(normalizer.apply(years).std(), 1, 1e-4)
    assert_close(normalizer.revert(normalizer.apply(years)), years, 1e-6)


def measure_rank_error(normalizer, ordered):
    ranks = np.searchsorted(ordered, normalizer.quantiles[:, 0]) / len(ordered)
    return np.abs(ranks - np.linspace(0, 1, len(ranks))).max()


@pytest.mark.parametrize("transport", [pickle, "bytes"])
def test_merged_sorted_skewed_parts_keep_their_rank_error(transport):
    dumps, loads = (
        (normserve.dumps_summary, normserve.loads_summary)
        if transport == "bytes"
        else (transport.dumps, transport.loads)
    )
    x = np.sort(np.random.default_rng(0).lognormal(0, 2, 300_000))
    parts = (
        loads(dumps(normserve.summarize(part[:, None], kind="quantile")))
        for part in np.split(x, 100)
    )
    normalizer = normserve.from_summary(reduce(Summary.merge, parts))
    assert (normalizer.quantiles_exact, normalizer.quantiles[[0, -1], 0].tolist()) == (
        False,
        [x[0], x[-1]],
    )
    assert measure_rank_error(normalizer, x) < 0.002
    assert normalizer.stats["std"] == pytest.approx([x.std()], rel=1e-12)


@pytest.mark.parametrize("rows", [2500, 20_000])
def test_a_power_from_sketches_uses_the_tails(rows):
    rng = np.random.default_rng(0)
    x = np.stack(
        [rng.normal(0, 1, rows), rng.standard_t(1.5, rows), rng.lognormal(0, 1, rows)], axis=1
    )
    x[-1, 0], x[700:, 2] = 1e5, np.nan
    parts = (
        normserve.dumps_summary(normserve.summarize(part, kind="power"))
        for part in np.split(x, [2100])
    )
    merged = normserve.from_summary(reduce(Summary.merge, map(normserve.loads_summary, parts)))
    assert not merged.quantiles_exact
    assert_close(merged.lambdas, normserve.fit(x, kind="power").lambdas, 0.01)
    assert_close(np.nanstd(merged.apply(x), axis=0), [1, 1, 1], 0.02)


def test_a_stream_is_exact_until_it_is_too_large(monkeypatch):
    monkeypatch.setattr(quantiles, "MAX_EXACT_VALUES", 20_000)
    x = np.random.default_rng(0).lognormal(0, 1, (60_000, 1))
    assert normserve.fit(np.split(x[:20_000], 50), kind="quantile").quantiles_exact
    sketched = normserve.fit(np.split(x, 60), kind="quantile")
    assert not sketched.quantiles_exact
    assert measure_rank_error(sketched, np.sort(x[:, 0])) < 0.002
    assert normserve.fit(np.split(x, 60), kind="power", method="box-cox").lambdas == pytest.approx(
        [0], abs=0.02
    )


@pytest.mark.parametrize(("rows", "exact"), [(2000, True), (2001, False)])
def test_a_stored_summary_is_exact_up_to_2000_values(rows, exact):
    stored = normserve.loads(
        normserve.dumps(normserve.fit(np.arange(rows)[:, None], kind="robust"), summary=True)
    )
    assert (stored.quantiles_exact, normserve.from_summary(stored.summary).quantiles_exact) == (
        True,
        exact,
    )


def test_a_blob_can_leave_the_raw_values_out():
    normalizer = normserve.fit([[1.0], [1.2345], [7], [8], [9]], kind="robust", quantiles=[0, 1])
    blob = normserve.dumps(normalizer, summary=False)
    assert np.float64(1.2345).tobytes() not in blob
    assert normserve.loads(blob).stats == normalizer.stats
    with pytest.raises(InvalidSpec, match="summary=true"):
        normserve.loads(blob).summary.merge(normalizer.summary)


def test_a_damaged_sketch_is_rejected_or_harmless():
    intact = normserve.summarize(np.arange(9000)[:, None], kind="robust").compact().quantiles
    [sketch], rejected_count = intact.sketches, 0
    for offset in range(40):
        flipped = sketch[:offset] + bytes([sketch[offset] ^ 0x11]) + sketch[offset + 1 :]
        damaged = dataclasses.replace(intact, sketches=(flipped,))
        try:
            damaged.check_counts(np.array([9000]))
        except DecodeError:
            rejected_count += 1
        else:
            assert damaged.merge(damaged).estimate_quantiles(np.array([0.5])) == pytest.approx(
                4500, abs=50
            )
    assert 20 < rejected_count < 40
