"""Loads the pickles of releases up to a43e087, which name internal classes and their fields.

After moving or renaming a class, update its value in `RELEASED_PATHS`. After renaming a field of a
normalizer or a summary, add it to `RENAMED_FIELDS`. The keys of both are stored data, and never
change. These fields need no entry:

- Those of a kind's spec, which are matched by their spec key.
- Those of `Moments` and `Origin`, whose names are keys of the stored format.
- Those of all other classes in the core, which are restored by position. If such a signature
  changes, rename the class, and point its old path at a function with the old signature.
"""

from dataclasses import fields
from typing import Any, Self

from normserve.normalizer import Normalizer
from normserve.serializer.module_aliases import AliasFinder
from normserve.stats.summary import Summary
from normserve.utils.pickling import restore_fields

# From `module:name` in a released pickle to the current `module:name`.
RELEASED_PATHS = {
    "normserve.arrays.groups:Groups": "normserve.data.row_groups:Groups",
    "normserve.arrays.texts:Texts": "normserve.data.string_array:StringArray",
    "normserve.engine.groups.names:GroupNames": "normserve.engine.groups.names:GroupNames",
    "normserve.interop.torch.modules:_Multi": "normserve.interop.torch.modules:_MultiModule",
    "normserve.interop.torch.modules:_Single": "normserve.interop.torch.modules:_SingleModule",
    "normserve.kinds.affine:Affine": "normserve.kinds.affine:Affine",
    "normserve.kinds.clip:Clip": "normserve.kinds.clip:Clip",
    "normserve.kinds.fill:Fill": "normserve.kinds.fill:Fill",
    "normserve.kinds.functions:Asinh": "normserve.kinds.functions:Asinh",
    "normserve.kinds.functions:Log": "normserve.kinds.functions:Log",
    "normserve.kinds.functions:Log1p": "normserve.kinds.functions:Log1p",
    "normserve.kinds.functions:Logit": "normserve.kinds.functions:Logit",
    "normserve.kinds.functions:Sqrt": "normserve.kinds.functions:Sqrt",
    "normserve.kinds.functions:Symlog": "normserve.kinds.functions:Symlog",
    "normserve.kinds.groups.grouped:_blank": "normserve.kinds.groups.grouped:create_empty_grouped",
    "normserve.kinds.groups.grouping:Grouping": "normserve.kinds.groups.grouping:Grouping",
    "normserve.kinds.groups.step:GroupStep": "normserve.kinds.groups.step:GroupStep",
    "normserve.kinds.identity:Identity": "normserve.kinds.identity:Identity",
    "normserve.kinds.image:Image": "normserve.kinds.image:Image",
    "normserve.kinds.maxabs:MaxAbs": "normserve.kinds.maxabs:MaxAbs",
    "normserve.kinds.minmax:MinMax": "normserve.kinds.minmax:MinMax",
    "normserve.kinds.multi:Multi": "normserve.kinds.multi:Multi",
    "normserve.kinds.power:Power": "normserve.kinds.power:Power",
    "normserve.kinds.quantile:Quantile": "normserve.kinds.quantile:Quantile",
    "normserve.kinds.recipes:Chain": "normserve.kinds.recipes:Chain",
    "normserve.kinds.recipes:PerColumn": "normserve.kinds.recipes:PerColumn",
    "normserve.kinds.robust:Robust": "normserve.kinds.robust:Robust",
    "normserve.kinds.samplewise:PerSample": "normserve.kinds.samplewise:PerSample",
    "normserve.kinds.samplewise:Unit": "normserve.kinds.samplewise:Unit",
    "normserve.kinds.standardize:Standardize": "normserve.kinds.standardize:Standardize",
    "normserve.stats.group_quantiles:GroupQuantiles": (
        "normserve.stats.group_quantiles:GroupQuantiles"
    ),
    "normserve.stats.group_sample:GroupSample": "normserve.stats.grouped_summary:GroupSample",
    "normserve.stats.grouped_summary:GroupPart": "normserve.stats.grouped_summary:GroupPart",
    "normserve.stats.grouped_summary:GroupedSummary": (
        "normserve.stats.grouped_summary:GroupedSummary"
    ),
    "normserve.stats.grouped_summary:Measures": "normserve.stats.grouped_summary:GroupStatistics",
    "normserve.stats.moments:Moments": "normserve.stats.moments:Moments",
    "normserve.stats.quantiles:Quantiles": "normserve.stats.quantiles:Quantiles",
    "normserve.stats.recipe_summary:RecipeSummary": "normserve.stats.recipe_summary:RecipeSummary",
    "normserve.stats.summary:FeatureSummary": "normserve.stats.summary:FeatureSummary",
    "normserve.stats.summary:MultiSummary": "normserve.stats.summary:MultiSummary",
    "normserve.origin:Origin": "normserve.origin:Origin",
    # A torch module is rebuilt from its normalizer, so its programs are discarded.
    "normserve.interop.torch.programs:Programs": f"{__name__}:Record",
    "normserve.interop.torch.programs:Program": f"{__name__}:TupleRecord",
    "normserve.interop.torch.programs:Instruction": f"{__name__}:TupleRecord",
    # Public classes and functions, which a pickle names by their internal path.
    "normserve.limits:Limits": "normserve:Limits",
    "normserve.normalizer:Normalizer": "normserve:Normalizer",
    "normserve.stats.summary:Summary": "normserve:Summary",
    "normserve.tensor:Tensor": "normserve:Tensor",
    "normserve.fitting:fit": "normserve:fit",
    "normserve.fitting:from_summary": "normserve:from_summary",
    "normserve.fitting:summarize": "normserve:summarize",
    "normserve.formats:dumps": "normserve:dumps",
    "normserve.formats:load": "normserve:load",
    "normserve.formats:loads": "normserve:loads",
    "normserve.formats:save": "normserve:save",
    "normserve.serializer.summaries:dumps_summary": "normserve:dumps_summary",
    "normserve.serializer.summaries:loads_summary": "normserve:loads_summary",
    "normserve.kinds.registry:from_spec": "normserve:from_spec",
    "normserve.kinds.registry:preset": "normserve:preset",
    "normserve.codecs.tensor_files:dumps_tensor": "normserve:dumps_tensor",
    "normserve.codecs.tensor_files:load_tensor": "normserve:load_tensor",
    "normserve.codecs.tensor_files:loads_tensor": "normserve:loads_tensor",
    "normserve.codecs.tensor_files:save_tensor": "normserve:save_tensor",
    "normserve.interop.sklearn.importing:from_sklearn": "normserve:from_sklearn",
    # Clients, followers and watched normalizers. Their attributes are restored unchanged.
    "normserve_client.clients:Client": "normserve_client:Client",
    "normserve_client.clients:AsyncClient": "normserve_client:AsyncClient",
    "normserve_client.following:Follower": "normserve_client:Follower",
    "normserve_client.following:AsyncFollower": "normserve_client:AsyncFollower",
    "normserve_client.following:Loaded": "normserve_client:Loaded",
    "normserve_client.watching:Watch": "normserve_client.watching:Watch",
    "normserve_client.watching:_revived": "normserve_client.watching:_restore_watch",
}
# By a current class or base class, from a field's name in a released pickle to its current name.
RENAMED_FIELDS: dict[type, dict[str, str]] = {}


class Record:
    """Receives the attributes of an instance whose class is not needed."""


class TupleRecord(tuple[Any, ...]):
    """Receives the items of a named tuple whose class is not needed."""

    def __new__(cls, *items: object) -> Self:
        return super().__new__(cls, items)


def rename_fields(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Return the `state` of a released pickle under the current field names of `cls`."""
    current_names: dict[str, str] = {}
    if issubclass(cls, Normalizer):
        current_names = {key: field.name for key, field in cls.get_spec_fields().items()}
    for base in reversed(cls.__mro__):
        current_names |= RENAMED_FIELDS.get(base, {})
    return {current_names.get(name, name): value for name, value in state.items()}


@restore_fields.register(Summary)
def _call_constructor(value: Any, state: dict[str, Any]) -> None:
    """Initialize `value`, which recomputes the caches in `state` and fills in newer fields."""
    state = rename_fields(type(value), state)
    names = (field.name for field in fields(value) if field.init and field.name in state)
    value.__init__(**{name: state[name] for name in names})


@restore_fields.register(Normalizer)
def _restore_normalizer(normalizer: Normalizer, state: dict[str, Any]) -> None:
    _call_constructor(normalizer, state)
    object.__setattr__(normalizer, "watcher", state.get("watcher"))


def convert_module_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the `state` of a released torch module in the form that its `__setstate__` takes."""
    attributes = dict(state)
    for derived_name in ("kind", "groups", "_follows_casts"):
        attributes.pop(derived_name, None)
    digest = attributes.pop("digest")
    if "_places" in attributes:
        member_names = list(attributes.pop("_places"))
        return {"digest": digest, "member_names": member_names, "attributes": attributes}
    return {
        "normalizer": vars(attributes.pop("_programs"))["_normalizer"],
        "dtype": attributes.pop("_asked_dtype"),
        "model_dtype": attributes.pop("_model_dtype"),
        "attributes": attributes,
    }


AliasFinder(RELEASED_PATHS).install()
