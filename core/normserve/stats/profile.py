"""The shape of each feature's distribution, as two histograms of a sample.

In the first, the bin width is a power of two, and bins start at a multiple of it. So the bins of
any subset of the data nest in those of the full data, and histograms merge exactly. The grid is
derived from the feature's extremes, so a profile contains only weights and no training value.

One outlier or a long tail puts all other values into one such bin. So the second histogram bins by
sign and magnitude, and each bin is four times as wide as the previous one.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.data.layout import Ints
from normserve.stats.moments import Moments
from normserve.stats.sampling import sample_rows

BINS = 64
# With more features than this, the profile would dominate the size of a blob.
MAX_FEATURES = 2**14
_MAX_ROWS, _MIN_ROWS, _MAX_VALUES = 1024, 128, 2**15
# Indexed by a float64's sign and half its exponent field. Resolves magnitudes from 1e-9 to 1e9.
_MAGNITUDES = np.arange(1024).clip(496, 527) - 496
ZERO_BIN = BINS // 2
_MAGNITUDE_BINS = ZERO_BIN + np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# The logarithm of the magnitude at the center of each bin.
LOG_MAGNITUDES = np.log(4) * (np.abs(np.arange(BINS) - ZERO_BIN) - 16)


class Grid(NamedTuple):
    """The bins of each feature, in row-major order. Bin `i` starts at `(start + i) * width`."""

    start: Floats
    width: Floats

    @staticmethod
    def from_bounds(low: Floats, high: Floats) -> Grid:
        is_finite = np.isfinite(low) & np.isfinite(high)
        low, high = np.where(is_finite, low, 0.0).ravel(), np.where(is_finite, high, 0.0).ravel()
        magnitude = np.maximum(np.abs(low), np.abs(high))
        min_width = np.maximum(high / (BINS - 2) - low / (BINS - 2), magnitude * 2.0**-40)
        width = np.ldexp(1.0, np.frexp(np.maximum(min_width, 1e-300))[1])
        return Grid(np.floor(low / width), width)

    def count_values(self, rows: Floats, is_counted: Array) -> Array:
        """Count the values of `rows` where `is_counted`. The end bins include all beyond them."""
        with np.errstate(all="ignore"):
            bins = rows * (1 / self.width)
            np.floor(bins, out=bins)
            bins -= self.start
            bins.clip(0, BINS - 1, out=bins)
        return _count_bins(bins, is_counted)


def count_by_magnitude(rows: Floats, is_counted: Array) -> Array:
    """Count the values of `rows` in bins of signed magnitude, in ascending order."""
    leading = np.ascontiguousarray(rows).view(np.int64) >> 53
    return _count_bins(_MAGNITUDE_BINS.take(leading), is_counted)


def _count_bins(bins: Array, is_counted: Array) -> Array:
    feature_count = bins.shape[1]
    bins += np.arange(feature_count) * BINS
    counted_bins = bins.ravel() if is_counted.all() else bins[is_counted]
    counts = np.bincount(counted_bins.astype(np.intp, copy=False), minlength=BINS * feature_count)
    return counts.reshape(-1, BINS)


def get_sample_size(feature_count: int) -> int:
    """Return the maximum number of rows to sample from a batch with `feature_count` features."""
    return max(_MIN_ROWS, min(_MAX_ROWS, _MAX_VALUES // feature_count))


def compute_profile(data: Array, axes: Ints, mask: Array | None, moments: Moments) -> Array | None:
    """Return the histograms, of shape (*features, 2 * BINS). Each sums to `moments.count`."""
    feature_count = moments.count.size
    if feature_count > MAX_FEATURES:
        return None
    values, valid_mask = sample_rows(data, axes, mask, get_sample_size(feature_count))
    is_counted = np.isfinite(values) if valid_mask is None else np.isfinite(values) & valid_mask
    values, is_counted = values.reshape(-1, feature_count), is_counted.reshape(-1, feature_count)
    grid = Grid.from_bounds(moments.min, moments.max)
    counts = np.hstack(
        [grid.count_values(values, is_counted), count_by_magnitude(values, is_counted)]
    )
    sample_weight = moments.count.ravel() / np.maximum(is_counted.sum(axis=0), 1)
    weights: Array = counts * sample_weight[:, None]
    return weights.reshape(*moments.shape, -1)


def merge_profiles(parts: Iterable[tuple[Array, Moments]], total: Moments) -> Array:
    """Merge the profiles in `parts`, on the grid that the extremes of `total` define."""
    grid = Grid.from_bounds(total.min, total.max)
    histograms = np.zeros((total.count.size, 2 * BINS))
    merged, magnitudes = histograms[:, :BINS], histograms[:, BINS:]
    for profile, moments in parts:
        part_grid = Grid.from_bounds(moments.min, moments.max)
        weights, part_magnitudes = np.hsplit(profile.reshape(histograms.shape), 2)
        magnitudes += part_magnitudes
        moved = (part_grid.start != grid.start) | (part_grid.width != grid.width)
        if not moved.any():
            merged += weights
            continue
        merged[~moved] += weights[~moved]
        # Rebin by centers, so that the sign is correct even if the ratio of widths underflows.
        ratio = np.maximum(part_grid.width[moved] / grid.width[moved], 1e-200)[:, None]
        centers = (part_grid.start[moved, None] + np.arange(BINS) + 0.5) * ratio
        bins = (np.floor(centers) - grid.start[moved, None]).clip(0, BINS - 1).astype(np.intp)
        bins += np.arange(len(bins))[:, None] * BINS
        rebinned = np.bincount(bins.ravel(), weights[moved].ravel(), bins.size)
        merged[moved] += rebinned.reshape(-1, BINS)
    return histograms.reshape(*total.shape, -1)
