"""The base class of the kinds with a `feature_axis`."""

from dataclasses import replace
from functools import partial

import numpy as np

from normserve.data.dtypes import Floats
from normserve.data.features import (
    Dimensions,
    Shape,
    build_declared_shape,
    check_dimensions,
    parse_dimensions,
    resolve_axes,
    to_axis_tuple,
)
from normserve.data.layout import Ints
from normserve.data.transform_options import Direction
from normserve.engine.form import AffineForm, Form
from normserve.engine.passes import plan_pass
from normserve.engine.plan import Plan, PlanRequest
from normserve.errors import FeatureMismatch, InvalidSpec, InvalidTensor
from normserve.kinds.base import FeatureKind
from normserve.spec import options
from normserve.spec.columns import Columns
from normserve.spec.options import FeatureAxis, Spec, option
from normserve.utils.messages import format_value


class PerFeatureKind(FeatureKind):
    """A kind whose features lie along `feature_axis`."""

    fits_tables = True
    can_be_step = True

    feature_axis: FeatureAxis = option(options.parse_feature_axis, -1)
    dimensions: Dimensions | None = option(parse_dimensions, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._canonicalize_parameters()
        check_dimensions(self.dimensions, self.feature_axis)

    @property
    def named_axes(self) -> Dimensions | None:
        return self.dimensions

    def _canonicalize_parameters(self) -> None:
        self._fill_parameters()
        for name, values in self.parameters.items():
            self._set_frozen_field(name, self._conform_shape(name, values))
        shapes = {name: values.shape for name, values in self.parameters.items()}
        if len(set(shapes.values())) > 1:
            listed = " and ".join(f"{name} has {shape}" for name, shape in shapes.items())
            raise InvalidSpec(f"The parameters must have one shape, but {listed}.")
        self._check_columns()
        self._check_values()

    def _check_values(self) -> None:
        for name, values in self.parameters.items():
            self._check_parameter(name, np.isfinite(values), "finite")

    def _fill_parameters(self) -> None:
        """Set the defaults of the parameters that a spec may omit."""

    @property
    def feature_shape(self) -> Ints:
        return next(iter(self.parameters.values())).shape

    @classmethod
    def get_fit_axes(cls, shape: Ints, fit_options: Spec) -> Ints:
        feature_axis = fit_options["feature_axis"]
        if len(shape) == 1 and feature_axis is not None:
            raise InvalidTensor(
                f"A fit on shape {shape} is ambiguous. For {shape[0]} values of one feature, use "
                f"feature_axis=none or the shape ({shape[0]}, 1); for one sample, (1, {shape[0]}). "
                "A list of arrays is read as batches: for rows, use numpy.stack."
            )
        return resolve_axes(feature_axis, shape)

    def get_unsplittable_axes(self, shape: Ints) -> Ints:
        return (
            (0,)
            if len(shape) == 1 and isinstance(self.feature_axis, int)
            else resolve_axes(self.feature_axis, shape)
        )

    def get_shapes(
        self, direction: Direction = "apply", rank: int | None = None
    ) -> tuple[Shape, Shape]:
        return (build_declared_shape(self.feature_axis, self.feature_shape, rank),) * 2

    def _build_plan(self, request: PlanRequest) -> Plan:
        shape = request.layout.shape
        dtype = self._resolve_result_dtype(request)
        self.build_forms(request.direction)  # Raises `NotRevertible` even for an empty batch.
        if shape == (0,):  # An empty list is an empty batch.
            return Plan(request.get_result_layout(shape).shape, dtype, self.columns, None)
        axes = self.get_unsplittable_axes(shape)
        forms, operands, columns = self._bind_columns(request, request.create_operands(axes), axes)
        if axes[-1:] == (len(shape) - 1,) and columns is None:
            forms = [self._adapt_to_width(form, request.direction, shape[-1]) for form in forms]
        if tuple(shape[axis] for axis in axes) != forms[0].feature_shape:
            suggest_names = bool(self.columns) and request.columns is None
            raise FeatureMismatch(
                describe_mismatch(shape, axes, self.feature_shape, self.feature_axis, suggest_names)
            )
        forms = [form.along(axes, len(shape)) for form in forms]
        if len(axes) == 1 and not isinstance(forms[0], AffineForm):  # It may raise a domain error.
            operands = replace(operands, column_axis=axes[0])
            forms = [replace(form, blame=partial(_describe_column, columns)) for form in forms]
        return Plan(shape, dtype, columns, plan_pass(forms, operands, request.dtype, dtype))

    def _adapt_to_width(self, form: Form, direction: Direction, width: int) -> Form:
        """Return `form` for a last axis of length `width`, if the kind accepts other widths."""
        return form

    def _conform_shape(self, name: str, values: Floats) -> Floats:
        rank = len(to_axis_tuple(self.feature_axis))
        if rank == 0 and values.shape == (1,):
            return values.reshape(())
        if values.ndim != rank:
            expected = {0: "one number", 1: "a list of numbers"}.get(
                rank, f"lists nested {rank} deep"
            )
            hint = (
                "" if values.ndim else " For one statistic over all values, use feature_axis null."
            )
            raise InvalidSpec(
                f"With feature_axis={format_value(self.feature_axis)}, {name} must be {expected}, "
                f"but it has the shape {values.shape}.{hint}"
            )
        return values


def _describe_column(columns: Columns | None, column: int) -> str:
    return f"In the column {format_value(columns[column])}" if columns else f"In feature {column}"


def describe_mismatch(
    shape: Ints, axes: Ints, fitted_shape: Ints, feature_axis: FeatureAxis, suggest_names: bool
) -> str:
    """Return the error message for a `shape` whose `axes` do not match `fitted_shape`."""
    expected, actual = (
        " x ".join(map(str, lengths)) for lengths in (fitted_shape, [shape[a] for a in axes])
    )
    noun = "feature" if expected == "1" else "features"
    message = (
        f"Expected {expected} {noun} along axis {format_value(feature_axis)}, "
        f"but shape {shape} has {actual} there."
    )
    if len(shape) == 1:
        return f"{message} A rank-1 input is one sample."
    if len(fitted_shape) == 1 and fitted_shape[0] in shape:
        axis = shape.index(fitted_shape[0])
        return f"{message} If they are on axis {axis}, move them, or fit with feature_axis={axis}."
    if suggest_names:
        return f"{message} To send only some of the columns, name them."
    return message
