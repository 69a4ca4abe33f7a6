"""Converts between ND4J's statistics and equivalent normalizers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from normserve.data.dtypes import FLOAT32, FLOAT64, Array, is_constant, is_exact_in_float32
from normserve.data.features import describe_features
from normserve.data.tensor import Tensor
from normserve.errors import DecodeError, InvalidSpec, NotExportable
from normserve.interop.base import get_exportable_affine
from normserve.kinds import Affine, Image, MinMax, Standardize
from normserve.kinds.per_feature import PerFeatureKind
from normserve.normalizer import Normalizer
from normserve.spec.options import OneOf, parse_value
from normserve.stats.summary import FeatureSummary
from normserve.utils.messages import format_value

# ND4J's floor for a std or a range.
EPSILON = 1e-5
# The maximum change of a result from rounding an exported statistic.
_TOLERANCE = 1e-5
FLOORED_STD = OneOf("epsilon", "one")

Range = tuple[float, float]


class Statistics(NamedTuple):
    """A mean and a std, or a min and a max if there is a target range."""

    first: Array
    second: Array
    target: Range | None = None


def from_statistics(
    first: ArrayLike | Tensor,
    second: ArrayLike | Tensor,
    target: Range | None = None,
    *,
    floored_std: str | None = None,
) -> Normalizer:
    """Return ND4J's normalizer for the statistics `first` and `second`.

    They are the mean and the std, or the min and the max if a `target` range is set. For a
    normalizer that was saved as one file per array, read each with `load_tensor`. `floored_std` is
    required if a std is at ND4J's floor, since its releases then differ.
    """
    first, second = _to_vector(first), _to_vector(second)
    if first.shape != second.shape:
        raise DecodeError(f"The two statistics have {first.size} and {second.size} features.")
    if target is not None and np.shape(target) != (2,):
        raise DecodeError(f"The target range must be two numbers, but got {format_value(target)}.")
    if floored_std is not None:
        floored_std = parse_value("floored_std", FLOORED_STD, floored_std)
    with np.errstate(all="ignore"):
        if target is None:
            return _build_standardize(first, second, floored_std)
        return _build_minmax(first, second, target)


def build_pixel_scaler(low: float, high: float, max_pixel: float) -> Normalizer:
    """Return ND4J's ImagePreProcessingScaler, which accepts any rank and validates no parameter."""
    no_axis = {"feature_axis": None}
    if low < high and max_pixel > 0:
        return MinMax.from_spec({"min": 0, "max": max_pixel, "range": (low, high)} | no_axis)
    return Affine.from_spec({"scale": max_pixel, "gain": high - low, "shift": low} | no_axis)


def _to_vector(statistic: ArrayLike | Tensor) -> Array:
    array = Tensor.of(statistic).data
    if array.size != max(array.shape, default=1) or array.dtype.kind == "c":
        raise DecodeError(
            f"A statistic must be one row of real numbers, but is {array.dtype.name} of shape "
            f"{array.shape}."
        )
    return array.ravel().astype(FLOAT32 if is_exact_in_float32(array.dtype) else FLOAT64)


def _build_standardize(mean: Array, std: Array, floored_std: str | None) -> Normalizer:
    floor = std.dtype.type(EPSILON)
    floored = std <= floor
    divisor = np.where(floored, 1 if floored_std == "one" else floor, std)
    normalizer = Standardize(mean=mean, std=divisor, feature_axis=1)
    if not floored.any():
        return normalizer
    count = f"{np.count_nonzero(floored)} of {floored.size} features have a std floored at 1e-5"
    description = f"{count}: {describe_features(floored, None)}."
    if floored_std is None:
        raise InvalidSpec(
            f"{description} The file does not state its ND4J release. Give floored_std=epsilon to "
            "divide by 1e-5, as up to 1.0.0-M1.1, or floored_std=one to divide by 1, as from "
            "1.0.0-M2 on."
        )
    divisor_text = "1" if floored_std == "one" else "1e-5"
    return replace(normalizer, warnings=(f"{description} They are divided by {divisor_text}.",))


def _build_minmax(lowest: Array, highest: Array, target: Range) -> Normalizer:
    # ND4J also pads a narrow range on loading, in the dtype of the statistics.
    width = highest - lowest
    highest = (highest + (np.maximum(width, width.dtype.type(EPSILON)) - width)).astype(FLOAT64)
    lowest = lowest.astype(FLOAT64)
    low, high = target[0], max(target[1], target[0] + EPSILON)
    constant_mask = highest == lowest
    normalizer: Normalizer = MinMax(min=lowest, max=highest, range=(low, high), feature_axis=1)
    # ND4J divides even by a range that is only rounding error.
    if np.any(is_constant(lowest, highest) & ~constant_mask):
        scale = np.where(constant_mask, 1.0, highest - lowest)
        normalizer = Affine.from_spec(
            {"center": lowest, "scale": scale, "gain": high - low, "shift": low, "feature_axis": 1}
        )
    warnings = []
    if constant_mask.any():
        warnings.append(
            f"ND4J gives NaN for the constant {describe_features(constant_mask, None)}. Here "
            f"the constant gives the lower end of the range, {low}."
        )
    swap_hint = "As in ND4J, that counts as a range of 1e-5. Were the two swapped?"
    if np.any(width < 0):
        warnings.append(
            f"The max is below the min for {describe_features(width < 0, None)}. {swap_hint}"
        )
    if target[1] < target[0]:
        warnings.append(f"The target range falls from {target[0]} to {target[1]}. {swap_hint}")
    return replace(normalizer, warnings=tuple(warnings)) if warnings else normalizer


def get_target_range(normalizer: Normalizer) -> Range | None:
    """Return the target range if ND4J can store `normalizer` as min-max, and otherwise None."""
    if isinstance(normalizer, MinMax) and normalizer.range[1] >= normalizer.range[0] + EPSILON:
        return normalizer.range
    return None


def to_statistics(normalizer: Normalizer, target: Range | None) -> Statistics:
    """Return statistics with which ND4J gives the results of `normalizer`.

    Without a `target` range they are a mean and a std, which any affine kind has.
    """
    center, scale, gain, shift = get_exportable_affine(normalizer, "ND4J").table.reshape(4, -1)
    _check_feature_axis(normalizer)
    decreasing_mask = scale * gain <= 0
    if np.any(decreasing_mask):
        raise NotExportable(
            "ND4J supports only increasing formulas, but that of "
            f"{describe_features(decreasing_mask, normalizer.columns)} is not."
        )
    with np.errstate(all="ignore"):
        spread = scale if target else scale / gain
        first = center if target else center - shift * spread
        second = first + spread if target else spread
        # ND4J writes float32. Use float64 if float32 would change the results.
        rounding_error = np.abs(first.astype(FLOAT32) - first) + np.abs(
            second.astype(FLOAT32) - second
        )
        result_error = rounding_error * np.maximum(gain, 1) if target else rounding_error
        is_float32_accurate = np.all(result_error <= _TOLERANCE * np.abs(spread))
        dtype = FLOAT32 if is_float32_accurate else FLOAT64
        first, second = first.astype(dtype), second.astype(dtype)
        stored_spread = second - first if target else second
        # A range that ND4J padded may be one rounding too short, and is padded to the same value
        # again.
        floored = np.maximum(stored_spread, dtype.type(EPSILON))
        padded = second + (floored - stored_spread) if target else floored
        keeps_spread = np.isclose(stored_spread, spread, rtol=2 * _TOLERANCE, atol=0)
        changed_mask = (padded != second) | ~keeps_spread | ~np.isfinite(padded)
    if changed_mask.any():
        raise NotExportable(
            f"ND4J raises a {'range' if target else 'std'} to its floor of 1e-5, which would "
            f"change the results of {describe_features(changed_mask, normalizer.columns)}. Fit in "
            "larger units."
        )
    return Statistics(first[None], second[None], target)


def to_pixel_scaler(normalizer: Normalizer) -> tuple[float, float, float] | None:
    """Return `(low, high, max_pixel)` if `normalizer` has one formula for all elements, or None."""
    if isinstance(normalizer, Image):
        is_uniform = normalizer.feature_shape == (1,) and _preserves_layout(normalizer)
    else:
        is_uniform = isinstance(normalizer, PerFeatureKind) and normalizer.feature_axis is None
    if not is_uniform:
        return None
    center, scale, gain, shift = get_exportable_affine(normalizer, "ND4J").table.ravel().tolist()
    low = shift - center / scale * gain + 0.0  # The sum turns -0.0 into 0.0.
    # If `low` is 1e9 times as large as the result, float64 loses too many of the result's digits.
    keeps_gain = np.isclose((low + gain) - low, gain, rtol=1e-9, atol=0)
    if not keeps_gain or abs(low) > 1e9 * max(1, abs(shift)):
        raise NotExportable(
            "ND4J's pixel scaler has no center, and this one is too large to fold into its range."
        )
    return low, low + gain, scale


def _preserves_layout(image: Image) -> bool:
    return image.layout == image.out_layout and not image.reverse_channels and not image.pad


def _check_feature_axis(normalizer: Normalizer) -> None:
    if isinstance(normalizer, Image):
        stays_chw = normalizer.layout == "CHW" and _preserves_layout(normalizer)
        if not stays_chw or to_pixel_scaler(normalizer):
            raise NotExportable(
                "ND4J has channels on axis 1 and cannot move, flip or pad them. Only an image "
                "that is CHW on both sides, with a mean for each channel, can be exported."
            )
        return
    feature_axis = getattr(normalizer, "feature_axis", None)
    # Without a fit the rank is unknown, so assume a table.
    ranks = normalizer.summary.ranks if isinstance(normalizer.summary, FeatureSummary) else {2}
    # Counted from the end, axis 1 of n axes is 1 - n.
    if not isinstance(feature_axis, int) or any(feature_axis not in (1, 1 - n) for n in ranks):
        raise NotExportable(
            f"ND4J always has its features on axis 1, but here feature_axis is {feature_axis} for "
            f"data of rank {' or '.join(map(str, sorted(ranks)))}. Move the features there, and "
            "fit with feature_axis=1."
        )
