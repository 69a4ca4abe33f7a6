"""Resolves the input column indices of each step of a recipe."""

from dataclasses import dataclass, field

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.features import find_column_indices
from normserve.errors import FeatureMismatch, InvalidSpec, LimitExceeded
from normserve.kinds.steps.nested_specs import (
    CHILDREN,
    format_label,
    is_reordering,
    iter_children,
    join_path,
)
from normserve.spec import options
from normserve.spec.columns import Columns
from normserve.spec.options import Spec
from normserve.utils.messages import format_value, format_values

MAX_STEPS_PER_COLUMN = 32


@dataclass
class StepColumns:
    """Resolves the column selections of a validated recipe to input column indices."""

    names: Columns | None
    # The input column indices of each step, by label, in execution order.
    indices: dict[str, Array] = field(default_factory=dict)
    # The `clip` option of each `chain` or `per_column` that has one, which counts as a step.
    clips: dict[str, options.Clip] = field(default_factory=dict)

    def resolve(self, spec: Spec, inputs: Array, path: str = "") -> Array:
        """Record the steps of `spec` on the columns `inputs`, and return its output columns."""
        if spec["kind"] not in CHILDREN:
            self.indices[format_label(path, spec)] = inputs
            return inputs
        first = len(self.indices)
        resolve = self._resolve_chain if "steps" in spec else self._resolve_branches
        result = resolve(spec, inputs, path)
        if spec.get("clip"):
            processed = np.concatenate(list(self.indices.values())[first:])
            label = join_path(path, "clip")
            self.indices[label] = result[np.isin(result, processed)]
            self.clips[label] = spec["clip"]
        return result

    def check_step_counts(self, width: int) -> None:
        """Raise `LimitExceeded` if a column has more than `MAX_STEPS_PER_COLUMN` steps."""
        step_counts = np.zeros(width, np.intp)
        for label, indices in self.indices.items():
            step_counts[indices] += 1
            if indices.size and step_counts[indices].max() > MAX_STEPS_PER_COLUMN:
                column = int(step_counts.argmax())
                raise LimitExceeded(
                    f"A column may have {MAX_STEPS_PER_COLUMN} steps, but {label} exceeds that for "
                    f"the column {format_value(self.names[column]) if self.names else column}."
                )

    def _resolve_chain(self, spec: Spec, inputs: Array, path: str) -> Array:
        for _, child_path, child in iter_children(spec, path):
            selected = self._select_columns(child, inputs, child_path)
            result = self.resolve(child, selected, child_path)
            if result is not selected:
                is_reordered = len(selected) == len(inputs) and not np.array_equal(result, selected)
                inputs = (
                    result
                    if is_reordered
                    else _exclude_columns(inputs, _exclude_columns(selected, result))
                )
        return inputs

    def _resolve_branches(self, spec: Spec, inputs: Array, path: str) -> Array:
        owners: dict[int, str] = {}
        results = []
        for key, child_path, child in iter_children(spec, path):
            free = (
                _exclude_columns(inputs, np.array(list(owners), np.intp))
                if key == "rest"
                else inputs
            )
            selected = self._select_columns(child, free, child_path)
            for column in selected.tolist():
                if owners.setdefault(column, child_path) != child_path:
                    shown = format_value(self.names[column]) if self.names else column
                    raise InvalidSpec(
                        f"The column {shown} is in both {owners[column]} and {child_path}. "
                        "A column may be in one branch only."
                    )
            results.append(self.resolve(child, selected, child_path))
        result = np.concatenate(results)
        if is_reordering(spec):
            return result
        return _exclude_columns(inputs, _exclude_columns(np.array(list(owners), np.intp), result))

    def _select_columns(self, spec: Spec, inputs: Array, path: str) -> Array:
        selection = spec.get("columns")
        if selection is None:
            return inputs
        prefix = f"In {format_label(path, spec)}"
        if not isinstance(selection[0], str):
            if max(selection) >= len(inputs):
                raise FeatureMismatch(
                    f"{prefix}: There is no column {max(selection)}, because the input has only "
                    f"{len(inputs)} columns."
                )
            return inputs[list(selection)]
        if self.names is None:
            raise FeatureMismatch(
                f"{prefix}: The step selects the columns {format_values(selection)}, but the data "
                "has no names. Pass them with columns=, or use positions."
            )
        names = [self.names[column] for column in inputs.tolist()]
        return inputs[find_column_indices(selection, names, f"{prefix}: Its numeric input")]


def _exclude_columns(columns: Array, others: Array) -> Array:
    return columns[~np.isin(columns, others)]
