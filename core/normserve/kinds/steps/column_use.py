"""How a recipe uses the columns of a table. It needs only the spec, so the client uses it too."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from normserve.data.adapters.column_matching import should_match_by_name
from normserve.data.dtypes import Array, is_float_dtype
from normserve.data.features import to_axis_tuple
from normserve.errors import FeatureMismatch
from normserve.kinds.identity import is_passthrough_spec
from normserve.kinds.steps import nested_specs
from normserve.kinds.steps.step_columns import StepColumns
from normserve.spec.columns import Columns
from normserve.spec.options import Spec
from normserve.utils.messages import format_values

# An input column: its name, or its index if the data is matched by position.
type ColumnKey = int | str

# The kinds that either copy or replace a value, without arithmetic.
_COPYING_KINDS = ("fill", "clip", "identity")


class _ColumnRoles(NamedTuple):
    """The role of each input column in a recipe. Each field has both indices and names."""

    # The columns that pass through unchanged.
    unchanged: frozenset[ColumnKey]
    # The columns that no step reads and that are not inputs of the model.
    unused: frozenset[ColumnKey]
    # The columns that go through a fill.
    filled: frozenset[ColumnKey]
    # The columns that go only through steps of `_COPYING_KINDS`.
    copied: frozenset[ColumnKey]
    # The index of each of the model's columns in its input.
    output_ranks: Mapping[ColumnKey, int]


class ColumnUse:
    """Derives column roles from a complete spec. A non-recipe kind modifies all of its columns."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        recipe = _extract_structure({"kind": None, **spec})
        inputs = spec.get("inputs")
        names = inputs if isinstance(inputs, list | tuple) else spec.get("columns")
        self._names = tuple(names) if names else None
        by_position = nested_specs.infer_requirements(recipe, lambda _: 0).by_position
        # Whether it selects columns only by position, with no `inputs` that identifies them.
        self.selects_by_position = by_position and not (names or inputs)
        self.is_passthrough = is_passthrough_spec(spec)
        self._is_fill = recipe["kind"] == "fill"
        self._is_copying = recipe["kind"] in _COPYING_KINDS
        self._has_float_dtype = is_float_dtype(spec.get("dtype"))
        self._is_recipe = bool(nested_specs.list_parts(recipe))
        last_feature_axis = tuple(to_axis_tuple(spec.get("feature_axis", -1))[-1:])
        self._is_along_rows = last_feature_axis in ((-1,), (1,))
        self._has_branch_order = self._is_along_rows and nested_specs.has_branch_order(recipe)
        self._input_count = len(names) if names else inputs
        self._read_only = frozenset(spec.get("read_only") or ())
        self._find_roles = lru_cache(4)(partial(_find_roles, recipe, self._names))

    def get_modified_indices(self, columns: Columns | None, width: int) -> list[int] | None:
        """Return the indices in `columns` of the modified columns, or None if all are modified.

        Raise `FeatureMismatch` if one of them is listed in `read_only`.
        """
        if not (self._is_recipe and (self._names or self._is_along_rows)):
            return None
        unchanged = self._get_roles(width).unchanged
        if not (unchanged or self._read_only):
            return None
        keys = self._get_keys(columns, width)
        changed = [index for index, key in enumerate(keys) if key not in unchanged]
        if self._read_only:
            self._check_writable([keys[index] for index in changed])
        return changed if unchanged else None

    def get_output_indices(self, columns: Columns | None, width: int) -> list[int] | None:
        """Return the indices of the model's columns in its order, or None without an `order`."""
        if not self._has_branch_order:
            return None
        ranks, keys = self._get_roles(width).output_ranks, self._get_keys(columns, width)
        indices = [index for index, key in enumerate(keys) if key in ranks]
        return sorted(indices, key=lambda index: ranks[keys[index]])

    def get_unused_indices(self, columns: Columns | None, width: int) -> list[int]:
        """Return the indices of the declared `inputs` that no step reads."""
        if not self._has_branch_order:
            return []
        keys = self._get_keys(columns, width)
        if isinstance(keys, range) and width != self._input_count:
            return []
        unused = self._get_roles(width).unused
        return [index for index, key in enumerate(keys) if key in unused]

    def get_filled_indices(self, columns: Columns | None, width: int) -> list[int]:
        """Return the indices of the columns in which apply replaces missing values."""
        if not self._is_recipe:
            return list(range(width)) if self._is_fill else []
        if self.selects_by_position and not self._is_along_rows:  # Its positions select rows.
            return []
        filled = self._get_roles(width).filled
        return [index for index, key in enumerate(self._get_keys(columns, width)) if key in filled]

    def get_copied_indices(self, columns: Columns | None, width: int) -> list[int]:
        """Return the indices of the columns whose values it only fills, clips or casts."""
        if self._has_float_dtype or (self.selects_by_position and not self._is_along_rows):
            return []
        if not self._is_recipe:
            return list(range(width)) if self._is_copying else []
        if not (copied := self._get_roles(width).copied):
            return []
        return [index for index, key in enumerate(self._get_keys(columns, width)) if key in copied]

    def _get_roles(self, width: int) -> _ColumnRoles:
        return self._find_roles(self._input_count or width)

    def _get_keys(self, columns: Columns | None, width: int) -> Sequence[ColumnKey]:
        names = self._names
        return (
            columns if names and columns and should_match_by_name(columns, names) else range(width)
        )

    def _check_writable(self, keys: list[ColumnKey]) -> None:
        if self._names:
            keys = [key if isinstance(key, str) else self._names[key] for key in keys]
        if conflicts := [key for key in keys if key in self._read_only]:
            raise FeatureMismatch(
                f"The result would overwrite the read_only columns {format_values(conflicts)}, "
                "whose original values a skipped branch reads. Pass an array instead of a table "
                "or a record, or import the branch that changes them separately."
            )


def _extract_structure(spec: Mapping[str, Any]) -> Spec:
    """Return the keys of `spec` that determine each step's columns, without its parameters."""
    structure = {key: spec[key] for key in ("kind", "columns", "clip", "order") if key in spec}
    for key in nested_specs.CHILDREN.get(spec["kind"], {}).keys() & spec.keys():
        structure[key] = (
            _extract_structure(spec[key])
            if key == "rest"
            else list(map(_extract_structure, spec[key]))
        )
    return structure


def _find_roles(recipe: Spec, names: Columns | None, width: int) -> _ColumnRoles:
    step_columns, inputs = StepColumns(names), np.arange(width)
    outputs = step_columns.resolve(recipe, inputs)
    identity_labels = {
        label
        for label, part in nested_specs.iter_labeled_parts(recipe)
        if is_passthrough_spec(part)
    }
    is_read = np.zeros(width, bool)
    for label in step_columns.indices.keys() - identity_labels:
        is_read[step_columns.indices[label]] = True

    is_filled, is_copied = np.zeros(width, bool), is_read.copy()
    for label, part in nested_specs.iter_labeled_parts(recipe):
        if part["kind"] == "fill":
            is_filled[step_columns.indices[label]] = True
        elif part["kind"] not in (*_COPYING_KINDS, *nested_specs.CHILDREN):
            is_copied[step_columns.indices[label]] = False

    def rank_columns(indices: Array) -> dict[ColumnKey, int]:
        ranks = {index: rank for rank, index in enumerate(indices.tolist())}
        return ranks | {names[index]: rank for index, rank in ranks.items() if names}

    return _ColumnRoles(
        unchanged=frozenset(rank_columns(np.setdiff1d(inputs, outputs[is_read[outputs]]))),
        unused=frozenset(rank_columns(np.setdiff1d(inputs[~is_read], outputs))),
        filled=frozenset(rank_columns(inputs[is_filled])),
        copied=frozenset(rank_columns(inputs[is_copied])),
        output_ranks=rank_columns(outputs),
    )
