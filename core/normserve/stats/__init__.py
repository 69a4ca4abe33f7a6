"""Mergeable summaries, so that in-memory, streamed and distributed fits share one code path."""
