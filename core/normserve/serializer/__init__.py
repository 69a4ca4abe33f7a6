"""The NORMALIZER container and its strategies."""

from normserve.serializer import pickles, released_pickles  # noqa: F401 - They register hooks.
from normserve.serializer.container import Serializer, Strategy
from normserve.serializer.native import NativeStrategy

__all__ = ["NativeStrategy", "Serializer", "Strategy"]
