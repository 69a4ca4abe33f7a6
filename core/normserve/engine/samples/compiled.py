"""Runs per-sample formulas on the kernel if possible, and otherwise in NumPy."""

import math
from functools import lru_cache, partial

import numpy as np

from normserve.data.dtypes import FLOAT32, FLOAT64, Array, DType, Floats
from normserve.data.layout import Ints, Layout
from normserve.engine import compiler, threads
from normserve.engine.form import UNBOUNDED, Bounds, Form, SampleForm
from normserve.engine.operands import Operands
from normserve.engine.sample_statistics import (
    CENTERS,
    INFINITE_SAMPLE_MESSAGE,
    NORMS,
    SCALES,
    NormRule,
    Rule,
    SampleStatistics,
    WindowRule,
)
from normserve.engine.traceable_ops import is_traced
from normserve.errors import InvalidData

_NO_STATISTICS = np.empty((0, 0))
# NumPy's pairwise sum splits its input down to this length.
_PAIRWISE_LEAF_SIZE = 128


def normalize_samples(rule: Rule, samples: Floats, axes: Ints, source: DType) -> Floats:
    """Normalize the float64 `samples`, which may be overwritten. `source` is the input dtype."""
    if (sample_pass := _get_block_pass(rule, samples, axes, source)) is None:
        return rule.normalize(samples, axes, source)
    sample_pass.run(samples.ravel(), samples.ravel(), None)
    return samples


def compute_center_and_scale(
    rule: WindowRule, samples: Floats, axes: Ints
) -> tuple[Floats, Floats]:
    """Return the center and scale of the float64 `samples`, which may be overwritten."""
    if (sample_pass := _get_block_pass(rule, samples, axes, FLOAT64)) is None:
        return rule.compute_center_and_scale(rule.compute_statistics(samples, axes))
    statistics = sample_pass.compute_statistics(samples.ravel()).reshape(
        -1, *samples.shape[: axes[0]], *[1] * len(axes)
    )
    return rule.compute_center_and_scale(SampleStatistics(*statistics))


class SamplePass:
    """A compiled pass over contiguous samples, in float32 or float64."""

    in_place = True

    @staticmethod
    def try_create(
        form: Form, operands: Operands, source: DType, target: DType
    ) -> SamplePass | None:
        """Return the pass for a `form` on the last axes, or None if it is unsupported."""
        if not isinstance(form, SampleForm) or form.rule is None:
            return None
        is_plain = (
            operands.mask is None and operands.order is None and operands.passthrough_mask is None
        )
        if not (is_plain and _is_dense(operands.source) and _is_dense(operands.target)):
            return None
        if source != target or source not in (FLOAT32, FLOAT64):
            return None
        size = math.prod(operands.source.shape[axis] for axis in form.axes)
        kernel, shape = _get_rule_kernel(form.rule, source), (operands.source.size // size, size)
        return SamplePass(kernel, form.rule, shape, source, form.clip) if kernel else None

    def __init__(
        self, kernel: compiler.Kernel, rule: Rule, shape: Ints, source: DType, clip: Bounds
    ) -> None:
        count, size = shape
        if isinstance(rule, NormRule):
            center = "none"
            scale = rule.norm
            constants = (rule.epsilon, rule.get_tiny_threshold(source))
        else:
            center, scale, constants = rule.center, rule.scale, (math.sqrt(rule.epsilon), 0.0)
        codes = np.array([size, CENTERS.index(center), (SCALES + NORMS).index(scale)], np.int64)
        self._kernel, self._sample_count = kernel, count
        self._arguments = _plan_pairwise_sum(size), codes, np.array([*constants, *clip], np.float64)
        self.nbytes = self._arguments[0].nbytes

    def run(self, source: Array, target: Array, mask: Array | None) -> None:
        self._run_kernel(source, target, _NO_STATISTICS)

    def compute_statistics(self, source: Array) -> Floats:
        """Return the first four fields of `SampleStatistics`, in the shape (4, samples)."""
        statistics = np.empty((4, self._sample_count))
        self._run_kernel(source, np.empty(0, source.dtype), statistics)
        return statistics

    def _run_kernel(self, source: Array, target: Array, statistics: Floats) -> None:
        if source.size >= 2 * threads.ELEMENTS_PER_THREAD:
            run_range = partial(self._kernel, source, target, statistics, *self._arguments)
            has_infinity = any(threads.run_in_parallel(run_range, self._sample_count, source.size))
        else:
            has_infinity = self._kernel(
                source, target, statistics, *self._arguments, 0, self._sample_count
            )
        if has_infinity:
            raise InvalidData(INFINITE_SAMPLE_MESSAGE)


def _get_rule_kernel(rule: Rule, dtype: DType) -> compiler.Kernel | None:
    # NumPy's vectorized sort is faster than a sort in the kernel would be.
    return (
        None
        if isinstance(rule, WindowRule) and rule.needs_sort
        else compiler.get_sample_kernel(dtype)
    )


def _get_block_pass(rule: Rule, samples: Floats, axes: Ints, source: DType) -> SamplePass | None:
    """Return the pass for dense float64 `samples` whose `axes` are the last ones, or None."""
    if is_traced(samples) or not samples.flags.c_contiguous or not axes:
        return None
    if axes != tuple(range(samples.ndim - len(axes), samples.ndim)):
        return None
    kernel, size = _get_rule_kernel(rule, FLOAT64), math.prod(samples.shape[axes[0] :])
    shape = samples.size // size, size
    return _get_cached_pass(kernel, rule, shape, source, UNBOUNDED) if kernel else None


# Nearly all blocks of a call have the same shape.
_get_cached_pass = lru_cache(maxsize=64)(SamplePass)


def _is_dense(layout: Layout) -> bool:
    """Return whether `layout` is contiguous in row-major order."""
    pairs = zip(layout.shape, layout.steps, layout.row_major_strides, strict=True)
    return not layout.start and all(step == dense for n, step, dense in pairs if n > 1)


@lru_cache(maxsize=64)
def _plan_pairwise_sum(size: int) -> Array:
    """Return the leaves of NumPy's pairwise sum: rows of a length and a count of sums to merge."""
    if size <= _PAIRWISE_LEAF_SIZE:
        return np.array([[size, 0]], np.uint8)
    half = size // 16 * 8
    leaves = np.concatenate([_plan_pairwise_sum(half), _plan_pairwise_sum(size - half)])
    leaves[-1, 1] += 1
    return leaves
