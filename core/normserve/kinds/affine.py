"""The `affine` kind, for formulas that are imported from other tools."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from normserve.data.dtypes import FLOAT64, Floats
from normserve.data.features import describe_features
from normserve.data.parameters import parameter, parse_numbers
from normserve.data.transform_options import Direction
from normserve.engine.form import AffineForm, Form
from normserve.errors import InvalidSpec, NotRevertible
from normserve.kinds.per_feature import PerFeatureKind
from normserve.spec import options
from normserve.spec.options import Spec, get_clip_bounds, option
from normserve.stats.expectation import Expectation

_NEUTRAL = {"center": 0.0, "scale": 1.0, "gain": 1.0, "shift": 0.0}


def _parse_revert_spec(value: object) -> Spec:
    if not isinstance(value, Mapping) or not value.keys() <= {*_NEUTRAL, "clip", "surplus_gain"}:
        raise ValueError("a map with any of center, scale, gain, shift, clip and surplus_gain")
    return dict(value)


class Affine(PerFeatureKind):
    """`(x - center) / scale * gain + shift`.

    The spec's `revert` overrides the exact inverse: its `clip` bounds the input first, and its
    parameters, if any, are used in the same formula.

    Two options support data that is padded along its last axis. With `leading`, apply accepts only
    the first features. With `surplus_gain`, revert multiplies the extra features by it.
    """

    kind = "affine"

    center: Floats = parameter(required=False)
    scale: Floats = parameter(required=False)
    gain: Floats = parameter(required=False)
    shift: Floats = parameter(required=False)
    leading: bool | None = option(options.parse_optional_flag, None)
    revert_spec: Spec | None = option(_parse_revert_spec, None, key="revert")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_parameter("scale", self.scale != 0, "other than 0")
        if self.revert_spec is not None:
            self._set_frozen_field(
                "revert_spec", self._canonicalize_revert_spec(self.revert_spec) or None
            )

    def _fill_parameters(self) -> None:
        provided = [values for name in _NEUTRAL if (values := getattr(self, name)) is not None]
        if not provided:
            raise InvalidSpec("An affine spec needs at least one of center, scale, gain and shift.")
        shape = max((values.shape for values in provided), key=len)
        for name, neutral in _NEUTRAL.items():
            values = getattr(self, name)
            if values is None or values.ndim == 0:
                self._set_frozen_field(
                    name,
                    parse_numbers(np.full(shape, neutral if values is None else values)),
                )

    def _canonicalize_revert_spec(self, revert_spec: Spec) -> Spec:
        canonical: Spec = {}
        if parameters := {name: revert_spec[name] for name in _NEUTRAL if name in revert_spec}:
            try:
                base_spec = {
                    "center": np.zeros(self.feature_shape),
                    "feature_axis": self.feature_axis,
                }
                inverse = self.from_spec(base_spec | parameters)
            except InvalidSpec as error:
                raise InvalidSpec(f"In revert: {error}") from error
            if inverse.feature_shape != self.feature_shape:
                raise InvalidSpec(
                    f"The parameters of revert must have the shape {self.feature_shape}, but have "
                    f"shape {inverse.feature_shape}."
                )
            canonical = inverse.parameters
        if (clip := revert_spec.get("clip")) is not None:
            clip = options.parse_value("revert.clip", options.parse_clip, clip)
            if clip:
                canonical["clip"] = clip
        if (gain := revert_spec.get("surplus_gain")) is not None:
            canonical["surplus_gain"] = options.parse_value("surplus_gain", options.number, gain)
        return canonical

    def _adapt_to_width(self, form: Form, direction: Direction, width: int) -> Form:
        surplus = width - form.feature_shape[-1]
        gain = (self.revert_spec or {}).get("surplus_gain")
        if direction == "apply" and self.leading and width > 0 and surplus < 0:
            return form.take(np.arange(width))
        if direction == "revert" and gain is not None and surplus > 0:
            surplus_form = AffineForm.of(np.zeros((*form.feature_shape[:-1], surplus)), 1.0, gain)
            return replace(form, table=np.concatenate([form.table, surplus_form.table], axis=-1))
        return form

    def forward_form(self) -> AffineForm:
        return AffineForm.of(self.center, self.scale, self.gain, self.shift)

    def backward_form(self) -> Form:
        revert_spec = self.revert_spec or {}
        if "center" in revert_spec:
            form = replace(
                AffineForm.of(*(revert_spec[name] for name in _NEUTRAL)), precision=FLOAT64
            )
        elif np.any(is_zero_gain := self.gain == 0):
            raise NotRevertible(
                f"The gain is 0 for {describe_features(is_zero_gain, self.columns)}, so the "
                "formula is not invertible. Set revert in the spec, with explicit parameters."
            )
        else:
            form = self.forward_form().inverse()
        return replace(form, input_clip=get_clip_bounds(revert_spec.get("clip")))

    def expectation(self, *, is_measured: bool) -> Expectation:
        if np.all((self.gain == 1) & (self.shift == 0)):
            # In measured statistics, center=0 and scale=1 mark a passthrough feature.
            is_passthrough = is_measured & (self.center == 0) & (self.scale == 1)
            mean, std = (
                np.where(is_passthrough, np.nan, values) for values in (self.center, self.scale)
            )
            return Expectation.from_moments(mean, std, is_measured=is_measured)
        is_unit_range = (self.gain == 2) & (self.shift == -1) & (self.scale > 0)
        low = np.where(is_unit_range, self.center, np.nan)
        # The bounds may be the 0.1 and 0.9 quantiles.
        return Expectation(low, low + self.scale, beyond=0.2)

    @property
    def has_custom_revert(self) -> bool:
        return bool(self.revert_spec)

    @classmethod
    def is_fittable(cls) -> bool:
        return False
