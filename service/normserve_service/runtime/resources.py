"""Operating system resources of a process: the C allocator and the file descriptor limit."""

import ctypes
import errno
import os
import platform
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_allocator() -> None:
    """Make glibc retain freed memory, as it otherwise does only after freeing a very large block.

    Until then it may return each image-sized buffer to the system and fault it in again for the
    next request, which halves the throughput.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


if sys.platform != "win32":
    import resource

# Not available to connections: reserved for the store, imports and other files.
_SPARE_DESCRIPTORS = 128
_TARGET_DESCRIPTOR_LIMIT = 2**16


def raise_descriptor_limit() -> None:
    """Raise the soft limit, often only 1,024, as far as the hard one allows."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        target_limit = min(_TARGET_DESCRIPTOR_LIMIT, _to_finite_limit(hard))
        with suppress(OSError, ValueError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (max(_to_finite_limit(soft), target_limit), hard)
            )


def get_max_connections() -> int:
    """Return how many connections a worker can accept while keeping its spare descriptors."""
    if sys.platform == "win32":
        return sys.maxsize
    limit = _to_finite_limit(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    return limit - min(_SPARE_DESCRIPTORS, limit // 2)


def is_out_of_descriptors(error: Exception) -> bool:
    # The ImportError of an extension module has the system's message, but no errno.
    return isinstance(error, OSError | ImportError) and os.strerror(errno.EMFILE) in str(error)


def _to_finite_limit(limit: int) -> int:
    return limit if limit >= 0 else sys.maxsize
