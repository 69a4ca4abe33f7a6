"""Drift metrics over time: a window divided into steps that are evaluated separately."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from normserve.drift.baseline import Baseline, build_baselines
from normserve.drift.policy import Policy
from normserve.drift.report import get_severity
from normserve.errors import InvalidInput
from normserve.normalizer import Normalizer
from normserve.utils.messages import format_values
from normserve_service.drift.inputs import DriftSummary, WindowInputs
from normserve_service.drift.policies import build_unknown_features_error
from normserve_service.drift.windows import Window, format_duration, parse_duration
from normserve_service.store.records import format_timestamp

MAX_HISTORY_FEATURES = 16
_DEFAULT_STEP_COUNT = 60
_MAX_STEP_COUNT = 360
_MIN_STEP_COUNT = 4
# Bounds the total work over all steps. A member's overhead equals that of `_FEATURES_PER_MEMBER`
# features.
_MAX_EVALUATED_FEATURES = 100_000
_FEATURES_PER_MEMBER = 200
_ROUND_STEPS = ("5s", "15s", "30s", "1m", "2m", "5m", "15m", "30m", "1h", "3h", "6h", "12h", "1d")


def compute_history(
    normalizer: Normalizer, inputs: WindowInputs, step: str = "", features: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the `step` and the `points` as JSON values. A step without inputs has no point.

    Each point has the metrics of `features`, by default of those with the highest severity in any
    step. With many steps or features, run this in a child process.
    """
    member_baselines = build_baselines(normalizer)
    seconds = _resolve_step_seconds(step, inputs.window, member_baselines)
    feature_indices = _find_feature_indices(features, member_baselines)
    points: list[dict[str, Any]] = []
    for step_index, rows in groupby(inputs.rows, lambda row: row[1] // seconds):
        report = inputs._replace(rows=list(rows)).evaluate_against(member_baselines)
        start = step_index * seconds
        times = {"start": format_timestamp(start), "end": format_timestamp(start + seconds)}
        points.append(
            times | DriftSummary.from_report(report, 0)._asdict() | {"features": report.features}
        )
    feature_indices = feature_indices or _find_worst_feature_indices(
        [point["features"] for point in points]
    )
    for point in points:
        point["features"] = [point["features"][index] for index in feature_indices]
    return {"step": format_duration(seconds), "points": points}


def _resolve_step_seconds(step: str, window: Window, member_baselines: dict[str, Baseline]) -> int:
    """Validate `step` and return it in seconds, or choose a round duration if it is empty."""
    cost = sum(value.feature_count + _FEATURES_PER_MEMBER for value in member_baselines.values())
    max_steps = min(max(_MAX_EVALUATED_FEATURES // max(cost, 1), _MIN_STEP_COUNT), _MAX_STEP_COUNT)

    def get_min_step_seconds(steps: int, unit: int) -> int:
        return -(-window.seconds // (steps * unit)) * unit

    if not step:
        steps = min(max_steps, _DEFAULT_STEP_COUNT)
        min_seconds = get_min_step_seconds(steps, window.width)
        candidates = (value for value in map(parse_duration, _ROUND_STEPS) if value >= min_seconds)
        return next(candidates, get_min_step_seconds(steps, parse_duration("1d")))
    seconds = parse_duration(step, "step")
    min_seconds = get_min_step_seconds(max_steps, window.width)
    if seconds < min_seconds or seconds % window.width:
        raise InvalidInput(
            f"For this normalizer and a window of {format_duration(window.seconds)}, step must be "
            f"a multiple of {format_duration(window.width)} and at least "
            f"{format_duration(min_seconds)}, but is {step}."
        )
    return seconds


def _find_feature_indices(
    features: Sequence[str], member_baselines: dict[str, Baseline]
) -> list[int]:
    """Return the report indices of `features`, which use the syntax of `Policy.ignore`."""
    if not features:
        return []
    entries: list[str | int] = list(features)
    # In a query string, an index arrives as text.
    for index, text in enumerate(features):
        if (
            text.isdecimal()
            and len(text) < 10
            and Policy(ignore=(text,)).find_unknown_entries(member_baselines)
        ):
            entries[index] = int(text)
    selector = Policy(ignore=tuple(entries))
    if unknown := selector.find_unknown_entries(member_baselines):
        raise build_unknown_features_error("feature", unknown, member_baselines)
    feature_indices = np.flatnonzero(
        np.concatenate([selector.get_ignored_mask(*item) for item in member_baselines.items()])
    )
    if len(feature_indices) > MAX_HISTORY_FEATURES:
        raise InvalidInput(
            f"A history shows up to {MAX_HISTORY_FEATURES} features, but {format_values(features)} "
            f"match {len(feature_indices)}. Name fewer, or give their indexes."
        )
    return list(map(int, feature_indices))


def _find_worst_feature_indices(steps: list[list[dict[str, object]]]) -> list[int]:
    max_severities = [
        max(map(get_severity, feature_history)) for feature_history in zip(*steps, strict=True)
    ]
    ranked = sorted(range(len(max_severities)), key=max_severities.__getitem__, reverse=True)
    return sorted(ranked[:MAX_HISTORY_FEATURES])
