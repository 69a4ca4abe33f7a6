"""The adapter for Arrow tables and record batches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from normserve.data.adapters.frames import DEFAULT_NUMBER_FORMAT, ArrowBackedAdapter, Matrix
from normserve.data.dtypes import FLOAT64, DType
from normserve.data.tables.number_format import NumberFormat
from normserve.spec.columns import Columns

if TYPE_CHECKING:
    import pyarrow as pa

    from normserve.data.tables.table import Table

type ArrowFrame = pa.Table | pa.RecordBatch

_MIN_LONG_CHUNK_ROWS = 4096


class ArrowAdapter(ArrowBackedAdapter):
    type_names = frozenset({"pyarrow.Table", "pyarrow.RecordBatch"})

    def get_column_names(self, frame: ArrowFrame) -> Columns:
        return tuple(frame.schema.names)

    def get_numeric_type_flags(self, frame: ArrowFrame) -> list[bool]:
        return [_get_numpy_dtype(arrow_type) is not None for arrow_type in frame.schema.types]

    def is_declared_text(self, frame: ArrowFrame, index: int) -> bool:
        from normserve.data.tables.table import is_text

        return is_text(frame.schema.field(index).type)

    def to_table(
        self, frame: ArrowFrame, indices: Sequence[int], number_format: NumberFormat
    ) -> Table:
        from normserve.data.tables.table import Table

        return Table.from_arrow(frame.select(list(indices)), number_format)

    def read_columns(
        self,
        frame: ArrowFrame,
        indices: Sequence[int],
        number_format: NumberFormat = DEFAULT_NUMBER_FORMAT,
    ) -> Matrix:
        from normserve.data.arrow_columns import to_values_and_nulls

        arrays = [frame.column(index) for index in indices]
        # Hashing an Arrow type formats it as a string. Its id suffices for numeric types.
        types = [array.type for array in arrays]
        dtypes = {
            key: _get_numpy_dtype(arrow_type)
            for key, arrow_type in {x.id: x for x in types}.items()
        }
        source_dtypes = [FLOAT64 if dtype is None else dtype for dtype in dtypes.values()]
        matrix = self.allocate_matrix(frame.num_rows, len(indices), source_dtypes)
        for column, (index, array) in enumerate(zip(indices, arrays, strict=True)):
            if dtypes[types[column].id] is None:
                matrix.set_column(column, *self.read_through_table(frame, index, number_format))
            elif not array.null_count and _has_long_chunks(array):
                chunks = [chunk.to_numpy() for chunk in array.chunks]
                np.concatenate(chunks, out=matrix.values[:, column], casting="unsafe")
            else:
                matrix.set_column(column, *to_values_and_nulls(array))
        return matrix

    def select_columns(self, frame: ArrowFrame, indices: list[int]) -> ArrowFrame:
        return frame.select(indices)

    def replace_columns(
        self, frame: ArrowFrame, indices: Sequence[int], result: Matrix
    ) -> ArrowFrame:
        from normserve.data.arrow_columns import to_arrow_array
        from normserve.data.tables.schemas import update_schema_types

        arrays = frame.columns
        for column, index in enumerate(indices):
            arrays[index] = to_arrow_array(*result.flatten_columns(column))
        schema = update_schema_types(frame.schema, [array.type for array in arrays], indices)
        return type(frame).from_arrays(arrays, schema=schema)


def _has_long_chunks(array: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether copying the chunks of `array` is faster than Arrow's `combine_chunks`."""
    return 1 < getattr(array, "num_chunks", 1) <= len(array) // _MIN_LONG_CHUNK_ROWS


def _get_numpy_dtype(arrow_type: pa.DataType) -> DType | None:
    import pyarrow as pa

    is_plain = pa.types.is_floating(arrow_type) or pa.types.is_integer(arrow_type)
    return np.dtype(arrow_type.to_pandas_dtype()) if is_plain else None
