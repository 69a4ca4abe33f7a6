"""Branches, loops and vectors, on top of llvmlite's builder."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

type Value = Any
type Branch = Callable[[], Value]

INDEX_TYPE, LANE_TYPE = ir.IntType(64), ir.IntType(32)


class VectorEmitter:
    """Emits vectors of `width` elements."""

    def __init__(self, builder: Any, width: int) -> None:
        self.builder, self.width = builder, width

    def emit_switch(self, selector: Value, cases: Mapping[int, Branch], default: Branch) -> Value:
        multi_cases: dict[tuple[int, ...], Branch] = {
            (number,): branch for number, branch in cases.items()
        }
        return self.emit_multi_switch(selector, {**multi_cases, (): default})

    def emit_multi_switch(self, selector: Value, cases: Mapping[tuple[int, ...], Branch]) -> Value:
        """Emit a switch on `selector`, or only the selected branch if it is a Python integer.

        The last of `cases` is also the default.
        """
        if isinstance(selector, int):
            matching_branches = (branch for numbers, branch in cases.items() if selector in numbers)
            return next(matching_branches, list(cases.values())[-1])()
        builder = self.builder
        *blocks, exit_block = (builder.append_basic_block() for _ in range(len(cases) + 1))
        switch, results = builder.switch(selector, blocks[-1]), []
        for (numbers, branch), block in zip(cases.items(), blocks, strict=True):
            for number in numbers:
                switch.add_case(selector.type(int(number)), block)
            builder.position_at_end(block)
            results.append((branch(), builder.block))
            builder.branch(exit_block)
        builder.position_at_end(exit_block)
        if results[0][0] is None:
            return None
        phi = builder.phi(results[0][0].type)
        for result in results:
            phi.add_incoming(*result)
        return phi

    def emit_if(self, flag: Value, emit_step: Callable[[Value], Value], value: Value) -> Value:
        return self.emit_switch(flag, {0: lambda: value}, lambda: emit_step(value))

    @contextmanager
    def emit_vector_loop(self, cursor: Value, length: Value) -> Iterator[Value]:
        """Emit a loop that advances `cursor` while a complete vector remains before `length`."""
        builder = self.builder
        test, body, exit_block = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = builder.load(cursor)
        next_index = builder.add(index, INDEX_TYPE(self.width))
        builder.cbranch(builder.icmp_signed("<=", next_index, length), body, exit_block)
        builder.position_at_end(body)
        yield index
        builder.store(next_index, cursor)
        # The widths are already chosen, and LLVM's unrolling only slows down short lines.
        builder.branch(test).set_metadata("llvm.loop", _create_no_unroll_metadata(builder.module))
        builder.position_at_end(exit_block)

    def get_vector_type(self, element: Any) -> Any:
        return ir.VectorType(element, self.width)

    def create_constant(self, element: Any, number: float) -> Value:
        return self.get_vector_type(element)([number] * self.width)

    def splat(self, scalar: Value) -> Value:
        first = self.builder.insert_element(
            self.get_vector_type(scalar.type)(ir.Undefined), scalar, LANE_TYPE(0)
        )
        return self.shuffle(first, first, [0] * self.width)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(
            first, second, self.get_vector_type(LANE_TYPE)(list(lanes))
        )

    def gather(self, scalars: Sequence[Value]) -> Value:
        vector = self.get_vector_type(scalars[0].type)(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar, LANE_TYPE(lane))
        return vector

    def offset_pointer(self, pointer: Value, index: Value, step: Value = 1) -> Value:
        index, step = (
            INDEX_TYPE(operand) if isinstance(operand, int) else operand
            for operand in (index, step)
        )
        return self.builder.gep(pointer, [self.builder.mul(index, step)])

    def load(self, pointer: Value, value_type: Any) -> Value:
        """Load from `pointer` unaligned, since a tensor in a request may start at any byte."""
        return self.builder.load(self.builder.bitcast(pointer, value_type.as_pointer()), align=1)

    def store(self, value: Value, pointer: Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def prefetch(self, pointer: Value) -> None:
        """Prefetch the memory at `pointer`. Any address is safe."""
        address = self.builder.bitcast(pointer, cgutils.voidptr_t)
        function_type = ir.FunctionType(
            ir.VoidType(), [address.type, LANE_TYPE, LANE_TYPE, LANE_TYPE]
        )
        function = cgutils.get_or_insert_function(
            self.builder.module, function_type, "llvm.prefetch.p0"
        )
        read_access, locality, cache_type = LANE_TYPE(0), LANE_TYPE(3), LANE_TYPE(1)
        self.builder.call(function, [address, read_access, locality, cache_type])

    def clip(self, vector: Value, low: Value, high: Value) -> Value:
        # Comparisons, unlike min and max, preserve NaN.
        vector = self.builder.select(self.builder.fcmp_ordered("<", vector, low), low, vector)
        return self.builder.select(self.builder.fcmp_ordered(">", vector, high), high, vector)

    def call_intrinsic(self, name: str, vector: Value, result_type: Any = None) -> Value:
        """Call the LLVM intrinsic `name`. `result_type` defaults to the type of `vector`."""
        vector_types = [result_type, vector.type] if result_type else [vector.type]
        suffix = "".join(
            f".v{self.width}{vector_type.element.intrinsic_name}" for vector_type in vector_types
        )
        signature = ir.FunctionType(vector_types[0], [vector.type])
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, f"llvm.{name}{suffix}"
        )
        return self.builder.call(function, [vector])


def _create_no_unroll_metadata(module: Any) -> Value:
    hints = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", LANE_TYPE(1)]]
    # Loop metadata starts with a self-reference. Until then, a unique number prevents
    # deduplication.
    node = module.add_metadata([LANE_TYPE(len(module.metadata)), *map(module.add_metadata, hints)])
    node.operands = (node, *node.operands[1:])
    return node
