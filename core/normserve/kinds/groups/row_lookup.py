"""Maps each row of a call's data to its row in the parameter tables."""

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.layout import Ints
from normserve.data.row_groups import Groups, check_group_count
from normserve.data.tables.group_columns import build_missing_groups_error
from normserve.data.transform_options import TransformOptions
from normserve.engine.groups.names import GroupNames
from normserve.errors import InvalidGroup
from normserve.kinds.groups.grouping import Grouping
from normserve.utils.messages import format_value, format_values


def resolve_call_rows(
    names: GroupNames,
    grouping: Grouping,
    shape: Ints,
    column_groups: Groups | None,
    options: TransformOptions,
) -> tuple[Array, int]:
    """Return `lookup_rows` of `column_groups`, `options.groups` or `options.group`."""
    groups, group = options.groups, options.group
    if sum(source is not None for source in (groups, group, column_groups)) > 1:
        column_option = f"the column {format_values(grouping.by)}, " if grouping.by else ""
        raise InvalidGroup(
            f"The groups are specified more than once. Use only one of {column_option}groups= and "
            "group=."
        )
    if group is not None:
        [row], unseen_count = lookup_rows(
            names, grouping, Groups.from_name(group, names.column_count)
        )
        return np.full(shape[0], row), unseen_count * shape[0]
    if groups is None:
        groups = column_groups
    if groups is not None:
        check_group_count(len(groups), shape)
    if not shape[0]:
        return np.empty(0, np.int64), 0
    if groups is None:
        raise build_missing_groups_error(grouping.by, "groups= or group=")
    return lookup_rows(names, grouping, groups)


def lookup_rows(names: GroupNames, grouping: Grouping, groups: Groups) -> tuple[Array, int]:
    """Return the table row of each of `groups`, and the number of unseen groups.

    An unseen group gets the last row, which has the pooled parameters.
    """
    groups = groups.align_columns(grouping.by, names.column_count)
    rows, unseen_count = names.find_rows(groups)
    if not unseen_count:
        return rows, 0
    unseen_indices = np.flatnonzero(rows < 0)
    groups[unseen_indices].check_no_fractions()
    if grouping.unseen != "pooled":
        [name] = groups[unseen_indices[:1]].tolist()
        is_null = name is None or (isinstance(name, tuple) and None in name)
        problem = "is null or empty" if is_null else f"is not among the {len(names)} fitted groups"
        others = f" {unseen_count - 1} more rows have no known group." if unseen_count > 1 else ""
        raise InvalidGroup(
            f"The group {format_value(name)} at index {unseen_indices[0]} {problem}.{others} To "
            "use the pooled statistics for such rows, fit with unseen=pooled."
        )
    rows[unseen_indices] = len(names)
    return rows, unseen_count
