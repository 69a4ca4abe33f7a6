"""The adapter for one labelled row: a pandas Series or a named tuple. It returns an array."""

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from normserve.data.adapters.arrays import ArrayAdapter
from normserve.data.adapters.base import FitReader, InputSchema
from normserve.data.adapters.column_matching import (
    check_mask_index,
    get_call_markers,
    has_default_labels,
)
from normserve.data.markers import replace_text_markers
from normserve.data.python_values import is_null_type, is_number_type, read_cells
from normserve.data.tables.group_columns import extract_column_groups
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import FeatureMismatch, InvalidTensor
from normserve.spec.columns import Columns, parse_columns
from normserve.utils.messages import format_value, format_values

if TYPE_CHECKING:
    import pandas as pd


class LabelledRowAdapter(ArrayAdapter):
    type_names = frozenset({"pandas.Series"})

    def supports_data(self, data: object) -> bool:
        if isinstance(data, tuple):
            return hasattr(data, "_fields") and any(map(_is_numeric, data))
        return super().supports_data(data)

    def to_tensor(self, schema: InputSchema, data: Any, options: TransformOptions) -> Tensor:
        schema = schema.member()
        fitted = schema.column_indices
        if options.columns is not None or not fitted:
            check_mask_index(options.mask, data)
            if options.columns is not None:
                _check_label_order(_get_labels(data), options.columns)
            elif schema.reorders_columns:
                # The result has no labels, so it must be in the model's order.
                return super().to_tensor(schema, _get_values(data), options)
            return super().to_tensor(schema, data, options)
        labels = _get_labels(data)
        if fitted.keys().isdisjoint(labels):
            _check_not_column(data, schema)
            if _can_match_by_position(data, labels, fitted):
                check_mask_index(options.mask, data)
                return super().to_tensor(schema, _get_values(data), options)
        values = _get_values(data)
        by = schema.by or ()
        groups = extract_column_groups(labels, by, lambda name: [values[labels.index(name)]])
        if isinstance(values, tuple) or values.dtype.kind == "O" or groups is not None:
            # An array cannot hold text, so drop unfitted text unless `extra` is set.
            pairs = [
                (label, cell)
                for label, cell in zip(labels, values, strict=True)
                if label not in by
                if label in fitted or options.extra or is_number_type(cell.__class__)
            ]
            labels = tuple(label for label, _ in pairs)
            markers = get_call_markers(schema, options)
            cells = replace_text_markers([cell for _, cell in pairs], markers)
            values, _ = read_cells(cells, lambda index: _create_non_numeric_error(*pairs[index]))
        return Tensor.of(values, columns=labels, mask=options.mask, groups=groups)

    def read_fit_batch(self, data: Any, mask: Any, reader: FitReader) -> Tensor:
        check_mask_index(mask, data)
        return super().read_fit_batch(data, mask, reader)

    def needs_schema(self, data: Any) -> bool:
        return True

    def to_record(self, data: Any, reader: FitReader) -> dict[Any, Any] | None:
        if reader.spec.get("feature_axis", -1) not in (-1, 1):
            return None
        labels = _get_labels(data)
        # A named tuple renames invalid identifiers to `_0`, `_1`, and so on.
        if isinstance(data, tuple) and any(label.startswith("_") for label in labels):
            return None
        if isinstance(getattr(data, "name", None), str) and has_default_labels(labels):
            return None  # It is a column.
        if reader.selected_columns and set(reader.selected_columns).isdisjoint(labels):
            return None
        return dict(zip(parse_columns(labels), _get_values(data), strict=True))


def _get_labels(row: pd.Series | NamedTuple) -> Columns:
    return row._fields if isinstance(row, tuple) else tuple(map(str, row.index.tolist()))  # type: ignore[attr-defined]


def _get_values(row: pd.Series | NamedTuple) -> Any:
    return tuple(row) if isinstance(row, tuple) else row.to_numpy()


def _is_numeric(cell: Any) -> bool:
    return is_number_type(cell.__class__) or is_null_type(type(cell))


def _can_match_by_position(
    row: pd.Series | NamedTuple, labels: Columns, fitted: Iterable[str]
) -> bool:
    """Return whether `row`, whose `labels` include none of `fitted`, may match by position."""
    if isinstance(row, tuple):
        has_invalid_names = any(label.startswith("_") for label in labels)
        return not (has_invalid_names or _has_reordered_labels(labels, tuple(fitted)))
    return has_default_labels(labels)


@lru_cache(maxsize=64)
def _has_reordered_labels(labels: Columns, fitted: Columns) -> bool:
    """Return whether a label matches `fitted` at another index, ignoring case and punctuation."""
    indices = {_normalize_name(name): index for index, name in enumerate(fitted)}
    return any(
        indices.get(_normalize_name(label), index) != index for index, label in enumerate(labels)
    )


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _check_label_order(labels: Columns, columns: Columns) -> None:
    if labels != tuple(columns) and set(labels) == set(columns):
        raise FeatureMismatch(
            f"The row has the labels {format_values(labels)}, but columns= lists them in another "
            "order. Omit columns= or reorder the row."
        )


def _check_not_column(row: pd.Series | NamedTuple, schema: InputSchema) -> None:
    name = getattr(row, "name", None)
    if isinstance(name, str) and name in schema.column_indices and len(row) > 1:
        raise FeatureMismatch(
            f"A Series is one row, but this is the column {format_value(name)}. Pass x.to_frame()."
        )


def _create_non_numeric_error(label: str, cell: object) -> InvalidTensor:
    return InvalidTensor(
        f"Expected a number for {format_value(label)}, but got {format_value(cell)}."
    )
