"""Emits vector code for the affine formula along one line of elements.

One implementation serves every `KernelConfig`. For fields that are Python integers, only the
selected steps are emitted. For run-time values, all steps are emitted behind branches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from normserve.data.dtypes import FLOAT16, DType
from normserve.engine import cpu
from normserve.engine.kernels.casts import FLOAT_TYPES, from_bits, get_int_type, to_bits
from normserve.engine.kernels.kernel_config import (
    CENTER,
    GAIN,
    PASSTHROUGH,
    REAL_DTYPES,
    SCALE,
    SHIFT,
    AccessPattern,
    KernelConfig,
)
from normserve.engine.kernels.vector_emitter import INDEX_TYPE, LANE_TYPE, Value, VectorEmitter

# Stores that miss the cache stall the following loads of parameters.
_PREFETCH_BYTES = 2048


class StridedPointer(NamedTuple):
    """An operand of a line: the address of its first element, and its stride in bytes."""

    start: Value
    step: Value


class LineOperands(NamedTuple):
    """The run-time values that the code for one line needs."""

    length: Value
    source: StridedPointer
    target: StridedPointer
    mask: StridedPointer
    # The line's start in each table row and in the column offsets, and its stride there.
    table_rows: Sequence[Value]
    column_offsets: Value
    table_step: Value
    # The clip bounds of the input, then those of the result.
    bounds: Sequence[Value]
    # The address of a flag that is set if an integer result was NaN.
    nan_flag: Value


def emit_line(
    builder: Value, line: LineOperands, config: KernelConfig, work_dtype: DType, widths: list[int]
) -> None:
    """Emit a loop for each of `widths`. Each processes the remainder of the previous one."""
    cursor = cgutils.alloca_once_value(builder, INDEX_TYPE(0))
    # Hoisted manually, since LLVM cannot prove that no store aliases them.
    scalar_parameters = [builder.load(row) for row in line.table_rows[:PASSTHROUGH]]
    for width in widths:
        code = _LineEmitter(builder, width, line, config, work_dtype)
        splats = [code.splat(scalar) for scalar in scalar_parameters]
        bounds = [code.splat(scalar) for scalar in line.bounds]
        with code.emit_vector_loop(cursor, line.length) as index:
            code.write(index, code.transform(index, code.read(index), splats, bounds))


class _LineEmitter(VectorEmitter):
    """Emits the steps for one vector of a line, starting at the element `index`."""

    def __init__(
        self,
        builder: Value,
        width: int,
        line: LineOperands,
        config: KernelConfig,
        work_dtype: DType,
    ) -> None:
        super().__init__(builder, width)
        self._line, self._config, self._work_dtype = line, config, work_dtype
        self._float_vector = self.get_vector_type(FLOAT_TYPES[work_dtype])

    def read(self, index: Value) -> Value:
        config = self._config

        def read_itemsize(size: int, dtypes: dict[int, DType]) -> Value:
            supported_accesses = [AccessPattern.DENSE, AccessPattern.REORDERED]
            if size == 1:
                supported_accesses.append(AccessPattern.EVERY_THIRD)
            bits = self._load_bits(
                self._line.source, index, size, config.source_access, supported_accesses
            )
            if size > 1:
                bits = self.emit_if(
                    config.is_byte_swapped, partial(self.call_intrinsic, "bswap"), bits
                )
            return self._switch_on_dtype(
                config.source, dtypes, lambda dtype: from_bits(self, bits, dtype, self._work_dtype)
            )

        return self._switch_on_itemsize(config.source, read_itemsize)

    def transform(self, index: Value, x: Value, splats: list[Value], bounds: list[Value]) -> Value:
        builder, config = self.builder, self._config

        def apply_parameter(operate: Callable[[Value, Value], Value], row: int, y: Value) -> Value:
            def apply_varying() -> Value:
                return operate(
                    y,
                    self.load(
                        self.offset_pointer(self._line.table_rows[row], index), self._float_vector
                    ),
                )

            rows, bit = config.varying_rows, 1 << row
            varies = rows & bit if isinstance(rows, int) else builder.and_(rows, INDEX_TYPE(bit))
            return self.emit_switch(varies, {0: lambda: operate(y, splats[row])}, apply_varying)

        y = self.emit_if(config.clips_input, lambda x: self.clip(x, *bounds[:2]), x)
        y = apply_parameter(builder.fsub, CENTER, y)
        y = self.emit_if(config.divides, partial(apply_parameter, builder.fdiv, SCALE), y)
        y = self.emit_if(
            config.gains,
            lambda y: apply_parameter(builder.fadd, SHIFT, apply_parameter(builder.fmul, GAIN, y)),
            y,
        )
        y = self.emit_if(config.clips, lambda y: self.clip(y, *bounds[2:]), y)
        y = self.emit_if(
            config.has_passthrough,
            lambda y: builder.select(self._load_passthrough_mask(index), x, y),
            y,
        )
        return self.emit_if(config.mask_itemsize, partial(self._apply_mask, index), y)

    def write(self, index: Value, y: Value) -> None:
        builder, (start, step) = self.builder, self._line.target

        def convert(dtype: DType) -> Value:
            if dtype.kind in "iu":
                nans = builder.bitcast(builder.fcmp_unordered("uno", y, y), ir.IntType(self.width))
                with builder.if_then(builder.icmp_unsigned("!=", nans, nans.type(0)), likely=False):
                    builder.store(INDEX_TYPE(1), self._line.nan_flag)
            return to_bits(self, y, self._work_dtype, dtype)

        def store_dense(bits: Value, size: int) -> None:
            pointer = self.offset_pointer(start, index, size)
            if self.width >= 8:
                self.prefetch(self.offset_pointer(pointer, _PREFETCH_BYTES))
            self.store(bits, pointer)

        def store_strided(bits: Value) -> None:
            first = self.offset_pointer(start, index, step)
            for lane in range(self.width):
                self.store(
                    builder.extract_element(bits, LANE_TYPE(lane)),
                    self.offset_pointer(first, lane, step),
                )

        def write_itemsize(size: int, dtypes: dict[int, DType]) -> None:
            results = {number: dtype for number, dtype in dtypes.items() if dtype.kind != "b"}
            bits = self._switch_on_dtype(self._config.target, results, convert)
            self.emit_switch(
                self._config.target_access,
                {AccessPattern.DENSE: lambda: store_dense(bits, size)},
                lambda: store_strided(bits),
            )

        self._switch_on_itemsize(self._config.target, write_itemsize)

    def _load_bits(
        self,
        operand: StridedPointer,
        index: Value,
        size: int,
        access: Value,
        supported_accesses: list[AccessPattern],
    ) -> Value:
        """Load `operand` as integers. An `access` outside `supported_accesses` is strided."""
        element, line = get_int_type(size), self._line

        def get_lane_pointer(lane: int) -> Value:
            return self.offset_pointer(
                self.offset_pointer(operand.start, index, operand.step), lane, operand.step
            )

        def load_strided(get_pointer: Callable[[int], Value] = get_lane_pointer) -> Value:
            return self.gather(
                [self.load(get_pointer(lane), element) for lane in range(self.width)]
            )

        def load_reordered() -> Value:
            def load_with_offsets(column_offsets: Value, step: int) -> Value:
                return load_strided(
                    lambda lane: self.offset_pointer(
                        get_lane_pointer(lane),
                        self.builder.load(self.offset_pointer(column_offsets, lane, step)),
                    )
                )

            load_per_lane = partial(
                load_with_offsets, self.offset_pointer(line.column_offsets, index), 1
            )
            return self.emit_switch(
                line.table_step,
                {0: partial(load_with_offsets, line.column_offsets, 0)},
                load_per_lane,
            )

        def load_every_third() -> Value:
            # Two overlapping loads, so that neither reads past the last element.
            half, skip = ir.VectorType(element, 2 * self.width), self.width - 2
            first = self.offset_pointer(operand.start, index, 3)
            lanes = [3 * lane for lane in range(self.width)]
            lanes = [lane if lane < half.count else lane - skip + half.count for lane in lanes]
            return self.shuffle(
                self.load(first, half), self.load(self.offset_pointer(first, skip), half), lanes
            )

        loads = {
            AccessPattern.DENSE: lambda: self.load(
                self.offset_pointer(operand.start, index, size), self.get_vector_type(element)
            ),
            AccessPattern.EVERY_THIRD: load_every_third if self.width > 1 else load_strided,
            AccessPattern.BROADCAST: lambda: self.splat(self.load(operand.start, element)),
            AccessPattern.REORDERED: load_reordered,
        }
        return self.emit_switch(
            access, {supported: loads[supported] for supported in supported_accesses}, load_strided
        )

    def _load_passthrough_mask(self, index: Value) -> Value:
        row = self._line.table_rows[PASSTHROUGH]
        flags = self.emit_switch(
            self._line.table_step,
            {0: lambda: self.splat(self.builder.load(row))},
            lambda: self.load(self.offset_pointer(row, index), self._float_vector),
        )
        return self.builder.fcmp_ordered("!=", flags, self._float_vector(None))

    def _apply_mask(self, index: Value, y: Value) -> Value:
        def mask_itemsize(size: int) -> Value:
            supported_accesses = [AccessPattern.DENSE, AccessPattern.BROADCAST]
            bits = self._load_bits(
                self._line.mask, index, size, self._config.mask_access, supported_accesses
            )
            if size > 1:  # Shift out the sign bit, since a float zero may be negative.
                bits = self.builder.shl(bits, self.create_constant(get_int_type(size), 1))
            is_valid = self.builder.icmp_unsigned("!=", bits, bits.type(None))
            return self.builder.select(is_valid, y, self._float_vector(None))

        sizes = {size: partial(mask_itemsize, size) for size in (2, 4, 8)}
        return self.emit_switch(self._config.mask_itemsize, sizes, partial(mask_itemsize, 1))

    def _switch_on_itemsize(
        self, dtype_code: Value, emit_branch: Callable[[int, dict[int, DType]], Value]
    ) -> Value:
        """Branch on the itemsize of `dtype_code`. Dtypes of one size share loads and stores."""
        dtypes_by_size: dict[int, dict[int, DType]] = {}
        for index, dtype in enumerate(REAL_DTYPES):
            if dtype != FLOAT16 or cpu.has_float16():
                dtypes_by_size.setdefault(dtype.itemsize, {})[index] = dtype
        branches = {
            size: partial(emit_branch, size, dtypes) for size, dtypes in dtypes_by_size.items()
        }
        return self.emit_multi_switch(
            dtype_code, {tuple(dtypes_by_size[size]): branches[size] for size in dtypes_by_size}
        )

    def _switch_on_dtype(
        self, dtype_code: Value, dtypes: dict[int, DType], emit_branch: Callable[[DType], Value]
    ) -> Value:
        return self.emit_multi_switch(
            dtype_code, {(index,): partial(emit_branch, dtype) for index, dtype in dtypes.items()}
        )
