"""A version's input schema, with which a client sends only the fitted columns of its data."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from normserve.data.dtypes import DType, get_default_result_dtype, parse_dtype
from normserve.data.features import parse_dimensions, resolve_axes
from normserve.data.layout import Ints
from normserve.data.markers import get_spec_markers
from normserve.data.transform_options import Direction
from normserve.errors import UnknownMember
from normserve.kinds.multi import get_member_specs
from normserve.kinds.steps.column_use import ColumnUse
from normserve.utils.messages import format_value, format_values


class SpecInputSchema:
    """The column names and axes in `spec`, whose kind may be known only to the server."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self.kind: str = spec.get("kind", "normalizer")
        self.columns = tuple(spec["columns"]) if spec.get("columns") else None
        inputs = spec.get("inputs")
        self.input_columns = tuple(inputs) if isinstance(inputs, list) else self.columns
        self.columns_without_statistics = tuple(spec.get("empty_columns", ()))
        self.na = get_spec_markers(spec) or None
        self.has_features = "feature_axis" in spec
        self.by = tuple(spec["by"]) if {"by", "unseen"} <= spec.keys() else None
        self.named_axes = parse_dimensions(spec["dimensions"]) if "dimensions" in spec else None
        members = {
            name: SpecInputSchema(member_spec)
            for name, member_spec in get_member_specs(spec).items()
        }
        self.named_members = members or None
        self.reorders_columns = "inputs" in spec or spec.get("order") == "branches"
        column_use = ColumnUse(spec)
        self.selects_by_position = column_use.selects_by_position
        self.get_modified_indices = column_use.get_modified_indices
        self.get_output_indices = column_use.get_output_indices
        self.get_unused_indices = column_use.get_unused_indices
        self.get_copied_indices = column_use.get_copied_indices
        self.get_filled_indices = column_use.get_filled_indices
        self.is_passthrough = column_use.is_passthrough
        self._dtype = spec.get("dtype")
        self._feature_axis = spec.get("feature_axis", -3 if spec.get("layout") == "CHW" else -1)

    @cached_property
    def column_indices(self) -> Mapping[str, int]:
        return {name: index for index, name in enumerate(self.columns or ())}

    @property
    def nbytes(self) -> int:
        """An estimate of the memory use, which is dominated by the names."""
        labels = sum(len(axis.get("labels", ())) for axis in self.named_axes or ())
        members = sum(member.nbytes for member in (self.named_members or {}).values())
        return 1024 + 160 * (len(self.columns or ()) + labels) + members

    def member(self, name: str | None = None) -> SpecInputSchema:
        """Return the schema of the member `name`. Without members, the server validates `name`."""
        members = self.named_members
        if members is None:
            return self
        if name is None and len(members) == 1:
            return next(iter(members.values()))
        if name is None or name not in members:
            problem = (
                f"There is no member {format_value(name)}"
                if name
                else "Select a member with member="
            )
            raise UnknownMember(f"{problem}. The members are: {format_values(members, 64)}.")
        return members[name]

    def get_input_axes(self, shape: Ints) -> Ints:
        if len(shape) == 1 and isinstance(self._feature_axis, int):
            return (0,)
        return resolve_axes(self._feature_axis, shape)

    def get_result_dtype(self, direction: Direction, source: DType) -> DType:
        is_set = self._dtype and direction == "apply"
        return parse_dtype(self._dtype) if is_set else get_default_result_dtype(source)
