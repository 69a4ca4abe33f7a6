"""View models of drift: histograms, the feature table, the history chart and statuses."""

import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from normserve.data.dtypes import Floats
from normserve.drift.aggregates import InputAggregate
from normserve.drift.baseline import Baseline
from normserve.drift.report import (
    DRIFT,
    INSUFFICIENT,
    MIN_REPORTED_VALUES,
    OK,
    DriftReport,
    get_severity,
)
from normserve.normalizer import Normalizer
from normserve.stats.profile import BINS, Grid
from normserve_service.drift.history import compute_history
from normserve_service.drift.inputs import DriftSummary, WindowInputs
from normserve_service.store.records import VersionKey, format_timestamp
from normserve_service.ui.pagination import paginate

# The SVG is 200 by 40. The margins hold the bars for out-of-range values.
_HISTOGRAM_LEFT, _HISTOGRAM_WIDTH, _HISTOGRAM_HEIGHT = 14, 172, 40
_MAX_HISTOGRAM_BARS = 32


class Histogram(NamedTuple):
    # SVG path data, which is empty where there is nothing to show.
    fitted: str
    live: str
    # The heights of the bars for the live values beyond each bound.
    below: float
    above: float
    low: float
    high: float
    # Whether `low` and `high` are the fitted range. If not, some values outside are expected.
    is_range: bool


def build_histogram(baseline: Baseline, observed: InputAggregate, index: int) -> Histogram | None:
    low, high = float(baseline.low[index]), float(baseline.high[index])
    if not np.isfinite([low, high]).all():
        return None
    grid = Grid.from_bounds(np.array(low), np.array(high))
    start, width = grid.start[0], grid.width[0]
    first, last = (int(min(BINS - 1, max(0, x // width - start))) for x in (low, high))
    counts = observed.counts[index] / max(observed.counts[index].sum(), 1)
    if observed.counts[index].sum() < MIN_REPORTED_VALUES:
        counts = np.zeros_like(counts)
    shares = np.zeros(BINS) if baseline.shares is None else np.nan_to_num(baseline.shares[index])
    bin_count = last - first + 1
    starts = np.arange(first, last + 1, -(-bin_count // _MAX_HISTOGRAM_BARS))
    starts[0] = 0  # Like the last bar, the first includes the bins beyond its bound.
    fitted, live = np.add.reduceat(shares, starts), np.add.reduceat(counts[1:-1], starts)
    max_share = max(fitted.max(), live.max(), 1e-9)
    out_of_range_shares = counts[[0, -1]].tolist()
    below, above = (
        round(max(2.0, share * _HISTOGRAM_HEIGHT), 1) if share else 0
        for share in out_of_range_shares
    )
    svg_paths = _build_svg_path(fitted / max_share), _build_svg_path(live / max_share)
    return Histogram(*svg_paths, below, above, low, high, baseline.is_range)


def _build_svg_path(heights: Floats) -> str:
    if not heights.any():
        return ""
    step = _HISTOGRAM_WIDTH / len(heights)
    bars = (
        f"V{_HISTOGRAM_HEIGHT - height * (_HISTOGRAM_HEIGHT - 2):.1f}"
        f"H{_HISTOGRAM_LEFT + (index + 1) * step:.1f}"
        for index, height in enumerate(heights.tolist())
    )
    return f"M{_HISTOGRAM_LEFT} {_HISTOGRAM_HEIGHT}{''.join(bars)}V{_HISTOGRAM_HEIGHT}"


def build_feature_rows(
    report: DriftReport, normalizer: Normalizer, search: str, page: int
) -> dict[str, object]:
    """Return one page of the features that match `search`, by descending severity."""
    search_text = search.strip().casefold()
    matches = [
        feature
        for feature in report.features
        if not search_text
        or search_text == str(feature["index"])
        or search_text in f"{feature['member'] or ''} {feature['name'] or ''}".casefold()
    ]
    feature_page = paginate(sorted(matches, key=get_severity, reverse=True), page)
    members = {feature["member"] for feature in feature_page["rows"]}
    tables = {name: normalizer.member(name).get_parameter_table() for name in members}
    steps = {name: normalizer.member(name).get_feature_steps() for name in members}
    ignored = {
        name: report.policy.get_ignored_mask(name or "", report.sources[name or ""][0])
        for name in members
    }

    def add_details(feature: dict[str, Any]) -> dict[str, object]:
        member, index = feature["member"], feature["index"]
        all_parameters = {key: float(values[index]) for key, values in tables[member].items()}
        parameters = {key: value for key, value in all_parameters.items() if math.isfinite(value)}
        member_steps = steps[member]
        status = FAULT if feature["cause"] else feature["status"]
        fitted, live = report.sources[member or ""]
        return feature | {
            "status": IGNORED if ignored[member][index] else status,
            "histogram": build_histogram(fitted, live, index),
            "span": float(fitted.high[index]) - float(fitted.low[index]),
            "parameters": parameters,
            "steps": member_steps and member_steps[index],
        }

    return feature_page | {"rows": list(map(add_details, feature_page["rows"]))}


# The SVG is 1000 by 40. A step with no shift still has a bar, to show its status color.
_CHART_WIDTH, _CHART_HEIGHT, _MIN_BAR_HEIGHT, _BAR_GAP_FRACTION = 1000, 40, 5, 0.15
# The mean shift, in standard deviations, at which a bar reaches full height.
_FULL_SCALE_SHIFT = 2


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    status: str
    # The point as the drift history route returns it.
    point: dict[str, Any]


class Chart(NamedTuple):
    bars: list[Bar]
    step: str
    start: str
    full_shift: int = _FULL_SCALE_SHIFT


def build_history_chart(normalizer: Normalizer, inputs: WindowInputs, now: float) -> Chart | None:
    """Return a bar for each step that had inputs, or None if there were none."""
    if not inputs.rows:
        return None
    drift_history = compute_history(normalizer, inputs)
    # The axis ends with the current step, so that the bars move only when a new step begins.
    first = drift_history["points"][0]
    step = _to_unix_time(first["end"]) - _to_unix_time(first["start"])
    end = max((now // step + 1) * step, _to_unix_time(drift_history["points"][-1]["end"]))
    start = min(end - step - inputs.window.seconds, _to_unix_time(first["start"]))
    scale = _CHART_WIDTH / (end - start)
    bars = [
        Bar(
            round((_to_unix_time(point["start"]) - start) * scale, 1),
            round(step * scale * (1 - _BAR_GAP_FRACTION), 1),
            _compute_bar_height(point["max_mean_shift"]),
            FAULT if point["faults"] else point["status"],
            point,
        )
        for point in drift_history["points"]
    ]
    return Chart(bars, drift_history["step"], format_timestamp(start))


def _compute_bar_height(shift: float) -> float:
    return round(
        _MIN_BAR_HEIGHT + (_CHART_HEIGHT - _MIN_BAR_HEIGHT) * min(1, shift / _FULL_SCALE_SHIFT), 1
    )


def _to_unix_time(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


FAULT, IDLE, IGNORED = "fault", "idle", "ignored"
# By descending severity.
STATUSES = (FAULT, DRIFT, OK, INSUFFICIENT, IDLE)


def get_display_status(verdict: DriftSummary) -> str:
    """Return the status of `verdict`, with pipeline faults distinguished from other drift."""
    return FAULT if verdict.faults else verdict.status


def group_statuses_by_name(
    overview: Mapping[VersionKey, DriftSummary],
) -> dict[str, dict[int, str]]:
    """Return the status of each version in `overview` by name, the most severe first."""
    statuses = [(version_key, get_display_status(item)) for version_key, item in overview.items()]
    statuses.sort(key=lambda item: (STATUSES.index(item[1]), -item[0].version))
    by_name: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for version_key, status in statuses:
        by_name[version_key.name][version_key.version] = status
    return dict(by_name)


def get_worst_status(by_version: Mapping[int, str]) -> str:
    return min(by_version.values(), key=STATUSES.index)
