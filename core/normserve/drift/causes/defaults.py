"""Detects placeholders for failed measurements: NaN, a constant, or a sentinel value."""

import re
from collections.abc import Iterator

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.drift.causes.context import DiagnosisContext, Finding

# A feature with a calendar word in its name is expected to stay constant for long periods.
_CALENDAR_NAME = re.compile(
    r"(^|_)(year|yr|season|quarter|month|mnth|week|weekday|day|date|dow|doy|hour|hr)"
    r"(_?of_?[a-z]+)?(_?(sin|cos|num|number))?$"
)
_CALENDAR_LEVELS = (4, 7, 12, 24, 31, 52, 53, 365, 366)
_SENTINEL_VALUES = [
    *(
        sign * (10.0**digits - offset)
        for sign in (1, -1)
        for digits in range(2, 10)
        for offset in (1, 0.1)
    ),
    *(-(2.0**bits) for bits in (15, 31)),
    *(2.0**bits - 1 for bits in (8, 15, 16, 31, 32)),
    -1,
]
_MAX_SENTINELS = 10


def find_missing_values(context: DiagnosisContext) -> Iterator[Finding]:
    """Find features with far more NaN than the fit had."""
    metrics = context.metrics
    # Some missing values, such as those of a wind gust sensor, are seasonal.
    is_new = (metrics.missing_share > np.minimum(3 * metrics.fitted.missing, 0.999)) & (
        metrics.fitted.missing < 0.5
    )
    is_conclusive = context.is_full_window | (
        context.has_enough_rows & (metrics.missing_share > 0.3)
    )
    feature_indices = np.flatnonzero(
        metrics.has_excess_missing & is_new & is_conclusive & context.is_candidate
    )
    if len(feature_indices):
        prefix = "up to " if len(feature_indices) > 1 else ""
        share = f"{prefix}{metrics.missing_share[feature_indices].max():.0%}"
        feature_text = metrics.fitted.format_features(feature_indices)
        yield Finding(
            "missing", feature_indices, f"Values are missing in {feature_text}: {share} of them."
        )


def find_stuck_features(context: DiagnosisContext) -> Iterator[Finding]:
    """Find constant features, except calendar features and those at a resting value."""
    metrics, value = context.metrics, context.similarity.live.low
    is_conclusive = context.has_enough_rows | (metrics.out_of_range_share > 0.9)
    feature_indices = np.flatnonzero(
        metrics.is_stuck & is_conclusive & context.is_candidate & ~_mask_calendar_features(context)
    )
    feature_indices = feature_indices[
        ~context.similarity.is_resting_value(value[feature_indices], feature_indices)
    ]
    feature_indices = feature_indices[
        [
            not _is_calendar_name(metrics.fitted.get_feature_name(index))
            for index in feature_indices.tolist()
        ]
    ]
    if len(feature_indices):
        value_text = (
            f"{value[feature_indices[0]]:g}" if np.ptp(value[feature_indices]) == 0 else "one value"
        )
        feature_text = metrics.fitted.format_features(feature_indices)
        description = f"The input is stuck at {value_text} in {feature_text}."
        yield Finding(
            "stuck", feature_indices, f"{description} Look for a dead sensor or a default."
        )


def find_known_sentinels(context: DiagnosisContext) -> Iterator[Finding]:
    """Find a well-known missing value sentinel, such as -999, outside the fitted range."""
    extremes, range_excess, counts = _get_live_extremes(context)
    is_known_sentinel = np.isclose(extremes[..., None], _SENTINEL_VALUES, 1e-7, 0).any(axis=-1)
    # A measurement that crosses zero or saturates can also have these values.
    is_conclusive = ~np.isin(extremes, (-1, 99, 99.9, 255)) | (
        counts > 0.04 * context.metrics.value_count
    )
    is_outside = (range_excess > 0.3) | (
        (range_excess > 0) & is_conclusive & context.metrics.fitted.is_range
    )
    return _report_sentinels(context, is_known_sentinel & is_outside & (counts >= 3))


def find_repeated_outliers(context: DiagnosisContext) -> Iterator[Finding]:
    """Find any other frequently repeated value far outside the fitted range."""
    _, range_excess, counts = _get_live_extremes(context)
    is_frequent = counts >= np.maximum(10, 0.01 * context.metrics.value_count)
    is_far = range_excess > (1 if context.metrics.fitted.is_range else 25)
    return _report_sentinels(
        context, is_far & np.isfinite(range_excess) & is_frequent & ~context.similarity.is_binary
    )


def _get_live_extremes(context: DiagnosisContext) -> tuple[Floats, Floats, Array]:
    """Return the live extremes, their distances outside the fitted range, and their counts.

    The distances are multiples of the width of that range.
    """
    fitted, live = context.metrics.fitted, context.similarity.live
    range_excess = np.array([fitted.low - live.low, live.high - fitted.high]) / (
        fitted.high - fitted.low
    )
    return np.array([live.low, live.high]), range_excess, context.metrics.live.extreme_counts.T


def _report_sentinels(context: DiagnosisContext, suspects: Array) -> Iterator[Finding]:
    """Report the extremes in the mask `suspects`, unless other values are out of range too."""
    metrics = context.metrics
    (extremes, _, counts) = _get_live_extremes(context)
    outside = metrics.live.counts[:, [0, -1]].T * metrics.fitted.is_range
    is_sentinel = (
        suspects & (counts >= 0.8 * outside) & (extremes[0] < extremes[1]) & context.is_candidate
    )
    for value in np.unique(extremes[is_sentinel])[:_MAX_SENTINELS]:
        sides, features = np.nonzero(is_sentinel & (extremes == value))
        share = (counts[sides, features] / metrics.sample_count[features]).max()
        prefix = "up to " if len(features) > 1 else ""
        features = np.sort(features)
        feature_text = metrics.fitted.format_features(features)
        description = f"The value {value:.10g} fills {prefix}{100 * share:.3g}% of {feature_text}."
        hint = "It looks like a sentinel for a missing value. Send NaN instead."
        yield Finding("sentinel", features, f"{description} {hint}")


def _mask_calendar_features(context: DiagnosisContext) -> Array:
    """Return the mask of features that are uniform over calendar integers and currently at one."""
    (_, std, low, high), value = context.similarity.fitted, context.similarity.live.low
    level_count = high - low + 1
    is_uniform = np.abs(std / np.sqrt((level_count**2 - 1) / 12) - 1) < 0.03
    is_level = (value % 1 == 0) & (low <= value) & (value <= high)
    return np.asarray(
        np.isin(low, (0, 1)) & np.isin(level_count, _CALENDAR_LEVELS) & is_uniform & is_level
    )


def _is_calendar_name(name: str | None) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name or "").lower()
    return bool(_CALENDAR_NAME.search(words[-64:]))
