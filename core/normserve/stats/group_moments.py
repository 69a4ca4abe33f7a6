"""Moments whose first axis is the group axis."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normserve.data.dtypes import FLOAT32, FLOAT64, Array, Floats
from normserve.data.layout import Ints, move_features_last
from normserve.engine.groups.scan import scan_groups
from normserve.stats.moments import Moments

_COUNT_FIELDS = ("count", "missing")
# The number of moments that are merged at once, which keeps the temporaries in the CPU cache.
_CHUNK_SIZE = 2**14


def compute_group_moments(
    data: Array, axes: Ints, mask: Array | None, rows: Array, group_count: int
) -> Moments:
    """Return the moments of `group_count` groups. `rows` has the group of each index of axis 0."""
    moments = Moments.measure_with_rescaling(
        lambda exponents: _from_state(scan_groups(data, axes, mask, rows, group_count, exponents))
    )
    if moments.count.sum() < data.size:
        moments = replace(
            moments,
            missing=_count_unmasked(data.shape, axes, mask, rows, group_count) - moments.count,
        )
    return moments.map(
        lambda array: array.reshape(group_count, *(data.shape[axis] for axis in axes))
    )


def _from_state(state: Floats) -> Moments:
    """Convert `state` to moments in place, because it is large for a million groups."""
    flat = state.reshape(6, -1)
    counts, pivots, offsets, squares, lowest, highest = flat
    integer_counts = counts.view(np.int64)
    with np.errstate(all="ignore"):
        for start in range(0, flat.shape[1], _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            count, mean = counts[chunk].copy(), pivots[chunk] + offsets[chunk]
            offsets[chunk] -= mean - pivots[chunk]
            pivots[chunk], integer_counts[chunk] = mean, count
            np.sqrt(squares[chunk].clip(0) / count.clip(1), out=squares[chunk])
            # Adding zero turns -0.0 into 0.0, so the result does not depend on the order.
            flat[4:, chunk] += 0.0
            if (is_empty := count == 0).any():
                lowest[chunk][is_empty], highest[chunk][is_empty] = np.inf, -np.inf
    count = state[0].view(np.int64)
    return Moments(count, np.broadcast_to(0, count.shape), *state[1:])


def _count_unmasked(
    shape: Ints, axes: Ints, mask: Array | None, rows: Array, group_count: int
) -> Array:
    """Return each group's number of unmasked elements, per feature or for all features."""
    if mask is None:
        samples = math.prod(n for axis, n in enumerate(shape) if axis and axis not in axes)
        return np.bincount(rows, minlength=group_count)[:, None] * samples
    valid_mask = move_features_last(np.broadcast_to(mask, shape), axes)[0]
    row_counts = valid_mask.sum(axis=tuple(range(1, len(shape) - len(axes)))).reshape(len(rows), -1)
    counts = np.zeros((group_count, row_counts.shape[1]), np.int64)
    np.add.at(counts, rows, row_counts)
    return counts


def merge_group_moments(parts: Sequence[tuple[Moments, Array]], group_count: int) -> Moments:
    """Merge `parts`, each with the group index of its rows, into `group_count` groups."""
    shape = parts[0][0].shape[1:]
    counts = np.zeros((2, group_count, *shape), np.int64)
    others = np.zeros((5, group_count, *shape))
    totals = [*counts, *others]
    is_filled = np.zeros(group_count, bool)
    step = max(1, _CHUNK_SIZE // math.prod(shape))
    for moments, rows in parts:
        for start in range(0, len(rows), step):
            chunk_rows = rows[start : start + step]
            chunk = upcast_moments(moments, slice(start, start + step))
            overlap = np.flatnonzero(is_filled[chunk_rows])
            previous = Moments(*(total[chunk_rows[overlap]] for total in totals))
            combined = previous.merge(upcast_moments(chunk, overlap))
            for total, new, merged in zip(
                totals, _list_arrays(chunk), _list_arrays(combined), strict=True
            ):
                total[chunk_rows] = new
                total[chunk_rows[overlap]] = merged
        is_filled[rows] = True
    return Moments(*totals)


def _list_arrays(moments: Moments) -> list[Array]:
    return list(moments.to_dict().values())


def downcast_moments(moments: Moments) -> Moments:
    """Return `moments` with each field in its smallest lossless dtype, for compact storage."""

    def downcast(name: str, values: Array) -> Array:
        if name in _COUNT_FIELDS:
            return values.astype(np.min_scalar_type(values.max(initial=0)), copy=False)
        with np.errstate(all="ignore"):
            single = values.astype(FLOAT32, copy=False)
        # A residual is the rounding error of a float64, so 24 bits of it are enough.
        is_lossless = (
            np.isfinite(single).all() if name == "residual" else np.array_equal(single, values)
        )
        return single if is_lossless else values

    return Moments(*(downcast(name, values) for name, values in moments.to_dict().items()))


def upcast_moments(moments: Moments, groups: slice | Array = slice(None)) -> Moments:
    """Undo `downcast_moments` for the selected `groups`."""
    return moments.map(
        lambda array: array[groups].astype(
            FLOAT64 if array.dtype.kind == "f" else np.int64, copy=False
        )
    )
