"""Injects known faults into one month of rows, and evaluates them as the service would."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from normserve import Normalizer
from normserve.drift.baseline import build_baselines
from normserve.drift.report import DriftReport, evaluate_drift
from normserve.drift.timeline import Timeline
from normserve.stats.sampling import Sample

ROW_COUNT = 2000


class Trial(NamedTuple):
    fault: str
    cause: str
    # None if the fault affects all features.
    features: list[int] | None
    rows: np.ndarray

    def is_reported_in(self, report: DriftReport) -> bool:
        """Return whether the report has this fault, on the right features, and no other."""
        reported = [(fault.cause, self.features and fault.features) for fault in report.faults]
        return reported == [(self.cause, self.features)]


def build_report(normalizer: Normalizer, rows: np.ndarray, batch: int = 4096) -> DriftReport:
    """Evaluate `rows` as if they arrived one per second and were aggregated `batch` at a time."""
    member_baselines, times = build_baselines(normalizer), np.arange(len(rows), dtype=float)
    batches = (slice(start, start + batch) for start in range(0, len(rows), batch))
    timelines = (
        Timeline.from_sample(
            Sample(rows[rows_slice]),
            None,
            member_baselines[""],
            len(rows[rows_slice]),
            times[rows_slice],
        )
        for rows_slice in batches
    )
    return evaluate_drift(member_baselines, {"": timelines})


def generate_trials(normalizer: Normalizer, month: np.ndarray) -> Iterator[Trial]:
    """Yield a trial per fault and varying feature, on `month` repeated to `ROW_COUNT` rows."""
    rows = np.resize(month, (ROW_COUNT, month.shape[1]))

    def replace_features(features: list[int], values: np.ndarray) -> np.ndarray:
        faulty_rows = rows.copy()
        faulty_rows[:, features] = values
        return faulty_rows

    yield Trial("normalized twice", "already_normalized", None, normalizer.apply(rows))
    varying_features = np.flatnonzero(np.nanmin(rows, axis=0) < np.nanmax(rows, axis=0)).tolist()
    for feature in ([index] for index in varying_features):
        column = rows[:, feature]
        for factor in 10, 1000:
            yield Trial(
                f"multiplied by {factor}",
                "scaled",
                feature,
                replace_features(feature, column * factor),
            )
            yield Trial(
                f"divided by {factor}",
                "scaled",
                feature,
                replace_features(feature, column / factor),
            )
        with_sentinels = np.where(np.arange(ROW_COUNT)[:, None] % 20 == 7, -999, column)
        yield Trial(
            "-999 in 5% of rows", "sentinel", feature, replace_features(feature, with_sentinels)
        )
        interior_values = column[(column > np.nanmin(column)) & (column < np.nanmax(column))]
        if len(interior_values):
            yield Trial(
                "stuck",
                "stuck",
                feature,
                replace_features(feature, interior_values[len(interior_values) // 2]),
            )
    for pair in map(list, combinations(varying_features, 2)):
        yield Trial(
            "two columns swapped", "swapped", pair, replace_features(pair, rows[:, pair[::-1]])
        )
