"""The `multi` kind: named normalizers for a model's features and labels, or for several inputs."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, Field, replace
from functools import cache
from typing import Any, Self

from normserve.data.adapters.base import Watcher
from normserve.data.dtypes import Array
from normserve.data.layout import Ints
from normserve.data.markers import add_markers, get_spec_markers
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import Direction, TransformOptions
from normserve.engine.form import Formula
from normserve.engine.plan import Plan, PlanRequest
from normserve.errors import InvalidData, InvalidSpec, LimitExceeded, UnknownMember
from normserve.kinds.base import Kind
from normserve.kinds.identity import Identity
from normserve.kinds.registry import from_spec, select_kind_variant, split_spec
from normserve.kinds.stateless import StatelessKind
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.spec.options import Spec, option, to_json_value
from normserve.stats.summary import ColumnSummary, MultiSummary, Summary
from normserve.utils.messages import format_value, format_values, prefix_member_errors

MAX_MEMBERS = 4096


def _parse_member_specs(value: object) -> dict[str, Spec]:
    if not isinstance(value, list | tuple) or not all(
        isinstance(spec, Mapping) and isinstance(spec.get("name"), str) and spec["name"]
        for spec in value
    ):
        raise InvalidSpec(
            f"members must be a list of specs, each with a name, but got {format_value(value)}."
        )
    if len(value) > MAX_MEMBERS:
        raise LimitExceeded(
            f"A multi may have at most {MAX_MEMBERS} members, but got {len(value)}."
        )
    specs = {
        spec["name"]: {key: item for key, item in spec.items() if key != "name"} for spec in value
    }
    if len(specs) < len(value) or not all(name.isprintable() for name in specs):
        names = format_values(spec["name"] for spec in value)
        raise InvalidSpec(f"Member names must be unique and printable, but are {names}.")
    if any(spec.get("kind") == Multi.kind for spec in specs.values()):
        raise InvalidSpec("A multi cannot be a member. Add its members to the outer multi instead.")
    return specs


def get_member_specs(spec: Mapping[str, Any]) -> dict[Any, Spec]:
    """Return the member specs of `spec` by name, if any. `spec` need not be validated."""
    listed = spec.get("members")
    members = listed if isinstance(listed, list | tuple) else ()
    return {member.get("name"): dict(member) for member in members if isinstance(member, Mapping)}


def get_reading_options(spec: Mapping[str, Any]) -> Spec:
    """Return the options of a fitted `spec` that determine how its data is read and split.

    `columns` is excluded, because a fit must read a new column in order to reject it.
    """
    keys = ("name", "kind", "feature_axis", "layout", "dimensions", "by", "na")
    members = list(map(get_reading_options, get_member_specs(spec).values()))
    options = {key: spec[key] for key in keys if key in spec}
    if members:
        options["members"] = members
    return options


def parse_members(value: object) -> dict[str, Normalizer]:
    """Parse `value`, which is a list of named specs or a map from names to normalizers."""
    if isinstance(value, Mapping) and all(
        isinstance(member, Normalizer) for member in value.values()
    ):
        _parse_member_specs([{"name": name, "kind": member.kind} for name, member in value.items()])
        return dict(value)
    members = {}
    for name, spec in _parse_member_specs(value).items():
        with prefix_member_errors(name):
            members[name] = from_spec(spec)
    return members


class Multi(Kind):
    """Named members of any other kind, which are used together or individually."""

    kind = "multi"
    summary_class = MultiSummary
    takes_members = True

    members: Mapping[str, Normalizer] = option(parse_members, MISSING)

    def __post_init__(self) -> None:
        super().__post_init__()
        member_warnings = [
            f"{name}: {warning}"
            for name, member in self.members.items()
            for warning in member.warnings
        ]
        self._set_frozen_field("warnings", tuple(dict.fromkeys([*self.warnings, *member_warnings])))
        summaries = {
            name: member.summary for name, member in self.members.items() if member.summary
        }
        if summaries:
            specs = [
                {"name": name} | (summaries[name].fit_spec if name in summaries else member.spec)
                for name, member in self.members.items()
            ]
            options = self.parse_fit_options({"members": specs})
            self._set_frozen_field(
                "summary", MultiSummary(self.kind, self.get_summary_options(options), summaries)
            )

        flags = {member.quantiles_exact for member in self.members.values()} - {None}
        self._set_frozen_field("quantiles_exact", all(flags) if flags else None)

    @property
    def named_members(self) -> Mapping[str, Normalizer]:
        return self.members

    def member(self, name: str | None = None) -> Normalizer:
        return self.members[_resolve_member_name(name, self.members)]

    def get_unsplittable_axes(self, shape: Ints) -> Ints:
        return self.member().get_unsplittable_axes(shape)

    def build_formula(self, direction: Direction, rank: int) -> Formula:
        return self.member().build_formula(direction, rank)

    def get_settings(self) -> Spec:
        members = [{"name": name} | member.get_settings() for name, member in self.members.items()]
        return {"kind": self.kind, "members": members}

    def get_brief_settings(self, *, is_hashed: bool = False) -> Spec:
        members = [
            {"name": name} | member.get_brief_settings(is_hashed=is_hashed)
            for name, member in self.members.items()
        ]
        return {"kind": self.kind, "members": members}

    def warm_up(self) -> None:
        for member in self.members.values():
            member.warm_up()

    def with_watchers(self, watchers: Mapping[str, Watcher]) -> Self:
        members = {
            name: member.with_watchers({"": watchers[name]}) if name in watchers else member
            for name, member in self.members.items()
        }
        # A multi with one member also accepts that member's data directly.
        sole_watcher = watchers.get(next(iter(members))) if len(members) == 1 else None
        watched = super().with_watchers({"": sole_watcher} if sole_watcher else {})
        watched._set_frozen_field("members", members)
        return watched

    def strip_for_serving(self) -> Normalizer:
        members = {name: member.strip_for_serving() for name, member in self.members.items()}
        return replace(self, members=members) if self.group_count else self

    def get_plan(
        self,
        data: Array,
        options: TransformOptions,
        on_cache_miss: Callable[[Any], None] | None = None,
    ) -> Plan:
        return self.member().get_plan(data, options, on_cache_miss)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return (sum(math.prod(member.feature_shape) for member in self.members.values()),)

    @classmethod
    @cache
    def get_spec_fields(cls) -> dict[str, Field[Any]]:
        # `columns`, `clip` and `dtype` are options of the members.
        return {"members": super().get_spec_fields()["members"]}

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        return super().from_spec(_move_markers_to_members(spec))

    @classmethod
    def get_summary_options(cls, fit_options: Spec) -> Spec:
        # Only the options of a member that is fitted have a `select` key.
        members = [
            Kind.get_summary_options(spec) if "select" in spec else spec
            for spec in fit_options["members"]
        ]
        return {"members": to_json_value(members)}

    @classmethod
    def is_fittable(cls) -> bool:
        return True

    @classmethod
    def parse_fit_options(cls, spec: Mapping[str, Any]) -> Spec:
        """Parse the options of each member of `spec`. A fully specified member is not fitted."""
        spec = _move_markers_to_members(spec)
        cls._check_keys(spec)
        members = []
        for name, member_spec in _parse_member_specs(spec.get("members")).items():
            with prefix_member_errors(name):
                kind, rest = split_spec(member_spec)
                options = (
                    kind.from_spec(rest).spec
                    if kind.is_fully_specified(rest)
                    else kind.parse_fit_options(rest)
                )
            members.append({"name": name, "kind": kind.kind} | options)
        return {"members": members}

    @classmethod
    def summarize(cls, batch: Batch, fit_options: Spec, limits: Limits | None) -> Summary:
        specs = _parse_member_specs(fit_options["members"])
        tensors = {_resolve_member_name(None, specs): batch} if isinstance(batch, Tensor) else batch
        summaries = {}
        for name, tensor in tensors.items():
            kind, options = split_spec(specs[_resolve_member_name(name, specs)])
            if tensor.is_empty_list:
                continue
            with prefix_member_errors(name):
                if not kind.is_fully_specified(options):
                    member_kind = select_kind_variant(kind, tensor.groups is not None)
                    summaries[name] = member_kind.summarize(tensor, options, limits)
                elif issubclass(kind, StatelessKind) and "columns" not in options:
                    summaries[name] = kind.summarize_columns(
                        tensor, kind.parse_fit_options(options)
                    )
                elif _is_stateless_recipe(kind, options):
                    summaries[name] = Identity.summarize_columns(
                        tensor, Identity.parse_fit_options({})
                    )
        return MultiSummary(cls.kind, cls.get_summary_options(fit_options), summaries)

    @classmethod
    def from_summary(cls, summary: MultiSummary) -> Self:
        members = {}
        for name, spec in _parse_member_specs(summary.options["members"]).items():
            kind, options = split_spec(spec)
            with prefix_member_errors(name):
                member_summary = summary.members.get(name)
                if isinstance(member_summary, ColumnSummary) and kind.has_steps:
                    members[name] = kind.from_spec(options | {"columns": member_summary.columns})
                elif member_summary is not None:
                    member_summary = member_summary.finalize()
                    member_kind = select_kind_variant(kind, member_summary.has_groups)
                    members[name] = member_kind.from_summary(member_summary)
                elif kind.is_fully_specified(options):
                    members[name] = kind.from_spec(options)
                else:
                    raise InvalidData("There is no data to fit.")
        return cls(members=members)

    def _build_plan(self, request: PlanRequest) -> Plan:
        return self.member()._build_plan(request)


def _is_stateless_recipe(kind: type[Kind], options: Spec) -> bool:
    """Return whether a fully specified member is a recipe for any columns of the last axis."""
    is_along_columns = kind.has_steps and options["feature_axis"] == -1
    return is_along_columns and not kind.from_spec(options).feature_shape


def _move_markers_to_members(spec: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a multi's `spec` without `na`, whose markers are added to each member's."""
    if "na" not in spec:
        return spec
    markers = get_spec_markers(spec)
    members = [
        add_markers({"name": name} | member_spec, markers)
        for name, member_spec in _parse_member_specs(spec.get("members")).items()
    ]
    return {key: value for key, value in spec.items() if key != "na"} | {"members": members}


def _resolve_member_name(name: str | None, member_names: Collection[str]) -> str:
    """Return `name` if it is in `member_names`. It may be None if there is only one member."""
    if name is None and len(member_names) == 1:
        return next(iter(member_names))
    if name is None or name not in member_names:
        problem = (
            "Select a member with member="
            if name is None
            else f"There is no member {format_value(name)}"
        )
        raise UnknownMember(
            f"{problem}. The members are: {format_values(member_names, 64) or 'none'}."
        )
    return name
