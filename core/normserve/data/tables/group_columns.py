"""Extracts the group of each row from named columns or record fields."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from normserve.data.row_groups import Groups, to_keys
from normserve.errors import InvalidGroup
from normserve.spec.columns import Columns
from normserve.utils.messages import (
    format_value,
    format_values,
    prefix_errors,
    suggest_close_matches,
)


def extract_column_groups(
    names: Collection[str], by: Columns | None, get_column: Callable[[str], Any]
) -> Groups | None:
    """Return the groups in the `by` columns, or None if `names` contains none of them."""
    if not by or len(missing := [name for name in by if name not in names]) == len(by):
        return None
    if missing:
        raise build_missing_groups_error(tuple(missing), "", names)
    keys = []
    for name in by:
        with prefix_errors(f"In the column {format_value(name)}"):
            if sum(other == name for other in names) > 1:
                raise InvalidGroup("There are several columns with this name.")
            keys.append(to_keys(get_column(name)))
    return Groups(tuple(keys))


def extract_record_groups(
    rows: Sequence[dict[Any, Any]], by: Columns | None, first_record_number: int = 1
) -> Groups | None:
    """Return the groups in the `by` fields, or None if no record has any of those."""
    if not by:
        return None
    try:
        return Groups(tuple([to_keys([row[name] for row in rows]) for name in by]))
    except KeyError:
        if not any(name in row for row in rows for name in by):
            return None
    number, name = next(
        (n, field)
        for n, row in enumerate(rows, first_record_number)
        for field in by
        if field not in row
    )
    raise InvalidGroup(
        f"Record {number} lacks the field {format_value(name)}, which holds its group."
    )


def build_missing_groups_error(
    by: Columns | None, options: str, names: Collection[str] = ()
) -> InvalidGroup:
    """Return the error for data whose column `names` lack the group columns `by`.

    `options` names the options that can also supply the groups.
    """
    if not by:
        return InvalidGroup(f"The data has no groups. Set the group of each row with {options}.")
    hint = f" Add it, or give {options}." if options else ""
    return InvalidGroup(
        f"The data lacks the column {format_values(by)}, which holds the group of each "
        f"row.{suggest_close_matches(by, names)}{hint}"
    )
