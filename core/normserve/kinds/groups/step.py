"""The parameters of one step for all groups."""

import hashlib
from collections.abc import Mapping
from dataclasses import Field, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.data.features import to_axis_tuple
from normserve.data.transform_options import Direction
from normserve.engine.form import Form
from normserve.engine.groups.form import GroupedForm
from normserve.errors import InvalidSpec
from normserve.kinds.per_feature import PerFeatureKind
from normserve.kinds.registry import split_ungrouped_spec
from normserve.kinds.steps.merging import split_clips
from normserve.spec import options
from normserve.spec.frozen_spec import parse_field
from normserve.spec.options import Spec, parse_value
from normserve.utils.messages import format_values, prefix_errors
from normserve.utils.pickling import Reduction


def make_wide_options(rank: int) -> Spec:
    """Return options that treat the group axis and `rank` feature axes all as feature axes."""
    return {"feature_axis": tuple(range(1 + rank)), "dimensions": None}


def _as_array(name: str, field: Field[Any], value: object) -> Array:
    """Return `value` as an array, without copying an array. The kind validates it later."""
    array: Array = value if isinstance(value, np.ndarray) else parse_field(name, field, value)
    return array


@dataclass(frozen=True, eq=False)
class GroupStep:
    """A step whose parameters have a group axis directly before the feature axes."""

    # Has the pooled parameters, or those of the first group if the spec has no `pooled`.
    plain: PerFeatureKind
    # Each table has one row per group, and a last row with the parameter of `plain`.
    tables: Mapping[str, Floats]
    has_pooled: bool = True

    def __post_init__(self) -> None:
        for table in self.tables.values():
            table.flags.writeable = False

    @staticmethod
    def from_spec(spec: Spec, order: Array | None, group_count: int) -> GroupStep | None:
        """Return the step for `spec`, or None if its parameters have no group axis.

        `order` has the index in `spec` of each of the `group_count` groups, or is None if they are
        already sorted.
        """
        kind, rest = split_ungrouped_spec(spec)
        if not issubclass(kind, PerFeatureKind):
            return None
        pooled, fields = rest.pop("pooled", None), kind.get_spec_fields()
        axis = parse_value("feature_axis", options.parse_feature_axis, rest.get("feature_axis", -1))
        arrays = {
            name: _as_array(name, field, rest[name])
            for name, field in fields.items()
            if field.metadata["parameter"] and rest.get(name) is not None
        }
        rank, group_axis = len(to_axis_tuple(axis)), kind.leading_axis_count
        if pooled is None and not any(
            values.ndim > group_axis + rank for values in arrays.values()
        ):
            return None
        for name, values in arrays.items():
            if values.ndim and (
                values.ndim != group_axis + rank + 1 or values.shape[group_axis] != group_count
            ):
                raise InvalidSpec(
                    f"{name} must have one row of feature values for each of the {group_count} "
                    f"groups, but it has the shape {values.shape}."
                )
        tables = kind.from_spec(
            rest | arrays | make_wide_options(rank) | {"columns": None}
        ).parameters
        if any(
            values.shape[group_axis : group_axis + 1] != (group_count,)
            for values in tables.values()
        ):
            raise InvalidSpec(
                f"With pooled, a parameter must have a row for each of the {group_count} groups. "
                "If all groups have the same parameters, remove pooled."
            )
        first = {name: values.take(0, group_axis) for name, values in tables.items()}
        if pooled is not None and not (
            isinstance(pooled, Mapping) and arrays.keys() <= pooled.keys() <= tables.keys()
        ):
            raise InvalidSpec(f"pooled must be a map with the parameters {format_values(arrays)}.")
        with prefix_errors("In pooled" if pooled else "In the first group"):
            plain = kind.from_spec(
                rest | first | {name: (pooled or first)[name] for name in arrays}
            )
            if any(values.shape != first[name].shape for name, values in plain.parameters.items()):
                raise InvalidSpec("Each parameter must have the same shape as that of one group.")
        full_tables = {
            name: np.concatenate(
                [
                    values if order is None else values.take(order, group_axis),
                    np.expand_dims(last, group_axis),
                ],
                group_axis,
            )
            for (name, values), last in zip(tables.items(), plain.parameters.values(), strict=True)
        }
        return GroupStep(plain, full_tables, pooled is not None)

    def get_parameters(self, index: int | slice) -> dict[str, Floats]:
        """Return the parameters of the groups at `index`."""
        full_index = (*[slice(None)] * self.plain.leading_axis_count, index, ...)
        return {name: table[full_index] for name, table in self.tables.items()}

    def get_settings(self, index: int | slice) -> Spec:
        """Return `get_parameters(index)` for a spec. JSON has no infinity, so it becomes None."""
        return {
            name: values
            if np.isfinite(values).all()
            else np.where(np.isinf(values), np.array(None), values).tolist()
            for name, values in self.get_parameters(index).items()
        }

    @cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of each parameter's float64 values."""
        return {
            name: hashlib.sha256(np.ascontiguousarray(values, "<f8").data).hexdigest()
            for name, values in self.get_parameters(slice(-1)).items()
        }

    def get_forms(self, direction: Direction) -> tuple[Form, ...]:
        return self._apply_forms if direction == "apply" else self._revert_forms

    @cached_property
    def _apply_forms(self) -> tuple[Form, ...]:
        return self._build_forms("apply")

    @cached_property
    def _revert_forms(self) -> tuple[Form, ...]:
        return self._build_forms("revert")

    def create_wide_normalizer(self) -> PerFeatureKind:
        """Return the step with its groups as the first feature axis."""
        changes: Any = make_wide_options(len(self.plain.feature_shape)) | dict(self.tables)
        return replace(self.plain, **changes, columns=None, summary=None)

    def _build_forms(self, direction: Direction) -> tuple[Form, ...]:
        shape = self.plain.feature_shape
        shared_arrays = [table.ravel() for table in self.tables.values()]
        wide = self.create_wide_normalizer().build_forms(direction)
        return tuple(
            GroupedForm.from_stacked_form(form, shape, shared_arrays) for form in split_clips(wide)
        )

    def __reduce__(self) -> Reduction:
        return GroupStep, (self.plain, self.tables, self.has_pooled)
