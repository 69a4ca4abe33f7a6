"""The summary of a recipe's fit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from normserve.data.dtypes import Array
from normserve.errors import FeatureMismatch
from normserve.spec.columns import Columns
from normserve.stats.summary import FeatureSummary
from normserve.utils.messages import format_values, prefix_errors


@dataclass(frozen=True, eq=False)
class RecipeSummary(FeatureSummary):
    """The statistics of the raw input, and of the outputs of the fixed steps."""

    # By the label of the first step that is fitted on each. Each has only that step's columns.
    stages: Mapping[str, FeatureSummary] = field(default_factory=dict)
    # Whether a step selects its columns by position, so that their order must not change.
    by_position: bool = False
    # The columns whose values, or filled missing values, affect the statistics of other columns.
    mixed: Columns = ()

    @property
    def sources(self) -> Mapping[str, FeatureSummary]:
        return {self.kind: self, **self.stages}

    @property
    def nbytes(self) -> int:
        return sum(stage.nbytes for stage in self.stages.values())

    def compact(self) -> Self:
        return replace(
            self, stages={label: stage.compact() for label, stage in self.stages.items()}
        )

    def drop_training_values(self) -> Self:
        stages = {label: stage.drop_training_values() for label, stage in self.stages.items()}
        return replace(self, quantiles=None, stages=stages)

    def take(self, columns: Columns, positions: Array) -> Self:
        if self.by_position and columns != self.columns:
            raise FeatureMismatch(
                "The recipe selects some columns by position, so "
                f"{format_values(self.columns or ())} cannot be matched with "
                f"{format_values(columns)}. Fix their order with columns=."
            )
        selected, stages = set(columns), {}
        self._check_droppable(set(self.columns or ()) - selected)
        for label, stage in self.stages.items():
            names = stage.columns or ()
            if indices := [index for index, name in enumerate(names) if name in selected]:
                stages[label] = stage.take(
                    tuple(names[index] for index in indices), np.array(indices)
                )
            elif not names:
                stages[label] = stage
        return replace(super().take(columns, positions), stages=stages)

    def check_finite(self) -> None:
        super().check_finite()
        for label, stage in self.stages.items():
            with prefix_errors(f"Before {label}"):
                stage.check_finite()

    def _check_has_values(self) -> None:
        """Allow a column to be empty if no step is fitted on it. Each step checks its columns."""

    def _check_droppable(self, names: Iterable[str]) -> None:
        if conflicts := sorted(set(self.mixed).intersection(names)):
            raise FeatureMismatch(
                f"The columns {format_values(conflicts)} cannot be dropped, because a step has "
                "mixed their values or fill values with the other columns. Choose the columns "
                "before the fit, for example with select."
            )

    def _merge_statistics(self, other: Self) -> Self:
        self._check_droppable(other.left_out)
        other._check_droppable(self.left_out)
        first, other = (
            self._drop_empty_columns(other.left_out),
            other._drop_empty_columns(self.left_out),
        )
        merged = FeatureSummary._merge_statistics(first, other)
        if first.stages.keys() != other.stages.keys():
            raise FeatureMismatch("The two summaries have different steps.")
        stages = {
            label: stage._merge_statistics(other.stages[label])
            for label, stage in first.stages.items()
        }
        return replace(merged, stages=stages, mixed=tuple(dict.fromkeys(first.mixed + other.mixed)))
