"""Fits the parameters of every group from a summary.

Kinds need no support for groups: a few thousand groups at a time are fitted as an additional
feature axis, with the pooled statistics as the last group. Such a fit is called wide.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.errors import InvalidData, LimitExceeded
from normserve.kinds.groups.step import GroupStep
from normserve.kinds.per_feature import PerFeatureKind
from normserve.normalizer import Normalizer
from normserve.stats.group_moments import upcast_moments
from normserve.stats.group_quantiles import WideQuantiles
from normserve.stats.grouped_summary import GroupedSummary
from normserve.stats.moments import Moments
from normserve.stats.summary import FeatureSummary
from normserve.utils.messages import format_count, format_value

# Fits the steps, by label, from summary sources whose first axis is the group axis.
type WideFit = Callable[[Mapping[str, FeatureSummary]], Mapping[str, Normalizer]]

# The limit for one step. A `quantile` has 1,000 parameters per feature and group by default.
MAX_QUANTILE_PARAMETERS = 2**25
# The number of (group, feature) pairs per chunk, which keeps the temporaries in the CPU cache.
_CHUNK_FEATURES = 2**15


class GroupFit:
    """Fits the groups of a summary, for steps that are already fitted on the pooled data."""

    def __init__(
        self,
        summary: GroupedSummary,
        pooled_steps: Mapping[str, tuple[PerFeatureKind, Array]],
        source_columns: Mapping[str, Array],
        fit_wide: WideFit,
        min_count: int,
    ) -> None:
        """`pooled_steps` has the grouped steps, each with its input column indices.

        `source_columns` has the input column indices of each of `summary.sources`.
        """
        self._summary = summary
        self._pooled_steps = pooled_steps
        self._source_columns = source_columns
        self._fit_wide = fit_wide
        self._min_count = min_count
        self._names = summary.merged_part.names
        self._statistics = summary.merged_part.statistics
        self._shape = summary.pooled.moments.shape or (1,)
        self._is_sparse = self._statistics[summary.kind].moments.count < min_count
        self._is_sparse = self._is_sparse.reshape(len(self._names), *self._shape)

    def run(self) -> tuple[dict[str, GroupStep], tuple[str, ...]]:
        """Return the steps by label, and the warnings."""
        group_count = len(self._names)
        warnings: dict[str, str] = {}
        tables = {
            label: self._allocate_tables(step) for label, (step, _) in self._pooled_steps.items()
        }
        chunk_size = max(1, _CHUNK_FEATURES // math.prod(self._shape))
        for start in range(0, group_count, chunk_size):
            rows = range(start, min(start + chunk_size, group_count))
            fitted = self._fit_chunk_or_raise(rows)
            for label, step_tables in tables.items():
                self._fill_tables(step_tables, label, fitted[label], rows)
            for topic in _index_warnings_by_topic(fitted).keys() - warnings.keys():
                warnings[topic] = self._find_first_warning(rows, topic)
        steps = {
            label: GroupStep(self._pooled_steps[label][0], step_tables)
            for label, step_tables in tables.items()
        }
        return steps, (*self._build_sparse_warnings(), *sorted(filter(None, warnings.values())))

    def _allocate_tables(self, step: PerFeatureKind) -> dict[str, Floats]:
        """Allocate the parameter tables of `step`, with its pooled parameters in the last row."""
        group_axis, group_count = step.leading_axis_count, len(self._names)
        size = group_count * sum(values.size for values in step.parameters.values())
        if group_axis and size > MAX_QUANTILE_PARAMETERS:
            raise LimitExceeded(
                f"A grouped {step.kind} may have at most {MAX_QUANTILE_PARAMETERS} parameters, but "
                f"{group_count} groups need {size}. Lower n_quantiles."
            )
        tables = {}
        for name, values in step.parameters.items():
            tables[name] = np.empty(
                (*values.shape[:group_axis], group_count + 1, *values.shape[group_axis:])
            )
            np.moveaxis(tables[name], group_axis, 0)[-1] = values
        return tables

    def _fill_tables(
        self, tables: dict[str, Floats], label: str, wide: Normalizer, rows: range
    ) -> None:
        assert isinstance(wide, PerFeatureKind)
        step, column_indices = self._pooled_steps[label]
        row_slice = slice(rows.start, rows.stop)
        is_sparse = self._is_sparse[row_slice][..., column_indices].reshape(
            len(rows), *step.feature_shape
        )
        leading = [slice(None)] * step.leading_axis_count
        for name, values in wide.parameters.items():
            target = tables[name][*leading, row_slice]
            target[...] = values[*leading, :-1].reshape(target.shape)
            if is_sparse.any():
                np.copyto(target, tables[name][*leading, -1:], where=is_sparse)

    def _fit_chunk(self, rows: range) -> Mapping[str, Normalizer]:
        sources = {label: self._build_wide_summary(label, rows) for label in self._statistics}
        fitted = self._fit_wide(sources)
        return {label: fitted[label] for label in self._pooled_steps}

    def _fit_chunk_or_raise(self, rows: range) -> Mapping[str, Normalizer]:
        try:
            return self._fit_chunk(rows)
        except InvalidData as error:
            row = _find_first_row(rows, lambda subset: bool(self._get_fit_error(subset)))
            message = _strip_group_index(self._get_fit_error(range(row, row + 1)) or str(error))
            raise InvalidData(f"In the group {format_value(self._names[row])}: {message}") from None

    def _get_fit_error(self, rows: range) -> str | None:
        try:
            self._fit_chunk(rows)
        except InvalidData as error:
            return str(error)
        return None

    def _find_first_warning(self, rows: range, topic: str) -> str:
        """Return the warning on `topic` for the first group in `rows` that has it.

        The warning may be logged, so it has the group's row number instead of its name.
        """
        pooled_steps = {label: step for label, (step, _) in self._pooled_steps.items()}
        if topic in _index_warnings_by_topic(pooled_steps):
            return ""
        row = _find_first_row(
            rows, lambda subset: topic in _index_warnings_by_topic(self._fit_chunk(subset))
        )
        warnings = _index_warnings_by_topic(self._fit_chunk(range(row, row + 1)))
        warning = warnings.get(topic, f"{topic}.")
        return f"In group number {row}, and perhaps in later ones: {_strip_group_index(warning)}"

    def _build_sparse_warnings(self) -> tuple[str, ...]:
        column_indices = np.concatenate(
            [column_indices for _, column_indices in self._pooled_steps.values()]
        )
        if not self._is_sparse.any():
            return ()
        flags = self._is_sparse[..., np.unique(column_indices)].reshape(len(self._names), -1)
        if not (count := int(flags.any(axis=1).sum())):
            return ()
        return (
            f"The statistics of all the data stand in where a group has fewer than "
            f"{format_count(self._min_count, 'value')} of a feature (min_count): in {count} of "
            f"{format_count(len(self._names), 'group')}.",
        )

    def _build_wide_summary(self, label: str, rows: range) -> FeatureSummary:
        """Return the source `label` for the groups in `rows`, followed by the pooled data.

        The pooled statistics replace those of a feature with fewer than `min_count` values.
        """
        source = self._summary.sources[label]
        moments, quantiles = self._statistics[label]
        shape = source.moments.shape or (1,)
        row_slice = slice(rows.start, rows.stop)
        is_sparse = self._is_sparse[row_slice][..., self._source_columns[label]]
        has_sparse = is_sparse.any()
        is_sparse = np.concatenate([is_sparse, np.ones((1, *shape), bool)])

        def append_pooled(groups: Array, pooled: Array) -> Array:
            combined = np.concatenate([groups.reshape(-1, *shape), pooled.reshape(1, *shape)])
            if has_sparse:
                np.copyto(combined, combined[-1].copy(), where=is_sparse)
            return combined

        fields = (
            part.to_dict().values() for part in (upcast_moments(moments, row_slice), source.moments)
        )
        return replace(
            source,
            moments=Moments(*map(append_pooled, *fields, strict=True)),
            quantiles=None
            if quantiles is None
            else WideQuantiles(
                is_sparse.size,
                groups=quantiles.per_group[row_slice],
                pooled=source.distributions,
                uses_pooled=is_sparse.reshape(len(is_sparse), -1),
            ),
            profile=None,
            left_out=(),
            empty=(),
            long_integers=(),
        )


def _index_warnings_by_topic(steps: Mapping[str, Normalizer]) -> dict[str, str]:
    """Return the warnings of `steps`, keyed by their text before the list of features."""
    warnings = [text for step in steps.values() for text in step.warnings]
    return {text.partition(" feature")[0]: text for text in warnings}


def _strip_group_index(message: str) -> str:
    """Remove the group axis from the feature indices in a `message` about one group."""
    return re.sub(r"\[0, (\d+)\]", r"\1", message)


def _find_first_row(rows: range, predicate: Callable[[range], bool]) -> int:
    """Bisect `rows` for the first row that satisfies `predicate`. At least one must."""
    while len(rows) > 1:
        half = rows[: len(rows) // 2]
        rows = half if predicate(half) else rows[len(half) :]
    return rows.start
