"""`python -m benchmarks [GROUP ...]` runs the named benchmark groups, or all by default."""

import sys

from benchmarks import (
    bodies,
    containers,
    drift,
    grouped_statistics,
    in_process,
    kernels,
    latency,
    over_http,
    protocol,
    quantiles_and_csv,
    recipes,
    samples,
    scaling,
    shortcuts,
    stalls,
    startup,
    store,
    streams,
    watching,
)
from benchmarks.measure import print_table
from benchmarks.seasons import rates

GROUPS = {
    "bodies": bodies.run,
    "containers": containers.run,
    "recipes": recipes.run,
    "groups": grouped_statistics.run,
    "in_process": in_process.run,
    "http": over_http.run,
    "latency": latency.run,
    "protocol": protocol.run,
    "shortcuts": shortcuts.run,
    "samples": samples.run,
    "kernels": kernels.run,
    "stalls": stalls.run,
    "store": store.run,
    "drift": drift.run,
    "watching": watching.run,
    "seasons": rates.run,
    "scaling": scaling.run,
    "any_size": quantiles_and_csv.run,
    "streams": streams.run,
    "startup": startup.run,
}

if __name__ == "__main__":
    selected_groups = sys.argv[1:] or list(GROUPS)
    if not set(selected_groups) <= GROUPS.keys():
        sys.exit(f"Choose from: {', '.join(GROUPS)}")
    for name in selected_groups:
        print(f"\n## {name}\n")
        print_table(GROUPS[name]())
