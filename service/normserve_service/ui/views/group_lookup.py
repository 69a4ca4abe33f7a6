"""The view model of the group lookup."""

import json
import math

from normserve.drift.baseline import build_baseline, is_watchable
from normserve.errors import InvalidGroup
from normserve.normalizer import Normalizer

_MAX_SUGGESTIONS, _MAX_DISPLAYED_FEATURES = 12, 200


def format_group_name(name: object) -> str:
    """Return the group `name` in the syntax of queries and forms."""
    return json.dumps(name, ensure_ascii=False) if isinstance(name, tuple) else str(name)


def get_first_group(normalizer: Normalizer) -> str | None:
    return format_group_name(normalizer.groups[0]) if normalizer.groups else None


def look_up_group(normalizer: Normalizer, group_name: str) -> dict[str, object] | None:
    """Return the first few group names, and the parameters of `group_name` if it is not empty."""
    if (names := normalizer.groups) is None:
        return None
    view = {
        "count": len(names),
        "first": list(map(format_group_name, names[:_MAX_SUGGESTIONS])),
        "search": group_name,
    }
    if not group_name:
        return view
    try:
        row, group_normalizer = names.index(group_name), normalizer.group(group_name)
    except InvalidGroup as error:
        return view | {"error": str(error)}
    table, columns = group_normalizer.get_parameter_table(), group_normalizer.columns
    fitted = build_baseline(group_normalizer, "") if is_watchable(group_normalizer) else None
    features = [
        {
            "name": columns[index % len(columns)] if columns else index,
            "values": [float(values[index]) for values in table.values()],
            "span": float(fitted.high[index]) - float(fitted.low[index]) if fitted else None,
        }
        for index in range(min(math.prod(group_normalizer.feature_shape), _MAX_DISPLAYED_FEATURES))
    ]
    return view | {"row": row, "parameters": list(table), "features": features}
