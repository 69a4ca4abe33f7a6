"""The `standardize` kind: zero mean and unit variance."""

from typing import Self

import numpy as np

from normserve.data.dtypes import Floats
from normserve.data.features import describe_features
from normserve.data.parameters import parameter, parse_numbers
from normserve.engine.form import AffineForm
from normserve.errors import InvalidData, InvalidSpec
from normserve.kinds.per_feature import PerFeatureKind
from normserve.spec import options
from normserve.spec.options import option
from normserve.stats.expectation import Expectation
from normserve.stats.summary import FeatureSummary


class Standardize(PerFeatureKind):
    """`(x - mean) / std`. `with_mean` false makes the mean 0, and `with_std` false the std 1."""

    kind = "standardize"

    mean: Floats = parameter(required=False)
    std: Floats = parameter(required=False)
    ddof: int = option(options.count, 0)
    with_mean: bool = option(options.flag, True)
    with_std: bool = option(options.flag, True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_parameter("std", self.std > 0, "above 0")

    def _fill_parameters(self) -> None:
        provided = [values for values in (self.mean, self.std) if values is not None]
        for name, used, neutral in (("mean", self.with_mean, 0.0), ("std", self.with_std, 1.0)):
            if not provided or (used and getattr(self, name) is None):
                raise InvalidSpec(
                    f"The standardize spec lacks {name if provided else 'mean and std'}. Set the "
                    "parameters, or fit them on data."
                )
            if not used:
                self._set_frozen_field(name, parse_numbers(np.full(provided[0].shape, neutral)))

    def forward_form(self) -> AffineForm:
        return AffineForm.of(self.mean, self.std)

    def expectation(self, *, is_measured: bool) -> Expectation:
        return Expectation.from_moments(
            self.mean if self.with_mean else np.nan, self.std if self.with_std else np.nan
        )

    @classmethod
    def from_summary(cls, summary: FeatureSummary) -> Self:
        moments = summary.moments
        ddof, with_std = summary.options["ddof"], summary.options["with_std"]
        constant = moments.is_constant
        too_few = ~constant & (moments.count <= ddof)
        if with_std and np.any(too_few):
            raise InvalidData(
                f"ddof={ddof} needs more than {ddof} values, but there are too few in "
                f"{describe_features(too_few, summary.columns)}."
            )
        correction = np.sqrt(moments.count / np.maximum(moments.count - ddof, 1)) if ddof else 1
        std = np.where(constant, 1.0, moments.std * correction)
        return cls.fitted(summary, constant & with_std, mean=moments.mean, std=std)
