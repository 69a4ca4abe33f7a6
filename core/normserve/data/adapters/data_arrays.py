"""Adapters for xarray's DataArray and Variable, in memory or on Dask.

A DataArray is aligned with the normalizer's features by dimension names and coordinates, and is
returned with its coordinates.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.data.adapters.arrays import ArrayAdapter
from normserve.data.adapters.base import (
    DataAdapter,
    FitReader,
    InputSchema,
    Transformer,
    UnpackedBatch,
    check_no_out,
)
from normserve.data.adapters.column_matching import (
    check_empty_columns,
    find_fitted_indices,
    get_default_labels,
    should_match_by_name,
)
from normserve.data.adapters.dask import DaskAdapter
from normserve.data.conversion import as_array
from normserve.data.dtypes import Array
from normserve.data.features import Dimension, Dimensions, find_column_indices, parse_dimensions
from normserve.data.layout import Ints
from normserve.data.masks import align_mask
from normserve.data.row_groups import Groups
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import FeatureMismatch, InvalidGroup, InvalidTensor
from normserve.spec.columns import Columns
from normserve.spec.options import Spec, parse_value
from normserve.utils.messages import format_value, format_values

if TYPE_CHECKING:
    import xarray

_MAX_RANK = 64


def get_coordinate_labels(data: xarray.DataArray, dimension: Hashable) -> Columns | None:
    """Return the coordinates of `dimension` as strings, or None if absent or not unique."""
    if dimension not in data.indexes:
        return None
    values = data[dimension].values
    # NumPy formats 0.1 as "0.1" in both float32 and float64.
    labels = tuple(map(str, values if values.dtype.kind == "f" else data.indexes[dimension]))
    return labels if len(set(labels)) == len(labels) else None


def find_dimensions(data: xarray.DataArray, names: Sequence[str]) -> list[Hashable]:
    """Return the dimensions of `data` whose string forms are `names`."""
    dimensions_by_name = {str(dimension): dimension for dimension in data.dims}
    if missing := [name for name in names if name not in dimensions_by_name]:
        raise FeatureMismatch(
            f"The features lie along {format_values(missing)}, but the data has the dimensions "
            f"{format_values(dimensions_by_name)}. Use its rename(), or pass its values to match "
            "by position."
        )
    return [dimensions_by_name[name] for name in names]


@dataclass
class AxisAlignment:
    """The invertible mapping from a DataArray to the array that a normalizer expects."""

    data: Any
    # The dimensions of the array. Those that `data` lacks have length 1.
    order: tuple[Hashable, ...]
    features: Sequence[Hashable]
    # For each dimension that is reordered or subset, the indices to select.
    indexers: dict[Hashable, Array] = field(default_factory=dict)

    @staticmethod
    def from_features(
        data: xarray.DataArray,
        features: Sequence[Hashable],
        get_feature_axes: Callable[[Ints], Ints],
    ) -> AxisAlignment:
        """Assign the dimensions `features` to the axes that `get_feature_axes` returns."""
        for rank in range(data.ndim, _MAX_RANK):
            with suppress(FeatureMismatch):
                if len(axes := get_feature_axes((1,) * rank)) != len(features):
                    break
                features_by_axis = dict(zip(axes, features, strict=True))
                added = [object() for _ in range(rank - data.ndim)]
                rest = iter(
                    [*added, *(dimension for dimension in data.dims if dimension not in features)]
                )
                order = tuple(
                    features_by_axis[axis] if axis in features_by_axis else next(rest)
                    for axis in range(rank)
                )
                return AxisAlignment(data, order, features)
        raise FeatureMismatch(
            f"The feature axes do not match the dimensions {format_values(data.dims)}."
        )

    def match_labels(self, dimensions: Dimensions) -> None:
        """Reorder each feature dimension to its labels in `dimensions`, if both have labels."""
        for feature, dimension in zip(self.features, dimensions, strict=True):
            labels = get_coordinate_labels(self.data, feature)
            fitted = dimension.get("labels")
            if labels is None or fitted is None or labels == fitted:
                continue
            if differing := set(labels) ^ set(fitted):
                raise FeatureMismatch(
                    f"The coordinates of {format_value(feature)} differ from the fitted ones in "
                    f"{format_values(sorted(differing))}."
                )
            self.indexers[feature] = find_column_indices(fitted, labels)

    def check_groups(self, groups: Groups | None) -> None:
        """Raise `InvalidGroup` unless a DataArray of `groups` is aligned with the first axis."""
        if groups is None or (dimension := groups.dimension) is None:
            return
        if self.order[:1] != (dimension,):
            raise InvalidGroup(
                f"The groups lie along {format_value(dimension)}, which must be the first of the "
                f"data's dimensions {format_values(self.data.dims)} that is not a feature. "
                "Transpose the data, or to match by position, pass groups.values."
            )
        data_index = self.data.indexes.get(dimension)
        if not (data_index is None or groups.index is None or data_index.equals(groups.index)):
            raise InvalidGroup(
                f"The groups have other coordinates of {format_value(dimension)} than the data. "
                "Align them with groups.reindex_like(data), or to match by position, pass "
                "groups.values."
            )

    def get_values(self) -> Any:
        """Return the aligned values, which stay lazy on Dask."""
        return self._align_variable(self.data.variable)

    def align_mask(self, mask: Any) -> Any:
        """Return `mask` in the shape of `get_values()`. A DataArray is aligned by its labels."""
        import xarray

        if mask is None:
            return None
        sizes = self.data.sizes
        if isinstance(mask, xarray.DataArray):
            try:
                aligned: Any = mask.reindex_like(self.data).variable
                return self._align_variable(aligned.set_dims(sizes))
            except ValueError as error:
                raise InvalidTensor(f"The mask cannot be aligned with the data: {error}") from error
        if self.data.ndim and self.data.dims[-1] in self.features:
            mask = align_mask(
                mask, get_coordinate_labels(self.data, self.data.dims[-1]), self.data.shape
            )
        mask_values = mask if hasattr(mask, "chunks") else as_array(mask)
        others = {
            dimension: size for dimension, size in sizes.items() if dimension not in self.features
        }
        if mask_values.shape == tuple(others.get(dimension, 1) for dimension in sizes):
            mask_values = mask_values.reshape(tuple(others.values()))
        for candidate_sizes in (sizes, others):
            if mask_values.shape == tuple(candidate_sizes.values()):
                return self.align_mask(xarray.DataArray(mask_values, dims=tuple(candidate_sizes)))
        raise InvalidTensor(
            f"The mask must have the data's shape {self.data.shape}, with or without the feature "
            f"dimensions, but it has the shape {mask_values.shape}."
        )

    def to_data_array(self, result: Any) -> Any:
        """Return a copy of `data` in which `result` replaces the values of `get_values()`."""
        import xarray

        data = self.data
        if result.shape != tuple(map(self._get_length, self.order)):
            return result  # An image in another layout, to which the coordinates do not apply.
        added = {dimension: 0 for dimension in self.order if dimension not in data.dims}
        variable: Any = xarray.Variable(self.order, result).isel(added).transpose(*data.dims)
        for dimension, indices in self.indexers.items():
            if len(rest := np.setdiff1d(np.arange(data.sizes[dimension]), indices)):
                variable = variable.concat(
                    [variable, data.variable.isel({dimension: rest})], dimension
                )
            variable = variable.isel({dimension: np.argsort(np.concatenate([indices, rest]))})
        restored = data.copy(deep=False, data=variable.data)
        restored.encoding = {}  # The input's scale and offset would corrupt the result.
        return restored

    def _align_variable(self, variable: Any) -> Any:
        return variable.isel(self.indexers).set_dims(self.order).data

    def _get_length(self, dimension: Hashable) -> int:
        indices = self.indexers.get(dimension)
        return self.data.sizes.get(dimension, 1) if indices is None else len(indices)


class DataArrayAdapter(DataAdapter):
    type_names = frozenset({"xarray.DataArray"})

    def unpack(
        self, schema: InputSchema, data: xarray.DataArray, options: TransformOptions
    ) -> UnpackedBatch:
        alignment, columns = _align_for_transform(schema.member(), data, options)
        alignment.check_groups(options.groups)
        mask = alignment.align_mask(options.mask)
        tensor = Tensor.of(alignment.get_values(), columns=columns, mask=mask)
        return UnpackedBatch(tensor, lambda result: alignment.to_data_array(result.data))

    def transform(
        self, normalizer: Transformer, data: xarray.DataArray, options: TransformOptions
    ) -> Any:
        check_no_out(options)
        alignment, columns = _align_for_transform(normalizer.member(), data, options)
        alignment.check_groups(options.groups)
        array_options = options._replace(columns=columns, mask=alignment.align_mask(options.mask))
        return alignment.to_data_array(normalizer.transform(alignment.get_values(), array_options))

    def align_context(self, data: xarray.DataArray, context: Any) -> Any:
        if not self.supports_data(context):
            return context
        if set(context.dims) != set(data.dims):
            raise FeatureMismatch(
                f"The context has the dimensions {format_values(context.dims)}, but the data has "
                f"{format_values(data.dims)}."
            )
        context_indexes = context.indexes
        permuted_indexes = {
            name: index
            for name, index in data.indexes.items()
            if name in context_indexes
            and index.is_unique
            and len(index) == len(context_indexes[name])
            if index.isin(context_indexes[name]).all()
        }
        return context.sel(permuted_indexes).transpose(*data.dims)

    def infer_fit_options(self, data: xarray.DataArray, reader: FitReader) -> Spec:
        if reader.spec.get("dimensions") is not None:
            return {}
        if not reader.has_option("dimensions"):
            return _find_stateless_columns(data, reader)
        inferred_options = _resolve_named_axes(data, reader.spec.get("feature_axis"))
        axes = reader.with_spec({**reader.spec, **inferred_options}).get_feature_axes(data.shape)
        dimensions = []
        for axis in axes:
            name = str(data.dims[axis])
            labels = get_coordinate_labels(data, data.dims[axis])
            if labels is None or (axis == axes[-1] and _are_column_labels(labels, reader)):
                dimensions.append(Dimension(name=name))
            else:
                dimensions.append(Dimension(name=name, labels=labels))
        return inferred_options | ({"dimensions": dimensions} if dimensions else {})

    def read_fit_batch(self, data: xarray.DataArray, mask: Any, reader: FitReader) -> Tensor:
        alignment, columns = _align_for_fit(data, reader)
        return Tensor.of(alignment.get_values(), columns=columns, mask=alignment.align_mask(mask))

    def check_fit_groups(self, data: xarray.DataArray, groups: Groups, reader: FitReader) -> None:
        _align_for_fit(data, reader)[0].check_groups(groups)

    def is_lazy(self, data: xarray.DataArray) -> bool:
        return data.chunks is not None

    def split_lazy_batches(
        self, data: xarray.DataArray, mask: Any, reader: FitReader
    ) -> list[tuple[Any, Any]]:
        from dask import delayed

        alignment, columns = _align_for_fit(data, reader)
        parts = DaskAdapter().split_lazy_batches(
            alignment.get_values(), alignment.align_mask(mask), reader
        )
        names = delayed(columns, traverse=False)
        return [
            (delayed(Tensor.of)(block, columns=names), block_mask) for block, block_mask in parts
        ]


class VariableAdapter(ArrayAdapter):
    """The adapter for xarray's Variable, which has no coordinates. It returns an array."""

    type_names = frozenset({"xarray.Variable"})

    def to_array_like(self, data: Any) -> Any:
        check_decoded(data)
        return data

    def to_tensor(self, schema: InputSchema, data: Any, options: TransformOptions) -> Tensor:
        schema = schema.member()
        fitted = [dimension["name"] for dimension in schema.named_axes or ()]
        axes = tuple(data.dims.index(name) for name in fitted if name in data.dims)
        if fitted and len(axes) == len(fitted) and axes != schema.get_input_axes(data.shape):
            raise FeatureMismatch(
                f"A Variable is matched by position, but {format_values(fitted)} were on other "
                "axes in the fit. Pass xarray.DataArray(x)."
            )
        return super().to_tensor(schema, data, options)

    def needs_schema(self, data: Any) -> bool:
        return True


def check_decoded(data: Any) -> None:
    """Raise `InvalidTensor` if `data` was opened without decoding and holds fill values."""
    for key in ("_FillValue", "missing_value"):
        marker = np.asarray(data.attrs.get(key, np.nan))
        if marker.dtype.kind in "iuf" and not np.isnan(marker).all():
            name = getattr(data, "name", None) or data.dims
            raise InvalidTensor(
                f"The variable {format_value(name)} has a {key}, which would be read as data. "
                "Pass it from xarray.decode_cf(dataset)."
            )


def _find_stateless_columns(data: xarray.DataArray, reader: FitReader) -> Spec:
    """Return the option `columns` of a kind without feature axes, if the last axis has names.

    Numeric and time coordinates are not used as names, because they differ between inputs.
    """
    if reader.selected_columns or not data.ndim or not reader.has_option("columns"):
        return {}
    labels = get_coordinate_labels(data, data.dims[-1])
    if not labels or not all(isinstance(label, str) for label in data.indexes[data.dims[-1]]):
        return {}
    return {} if reader.get_feature_axes(data.shape) else {"columns": labels}


def _resolve_named_axes(data: Any, feature_axis: Any) -> Spec:
    """Return the option `feature_axis` with dimension names converted to indices, if it has any."""
    axes = feature_axis if isinstance(feature_axis, list | tuple) else [feature_axis]
    if not any(isinstance(axis, str) and axis.lower() != "none" for axis in axes):
        return {}
    axis_indices = [
        data.dims.index(*find_dimensions(data, [axis])) if isinstance(axis, str) else axis
        for axis in axes
    ]
    return {"feature_axis": axis_indices if len(axis_indices) > 1 else axis_indices[0]}


def _are_column_labels(labels: Columns, reader: FitReader) -> bool:
    """Return whether `labels` name the fit's columns, as they do unless the spec has others."""
    if reader.spec.get("reverse_channels") or reader.spec.get("pad"):
        return False
    return reader.spec.get("columns") is None or not set(labels).isdisjoint(
        reader.selected_columns or ()
    )


def _align_for_fit(
    data: xarray.DataArray, reader: FitReader
) -> tuple[AxisAlignment, Columns | None]:
    check_decoded(data)
    if (dimension_specs := reader.spec.get("dimensions")) is not None:
        dimensions = parse_value("dimensions", parse_dimensions, dimension_specs)
        features = find_dimensions(data, [dimension["name"] for dimension in dimensions])
        alignment = AxisAlignment.from_features(data, features, reader.get_feature_axes)
        alignment.match_labels(dimensions)
        if dimensions and "labels" in dimensions[-1]:
            return alignment, None
    else:
        is_known = "kind" in reader.spec and not reader.members
        axes = reader.get_feature_axes(data.shape) if is_known else ()
        alignment = AxisAlignment(
            data, data.dims, [data.dims[axis] for axis in axes if data.ndim > axis]
        )
    labels = get_coordinate_labels(data, alignment.features[-1]) if alignment.features else None
    return alignment, labels if labels and _are_column_labels(labels, reader) else None


def _align_for_transform(
    schema: InputSchema, data: xarray.DataArray, options: TransformOptions
) -> tuple[AxisAlignment, Columns | None]:
    """Return the alignment of `data` for an apply or a revert, and its column names."""
    check_decoded(data)
    dimensions = schema.named_axes
    fitted = schema.columns
    if dimensions:
        features = find_dimensions(data, [dimension["name"] for dimension in dimensions])
        alignment = AxisAlignment.from_features(data, features, schema.get_input_axes)
        alignment.match_labels(dimensions)
        if "labels" in dimensions[-1]:
            return alignment, None
    elif (column_dimension := _find_column_dimension(schema, data)) is not None:
        others = [data.dims[axis] for axis in schema.get_input_axes(data.shape)[:-1]]
        features = [
            *(dimension for dimension in others if dimension != column_dimension),
            column_dimension,
        ]
        alignment = AxisAlignment.from_features(data, features, schema.get_input_axes)
    else:
        axes = schema.get_input_axes(data.shape)
        alignment = AxisAlignment(
            data, data.dims, [data.dims[axis] for axis in axes if data.ndim > axis]
        )
    if not fitted or not alignment.features:
        return alignment, options.columns or _get_default_labels(schema, alignment)
    last = alignment.features[-1]
    labels = options.columns or get_coordinate_labels(data, last)
    if labels is None or not should_match_by_name(labels, fitted):
        return alignment, _get_default_labels(schema, alignment)
    if len(labels) != data.sizes[last]:
        raise InvalidTensor(
            f"There are {len(labels)} column names, but the dimension {format_value(last)} has "
            f"length {data.sizes[last]}."
        )
    indices = find_fitted_indices(schema, labels, options)
    check_empty_columns(schema, labels, options, partial(_read_column, data, last))
    if indices != list(range(len(labels))):
        alignment.indexers[last] = np.array(indices)
    return alignment, tuple(labels[index] for index in indices)


def _read_column(data: xarray.DataArray, dimension: Hashable, index: int) -> Array:
    return np.asarray(data.isel({dimension: [index]}))


def _get_default_labels(schema: InputSchema, alignment: AxisAlignment) -> Columns | None:
    sizes = [alignment.data.sizes[dimension] for dimension in alignment.features]
    return get_default_labels(schema, sizes[-1]) if sizes else None


def _find_column_dimension(schema: InputSchema, data: xarray.DataArray) -> Hashable | None:
    """Return the dimension labelled with the fitted columns, for a fit without `dimensions`."""
    fitted = schema.column_indices.keys()
    if not fitted:
        return None
    match_counts = {
        dimension: len(fitted & set(get_coordinate_labels(data, dimension) or ()))
        for dimension in data.dims
    }
    best = [
        dimension
        for dimension, count in match_counts.items()
        if count and count == max(match_counts.values())
    ]
    return best[0] if len(best) == 1 else None
