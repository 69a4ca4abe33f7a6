"""Side-by-side speed and memory measurements. Run them with `make bench`."""

import os

# Otherwise Polars' thread pool would use both cores, even in a benchmark pinned to one.
os.environ.setdefault("POLARS_MAX_THREADS", "1")
