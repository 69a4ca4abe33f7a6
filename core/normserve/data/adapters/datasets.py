"""The adapter for xarray's Dataset, whose variables are columns or the members of a multi."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.data.adapters.base import (
    DataAdapter,
    FitReader,
    InputSchema,
    Transformer,
    UnpackedBatch,
)
from normserve.data.adapters.column_matching import (
    check_empty_columns,
    find_fitted_indices,
    find_overwritten_columns,
)
from normserve.data.adapters.data_arrays import DataArrayAdapter, check_decoded
from normserve.data.adapters.long_integers import check_long_integers
from normserve.data.dtypes import Array
from normserve.data.features import find_column_indices
from normserve.data.row_groups import Groups
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import FeatureMismatch, InvalidData, InvalidTensor
from normserve.spec.options import Spec
from normserve.utils.messages import format_value, format_values

if TYPE_CHECKING:
    import xarray

# The dimension along which variables are stacked, as in Dataset.to_dataarray().
_VARIABLE = "variable"


class DatasetAdapter(DataAdapter):
    type_names = frozenset({"xarray.Dataset"})

    def __init__(self, member_adapter: DataAdapter) -> None:
        self._member_adapter = member_adapter
        self._array_adapter = DataArrayAdapter()

    def unpack(
        self, schema: InputSchema, data: xarray.Dataset, options: TransformOptions
    ) -> UnpackedBatch:
        adapter, inner, to_dataset = self._delegate(schema, data, options)
        batch, repack = adapter.unpack(schema, inner, options)
        return UnpackedBatch(batch, lambda result: to_dataset(repack(result)))

    def transform(
        self, normalizer: Transformer, data: xarray.Dataset, options: TransformOptions
    ) -> Any:
        adapter, inner, to_dataset = self._delegate(normalizer, data, options)
        return to_dataset(adapter.transform(normalizer, inner, options))

    def infer_fit_options(self, data: xarray.Dataset, reader: FitReader) -> Spec:
        if reader.members:
            return self._member_adapter.infer_fit_options(data, reader)
        feature_axis = reader.spec.get("feature_axis", -1)
        axes = list(feature_axis) if isinstance(feature_axis, list | tuple) else [feature_axis]
        axis_options: Spec = {}
        if all(isinstance(axis, str) and axis.lower() != "none" for axis in axes):
            # Statistics are per variable, even if `feature_axis` names only other dimensions.
            axis_options = {
                "feature_axis": [*(axis for axis in axes if axis != _VARIABLE), _VARIABLE]
            }
        stacked = _stack_for_fit(data, reader)
        return self._array_adapter.infer_fit_options(
            stacked, reader.with_spec({**reader.spec, **axis_options})
        )

    def read_fit_batch(self, data: xarray.Dataset, mask: Any, reader: FitReader) -> Batch:
        if reader.members:
            return self._member_adapter.read_fit_batch(
                _select_members(data, reader.members), mask, reader
            )
        tensor = self._array_adapter.read_fit_batch(_stack_for_fit(data, reader), mask, reader)
        return _with_left_out(tensor, _list_left_out(data, reader))

    def check_fit_groups(self, data: xarray.Dataset, groups: Groups, reader: FitReader) -> None:
        self._array_adapter.check_fit_groups(_stack_for_fit(data, reader), groups, reader)

    def is_lazy(self, data: xarray.Dataset) -> bool:
        return any(variable.chunks is not None for variable in data.data_vars.values())

    def split_lazy_batches(
        self, data: xarray.Dataset, mask: Any, reader: FitReader
    ) -> list[tuple[Any, Any]]:
        from dask import delayed

        if not reader.members:
            parts = self._array_adapter.split_lazy_batches(
                _stack_for_fit(data, reader).chunk(), mask, reader
            )
            left_out = _list_left_out(data, reader)
            return [
                (delayed(_with_left_out)(part, left_out), block_mask) for part, block_mask in parts
            ]
        if mask is not None and not isinstance(mask, Mapping):
            raise InvalidTensor("With several tensors, mask is a map from member names to masks.")
        return [
            ({name: part}, {name: block_mask})
            for name, variable in _select_members(data, reader.members).items()
            for part, block_mask in self._array_adapter.split_lazy_batches(
                variable.chunk(), (mask or {}).get(name), reader.members[name]
            )
        ]

    def _delegate(
        self, schema: InputSchema, data: Any, options: TransformOptions
    ) -> tuple[DataAdapter, Any, Callable[[Any], Any]]:
        """Return the adapter to delegate to, its input, and a converter back to a Dataset."""
        if schema.named_members:
            inner = _select_members(data, schema.named_members)
            if options.extra == "error":  # Each variable must then be a member.
                inner = dict(data.data_vars)
            return self._member_adapter, inner, lambda results: _assign_variables(data, results)
        if not schema.columns or options.columns is not None:
            raise FeatureMismatch(
                "A Dataset's variables are matched to the fitted columns by name, so the "
                "normalizer needs columns, and the call must not set them. Pass one variable, or "
                "dataset.to_dataarray()."
            )
        keys = list(data.data_vars)
        names = tuple(map(str, keys))
        check_empty_columns(schema, names, options, partial(_read_variable, data))
        keys = [keys[index] for index in find_fitted_indices(schema, names, options)]
        _check_long_integer_variables(schema, [data[key] for key in keys], options)
        dimensions = [dimension["name"] for dimension in schema.named_axes or ()]
        stack_dimension = dimensions[-1] if dimensions else _VARIABLE

        def to_dataset(result: Any) -> xarray.Dataset:
            _check_not_reshaped(result)
            changed = find_overwritten_columns(schema, tuple(map(str, keys)), len(keys), options)
            indices = range(len(keys)) if changed is None else changed
            return _assign_variables(
                data,
                {
                    keys[index]: _unstack_variable(
                        result, stack_dimension, index, data[keys[index]]
                    )
                    for index in indices
                },
            )

        return (
            self._array_adapter,
            _stack_variables(data, keys, stack_dimension, feature_dimensions=dimensions),
            to_dataset,
        )


def _check_long_integer_variables(
    schema: InputSchema, variables: Sequence[Any], options: TransformOptions
) -> None:
    """Run `check_long_integers` on the extremes of the input, since the result may be lazy."""
    names = tuple(str(variable.name) for variable in variables)
    extremes = np.zeros((2, len(variables)))
    for index in schema.get_copied_indices(names, len(names)):
        variable = variables[index]
        if variable.dtype.kind in "iu" and variable.dtype.itemsize == 8 and variable.size:
            extremes[:, index] = float(variable.min()), float(variable.max())
    check_long_integers(schema, names, extremes, options, lambda _: True)


def _read_variable(data: xarray.Dataset, index: int) -> Array | None:
    """Return the values of the variable at `index`, or None if they are not numbers."""
    variable = list(data.data_vars.values())[index]
    return np.atleast_1d(variable.values) if variable.dtype.kind in "biuf" else None


def _select_members(data: xarray.Dataset, members: Mapping[str, object]) -> dict[str, Any]:
    if not (variables := {name: data[name] for name in members if name in data.data_vars}):
        raise FeatureMismatch(
            f"None of the variables {format_values(data.data_vars)} is one of the members "
            f"{format_values(members)}."
        )
    return variables


def _assign_variables(data: xarray.Dataset, results: Mapping[Hashable, Any]) -> xarray.Dataset:
    _check_not_reshaped(*results.values())
    return data.assign(results)


def _check_not_reshaped(*results: Any) -> None:
    if not all(hasattr(result, "dims") for result in results):
        raise FeatureMismatch("A normalizer that changes the shape cannot take a Dataset.")


def _select_fit_variables(data: xarray.Dataset, reader: FitReader) -> list[Hashable]:
    keys = list(data.data_vars)
    if reader.selected_columns:
        return [
            keys[index]
            for index in find_column_indices(reader.selected_columns, tuple(map(str, keys)))
        ]
    # A scalar variable is metadata, such as the name of a projection.
    numeric = [key for key in keys if data[key].dtype.kind in "biuf" and data[key].ndim]
    if not numeric:
        raise InvalidData(f"The Dataset has no numeric variable among {format_values(keys)}.")
    return numeric


def _list_left_out(data: xarray.Dataset, reader: FitReader) -> tuple[str, ...]:
    fitted = data.data_vars if reader.selected_columns else _select_fit_variables(data, reader)
    return tuple(str(key) for key in data.data_vars if key not in fitted)


def _with_left_out(tensor: Tensor, left_out: tuple[str, ...]) -> Tensor:
    return replace(tensor, left_out=left_out)


def _stack_for_fit(data: xarray.Dataset, reader: FitReader) -> xarray.DataArray:
    dimension_specs = reader.spec.get("dimensions") or ()
    feature_dimensions = [
        dimension.get("name") for dimension in dimension_specs if isinstance(dimension, Mapping)
    ]
    return _stack_variables(
        data, _select_fit_variables(data, reader), _VARIABLE, feature_dimensions=feature_dimensions
    )


def _stack_variables(
    data: Any, keys: Sequence[Hashable], stack_dimension: str, *, feature_dimensions: Sequence[Any]
) -> xarray.DataArray:
    """Stack the variables `keys` into one DataArray, along a new last `stack_dimension`.

    A variable is broadcast along the `feature_dimensions` that it lacks. Along other missing
    dimensions it is padded with NaN, so that a fit counts each of its values once.
    """
    import xarray

    widest = max((data[key] for key in keys), key=lambda variable: variable.ndim)
    arrays = []
    for key in keys:
        check_decoded(data[key])
        variable = data[key].variable
        if variable.dtype.kind not in "biuf":
            raise InvalidData(
                f"The variable {format_value(key)} holds {variable.dtype}, not numbers."
            )
        if stack_dimension in variable.dims or not set(variable.dims) <= set(widest.dims):
            raise FeatureMismatch(
                f"The variables {format_value(key)} and {format_value(widest.name)} cannot be "
                f"stacked along {format_value(stack_dimension)}: their dimensions are "
                f"{variable.dims} and {widest.dims}. Choose some with select=, or make each a "
                "member of a multi."
            )
        missing_dimensions = [
            dimension for dimension in widest.dims if dimension not in variable.dims
        ]
        variable = variable.set_dims(widest.sizes)
        for dimension in missing_dimensions:
            if str(dimension) not in feature_dimensions:
                variable = variable.where(
                    xarray.Variable(dimension, np.arange(widest.sizes[dimension]) == 0)
                )
        arrays.append(variable.transpose(*widest.dims).data)
    coordinates = {
        dimension: widest[dimension].variable
        for dimension in widest.dims
        if dimension in widest.indexes
    }
    labels = {stack_dimension: list(map(str, keys))}
    return xarray.DataArray(
        np.stack(arrays, -1), coordinates | labels, (*widest.dims, stack_dimension)
    )


def _unstack_variable(
    result: Any, stack_dimension: str, index: int, original: xarray.DataArray
) -> xarray.DataArray:
    """Return the variable at `index` of a stacked `result`, with the dimensions of `original`."""
    missing_dimensions = dict.fromkeys(
        (dimension for dimension in result.dims if dimension not in original.dims), 0
    )
    values = result.variable.isel(missing_dimensions | {stack_dimension: index}).transpose(
        *original.dims
    )
    restored = original.copy(deep=False, data=values.data)
    restored.encoding = {}
    return restored
