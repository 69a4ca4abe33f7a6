"""Adapters for Polars frames and Series. A Series has no labels, and becomes an array."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from normserve.data.adapters.arrays import ArrayAdapter
from normserve.data.adapters.base import InputSchema
from normserve.data.adapters.frames import DEFAULT_NUMBER_FORMAT, ArrowBackedAdapter, Matrix
from normserve.data.dtypes import DTYPES, FLOAT64, Array, DType
from normserve.data.tables.number_format import NumberFormat
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import FeatureMismatch, InvalidTensor
from normserve.spec.columns import Columns
from normserve.utils.messages import format_value

if TYPE_CHECKING:
    import polars

    from normserve.data.tables.table import Table

_CHUNK_CELLS = 2**15


class PolarsFrameAdapter(ArrowBackedAdapter):
    type_names = frozenset({"polars.DataFrame"})

    def get_column_names(self, frame: polars.DataFrame) -> Columns:
        return tuple(frame.columns)

    def get_numeric_type_flags(self, frame: polars.DataFrame) -> list[bool]:
        return [_get_numpy_dtype(dtype) is not None for dtype in frame.dtypes]

    def is_declared_text(self, frame: polars.DataFrame, index: int) -> bool:
        import polars

        return bool(frame.to_series(index).dtype == polars.String)

    def to_table(
        self, frame: polars.DataFrame, indices: Sequence[int], number_format: NumberFormat
    ) -> Table:
        from normserve.data.tables.frames import convert_polars_column
        from normserve.data.tables.table import Table

        columns = list(map(frame.to_series, indices))
        names = [series.name for series in columns]
        rows = range(1, frame.height + 1)
        return Table(list(map(convert_polars_column, columns)), names, rows, number_format)

    def read_columns(
        self,
        frame: polars.DataFrame,
        indices: Sequence[int],
        number_format: NumberFormat = DEFAULT_NUMBER_FORMAT,
    ) -> Matrix:
        from normserve.data.arrow_columns import to_values_and_nulls

        columns = frame.get_columns()
        types = frame.dtypes
        dtypes = [_get_numpy_dtype(types[index]) for index in indices]
        source_dtypes = [FLOAT64 if dtype is None else dtype for dtype in set(dtypes)]
        matrix = self.allocate_matrix(frame.height, len(indices), source_dtypes)
        for column, (index, dtype) in enumerate(zip(indices, dtypes, strict=True)):
            series = columns[index]
            if dtype is None:
                matrix.set_column(column, *self.read_through_table(frame, index, number_format))
            elif series.null_count():
                matrix.set_column(column, *to_values_and_nulls(series.to_arrow()))
            else:
                matrix.set_column(column, series.to_numpy())
        return matrix

    def select_columns(self, frame: polars.DataFrame, indices: list[int]) -> polars.DataFrame:
        return frame[:, indices]

    def replace_columns(
        self, frame: polars.DataFrame, indices: Sequence[int], result: Matrix
    ) -> polars.DataFrame:
        import polars

        columns = frame.get_columns()
        names = frame.columns
        # A Series is slow to create but fast to slice, so short columns are created in chunks.
        height = len(result.values)
        step = max(1, _CHUNK_CELLS // max(1, height))
        for start in range(0, len(indices), step):
            chunk = _to_series(*result.flatten_columns(slice(start, start + step)))
            for offset, index in enumerate(indices[start : start + step]):
                columns[index] = chunk.slice(offset * height, height).alias(names[index])
        # A list is faster than a dict, but Polars renames a Series in it whose name is empty.
        return polars.DataFrame(dict(zip(names, columns, strict=True)) if "" in names else columns)


class PolarsSeriesAdapter(ArrayAdapter):
    type_names = frozenset({"polars.Series"})

    def to_tensor(self, schema: InputSchema, data: Any, options: TransformOptions) -> Tensor:
        tensor = super().to_tensor(schema, data, options)
        member = schema.member()
        shape = tensor.data.shape
        is_column = data.name and len(shape) == 1 and len(data) > 1 and options.columns is None
        if is_column and member.has_features and member.get_input_axes(shape):
            raise FeatureMismatch(
                f"The Series {format_value(data.name)} is a column, but 1-D data is read as one "
                "row of features. Pass x.to_frame(), or x.to_numpy() if it is a row."
            )
        return tensor

    def needs_schema(self, data: Any) -> bool:
        return bool(data.name)

    def to_array_like(self, data: Any) -> Any:
        import polars

        inner = data.dtype
        while isinstance(inner, polars.Array | polars.List):
            inner = inner.inner
        if inner.is_nested():
            raise InvalidTensor(
                f"The Series {format_value(data.name)} holds {data.dtype}, not numbers."
            )
        # NumPy has no 128-bit integers, and Polars panics on the conversion.
        is_wide = inner.is_integer() and _get_numpy_dtype(inner) is None
        return data.to_list() if is_wide or data.dtype == polars.List else data


def _to_series(values: Array, nulls: Array | None) -> polars.Series:
    import polars

    from normserve.data.arrow_columns import to_arrow_array

    return polars.Series(values if nulls is None else to_arrow_array(values, nulls))


def _get_numpy_dtype(dtype: polars.DataType) -> DType | None:
    return DTYPES.get(type(dtype).__name__.lower())
