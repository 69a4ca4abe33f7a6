"""Quantiles and CSV against scikit-learn, pandas and bridgescaler, on one core."""

from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from bridgescaler.distributed import DQuantileScaler, DStandardScaler
from sklearn.preprocessing import QuantileTransformer, RobustScaler, StandardScaler

import normserve
from benchmarks.measure import OURS, SCIKIT, ResultRow, pin_to_core, report_speedup, time_calls
from benchmarks.workloads import check_agreement, make_rows


def run() -> Iterator[ResultRow]:
    with pin_to_core():
        table = make_rows(200_000)
        yield from _benchmark_quantiles(table)
        yield from _benchmark_csv(table)
        yield _measure_rank_error()


def _benchmark_quantiles(table: Any) -> Iterator[ResultRow]:
    fits = {
        OURS: lambda: normserve.fit(table, kind="robust"),
        SCIKIT: lambda: RobustScaler().fit(table),
    }
    check_agreement({OURS: fits[OURS]().apply(table), SCIKIT: fits[SCIKIT]().transform(table)})
    yield report_speedup("200,000x64 `robust` fit", time_calls(fits, 7), SCIKIT, 2.5)

    # The two fit by different rules, so both apply scikit-learn's quantiles.
    theirs = QuantileTransformer(subsample=None).fit(table)
    ours = normserve.from_sklearn(theirs)
    applies = {OURS: lambda: ours.apply(table), SCIKIT: lambda: theirs.transform(table)}
    check_agreement({name: call() for name, call in applies.items()})
    yield report_speedup("200,000x64 `quantile` apply", time_calls(applies, 3), SCIKIT, 5)

    batches = np.array_split(table, 10)

    def fit_in_batches(scaler: Any) -> Any:
        for batch in batches:
            scaler.fit(batch)
        return scaler

    for kind, scaler in (("standardize", DStandardScaler), ("quantile", DQuantileScaler)):
        calls = {
            OURS: lambda kind=kind: normserve.fit(batches, kind=kind),
            "bridgescaler": lambda scaler=scaler: fit_in_batches(scaler()),
        }
        yield report_speedup(
            f"200,000x64 `{kind}` fit in 10 batches", time_calls(calls, 3), "bridgescaler"
        )


def _benchmark_csv(table: Any) -> Iterator[ResultRow]:
    with TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        pd.DataFrame(table).add_prefix("c").to_csv(path, index=False)
        peer = "pandas and scikit-learn"
        calls = {
            OURS: lambda: normserve.fit(path, kind="standardize").std,
            peer: lambda: StandardScaler().fit(pd.read_csv(path)).scale_,
        }
        check_agreement({name: call() for name, call in calls.items()})
        yield report_speedup("200,000x64 CSV fit", time_calls(calls, 11), peer, 2)


def _measure_rank_error() -> ResultRow:
    values = np.sort(np.random.default_rng(0).lognormal(0, 2, (2_000_000, 1)), axis=0)
    blobs = (
        normserve.dumps_summary(normserve.summarize(part, kind="quantile"))
        for part in np.split(values, 100)
    )
    quantiles = normserve.from_summary(
        reduce(normserve.Summary.merge, map(normserve.loads_summary, blobs))
    ).quantiles
    ranks = np.searchsorted(values[:, 0], quantiles[:, 0]) / len(values)
    max_error = np.abs(ranks - np.linspace(0, 1, len(ranks))).max()
    return ResultRow(
        "worst rank error, 100 merged, skewed, sorted parts",
        f"{max_error:.3%}",
        target="at most 0.2%",
        is_met=max_error <= 0.002,
    )
