"""Validates and traverses the nested spec of a recipe."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from normserve.errors import InvalidSpec, LimitExceeded
from normserve.kinds.registry import parse_spec_list, split_spec
from normserve.spec import options
from normserve.spec.columns import Columns, parse_columns
from normserve.spec.options import Spec, parse_value
from normserve.utils.messages import format_values, prefix_errors

MAX_STEPS, MAX_DEPTH = 1024, 8
# A step may need a table as wide as the whole recipe.
MAX_STEPS_TIMES_FEATURES = 2**24

# The keys that contain nested specs, each with the noun that step labels use.
CHILDREN = {"chain": {"steps": "step"}, "per_column": {"branches": "branch", "rest": "rest"}}
ORDERS = options.OneOf("input", "branches")

type Selection = Columns | tuple[int, ...]


def parse_nested_spec(value: object) -> Spec:
    if not isinstance(value, Mapping):
        raise ValueError("a spec")
    return dict(value)


def parse_selection(value: object) -> Selection:
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple | range) or not len(items):
        raise ValueError("a list of names or of positions")
    if isinstance(items[0], str):
        return parse_columns(items)
    if len(items) > MAX_STEPS_TIMES_FEATURES:
        raise ValueError("a shorter list")
    try:
        positions = tuple(map(options.count, items))
    except ValueError:
        raise ValueError("all names, or all positions from 0") from None
    if len(set(positions)) < len(positions):
        raise ValueError("unique")
    return positions


def join_path(path: str, part: str) -> str:
    return f"{path}, {part}" if path else part


def format_label(path: str, spec: Spec) -> str:
    return f"{path} ({spec['kind']})"


def iter_children(spec: Spec, path: str) -> Iterator[tuple[str, str, Spec]]:
    """Yield the key, the path and the spec of each child of a `chain` or `per_column` `spec`."""
    for key, noun in CHILDREN[spec["kind"]].items():
        if key != "rest":
            for number, child in enumerate(spec.get(key) or (), 1):
                yield key, join_path(path, f"{noun} {number}"), child
        elif spec.get(key) is not None:
            yield key, join_path(path, noun), spec[key]


def validate_recipe(recipe: Spec) -> Spec:
    """Return `recipe` with its structure validated. The options of its steps are not parsed."""
    count = 0

    def validate(spec: Spec, path: str, depth: int) -> Spec:
        nonlocal count
        if spec["kind"] not in CHILDREN:
            count += 1
            if count > MAX_STEPS:
                raise LimitExceeded(
                    f"A recipe may have {MAX_STEPS} steps, but {path} exceeds that."
                )
            return spec
        if depth > MAX_DEPTH:
            raise LimitExceeded(f"A recipe may be nested {MAX_DEPTH} deep, but {path} is deeper.")
        with prefix_errors(f"In {format_label(path, spec)}" if path else f"In the {spec['kind']}"):
            result = _parse_recipe_options(spec, is_nested=bool(path))
        for key, child_path, child in iter_children(spec, path):
            with prefix_errors(f"In {child_path}"):
                child = _parse_child(key, child)
            child = validate(child, child_path, depth + 1)
            result[key] = child if key == "rest" else [*result[key], child]
        return result

    return validate(recipe, "", 1)


def _parse_recipe_options(spec: Spec, *, is_nested: bool) -> Spec:
    """Parse the options of a `chain` or `per_column` `spec`, and omit its children."""
    keys = CHILDREN[spec["kind"]]
    parsed = {
        key: value for key, value in spec.items() if value is not None or key == "feature_axis"
    }
    allowed = {"kind", "columns", "clip", "feature_axis", *keys}
    if "rest" in keys:
        allowed.add("order")
    if is_nested and (unknown := parsed.keys() - allowed):
        raise InvalidSpec(
            f"A nested recipe has no option {format_values(sorted(unknown, key=str))}."
        )
    for key, parse in (
        ("order", ORDERS),
        ("clip", options.parse_clip),
        ("rest", parse_nested_spec),
    ):
        if key in parsed:
            parsed[key] = parse_value(key, parse, parsed[key])
    list_key = next(iter(keys))
    if (
        not parse_value(list_key, parse_spec_list, parsed.get(list_key, ()))
        and "rest" not in parsed
    ):
        raise InvalidSpec(f"{list_key} must list at least one spec.")
    return parsed | {list_key: []}


def _parse_child(key: str, spec: Spec) -> Spec:
    kind, rest = split_spec(spec)
    if kind.kind not in CHILDREN and not kind.can_be_step:
        raise InvalidSpec(f"{kind.kind} cannot be part of a recipe.")
    for name in ("dtype", "select", "na", "empty_columns"):
        if rest.pop(name, None) is not None:
            raise InvalidSpec(
                f"{name} is an option of the outermost recipe, and not of a step or a branch."
            )
    columns = rest.pop("columns", None)
    if columns is None and key == "branches":
        raise InvalidSpec("A branch needs columns: a list of names or of positions.")
    selection = (
        {} if columns is None else {"columns": parse_value("columns", parse_selection, columns)}
    )
    return selection | {"kind": kind.kind} | rest


def map_steps(spec: Spec, function: Callable[[str, Spec], Spec], path: str = "") -> Spec:
    """Return a validated recipe `spec` with each step replaced by `function(label, step_spec)`.

    `step_spec` has no `columns`. Errors from `function` are prefixed with the step's label.
    """
    if spec["kind"] not in CHILDREN:
        with prefix_errors(f"In {format_label(path, spec)}"):
            step_spec = function(
                format_label(path, spec), {k: v for k, v in spec.items() if k != "columns"}
            )
        return ({"columns": spec["columns"]} if "columns" in spec else {}) | step_spec
    result: Spec = spec | {next(iter(CHILDREN[spec["kind"]])): []}
    for key, child_path, child in iter_children(spec, path):
        if "feature_axis" in spec and (child["kind"] in CHILDREN or _has_axis(child)):
            child = {"feature_axis": spec["feature_axis"]} | child
            child = {"kind": child["kind"]} | child
        mapped = map_steps(child, function, child_path)
        if mapped["kind"] in CHILDREN:
            mapped.pop("feature_axis", None)  # Its steps have inherited it.
        result[key] = mapped if key == "rest" else [*result[key], mapped]
    return result


def _has_axis(spec: Spec) -> bool:
    return "feature_axis" in split_spec({"kind": spec["kind"]})[0].get_spec_fields()


def iter_labeled_parts(spec: Spec, path: str = "") -> Iterator[tuple[str, Spec]]:
    """Yield the label and the spec of every nested spec of a validated `spec`, at any depth."""
    for _, child_path, child in iter_children(spec, path) if spec["kind"] in CHILDREN else ():
        yield format_label(child_path, child), child
        yield from iter_labeled_parts(child, child_path)


def list_parts(spec: Spec) -> list[Spec]:
    return [part for _, part in iter_labeled_parts(spec)]


class InputRequirements(NamedTuple):
    """The constraints on a recipe's input that follow from its spec."""

    names: Columns = ()
    # The minimum number of columns, or the exact number if `is_fixed`.
    width: int = 0
    is_fixed: bool = False
    # Whether a step applies to all remaining columns.
    takes_others: bool = False
    by_position: bool = False

    @property
    def lacks_names(self) -> bool:
        """Whether it names some columns, and has steps for others whose names are unknown."""
        names_all = self.is_fixed and self.width == len(self.names)
        return bool(self.names) and self.takes_others and not names_all


def infer_requirements(
    spec: Spec, get_width: Callable[[str], int], path: str = ""
) -> InputRequirements:
    """Return the input requirements of `spec`.

    `get_width` returns the feature count of a step by its label, or 0 if that is unknown.
    """
    if spec["kind"] not in CHILDREN:
        width = get_width(format_label(path, spec))
        return InputRequirements((), width, width > 0, takes_others=True)
    names: dict[str, None] = {}
    width = fixed = claimed = 0
    takes_others = by_position = False
    for key, child_path, child in iter_children(spec, path):
        selection = child.get("columns")
        if selection is None:
            child_needs = infer_requirements(child, get_width, child_path)
            offset = claimed if key == "rest" else 0
            names |= dict.fromkeys(child_needs.names)
            width = max(width, child_needs.width + offset)
            if not fixed and child_needs.is_fixed:
                fixed = child_needs.width + offset
            takes_others |= child_needs.takes_others
            by_position |= child_needs.by_position
        elif isinstance(selection[0], str):
            names |= dict.fromkeys(selection)
        else:
            width = max(width, max(selection) + 1)
            by_position = True
        claimed += len(selection or ())
        if key == "steps" and has_branch_order(child):
            break  # Later steps get reordered columns.
    return InputRequirements(tuple(names), fixed or width, fixed > 0, takes_others, by_position)


def is_reordering(spec: Spec) -> bool:
    return spec["kind"] in CHILDREN and spec.get("order") == "branches"


def has_branch_order(spec: Spec) -> bool:
    """Return whether `spec`, or any nested spec, has `order` set to `branches`."""
    return any(is_reordering(part) for part in [spec, *list_parts(spec)])


def check_size(spec: Spec, feature_count: int) -> None:
    step_count = sum(part["kind"] not in CHILDREN or "clip" in part for part in list_parts(spec))
    if step_count * feature_count > MAX_STEPS_TIMES_FEATURES:
        raise LimitExceeded(
            "A recipe's step count times its feature count may be at most "
            f"{MAX_STEPS_TIMES_FEATURES}, but it has {step_count} steps and {feature_count} "
            "features."
        )
