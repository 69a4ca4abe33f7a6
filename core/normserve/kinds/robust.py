"""The `robust` kind: centers on the median, and scales by the distance between two quantiles."""

from dataclasses import replace
from typing import Self

import numpy as np

from normserve.data.dtypes import Array, Floats, is_constant
from normserve.data.features import describe_features
from normserve.data.parameters import parameter
from normserve.engine.form import AffineForm
from normserve.kinds.per_feature import PerFeatureKind
from normserve.kinds.round_trip import add_round_trip_warnings
from normserve.spec import options
from normserve.spec.columns import Columns
from normserve.spec.options import Spec, option
from normserve.stats.expectation import Expectation
from normserve.stats.summary import FeatureSummary


class Robust(PerFeatureKind):
    """`(x - median) / spread`, which is robust to outliers."""

    kind = "robust"

    median: Floats = parameter()
    spread: Floats = parameter()
    quantiles: tuple[float, float] = option(options.parse_rank_interval, (0.25, 0.75))

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_parameter("spread", self.spread > 0, "above 0")

    def forward_form(self) -> AffineForm:
        return AffineForm.of(self.median, self.spread)

    def expectation(self, *, is_measured: bool) -> Expectation:
        first, last = self.quantiles
        if not first <= 0.5 <= last:
            return Expectation()
        low, high = self.median - self.spread, self.median + self.spread
        return Expectation(low, high, 1 - last + first, is_range=False)

    @classmethod
    def needs_quantiles(cls, fit_options: Spec) -> bool:
        return True

    @classmethod
    def from_summary(cls, summary: FeatureSummary) -> Self:
        median, low, high = summary.estimate_quantiles([0.5, *summary.options["quantiles"]])
        tied, constant = is_constant(low, high), summary.moments.is_constant
        spread = np.where(tied, 1.0, high - low)
        normalizer = cls.fitted(summary, tied & constant, median=median, spread=spread)
        if np.any(varying := tied & ~constant):
            warning = format_tied_warning(varying, summary.columns, summary.options["quantiles"])
            normalizer = replace(normalizer, warnings=(*normalizer.warnings, warning))
        return add_round_trip_warnings(normalizer, summary.moments)


def format_tied_warning(tied: Array, columns: Columns | None, ranks: tuple[float, float]) -> str:
    """Return the warning for the `tied` features, whose quantiles at both `ranks` are equal."""
    return (
        f"The quantiles {ranks[0]:g} and {ranks[1]:g} are equal, so divided by 1 instead of by "
        f"their distance: {describe_features(tied, columns)}. Wider quantiles may find a spread."
    )
