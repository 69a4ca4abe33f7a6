"""The kinds of normalizer. A new one is a file here and an entry below."""

from normserve.kinds.affine import Affine
from normserve.kinds.clip import Clip
from normserve.kinds.fill import Fill
from normserve.kinds.functions import Asinh, Log, Log1p, Logit, Sqrt, Symlog
from normserve.kinds.groups.grouped import get_grouped_kind
from normserve.kinds.identity import Identity
from normserve.kinds.image import Image
from normserve.kinds.maxabs import MaxAbs
from normserve.kinds.minmax import MinMax
from normserve.kinds.multi import Multi
from normserve.kinds.power import Power
from normserve.kinds.quantile import Quantile
from normserve.kinds.recipes import Chain, PerColumn
from normserve.kinds.registry import KINDS, WRAPPERS
from normserve.kinds.robust import Robust
from normserve.kinds.samplewise import PerSample, Unit
from normserve.kinds.standardize import Standardize

_BUILT_IN = (
    Standardize,
    MinMax,
    MaxAbs,
    Robust,
    Quantile,
    Power,
    Unit,
    PerSample,
    Affine,
    Image,
    Identity,
    Multi,
    Fill,
    Clip,
    Log,
    Log1p,
    Sqrt,
    Asinh,
    Logit,
    Symlog,
    Chain,
    PerColumn,
)
KINDS.update({kind.kind: kind for kind in _BUILT_IN})
WRAPPERS["groups"] = get_grouped_kind

__all__ = [
    "KINDS",
    "Affine",
    "Asinh",
    "Chain",
    "Clip",
    "Fill",
    "Identity",
    "Image",
    "Log",
    "Log1p",
    "Logit",
    "MaxAbs",
    "MinMax",
    "Multi",
    "PerColumn",
    "PerSample",
    "Power",
    "Quantile",
    "Robust",
    "Sqrt",
    "Standardize",
    "Symlog",
    "Unit",
]
