"""JSON descriptions of a normalizer and of its groups, for the server and the command line."""

from typing import Any

import numpy as np

from normserve.errors import InvalidGroup
from normserve.kinds.groups.grouped import Grouped
from normserve.normalizer import Normalizer
from normserve.spec.options import to_json_value

MAX_DESCRIBED_GROUPS = 1000


def describe_normalizer(normalizer: Normalizer) -> dict[str, Any]:
    has_many_groups = normalizer.group_count > MAX_DESCRIBED_GROUPS
    return {
        "spec": to_json_value(normalizer.get_brief_settings())
        if has_many_groups
        else normalizer.spec,
        "stats": normalizer.stats,
        "quantiles_exact": normalizer.quantiles_exact,
        "origin": normalizer.origin and normalizer.origin.describe(),
    }


# A page ends early once it has about this many parameter values.
_MAX_PAGE_VALUES = 2**20


def list_group_page(
    normalizer: Normalizer, start: int, limit: int, group: object = None
) -> tuple[list[dict[str, Any]], int | None]:
    """Return up to `limit` groups from row `start`, and the first row of the next page.

    If `group` is set, return only that group.
    """
    if not isinstance(normalizer, Grouped):
        raise InvalidGroup(f"This {normalizer.kind} has no per-group statistics.")
    names, steps = normalizer.names, normalizer.group_steps.values()
    value_count = sum(values.size for step in steps for values in step.get_parameters(0).values())
    if group is not None:
        start, limit = names.index(group), 1
    page_size = max(1, min(limit, _MAX_PAGE_VALUES // value_count))
    rows = np.arange(start, min(start + page_size, len(names)))
    items = [
        {"group": name, "row": row, "spec": to_json_value(normalizer.get_group_settings(row))}
        for name, row in zip(names.get_names(rows), rows.tolist(), strict=True)
    ]
    end = start + len(items)
    return items, end if group is None and end < len(names) else None
