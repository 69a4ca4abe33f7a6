"""Per-group statistics: group lookup, and steps with per-group parameters."""
