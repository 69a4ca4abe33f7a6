"""The distribution of each feature in each group."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from normserve.data.dtypes import FLOAT32, FLOAT64, Array, Floats, is_exact_in_float32
from normserve.data.layout import Ints
from normserve.engine.groups.scan import iter_dense_rows
from normserve.errors import LimitExceeded
from normserve.stats.quantiles import MAX_EXACT_VALUES, Quantiles
from normserve.utils.pickling import Reduction

# Quantiles need one Python object per group, unlike all other per-group statistics.
MAX_GROUPS_WITH_QUANTILES = 50_000
# The number of placeholder values for a feature whose result is not used.
_PLACEHOLDER_COUNT = 33


def check_quantile_group_count(count: int) -> None:
    if count > MAX_GROUPS_WITH_QUANTILES:
        raise LimitExceeded(
            f"A fit that needs quantiles may have {MAX_GROUPS_WITH_QUANTILES} groups, but the data "
            f"has at least {count}. standardize, minmax and maxabs allow more."
        )


@dataclass(frozen=True, eq=False)
class GroupQuantiles:
    """The quantiles of all groups. Values are buffered until there are many, or they are read."""

    feature_count: int
    # The values that have been assigned to each group so far, or None.
    assigned: tuple[Quantiles | None, ...]
    # The buffer: arrays of shape (samples, features), each with the group index of its samples.
    pending: tuple[tuple[Array, Array], ...] = ()

    @staticmethod
    def from_array(
        data: Array, axes: Ints, mask: Array | None, rows: Array, group_count: int
    ) -> GroupQuantiles:
        """Buffer `data` for `group_count` groups. `rows` has the group of each index of axis 0."""
        feature_count = math.prod(data.shape[axis] for axis in axes)
        dtype = FLOAT32 if is_exact_in_float32(data.dtype) else FLOAT64
        pending = tuple(
            (values.reshape(-1, feature_count).astype(dtype), rows[part].repeat(values.shape[1]))
            for part, values in iter_dense_rows(data, axes, mask, 2**20)
        )
        return GroupQuantiles(feature_count, (None,) * group_count, pending)._compact_if_large()

    @staticmethod
    def from_parts(
        parts: Sequence[tuple[GroupQuantiles, Array]], group_count: int
    ) -> GroupQuantiles:
        """Merge `parts`, each with the group index of its rows, into `group_count` groups."""
        assigned: list[Quantiles | None] = [None] * group_count
        for part, rows in parts:
            for row, group in zip(rows.tolist(), part.assigned, strict=True):
                assigned[row] = _merge_optional(assigned[row], group)
        pending = tuple(
            (values, rows[part_rows]) for part, rows in parts for values, part_rows in part.pending
        )
        return GroupQuantiles(
            parts[0][0].feature_count, tuple(assigned), pending
        )._compact_if_large()

    @property
    def nbytes(self) -> int:
        pending = sum(values.nbytes + rows.nbytes for values, rows in self.pending)
        return pending + self._assigned_bytes

    @cached_property
    def _assigned_bytes(self) -> int:
        return sum(group.nbytes for group in self.assigned if group)

    @cached_property
    def per_group(self) -> tuple[Quantiles, ...]:
        """The quantiles of each group, including the `pending` values."""
        values, rows = np.empty((0, self.feature_count), FLOAT32), np.empty(0, np.int64)
        if self.pending:
            values, rows = map(np.concatenate, zip(*self.pending, strict=True))
        ends = np.bincount(rows, minlength=len(self.assigned)).cumsum()
        chunks = np.split(values.take(rows.argsort(), axis=0), ends)[:-1]
        return tuple(
            old
            if old and not len(new)
            else _merge_optional(old, Quantiles(self.feature_count, (new.T.copy(),)))
            for old, new in zip(self.assigned, chunks, strict=True)
        )

    def take(self, features: Array) -> GroupQuantiles:
        assigned = tuple(group and group.take(features) for group in self.assigned)
        pending = tuple((values[:, features], rows) for values, rows in self.pending)
        return GroupQuantiles(len(features), assigned, pending)

    def compact(self) -> GroupQuantiles:
        """Return the stored form, with `Quantiles.compact` applied to each group."""
        return GroupQuantiles(
            self.feature_count, tuple(group.compact() for group in self.per_group)
        )

    def __reduce__(self) -> Reduction:
        return GroupQuantiles, (self.feature_count, self.per_group)

    def _compact_if_large(self) -> GroupQuantiles:
        return self.compact() if sum(v.size for v, _ in self.pending) > MAX_EXACT_VALUES else self


def _merge_optional(first: Any, second: Any) -> Any:
    return first.merge(second) if first and second else first or second


@dataclass(frozen=True, eq=False, kw_only=True)
class WideQuantiles(Quantiles):
    """The quantiles of all groups and a final pooled group, as one flat list of features.

    Where a group uses the pooled statistics, its sample is a few quantiles of the pooled data.
    """

    groups: Sequence[Quantiles]
    pooled: Quantiles
    # A mask of shape (groups, features).
    uses_pooled: Array = field(repr=False)

    @cached_property
    def _placeholders(self) -> Quantiles:
        values = self.pooled.estimate_quantiles(np.linspace(0, 1, _PLACEHOLDER_COUNT))
        return Quantiles(self.pooled.feature_count, (values.T,))

    @property
    def is_exact(self) -> bool:
        return all(group.is_exact for group in self.groups)

    def take(self, features: Array) -> WideQuantiles:
        """Return the selected `features`, which must be the same for each group."""
        indices = features[: len(features) // len(self.uses_pooled)]
        if np.array_equal(indices, range(self.pooled.feature_count)):
            return self
        return WideQuantiles(
            len(features),
            groups=[group.take(indices) for group in self.groups],
            pooled=self.pooled.take(indices),
            uses_pooled=self.uses_pooled[:, indices],
        )

    def _iter_group_quantiles(self) -> Iterator[tuple[Array | slice, Quantiles | None]]:
        """Yield each group's features that do not use the pooled data, and their quantiles."""
        for row, count in enumerate(self.uses_pooled.sum(axis=1).tolist()):
            if count:
                features = np.flatnonzero(~self.uses_pooled[row])
                yield features, self.groups[row].take(features) if features.size else None
            else:
                yield slice(None), self.groups[row]

    def estimate_quantiles(self, ranks: Floats) -> Floats:
        result = np.repeat(
            self.pooled.estimate_quantiles(ranks)[:, None], len(self.uses_pooled), axis=1
        )
        for row, (features, group) in enumerate(self._iter_group_quantiles()):
            if group:
                result[:, row, features] = group.estimate_quantiles(ranks)
        return result.reshape(len(result), -1)

    def iter_samples(self) -> Iterator[tuple[Floats, Floats | None]]:
        for flags, (_, group) in zip(self.uses_pooled, self._iter_group_quantiles(), strict=True):
            samples = group.iter_samples() if group else iter(())
            for flag, values in zip(flags, self._placeholders.chunks[0], strict=True):
                yield (values.copy(), None) if flag else next(samples)
