"""The `maxabs` kind: scales the largest magnitude to 1."""

from typing import Self

import numpy as np

from normserve.data.dtypes import Floats
from normserve.data.parameters import parameter
from normserve.engine.form import AffineForm
from normserve.kinds.per_feature import PerFeatureKind
from normserve.stats.expectation import Expectation
from normserve.stats.summary import FeatureSummary


class MaxAbs(PerFeatureKind):
    """`x / max_abs`, which keeps zeros and signs."""

    kind = "maxabs"

    max_abs: Floats = parameter()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_parameter("max_abs", self.max_abs > 0, "above 0")

    def forward_form(self) -> AffineForm:
        return AffineForm.of(0.0, self.max_abs)

    def expectation(self, *, is_measured: bool) -> Expectation:
        return Expectation(-self.max_abs, self.max_abs)

    @classmethod
    def from_summary(cls, summary: FeatureSummary) -> Self:
        largest = np.maximum(np.abs(summary.moments.min), np.abs(summary.moments.max))
        # As in scikit-learn, a nonzero constant feature is still divided by its magnitude.
        return cls.fitted(summary, largest == 0, max_abs=np.where(largest == 0, 1.0, largest))
