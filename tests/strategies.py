"""Random tensors in every dtype and kind of view."""

from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import strategies as st

from normserve.data.dtypes import DTYPES

REAL_DTYPES = [dtype for dtype in DTYPES.values() if dtype.kind != "c"]
# The kernels' native dtypes are drawn as often as all the others together.
dtypes = st.sampled_from(["uint8", "float32", "float64"]).map(np.dtype) | st.sampled_from(
    [*REAL_DTYPES, *map(np.dtype, (">i2", ">f4", ">f8", ">u8"))]
)
generators = st.integers(0, 2**32).map(np.random.default_rng)


@st.composite
def shapes(draw, min_rank=1, max_size=150_000):
    """Lengths on both sides of every threshold at which the engine changes its loop."""
    shape = []
    remaining_size = max_size
    for _ in range(draw(st.integers(min_rank, 4))):
        lengths = [
            n
            for n in (3, 1, 2, 5, 16, 33, 64, 130, 530, 800, 2100, 9000, 70_000)
            if n <= remaining_size
        ]
        shape.append(draw(st.sampled_from(lengths)))
        remaining_size //= shape[-1]
    return tuple(draw(st.permutations(shape)))


@st.composite
def feature_axes(draw, rank):
    order = draw(st.permutations(range(rank)))
    count = min(rank, draw(st.sampled_from([1, 1, 1, 0, 2, 3])))
    return [axis - rank * draw(st.booleans()) for axis in order[:count]]


def generate_values(rng, shape, dtype, *, special=()):
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(max(limits.min, -(2**40)), min(limits.max, 2**40), shape).astype(dtype)
    array = rng.normal(3, 20, shape)
    for value in special:
        array[rng.random(shape) < 0.02] = value
    return array.astype(dtype)


@st.composite
def array_views(draw, array, writable=False):
    """Draw a copy of `array` that may be transposed, strided, reversed, unaligned or read-only."""
    order = draw(st.just(range(array.ndim)) | st.permutations(range(array.ndim)))
    has_unit_steps = draw(st.booleans())
    steps = [1 if has_unit_steps else draw(st.sampled_from([1, 1, -1, 2, -3])) for _ in order]
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    byte_offset = 0 if writable else draw(st.sampled_from([0, 0, 1]))
    memory = np.zeros(int(np.prod(shape)) * array.itemsize + byte_offset, np.uint8)
    base = np.ndarray(shape, array.dtype, memory, byte_offset)
    view = base[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    view.flags.writeable = writable or draw(st.booleans())
    return view


@contextmanager
def use_numpy_backend():
    """Run the normalizers that are created and used in this context without the kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NORMSERVE_KERNELS", "numpy")
        yield
