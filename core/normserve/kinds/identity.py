"""The `identity` kind, for the members of a `multi` that are not normalized."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from normserve.data.blocks import iter_blocks
from normserve.data.dtypes import Array, DType, is_float_dtype
from normserve.data.features import Shape
from normserve.data.layout import Ints
from normserve.data.markers import Markers
from normserve.data.transform_options import Direction
from normserve.engine.form import UNBOUNDED, AffineForm, Bounds, Form, Formula
from normserve.engine.operands import Operands
from normserve.engine.passes import plan_pass
from normserve.engine.plan import Plan, PlanRequest
from normserve.errors import InvalidTensor
from normserve.kinds.stateless import StatelessKind
from normserve.spec.columns import Columns
from normserve.spec.options import get_clip_bounds

_CAST = AffineForm.of(0.0, 1.0)


class Identity(StatelessKind):
    """Returns the input in its original dtype, so that ids and class labels stay exact."""

    kind = "identity"

    @cached_property
    def is_passthrough(self) -> bool:
        return is_passthrough_spec(self.get_settings())

    @property
    def keeps_markers(self) -> bool:
        """Whether a numeric marker of `na` is copied to the result. With `clip`, it becomes NaN."""
        return not self.clip

    def get_copied_indices(self, columns: Columns | None, width: int) -> list[int]:
        return [] if is_float_dtype(self.dtype) else list(range(width))

    def build_forms(self, direction: Direction) -> tuple[Form, ...]:
        has_clip = self.clip and direction == "apply"
        return (replace(_CAST, clip=get_clip_bounds(self.clip)),) if has_clip else ()

    def build_formula(self, direction: Direction, rank: int) -> Formula:
        return tuple(form.along((), rank) for form in self.build_forms(direction))

    def get_shapes(
        self, direction: Direction = "apply", rank: int | None = None
    ) -> tuple[Shape, Shape]:
        return (self._fix_width(super().get_shapes(direction, rank)[0]),) * 2

    def create_marker_form(
        self, markers: Markers, shape: Ints, dtype: DType, columns: Columns | None
    ) -> Form | None:
        if self.keeps_markers:
            return None
        return super().create_marker_form(markers, shape, dtype, columns)

    def _get_default_dtype(self, source: DType) -> DType:
        return source.newbyteorder("=")

    def _build_plan(self, request: PlanRequest) -> Plan:
        shape, dtype = request.layout.shape, self._resolve_result_dtype(request)
        operands = request.create_operands(infer_unmasked_axes(request))
        forms = self.build_forms(request.direction)
        operands, columns = self._match_columns(request, operands, allows_subset=True)
        if not forms and dtype == self._get_default_dtype(request.dtype):
            return Plan(shape, dtype, columns, _CopyPass(operands))
        bounds = _get_integer_bounds(request.dtype, dtype, forms[0].clip if forms else UNBOUNDED)
        if bounds and operands.passthrough_mask is None and operands.marker_form is None:
            return Plan(shape, dtype, columns, _CopyPass(operands, bounds))
        form = (forms[0] if forms else _CAST).along((), len(shape))
        if operands.order is not None or operands.passthrough_mask is not None:
            form = replace(form, table=form.table.repeat(shape[-1], axis=-1))
        return Plan(shape, dtype, columns, plan_pass([form], operands, request.dtype, dtype))


def is_passthrough_spec(spec: Mapping[str, Any]) -> bool:
    """Return whether `spec` is an identity without an option that changes values."""
    return spec.get("kind") == Identity.kind and not (spec.get("clip") or spec.get("dtype"))


def _get_integer_bounds(source: DType, target: DType, clip: Bounds) -> tuple[int, int] | None:
    """Return the clip range for an integer result from 64-bit integers, which float64 rounds."""
    if source.kind not in "iu" or source.itemsize < 8 or target.kind not in "iu":
        return None
    source_limits, target_limits = np.iinfo(source), np.iinfo(target)
    low = max(source_limits.min, target_limits.min, clip[0])
    high = min(source_limits.max, target_limits.max, clip[1])
    return (round(low), round(high)) if low <= high else None


def infer_unmasked_axes(request: PlanRequest) -> tuple[int, ...]:
    """Return the axis that the mask of `request` lacks, inferred from the two shapes."""
    shape, mask = request.layout.shape, request.mask_layout
    if mask is None or mask.shape == shape:
        return ()
    candidates = [
        axis
        for axis in range(len(shape))
        if mask.shape in (shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :]))
    ]
    if len(candidates) > 1 and any(shape[axis] > 1 for axis in candidates):
        raise InvalidTensor(
            f"A mask of shape {mask.shape} is ambiguous: it could omit axis {candidates[0]} or "
            f"{candidates[1]} of {shape}. Insert an axis of length 1 there."
        )
    return tuple(candidates[:1])


@dataclass(frozen=True)
class _CopyPass:
    operands: Operands
    # If set, integers are clipped to these bounds before the cast.
    bounds: tuple[int, int] | None = None
    nbytes = 0
    in_place = False

    def run(self, source: Array, target: Array, mask: Array | None) -> None:
        source, target, mask = self.operands.get_views(source, target, mask)
        if (order := self.operands.order) is not None:
            source, mask = source[..., order], None if mask is None else mask[..., order]
        if self.bounds:
            np.clip(source, *self.bounds, out=target, casting="unsafe")
        else:
            np.copyto(target, source)
        if mask is not None:
            target, mask = np.atleast_1d(target, mask)
            for block in iter_blocks(target.shape):
                np.copyto(target[block], target.dtype.type(0), where=mask[block] == 0)
