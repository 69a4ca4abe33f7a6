"""The `image` kind: per-channel normalization of images, and layout conversion."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, Self

import numpy as np

from normserve.data.dtypes import FLOAT32, DType, Floats
from normserve.data.features import Shape, build_declared_shape
from normserve.data.layout import NEW_AXIS, Ints, Layout
from normserve.data.parameters import parameter, parse_numbers
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import Direction
from normserve.engine.form import AffineForm, Formula, Move
from normserve.engine.operands import Operands
from normserve.engine.passes import plan_pass
from normserve.engine.plan import Plan, PlanRequest
from normserve.errors import FeatureMismatch, InvalidSpec
from normserve.kinds.base import FeatureKind
from normserve.limits import Limits
from normserve.spec import options
from normserve.spec.options import Spec, option
from normserve.stats.expectation import Expectation
from normserve.stats.summary import FeatureSummary, Summary

_CHANNEL_AXIS = {"HWC": -1, "CHW": -3}


class Image(FeatureKind):
    """`(x * rescale - mean) / std` for each channel. Leading axes are a batch."""

    kind = "image"

    mean: Floats = parameter()
    std: Floats = parameter()
    rescale: float = option(options.parse_positive_number, 1.0)
    layout: str = option(options.OneOf(*_CHANNEL_AXIS), "HWC")
    out_layout: str = option(options.OneOf(*_CHANNEL_AXIS), None)
    reverse_channels: bool = option(options.flag, False)
    pad: bool = option(options.flag, False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_frozen_field("out_layout", self.out_layout or self.layout)
        mean, std = self.mean, self.std
        if max(mean.ndim, std.ndim) > 1 or len({mean.size, std.size} - {1}) > 1:
            raise InvalidSpec(
                "mean and std must each be one number, or a list with one for each channel, "
                f"but have the shapes {mean.shape} and {std.shape}."
            )
        for name, values in (("mean", mean), ("std", std)):
            self._set_frozen_field(name, parse_numbers(np.resize(values, max(mean.size, std.size))))
        self._check_columns()
        if self.columns and (self.reverse_channels or self.pad):
            raise InvalidSpec("Channels cannot have column names when they are reversed or padded.")
        self._check_parameter("std", self.std > 0, "above 0")
        with np.errstate(all="ignore"):
            form = self.forward_form()
            center, scale = form.table[:2].astype(form.precision or np.float64)
        where = "in float32" if self.rescale == 1 else "when divided by rescale"
        self._check_parameter("mean", np.isfinite(center), f"finite, also {where}")
        self._check_parameter(
            "std", np.isfinite(scale) & (scale > 0), f"finite and above 0, also {where}"
        )

    @property
    def feature_shape(self) -> Ints:
        return self.mean.shape

    def forward_form(self) -> AffineForm:
        form = AffineForm.of(self.mean / self.rescale, self.std / self.rescale)
        # A float32 subtraction and then a float32 division match MindSpore bit for bit.
        return replace(form, precision=FLOAT32) if self.rescale == 1 else form

    @classmethod
    def parse_fit_options(cls, spec: Mapping[str, Any]) -> Spec:
        parsed = super().parse_fit_options(spec)
        return parsed | {"out_layout": parsed["out_layout"] or parsed["layout"]}

    @classmethod
    def get_fit_axes(cls, shape: Ints, fit_options: Spec) -> Ints:
        return _get_channel_axes(shape, fit_options["layout"])

    @classmethod
    def summarize(cls, batch: Batch, fit_options: Spec, limits: Limits | None) -> Summary:
        if isinstance(batch, Tensor) and batch.data.ndim == 2:
            batch = replace(
                batch, data=np.expand_dims(batch.data, _CHANNEL_AXIS[fit_options["layout"]])
            )
        return super().summarize(batch, fit_options, limits)

    @classmethod
    def from_summary(cls, summary: FeatureSummary) -> Self:
        moments, rescale = summary.moments, summary.options["rescale"]
        # The statistics are in the input's channel order, and the parameters in the output's.
        order = slice(None, None, -1 if summary.options["reverse_channels"] else 1)
        std = np.where(moments.is_constant, 1.0, moments.std * rescale)
        mean = moments.mean * rescale
        return cls.fitted(summary, moments.is_constant, mean=mean[order], std=std[order])

    def get_unsplittable_axes(self, shape: Ints) -> Ints:
        return tuple(range(len(shape)))[-3:]

    def get_input_axes(self, shape: Ints) -> Ints:
        return self.get_mask_axes(shape) if len(self.mean) > 1 else ()

    def get_mask_axes(self, shape: Ints) -> Ints:
        return _get_channel_axes(shape, self.layout)

    def get_image_layout(self, direction: Direction = "apply") -> str:
        return self.layout if direction == "apply" else self.out_layout

    def get_shapes(
        self, direction: Direction = "apply", rank: int | None = None
    ) -> tuple[Shape, Shape]:
        if rank is not None and rank < 3:
            raise InvalidSpec(f"An image has a height, a width and channels, but rank is {rank}.")
        batch = build_declared_shape(None, (), (rank or 4) - 3)
        count = len(self.mean)

        def make_shape(layout: str, padded: bool) -> Shape:
            is_dynamic = count == 1 and not self.columns
            dynamic_name = "padded_channels" if padded else "channels"
            channels = dynamic_name if is_dynamic else count + int(padded)
            spatial = ("height", "width")
            return (*batch, *spatial, channels) if layout == "HWC" else (*batch, channels, *spatial)

        raw, normalized = make_shape(self.layout, False), make_shape(self.out_layout, self.pad)
        return (raw, normalized) if direction == "apply" else (normalized, raw)

    def expectation(self, *, is_measured: bool) -> Expectation:
        order = slice(None, None, -1 if self.reverse_channels else 1)
        mean, std = self.mean[order] / self.rescale, self.std[order] / self.rescale
        largest = max(mean.max(), std.max())
        pixel_max = None
        if 0.1 < largest <= 1:
            pixel_max = 1.0
        elif 25 < largest <= 255.001:
            pixel_max = 255.0
        if pixel_max is None or mean.min() < 0:
            return Expectation.from_moments(mean, std, is_measured=False)
        # Constants such as 0.5, or std=1 for pixels up to 255, are not statistics of the images.
        known = np.where((std > 0.1 * pixel_max) & (std < 0.4 * pixel_max), 1.0, np.nan)
        return Expectation(0.0, pixel_max, mean=mean * known, std=std * known, is_measured=False)

    def get_normalized_moments(self, mean: Floats, std: Floats) -> tuple[Floats, Floats]:
        order = slice(None, None, -1 if self.reverse_channels else 1)
        mean, std = super().get_normalized_moments(mean[order], std[order])
        return mean[order], std[order]

    def build_formula(self, direction: Direction, rank: int) -> Formula:
        axes, before, after = self._get_moves(direction, rank)
        return (*before, *(form.along(axes, rank) for form in self.build_forms(direction)), *after)

    def _get_moves(self, direction: Direction, rank: int) -> tuple[Ints, list[Move], list[Move]]:
        """Return the channel axis of the arithmetic, and the layout moves before and after it."""
        axes = (rank + _CHANNEL_AXIS[self.out_layout],)
        order = list(range(rank))
        order.insert(axes[0], order.pop(_CHANNEL_AXIS[self.layout]))
        before: list[Move] = []
        if self.layout != self.out_layout:
            before.append(Move("transpose", tuple(order)))
        if self.reverse_channels:
            before.append(Move("flip", axes))
        after = [Move("pad", axes)] if self.pad else []
        if direction == "revert":
            before, after = ([move.undone() for move in side[::-1]] for side in (after, before))
        return axes, before, after

    def _get_default_dtype(self, source: DType) -> DType:
        return FLOAT32

    def _build_plan(self, request: PlanRequest) -> Plan:
        is_apply = request.direction == "apply"
        dtype = self._resolve_result_dtype(request)
        source_layout, target_layout = (
            (self.layout, self.out_layout) if is_apply else (self.out_layout, self.layout)
        )
        if request.layout.shape == (0,):  # An empty list is an empty batch.
            return Plan(request.get_result_layout((0,)).shape, dtype, self.columns, None)

        # The moves copy nothing: those before the arithmetic are views of the source, and those
        # after it are inverted into views of the target.
        mask = request.broadcast_mask(_get_channel_axes(request.layout.shape, source_layout))
        source = _add_channel_axis(request.layout, source_layout)
        mask = mask and _add_channel_axis(mask, source_layout)
        axes, before, after = self._get_moves(request.direction, source.rank)
        for move in before:
            source, mask = move.view(source), mask and move.view(mask)
        shape = reduce(lambda layout, move: move.view(layout), after, source).shape
        if request.layout.rank == 2 and shape[_CHANNEL_AXIS[target_layout]] == 1:
            shape = request.layout.shape
        target = _add_channel_axis(request.get_result_layout(shape), target_layout)
        zeros = target.slice_axis(axes[0], slice(-1, None)) if self.pad and is_apply else None
        for move in reversed(after):
            target = move.undone().view(target)

        operands = Operands(
            source, target, mask, request.mask_dtype, marker_form=request.marker_form
        )
        channel_count = source.shape[axes[0]]
        [form] = self.build_forms(request.direction)
        columns = None
        if not (self.reverse_channels or self.pad):
            [form], operands, columns = self._bind_columns(request, operands, axes)
        broadcasts = form.feature_shape == (1,) and channel_count > 0 and not self.columns
        if form.feature_shape != (channel_count,) and not broadcasts:
            raise FeatureMismatch(self._describe_mismatch(request, source_layout))
        work = plan_pass([form.along(axes, source.rank)], operands, request.dtype, dtype)
        return Plan(shape, dtype, columns, work, zeros)

    def _describe_mismatch(self, request: PlanRequest, layout: str) -> str:
        shape = request.layout.shape
        padded = self.pad and request.direction == "revert"
        expected = f"{len(self.mean)} channels"
        if padded:
            expected += " and the pad channel"
        if len(shape) == 2:
            return f"Expected {expected}, but shape {shape} has rank 2, which means one channel."
        other = next(name for name in _CHANNEL_AXIS if name != layout)
        hint = ""
        if shape[_CHANNEL_AXIS[other]] == len(self.mean) + int(padded):
            hint = f" If the data is {other}, set that layout in the spec."
        return (
            f"Expected {expected} on axis {_CHANNEL_AXIS[layout]} ({layout}), "
            f"but shape {shape} has {shape[_CHANNEL_AXIS[layout]]} there.{hint}"
        )


def _get_channel_axes(shape: Ints, layout: str) -> Ints:
    """Return the channel axis of `shape` as a tuple, which is empty for a rank-2 image."""
    if len(shape) < 2:
        raise FeatureMismatch(f"An image has at least a height and a width, but got shape {shape}.")
    return (_CHANNEL_AXIS[layout] % len(shape),) if len(shape) > 2 else ()


def _add_channel_axis(image: Layout, layout: str) -> Layout:
    """Insert the channel axis of `layout` if `image` has rank 2."""
    order = (0, 1, NEW_AXIS) if layout == "HWC" else (NEW_AXIS, 0, 1)
    return image.permute_axes(order) if image.rank == 2 else image
