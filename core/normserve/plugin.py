"""The base classes and helpers for custom kinds.

Provisional: unlike the rest of the public API, these may change between minor releases.
"""

from normserve.data.parameters import parameter
from normserve.engine.form import AffineForm, FunctionForm
from normserve.engine.traceable_ops import refuse
from normserve.kinds.per_feature import PerFeatureKind
from normserve.spec.options import OneOf, count, flag, number, option
from normserve.stats.expectation import Expectation
from normserve.stats.summary import FeatureSummary

__all__ = [
    "AffineForm",
    "Expectation",
    "FeatureSummary",
    "FunctionForm",
    "OneOf",
    "PerFeatureKind",
    "count",
    "flag",
    "number",
    "option",
    "parameter",
    "refuse",
]
