"""Tensor normalizers as small, checksummed values: fit once, and get the same numbers anywhere.

>>> import normserve
>>> normalizer = normserve.fit([[1.0, 10.0], [3.0, 30.0]], kind="standardize")
>>> normalizer.apply([[3.0, 10.0]]).tolist()
[[1.0, -1.0]]
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from normserve import errors
from normserve.data.tensor import Tensor
from normserve.errors import NormserveError
from normserve.fitting import fit, from_summary, summarize
from normserve.formats import dumps, load, loads, save
from normserve.interop.native import SERIALIZER
from normserve.io.codecs.tensor_files import dumps_tensor, load_tensor, loads_tensor, save_tensor
from normserve.kinds.registry import from_spec, preset, register_kind
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.serializer import Serializer, Strategy
from normserve.serializer.native import dumps_summary, loads_summary
from normserve.serializer.pickles import _unpickle as _unpickle
from normserve.stats.summary import Summary
from normserve.utils.version import __version__ as __version__

__all__ = [
    "SERIALIZER",
    "Limits",
    "Normalizer",
    "NormserveError",
    "Serializer",
    "Strategy",
    "Summary",
    "Tensor",
    "dumps",
    "dumps_summary",
    "dumps_tensor",
    "errors",
    "fit",
    "from_sklearn",
    "from_spec",
    "from_summary",
    "load",
    "load_tensor",
    "loads",
    "loads_summary",
    "loads_tensor",
    "preset",
    "register_kind",
    "save",
    "save_tensor",
    "summarize",
]

if _TYPE_CHECKING:
    from normserve.interop.sklearn.importer import from_sklearn
else:

    def __getattr__(name: str) -> object:
        """Import `from_sklearn` on first use."""
        if name != "from_sklearn":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from normserve.interop.sklearn.importer import from_sklearn

        return from_sklearn

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
