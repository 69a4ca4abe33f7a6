"""Tests whether inputs could be a subpopulation of the fitted data, such as a season or a region.

A fault is reported only if the raw input is not a plausible subpopulation, and the input with the
fault inverted is one. The first condition excludes seasonal variation, and the second excludes a
real change of the distribution.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.drift.metrics import DriftMetrics
from normserve.stats.profile import BINS, LOG_MAGNITUDES, ZERO_BIN, count_by_magnitude

# A subpopulation is at least 1/20 of the fit, so no bin's share can grow more than 20-fold in it.
MAX_CONCENTRATION = 20
# Seasonal variation does not reduce the std to this share of the fitted one. A factor of 10 does.
COLLAPSED_SPREAD_RATIO = 0.13
MIN_NONZERO_COUNT = 8


class FeatureStatistics(NamedTuple):
    """The moments and extremes of some values."""

    mean: Floats
    std: Floats
    low: Floats
    high: Floats

    def apply_affine(self, gain: Floats | float, offset: Floats | float = 0.0) -> FeatureStatistics:
        bounds = self.low * gain + offset, self.high * gain + offset
        mean = self.mean * gain + offset
        std = self.std * np.abs(gain)
        return FeatureStatistics(mean, std, np.minimum(*bounds), np.maximum(*bounds))

    def select_features(self, features: Array) -> FeatureStatistics:
        return FeatureStatistics(*(values[features] for values in self))

    @property
    def max_magnitude(self) -> Floats:
        return np.maximum(-self.low, self.high)


@dataclass(frozen=True, eq=False)
class BaselineSimilarity(ABC):
    """Compares live inputs with subpopulations of the fit. Arrays have one value per feature."""

    metrics: DriftMetrics

    @cached_property
    @abstractmethod
    def foreign_share(self) -> Floats:
        """The share of live values that no subpopulation of the fit could contain."""

    @cached_property
    @abstractmethod
    def has_collapsed(self) -> Array:
        """The mask of features whose std has collapsed, in a region with little fitted data."""

    @abstractmethod
    def is_resting_value(self, value: Floats, features: Array) -> Array:
        """Return where `value` is one that `features` may hold for long, like rainfall at 0."""

    @cached_property
    def live(self) -> FeatureStatistics:
        moments = self.metrics.live.moments
        return FeatureStatistics(self.metrics.mean, self.metrics.std, moments.min, moments.max)

    @cached_property
    def fitted(self) -> FeatureStatistics:
        fitted = self.metrics.fitted
        low, high = (
            np.where(fitted.is_range, bound, np.nan) for bound in (fitted.low, fitted.high)
        )
        return FeatureStatistics(fitted.mean, fitted.std, low, high)

    @cached_property
    def is_binary(self) -> Array:
        """The mask of features with two fitted values, which maximizes the variance."""
        mean, std, low, high = self.fitted
        return np.asarray((std > 0) & (std**2 > (1 - 1e-6) * (mean - low) * (high - mean)))

    @cached_property
    def is_skewed(self) -> Array:
        """The mask of single-signed features whose values are mostly far below their maximum."""
        mean, std, low, high = self.fitted
        by_moments = np.isnan(low) & (std < 30 * mean)
        return np.asarray(
            ((low >= 0) | (high <= 0) | by_moments) & self.metrics.fitted.has_wide_spread
        )

    @cached_property
    def nonzero_count(self) -> Array:
        """The number of nonzero live values."""
        is_tiny = self.live.max_magnitude < 1e-7
        zeros = self.metrics.live.magnitude_counts[:, ZERO_BIN]
        zero_extreme_counts = (
            self.metrics.live.extreme_counts * (np.column_stack(self.live[2:]) == 0)
        ).max(axis=1)
        return np.asarray(self.metrics.value_count - np.where(is_tiny, zero_extreme_counts, zeros))

    @cached_property
    def is_anomalous(self) -> Array:
        """The mask of features that are not a plausible subpopulation of the fit."""
        return np.asarray((self.foreign_share > 0.25) | self.has_collapsed)

    @cached_property
    def magnitude_ratio(self) -> Floats:
        """The ratio of the live magnitude to the fitted magnitude."""
        live, fitted = self.live, self.fitted
        by_moments = np.hypot(live.mean, live.std) / np.hypot(fitted.mean, fitted.std)
        by_range = live.max_magnitude / fitted.max_magnitude
        return np.where(np.isnan(by_moments) | self.is_binary, by_range, by_moments)

    def compute_distance(self, statistics: FeatureStatistics, features: Array) -> Floats:
        """Return the distance of `statistics` from the fit, or inf if it is no subpopulation.

        The last axis of `statistics` corresponds to the feature indices in `features`.
        """
        _, std, low, high = self.fitted.select_features(features)
        center, spread = (values[features] for values in self.metrics.fitted.center_and_spread)
        is_skewed = self.is_skewed[features]
        shift = np.abs(statistics.mean - center) / spread
        ratio = statistics.std / spread
        # Live values can exceed the fitted range, especially in a long tail.
        has_tails = is_skewed | (high - low > 12 * std)
        margin = (high - low) * np.where(has_tails, 3, 0.35)
        below = np.where(is_skewed & (low >= 0), 0.01 * (high - low), margin)
        is_outside = (statistics.low < low - below) | (statistics.high > high + margin)
        # Without its rare large values, a skewed feature has little of its spread.
        lacks_outliers = (
            is_skewed & (statistics.std > 0.35 * np.abs(statistics.mean)) & (ratio > 0.02)
        )
        lacks_outliers |= np.isnan(std) & (ratio > 0.03)
        is_plausible = (shift < 3) & (ratio < 3.5) & ((ratio > 0.15) | lacks_outliers) & ~is_outside
        excursion = np.fmax(np.maximum(low - statistics.low, statistics.high - high) / margin, 0)
        distance = np.where(is_plausible, np.hypot(shift, np.log(ratio)) + 1.5 * excursion, np.inf)
        is_at_rest = (statistics.low == statistics.high) & self.is_resting_value(
            statistics.low, features
        )
        return np.where(is_at_rest, 1.0, distance)

    def _match_bounds_and_zero(self, value: Floats, features: Array) -> tuple[Array, ...]:
        """Return three masks: where `value` is the fitted minimum, the fitted maximum, and 0."""
        _, std, low, high = self.fitted.select_features(features)
        tolerance = 1e-5 * np.fmax(high - low, std)
        return tuple(np.abs(value - reference) <= tolerance for reference in (low, high, 0))


# Zero or a bound of the range is a resting value if it has at least this share of the fit.
_RESTING_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class HistogramSimilarity(BaselineSimilarity):
    """Similarity to a fit with known histograms: one by value, one by sign and magnitude."""

    shares: Floats
    magnitude_shares: Floats

    @cached_property
    def foreign_share(self) -> Floats:
        live, sample_count = self.metrics.live, self.metrics.fitted.sample_count
        by_value = _compute_unexplained_share(
            live.counts, np.pad(self.shares, ((0, 0), (1, 1))), sample_count
        )
        by_magnitude = _compute_unexplained_share(
            live.magnitude_counts, self.magnitude_shares, sample_count
        )
        return np.asarray(np.fmax(by_value, np.fmax(by_magnitude, self._nonzero_foreign_share)))

    @cached_property
    def has_collapsed(self) -> Array:
        live = self.metrics.live
        by_value = (self.shares * _mask_occupied_range(live.counts[:, 1:-1])).sum(axis=1)
        by_magnitude = (self.magnitude_shares * _mask_occupied_range(live.magnitude_counts)).sum(
            axis=1
        )
        # A fit with both signs has much mass around zero, but no subpopulation stays there.
        stays_near_zero = (
            (self.fitted.low < 0) & (self.fitted.high > 0) & (self.magnitude_ratio < 0.3)
        )
        # A larger share of zeros also reduces the std, regardless of the other values.
        ratio = self.metrics.spread_ratio / np.sqrt(np.fmin(self.nonzero_ratio, 1))
        is_collapsed = (
            (ratio > 0)
            & (ratio < COLLAPSED_SPREAD_RATIO)
            & (self.nonzero_count >= 2 * MIN_NONZERO_COUNT)
        )
        return np.asarray(
            is_collapsed & ((np.minimum(by_value, by_magnitude) < 0.15) | stays_near_zero)
        )

    def is_resting_value(self, value: Floats, features: Array) -> Array:
        is_low, is_high, is_zero = self._match_bounds_and_zero(value, features)
        at_low, at_high, at_zero = self._resting_shares[:, features] >= _RESTING_SHARE
        has_bounds_only = self.is_binary[features] | (self.fitted.std[features] == 0)
        is_frequent = (is_low & at_low) | (is_high & at_high) | (is_zero & at_zero)
        return np.asarray(is_frequent | ((is_low | is_high) & has_bounds_only))

    @cached_property
    def magnitude_ratio(self) -> Floats:
        # Where values span orders of magnitude, their mean logarithm is far steadier.
        live_shares, fitted_shares = map(
            _compute_nonzero_shares, (self.metrics.live.magnitude_counts, self.magnitude_shares)
        )
        uses_log_magnitude = self.metrics.fitted.has_wide_spread & ~self.is_binary
        uses_log_magnitude &= _has_resolvable_magnitudes(self.fitted) & _has_resolvable_magnitudes(
            self.live
        )
        return np.where(
            uses_log_magnitude,
            np.exp((live_shares - fitted_shares) @ LOG_MAGNITUDES),
            super().magnitude_ratio,
        )

    @cached_property
    def nonzero_ratio(self) -> Floats:
        """The ratio of the live share of nonzero values to the fitted share."""
        return np.asarray(
            self.nonzero_count / self.metrics.value_count / (1 - self.magnitude_shares[:, ZERO_BIN])
        )

    @cached_property
    def share_below_live_range(self) -> Floats:
        """The share of nonzero fitted values with a smaller magnitude than any live value."""
        live_shares, fitted_shares = map(
            merge_signs, (self.metrics.live.magnitude_counts, self.magnitude_shares)
        )
        return np.asarray(
            (fitted_shares * (live_shares.cumsum(axis=1) == 0)).sum(axis=1)
            / fitted_shares.sum(axis=1)
        )

    def compute_divergences(self, features: Array) -> Floats:
        """Return the KL divergences of live (rows) from fitted (columns) magnitude histograms."""
        magnitude_counts = self.metrics.live.magnitude_counts[features]
        shares = self.magnitude_shares[features]
        live_shares = magnitude_counts / magnitude_counts.sum(axis=1, keepdims=True)
        entropy = (live_shares * np.log(live_shares + 1e-9)).sum(axis=1, keepdims=True)
        divergences = np.nan_to_num(entropy - live_shares @ np.log(shares + 1e-3).T).clip(0)
        # In sparse features, the magnitudes of the few nonzero values must match too.
        unseen = (
            _compute_nonzero_shares(magnitude_counts) @ (_compute_nonzero_shares(shares) < 0.002).T
        )
        return np.where(unseen > 0.35, np.inf, divergences)

    @property
    def _nonzero_foreign_share(self) -> Floats:
        """The foreign share among the nonzero values, which zeros would otherwise dilute."""
        metrics = self.metrics
        sample_count = metrics.fitted.sample_count * (1 - self.magnitude_shares[:, ZERO_BIN])
        live_shares, fitted_shares = map(
            _compute_nonzero_shares, (metrics.live.magnitude_counts, self.magnitude_shares)
        )
        outside = (
            np.minimum(metrics.out_of_range_share * metrics.value_count / self.nonzero_count, 1)
            - 2 / sample_count
        )
        is_known = (self.nonzero_count >= MIN_NONZERO_COUNT) & _has_resolvable_magnitudes(
            self.fitted
        )
        return np.where(
            is_known,
            np.fmax(_compute_unexplained_share(live_shares, fitted_shares, sample_count), outside),
            np.nan,
        )

    @cached_property
    def _resting_shares(self) -> Floats:
        """The approximate shares of the fit at its minimum, at its maximum, and at 0."""
        fitted = self.metrics.fitted
        shares = []
        all_valid = np.ones((1, fitted.feature_count), bool)
        for value in fitted.low, fitted.high, np.zeros(fitted.feature_count):
            by_value = (fitted.grid.count_values(value[None], all_valid) * self.shares).sum(axis=1)
            by_magnitude = (count_by_magnitude(value[None], all_valid) * self.magnitude_shares).sum(
                axis=1
            )
            shares.append(np.minimum(by_value, by_magnitude))
        return np.array(shares)


def merge_signs(magnitude_counts: Array) -> Array:
    """Return the nonzero bins of `magnitude_counts` in ascending order, summed over both signs."""
    return np.asarray(
        magnitude_counts[..., ZERO_BIN + 1 :] + magnitude_counts[..., ZERO_BIN - 1 : 0 : -1]
    )


def _has_resolvable_magnitudes(statistics: FeatureStatistics) -> Array:
    """Return the mask of features whose magnitudes are within the histogram's range."""
    return np.asarray((statistics.max_magnitude > 1e-6) & (statistics.max_magnitude < 1e9))


def _compute_unexplained_share(counts: Array, shares: Floats, sample_count: Floats) -> Floats:
    """Return the share of `counts` in excess of what a subpopulation of the fit can have.

    `shares` is the fitted histogram, computed from `sample_count` values.
    """
    live_shares = counts / counts.sum(axis=1, keepdims=True)
    is_nonempty = np.pad(shares > 0, ((0, 0), (1, 1)))
    # A bin among or beside the filled ones may be empty by chance.
    is_near = _mask_occupied_range(is_nonempty[:, :-2] | is_nonempty[:, 2:])
    fitted_shares = np.maximum(shares, is_near * 0.3 / sample_count[:, None])
    return np.asarray((live_shares - MAX_CONCENTRATION * fitted_shares).clip(0).sum(axis=1))


def _mask_occupied_range(counts: Array) -> Array:
    """Return the mask of bins from the first nonempty one to the last, in each row of `counts`."""
    forward, backward = (
        np.cumsum(oriented_counts, axis=1) > 0 for oriented_counts in (counts, counts[:, ::-1])
    )
    return np.asarray(forward & backward[:, ::-1])


def _compute_nonzero_shares(weights: Array) -> Floats:
    """Return each bin's share among the values that are not zero."""
    nonzero = weights * (np.arange(BINS) != ZERO_BIN)
    return np.asarray(nonzero / nonzero.sum(axis=1, keepdims=True))


class ParameterSimilarity(BaselineSimilarity):
    """Similarity to a fit with only a known mean and std, or only known bounds.

    It flags only inputs that are anomalous for fitted data of any distribution.
    """

    @cached_property
    def foreign_share(self) -> Floats:
        metrics = self.metrics
        if metrics.fitted.is_range:
            outside = (
                metrics.out_of_range_share
                * metrics.value_count
                / np.maximum(self.nonzero_count, MIN_NONZERO_COUNT)
            )
        else:
            outside = np.where(
                (metrics.out_of_range_share > 0.99) & np.isnan(self.fitted.std), 1.0, 0.0
            )
        # No subpopulation has a mean squared z-score above `MAX_CONCENTRATION`. In sparse features
        # the limit is squared, since rare bursts can concentrate in a smaller subpopulation.
        max_squared_distance = MAX_CONCENTRATION ** np.where(
            2 * self.nonzero_count < metrics.value_count, 2, 1
        )
        is_far = metrics.mean_shift**2 + metrics.spread_ratio**2 > max_squared_distance
        return np.asarray(np.fmax(is_far, np.minimum(outside, 1.0)))

    @cached_property
    def has_collapsed(self) -> Array:
        live, (mean, std, low, high) = self.live, self.fitted
        by_range = 5 * (live.high - live.low) / (high - low)
        ratio = np.where(np.isnan(std), by_range, self.metrics.spread_ratio)
        # Skewed data can lack outliers for long periods, and a single outlier can define the range.
        may_lack_outliers = (live.low >= 0) & (live.std > 0.5 * live.mean)
        may_lack_outliers |= np.isnan(std) & (live.low >= low) & (low >= 0)
        is_tiny = live.high < np.fmax(0.1 * np.hypot(mean, std), 0.002 * high)
        is_known = (
            (ratio > 0)
            & (self.nonzero_count >= MIN_NONZERO_COUNT)
            & self.metrics.fitted.is_measured
        )
        return np.asarray(
            np.where(may_lack_outliers, is_tiny, ratio < COLLAPSED_SPREAD_RATIO) & is_known
        )

    def is_resting_value(self, value: Floats, features: Array) -> Array:
        is_low, is_high, is_zero = self._match_bounds_and_zero(value, features)
        mean, std, _, _ = self.fitted.select_features(features)
        is_set_flag = np.isclose(std**2, (value - mean) * mean, 1e-3, 0)
        may_have_zeros = ~((std < np.abs(mean) / 2) | (std > 30 * np.abs(mean)))
        return np.asarray(is_low | is_high | is_set_flag | (is_zero & may_have_zeros))
