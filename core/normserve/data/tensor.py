"""An array with optional column names, a mask, a context and groups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from normserve.data.blocks import iter_blocks
from normserve.data.conversion import as_array
from normserve.data.dtypes import Array
from normserve.data.layout import Ints
from normserve.data.masks import align_mask, get_mask_labels
from normserve.data.row_groups import Groups
from normserve.errors import InvalidData, InvalidTensor
from normserve.spec.columns import parse_columns
from normserve.utils.messages import format_value, format_values, prefix_member_errors


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """Data, the names along its feature axis, and a mask in which 1 marks valid elements."""

    data: Array
    columns: tuple[str, ...] | None = None
    mask: Array | None = None
    # If it is the numeric part of a table: the dropped columns, about which a fit warns.
    left_out: tuple[str, ...] = ()
    # For a revert: the window that was applied, with its column names and mask.
    context: Tensor | None = None
    # The group of each index of axis 0.
    groups: Groups | None = None
    # The column names of a frame mask, kept until the data has `columns` to match them to.
    mask_columns: tuple[str, ...] | None = None

    def __setstate__(self, state: list[Any]) -> None:
        """Unpickle `state`, which in older pickles lacks the last fields."""
        Tensor.__init__(self, *state)

    @staticmethod
    def of(
        data: Any, *, columns: Any = None, mask: Any = None, context: Any = None, groups: Any = None
    ) -> Tensor:
        """Create a validated tensor from array-like `data`. Keywords override its attributes."""
        left_out: tuple[str, ...] = ()
        mask_columns = None
        if isinstance(data, Tensor):
            columns = data.columns if columns is None else columns
            if mask is None:
                mask = data.mask
                mask_columns = data.mask_columns
            context = data.context if context is None else context
            groups = data.groups if groups is None else groups
            data, left_out = data.data, data.left_out
        if groups is not None:
            groups = Groups.from_values(groups)
            groups.check_index(data)
        array = as_array(data)
        if columns is None and array is not data:
            columns = _infer_columns(data)
        columns = None if columns is None else parse_columns(columns)
        if mask is not None:
            mask_columns = mask_columns or get_mask_labels(mask, array.ndim)
            mask = _as_mask(align_mask(mask, columns, array.shape, mask_columns))
        return Tensor(
            array,
            columns,
            mask,
            left_out,
            None if context is None else Tensor.of(context),
            groups,
            None if columns else mask_columns,
        )

    @property
    def is_empty_list(self) -> bool:
        """Whether it is `[]`, the list form of an empty batch of any shape."""
        return self.data.shape == (0,)


# One tensor, or a mapping from member names of a multi to tensors.
type Batch = Tensor | dict[str, Tensor]


def as_batch(data: Any, mask: Any = None, columns: Any = None) -> Batch:
    """Return a validated batch. If `data` is a mapping, `mask` and `columns` must be too."""
    if not isinstance(data, Mapping):
        return Tensor.of(data, mask=mask, columns=columns)
    for key, value in (("mask", mask), ("columns", columns)):
        if value is not None and not (isinstance(value, Mapping) and value.keys() <= data.keys()):
            raise InvalidTensor(
                f"With several tensors, {key} is a map from some of {format_values(data)}, but "
                f"got {format_value(value)}."
            )
    batch = {}
    for name, tensor in data.items():
        with prefix_member_errors(name):
            batch[name] = Tensor.of(
                tensor, mask=(mask or {}).get(name), columns=(columns or {}).get(name)
            )
    return batch


def list_tensors(batch: Batch) -> list[Tensor]:
    return [batch] if isinstance(batch, Tensor) else list(batch.values())


def map_batch(batch: Batch, function: Callable[[Tensor], Tensor]) -> Batch:
    if isinstance(batch, Tensor):
        return function(batch)
    return {name: function(tensor) for name, tensor in batch.items()}


def get_mask_broadcast_shape(mask_shape: Ints, shape: Ints, axes: Ints) -> Ints:
    """Return the shape in which a mask broadcasts to `shape`: 1 on the `axes` that it omits."""
    reduced_shape = tuple(length for axis, length in enumerate(shape) if axis not in axes)
    broadcast_shape = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    if mask_shape == shape:
        return shape
    if mask_shape in (reduced_shape, broadcast_shape):
        return broadcast_shape
    raise InvalidTensor(
        f"The mask must have the data's shape {shape}, or {reduced_shape} without the feature "
        f"axes, but it has the shape {mask_shape}."
    )


def create_integer_nulls_error(alternative: str) -> InvalidData:
    """Return the error for nulls in an integer tensor. `alternative` is another output format."""
    return InvalidData(
        "The result has nulls, which a tensor of integers cannot hold. Request a float dtype, or "
        f"{alternative}."
    )


def _infer_columns(data: Any) -> list[str] | None:
    """Return the column labels of `data`, or a row's keys, if all are strings."""
    is_row = getattr(data, "ndim", None) == 1 and hasattr(data, "keys")
    names = list(data.keys() if is_row else getattr(data, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _as_mask(value: object) -> Array:
    mask = as_array(value)
    if mask.dtype.kind != "b":
        for block in iter_blocks(mask.shape):
            part = np.asarray(mask[block])
            if (invalid_values := part[(part != 0) & (part != 1)]).size:
                raise InvalidTensor(
                    "A mask holds 1 for valid elements and 0 for missing ones, but this has "
                    f"{invalid_values[0]}."
                )
    return mask
