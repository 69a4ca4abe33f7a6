"""The `minmax` kind: maps the fitted bounds to a range."""

from typing import Self

import numpy as np

from normserve.data.dtypes import Floats, is_constant
from normserve.data.parameters import parameter
from normserve.engine.form import AffineForm
from normserve.kinds.base import format_constant_warning
from normserve.kinds.per_feature import PerFeatureKind
from normserve.kinds.robust import format_tied_warning
from normserve.kinds.round_trip import add_round_trip_warnings
from normserve.spec import options
from normserve.spec.options import Spec, option
from normserve.stats.expectation import Expectation
from normserve.stats.summary import FeatureSummary


class MinMax(PerFeatureKind):
    """`(x - min) / (max - min)`, scaled to `range`. If the bounds are equal, the divisor is 1."""

    kind = "minmax"

    min: Floats = parameter()
    max: Floats = parameter()
    range: tuple[float, float] = option(options.parse_interval, (0.0, 1.0))
    # The quantile ranks to fit as the bounds, instead of the minimum and maximum.
    quantiles: tuple[float, float] | None = option(options.parse_rank_interval, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_parameter("max", self.max >= self.min, "at least min")
        with np.errstate(over="ignore"):
            self._check_parameter(
                "max", np.isfinite(self.max - self.min), "a finite distance from min"
            )
        # A fit cannot handle this by setting max = min + 1, because that sum may be rounded.
        if (tied := is_constant(self.min, self.max)).any():
            warning = (
                format_tied_warning(tied, self.columns, self.quantiles)
                if self.quantiles
                else format_constant_warning(tied, self.columns)
            )
            self._set_frozen_field("warnings", tuple(dict.fromkeys([*self.warnings, warning])))

    def forward_form(self) -> AffineForm:
        low, high = self.range
        spread = np.where(is_constant(self.min, self.max), 1.0, self.max - self.min)
        return AffineForm.of(self.min, spread, high - low, low)

    def expectation(self, *, is_measured: bool) -> Expectation:
        first, last = self.quantiles or (0, 1)
        return Expectation(self.min, self.max, 1 - last + first)

    @classmethod
    def needs_quantiles(cls, fit_options: Spec) -> bool:
        return fit_options["quantiles"] is not None

    @classmethod
    def from_summary(cls, summary: FeatureSummary) -> Self:
        ranks = summary.options["quantiles"]
        low, high = (
            summary.estimate_quantiles(ranks)
            if ranks
            else (summary.moments.min, summary.moments.max)
        )
        constant = summary.moments.is_constant & (not ranks)
        return add_round_trip_warnings(
            cls.fitted(summary, constant, min=low, max=high), summary.moments
        )
