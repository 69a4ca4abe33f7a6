"""Per-group statistics: a wrapper that gives a fitted kind or recipe parameters per group."""
