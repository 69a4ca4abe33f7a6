"""Detects image preprocessing faults. Most are detectable in a single image."""

from collections.abc import Iterator

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.drift.causes.context import DiagnosisContext, Finding
from normserve.drift.causes.normalized import build_normalized_finding
from normserve.drift.metrics import MIN_VALUE_COUNT


def find_pixel_scale_mismatch(context: DiagnosisContext) -> Iterator[Finding]:
    """Find pixels in 0..1 instead of 0..255 or the reverse, in images or in a table of pixels."""
    metrics = context.metrics
    fitted, live = metrics.fitted, metrics.live.moments
    is_usable = (metrics.value_count >= MIN_VALUE_COUNT) & context.unexplained
    if not (fitted.is_range and is_usable.any()):
        return
    fitted_range = np.min(fitted.low[is_usable]), np.max(fitted.high[is_usable])
    live_range = np.min(live.min[is_usable]), np.max(live.max[is_usable])
    if min(fitted_range[0], live_range[0]) < 0:
        return
    # Pixels of only 0 and 1 are a black image, and have the maximum variance for their mean.
    mean = metrics.mean[is_usable]
    is_fractional = live_range[1] <= 1 and np.any(
        metrics.std[is_usable] ** 2 < 0.99 * mean * (1 - mean)
    )
    feature_indices = np.flatnonzero(is_usable & (fitted.is_image | (fitted.low < fitted.high)))

    def has_byte_range(low: Floats, high: Floats) -> bool:
        return fitted.is_image or bool(
            np.mean((low[is_usable] < 32) & (high[is_usable] > 200)) > 0.5
        )

    fitted_on_bytes = 128 <= fitted_range[1] <= 255 and has_byte_range(fitted.low, fitted.high)
    sent_as_bytes = 16 < live_range[1] <= 255 and has_byte_range(live.min, live.max)
    if fitted_on_bytes and is_fractional and live_range[1] > 1 / 255:
        actual_max, expected_max, hint = 1, 255, "Do not divide"
    elif (
        0.5 <= fitted_range[1] <= 1
        and sent_as_bytes
        and np.mean(metrics.out_of_range_share[is_usable] > 0.25) > 0.5
    ):
        actual_max, expected_max, hint = 255, 1, "Divide"
    else:
        return
    mismatch = (
        f"The input runs from 0 to {actual_max}, but the normalizer is for 0 to {expected_max}."
    )
    yield Finding("pixel_scale", feature_indices, f"{mismatch} {hint} by 255 before sending it.")


def find_normalized_images(context: DiagnosisContext) -> Iterator[Finding]:
    """Find images that have been normalized already."""
    metrics, fitted = context.metrics, context.metrics.fitted
    if not fitted.is_image:
        return

    def matches_moments(mean: Floats | float, std: Floats | float) -> Array:
        # The moments vary far more between sets of images than between sets of rows.
        is_near = np.abs(metrics.mean - mean) < 1.4 * std
        return np.asarray(is_near & (np.abs(np.log(metrics.std / std)) < np.log(3)))

    looks_normalized = matches_moments(*fitted.normalized) | matches_moments(0.0, 1.0)
    # If the fitted data itself looks normalized, normalized input is indistinguishable from it.
    looks_normalized &= ~((np.abs(fitted.mean) < 1) & (fitted.std > 0.3) & (fitted.std < 3))
    # Pixels cannot be negative, so one image with negative values is sufficient evidence.
    has_negative_values = (
        (fitted.low >= 0) & (metrics.live.moments.min < 0) & (metrics.out_of_range_share > 0.1)
    )
    is_impossible = (metrics.value_count >= MIN_VALUE_COUNT) & has_negative_values
    looks_normalized |= is_impossible & np.isnan(fitted.mean)
    is_conclusive = looks_normalized & (
        is_impossible | (metrics.is_drifting & context.similarity.is_anomalous)
    )
    if (
        is_conclusive & context.unexplained
    ).any() and looks_normalized.sum() > 0.7 * np.count_nonzero(metrics.value_count):
        yield build_normalized_finding(
            fitted, np.flatnonzero(looks_normalized & context.unexplained)
        )


def find_reversed_channels(context: DiagnosisContext) -> Iterator[Finding]:
    """Find BGR instead of RGB from the sign of red minus blue, which rarely causes drift."""
    metrics, fitted = context.metrics, context.metrics.fitted
    has_color_channels = fitted.is_image and fitted.is_measured and fitted.feature_count in (3, 4)
    if not (has_color_channels and (context.is_candidate & context.has_enough_rows).all()):
        return
    fitted_difference = fitted.mean[0] - fitted.mean[2]
    live_difference = metrics.mean[0] - metrics.mean[2]
    abs_difference = abs(fitted_difference)
    std = fitted.std[:3].mean()
    is_significant = (
        abs_difference > 0.1 * std
        and 2 * abs_difference > metrics.z_threshold * metrics.standard_error[0] * std
    )
    if (
        is_significant
        and abs(live_difference + fitted_difference) < 0.4 * abs_difference
        and abs(metrics.mean_shift[1]) < 0.5
    ):
        message = "Channels 0 and 2 look swapped: BGR in place of RGB, or the reverse."
        yield Finding("swapped", np.array([0, 2]), message)
