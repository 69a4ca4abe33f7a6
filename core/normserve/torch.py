"""A normalizer as a layer of a PyTorch model. It needs the extra `torch`."""

# `inspect.signature` would otherwise evaluate the names that only a type checker imports.
from __future__ import annotations

from typing import TYPE_CHECKING

from normserve.normalizer import Normalizer
from normserve.utils.imports import guard_optional_import

if TYPE_CHECKING:
    import torch

    from normserve.interop.torch.modules import NormalizerModule

__all__ = ["to_module"]


def to_module(normalizer: Normalizer, *, dtype: torch.dtype | None = None) -> NormalizerModule:
    """Return an `nn.Module` whose `forward` applies `normalizer`, and whose `revert` reverts it.

    `dtype` is the floating-point output dtype of `forward`, regardless of the input's.
    """
    with guard_optional_import("torch", "A torch module"):
        from normserve.interop.torch.modules import create_module
    return create_module(normalizer, dtype)
