"""The `quantile` kind: maps each feature's distribution to a uniform or a normal one."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Self

import numpy as np

from normserve.data.dtypes import FLOAT32, FLOAT64, Array, DType, Floats
from normserve.data.features import describe_features
from normserve.data.parameters import parameter
from normserve.engine import compiler, reference
from normserve.engine.form import FunctionForm
from normserve.engine.traceable_ops import is_traced, look_up
from normserve.errors import InvalidSpec
from normserve.kinds.per_feature import PerFeatureKind
from normserve.kinds.tie_snapping import SnapFunction, create_precision_snap, is_float32
from normserve.spec import options
from normserve.spec.options import Spec, option
from normserve.stats import normal
from normserve.stats.expectation import Expectation
from normserve.stats.summary import FeatureSummary

# As in scikit-learn, the normal output is clipped at this rank, about 5.2 standard deviations.
EDGE = 1e-7
# Includes the extreme results of apply after they are rounded to float32.
REVERT_EDGE = EDGE * (1 + 1e-5)


def _parse_quantile_count(value: object) -> int:
    if not 2 <= (number := options.count(value)) <= 100_000:
        raise ValueError("from 2 to 100000")
    return number


class Quantile(PerFeatureKind):
    """Maps a value to its rank in `quantiles`, whose rows are at evenly spaced ranks."""

    kind = "quantile"
    leading_axis_count = 1

    quantiles: Floats = parameter()
    distribution: str = option(options.OneOf("uniform", "normal"), "uniform")
    n_quantiles: int = option(_parse_quantile_count, 1000)
    # For the normal distribution, values within this distance of an extreme count as that extreme.
    # If it is set, ties are compared as in scikit-learn.
    margin: float | None = option(options.parse_non_negative_number, None)

    def _canonicalize_parameters(self) -> None:
        if self.quantiles.ndim < 1 or len(self.quantiles) < 2:
            raise InvalidSpec(
                "quantiles must have at least two rows: the lowest values, and the highest."
            )
        shape = self._conform_shape("each row of quantiles", np.asarray(self.quantiles[0])).shape
        self._set_frozen_field("quantiles", self.quantiles.reshape(-1, *shape))
        self._check_columns()
        with np.errstate(all="ignore"):
            steps = np.diff(self.quantiles, axis=0)
        self._check_parameter(
            "quantiles",
            np.all(np.isfinite(steps) & (steps >= 0), axis=0),
            "finite and non-decreasing",
        )

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.quantiles.shape[1:]

    @cached_property
    def _rows(self) -> Floats:
        """The quantiles with one contiguous row per feature, for cache locality in a search."""
        return np.ascontiguousarray(self.quantiles.reshape(len(self.quantiles), -1).T)

    @property
    def margins(self) -> Floats:
        if self.margin is not None:
            return np.full(self.feature_shape, self.margin)
        # scikit-learn's margin is absolute, so it can exceed the range of a small-scale feature.
        return np.asarray(np.minimum(EDGE, 1e-4 * (self.quantiles[-1] - self.quantiles[0])))

    @property
    def end_ranks(self) -> tuple[Floats, Floats]:
        """The ranks of the minimum and maximum. With a `margin`, the mid-ranks of their ties."""
        if self.margin is None:
            return np.zeros(self.feature_shape), np.ones(self.feature_shape)
        low, high = (
            (np.sum(self.quantiles == end, axis=0) - 1) / 2 / (len(self.quantiles) - 1)
            for end in (self.quantiles[0], self.quantiles[-1])
        )
        return np.asarray(low), np.asarray(1 - high)

    @property
    def converts_precision(self) -> bool:
        """Whether a tie also matches in the other float precision. In scikit-learn it does not."""
        return self.margin is None

    def forward_form(self) -> FunctionForm:
        function: Callable[..., Floats] = _to_rank
        if self.distribution == "normal":
            function = partial(_to_normal, np.reshape([self.margins, *self.end_ranks], (3, -1)))
        if not self.converts_precision:
            # scikit-learn adds its margin in the input's dtype, where it may round away.
            return replace(self._create_form(function), takes_source=self.distribution == "normal")
        get_snap = cache(partial(create_precision_snap, self._rows.T))
        return replace(
            self._create_form(partial(_snap_and_run, get_snap, function)), takes_source=True
        )

    def backward_form(self) -> FunctionForm:
        return self._create_form(_from_normal if self.distribution == "normal" else _from_rank)

    def _create_form(self, function: Callable[..., Floats]) -> FunctionForm:
        # The form's only parameter is the feature index, which selects the row of quantiles.
        rows = self._rows
        feature_indices = np.arange(len(rows)).reshape(self.feature_shape)
        form = FunctionForm.of(
            lambda x, feature, **options: function(rows, x, feature.astype(np.int64), **options),
            feature_indices,
        )
        return replace(form, held_bytes=rows.nbytes)

    def expectation(self, *, is_measured: bool) -> Expectation:
        # The extremes are overweighted among so few values, so their moments are unreliable.
        return Expectation(rows=self.quantiles, is_measured=False)

    def get_normalized_moments(self, mean: Floats, std: Floats) -> tuple[float, float]:
        return (0.5, math.sqrt(1 / 12)) if self.distribution == "uniform" else (0.0, 1.0)

    @classmethod
    def needs_quantiles(cls, fit_options: Spec) -> bool:
        return True

    @classmethod
    def from_summary(cls, summary: FeatureSummary) -> Self:
        moments = summary.moments
        count = max(
            2, min(summary.options["n_quantiles"], int(np.max(moments.count + moments.missing)))
        )
        quantiles = np.maximum.accumulate(
            summary.estimate_quantiles(np.linspace(0, 1, count)), axis=0
        )
        normalizer = cls.fitted(summary, quantiles=quantiles)
        if not np.any(constant := moments.is_constant):
            return normalizer
        warning = (
            "Constant, so mapped to the ends of the distribution: "
            f"{describe_features(constant, summary.columns)}."
        )
        return replace(normalizer, warnings=(*normalizer.warnings, warning))


def _snap_and_run(
    get_snap: Callable[..., SnapFunction | None],
    function: Callable[..., Floats],
    rows: Floats,
    x: Floats,
    feature: Array,
    source: DType = FLOAT64,
) -> Floats:
    snap_values = get_snap(to_float32=is_float32(source))
    return function(rows, x if snap_values is None else snap_values(x, feature), feature)


def _to_rank(rows: Floats, x: Floats, feature: Array) -> Floats:
    if is_traced(x) or (kernel := compiler.get_rank_kernel()) is None:
        return reference.compute_ranks(x, feature, rows)
    ranks = np.empty(x.shape)
    features = np.ascontiguousarray(np.broadcast_to(feature, x.shape))
    kernel(x.ravel(), features.ravel(), rows, ranks.ravel())
    return ranks


def _to_normal(
    ends: Floats, rows: Floats, x: Floats, feature: Array, source: DType = FLOAT64
) -> Floats:
    dtype = FLOAT32 if is_float32(source) else FLOAT64
    table, width = rows.ravel(), rows.shape[1]
    lowest, highest = (look_up(table, feature * width + offset) for offset in (0, width - 1))
    margin, low_rank, high_rank = (look_up(row, feature) for row in ends)
    ranks = np.where(x == highest, high_rank, _to_rank(rows, x, feature))
    ranks = np.where(x == lowest, low_rank, ranks)
    rounded, margin = x.astype(dtype, copy=False), margin.astype(dtype)
    ranks[rounded + margin > highest] = 1.0
    ranks[rounded - margin < lowest] = 0.0
    edge = EDGE - np.spacing(1.0)
    return normal.inverse_cdf(ranks.clip(edge, 1 - edge))


def _from_rank(rows: Floats, ranks: Floats, feature: Array) -> Floats:
    last = rows.shape[1] - 1
    positions = ranks.clip(0, 1) * last
    below = np.where(positions < last - 1, positions, last - 1).astype(np.int64)
    table = rows.ravel()
    index = feature * (last + 1) + below
    low, high = look_up(table, index), look_up(table, index + 1)
    interpolated: Floats = low + (high - low) * (positions - below)
    return np.where(positions == last, high, interpolated)


def _from_normal(rows: Floats, z: Floats, feature: Array) -> Floats:
    ranks = normal.cdf(z)
    ranks = np.where(ranks < REVERT_EDGE, 0.0, np.where(ranks > 1 - REVERT_EDGE, 1.0, ranks))
    return _from_rank(rows, ranks, feature)
