"""The count, mean, standard deviation and extremes of each feature."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from normserve.data.dtypes import Array, Floats, is_constant
from normserve.data.layout import Ints
from normserve.engine.scan import scan_moments


@dataclass(frozen=True, eq=False)
class Moments:
    """Statistics as arrays of the feature shape. A feature without values has count 0.

    >>> monday, tuesday = np.array([[1.0], [3.0]]), np.array([[5.0], [7.0]])
    >>> Moments.from_array(monday, (1,)).merge(Moments.from_array(tuesday, (1,))).mean.tolist()
    [4.0]
    """

    count: Array
    missing: Array
    mean: Floats
    # The rounding error of `mean`. With it, a small spread around a large mean merges exactly.
    residual: Floats
    # The population standard deviation. The variance would overflow or underflow much sooner.
    std: Floats
    min: Floats
    max: Floats

    def __post_init__(self) -> None:
        for array in self.to_dict().values():
            array.flags.writeable = False

    @staticmethod
    def from_array(data: Array, axes: Ints, mask: Array | None = None) -> Moments:
        """Reduce `data` over all axes except `axes`. `mask` may broadcast only along `axes`."""
        moments = Moments.measure_with_rescaling(
            lambda exponents: _from_state(scan_moments(data, axes, mask, exponents))
        )
        return replace(moments, missing=_count_unmasked(data.shape, axes, mask) - moments.count)

    @staticmethod
    def measure_with_rescaling(measure: Callable[[Array | None], Moments]) -> Moments:
        """Return `measure(None)`. For extreme spreads, call it again with scaling exponents."""
        moments = measure(None)
        spread = moments.spread
        extreme = (spread < 1e-130) & (spread > 0) | (spread > 1e130) & (spread < np.inf)
        if not extreme.any():
            return moments
        # Their squares would leave the range of float64, so scale them by a power of two.
        exponents = np.where(extreme, np.frexp(spread)[1], 0)
        scaled = measure(-exponents)
        return replace(
            moments,
            mean=np.ldexp(scaled.mean, exponents),
            residual=np.ldexp(scaled.residual, exponents),
            std=np.ldexp(scaled.std, exponents),
        )

    def merge(self, other: Moments) -> Moments:
        """Return the moments of the data of both `self` and `other`."""
        return Moments.from_parts([self, other])

    @staticmethod
    def from_parts(parts: Sequence[Moments]) -> Moments:
        fields = zip(*(part.to_dict().values() for part in parts), strict=True)
        return Moments(*(np.stack(arrays, axis=-1) for arrays in fields))._merge_last_axis()

    def merge_features(self) -> Moments:
        """Return the moments of all features pooled into one."""
        return self.map(np.ravel)._merge_last_axis()

    def map(self, function: Callable[[Array], Array]) -> Moments:
        """Apply `function`, which selects or rearranges features, to every field."""
        return Moments(*map(function, self.to_dict().values()))

    def to_dict(self) -> dict[str, Array]:
        return {name: np.asarray(array) for name, array in vars(self).items()}

    @property
    def shape(self) -> Ints:
        return self.count.shape

    @property
    def spread(self) -> Floats:
        with np.errstate(all="ignore"):
            return self.max - self.min

    @property
    def is_constant(self) -> Array:
        return is_constant(self.min, self.max)

    def is_plausible(self) -> bool:
        """Return whether finite data could have these moments. Used to validate stored ones."""
        has_values = self.count > 0
        with np.errstate(all="ignore"):
            tolerance = 1e-9 * np.maximum(np.abs(self.min), np.abs(self.max))
            ordered = (self.min - tolerance <= self.mean) & (self.mean <= self.max + tolerance)
            in_range = (self.std >= 0) & (self.std <= self.spread + tolerance)
            is_consistent = (
                ordered & in_range & (np.abs(self.residual) <= tolerance) & np.isfinite(self.spread)
            )
        is_zero = (self.mean == 0) & (self.std == 0) & (self.residual == 0)
        is_empty = is_zero & (self.min == np.inf) & (self.max == -np.inf)
        min_count = np.minimum(self.count, self.missing)
        max_count = np.maximum(self.count, self.missing)
        has_valid_counts = (min_count >= 0) & (max_count < 2**53)
        return bool(np.all(has_valid_counts & np.where(has_values, is_consistent, is_empty)))

    def _merge_last_axis(self) -> Moments:
        """Merge the partial moments along the last axis."""
        count = self.count.sum(axis=-1, keepdims=True)
        weight = self.count / np.maximum(count, 1)
        largest = self.count.argmax(axis=-1, keepdims=True)
        pivot = np.take_along_axis(self.mean, largest, axis=-1)
        with np.errstate(all="ignore"):
            offsets = np.where(self.count > 0, self.mean - pivot + self.residual, 0.0)
            step = (weight * offsets).sum(axis=-1, keepdims=True)
            deviations = np.where(self.count > 0, np.hypot(self.std, offsets - step), 0.0)
            # A power of two, so that scaling by it is exact.
            unit = np.ldexp(0.5, np.frexp(deviations.max(axis=-1, keepdims=True))[1])
            std = unit * np.sqrt((weight * (deviations / unit) ** 2).sum(axis=-1, keepdims=True))
            mean = pivot + step
            residual = step - (mean - pivot)
        return Moments(
            count=count[..., 0],
            missing=self.missing.sum(axis=-1),
            mean=mean[..., 0],
            residual=residual[..., 0],
            std=std[..., 0],
            # Adding zero turns -0.0 into 0.0, so the result does not depend on the order.
            min=self.min.min(axis=-1) + 0.0,
            max=self.max.max(axis=-1) + 0.0,
        )


def _from_state(state: Array) -> Moments:
    count, mean, residual, squares, lowest, highest = np.ascontiguousarray(state)
    std = np.sqrt(np.maximum(squares, 0) / np.maximum(count, 1))
    count = count.astype(np.int64)
    return Moments(
        count, np.zeros_like(count), mean, residual, std, lowest, highest
    )._merge_last_axis()


def _count_unmasked(shape: Ints, axes: Ints, mask: Array | None) -> Array:
    """Return the number of unmasked elements of each feature."""
    sample_axes = tuple(axis for axis in range(len(shape)) if axis not in axes)
    if mask is None:
        return np.array(math.prod(shape[axis] for axis in sample_axes))
    counts: Array = np.asarray(mask.sum(axis=sample_axes))
    return counts.transpose([sorted(axes).index(axis) for axis in axes])
