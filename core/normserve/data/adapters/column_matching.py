"""Column matching for containers with named columns: records, rows, frames and xarray.

If a recipe defines an `order`, apply returns the model's columns first. Revert keeps the order of
columns that are matched by name. Columns that are matched by position are read in the model's
order, and returned in the input's.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from normserve.data.adapters.base import InputSchema
from normserve.data.dtypes import Array, DType
from normserve.data.features import match_columns, raise_ambiguous_positions
from normserve.data.layout import Ints
from normserve.data.markers import Markers, replace_markers
from normserve.data.python_values import UnusedColumnFinder
from normserve.data.tensor import Tensor, get_mask_broadcast_shape
from normserve.data.transform_options import Direction, TransformOptions
from normserve.errors import FeatureMismatch, InvalidTensor
from normserve.spec.columns import Columns, parse_columns
from normserve.utils.messages import format_value


def allows_subset(options: TransformOptions) -> bool:
    """Return whether `options` allow fitted columns to be missing."""
    return options.subset or options.direction == "revert"


def get_call_markers(schema: InputSchema, options: TransformOptions) -> Markers:
    """Return the missing-value markers of `options`, and for apply also those of `schema`."""
    if schema.na is None or options.direction != "apply":
        return options.na
    return (*schema.na, *options.na)


def get_array_columns(
    schema: InputSchema, shape: Ints, options: TransformOptions
) -> Columns | None:
    """Return the implied column names for the last axis of an unnamed array of `shape`."""
    schema = schema.member()
    if options.columns is not None or not schema.columns:
        return options.columns
    if options.direction == "apply" or not shape:
        return schema.input_columns
    return schema.columns[: shape[-1]]  # The model's columns come first.


def has_default_labels(names: Sequence[str]) -> bool:
    """Return whether `names` are the default labels 0, 1, 2 of unnamed columns."""
    return all(name == str(index) for index, name in enumerate(names))


def should_match_by_name(names: Sequence[str], expected_names: Sequence[str]) -> bool:
    """Return whether `names` are matched to `expected_names` by name instead of by position."""
    return not has_default_labels(names) or not set(names).isdisjoint(expected_names)


def get_default_labels(schema: InputSchema, width: int) -> Columns | None:
    """Return `width` default labels if the normalizer would reorder an unnamed array."""
    return tuple(map(str, range(width))) if schema.reorders_columns else None


def check_positions_unambiguous(
    schema: InputSchema, labels: Sequence[str], numeric_indices: Sequence[int]
) -> None:
    """Reject selection by position if some `labels` are not in `numeric_indices`.

    The positions would differ in a batch without those non-numeric columns.
    """
    if schema.selects_by_position and len(numeric_indices) < len(labels):
        other_indices = sorted(set(range(len(labels))) - set(numeric_indices))
        if other_names := _exclude_by_columns(schema, (labels[index] for index in other_indices)):
            raise_ambiguous_positions(other_names)


def _exclude_by_columns(schema: InputSchema, names: Iterable[str]) -> Columns:
    """Return `names` without the group key columns, which are neither fitted nor extra."""
    return tuple(name for name in names if name not in (schema.by or ()))


def find_fitted_indices(
    schema: InputSchema, names: Columns, options: TransformOptions
) -> list[int]:
    """Return the indices in `names` of the fitted columns, in fitted order."""
    fitted = schema.column_indices
    if names == schema.columns:
        return list(range(len(names)))
    indices_by_feature = {fitted[name]: index for index, name in enumerate(names) if name in fitted}
    is_complete = len(indices_by_feature) == len(fitted) or (
        indices_by_feature and allows_subset(options)
    )
    if not is_complete or (options.extra == "error" and len(indices_by_feature) < len(names)):
        match_columns(  # Raises an error that describes the mismatch.
            fitted,
            _exclude_by_columns(schema, dict.fromkeys(names)),
            in_fitted_order=True,
            subset=allows_subset(options),
            keep_extra=options.extra != "error",
        )
    if len(set(names)) < len(names):
        parse_columns([name for name in names if name in fitted])
    return [indices_by_feature[feature] for feature in sorted(indices_by_feature)]


def check_features_on_last_axis(schema: InputSchema, shape: Ints) -> None:
    """Raise `FeatureMismatch` if the rows of a square matrix would be read as named features."""
    # For any other shape, the plan detects that the name count differs from the axis length.
    if shape[0] == shape[1] > 1 and schema.columns and schema.get_input_axes(shape) == (0,):
        raise FeatureMismatch(
            f"This {schema.kind} has its features along axis 0, but here they are along "
            "axis 1. Fit it with feature_axis=-1."
        )


def check_mask_index(mask: Any, data: Any) -> None:
    """Raise `InvalidTensor` if the pandas indexes of `mask` and `data` are not aligned."""
    if not (hasattr(type(mask), "iloc") and hasattr(type(data), "iloc")):
        return
    mask_index = mask.index
    data_index = data.index
    if (
        hasattr(mask_index, "dask")
        or len(mask_index) != len(data_index)
        or mask_index.equals(data_index)
    ):
        return
    # A default index counts as unlabelled, unless the other index is a permutation of it.
    is_unlabelled = any(
        np.array_equal(index, np.arange(len(index))) for index in (mask_index, data_index)
    )
    if not is_unlabelled or set(mask_index) == set(data_index):
        raise InvalidTensor(
            "The mask has another index than the data. Align it with mask.loc[data.index], or to "
            "match by position, pass mask.set_axis(data.index)."
        )


def resolve_result_dtype(schema: InputSchema, source: DType, options: TransformOptions) -> DType:
    """Return `options.dtype`, or else the normalizer's result dtype for `source`."""
    requested_dtype = options.dtype
    return (
        schema.get_result_dtype(options.direction, source)
        if requested_dtype is None
        else requested_dtype
    )


def find_overwritten_columns(
    schema: InputSchema, columns: Columns | None, width: int, options: TransformOptions
) -> list[int] | None:
    """Return the indices of the columns that a call overwrites, or None for all."""
    if schema.is_passthrough and options.dtype is None and options.mask is None:
        return []
    return schema.get_modified_indices(columns, width)


def prepare_nulls(
    schema: InputSchema, tensor: Tensor, nulls: Array | None, options: TransformOptions
) -> tuple[Tensor, Array | None]:
    """Return the input tensor, and the mask of the `nulls` that may stay null.

    An integer result cannot hold NaN, so for one the nulls that no step fills are masked.
    """
    if nulls is None or resolve_result_dtype(schema, tensor.data.dtype, options).kind not in "iu":
        return tensor, nulls
    if options.direction == "apply":
        nulls = nulls.copy()
        nulls[:, schema.get_filled_indices(tensor.columns, nulls.shape[1])] = False
    return _mask_nulls(tensor, nulls), nulls


def _mask_nulls(tensor: Tensor, nulls: Array) -> Tensor:
    if tensor.mask is None:
        return replace(tensor, mask=~nulls)
    if tensor.mask.shape[:1] != nulls.shape[:1]:
        return tensor
    valid_mask = tensor.mask.reshape(len(nulls), -1) != 0
    return (
        replace(tensor, mask=valid_mask & ~nulls)
        if valid_mask.shape[1] in (1, nulls.shape[1])
        else tensor
    )


def get_result_nulls(result: Array, nulls: Array) -> Array:
    """Return the mask of the input `nulls` for which `result` has no value."""
    return nulls if result.dtype.kind in "iu" else nulls & np.isnan(result)


class ColumnMatch(NamedTuple):
    """The columns of a table that form the input tensor."""

    # For each column of the tensor, its index in the table.
    indices: list[int]
    # Like `indices`, but with a numeric column substituted for each unused one.
    read_indices: list[int]
    is_by_name: bool

    @staticmethod
    def from_names(indices: list[int]) -> ColumnMatch:
        return ColumnMatch(indices, indices, is_by_name=True)


def is_matched_by_name(schema: InputSchema, names: Sequence[str], direction: Direction) -> bool:
    """Return whether the labels in `names` are matched to the fitted columns."""
    if not schema.columns or not should_match_by_name(names, schema.columns):
        return False
    if direction == "apply" or not schema.reorders_columns:
        return True
    # Apply has permuted the default labels 0, 1, 2 along with their columns.
    has_default_labels = set(names) == set(map(str, range(len(names))))
    return not has_default_labels or not set(names).isdisjoint(schema.columns)


def match_by_position(
    schema: InputSchema,
    labels: Sequence[str],
    direction: Direction,
    find_numeric_indices: Callable[[], list[int]],
) -> ColumnMatch:
    """Match all columns if they equal the declared `inputs`, and otherwise the numeric ones."""
    indices = [index for index, label in enumerate(labels) if label not in (schema.by or ())]
    if not (unused := set(schema.get_unused_indices(None, len(indices)))):
        indices = find_numeric_indices()
        check_positions_unambiguous(schema, labels, indices)
    if direction == "revert" and schema.reorders_columns:
        indices = _undo_model_order(schema, indices)
    if not unused:
        return ColumnMatch(indices, indices, is_by_name=False)
    substitute = next(index for column, index in enumerate(indices) if column not in unused)
    read_indices = [
        substitute if column in unused else index for column, index in enumerate(indices)
    ]
    return ColumnMatch(indices, read_indices, is_by_name=False)


def make_unused_column_finder(
    schema: InputSchema, options: TransformOptions
) -> UnusedColumnFinder | None:
    """Return a function that finds the columns that this call neither reads nor returns."""
    if options.member is not None:
        schema = schema.member(options.member)
    if options.direction == "revert" or options.extra == "keep" or not schema.reorders_columns:
        return None

    def find_unused(columns: Columns | None, width: int) -> list[int]:
        columns = columns or options.columns
        if columns is not None and not is_matched_by_name(schema, columns, "apply"):
            return []  # Such an array is returned with all of its columns.
        return schema.get_unused_indices(columns, width)

    return find_unused


def get_result_order(
    schema: InputSchema,
    match: ColumnMatch,
    columns: Columns | None,
    column_count: int,
    direction: Direction,
) -> list[int] | None:
    """Return the table's column indices in result order, or None if the order is unchanged."""
    indices = match.indices
    if (outputs := schema.get_output_indices(columns, len(indices))) is None:
        return None
    if direction == "apply":
        order = _move_to_front([indices[column] for column in outputs], column_count)
    elif match.is_by_name:
        return None
    else:
        sources = dict(zip(sorted(indices), indices, strict=True))
        order = [sources.get(index, index) for index in range(column_count)]
    return None if order == list(range(column_count)) else order


def _undo_model_order(schema: InputSchema, indices: list[int]) -> list[int]:
    """Permute `indices` from the output order of apply to the order of the inputs."""
    outputs = schema.get_output_indices(None, len(indices)) or []
    by_input = dict(zip(_move_to_front(outputs, len(indices)), indices, strict=True))
    return [by_input[column] for column in range(len(indices))]


def _move_to_front(indices: list[int], column_count: int) -> list[int]:
    return list(dict.fromkeys([*indices, *range(column_count)]))


type InputCheck = Callable[[Array, Array | None], None]


def check_empty_columns(
    schema: InputSchema,
    names: Sequence[str],
    options: TransformOptions,
    read_numbers: Callable[[int], Array | None],
) -> None:
    """Raise `FeatureMismatch` if one of `names` was empty in the fit and now has a number.

    That number would pass through unscaled. `read_numbers` returns the column at an index of
    `names`, or None if that column is text.
    """
    for index in _find_empty_columns(schema, names):
        if (values := read_numbers(index)) is not None:
            _check_has_no_numbers(names[index], values, _get_markers(schema, options))


def create_array_check(
    schema: InputSchema, shape: Ints, options: TransformOptions
) -> InputCheck | None:
    """Return the check for arrays of `shape` with `options.columns`, or None if none is needed."""
    names = options.columns or ()
    indices = _find_empty_columns(schema, names)
    if not indices or 0 in shape:
        return None
    indices_by_name = {names[index]: index for index in indices}
    markers = _get_markers(schema, options)
    return partial(_check_array, indices_by_name, schema.get_input_axes(shape), markers)


def _get_markers(schema: InputSchema, options: TransformOptions) -> Markers:
    """Return the markers for both directions, since apply passes them through in these columns."""
    return (*(schema.na or ()), *options.na)


def _find_empty_columns(schema: InputSchema, names: Sequence[str]) -> list[int]:
    if not schema.columns_without_statistics:
        return []
    empty_columns = set(schema.columns_without_statistics)
    return [index for index, name in enumerate(names) if name in empty_columns]


def _check_array(
    indices_by_name: dict[str, int], axes: Ints, markers: Markers, data: Array, mask: Array | None
) -> None:
    if mask is not None:
        mask = np.broadcast_to(
            mask.reshape(get_mask_broadcast_shape(mask.shape, data.shape, axes)), data.shape
        )
    for name, index in indices_by_name.items():
        column = (*[slice(None)] * axes[-1], slice(index, index + 1))
        values = data[column] if mask is None else data[column][mask[column] != 0]
        _check_has_no_numbers(name, values, markers)


def _check_has_no_numbers(name: str, values: Array, markers: Markers) -> None:
    values = replace_markers(values, markers)
    if (numbers := values[~np.isnan(values)]).size:
        raise FeatureMismatch(
            f"The column {format_value(name)} has the value {numbers[0]}, but it had no values "
            "in the fit, so there are no statistics to scale it with. Fit on data that has values "
            "for it, or drop it from the input. To pass it through, fit with a select that omits "
            "it."
        )
