"""The `clip` kind: per-feature lower and upper bounds."""

import math
from collections.abc import Mapping
from dataclasses import field
from functools import partial
from typing import Any, Self

import numpy as np

from normserve.data.dtypes import Floats
from normserve.data.parameters import parse_numbers
from normserve.engine.steps import ClipForm
from normserve.errors import InvalidSpec
from normserve.kinds.lossy import LossyKind
from normserve.spec import options
from normserve.spec.options import Spec, option
from normserve.stats.expectation import Expectation
from normserve.stats.summary import FeatureSummary

_UNBOUNDED = {"low": -math.inf, "high": math.inf}
_DEFAULT_RANKS = (0.01, 0.99)


def _parse_bounds(unbounded_value: float, value: object) -> Floats:
    def replace_nulls(item: object, depth: int) -> Any:
        if isinstance(item, list | tuple) and depth:
            return [replace_nulls(child, depth - 1) for child in item]
        return unbounded_value if item is None else item

    return parse_numbers(replace_nulls(value, depth=64))


def _declare_bound(name: str) -> Any:
    """Declare the parameter `name`, in which null means unbounded."""
    metadata = {"parse": partial(_parse_bounds, _UNBOUNDED[name]), "parameter": True}
    return field(default=None, metadata=metadata)


class Clip(LossyKind):
    """Clips each feature to `low` and `high`, which a fit sets to the two `quantiles`."""

    kind = "clip"

    low: Floats = _declare_bound("low")
    high: Floats = _declare_bound("high")
    quantiles: tuple[float, float] | None = option(options.parse_rank_interval, None)

    def _fill_parameters(self) -> None:
        if self.low is None and self.high is None:
            raise InvalidSpec(
                "The clip spec lacks low and high. Set at least one, or fit them on data."
            )
        bounds = {name: getattr(self, name) for name in _UNBOUNDED}
        self._broadcast_parameters(
            {
                name: np.array(_UNBOUNDED[name]) if bound is None else bound
                for name, bound in bounds.items()
            }
        )

    def _check_values(self) -> None:
        self._check_parameter("low", self.low < math.inf, "finite or null")
        self._check_parameter("high", self.high > -math.inf, "finite or null")
        self._check_parameter("high", self.high >= self.low, "at least low")
        if not self.feature_shape and np.isinf(self.low) and np.isinf(self.high):
            raise InvalidSpec("A clip needs a finite low or high.")

    def get_settings(self) -> Spec:
        settings = super().get_settings()
        for name in _UNBOUNDED:
            if (is_unbounded := np.isinf(settings[name])).any():  # JSON has no infinity.
                settings[name] = np.where(is_unbounded, np.array(None), settings[name]).tolist()
        return settings

    def forward_form(self) -> ClipForm:
        return ClipForm(np.array([self.low, self.high]))

    def expectation(self, *, is_measured: bool) -> Expectation:
        if self.quantiles is None:
            return Expectation()
        return Expectation(self.low, self.high, 1 - self.quantiles[1] + self.quantiles[0])

    @classmethod
    def parse_fit_options(cls, spec: Mapping[str, Any]) -> Spec:
        parsed = super().parse_fit_options(spec)
        return parsed | {"quantiles": parsed["quantiles"] or _DEFAULT_RANKS}

    @classmethod
    def needs_quantiles(cls, fit_options: Spec) -> bool:
        return True

    @classmethod
    def from_summary(cls, summary: FeatureSummary) -> Self:
        low, high = summary.estimate_quantiles(summary.options["quantiles"])
        return cls.fitted(summary, low=low, high=high)
