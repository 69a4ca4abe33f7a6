"""A worker's runtime: admission control, metrics, logs, threads and child processes."""
