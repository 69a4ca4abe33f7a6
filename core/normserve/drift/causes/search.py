"""Runs the fault detectors in priority order."""

from collections.abc import Callable, Iterator

from normserve.drift.causes import defaults, images, normalized, swaps, units
from normserve.drift.causes.context import DiagnosisContext, Finding
from normserve.drift.causes.similarity import (
    BaselineSimilarity,
    HistogramSimilarity,
    ParameterSimilarity,
)
from normserve.drift.metrics import DriftMetrics

# A cause that explains several features at once comes before those that explain one.
_DETECTORS: tuple[Callable[[DiagnosisContext], Iterator[Finding]], ...] = (
    images.find_pixel_scale_mismatch,
    images.find_normalized_images,
    normalized.find_normalized_rows,
    swaps.find_swapped_features,
    defaults.find_missing_values,
    defaults.find_stuck_features,
    defaults.find_known_sentinels,
    images.find_reversed_channels,
    units.find_scaled_features,
    defaults.find_repeated_outliers,
    units.find_partly_scaled_features,
    normalized.find_normalized_features,
)

# With groups, the outputs of apply are sampled, and most patterns are not visible in those.
_GROUP_DETECTORS = (
    defaults.find_missing_values,
    defaults.find_stuck_features,
    units.find_scaled_group_features,
)


def find_causes(metrics: DriftMetrics, *, is_full_window: bool) -> list[Finding]:
    """Assign each feature the first matching cause, if any. A cause alone implies drift."""
    context = DiagnosisContext(
        metrics, _create_similarity(metrics), is_full_window, ~metrics.ignored
    )
    findings = []
    for detect in _GROUP_DETECTORS if metrics.fitted.has_groups else _DETECTORS:
        for finding in list(detect(context)):
            if len(finding.features):
                findings.append(finding)
                context.unexplained[finding.features] = False
    return findings


def _create_similarity(metrics: DriftMetrics) -> BaselineSimilarity:
    fitted = metrics.fitted
    if fitted.shares is None or fitted.magnitude_shares is None:
        return ParameterSimilarity(metrics)
    return HistogramSimilarity(metrics, fitted.shares, fitted.magnitude_shares)
