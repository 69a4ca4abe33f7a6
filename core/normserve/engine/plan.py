"""Plans, which cache the set-up of an apply or a revert, and the requests they are built for."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from normserve.data.allocation import choose_allocator
from normserve.data.dtypes import Array, DType, check_real_dtype, parse_output_dtype
from normserve.data.layout import NEW_AXIS, Ints, Layout, get_flat_buffer
from normserve.data.tensor import Tensor, get_mask_broadcast_shape
from normserve.data.transform_options import Direction, TransformOptions
from normserve.engine.form import Form
from normserve.engine.groups.form import DirectPass
from normserve.engine.operands import Operands, Pass
from normserve.engine.samples.context import ContextPass
from normserve.engine.staged import StagedPass
from normserve.errors import InvalidTensor
from normserve.spec.columns import Columns
from normserve.utils.cache import BoundedCache

PLAN_CACHE_BYTES = 128 * 2**20
_OVERHEAD_BYTES = 4096
_GROUP_AWARE_PASSES = (DirectPass, StagedPass, ContextPass)


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    """Transforms inputs of one layout and dtype to results of `shape`, `dtype` and `columns`."""

    shape: Ints
    dtype: DType
    columns: tuple[str, ...] | None
    # None when there is nothing to compute.
    executor: Pass | None
    # The part of the result that is filled with zeros: an image's pad channel.
    zero_padding: Layout | None = None
    # For a call with groups, the number of rows whose group was not fitted.
    unseen_count: int | None = None
    # Called with the data and the mask before each run. It raises an error for invalid values.
    check_input: Callable[[Array, Array | None], None] | None = None
    _allocate: Callable[[Ints, DType], Array] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_allocate", choose_allocator(self.shape, self.dtype))

    @property
    def nbytes(self) -> int:
        # The cache key stores the request's column names, and the plan stores the result's.
        name_bytes = sum(2 * len(name) + 128 for name in self.columns or ())
        return _OVERHEAD_BYTES + name_bytes + (self.executor.nbytes if self.executor else 0)

    def with_context(self, context: Tensor, mask_axes: Ints) -> Plan:
        """Return the plan of one revert with `context`, whose mask may omit `mask_axes`."""
        if not isinstance(self.executor, ContextPass):
            return self
        return replace(self, executor=self.executor.with_context(context, self.columns, mask_axes))

    def with_group_rows(self, rows: Array, unseen_count: int) -> Plan:
        """Return the plan of one call, where `rows` has the group index of each row."""
        executor = self.executor
        bound_executor = (
            executor.with_group_rows(rows)
            if isinstance(executor, _GROUP_AWARE_PASSES)
            else executor
        )
        return Plan(
            self.shape,
            self.dtype,
            self.columns,
            bound_executor,
            self.zero_padding,
            unseen_count,
            self.check_input,
        )

    def can_run_in_place(self, data: Array, out: Array) -> bool:
        """Return whether each element of `out` is written only at the address it is read from."""
        is_same_buffer = data.ctypes.data == out.ctypes.data and data.itemsize == out.itemsize
        return (
            is_same_buffer
            and self.executor is not None
            and self.executor.in_place
            and self.zero_padding is None
        )

    def run(self, data: Array, mask: Array | None = None, out: Array | None = None) -> Array:
        """Transform `data`. All arrays must have exactly the planned layouts and dtypes."""
        if self.check_input is not None:
            self.check_input(data, mask)
        if out is None:
            out = self._allocate(self.shape, self.dtype)
            target = out.ravel()
        else:
            target = get_flat_buffer(out)
        if self.executor is not None:
            self.executor.run(
                get_flat_buffer(data), target, None if mask is None else get_flat_buffer(mask)
            )
            if self.zero_padding is not None:
                self.zero_padding.create_view(target).fill(0)
        return out


PLAN_CACHE: BoundedCache[Hashable, Plan] = BoundedCache(PLAN_CACHE_BYTES)


# The number of options that precede the array-valued ones.
_SETTING_COUNT = TransformOptions._fields.index("mask")


class PlanRequest(NamedTuple):
    """Everything that a plan may depend on, except its normalizer."""

    direction: Direction
    layout: Layout
    dtype: DType
    # If None, the normalizer chooses it.
    out_dtype: DType | None
    out_layout: Layout | None
    mask_layout: Layout | None
    mask_dtype: DType | None
    columns: Columns | None
    subset: bool
    keep_extra: bool
    # The step that replaces the markers of `na`, if there are any.
    marker_form: Form | None = None

    @staticmethod
    def from_call(data: Array, options: TransformOptions) -> PlanRequest:
        check_real_dtype(data.dtype)
        dtype, mask, out = options.dtype, options.mask, options.out
        if out is not None and dtype is not None and dtype != out.dtype:
            raise InvalidTensor(f"dtype is {dtype.name}, but out has the dtype {out.dtype.name}.")
        return PlanRequest(
            options.direction,
            Layout.from_array(data),
            data.dtype,
            dtype if out is None else parse_output_dtype(out.dtype),
            None if out is None else Layout.from_array(out),
            None if mask is None else Layout.from_array(mask),
            None if mask is None else mask.dtype,
            options.columns,
            options.subset,
            keep_extra=options.extra == "keep",
        )

    def get_result_layout(self, shape: Ints) -> Layout:
        """Return the layout of a result of `shape`: that of `out`, or else a dense one."""
        if self.out_layout is None:
            return Layout.create(shape)
        if self.out_layout.shape != shape:
            raise InvalidTensor(
                f"out must have the shape {shape}, but has {self.out_layout.shape}."
            )
        if self.out_layout.may_overlap():
            raise InvalidTensor(
                f"out has overlapping elements (shape={shape}, strides={self.out_layout.strides}). "
                "Pass a non-overlapping array."
            )
        return self.out_layout

    def broadcast_mask(self, axes: Ints) -> Layout | None:
        """Return the mask's layout broadcast to the data's shape. The mask may omit `axes`."""
        mask, shape = self.mask_layout, self.layout.shape
        if mask is None:
            return None
        get_mask_broadcast_shape(mask.shape, shape, axes)
        if mask.rank < len(shape):
            mask_axes = iter(range(mask.rank))
            mask = mask.permute_axes(
                [NEW_AXIS if axis in axes else next(mask_axes) for axis in range(len(shape))]
            )
        spread = [step if mask.shape[axis] > 1 else 0 for axis, step in enumerate(mask.spread)]
        return Layout.create(shape, strides=mask.strides, spread=spread, offset=mask.offset)

    def create_operands(self, axes: Ints) -> Operands:
        """Return the operands for a result of the data's shape. The mask may omit `axes`."""
        target = self.get_result_layout(self.layout.shape)
        mask = self.broadcast_mask(axes)
        return Operands(self.layout, target, mask, self.mask_dtype, marker_form=self.marker_form)


def make_options_key(options: TransformOptions) -> Hashable:
    """Return `options` as a cache key, with `mask` and `out` replaced by their layouts."""
    mask, out = options.mask, options.out
    settings: Any = options[:_SETTING_COUNT]
    return (
        settings,
        None if mask is None else (mask.shape, mask.strides, mask.dtype),
        None if out is None else (out.shape, out.strides, out.dtype),
        options.context is None,
    )
