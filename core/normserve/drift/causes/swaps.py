"""Detects swapped columns."""

from collections.abc import Iterator

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.drift.causes.context import DiagnosisContext, Finding
from normserve.drift.causes.similarity import HistogramSimilarity
from normserve.drift.causes.units import estimate_factors

# The cost of the search is quadratic in the number of features.
_MAX_COMPARED_FEATURES = 512
_MAX_PAIRS = 10


def find_swapped_features(context: DiagnosisContext) -> Iterator[Finding]:
    """Find pairs, and then larger sets, of features that each resemble another one's fit."""
    metrics, similarity = context.metrics, context.similarity
    is_candidate = context.is_candidate & context.has_sufficient_evidence
    is_anomalous = similarity.is_anomalous
    if isinstance(similarity, HistogramSimilarity):
        is_anomalous = is_anomalous | (
            metrics.is_out_of_range & (metrics.out_of_range_share > 0.15)
        )
    is_anomalous = is_anomalous & is_candidate & metrics.is_drifting
    # Anomalous features rank first. Their partners need not drift, since zeros match zeros.
    ranks = 2.0 * is_anomalous + metrics.is_drifting
    feature_indices = np.flatnonzero(
        is_candidate if is_anomalous.any() else is_candidate & metrics.is_drifting
    )
    feature_indices = np.sort(
        feature_indices[np.argsort(-ranks[feature_indices], kind="stable")[:_MAX_COMPARED_FEATURES]]
    )
    if len(feature_indices) < 2:
        return
    # One row per live feature, and one column per fitted feature.
    distances = similarity.compute_distance(
        similarity.live.select_features(feature_indices[:, None]), feature_indices
    )
    distances[_mask_indistinguishable_pairs(context, feature_indices)] = np.inf
    matches = _mask_matching_pairs(context, feature_indices, distances)
    distances, is_better = _evaluate_swaps(
        context, feature_indices, distances, is_anomalous[feature_indices]
    )
    pair_distances = np.where(is_better | (matches & matches.T), distances + distances.T, np.inf)
    is_displaced = matches.any(axis=1) | (
        is_anomalous[feature_indices] & np.isfinite(distances).any(axis=1)
    )
    for _ in range(_MAX_PAIRS):
        if np.isinf(pair_distances.min()):
            break
        pair = np.sort(np.unravel_index(pair_distances.argmin(), pair_distances.shape))
        pair_distances[pair] = pair_distances[:, pair] = np.inf
        is_displaced[pair] = False
        names = metrics.fitted.format_features(feature_indices[pair])
        yield Finding("swapped", feature_indices[pair], f"These look swapped: {names}.")
    # Look for a permutation of more than two features.
    nearest_indices = np.unique(distances.argmin(axis=1)[is_displaced])
    if is_displaced.sum() > 2 and is_displaced[nearest_indices].sum() > 0.7 * is_displaced.sum():
        names = metrics.fitted.format_features(feature_indices[is_displaced])
        message = f"The columns look swapped around: {names} each resemble another."
        yield Finding(
            "swapped", feature_indices[is_displaced], f"{message} Send their names with the data."
        )


def _mask_indistinguishable_pairs(context: DiagnosisContext, feature_indices: Array) -> Array:
    """Return the mask of feature pairs too similar in the fit for a swap to be detectable."""
    center, spread = (
        values[feature_indices] for values in context.metrics.fitted.center_and_spread
    )
    moment_distances = np.hypot(
        (center[:, None] - center) / spread, np.log(spread[:, None] / spread)
    )
    is_skewed = context.similarity.is_skewed[feature_indices]
    low = context.similarity.fitted.low[feature_indices]
    high = context.similarity.fitted.high[feature_indices]
    has_different_bounds = np.abs(low[:, None] - low) + np.abs(high[:, None] - high) > 0.3 * (
        high - low
    )
    is_similar = (
        (moment_distances < 0.15) & (is_skewed[:, None] == is_skewed) & ~has_different_bounds
    )
    return np.asarray(is_similar & ~np.eye(len(feature_indices), dtype=bool))


def _mask_matching_pairs(
    context: DiagnosisContext, feature_indices: Array, distances: Floats
) -> Array:
    """Return the mask of pairs in which one drifting feature closely matches the other's fit.

    One season of a feature may resemble another feature, but not that feature's full fit.
    """
    max_distance = (
        0.12 if context.is_drift_widespread else 0.25
    ) + 3 * context.metrics.standard_error[feature_indices, None]
    is_drifting = context.metrics.is_drifting[feature_indices]
    return np.asarray(
        (distances < max_distance)
        & is_drifting[:, None]
        & is_drifting
        & ~np.eye(len(feature_indices), dtype=bool)
    )


def _evaluate_swaps(
    context: DiagnosisContext, feature_indices: Array, distances: Floats, is_anomalous: Array
) -> tuple[Floats, Array]:
    """Return refined `distances`, and the mask of pairs that a swap explains best."""
    similarity = context.similarity
    is_suspect = is_anomalous[:, None] | is_anomalous
    factor_distance = np.where(is_anomalous, estimate_factors(context, feature_indices)[1], np.inf)
    if isinstance(similarity, HistogramSimilarity):
        distances = distances + similarity.compute_divergences(feature_indices)
        self_distance = distances.diagonal().copy()
        is_unmatched = np.isinf(self_distance) & context.metrics.is_drifting[feature_indices]
        is_suspect |= is_unmatched[:, None] & is_unmatched
        # Prefer a swap to a scale factor. Within one season, one of the two features may also match
        # the wrong column slightly better.
        factor_distance = factor_distance + 3
        max_distance = self_distance + np.minimum(self_distance / 2, 1)
    else:
        self_distance = distances.diagonal().copy()
        # Without histograms, both features must improve. Constants are excluded, since they match
        # almost anything.
        is_constant = (similarity.live.std[feature_indices] == 0) & np.isfinite(self_distance)
        distances = np.where(is_constant[:, None], np.inf, distances)
        max_distance = self_distance - 0.3
    np.fill_diagonal(distances, np.inf)
    alternative_distance = np.minimum(self_distance, factor_distance)
    is_no_worse = distances < max_distance[:, None]
    is_improvement = (
        distances + distances.T < alternative_distance[:, None] + alternative_distance - 0.5
    )
    return distances, is_suspect & is_improvement & is_no_worse & is_no_worse.T
