"""The grouping options of a spec, at any nesting level."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from normserve.errors import InvalidSpec
from normserve.kinds.base import Kind
from normserve.kinds.registry import find_kind, split_ungrouped_spec
from normserve.kinds.steps import nested_specs
from normserve.spec.columns import Columns, parse_columns
from normserve.spec.grouping import GROUPING_OPTIONS, NESTED_SPEC_KEYS
from normserve.spec.options import Spec, parse_value, to_json_value
from normserve.utils.messages import format_value


class Grouping(NamedTuple):
    """How a normalizer's rows are grouped. All of its steps share one grouping."""

    by: Columns | None = None
    unseen: str = "error"
    min_count: int = 1
    # In the fit of a recipe, the labels of the steps that are fitted on the pooled data.
    pooled_steps: Columns = ()

    @property
    def non_default_options(self) -> Spec:
        """The options with non-default values, so that an ungrouped spec matches grouped data."""
        defaults = self._field_defaults
        return {key: value for key, value in self._asdict().items() if value != defaults[key]}


class HoistedSpec(NamedTuple):
    """A spec, split into the ungrouped spec and the grouping options."""

    spec: Spec
    grouping: Grouping
    # The list of groups, in a spec with parameters.
    groups: Any
    # For each step in order, whether it or an enclosing recipe has a `by`.
    has_by: list[bool]


def hoist_grouping(kind: type[Kind], spec: Mapping[str, Any]) -> HoistedSpec:
    """Extract the grouping options from `spec` and its nested specs, which must agree on them."""
    parsers = GROUPING_OPTIONS | {"pooled_steps": parse_columns, "groups": lambda groups: groups}
    options: Spec = {}
    has_by: list[bool] = []

    def strip_grouping(kind: type[Kind], part_spec: Spec, inherits_by: bool, depth: int) -> Spec:
        for key in parsers.keys() & part_spec.keys():
            if (value := part_spec.pop(key)) is not None:
                inherits_by |= key == "by"
                _merge_option(options, key, parse_value(key, parsers[key], value))
        if not kind.has_steps or depth > nested_specs.MAX_DEPTH:
            has_by.append(inherits_by)
            return part_spec

        def strip_child(child: object) -> Any:
            if not (isinstance(child, Mapping) and find_kind(child.get("kind"))):
                return child  # The recipe's validation reports the error.
            child_kind, rest = split_ungrouped_spec(child)
            stripped = strip_grouping(child_kind, rest, inherits_by, depth + 1)
            return {"kind": child_kind.kind} | stripped

        for key in [key for key in NESTED_SPEC_KEYS if part_spec.get(key) is not None]:
            is_list = isinstance(part_spec[key], list | tuple)
            part_spec[key] = (
                list(map(strip_child, part_spec[key])) if is_list else strip_child(part_spec[key])
            )
        return part_spec

    rest = strip_grouping(kind, dict(spec), False, 1)
    groups = options.pop("groups", None)
    return HoistedSpec(rest, Grouping(**options), groups, has_by)


def _merge_option(options: Spec, key: str, value: object) -> None:
    first = options.setdefault(key, value)
    if first is not value and to_json_value(first) != to_json_value(value):
        raise InvalidSpec(
            f"A normalizer has one {key}, but the spec has both {format_value(first)} and "
            f"{format_value(value)}. For different groupings, use the members of a multi."
        )


def split_grouping(options: Spec) -> tuple[Spec, Grouping]:
    """Split parsed fit `options` into those of the ungrouped kind, and the grouping."""
    grouping_options = {key: options[key] for key in Grouping._fields if key in options}
    grouping_options |= {
        key: tuple(value) for key, value in grouping_options.items() if isinstance(value, list)
    }
    kind_options = {key: options[key] for key in options if key not in grouping_options}
    return kind_options, Grouping(**grouping_options)


def map_steps(kind: type[Kind], spec: Spec, function: Callable[[str, Spec], Spec]) -> Spec:
    """Return `spec` with `function` applied to each step. A non-recipe `kind` is one step."""
    if kind.has_steps:
        return nested_specs.map_steps(
            nested_specs.validate_recipe({"kind": kind.kind} | spec), function
        )
    return function(kind.kind, {"kind": kind.kind} | spec)
