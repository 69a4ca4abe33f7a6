"""Time-limited background load, and test sizes for quick and soak runs."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

SOAK = bool(os.environ.get("NORMSERVE_SOAK"))


def scale_for_soak(quick, soak):
    return soak if SOAK else quick


@contextmanager
def run_under_load(*steps):
    """Repeat each of `steps` on a separate thread, and yield the growing list of their results."""
    results, stop, deadline = [], threading.Event(), time.monotonic() + 280

    def repeat(step):
        while not stop.is_set() and time.monotonic() < deadline:
            results.append(step())

    with ThreadPoolExecutor(len(steps)) as pool:
        futures = [pool.submit(repeat, step) for step in steps]
        try:
            yield results
        finally:
            stop.set()
            for future in futures:
                future.result()
