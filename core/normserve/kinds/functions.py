"""The kinds that apply one fixed function: logarithms, the square root and related functions."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from normserve.data.dtypes import FLOAT64
from normserve.data.tensor import Batch
from normserve.data.transform_options import Direction
from normserve.engine.form import Form
from normserve.engine.logarithms import expm1, log1p
from normserve.engine.steps import UnaryForm, UnaryFunction
from normserve.kinds.recipe_fit.stages import iter_chunk_indices
from normserve.kinds.stateless import StatelessKind, get_last_axis
from normserve.kinds.stepped import SteppedKind
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.merging import split_clips
from normserve.kinds.steps.step import Step
from normserve.limits import Limits
from normserve.spec.options import Spec, get_clip_bounds, option, parse_optional_flag
from normserve.stats.summary import ColumnSummary


class FunctionKind(SteppedKind, StatelessKind):
    """An increasing elementwise function. If `columns` is set, it applies to those columns."""

    checks_data = True
    curve: ClassVar[UnaryFunction]
    inverse: ClassVar[UnaryFunction]

    def build_forms(self, direction: Direction) -> tuple[Form, ...]:
        table = np.empty((0, *self.feature_shape))
        if direction == "revert":
            # An infinite error bound selects float64 arithmetic, as in every revert.
            return (UnaryForm(table, self._get_inverse()._replace(absolute_error=math.inf)),)
        return tuple(split_clips([UnaryForm(table, self.curve, clip=get_clip_bounds(self.clip))]))

    def _get_inverse(self) -> UnaryFunction:
        return self.inverse

    @cached_property
    def pipeline(self) -> StepPipeline:
        shape = (len(self.columns),) if self.columns else ()
        column_indices = np.arange(math.prod(shape))
        return StepPipeline([Step("", self, column_indices)], shape, self.columns, column_indices)

    @classmethod
    def summarize(cls, batch: Batch, fit_options: Spec, limits: Limits | None) -> ColumnSummary:
        """Summarize `batch`, and raise `InvalidData` for a value outside the function's domain."""
        summary = super().summarize(batch, fit_options, limits)
        tensor = cls._get_fit_input(batch, fit_options)
        function, shape = cls.from_summary(summary), tensor.data.shape
        for index in iter_chunk_indices(shape, set(get_last_axis(shape))):
            mask = None if tensor.mask is None else tensor.mask[index]
            function.apply(tensor.data[index], mask=mask, columns=tensor.columns, dtype=FLOAT64)
        return summary


def _compute_logit(x: Any, out: Any) -> Any:
    # Near x = 0.5, `log(x / (1 - x))` loses precision.
    return np.add(
        np.where(x < 0.25, np.log(x / (1 - x)), log1p((2 * x - 1) / (1 - x))), 0.0, out=out
    )


def _compute_logistic(x: Any, out: Any) -> Any:
    small = np.exp(-abs(x))
    return np.divide(np.where(x < 0, small, 1.0), 1 + small, out=out)


def _make_odd_function(function: Callable[[Any], Any]) -> Any:
    def compute(x: Any, out: Any) -> Any:
        # `np.sign` would make the gradient 0 at x = 0.
        sign = 1 - 2 * (x < 0).astype(x.dtype)
        return np.multiply(function(x * sign), sign, out=out)

    return compute


def _square_clamped(x: Any, out: Any) -> Any:
    # A square root is never negative, so a negative prediction is clamped to 0.
    clamped = np.where(x < 0, 0.0, x)
    return np.multiply(clamped, abs(clamped), out=out)


class Log(FunctionKind):
    """The natural logarithm."""

    kind = "log"
    curve = UnaryFunction(kind, np.log, lambda x: x <= 0, "values above 0")
    inverse = UnaryFunction("exp", np.exp)


class Log1p(FunctionKind):
    """`log(1 + x)`, which maps 0 to 0."""

    kind = "log1p"
    curve = UnaryFunction(kind, log1p, lambda x: x <= -1, "values above -1", is_slow_on_nan=False)
    inverse = UnaryFunction("expm1", expm1, is_slow_on_nan=False)


class Sqrt(FunctionKind):
    """The square root. Revert gives 0 for a negative value, unless `square_negatives` is set."""

    kind = "sqrt"
    curve = UnaryFunction(kind, np.sqrt, lambda x: x < 0, "values of 0 or more", relative_error=1.0)
    inverse = UnaryFunction("square", _square_clamped)

    square_negatives: bool | None = option(parse_optional_flag, None)

    def _get_inverse(self) -> UnaryFunction:
        return UnaryFunction("square", np.square) if self.square_negatives else self.inverse

    @classmethod
    def parse_fit_options(cls, spec: Mapping[str, Any]) -> Spec:
        parsed = super().parse_fit_options(spec)
        if not parsed["square_negatives"]:  # The options of a stored summary lack this key.
            parsed.pop("square_negatives")
        return parsed


class Asinh(FunctionKind):
    """The inverse hyperbolic sine: linear near 0, and logarithmic for large magnitudes."""

    kind = "asinh"
    # Computed in float64: some processors are 1 ulp off in float32, which the inverse amplifies.
    curve = UnaryFunction(kind, np.arcsinh, absolute_error=math.inf)
    inverse = UnaryFunction("sinh", np.sinh)


class Logit(FunctionKind):
    """`log(x / (1 - x))`, for proportions."""

    kind = "logit"
    curve = UnaryFunction(
        kind, _compute_logit, lambda x: (x <= 0) | (x >= 1), "values between 0 and 1", 0.0, 12.0
    )
    inverse = UnaryFunction("logistic", _compute_logistic)


class Symlog(FunctionKind):
    """`sign(x) * log1p(abs(x))`."""

    kind = "symlog"
    curve = UnaryFunction(kind, _make_odd_function(log1p), is_slow_on_nan=False)
    inverse = UnaryFunction("symexp", _make_odd_function(expm1), is_slow_on_nan=False)
