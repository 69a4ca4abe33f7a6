"""Feature axes, their xarray dimension names, and the matching of columns to fitted features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import NoReturn, NotRequired, TypedDict

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.layout import Ints
from normserve.errors import FeatureMismatch, InvalidSpec, InvalidTensor
from normserve.spec.columns import Columns, parse_columns
from normserve.spec.options import FeatureAxis
from normserve.utils.messages import (
    format_value,
    format_values,
    join_truncated,
    suggest_close_matches,
)

# A declared shape. Each axis is a fixed length, or a name if its length is dynamic.
type Shape = tuple[int | str, ...]


def to_axis_tuple(feature_axis: FeatureAxis) -> Ints:
    if feature_axis is None:
        return ()
    return (feature_axis,) if isinstance(feature_axis, int) else feature_axis


def resolve_axes(feature_axis: FeatureAxis, shape: Ints, option: str = "feature_axis") -> Ints:
    """Return `feature_axis` as non-negative axes of `shape`. `option` names it in errors."""
    rank = len(shape)
    axes = to_axis_tuple(feature_axis)
    resolved = {axis % rank: axis for axis in axes if -rank <= axis < rank}
    if len(resolved) != len(axes):
        raise FeatureMismatch(
            f"{option}={format_value(feature_axis)} does not select {len(axes)} of the {rank} "
            f"axes of shape {shape}."
        )
    return tuple(resolved)


def build_declared_shape(feature_axis: FeatureAxis, lengths: Ints, rank: int | None) -> Shape:
    """Return a shape with `lengths` on the feature axes, and dynamic axes elsewhere."""
    axes = to_axis_tuple(feature_axis)
    if rank is None:
        rank = max(2, max([0, *axes]) + 1 - min([0, *axes]))
    fixed = dict(zip(resolve_axes(feature_axis, (0,) * rank), lengths, strict=False))
    return tuple(fixed.get(axis, f"axis{axis}" if axis else "batch") for axis in range(rank))


def describe_features(flags: Array, columns: Columns | None) -> str:
    """Format the features where `flags` is true, as in `features 2 ('ash'), 5 ('hue')`."""

    def describe_feature(flat_index: np.intp) -> str:
        index = [int(part) for part in np.unravel_index(flat_index, flags.shape)] or [0]
        position = str(index if len(index) > 1 else index[0])
        return f"{position} ({format_value(columns[index[-1]])})" if columns else position

    flags = np.asarray(flags)
    flat_indices = np.flatnonzero(flags)
    return ("feature " if len(flat_indices) == 1 else "features ") + join_truncated(
        map(describe_feature, flat_indices), len(flat_indices)
    )


def check_column_count(columns: Columns, shape: Ints, axes: Ints) -> None:
    """Check `len(columns)` against the last of `axes`, or else the last axis of `shape`."""
    axis = axes[-1] if axes else len(shape) - 1
    if shape and len(columns) != shape[axis]:
        raise InvalidTensor(
            f"There are {len(columns)} column names, but shape {shape} has {shape[axis]} "
            f"along axis {axis}."
        )


def find_column_indices(
    names: Sequence[str], columns: Sequence[str], subject: str = "The data"
) -> Array:
    """Return the index in `columns` of each of `names`. An error begins with `subject`."""
    indices = {name: index for index, name in enumerate(columns)}
    if missing := [name for name in names if name not in indices]:
        other_columns = filterfalse(set(names).__contains__, columns)
        raise FeatureMismatch(
            f"{subject} lacks the columns {format_values(missing)}. It has "
            f"{format_values(columns)}.{suggest_close_matches(missing, other_columns)}"
        )
    return np.array([indices[name] for name in names], np.intp)


def find_column_permutation(expected: Columns, columns: Columns) -> Array:
    """Return the index in `columns` of each of `expected`. Both must have the same names."""
    positions = find_column_indices(expected, columns)
    if len(columns) > len(expected):
        extra = [columns[index] for index in np.setdiff1d(range(len(columns)), positions)]
        raise FeatureMismatch(
            f"The data has the columns {format_values(extra)} besides {format_values(expected)}. "
            "Use select to fit on some of the columns."
        )
    return positions


@dataclass(frozen=True, eq=False)
class ResultColumns:
    """The columns of a result. Each array has one entry per column."""

    columns: Columns
    # The index of the fitted feature, or 0 for a passthrough column.
    features: Array
    # The index of the input column, or None if the order is unchanged.
    order: Array | None
    # Whether the column passes through unchanged, or None if no column does.
    passthrough_mask: Array | None


def match_columns(
    fitted: Mapping[str, int],
    input_columns: Columns,
    *,
    in_fitted_order: bool,
    subset: bool,
    keep_extra: bool,
) -> ResultColumns:
    """Match `input_columns` to `fitted` by name. With `in_fitted_order`, extra ones come last.

    The cost depends only on the number of `input_columns`, and not on the number of `fitted`.
    """
    extra = [name for name in input_columns if name not in fitted]
    if extra and not keep_extra:
        raise FeatureMismatch(
            f"The columns {format_values(extra)} were not fitted; the fitted columns are "
            f"{format_values(fitted)}. Use extra=keep to pass the others "
            f"through.{suggest_close_matches(fitted.keys() - input_columns, extra)}"
        )
    present = [name for name in input_columns if name in fitted]
    if len(present) < len(fitted) and not subset:
        missing = sorted(fitted.keys() - present, key=fitted.__getitem__)
        raise FeatureMismatch(
            f"The fitted columns {format_values(missing)} are missing."
            f"{suggest_close_matches(missing, extra)} "
            "Send them too, or use subset=true to transform only those present."
        )
    if not present:
        raise FeatureMismatch(
            f"None of the columns {format_values(input_columns)} was fitted; the fitted columns "
            f"are {format_values(fitted)}."
        )
    columns = (
        (*sorted(present, key=fitted.__getitem__), *extra) if in_fitted_order else input_columns
    )
    return ResultColumns(
        columns,
        features=np.array([fitted.get(name, 0) for name in columns], np.intp),
        order=None if columns == input_columns else find_column_indices(columns, input_columns),
        passthrough_mask=np.array([name not in fitted for name in columns]) if extra else None,
    )


def raise_ambiguous_positions(not_numeric: Sequence[str]) -> NoReturn:
    """Raise `FeatureMismatch` for selection by position in a table with `not_numeric` columns."""
    raise FeatureMismatch(
        f"Positions are ambiguous here, since {format_values(not_numeric)} are not numeric "
        "features. Give the columns of each branch by name."
    )


class Dimension(TypedDict):
    name: str
    # Omitted if the axis has no labels, or if they are the normalizer's `columns`.
    labels: NotRequired[Columns]


# One for each feature axis, in the order of `feature_axis`.
type Dimensions = tuple[Dimension, ...]


def parse_dimensions(value: object) -> Dimensions:
    """Parse a list of mappings, each with a unique `name` and optional `labels`."""
    error = ValueError("a list of maps, each with a unique name and an optional list of labels")
    if not isinstance(value, list | tuple) or not all(
        isinstance(item, Mapping) and item.keys() <= {"name", "labels"} for item in value
    ):
        raise error
    try:
        names = parse_columns([item.get("name") for item in value])
        return tuple(
            Dimension(name=name, labels=parse_columns(item["labels"]))
            if "labels" in item
            else Dimension(name=name)
            for name, item in zip(names, value, strict=True)
        )
    except InvalidTensor:
        raise error from None


def check_dimensions(dimensions: Dimensions | None, feature_axis: FeatureAxis) -> None:
    """Raise `InvalidSpec` unless `dimensions` has one entry per axis in `feature_axis`."""
    if dimensions is not None and len(dimensions) != (count := len(to_axis_tuple(feature_axis))):
        raise InvalidSpec(f"There are {len(dimensions)} dimensions, but {count} feature axes.")
