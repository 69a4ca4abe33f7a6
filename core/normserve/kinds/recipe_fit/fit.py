"""Fits a recipe: summarizes the data once, and then fits each step in order from the summary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.features import raise_ambiguous_positions
from normserve.data.layout import Ints
from normserve.data.tensor import Tensor
from normserve.errors import InvalidData, InvalidSpec
from normserve.kinds.base import FeatureKind, select_columns, summarize_tensor
from normserve.kinds.fill import Fill
from normserve.kinds.recipe_fit.propagation import (
    ProbeValues,
    pool_features,
    propagate_summary,
)
from normserve.kinds.recipe_fit.stages import (
    Stage,
    UnfittedStep,
    find_mixed_columns,
    plan_stages,
    summarize_stages,
)
from normserve.kinds.registry import split_spec
from normserve.kinds.steps import nested_specs
from normserve.kinds.steps.assembly import (
    build_steps,
    check_axis,
    make_width_getter,
    resolve_step_columns,
)
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.step import Step, collect_sample_axes
from normserve.normalizer import Normalizer
from normserve.spec.columns import Columns
from normserve.spec.options import Spec
from normserve.stats.recipe_summary import RecipeSummary
from normserve.stats.summary import FeatureSummary
from normserve.utils.messages import prefix_errors


class FittedRecipe(NamedTuple):
    """A recipe's spec with all parameters, and the warnings from the fits of its steps."""

    spec: Spec
    warnings: tuple[str, ...]


class RecipeFit:
    """Fits a validated recipe. Its fixed steps already have their parameters."""

    def __init__(self, recipe: Spec) -> None:
        self.fixed_steps: dict[str, Normalizer] = {}
        self.unfitted_steps: dict[str, UnfittedStep] = {}
        self._feature_axis = recipe["feature_axis"]
        # The spec with the defaults of every step filled in.
        self.recipe = nested_specs.map_steps(recipe, self._parse_step)
        self.requirements = nested_specs.infer_requirements(
            self.recipe, make_width_getter(self.fixed_steps)
        )

    def _parse_step(self, label: str, spec: Spec) -> Spec:
        kind, rest = split_spec(spec)
        if kind.is_fully_specified(rest):
            self.fixed_steps[label] = kind.from_spec(rest)
            return self.fixed_steps[label].spec
        if not issubclass(kind, FeatureKind):
            raise InvalidSpec(f"{kind.kind} cannot be fitted in a recipe. Set its parameters.")
        options = kind.get_summary_options(kind.parse_fit_options(rest))
        self.unfitted_steps[label] = UnfittedStep(kind, options)
        return {"kind": kind.kind} | options

    def get_sample_axes(self, shape: Ints) -> Ints:
        """Return the axes of `shape` that the samplewise steps reduce over."""
        steps = [Step(label, step, np.empty(0)) for label, step in self.fixed_steps.items()]
        return collect_sample_axes(steps, shape)

    def summarize(
        self, options: Spec, tensor: Tensor, axes: Ints, is_selected: bool
    ) -> RecipeSummary:
        """Return the summary of `tensor`. `is_selected` means that the caller listed columns."""
        requirements = self.requirements
        names = tensor.columns if axes else None
        if requirements.by_position and tensor.left_out and not is_selected:
            raise_ambiguous_positions(tensor.left_out)
        if names and not (requirements.takes_others or requirements.by_position or is_selected):
            # Resolve before selecting, so that the error for an unknown name lists all columns.
            self._resolve_steps((len(names),), names)
            listed = set(requirements.names)
            selected_columns = tuple(name for name in names if name in listed)
            tensor = replace(
                select_columns(tensor, selected_columns, axes, exact=False), left_out=()
            )
        raw = summarize_tensor(
            self.recipe["kind"],
            options,
            tensor,
            axes,
            with_quantiles=False,
            is_selected=is_selected,
        )
        # An empty column is dropped, unless a step names it or depends on its position.
        is_positional = requirements.by_position or requirements.is_fixed
        empty = (
            ()
            if is_positional
            else tuple(name for name in raw.empty if name not in requirements.names)
        )
        raw = replace(raw, empty=empty)
        raw.check_finite()
        stages = self.get_stages(raw.moments.shape, raw.columns)
        has_fill = any(part["kind"] == Fill.kind for part in nested_specs.list_parts(self.recipe))
        return RecipeSummary(
            **vars(raw),
            stages=summarize_stages(stages, raw, tensor, axes),
            by_position=is_positional,
            mixed=find_mixed_columns(stages, raw, tensor, axes, has_fill),
        )

    def finish(self, summary: RecipeSummary) -> FittedRecipe:
        """Return the spec with the parameters of every step, fitted from `summary`."""
        steps = self.fit_steps(summary, summary.moments.shape, {}, {})
        used = [step for step in steps.values() if step.column_indices.size]
        warnings = [
            f"In {step.label}: {text}" for step in used for text in step.normalizer.warnings
        ]

        def get_fitted_spec(label: str, _: Spec) -> Spec:
            if label not in steps:  # The step has no columns.
                return {"kind": "identity"}
            return {
                k: v for k, v in steps[label].normalizer.get_settings().items() if k != "columns"
            }

        return FittedRecipe(nested_specs.map_steps(self.recipe, get_fitted_spec), tuple(warnings))

    def get_stages(self, shape: Ints, names: Columns | None) -> dict[str, Stage]:
        """Return the stage of each unfitted step, for features of `shape` with these `names`."""
        return self._resolve_steps(shape, names)[2]

    def fit_steps(
        self,
        summary: RecipeSummary,
        shape: Ints,
        prefitted: Mapping[str, Normalizer],
        overrides: Spec,
    ) -> dict[str, Step]:
        """Fit each step that is not in `prefitted`, on `summary` propagated to that step.

        `summary` may have a group axis before the feature `shape`, if `overrides` has the options
        for that.
        """
        step_columns, steps, stages = self._resolve_steps(shape, summary.columns)
        outputs = np.arange(shape[-1] if shape else 1)
        pipeline = StepPipeline((), summary.moments.shape, summary.columns, outputs)
        probes = ProbeValues(pipeline, summary.moments)
        sources: dict[object, FeatureSummary | None] = {}
        for label, column_indices in step_columns.items():
            if stage := stages.get(label):
                source = summary.stages.get(label) or sources.get(stage.source_key)
                sources.setdefault(stage.source_key, source)
                intermediate_steps = [
                    steps[other]._replace(column_indices=indices)
                    for other, indices in stage.propagated_steps.items()
                ]
                with prefix_errors(f"In {label}"):
                    fitted = prefitted.get(label) or self._fit_step(
                        label,
                        stage,
                        source,
                        replace(pipeline, steps=intermediate_steps),
                        probes,
                        overrides,
                    )
                steps[label] = Step(label, fitted, column_indices)
            if label in steps and column_indices.size:
                probes.apply_step(steps[label])
        return {label: steps[label] for label in step_columns if label in steps}

    def _fit_step(
        self,
        label: str,
        stage: Stage,
        summary: FeatureSummary | None,
        intermediate: StepPipeline,
        probes: ProbeValues,
        overrides: Spec,
    ) -> Normalizer:
        kind = self.unfitted_steps[label].kind
        options = self.unfitted_steps[label].options | overrides
        shape, names = intermediate.shape, intermediate.named(stage.column_indices)
        expected_shape = (*shape[:-1], len(stage.column_indices)) if shape else ()
        if summary is None or summary.moments.shape != expected_shape:
            raise InvalidData("The summary has no statistics for the step's columns.")
        if names:
            summary = summary.select_columns(names, exact=True)
        elif not np.array_equal(stage.column_indices, intermediate.outputs):
            # The step's messages use its local feature indices, so add the input column indices.
            summary = replace(
                summary, columns=tuple(f"column {index}" for index in stage.column_indices.tolist())
            )
        forms = intermediate.forms("apply", stage.column_indices) if intermediate.steps else []
        fill_values = probes.get_fill_values(stage.column_indices)
        summary = propagate_summary(
            summary, forms, stage.is_nonlinear, fill_values, kind.needs_quantiles(options)
        )
        if shape and options["feature_axis"] is None:
            summary = pool_features(summary)
        summary = replace(summary, kind=kind.kind, options=options)
        return kind.from_summary(summary.finalize())

    def _resolve_steps(
        self, shape: Ints, names: Columns | None
    ) -> tuple[dict[str, Array], dict[str, Step], dict[str, Stage]]:
        """Return the column indices of all steps, the fixed steps, and the stages of the others."""
        for label, step in self.unfitted_steps.items():
            check_axis(label, step.options["feature_axis"], self._feature_axis)
        step_columns, _ = resolve_step_columns(self.recipe, self._feature_axis, shape, names)
        fixed_steps = build_steps(step_columns, self.fixed_steps, self._feature_axis, shape)
        width = shape[-1] if shape else 1
        return (
            step_columns.indices,
            fixed_steps,
            plan_stages(step_columns.indices, fixed_steps, self.unfitted_steps, width),
        )
