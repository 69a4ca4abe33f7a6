"""The base class of `fill` and `clip`, which replace values irreversibly."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from normserve.data.dtypes import Floats, is_float_dtype
from normserve.data.features import to_axis_tuple
from normserve.engine.form import AffineForm, Form
from normserve.kinds.per_feature import PerFeatureKind
from normserve.kinds.steps.merging import split_clips
from normserve.spec.columns import Columns
from normserve.spec.options import get_clip_bounds


class LossyKind(PerFeatureKind):
    """A kind whose revert is the identity. A scalar parameter applies to every feature."""

    def _broadcast_parameters(self, parameters: dict[str, Floats]) -> None:
        """Set `parameters`, with scalars broadcast to the feature shape if that is known."""
        shape = max((values.shape for values in parameters.values()), key=len)
        if not shape and self.columns and len(to_axis_tuple(self.feature_axis)) == 1:
            shape = (len(self.columns),)
        if not shape:
            self._set_frozen_field("feature_axis", None)
        for name, values in parameters.items():
            self._set_frozen_field(name, values if values.ndim else np.broadcast_to(values, shape))

    @cached_property
    def _apply_forms(self) -> tuple[Form, ...]:
        return tuple(split_clips([replace(self.forward_form(), clip=get_clip_bounds(self.clip))]))

    def get_copied_indices(self, columns: Columns | None, width: int) -> list[int]:
        return [] if is_float_dtype(self.dtype) else list(range(width))

    def backward_form(self) -> Form:
        return AffineForm.of(np.zeros(self.feature_shape), 1.0)

    def get_normalized_moments(self, mean: Floats, std: Floats) -> tuple[Any, Any]:
        return mean, std
