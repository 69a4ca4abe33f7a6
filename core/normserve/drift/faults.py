"""Detects faults in the full window and in its segments, and estimates when they start and end."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.drift.aggregates import InputAggregate
from normserve.drift.causes.context import Finding
from normserve.drift.causes.search import find_causes
from normserve.drift.metrics import MIN_VALUE_COUNT, DriftMetrics
from normserve.drift.timeline import Timeline, TimeSegment
from normserve.stats.profile import ZERO_BIN


class Fault(NamedTuple):
    """A data pipeline fault. Times are Unix times, and `until` is None while it is ongoing."""

    cause: str
    member: str | None
    features: list[int]
    message: str
    since: float
    until: float | None


class _FaultObservation(NamedTuple):
    """A finding in one part of the window."""

    finding: Finding
    # The indices of the segments that show the finding, and their merged aggregate.
    span: range
    aggregate: InputAggregate


def find_faults(
    window_metrics: DriftMetrics, timeline: Timeline, member: str | None
) -> list[Fault]:
    """Return the deduplicated faults in all segments of `timeline`, ordered by start time."""
    segments = timeline.segments

    @cache
    def find_causes_in_span(span: range) -> list[Finding]:
        """Return the findings of the segments in `span`, evaluated as a full window."""
        if len(span) == len(segments):
            return find_causes(window_metrics, is_full_window=True)
        aggregate = TimeSegment.merge_all(segments[span.start : span.stop]).aggregate
        return find_causes(replace(window_metrics, live=aggregate), is_full_window=True)

    # A single segment is homogeneous and gives the most reliable cause. A longer span may mix
    # faulty and healthy rows.
    observations = sorted(
        _collect_observations(window_metrics, segments, find_causes_in_span),
        key=lambda item: (len(item.span) > 1, -len(item.finding.features), -item.aggregate.rows),
    )
    reported: list[tuple[Finding, range]] = []
    faults = []
    for finding, observed_span, _ in observations:
        if any(_is_same_fault(finding, observed_span, *other) for other in reported):
            continue
        related = [item for item in observations if _is_repeat(item.finding, finding)]
        span, has_ended = _find_fault_extent(window_metrics, segments, related)
        cause, features, message = refined = _refine_finding(finding, find_causes_in_span(span))
        reported += [(finding, span), (refined, span)]
        since = min(segments[index].start_time for index in span)
        until = max(segments[index].end_time for index in span) if has_ended else None
        faults.append(Fault(cause, member, features.tolist(), message, since, until))
    return sorted(faults, key=lambda item: item.since)


def _refine_finding(finding: Finding, span_findings: list[Finding]) -> Finding:
    """Return the entry of `span_findings` that supersedes `finding`, or else `finding`.

    It is based on all rows of the fault, so it has more precise figures or more features.
    """
    for other in span_findings:
        is_wider = len(other.features) > len(finding.features)
        if np.isin(finding.features, other.features).all() and (
            is_wider or other.cause == finding.cause
        ):
            return other
    return finding


def _collect_observations(
    window_metrics: DriftMetrics,
    segments: tuple[TimeSegment, ...],
    find_causes_in_span: Callable[[range], list[Finding]],
) -> Iterator[_FaultObservation]:
    """Yield the findings of each single segment, and of each suffix of `segments`."""
    segment_count = len(segments)
    suffix_aggregate = segments[-1].aggregate
    for start in reversed(range(segment_count)):
        parts = {range(start, start + 1): segments[start].aggregate}
        if start < segment_count - 1:
            parts[range(start, segment_count)] = suffix_aggregate = InputAggregate.merge_all(
                [segments[start].aggregate, suffix_aggregate]
            )
        for span, aggregate in parts.items():
            if aggregate.rows < MIN_VALUE_COUNT:
                continue
            if len(span) == segment_count:
                findings = find_causes_in_span(span)
            else:
                findings = find_causes(
                    replace(window_metrics, live=aggregate), is_full_window=False
                )
            yield from (_FaultObservation(finding, span, aggregate) for finding in findings)


def _is_repeat(finding: Finding, other: Finding) -> bool:
    return finding.cause == other.cause and bool(np.isin(finding.features, other.features).any())


def _is_same_fault(finding: Finding, span: range, other: Finding, extent: range) -> bool:
    """Return whether `finding` in `span` duplicates `other`, a reported fault over `extent`."""
    overlaps_in_time = span.start < extent.stop and extent.start < span.stop
    shares_features = np.isin(finding.features, other.features).any()
    return _is_repeat(finding, other) or bool(overlaps_in_time and shares_features)


def _find_fault_extent(
    window_metrics: DriftMetrics,
    segments: tuple[TimeSegment, ...],
    related: list[_FaultObservation],
) -> tuple[range, bool]:
    """Return a fault's segment indices, and whether enough healthy rows follow to end it.

    The extent has the `related` segments, and the adjacent ones that are more similar to those than
    to the fit.
    """
    single_segment = [item for item in related if len(item.span) == 1]
    certain_indices = [item.span.start for item in single_segment]
    faulty = InputAggregate.merge_all([item.aggregate for item in single_segment or related[:1]])
    cause, features, _ = related[0].finding
    # In long-tailed data, the moments of a scaled period without outliers can match the fitted
    # ones.
    by_magnitude = (cause == "scaled") & window_metrics.fitted.has_wide_spread
    log_odds = [
        float(
            np.nansum(
                _compute_fault_log_odds(window_metrics, faulty, item.aggregate, by_magnitude)[
                    features
                ]
            )
        )
        for item in segments
    ]
    first, last = (
        (min(certain_indices), max(certain_indices))
        if certain_indices
        else [int(np.argmax(log_odds))] * 2
    )
    earlier = np.cumsum([0, *log_odds[:first][::-1]]).argmax()
    later = np.cumsum([0, *log_odds[last + 1 :]]).argmax()
    span = range(first - int(earlier), last + 1 + int(later))
    after = range(span.stop, len(segments))
    healthy_rows = sum(segments[index].aggregate.rows for index in after if log_odds[index] < 0)
    return span, healthy_rows >= MIN_VALUE_COUNT


def _compute_fault_log_odds(
    window_metrics: DriftMetrics,
    faulty: InputAggregate,
    aggregate: InputAggregate,
    by_magnitude: Array,
) -> Floats:
    """Return each feature's log odds that `aggregate` follows `faulty` rather than the fit.

    Features in the mask `by_magnitude` are compared by magnitude histogram, not by moments.
    """
    fitted, live, faulty_moments = window_metrics.fitted, aggregate.moments, faulty.moments
    center, spread = fitted.center_and_spread
    min_std = (
        1e-6 * np.fmax(spread, np.maximum(np.abs(center), np.abs(faulty_moments.mean))) + 1e-150
    )

    def compute_loss(mean: Floats, std: Floats, missing: Floats | float) -> Floats:
        variance = std**2 + min_std**2
        share = np.clip(missing, 0.01, 0.99)
        squares = (live.std**2 + (live.mean - mean) ** 2) / variance
        # A heavy-tailed loss, so that outliers contribute less than their squares.
        values = live.count * (np.log(variance) / 2 + 2 * np.log1p(squares / 3))
        return np.asarray(values - live.missing * np.log(share) - live.count * np.log1p(-share))

    faulty_parameters = np.where(
        faulty_moments.count > 0, [faulty_moments.mean, faulty_moments.std], [center, spread]
    )
    faulty_loss = compute_loss(
        faulty_parameters[0],
        faulty_parameters[1],
        faulty_moments.missing / (faulty_moments.count + faulty_moments.missing),
    )
    log_odds = compute_loss(center, spread, fitted.missing) - faulty_loss
    if fitted.magnitude_shares is not None:
        shares = faulty.magnitude_counts / faulty.magnitude_counts.sum(axis=1, keepdims=True)
        odds = np.log((shares + 1e-3) / (fitted.magnitude_shares + 1e-3))
        odds[:, ZERO_BIN] = 0
        log_odds = np.where(by_magnitude, (aggregate.magnitude_counts * odds).sum(axis=1), log_odds)
    # Zero is the same in any unit, so an all-zero segment is no evidence for or against a fault.
    is_all_zero = (
        (live.min == 0)
        & (live.max == 0)
        & (faulty_moments.std > 0)
        & (faulty_moments.min * faulty_moments.max == 0)
    )
    return np.asarray(log_odds * ~is_all_zero)
