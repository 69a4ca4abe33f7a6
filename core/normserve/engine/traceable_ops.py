"""Operations for a step's function that work on both arrays and the exporters' `TracedArray`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.layout import Ints
from normserve.errors import InvalidData


class DomainError(InvalidData):
    """Carries a mask of the invalid values, so that the pass can name their feature."""

    def __init__(self, message: str, invalid_mask: Array | bool = True) -> None:
        super().__init__(message)
        self.invalid_mask = invalid_mask


def is_traced(x: object) -> bool:
    """Return whether `x` is a `TracedArray`, which has no values to branch on."""
    return not isinstance(x, (np.ndarray, np.generic))


def refuse(x: Array, outside: Array, message: Callable[[], str]) -> Array:
    """Return `x`, or raise `message()` if `outside` has a true element. A graph gives NaN there."""
    if is_traced(outside):
        return np.where(outside, np.nan, x)
    if np.count_nonzero(outside):
        raise DomainError(message(), outside)
    return x


def sort_samples(x: Any, axes: Ints) -> Any:
    """Return each sample of `x` sorted ascending along the last of `axes`, with NaN last.

    The other `axes` get a length of 1. A graph has infinity instead of NaN.
    """
    if is_traced(x):
        filled: Any = np.where(x == x, x, np.inf)
        return filled.record_operation("sort", [filled], x.dtype, tuple(sorted(axes)))
    if axes == (x.ndim - 1,):  # Moving axes would take as long as sorting a block.
        return np.sort(x)
    trailing_axes = range(-len(axes), 0)
    moved = np.moveaxis(x, sorted(axes), trailing_axes)
    flattened = moved.reshape(*moved.shape[: -len(axes)], *[1] * (len(axes) - 1), -1)
    return np.moveaxis(np.sort(flattened), trailing_axes, sorted(axes))


def take_along_axis(x: Any, indices: Any, axis: int) -> Any:
    """Like `np.take_along_axis`, whose overhead for the last axis exceeds the sort of a block."""
    if is_traced(x) or axis != x.ndim - 1:
        return np.take_along_axis(x, indices, axis)
    return x.ravel().take(np.arange(0, x.size, x.shape[-1]).reshape(indices.shape) + indices)


def look_up(table: Array, indices: Any) -> Any:
    """Return `table[indices]` for a flat `table`.

    NumPy does not accept a `TracedArray` as an index.
    """
    return indices.take_from(table) if is_traced(indices) else table.take(indices)
