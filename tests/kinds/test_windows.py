"""`per_sample` with each center and scale, and its revert by a window."""

import itertools
import pickle

import numpy as np
import pytest

import normserve
from normserve import Tensor
from normserve.errors import (
    FeatureMismatch,
    InvalidData,
    InvalidSpec,
    InvalidTensor,
    NotRevertible,
)
from tests.interop.test_onnx import run_model
from tests.support import assert_close, assert_same_bits

CENTERS = {
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "last": lambda x: x[-1],
    "none": lambda x: 0.0,
}
SCALES = {
    "std": np.std,
    "mean_abs": lambda x: np.abs(x).mean(),
    "mad": lambda x: np.median(np.abs(x - np.median(x))),
    "range": np.ptp,
}
RULES = [
    *({"center": center, "scale": scale} for center, scale in itertools.product(CENTERS, SCALES)),
    {"epsilon": 0.3},
    {"center": "last", "scale": "mad", "epsilon": 0.3},
    {"quantiles": [0.05, 0.9]},
    {"quantiles": [0.25, 1], "center": "median"},
]


def make_per_sample(**options):
    return normserve.from_spec({"kind": "per_sample", **options})


def compute_center_and_scale(sample, center=None, scale="std", quantiles=None, epsilon=0):
    """Return the center and the scale of one `sample`."""
    x = sample[~np.isnan(sample)]
    if not x.size:
        return 0.0, 1.0
    if quantiles:
        low, high = np.quantile(x, quantiles)
        middle, spread = CENTERS[center](x) if center else low, high - low
    else:
        middle, spread = CENTERS[center or "mean"](x), SCALES[scale](x)
    return middle, np.sqrt(spread**2 + epsilon) or 1.0


@pytest.fixture(scope="module")
def windows():
    """Shape (series, time, channel), with missing values and every type of degenerate window."""
    rng = np.random.default_rng(0)
    x = rng.normal(rng.normal(0, 50, (9, 1, 3)), rng.uniform(0.1, 9, (9, 1, 3)), (9, 22, 3))
    x[rng.random(x.shape) < 0.15] = np.nan
    x[0], x[1], x[2] = np.nan, 7.0, 0.0
    x[3, 4:], x[4, 1:], x[5, -3:] = 0.0, np.nan, np.nan
    x.flags.writeable = False
    return x


@pytest.fixture(scope="module")
def forecast():
    return np.random.default_rng(1).normal(size=(9, 5, 3))


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_both_directions_against_numpy(rule, windows, forecast):
    normalizer = make_per_sample(over=1, **rule)
    statistics = np.apply_along_axis(compute_center_and_scale, 1, windows, **rule)
    center, scale = statistics[:, :1], statistics[:, 1:]
    applied = normalizer.apply(windows)
    assert_close(applied, (windows - center) / scale, 1e-12)
    assert_close(normalizer.revert(forecast, context=windows), forecast * scale + center, 1e-12)
    assert_close(normalizer.revert(applied, context=windows), windows, 1e-12)
    alone = normalizer.revert(forecast[6:7], context=windows[6:7])
    assert_same_bits(alone, normalizer.revert(forecast, context=windows)[6:7])


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_onnx_in_both_directions(rule, opset, windows, forecast):
    normalizer, options = (
        make_per_sample(over=1, **rule),
        {"format": "onnx", "rank": 3, "opset": opset},
    )
    x, y = windows.astype("f4"), forecast.astype("f4")
    [applied] = run_model(normserve.dumps(normalizer, **options), x)
    [reverted] = run_model(normserve.dumps(normalizer, direction="revert", **options), y, x)
    assert_close(applied, normalizer.apply(x))
    assert_close(reverted, normalizer.revert(y, context=x))


@pytest.mark.parametrize("over", [[1, 2, 3], [3, 1], [0, 2], None], ids=str)
def test_per_volume_percentile_scaling_is_one_stored_normalizer(over, tmp_path):
    volumes = np.random.default_rng(2).gamma(2, 300, (3, 8, 9, 10)).astype(np.int16)
    normserve.save(
        make_per_sample(over=over, quantiles=[0.01, 0.99], clip=[0, 1]), tmp_path / "s.norm"
    )
    normalizer = normserve.load(tmp_path / "s.norm")
    low, high = np.quantile(volumes, [0.01, 0.99], over and tuple(over), keepdims=True)
    expected = ((volumes - low) / (high - low)).clip(0, 1)
    assert_close(normalizer.apply(volumes), expected)
    assert_close(normalizer.revert(expected, context=volumes), volumes.clip(low, high))
    graph = normserve.dumps(normalizer, format="onnx", rank=4, input_dtype="int16")
    assert_close(run_model(graph, volumes)[0], expected)


def test_a_graph_gives_nan_for_a_window_with_infinity():
    graph = normserve.dumps(make_per_sample(center="median"), format="onnx", direction="revert")
    [actual] = run_model(graph, np.ones((2, 1), "f4"), np.float32([[1, np.inf], [1, 3]]))
    assert_close(actual, [[np.nan], [3]])


@pytest.mark.parametrize("rule", RULES[:20] + RULES[22:], ids=str)
@pytest.mark.parametrize("factor", [2.0**-1000, 2.0**1000])
def test_the_unit_of_the_data_does_not_matter(rule, factor, windows, forecast):
    normalizer, x, y = make_per_sample(over=1, **rule), windows[5:], forecast[5:]
    assert_same_bits(normalizer.apply(x * factor), normalizer.apply(x))
    expected = normalizer.revert(y, context=x) * factor
    assert_same_bits(normalizer.revert(y, context=x * factor), expected)


def test_a_masked_element_of_the_window_counts_as_missing(windows, forecast):
    normalizer = make_per_sample(over=1, center="last")
    padded = Tensor.of(np.nan_to_num(windows, nan=np.inf), mask=~np.isnan(windows))
    expected = normalizer.revert(forecast, context=windows)
    assert_same_bits(normalizer.revert(forecast, context=padded), expected)
    valid_mask = forecast > 0
    actual = normalizer.revert(forecast, context=padded, mask=valid_mask)
    assert_same_bits(actual, np.where(valid_mask, expected, 0))


def test_a_narrow_forecast_keeps_the_level_of_its_window():
    window = 1e6 + np.float32([[0, 1, 2, 3, 4]])
    actual = make_per_sample(scale="range").revert(np.float16([[0.25, -0.5]]), context=window)
    assert actual.tolist() == [[1_000_003, 1_000_000]]


def test_out_may_be_the_window(windows):
    normalizer, x = make_per_sample(over=1), windows.copy()
    normalizer.revert(normalizer.apply(x), context=x, out=x)
    assert_close(x, windows, 1e-12)


def test_named_columns_find_their_windows(windows, forecast):
    normalizer, named = make_per_sample(over=1), Tensor.of(windows, columns=["a", "b", "c"])
    actual = normalizer.revert(forecast[..., [2, 0]], columns=["c", "a"], context=named)
    assert_same_bits(actual, normalizer.revert(forecast, context=windows)[..., [2, 0]])
    with pytest.raises(FeatureMismatch, match=r"context.*'d'"):
        normalizer.revert(forecast[..., :1], columns=["d"], context=named)


@pytest.mark.parametrize(
    "shape", [(8, 22, 3), (1, 22, 3), (9, 22, 1), (9, 0, 3), (22, 3), (1, 9, 22, 3), ()], ids=str
)
def test_a_context_of_the_wrong_shape_is_rejected(shape, forecast):
    with pytest.raises(FeatureMismatch, match=r"\(9, n, 3\)"):
        make_per_sample(over=1).revert(forecast, context=np.ones(shape))


def test_only_the_revert_of_a_window_takes_a_context(forecast):
    with pytest.raises(NotRevertible, match="context"):
        make_per_sample().revert(forecast)
    with pytest.raises(InvalidTensor, match=r"standardize.*context"):
        normserve.fit(forecast, kind="standardize").revert(forecast, context=forecast)
    with pytest.raises(InvalidTensor, match=r"per_sample.*context"):
        make_per_sample().apply(Tensor.of(forecast, context=forecast))
    with pytest.raises(NotRevertible):
        normserve.from_spec({"kind": "unit"}).revert(forecast, context=forecast)
    with pytest.raises(InvalidData, match="infinit"):
        make_per_sample().revert([[1.0]], context=[[1, np.inf]])


@pytest.mark.parametrize(
    "options",
    [
        {"center": "mode"},
        {"scale": None},
        {"quantiles": [5, 95]},
        {"quantiles": [0.1, 0.9], "scale": "std"},
        {"center": "last", "over": [1, 2]},
    ],
    ids=str,
)
def test_invalid_options(options):
    with pytest.raises(InvalidSpec, match=next(iter(options))):
        make_per_sample(**options)


@pytest.mark.parametrize("rule", [*RULES, {"quantiles": [0, 0.5], "center": "mean"}], ids=str)
def test_a_spec_keeps_its_rule(rule, forecast):
    normalizer = make_per_sample(**rule)
    for restored in (
        normserve.from_spec(normalizer.spec),
        normserve.fit(forecast, kind="per_sample", **rule),
        pickle.loads(pickle.dumps(normalizer)),
    ):
        assert restored.rule == normalizer.rule
    assert rule.get("center", normalizer.center) == normalizer.center


def test_the_default_rule_has_the_spec_that_it_always_had():
    spec = make_per_sample(center="mean", scale="std").spec
    assert spec == {"kind": "per_sample", "over": -1, "epsilon": 0.0}
    assert make_per_sample(center=None) == make_per_sample(center="none")
