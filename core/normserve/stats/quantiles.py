"""Each feature's distribution: the exact values up to a limit, and a KLL sketch above it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from normserve.data.blocks import copy_block, iter_blocks
from normserve.data.dtypes import FLOAT32, FLOAT64, Array, Floats, is_exact_in_float32
from normserve.data.layout import Ints, move_features_last
from normserve.errors import DecodeError
from normserve.stats.sketches import (
    EMPTY_SKETCH,
    TAIL_SIZE,
    Sketch,
    count_checked_values,
    merge_serialized,
)
from normserve.utils.pickling import Reduction

MAX_EXACT_VALUES = 2**24
MAX_STORED_EXACT_VALUES = 2000
# Each update copies the sketches, so values are buffered until there are this many.
_MAX_PENDING_VALUES = 2**22
_SMALL_CHUNK_SIZE, _SORT_BLOCK_SIZE = 2**16, 2**20


@dataclass(frozen=True, eq=False)
class Quantiles:
    """The values of each feature, or a sketch of them. Features are flat, in row-major order."""

    feature_count: int
    # Values that are not in a sketch: arrays of shape (features, n), padded with NaN.
    chunks: tuple[Array, ...] = ()
    # One per feature, or empty. As bytes they are immutable, and are parsed only when used.
    sketches: tuple[bytes, ...] = ()
    # The lowest and the negated highest sketched values, of shape (features, 2, TAIL_SIZE). Each
    # row is sorted, with NaN last.
    tails: Array | None = None

    @staticmethod
    def from_array(data: Array, axes: Ints, mask: Array | None = None) -> Quantiles:
        """Collect the unmasked values of `data` per feature. `axes` are the feature axes."""
        feature_shape = [data.shape[axis] for axis in axes]
        sample_shape = [n for axis, n in enumerate(data.shape) if axis not in axes]
        feature_count = math.prod(feature_shape)
        dtype = FLOAT32 if is_exact_in_float32(data.dtype) else FLOAT64
        chunk = np.empty(feature_shape + sample_shape, dtype)
        source = move_features_last(data, axes)
        target = move_features_last(chunk, tuple(range(len(axes))))
        # A transposition is faster in blocks that fit in the CPU cache.
        for block in iter_blocks(target.shape):
            copy_block(source[block], target[block])
        if mask is not None:
            np.copyto(target, np.nan, where=~move_features_last(mask, axes))
        return Quantiles(feature_count, (chunk.reshape(feature_count, -1),))._sketch_if_large()

    @property
    def is_exact(self) -> bool:
        return not self.sketches

    @property
    def nbytes(self) -> int:
        sketched = sum(len(sketch) + 16 * TAIL_SIZE for sketch in self.sketches)
        return sketched + sum(chunk.nbytes for chunk in self.chunks)

    def merge(self, other: Quantiles) -> Quantiles:
        """Return the quantiles of the data of both `self` and `other`."""
        chunks = [*self.chunks, *other.chunks]
        # Concatenating small chunks of similar size bounds their number in a stream of rows.
        while len(chunks) > 1 and chunks[-2].size <= chunks[-1].size <= _SMALL_CHUNK_SIZE:
            chunks[-2:] = [np.concatenate(chunks[-2:], axis=1)]
        sketches = self.sketches or other.sketches
        if self.sketches and other.sketches:
            sketches = tuple(map(merge_serialized, self.sketches, other.sketches, strict=True))
        tails = _merge_tails(self.tails, other.tails)
        return Quantiles(self.feature_count, tuple(chunks), sketches, tails)._sketch_if_large()

    def take(self, features: Array) -> Quantiles:
        sketches = tuple(self.sketches[feature] for feature in features) if self.sketches else ()
        tails = None if self.tails is None else self.tails[features]
        chunks = tuple(chunk[features] for chunk in self.chunks)
        return Quantiles(len(features), chunks, sketches, tails)

    def compact(self) -> Quantiles:
        """Return the stored form: one sorted chunk, or only sketches."""
        return self._compact

    def __reduce__(self) -> Reduction:
        return Quantiles, (self.feature_count, self.chunks, self.sketches, self.tails)  # No cache.

    @cached_property
    def _compact(self) -> Quantiles:
        max_count = int(
            np.max(sum(np.count_nonzero(~np.isnan(chunk), axis=1) for chunk in self.chunks))
        )
        if self.sketches or max_count > MAX_STORED_EXACT_VALUES:
            return self._to_sketches()
        chunk = np.concatenate([block[:, :max_count] for block, _ in self._iter_sorted_blocks()])
        return Quantiles(self.feature_count, (chunk,))

    def estimate_quantiles(self, ranks: Floats) -> Floats:
        """Return the quantiles at `ranks`, of shape (ranks, features).

        Exact quantiles use NumPy's linear interpolation.
        """
        if self.sketches:
            sketches = map(Sketch.from_bytes, self._to_sketches().sketches)
            return np.array([sketch.estimate_quantiles(ranks) for sketch in sketches]).T
        parts = []
        for block, counts in self._iter_sorted_blocks():
            positions = (counts[:, None] - 1) * ranks
            neighbors = np.array([np.floor(positions), np.ceil(positions)], np.intp)
            low, high = block[np.arange(len(block))[:, None], neighbors].astype(FLOAT64)
            parts.append(interpolate_linearly(low, high, positions % 1))
        return np.asarray(np.concatenate(parts).T + 0.0)

    def iter_samples(self) -> Iterator[tuple[Floats, Floats | None]]:
        """Yield each feature's sorted values, with weights if they are drawn from a sketch."""
        merged = self._to_sketches() if self.sketches else self
        if merged.tails is None:
            return ((values, None) for values in self._iter_pending())
        sketches = map(Sketch.from_bytes, merged.sketches)
        return map(Sketch.draw_weighted_sample, sketches, merged.tails, strict=True)

    def _iter_pending(self) -> Iterator[Floats]:
        for block, counts in self._iter_sorted_blocks():
            for row, count in zip(block, counts, strict=True):
                yield row[:count].astype(FLOAT64)

    def check_counts(self, counts: Array) -> None:
        """Raise `DecodeError` unless these compact quantiles have `counts` finite values."""
        if self.sketches:
            actual_counts = list(map(count_checked_values, self.sketches))
            finite_prefix = None if self.tails is None else np.isfinite(self.tails).cumprod(axis=-1)
            tail_counts = None if finite_prefix is None else finite_prefix.sum(axis=-1).tolist()
            if tail_counts != [[min(count, TAIL_SIZE)] * 2 for count in actual_counts]:
                raise DecodeError("The summary's tails do not match its sketches.")
        else:
            actual_counts = np.isfinite(self.chunks[0]).sum(axis=1).tolist()
        has_infinity = any(np.isinf(chunk).any() for chunk in self.chunks)
        if has_infinity or actual_counts != counts.ravel().tolist():
            raise DecodeError("The summary's quantiles do not match its counts.")

    def _sketch_if_large(self) -> Quantiles:
        pending_count = sum(chunk.size for chunk in self.chunks)
        max_values = _MAX_PENDING_VALUES if self.sketches else MAX_EXACT_VALUES
        is_too_many = pending_count > max(max_values, MAX_STORED_EXACT_VALUES * self.feature_count)
        return self._to_sketches() if is_too_many else self

    def _iter_sorted_blocks(self) -> Iterator[tuple[Array, Array]]:
        """Yield blocks of features, each row sorted with NaN last, and each row's value count."""
        width = sum(chunk.shape[1] for chunk in self.chunks)
        step = max(1, _SORT_BLOCK_SIZE // max(width, 1))
        for start in range(0, self.feature_count, step):
            block = np.concatenate([chunk[start : start + step] for chunk in self.chunks], axis=1)
            block.sort(axis=1)
            yield block, width - np.isnan(block).sum(axis=1)

    def _to_sketches(self) -> Quantiles:
        if not self.chunks:
            return Quantiles(self.feature_count, (), self.sketches, self.tails)
        sketches, tails = [], np.full((self.feature_count, 2, TAIL_SIZE), np.nan)
        for feature, values in enumerate(self._iter_pending()):
            sketch = Sketch.from_bytes(self.sketches[feature]) if self.sketches else EMPTY_SKETCH
            sketches.append(sketch.merge(Sketch.from_sorted(values)).to_bytes())
            tails[feature, :, : len(values)] = values[:TAIL_SIZE], -values[::-1][:TAIL_SIZE]
        return Quantiles(self.feature_count, (), tuple(sketches), _merge_tails(self.tails, tails))


def interpolate_linearly(low: Floats, high: Floats, fraction: Floats) -> Floats:
    """Interpolate from the nearer of `low` and `high`, so that rounding cannot overshoot."""
    distance = high - low
    return np.where(fraction < 0.5, low + distance * fraction, high - distance * (1 - fraction))


def _merge_tails(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return second if first is None else first
    return np.sort(np.concatenate([first, second], axis=-1), axis=-1)[..., :TAIL_SIZE].copy()


class SortedValues(NamedTuple):
    """One feature's values in ascending order, with optional frequency weights."""

    values: Floats
    weights: Floats | None

    @staticmethod
    def from_parts(parts: list[SortedValues]) -> SortedValues:
        """Concatenate `parts`, which need not be sorted, into one sorted sample."""
        parts = [part for part in parts if len(part.values)] or parts[:1]
        values = np.concatenate([part.values for part in parts])
        order = values.argsort(kind="stable")
        if all(part.weights is None for part in parts):
            return SortedValues(values[order], None)
        weights = [
            np.ones(len(part_values)) if part_weights is None else part_weights
            for part_values, part_weights in parts
        ]
        return SortedValues(values[order], np.concatenate(weights)[order])

    def estimate_quantiles(self, ranks: Floats) -> Floats:
        """Return the quantiles at `ranks`, by linear interpolation of the weighted values."""
        ends = np.cumsum(np.ones(len(self.values)) if self.weights is None else self.weights)
        positions = (np.rint(ends[-1]) - 1) * ranks
        low, high = (
            self.values[ends.searchsorted(index + 0.5).clip(max=len(ends) - 1)]
            for index in (np.floor(positions), np.ceil(positions))
        )
        return interpolate_linearly(low, high, positions % 1)

    def compute_mean_and_std(self) -> tuple[float, float]:
        # Shifting and scaling avoids overflow of the squares, and cancellation for a large mean.
        start = self.values[0]
        unit = (self.values[-1] - start) or 1.0
        scaled = (self.values - start) / unit
        mean = np.average(scaled, weights=self.weights)
        variance = np.average((scaled - mean) ** 2, weights=self.weights)
        return start + unit * mean, unit * np.sqrt(variance)


@dataclass(frozen=True, eq=False)
class WeightedQuantiles(Quantiles):
    """Quantiles that are derived from one sample per feature. They are never merged or stored."""

    per_feature: tuple[SortedValues, ...] = ()

    def estimate_quantiles(self, ranks: Floats) -> Floats:
        return np.array([sample.estimate_quantiles(ranks) for sample in self.per_feature]).T + 0.0

    def iter_samples(self) -> Iterator[tuple[Floats, Floats | None]]:
        return iter(self.per_feature)
