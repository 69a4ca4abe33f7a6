"""Normalizers as PyTorch modules, which `normserve.torch` offers."""
