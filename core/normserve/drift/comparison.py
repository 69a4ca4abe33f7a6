"""Compares two normalizers, and measures the effect of their differences on the outputs."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.data.transform_options import Direction
from normserve.drift.baseline import build_baseline
from normserve.drift.group_comparison import compare_groups, get_pooled_normalizer
from normserve.normalizer import Normalizer
from normserve.spec.options import Spec

# The total number of probe values, divided among the features.
_MAX_PROBE_VALUES = 2**17


@dataclass(frozen=True)
class Comparison:
    """The differences as JSON. Each has a `member`, a `before` and an `after`, None if absent."""

    # Each entry also has the `option` name.
    options: list[dict[str, Any]]
    # The changed features, by descending `effect`, with `index`, `name`, and the parameters in
    # `before` and `after`. `effect` is the maximum output change over the first normalizer's
    # typical inputs.
    features: list[dict[str, Any]]
    # The result of `compare_groups` for each grouped member, whose `features` are the pooled ones.
    groups: list[dict[str, Any]] = field(default_factory=list)

    def get_max_effect(self) -> float:
        """Return the maximum change of any output, or inf if it cannot be quantified.

        That is the case if options differ, or if only one normalizer has a feature or a group.
        """
        if self.options or any(
            group_changes["added"] or group_changes["removed"] for group_changes in self.groups
        ):
            return math.inf
        changed = chain(
            self.features, *(group_changes["changed_groups"] for group_changes in self.groups)
        )
        return max(map(_get_effect, changed), default=0.0)


def compare_normalizers(first: Normalizer, second: Normalizer) -> Comparison:
    """Return the differences of `second` from `first`, member by member."""
    before = dict(first.get_members(None))
    after = dict(second.get_members(None))
    comparison = Comparison([], [])
    for member in before | after:
        pair = before.get(member), after.get(member)
        old, new = _get_options(*pair)
        comparison.options.extend(
            {"member": member, "option": key, "before": old.get(key), "after": new.get(key)}
            for key in old | new
            if old.get(key) != new.get(key)
        )
        if pair[0] and pair[1] and (pair[0].groups or pair[1].groups):
            comparison.groups.append({"member": member} | compare_groups(pair[0], pair[1]))
        first_pooled, second_pooled = (item and get_pooled_normalizer(item) for item in pair)
        if (
            first_pooled
            and second_pooled
            and first_pooled.has_features
            and second_pooled.has_features
        ):
            comparison.features.extend(
                {"member": member} | item for item in _compare_features(first_pooled, second_pooled)
            )
    comparison.features.sort(key=_get_effect, reverse=True)
    return comparison


def _get_options(first: Normalizer | None, second: Normalizer | None) -> tuple[Spec, Spec]:
    """Return the options of both, and their feature shapes if those have several axes."""
    old, new = (
        normalizer.get_option_values() if normalizer else {} for normalizer in (first, second)
    )
    # Features are paired by flat index, which denotes a different feature in a different shape.
    if first and second and len(first.feature_shape) > 1 and not (first.columns and second.columns):
        old = old | {"feature_shape": list(first.feature_shape)}
        new = new | {"feature_shape": list(second.feature_shape)}
    return old, new


def _get_effect(change: dict[str, Any]) -> float:
    return math.inf if change["effect"] is None else float(change["effect"])


def _compare_features(first: Normalizer, second: Normalizer) -> Iterator[dict[str, Any]]:
    by_name = bool(first.columns and second.columns)
    old, new = (_index_features(normalizer, by_name) for normalizer in (first, second))
    shared = [key for key in old if key in new]
    shared_indices = (np.array([indices[key] for key in shared], np.intp) for indices in (old, new))
    effects = dict(
        zip(shared, _compute_feature_effects(first, second, *shared_indices).tolist(), strict=True)
    )
    tables = [
        {name: values.tolist() for name, values in normalizer.get_parameter_table().items()}
        for normalizer in (first, second)
    ]
    for key in old | new:
        before, after = (
            _get_feature_parameters(table, index_by_key[key]) if key in index_by_key else None
            for index_by_key, table in zip((old, new), tables, strict=True)
        )
        effect = effects.get(key, math.nan)
        if before != after or effect > 0:
            index = old.get(key, new.get(key, 0))
            columns = (first if key in old else second).columns
            name = columns[index % len(columns)] if columns else None
            effect = effect if math.isfinite(effect) else None
            yield {"index": index, "name": name, "before": before, "after": after, "effect": effect}


def _get_feature_parameters(table: dict[str, list[float]], index: int) -> dict[str, float]:
    """Return the finite parameters of feature `index`. In a recipe, they vary by feature."""
    return {name: values[index] for name, values in table.items() if math.isfinite(values[index])}


def _index_features(normalizer: Normalizer, by_name: bool) -> dict[Hashable, int]:
    count = math.prod(normalizer.feature_shape)
    columns = normalizer.columns
    if by_name and columns:
        return {
            (index // len(columns), columns[index % len(columns)]): index for index in range(count)
        }
    return {index: index for index in range(count)}


def _compute_feature_effects(
    first: Normalizer, second: Normalizer, first_indices: Array, second_indices: Array
) -> Floats:
    """Return each feature's maximum output difference, on typical inputs and on NaN."""
    with np.errstate(all="ignore"):
        inputs = _generate_probe_inputs(
            first, first_indices, *_get_typical_range(first, second, first_indices, second_indices)
        )
        missing_row = np.full((1, len(first_indices)), np.nan)
        typical_effect = np.abs(
            _transform_features(first, first_indices, inputs)
            - _transform_features(second, second_indices, inputs)
        ).max(axis=0)
        before = _transform_features(first, first_indices, missing_row)[0]
        after = _transform_features(second, second_indices, missing_row)[0]
        missing_effect = np.where(np.isnan(before) & np.isnan(after), 0.0, np.abs(before - after))
    return np.asarray(np.maximum(typical_effect, missing_effect))


def _get_typical_range(
    first: Normalizer, second: Normalizer, first_indices: Array, second_indices: Array
) -> tuple[Floats, Floats]:
    """Return the fitted input range of `first`, or else the range that both baselines imply."""
    first_baseline = build_baseline(first, "")
    second_baseline = build_baseline(second, "")
    low = first_baseline.low[first_indices]
    high = first_baseline.high[first_indices]
    is_unbounded = np.isnan(low) | np.isnan(high) | (first_baseline.beyond > 0)
    low = np.where(is_unbounded, np.fmin(low, second_baseline.low[second_indices]), low)
    high = np.where(is_unbounded, np.fmax(high, second_baseline.high[second_indices]), high)
    # Without a known bound, the inputs extend past every parameter, such as a clip's bounds.
    magnitude_bound = 2 * np.maximum(
        _get_max_parameter(first)[first_indices], _get_max_parameter(second)[second_indices]
    )
    return np.where(np.isnan(low), -magnitude_bound, low), np.where(
        np.isnan(high), magnitude_bound, high
    )


def _get_max_parameter(normalizer: Normalizer) -> Floats:
    """Return the largest magnitude among each feature's finite parameters, and at least 1."""
    ones = np.ones(math.prod(normalizer.feature_shape))
    magnitudes = np.abs([ones, *normalizer.get_parameter_table().values()])
    return np.asarray(magnitudes.max(axis=0, where=np.isfinite(magnitudes), initial=0))


def _generate_probe_inputs(
    normalizer: Normalizer, features: Array, low: Floats, high: Floats
) -> Floats:
    """Return inputs from `low` to `high`: evenly spaced, and with evenly spaced outputs.

    The second set covers the dense regions of skewed data, which the first set may skip.
    """
    count = int(np.clip(_MAX_PROBE_VALUES // max(1, len(features)), 9, 1025))
    uniform_inputs = np.linspace(low, high, count)
    lowest, highest = _transform_features(normalizer, features, uniform_inputs[[0, -1]])
    dense_inputs = _transform_features(
        normalizer, features, np.linspace(lowest, highest, count), "revert"
    )
    return np.concatenate([uniform_inputs, np.fmin(np.fmax(dense_inputs, low), high)])


def _transform_features(
    normalizer: Normalizer, features: Array, inputs: Floats, direction: Direction = "apply"
) -> Floats:
    values = inputs.copy()
    try:
        for form in normalizer.build_forms(direction):
            flat = form.table.reshape(len(form.table), math.prod(form.feature_shape))
            form.run(values, flat[:, features])
    except ValueError:  # The inputs are outside the domain, or there is no revert.
        values.fill(np.nan)
    return values
