"""Encodes the groups of a normalizer or a summary as arrays, and decodes and validates them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.row_groups import NULL_KEY, Groups, Keys
from normserve.data.string_array import StringArray
from normserve.engine.groups.names import GroupNames, check_group_names
from normserve.errors import DecodeError
from normserve.spec.grouping import MAX_BY_COLUMNS
from normserve.stats.group_moments import downcast_moments, upcast_moments
from normserve.stats.group_quantiles import GroupQuantiles
from normserve.stats.grouped_summary import GroupPart, GroupSample, GroupStatistics
from normserve.stats.moments import Moments
from normserve.stats.quantiles import Quantiles
from normserve.stats.summary import FeatureSummary

# The number of moments that are validated at once, which keeps the temporaries in the CPU cache.
_CHUNK_SIZE = 2**14


def encode_group_names(names: GroupNames) -> list[Any]:
    return [
        {"text": keys.data, "lengths": keys.lengths.astype(np.uint16)}
        if isinstance(keys, StringArray)
        else keys
        for keys in names.packed_columns
    ]


def decode_group_names(stored: object, *, may_be_empty: bool = False) -> GroupNames:
    if not isinstance(stored, list) or not 1 <= len(stored) <= MAX_BY_COLUMNS:
        raise DecodeError("The groups are not a list of columns.")
    columns = tuple(map(_decode_keys, stored))
    if len(set(map(len, columns))) > 1 or not (len(columns[0]) or may_be_empty):
        raise DecodeError("The columns of the groups are empty, or differ in length.")
    names = GroupNames(Groups(columns))
    if names.hash_index.count != len(names):
        raise DecodeError("The groups contain a duplicate.")
    return names


def _decode_keys(stored: object) -> Keys:
    match stored:
        case np.ndarray(ndim=1) if stored.dtype == np.int64 and not (stored == NULL_KEY).any():
            return stored.copy()
        case {"text": np.ndarray(ndim=1) as text, "lengths": np.ndarray(ndim=1) as lengths} if (
            (text.dtype, lengths.dtype) == (np.uint8, np.uint16)
            and lengths.all()
            and lengths.sum() == len(text)
        ):
            texts = StringArray.from_lengths(text.copy(), lengths.astype(np.int64))
            check_group_names(texts)
            return texts
    raise DecodeError("A column of the groups contains neither integers nor strings.")


def encode_group_part(part: GroupPart) -> dict[str, object]:
    statistics = {
        label: {
            "moments": downcast_moments(moments).to_dict(),
            "quantiles": _encode_quantiles(quantiles),
        }
        for label, (moments, quantiles) in part.statistics.items()
    }
    return {"measures": statistics, "sample": part.sample and part.sample._asdict()}


def _encode_quantiles(quantiles: GroupQuantiles | None) -> dict[str, Any] | None:
    """Return the concatenated exact values of all groups, and the sketches of the large groups."""
    if quantiles is None:
        return None
    per_group = quantiles.compact().per_group
    empty = np.empty((quantiles.feature_count, 0), np.float32)
    values = [group.chunks[0] if group.is_exact else empty for group in per_group]
    return {
        "values": np.concatenate([empty, *values], axis=1),
        "widths": np.array([group.shape[1] for group in values], np.uint32),
        "sketched": [
            {"row": row, "sketches": group.sketches, "tails": group.tails}
            for row, group in enumerate(per_group)
            if not group.is_exact
        ],
    }


def decode_group_part(
    names: GroupNames,
    document: Any,
    pooled: FeatureSummary,
    decode_quantiles: Callable[[Any, Moments], Quantiles],
) -> GroupPart:
    """Decode the per-group statistics in `document`, which must be consistent with `pooled`."""
    sources = pooled.sources
    stored = document.get("measures") if isinstance(document, dict) else None
    if not isinstance(stored, dict) or not {pooled.kind} <= stored.keys() <= sources.keys():
        raise DecodeError("The statistics of the groups do not match the summary's steps.")
    statistics = {}
    for label, entry in stored.items():
        if not isinstance(entry, dict) or (entry.get("quantiles") is None) != (
            sources[label].quantiles is None
        ):
            raise DecodeError(
                "The statistics of the groups are not a map of moments and quantiles."
            )
        moments = _decode_moments(entry.get("moments"), (len(names), *sources[label].moments.shape))
        if not np.array_equal(moments.count.sum(axis=0), sources[label].moments.count):
            raise DecodeError("The counts of the groups do not add up to those of the summary.")
        stored_quantiles = entry.get("quantiles")
        quantiles = (
            None
            if stored_quantiles is None
            else _decode_quantiles(stored_quantiles, moments, decode_quantiles)
        )
        statistics[label] = GroupStatistics(moments, quantiles)
    return GroupPart(
        names, statistics, _decode_sample(document.get("sample"), len(names), pooled.moments.shape)
    )


def _decode_sample(stored: object, group_count: int, shape: tuple[int, ...]) -> GroupSample | None:
    match stored:
        case None:
            return None
        case {
            "values": np.ndarray() as values,
            "rows": np.ndarray(ndim=1) as rows,
            "total": int() | float() as total,
        } if (
            (values.shape, values.dtype, rows.dtype) == ((len(rows), *shape), np.float64, np.int64)
            and np.all((rows >= 0) & (rows < group_count))
            and len(rows) <= total + 1 < 2**63
        ):
            return GroupSample(values.copy(), rows.copy(), total)
    raise DecodeError("The sample of the groups is not a map of values, rows and total.")


def _decode_moments(arrays: object, shape: tuple[int, ...]) -> Moments:
    if not isinstance(arrays, Mapping) or arrays.keys() != {
        field.name for field in fields(Moments)
    }:
        raise DecodeError("The groups do not have the fields of moments.")
    for name, array in arrays.items():
        kinds = "u" if name in ("count", "missing") else "f"
        if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype.kind != kinds:
            raise DecodeError(f"The groups' {name} has the wrong dtype or shape.")
    moments = Moments(**{name: _copy_if_writable(array) for name, array in arrays.items()})
    step = max(1, _CHUNK_SIZE // math.prod(shape[1:]))
    chunks = (
        upcast_moments(moments, slice(start, start + step)) for start in range(0, shape[0], step)
    )
    if not all(chunk.is_plausible() for chunk in chunks):
        raise DecodeError("The moments of the groups are inconsistent.")
    return moments


def _copy_if_writable(array: Array) -> Array:
    """Copy `array` only if its buffer is mutable. A million groups take 120 MB."""
    return array.copy() if array.flags.writeable else array


def _decode_quantiles(
    stored: object, moments: Moments, decode: Callable[[Any, Moments], Quantiles]
) -> GroupQuantiles:
    group_count, feature_count = moments.shape[0], math.prod(moments.shape[1:])
    match stored:
        case {
            "values": np.ndarray(ndim=2) as values,
            "widths": np.ndarray() as widths,
            "sketched": list(sketched),
        } if (
            (widths.shape, widths.dtype) == ((group_count,), np.uint32)
            and values.shape == (feature_count, widths.sum())
            and all(isinstance(entry, dict) and type(entry.get("row")) is int for entry in sketched)
        ):
            sketched_by_row = {entry["row"]: entry for entry in sketched}
            chunks: list[Array] = np.split(values, widths.cumsum()[:-1].tolist(), axis=1)
            per_group = (
                decode(
                    sketched_by_row.get(row, entry), upcast_moments(moments, slice(row, row + 1))
                )
                for row, entry in enumerate(chunks[:group_count])
            )
            return GroupQuantiles(feature_count, tuple(per_group))
    raise DecodeError("The quantiles of the groups are not a map of values, widths and sketches.")
