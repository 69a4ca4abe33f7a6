"""The target CPU of numba."""

from functools import cache


@cache
def get_cpu_identity() -> tuple[str, str, str]:
    """Return the target triple, the CPU name and the CPU features."""
    from numba.core.registry import cpu_target

    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def has_float16() -> bool:
    # Without the instruction LLVM calls a library function that is not linked, and segfaults.
    triple, _, features = get_cpu_identity()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(",")
