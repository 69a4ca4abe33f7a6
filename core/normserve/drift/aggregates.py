"""Mergeable aggregates of live inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from normserve.data.dtypes import Array
from normserve.drift.baseline import Baseline
from normserve.spec.columns import Columns
from normserve.stats.moments import Moments
from normserve.stats.profile import BINS, count_by_magnitude
from normserve.stats.sampling import Sample

_MOMENT_FIELD_COUNT = len(Moments.__dataclass_fields__)
# Larger values could overflow the sums, so only the histograms count them.
_MAX_MAGNITUDE = 1e150
# Offsets of `magnitude_counts` and `extreme_counts` in a feature's row of packed counts.
_COUNT_OFFSETS = (BINS + 2, 2 * BINS + 2)
_COUNTS_PER_FEATURE = 2 * BINS + 4


@dataclass(frozen=True, eq=False)
class InputAggregate:
    """Moments and histograms of live inputs. Each array's first axis is the flattened features."""

    # The moments of the finite values, and the count of NaN.
    moments: Moments
    # Counts below the baseline's lower bound, in each bin, and above its upper bound.
    counts: Array
    # A second histogram, binned by sign and magnitude.
    magnitude_counts: Array
    # Counts of the values equal to the minimum and to the maximum.
    extreme_counts: Array
    # The effective number of independent rows. The pixels of one image are highly correlated.
    evidence: float
    rows: float

    @staticmethod
    def from_values(
        values: Array, valid_mask: Array, baseline: Baseline, evidence: float
    ) -> InputAggregate:
        """Aggregate the `values` and `valid_mask` that `align_to_baseline` returns."""
        # Use a tolerance, since rounding to a narrower dtype can move an extreme past its bound.
        with np.errstate(all="ignore"):
            magnitude = np.maximum(np.abs(baseline.low), np.abs(baseline.high))
            tolerance = np.fmax(1e-3 * (baseline.high - baseline.low), 1e-6 * magnitude)
            below = valid_mask & ((values < baseline.low - tolerance) | (values == -np.inf))
            above = valid_mask & ((values > baseline.high + tolerance) | (values == np.inf))
        inside = baseline.grid.count_values(
            values, valid_mask & ~(below | above | np.isnan(values))
        )
        counts = np.column_stack([below.sum(axis=0), inside, above.sum(axis=0)])
        moments = Moments.from_array(values, (1,), valid_mask & ~(np.abs(values) > _MAX_MAGNITUDE))
        magnitude_counts = count_by_magnitude(values, valid_mask & ~np.isnan(values))
        counts_by_extreme = [
            (valid_mask & (values == extreme)).sum(axis=0) for extreme in (moments.min, moments.max)
        ]
        extreme_counts = np.column_stack(counts_by_extreme) * (moments.count[:, None] > 0)
        return InputAggregate(
            moments, counts, magnitude_counts, extreme_counts, evidence, len(values)
        )

    @staticmethod
    def from_share(count: int, total: int) -> InputAggregate:
        """Return a single-feature aggregate of `total` rows whose mean is `count / total`."""
        share = count / total
        empty = InputAggregate.create_empty(1)
        spread = (share * (1 - share)) ** 0.5
        numbers = (total, 0, share, 0.0, spread, float(count == total), float(count > 0))
        moments = Moments(*(np.array([number]) for number in numbers))
        counts = empty.counts.copy()
        magnitude_counts = empty.magnitude_counts.copy()
        counts[0, 1] = magnitude_counts[0, 0] = total
        return InputAggregate(moments, counts, magnitude_counts, empty.extreme_counts, total, total)

    @staticmethod
    def create_empty(feature_count: int) -> InputAggregate:
        moments = Moments.from_array(np.empty((0, feature_count)), (1,))
        counts, magnitude_counts, extreme_counts = np.hsplit(
            np.zeros((feature_count, _COUNTS_PER_FEATURE), np.int64), _COUNT_OFFSETS
        )
        return InputAggregate(moments, counts, magnitude_counts, extreme_counts, 0, 0)

    @staticmethod
    def merge_all(parts: Sequence[InputAggregate]) -> InputAggregate:
        if len(parts) == 1:
            return parts[0]
        moments = Moments.from_parts([part.moments for part in parts])
        extreme_counts = np.zeros_like(parts[0].extreme_counts)
        for part in parts:
            is_extreme = part.moments.min == moments.min, part.moments.max == moments.max
            extreme_counts += part.extreme_counts * np.column_stack(is_extreme)
        return InputAggregate(
            moments,
            sum((part.counts for part in parts[1:]), parts[0].counts),
            sum((part.magnitude_counts for part in parts[1:]), parts[0].magnitude_counts),
            extreme_counts,
            sum(part.evidence for part in parts),
            sum(part.rows for part in parts),
        )

    @property
    def nbytes(self) -> int:
        return 1024 + 2 * self.counts.nbytes + 8 * _MOMENT_FIELD_COUNT * len(self.counts)

    def is_plausible(self) -> bool:
        """Return whether these untrusted aggregates are consistent with some set of rows."""
        moments = self.moments
        value_count = self.counts.sum(axis=1)
        is_bounded = (moments.count == 0) | (
            np.maximum(-moments.min, moments.max) <= _MAX_MAGNITUDE
        )
        is_consistent = (self.magnitude_counts.sum(axis=1) == value_count) & (
            value_count + moments.missing <= self.rows
        )
        is_consistent &= (self.extreme_counts.max(axis=1) <= moments.count) & (
            moments.count <= value_count
        )
        has_rows = 0 <= self.evidence <= self.rows * (1 + 1e-9) and 1 <= self.rows < 2**32
        return has_rows and moments.is_plausible() and bool(np.all(is_consistent & is_bounded))

    def to_bytes(self) -> bytes:
        """Encode totals and moments as float64, then counts as uint32, all little-endian."""
        arrays = [np.array([self.evidence, self.rows]), *self.moments.to_dict().values()]
        counts = np.hstack([self.counts, self.magnitude_counts, self.extreme_counts]).astype("<u4")
        return np.concatenate(arrays, dtype="<f8").tobytes() + counts.tobytes()

    @staticmethod
    def get_packed_size(feature_count: int) -> int:
        return 16 + feature_count * (8 * _MOMENT_FIELD_COUNT + 4 * _COUNTS_PER_FEATURE)

    @staticmethod
    def from_bytes(content: bytes, feature_count: int) -> InputAggregate:
        numbers = np.frombuffer(content, "<f8", 2 + _MOMENT_FIELD_COUNT * feature_count)
        count, missing, *other_moments = numbers[2:].reshape(_MOMENT_FIELD_COUNT, feature_count)
        with np.errstate(invalid="ignore"):
            moments = Moments(count.astype(np.int64), missing.astype(np.int64), *other_moments)
        stored = np.frombuffer(content, "<u4", offset=numbers.nbytes).reshape(
            feature_count, _COUNTS_PER_FEATURE
        )
        counts, magnitude_counts, extreme_counts = np.hsplit(
            stored.astype(np.int64), _COUNT_OFFSETS
        )
        return InputAggregate(
            moments, counts, magnitude_counts, extreme_counts, *numbers[:2].tolist()
        )


def align_to_baseline(
    sample: Sample, columns: Columns | None, baseline: Baseline
) -> tuple[Array, Array]:
    """Return the values and validity mask of `sample`, with one column per `baseline` feature."""
    values = sample.values
    shape = (-1, baseline.feature_count)
    valid_mask = np.ones(values.shape, bool) if sample.valid_mask is None else sample.valid_mask
    if columns and baseline.columns and columns != baseline.columns:
        index_by_name = {name: index for index, name in enumerate(columns)}
        column_indices = np.array([index_by_name.get(name, -1) for name in baseline.columns])
    elif baseline.input_indices is not None and not (columns and baseline.columns):
        column_indices = baseline.input_indices
    elif values.ndim > 1 and values.shape[-1] < baseline.shape[-1]:  # Only the leading features.
        column_indices = np.arange(baseline.shape[-1])
        column_indices[values.shape[-1] :] = -1
    else:
        return values.reshape(shape), valid_mask.reshape(shape)
    values = values[..., column_indices]
    valid_mask = valid_mask[..., column_indices] & (column_indices >= 0)
    return values.reshape(shape), valid_mask.reshape(shape)
