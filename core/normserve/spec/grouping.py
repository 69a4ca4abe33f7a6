"""The options that define how a fit groups its rows."""

from collections.abc import Iterator, Mapping
from typing import Any

from normserve.spec import options
from normserve.spec.columns import Columns, parse_columns
from normserve.spec.options import Option

MAX_BY_COLUMNS = 8
# The keys under which a recipe has nested specs.
NESTED_SPEC_KEYS = ("steps", "branches", "rest")
# Exceeds the maximum depth of a recipe.
_MAX_SEARCH_DEPTH = 16


def parse_by(value: object) -> Columns:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError("a column's name or a list of names (for each row's group, use groups=)")
    if not 1 <= len(names) <= MAX_BY_COLUMNS:
        raise ValueError(f"from 1 to {MAX_BY_COLUMNS} names")
    return parse_columns(names)


def parse_min_count(value: object) -> int:
    if (count := options.count(value)) < 1:
        raise ValueError("at least 1")
    return count


GROUPING_OPTIONS = {
    "by": Option(parse_by, "The columns whose values say which group a row is in."),
    "unseen": Option(
        options.OneOf("error", "pooled"),
        "What a group gets that the fit did not see: an error, or the statistics of all the data.",
    ),
    "min_count": Option(
        parse_min_count,
        "A group with fewer values of a feature gets the statistics of all the data.",
    ),
}


def walk_specs(
    spec: Mapping[str, Any], depth: int = _MAX_SEARCH_DEPTH
) -> Iterator[Mapping[str, Any]]:
    """Yield the unvalidated `spec`, and then its steps and branches down to `depth`."""
    yield spec
    for nested in (spec[key] for key in NESTED_SPEC_KEYS if depth and key in spec):
        for part in nested if isinstance(nested, list | tuple) else [nested]:
            if isinstance(part, Mapping):
                yield from walk_specs(part, depth - 1)


def get_pooled_spec(spec: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the ungrouped spec in the `pooled` keys of a full or brief `spec`, if any."""

    def inline_pooled(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(inline_pooled, part))
        ungrouped = {
            key: inline_pooled(value) if key in NESTED_SPEC_KEYS else value
            for key, value in part.items()
        }
        pooled = ungrouped.pop("pooled", {})
        return ungrouped | pooled

    if not any("pooled" in part for part in walk_specs(spec)):
        return None
    group_keys = (*GROUPING_OPTIONS, "groups", "group_count")
    return {key: value for key, value in inline_pooled(spec).items() if key not in group_keys}
