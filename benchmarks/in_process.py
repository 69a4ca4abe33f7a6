"""The public API against NumPy, OpenCV and scikit-learn, on one core."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np
import onnxruntime
from sklearn.preprocessing import StandardScaler

import normserve
from benchmarks.measure import (
    OURS,
    SCIKIT,
    ResultRow,
    find_fastest,
    pin_to_core,
    report_speedup,
    report_time_ratio,
    time_calls,
)
from benchmarks.workloads import (
    IMAGE_SPEC,
    IMAGENET_MEAN,
    IMAGENET_STD,
    ROW_SPEC,
    check_agreement,
    make_images,
    make_rows,
)

Calls = dict[str, Callable[[], Any]]

_ONNX = "ONNX Runtime"


def run() -> Iterator[ResultRow]:
    cv2.setNumThreads(1)
    with pin_to_core():
        yield from _benchmark_images("HWC")
        yield from _benchmark_images("CHW")
        yield from _benchmark_tables()
        yield _benchmark_fit("200,000x64 float32", make_rows(200_000))
        yield _benchmark_fit("32x224x224x3 uint8", make_images(32))
        yield _benchmark_fit(
            "32x3x224x224 uint8", make_images(32).transpose(0, 3, 1, 2).copy(), axis=1
        )
        yield _measure_scratch_memory()


def _benchmark_images(out_layout: str) -> Iterator[ResultRow]:
    batch = make_images(32)
    normalizer = normserve.from_spec(IMAGE_SPEC | {"out_layout": out_layout})
    peers = (_make_hwc_peers if out_layout == "HWC" else _make_chw_peers)(batch)
    calls = {OURS: lambda: normalizer.apply(batch)} | peers
    check_agreement({name: call() for name, call in calls.items()})
    samples = time_calls(calls | {"bare cast": lambda: batch.astype(np.float32)}, rounds=41)
    opencv = [name for name in peers if name.startswith("OpenCV")]
    workload = f"32x224x224x3 uint8 to float32 {out_layout}"
    yield report_speedup(workload, samples, "NumPy", 15)
    yield report_speedup(workload, samples, find_fastest(samples, opencv), 2.5)
    yield report_time_ratio(workload, samples, "bare cast", 1.5)


def _build_lookup_table() -> Any:
    return (np.arange(256, dtype=np.float32)[:, None] - IMAGENET_MEAN) / IMAGENET_STD


def _make_hwc_peers(batch: Any) -> Calls:
    stacked_images, table = batch.reshape(-1, 224, 3), _build_lookup_table()[None]
    mean, scale = (*IMAGENET_MEAN.tolist(), 0), (*(1 / IMAGENET_STD).tolist(), 0)

    def apply_with_arithmetic() -> Any:
        centered = cv2.subtract(stacked_images, mean, dtype=cv2.CV_32F)
        return cv2.multiply(centered, scale, dst=centered).reshape(batch.shape)

    return {
        "NumPy": lambda: (batch.astype(np.float32) - IMAGENET_MEAN) / IMAGENET_STD,
        "OpenCV LUT": lambda: cv2.LUT(stacked_images, table).reshape(batch.shape),
        "OpenCV arithmetic": apply_with_arithmetic,
    }


def _make_chw_peers(batch: Any) -> Calls:
    tables = _build_lookup_table().T.copy()
    settings = cv2.dnn.Image2BlobParams()
    settings.mean, settings.scalefactor = IMAGENET_MEAN.tolist(), (1 / IMAGENET_STD).tolist()

    def split_and_look_up() -> Any:
        result = np.empty((len(batch), 3, 224, 224), np.float32)
        for image, planes in zip(batch, result, strict=True):
            for channel, table, plane in zip(cv2.split(image), tables, planes, strict=True):
                cv2.LUT(channel, table, dst=plane)
        return result

    def apply_with_numpy() -> Any:
        result = (batch.astype(np.float32) - IMAGENET_MEAN) / IMAGENET_STD
        return np.ascontiguousarray(result.transpose(0, 3, 1, 2))

    return {
        "NumPy": apply_with_numpy,
        "OpenCV split and LUT": split_and_look_up,
        "OpenCV blobFromImages": lambda: cv2.dnn.blobFromImagesWithParams(list(batch), settings),
    }


def _benchmark_tables() -> Iterator[ResultRow]:
    table = make_rows(200_000)
    normalizer, scaler = normserve.fit(table, kind="standardize"), StandardScaler().fit(table)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    graph = onnxruntime.InferenceSession(normserve.dumps(normalizer, format="onnx"), settings)
    [graph_input] = (node.name for node in graph.get_inputs())

    def make_apply_calls(data: Any) -> Calls:
        calls = {
            OURS: lambda: normalizer.apply(data),
            SCIKIT: lambda: scaler.transform(data),
            _ONNX: lambda: graph.run(None, {graph_input: data})[0],
        }
        check_agreement({name: call() for name, call in calls.items()})
        return calls

    workload, samples = "200,000x64 float32 apply", time_calls(make_apply_calls(table), 21)
    yield report_speedup(workload, samples, SCIKIT, 2.5)
    yield report_speedup(workload, samples, _ONNX)
    workload, samples = "one row of 64", time_calls(make_apply_calls(table[:1]), 21, 500)
    yield report_speedup(workload, samples, SCIKIT, 15)
    yield report_speedup(workload, samples, _ONNX, 1)


def _benchmark_fit(workload: str, data: Any, axis: int = -1) -> ResultRow:
    samples = tuple(index for index in range(data.ndim) if index != axis % data.ndim)

    def fit_with_normserve() -> Any:
        fitted = normserve.fit(data, kind="standardize", feature_axis=axis)
        return fitted.mean, fitted.std

    def fit_with_sklearn() -> Any:
        scaler = StandardScaler().fit(np.moveaxis(data, axis, -1).reshape(-1, data.shape[axis]))
        return scaler.mean_, scaler.scale_

    def fit_with_numpy() -> Any:
        # Sums in float32 would be faster, but fail the agreement check below.
        mean = data.mean(samples, np.float64, keepdims=True)
        return mean.ravel(), data.std(samples, np.float64, mean=mean)

    calls = {OURS: fit_with_normserve, SCIKIT: fit_with_sklearn, "NumPy": fit_with_numpy}
    check_agreement({name: np.array(call()) for name, call in calls.items()})
    seconds = time_calls(calls, 11)
    return report_speedup(f"{workload} fit", seconds, find_fastest(seconds, (SCIKIT, "NumPy")), 8)


def _measure_scratch_memory() -> ResultRow:
    """Measure the maximum memory that any code path allocates in addition to its result."""
    table, batch = make_rows(50_000), make_images(8)
    names = [f"c{index}" for index in range(64)]
    standardize = normserve.from_spec(ROW_SPEC | {"columns": names})
    image = normserve.from_spec(IMAGE_SPEC | {"pad": True, "reverse_channels": True})
    wide, mask = table.astype(np.int64), np.ones(table.shape, np.float64)
    calls = [
        partial(standardize.apply, table),
        partial(standardize.apply, np.asfortranarray(table)[::-2]),
        partial(standardize.apply, table.astype(">f2")),
        partial(standardize.apply, wide, mask=mask, columns=names[::-1], dtype="float16"),
        partial(standardize.revert, table, dtype="int64"),
        partial(image.apply, batch, dtype="float16"),
        partial(image.apply, batch.astype(np.float64), dtype="float64"),
    ]
    max_bytes = 0
    for call in calls:
        call()  # Loading a kernel is not scratch.
        tracemalloc.start()
        result = call()
        max_bytes = max(max_bytes, tracemalloc.get_traced_memory()[1] - result.nbytes)
        tracemalloc.stop()
    return ResultRow(
        "scratch of apply, worst path",
        f"{max_bytes / 1024:.0f} KiB",
        target="at most 1 MiB",
        is_met=max_bytes <= 2**20,
    )
