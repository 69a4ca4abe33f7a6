"""Finds the values at which a quantile's rank jumps, and replaces nearby values by them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from normserve.data.dtypes import Array, DType, Floats
from normserve.data.layout import Ints
from normserve.engine import compiler, reference
from normserve.engine.traceable_ops import is_traced

# Takes the values and the flat feature index of each.
type SnapFunction = Callable[[Floats, Array], Array]

# A float32 with more significant bits than this is unlikely to come from float64 arithmetic.
_SHORT_MANTISSA_BITS = 11


def is_float32(dtype: DType) -> bool:
    """Return whether `dtype` is float32, in either byte order."""
    return dtype.kind == "f" and dtype.itemsize == 4


def is_long_float32(values: Floats) -> Array:
    """Flag the values that have evidently been rounded to float32."""
    mantissas = np.ldexp(np.frexp(values)[0], _SHORT_MANTISSA_BITS)
    return np.asarray((values.astype(np.float32) == values) & (mantissas != np.rint(mantissas)))


def find_snap_targets(quantiles: Floats, shape: Ints) -> Floats:
    """Return both ends and each repeated quantile along axis 0, for features of this `shape`.

    They are in ascending order, and padded with the highest.
    """
    is_repeat = quantiles[1:] == quantiles[:-1]
    is_target = np.ones(quantiles.shape, bool)
    is_target[1:-1] = is_repeat[1:] & ~is_repeat[:-1]
    target_count = int(is_target.sum(axis=0).max())
    targets = np.sort(np.where(is_target, quantiles, quantiles[-1]), axis=0)[:target_count]
    new_axes = tuple(range(1, 2 + len(shape) - targets.ndim))
    return np.broadcast_to(np.expand_dims(targets, new_axes), (target_count, *shape)).copy()


def convert_precision(values: Floats, *, to_float32: bool, relative_error: float = 0.0) -> Floats:
    """Return fitted `values` as they would arrive in float32, or else in float64.

    Axis 0 has the values of one feature. If all are float32 numbers, up to `relative_error` of the
    largest, each arrives in float64 as its shortest decimal, such as 1.79 in JSON.
    """
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        rounded = np.where(np.isfinite(narrow), narrow, values)
        if to_float32:
            return rounded
        is_rounded = np.abs(rounded - values) <= relative_error * np.abs(values).max(axis=0)
        has_decimal = is_rounded.all(axis=0) & is_long_float32(rounded)
        has_decimal &= rounded != np.rint(rounded)
    converted = values.copy()
    converted[has_decimal] = narrow[has_decimal].astype(str).astype(np.float64)
    return converted


def create_precision_snap(quantiles: Floats, *, to_float32: bool) -> SnapFunction | None:
    """Return a function that restores ties in data of another precision than the fit's.

    Return None if every tied value is the same in both.
    """
    targets = find_snap_targets(quantiles, quantiles.shape[1:])
    converted = convert_precision(targets, to_float32=to_float32)
    # Distinct targets that round to the same float32 are ambiguous, so neither is restored.
    is_collision = (converted[1:] == converted[:-1]) & (targets[1:] != targets[:-1])
    if is_collision.any():
        has_collision = is_collision.any(axis=0)
        is_ambiguous = np.isin(converted, converted[1:][is_collision]) & has_collision
        converted = np.where(is_ambiguous, targets, converted)
    if np.array_equal(converted, targets):
        return None
    return create_snap_function(converted, converted, targets)


def create_snap_function(lower: Floats, upper: Floats, targets: Floats) -> SnapFunction:
    """Return a function that replaces each value from `lower` to `upper` by its target."""
    tables = [
        np.ascontiguousarray(table.reshape(len(targets), -1).T) for table in (lower, upper, targets)
    ]
    return partial(_snap_values, *tables)


def _snap_values(lower: Floats, upper: Floats, targets: Floats, x: Floats, feature: Array) -> Array:
    feature = feature.astype(np.int64)
    if is_traced(x) or (kernel := compiler.get_snap_kernel()) is None:
        return reference.snap_to_targets(x, feature, lower, upper, targets)
    result = np.empty(x.shape)
    features = np.ascontiguousarray(np.broadcast_to(feature, x.shape))
    kernel(x.ravel(), features.ravel(), lower, upper, targets, result.ravel())
    return result
