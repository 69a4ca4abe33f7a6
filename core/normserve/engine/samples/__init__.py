"""Per-sample passes: the compiled one, and the revert with a context window."""
