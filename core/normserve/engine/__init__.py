"""Cached plans, the compiled kernels that they run, and the NumPy reference implementations."""
