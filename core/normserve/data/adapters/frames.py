"""The base adapter for pandas, Polars and Arrow. A result has the type of its input."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.data.adapters.arrays import transform_tensor
from normserve.data.adapters.base import (
    DataAdapter,
    FitReader,
    InputSchema,
    Transformer,
    UnpackedBatch,
    check_no_out,
)
from normserve.data.adapters.column_matching import (
    ColumnMatch,
    check_empty_columns,
    check_features_on_last_axis,
    check_mask_index,
    find_fitted_indices,
    find_overwritten_columns,
    get_call_markers,
    get_default_labels,
    get_result_nulls,
    get_result_order,
    is_matched_by_name,
    match_by_position,
    prepare_nulls,
    resolve_result_dtype,
    should_match_by_name,
)
from normserve.data.adapters.long_integers import check_long_integers
from normserve.data.allocation import choose_allocator
from normserve.data.blocks import copy_with_nulls
from normserve.data.dtypes import BFLOAT16, FLOAT32, FLOAT64, Array, DType, is_exact_in_float32
from normserve.data.features import find_column_indices
from normserve.data.layout import Ints
from normserve.data.markers import get_marker_texts
from normserve.data.row_groups import Groups
from normserve.data.tables.group_columns import extract_column_groups
from normserve.data.tables.number_format import NumberFormat
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import FeatureMismatch, InvalidTensor
from normserve.spec.columns import Columns, parse_columns
from normserve.utils.imports import guard_optional_import

if TYPE_CHECKING:
    from normserve.data.tables.table import Table

_TYPE_PROBE_ROWS = 8192
DEFAULT_NUMBER_FORMAT = NumberFormat()


class Matrix:
    """Columns of a frame as one array of shape (rows, columns), with NaN for nulls."""

    def __init__(self, values: Array, *, is_copy: bool = False) -> None:
        self.values = values
        # A copy may be overwritten with the result.
        self.is_copy = is_copy
        # The null mask, in the shape of `values`, or None if there are no nulls.
        self.nulls: Array | None = None

    def set_column(self, column: int, values: Array, nulls: Array | None = None) -> None:
        """Write `values` to `column`. Values where `nulls` is true are ignored."""
        if nulls is None:
            self.values[:, column] = values
            return
        copy_with_nulls(values, nulls, self.values[:, column])
        if self.nulls is None:
            self.nulls = np.zeros(self.values.shape, bool, order="F")
        self.nulls[:, column] = nulls

    def flatten_columns(self, columns: int | slice) -> tuple[Array, Array | None]:
        """Return `columns` concatenated into one contiguous array, and their null mask if any."""
        values = self.values.T[columns].ravel()
        if self.nulls is None:
            return values, None
        nulls = get_result_nulls(values, self.nulls.T[columns].ravel())
        return values, nulls if nulls.any() else None


class FrameAdapter(DataAdapter):
    """Reads only the fitted columns. The other columns are shared with the result."""

    def __init__(self, get_adapter: Callable[[Any], DataAdapter]) -> None:
        self._get_adapter = get_adapter

    @abstractmethod
    def get_column_names(self, frame: Any) -> Columns:
        """Return the column labels of `frame` as strings."""

    @abstractmethod
    def to_table(self, frame: Any, indices: Sequence[int], number_format: NumberFormat) -> Table:
        """Return the columns at `indices` as a `Table`, which parses any column type."""

    @abstractmethod
    def read_columns(
        self,
        frame: Any,
        indices: Sequence[int],
        number_format: NumberFormat = DEFAULT_NUMBER_FORMAT,
    ) -> Matrix:
        """Return the columns at `indices` as numbers. `number_format` applies to text."""

    @abstractmethod
    def replace_columns(self, frame: Any, indices: Sequence[int], result: Matrix) -> Any:
        """Return a copy of `frame` with the columns at `indices` replaced by `result`."""

    @abstractmethod
    def select_columns(self, frame: Any, indices: list[int]) -> Any:
        """Return a frame of the columns at `indices`, in that order."""

    @abstractmethod
    def get_numeric_type_flags(self, frame: Any) -> list[bool]:
        """Return for each column of `frame` whether its dtype is numeric."""

    @abstractmethod
    def is_declared_text(self, frame: Any, index: int) -> bool:
        """Return whether column `index` holds only strings. Even digits are then not fitted."""

    def read_groups(self, frame: Any, names: Columns, by: Columns | None) -> Groups | None:
        """Return the groups in the columns `by`, or None if `frame` has none of them."""
        return extract_column_groups(names, by, frame.__getitem__)

    def unpack(self, schema: InputSchema, data: Any, options: TransformOptions) -> UnpackedBatch:
        schema = schema.member()
        match, matrix, tensor = self._read_input(schema, data, options)
        write_result = partial(
            self._write_result, schema, data, match, matrix, tensor.columns, options
        )
        return UnpackedBatch(tensor, lambda result: write_result(result.data))

    def transform(self, normalizer: Transformer, data: Any, options: TransformOptions) -> Any:
        check_no_out(options)
        normalizer = normalizer.member()
        match, matrix, tensor = self._read_input(normalizer, data, options)
        values = matrix.values
        # Use the input's memory order, which for most frames is column-major.
        if len(values) > 1 and abs(values.strides[0]) <= abs(values.strides[1]):
            dtype = resolve_result_dtype(normalizer, values.dtype, options)
            is_reused = matrix.is_copy and dtype == values.dtype
            options = options._replace(
                out=values if is_reused else self.allocate(values.shape[::-1], dtype).T
            )
        result = transform_tensor(normalizer, tensor, options)
        return self._write_result(normalizer, data, match, matrix, tensor.columns, options, result)

    def read_fit_batch(self, data: Any, mask: Any, reader: FitReader) -> Tensor:
        names = self.get_column_names(data)
        selected_columns = reader.selected_columns
        numeric = reader.numeric_columns
        has_numeric_type = self.get_numeric_type_flags(data)
        candidate_indices = list(range(len(names)))
        left_out: Columns = ()
        groups = self.read_groups(data, names, reader.by)
        if groups is not None:
            candidate_indices = [
                index for index in candidate_indices if names[index] not in (reader.by or ())
            ]
        if selected_columns and should_match_by_name(names, selected_columns):
            table_indices = indices = find_column_indices(selected_columns, names).tolist()
            parse_columns(list(filter(set(selected_columns).__contains__, names)))
        else:
            probe_table = self._build_probe_table(
                data, names, reader.by, reader.number_format
            ).align_names(selected_columns)
            table_indices = candidate_indices
            indices = numeric.find_feature_indices(probe_table)
            left_out = tuple(
                map(probe_table.get_column_label, sorted(set(candidate_indices) - set(indices)))
            )
        if all(has_numeric_type[index] for index in indices):
            is_named = not selected_columns or should_match_by_name(names, selected_columns)
            columns = parse_columns([names[index] for index in indices]) if is_named else None
            tensor = Tensor(self._read_matrix(data, indices).values, columns, left_out=left_out)
        else:
            tensor = numeric.extract_tensor(
                self.to_table(data, table_indices, reader.number_format)
            )
        mask = None if mask is None else self._align_mask(mask, data, names, indices)
        return Tensor.of(tensor, mask=mask, groups=groups)

    def allocate(self, shape: Ints, dtype: DType) -> Array:
        """Allocate an uninitialized array."""
        return choose_allocator(shape, dtype)(shape, dtype)

    def allocate_matrix(self, row_count: int, width: int, dtypes: Iterable[DType]) -> Matrix:
        """Allocate a matrix: float32 if that holds all `dtypes` exactly, and else float64."""
        is_narrow = all(dtype.kind != "b" and is_exact_in_float32(dtype) for dtype in dtypes)
        return Matrix(
            self.allocate((width, row_count), FLOAT32 if is_narrow else FLOAT64).T, is_copy=True
        )

    def read_through_table(
        self, frame: Any, index: int, number_format: NumberFormat
    ) -> tuple[Array, Array | None]:
        """Return the values and null mask of a column of another type, such as decimal or text."""
        values = self.to_table(frame, [index], number_format).extract_numbers([0]).data[:, 0]
        nulls = np.isnan(values)
        return values, nulls if nulls.any() else None

    def _read_matrix(
        self,
        frame: Any,
        indices: Sequence[int],
        number_format: NumberFormat = DEFAULT_NUMBER_FORMAT,
    ) -> Matrix:
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN is invalid.
            return self.read_columns(frame, indices, number_format)

    def _read_numeric_column(
        self, frame: Any, number_format: NumberFormat, index: int
    ) -> Array | None:
        """Return the values of the column at `index`, or None if it is not numeric."""
        is_numeric = self.get_numeric_type_flags(frame)[index] or (
            not self.is_declared_text(frame, index)
            and self.to_table(frame, [index], number_format).is_numeric(0)
        )
        return self._read_matrix(frame, [index], number_format).values if is_numeric else None

    def _is_integer_column(self, frame: Any, indices: Sequence[int], position: int) -> bool:
        return self.to_table(frame, [indices[position]], DEFAULT_NUMBER_FORMAT).has_long_integers(0)

    def _read_input(
        self, schema: InputSchema, frame: Any, options: TransformOptions
    ) -> tuple[ColumnMatch, Matrix, Tensor]:
        if options.columns is not None:
            raise InvalidTensor("A table's columns are named by its header, and not by columns=.")
        names = self.get_column_names(frame)
        fitted = schema.columns
        markers = get_call_markers(schema, options)
        number_format = (
            NumberFormat(na=get_marker_texts(markers)) if markers else DEFAULT_NUMBER_FORMAT
        )
        columns: Columns | None
        if fitted and is_matched_by_name(schema, names, options.direction):
            indices = find_fitted_indices(schema, names, options)
            match = ColumnMatch.from_names(indices)
            columns = (
                fitted if len(indices) == len(fitted) else tuple(names[index] for index in indices)
            )
            read_numbers = partial(self._read_numeric_column, frame, number_format)
            check_empty_columns(schema, names, options, read_numbers)
        else:
            find_numeric = partial(
                self._find_numeric_indices, frame, names, schema.by, number_format
            )
            match = match_by_position(schema, names, options.direction, find_numeric)
            indices = match.indices
            input_columns = [names[index] for index in indices]
            columns = (
                get_default_labels(schema, len(indices)) if fitted else parse_columns(input_columns)
            )
        matrix = self._read_matrix(frame, match.read_indices, number_format)
        check_features_on_last_axis(schema, matrix.values.shape)
        tensor = Tensor(matrix.values, columns, groups=self.read_groups(frame, names, schema.by))
        if options.mask is not None:
            tensor = Tensor.of(tensor, mask=self._align_mask(options.mask, frame, names, indices))
        tensor, matrix.nulls = prepare_nulls(schema, tensor, matrix.nulls, options)
        return match, matrix, tensor

    def _find_numeric_indices(
        self, frame: Any, names: Columns, by: Columns | None, number_format: NumberFormat
    ) -> list[int]:
        from normserve.data.tables.numeric_columns import NumericColumnSelector

        return NumericColumnSelector(by=by).find_feature_indices(
            self._build_probe_table(frame, names, by, number_format)
        )

    def _build_probe_table(
        self, frame: Any, names: Columns, by: Columns | None, number_format: NumberFormat
    ) -> Table:
        """Return a table for detecting numeric columns. Those decided by their dtype are empty."""
        import pyarrow as pa

        numeric = pa.nulls(0, pa.float64())
        non_numeric = pa.nulls(0, pa.struct([]))
        arrays: list[Any] = [None] * len(names)
        for index, has_numeric_type in enumerate(self.get_numeric_type_flags(frame)):
            if has_numeric_type or names[index] in (by or ()):
                arrays[index] = numeric
            elif self.is_declared_text(frame, index):
                arrays[index] = non_numeric
        undecided = [index for index, array in enumerate(arrays) if array is None]
        others = self.to_table(frame, undecided, number_format)
        for index, array in zip(undecided, others.arrays, strict=True):
            arrays[index] = _drop_if_text(others, array)
        return replace(others, arrays=arrays, names=names)

    def _align_mask(self, mask: Any, frame: Any, names: Columns, indices: Sequence[int]) -> Array:
        """Return the part of `mask` for the columns at `indices`. A frame is matched by name."""
        check_mask_index(mask, frame)
        columns = tuple(names[index] for index in indices)
        adapter = self._get_adapter(mask)
        if isinstance(adapter, FrameAdapter) and should_match_by_name(
            mask_columns := adapter.get_column_names(mask), names
        ):
            return adapter._read_matrix(
                mask, find_column_indices(columns, mask_columns).tolist()
            ).values
        mask_tensor = Tensor.of(mask)
        mask_values = mask_tensor.data
        if (
            mask_values.ndim == 2
            and mask_tensor.columns
            and should_match_by_name(mask_tensor.columns, names)
        ):
            return mask_values[:, find_column_indices(columns, mask_tensor.columns)]
        return (
            mask_values[:, indices]
            if mask_values.ndim == 2 and mask_values.shape[1] == len(names)
            else mask_values
        )

    def _write_result(
        self,
        schema: InputSchema,
        frame: Any,
        match: ColumnMatch,
        input_matrix: Matrix,
        columns: Columns | None,
        options: TransformOptions,
        values: Array,
    ) -> Any:
        if values.shape != input_matrix.values.shape:
            raise FeatureMismatch("A normalizer that changes the shape cannot be used on a table.")
        indices = match.indices
        nulls = input_matrix.nulls
        if input_matrix.is_copy:  # Otherwise, all of the columns are floats.
            is_integer_column = partial(self._is_integer_column, frame, indices)
            check_long_integers(schema, columns, values, options, is_integer_column)
        if (
            changed := find_overwritten_columns(schema, columns, len(indices), options)
        ) is not None:
            indices = [indices[index] for index in changed]
            values = values[:, changed]
            nulls = None if nulls is None else nulls[:, changed]
        result = Matrix(values.astype(FLOAT32) if values.dtype == BFLOAT16 else values)
        result.nulls = nulls
        frame = self.replace_columns(frame, indices, result)
        order = get_result_order(schema, match, columns, frame.shape[1], options.direction)
        return frame if order is None else self.select_columns(frame, order)


class ArrowBackedAdapter(FrameAdapter):
    """The base adapter for frames in Arrow format. Results use Arrow's memory pool."""

    def allocate(self, shape: Ints, dtype: DType) -> Array:
        with guard_optional_import("pyarrow", "A table"):
            import pyarrow as pa

        # The pool reuses freed memory. Page faults would take a third of a large apply.
        return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * dtype.itemsize))


def _drop_if_text(table: Table, array: Any) -> Any:
    """Return `array`, or an empty non-numeric array if its first rows are text."""
    import pyarrow as pa

    if len(array) <= _TYPE_PROBE_ROWS:
        return array
    head = replace(
        table, arrays=[array[:_TYPE_PROBE_ROWS]], names=None, row_numbers=range(_TYPE_PROBE_ROWS)
    )
    return pa.nulls(0, pa.struct([])) if head.is_numeric(0) is False else array
