"""The input and the output types of the fault detectors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array
from normserve.drift.causes.similarity import BaselineSimilarity
from normserve.drift.metrics import DriftMetrics

# A segment is selected for being unusual, and may be natural variation such as a cold week. A
# pattern that can also occur naturally must therefore last this many rows.
MIN_SEGMENT_ROWS = 400


class Finding(NamedTuple):
    """A cause, the flat indices of the affected features, and a message for the user."""

    cause: str
    features: Array
    message: str


@dataclass(frozen=True, eq=False)
class DiagnosisContext:
    """The metrics of the full window or of a part, and the mask of unexplained features."""

    metrics: DriftMetrics
    similarity: BaselineSimilarity
    is_full_window: bool
    unexplained: Array

    @property
    def is_candidate(self) -> Array:
        """The mask of features that have no cause yet, and enough data to be diagnosed."""
        return np.asarray(self.unexplained & self.metrics.has_enough_data)

    @property
    def has_enough_rows(self) -> Array:
        """The mask of features with enough rows to report a pattern that can occur naturally."""
        return np.asarray(self.is_full_window | (self.metrics.evidence >= MIN_SEGMENT_ROWS))

    @property
    def is_extreme_outlier(self) -> Array:
        """The mask of features that are further from the fit than natural variation explains."""
        ratio = self.similarity.magnitude_ratio
        is_far = (np.abs(self.metrics.mean_shift) > 6) | (np.abs(np.log(ratio)) > np.log(40))
        return np.asarray(is_far & (self.similarity.foreign_share > 0.9))

    @property
    def has_sufficient_evidence(self) -> Array:
        return np.asarray(self.has_enough_rows | self.is_extreme_outlier)

    @property
    def is_drift_widespread(self) -> bool:
        """Whether so many features drift, as in a new population, that patterns match by chance."""
        return bool(
            self.metrics.is_drifting.sum() > max(2, 0.45 * self.metrics.fitted.feature_count)
        )
