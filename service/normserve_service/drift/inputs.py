"""The stored input aggregates of one version, and the summary of their report."""

from collections import defaultdict
from typing import NamedTuple

from normserve.drift.baseline import Baseline, build_baselines
from normserve.drift.policy import Policy
from normserve.drift.report import DRIFT, DriftReport, evaluate_drift
from normserve.drift.timeline import Timeline
from normserve.normalizer import Normalizer
from normserve_service.drift.windows import Window

# An ended fault still counts for this long, so that a short fault also triggers an alert.
FAULT_GRACE_SECONDS = 300


class WindowInputs(NamedTuple):
    """The aggregates of one window, and their name's policy. Evaluate them in a child process."""

    # The member, start and content of each bucket, the oldest first.
    rows: list[tuple[str, int, bytes]]
    window: Window
    policy: Policy

    def evaluate(self, normalizer: Normalizer) -> DriftReport:
        """Compare the aggregates with the baselines of `normalizer`."""
        return self.evaluate_against(build_baselines(normalizer))

    def evaluate_against(self, member_baselines: dict[str, Baseline]) -> DriftReport:
        buckets: defaultdict[str, list[bytes]] = defaultdict(list)
        for member, _, content in self.rows:
            buckets[member].append(content)
        timelines = {member: map(Timeline.loads, contents) for member, contents in buckets.items()}
        return evaluate_drift(member_baselines, timelines, self.policy)

    def get_last_input_time(self) -> float | None:
        """Return the Unix time of the last input, if there is any."""
        last_timelines = (
            Timeline.loads(content) for _, start, content in self.rows if start == self.rows[-1][1]
        )
        return max(
            (segment.end_time for timeline in last_timelines for segment in timeline.segments),
            default=None,
        )


class DriftSummary(NamedTuple):
    """The key figures of a report, for the gauges, the list page and each history point."""

    status: str
    drifting_features: int
    sample_size: int
    max_psi: float
    max_mean_shift: float
    faults: int

    @staticmethod
    def from_report(report: DriftReport, faults_since: float) -> DriftSummary:
        """Summarize `report`, without ignored features or faults ended before `faults_since`."""
        ignored = (
            is_ignored
            for member, (baseline, _) in report.sources.items()
            for is_ignored in report.policy.get_ignored_mask(member, baseline)
        )
        features = [
            item
            for item, is_ignored in zip(report.features, ignored, strict=True)
            if not is_ignored
        ]

        def get_max_metric(name: str) -> float:
            return float(max((abs(item[name] or 0) for item in features), default=0))

        return DriftSummary(
            report.status,
            sum(item["status"] == DRIFT for item in features),
            max((item["sample_size"] for item in report.features), default=0),
            get_max_metric("psi"),
            get_max_metric("mean_shift"),
            sum(item.until is None or item.until >= faults_since for item in report.faults),
        )
