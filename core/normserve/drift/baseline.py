"""The reference statistics of a normalizer, from its fit or implied by its parameters."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.data.layout import Ints
from normserve.normalizer import Normalizer
from normserve.spec.columns import Columns
from normserve.stats.moments import Moments
from normserve.stats.profile import BINS, MAX_FEATURES, Grid, compute_profile, get_sample_size
from normserve.stats.summary import FeatureSummary
from normserve.utils.messages import format_value, join_truncated

_ROBOTICS_FORMATS = ("lerobot", "gr00t", "openpi", "openvla", "octo")


@dataclass(frozen=True, eq=False)
class Baseline:
    """Reference statistics for drift. Each array is flat over the features, NaN if unknown."""

    shape: Ints
    columns: Columns | None
    is_image: bool
    mean: Floats
    std: Floats
    # These five fields are as in `Expectation`.
    low: Floats
    high: Floats
    beyond: float = 0.0
    is_range: bool = True
    is_measured: bool = True
    # Known only from a fit: the value count, the share of NaN, and the share in each bin.
    count: Floats | float = math.inf
    missing: Floats | float = 0.0
    shares: Floats | None = None
    magnitude_shares: Floats | None = None
    # The mean and std of the fitted data after apply.
    normalized: tuple[Floats | float, Floats | float] = (0.0, 1.0)
    # Each feature's index in an unnamed input array, if that has extra or reordered columns.
    input_indices: Array | None = None
    # Whether the statistics describe the outputs of apply, pooled over all groups.
    has_groups: bool = False

    @property
    def feature_count(self) -> int:
        return len(self.mean)

    @property
    def grid(self) -> Grid:
        """The bins that the fitted and the live histogram share."""
        return Grid.from_bounds(self.low, self.high)

    @property
    def sample_count(self) -> Floats:
        """A lower bound on the number of values that the histogram shares were computed from."""
        return np.asarray(
            np.minimum(self.count, np.full(self.feature_count, get_sample_size(self.feature_count)))
        )

    @property
    def statistics_mask(self) -> Array:
        """The mask of features with at least one known statistic."""
        return np.asarray(~np.isnan([self.mean, self.std, self.low, self.high]).all(axis=0))

    @property
    def has_wide_spread(self) -> Array:
        """The mask of features whose std is about as large as their mean, or larger."""
        return np.asarray(self.std > 0.7 * np.abs(self.mean))

    @property
    def center_and_spread(self) -> tuple[Floats, Floats]:
        """The mean and the std, estimated from the bounds where only those are known."""
        center = np.where(np.isnan(self.mean), self.low / 2 + self.high / 2, self.mean)
        return center, np.where(np.isnan(self.std), self.high / 5 - self.low / 5, self.std)

    def get_feature_name(self, index: int) -> str | None:
        return self.columns[index % len(self.columns)] if self.columns else None

    def format_features(self, features: Array) -> str:
        """Return a phrase that names the feature indices in `features`, for use in a message."""
        noun = "channel" if self.is_image else "feature"
        if len(features) == self.feature_count > 2:
            return f"all {self.feature_count} {noun}s"
        names = (
            format_value(self.get_feature_name(index)) if self.columns else str(index)
            for index in features.tolist()
        )
        suffix = "s" if len(features) > 1 else ""
        return f"{noun}{suffix} {join_truncated(names, len(features), 6)}"


def is_watchable(normalizer: Normalizer) -> bool:
    return normalizer.has_features and math.prod(normalizer.feature_shape) <= MAX_FEATURES


def build_baselines(normalizer: Normalizer) -> dict[str, Baseline]:
    """Return the baseline of each watchable member. A single-tensor normalizer has the key ''."""
    members = normalizer.get_members("")
    return {
        name: build_baseline(normalizer, name) for name in members if is_watchable(members[name])
    }


def build_baseline(root_normalizer: Normalizer, member: str) -> Baseline:
    """Return the baseline of `member` from its fit summary, or else from its parameters."""
    normalizer = root_normalizer.member(member or None)
    if normalizer.groups is not None:
        return _build_output_baseline(normalizer)
    shape, summary = normalizer.feature_shape, normalizer.summary
    with np.errstate(all="ignore"):
        if isinstance(summary, FeatureSummary):
            statistics = _extract_statistics(summary.moments, summary.profile)
        else:
            is_robotics_format = (
                root_normalizer.origin is not None
                and root_normalizer.origin.format in _ROBOTICS_FORMATS
            )
            statistics = normalizer.expectation(is_measured=is_robotics_format)._asdict()
            if (rows := statistics.pop("rows")) is not None:
                axes = tuple(range(1, rows.ndim))
                moments = Moments.from_array(rows, axes)
                statistics |= _extract_statistics(
                    moments, compute_profile(rows, axes, None, moments)
                )
        for name in ("mean", "std", "low", "high"):
            statistics[name] = np.full(shape, statistics[name]).ravel()
        statistics["normalized"] = normalizer.get_normalized_moments(
            statistics["mean"], statistics["std"]
        )
    statistics["input_indices"] = normalizer.input_indices
    return Baseline(
        shape, normalizer.columns, normalizer.get_image_layout() is not None, **statistics
    )


def _build_output_baseline(normalizer: Normalizer) -> Baseline:
    """Return the baseline of the outputs, since raw inputs differ too much between groups."""
    columns, summary = normalizer.output_columns, normalizer.normalized_summary
    shape = normalizer.feature_shape
    shape = (*shape[:-1], len(columns)) if columns else shape
    statistics: dict[str, Any] = dict.fromkeys(("mean", "std", "low", "high"), np.nan)
    if summary:
        with np.errstate(all="ignore"):
            statistics |= _extract_statistics(summary.moments, summary.profile)
    for name in ("mean", "std", "low", "high"):
        statistics[name] = np.full(shape, statistics[name]).ravel()
    # The extremes are those of a sample, so a few values lie beyond them.
    beyond = 2 / (summary.moments.count.max() + 1) if summary else 0.0
    unknown = np.nan, np.nan
    return Baseline(
        shape, columns, False, **statistics, beyond=beyond, normalized=unknown, has_groups=True
    )


def _extract_statistics(moments: Moments, profile: Array | None) -> dict[str, Any]:
    weights = None if profile is None else profile.reshape(-1, 2, BINS).astype(np.float64)
    shares = None if weights is None else weights / weights.sum(axis=2, keepdims=True)
    # A recipe may have had no values in a column that it fits nothing on.
    unknown = np.where(moments.count > 0, 0.0, np.nan)
    return {
        "low": moments.min + unknown,
        "high": moments.max + unknown,
        "mean": moments.mean + unknown,
        "std": np.where(moments.is_constant, 0.0, moments.std) + unknown,
        "count": moments.count.ravel(),
        "missing": (moments.missing / (moments.count + moments.missing)).ravel(),
        "shares": None if shares is None else shares[:, 0],
        "magnitude_shares": None if shares is None else shares[:, 1],
    }
