"""The mergeable summaries that a fit accumulates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from normserve.data.dtypes import Array, Floats
from normserve.data.features import describe_features, find_column_indices, find_column_permutation
from normserve.data.markers import get_marker_values, parse_na
from normserve.errors import FeatureMismatch, InvalidData, InvalidGroup, InvalidSpec
from normserve.limits import Limits
from normserve.spec.columns import Columns
from normserve.spec.options import Spec, to_json_value
from normserve.stats.moments import Moments
from normserve.stats.profile import merge_profiles
from normserve.stats.quantiles import Quantiles
from normserve.utils.messages import format_value, format_values, prefix_member_errors
from normserve.utils.pickling import StoredValue

STATS = ("count", "missing", "mean", "std", "min", "max")
KEEP_TRAINING_VALUES_HINT = (
    "Saved files and pickles omit them by default. Fit again on all of the data, or keep them with "
    "summary=True in save, dumps or NormalizerTransformer (summary=true over HTTP, --summary on "
    "the command line)."
)


@dataclass(frozen=True, eq=False)
class Summary(StoredValue):
    """The kind and options of a fit. Subclasses add the statistics of the data."""

    has_groups: ClassVar[bool] = False

    kind: str
    # Parsed, with defaults. They exclude the columns, which are matched by name.
    options: Spec

    def merge(self, other: Summary) -> Self:
        """Return the summary of both data sets. Columns are matched by name if both have names."""
        self.check_options(other.kind, other.options)
        self._check_grouping_matches(other)
        other = other.inherit_markers(self.options)
        return self.inherit_markers(other.options)._merge_statistics(other)

    def inherit_markers(self, options: Spec) -> Self:
        """Return the summary with the `na` of `options`, if it was made without any."""
        return replace(self, options=self._inherit_na(self.options, options))

    @classmethod
    def _inherit_na(cls, options: Spec, other_options: Spec) -> Spec:
        """Return `options` with the `na` of `other_options` if it has none."""
        if "na" in options or "na" not in other_options:
            return options
        return options | {"na": other_options["na"]}

    def check_options(self, kind: str, options: Spec) -> None:
        first = to_json_value({"kind": self.kind} | self._inherit_na(self.options, options))
        second = to_json_value({"kind": kind} | self._inherit_na(options, self.options))
        for name in first | second:
            if second.get(name) != (value := first.get(name)):
                raise InvalidSpec(
                    f"Summaries merge only when their options agree, but {name} is "
                    f"{format_value(value)} in one and {format_value(second.get(name))} in the "
                    "other."
                )

    def check_finite(self) -> None:
        """Raise `InvalidData` if a statistic is infinite, which more data cannot correct."""

    def finalize(self) -> Self:
        """Return the summary that a normalizer is created from, or raise if it is insufficient."""
        return self

    @property
    def empty_columns(self) -> Columns:
        """In a finalized summary, the columns that were dropped because they had no values."""
        return ()

    @property
    def fit_spec(self) -> Spec:
        """The spec of a fit whose summary merges with this one."""
        return {"kind": self.kind} | self.options

    @property
    def stats(self) -> dict[str, Any] | None:
        """The observed statistics, as JSON values."""
        return None

    @property
    def nbytes(self) -> int:
        """The size in bytes of the fields that grow with the data."""
        return 0

    def compact(self) -> Self:
        """Return the stored form, with exact quantiles up to 2,000 values per feature."""
        return self

    def drop_training_values(self) -> Self:
        """Return the statistics and the drift profile, without any raw value of the data."""
        return self

    def select_columns(self, columns: Columns, *, exact: bool) -> Self:
        """Return the summary of `columns`, matched by name, or by position if it has no names.

        If `exact`, the summary must have no other columns.
        """
        return self

    def with_limits(self, limits: Limits | None) -> Self:
        """Return the summary for a fit with `limits`. Raise if it already exceeds them."""
        return self

    def consolidate(self) -> Self:
        """Return the summary with all pending parts merged, and without the limits of its fit."""
        return self

    def _check_grouping_matches(self, other: Summary) -> None:
        if other.has_groups != self.has_groups:
            raise InvalidGroup("Either all batches must have groups, or none, but only some do.")

    def _merge_statistics(self, other: Any) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class FeatureSummary(Summary):
    """Statistics for each feature."""

    columns: Columns | None
    # The ranks of the batches, which resolve negative axes.
    ranks: frozenset[int]
    moments: Moments
    # Only for the kinds that need them. None if the training values were stripped.
    quantiles: Quantiles | None = None
    # The columns of tables that were not numeric.
    left_out: Columns = ()
    # See `stats.profile`. None for very wide data.
    profile: Array | None = None
    # Named columns that were not explicitly selected: those without values in some batch, and those
    # with integers too large for float64.
    empty: Columns = ()
    long_integers: Columns = ()

    @property
    def sources(self) -> Mapping[str, FeatureSummary]:
        """The summaries that steps are fitted on, by label. The raw data's label is the kind."""
        return {self.kind: self}

    @property
    def empty_columns(self) -> Columns:
        return self.empty

    def inherit_markers(self, options: Spec) -> Self:
        if "na" in self.options or "na" not in options:
            return self
        extremes = np.stack([self.moments.min, self.moments.max])
        values = get_marker_values(parse_na(options["na"]) or (), extremes.dtype)
        has_marker = np.isin(extremes, values).any(0) & (self.moments.count > 0)
        if np.any(has_marker):
            raise InvalidSpec(
                "Data that was summarized without na has a marker of "
                f"na={format_value(options['na'])} in "
                f"{describe_features(has_marker, self.columns)}. Fit all data with the same na."
            )
        return super().inherit_markers(options)

    @property
    def distributions(self) -> Quantiles:
        if self.quantiles is None:
            raise InvalidSpec(
                "The summary lacks the training values that are needed to extend a fit of "
                f"quantiles. {KEEP_TRAINING_VALUES_HINT}"
            )
        return self.quantiles

    def estimate_quantiles(self, ranks: ArrayLike) -> Floats:
        """Return an array of the feature shape for each of `ranks`."""
        result = self.distributions.estimate_quantiles(np.asarray(ranks, np.float64))
        return result.reshape(-1, *self.moments.shape)

    @property
    def nbytes(self) -> int:
        return self.quantiles.nbytes if self.quantiles else 0

    def compact(self) -> Self:
        return replace(self, quantiles=self.quantiles and self.quantiles.compact())

    def drop_training_values(self) -> Self:
        return replace(self, quantiles=None)

    def take(self, columns: Columns, positions: Array) -> Self:
        """Return the summary of the columns at `positions`, whose names are `columns`."""
        flat = (
            np.arange(self.moments.count.size).reshape(self.moments.shape)[..., positions].ravel()
        )
        moments = self.moments.map(lambda array: array[..., positions])
        return replace(
            self,
            columns=columns,
            moments=moments,
            quantiles=self.quantiles and self.quantiles.take(flat),
            profile=None if self.profile is None else self.profile[..., positions, :],
        )

    def select_columns(self, columns: Columns, *, exact: bool) -> Self:
        if self.columns is not None:
            find_indices = find_column_permutation if exact else find_column_indices
            positions = find_indices(columns, self.columns)
            return replace(self.take(columns, positions), empty=(), long_integers=())
        if self.moments.shape[-1:] != (len(columns),):
            raise FeatureMismatch(
                f"There are {len(columns)} columns, but the summary has features of shape "
                f"{self.moments.shape}."
            )
        return replace(self, columns=columns)

    def _drop_empty_columns(self, names: Columns) -> Self:
        """Drop the columns in `names` that have no values. They may be text in another batch."""
        if not names or not self.columns or self.moments.count.ndim != 1:
            return self
        candidates = set(names)
        indices = [
            index
            for index, name in enumerate(self.columns)
            if self.moments.count[index] or name not in candidates
        ]
        return (
            self.take(tuple(self.columns[index] for index in indices), np.array(indices, np.intp))
            if len(indices) < len(self.columns)
            else self
        )

    def check_finite(self) -> None:
        moments = self.moments
        if np.any(infinite := (moments.min == -np.inf) | (moments.max == np.inf)):
            raise InvalidData(
                f"There is infinity in {describe_features(infinite, self.columns)}. "
                "Replace it with NaN to have it skipped, or mask it."
            )
        if np.any(overflowed := moments.spread == np.inf):
            raise InvalidData(
                f"The spread of {describe_features(overflowed, self.columns)} overflows float64. "
                "Check for a sentinel for missing values, or scale the data down."
            )

    def finalize(self) -> Self:
        """Return the summary without the named columns that never had a value."""
        self.check_finite()
        result = self._drop_empty_columns(self.empty) if self.moments.count.any() else self
        result._check_has_values()
        if not self.empty:
            return self
        remaining = set(result.columns or ())
        dropped = tuple(name for name in self.empty if name not in remaining)
        return replace(result, empty=dropped, left_out=_merge_names(self.left_out, dropped))

    def _check_has_values(self) -> None:
        if np.any(empty := self.moments.count == 0):
            raise InvalidData(
                f"There are no values to fit in {describe_features(empty, self.columns)}: "
                "the data is empty, NaN or masked there."
            )

    @property
    def stats(self) -> dict[str, Any]:
        """A list for each statistic. `std` is the population's."""
        arrays = self.moments.to_dict()
        return {name: np.atleast_1d(arrays[name]).tolist() for name in STATS}

    def _merge_statistics(self, other: Self) -> Self:
        first, other = (
            self._drop_empty_columns(other.left_out),
            other._drop_empty_columns(self.left_out),
        )
        if first.columns and other.columns and first.columns != other.columns:
            conflicts = {*first.columns} & {*other.left_out} | {*other.columns} & {*first.left_out}
            if empty := conflicts & {*first.empty, *other.empty}:
                raise FeatureMismatch(
                    f"The columns {format_values(sorted(empty))} had no values in an earlier fit, "
                    "which therefore left them out. Name the columns to fit with select=, or fit "
                    "again on all of the data."
                )
            if conflicts:
                raise FeatureMismatch(
                    f"The columns {format_values(sorted(conflicts))} hold numbers in one part, but "
                    "text or codes such as 007 in another. Name the columns to fit with select=."
                )
            other = other.take(first.columns, find_column_permutation(first.columns, other.columns))
        if other.moments.shape != first.moments.shape:
            raise FeatureMismatch(
                f"Earlier batches have features of shape {first.moments.shape}, but this batch has "
                f"{other.moments.shape}."
            )
        text_columns = {
            name
            for summary in (first, other)
            for name in set(summary.left_out) - set(summary.empty)
        }
        has_quantiles = first.quantiles or other.quantiles
        moments = first.moments.merge(other.moments)
        profile = None
        if first.profile is not None and other.profile is not None:
            parts = (first.profile, first.moments), (other.profile, other.moments)
            profile = merge_profiles(parts, moments)
        return replace(
            first,
            profile=profile,
            columns=first.columns or other.columns,
            ranks=first.ranks | other.ranks,
            moments=moments,
            quantiles=has_quantiles and first.distributions.merge(other.distributions),
            left_out=_merge_names(first.left_out, other.left_out),
            empty=tuple(
                name for name in _merge_names(first.empty, other.empty) if name not in text_columns
            ),
            long_integers=_merge_names(first.long_integers, other.long_integers),
        )


@dataclass(frozen=True, eq=False)
class MultiSummary(Summary):
    """The summaries of the members that are fitted and have received data."""

    members: Mapping[str, Summary]

    @property
    def nbytes(self) -> int:
        return sum(member.nbytes for member in self.members.values())

    def compact(self) -> Self:
        return replace(
            self, members={name: member.compact() for name, member in self.members.items()}
        )

    def drop_training_values(self) -> Self:
        members = {name: member.drop_training_values() for name, member in self.members.items()}
        return replace(self, members=members)

    def with_limits(self, limits: Limits | None) -> Self:
        return replace(
            self,
            members={name: member.with_limits(limits) for name, member in self.members.items()},
        )

    def inherit_markers(self, options: Spec) -> Self:
        member_options = {member["name"]: member for member in options["members"]}
        members = {
            name: member.inherit_markers(member_options[name])
            for name, member in self.members.items()
        }
        return replace(super().inherit_markers(options), members=members)

    @classmethod
    def _inherit_na(cls, options: Spec, other_options: Spec) -> Spec:
        other_members = {member["name"]: member for member in other_options.get("members", ())}
        members = [
            Summary._inherit_na(member, other_members.get(member["name"], {}))
            for member in options.get("members", ())
        ]
        return options | {"members": members}

    def consolidate(self) -> Self:
        return replace(
            self, members={name: member.consolidate() for name, member in self.members.items()}
        )

    def check_finite(self) -> None:
        for name, member in self.members.items():
            with prefix_member_errors(name):
                member.check_finite()

    @property
    def stats(self) -> dict[str, Any]:
        names = (spec["name"] for spec in self.options["members"])
        return {name: self.members[name].stats if name in self.members else None for name in names}

    def _merge_statistics(self, other: Self) -> Self:
        members = dict(self.members)
        for name, member in other.members.items():
            with prefix_member_errors(name):
                members[name] = members[name].merge(member) if name in members else member
        return replace(self, members=members)


def _merge_names(first: Columns, second: Columns) -> Columns:
    return tuple(dict.fromkeys(first + second))


@dataclass(frozen=True, eq=False)
class ColumnSummary(Summary):
    """The summary of a kind without parameters: the column names, or None without names."""

    columns: Columns | None = None
    # The columns of tables that were not numeric.
    left_out: Columns = ()

    @property
    def fit_spec(self) -> Spec:
        return super().fit_spec | ({"columns": self.columns} if self.columns else {})

    def select_columns(self, columns: Columns, *, exact: bool) -> Self:
        if self.columns is not None:
            find_indices = find_column_permutation if exact else find_column_indices
            find_indices(columns, self.columns)  # Raises if the names do not match.
        return replace(self, columns=columns)

    def _merge_statistics(self, other: Summary) -> Self:
        if not isinstance(other, ColumnSummary):  # Stored pickles hold the base class.
            return self
        # A column without values counts as numeric, until another batch shows that it is text.
        left_out = tuple(dict.fromkeys(self.left_out + other.left_out))
        columns, other_columns = (
            tuple(name for name in summary.columns or () if name not in left_out)
            for summary in (self, other)
        )
        if columns and other_columns:
            find_column_permutation(columns, other_columns)  # Raises if the names differ.
        return replace(self, columns=columns or other_columns or None, left_out=left_out)
