"""Frames and records against scikit-learn, Polars and plain Python, on one core."""

from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.preprocessing import StandardScaler

import normserve
from benchmarks.measure import (
    OURS,
    SCIKIT,
    ResultRow,
    pin_to_core,
    read_memory_megabytes,
    report_speedup,
    report_time_ratio,
    time_calls,
)
from benchmarks.workloads import check_agreement, make_rows

_ROW_COUNT = 200_000
_NAMES = [f"feature_{index}" for index in range(64)]
_POLARS, _ARROW, _PYTHON = "Polars expressions", "Arrow compute", "a dict comprehension"


def run() -> Iterator[ResultRow]:
    with pin_to_core():
        frame = pd.DataFrame(make_rows(_ROW_COUNT), columns=_NAMES)
        normalizer = normserve.fit(frame, kind="standardize")
        yield from _benchmark_pandas(normalizer, frame)
        yield from _benchmark_polars_and_arrow(normalizer, frame)
        yield from _benchmark_records(normalizer, frame)
        yield from _benchmark_one_column()
        yield from _benchmark_memory(normalizer, frame)


def _insert_text_column(frame: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([frame[_NAMES[:32]].assign(city="Ulm"), frame[_NAMES[32:]]], axis=1)


def _generate_variants(frame: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "", frame
    yield ", mixed dtypes", frame.astype(dict(zip(_NAMES, cycle(["f4", "f8", "i4"])))).copy()
    yield ", text in between", _insert_text_column(frame)
    yield ", fragmented", pd.concat([frame[[name]].copy() for name in _NAMES], axis=1)
    yield ", reordered", frame[np.random.default_rng(0).permutation(_NAMES)].copy()
    yield ", nullable", frame.astype("Float32")


def _benchmark_pandas(normalizer: Any, frame: pd.DataFrame) -> Iterator[ResultRow]:
    scaler = StandardScaler().fit(frame)
    for variant, data in _generate_variants(frame):
        # scikit-learn takes only the fitted columns, in their order.
        def select_fitted_columns(data: pd.DataFrame) -> pd.DataFrame:
            return data if data.shape[1] == 64 and data.columns[0] == _NAMES[0] else data[_NAMES]

        def make_apply_calls(data: pd.DataFrame) -> dict[str, Callable[[], Any]]:
            return {
                OURS: lambda: normalizer.apply(data),
                SCIKIT: lambda: scaler.transform(select_fitted_columns(data)),
            }

        calls = make_apply_calls(data)
        check_agreement({OURS: calls[OURS]()[_NAMES].to_numpy(float), SCIKIT: calls[SCIKIT]()})
        workload, is_base_case = f"pandas 200,000x64{variant}", not variant
        yield report_speedup(
            f"{workload}: apply", time_calls(calls, rounds=7), SCIKIT, 2 if is_base_case else 0
        )
        fits = {
            OURS: lambda data=data: normserve.fit(data, kind="standardize"),
            SCIKIT: lambda data=data: StandardScaler().fit(select_fitted_columns(data)),
        }
        yield report_speedup(
            f"{workload}: fit", time_calls(fits, rounds=3), SCIKIT, 5 if is_base_case else 0
        )
        samples = time_calls(make_apply_calls(data.iloc[:1]), rounds=15, repeat=10)
        yield report_speedup(
            f"pandas, one row{variant}", samples, SCIKIT, 10 if is_base_case else 0
        )
        if is_base_case:
            samples = time_calls(make_apply_calls(data.iloc[:256]), rounds=15, repeat=10)
            yield report_speedup("pandas, 256 rows", samples, SCIKIT)


def _benchmark_polars_and_arrow(normalizer: Any, frame: pd.DataFrame) -> Iterator[ResultRow]:
    parameters = list(zip(_NAMES, *np.float32([normalizer.mean, normalizer.std]), strict=True))
    expressions = [(pl.col(name) - mean) / std for name, mean, std in parameters]
    contiguous = pl.from_pandas(frame)
    nullable = pl.from_pandas(frame.mask(np.random.default_rng(0).random(frame.shape) < 0.1))
    chunked = pl.concat([part.clone() for part in contiguous.iter_slices(10_000)], rechunk=False)
    for workload, data, repeat, min_speedup in (
        ("200,000x64", contiguous, 1, 0.9),
        ("200,000x64, text in between", pl.from_pandas(_insert_text_column(frame)), 1, 0),
        ("200,000x64 in 20 chunks", chunked, 1, 0),
        ("200,000x64, a tenth null", nullable, 1, 0),
        ("one row", contiguous.head(1), 10, 0),
    ):
        calls = {
            OURS: lambda data=data: normalizer.apply(data),
            _POLARS: lambda data=data: data.with_columns(expressions),
        }
        check_agreement({name: call()[_NAMES].to_numpy() for name, call in calls.items()})
        yield report_speedup(
            f"Polars {workload}", time_calls(calls, 7, repeat), _POLARS, min_speedup
        )

    def apply_with_arrow(table: Any) -> Any:
        columns = [pc.divide(pc.subtract(table[name], mean), std) for name, mean, std in parameters]
        return pa.table(columns, _NAMES)

    for workload, data, repeat in (
        ("200,000x64", contiguous.to_arrow(), 1),
        (
            "200,000x64 in 20 chunks",
            pa.Table.from_batches(contiguous.to_arrow().to_batches(10_000)),
            1,
        ),
        ("one row", contiguous.head(1).to_arrow(), 10),
    ):
        calls = {
            OURS: lambda data=data: normalizer.apply(data),
            _ARROW: lambda data=data: apply_with_arrow(data),
        }
        check_agreement({name: call().to_pandas().to_numpy() for name, call in calls.items()})
        yield report_speedup(f"Arrow {workload}", time_calls(calls, 7, repeat), _ARROW)


def _benchmark_records(normalizer: Any, frame: pd.DataFrame) -> Iterator[ResultRow]:
    parameters = list(zip(_NAMES, normalizer.spec["mean"], normalizer.spec["std"], strict=True))
    records = frame.head(1000).to_dict("records")

    def apply_with_python(record: dict[str, float]) -> dict[str, float]:
        return record | {name: (record[name] - mean) / std for name, mean, std in parameters}

    row = frame.head(1).to_numpy(float)
    calls = {
        OURS: lambda: normalizer.apply(records[0]),
        _PYTHON: lambda: apply_with_python(records[0]),
        "an array's row": lambda: normalizer.apply(row),
    }
    samples = time_calls(calls, rounds=41, repeat=100)
    yield report_speedup("One record of 64", samples, _PYTHON)
    yield report_speedup("One record of 64", samples, "an array's row")
    calls = {
        OURS: lambda: normalizer.apply(records),
        _PYTHON: lambda: list(map(apply_with_python, records)),
    }
    yield report_speedup("1,000 records of 64", time_calls(calls, rounds=11), _PYTHON)


def _benchmark_one_column() -> Iterator[ResultRow]:
    """Each call names a different column, so that none hits the plan cache."""
    revert_calls: dict[str, Callable[[Any, str], Any]] = {
        "an array": lambda n, name: n.revert(np.ones((8, 1)), columns=[name]),
        "a frame": lambda n, name: n.revert(pd.DataFrame(np.ones((8, 1)), columns=[name])),
        "a record": lambda n, name: n.revert({name: 1.0}),
    }
    for container, revert in revert_calls.items():

        def make_call(width: int, revert: Callable[[Any, str], Any] = revert) -> Callable[[], Any]:
            names = [f"series_{index}" for index in range(width)]
            spec = {"kind": "maxabs", "max_abs": np.arange(1.0, width + 1), "columns": names}
            normalizer, unused_names = normserve.from_spec(spec), iter(names)
            return lambda: revert(normalizer, next(unused_names))

        samples = time_calls(
            {OURS: make_call(50_000), "of 1,000": make_call(1000)}, rounds=21, repeat=5
        )
        yield report_time_ratio(
            f"One named column of 50,000, in {container}", samples, "of 1,000", 2
        )


def _benchmark_memory(normalizer: Any, frame: pd.DataFrame) -> Iterator[ResultRow]:
    """Half of each frame's columns are not fitted, so that copying them would be measurable."""
    wide = pd.concat([frame, frame.add_prefix("other_")], axis=1).sort_index(
        axis=1, key=lambda names: names.str.rpartition("_").get_level_values(2)
    )
    wide = wide.copy()
    fitted_bytes = frame.to_numpy().nbytes
    for library, data in (
        ("pandas", wide),
        ("Polars", pl.from_pandas(wide)),
        ("Arrow", pa.Table.from_pandas(wide)),
    ):
        normalizer.apply(data[:1000])
        copies = _measure_peak_bytes(lambda data=data: normalizer.apply(data)) / fitted_bytes - 1
        workload = f"{library} 200,000x128, half fitted: memory beyond the result"
        yield ResultRow(workload, f"{copies:.2f} copies", target="at most 1", is_met=copies <= 1)


def _measure_peak_bytes(call: Callable[[], Any]) -> float:
    """Return the peak increase in resident memory during `call`, for any allocator."""
    pa.default_memory_pool().release_unused()  # Reused pool memory would not be measured.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = read_memory_megabytes("self", "VmRSS")
    call()
    return 1e6 * (read_memory_megabytes("self", "VmHWM") - before)
