"""The sample kernel is bit-identical to its NumPy reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import normserve
from normserve.data.transform_options import APPLY
from normserve.engine import threads
from normserve.engine.samples.compiled import SamplePass
from normserve.errors import InvalidData
from tests.strategies import array_views, generators, use_numpy_backend
from tests.support import assert_same_bits

epsilons = st.sampled_from([0, 0, 1e-5, 4])
rules = st.fixed_dictionaries(
    {
        "kind": st.just("per_sample"),
        "center": st.sampled_from(["mean", "min", "last", "none"]),
        "scale": st.sampled_from(["std", "mean_abs", "range"]),
        "epsilon": epsilons,
    }
) | st.fixed_dictionaries(
    {
        "kind": st.just("unit"),
        "norm": st.sampled_from(["l1", "l2", "max"]),
        "keep_tiny": st.booleans(),
        "epsilon": epsilons,
    }
)


def create_edge_samples(rng, size, dtype):
    """Return rows of every magnitude, with large offsets, NaN, constant values or no values."""
    max_exponent = 35 if dtype == "f4" else 300
    x = rng.normal(rng.choice([0, 3, 1e3], (24, 1)), size=(24, size))
    x[:8] *= 10.0 ** rng.integers(-max_exponent - 8, max_exponent, (8, 1))
    x[8:12][rng.random((4, size)) < 0.3] = np.nan
    x[12], x[13], x[14], x[15] = np.nan, 0.0, -5.0, rng.choice([0.0, -0.0, 1.0], size)
    x[16], x[17] = rng.choice([1, 1 + 2.0**-52], size), x[17] * 1e-17
    return x.astype(dtype)


@pytest.mark.system
@given(rules, generators, st.data())
def test_the_kernel_is_bit_identical_to_the_reference(rule, rng, data):
    size = data.draw(st.integers(1, 40) | st.sampled_from([64, 128, 129, 263, 1000, 4099]))
    x = create_edge_samples(rng, size, data.draw(st.sampled_from(["f4", "f8"])))
    x = data.draw(st.just(x) | array_views(x))
    spec = rule | {"clip": data.draw(st.sampled_from([None, [-0.5, 0.25]]))}

    def iter_results():
        normalizer = normserve.from_spec(spec)
        yield normalizer.apply(x)
        if normalizer.takes_context:
            yield normalizer.revert(np.tile([0.0, 1.0, -0.3], (24, 1)), context=x)

    with use_numpy_backend():
        expected_results = list(iter_results())
    for actual, expected in zip(iter_results(), expected_results, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("kind", ["unit", "per_sample"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_dense_samples_take_one_pass_in_place_and_on_threads(kind, dtype, monkeypatch):
    normalizer = normserve.from_spec({"kind": kind, "over": [1, 2]})
    x = np.random.default_rng(0).normal(size=(301, 5, 7)).astype(dtype)
    with use_numpy_backend():
        expected = normserve.from_spec(normalizer.spec).apply(x)
    monkeypatch.setattr(threads, "ELEMENTS_PER_THREAD", 100)
    monkeypatch.setenv("NORMSERVE_THREADS", "3")
    assert isinstance(normalizer.get_plan(x, APPLY).executor, SamplePass)
    assert_same_bits(normalizer.apply(x, out=x), expected)
    x[-1, -1, -1] = -np.inf
    with pytest.raises(InvalidData, match="infinity"):
        normalizer.apply(x)
