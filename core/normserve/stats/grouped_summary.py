"""The summary of a grouped fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from normserve.data.dtypes import FLOAT64, Array, Floats
from normserve.data.features import find_column_indices
from normserve.data.layout import Ints, move_features_last
from normserve.data.row_groups import Groups
from normserve.engine.groups.names import GroupNames
from normserve.errors import InvalidSpec
from normserve.limits import Limits, MemoryCategory
from normserve.spec.columns import Columns
from normserve.spec.options import Spec
from normserve.stats.group_moments import merge_group_moments
from normserve.stats.group_quantiles import GroupQuantiles, check_quantile_group_count
from normserve.stats.moments import Moments
from normserve.stats.profile import MAX_FEATURES, get_sample_size
from normserve.stats.summary import KEEP_TRAINING_VALUES_HINT, FeatureSummary, Summary


class GroupSample(NamedTuple):
    """A few thousand training rows, from which the drift baseline is computed.

    They are in random order, so any prefix is an unbiased sample too.
    """

    # Of shape (samples, *features), with NaN for masked elements.
    values: Floats
    # The group index of each sample.
    rows: Array
    # The number of training samples that they represent.
    total: float

    @staticmethod
    def from_array(data: Array, axes: Ints, mask: Array | None, rows: Array) -> GroupSample | None:
        """Return a sample of `data`, or None if it has more features than drift monitors."""
        feature_count = math.prod(data.shape[axis] for axis in axes)
        if feature_count > MAX_FEATURES:
            return None
        source = move_features_last(data, axes)[0]
        total = data.size // feature_count
        count = min(total, get_sample_size(feature_count))
        flat_indices = np.random.default_rng(total).choice(total, count, replace=False)
        indices = np.unravel_index(
            flat_indices, [n or 1 for n in source.shape[: data.ndim - len(axes)]]
        )
        values = source[indices].astype(FLOAT64)
        if mask is None:
            return GroupSample(values, rows[indices[0]], total)
        valid_mask = move_features_last(np.broadcast_to(mask, data.shape), axes)[0][indices]
        has_values = valid_mask.reshape(count, feature_count).any(axis=1)
        values = np.where(valid_mask, values, np.nan)[has_values]
        return GroupSample(
            values, rows[indices[0]][has_values], total * len(values) / max(count, 1)
        )

    @staticmethod
    def from_parts(parts: Sequence[tuple[GroupSample, Array]]) -> GroupSample:
        """Merge `parts`, each with the merged index of each of its groups, into one sample."""
        samples = [part for part, _ in parts]
        total = sum(part.total for part in samples)
        max_rows = get_sample_size(math.prod(samples[0].values.shape[1:]))
        # All parts need the same sampling rate, or some would be overweighted.
        densities = [len(part.values) / part.total for part in samples if part.total]
        density = min([max_rows / max(total, 1), *densities])
        random = np.random.default_rng(int(total))
        counts = [int(part.total * density + random.random()) for part in samples]
        values = np.concatenate([part.values[:n] for part, n in zip(samples, counts, strict=True)])
        rows = [row_map[part.rows[:n]] for (part, row_map), n in zip(parts, counts, strict=True)]
        order = random.permutation(len(values))
        return GroupSample(values[order], np.concatenate(rows)[order], total)


_MOMENT_BYTES = 7 * 8
_MAX_PENDING_PARTS = 64


class GroupStatistics(NamedTuple):
    """The statistics that one step is fitted on, with the group axis first."""

    moments: Moments
    quantiles: GroupQuantiles | None

    def take(self, positions: Array) -> GroupStatistics:
        """Return the statistics of the columns at `positions`."""
        shape = self.moments.shape[1:]
        flat = np.arange(np.prod(shape)).reshape(shape)[..., positions].ravel()
        moments = self.moments.map(lambda array: array[..., positions])
        return GroupStatistics(moments, self.quantiles and self.quantiles.take(flat))


class GroupPart(NamedTuple):
    """The groups in one part of the data, and their statistics by step label."""

    names: GroupNames
    statistics: Mapping[str, GroupStatistics]
    sample: GroupSample | None


@dataclass(frozen=True)
class GroupCountChecker:
    """Checks a group count against the limits before the statistics are allocated."""

    limits: Limits | None
    feature_count: int
    has_quantiles: bool

    def __call__(self, count: int) -> None:
        if self.limits is not None:
            self.limits.check_groups(count)
            nbytes = count * self.feature_count * _MOMENT_BYTES
            self.limits.reserve(MemoryCategory.SUMMARY, nbytes, "The summary of so many groups")
        if self.has_quantiles:
            check_quantile_group_count(count)


@dataclass(frozen=True, eq=False)
class GroupedSummary(Summary):
    """The pooled summary of all data, and each group's statistics."""

    has_groups = True

    pooled: FeatureSummary
    # Later parts are merged once they have as many groups as the first, so that a stream does not
    # copy all groups per batch. None if the training values were stripped.
    parts: tuple[GroupPart, ...] | None
    # The limits of the running fit. They are not stored.
    limits: Limits | None = None
    # The summary of the normalized sample, set when the normalizer is stored.
    normalized: FeatureSummary | None = None

    @property
    def sources(self) -> Mapping[str, FeatureSummary]:
        return self.pooled.sources

    @cached_property
    def merged_part(self) -> GroupPart:
        """All parts merged into one."""
        return self._merge_parts(self._parts)

    @property
    def stats(self) -> dict[str, Any]:
        return self.pooled.stats

    @property
    def nbytes(self) -> int:
        statistics = [entry for part in self.parts or () for entry in part.statistics.values()]
        moments = _MOMENT_BYTES * sum(entry.moments.count.size for entry in statistics)
        quantiles = sum(entry.quantiles.nbytes for entry in statistics if entry.quantiles)
        return self.pooled.nbytes + moments + quantiles

    @property
    def are_quantiles_exact(self) -> bool | None:
        """Whether no group's quantiles are from a sketch. None if there are none."""
        quantiles = [
            entry.quantiles for entry in self.merged_part.statistics.values() if entry.quantiles
        ]
        return (
            all(group.is_exact for entry in quantiles for group in entry.per_group)
            if quantiles
            else None
        )

    @property
    def empty_columns(self) -> Columns:
        return self.pooled.empty_columns

    def inherit_markers(self, options: Spec) -> Self:
        if "na" in self.options or "na" not in options:
            return self
        pooled = self.pooled.inherit_markers(options)
        return replace(super().inherit_markers(options), pooled=pooled)

    def check_finite(self) -> None:
        self.pooled.check_finite()

    def with_limits(self, limits: Limits | None) -> Self:
        bounded = replace(self, limits=limits)
        for part in self._parts:
            bounded._create_count_checker(part)(len(part.names))
        return bounded

    def finalize(self) -> Self:
        return self.consolidate()._replace_pooled(self.pooled.finalize())

    def consolidate(self) -> Self:
        return replace(self, parts=(self.merged_part,), limits=None)

    def compact(self) -> Self:
        names, statistics, sample = self.merged_part
        compact = {
            label: GroupStatistics(moments, quantiles and quantiles.compact())
            for label, (moments, quantiles) in statistics.items()
        }
        return replace(
            self, pooled=self.pooled.compact(), parts=(GroupPart(names, compact, sample),)
        )

    def drop_training_values(self) -> Self:
        """Drop the sample rows, and each group's moments, which reveal a small group's values."""
        return replace(self, pooled=self.pooled.drop_training_values(), parts=None)

    def select_columns(self, columns: Columns, *, exact: bool) -> Self:
        return self._replace_pooled(self.pooled.select_columns(columns, exact=exact))

    @property
    def _parts(self) -> tuple[GroupPart, ...]:
        if self.parts is None:
            raise InvalidSpec(
                "The summary lacks the training values and the per-group statistics, which are "
                f"needed to extend the fit. {KEEP_TRAINING_VALUES_HINT}"
            )
        return self.parts

    def _replace_pooled(self, pooled: FeatureSummary) -> Self:
        """Return the summary with `pooled`, and with the groups' columns aligned to it."""
        indices: dict[str, Array | None] = {}
        for label, source in pooled.sources.items():
            old, new = self.sources[label].columns, source.columns
            indices[label] = find_column_indices(new, old) if old and new and old != new else None

        def select_part_columns(part: GroupPart) -> GroupPart:
            statistics = {
                label: entry if (positions := indices[label]) is None else entry.take(positions)
                for label, entry in part.statistics.items()
                if label in indices
            }
            sample = part.sample
            if sample is not None and (positions := indices[self.kind]) is not None:
                sample = sample._replace(values=sample.values[..., positions])
            return GroupPart(part.names, statistics, sample)

        return replace(
            self, pooled=pooled, parts=tuple(map(select_part_columns, self._parts)), normalized=None
        )

    def _merge_statistics(self, other: Self) -> Self:
        pooled = self.pooled.merge(other.pooled)
        merged = replace(self._replace_pooled(pooled), limits=self.limits or other.limits)
        first, *later = *merged._parts, *other._replace_pooled(pooled)._parts
        if sum(len(part.names) for part in later) >= len(first.names):
            return replace(merged, parts=(merged._merge_parts([first, *later]),))
        later = [merged._merge_parts(later)] if len(later) > _MAX_PENDING_PARTS else later
        return replace(merged, parts=(first, *later))

    def _create_count_checker(self, part: GroupPart) -> GroupCountChecker:
        statistics = part.statistics.values()
        feature_count = sum(int(np.prod(entry.moments.shape[1:])) for entry in statistics)
        return GroupCountChecker(
            self.limits, feature_count, any(entry.quantiles for entry in statistics)
        )

    def _merge_parts(self, parts: Sequence[GroupPart]) -> GroupPart:
        if len(parts) == 1:
            return parts[0]
        all_groups = Groups.concatenate([part.names.groups for part in parts])
        names, rows = GroupNames.from_groups(all_groups, self._create_count_checker(parts[0]))
        row_maps = np.split(rows, np.cumsum([len(part.names) for part in parts])[:-1])
        statistics = {}
        for label in parts[0].statistics:
            moments, quantiles = zip(*(part.statistics[label] for part in parts), strict=True)
            statistics[label] = GroupStatistics(
                merge_group_moments(list(zip(moments, row_maps, strict=True)), len(names)),
                quantiles[0]
                and GroupQuantiles.from_parts(
                    list(zip(quantiles, row_maps, strict=True)), len(names)
                ),
            )
        samples = [
            (part.sample, rows) for part, rows in zip(parts, row_maps, strict=True) if part.sample
        ]
        is_sampled = len(samples) == len(parts)
        return GroupPart(names, statistics, GroupSample.from_parts(samples) if is_sampled else None)
