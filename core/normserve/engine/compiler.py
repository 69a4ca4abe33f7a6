"""Compile numba kernels lazily and cache them on disk.

The getters return None if the NumPy backend must be used.
"""

import hashlib
import logging
import os
import random
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

from normserve.data.dtypes import FLOAT32, FLOAT64, UINT8, DType
from normserve.engine import cpu

type Kernel = Callable[..., Any]

logger = logging.getLogger(__name__)


def is_enabled() -> bool:
    """Return whether kernels are in use: numba works, and `NORMSERVE_KERNELS` is not `numpy`."""
    return os.environ.get("NORMSERVE_KERNELS") != "numpy" and not _failures and _has_numba()


def get_affine_kernel(work_dtype: DType) -> Kernel | None:
    """Return the kernel for all dtypes and layouts that are computed in `work_dtype`."""
    arguments = (
        f"input, uint8[::1], input, {work_dtype}[:, ::1], int64[::1], int64[::1], {work_dtype}[::1]"
    )
    return _get_kernel("affine.run_affine", UINT8, f"{arguments}, intp, intp")


def get_accumulate_kernel(source: DType) -> Kernel | None:
    return _get_kernel(
        "moments.accumulate_moments", source, "input, float64[:, :, ::1], intp, intp"
    )


def get_accumulate_uint8_kernel() -> Kernel | None:
    return _get_kernel("moments.accumulate_uint8", UINT8, "input, int64[:, :, ::1], intp, intp")


def get_step_kernel(work_dtype: DType) -> Kernel | None:
    return _get_kernel("steps.run_step", work_dtype, "{0}[:, ::1], intp, {0}[::1]")


def get_nan_swap_kernel(work_dtype: DType) -> Kernel | None:
    return _get_kernel("steps.swap_nan", work_dtype, "{0}[::1], uint8[::1], boolean")


def get_logarithm_kernel(work_dtype: DType) -> Kernel | None:
    return _get_kernel("logarithms.run_{0}", work_dtype, "{0}[::1], boolean")


def get_rank_kernel() -> Kernel | None:
    return _get_kernel(
        "ranks.compute_ranks", FLOAT64, "input, int64[::1], float64[:, ::1], float64[::1]"
    )


def get_snap_kernel() -> Kernel | None:
    tables = ", float64[:, ::1]" * 3
    return _get_kernel("ranks.snap_to_targets", FLOAT64, f"input, int64[::1]{tables}, float64[::1]")


def get_sample_kernel(dtype: DType) -> Kernel | None:
    arguments = "input, {0}[::1], float64[:, ::1], uint8[:, ::1], int64[::1], float64[::1]"
    return _get_kernel("samples.normalize_samples", dtype, f"{arguments}, intp, intp")


def get_parse_kernel() -> Kernel | None:
    """Return the kernel that parses plain numbers. Its fallback is the general CSV reader."""
    arguments = "input, float64[:, ::1], float64[::1], intp, intp"
    return _get_kernel("number_parser.parse_numbers", UINT8, arguments)


def get_fingerprint_kernel() -> Kernel | None:
    arguments = "input, int64[::1], int64[::1], uint64, uint64[:, ::1]"
    return _get_kernel("grouped.compute_fingerprints", UINT8, arguments)


def get_group_lookup_kernel() -> Kernel | None:
    arguments = "uint64[::1], uint64[::1], uint64, int32[::1], uint64[:, ::1], intp, int64[::1]"
    return _get_kernel("grouped.look_up_rows", UINT8, arguments)


def get_group_moments_kernel() -> Kernel | None:
    arguments = "float64[:, :, ::1], int64[::1], float64[:, :, ::1]"
    return _get_kernel("grouped.accumulate_group_moments", FLOAT64, arguments)


def get_group_affine_kernel(dtype: DType) -> Kernel | None:
    tables = ", Array(float64, 1, 'C', readonly=True)" * 4
    arguments = "input, {0}[::1], int64[::1], int64[:, ::1], int64[::1]"
    return _get_kernel("grouped.run_group_affine", dtype, arguments + tables)


def warm_up_kernels() -> None:
    """Compile or load every kernel now, so that no later call waits for one."""
    getters: list[Callable[[], object]] = [
        get_accumulate_uint8_kernel,
        get_rank_kernel,
        get_snap_kernel,
        get_parse_kernel,
        get_fingerprint_kernel,
        get_group_lookup_kernel,
        get_group_moments_kernel,
    ]
    dtype_getters = [
        get_affine_kernel,
        get_accumulate_kernel,
        get_group_affine_kernel,
        get_sample_kernel,
        get_step_kernel,
        get_nan_swap_kernel,
        get_logarithm_kernel,
    ]
    for dtype in (FLOAT32, FLOAT64):
        getters += [partial(getter, dtype) for getter in dtype_getters]
    # With a random order, workers that start together find most kernels in the disk cache.
    random.Random(os.getpid()).shuffle(getters)
    for getter in getters:
        getter()


@cache
def _has_numba() -> bool:
    try:
        return not import_module("numba").config.DISABLE_JIT
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "numba"):
            _disable_kernels(error)
        return False


def _get_kernel(name: str, source: DType, arguments: str) -> Kernel | None:
    """Return the kernel `name` (`module.function`), or None if the NumPy backend must be used.

    In `arguments`, `input` is a placeholder for a flat, unaligned array of dtype `source`, and
    `{0}` for that dtype's name. It is substituted only once, because formatting a dtype takes
    microseconds.
    """
    if is_enabled():
        try:
            return _compile_kernel(name, source, arguments)
        except Exception as error:  # We use numba's internals, which any release may change.
            _disable_kernels(error)
    return None


def _disable_kernels(error: Exception) -> None:
    """Warn about `error`, and switch to the NumPy backend. Raises if warnings are errors."""
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    message = f"numba cannot compile the kernels, so slower NumPy code runs instead. {cause}"
    if not _failures:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    _failures.append(cause)


@cache
def _compile_kernel(name: str, source: DType, arguments: str) -> Kernel:
    import numba
    from numba.core.sigutils import normalize_signature

    module_name, _, function_name = name.format(source).partition(".")
    function = getattr(import_module(f"normserve.engine.kernels.{module_name}"), function_name)
    input_type = numba.types.Array(numba.from_dtype(source), 1, "C", readonly=True, aligned=False)
    argument_types, _ = normalize_signature(
        f"({arguments.format(source).replace('input', 'none')})"
    )
    signature = tuple(
        input_type if argument_type is numba.types.none else argument_type
        for argument_type in argument_types
    )
    # numba numbers a function's cache files sequentially, so two processes can assign the same
    # number to different signatures. A unique name per signature and CPU avoids that race.
    cache_key = repr((signature, cpu.get_cpu_identity(), _hash_kernel_sources()))
    tag = hashlib.sha256(cache_key.encode()).hexdigest()[:12]
    tagged_function = FunctionType(function.__code__, function.__globals__)
    tagged_function.__qualname__ = f"{function.__name__}_{tag}"
    try:
        dispatcher = _create_dispatcher(tagged_function, signature, is_cached=True)
    except Exception:
        # No cache directory is writable, or the disk is full. A compilation error is raised again.
        dispatcher = _create_dispatcher(tagged_function, signature, is_cached=False)
    _dispatchers.append(dispatcher)
    # Plans already know their types, so they bypass the dispatcher's slow type resolution.
    kernel: Kernel = dispatcher.get_overload(signature)
    return kernel


def _create_dispatcher(function: Kernel, signature: tuple[Any, ...], *, is_cached: bool) -> Any:
    """Compile `function` for `signature`. If `is_cached`, try the disk cache first."""
    import numba

    from normserve.engine.kernels.disk_cache import ChecksummedCache

    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)
    if is_cached:
        dispatcher._cache = ChecksummedCache(function, on_miss=_log_cache_miss)
    else:
        _log_cache_miss()
    dispatcher.compile(signature)
    return dispatcher


@cache
def _log_cache_miss() -> None:
    logger.info("Compiling kernels that are not in the kernel cache. This can take half a minute.")


@cache
def _hash_kernel_sources() -> str:
    """Hash the kernels' sources, since numba's cache only detects edits to the defining file."""
    engine_directory = Path(__file__).parent
    constant_files = ["reference.py", "sample_statistics.py", "../data/dtypes.py"]
    paths = [
        *sorted(engine_directory.glob("kernels/*.py")),
        *(engine_directory / name for name in constant_files),
    ]
    sources = b"".join(path.read_bytes() for path in paths if path.exists())
    return hashlib.sha256(sources).hexdigest()


# A kernel's machine code lives as long as its dispatcher.
_dispatchers: list[object] = []
_failures: list[str] = []
