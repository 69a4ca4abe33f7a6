"""Per-sample formulas: the NumPy reference of the sample kernel, which is also exported.

Each takes float64 `samples`, which it may overwrite, and the `axes` of one sample. Statistics
ignore NaN.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array, DType, Floats, is_constant
from normserve.data.layout import Ints
from normserve.engine.traceable_ops import is_traced, refuse, sort_samples, take_along_axis

CENTERS = ("mean", "median", "min", "last", "none")
SCALES = ("std", "mean_abs", "mad", "range")
NORMS = ("l1", "l2", "max")
INFINITE_SAMPLE_MESSAGE = (
    "A sample holds infinity, so it has no norm or mean. Replace it with NaN, or mask it."
)
SMALLEST_NORMAL = 2.0**-1022


class NormRule(NamedTuple):
    """Divides each sample by its norm."""

    norm: str
    epsilon: float
    keep_tiny: bool

    def get_tiny_threshold(self, source: DType) -> float:
        """Return the norm below which a sample of the input dtype `source` is left unchanged."""
        return self.keep_tiny * 10 * float(np.finfo(source if source.kind == "f" else float).eps)

    def normalize(self, samples: Floats, axes: Ints, source: DType) -> Floats:
        """Divide `samples` by their norms, in place. `source` is the input dtype."""
        unit = _floor_power_of_two(np.fmax.reduce(np.abs(samples), axes, keepdims=True))
        samples /= unit
        magnitudes = np.abs(samples)
        magnitudes[np.isnan(magnitudes)] = 0.0
        if self.norm == "l2":
            norms = np.sqrt(np.square(magnitudes, out=magnitudes).sum(axes, keepdims=True))
        elif self.norm == "l1":
            norms = magnitudes.sum(axes, keepdims=True)
        else:
            norms = np.fmax.reduce(magnitudes, axes, keepdims=True)
        samples /= np.where(norms > 0, np.maximum(norms, self.epsilon / unit), 1.0)
        if self.keep_tiny:
            is_tiny = norms * unit < self.get_tiny_threshold(source)
            samples *= np.where(is_tiny, np.maximum(norms * unit, self.epsilon), 1.0)
        return samples


class SampleStatistics(NamedTuple):
    """The statistics of each sample under a `WindowRule`, in multiples of `unit`."""

    unit: Floats
    # The center is `origin + offset`. The split preserves a small spread around a large mean.
    origin: Floats
    offset: Floats
    # 0 if the spread is only rounding error, and NaN for a sample without values.
    spread: Floats
    # Only apply needs it.
    is_constant: Array = np.zeros((), bool)


class WindowRule(NamedTuple):
    """Subtracts a center from each sample, and divides it by a scale."""

    center: str
    scale: str
    # The quantiles that replace the minimum and the maximum in `min` and `range`.
    quantiles: tuple[float, float] | None
    epsilon: float

    @property
    def needs_sort(self) -> bool:
        return self.center == "median" or self.scale == "mad" or self.quantiles is not None

    def normalize(self, samples: Floats, axes: Ints, source: DType) -> Floats:
        """Center and scale `samples`, in place."""
        statistics = self.compute_statistics(samples, axes)
        divisor = self._stabilize_scale(statistics.spread, statistics.unit)
        if self.center != "none":  # Map the rounding error of a constant sample to 0.
            divisor = np.where(statistics.is_constant, np.inf, divisor)
        samples -= statistics.origin
        if self.center == "mean":
            samples -= statistics.offset
        samples /= divisor
        return samples

    def compute_center_and_scale(self, statistics: SampleStatistics) -> tuple[Floats, Floats]:
        """Return the `center` and `scale` with which `y * scale + center` inverts `normalize`."""
        scale = self._stabilize_scale(statistics.spread * statistics.unit, 1.0)
        scale = refuse(scale, np.isinf(scale), lambda: "The spread of a window overflows float64.")
        return (statistics.origin + statistics.offset) * statistics.unit, scale

    def compute_statistics(self, samples: Floats, axes: Ints) -> SampleStatistics:
        """Divide `samples` by their unit, in place, and return their statistics."""
        low, high = (ufunc.reduce(samples, axes, keepdims=True) for ufunc in (np.fmin, np.fmax))
        unit = _floor_power_of_two(np.maximum(-low, high))
        samples /= unit
        # Adding 0.0 turns -0.0 into 0.0, which makes the minimum deterministic.
        low, high = low / unit + 0.0, high / unit
        constant_mask, zeros = is_constant(low, high), np.where(unit > 0, 0.0, unit)
        count = np.count_nonzero(~np.isnan(samples), axes, keepdims=True)
        divisor: Array = np.maximum(count, 1)

        def compute_mean(values: Floats) -> Floats:
            total: Floats = np.nansum(values, axes, keepdims=True)
            return total / divisor

        if self.center == "mean" or self.scale == "std":
            deviations = samples - low
            mean = compute_mean(deviations)
        if self.needs_sort:
            quantile = _create_quantile_function(samples, axes, count)
        if self.center == "median" or self.scale == "mad":
            median = quantile(0.5)
        bottom, top = map(quantile, self.quantiles) if self.quantiles else (low, high)

        offset = zeros
        match self.center:
            case "mean":
                origin, offset = low, mean
            case "median":
                origin = median
            case "min":
                origin = bottom
            case "last":
                is_last = np.cumsum(~np.isnan(samples), axes[0]) == count
                origin = np.nansum(np.where(is_last, samples, 0.0), axes, keepdims=True)
            case _:
                origin = zeros
        match self.scale:
            case "std":
                deviations -= mean
                spread = np.where(
                    constant_mask, 0.0, np.sqrt(compute_mean(deviations * deviations))
                )
            case "mean_abs":
                spread = compute_mean(np.abs(samples))
            case "mad":
                spread = _create_quantile_function(np.abs(samples - median), axes, count)(0.5)
                spread = np.where(is_constant(median, median + spread), 0.0, spread)
            case _:
                spread = np.where(is_constant(bottom, top), 0.0, top - bottom)
        origin, spread = np.where(count > 0, origin, 0.0), np.where(count > 0, spread, np.nan)
        return SampleStatistics(unit, origin, offset, spread, constant_mask)

    def _stabilize_scale(self, spread: Floats, unit: Floats | float) -> Floats:
        """Return the scale of both apply and revert: `spread` with epsilon, or 1 if that is 0."""
        if self.epsilon:
            spread = np.hypot(spread, math.sqrt(self.epsilon) / unit)
        return np.where(spread > 0, spread, 1.0 / unit)


type Rule = NormRule | WindowRule


def _floor_power_of_two(largest: Floats) -> Floats:
    """Return a power of two near `largest`. Dividing by it keeps squares within float64."""
    is_infinite = np.isinf(largest)
    largest = np.where(largest > 0, np.maximum(largest, SMALLEST_NORMAL), 0.5)
    if is_traced(largest):  # A graph has no frexp.
        unit = 2.0 ** np.floor(np.log(largest) / math.log(2)).clip(-1022, 1023)
    else:
        unit = np.ldexp(0.5, np.frexp(largest)[1])
    return refuse(unit, is_infinite, lambda: INFINITE_SAMPLE_MESSAGE)


def _create_quantile_function(
    samples: Floats, axes: Ints, count: Array
) -> Callable[[float], Floats]:
    """Return a function from a rank to each sample's quantile, by NumPy's linear method."""
    sorted_samples, last = sort_samples(samples, axes), np.maximum(count - 1.0, 0.0)

    def compute_quantile(rank: float) -> Floats:
        position = last * rank
        below = np.floor(position)
        low, high = (
            take_along_axis(sorted_samples, index.astype(np.int64), max(axes))
            for index in (below, np.minimum(below + 1, last))
        )
        interpolated: Floats = low + (high - low) * (position - below)
        return interpolated

    return compute_quantile
