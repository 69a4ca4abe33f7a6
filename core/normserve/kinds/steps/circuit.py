"""A recipe's steps laid over the columns of an input, and the plans of calls on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array, DType
from normserve.data.features import match_columns
from normserve.data.layout import Ints
from normserve.data.transform_options import Direction
from normserve.engine.form import AffineForm, Form, Formula, Move
from normserve.engine.operands import Operands
from normserve.engine.passes import plan_pass
from normserve.engine.plan import Plan, PlanRequest
from normserve.kinds.steps.merging import UnboundWindowForm, get_sample_form, merge_step_forms
from normserve.kinds.steps.step import Step, find_required_columns
from normserve.spec.columns import Columns
from normserve.utils.messages import format_value


class Route(NamedTuple):
    """The columns that one call computes. Each array has an entry for each of them."""

    # The input column of the recipe that it stands for, or -1 if it only passes through.
    places: Array
    # The column of the data that it is read from.
    order: Array
    # So many make the result. Any further ones are only read, by a step on whole samples.
    width: int
    columns: Columns | None = None
    # In a revert, flags for the columns that apply dropped, which come out as NaN.
    lost: Array | None = None


@dataclass(frozen=True, eq=False)
class StepPipeline:
    """A recipe without its nesting: a flat list of steps, each with its input columns.

    It is for an input of one feature shape, whose last axis has the columns.
    """

    steps: Sequence[Step]
    # Empty if all features are treated alike. The steps then have the one column 0.
    shape: Ints
    names: Columns | None
    # The input column behind each column of the result.
    outputs: Array

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @cached_property
    def features(self) -> Array:
        """The input columns that the result depends on: the outputs, and then any others."""
        is_output = np.zeros(self.width, bool)
        is_output[self.outputs] = True
        is_only_read = find_required_columns(self.steps, is_output) & ~is_output
        return np.concatenate([self.outputs, np.flatnonzero(is_only_read)])

    @property
    def feature_shape(self) -> Ints:
        return (*self.shape[:-1], len(self.features)) if self.shape else ()

    @cached_property
    def moves_columns(self) -> bool:
        return not np.array_equal(self.outputs, np.arange(self.width))

    def named(self, places: Array) -> Columns | None:
        return self.names and tuple(self.names[place] for place in places.tolist())

    def name_feature(self, place: int) -> str:
        return f"feature {place}" + (f" ({format_value(self.names[place])})" if self.names else "")

    def forms(
        self, direction: Direction, places: Array, name: Callable[[int], str] | None = None
    ) -> list[Form]:
        """Return the formula for columns that stand for these input columns."""
        shape = (*self.shape[:-1], len(places)) if self.shape else ()
        name = name or (lambda column: self.name_feature(int(places[column])))
        return merge_step_forms(
            self.steps, direction, places, shape, name, partial(self._window, places)
        )

    @cached_property
    def takes_context(self) -> bool:
        """Whether a column of the result has gone through a window."""
        windows = [step.column_indices for step in self.steps if step.takes_context]
        return any(np.isin(places, self.outputs).any() for places in windows)

    def _window(self, places: Array, step: Step) -> Form:
        """Return the revert of a step that takes a context, for columns at these input places."""
        count = 1 + [each.label for each in self.steps].index(step.label)
        return UnboundWindowForm(
            np.ones(1),
            partial(get_sample_form, step.normalizer, "revert"),
            steps=self.steps[:count],
            shape=self.shape,
            names=self.names,
            column_indices=places,
            get_apply_forms=lambda steps, read: replace(self, steps=steps).forms("apply", read),
        )

    def formula(self, direction: Direction, axes: Ints, rank: int) -> Formula:
        """Return the formula for a bare array."""
        route = self.bare_route(direction)
        forms = [form.along(axes, rank) for form in self._routed(direction, route)]
        if not self.moves_columns:
            return tuple(forms)
        crop = [Move("pick", axes[-1:], tuple(range(route.width)))] * (
            route.width < len(route.order)
        )
        return (Move("pick", axes[-1:], tuple(route.order.tolist())), *forms, *crop)

    def bare_route(self, direction: Direction) -> Route:
        """Return the route of an array without names: the model's input, or its output."""
        if direction == "apply":
            return Route(self.features, self.features, len(self.outputs), self.named(self.outputs))
        places, order = np.full(self.width, -1), np.zeros(self.width, np.intp)
        places[self.outputs], order[self.outputs] = self.outputs, np.arange(len(self.outputs))
        lost = places < 0
        return Route(places, order, self.width, self.names, lost if lost.any() else None)

    def own_route(self, columns: Columns | None) -> Route:
        """Return the route of data that keeps its order, and the columns that the model drops."""
        every = np.arange(self.width)
        places = np.where(np.isin(every, self.outputs), every, -1)
        unseen = self.features[len(self.outputs) :]
        return Route(np.append(places, unseen), np.append(every, unseen), self.width, columns)

    def named_route(self, request: PlanRequest, given: Columns) -> Route:
        """Return the route of named data. A column that is only read comes out unchanged."""
        applying, count = request.direction == "apply", len(self.outputs)
        features = {name: at for at, name in enumerate(self.named(self.features) or ())}
        dropped = set() if request.keep_extra else set(self.names or ()) - features.keys()
        columns = match_columns(
            features,
            tuple(name for name in given if not (applying and name in dropped)),
            in_fitted_order=applying,
            subset=request.subset or not applying,
            keep_extra=request.keep_extra or (not applying and set(given) <= {*features, *dropped}),
        ).columns
        outputs = {name: self.features[at] for name, at in features.items() if at < count}
        unseen = [name for name in columns if applying and features.get(name, -1) >= count]
        places = [outputs.get(name, -1) for name in columns]
        places += [self.features[features[name]] for name in unseen]
        position = {name: at for at, name in enumerate(given)}
        order = [position[name] for name in (*columns, *unseen)]
        return Route(np.array(places, np.intp), np.array(order, np.intp), len(columns), columns)

    def plan(self, request: PlanRequest, dtype: DType, axes: Ints, route: Route) -> Plan:
        """Return the plan for a route over data whose features lie along these axes."""
        shape, axis = request.layout.shape, axes[-1]
        result = (*shape[:axis], route.width, *shape[axis + 1 :])
        kept = route.places < 0
        if dtype.kind in "iu" or request.dtype.kind in "iu":
            # An id must keep every digit, so a column without steps is not computed on.
            touched = np.concatenate([step.column_indices for step in self.steps])
            kept = ~np.isin(route.places, touched[touched >= 0])
        if route.lost is not None:
            kept &= ~route.lost
        kept[route.width :] = False
        operands = Operands(
            request.layout,
            request.get_result_layout(result),
            request.broadcast_mask(axes),
            request.mask_dtype,
            axis,
            None
            if result == shape and np.array_equal(route.order, range(shape[axis]))
            else route.order,
            kept if kept.any() else None,
            marker_form=request.marker_form,
        )
        forms = [form.along(axes, len(shape)) for form in self._routed(request.direction, route)]
        return Plan(result, dtype, route.columns, plan_pass(forms, operands, request.dtype, dtype))

    def plan_alike(self, request: PlanRequest, dtype: DType, mask_axes: Ints) -> Plan:
        """Return the plan of a circuit without features. Errors name a place of the last axis."""
        shape = request.layout.shape
        named = replace(self, names=request.columns)
        forms = self.forms(request.direction, self.outputs, named.name_feature)
        if 0 in shape:
            return Plan(request.get_result_layout(shape).shape, dtype, request.columns, None)
        operands = replace(request.create_operands(mask_axes), column_axis=max(len(shape) - 1, 0))
        along = [form.along((), len(shape)) for form in forms]
        return Plan(shape, dtype, request.columns, plan_pass(along, operands, request.dtype, dtype))

    def _routed(self, direction: Direction, route: Route) -> list[Form]:
        forms = self.forms(direction, route.places)
        if route.lost is not None:
            forms.append(AffineForm.of(0.0, 1.0, 1.0, np.where(route.lost, np.nan, 0.0)))
        return forms
