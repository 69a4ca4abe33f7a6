"""Identifies single scikit-learn estimators, and translates them to specs."""

import sys
from collections.abc import Callable, Collection
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.data.dtypes import Floats, is_constant
from normserve.data.features import describe_features
from normserve.errors import InvalidSpec
from normserve.kinds.quantile import EDGE
from normserve.kinds.registry import from_spec
from normserve.spec.options import Spec
from normserve.utils.messages import format_value, prefix_errors

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import (
        FunctionTransformer,
        MaxAbsScaler,
        MinMaxScaler,
        PowerTransformer,
        QuantileTransformer,
        RobustScaler,
        StandardScaler,
    )

# The methods that data passes through, in any of the supported classes.
_TRANSFORM_METHODS = (
    *("transform", "inverse_transform", "_transform", "_transform_col", "_iter", "_hstack"),
    *("_validate_input", "_check_input", "_check_inputs", "_yeo_johnson_transform"),
)


def resolve_class_name(estimator: object, supported_names: Collection[str]) -> str:
    """Return the class in `supported_names` whose transform `estimator` uses unchanged."""
    estimator_class = type(estimator)
    for base in estimator_class.__mro__:
        if base.__name__ in supported_names and base.__module__.startswith("sklearn."):
            for method in _TRANSFORM_METHODS:
                is_replaced = _unwrap_method(estimator_class, method) is not _unwrap_method(
                    base, method
                )
                if hasattr(base, method) and (is_replaced or method in vars(estimator)):
                    raise InvalidSpec(f"{estimator_class.__name__} overrides the method {method}.")
            return base.__name__
    if not hasattr(estimator, "fit") or isinstance(estimator, type):
        raise InvalidSpec(
            f"Expected one of {', '.join(supported_names)}, but got {format_value(estimator)}."
        )
    hint = (
        "Pass the steps before the model, as in pipeline[:-1]."
        if hasattr(estimator, "predict")
        else "A branch of a ColumnTransformer can be left out with skip=."
    )
    raise InvalidSpec(
        f"The {estimator_class.__name__} cannot be imported: it is not one of "
        f"{', '.join(supported_names)}. {hint}"
    )


def check_fitted(estimator: object, attribute: str) -> None:
    if not hasattr(estimator, attribute):
        raise InvalidSpec(f"The {type(estimator).__name__} is not fitted.")


def _unwrap_method(estimator_class: type, method: str) -> Any:
    """Return the function behind `method`, since scikit-learn wraps it again in each subclass."""
    function: Any = next(
        (vars(base)[method] for base in estimator_class.__mro__ if method in vars(base)), None
    )
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


# By kind: the module, the function and its inverse.
_FUNCTIONS = {
    "log": ("numpy", "log", "exp"),
    "log1p": ("numpy", "log1p", "expm1"),
    "sqrt": ("numpy", "sqrt", "square"),
    "asinh": ("numpy", "arcsinh", "sinh"),
    "logit": ("scipy.special", "logit", "expit"),
}


def translate_function(transformer: FunctionTransformer, *, needs_inverse: bool) -> list[Spec]:
    """Return the step that computes a FunctionTransformer, or no step if it has no `func`."""
    for name in ("kw_args", "inv_kw_args"):
        if value := getattr(transformer, name):
            raise InvalidSpec(
                f"The FunctionTransformer's {name} cannot be imported: {format_value(value)}."
            )
    kind, inverse = _identify_function(transformer.func)
    value = transformer.inverse_func
    if value is not inverse and (value is not None or needs_inverse):
        raise InvalidSpec(
            f"The FunctionTransformer's inverse_func is {_format_function_name(value)}, but a "
            f"revert would undo {_format_function_name(transformer.func)} with "
            f"{_format_function_name(inverse)}."
        )
    if value is np.square:
        return [{"kind": kind, "square_negatives": True}]
    return [{"kind": kind}] if kind else []


def get_fill_values(imputer: SimpleImputer) -> Floats:
    """Return the fill value of each feature of `imputer`, and NaN for those that it drops."""
    check_fitted(imputer, "statistics_")
    marker = imputer.missing_values
    is_pandas_na = type(marker).__name__ == "NAType"
    if not is_pandas_na and not (isinstance(marker, Real) and marker != marker):
        raise InvalidSpec(
            f"The SimpleImputer's missing_values is {format_value(marker)}, but only NaN can be "
            "filled."
        )
    statistics = imputer.statistics_
    columns = tuple(getattr(imputer, "feature_names_in_", ())) or None
    if (
        is_text := np.array([not isinstance(value, Real | np.bool_) for value in statistics])
    ).any():
        raise InvalidSpec(
            f"The SimpleImputer fills {describe_features(is_text, columns)} with a non-numeric "
            "value. Exclude its branch with skip=."
        )
    if imputer.add_indicator and len(indicator_features := imputer.indicator_.features_):
        missing_mask = np.isin(range(len(statistics)), indicator_features)
        raise InvalidSpec(
            "The SimpleImputer's add_indicator adds a column for "
            f"{describe_features(missing_mask, columns)}, but a normalizer cannot add columns."
        )
    values: Floats = statistics.astype(np.float64)
    valid_mask = ~np.isnan(values)
    if imputer.keep_empty_features and not valid_mask.all():
        raise InvalidSpec(
            f"The SimpleImputer fills {describe_features(~valid_mask, columns)} with NaN."
        )
    # Newer releases cast them to the dtype of the training data.
    values[valid_mask] = statistics[valid_mask].astype(getattr(imputer, "_fill_dtype", np.float64))
    return values


def _identify_function(function: Any) -> tuple[str | None, Any]:
    """Return the kind that computes `function`, and the inverse of `function`."""
    if function is None:
        return None, None
    for kind, (module, name, inverse) in _FUNCTIONS.items():
        if function is getattr(sys.modules.get(module), name, None):
            return kind, getattr(sys.modules[module], inverse)
    supported_names = ", ".join(f"{module}.{name}" for module, name, _ in _FUNCTIONS.values())
    raise InvalidSpec(
        f"The FunctionTransformer's func is {_format_function_name(function)}, which is not one of "
        f"{supported_names}."
    )


def _format_function_name(function: object) -> str:
    return format_value(getattr(function, "__name__", function))


def translate_scaler(scaler: BaseEstimator, name: str) -> Spec:
    """Return the spec, without column names, equivalent to `scaler`, whose class is `name`."""
    if name != "Normalizer":
        check_fitted(scaler, "n_features_in_")
    spec = SCALERS[name](scaler)
    for values in spec.values():
        if (
            isinstance(values, np.ndarray)
            and (empty_mask := np.isnan(np.atleast_2d(values)[0])).any()
        ):
            columns = tuple(getattr(scaler, "feature_names_in_", ())) or None
            raise InvalidSpec(
                f"The {name} was fitted without any values of "
                f"{describe_features(empty_mask, columns)}."
            )
    with prefix_errors(f"The {name} cannot be imported"):
        from_spec(spec)
    return spec


def _get_attribute_or_neutral(
    scaler: BaseEstimator, is_used: bool, attribute: str, neutral: float
) -> Any:
    return getattr(scaler, attribute) if is_used else np.full(scaler.n_features_in_, neutral)


def _translate_standard_scaler(scaler: StandardScaler) -> Spec:
    return {
        "kind": "standardize",
        "mean": _get_attribute_or_neutral(scaler, scaler.with_mean, "mean_", 0),
        "std": _get_attribute_or_neutral(scaler, scaler.with_std, "scale_", 1),
        "with_mean": bool(scaler.with_mean),
        "with_std": bool(scaler.with_std),
    }


def _translate_min_max_scaler(scaler: MinMaxScaler) -> Spec:
    low, high = scaler.data_min_, scaler.data_max_
    bounds = [float(bound) for bound in scaler.feature_range]
    clip = {"clip": bounds if getattr(scaler, "clip", False) else None}
    width = np.where(is_constant(low, high), 1.0, high - low)
    if low.dtype == np.float64 and np.array_equal(scaler.scale_, (bounds[1] - bounds[0]) / width):
        return {"kind": "minmax", "min": low, "max": high, "range": bounds} | clip
    # The scaler treats a constant feature differently, or rounded its factors to float32.
    return {"kind": "affine", "gain": scaler.scale_, "shift": scaler.min_} | clip


def _translate_max_abs_scaler(scaler: MaxAbsScaler) -> Spec:
    clip = [-1, 1] if getattr(scaler, "clip", False) else None
    return {"kind": "maxabs", "max_abs": scaler.scale_, "clip": clip}


def _translate_robust_scaler(scaler: RobustScaler) -> Spec:
    low, high = scaler.quantile_range
    return {
        "kind": "robust",
        "median": _get_attribute_or_neutral(scaler, scaler.with_centering, "center_", 0),
        "spread": _get_attribute_or_neutral(scaler, scaler.with_scaling, "scale_", 1),
    } | ({"quantiles": [low / 100, high / 100]} if low < high else {})


def _translate_quantile_transformer(scaler: QuantileTransformer) -> Spec:
    return {
        "kind": "quantile",
        "quantiles": scaler.quantiles_,
        "distribution": scaler.output_distribution,
        "n_quantiles": int(np.clip(scaler.n_quantiles, 2, 100_000)),
        "margin": EDGE,
    }


def _translate_power_transformer(scaler: PowerTransformer) -> Spec:
    inner = scaler._scaler if scaler.standardize else None
    return {
        "kind": "power",
        "lambdas": scaler.lambdas_,
        "mean": inner.mean_ if inner else np.zeros_like(scaler.lambdas_),
        "std": inner.scale_ if inner else np.ones_like(scaler.lambdas_),
        "method": scaler.method,
        "standardize": bool(scaler.standardize),
    }


SCALERS: dict[str, Callable[[Any], Spec]] = {
    "StandardScaler": _translate_standard_scaler,
    "MinMaxScaler": _translate_min_max_scaler,
    "MaxAbsScaler": _translate_max_abs_scaler,
    "RobustScaler": _translate_robust_scaler,
    "QuantileTransformer": _translate_quantile_transformer,
    "PowerTransformer": _translate_power_transformer,
    "Normalizer": lambda scaler: {"kind": "unit", "norm": scaler.norm, "keep_tiny": True},
}
