from normserve.data.dtypes import Floats
from normserve.plugin import AffineForm, PerFeatureKind, number, option, parameter


class Midrange(PerFeatureKind):
    """`(x - middle) * factor`."""

    kind = "midrange"

    middle: Floats = parameter()
    factor: float = option(number, 1.0)

    def forward_form(self):
        return AffineForm.of(self.middle, 1.0, self.factor)

    @classmethod
    def from_summary(cls, summary):
        return cls.fitted(summary, middle=(summary.moments.min + summary.moments.max) / 2)
