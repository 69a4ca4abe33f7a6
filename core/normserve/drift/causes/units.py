"""Detects inputs that are scaled by a constant factor, as after a change of unit."""

from collections.abc import Iterator

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.drift.causes.context import DiagnosisContext, Finding
from normserve.drift.causes.similarity import BaselineSimilarity, HistogramSimilarity, merge_signs
from normserve.stats.profile import LOG_MAGNITUDES, ZERO_BIN

_MAX_FACTORS = 10
# Smaller factors also occur naturally, and are reported only if most values are foreign to the fit.
_LARGE_FACTOR = 8


def find_scaled_features(context: DiagnosisContext) -> Iterator[Finding]:
    """Find features that match the fit after division by a factor, grouped by that factor."""
    metrics, foreign_share = context.metrics, context.similarity.foreign_share
    feature_indices = np.flatnonzero(
        _is_off_scale(context.similarity) & context.is_candidate & context.has_sufficient_evidence
    )
    if not len(feature_indices):
        return
    factors, distances = estimate_factors(context, feature_indices)
    is_conclusive = (foreign_share[feature_indices] > 0.6) & (not context.is_drift_widespread)
    remaining = np.isfinite(distances) & (_exceeds_ratio(factors, _LARGE_FACTOR) | is_conclusive)
    for _ in range(_MAX_FACTORS):
        if not remaining.any():
            return
        median_factor = np.sort(factors[remaining])[remaining.sum() // 2]
        has_same_factor = remaining & (np.abs(factors / median_factor - 1) < 0.25)
        remaining &= ~has_same_factor
        feature_text = metrics.fitted.format_features(feature_indices[has_same_factor])
        yield Finding(
            "scaled",
            feature_indices[has_same_factor],
            _format_scale_message(float(np.median(factors[has_same_factor])), feature_text),
        )


def find_partly_scaled_features(context: DiagnosisContext) -> Iterator[Finding]:
    """Find a factor in some of the rows, as when only one of several callers is broken."""
    similarity = context.similarity
    if not isinstance(similarity, HistogramSimilarity):
        return
    live_statistics, fitted, live = similarity.live, similarity.fitted, context.metrics.live
    is_mixed = (similarity.foreign_share > 0.03) & (fitted.low >= 0) & (live_statistics.low >= 0)
    for index in np.flatnonzero(is_mixed & context.is_candidate & context.has_enough_rows)[
        :_MAX_FACTORS
    ].tolist():
        live_counts = merge_signs(live.magnitude_counts[index])
        fitted_shares = merge_signs(similarity.magnitude_shares[index])
        nonempty_bins = np.flatnonzero(live_counts)
        # An empty bin must split the magnitudes into runs, of which only some occur in the fit.
        runs = np.split(nonempty_bins, np.flatnonzero(np.diff(nonempty_bins) > 1) + 1)
        fitted_runs, foreign_runs = (
            [run for run in runs if fitted_shares[run].any() == is_fitted]
            for is_fitted in (True, False)
        )
        if not (fitted_runs and foreign_runs):
            continue
        fitted_run, foreign_run = (
            max(candidate_runs, key=lambda run: live_counts[run].sum())
            for candidate_runs in (fitted_runs, foreign_runs)
        )
        log_magnitudes = [
            np.average(LOG_MAGNITUDES[ZERO_BIN + 1 + run], weights=live_counts[run])
            for run in (fitted_run, foreign_run)
        ]
        factor = 10.0 ** round((log_magnitudes[1] - log_magnitudes[0]) / np.log(10))
        count = live_counts[foreign_run].sum()
        extreme, extreme_index = (
            (live_statistics.high, 1) if factor > 1 else (live_statistics.low, 0)
        )
        is_varied = live.extreme_counts[index, extreme_index] < count / 2 or extreme[index] == 0
        is_in_range = fitted.low[index] / 1.2 <= extreme[index] / factor <= fitted.high[index] * 1.2
        if count >= max(50, 0.04 * live_counts.sum()) and is_varied and is_in_range:
            features = np.array([index])
            share = count / live_counts.sum()
            feature_text = f"{share:.0%} of {context.metrics.fitted.format_features(features)}"
            yield Finding("scaled", features, _format_scale_message(factor, feature_text))


def find_scaled_group_features(context: DiagnosisContext) -> Iterator[Finding]:
    """Find outputs far from their fitted scale. Per-group parameters obscure the exact cause."""
    metrics = context.metrics
    is_off_scale = _exceeds_ratio(metrics.spread_ratio, 6) | (np.abs(metrics.mean_shift) > 6)
    is_off_scale &= context.similarity.is_anomalous | (metrics.out_of_range_share > 0.01)
    feature_indices = np.flatnonzero(
        is_off_scale & metrics.is_drifting & context.is_candidate & context.has_sufficient_evidence
    )
    feature_text = metrics.fitted.format_features(feature_indices)
    description = f"The values are far off their fitted scale in {feature_text}."
    hint = "Look for a wrong unit, a swapped column, a sentinel or a dead sensor."
    yield Finding("scaled", feature_indices, f"{description} {hint}")


def estimate_factors(context: DiagnosisContext, features: Array) -> tuple[Floats, Floats]:
    """Return the most likely factor of `features`, and their distances after dividing by it."""
    factors, distances = _estimate_round_factors(context.similarity, features)
    exact, error = _estimate_exact_factors(context, features)
    is_round = np.isfinite(distances) & (np.abs(np.log(exact / factors)) < error)
    is_exact = np.isfinite(exact) & ~is_round
    return np.where(is_exact, exact, factors), np.where(is_exact, 0.1, distances)


def _estimate_round_factors(
    similarity: BaselineSimilarity, features: Array
) -> tuple[Floats, Floats]:
    """Return the best factors of `features` and their distances, preferring powers of ten.

    Seasonal variation also changes the mean and the std, so these give only a rough estimate.
    """
    ratio = similarity.magnitude_ratio[features]
    is_skewed = similarity.is_skewed[features]
    powers_of_ten = 10 ** (np.round(np.log10(ratio)) + np.array([[-1], [0], [1]]))
    candidates = np.vstack([powers_of_ten, ratio])
    penalties = np.array([[0], [0], [0], [1.2]])
    log_errors = np.abs(np.log(candidates / ratio))
    is_possible = _exceeds_ratio(candidates, _LARGE_FACTOR) & (
        log_errors < np.log(np.where(is_skewed, 4, 7))
    )
    is_possible &= similarity.nonzero_count[features] > 0
    distances = similarity.compute_distance(
        similarity.live.select_features(features).apply_affine(1 / candidates), features
    )
    distances[~is_possible] = np.inf
    ranks = np.where(is_skewed & np.isfinite(distances), log_errors, distances) + penalties
    best = ranks.argmin(axis=0), np.arange(len(features))
    return candidates[best], distances[best]


def _estimate_exact_factors(context: DiagnosisContext, features: Array) -> tuple[Floats, Floats]:
    """Return the factor by which both mean and spread changed, else NaN, and its relative error."""
    similarity = context.similarity
    noise = 3 * context.metrics.standard_error[features]
    live = similarity.live.select_features(features)
    fitted = similarity.fitted.select_features(features)
    # The ratio of the means is the more stable estimate, unless they are near zero.
    has_nonzero_mean = np.abs(fitted.mean) > 0.3 * fitted.std
    factors = np.where(has_nonzero_mean, live.mean / fitted.mean, live.std / fitted.std)
    rescaled = live.apply_affine(1 / factors)
    is_consistent = np.abs(np.log(rescaled.std / fitted.std)) < 0.06 + noise
    is_consistent &= np.abs(rescaled.mean - fitted.mean) < (0.06 + noise) * fitted.std
    is_consistent &= ~_exceeds_ratio(factors / similarity.magnitude_ratio[features], 3)
    is_consistent &= np.where(factors > 0, _exceeds_ratio(factors, 1.7), np.abs(factors + 1) < 0.1)
    by_noise = noise * np.where(has_nonzero_mean, fitted.std / np.abs(fitted.mean), 1)
    by_rarity = (
        3
        * fitted.std
        / np.hypot(fitted.mean, fitted.std)
        / similarity.nonzero_count[features] ** 0.5
    )
    error = np.maximum(0.03 + np.maximum(by_noise, by_rarity), 0.4 * similarity.is_skewed[features])
    return np.where(is_consistent, factors, np.nan), error


def _is_off_scale(similarity: BaselineSimilarity) -> Array:
    """Return the mask of features whose magnitude is outside any seasonal variation."""
    metrics, foreign_share = similarity.metrics, similarity.foreign_share
    is_far = _exceeds_ratio(similarity.magnitude_ratio, 4.5)
    is_off_scale = (foreign_share > np.where(is_far, 0.25, 0.45)) | similarity.has_collapsed
    if isinstance(similarity, HistogramSimilarity):
        is_off_scale |= (is_far & _has_tail_shifted(similarity)) | _is_proportionally_scaled(
            similarity
        )
    # An offset preserves the std, and leaves no value at zero.
    is_offset = ~_exceeds_ratio(metrics.spread_ratio, 1.35) & (
        similarity.nonzero_count > 0.9 * metrics.value_count
    )
    is_offset &= similarity.live.mean * similarity.fitted.mean > 0
    return np.asarray(is_off_scale & ~is_offset)


def _has_tail_shifted(similarity: HistogramSimilarity) -> Array:
    """Return the mask of long-tailed features in which all magnitudes have shifted.

    A long tail can contain values ten times as large, but a natural extreme such as a flood stays
    at one level.
    """
    metrics, live, fitted = similarity.metrics, similarity.live, similarity.fitted
    min_variation = np.minimum(1, 0.6 * fitted.std / np.abs(fitted.mean))
    has_levels = (live.std > min_variation * np.abs(live.mean)) & (similarity.nonzero_count >= 12)
    has_levels &= similarity.nonzero_count > metrics.live.extreme_counts[:, 1]
    has_grown = (similarity.share_below_live_range > 0.2) | (metrics.out_of_range_share > 0.01)
    # A seasonal decline, as of solar radiation in winter, also changes the share of zeros.
    has_shrunk = (similarity.foreign_share > 0.02) & ~_exceeds_ratio(similarity.nonzero_ratio, 1.2)
    has_shifted = np.where(similarity.magnitude_ratio > 1, has_grown, has_shrunk)
    return np.asarray(similarity.is_skewed & has_levels & has_shifted)


def _is_proportionally_scaled(similarity: HistogramSimilarity) -> Array:
    """Return where mean and std changed by a similar large factor, with the same share of zeros."""
    metrics = similarity.metrics
    by_mean = similarity.live.mean / similarity.fitted.mean
    is_far = (
        (by_mean > 0) & _exceeds_ratio(by_mean, 6.5) & _exceeds_ratio(similarity.magnitude_ratio, 3)
    )
    differs = _exceeds_ratio(by_mean / metrics.spread_ratio, 1.6) | _exceeds_ratio(
        similarity.nonzero_ratio, 1.2
    )
    return np.asarray(is_far & ~differs & metrics.is_drifting)


def _exceeds_ratio(ratios: Floats, limit: float) -> Array:
    """Return where the magnitude of `ratios` is above `limit` or below `1 / limit`."""
    return np.asarray(np.abs(np.log(np.abs(ratios))) > np.log(limit))


def _format_scale_message(factor: float, feature_text: str) -> str:
    if factor < 0:
        return f"The sign looks flipped in {feature_text}."
    verb, size = ("multiplied", factor) if factor >= 1 else ("divided", 1 / factor)
    rounded = float(f"{size:.2g}")
    factor_text = "255 (0..1 against 0..255)" if abs(size / 255 - 1) < 0.12 else f"{rounded:g}"
    description = (
        f"The input looks {verb} by a constant factor of about {factor_text} in {feature_text}."
    )
    return f"{description} Check the unit."
