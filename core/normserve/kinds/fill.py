"""The `fill` kind: imputation of missing values."""

from typing import Self

from normserve.data.dtypes import Floats
from normserve.data.parameters import parameter
from normserve.engine.steps import FillForm
from normserve.kinds.lossy import LossyKind
from normserve.spec import options
from normserve.spec.columns import Columns
from normserve.spec.options import Spec, option
from normserve.stats.summary import FeatureSummary


class Fill(LossyKind):
    """Replaces NaN with `value`, which a fit computes according to `strategy`."""

    kind = "fill"

    value: Floats = parameter()
    strategy: str = option(options.OneOf("mean", "median"), "mean")

    def _fill_parameters(self) -> None:
        self._broadcast_parameters({"value": self.value})

    def forward_form(self) -> FillForm:
        return FillForm(self.value[None])

    def get_filled_indices(self, columns: Columns | None, width: int) -> list[int]:
        return list(range(width))

    @classmethod
    def needs_quantiles(cls, fit_options: Spec) -> bool:
        return bool(fit_options["strategy"] == "median")

    @classmethod
    def from_summary(cls, summary: FeatureSummary) -> Self:
        by_median = cls.needs_quantiles(summary.options)
        return cls.fitted(
            summary,
            value=summary.estimate_quantiles([0.5])[0] if by_median else summary.moments.mean,
        )
