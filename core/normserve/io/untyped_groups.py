"""Parses the groups of files without types, such as CSV, in which "7.0" means the number 7."""

from dataclasses import replace

import numpy as np

from normserve.data.row_groups import Groups, Keys
from normserve.data.string_array import StringArray
from normserve.data.tables.numeric_columns import NumericColumnSelector
from normserve.data.tables.table import Table
from normserve.data.tensor import Tensor
from normserve.engine.groups.index import GroupIndex
from normserve.engine.groups.names import strip_zero_fractions
from normserve.errors import InvalidGroup
from normserve.utils.messages import format_values


class FileColumnSelector(NumericColumnSelector):
    """Selects the columns of a file's tables for a fit, and parses groups that have no type."""

    def extract_tensor(self, table: Table | Tensor) -> Tensor:
        tensor = super().extract_tensor(table)
        if tensor.groups is None or not tensor.groups.is_untyped:
            return tensor
        return replace(tensor, groups=_parse_untyped_groups(tensor.groups))


def _parse_untyped_groups(groups: Groups) -> Groups:
    """Return the groups of a CSV file or a workbook for a fit, with "7.0" read as 7."""
    return replace(groups, columns=tuple(map(_parse_untyped_column, groups.columns)))


def _parse_untyped_column(keys: Keys) -> Keys:
    stripped = strip_zero_fractions(keys)
    if stripped is keys or not (
        isinstance(keys, StringArray) and isinstance(stripped, StringArray)
    ):
        return keys
    # A program formats all numbers alike, so a column with both "7" and "7.0" is probably text.
    indices = np.flatnonzero(stripped.ends != keys.ends)
    rows, lengths = GroupIndex.create().add(Groups((stripped[indices],))), keys.lengths[indices]
    representatives = np.empty(rows.max() + 1, np.intp)
    representatives[rows] = np.arange(len(rows))
    if (conflicts := np.flatnonzero(lengths != lengths[representatives[rows]])).size:
        pair = indices[[conflicts[0], representatives[rows[conflicts[0]]]]]
        raise InvalidGroup(
            f"The groups {format_values(keys[pair].tolist())} are equal as numbers but differ as "
            "text, and the file has no types. Use one format for them, or a file with types, such "
            "as Parquet."
        )
    return stripped
