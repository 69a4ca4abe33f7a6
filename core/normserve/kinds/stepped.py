"""The base class of the kinds that run as a pipeline of steps."""

from abc import abstractmethod
from dataclasses import replace

from normserve.data.adapters.column_matching import should_match_by_name
from normserve.data.dtypes import Array
from normserve.data.features import Shape, build_declared_shape, check_column_count, resolve_axes
from normserve.data.layout import Ints
from normserve.data.transform_options import Direction
from normserve.engine.form import Form, Formula
from normserve.engine.plan import Plan, PlanRequest
from normserve.errors import FeatureMismatch
from normserve.kinds.base import Kind
from normserve.kinds.identity import infer_unmasked_axes
from normserve.kinds.per_feature import describe_mismatch
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.step import collect_sample_axes
from normserve.spec.columns import Columns
from normserve.spec.options import FeatureAxis


class SteppedKind(Kind):
    """A kind that runs as a `StepPipeline`: a recipe, a function, or any grouped kind.

    Its features are the input columns that the result depends on, in the result's order.
    """

    @property
    @abstractmethod
    def pipeline(self) -> StepPipeline:
        """The steps, with their input columns resolved."""

    @property
    def _feature_axis(self) -> FeatureAxis:
        """The feature axes of the pipeline."""
        return -1

    def get_pipeline(self, width: int, columns: Columns | None) -> StepPipeline:
        """Return the pipeline for data with this `width` and these `columns`."""
        return self.pipeline

    @property
    def feature_shape(self) -> Ints:
        return self.pipeline.feature_shape

    def build_forms(self, direction: Direction) -> tuple[Form, ...]:
        return tuple(self.pipeline.forms(direction, self.pipeline.features))

    @property
    def input_columns(self) -> Columns | None:
        return self.pipeline.names

    @property
    def output_columns(self) -> Columns | None:
        return self.pipeline.named(self.pipeline.outputs)

    @property
    def input_indices(self) -> Array | None:
        return self.pipeline.features if self.pipeline.moves_columns else None

    @property
    def takes_context(self) -> bool:
        return self.pipeline.takes_context

    def get_input_axes(self, shape: Ints) -> Ints:
        if not self.pipeline.shape:
            return ()
        is_row = len(shape) == 1 and isinstance(self._feature_axis, int)
        return (0,) if is_row else resolve_axes(self._feature_axis, shape)

    def get_unsplittable_axes(self, shape: Ints) -> Ints:
        axes = collect_sample_axes(self.pipeline.steps, shape)
        return tuple(dict.fromkeys([*self.get_input_axes(shape), *axes]))

    def get_shapes(
        self, direction: Direction = "apply", rank: int | None = None
    ) -> tuple[Shape, Shape]:
        pipeline = self.pipeline
        sample_steps = [step.normalizer for step in pipeline.steps if step.is_samplewise]
        axis = self._feature_axis if pipeline.shape else None
        outputs = len(pipeline.outputs)
        if rank is None:
            shapes = [
                build_declared_shape(axis, (), None),
                *(step.get_shapes()[0] for step in sample_steps),
            ]
            rank = max(map(len, shapes))
        input_shape, output_shape = (
            build_declared_shape(axis, lengths, rank)
            for lengths in (pipeline.shape, (*pipeline.shape[:-1], outputs))
        )
        return (input_shape, output_shape) if direction == "apply" else (output_shape, input_shape)

    def build_formula(self, direction: Direction, rank: int) -> Formula:
        return self.pipeline.formula(direction, self.get_input_axes((0,) * rank), rank)

    def _build_plan(self, request: PlanRequest) -> Plan:
        shape, columns = request.layout.shape, request.columns
        dtype = self._resolve_result_dtype(request)
        if not self.pipeline.shape:
            if columns is not None and shape != (0,):
                check_column_count(columns, shape, ())
            mask_axes = self.get_unsplittable_axes(shape) or infer_unmasked_axes(request)
            return self.pipeline.plan_alike(request, dtype, mask_axes)
        if shape == (0,):  # An empty list is an empty batch.
            return Plan(request.get_result_layout(shape).shape, dtype, self.output_columns, None)
        axes = self.get_input_axes(shape)
        actual = tuple(shape[axis] for axis in axes)
        pipeline = self.get_pipeline(actual[-1], columns)
        if columns is not None:
            check_column_count(columns, shape, axes)
        if columns is None:
            route = pipeline.bare_route(request.direction)
            width = pipeline.width if request.direction == "apply" else len(pipeline.outputs)
        elif pipeline.names is None or not should_match_by_name(columns, pipeline.names):
            route, width = pipeline.own_route(columns), pipeline.width
            pipeline = replace(pipeline, names=pipeline.names or columns)
        else:
            route, width = pipeline.named_route(request, columns), actual[-1]
        expected = (*pipeline.shape[:-1], width)
        if actual != expected:
            suggest_names = bool(self.columns) and columns is None
            raise FeatureMismatch(
                describe_mismatch(shape, axes, expected, self._feature_axis, suggest_names)
            )
        return pipeline.plan(request, dtype, axes, route)
