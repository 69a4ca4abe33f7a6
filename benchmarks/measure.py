"""Interleaved timing, and the table of results."""

import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

Samples = dict[str, list[float]]

OURS, SCIKIT = "normserve", "scikit-learn"
# If this is among the contenders, a row also shows its result.
NO_SHORTCUTS = "normserve with `--no-shortcuts`"
_TIME_UNITS = ((1, "s"), (1e3, "ms"), (1e6, "µs"))


@dataclass(frozen=True)
class ResultRow:
    workload: str
    ours: str
    peer: str = ""
    theirs: str = ""
    result: str = ""
    target: str = ""
    is_met: bool = True


@cache
def list_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def read_memory_megabytes(pid: int | str, key: str) -> float:
    [kilobytes] = re.findall(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024 / 1e6


@contextmanager
def pin_to_core(core_index: int = 0) -> Iterator[None]:
    allowed = list_cores()
    os.sched_setaffinity(0, [allowed[core_index]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def measure_interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
    """Measure each of `contenders` once per round, in shuffled order to spread noise evenly."""
    samples: Samples = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for measure in contenders.values():
        measure()
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
    return samples


def time_calls(calls: Mapping[str, Callable[[], object]], rounds: int, repeat: int = 1) -> Samples:
    """Return the seconds per call for each of `calls`, as one sample per round."""

    def make_timer(call: Callable[[], object]) -> Callable[[], float]:
        def measure() -> float:
            # An untimed warm-up call, to exclude the heap and cache state left by the previous
            # contender.
            call()
            start = time.perf_counter()
            for _ in range(repeat):
                call()
            return (time.perf_counter() - start) / repeat

        return measure

    return measure_interleaved({name: make_timer(call) for name, call in calls.items()}, rounds)


def report_speedup(workload: str, samples: Samples, peer: str, min_ratio: float = 0) -> ResultRow:
    target = f"{min_ratio}x" if min_ratio else ""
    is_met = _compute_speedup(samples, OURS, peer) >= min_ratio
    return _build_row(
        workload, samples, peer, lambda speedup: f"{speedup:.2f}x its speed", target, is_met
    )


def report_time_ratio(workload: str, samples: Samples, peer: str, max_ratio: float) -> ResultRow:
    target, is_met = f"at most {max_ratio}x", _compute_speedup(samples, peer, OURS) <= max_ratio
    return _build_row(
        workload, samples, peer, lambda speedup: f"{1 / speedup:.2f}x its time", target, is_met
    )


def report_speed_share(workload: str, samples: Samples, peer: str, min_ratio: float) -> ResultRow:
    target, is_met = f"{min_ratio:.0%}", _compute_speedup(samples, OURS, peer) >= min_ratio
    return _build_row(
        workload, samples, peer, lambda speedup: f"{speedup:.0%} of its speed", target, is_met
    )


def find_fastest(samples: Samples, names: Iterable[str]) -> str:
    return min(names, key=lambda name: statistics.median(samples[name]))


def format_timings(seconds: list[float]) -> str:
    """Format the median of `seconds`, and half the interquartile range relative to it."""
    median = statistics.median(seconds)
    lower, _, upper = statistics.quantiles(seconds, n=4, method="inclusive")
    scale, unit = next((scale, unit) for scale, unit in _TIME_UNITS if median * scale >= 1)
    return f"{median * scale:.3g} {unit} ±{(upper - lower) / 2 / median:.0%}"


def print_table(rows: Iterable[ResultRow]) -> None:
    """Print `rows` as a Markdown table for docs/performance.md, and missed targets to stderr."""
    print("| work | normserve | against | its figure | result |")
    print("|---|---|---|---|---|")
    missed = []
    for row in rows:
        cells = row.workload, row.ours, row.peer, row.theirs, row.result
        print(f"| {' | '.join(cells)} |", flush=True)
        if not row.is_met:
            missed.append(row)
    for row in missed:
        print(f"Missed {row.target}: {row.workload}, {row.result or row.ours}", file=sys.stderr)


def _compute_speedup(samples: Samples, contender: str, peer: str) -> float:
    return statistics.median(samples[peer]) / statistics.median(samples[contender])


def _build_row(
    workload: str,
    samples: Samples,
    peer: str,
    format_speedup: Callable[[float], str],
    target: str,
    is_met: bool,
) -> ResultRow:
    result = format_speedup(_compute_speedup(samples, OURS, peer))
    if NO_SHORTCUTS in samples:
        speedup = _compute_speedup(samples, NO_SHORTCUTS, peer)
        figure, _, _ = format_speedup(speedup).partition(" ")
        result += f"; {figure} without shortcuts"
    ours, theirs = format_timings(samples[OURS]), format_timings(samples[peer])
    return ResultRow(workload, ours, peer, theirs, result, target, is_met)
