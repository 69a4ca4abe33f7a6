"""Apply and revert over a grid of dtypes, shapes and layouts, against a copy and against NumPy."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import normserve
from benchmarks.measure import OURS, ResultRow, format_timings, pin_to_core, time_calls
from benchmarks.workloads import check_agreement

_SIZES = {"1 MB": 2**20, "16 MB": 2**24}
_FEATURES = (1, 3, 64, 1000, 10_000)
# Axis lengths: F is the feature count, and N is chosen to reach the total size.
_SHAPES = (("N", "F"), ("F", "N"), (4, "F", "N"), ("N", "F", 16))
_LAYOUTS = ("dense", "source transposed", "both transposed")
# The direction, the input and output dtypes, and the center. A large center needs float64.
_CALLS = (
    ("apply", "uint8", "float32", 50),
    ("apply", "float32", "float32", 50),
    ("apply", "float32", "float32", 5000),
    ("apply", "float64", "float32", 50),
    ("apply", "float64", "float64", 50),
    ("revert", "uint8", "float32", 50),
    ("revert", "float32", "float32", 50),
    ("revert", "float64", "float64", 50),
    ("revert", "float32", "uint8", 50),
    ("revert", "float64", "uint8", 50),
)
_OTHER_DTYPES = (bool, "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", ml_dtypes.bfloat16, ">f4")
_PEER = "peer"


class KernelCase(NamedTuple):
    group: str
    name: str
    max_ratio: float
    ours: Callable[[], Any]
    peer: Callable[[], Any]


def run() -> Iterator[ResultRow]:
    with pin_to_core():
        yield from _report_worst_cases(generate_copy_cases(), "`np.copyto`")
        yield from _report_worst_cases(generate_numpy_cases(), "NumPy")


def measure_case(case: KernelCase) -> tuple[float, dict[str, list[float]]]:
    samples = time_calls({OURS: case.ours, _PEER: case.peer}, rounds=7)
    return statistics.median(samples[OURS]) / statistics.median(samples[_PEER]), samples


def _report_worst_cases(cases: Iterator[KernelCase], peer: str) -> Iterator[ResultRow]:
    groups = defaultdict(list)
    for case in cases:
        groups[case.group, case.max_ratio].append((*measure_case(case), case.name))
    for (group, max_ratio), results in groups.items():
        ratios = [ratio for ratio, _, _ in results]
        worst, samples, name = max(results, key=lambda result: result[0])
        met_count = sum(ratio <= max_ratio for ratio in ratios)
        yield ResultRow(
            f"{group}; worst: {name}",
            format_timings(samples[OURS]),
            peer,
            format_timings(samples[_PEER]),
            f"{worst:.2f}x its time (median {statistics.median(ratios):.2f}x)",
            f"at most {max_ratio:g}x: {met_count} of {len(ratios)}",
            met_count == len(ratios),
        )


def generate_copy_cases() -> Iterator[KernelCase]:
    """Yield cases in which apply or revert and `np.copyto` write into the same output array."""
    for (direction, input_dtype, output_dtype, center), (size, nbytes) in product(
        _CALLS, _SIZES.items()
    ):
        needs_float64 = direction == "revert" or input_dtype == "float64" or center > 300
        group = f"{direction} {input_dtype} to {output_dtype}"
        if center > 300:
            group += ", large centers"
        for feature_count, lengths in product(_FEATURES, _SHAPES):
            dense, axis = (
                _make_data(input_dtype, nbytes, feature_count, lengths),
                lengths.index("F"),
            )
            normalizer, mean, std = _make_standardizer(feature_count, axis, dense.ndim, center)
            exact = (dense - mean) / std if direction == "apply" else dense * std + mean
            expected = exact.round().clip(0, 255) if output_dtype == "uint8" else exact
            for layout in _LAYOUTS:
                data = dense if layout == "dense" else np.asfortranarray(dense)
                out = np.empty(
                    data.shape, output_dtype, "F" if layout == "both transposed" else "C"
                )
                ours = partial(getattr(normalizer, direction), data, out=out)
                check_agreement({"NumPy": expected, OURS: ours()})
                name = f"{size}, {data.shape}, axis {axis}, {layout}"
                copy = partial(np.copyto, out, data, casting="unsafe")
                yield KernelCase(group, name, 2 if needs_float64 else 1.5, ours, copy)


def generate_numpy_cases() -> Iterator[KernelCase]:
    """Yield cases in which both sides allocate their result. NumPy's parameters are float32."""
    for (size, nbytes), feature_count in product(_SIZES.items(), (3, 64, 10_000)):
        for group, name, ours, peer in _generate_expressions(nbytes, feature_count):
            check_agreement({"NumPy": peer(), OURS: ours()})
            yield KernelCase(group, f"{name}, {size}, {feature_count} features", 1, ours, peer)


def _generate_expressions(nbytes: int, feature_count: int) -> Iterator[tuple[str, str, Any, Any]]:
    names = [f"c{index}" for index in range(feature_count)]
    normalizer, *parameters = _make_standardizer(feature_count, -1, 2, columns=names)
    mean, std = (parameter.astype(np.float32) for parameter in parameters)
    apply, data = normalizer.apply, _make_data("float32", nbytes, feature_count)

    def apply_with_numpy(x: Any, column_indices: Any = slice(None)) -> Any:
        return (x.astype(np.float32, copy=False) - mean[:, column_indices]) / std[:, column_indices]

    def revert_with_numpy(y: Any, dtype: str) -> Any:
        x = y * std + mean
        return (x if dtype == "float16" else np.rint(x, out=x)).astype(dtype)

    for dtype in _OTHER_DTYPES:
        other = _make_data(dtype, nbytes, feature_count)
        name = str(other.dtype)
        yield "other dtypes", name, partial(apply, other), partial(apply_with_numpy, other)

    for dtype in ("float16", "int16", "int64"):
        ours = partial(normalizer.revert, data, dtype=dtype)
        yield "other dtypes", f"revert to {dtype}", ours, partial(revert_with_numpy, data, dtype)

    tall, wide = np.repeat(data, 2, axis=0), np.repeat(data, 2, axis=1)
    for name, view in {
        "every other row": tall[::2],
        "every other column": wide[:, ::2],
        "the first columns": wide[:, :feature_count],
        "rows reversed": data[::-1],
        "columns reversed": data[:, ::-1],
    }.items():
        yield "sliced layouts", name, partial(apply, view), partial(apply_with_numpy, view)

    valid_mask = np.random.default_rng(1).random(data.shape) < 0.9
    for name, mask in {"each value": valid_mask, "each row": valid_mask[:, :1].copy()}.items():
        ours = partial(apply, data, mask=mask)
        yield "masks", name, ours, lambda mask=mask: np.where(mask, apply_with_numpy(data), 0)

    spec = normalizer.spec
    clipped = normserve.from_spec(spec | {"clip": [-3, 3]})
    yield (
        "clipping",
        "apply",
        partial(clipped.apply, data),
        lambda: apply_with_numpy(data).clip(-3, 3),
    )
    bounded = normserve.from_spec(
        {"kind": "affine", "center": spec["mean"], "scale": spec["std"], "revert": {"clip": [0, 9]}}
    )
    yield "clipping", "revert", partial(bounded.revert, data), lambda: data.clip(0, 9) * std + mean

    index_by_name = {name: index for index, name in enumerate(names)}
    half, part = names[::2], _make_data("float32", nbytes, len(names[::2]))
    ours = partial(apply, part, columns=half, subset=True)
    yield (
        "column subsets",
        "half",
        ours,
        lambda: apply_with_numpy(part, np.array([index_by_name[n] for n in half])),
    )

    def apply_in_fitted_order(input_columns: list[str]) -> Any:
        return apply_with_numpy(
            data[:, np.argsort([index_by_name[name] for name in input_columns])]
        )

    shuffled = names[1::2] + names[::2]
    ours = partial(apply, data, columns=shuffled)
    yield "column subsets", "reordered", ours, partial(apply_in_fitted_order, shuffled)

    extended_data = _make_data("float32", nbytes, feature_count + 2)
    ours = partial(apply, extended_data, columns=[*names, "id", "time"], extra="keep")

    def apply_with_extra_columns() -> Any:
        column_indices = np.array([index_by_name[name] for name in names])
        result = extended_data.copy()
        result[:, column_indices] = apply_with_numpy(extended_data[:, column_indices])
        return result

    yield "column subsets", "beside others", ours, apply_with_extra_columns


def _make_data(
    dtype: Any, nbytes: int, feature_count: int, lengths: tuple[Any, ...] = _SHAPES[0]
) -> Any:
    shape = [feature_count if length == "F" else length for length in lengths]
    others = math.prod(length for length in shape if length != "N")
    shape[shape.index("N")] = -(-nbytes // (np.dtype(dtype).itemsize * others))
    return np.random.default_rng(0).integers(0, 100, shape, np.uint8).astype(dtype)


def _make_standardizer(
    feature_count: int, axis: int, rank: int, center: float = 50, **options: Any
) -> tuple[Any, Any, Any]:
    """Return a standardizer, and its mean and std reshaped to broadcast against the data."""
    mean, std = np.random.default_rng(0).uniform(
        [[center - 9], [1]], [[center], [3]], (2, feature_count)
    )
    # Multiples of 1/256, so that NumPy's float32 is exact wherever a result is rounded further.
    mean, std = np.round(mean * 256) / 256, np.round(std * 256) / 256
    spec = {"kind": "standardize", "mean": mean, "std": std, "feature_axis": axis, **options}
    shape = [feature_count if index == axis % rank else 1 for index in range(rank)]
    return normserve.from_spec(spec), mean.reshape(shape), std.reshape(shape)
