"""The Box-Cox and Yeo-Johnson transforms, and the maximum likelihood estimate of lambda.

The search is vectorized over features, which are the rows of an array.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from normserve.data.blocks import BLOCK_SIZE
from normserve.data.dtypes import Array, Floats
from normserve.engine.logarithms import expm1

# Below this exponent, the transform equals its limit, the logarithm.
_MIN_EXPONENT = 1e-19
# An exponent that gives exactly the logarithm: a power of two for which expm1(x) == x.
_NEARLY_ZERO = 2.0**-64
_GOLDEN = (math.sqrt(5) - 1) / 2


def compute_exponents(lambdas: Floats) -> tuple[Floats, Floats]:
    """Return the exponents for positive and negative values: `lambdas` and `2 - lambdas`.

    Neither is exactly 0.
    """
    above, below = (
        np.where(np.abs(exponent) < _MIN_EXPONENT, _NEARLY_ZERO, exponent)
        for exponent in (lambdas, 2 - lambdas)
    )
    return above, below


def select_by_sign(signs: Floats | float, above: Floats, below: Floats) -> Floats:
    """Return `above` where the sign is 1, and `below` where it is -1."""
    if isinstance(signs, float):
        return above if signs > 0 else below
    # One of the products is 0, so this is exact. np.where is slow when the signs are mixed.
    selected: Floats = (1 + signs) * (above / 2) + (1 - signs) * (below / 2)
    return selected


def compute_power(logs: Floats, signs: Floats | float, above: Floats, below: Floats) -> Floats:
    """Return Box-Cox of the values whose logarithms are `logs`, mirrored where `signs` is -1."""
    exponent = select_by_sign(signs, above, below)
    result = exponent * logs
    expm1(result, out=result)
    result /= exponent * signs
    return result


class SampleBatch(NamedTuple):
    """The sorted values of several features, with one row per feature."""

    features: list[int]
    values: Floats
    weights: Floats | None


def batch_samples(samples: Iterable[tuple[Floats, Floats | None]]) -> Iterator[SampleBatch]:
    """Stack `samples` of equal length into batches of about one block of values."""
    pending: dict[tuple[int, bool], list[Any]] = defaultdict(list)
    pending_count = 0

    def flush() -> Iterator[SampleBatch]:
        while pending:
            (_, is_unweighted), group = pending.popitem()
            features, values, weights = zip(*group, strict=True)
            yield SampleBatch(
                list(features), np.array(values), None if is_unweighted else np.array(weights)
            )

    for feature, (values, weights) in enumerate(samples):
        pending[len(values), weights is None].append((feature, values, weights))
        pending_count += len(values)
        if pending_count >= BLOCK_SIZE // 2:
            yield from flush()
            pending_count = 0
    yield from flush()


def compute_mean_and_std(values: Floats, weights: Floats | None) -> tuple[Floats, Floats]:
    """Return the weighted mean and std of each row of `values`, as column vectors."""
    unit = np.abs(values).max(axis=1, keepdims=True)
    scaled = values / unit
    mean = _compute_row_means(scaled, weights)
    return unit * mean, unit * np.sqrt(_compute_row_means((scaled - mean) ** 2, weights))


def estimate_lambdas(logs: Floats, signs: Floats | float, weights: Floats | None) -> Floats:
    """Return the maximum likelihood lambda of each row of `logs`, as a column vector."""
    jacobian = _compute_row_means(signs * logs, weights)
    first, last = np.broadcast_to(signs, logs.shape)[:, [0, -1]].T[..., None]
    # Centering the logarithms only scales the result, and avoids overflow for extreme lambdas.
    center = np.where(first == last, _compute_row_means(logs, None), 0.0)
    centered = logs - center
    if np.all(first == last):
        signs = first

    def compute_negative_likelihood(candidates: Floats) -> Floats:
        _, std = compute_mean_and_std(
            compute_power(centered, signs, *compute_exponents(candidates)), weights
        )
        log_std = np.log(std) + np.where(first > 0, candidates, 2 - candidates) * center
        values = log_std - (candidates - 1) * jacobian
        return np.where(np.isfinite(values), values, np.inf)

    return _find_minima(compute_negative_likelihood, center.shape)


def _compute_row_means(values: Floats, weights: Floats | None) -> Floats:
    average: Floats = np.average(values, 1, weights, keepdims=True)
    return average


def _find_minima(function: Callable[[Floats], Floats], shape: tuple[int, ...]) -> Floats:
    """Minimize a vectorized unimodal `function` by golden-section search."""

    def evaluate(x: Floats) -> Array:
        return np.array([x, function(x)])

    # Each point is a pair of x and function(x).
    low, middle, high = (evaluate(np.full(shape, x)) for x in (-1.0, 1.0, 3.0))
    while True:
        is_in_range = np.maximum(-low[0], high[0]) < 1e6
        is_unbracketed = is_in_range & (np.minimum(low[1], high[1]) < middle[1])
        if not is_unbracketed.any():
            break
        width, leftwards = high[0] - low[0], low[1] < high[1]
        further = evaluate(np.where(leftwards, low[0] - width, high[0] + width))
        moved = np.where(leftwards, (further, low, middle), (middle, high, further))
        low, middle, high = np.where(is_unbracketed, moved, (low, middle, high))
    while np.any(is_wide := high[0] - low[0] > 1e-8 * np.maximum(1, abs(middle[0]))):
        far = np.where(middle[0] - low[0] > high[0] - middle[0], low[0], high[0])
        probe = evaluate(far + (middle[0] - far) * _GOLDEN)
        is_left, is_better = probe[0] < middle[0], probe[1] < middle[1]
        better = np.where(is_left, (low, probe, middle), (middle, probe, high))
        worse = np.where(is_left, (probe, middle, high), (low, middle, probe))
        narrowed = np.where(is_better, better, worse)
        low, middle, high = np.where(is_wide, narrowed, (low, middle, high))
    minima: Floats = middle[0]
    return minima
