"""Statistics for each group against Polars and coreforecast, and a million groups on a server."""

import json
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import httpx
import numpy as np
import polars as pl
from coreforecast.grouped_array import GroupedArray
from coreforecast.scalers import LocalStandardScaler

import normserve
from benchmarks.load import PostRequest, get_server_core, run_wrk
from benchmarks.measure import (
    OURS,
    ResultRow,
    format_timings,
    measure_interleaved,
    pin_to_core,
    read_memory_megabytes,
    report_speed_share,
    report_speedup,
    report_time_ratio,
    time_calls,
)
from benchmarks.servers import AUTHORIZATION, WRITE_KEY, run_normserve_server
from benchmarks.stalls import measure_max_latency
from normserve_client import Client

_ROWS, _MILLION, _FEATURES = 2_000_000, 1_000_000, list("abcd")
_POLARS, _TENTH = "Polars", "a tenth of the groups and rows"


def make_table(group_count: int, as_text: bool, row_count: int = _ROWS) -> pl.DataFrame:
    """Return shuffled rows, equally many per group. The group ids are sparse random integers."""
    random = np.random.default_rng(0)
    ids = random.choice(10**9, group_count, replace=False)[
        random.permutation(row_count) % group_count
    ]
    values = random.normal(size=(len(_FEATURES), row_count)) + ids % 100
    frame = pl.DataFrame({"shop": ids, **dict(zip(_FEATURES, np.float32(values), strict=True))})
    return frame.with_columns(shop=pl.format("shop-{}", "shop")) if as_text else frame


def run() -> Iterator[ResultRow]:
    with pin_to_core():
        for group_count in (10_000, _MILLION):
            for as_text in (False, True):
                yield from _compare_with_polars(group_count, as_text)
            yield from _compare_with_coreforecast(group_count)
        yield from _benchmark_variants()
        yield from _benchmark_scaling()
    yield from _benchmark_serving()


def _fit_by_shop(frame: Any, kind: str = "standardize") -> normserve.Normalizer:
    return normserve.fit(frame, kind=kind, by="shop")


def _fit_with_polars(frame: pl.DataFrame) -> pl.DataFrame:
    features = pl.col(_FEATURES)
    spread = features.std(ddof=0).name.suffix("_std")
    return frame.group_by("shop").agg(features.mean().name.suffix("_mean"), spread)


def _apply_with_polars(frame: pl.DataFrame, fitted: pl.DataFrame) -> pl.DataFrame:
    scaled = (
        (pl.col(feature) - pl.col(f"{feature}_mean")) / pl.col(f"{feature}_std")
        for feature in _FEATURES
    )
    return frame.join(fitted, "shop", "left", maintain_order="left").select("shop", *scaled)


def _check_agreement(ours: Any, theirs: Any) -> None:
    # The peers use float32 statistics, which are inaccurate for a group of two nearly equal values.
    if np.mean(np.abs(np.asarray(ours) - np.asarray(theirs)) < 1e-2) < 0.99:
        raise AssertionError("More than 1% of the contenders' results differ by over 0.01.")


def _compare_with_polars(group_count: int, as_text: bool) -> Iterator[ResultRow]:
    frame = make_table(group_count, as_text)
    description = f"{group_count:,} groups as {'text' if as_text else 'numbers'}"
    fits = {OURS: partial(_fit_by_shop, frame), _POLARS: partial(_fit_with_polars, frame)}
    applies = {
        OURS: partial(_fit_by_shop(frame).apply, frame),
        _POLARS: partial(_apply_with_polars, frame, _fit_with_polars(frame)),
    }
    _check_agreement(*(call().select(_FEATURES) for call in applies.values()))
    yield report_speedup(f"Fit, {description}", time_calls(fits, 7), _POLARS, 1.2)
    yield report_speedup(f"Apply, {description}", time_calls(applies, 7), _POLARS, 1.5)


def _compare_with_coreforecast(group_count: int) -> Iterator[ResultRow]:
    """coreforecast takes one feature at a time, and addresses groups by position, not by key."""
    frame, theirs = make_table(group_count, as_text=False).sort("shop"), "coreforecast"
    group_offsets = np.arange(0, _ROWS + 1, _ROWS // group_count, dtype=np.int32)
    columns = [GroupedArray(frame[name].to_numpy().copy(), group_offsets) for name in _FEATURES]

    def fit_scalers() -> list[Any]:
        return [LocalStandardScaler().fit(column) for column in columns]

    scalers, ours = fit_scalers(), _fit_by_shop(frame)
    applies: dict[str, Callable[[], Any]] = {
        OURS: partial(ours.apply, frame),
        theirs: lambda: list(map(LocalStandardScaler.transform, scalers, columns, strict=True)),
    }
    _check_agreement(applies[OURS]().select(_FEATURES), np.transpose(applies[theirs]()))
    fits = {OURS: partial(_fit_by_shop, frame), theirs: fit_scalers}
    yield report_speedup(f"Fit, {group_count:,} groups, sorted", time_calls(fits, 5), theirs)
    yield report_speedup(f"Apply, {group_count:,} groups, sorted", time_calls(applies, 5), theirs)


def _benchmark_variants() -> Iterator[ResultRow]:
    """Time other kinds and containers against the case above, with 10,000 groups as text."""
    frame, base_case = make_table(10_000, as_text=True), "`standardize` on Polars"
    pandas, fitted = frame.to_pandas(), _fit_by_shop(frame)
    x, ids = frame.select(_FEATURES).to_numpy(order="c"), frame["shop"]
    positive = frame.with_columns(pl.col(_FEATURES).abs())
    for workload, call, peer_call in [
        ("Fit `minmax`", partial(_fit_by_shop, frame, "minmax"), _fit_by_shop),
        (
            "Fit `log1p,standardize`",
            partial(_fit_by_shop, positive, "log1p,standardize"),
            _fit_by_shop,
        ),
        ("Fit `robust`", partial(_fit_by_shop, frame, "robust"), _fit_by_shop),
        ("Fit on pandas", partial(_fit_by_shop, pandas), _fit_by_shop),
        ("Apply on pandas", partial(fitted.apply, pandas), fitted.apply),
        ("Apply on an array", partial(fitted.apply, x, groups=ids), fitted.apply),
        ("Revert", partial(fitted.revert, frame), fitted.apply),
    ]:
        yield report_speedup(
            workload, time_calls({OURS: call, base_case: partial(peer_call, frame)}, 3), base_case
        )


def _benchmark_scaling() -> Iterator[ResultRow]:
    frames = {
        OURS: make_table(_MILLION, True),
        _TENTH: make_table(_MILLION // 10, True, _ROWS // 10),
    }
    fitted = {contender: _fit_by_shop(frame) for contender, frame in frames.items()}
    blobs = {
        contender: normserve.dumps(normalizer, summary=True)
        for contender, normalizer in fitted.items()
    }
    for workload, calls in {
        "Fit": {contender: partial(_fit_by_shop, frames[contender]) for contender in frames},
        "Apply": {
            contender: partial(fitted[contender].apply, frames[contender]) for contender in frames
        },
        "Load": {contender: partial(normserve.loads, blobs[contender]) for contender in frames},
    }.items():
        yield report_time_ratio(
            f"{workload}, a million groups as text", time_calls(calls, 5), _TENTH, 13
        )
    ours, tenth = (
        _measure_peak_megabytes(partial(_fit_by_shop, frame)) for frame in frames.values()
    )
    figures = f"{ours:.0f} MB", _TENTH, f"{tenth:.0f} MB", f"{ours / tenth:.1f}x its memory"
    yield ResultRow("The fit's peak memory", *figures, "at most 13x", ours <= 13 * tenth)


def _measure_peak_megabytes(call: Callable[[], object]) -> float:
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def _benchmark_serving() -> Iterator[ResultRow]:
    frame = make_table(_MILLION, as_text=True)
    fitted, plain = _fit_by_shop(frame), normserve.fit(frame, kind="standardize", select=_FEATURES)
    records = frame.head(2000).to_dicts()
    first, *others = (json.dumps(record).encode() for record in records)
    with (
        run_normserve_server(core=get_server_core()) as (url, pid),
        Client(url, key=WRITE_KEY, timeout=120) as client,
        httpx.Client(headers=AUTHORIZATION, timeout=120) as probe,
    ):
        client.register("plain", plain)
        # Equal versions under several names, so that each is loaded once.
        names = [f"shops{number}" for number in range(4)]
        for name in names:
            client.fit(name, frame, kind="standardize", by="shop")
        headers = {"Content-Type": "application/json"} | AUTHORIZATION
        posts = {
            name: PostRequest(
                f"{url}/v1/normalizers/{name}/apply", first, headers, more_bodies=others
            )
            for name in ("plain", *names)
        }
        probes: list[Callable[[], object]] = [
            lambda: probe.post(posts["plain"].url, content=first).raise_for_status()
        ]
        probes[0]()
        before, seconds, latencies = read_memory_megabytes(pid, "VmRSS"), [], []
        for name in names:
            started_at = time.perf_counter()
            latencies.append(measure_max_latency(posts[name].send, probes))
            seconds.append(time.perf_counter() - started_at)
            if name == names[0]:
                yield from _report_memory(
                    before, read_memory_megabytes(pid, "VmRSS"), read_memory_megabytes(pid, "VmHWM")
                )
        is_met = float(np.median(seconds)) < 2
        yield ResultRow(
            "A worker loads a million groups",
            format_timings(seconds),
            target="under 2 s",
            is_met=is_met,
        )
        max_latency_text = f"{max(latencies) * 1e3:.0f} ms"
        yield ResultRow(
            "Longest wait meanwhile",
            max_latency_text,
            target="under 100 ms",
            is_met=max(latencies) < 0.1,
        )
        loads = time_calls({OURS: partial(client.load, names[-1])}, 3)
        yield ResultRow("`client.load` of them", format_timings(loads[OURS]))
        expected = fitted.apply(records[0])
        _check_agreement(
            *(
                [record[feature] for feature in _FEATURES]
                for record in (posts[names[-1]].send().json(), expected)
            )
        )
        contenders = {OURS: posts[names[-1]], "without groups": posts["plain"]}
        samples = measure_interleaved(
            {contender: partial(run_wrk, post) for contender, post in contenders.items()}, 9
        )
        yield report_speed_share("JSON record, a million groups", samples, "without groups", 0.7)


def _report_memory(before: float, after: float, peak: float) -> Iterator[ResultRow]:
    result = f"the worker had {before:.0f} MB before, and {peak:.0f} MB while it loaded"
    yield ResultRow(
        "What a million groups add to a worker",
        f"{after - before:.0f} MB",
        result=result,
        target="under 400 MB",
        is_met=after - before < 400,
    )
