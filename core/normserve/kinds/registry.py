"""The registry of kinds and presets, and the lookup of a spec's kind."""

from collections.abc import Callable, Mapping
from typing import Any

from normserve.errors import InvalidSpec
from normserve.kinds.base import Kind
from normserve.normalizer import Normalizer
from normserve.spec.grouping import GROUPING_OPTIONS, walk_specs
from normserve.spec.options import OneOf, Spec, parse_value
from normserve.utils.imports import KINDS_GROUP, EntryPoints
from normserve.utils.messages import format_value, format_values

PRESETS: dict[str, Spec] = {
    # RGB, from 0 to 255.
    "imagenet": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "rescale": 1 / 255},
    # BGR, from 0 to 255. With `reverse_channels`, the input is RGB.
    "vgg16": {"mean": [103.939, 116.779, 123.68], "std": 1},
    # Its std comes from the option `bits`.
    "zero_to_one": {"mean": 0},
}


def expand_preset(spec: Mapping[str, Any]) -> Spec:
    """Return the image spec for a `spec` of the form `{"preset": name, ...}`."""
    options = dict(spec)
    name = parse_value("preset", OneOf(*PRESETS), options.pop("preset"))
    if name == "zero_to_one":
        bits = options.pop("bits", 8)
        if type(bits) is not int or not 1 <= bits <= 32:
            raise InvalidSpec(
                f"bits must be an integer from 1 to 32, but got {format_value(bits)}."
            )
        options.setdefault("std", 2**bits - 1)
    return {"kind": "image"} | PRESETS[name] | options


KINDS: dict[str, type[Kind]] = {}
# Functions that wrap a kind. They import this module, so `kinds/__init__.py` registers them.
WRAPPERS: dict[str, Callable[[type[Kind]], type[Kind]]] = {}
_GROUP_KEYS = frozenset((*GROUPING_OPTIONS, "groups"))


def register_kind[KindClass: type[Kind]](kind: KindClass) -> KindClass:
    """Register `kind` for specs and files in this process. The plugin interface is provisional."""
    if KINDS.setdefault(kind.kind, kind) is not kind:
        raise InvalidSpec(f"The kind {kind.kind!r} is already registered. Choose another name.")
    return kind


_plugins = EntryPoints(KINDS_GROUP, register_kind)


def load_kinds() -> dict[str, type[Kind]]:
    """Return `KINDS`, after loading the installed plugins into it."""
    _plugins.load()
    return KINDS


def find_kind(name: object) -> type[Kind] | None:
    """Return the kind for `name`, or None if it is not registered in this process."""
    if _parse_kind_list(name):
        name = "chain"
    return load_kinds().get(name) if isinstance(name, str) else None


def _parse_kind_list(name: object) -> list[str] | None:
    """Return the kinds in a `name` such as `fill,log1p,standardize`, or in a list of names."""
    names = name.split(",") if isinstance(name, str) and "," in name else name
    if isinstance(names, list | tuple) and all(isinstance(item, str) for item in names):
        return [item.strip() for item in names]
    return None


def parse_spec_list(value: Any) -> tuple[Spec, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(v, Mapping) for v in value):
        raise ValueError("a list of specs")
    return tuple(value)


def _build_chain_spec(names: list[str], options: Spec) -> Spec:
    """Return the spec of a chain of `names`. Each of `options` goes to the step that has it.

    Options that the chain itself has stay with the chain.
    """
    steps: list[Spec] = [{"kind": name} for name in names]
    if "steps" in options:  # Present when a fit is extended.
        steps = [dict(step) for step in parse_value("steps", parse_spec_list, options.pop("steps"))]
        if (listed := [step.get("kind") for step in steps]) != names:
            raise InvalidSpec(
                f"kind lists {format_values(names)}, but steps has {format_values(listed)}."
            )
    fields = [split_ungrouped_spec(step)[0].get_spec_fields() for step in steps]
    chain: Spec = {"steps": steps}
    for key, value in options.items():
        is_chain_option = key in KINDS["chain"].get_spec_fields()
        matching_steps = [
            step for step, step_fields in zip(steps, fields, strict=True) if key in step_fields
        ]
        if len(matching_steps) > 1 and not is_chain_option:
            raise InvalidSpec(
                f"Several steps have the option {key}. Use kind=chain, with a separate spec for "
                "each step."
            )
        target = chain if is_chain_option or not matching_steps else matching_steps[0]
        target[key] = value
    return chain


def from_spec(spec: Mapping[str, Any]) -> Normalizer:
    """Return a normalizer with given parameters.

    >>> from_spec({"kind": "standardize", "mean": [50], "std": [4]}).apply([[44.0]]).tolist()
    [[-1.5]]
    """
    kind, rest = split_spec(spec)
    return kind.from_spec(rest)


def preset(name: str, **options: Any) -> Normalizer:
    """Return the preset `name`. The `options` are those of the `image` kind."""
    return from_spec({"preset": name, **options})


def split_spec(spec: Any) -> tuple[type[Kind], Spec]:
    """Return the kind of `spec`, grouped if it has grouping options, and its remaining keys."""
    kind, rest = split_ungrouped_spec(spec)
    if any(_has_group_options(part) for part in walk_specs(rest | {"kind": kind.kind})):
        return select_kind_variant(kind), rest
    unset = (_GROUP_KEYS & rest.keys()) - kind.get_spec_fields().keys()
    return kind, {key: value for key, value in rest.items() if key not in unset}


def select_kind_variant(kind: type[Kind], has_groups: bool = True) -> type[Kind]:
    """Return the grouped variant of `kind` if `has_groups`, and otherwise `kind`."""
    return WRAPPERS["groups"](kind) if has_groups else kind


def _has_group_options(part: Mapping[str, object]) -> bool:
    keys = {key for key in _GROUP_KEYS & part.keys() if part[key] is not None}
    # A plugin may define an unrelated option with one of these names.
    kind = find_kind(part.get("kind")) if keys else None
    return bool(keys - kind.get_spec_fields().keys() if kind else keys)


def split_ungrouped_spec(spec: Any) -> tuple[type[Kind], Spec]:
    """Return the registered kind that `spec` names, and the remaining keys of `spec`."""
    if not isinstance(spec, Mapping):
        raise InvalidSpec(f"A spec is a map with a kind, but got {format_value(spec)}.")
    rest = expand_preset(spec) if "preset" in spec else dict(spec)
    name = rest.pop("kind", None)
    if (kind := find_kind(name)) is None:
        problem = "kind is required" if name is None else f"There is no kind {format_value(name)}"
        raise InvalidSpec(f"{problem}. Choose one of {', '.join(load_kinds())}.")
    names = _parse_kind_list(name)
    return kind, _build_chain_spec(names, rest) if names else rest
