"""Rejects results in which float64 has rounded an integer that the normalizer only copies."""

from collections.abc import Callable

import numpy as np

from normserve.data.adapters.base import InputSchema
from normserve.data.adapters.column_matching import find_overwritten_columns
from normserve.data.dtypes import Array
from normserve.data.transform_options import TransformOptions
from normserve.errors import InvalidData
from normserve.spec.columns import Columns
from normserve.utils.messages import format_value

_FLOAT64_INTEGER_LIMIT = 2.0**53


def check_long_integers(
    schema: InputSchema,
    columns: Columns | None,
    result: Array,
    options: TransformOptions,
    is_integer_column: Callable[[int], bool],
) -> None:
    """Raise `InvalidData` if a copied integer column of `result` has a value of 2^53 or more.

    `is_integer_column` tells whether the input had integers at a column index of `result`.
    """
    is_float_requested = options.dtype is not None and options.dtype.kind not in "iu"
    if is_float_requested or result.itemsize < 8 or not result.size:
        return
    indices = schema.get_copied_indices(columns, result.shape[1])
    if not indices or not _has_long_values(result):
        return
    if find_overwritten_columns(schema, columns, result.shape[1], options) == []:
        return
    for index in indices:
        if _has_long_values(result[:, index]) and is_integer_column(index):
            raise InvalidData(
                f"The column {format_value(columns[index] if columns else index)} has integers of "
                f"2^53 or more, which this {schema.kind} would round to float64. Fit with a "
                "select that omits the column, or pass dtype=float64 to accept the rounding."
            )


def _has_long_values(values: Array) -> bool:
    low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    return max(-float(low), float(high)) >= _FLOAT64_INTEGER_LIMIT
