"""Each project's formulas, which map a member's statistics to the spec of an `affine`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.spec.options import Spec

# Takes the two statistics of its mode.
type SpecBuilder = Callable[[Floats, Floats], Spec]

IDENTITY = "identity"
# The two statistics that each mode requires.
STATISTICS_BY_MODE = {
    "mean_std": ("mean", "std"),
    "min_max": ("min", "max"),
    "quantiles": ("q01", "q99"),
    "quantiles10": ("q10", "q90"),
}
LEROBOT_EPSILON, _OPENPI_EPSILON, _OCTO_EPSILON = 1e-8, 1e-6, 1e-8


@dataclass(frozen=True)
class Ecosystem:
    """A project's formula for each mode that it supports."""

    name: str
    formulas: Mapping[str, SpecBuilder]
    # Whether the last axis is padded, so that it holds features even if its length is 1.
    pads_last_axis: bool = False
    # Whether the statistics are cast to the dtype of the input.
    rounds_statistics: bool = False
    # Whether a `mask` selects the features that are normalized.
    has_mask: bool = False
    # Whether the range modes give 0 for a feature whose min equals its max, regardless of the mask.
    zeroes_constants: bool = False


def _build_mean_std(epsilon: float, mean: Floats, std: Floats) -> Spec:
    # The epsilon is added in apply, but not in revert.
    return {"center": mean, "scale": std + epsilon, "revert": {"gain": std, "shift": mean}}


def _build_range_revert(low: Floats, high: Floats) -> Spec:
    return {"center": -1.0, "scale": 2.0, "gain": high - low, "shift": low}


def _build_lerobot_range(epsilon: float, low: Floats, high: Floats) -> Spec:
    width = np.where(high == low, epsilon, high - low)
    return {"center": low, "scale": width, "gain": 2.0, "shift": -1.0}


def _build_gr00t_mean_std(mean: Floats, std: Floats) -> Spec:
    return {"center": np.where(std == 0, 0.0, mean), "scale": np.where(std == 0, 1.0, std)}


def _build_range_zeroing_constants(constant_mask: Array, low: Floats, high: Floats) -> Spec:
    return {
        "center": low,
        "scale": np.where(constant_mask, 1.0, high - low),
        "gain": np.where(constant_mask, 0.0, 2.0),
        "shift": np.where(constant_mask, 0.0, -1.0),
    }


def _build_gr00t_range(low: Floats, high: Floats) -> Spec:
    revert = {"clip": [-1, 1]} | _build_range_revert(low, high)
    return _build_range_zeroing_constants(np.isclose(high, low), low, high) | {"revert": revert}


def _build_gr00t_n1_mean_std(mean: Floats, std: Floats) -> Spec:
    revert_spec = {"revert": {"gain": std, "shift": mean}} if np.any(std == 0) else {}
    return _build_gr00t_mean_std(mean, std) | revert_spec


def _build_gr00t_n1_min_max(low: Floats, high: Floats) -> Spec:
    return _build_range_zeroing_constants(high == low, low, high) | {
        "revert": _build_range_revert(low, high)
    }


def _build_gr00t_n1_quantiles(low: Floats, high: Floats) -> Spec:
    parameters = {"center": low, "scale": high - low, "gain": 2.0, "shift": -1.0}
    return mask_affine_parameters(high != low, parameters) | {
        "clip": [-1, 1],
        "revert": _build_range_revert(low, high),
    }


def _build_openpi_mean_std(mean: Floats, std: Floats) -> Spec:
    # openpi's revert pads the statistics with mean 0 and std 1, and then adds the epsilon.
    revert = {"surplus_gain": 1 + _OPENPI_EPSILON}
    return {"center": mean, "scale": std + _OPENPI_EPSILON, "leading": True, "revert": revert}


def _build_openpi_range(low: Floats, high: Floats) -> Spec:
    parameters = {"center": low, "scale": high - low + _OPENPI_EPSILON, "gain": 2.0, "shift": -1.0}
    return parameters | {"leading": True, "revert": {"surplus_gain": 1.0}}


def _build_octo_range(low: Floats, high: Floats) -> Spec:
    parameters = {"center": low, "scale": high - low + _OCTO_EPSILON, "gain": 2.0, "shift": -1.0}
    return parameters | {"clip": [-1, 1], "revert": _build_range_revert(low, high)}


def mask_affine_parameters(mask: Array, parameters: Spec) -> Spec:
    """Return the four affine `parameters`, with the identity for features outside `mask`."""
    neutral = {"center": 0.0, "scale": 1.0, "gain": 1.0, "shift": 0.0}
    return {
        key: np.where(mask, parameters.get(key, neutral_value), neutral_value)
        for key, neutral_value in neutral.items()
    }


def create_lerobot_ecosystem(epsilon: float = LEROBOT_EPSILON) -> Ecosystem:
    formulas: dict[str, SpecBuilder] = dict.fromkeys(
        STATISTICS_BY_MODE, partial(_build_lerobot_range, epsilon)
    )
    return Ecosystem(
        "lerobot",
        formulas | {"mean_std": partial(_build_mean_std, epsilon)},
        rounds_statistics=True,
    )


# N1.6 and N1.7 have the same formulas.
GR00T_N1_6 = Ecosystem(
    "gr00t",
    {
        "mean_std": _build_gr00t_mean_std,
        "min_max": _build_gr00t_range,
        "quantiles": _build_gr00t_range,
    },
)
# N1 and N1.5 have the same formulas.
GR00T_N1 = Ecosystem(
    "gr00t",
    {
        "mean_std": _build_gr00t_n1_mean_std,
        "min_max": _build_gr00t_n1_min_max,
        "quantiles": _build_gr00t_n1_quantiles,
    },
)
OPENPI = Ecosystem(
    "openpi",
    {"mean_std": _build_openpi_mean_std, "quantiles": _build_openpi_range},
    pads_last_axis=True,
)
OCTO = Ecosystem(
    "octo",
    {"mean_std": partial(_build_mean_std, _OCTO_EPSILON), "quantiles": _build_octo_range},
    has_mask=True,
)
OPENVLA = Ecosystem(
    "openvla", {**OCTO.formulas, "min_max": _build_octo_range}, has_mask=True, zeroes_constants=True
)
