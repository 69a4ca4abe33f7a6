"""Finds input that has been normalized already."""

from collections.abc import Iterator

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.drift.baseline import Baseline
from normserve.drift.causes.context import DiagnosisContext, Finding
from normserve.drift.causes.units import estimate_factors


def find_normalized_rows(context: DiagnosisContext) -> Iterator[Finding]:
    """Find rows that were already transformed by this normalizer or by a standard scaler."""
    similarity = context.similarity
    is_evaluated = context.is_candidate & (context.metrics.live.moments.count > 0)
    if context.metrics.fitted.is_image:
        return
    is_anomalous = similarity.is_anomalous & is_evaluated
    if not is_anomalous.any():
        return
    all_indices = np.arange(len(is_evaluated))
    raw_distance = similarity.compute_distance(similarity.live, all_indices)
    matches_fit = np.isfinite(raw_distance) & ~is_anomalous & is_evaluated
    # The image of a resting value under a nonlinear step is unknown, so these are no
    # counterevidence.
    is_resting = (similarity.live.std == 0) | similarity.is_resting_value(
        similarity.fitted.low, all_indices
    )
    is_resting &= np.abs(similarity.live.mean) < 6
    for denormalized_distance in _compute_denormalized_distances(context):
        is_match = np.isfinite(denormalized_distance) & is_evaluated
        is_evidence = (
            is_match
            & is_anomalous
            & (denormalized_distance < raw_distance)
            & context.has_sufficient_evidence
        )
        is_informative = is_evaluated & (is_match | ~is_resting)
        is_majority = (is_match | matches_fit)[is_informative].sum() > 0.7 * is_informative.sum()
        is_majority &= is_evidence.sum() > 0.6 * is_anomalous[is_informative].sum()
        # A fault in one feature must not be attributed to the full row. Features that apply leaves
        # unchanged, such as flags, count for neither hypothesis.
        is_supporting = is_match & (is_anomalous | (denormalized_distance < raw_distance - 0.1))
        is_contradicting = matches_fit & (raw_distance < denormalized_distance - 0.1) & ~is_resting
        if is_majority and is_supporting.sum() >= 2 * is_contradicting.sum():
            factor_distance = estimate_factors(context, np.flatnonzero(is_evidence))[1]
            if denormalized_distance[is_evidence].sum() < np.minimum(factor_distance, 5).sum():
                feature_indices = np.flatnonzero(
                    is_anomalous | (is_supporting & context.metrics.is_drifting)
                )
                yield build_normalized_finding(context.metrics.fitted, feature_indices)
                return


def find_normalized_features(context: DiagnosisContext) -> Iterator[Finding]:
    """Find single features that were normalized, among others that were not."""
    is_extreme = context.is_extreme_outlier & context.is_candidate
    if is_extreme.any() and not context.metrics.fitted.is_image:
        is_match = (np.min(_compute_denormalized_distances(context), axis=0) < 2) & (
            context.similarity.live.std > 0
        )
        yield build_normalized_finding(
            context.metrics.fitted, np.flatnonzero(is_extreme & is_match)
        )


def build_normalized_finding(fitted: Baseline, features: Array) -> Finding:
    description = f"The input looks already normalized in {fitted.format_features(features)}."
    hint = "Send the raw values, or it is normalized twice."
    return Finding("already_normalized", features, f"{description} {hint}")


def _compute_denormalized_distances(context: DiagnosisContext) -> list[Floats]:
    """Return each feature's distance from the fit after inverting this normalizer or a scaler."""
    fitted, live = context.metrics.fitted, context.similarity.live
    center, spread = fitted.center_and_spread
    distances = []
    for mean, std in fitted.normalized, (0.0, 1.0):
        gain = np.where(spread > 0, spread / std, 1)
        denormalized = live.apply_affine(gain, center - mean * gain)
        distance = context.similarity.compute_distance(
            denormalized, np.arange(fitted.feature_count)
        )
        # A nonlinear step distorts the range, so only the moments can be compared.
        shift = (live.mean - mean) / std
        ratio = live.std / std
        is_near = (np.abs(shift) < 2.5) & (ratio > 0.15) & (ratio < 2.5)
        # If the fitted data looked normalized already, a mere shift would pass too.
        is_near &= (np.abs(center - mean) > spread) | (np.abs(np.log(gain)) > np.log(3))
        by_moments = np.where(is_near, 1 + np.hypot(shift, np.log(ratio)), np.inf)
        distances.append(np.minimum(distance, by_moments))
    return distances
