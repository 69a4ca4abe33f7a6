"""The routes below /v1, with health checks and metrics."""
