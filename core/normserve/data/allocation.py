"""Allocates result arrays."""

import math
import mmap
from collections.abc import Callable

import numpy as np

from normserve.data.dtypes import Array, DType
from normserve.data.layout import Ints

_HUGE_PAGE_BYTES = 2**21
# From this size on, malloc always maps new memory, and page faults take half of an apply.
_MMAP_THRESHOLD_BYTES = 2**25


def choose_allocator(shape: Ints, dtype: DType) -> Callable[[Ints, DType], Array]:
    is_large = math.prod(shape) * dtype.itemsize >= _MMAP_THRESHOLD_BYTES
    return _allocate_huge_pages if is_large and hasattr(mmap, "MADV_HUGEPAGE") else np.empty


def _allocate_huge_pages(shape: Ints, dtype: DType) -> Array:
    """Allocate on aligned huge pages. NumPy's unaligned ends take hundreds of small pages."""
    page_count = -(-math.prod(shape) * dtype.itemsize // _HUGE_PAGE_BYTES)
    try:
        memory = mmap.mmap(-1, (page_count + 1) * _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        return np.empty(shape, dtype)
    flat = np.frombuffer(memory, np.uint8)
    return np.ndarray(shape, dtype, flat, -flat.ctypes.data % _HUGE_PAGE_BYTES)
