"""The statistics of the training data that a normalizer's explicit parameters imply."""

from typing import Any, NamedTuple

import numpy as np

from normserve.data.dtypes import Floats

# By Chebyshev's inequality, at most a quarter of the values are beyond two standard deviations.
DEVIATIONS, CHEBYSHEV_TAIL_FRACTION = 2, 0.25


class Expectation(NamedTuple):
    """The statistics that parameters imply: one number per feature, or NaN if it is unknown."""

    # At most the fraction `beyond` of the values was outside these bounds.
    low: Any = np.nan
    high: Any = np.nan
    beyond: float = 0.0
    mean: Any = np.nan
    std: Any = np.nan
    # Whether the bounds are the fitted range, and not derived from other statistics.
    is_range: bool = True
    # Whether `mean` and `std` are known to be measured statistics, and not chosen constants.
    is_measured: bool = True
    # Rows with the distribution of the training data. If set, they replace the statistics.
    rows: Floats | None = None

    @staticmethod
    def from_moments(mean: Any, std: Any, *, is_measured: bool = True) -> Expectation:
        """Return the expectation that follows from `mean` and `std` alone."""
        radius = DEVIATIONS * abs(std)
        low, high = mean - radius, mean + radius
        return Expectation(low, high, CHEBYSHEV_TAIL_FRACTION, mean, abs(std), False, is_measured)
