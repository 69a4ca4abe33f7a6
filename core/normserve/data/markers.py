"""The option `na`: the values that mark a missing value in a normalizer's input."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from normserve.data.dtypes import FLOAT32, FLOAT64, Array, DType, is_exact_in_float32
from normserve.spec.options import Spec, number, parse_value

type Markers = tuple[float | str, ...]

# Each numeric marker costs one comparison for every input value.
MAX_MARKERS = 256


def parse_na(value: object) -> Markers | None:
    """Return sorted, distinct markers: finite numbers, then text. Return None if there are none."""
    items = value.tolist() if hasattr(value, "tolist") else value
    items = items if isinstance(items, list | tuple) else [items]
    try:
        markers = set(map(_parse_marker, items))
    except ValueError:
        raise ValueError("a list of numbers or strings") from None
    if len(markers) > MAX_MARKERS:
        raise ValueError(f"at most {MAX_MARKERS} markers")
    return tuple(sorted(markers, key=lambda marker: (isinstance(marker, str), marker))) or None


def _parse_marker(value: object) -> float | str:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no non-finite numbers.
    if not isinstance(value, str):
        return number(value) + 0.0
    with suppress(ValueError):
        if math.isfinite(parsed := float(value)):
            return parsed + 0.0
    return value.strip()


def get_spec_markers(spec: Mapping[str, Any]) -> Markers:
    """Return the parsed `na` of an unvalidated `spec`."""
    value = spec.get("na")
    return () if value is None else parse_value("na", parse_na, value) or ()


def add_markers(spec: Mapping[str, Any], markers: Iterable[float | str]) -> Spec:
    """Return a copy of `spec` whose `na` also has `markers`."""
    merged = parse_value("na", parse_na, [*get_spec_markers(spec), *markers])
    return {**spec, "na": list(merged)} if merged else dict(spec)


@lru_cache(maxsize=256)
def get_marker_texts(markers: Markers) -> tuple[str, ...]:
    """Return the markers that match a text cell in any number format: text and integers."""
    return tuple(
        marker if isinstance(marker, str) else str(int(marker))
        for marker in markers
        if isinstance(marker, str) or marker.is_integer()
    )


@lru_cache(maxsize=256)
def get_marker_values(markers: Markers, dtype: DType) -> tuple[float, ...]:
    """Return the values that the numeric markers have in data of `dtype`."""
    values = []
    for marker in markers:
        with suppress(ValueError):  # Of the text markers, only an infinity is a number.
            values.append(float(marker))
    with np.errstate(over="ignore"):
        if dtype.kind not in "biu":
            widened = [float(np.float32(value)) for value in values if _is_float32_literal(value)]
            values = np.array(values + widened).astype(dtype).astype(FLOAT64).tolist()
    return tuple(dict.fromkeys(value for value in values if not math.isnan(value)))


def _is_float32_literal(value: float) -> bool:
    """Return whether `value`, such as -999.9, is the shortest repr of an inexact float32.

    A float32 column is widened to float64 if another column is float64, and must still match.
    """
    is_exact_integer = value.is_integer() and abs(value) < 2**53
    return not is_exact_integer and float(str(np.float32(value))) == value


def replace_text_markers(cells: Sequence[object], markers: Markers) -> Sequence[Any]:
    """Return `cells` with None for each string that is one of `markers`."""
    if not markers:
        return cells
    texts = get_marker_texts(markers)
    return [None if isinstance(cell, str) and cell in texts else cell for cell in cells]


def replace_markers(data: Array, markers: Markers | None) -> Array:
    """Return a float copy of `data` with NaN for the markers, or `data` itself if it has none."""
    if not markers:
        return data
    is_marker = np.zeros(data.shape, bool)
    for value in get_marker_values(markers, data.dtype):
        is_marker |= data == np.float64(value)
    if not is_marker.any():
        return data
    result = data.astype(FLOAT32 if is_exact_in_float32(data.dtype) else FLOAT64)
    result[is_marker] = np.nan
    return result
