"""A window inside a chain, a branch or a multi. Its context is the raw window."""

import numpy as np
import pytest

import normserve
from normserve import Tensor
from normserve.errors import FeatureMismatch, InvalidData, InvalidTensor, NotRevertible
from tests.interop.test_onnx import run_model
from tests.support import assert_close

RNG = np.random.default_rng(0)
WINDOWS, FORECAST = RNG.lognormal(2, 1, (6, 12, 3)), RNG.normal(0, 0.5, (6, 4, 3))
NAMES = ["a", "b", "c"]
OVER_TIME = {"kind": "per_sample", "over": 1}
SCALER = {"kind": "standardize", "mean": [1, 2, 3], "std": [2, 4, 8]}


def make_chain(*steps, **options):
    return normserve.from_spec({"kind": "chain", "steps": list(steps), **options})


def revert_window(y, window, axis=1):
    return y * window.std(axis, keepdims=True) + window.mean(axis, keepdims=True)


def assert_reverts(normalizer, y, x, expected):
    assert_close(normalizer.revert(y, context=x), expected, 1e-12)
    graph = normserve.dumps(
        normalizer, format="onnx", direction="revert", rank=y.ndim, input_dtype="float64"
    )
    assert_close(run_model(graph, y, x)[0], expected, 1e-9)


def test_the_context_takes_the_steps_before_the_window():
    expected = np.expm1(revert_window(FORECAST, np.log1p(WINDOWS)))
    assert_reverts(make_chain({"kind": "log1p"}, OVER_TIME), FORECAST, WINDOWS, expected)
    expected = revert_window(FORECAST * [2, 4, 8] + [1, 2, 3], WINDOWS)
    assert_reverts(make_chain(OVER_TIME, SCALER), FORECAST, WINDOWS, expected)


def test_a_ct_window_and_then_a_z_score():
    scans = RNG.integers(-1000, 2000, (2, 5, 6, 7)).astype(np.int16)
    window = {"kind": "clip", "low": -160, "high": 240, "feature_axis": None}
    normalizer = make_chain(window, {"kind": "per_sample", "over": [1, 2, 3]})
    reverted = normalizer.revert(normalizer.apply(scans), context=scans, dtype="int16")
    assert (reverted == scans.clip(-160, 240)).all()


def test_two_windows_measure_their_respective_inputs():
    across = {"kind": "per_sample", "center": "median", "scale": "range"}
    normalizer = make_chain(SCALER, across, OVER_TIME)
    assert_reverts(normalizer, normalizer.apply(WINDOWS), WINDOWS, WINDOWS)


def test_nan_is_filled_in_the_context_but_a_masked_element_is_not():
    normalizer = make_chain({"kind": "fill", "value": 0, "feature_axis": None}, OVER_TIME)
    x, valid_mask = WINDOWS.copy(), np.ones(WINDOWS.shape, bool)
    x[:, 5], valid_mask[:, :2] = np.nan, False
    actual = normalizer.revert(FORECAST, context=Tensor.of(x, mask=valid_mask))
    assert_close(actual, revert_window(FORECAST, np.nan_to_num(x)[:, 2:]), 1e-12)


def test_one_named_column_is_reverted_by_its_window():
    normalizer = make_chain(SCALER, {"kind": "asinh"}, OVER_TIME, columns=NAMES)
    expected = normalizer.revert(FORECAST, context=WINDOWS)[..., 1:2]
    for context in (WINDOWS, Tensor.of(WINDOWS[..., [1, 0]], columns=["b", "a"])):
        actual = normalizer.revert(FORECAST[..., 1:2], columns=["b"], context=context)
        assert_close(actual, expected, 1e-12)
    with pytest.raises(FeatureMismatch, match="'c'"):
        normalizer.revert(FORECAST, context=context)


@pytest.mark.parametrize("order", [None, "branches"])
@pytest.mark.parametrize("over", [1, 2])
def test_a_window_in_a_branch(order, over):
    steps = [{"kind": "log"}, {"kind": "per_sample", "over": over}]
    branches = [
        {"columns": ["c", "a"], "kind": "chain", "steps": steps},
        {"columns": ["b"], "kind": "maxabs", "max_abs": [10]},
    ]
    spec = {"kind": "per_column", "columns": NAMES, "branches": branches, "order": order}
    normalizer, x = normserve.from_spec(spec), WINDOWS * [1, -1, 1]
    assert_reverts(normalizer, normalizer.apply(x), x, x)


def test_errors_name_the_step_and_the_context():
    normalizer = make_chain({"kind": "log"}, OVER_TIME)
    with pytest.raises(FeatureMismatch, match=r"step 2 \(per_sample\).*\(6, n, 3\)"):
        normalizer.revert(FORECAST, context=WINDOWS[:2])
    with pytest.raises(InvalidData, match=r"context.*log"):
        normalizer.revert(FORECAST, context=-WINDOWS)
    with pytest.raises(NotRevertible, match="context"):
        normalizer.revert(FORECAST)
    with pytest.raises(InvalidTensor, match=r"revert.*chain.*context.*per_sample"):
        make_chain({"kind": "log"}, SCALER).revert(FORECAST, context=WINDOWS)


def test_a_window_as_a_member():
    members = [{"name": "load", **OVER_TIME}, {"name": "price", **SCALER}]
    multi = normserve.from_spec({"kind": "multi", "members": members})
    both, expected = {"load": FORECAST, "price": FORECAST}, revert_window(FORECAST, WINDOWS)
    assert_close(multi.revert(FORECAST, member="load", context=WINDOWS), expected, 1e-12)
    assert_close(multi.revert(both, context={"load": WINDOWS})["load"], expected, 1e-12)
    graph = normserve.dumps(multi, format="onnx", direction="revert", rank=3, input_dtype="float64")
    assert_close(run_model(graph, FORECAST, WINDOWS, FORECAST)[0], expected, 1e-9)
    with pytest.raises(InvalidTensor, match=r"context.*map.*member"):
        multi.revert(both, context=WINDOWS)
    with pytest.raises(NotRevertible, match="'load'"):
        multi.revert(both)
