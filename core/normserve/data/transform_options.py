"""The options of an apply or a revert, which each entry point parses once."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from normserve.data.dtypes import Array, DType, parse_output_dtype
from normserve.data.layout import has_element_strides
from normserve.data.markers import Markers
from normserve.data.row_groups import Groups
from normserve.data.tensor import Tensor
from normserve.errors import InvalidGroup, InvalidTensor
from normserve.spec import options
from normserve.spec.columns import Columns, parse_columns
from normserve.spec.options import Option, parse_value
from normserve.utils.messages import format_value, prefix_member_errors

type Direction = Literal["apply", "revert"]
type Extra = Literal["error", "keep"]


def parse_group(value: object) -> Any:
    if isinstance(value, tuple):  # A query repeats the key for each column.
        return tuple(map(options.parse_text, value))
    return value if type(value) in (int, float) else options.parse_text(value)


# The options that can be passed as text. The query parameters, command line flags and OpenAPI
# document are generated from this.
TRANSFORM_OPTIONS = {
    "dtype": Option(parse_output_dtype, "The result's dtype. Integers are rounded, and saturate."),
    "member": Option(options.parse_text, "The member of a multi that the data is for."),
    "columns": Option(parse_columns, "Names for the columns of an array that has none."),
    "group": Option(parse_group, "The group that all of the data is in."),
    "subset": Option(options.flag, "Let fitted columns be missing, as they always may in revert."),
    "extra": Option(
        options.OneOf("error", "keep"),
        "What becomes of columns that were not fitted: an error, or with keep they pass through. "
        "Tables keep them unless told otherwise.",
    ),
}


class TransformOptions(NamedTuple):
    """The parsed arguments of an apply or a revert, other than the data."""

    direction: Direction
    dtype: DType | None = None
    member: str | None = None
    columns: Columns | None = None
    subset: bool = False
    extra: Extra | None = None
    # Markers of missing values in this call's data, besides those of the normalizer.
    na: Markers = ()
    # Unparsed, since only the data's adapter can align it.
    mask: Any = None
    out: Array | None = None
    # The window that a revert takes its statistics from. For a plan, it is a `Tensor`.
    context: Any = None
    # The group of each row, or the name of the one group that all rows are in.
    groups: Groups | None = None
    group: Any = None
    # Per-member overrides, for a multi.
    by_member: Mapping[str, TransformOptions] | None = None

    @staticmethod
    def parse(direction: Direction, keywords: Mapping[str, object]) -> TransformOptions:
        """Parse the library's `keywords`. Each may also be a mapping by member name."""
        shared = {}
        member_maps = {}
        for name, value in keywords.items():
            if value is None or (name == "subset" and value is False):
                continue
            if isinstance(value, Mapping):
                member_maps[name] = value
            elif name != "extra" or value:
                shared[name] = _parse_keyword(name, value)
        parsed = TransformOptions(direction, **shared)
        if not member_maps:
            return parsed
        by_member = {}
        for member in {member for values in member_maps.values() for member in values}:
            member_values = {name: values.get(member) for name, values in member_maps.items()}
            with prefix_member_errors(member):
                by_member[member] = TransformOptions.parse(direction, shared | member_values)
        return parsed._replace(by_member=by_member)

    def for_member(self, name: str) -> TransformOptions:
        """Return the options for the member `name` of a multi."""
        if self.by_member is None:
            return self
        return self.by_member.get(name) or self._replace(by_member=None)

    def without_groups(self) -> TransformOptions:
        """Return the options that a plan depends on, which exclude the groups."""
        plan_fields: Any = self[:_GROUPS_INDEX]  # `_replace` takes three times as long.
        return TransformOptions(*plan_fields)

    def for_tensor(self, tensor: Tensor) -> TransformOptions:
        """Return the options with the columns, mask, context and groups of `tensor`."""
        columns = tensor.columns
        mask = tensor.mask
        context = tensor.context or self.context
        is_same = columns is self.columns and mask is self.mask and context is self.context
        if is_same and tensor.groups is None:
            return self
        # `_replace` would take a tenth of the time of one record.
        direction, dtype, member, _, subset, extra, na, _, out, _, groups, group, _ = self
        if tensor.groups is not None and groups is not None:
            raise InvalidGroup("The data already has groups. Omit groups= in the call.")
        groups = tensor.groups if groups is None else groups
        return TransformOptions(
            direction, dtype, member, columns, subset, extra, na, mask, out, context, groups, group
        )


_GROUPS_INDEX = TransformOptions._fields.index("groups")
APPLY, REVERT = TransformOptions("apply"), TransformOptions("revert")


def _parse_keyword(name: str, value: object) -> Any:
    if name == "out":
        return _parse_out(value)
    if name in ("dtype", "columns"):  # These describe a tensor, so they raise `InvalidTensor`.
        return TRANSFORM_OPTIONS[name](value)
    if name == "groups":
        return Groups.from_values(value)
    if name in ("mask", "member", "context", "group"):  # These are checked against the data, later.
        return value
    return parse_value(name, TRANSFORM_OPTIONS[name], value)


def _parse_out(out: object) -> Array:
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise InvalidTensor(f"out must be a writable NumPy array, but got {format_value(out)}.")
    if not (out.flags.aligned and has_element_strides(out) and out.dtype.isnative):
        raise InvalidTensor("out must be aligned, and in native byte order.")
    return out
