"""normserve's log1p and expm1 are accurate, and their kernel is bit-identical to its reference."""

from decimal import Context, Decimal

import numpy as np
import pytest

from normserve.engine.logarithms import expm1, log1p
from tests.strategies import use_numpy_backend
from tests.support import assert_same_bits

pytestmark = [
    pytest.mark.parametrize("dtype", ["f4", "f8"]),
    pytest.mark.parametrize("function", [log1p, expm1]),
]

DIGITS = Context(prec=60)
EXACT = {
    log1p: lambda x: DIGITS.ln(DIGITS.add(x, 1)),
    expm1: lambda x: DIGITS.subtract(DIGITS.exp(x), 1),
}


def create_edge_values(dtype):
    """Return random bit patterns, the range where the formulas change exponent, and edge cases."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    edges = [0.0, 1.0, np.inf, limits.max, limits.smallest_subnormal, 1 - limits.epsneg]
    overflow = np.log(limits.max) * (1 + limits.eps * np.arange(-3, 4))
    typical = [*edges, *np.negative(edges), *overflow, *rng.uniform(-1, 3, 500), *range(-50, 800)]
    return np.concatenate([np.frombuffer(rng.bytes(40_000), dtype), np.array(typical, dtype)])


def test_the_kernel_is_bit_identical_to_the_reference(function, dtype):
    x = create_edge_values(dtype)
    with use_numpy_backend():
        expected = function(x)
    assert_same_bits(function(x), expected)


def test_the_edges_are_numpys(function, dtype):
    x = create_edge_values(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, function.__name__)(x)
    actual = function(x)
    np.testing.assert_allclose(actual, expected, rtol=6 * np.finfo(dtype).eps)
    assert_same_bits(actual[abs(x) < 1e-20], x[abs(x) < 1e-20])


def test_results_are_within_two_ulp(function, dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-1, 2, 700), 10 ** rng.uniform(-18, 1.9, 300)]).astype(dtype)
    for value, result in zip(x.tolist(), function(x), strict=True):
        error = Decimal(float(result)) - EXACT[function](Decimal(value))
        assert abs(error) <= 2 * abs(float(np.spacing(result)))


def test_a_view_is_overwritten_only_when_asked(function, dtype):
    x = np.linspace(0, 1, 12, dtype=dtype).reshape(3, 4)
    expected = x.copy()
    expected[:, ::2] = function(view := x[:, ::2])
    assert function(view, out=view) is view
    assert_same_bits(x, expected)
