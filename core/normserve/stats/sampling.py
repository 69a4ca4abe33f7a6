"""A bounded sample of a tensor's rows. A row has one value of each feature."""

import math
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.data.layout import Ints, move_features_last

_GOLDEN = (math.sqrt(5) - 1) / 2


class Sample(NamedTuple):
    """Some rows of a tensor, in float64."""

    # Of the shape (rows, *features).
    values: Floats
    # True for the unmasked elements. None if there is no mask.
    valid_mask: Array | None = None


def sample_rows(
    data: Array, axes: Ints, mask: Array | None, max_rows: int, phase: float = 0
) -> Sample:
    """Return one row from each of `max_rows` equal strata. `mask` broadcasts against `data`.

    The offset within a stratum follows the golden ratio, to avoid aliasing with periodic data.
    """
    source = move_features_last(data, axes)
    row_shape = source.shape[: source.ndim - len(axes)]
    row_count = math.prod(row_shape)
    indices = np.arange(min(row_count, max_rows))
    if row_count > max_rows:
        positions = (indices + (indices * _GOLDEN + phase) % 1) * (row_count / max_rows)
        indices = np.minimum(positions.astype(np.int64), row_count - 1)
    row_indices = np.unravel_index(indices, row_shape) if row_count else (indices,) * len(row_shape)
    mask = None if mask is None else move_features_last(np.broadcast_to(mask, data.shape), axes)
    valid_mask = None if mask is None else mask[row_indices] != 0
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        return Sample(source[row_indices].astype(np.float64, copy=False), valid_mask)
