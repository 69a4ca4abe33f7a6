"""Pickles as a call of `normserve._unpickle` on a stored form. See docs/format.md."""

import copyreg
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pkgutil import resolve_name
from typing import Any

from normserve.data.adapters.base import Watcher
from normserve.data.row_groups import Groups
from normserve.data.string_array import StringArray
from normserve.data.tensor import Tensor
from normserve.errors import UnsupportedFormat
from normserve.kinds.base import Kind
from normserve.kinds.multi import get_member_specs
from normserve.kinds.registry import find_kind, load_kinds
from normserve.limits import TRUSTED_LIMITS
from normserve.normalizer import Normalizer
from normserve.serializer.container import Serializer, strip_training_values
from normserve.serializer.native import NativeStrategy, dumps_summary, loads_summary
from normserve.spec.grouping import walk_specs
from normserve.stats.summary import Summary
from normserve.utils.pickling import Reduction, reduce_to_stored

PICKLE_FORMAT = 1
# A plugin's strategy may drop the statistics and the warnings.
_NATIVE_SERIALIZER = Serializer([NativeStrategy()])


def _unpickle(format_number: int, type_name: str, *arguments: object) -> Any:
    """Rebuild a pickled value. Pickles name this function, so its path and name never change."""
    if format_number != PICKLE_FORMAT:
        raise UnsupportedFormat(
            f"The pickle has format {format_number}, but this release reads format "
            f"{PICKLE_FORMAT}. Upgrade normserve."
        )
    return _LOADERS[type_name](*arguments)


_unpickle.__module__ = "normserve"


def create_reduction(type_name: str, *arguments: object) -> Reduction:
    """Return the reduction that calls the loader of `type_name` with `arguments`."""
    return _unpickle, (PICKLE_FORMAT, type_name, *arguments)


@reduce_to_stored.register(Normalizer)
def reduce_normalizer(normalizer: Normalizer, *, summary: bool = False) -> Reduction:
    """Return the reduction of `normalizer`, with its training values only if `summary` is true."""
    if _is_plugin(type(normalizer)):
        return _reduce_plugin(normalizer if summary else strip_training_values(normalizer))
    members = normalizer.get_members("")
    return create_reduction(
        "normalizer",
        _NATIVE_SERIALIZER.dumps(normalizer, summary=summary),
        _find_plugin_kinds(normalizer.get_brief_settings()),
        {name: member.watcher for name, member in members.items() if member.watcher},
    )


def _reduce_plugin(normalizer: Any) -> Reduction:
    """Reduce by class and fields: a plugin may be unregistered, or have fields outside its spec."""
    state = {
        field.name: getattr(normalizer, field.name) for field in fields(normalizer) if field.init
    }
    state["watcher"] = normalizer.watcher
    return copyreg.__newobj__, (type(normalizer),), state  # type: ignore[attr-defined]


def _load_normalizer(
    blob: bytes, plugin_kinds: Iterable[type[Kind]], watchers: Mapping[str, Watcher]
) -> Normalizer:
    _register_missing_kinds(plugin_kinds)
    normalizer = _NATIVE_SERIALIZER.loads(blob, limits=TRUSTED_LIMITS)
    return normalizer.with_watchers(watchers) if watchers else normalizer


@reduce_to_stored.register(Summary)
def _reduce_summary(summary: Summary) -> Reduction:
    return create_reduction("summary", dumps_summary(summary), _find_plugin_kinds(summary.fit_spec))


def _load_summary(blob: bytes, plugin_kinds: Iterable[type[Kind]]) -> Summary:
    _register_missing_kinds(plugin_kinds)
    return loads_summary(blob, limits=TRUSTED_LIMITS)


def _is_plugin(kind: type) -> bool:
    return not kind.__module__.startswith("normserve.")


def _find_plugin_kinds(spec: Mapping[str, Any]) -> list[type[Kind]]:
    """Return the plugin classes that `spec` names, so that unpickling imports their modules."""
    specs = (spec, *get_member_specs(spec).values())
    kinds = (find_kind(part.get("kind")) for member in specs for part in walk_specs(member))
    return [kind for kind in dict.fromkeys(kinds) if kind and _is_plugin(kind)]


def _register_missing_kinds(kinds: Iterable[type[Kind]]) -> None:
    for kind in kinds:
        load_kinds().setdefault(kind.kind, kind)


def _reduce_tensor(tensor: Tensor) -> Reduction:
    """Leave the arrays to NumPy's own pickling, which can transfer them without a copy."""
    groups = None if tensor.groups is None else _groups_to_tuple(tensor.groups)
    return create_reduction(
        "tensor", tensor.data, tensor.columns, tensor.mask, tensor.left_out, tensor.context, groups
    )


def _load_tensor(*arguments: Any) -> Tensor:
    data, columns, mask, left_out, context, groups = arguments
    groups = None if groups is None else _groups_from_tuple(*groups)
    return Tensor(data, columns, mask, left_out, context, groups)


def _groups_to_tuple(groups: Groups) -> tuple[Any, ...]:
    columns = [
        (keys.data, keys.starts, keys.ends) if isinstance(keys, StringArray) else keys
        for keys in groups.columns
    ]
    return columns, groups.labels, groups.is_untyped, groups.index, groups.dimension


def _groups_from_tuple(columns: list[Any], *attributes: Any) -> Groups:
    keys = tuple(
        StringArray(*column) if isinstance(column, tuple) else column for column in columns
    )
    return Groups(keys, *attributes)


def _create_torch_module(is_multi: bool) -> Any:
    """Return an empty module, which the pickle's state initializes. Only this imports torch."""
    return resolve_name("normserve.interop.torch.modules:create_empty_module")(is_multi)


_LOADERS: dict[str, Callable[..., Any]] = {
    "normalizer": _load_normalizer,
    "summary": _load_summary,
    "tensor": _load_tensor,
    "torch module": _create_torch_module,
}
copyreg.pickle(Tensor, _reduce_tensor)
