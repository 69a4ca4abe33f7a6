"""The kinds that normalize each sample independently: `unit` and `per_sample`."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from normserve.data.features import Shape, build_declared_shape, resolve_axes
from normserve.data.layout import Ints
from normserve.data.transform_options import Direction
from normserve.engine.form import Form, Formula, SampleForm
from normserve.engine.passes import plan_pass
from normserve.engine.plan import Plan, PlanRequest
from normserve.engine.sample_statistics import CENTERS, NORMS, SCALES, NormRule, Rule, WindowRule
from normserve.engine.samples import compiled
from normserve.engine.samples.context import ContextForm
from normserve.errors import InvalidSpec, NotRevertible
from normserve.kinds.stateless import StatelessKind
from normserve.spec import options
from normserve.spec.options import FeatureAxis, Spec, get_clip_bounds, option
from normserve.utils.messages import format_value


class SamplewiseKind(StatelessKind):
    """A kind that scales each sample by the statistics of that sample.

    A sample spans the axes `over`. NaN and masked elements are excluded from its statistics.
    """

    over: FeatureAxis = option(options.parse_feature_axis, -1)

    @property
    @abstractmethod
    def rule(self) -> Rule:
        """The formula for one sample."""

    def get_shapes(
        self, direction: Direction = "apply", rank: int | None = None
    ) -> tuple[Shape, Shape]:
        shape = build_declared_shape(self.over, (), rank)
        return (shape if self._is_forecast(direction, len(shape)) else self._fix_width(shape),) * 2

    def get_unsplittable_axes(self, shape: Ints) -> Ints:
        return tuple(
            dict.fromkeys([*super().get_unsplittable_axes(shape), *self.get_mask_axes(shape)])
        )

    def get_input_axes(self, shape: Ints) -> Ints:
        return super().get_unsplittable_axes(shape) or self.get_mask_axes(shape)

    def get_mask_axes(self, shape: Ints) -> Ints:
        """Return the axes of one sample."""
        return (
            tuple(range(len(shape)))
            if self.over is None
            else resolve_axes(self.over, shape, "over")
        )

    def build_formula(self, direction: Direction, rank: int) -> Formula:
        return (self._create_form(direction, self.get_mask_axes((1,) * rank), rank),)

    def _is_forecast(self, direction: Direction, rank: int) -> bool:
        """Return whether the last axis of the data may have any length, despite `columns`."""
        return direction == "revert" and rank - 1 in self.get_mask_axes((1,) * rank)

    def _create_form(self, direction: Direction, axes: Ints, rank: int) -> Form:
        if direction == "revert":
            raise NotRevertible(
                f"A {self.kind} cannot be reverted, because the per-sample statistics are not "
                "stored."
            )
        return SampleForm(
            np.empty((0, *[1] * rank)),
            partial(compiled.normalize_samples, self.rule),
            takes_source=True,
            axes=axes,
            clip=get_clip_bounds(self.clip),
            rule=self.rule,
        )

    def _build_plan(self, request: PlanRequest) -> Plan:
        shape, dtype = request.layout.shape, self._resolve_result_dtype(request)
        axes = () if shape == (0,) else self.get_mask_axes(shape)
        form = self._create_form(request.direction, axes, len(shape))
        if 0 in shape:
            return Plan(request.get_result_layout(shape).shape, dtype, request.columns, None)
        operands, columns = request.create_operands(axes), request.columns
        if columns or not self._is_forecast(request.direction, len(shape)):
            allows_subset = request.direction == "revert" or len(shape) - 1 not in axes
            operands, columns = self._match_columns(request, operands, allows_subset=allows_subset)
        return Plan(shape, dtype, columns, plan_pass([form], operands, request.dtype, dtype))


class Unit(SamplewiseKind):
    """`x / max(norm(x), epsilon)`. A sample of zeros is unchanged."""

    kind = "unit"

    norm: str = option(options.OneOf(*NORMS), "l2")
    epsilon: float = option(options.parse_non_negative_number, 0.0)
    # scikit-learn's rule: a sample whose norm is below 10 epsilons of its dtype is unchanged.
    keep_tiny: bool | None = option(options.parse_optional_flag, None)

    @property
    def rule(self) -> NormRule:
        return NormRule(self.norm, self.epsilon, bool(self.keep_tiny))


class _CenterParser(options.OneOf):
    """Parses `center`. Null means `none`, because queries and flags parse that word as null."""

    def __call__(self, value: object) -> str:
        return super().__call__("none" if value is None else value)


# Omitted from a spec, so that specs that predate these options keep their digests.
_OMITTED_DEFAULTS = {"center": "mean", "scale": "std", "quantiles": None}


class PerSample(SamplewiseKind):
    """`(x - center) / sqrt(scale**2 + epsilon)` of each sample. Revert needs it as `context`."""

    kind = "per_sample"

    epsilon: float = option(options.parse_non_negative_number, 0.0)
    center: str = option(_CenterParser(*CENTERS), "mean")
    scale: str = option(options.OneOf(*SCALES), "std")
    # The quantile ranks that `min` and `range` use, instead of the extremes.
    quantiles: tuple[float, float] | None = option(options.parse_rank_interval, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantiles and self.scale != "range":
            raise InvalidSpec(f"With quantiles, scale must be range, but is {self.scale}.")
        if self.center == "last" and not isinstance(self.over, int):
            raise InvalidSpec(
                f"center=last needs a single axis, but over is {format_value(self.over)}."
            )

    @property
    def rule(self) -> WindowRule:
        return WindowRule(self.center, self.scale, self.quantiles, self.epsilon)

    @property
    def takes_context(self) -> bool:
        return True

    def get_settings(self) -> Spec:
        return _drop_default_options(super().get_settings())

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        return super().from_spec(_add_quantile_defaults(spec))

    @classmethod
    def parse_fit_options(cls, spec: Mapping[str, Any]) -> Spec:
        return _drop_default_options(super().parse_fit_options(_add_quantile_defaults(spec)))

    def _create_form(self, direction: Direction, axes: Ints, rank: int) -> Form:
        if direction == "apply":
            return super()._create_form(direction, axes, rank)
        measure = partial(compiled.compute_center_and_scale, self.rule)
        return ContextForm(
            np.empty((0, *[1] * rank)), axes=axes, compute_center_and_scale=measure, label=self.kind
        )


def _add_quantile_defaults(spec: Mapping[str, Any]) -> Spec:
    """Return `spec` with the defaults center=min and scale=range, if it has `quantiles`."""
    defaults = {} if spec.get("quantiles") is None else {"center": "min", "scale": "range"}
    return defaults | dict(spec)


def _drop_default_options(spec: Spec) -> Spec:
    """Return `spec` without the options that equal their value in `_OMITTED_DEFAULTS`."""
    if spec.get("quantiles"):
        return spec
    return {
        key: value for key, value in spec.items() if (key, value) not in _OMITTED_DEFAULTS.items()
    }
