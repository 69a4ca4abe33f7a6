"""Builds the drift report of one normalizer: its status, metrics, faults and shifts."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.drift.aggregates import InputAggregate
from normserve.drift.baseline import Baseline
from normserve.drift.faults import Fault, find_faults
from normserve.drift.metrics import DriftMetrics
from normserve.drift.policy import Policy
from normserve.drift.timeline import Timeline
from normserve.utils.messages import format_count

OK = "ok"
DRIFT = "drift"
INSUFFICIENT = "insufficient_data"
# Metrics of fewer values are hidden, because they would reveal the values themselves.
MIN_REPORTED_VALUES = 10
METRIC_NAMES = ("mean_shift", "spread_ratio", "out_of_range", "missing", "psi")
_MAX_DESCRIBED_FEATURES = 5
_MIN_UNSEEN_EVIDENCE = 100
_UNSEEN_MESSAGE = (
    "{:.0%} of the rows are in groups that the fit did not see, and get the statistics of all the "
    "data. Extend the fit, or check how the groups are spelled."
)


def describe_shifts(metrics: DriftMetrics, features: Array) -> Iterator[str]:
    """Yield a sentence for each of the most shifted `features`, and one for all the others."""
    scores = np.nan_to_num(
        [metrics.psi, np.abs(metrics.mean_shift), metrics.out_of_range_share]
    ).sum(axis=0)
    features = features[np.argsort(-scores[features], kind="stable")]
    for rank, index in enumerate(features[:_MAX_DESCRIBED_FEATURES].tolist()):
        feature_text = metrics.fitted.format_features(features[rank : rank + 1])
        yield f"The input has shifted in {feature_text}: {_describe_shift(metrics, index)}."
    if len(others := np.sort(features[_MAX_DESCRIBED_FEATURES:])):
        yield f"It has also shifted in {metrics.fitted.format_features(others)}."


def _describe_shift(metrics: DriftMetrics, index: int) -> str:
    shift = metrics.mean_shift[index]
    ratio = metrics.spread_ratio[index]
    if metrics.is_stuck[index]:
        return f"it has stayed at {metrics.mean[index]:g}"
    if metrics.has_shifted[index]:
        direction = "above" if shift > 0 else "below"
        return f"its mean is {abs(shift):.2g} standard deviations {direction} the fitted one"
    if metrics.is_out_of_range[index] or metrics.has_extreme_values[index]:
        return (
            f"{metrics.out_of_range_share[index]:.0%} of its values are outside the expected range"
        )
    if metrics.has_excess_missing[index]:
        return f"{metrics.missing_share[index]:.0%} of its values are missing"
    if abs(np.log(ratio)) > np.log(1.25):
        return f"its spread is {ratio:.2g} times the fitted one"
    return f"its distribution has another shape, with a PSI of {metrics.psi[index]:.2g}"


@dataclass
class DriftReport:
    """The metrics, faults and shifts of all members of one normalizer."""

    policy: Policy
    # One dict of JSON values for each feature: member by member, in row-major order.
    features: list[dict[str, Any]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    # One sentence for each shift that no fault explains.
    shifts: list[str] = field(default_factory=list)
    # The baseline and the live aggregates that were compared, for each member.
    sources: dict[str, tuple[Baseline, InputAggregate]] = field(default_factory=dict)
    # With groups: the share of rows in unseen groups, as the maximum over the members.
    unseen_share: float | None = None
    # For each member that lacks data: the number of missing rows, and "row" or "image".
    _row_shortfalls: list[tuple[int, str]] = field(default_factory=list)

    @property
    def status(self) -> str:
        statuses = {feature["status"] for feature in self.features}
        if (self.unseen_share or 0) > self.policy.unseen_share:
            statuses.add(DRIFT)
        return next((status for status in (DRIFT, OK) if status in statuses), INSUFFICIENT)

    @property
    def rows_needed(self) -> int | None:
        """The number of rows or images still needed for a status. None if no number suffices."""
        if self.status != INSUFFICIENT:
            return 0
        return min(self._row_shortfalls)[0] if self._row_shortfalls else None

    @property
    def findings(self) -> list[str]:
        """All messages of the report, those of faults first."""
        if self.status != INSUFFICIENT:
            return [fault.message for fault in self.faults] + self.shifts
        if not self._row_shortfalls:
            return ["No feature can be judged, as the normalizer says too little about its data."]
        count, noun = min(self._row_shortfalls)
        return [f"A verdict needs {format_count(count, f'more {noun}')}."]

    def add_member(self, member: str, baseline: Baseline, timeline: Timeline | None) -> None:
        """Evaluate the `timeline` of `member` against `baseline`, and add the results."""
        live = timeline.total if timeline else InputAggregate.create_empty(baseline.feature_count)
        metrics = DriftMetrics(
            baseline, live, self.policy, self.policy.get_ignored_mask(member, baseline)
        )
        faults = find_faults(metrics, timeline, member or None) if timeline else []
        # If a feature has several faults, the latest one is reported as its cause.
        causes = {index: fault.cause for fault in faults for index in fault.features}
        shifted = np.setdiff1d(np.flatnonzero(metrics.is_drifting), list(causes)).astype(np.intp)
        prefix = f"{member}: " if member else ""
        if baseline.has_groups:
            prefix += "After apply, with all groups together: "
        for fault in faults:
            time_text = _format_fault_times(
                fault, timeline.segments[0].start_time if timeline else 0
            )
            self.faults.append(fault._replace(message=f"{prefix}{fault.message}{time_text}"))
        self.shifts += [prefix + text for text in describe_shifts(metrics, shifted)]
        self.features += _build_feature_rows(metrics, causes, member or None)
        self.sources[member] = baseline, live
        is_evaluated = baseline.statistics_mask & ~metrics.ignored
        if is_evaluated.any():
            noun = "image" if baseline.is_image else "row"
            self._row_shortfalls.append(
                (max(1, int(metrics.rows_needed[is_evaluated].min())), noun)
            )

    def add_unseen(self, member: str, unseen: InputAggregate) -> None:
        """Evaluate the share of rows of `member` that are in unseen groups."""
        if unseen.evidence >= _MIN_UNSEEN_EVIDENCE:
            share = float(unseen.moments.mean[0])
            self.unseen_share = max(share, self.unseen_share or 0)
            if share > self.policy.unseen_share:
                prefix = f"{member}: " if member else ""
                self.shifts.append(prefix + _UNSEEN_MESSAGE.format(share))


def evaluate_drift(
    baselines: Mapping[str, Baseline],
    timelines: Mapping[str, Iterable[Timeline]],
    policy: Policy | None = None,
) -> DriftReport:
    """Compare each member's `timelines` with its baseline. Timelines are consumed lazily."""
    report = DriftReport(policy or Policy())
    with np.errstate(all="ignore"):
        for member, baseline in baselines.items():
            # Each segment is searched for faults, at a cost that grows with the feature count.
            max_segments = 16 if baseline.feature_count <= 128 else 4
            report.add_member(
                member, baseline, _merge_timelines(timelines.get(member, ()), max_segments)
            )
            if unseen := _merge_timelines(timelines.get(get_unseen_key(member), ()), 1):
                report.add_unseen(member, unseen.total)
    return report


def get_unseen_key(member: str) -> str:
    """Return the key for the unseen-group counts of `member`. It is never a valid member name."""
    return f"{member}\nunseen"


def get_severity(feature: Mapping[str, Any]) -> tuple[bool, bool, float]:
    """Return a sort key that orders features by ascending severity."""
    shift, _, out_of_range, missing, psi = (abs(feature[name] or 0) for name in METRIC_NAMES)
    score = psi + min(shift, 100) + out_of_range + missing
    return feature["cause"] is not None, feature["status"] == DRIFT, score


def _merge_timelines(timelines: Iterable[Timeline], max_segments: int) -> Timeline | None:
    remaining = iter(timelines)
    first = next(remaining, None)
    return Timeline.merge_all(chain([first], remaining), max_segments) if first else None


def _format_fault_times(fault: Fault, first_input_time: float) -> str:
    """Return a sentence with the start and end of `fault`, or '' if it spans the full window."""
    times = []
    if fault.since > first_input_time:
        times.append(("began", fault.since))
    if fault.until is not None:
        times.append(("ended", fault.until))
    phrases = (
        f"{verb} at {datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M:%S} UTC"
        for verb, unix_time in times
    )
    return f" This {' and '.join(phrases)}." if times else ""


def _build_feature_rows(
    metrics: DriftMetrics, causes: dict[int, str], member: str | None
) -> list[dict[str, Any]]:
    fitted = metrics.fitted
    statuses: Array = np.where(metrics.has_enough_data & metrics.can_be_evaluated, OK, INSUFFICIENT)
    statuses[metrics.is_drifting] = statuses[list(causes)] = DRIFT
    # An ignored feature never drifts, and does not affect whether there is sufficient data.
    statuses[metrics.ignored] = OK if (statuses != INSUFFICIENT).any() else INSUFFICIENT
    out_of_range = (
        metrics.out_of_range_share if fitted.is_range else np.full(fitted.feature_count, np.nan)
    )
    columns = (
        metrics.mean_shift,
        metrics.spread_ratio,
        out_of_range,
        metrics.missing_share,
        metrics.psi,
    )
    numbers = np.array(columns)
    numbers[:, metrics.sample_count < MIN_REPORTED_VALUES] = np.nan
    rows = [
        [value if math.isfinite(value) else None for value in row] for row in numbers.T.tolist()
    ]
    features = []
    sample_counts = metrics.sample_count.tolist()
    for index, (status, sample_count, row) in enumerate(
        zip(statuses.tolist(), sample_counts, rows, strict=True)
    ):
        head = {
            "index": index,
            "name": fitted.get_feature_name(index),
            "status": status,
            "sample_size": sample_count,
        }
        tail = {"cause": causes.get(index), "member": member}
        features.append(head | dict(zip(METRIC_NAMES, row, strict=True)) | tail)
    return features
