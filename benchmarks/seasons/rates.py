"""Counts the detected faults and the false alarms, for docs/drift.md."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

import normserve
from benchmarks.measure import ResultRow
from benchmarks.seasons.tables import load_tables
from benchmarks.seasons.trials import ROW_COUNT, build_report, generate_trials

# A fault's reported start counts as correct within this many rows.
_START_TOLERANCE_ROWS = 100


def run() -> Iterator[ResultRow]:
    trial_counts, hit_counts = Counter[str](), Counter[str]()

    def record_trial(workload: str, is_hit: bool) -> None:
        trial_counts[workload] += 1
        hit_counts[workload] += is_hit

    for table in load_tables():
        fitted = normserve.fit(table.fitted, kind="standardize")
        from_parameters = normserve.from_spec(fitted.spec)
        for month in (item.to_numpy() for item in table.months.values()):
            resampled = np.random.default_rng(0).choice(month, ROW_COUNT)
            for rows in month, resampled:
                report = build_report(fitted, rows)
                record_trial("untouched months with a fault", bool(report.faults))
                record_trial("untouched months with a shift", report.status == "drift")
                causes = {item.cause for item in build_report(from_parameters, rows).faults} - {
                    "missing"
                }
                record_trial("untouched months with a fault, given parameters", bool(causes))
            for trial in generate_trials(fitted, month):
                is_reported = trial.is_reported_in(build_report(fitted, trial.rows))
                record_trial(trial.fault, is_reported)
                record_trial(f"all faults, {table.name}", is_reported)
                record_trial(
                    "all faults, given parameters",
                    trial.is_reported_in(build_report(from_parameters, trial.rows)),
                )
                delayed_report = build_report(fitted, np.vstack([month, trial.rows]))
                record_trial(
                    "all faults, after a healthy month", trial.is_reported_in(delayed_report)
                )
                if trial.is_reported_in(delayed_report):
                    is_near = (
                        abs(delayed_report.faults[0].since - len(month)) <= _START_TOLERANCE_ROWS
                    )
                    record_trial(
                        f"of those, begun within {_START_TOLERANCE_ROWS} rows of the time given",
                        is_near,
                    )
    for workload, total in trial_counts.items():
        yield ResultRow(
            workload,
            f"{hit_counts[workload]} of {total}",
            result=f"{hit_counts[workload] / total:.1%}",
        )
