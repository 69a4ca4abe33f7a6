"""The composite kinds: `chain` and `per_column`."""

from collections.abc import Mapping
from dataclasses import MISSING
from functools import cached_property
from typing import Any, Self

from normserve.data.dtypes import Floats
from normserve.data.features import Dimensions, check_dimensions, parse_dimensions
from normserve.data.layout import Ints
from normserve.data.tensor import Batch
from normserve.errors import FeatureMismatch, InvalidSpec
from normserve.kinds import recipe_reports
from normserve.kinds.base import build_column_warnings, prepare_fit_input
from normserve.kinds.per_feature import PerFeatureKind
from normserve.kinds.recipe_fit.fit import RecipeFit
from normserve.kinds.registry import find_kind, from_spec, parse_spec_list
from normserve.kinds.stepped import SteppedKind
from normserve.kinds.steps import nested_specs
from normserve.kinds.steps.assembly import build_pipeline, infer_feature_axis, make_width_getter
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.column_use import ColumnUse
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.spec import options
from normserve.spec.columns import Columns, parse_columns
from normserve.spec.grouping import NESTED_SPEC_KEYS
from normserve.spec.options import FeatureAxis, Spec, option
from normserve.stats.expectation import Expectation
from normserve.stats.recipe_summary import RecipeSummary
from normserve.stats.summary import Summary
from normserve.utils.messages import format_values


def parse_inputs(value: object) -> Columns | int:
    names = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(names, list | tuple) and names:
        return parse_columns(names)
    if type(names) is not int or names < 1:
        raise ValueError("a list of names, or a number of columns")
    return names


class Recipe(SteppedKind):
    """A kind whose spec contains the specs of its steps."""

    has_features = True
    has_steps = True
    fits_tables = True
    summary_class = RecipeSummary

    feature_axis: FeatureAxis = option(options.parse_feature_axis, -1)
    dimensions: Dimensions | None = option(parse_dimensions, None)
    # The names or the number of the input columns, if they differ from `columns`.
    inputs: Columns | int | None = option(parse_inputs, None)
    # Input columns whose original values the caller still needs: names, or indices.
    read_only: nested_specs.Selection | None = option(nested_specs.parse_selection, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dimensions(self.dimensions, self.feature_axis)
        normalizers = self._normalizers
        tree = nested_specs.map_steps(
            nested_specs.validate_recipe(self.get_settings()),
            lambda label, _: normalizers[label].get_settings(),
        )
        for key in tree.keys() & NESTED_SPEC_KEYS:
            self._set_frozen_field(key, tree[key] if key == "rest" else tuple(tree[key]))
        self._canonicalize_columns()
        self._check_read_only()
        if self.summary is None:
            step_warnings = [
                f"In {label}: {text}"
                for label, step in normalizers.items()
                for text in step.warnings
            ]
            self._set_frozen_field("warnings", self.warnings or tuple(step_warnings))

    @cached_property
    def _normalizers(self) -> dict[str, Normalizer]:
        """The normalizer of each step, by label."""
        normalizers = {}

        def record_step(label: str, spec: Spec) -> Spec:
            normalizers[label] = from_spec(spec)
            return spec

        nested_specs.map_steps(nested_specs.validate_recipe(self.get_settings()), record_step)
        return normalizers

    @cached_property
    def _requirements(self) -> nested_specs.InputRequirements:
        return nested_specs.infer_requirements(
            self.get_settings(), make_width_getter(self._normalizers)
        )

    def _canonicalize_columns(self) -> None:
        """Set `columns` to the feature names, and clear `inputs` if it is redundant."""
        pipeline, declared = self.pipeline, self.columns
        if pipeline.names is None:
            if self._requirements.is_fixed:
                self._set_frozen_field("inputs", None)
            return
        columns = pipeline.named(pipeline.features)
        if isinstance(self.inputs, tuple) and declared not in (None, columns, self.inputs):
            raise InvalidSpec(
                f"With these inputs, the columns are {format_values(columns or ())}. Remove "
                "columns from the spec."
            )
        self._set_frozen_field("columns", columns)
        self._set_frozen_field("inputs", pipeline.names if pipeline.moves_columns else None)

    def _check_read_only(self) -> None:
        if self.read_only is None:
            return
        inputs = self.pipeline.names or range(self.pipeline.width)
        if unknown := [column for column in self.read_only if column not in inputs]:
            raise InvalidSpec(
                f"read_only lists {format_values(unknown)}, but the inputs are "
                f"{format_values(inputs)}."
            )

    @cached_property
    def pipeline(self) -> StepPipeline:
        requirements = self._requirements
        count = self.inputs if isinstance(self.inputs, int) else None
        names = (self.inputs if isinstance(self.inputs, tuple) else self.columns) or None
        if names is None and requirements.names:
            if requirements.lacks_names:
                raise InvalidSpec(
                    "A step applies to the remaining columns, so list all names in columns."
                )
            names = requirements.names
        if names and count not in (None, len(names)):
            raise InvalidSpec(f"There are {len(names)} column names, but inputs is {count}.")
        try:
            return self._build_pipeline(len(names) if names else count or requirements.width, names)
        except FeatureMismatch as error:
            raise InvalidSpec(str(error)) from None

    def _build_pipeline(self, width: int, names: Columns | None) -> StepPipeline:
        return build_pipeline(
            self.get_settings(), self._normalizers, self.feature_axis, width, names
        )

    def get_pipeline(self, width: int, columns: Columns | None) -> StepPipeline:
        has_variable_width = not (self.columns or self.inputs or self._requirements.is_fixed)
        return (
            self._build_pipeline(width, None)
            if has_variable_width and width > self.pipeline.width
            else self.pipeline
        )

    @property
    def selects_by_position(self) -> bool:
        return self._column_use.selects_by_position

    def get_modified_indices(self, columns: Columns | None, width: int) -> list[int] | None:
        return self._column_use.get_modified_indices(columns, width)

    def get_output_indices(self, columns: Columns | None, width: int) -> list[int] | None:
        return self._column_use.get_output_indices(columns, width)

    def get_unused_indices(self, columns: Columns | None, width: int) -> list[int]:
        return self._column_use.get_unused_indices(columns, width)

    def get_copied_indices(self, columns: Columns | None, width: int) -> list[int]:
        return self._column_use.get_copied_indices(columns, width)

    def get_filled_indices(self, columns: Columns | None, width: int) -> list[int]:
        return self._column_use.get_filled_indices(columns, width)

    @cached_property
    def _column_use(self) -> ColumnUse:
        return ColumnUse(self.get_settings())

    @property
    def named_axes(self) -> Dimensions | None:
        return self.dimensions

    @property
    def _feature_axis(self) -> FeatureAxis:
        return self.feature_axis

    @property
    def has_custom_revert(self) -> bool:
        return any(step.has_custom_revert for step in self._normalizers.values())

    def get_feature_steps(self) -> list[tuple[str, ...]]:
        return recipe_reports.list_feature_steps(self.pipeline)

    def get_parameter_table(self) -> dict[str, Floats]:
        return recipe_reports.build_parameter_table(self.pipeline)

    def expectation(self, *, is_measured: bool) -> Expectation:
        return recipe_reports.compute_expectation(self.pipeline, is_measured=is_measured)

    def get_normalized_moments(self, mean: Floats, std: Floats) -> tuple[Any, Any]:
        return recipe_reports.compute_normalized_moments(self.pipeline, mean, std)

    def get_option_values(self) -> Spec:
        """Return the recipe's options, and under each nested spec's label that spec's options."""
        values = {
            key: value for key, value in self.get_settings().items() if key not in NESTED_SPEC_KEYS
        }
        for label, part in nested_specs.iter_labeled_parts(self.get_settings()):
            step = self._normalizers.get(label)
            shown = (
                {"columns", *step.get_option_values()} if step else part.keys() - NESTED_SPEC_KEYS
            )
            shown.discard("kind")
            if part.get("feature_axis") == self.feature_axis:
                shown.discard("feature_axis")
            values[label] = {key: value for key, value in part.items() if key in shown}
        spec: Spec = options.to_json_value(values)
        return spec

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        cls._check_keys(spec)
        tree = nested_specs.validate_recipe({"kind": cls.kind, **spec})
        return super().from_spec({**spec, "feature_axis": infer_feature_axis(tree)})

    @classmethod
    def is_fittable(cls) -> bool:
        return True

    @classmethod
    def is_fully_specified(cls, spec: Mapping[str, Any]) -> bool:
        tree = nested_specs.validate_recipe({"kind": cls.kind, **spec})
        fit = RecipeFit(tree | {"feature_axis": infer_feature_axis(tree)})
        knows_columns = "columns" in tree or "inputs" in tree
        return not fit.unfitted_steps and (knows_columns or not fit.requirements.lacks_names)

    @classmethod
    def parse_fit_options(cls, spec: Mapping[str, Any]) -> Spec:
        """Parse the options of each step of `spec`. A fully specified step is not fitted."""
        parsed = super().parse_fit_options(spec)
        tree = nested_specs.validate_recipe({"kind": cls.kind, **spec})
        read_only = parsed.pop("read_only")  # The options of a stored summary lack this key.
        if parsed["inputs"] or read_only or nested_specs.has_branch_order(tree):
            raise InvalidSpec(
                "inputs, order and read_only describe a model that is already fitted. Remove "
                "them, or create the normalizer from the spec alone, without data."
            )
        recipe = RecipeFit(tree | {"feature_axis": infer_feature_axis(tree)}).recipe
        return parsed | {
            key: recipe[key] for key in recipe.keys() & {*NESTED_SPEC_KEYS, "feature_axis"}
        }

    @classmethod
    def get_fit_axes(cls, shape: Ints, fit_options: Spec) -> Ints:
        samples = cls.create_recipe_fit(fit_options).get_sample_axes(shape)
        return tuple(dict.fromkeys([*PerFeatureKind.get_fit_axes(shape, fit_options), *samples]))

    @classmethod
    def summarize(cls, batch: Batch, fit_options: Spec, limits: Limits | None) -> Summary:
        tensor, axes = prepare_fit_input(
            cls.kind, batch, fit_options, PerFeatureKind.get_fit_axes, limits
        )
        is_selected = bool(fit_options["columns"] or fit_options["select"])
        options = cls.get_summary_options(fit_options)
        return cls.create_recipe_fit(options).summarize(options, tensor, axes, is_selected)

    @classmethod
    def from_summary(cls, summary: RecipeSummary) -> Self:
        fitted = cls.create_recipe_fit(summary.options).finish(summary)
        shape = summary.moments.shape
        spec = summary.options | {
            key: fitted.spec[key] for key in fitted.spec.keys() & NESTED_SPEC_KEYS
        }
        spec["columns"] = summary.columns
        spec["empty_columns"] = summary.empty_columns or None
        spec["inputs"] = shape[-1] if len(shape) == 1 and not summary.columns else None
        exact = [stage.quantiles.is_exact for stage in summary.stages.values() if stage.quantiles]
        return cls(
            **spec,
            # As with a stateless kind, a fully specified recipe has no fit to extend.
            summary=None if cls.is_fully_specified(summary.options) else summary,
            quantiles_exact=all(exact) if exact else None,
            warnings=fitted.warnings + build_column_warnings(summary),
        )

    @classmethod
    def create_recipe_fit(cls, fit_options: Spec) -> RecipeFit:
        return RecipeFit(nested_specs.validate_recipe({"kind": cls.kind, **fit_options}))


class Chain(Recipe):
    """Applies its `steps` in order, and reverts them in reverse order."""

    kind = "chain"

    steps: tuple[Spec, ...] = option(parse_spec_list, MISSING)

    @classmethod
    def _check_keys(cls, spec: Mapping[str, Any]) -> None:
        try:
            super()._check_keys(spec)
        except InvalidSpec as error:
            # After `kind="fill,standardize"`, the caller most likely meant an option of a step.
            steps = options.parse_value("steps", parse_spec_list, spec.get("steps", ()))
            kinds = filter(None, (find_kind(step.get("kind")) for step in steps))
            names = {name for kind in kinds for name in kind.get_spec_fields()}
            if names := names - cls.get_spec_fields().keys():
                raise InvalidSpec(f"{error} Its steps take {', '.join(sorted(names))}.") from None
            raise


class PerColumn(Recipe):
    """Applies each spec in `branches` to its columns, and `rest` to the remaining columns.

    With `order="branches"`, an array result is in branch order, and omits the unused columns.
    """

    kind = "per_column"

    branches: tuple[Spec, ...] = option(parse_spec_list, ())
    rest: Spec | None = option(nested_specs.parse_nested_spec, None)
    order: str | None = option(nested_specs.ORDERS, None)
