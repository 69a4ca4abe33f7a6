"""Runs an affine form in one compiled pass, which reads, computes and writes each element."""

from functools import partial

import numpy as np

from normserve.data.blocks import create_integer_nan_error
from normserve.data.dtypes import FLOAT16, FLOAT32, FLOAT64, UINT8, Array, DType
from normserve.engine import compiler, cpu, threads
from normserve.engine.form import UNBOUNDED, AffineForm, Form
from normserve.engine.kernels.kernel_config import (
    PASSTHROUGH,
    REAL_DTYPES,
    AccessPattern,
    KernelConfig,
    find_specialized_loop,
)
from normserve.engine.loops import Axis, plan_loop_nest
from normserve.engine.operands import Operands

_NO_MASK, _NO_MOVES = np.empty(0, np.uint8), np.empty(0, np.int64)
_CACHE_LINE = 64


class FusedPass:
    """A pass that is one call of the affine kernel, or one for each thread."""

    @staticmethod
    def of(form: Form, operands: Operands, source: DType, target: DType) -> FusedPass | None:
        """Return the pass for a prepared form, or None if the kernel cannot serve the call."""
        work = form.table.dtype
        kernel = compiler.get_affine_kernel(work) if isinstance(form, AffineForm) else None
        if kernel is None or not _can_fuse(operands, source, work, target):
            return None
        return FusedPass(kernel, form, operands, source, target)

    def __init__(
        self, kernel: compiler.Kernel, form: Form, operands: Operands, source: DType, target: DType
    ) -> None:
        mask_size = operands.mask_dtype.itemsize if operands.mask_dtype is not None else 0
        sizes = source.itemsize, target.itemsize, mask_size
        loop = plan_loop_nest(operands, form.feature_shape, sizes)
        rows, moves = list(form.table.reshape(4, -1)[:, loop.features]), _NO_MOVES
        if operands.passthrough_mask is not None:
            rows.append(_by_column(operands.passthrough_mask, operands, form)[loop.features])
        if operands.order is not None:
            step = operands.source.steps[operands.column_axis] * source.itemsize
            distances = (operands.order - np.arange(len(operands.order))).astype(np.int64) * step
            moves = _by_column(distances, operands, form)[loop.features]
        table = _aligned(rows, form.table.dtype)
        variant = _variant(form, operands, loop.line, source, target)._replace(
            mask_itemsize=mask_size
        )
        self.work, self.loop_number = table.dtype, find_specialized_loop(variant, table.dtype)
        program = np.array([self.loop_number, *variant, *loop.nest], np.int64)
        bounds = np.array([*form.input_clip, *form.clip], table.dtype)

        self._kernel, self._arguments = kernel, (table, moves, program, bounds)
        self._lines, self._size, self._dtype = loop.line_count, operands.source.size, target
        self._is_large = self._size >= 2 * threads.ELEMENTS_PER_THREAD
        self.nbytes = table.nbytes + moves.nbytes
        self.in_place = operands.source == operands.target and operands.order is None

    def run(self, source: Array, target: Array, mask: Array | None) -> None:
        source, target = source.view(UINT8), target.view(UINT8)
        mask = _NO_MASK if mask is None else mask.view(UINT8)
        table, moves, program, bounds = self._arguments
        if self._is_large:
            work = partial(self._kernel, source, target, mask, *self._arguments)
            has_nan = any(threads.run_in_parallel(work, self._lines, self._size))
        else:
            has_nan = self._kernel(
                source, target, mask, table, moves, program, bounds, 0, self._lines
            )
        if has_nan:
            raise create_integer_nan_error(self._dtype)


def _can_fuse(operands: Operands, source: DType, work: DType, target: DType) -> bool:
    if FLOAT16 in (source.newbyteorder("="), target) and not cpu.has_float16():
        return False
    if operands.mask is not None and operands.mask_dtype is not None:
        would_move = operands.order is not None and operands.mask.steps[operands.column_axis]
        if would_move or not operands.mask_dtype.isnative:
            return False
    # Kept columns go through the working precision, and an integer would need its digits checked.
    is_exact = source.kind not in "iu" and source.itemsize <= work.itemsize
    return operands.passthrough_mask is None or (is_exact and target in (FLOAT32, FLOAT64))


def _variant(
    form: Form, operands: Operands, line: Axis, source: DType, target: DType
) -> KernelConfig:
    bits = form.table.reshape(PASSTHROUGH, -1).view(f"u{form.table.itemsize}")
    varies = (bits != bits[:, :1]).any(axis=1) & bool(line.table)
    _, scale, gain, shift = form.table
    if operands.order is not None:
        reads = AccessPattern.REORDERED
    elif line.source == 3 and source.itemsize == 1:
        reads = AccessPattern.EVERY_THIRD
    else:
        reads = _access(line.source)
    return KernelConfig(
        source=REAL_DTYPES.index(source.newbyteorder("=")),
        target=REAL_DTYPES.index(target),
        varying_rows=sum(1 << row for row in range(PASSTHROUGH) if varies[row]),
        divides=bool(np.any(scale != 1)),
        # A shift of 0.0, unlike one of -0.0, changes the sign of a zero.
        gains=bool(np.any((gain != 1) | (shift != 0) | ~np.signbit(shift))),
        clips=form.clip != UNBOUNDED,
        source_access=reads,
        target_access=_access(line.target),
        is_byte_swapped=not source.isnative,
        clips_input=form.input_clip != UNBOUNDED,
        has_passthrough=operands.passthrough_mask is not None,
        mask_access=AccessPattern.BROADCAST
        if operands.mask and not line.mask
        else _access(line.mask or 1),
    )


def _access(step: int) -> AccessPattern:
    return AccessPattern.DENSE if step == 1 else AccessPattern.STRIDED


def _by_column(values: Array, operands: Operands, form: Form) -> Array:
    """Return a value for each feature, from one for each column."""
    later_axes = len(form.feature_shape) - 1 - operands.column_axis
    return np.broadcast_to(values.reshape(-1, *[1] * later_axes), form.feature_shape).ravel()


def _aligned(rows: list[Array], dtype: DType) -> Array:
    """Stack the rows, each at the start of a cache line, so that no load straddles two."""
    row_bytes = -(-len(rows[0]) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
    memory = np.zeros(len(rows) * row_bytes + _CACHE_LINE, np.uint8)
    shape = len(rows), row_bytes // dtype.itemsize
    table: Array = np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)
    table[:, : len(rows[0])] = rows
    return table
