"""Splits tensors into blocks that fit in the CPU cache, and casts blocks between dtypes."""

import math
from collections.abc import Iterator

import numpy as np

from normserve.data.dtypes import FLOAT64, Array, DType
from normserve.data.layout import Ints
from normserve.errors import InvalidData

type Block = tuple[slice, ...]

# A plan holds at most three float64 copies of a block: 768 KiB.
BLOCK_SIZE = 32768


def iter_blocks(shape: Ints, size: int = BLOCK_SIZE) -> Iterator[Block]:
    """Cover `shape` with blocks of at most `size` elements, each contiguous in row-major order."""
    if 0 in shape:
        return
    full_slices = tuple(slice(0, length) for length in shape)
    if math.prod(shape) <= size:
        yield full_slices
        return
    split_axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    step = size // math.prod(shape[split_axis + 1 :])
    for outer in np.ndindex(*shape[:split_axis]):
        head = tuple(slice(index, index + 1) for index in outer)
        for start in range(0, shape[split_axis], step):
            yield (
                *head,
                slice(start, min(start + step, shape[split_axis])),
                *full_slices[split_axis + 1 :],
            )


def copy_block(source: Array, target: Array) -> None:
    """Copy `source` into `target`, casting to the dtype of `target`."""
    channel_count = target.shape[-1]
    is_contiguous = source.flags.c_contiguous and target.flags.c_contiguous
    if channel_count <= 4 and not is_contiguous:
        # NumPy would restart its inner loop for every pixel.
        for channel in range(channel_count):
            np.copyto(target[..., channel], source[..., channel], casting="unsafe")
    else:
        np.copyto(target, source, casting="unsafe")


def copy_with_nulls(source: Array, null_mask: Array, target: Array) -> None:
    """Copy `source` into the float array `target`, with NaN where `null_mask` is true."""
    target[...] = source
    # Flip the bits that differ from NaN's, only at the nulls. NumPy's `where=` branches for each
    # value, and takes ten times as long.
    bits = target.view(f"u{target.itemsize}")
    flipped_bits = bits ^ target.dtype.type(np.nan).view(bits.dtype)
    flipped_bits *= null_mask
    bits ^= flipped_bits


def store_block(result: Array, target: Array) -> None:
    """Cast the float block `result` into `target`. `result` may be overwritten."""
    if target.dtype.kind in "iu":
        _store_integers(result.astype(FLOAT64, copy=False), target)
    elif target.itemsize == 2:
        # Always round to float32 first, so that every code path gives the same bits.
        copy_block(result.astype(np.float32, copy=False), target)
    else:
        copy_block(result, target)


def create_integer_nan_error(dtype: DType) -> InvalidData:
    return InvalidData(
        f"The result holds NaN, which {dtype.name} cannot represent. Use a float dtype, or mask "
        "the missing values."
    )


def _store_integers(result: Array, target: Array) -> None:
    if np.isnan(result.max()):
        raise create_integer_nan_error(target.dtype)
    limits = np.iinfo(target.dtype)
    np.rint(result, out=result)
    # The largest 64-bit integer rounds up as a float, out of range, so it is written afterwards.
    too_large = result >= float(limits.max) if target.itemsize == 8 else None
    copy_block(result.clip(limits.min, float(limits.max), out=result), target)
    if too_large is not None:
        np.copyto(target, limits.max, where=too_large)
