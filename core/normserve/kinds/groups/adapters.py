"""Adapters through which a grouped normalizer uses the wrapped kind: one step, or a recipe."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.features import find_column_indices
from normserve.data.layout import Ints
from normserve.data.tensor import Batch, Tensor
from normserve.errors import InvalidSpec
from normserve.kinds.base import Kind, prepare_fit_input
from normserve.kinds.groups.fit import GroupFit, WideFit
from normserve.kinds.groups.grouping import Grouping, map_steps
from normserve.kinds.groups.step import GroupStep, make_wide_options
from normserve.kinds.per_feature import PerFeatureKind
from normserve.kinds.recipe_fit.stages import Stage
from normserve.kinds.recipes import Recipe
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.step import Step
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.spec.columns import Columns
from normserve.spec.options import Spec
from normserve.stats.grouped_summary import GroupedSummary
from normserve.stats.recipe_summary import RecipeSummary
from normserve.stats.summary import FeatureSummary


class PooledBatch(NamedTuple):
    """A prepared batch, its pooled summary, and by label the pipelines to summarize per group."""

    tensor: Tensor
    axes: Ints
    pooled: FeatureSummary
    pipelines: dict[str, StepPipeline]


@dataclass(frozen=True)
class KindAdapter:
    """Builds the pipeline, the summary and the grouped fit of a single-step kind."""

    kind: type[Kind]

    def build_pipeline(self, plain: Normalizer, width: int | None = None) -> StepPipeline:
        """Return the steps of `plain`, for an input of `width` columns if that is known."""
        pipeline = _create_empty_pipeline(plain.feature_shape, plain.columns)
        return replace(pipeline, steps=[Step(plain.kind, plain, pipeline.outputs)])

    def check_steps(self, plain: Normalizer, steps: Mapping[str, GroupStep]) -> None:
        """Raise `InvalidSpec` if the grouped `steps` cannot run inside `plain`."""

    def find_pooled_steps(self, options: Spec, has_by: list[bool], declared: Columns) -> Columns:
        """Return the labels of the steps that are fitted on the pooled data, not per group."""
        return ()

    def summarize(
        self, batch: Batch, options: Spec, grouping: Grouping, limits: Limits | None
    ) -> PooledBatch:
        tensor, axes = prepare_fit_input(
            self.kind.kind, batch, options, PerFeatureKind.get_fit_axes, limits
        )
        pooled = self.kind.summarize(tensor, options, limits)
        assert isinstance(pooled, FeatureSummary)
        raw = _create_empty_pipeline(pooled.moments.shape, pooled.columns)
        return PooledBatch(tensor, axes, pooled, {pooled.kind: raw})

    def create_group_fit(
        self, plain: Normalizer, summary: GroupedSummary, grouping: Grouping
    ) -> GroupFit:
        labels, fit = self._create_wide_fit(plain, summary, grouping)
        steps = {
            step.label: (replace(step.normalizer, summary=None), step.column_indices)
            for step in self.build_pipeline(plain).steps
            if step.label in labels and isinstance(step.normalizer, PerFeatureKind)
        }
        if not steps:
            raise InvalidSpec("None of the grouped steps has any columns.")
        return GroupFit(summary, steps, self._get_source_columns(summary), fit, grouping.min_count)

    def _get_source_columns(self, summary: GroupedSummary) -> dict[str, Array]:
        """Return the input column indices of each of `summary.sources`, by label."""
        return {summary.kind: _create_empty_pipeline(summary.pooled.moments.shape, None).outputs}

    def _create_wide_fit(
        self, plain: Normalizer, summary: GroupedSummary, grouping: Grouping
    ) -> tuple[set[str], WideFit]:
        """Return the labels of the grouped steps, and the function that fits them."""
        options = summary.pooled.options | make_wide_options(len(plain.feature_shape) or 1)
        return {plain.kind}, lambda sources: {
            plain.kind: self.kind.from_summary(replace(sources[plain.kind], options=options))
        }


@dataclass(frozen=True)
class RecipeAdapter(KindAdapter):
    """The adapter for a recipe, in which only some of the steps may be grouped."""

    kind: type[Recipe]

    def build_pipeline(self, plain: Normalizer, width: int | None = None) -> StepPipeline:
        assert isinstance(plain, Recipe)
        return plain.pipeline if width is None else plain.get_pipeline(width, None)

    def check_steps(self, plain: Normalizer, steps: Mapping[str, GroupStep]) -> None:
        for label, step in steps.items():
            if len(step.plain.feature_shape) != len(plain.feature_shape):
                raise _create_axis_error(label)

    def find_pooled_steps(self, options: Spec, has_by: list[bool], declared: Columns) -> Columns:
        labels: list[str] = []

        def record_label(label: str, spec: Spec) -> Spec:
            labels.append(label)
            return spec

        map_steps(self.kind, options, record_label)
        unfitted = self.kind.create_recipe_fit(options).unfitted_steps
        # If no step has a `by`, all steps are grouped.
        without_by: set[str] = set()
        if any(has_by):
            without_by = {label for label, flag in zip(labels, has_by, strict=True) if not flag}
        pooled = tuple(label for label in unfitted if label in without_by or label in declared)
        if len(pooled) == len(unfitted):
            raise InvalidSpec(f"The {self.kind.kind} has no step to fit per group.")
        for label, step in unfitted.items():
            if label not in pooled and step.options["feature_axis"] != options["feature_axis"]:
                raise _create_axis_error(label)
        return pooled

    def summarize(
        self, batch: Batch, options: Spec, grouping: Grouping, limits: Limits | None
    ) -> PooledBatch:
        pooled_batch = super().summarize(batch, options, grouping, limits)
        raw = pooled_batch.pipelines[self.kind.kind]
        stages = self.kind.create_recipe_fit(options).get_stages(raw.shape, raw.names)
        grouped_labels = stages.keys() - set(grouping.pooled_steps)
        owners = {stage.source_key: label for label, stage in reversed(stages.items())}
        for label, stage in stages.items():
            if label not in grouped_labels:
                _check_no_grouped_predecessor(label, stage.column_indices, stages, grouped_labels)
            elif (
                stage.data_steps or pooled_batch.pooled.sources[owners[stage.source_key]].quantiles
            ):
                pipeline = replace(raw, steps=stage.data_steps, outputs=stage.column_indices)
                pooled_batch.pipelines[owners[stage.source_key]] = pipeline
        return pooled_batch

    def _get_source_columns(self, summary: GroupedSummary) -> dict[str, Array]:
        pooled = summary.pooled
        stages = self.kind.create_recipe_fit(pooled.options).get_stages(
            pooled.moments.shape, pooled.columns
        )
        source_columns = {label: stage.column_indices for label, stage in stages.items()}
        for label, source in pooled.sources.items():
            if source.columns and pooled.columns:
                source_columns[label] = find_column_indices(source.columns, pooled.columns)
        return source_columns | super()._get_source_columns(summary)

    def _create_wide_fit(
        self, plain: Normalizer, summary: GroupedSummary, grouping: Grouping
    ) -> tuple[set[str], WideFit]:
        recipe = self.kind.create_recipe_fit(summary.pooled.options)
        steps = {step.label: step.normalizer for step in self.build_pipeline(plain).steps}
        pooled_steps = {label: steps[label] for label in grouping.pooled_steps if label in steps}
        wide = make_wide_options(len(plain.feature_shape) or 1)
        pooled_shape = summary.pooled.moments.shape
        source_columns = self._get_source_columns(summary)

        def fit(sources: Mapping[str, FeatureSummary]) -> Mapping[str, Normalizer]:
            raw = sources[plain.kind]
            assert isinstance(raw, RecipeSummary)
            stages = {
                label: sources.get(label) or _select_summary_columns(raw, source_columns[label])
                for label in raw.stages
            }
            fitted = recipe.fit_steps(replace(raw, stages=stages), pooled_shape, pooled_steps, wide)
            return {label: step.normalizer for label, step in fitted.items()}

        return recipe.unfitted_steps.keys() - set(grouping.pooled_steps), fit


def create_adapter(kind: type[Kind]) -> KindAdapter:
    if issubclass(kind, Recipe):
        return RecipeAdapter(kind)
    if issubclass(kind, PerFeatureKind) and any(
        field.metadata["parameter"] for field in kind.get_spec_fields().values()
    ):
        return KindAdapter(kind)
    hint = " Set by on its members." if kind.takes_members else ""
    raise InvalidSpec(f"A {kind.kind} has no statistics to fit per group.{hint}")


def _create_empty_pipeline(shape: Ints, names: Columns | None) -> StepPipeline:
    return StepPipeline((), shape, names, np.arange(shape[-1] if shape else 1))


def _select_summary_columns(raw: FeatureSummary, indices: Array) -> FeatureSummary:
    names = raw.columns and tuple(raw.columns[index] for index in indices.tolist())
    moments = raw.moments.map(lambda array: array[..., indices])
    return FeatureSummary(raw.kind, {}, names, raw.ranks, moments)


def _check_no_grouped_predecessor(
    label: str, column_indices: Array, stages: Mapping[str, Stage], grouped_labels: Collection[str]
) -> None:
    for earlier in takewhile(lambda other: other != label, stages):
        if (
            earlier in grouped_labels
            and np.isin(column_indices, stages[earlier].column_indices).any()
        ):
            raise InvalidSpec(
                f"In {label}: The step cannot be fitted on the pooled data in one pass, because "
                f"the earlier {earlier} is fitted per group. Set by on this step too, or set its "
                "parameters."
            )


def _create_axis_error(label: str) -> InvalidSpec:
    return InvalidSpec(f"In {label}: A grouped step must have the recipe's feature_axis.")
