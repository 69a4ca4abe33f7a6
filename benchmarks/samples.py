"""Benchmarks of the non-affine kinds: `per_sample`, `unit` and `power`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.preprocessing import PowerTransformer, normalize

import normserve
from benchmarks.measure import OURS, SCIKIT, ResultRow, pin_to_core, report_speedup, time_calls
from benchmarks.workloads import check_agreement

_TABLE = (200_000, 64)
_NUMPY = "NumPy"


def _compute_z_score(x: Any, axis: Any) -> Any:
    return (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)


def _scale_by_median(x: Any, axis: Any) -> Any:
    deviations = x - np.median(x, axis, keepdims=True)
    return deviations / np.median(abs(deviations), axis, keepdims=True)


def _scale_by_percentiles(x: Any, axis: Any) -> Any:
    low, high = np.quantile(x, [0.01, 0.99], axis, keepdims=True)
    return (x - low) / (high - low)


# Each rule's options, and its equivalent NumPy expression.
_RULES: dict[str, tuple[dict[str, Any], Callable[[Any, Any], Any]]] = {
    "z-score": ({}, _compute_z_score),
    "last and std": (
        {"center": "last"},
        lambda x, axis: (x - x.take([-1], axis)) / x.std(axis, keepdims=True),
    ),
    "mean magnitude": (
        {"center": "none", "scale": "mean_abs"},
        lambda x, axis: x / abs(x).mean(axis, keepdims=True),
    ),
    "min and range": (
        {"center": "min", "scale": "range"},
        lambda x, axis: (x - x.min(axis, keepdims=True)) / np.ptp(x, axis, keepdims=True),
    ),
    "median and mad": ({"center": "median", "scale": "mad"}, _scale_by_median),
    "percentile stretch": ({"quantiles": [0.01, 0.99]}, _scale_by_percentiles),
}
# The rule, shape, dtype and `over` of the variants of the case that has a target.
_VARIANTS = (
    *((rule, _TABLE, "float32", 1) for rule in list(_RULES)[1:]),
    ("z-score", _TABLE, "float64", 1),
    ("z-score", _TABLE, "int16", 1),
    ("z-score", (1_000_000, 6), "float32", 1),
    ("z-score", (80, 160_000), "float32", 1),
    ("z-score", (4000, 96, 32), "float32", 1),
    ("z-score", (64, 224, 224, 3), "float32", (1, 2)),
    ("z-score", (1, 64), "float32", 1),
    ("percentile stretch", (4, 128, 128, 128), "float32", (1, 2, 3)),
)


def run() -> Iterator[ResultRow]:
    with pin_to_core():
        yield _benchmark_per_sample("z-score", _TABLE, "float32", 1, min_speedup=3)
        for case in _VARIANTS:
            yield _benchmark_per_sample(*case)
        yield _benchmark_revert()
        yield from _benchmark_unit_norms()
        yield from _benchmark_power_transforms()


def _make_data(shape: tuple[int, ...], dtype: str) -> Any:
    return np.random.default_rng(0).normal(20, 50, shape).astype(dtype)


def _compare_with_peer(
    workload: str,
    x: Any,
    ours: Callable[[Any], Any],
    peer: str,
    theirs: Any,
    min_speedup: float = 0,
) -> ResultRow:
    calls = {OURS: partial(ours, x), peer: partial(theirs, x)}
    check_agreement({name: call() for name, call in calls.items()})
    samples = time_calls(calls, rounds=5, repeat=200 if x.size < 1000 else 1)
    return report_speedup(
        f"{workload}, {'x'.join(map(str, x.shape))} {x.dtype}", samples, peer, min_speedup
    )


def _benchmark_per_sample(
    rule: str, shape: Any, dtype: str, over: Any, min_speedup: float = 0
) -> ResultRow:
    options, apply_with_numpy = _RULES[rule]
    ours = normserve.from_spec({"kind": "per_sample", "over": over, **options}).apply
    workload, theirs = f"`per_sample` over {over}, {rule}", partial(apply_with_numpy, axis=over)
    return _compare_with_peer(workload, _make_data(shape, dtype), ours, _NUMPY, theirs, min_speedup)


def _benchmark_revert() -> ResultRow:
    normalizer = normserve.from_spec({"kind": "per_sample"})
    forecast = _make_data((200_000, 16), "f4")
    return _compare_with_peer(
        "`per_sample`, revert of 16 steps by the window",
        _make_data(_TABLE, "float32"),
        lambda x: normalizer.revert(abs(forecast), context=x),
        _NUMPY,
        lambda x: abs(forecast) * x.std(1, keepdims=True) + x.mean(1, keepdims=True),
    )


def _benchmark_unit_norms() -> Iterator[ResultRow]:
    for norm, shape, dtype, min_speedup in (
        ("l2", _TABLE, "float32", 2),
        ("l1", _TABLE, "float32", 0),
        ("max", _TABLE, "float32", 0),
        ("l2", _TABLE, "float64", 0),
        ("l2", (16_000, 768), "float32", 0),
        ("l2", (1, 64), "float32", 0),
    ):
        ours = normserve.from_spec({"kind": "unit", "norm": norm}).apply
        theirs = partial(normalize, norm=norm)
        yield _compare_with_peer(
            f"`unit`, {norm}", _make_data(shape, dtype), ours, SCIKIT, theirs, min_speedup
        )


def _benchmark_power_transforms() -> Iterator[ResultRow]:
    mixed = _make_data(_TABLE, "float32")
    for method, values, x, min_speedup in (
        ("yeo-johnson", "both signs", mixed, 3),
        ("yeo-johnson", "positive", abs(mixed) + 1, 3),
        ("box-cox", "positive", abs(mixed) + 1, 0),
        ("yeo-johnson", "both signs", mixed.astype("float64"), 0),
    ):
        theirs = PowerTransformer(method).fit(x[:500].astype("float64"))
        ours, workload = normserve.from_sklearn(theirs).apply, f"`power`, {method}, {values}"
        yield _compare_with_peer(workload, x, ours, SCIKIT, theirs.transform, min_speedup)
