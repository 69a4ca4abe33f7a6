"""The adapter for nested lists, whose items may be other containers. It returns an array."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from normserve.data.adapters.arrays import ArrayAdapter
from normserve.data.adapters.base import DataAdapter, FitReader, InputSchema
from normserve.data.conversion import is_list_type, iter_non_basic_items
from normserve.data.dtypes import Array
from normserve.data.features import find_column_indices
from normserve.data.layout import Ints
from normserve.data.row_groups import Groups
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import FeatureMismatch, InvalidGroup, InvalidTensor
from normserve.spec.columns import Columns
from normserve.utils.messages import format_values, prefix_errors, suggest_close_matches


class NestedListAdapter(ArrayAdapter):
    """Reads each item with its adapter, and orders its columns like those of the first item."""

    def __init__(self, get_adapter: Callable[[Any], DataAdapter]) -> None:
        self._get_adapter = get_adapter

    def supports_data(self, data: Any) -> bool:
        return is_list_type(data.__class__)

    def needs_schema(self, data: Any) -> bool:
        return super().needs_schema(data) or any(
            self._get_adapter(item).needs_schema(item) for item in self._find_adapted_items(data)
        )

    def to_tensor(self, schema: InputSchema, data: Any, options: TransformOptions) -> Tensor:
        if not self._find_adapted_items(data):
            return super().to_tensor(schema, data, options)
        schema = schema.member()
        item_options = options._replace(mask=None, groups=None)
        item_schema = cast(InputSchema, _ItemSchema(schema))
        # A frame would pass extra columns through, but the stacked array cannot hold them.
        strict_options = item_options._replace(extra="error")
        tensors = self._read_items(
            data,
            lambda adapter, item: (
                adapter.unpack(
                    item_schema,
                    item,
                    item_options if isinstance(adapter, ArrayAdapter) else strict_options,
                ).batch
            ),
        )
        fitted = schema.columns
        return Tensor.of(_stack_tensors(tensors, fitted, is_named=bool(fitted)), mask=options.mask)

    def read_fit_batch(self, data: Any, mask: Any, reader: FitReader) -> Tensor:
        if not self._find_adapted_items(data):
            return super().read_fit_batch(data, mask, reader)
        records = [self._get_adapter(item).to_record(item, reader) for item in data]
        if None not in records:
            return Tensor.of(
                reader.numeric_fields.extract_tensor(records, reader.number_format.na), mask=mask
            )
        tensors = self._read_items(
            data, lambda adapter, item: adapter.read_fit_batch(item, None, reader)
        )
        is_named = reader.spec.get("feature_axis", -1) == -1
        has_names = is_named and any(tensor.columns for tensor in tensors)
        default_columns = (
            reader.selected_columns if has_names and reader.spec.get("select") is None else None
        )
        return Tensor.of(_stack_tensors(tensors, default_columns, is_named=is_named), mask=mask)

    def _find_adapted_items(self, data: Any) -> list[Any]:
        """Return one item of each type in `data` that needs an adapter instead of NumPy."""
        parts = iter_non_basic_items(data)
        return [
            part
            for part in parts
            if type(self._get_adapter(part)) not in (ArrayAdapter, NestedListAdapter)
        ]

    def _read_items(
        self, items: Sequence[object], read: Callable[[DataAdapter, Any], Batch]
    ) -> list[Tensor]:
        tensors = []
        for number, item in enumerate(items, 1):
            with prefix_errors(f"In item {number} of the list"):
                tensor = read(self._get_adapter(item), item)
                if not isinstance(tensor, Tensor) or tensor.mask is not None:
                    raise InvalidTensor("Expected a row or an array without a mask.")
                tensors.append(tensor)
        return tensors


class _ItemSchema:
    """The schema for one item of a list, which lacks the list's leading axis."""

    def __init__(self, list_schema: InputSchema) -> None:
        self._list_schema = list_schema

    def __getattr__(self, name: str) -> Any:
        return getattr(self._list_schema, name)

    def member(self, name: str | None = None) -> _ItemSchema:
        return self

    def get_input_axes(self, shape: Ints) -> Ints:
        return tuple(axis - 1 for axis in self._list_schema.get_input_axes((1, *shape)) if axis)


def _stack_tensors(
    tensors: list[Tensor], default_columns: Columns | None, *, is_named: bool
) -> Tensor:
    """Stack `tensors` into one. Those without column names get `default_columns`."""
    tensors = [
        tensor if tensor.columns else replace(tensor, columns=default_columns) for tensor in tensors
    ]
    expected_columns = next((tensor.columns for tensor in tensors if tensor.columns), None)
    arrays = [_reorder_columns(tensor, expected_columns, is_named=is_named) for tensor in tensors]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise InvalidTensor(f"The items of the list differ in shape: {format_values(shapes)}.")
    return Tensor(
        np.array(arrays),
        expected_columns if is_named else None,
        groups=_collect_item_groups(tensors),
    )


def _collect_item_groups(tensors: list[Tensor]) -> Groups | None:
    """Return one group for each of `tensors`, or None if they have no groups."""
    item_groups = [tensor.groups for tensor in tensors if tensor.groups is not None]
    if not item_groups:
        return None
    if len(item_groups) < len(tensors) or any(
        len(set(groups.tolist())) != 1 for groups in item_groups
    ):
        raise InvalidGroup("Each item of the list must be in one group, with all of its rows.")
    return Groups.concatenate([groups[:1] for groups in item_groups])


def _reorder_columns(tensor: Tensor, expected_columns: Columns | None, *, is_named: bool) -> Array:
    columns = tensor.columns
    if columns is None or expected_columns is None or columns == expected_columns:
        return tensor.data
    if set(columns) == set(expected_columns) and tensor.data.shape[-1:] == (len(columns),):
        return tensor.data.take(find_column_indices(expected_columns, columns), -1)
    if not is_named:
        return tensor.data
    if set(columns) == set(expected_columns):
        raise FeatureMismatch(f"Expected {len(columns)} values in each item of the list.")
    missing = sorted(set(expected_columns) - set(columns))
    extra = sorted(set(columns) - set(expected_columns))
    raise FeatureMismatch(
        f"The items of the list differ in the labels {format_values(missing + extra)}."
        f"{suggest_close_matches(missing, extra)}"
    )
