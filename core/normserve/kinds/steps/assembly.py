"""Builds a recipe's pipeline from its spec and the normalizers of its steps."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.features import to_axis_tuple
from normserve.data.layout import Ints
from normserve.errors import FeatureMismatch, InvalidSpec
from normserve.kinds.registry import from_spec, split_spec
from normserve.kinds.steps import nested_specs
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.step import Step
from normserve.kinds.steps.step_columns import StepColumns
from normserve.kinds.steps.ties import add_tie_snapping
from normserve.normalizer import Normalizer
from normserve.spec import options
from normserve.spec.columns import Columns
from normserve.spec.options import FeatureAxis, Spec, parse_value
from normserve.utils.messages import format_value


def infer_feature_axis(recipe: Spec) -> FeatureAxis:
    """Return the `feature_axis` of a validated `recipe`, or else the one that its steps declare."""
    parts = [recipe, *nested_specs.list_parts(recipe)]
    declared = [
        parse_value("feature_axis", options.parse_feature_axis, part["feature_axis"])
        for part in parts
        if "feature_axis" in part
    ]
    axis: FeatureAxis = next((candidate for candidate in declared if candidate is not None), -1)
    if "feature_axis" in recipe:
        return None if declared[0] is None else axis
    if any(part.get(key) is not None for part in parts for key in ("columns", "select", "inputs")):
        return axis
    axes = []

    def record_axis(_: str, step: Spec) -> Spec:
        kind, rest = split_spec(step)
        settings = (
            kind.from_spec(rest).get_settings()
            if kind.is_fully_specified(rest)
            else kind.parse_fit_options(rest)
        )
        if "feature_axis" in settings:
            axes.append(settings["feature_axis"])
        return step

    nested_specs.map_steps(recipe | {"feature_axis": axis}, record_axis)
    return None if None in declared and set(axes) == {None} else axis


def make_width_getter(normalizers: Mapping[str, Normalizer]) -> Callable[[str], int]:
    """Return a function from a label in `normalizers` to that step's column count, or 0."""
    widths = {label: step.feature_shape[-1:] for label, step in normalizers.items()}
    return lambda label: sum(widths.get(label, ()))


def build_pipeline(
    recipe: Spec,
    normalizers: Mapping[str, Normalizer],
    feature_axis: FeatureAxis,
    width: int,
    names: Columns | None,
) -> StepPipeline:
    """Return the pipeline for an input of `width` columns, or for any input if `width` is 0."""
    leading = next((n.feature_shape[:-1] for n in normalizers.values() if n.feature_shape), ())
    shape = (*leading, width) if width else ()
    step_columns, outputs = resolve_step_columns(recipe, feature_axis, shape, names)
    steps = build_steps(step_columns, normalizers, feature_axis, shape)
    return StepPipeline(list(steps.values()), shape, names, outputs)


def resolve_step_columns(
    recipe: Spec, feature_axis: FeatureAxis, shape: Ints, names: Columns | None
) -> tuple[StepColumns, Array]:
    """Return the column indices of each step and of the result, for features of `shape`."""
    nested_specs.check_size(recipe, math.prod(shape))
    axes = to_axis_tuple(feature_axis)
    picks_columns = any("columns" in part for part in nested_specs.list_parts(recipe))
    if (picks_columns and len(axes) != 1) or (shape and len(axes) != len(shape)):
        raise InvalidSpec(
            f"The recipe's feature_axis is {format_value(feature_axis)}, which is incompatible "
            "with its steps and columns. Steps on a subset of the columns need exactly one "
            "feature axis."
        )
    step_columns = StepColumns(names)
    width = shape[-1] if shape else 1
    outputs = step_columns.resolve(recipe, np.arange(width))
    step_columns.check_step_counts(width)
    return step_columns, outputs


def build_steps(
    step_columns: StepColumns,
    normalizers: Mapping[str, Normalizer],
    feature_axis: FeatureAxis,
    shape: Ints,
) -> dict[str, Step]:
    """Validate and return the steps that have an entry in `normalizers`, by label and in order."""
    steps = {}
    for label, indices in step_columns.indices.items():
        if label in step_columns.clips:
            low, high = step_columns.clips[label]
            steps[label] = Step(
                label, from_spec({"kind": "clip", "low": low, "high": high}), indices
            )
        elif label in normalizers:
            steps[label] = Step(label, normalizers[label], indices)
            if step_shape := normalizers[label].feature_shape:
                check_axis(label, normalizers[label].get_settings()["feature_axis"], feature_axis)
                input_shape = (*shape[:-1], len(indices))
                if step_shape != input_shape:
                    raise FeatureMismatch(
                        f"In {label}: The step has parameters for "
                        f"{' x '.join(map(str, step_shape))} features, but its input has "
                        f"{' x '.join(map(str, input_shape))}."
                    )
    return {step.label: step for step in add_tie_snapping(list(steps.values()), shape, {})}


def check_axis(label: str, step_axis: FeatureAxis, feature_axis: FeatureAxis) -> None:
    if step_axis not in (None, feature_axis):
        raise InvalidSpec(
            f"In {label}: The step's feature_axis is {format_value(step_axis)}, but the recipe's "
            f"is {format_value(feature_axis)}. It must be the recipe's feature_axis, or null."
        )
