"""The columns of a Hive-partitioned data set, which are directory names such as `site=3`."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from normserve.data.tables.records import as_dicts
from normserve.io.codecs.records import RecordBody
from normserve.spec.columns import Columns

if TYPE_CHECKING:
    from normserve.data.tables.table import Table

type PartitionValue = int | float | str | None
type Partition = Mapping[str, PartitionValue]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")


def is_partition_name(name: str) -> bool:
    return name.find("=") > 0


def list_partition_columns(path: Path) -> Columns:
    """Return the keys of the consecutive `key=value` directories directly above `path`."""
    names = takewhile(is_partition_name, reversed(path.absolute().parent.parts))
    return tuple(unquote(name.partition("=")[0]) for name in names)[::-1]


def parse_partition(path: Path, features: Columns | None, by: Columns | None) -> Partition:
    """Return the values in `path` for `features` and `by`. The innermost directory wins."""
    partition: dict[str, PartitionValue] = {}
    for name in filter(is_partition_name, path.absolute().parent.parts):
        key, text = map(unquote, name.split("=", 1))
        if key in (by or ()) or key in (features or ()):
            partition[key] = _parse_value(text, is_group=key in (by or ()))
    return partition


def _parse_value(text: str, *, is_group: bool) -> PartitionValue:
    if text == _NULL:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if not is_group:
        with suppress(ValueError):
            return float(text)
    return text


def add_table_columns(table: Table, partition: Partition) -> Table:
    """Return `table` with a constant column for each item of `partition`."""
    if not partition or table.names is None:
        return table
    import pyarrow as pa

    arrays = list(table.arrays)
    schema = table.schema
    for name, value in partition.items():
        arrays.append(pa.repeat(value, len(table.row_numbers)))
        schema = None if schema is None else schema.append(pa.field(name, arrays[-1].type))
    return replace(table, arrays=arrays, names=[*table.names, *partition], schema=schema)


def drop_table_columns(table: Table, names: Collection[str]) -> Table:
    """Return `table` without the columns `names`, which must not have been transformed."""
    if not names or table.names is None:
        return table
    indices = [index for index, name in enumerate(table.names) if name not in names]
    schema = table.schema
    for name in names if schema is not None else ():
        schema = schema.remove(schema.get_field_index(name))
    return replace(
        table,
        arrays=[table.arrays[index] for index in indices],
        names=[table.names[index] for index in indices],
        transformed=[indices.index(index) for index in table.transformed],
        schema=schema,
    )


def add_record_fields(records: RecordBody, partition: Partition) -> RecordBody:
    """Return `records` with a field for each item of `partition`."""
    if not partition:
        return records
    return replace(records, rows=[{**partition, **row} for row in as_dicts(records.rows)])


def drop_record_fields(records: RecordBody, names: Collection[str]) -> RecordBody:
    if not names:
        return records
    rows = [{key: row[key] for key in row if key not in names} for row in records.rows]
    return replace(records, rows=rows)
