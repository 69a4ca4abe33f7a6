"""Splits a large kernel call among threads. numba's parallel loops are not safe in servers."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import pairwise

# Smaller work finishes faster than another thread wakes up.
ELEMENTS_PER_THREAD = 2**20
# The kernels are bound by memory bandwidth, which a few cores saturate.
_DEFAULT_MAX_THREADS = 4


def run_in_parallel[Result](
    run_range: Callable[[int, int], Result], step_count: int, element_count: int
) -> list[Result]:
    """Call `run_range(first, last)` on a partition of `range(step_count)`. Return the results."""
    part_count = max(1, min(_get_thread_count(), step_count, element_count // ELEMENTS_PER_THREAD))
    boundaries = [step_count * part // part_count for part in range(part_count + 1)]
    futures: list[Future[Result]] = []
    results = []
    try:
        for first, last in pairwise(boundaries[1:]):
            try:
                futures.append(_get_pool(os.getpid()).submit(run_range, first, last))
            except RuntimeError:  # The interpreter is shutting down, and starts no more threads.
                results.append(run_range(first, last))
        results.append(run_range(boundaries[0], boundaries[1]))
    finally:
        results += [future.result() for future in futures]
    return results


def _get_thread_count() -> int:
    configured = os.environ.get("NORMSERVE_THREADS", "")
    if configured.isdecimal():
        return int(configured)
    return min(os.process_cpu_count() or 1, _DEFAULT_MAX_THREADS)


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool of `process_id`. Threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="normserve")
