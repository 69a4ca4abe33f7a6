"""Converts pandas and Polars columns to the Arrow arrays that a `Table` holds."""

from contextlib import suppress
from typing import Any

import numpy as np

from normserve.utils.imports import guard_optional_import

with guard_optional_import("pyarrow", "A table"):
    import pyarrow as pa

from typing import TYPE_CHECKING

from normserve.data.dtypes import FLOAT64
from normserve.data.python_values import read_cells

if TYPE_CHECKING:
    import polars as pl


def convert_pandas_column(column: Any) -> pa.Array:
    """Convert `column`, a NumPy or pandas extension array, to an Arrow array."""
    import pandas

    if isinstance(column.dtype, pandas.SparseDtype):
        column = column.to_dense()
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        dtype = FLOAT64 if column.itemsize > FLOAT64.itemsize else column.dtype.newbyteorder("=")
        return pa.array(column.astype(dtype, copy=False))
    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        return pa.array(column, from_pandas=True)
    with suppress(ValueError):  # Numbers of several types, or integers of more than 64 bits.
        return pa.array(read_cells(list(column), ValueError)[0])
    # Mixed objects, such as numbers and one string. Arrow strings cannot hold lone surrogates.
    cells = [str(cell).encode(errors="replace") for cell in column]
    return pa.array(cells, pa.string(), mask=np.asarray(pandas.isna(column)))


def convert_polars_column(series: pl.Series) -> pa.Array:
    """Convert `series` to an Arrow array. Nested and object columns become null structs."""
    import polars

    dtype = series.dtype
    if dtype.is_nested() or dtype.is_object():
        return pa.nulls(len(series), pa.struct([]))
    if dtype.is_integer() and str(dtype).endswith("128"):  # Arrow has no such integers.
        narrow = series.cast(polars.Int64, strict=False)
        fits = narrow.null_count() == series.null_count()
        series = narrow if fits else series.cast(polars.Float64)
    return series.to_arrow()
