"""Converts between records and tables, with the columns that are not numeric."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from normserve.utils.imports import guard_optional_import

with guard_optional_import("pyarrow", "A table"):
    import pyarrow as pa

from normserve.data.dtypes import BFLOAT16, FLOAT32
from normserve.data.tables.number_format import NumberFormat
from normserve.data.tables.records import Record, get_field_keys
from normserve.data.tables.table import Table
from normserve.errors import InvalidData
from normserve.io.codecs.records import RecordBody
from normserve.limits import Limits, MemoryCategory
from normserve.spec.columns import parse_columns
from normserve.utils.messages import format_value

# The size of a cell as a Python object in a dict, without its key.
_CELL_BYTES = 160


def convert_records_to_table(
    records: RecordBody, limits: Limits, *, has_types: bool = True
) -> Table:
    """Return a table with a column for each field. Nested values become their JSON text.

    The `changed_fields` get the result's dtype. Without `has_types`, as for CSV, the numbers in
    the other fields become text, so that a field may mix types.
    """
    keys = get_field_keys(records.rows)
    limits.reserve(MemoryCategory.DECODED, 32 * len(records.rows) * len(keys), "The table")
    changed_types = _get_changed_types(records)
    encoded_types = (dict, list) if has_types else (dict, list, int, float)
    columns = []
    for name, key in keys.items():
        cells = [record.get(key) for record in records.rows]
        try:
            if name in changed_types:
                columns.append(pa.array(cells, changed_types[name]))
            else:
                columns.append(_create_column(cells, encoded_types))
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise InvalidData(
                f"The values of the field {format_value(name)} fit no column type: "
                f"{format_value(str(error))}."
            ) from error
    table = Table.from_arrow(pa.table(columns, parse_columns(list(keys))), NumberFormat())
    changed_indices = [index for index, name in enumerate(keys) if name in changed_types]
    return replace(table, transformed=changed_indices)


def _get_changed_types(records: RecordBody) -> dict[str, pa.DataType]:
    if records.transformed is None:
        return {}
    dtype = records.transformed.data.dtype
    arrow_type = pa.from_numpy_dtype(FLOAT32 if dtype == BFLOAT16 else dtype.newbyteorder("="))
    return dict.fromkeys(records.changed_fields, arrow_type)


def _create_column(cells: list[Any], encoded_types: tuple[type, ...]) -> pa.Array:
    """Return an Arrow array in which the cells of `encoded_types` are JSON text."""
    cells = [json.dumps(cell) if isinstance(cell, encoded_types) else cell for cell in cells]
    is_integer = {int, type(None)}.issuperset(map(type, cells))
    # Arrow infers int64 for all integers.
    is_uint64 = is_integer and max(filter(None, cells), default=0) >= 2**63
    return pa.array(cells, pa.uint64() if is_uint64 else None)


def parse_numeric_columns(table: Table) -> Table:
    """Return a CSV result with numbers for each text column in which all cells are numeric."""
    # The markers of `na` apply only to the transformed columns.
    number_format = replace(table.number_format, na=())
    arrays = list(table.arrays)
    for index in set(range(len(arrays))).difference(table.transformed):
        with suppress(InvalidData):  # The column has a cell that is not a number.
            arrays[index] = (
                Table([arrays[index]], None, table.row_numbers, number_format)
                .convert_numeric_text()
                .arrays[0]
            )
    return replace(table, arrays=arrays)


def convert_table_to_records(table: Table, limits: Limits) -> list[Record]:
    """Return a record for each row. Dates, decimals and other types that JSON lacks become text."""
    arrow_table = table.to_arrow()
    names = parse_columns(arrow_table.column_names)
    row_bytes = sum(_CELL_BYTES + len(name) for name in names)
    limits.reserve(
        MemoryCategory.RESULT, row_bytes * len(table.row_numbers) + 8 * table.nbytes, "The records"
    )
    columns = []
    for name, column in zip(names, arrow_table.columns, strict=True):
        try:
            is_temporal = pa.types.is_timestamp(column.type) or pa.types.is_time(column.type)
            cells = (column.cast(pa.string()) if is_temporal else column).to_pylist()
            columns.append(list(map(_convert_to_json_value, cells)))
        except (pa.ArrowException, OverflowError, ValueError, KeyError) as error:
            raise InvalidData(
                f"JSON cannot hold the column {format_value(name)}: {format_value(str(error))}."
            ) from error
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _convert_to_json_value(cell: object) -> Any:
    match cell:
        case float() if not math.isfinite(cell):
            return None if math.isnan(cell) else json.dumps(cell)
        case None | int() | float() | str():
            return cell
        case list() | tuple():
            return list(map(_convert_to_json_value, cell))
        case dict():
            return {key: _convert_to_json_value(value) for key, value in cell.items()}
        case bytes():
            return cell.decode()
    return str(cell)
