"""Intrinsics for raw memory that numba lacks."""

from typing import Any

from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from normserve.engine.kernels.vector_emitter import VectorEmitter

# Elements in a stack buffer.
STACK_BUFFER_SIZE = 2048

jit_inline = njit(
    error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


@intrinsic
def get_pointer(_: Any, array: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), codegen


@intrinsic
def offset_pointer(_: Any, pointer: Any, index: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.intp), codegen


@intrinsic
def allocate_on_stack(_: Any, like: Any) -> Any:
    """Allocate `STACK_BUFFER_SIZE` elements of the type of `like`, or of its pointee."""
    element = like.dtype if isinstance(like, types.CPointer) else like

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        buffer = cgutils.alloca_once(
            builder, context.get_data_type(element), size=STACK_BUFFER_SIZE
        )
        buffer.align = 64
        return buffer

    return types.CPointer(element)(like), codegen


@intrinsic
def load_unaligned(_: Any, pointer: Any, index: Any) -> Any:
    """Load `pointer[index]` unaligned, since a tensor in a request may start at any byte."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(args[0], [args[1]]), align=1)

    return pointer.dtype(pointer, types.intp), codegen


@intrinsic
def load_word(_: Any, pointer: Any) -> Any:
    """Load the eight bytes at the unaligned `pointer` as a uint64."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = context.get_value_type(types.CPointer(types.uint64))
        return builder.load(builder.bitcast(args[0], word), align=1)

    return types.uint64(pointer), codegen


@intrinsic
def select(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false`. Unlike a branch, it always vectorizes."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(*args)

    return if_true(types.boolean, if_true, if_true), codegen


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        VectorEmitter(builder, 1).prefetch(args[0])

    return types.void(pointer), codegen
