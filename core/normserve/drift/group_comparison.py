"""Compares the groups of two normalizers, and the outputs of each shared group."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.data.layout import Ints
from normserve.data.row_groups import Groups
from normserve.drift.baseline import build_baseline
from normserve.engine.groups.names import GroupNames
from normserve.errors import InvalidInput
from normserve.normalizer import Normalizer
from normserve.stats.expectation import DEVIATIONS

MAX_LISTED_GROUPS = 100
# Groups are probed in chunks of this many values.
_CHUNK_VALUES = 2**18
# The total number of probe values, divided among the groups and features.
_MAX_PROBE_VALUES = 2**20


def compare_groups(first: Normalizer, second: Normalizer) -> dict[str, Any]:
    """Count the added, removed and changed groups, and list up to `MAX_LISTED_GROUPS` of each.

    Changed groups are sorted by descending `effect`, which is None if it cannot be quantified.
    """
    added = _find_exclusive_groups(second.groups, first.groups)
    removed = _find_exclusive_groups(first.groups, second.groups)
    result: dict[str, Any] = {"added": len(added), "removed": len(removed)}
    for key, names, rows in (("added", second.groups, added), ("removed", first.groups, removed)):
        result[f"{key}_groups"] = names.get_names(rows[:MAX_LISTED_GROUPS]) if names else []
    if not (first.groups and second.groups):
        return result | {"changed": 0, "changed_groups": []}
    shared = np.delete(np.arange(len(first.groups)), removed)
    effects = _compute_group_effects(first, second, first.groups.groups[shared])
    changed = np.flatnonzero(effects)
    listed_indices = changed[np.argsort(-effects[changed], kind="stable")[:MAX_LISTED_GROUPS]]
    listed = [
        {"group": name, "effect": effect if math.isfinite(effect) else None}
        for name, effect in zip(
            first.groups.get_names(shared[listed_indices]),
            effects[listed_indices].tolist(),
            strict=True,
        )
    ]
    return result | {"changed": len(changed), "changed_groups": listed}


def get_pooled_normalizer(normalizer: Normalizer) -> Normalizer | None:
    """Return the pooled normalizer with its summary, or None without pooled parameters."""
    if normalizer.groups is None:
        return normalizer
    summary, pooled = normalizer.summary, normalizer.pooled
    return pooled and replace(pooled, summary=getattr(summary, "pooled", None))


def _find_exclusive_groups(names: GroupNames | None, others: GroupNames | None) -> Array:
    if not (names and others and names.column_count == others.column_count):
        return np.arange(len(names or ()))
    return np.flatnonzero(others.hash_index.find(names.groups)[0] < 0)


def _compute_group_effects(first: Normalizer, second: Normalizer, groups: Groups) -> Floats:
    """Return the maximum output difference of each of `groups`, on typical inputs and on NaN."""
    effects = np.zeros(len(groups))
    try:
        for chunk, inputs in _generate_probe_batches(first, groups):
            differences = _compute_row_differences(first, second, groups[chunk], inputs)
            effects[chunk] = np.maximum(effects[chunk], differences)
    except InvalidInput:  # There is no revert, or the inputs are incompatible.
        effects.fill(0.0 if first == second else np.inf)
    return effects


def _generate_probe_batches(
    normalizer: Normalizer, groups: Groups
) -> Iterator[tuple[slice, Floats]]:
    """Yield (slice of `groups`, one input row per group), covering the fitted output range."""
    if not len(groups):
        return
    fitted = build_baseline(normalizer, "")
    low, high = (
        _to_row_batch(normalizer, values.reshape(fitted.shape))
        for values in (fitted.low, fitted.high)
    )
    extremes = _get_input_extremes(normalizer)
    lowest, highest = _compute_output_range(normalizer, groups, extremes, low.shape)
    # The baseline comes from a sample, which misses the fit's extremes. Those occurred in some
    # group.
    low = np.fmin(np.nan_to_num(low, nan=-DEVIATIONS), lowest.max(axis=0))
    high = np.fmax(np.nan_to_num(high, nan=DEVIATIONS), highest.min(axis=0))
    count = int(np.clip(_MAX_PROBE_VALUES // lowest.size, 3, 257))
    # A feature with constant outputs still has a scale to probe.
    probe_outputs = np.linspace(low, np.where(high > low, high, low + 1), count)
    step = max(1, _CHUNK_VALUES // fitted.feature_count)
    for start in range(0, len(groups), step):
        chunk = slice(start, start + step)
        revert = partial(normalizer.revert, groups=groups[chunk])
        for results in probe_outputs:
            yield chunk, revert(np.fmin(np.fmax(results, lowest[chunk]), highest[chunk]))
        yield chunk, revert(np.full(lowest[chunk].shape, np.nan))
        with suppress(InvalidInput):
            yield from (
                (chunk, values)
                for values in _generate_clipped_inputs(normalizer, groups[chunk], extremes)
            )


def _get_input_extremes(normalizer: Normalizer) -> list[Floats]:
    """Return one row of the fit's input minima and one of its maxima, or [] if they are unknown."""
    pooled = get_pooled_normalizer(normalizer)
    if pooled is None or pooled.summary is None:
        return []
    fitted = build_baseline(pooled, "")
    bounds = np.array([fitted.low, fitted.high]).reshape(2, *fitted.shape)
    if (input_indices := fitted.input_indices) is not None:
        shape: Any = normalizer.get_shapes()[0]
        width = shape[normalizer.get_input_axes(shape)[-1]]
        features, bounds = bounds, np.full((*bounds.shape[:-1], width), np.nan)
        bounds[..., input_indices] = features
    return [_to_row_batch(normalizer, values) for values in bounds]


def _compute_output_range(
    normalizer: Normalizer, groups: Groups, extremes: list[Floats], row_shape: Ints
) -> Floats:
    """Return each group's minimum and maximum output on the pooled `extremes`, or NaN.

    Outside that range revert may be undefined, as after a power transform.
    """
    if extremes:
        batches = (values.repeat(len(groups), axis=0) for values in extremes)
        # One group's values can be outside the domain of another's steps.
        with suppress(InvalidInput):
            results = [
                normalizer.apply(values, groups=groups, dtype="float64") for values in batches
            ]
            bounds = np.sort(results, axis=0)
            return np.where(bounds[0] < bounds[1], bounds, np.nan)
    return np.broadcast_to(np.nan, (2, len(groups), *row_shape[1:]))


def _generate_clipped_inputs(
    normalizer: Normalizer, groups: Groups, extremes: list[Floats]
) -> Iterator[Floats]:
    """Yield `extremes` where a group clips them, and NaN elsewhere. Revert cannot produce those."""
    for row in extremes:
        rows = row.repeat(len(groups), axis=0)
        tolerance = 1e-9 * np.abs(extremes).max(axis=0)
        results = normalizer.apply(rows, groups=groups, dtype="float64")
        is_clipped = abs(normalizer.revert(results, groups=groups) - rows) > tolerance
        yield np.where(is_clipped, rows, np.nan)


def _to_row_batch(normalizer: Normalizer, values: Floats) -> Floats:
    """Return a one-row batch with `values` on the feature axes of `normalizer`."""
    rank = len(normalizer.get_shapes()[1])
    axes = normalizer.get_input_axes((0,) * rank)
    return np.moveaxis(values[(..., *[None] * (rank - len(axes)))], range(len(axes)), axes)


def _compute_row_differences(
    first: Normalizer, second: Normalizer, groups: Groups, inputs: Floats
) -> Floats:
    """Return the maximum output difference of `first` and `second` for each row of `inputs`."""
    axes = first.get_input_axes(inputs.shape)
    names = first.input_columns
    before = first.apply(inputs, groups=groups, dtype="float64")
    shared = [name for name in first.output_columns or () if name in (second.output_columns or ())]
    if shared and names:
        options = {"columns": names, "subset": True, "extra": "keep", "dtype": "float64"}
        after = second.apply(inputs, groups=groups, **options)
        order = [name for name in second.output_columns or () if name in shared]
        before = before.take([(first.output_columns or ()).index(name) for name in order], axes[-1])
        after = after.take(range(len(order)), axes[-1])
    else:
        after = second.apply(inputs, groups=groups, dtype="float64")
    if before.shape != after.shape:
        raise InvalidInput(f"The output shapes differ: {before.shape} and {after.shape}.")
    with np.errstate(invalid="ignore"):
        is_same = (before == after) | (np.isnan(before) & np.isnan(after))
        differences = np.where(
            is_same, 0.0, np.nan_to_num(abs(before - after), nan=np.inf, posinf=np.inf)
        )
    return np.asarray(differences.reshape(len(groups), -1).max(axis=1))
