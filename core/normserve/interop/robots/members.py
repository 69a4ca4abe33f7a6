"""Validates per-feature statistics, and converts them to the members of a `multi`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from normserve.data.dtypes import FLOAT32, Array, Floats
from normserve.data.features import describe_features
from normserve.data.layout import Ints
from normserve.data.parameters import parse_numbers
from normserve.errors import InvalidSpec
from normserve.interop.base import MemberValues, PerMemberParser
from normserve.interop.robots.formulas import (
    IDENTITY,
    STATISTICS_BY_MODE,
    Ecosystem,
    mask_affine_parameters,
)
from normserve.kinds import Affine, Identity
from normserve.kinds.registry import from_spec
from normserve.normalizer import Normalizer
from normserve.spec.options import OneOf, Spec, parse_value
from normserve.utils.messages import format_value, format_values, prefix_member_errors

_ASCENDING_STATISTICS = ("min", "q01", "q10", "q50", "q90", "q99", "max")
# Quantiles come from histograms of 5,000 bins, and the rest from sums in float32.
_RANGE_TOLERANCE, _MAGNITUDE_TOLERANCE = 2e-3, 1e-4
# A dataset's quantiles are aggregated from those of its episodes, so they can be inaccurate.
_STD_MARGIN = 3


def _build_consistency_warnings(stats: Mapping[str, Floats]) -> list[str]:
    """Return a warning for each invariant that `stats` violate. All arrays have the same shape."""
    with np.errstate(all="ignore"):
        return [
            f"The statistics cannot be true: {rule}, for {describe_features(violation_mask, None)}."
            for rule, violation_mask in _iter_violations(stats)
            if np.any(violation_mask)
        ]


def _iter_violations(stats: Mapping[str, Floats]) -> Iterator[tuple[str, Array]]:
    ranked = [name for name in _ASCENDING_STATISTICS if name in stats]
    values = np.array([stats[name] for name in ranked or stats])
    tolerance = _RANGE_TOLERANCE * np.ptp(values, axis=0) + _MAGNITUDE_TOLERANCE * np.abs(
        values
    ).max(axis=0)
    tolerance += 1e-9
    for low, high in pairwise(ranked):
        yield f"{low} is above {high}", stats[low] > stats[high] + tolerance
    if not stats.keys() >= {"mean", "std"}:
        return
    mean, std = stats["mean"], stats["std"]
    yield "std is negative", std < 0
    if stats.keys() >= {"min", "max"}:
        minimum, maximum = stats["min"], stats["max"]
        yield (
            "mean lies outside min and max",
            (mean < minimum - tolerance) | (mean > maximum + tolerance),
        )
        # Computed from float32 squares, a constant's std is about a thousandth of its value.
        yield "std is above half the range", std > (maximum - minimum) / 2 + 20 * tolerance
    for low, high, tail_probability in (("q10", "q90", 0.1), ("q01", "q99", 0.01)):
        if stats.keys() >= {low, high}:
            below, above = np.maximum(mean - stats[low], 0), np.maximum(stats[high] - mean, 0)
            min_std = np.sqrt(tail_probability * (below**2 + above**2))
            rule = f"std is far too small for the distance from {low} to {high}"
            yield rule, _STD_MARGIN * std + tolerance < min_std
            return


MODE_OPTION = {"mode": PerMemberParser(OneOf(*STATISTICS_BY_MODE, IDENTITY))}
_STATISTIC_NAMES = ("mean", "std", "min", "max", "q01", "q10", "q50", "q90", "q99")
# A dataset's internal columns. No policy normalizes them.
_BOOKKEEPING_COLUMNS = ("index", "timestamp", "frame_index", "episode_index", "task_index")


def is_statistics(value: object) -> bool:
    """Return whether `value` is the statistics of one feature."""
    return isinstance(value, dict) and any(
        name in value and not isinstance(value[name], dict) for name in _STATISTIC_NAMES
    )


def choose_entry(entries: Mapping[str, object], option: str, name: str | None) -> str:
    """Return `name`, the value of `option`. It may be None if `entries` has only one key."""
    if name is None and len(entries) == 1:
        return next(iter(entries))
    if name is None or name not in entries:
        problem = f"several {option}s" if name is None else f"no {format_value(name)}"
        raise InvalidSpec(
            f"The file has {problem}. Give {option}= as one of {format_values(entries, 64)}."
        )
    return name


def resolve_modes(
    ecosystem: Ecosystem, features: object, mode: MemberValues | None
) -> dict[str, str]:
    """Return the mode of each of `features`.

    Bookkeeping columns without a valid one are omitted.
    """
    if not isinstance(features, dict) or not features:
        raise InvalidSpec(
            f"Expected a map of features to statistics, but got {format_value(features)}."
        )
    modes = (mode or MemberValues()).resolve("mode", features)
    unset = [name for name in features if modes[name] is None and name not in _BOOKKEEPING_COLUMNS]
    if unset or not mode:
        names = format_values(unset or features)
        raise InvalidSpec(
            f"The file does not specify how the model normalized {names}: see the policy's "
            f"configuration. Give mode= as one of {', '.join(ecosystem.formulas)} or {IDENTITY}, "
            "for all members, or per member as in mode=NAME:mean_std,OTHER:quantiles."
        )
    return {
        name: modes[name]
        for name, stats in features.items()
        if name not in _BOOKKEEPING_COLUMNS or _has_statistics_for(stats, modes[name])
    }


def _has_statistics_for(stats: object, mode: str | None) -> bool:
    required_names = STATISTICS_BY_MODE.get(mode or "", ())
    return bool(mode) and isinstance(stats, dict) and all(key in stats for key in required_names)


def build_omission_warnings(
    features: Mapping[str, object], modes: Mapping[str, str]
) -> tuple[str, ...]:
    omitted = [name for name in features if name not in modes]
    warning = f"Left out, for want of a mode or its statistics: {format_values(omitted)}."
    return (warning,) if omitted else ()


def build_members(
    ecosystem: Ecosystem, features: Mapping[str, object], modes: Mapping[str, str]
) -> dict[str, Normalizer]:
    members = {}
    for name, mode in modes.items():
        with prefix_member_errors(name):
            members[name] = _build_member(ecosystem, features[name], mode)
    return members


def with_warning(member: Normalizer, warning: str) -> Normalizer:
    return replace(member, warnings=(*member.warnings, warning))


def _build_member(ecosystem: Ecosystem, raw_stats: Any, mode: str) -> Normalizer:
    if mode == IDENTITY:
        return Identity()
    if mode not in ecosystem.formulas:
        raise InvalidSpec(
            f"{ecosystem.name} has no mode {mode}, only {', '.join(ecosystem.formulas)}."
        )
    stats, stored_shape = _parse_statistics(raw_stats, STATISTICS_BY_MODE[mode])
    # Statistics broadcast from the right, so an axis of length 1 is no feature axis.
    padded_axis = -1 if ecosystem.pads_last_axis else None
    axes = [n for n in range(-len(stored_shape), 0) if stored_shape[n] > 1 or n == padded_axis]
    shape = tuple(stored_shape[axis] for axis in axes)
    stats = {name: values.reshape(shape) for name, values in stats.items()}
    mask = _parse_mask(ecosystem, raw_stats.get("mask"), stored_shape).reshape(shape)
    first, second = (stats[name] for name in STATISTICS_BY_MODE[mode])
    with np.errstate(all="ignore"):
        spec = ecosystem.formulas[mode](first, second)
    if not mask.all():
        spec |= mask_affine_parameters(mask, spec) | {
            "revert": mask_affine_parameters(mask, spec["revert"])
        }
    if ecosystem.zeroes_constants and mode != "mean_std" and stats.keys() >= {"min", "max"}:
        constant = stats["min"] == stats["max"]
        spec |= {key: np.where(constant, 0.0, spec[key]) for key in ("gain", "shift")}
    member = Affine.from_spec(spec | {"feature_axis": axes or None})
    warnings = _build_consistency_warnings(stats)
    constant_mask = mask & (second == (0 if mode == "mean_std" else first))
    if np.any(constant_mask):
        feature_names = describe_features(constant_mask, None)
        warnings.append(f"Without a spread, so left to {ecosystem.name}'s rule: {feature_names}.")
    if ecosystem.rounds_statistics:
        warnings += _build_rounding_warnings(member)
    return replace(_restrict_clip_to_mask(mask, member), warnings=tuple(warnings))


def _restrict_clip_to_mask(mask: Array, member: Affine) -> Normalizer:
    """Return `member` with its clip restricted to the features in `mask`."""
    if member.clip is None or mask.all():
        return member
    unclipped = replace(member, clip=None)
    if not mask.any():
        return unclipped
    bounds: Spec = {"low": np.where(mask, -1, -np.inf), "high": np.where(mask, 1, np.inf)}
    clip = {"kind": "clip", "feature_axis": member.feature_axis} | bounds
    return from_spec({"kind": "chain", "steps": [unclipped.spec, clip]})


def _parse_statistics(
    raw_stats: object, required_names: tuple[str, str]
) -> tuple[dict[str, Floats], Ints]:
    """Return the statistics `required_names`, any others of the same shape, and that shape."""
    if not isinstance(raw_stats, dict):
        raise InvalidSpec(f"Expected a map of statistics, but got {format_value(raw_stats)}.")
    present = [name for name in _STATISTIC_NAMES if raw_stats.get(name) is not None]
    if missing := [name for name in required_names if name not in present]:
        raise InvalidSpec(
            f"The mode needs {' and '.join(missing)}, but the file has only "
            f"{format_values(present) or 'other keys'}. Give this member another mode, or "
            f"{IDENTITY}."
        )
    stats = {name: parse_value(name, parse_numbers, raw_stats[name]) for name in present}
    shape = stats[required_names[0]].shape
    for name in required_names:
        if stats[name].shape != shape:
            raise InvalidSpec(
                f"{required_names[0]} has the shape {shape}, but {name} {stats[name].shape}."
            )
        finite = np.isfinite(stats[name])
        if not np.all(finite):
            raise InvalidSpec(f"{name} is not finite for {describe_features(~finite, None)}.")
    return {name: values for name, values in stats.items() if values.shape == shape}, shape


def _parse_mask(ecosystem: Ecosystem, raw_mask: Any, shape: Ints) -> Array:
    """Return the mask of the normalized features. If `raw_mask` is None, all are normalized."""
    if raw_mask is None:
        return np.ones(shape, bool)
    is_boolean_list = isinstance(raw_mask, list) and all(item in (True, False) for item in raw_mask)
    if not is_boolean_list or (len(raw_mask),) != shape:
        raise InvalidSpec(
            f"mask must be true or false for each feature, in the shape {shape}, but is "
            f"{format_value(raw_mask)}."
        )
    if not ecosystem.has_mask and not all(raw_mask):
        raise InvalidSpec(
            f"The statistics have a mask, which {ecosystem.name} would ignore. OpenVLA and Octo "
            "write one: give format=openvla or format=octo."
        )
    return np.array(raw_mask, bool)


def _build_rounding_warnings(member: Affine) -> list[str]:
    with np.errstate(all="ignore"):
        rounding = np.abs(member.center - member.center.astype(FLOAT32))
        differs = rounding * np.abs(member.gain / member.scale) > 1e-3
    warning = (
        "For float32 input LeRobot first rounds the statistics to float32, and we do not. With so "
        f"small a spread, that shows in {describe_features(differs, None)}."
    )
    return [warning] if np.any(differs) else []
