"""Maps the indices of a tensor to positions in a flat buffer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from normserve.data.dtypes import Array
from normserve.errors import InvalidLayout
from normserve.utils.messages import format_value

type Ints = tuple[int, ...]

CACHE_SIZE = 512
NEW_AXIS = -1
# Small enough that a byte count of the widest dtype does not overflow 64 bits.
_MAX_EXTENT = 2**58


class LayoutClass(StrEnum):
    """The class of a layout, which determines how it can be traversed."""

    SIMPLE = "simple"
    PERMUTED = "permuted"
    SLICED = "sliced"


@dataclass(frozen=True)
class Layout:
    """An immutable map from indices to buffer positions, counted in elements.

    Index `i` is at `sum((i[k] * spread[k] + offset[k]) * strides[k])`. Build one with
    `Layout.create`, which validates it and caches equal layouts.

    >>> layout = Layout.create((2, 3), strides=(6, 1), spread=(2, 2), offset=(1, 1))
    >>> layout.compute_positions().tolist()
    [7, 9, 11, 19, 21, 23]
    """

    shape: Ints
    strides: Ints
    spread: Ints
    offset: Ints

    @staticmethod
    def create(
        shape: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        spread: Sequence[int] | None = None,
        offset: Sequence[int] | None = None,
    ) -> Layout:
        """Return a validated layout. The defaults describe a dense row-major tensor."""
        return _create_cached_layout(
            tuple(shape),
            compute_row_major_strides(shape) if strides is None else tuple(strides),
            (1,) * len(shape) if spread is None else tuple(spread),
            (0,) * len(shape) if offset is None else tuple(offset),
        )

    @staticmethod
    def from_array(array: Array) -> Layout:
        """Return the layout of `array` within `get_flat_buffer(array)`."""
        shape = array.shape
        if array.flags.c_contiguous or not has_element_strides(array):
            return Layout.create(shape)
        steps = [
            stride // array.itemsize if length > 1 else dense
            for length, stride, dense in zip(
                shape, array.strides, compute_row_major_strides(shape), strict=True
            )
        ]
        return Layout.create(
            shape,
            strides=[abs(step) for step in steps],
            spread=[-1 if step < 0 else 1 for step in steps],
            offset=[n - 1 if step < 0 else 0 for n, step in zip(shape, steps, strict=True)],
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def row_major_strides(self) -> Ints:
        """The dense row-major strides of `shape`, which split a flat index into indices."""
        return compute_row_major_strides(self.shape)

    @cached_property
    def layout_class(self) -> LayoutClass:
        if any(self.offset) or any(spread != 1 for spread in self.spread):
            return LayoutClass.SLICED
        return (
            LayoutClass.SIMPLE if self.strides == self.row_major_strides else LayoutClass.PERMUTED
        )

    @cached_property
    def start(self) -> int:
        """The buffer position of the first element."""
        return sum(first * stride for first, stride in zip(self.offset, self.strides, strict=True))

    @cached_property
    def steps(self) -> Ints:
        """The distance in the buffer between adjacent elements along each axis."""
        return tuple(n * stride for n, stride in zip(self.spread, self.strides, strict=True))

    @cached_property
    def memory_order(self) -> Ints:
        """The axes, sorted by descending absolute step."""
        return tuple(sorted(range(self.rank), key=lambda axis: -abs(self.steps[axis])))

    def check_bounds(self, buffer_length: int) -> None:
        """Raise `InvalidLayout` if any position is outside a buffer of `buffer_length`."""
        extents = [(n - 1) * step for n, step in zip(self.shape, self.steps, strict=True)]
        lowest = self.start + sum(extent for extent in extents if extent < 0)
        highest = self.start + sum(extent for extent in extents if extent > 0)
        if self.size and (lowest < 0 or highest >= buffer_length):
            raise InvalidLayout(
                f"The view is out of bounds: it reaches positions {lowest} to {highest}, but the "
                f"buffer has {buffer_length} elements. Strides and offsets count elements, not "
                "bytes."
            )

    def may_overlap(self) -> bool:
        """Return whether two indices might share a position, which they never do in a slice."""
        extent = 0  # The extent of the axes with shorter steps, which each step must exceed.
        for axis in reversed(self.memory_order) if self.size else ():
            if self.shape[axis] > 1 and abs(self.steps[axis]) <= extent:
                return True
            extent += (self.shape[axis] - 1) * abs(self.steps[axis])
        return False

    def create_view(self, buffer: Array) -> Array:
        """Return the tensor as a NumPy view of the flat, contiguous `buffer`."""
        self.check_bounds(len(buffer))
        if not self.size:
            return np.empty(self.shape, buffer.dtype)
        width = buffer.itemsize
        strides = [s * width if n > 1 else 0 for n, s in zip(self.shape, self.steps, strict=True)]
        memory = buffer.view(np.uint8)
        return np.ndarray(self.shape, buffer.dtype, memory, self.start * width, strides)

    def compute_positions(self) -> Array:
        """Return the buffer position of every element, in row-major order."""
        positions = np.array(self.start)
        for length, step in zip(self.shape, self.steps, strict=True):
            positions = np.add.outer(positions, np.arange(length) * step)
        return positions.reshape(-1)

    def permute_axes(self, axes: Sequence[int]) -> Layout:
        """Return a layout of the same elements, with axes permuted and inserted.

        `axes[i]` is the old axis that becomes axis `i`, or `NEW_AXIS`. HWC to CHW is `(2, 0, 1)`.
        An axis may be omitted only if that moves no element.
        """
        source_axes = [axis for axis in axes if axis != NEW_AXIS]
        if len(set(source_axes)) != len(source_axes) or not all(
            0 <= axis < self.rank for axis in source_axes
        ):
            raise InvalidLayout(
                f"axes={format_value(axes)} must name axes of {self.shape} at most once each, or "
                f"{NEW_AXIS} for a new one."
            )
        for axis in set(range(self.rank)) - set(source_axes):
            if self.shape[axis] != 1 or self.offset[axis]:
                raise InvalidLayout(
                    f"axes={format_value(axes)} cannot drop axis {axis} of {self.shape}."
                )

        def permute(old: Ints, new: Ints) -> Ints:
            return tuple(n if a == NEW_AXIS else old[a] for a, n in zip(axes, new, strict=True))

        ones, zeros = (1,) * len(axes), (0,) * len(axes)
        shape = permute(self.shape, ones)
        strides = permute(self.strides, compute_row_major_strides(shape))
        return _create_cached_layout(
            shape, strides, permute(self.spread, ones), permute(self.offset, zeros)
        )

    def slice_axis(self, axis: int, axis_slice: slice) -> Layout:
        """Return the layout of `axis_slice` along `axis`, as NumPy would slice it."""
        indices = range(self.shape[axis])[axis_slice]
        shape = list(self.shape)
        spread = list(self.spread)
        offset = list(self.offset)
        shape[axis] = len(indices)
        offset[axis] += indices.start * spread[axis]
        spread[axis] = spread[axis] * indices.step if len(indices) > 1 else 1
        return Layout.create(shape, strides=self.strides, spread=spread, offset=offset)


def compute_row_major_strides(shape: Sequence[int]) -> Ints:
    """Return the strides, in elements, of a dense row-major tensor of `shape`."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def move_features_last(array: Array, axes: Ints) -> Array:
    """Return a view with `axes` last, and a new leading axis so that a sample axis exists."""
    return np.moveaxis(array, axes, range(-len(axes), 0))[None]


def has_element_strides(array: Array) -> bool:
    """Return whether the strides are multiples of the item size, unlike a packed record field's."""
    return not math.gcd(*array.strides) % array.itemsize


def get_flat_buffer(array: Array) -> Array:
    """Return the flat memory that `array` views, or a copy unless it `has_element_strides`."""
    if array.flags.c_contiguous or not has_element_strides(array):
        return array.ravel()
    if array.flags.f_contiguous:
        return array.ravel("F")
    lowest_first = array[tuple(slice(None, None, -1 if s < 0 else 1) for s in array.strides)]
    extent = sum((n - 1) * abs(s) for n, s in zip(array.shape, array.strides, strict=True))
    # as_strided uses the array interface, which cannot express bfloat16.
    raw = lowest_first.view(f"u{array.itemsize}")
    return as_strided(raw, (extent // array.itemsize + 1,), (array.itemsize,)).view(array.dtype)


@lru_cache(maxsize=CACHE_SIZE)
def _create_cached_layout(shape: Ints, strides: Ints, spread: Ints, offset: Ints) -> Layout:
    if any(length < 0 for length in shape):
        raise InvalidLayout(f"Shape {format_value(list(shape))} has a negative length.")
    if math.prod(length or 1 for length in shape) > _MAX_EXTENT:
        raise InvalidLayout(
            f"Shape {format_value(list(shape))} overflows: no buffer can be that large."
        )
    for name, numbers in (("strides", strides), ("spread", spread), ("offset", offset)):
        if len(numbers) != len(shape):
            raise InvalidLayout(
                f"A view's {name} must have one number for each axis of shape {list(shape)}, "
                f"but got {format_value(list(numbers))}."
            )
    for axis, length in enumerate(shape):
        if length == 1 and spread[axis] > 1:
            raise InvalidLayout(
                f"Axis {axis} has length 1, so its spread cannot be {spread[axis]}. Use 1."
            )
    return Layout(shape, strides, spread, offset)
