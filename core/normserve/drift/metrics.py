"""Computes per-feature drift metrics, and tests them against the thresholds of a policy.

A feature drifts if a metric both exceeds its threshold and is statistically significant. The
significance level is corrected for the number of features, so that the false alarm rate does not
grow with the width of a table.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.drift.aggregates import InputAggregate
from normserve.drift.baseline import Baseline
from normserve.drift.policy import Policy

MIN_VALUE_COUNT = 100
MIN_EVIDENCE = 50
# The pixels of an image are so correlated that they count as only a few independent values.
EVIDENCE_PER_IMAGE = 2
_TESTS_PER_FEATURE = 4
_FALSE_ALARM_RATE = 1e-3
_PSI_GROUPS = 10


@dataclass(frozen=True, eq=False)
class DriftMetrics:
    """Compares live inputs with the fit. Use it under `np.errstate(all="ignore")`.

    Each array has one value per feature, or NaN where it cannot be computed.
    """

    fitted: Baseline
    live: InputAggregate
    policy: Policy
    ignored: Array

    @cached_property
    def value_count(self) -> Array:
        """The number of sampled values, excluding NaN."""
        return np.asarray(self.live.counts.sum(axis=1))

    @cached_property
    def sample_count(self) -> Array:
        return np.asarray(self.value_count + self.live.moments.missing)

    @cached_property
    def evidence(self) -> Floats:
        """The effective number of independent values in the sample."""
        return np.asarray(self.sample_count * (self.live.evidence / max(self.live.rows, 1)))

    @cached_property
    def has_enough_data(self) -> Array:
        return np.asarray((self.rows_needed == 0) & ~self.ignored)

    @cached_property
    def rows_needed(self) -> Floats:
        """The number of additional rows, or images, that each feature needs to be evaluated."""
        evidence_per_row = EVIDENCE_PER_IMAGE if self.fitted.is_image else 1
        by_evidence = np.ceil((MIN_EVIDENCE - self.evidence - 1e-6) / evidence_per_row)
        by_values = MIN_VALUE_COUNT - self.sample_count
        if self.fitted.is_image:
            by_values = np.minimum(by_values, np.maximum(by_evidence, 1))
        return np.asarray(np.maximum(by_values, by_evidence).clip(0))

    @cached_property
    def mean(self) -> Floats:
        return np.where(self.live.moments.count > 0, self.live.moments.mean, np.nan)

    @cached_property
    def std(self) -> Floats:
        return np.where(self.live.moments.count > 0, self.live.moments.std, np.nan)

    @cached_property
    def mean_shift(self) -> Floats:
        return (self.mean - self.fitted.mean) / self._fitted_std

    @cached_property
    def spread_ratio(self) -> Floats:
        return self.std / self._fitted_std

    @cached_property
    def out_of_range_share(self) -> Floats:
        """The share of values outside the baseline's bounds."""
        outside_count = self.live.counts[:, 0] + self.live.counts[:, -1]
        is_bounded = ~(np.isnan(self.fitted.low) & np.isnan(self.fitted.high))
        return np.where(is_bounded, outside_count / self.value_count, np.nan)

    @cached_property
    def missing_share(self) -> Floats:
        return np.asarray(self.live.moments.missing / self.sample_count)

    @cached_property
    def psi(self) -> Floats:
        """The population stability index, by value or by magnitude, whichever is larger."""
        fitted, live = self.fitted, self.live
        if fitted.shares is None or fitted.magnitude_shares is None:
            return np.full(fitted.feature_count, np.nan)
        by_value = self._compute_psi(np.pad(fitted.shares, ((0, 0), (1, 1))), live.counts)
        return np.asarray(
            np.maximum(by_value, self._compute_psi(fitted.magnitude_shares, live.magnitude_counts))
        )

    def _compute_psi(self, shares: Floats, counts: Array) -> Floats:
        """Compute the PSI of `counts` over up to ten bin groups of about equal fitted `shares`."""
        midpoints = np.nan_to_num(shares.cumsum(axis=1) - shares / 2)
        groups = (midpoints * _PSI_GROUPS).clip(0, _PSI_GROUPS - 1).astype(np.intp)
        # Empty bins at either end are merged into the nearest non-empty group.
        is_nonempty = shares > 0
        first = np.where(is_nonempty, groups, _PSI_GROUPS - 1).min(axis=1, keepdims=True)
        last = np.where(is_nonempty, groups, 0).max(axis=1, keepdims=True)
        groups = groups.clip(first, last)
        groups += np.arange(len(groups))[:, None] * _PSI_GROUPS

        def sum_by_group(weights: Array) -> Floats:
            sums = np.bincount(groups.ravel(), weights.ravel(), len(groups) * _PSI_GROUPS)
            return np.asarray(sums.reshape(-1, _PSI_GROUPS), np.float64)

        # A pseudocount of 0.5 per group keeps the logarithm finite, and equal on both sides.
        pseudocount_share = 0.5 / np.minimum(self.value_count, self.fitted.sample_count)[:, None]
        fitted_shares = sum_by_group(shares) + pseudocount_share
        live_shares = sum_by_group(counts) / self.value_count[:, None] + pseudocount_share
        return np.asarray(
            ((live_shares - fitted_shares) * np.log(live_shares / fitted_shares)).sum(axis=1)
        )

    @cached_property
    def is_stuck(self) -> Array:
        """The mask of constant features for which the fit predicts other values in the sample."""
        fitted, value = self.fitted, self.live.moments.min
        if fitted.shares is not None and fitted.magnitude_shares is not None:
            by_value = (fitted.shares * (self.live.counts[:, 1:-1] > 0)).sum(axis=1)
            by_magnitude = (fitted.magnitude_shares * (self.live.magnitude_counts > 0)).sum(axis=1)
            other_value_share = 1 - np.minimum(by_value, by_magnitude)
        else:
            # The fitted mean and std imply this minimum share of other values. If only a range is
            # known, 0 or either bound may be the mode.
            other_value_share = self.mean_shift**2 / (1 + self.mean_shift**2)
            inside = (fitted.low < value) & (value < fitted.high) & (value != 0) & fitted.is_range
            other_value_share = np.where(
                np.isnan(other_value_share), inside, other_value_share * fitted.is_measured
            )
        is_single_value = (value == self.live.moments.max) & (fitted.std != 0)
        return np.asarray(
            is_single_value
            & (other_value_share * np.minimum(self.evidence, fitted.count) > self.z_threshold**2)
        )

    @cached_property
    def has_excess_missing(self) -> Array:
        threshold = self.policy.missing
        return self._has_share_increased(
            self.missing_share, self.fitted.missing, threshold, self.evidence
        )

    @cached_property
    def z_threshold(self) -> float:
        """The critical z-score, corrected for all tests on all features."""
        return math.sqrt(
            2 * math.log(_TESTS_PER_FEATURE * self.fitted.feature_count / _FALSE_ALARM_RATE)
        )

    @cached_property
    def standard_error(self) -> Floats:
        """The standard error of `mean_shift`, assuming the fitted std."""
        return np.asarray(np.sqrt(1 / self._evidence_without_nan + 1 / self.fitted.count))

    @cached_property
    def has_shifted(self) -> Array:
        # Scaling by the live std prevents a single outlier from counting as a shift.
        noise_threshold = self.z_threshold * self.standard_error * np.fmax(self.spread_ratio, 1)
        threshold = self.policy.mean_shift * (1 if self.fitted.is_measured else 2)
        return np.asarray(np.abs(self.mean_shift) > np.maximum(threshold, noise_threshold))

    @cached_property
    def has_high_psi(self) -> Array:
        # Wilson and Hilferty's approximation of the chi-squared quantile.
        degrees_of_freedom = _PSI_GROUPS - 1
        variance = 2 / (9 * degrees_of_freedom)
        quantile = degrees_of_freedom * (1 - variance + self.z_threshold * math.sqrt(variance)) ** 3
        noise_threshold = quantile * (1 / self._evidence_without_nan + 1 / self.fitted.sample_count)
        return np.asarray(self.psi > np.maximum(self.policy.psi, noise_threshold))

    @cached_property
    def is_out_of_range(self) -> Array:
        expected = self.fitted.beyond + 2 / (self.fitted.count + 1)
        threshold = self.policy.out_of_range
        return self._has_share_increased(
            self.out_of_range_share, expected, threshold, self._evidence_without_nan
        )

    @cached_property
    def has_shrunk(self) -> Array:
        """The mask of features whose std has nearly vanished, where no histogram can show it."""
        is_tiny = (self.spread_ratio > 0) & (self.spread_ratio < 0.05)
        return np.asarray(is_tiny & np.isnan(self.psi) & self.fitted.is_measured)

    @cached_property
    def is_drifting(self) -> Array:
        has_changed = self.has_shifted | self.has_high_psi | self.is_out_of_range | self.has_shrunk
        is_faulty = self.is_stuck | self.has_extreme_values | self.has_excess_missing
        return np.asarray((has_changed | is_faulty) & self.has_enough_data)

    @property
    def can_be_evaluated(self) -> Array:
        return ~(
            np.isnan(self.mean_shift)
            & np.isnan(self.out_of_range_share)
            & np.isnan(self.spread_ratio)
        )

    @property
    def has_extreme_values(self) -> Array:
        """The mask of features with significantly many outliers far outside the fitted range."""
        fitted, count = self.fitted, self._evidence_without_nan
        max_chance_count = self.z_threshold**2 / 2 / np.minimum(1, np.log1p(fitted.count / count))
        is_significant = (
            (self.out_of_range_share > 0.01)
            & (self.out_of_range_share * count > max_chance_count)
            & (fitted.beyond == 0)
        )
        moments = self.live.moments
        overshoot = np.maximum(moments.max - fitted.high, fitted.low - moments.min)
        is_far = overshoot > 3 * (fitted.high - fitted.low)
        return np.asarray(is_significant & (is_far | (moments.count < self.value_count)))

    @cached_property
    def _fitted_std(self) -> Floats:
        return np.where(self.fitted.std > 0, self.fitted.std, np.nan)

    @cached_property
    def _evidence_without_nan(self) -> Floats:
        return np.asarray(self.evidence * (1 - self.missing_share))

    def _has_share_increased(
        self, share: Floats, fitted_share: Floats | float, threshold: float, count: Floats
    ) -> Array:
        pooled_share = (share + fitted_share) / 2
        noise_threshold = self.z_threshold * np.sqrt(
            pooled_share * (1 - pooled_share) * (1 / count + 1 / self.fitted.count)
        )
        return np.asarray(share - fitted_share > np.maximum(threshold, noise_threshold))
