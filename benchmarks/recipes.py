"""Recipes against scikit-learn's Pipeline, NumPy and Polars, on one core."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler

import normserve
from benchmarks.measure import (
    OURS,
    SCIKIT,
    ResultRow,
    pin_to_core,
    report_speedup,
    report_time_ratio,
    time_calls,
)
from benchmarks.workloads import check_agreement

CHAIN = "fill,log1p,standardize"
_ROWS, _WIDTH = 200_000, 64
_PLAIN = "standardize"


def make_skewed_rows(rows: int) -> Any:
    """Return float32 rows with a long tail, of which a tenth of the values are missing."""
    rng = np.random.default_rng(0)
    x = rng.lognormal(1, 1, (rows, _WIDTH)).astype(np.float32)
    x[rng.random(x.shape) < 0.1] = np.nan
    return x


def _build_pipeline(strategy: str = "mean") -> Any:
    steps = SimpleImputer(strategy=strategy), FunctionTransformer(np.log1p), StandardScaler()
    return make_pipeline(*steps)


def run() -> Iterator[ResultRow]:
    x = make_skewed_rows(_ROWS)
    with pin_to_core():
        yield from _benchmark_chain(x)
        yield _benchmark_fit(x, "mean", min_speedup=5)
        yield _benchmark_fit(x, "median")
        yield _benchmark_affine_branches(x)
        yield from _benchmark_mixed_branches(x)
        yield _benchmark_ct_window()
        yield _measure_scratch_memory(x)


def _check_calls_agree(calls: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    # scikit-learn stores statistics of float32 data in float32, which limits the tolerance.
    ours = np.asarray(calls[OURS]())
    for call in calls.values():
        np.testing.assert_allclose(np.asarray(call()), ours, atol=2e-3)
    return calls


def _benchmark_chain(x: Any) -> Iterator[ResultRow]:
    normalizer, pipeline = normserve.fit(x, kind=CHAIN), _build_pipeline().fit(x)
    fill, _, scaler = normalizer.spec["steps"]
    value, mean, std = np.array([fill["value"], scaler["mean"], scaler["std"]], np.float32)
    frame = pl.DataFrame(x, nan_to_null=True)
    expressions = [
        (pl.col(name).fill_null(value[index]).log1p() - mean[index]) / std[index]
        for index, name in enumerate(frame.columns)
    ]
    calls = {
        OURS: lambda: normalizer.apply(x),
        SCIKIT: lambda: pipeline.transform(x),
        "NumPy": lambda: (np.log1p(np.where(np.isnan(x), value, x)) - mean) / std,
        "Polars": lambda: frame.select(expressions),
    }
    samples = time_calls(_check_calls_agree(calls), rounds=9)
    for peer, min_speedup in ((SCIKIT, 5), ("NumPy", 2), ("Polars", 2)):
        yield report_speedup("Fill, log1p, standardize: apply", samples, peer, min_speedup)
    calls = {OURS: lambda: normalizer.apply(frame), "Polars": calls["Polars"]}
    yield report_speedup(
        "The same, on a Polars frame", time_calls(_check_calls_agree(calls), rounds=7), "Polars"
    )

    y = normalizer.apply(x)
    calls = {OURS: lambda: normalizer.revert(y), "NumPy": lambda: np.expm1(y * std + mean)}
    yield report_speedup("The same: revert, NumPy in float32", time_calls(calls, rounds=7), "NumPy")

    row, plain = x[:1].copy(), normserve.fit(x, kind=_PLAIN)
    calls = {OURS: lambda: normalizer.apply(row), SCIKIT: lambda: pipeline.transform(row)}
    samples = time_calls(
        _check_calls_agree(calls) | {_PLAIN: lambda: plain.apply(row)}, 15, repeat=50
    )
    yield report_speedup("Fill, log1p, standardize: one row", samples, SCIKIT, 30)
    yield report_time_ratio("Fill, log1p, standardize: one row", samples, _PLAIN, 5)


def _benchmark_fit(x: Any, strategy: str, min_speedup: float = 0) -> ResultRow:
    calls = {
        OURS: partial(normserve.fit, x, kind=CHAIN, strategy=strategy),
        SCIKIT: partial(_build_pipeline(strategy).fit, x),
    }
    workload = f"Fill by the {strategy}, log1p, standardize: fit"
    return report_speedup(
        workload, time_calls(calls, rounds=5 if min_speedup else 2), SCIKIT, min_speedup
    )


def _benchmark_affine_branches(x: Any) -> ResultRow:
    kinds = "standardize", "minmax", "maxabs", "robust"
    branches = [
        {"columns": list(range(first, _WIDTH, len(kinds))), "kind": kind}
        for first, kind in enumerate(kinds)
    ]
    normalizer = normserve.fit(x[:2000], kind="per_column", branches=branches)
    plain = normserve.fit(x[:2000], kind=_PLAIN)
    samples = time_calls(
        {OURS: lambda: normalizer.apply(x), _PLAIN: lambda: plain.apply(x)}, rounds=21
    )
    return report_time_ratio("per_column of four affine kinds", samples, _PLAIN, 1.3)


def _benchmark_mixed_branches(x: Any) -> Iterator[ResultRow]:
    log_columns = list(range(0, _WIDTH, 3))
    branches = [{"columns": log_columns, "kind": CHAIN}]
    normalizer = normserve.fit(x, kind="per_column", branches=branches, rest={"kind": "minmax"})
    theirs = ColumnTransformer(
        [("log", _build_pipeline(), log_columns)], remainder=MinMaxScaler()
    ).fit(x)
    for description, data, repeat in (("apply", x, 1), ("one row", x[:1].copy(), 20)):
        calls = {OURS: partial(normalizer.apply, data), SCIKIT: partial(theirs.transform, data)}
        workload = f"That chain on every third column, minmax on the rest: {description}"
        yield report_speedup(workload, time_calls(calls, rounds=7, repeat=repeat), SCIKIT)


def _benchmark_ct_window() -> ResultRow:
    volume = np.random.default_rng(0).integers(-1024, 3000, (48, 512, 512), np.int16)
    steps = [
        {"kind": "clip", "low": -160, "high": 240},
        {"kind": "standardize", "mean": 40, "std": 100, "feature_axis": None},
    ]
    normalizer = normserve.from_spec({"kind": "chain", "steps": steps})
    calls = {
        OURS: lambda: normalizer.apply(volume),
        "NumPy": lambda: (volume.clip(-160, 240).astype(np.float32) - 40) / 100,
    }
    check_agreement({name: call() for name, call in calls.items()})
    return report_speedup(
        "A CT window and a z-score, 48x512x512 int16", time_calls(calls, 9), "NumPy"
    )


def _measure_scratch_memory(x: Any) -> ResultRow:
    normalizer, out = normserve.fit(x[:2000], kind=CHAIN), np.empty_like(x)
    normalizer.apply(x, out=out)
    tracemalloc.start()
    normalizer.apply(x, out=out)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    workload = f"Scratch memory of that chain on {x.nbytes / 1e6:.0f} MB"
    return ResultRow(workload, f"{peak:.2f} MB", target="at most 2 MB", is_met=peak <= 2)
