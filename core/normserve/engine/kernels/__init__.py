"""The compiled kernels. Each is bit-identical to its NumPy reference in `reference.py`.

They use raw pointers, because array indexing wraps negative indices, which prevents LLVM from
vectorizing. Nothing here checks bounds: callers pass loops built from validated layouts.
"""
