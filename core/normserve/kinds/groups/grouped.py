"""A normalizer with per-group parameters."""

from collections.abc import Callable, Mapping
from dataclasses import Field, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.data.features import Dimensions
from normserve.data.layout import Ints
from normserve.data.row_groups import Groups
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import TransformOptions
from normserve.engine.groups.names import GroupNames
from normserve.engine.plan import Plan, PlanRequest
from normserve.errors import InvalidGroup, InvalidSpec
from normserve.kinds.base import Kind
from normserve.kinds.groups import row_lookup
from normserve.kinds.groups.adapters import KindAdapter, create_adapter
from normserve.kinds.groups.grouping import Grouping, hoist_grouping, map_steps, split_grouping
from normserve.kinds.groups.step import GroupStep
from normserve.kinds.groups.summarization import (
    attach_groups,
    extract_group_columns,
    summarize_groups,
    summarize_normalized_sample,
)
from normserve.kinds.registry import from_spec
from normserve.kinds.stepped import SteppedKind
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.ties import add_tie_snapping
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.spec.columns import Columns
from normserve.spec.options import FeatureAxis, Spec, to_json_value
from normserve.stats.expectation import Expectation
from normserve.stats.grouped_summary import GroupedSummary
from normserve.stats.summary import FeatureSummary, Summary
from normserve.utils.messages import format_value, format_values
from normserve.utils.pickling import Reduction


class Grouped(SteppedKind):
    """A kind or a recipe in which some steps look up their parameters by each row's group.

    `get_grouped_kind` creates a subclass per kind, and exposes the kind's options and parameters as
    attributes.
    """

    has_features = True
    fits_tables = True
    summary_class = GroupedSummary
    plain_kind: ClassVar[type[Kind]]
    _adapter: ClassVar[KindAdapter]

    # Has the pooled parameters, or those of the first group if the spec has no `pooled`.
    plain: Normalizer
    # By step label. A kind that is not a recipe has one step, whose label is the kind's name.
    group_steps: Mapping[str, GroupStep]
    names: GroupNames
    grouping: Grouping

    def __post_init__(self) -> None:
        self._set_frozen_field("_token", object())
        for name in ("columns", "clip", "dtype", "na", "empty_columns"):
            self._set_frozen_field(name, getattr(self.plain, name))
        if overlap := set(self.by or ()) & set(self.plain.input_columns or ()):
            raise InvalidSpec(
                f"The column {format_values(sorted(overlap))} is both in by and a feature."
            )
        if self.by and len(self.by) != self.names.column_count:
            raise InvalidSpec(
                f"by has {len(self.by)} columns, but each group has {self.names.column_count} "
                "values."
            )
        if self.allows_unseen_groups and not self.has_pooled:
            raise InvalidSpec(
                "unseen=pooled needs the pooled parameters, but the spec has no pooled."
            )

    def __getattr__(self, name: str) -> Any:
        if "plain" in vars(self) and not name.startswith("_"):
            if name in Grouping._fields:
                return getattr(self.grouping, name)
            if name in self.plain.get_spec_fields():
                step = self.group_steps.get(self.kind)
                values = step.get_parameters(slice(-1)) if step else self.get_settings()
                return values[name] if name in values else getattr(self.plain, name)
        raise AttributeError(f"This {self.kind} has no attribute {name!r}.")

    def _reduce_to_empty(self) -> Reduction:
        return create_empty_grouped, (self.plain_kind,)

    def __repr__(self) -> str:
        by = f"by={format_values(self.by)}, " if self.by else ""
        return f"{self.plain_kind.__name__}({by}{len(self.names)} groups)"

    @property
    def groups(self) -> GroupNames:
        return self.names

    @property
    def by(self) -> Columns | None:
        return self.grouping.by

    @property
    def allows_unseen_groups(self) -> bool:
        return self.grouping.unseen == "pooled"

    @property
    def has_pooled(self) -> bool:
        """Whether the pooled parameters are known, as they are after any fit."""
        return all(step.has_pooled for step in self.group_steps.values())

    @property
    def pooled(self) -> Normalizer | None:
        return self.plain if self.has_pooled else None

    def group(self, name: Any) -> Normalizer:
        return from_spec(self.get_group_settings(self.names.index(name)))

    def get_group_settings(self, row: int) -> Spec:
        """Return the ungrouped spec of the group at `row`."""
        return self._map_group_steps(lambda step, spec: spec | step.get_settings(row))

    def group_rows(self, groups: Any) -> Array:
        return row_lookup.lookup_rows(self.names, self.grouping, Groups.from_values(groups))[0]

    def get_settings(self) -> Spec:
        settings = self._build_settings(lambda step: step.get_settings(slice(-1)))
        return settings | {"groups": self.names}

    def get_brief_settings(self, *, is_hashed: bool = False) -> Spec:
        if is_hashed:
            return self._build_settings(lambda step: step.digests) | {"groups": self.names.digest}
        return self._build_settings(lambda _: {}) | {"group_count": len(self.names)}

    def _build_settings(self, get_parameters: Callable[[GroupStep], Spec]) -> Spec:
        def build_step_spec(step: GroupStep, spec: Spec) -> Spec:
            step_spec = {"kind": spec["kind"]} | get_parameters(step)
            step_spec |= {key: value for key, value in spec.items() if key not in step.tables}
            return step_spec | ({"pooled": step.get_settings(-1)} if step.has_pooled else {})

        return self._map_group_steps(build_step_spec) | self._grouping_settings

    def _map_group_steps(self, function: Callable[[GroupStep, Spec], Spec]) -> Spec:
        steps = self.group_steps
        return map_steps(
            self.plain_kind,
            self.plain.get_settings(),
            lambda label, spec: function(steps[label], spec) if label in steps else spec,
        )

    @property
    def _grouping_settings(self) -> Spec:
        by, unseen, min_count, _ = self.grouping
        return ({"by": by} if by else {}) | {"unseen": unseen, "min_count": min_count}

    def get_option_values(self) -> Spec:
        values: Spec = self.plain.get_option_values() | to_json_value(self._grouping_settings)
        return values

    @cached_property
    def pipeline(self) -> StepPipeline:
        return self._add_group_forms(self._adapter.build_pipeline(self.plain))

    def get_pipeline(self, width: int, columns: Columns | None) -> StepPipeline:
        plain_pipeline = self._adapter.build_pipeline(self.plain, width)
        is_cached = plain_pipeline.shape == self.pipeline.shape
        pipeline = self.pipeline if is_cached else self._add_group_forms(plain_pipeline)
        by = tuple(name for name in self.by or () if name in (columns or ()))
        if not (by and pipeline.names):
            return pipeline
        # Add the `by` columns as unused inputs, which apply drops.
        shape = (*pipeline.shape[:-1], pipeline.width + len(by))
        return replace(pipeline, shape=shape, names=pipeline.names + by)

    def _add_group_forms(self, pipeline: StepPipeline) -> StepPipeline:
        steps = [
            step._replace(get_group_forms=group_step.get_forms)
            if (group_step := self.group_steps.get(step.label))
            else step
            for step in pipeline.steps
        ]
        wide = {label: step.create_wide_normalizer for label, step in self.group_steps.items()}
        return replace(pipeline, steps=add_tie_snapping(steps, pipeline.shape, wide))

    def get_plan(
        self,
        data: Array,
        options: TransformOptions,
        on_cache_miss: Callable[[Any], None] | None = None,
    ) -> Plan:
        plan = super().get_plan(data, options.without_groups(), on_cache_miss)
        groups = None
        if options.columns is not None and options.columns is not self.columns:
            groups = extract_group_columns(Tensor(data, options.columns), self.by)
        if groups is not None and not self.columns:
            raise InvalidGroup(
                f"This {self.kind} has no column names, so {format_values(self.by or ())} would be "
                "treated as a feature. Remove it from the array, and pass groups=."
            )
        shape = (min(data.size, 1),) if self._is_one_row(data.ndim) else data.shape
        return plan.with_group_rows(
            *row_lookup.resolve_call_rows(self.names, self.grouping, shape, groups, options)
        )

    def _build_plan(self, request: PlanRequest) -> Plan:
        shape = request.layout.shape
        if not self._is_one_row(len(shape)) and 0 in self.get_unsplittable_axes(shape):
            raise InvalidGroup(
                f"Axis 0 is the group axis, but it is a feature axis of shape {shape}."
            )
        return super()._build_plan(request)

    def _is_one_row(self, rank: int) -> bool:
        return rank < 2 and (not rank or bool(self.feature_shape))

    def warm_up(self) -> None:
        _ = self.names.hash_index
        for step in self.group_steps.values():
            step.get_forms("apply")

    def strip_for_serving(self) -> Normalizer:
        if not isinstance(summary := self.summary, GroupedSummary):
            return self
        return replace(
            self, summary=replace(summary, parts=None, normalized=self.normalized_summary)
        )

    @cached_property
    def normalized_summary(self) -> FeatureSummary | None:
        if not isinstance(summary := self.summary, GroupedSummary):
            return None
        if summary.normalized or not summary.parts:
            return summary.normalized
        if (sample := summary.merged_part.sample) is None:
            return None
        return summarize_normalized_sample(self.pipeline, sample, summary.pooled)

    @property
    def _feature_axis(self) -> FeatureAxis:
        axis: FeatureAxis = self.plain.feature_axis  # type: ignore[attr-defined]
        return axis

    @property
    def feature_shape(self) -> Ints:
        return self.plain.feature_shape

    @property
    def named_axes(self) -> Dimensions | None:
        return self.plain.named_axes

    @property
    def selects_by_position(self) -> bool:
        return self.plain.selects_by_position

    def get_modified_indices(self, columns: Columns | None, width: int) -> list[int] | None:
        return self.plain.get_modified_indices(columns, width)

    def get_output_indices(self, columns: Columns | None, width: int) -> list[int] | None:
        return self.plain.get_output_indices(columns, width)

    def get_unused_indices(self, columns: Columns | None, width: int) -> list[int]:
        return self.plain.get_unused_indices(columns, width)

    def get_copied_indices(self, columns: Columns | None, width: int) -> list[int]:
        return self.plain.get_copied_indices(columns, width)

    def get_filled_indices(self, columns: Columns | None, width: int) -> list[int]:
        return self.plain.get_filled_indices(columns, width)

    @property
    def has_custom_revert(self) -> bool:
        return self.plain.has_custom_revert

    def get_feature_steps(self) -> list[tuple[str, ...]] | None:
        return self.plain.get_feature_steps()

    def get_parameter_table(self) -> dict[str, Floats]:
        """Return the pooled parameters, or an empty table if they are unknown."""
        return self.plain.get_parameter_table() if self.has_pooled else {}

    def expectation(self, *, is_measured: bool) -> Expectation:
        return self.plain.expectation(is_measured=is_measured) if self.has_pooled else Expectation()

    @classmethod
    @cache
    def get_spec_fields(cls) -> dict[str, Field[Any]]:
        return cls.plain_kind.get_spec_fields()

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        rest, grouping, groups, _ = hoist_grouping(cls.plain_kind, spec)
        if groups is None:
            raise InvalidSpec(
                f"The {cls.kind} spec lacks groups. List them with the parameters of each, or fit "
                "them on data."
            )
        names, order = _parse_group_names(groups, grouping.by)
        steps: dict[str, GroupStep] = {}

        def extract_plain_step(label: str, step_spec: Spec) -> Spec:
            if (step := GroupStep.from_spec(step_spec, order, len(names))) is None:
                return step_spec
            steps[label] = step
            return step.plain.get_settings()

        normalizer = from_spec(map_steps(cls.plain_kind, rest, extract_plain_step))
        if not steps:
            raise InvalidSpec("The spec has groups, but no parameter has one row per group.")
        cls._adapter.check_steps(normalizer, steps)
        return cls(plain=normalizer, group_steps=steps, names=names, grouping=grouping)

    @classmethod
    def is_fittable(cls) -> bool:
        return cls.plain_kind.is_fittable()

    @classmethod
    def is_fully_specified(cls, spec: Mapping[str, Any]) -> bool:
        return hoist_grouping(cls.plain_kind, spec).groups is not None

    @classmethod
    def parse_fit_options(cls, spec: Mapping[str, Any]) -> Spec:
        rest, grouping, groups, has_by = hoist_grouping(cls.plain_kind, spec)
        if groups is not None:
            raise InvalidSpec(
                "In a spec, groups is a result of the fit, so it cannot be set. Pass the group of "
                "each row with the data."
            )
        options = cls.plain_kind.parse_fit_options(rest)
        pooled_steps = cls._adapter.find_pooled_steps(options, has_by, grouping.pooled_steps)
        if overlap := set(grouping.by or ()) & set(options["select"] or ()):
            raise InvalidSpec(
                f"The column {format_values(sorted(overlap))} is both in by and in select."
            )
        return options | grouping._replace(pooled_steps=pooled_steps).non_default_options

    @classmethod
    def get_summary_options(cls, fit_options: Spec) -> Spec:
        return cls.plain_kind.get_summary_options(fit_options)

    @classmethod
    def get_fit_axes(cls, shape: Ints, fit_options: Spec) -> Ints:
        return cls.plain_kind.get_fit_axes(shape, split_grouping(fit_options)[0])

    @classmethod
    def summarize(cls, batch: Batch, fit_options: Spec, limits: Limits | None) -> Summary:
        options, grouping = split_grouping(fit_options)
        if isinstance(batch, Tensor):
            batch = attach_groups(
                replace(batch, columns=batch.columns or options["columns"]), grouping.by
            )
        if options["columns"] and grouping.by:
            options["columns"] = tuple(n for n in options["columns"] if n not in grouping.by)
        tensor, axes, pooled, pipelines = cls._adapter.summarize(batch, options, grouping, limits)
        part = summarize_groups(tensor, axes, pooled, pipelines, limits)
        return GroupedSummary(
            cls.kind, cls.get_summary_options(fit_options), pooled, (part,), limits
        )

    @classmethod
    def from_summary(cls, summary: GroupedSummary) -> Self:
        grouping = split_grouping(summary.options)[1]
        pooled = cls.plain_kind.from_summary(summary.pooled)
        steps, warnings = cls._adapter.create_group_fit(pooled, summary, grouping).run()
        cls._adapter.check_steps(pooled, steps)
        return cls(
            plain=replace(pooled, summary=None),
            group_steps=steps,
            names=summary.merged_part.names,
            grouping=grouping._replace(pooled_steps=()),
            summary=summary,
            quantiles_exact=summary.are_quantiles_exact,
            warnings=pooled.warnings + warnings,
        )


@cache
def get_grouped_kind(kind: type[Kind]) -> type[Grouped]:
    """Return the subclass of `Grouped` that wraps `kind`."""
    if issubclass(kind, Grouped):
        return kind
    members = {"kind": kind.kind, "plain_kind": kind, "_adapter": create_adapter(kind)}
    return type(f"Grouped{kind.__name__}", (Grouped,), members | {"__module__": __name__})


def create_empty_grouped(kind: type[Kind]) -> Grouped:
    """Return an uninitialized normalizer for pickle, which cannot import its class by name."""
    return object.__new__(get_grouped_kind(kind))


def _parse_group_names(value: object, by: Columns | None) -> tuple[GroupNames, Array | None]:
    """Return the sorted groups in `value`, and the original index of each, if they were sorted."""
    if isinstance(value, GroupNames):
        return value, None
    try:
        groups = Groups.from_values(value)
        names, rows = GroupNames.from_groups(groups.align_columns(by, len(groups.columns)))
    except InvalidGroup as error:
        raise InvalidSpec(f"Invalid groups. {error}") from None
    if len(names) < len(rows):
        duplicate = names[int(np.bincount(rows).argmax())]
        raise InvalidSpec(
            f"groups must be unique, but {format_value(duplicate)} occurs more than once."
        )
    return names, rows.argsort()
