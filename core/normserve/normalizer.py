"""`Normalizer`, the immutable base class of all kinds."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from normserve.data.adapters import get_transform_adapter, resolve_context
from normserve.data.adapters.base import Watcher
from normserve.data.adapters.column_matching import create_array_check, get_call_markers
from normserve.data.dtypes import Array, DType, Floats, get_default_result_dtype, parse_dtype
from normserve.data.features import Dimensions, Shape, build_declared_shape
from normserve.data.layout import Ints
from normserve.data.markers import Markers, get_marker_values, parse_na, replace_markers
from normserve.data.parameters import parse_output_dtype_name
from normserve.data.tensor import Tensor
from normserve.data.transform_options import APPLY, REVERT, Direction, Extra, TransformOptions
from normserve.engine.form import Form, Formula
from normserve.engine.groups.names import GroupNames
from normserve.engine.plan import PLAN_CACHE, Plan, PlanRequest, make_options_key
from normserve.engine.samples.context import ContextPass, get_context_lengths
from normserve.engine.steps import MarkerForm
from normserve.errors import InvalidGroup, InvalidTensor, NotRevertible, UnknownMember
from normserve.origin import Origin
from normserve.spec import options
from normserve.spec.columns import Columns, parse_columns
from normserve.spec.frozen_spec import FrozenSpec
from normserve.spec.options import option
from normserve.stats.expectation import Expectation
from normserve.stats.summary import FeatureSummary, Summary
from normserve.utils.messages import format_value


class Normalizer(FrozenSpec, ABC):
    """An immutable transformation that is safe to share between threads.

    Make one with `normserve.fit`, `normserve.from_spec` or `normserve.load`. Two are equal when
    their specs are. A kind is a subclass whose fields are its options and parameters.
    """

    # Whether it has per-feature parameters, which drift and diff can then report.
    has_features: ClassVar[bool] = False
    _token: ClassVar[object]
    # Set only on a copy from `with_watchers`. It is not a field, so derived normalizers lack it.
    watcher: ClassVar[Watcher | None] = None

    columns: Columns | None = option(parse_columns, None)
    clip: options.Clip | None = option(options.parse_clip, None)
    dtype: str | None = option(parse_output_dtype_name, None)
    # The values that mark a missing value in the input of apply.
    na: Markers | None = option(parse_na, None)
    # The columns that the fit dropped because they had no values. Numbers in them are rejected.
    empty_columns: Columns | None = option(parse_columns, None)
    # The summary of the training data, if it is known.
    summary: Summary | None = None
    warnings: tuple[str, ...] = ()
    origin: Origin | None = None
    # Whether the quantiles of its fit were exact or from a sketch. None if it has none.
    quantiles_exact: bool | None = None

    @overload
    def apply(self, data: Array | Tensor | Sequence[float], **options: Any) -> Array: ...
    @overload
    def apply(self, data: Any, **options: Any) -> Any: ...
    def apply(  # type: ignore[misc]
        self,
        data: Any,
        *,
        dtype: DTypeLike | None = None,
        mask: ArrayLike | None = None,
        columns: Sequence[str] | None = None,
        out: Array | None = None,
        subset: bool = False,
        extra: Extra | None = None,
        member: str | None = None,
        groups: Any = None,
        group: Any = None,
    ) -> Any:
        """Normalize `data` into a new row-major array, or into `out`.

        The result is float64 for float64 data and float32 otherwise, unless `dtype` or `out` is
        set. Elements where `mask` is 0 become 0. Named `columns` are returned in the fitted order:
        `subset` allows missing ones, and `extra="keep"` appends unknown ones. A multi takes a
        mapping from members to data, or data and its `member`. Records, frames and xarray keep
        their type and their other columns. If a recipe defines an `order`, records and frames start
        with the model's columns. If it was fitted by groups and `data` lacks the `by` columns, pass
        one key per row in `groups`, or one `group` for all rows.
        """
        if (
            dtype is None
            and mask is None
            and columns is None
            and out is None
            and extra is None
            and member is None
            and groups is None
            and group is None
            and subset is False
        ):
            return self._transform_with_defaults(data, APPLY)
        keywords = {"dtype": dtype, "mask": mask, "columns": columns, "out": out, "extra": extra}
        keywords |= {"member": member, "subset": subset, "groups": groups, "group": group}
        return self.transform(data, TransformOptions.parse("apply", keywords))

    @overload
    def revert(self, data: Array | Tensor | Sequence[float], **options: Any) -> Array: ...
    @overload
    def revert(self, data: Any, **options: Any) -> Any: ...
    def revert(  # type: ignore[misc]
        self,
        data: Any,
        *,
        dtype: DTypeLike | None = None,
        mask: ArrayLike | None = None,
        columns: Sequence[str] | None = None,
        out: Array | None = None,
        extra: Extra | None = None,
        member: str | None = None,
        context: Any = None,
        groups: Any = None,
        group: Any = None,
    ) -> Any:
        """Undo `apply`. Named `columns` may be any of the fitted ones, and keep their order.

        An integer `dtype` rounds to nearest and saturates. A `per_sample` needs as its `context`
        the window that was applied. The data may be of any length along the axes `over`.
        """
        if (
            dtype is None
            and mask is None
            and columns is None
            and out is None
            and extra is None
            and member is None
            and context is None
            and groups is None
            and group is None
        ):
            return self._transform_with_defaults(data, REVERT)
        keywords = {"dtype": dtype, "mask": mask, "columns": columns, "out": out, "extra": extra}
        keywords |= {"member": member, "context": context, "groups": groups, "group": group}
        return self.transform(data, TransformOptions.parse("revert", keywords))

    def member(self, name: str | None = None) -> Normalizer:
        """Return the member `name`, or the only normalizer if `name` is None."""
        if name is not None:
            raise UnknownMember(
                f"There is no member {format_value(name)}: a {self.kind} takes one tensor, "
                "without a name."
            )
        return self

    @property
    def named_members(self) -> Mapping[str, Normalizer] | None:
        """The members of a kind that takes several tensors by name, and otherwise None."""
        return None

    def get_members[Name](self, name: Name) -> Mapping[str | Name, Normalizer]:
        """Return the members by name, or `{name: self}` for a kind that takes one tensor."""
        members: Any = self.named_members
        return {name: self} if members is None else members

    @property
    def groups(self) -> GroupNames | None:
        """The groups that have separate statistics, in the order of the parameter rows."""
        return None

    @property
    def group_count(self) -> int:
        """The number of groups, or 0. For a multi, the maximum over its members."""
        return max(
            (len(member.groups or ()) for member in self.get_members(None).values()), default=0
        )

    @property
    def by(self) -> Columns | None:
        """The names of the group key columns."""
        return None

    @property
    def allows_unseen_groups(self) -> bool:
        """Whether an unseen group uses the pooled statistics instead of raising an error."""
        return False

    @property
    def pooled(self) -> Normalizer | None:
        """With groups, the ungrouped normalizer of all the data, if it is known."""
        return None

    def group(self, name: Any) -> Normalizer:
        """Return the ungrouped normalizer of the group `name`."""
        raise self._create_no_groups_error()

    def group_rows(self, groups: Any) -> Array:
        """Return the parameter row index of each of `groups`, as an exported model takes it."""
        raise self._create_no_groups_error()

    @property
    def normalized_summary(self) -> FeatureSummary | None:
        """With groups, the summary of a normalized sample of the training rows."""
        return None

    def strip_for_serving(self) -> Normalizer:
        """Return the normalizer without the state that only a further fit needs."""
        return self

    def with_watchers(self, watchers: Mapping[str, Watcher]) -> Self:
        """Return an equal copy with `watchers` by member name. A single tensor's name is ''."""
        watched = copy.copy(self)
        watched._set_frozen_field("watcher", watchers.get(""))
        return watched

    def close(self) -> None:
        """If it was loaded with `watch=True`, send the last aggregates and stop sampling.

        It can still be applied afterwards.
        """
        for member in self.get_members("").values():
            if member.watcher is not None:
                member.watcher.close()

    def warm_up(self) -> None:
        """Perform the slow initialization that the first apply would otherwise do."""

    @property
    def named_axes(self) -> Dimensions | None:
        """The names and labels of the feature axes, if the fit was on data that had them."""
        return None

    @cached_property
    def column_indices(self) -> Mapping[str, int]:
        """The feature index of each named column."""
        return {name: index for index, name in enumerate(self.columns or ())}

    @cached_property
    def columns_without_statistics(self) -> Columns:
        """The columns that had no values in the fit. Older versions have them in the summary."""
        return self.empty_columns or (self.summary.empty_columns if self.summary else ())

    @property
    def input_columns(self) -> Columns | None:
        """The column names of an unlabelled input array of apply."""
        return self.columns

    @property
    def output_columns(self) -> Columns | None:
        """The column names of an output array of apply, in the model's order."""
        return self.columns

    @property
    def input_indices(self) -> Array | None:
        """The index of each feature in an unlabelled array, or None for the identity mapping."""
        return None

    @property
    def reorders_columns(self) -> bool:
        """Whether apply changes the column order or count of an unlabelled array."""
        return self.input_indices is not None

    @property
    def selects_by_position(self) -> bool:
        """Whether it selects columns only by position, without declared `inputs`."""
        return False

    def get_modified_indices(self, columns: Columns | None, width: int) -> list[int] | None:
        """Return the indices in `columns` of the modified columns, or None if all are modified.

        A table or a record keeps its original values in the others, so that an id is not rounded.
        """
        return None

    def get_output_indices(self, columns: Columns | None, width: int) -> list[int] | None:
        """Return the indices of the model's columns among the input's, in the model's order.

        Return None if the normalizer defines no order of its own.
        """
        return None

    def get_unused_indices(self, columns: Columns | None, width: int) -> list[int]:
        """Return the indices of the declared inputs that no step reads. They may hold text."""
        return []

    def get_copied_indices(self, columns: Columns | None, width: int) -> list[int]:
        """Return the indices of the columns whose values it only fills, clips or casts."""
        return []

    def get_filled_indices(self, columns: Columns | None, width: int) -> list[int]:
        """Return the indices of the columns in which apply replaces missing values."""
        return []

    @property
    def is_passthrough(self) -> bool:
        """Whether it changes no value, so that a table or a record keeps its originals."""
        return False

    @property
    def keeps_markers(self) -> bool:
        """Whether apply copies a numeric marker of `na` to the result instead of replacing it."""
        return False

    def get_feature_steps(self) -> list[tuple[str, ...]] | None:
        """Return the kinds that transform each feature, or None if there is only this one."""
        return None

    @property
    def stats(self) -> dict[str, Any] | None:
        """The per-feature statistics of the fit, or None if the parameters were not fitted."""
        return self.summary.stats if self.summary else None

    @property
    def feature_shape(self) -> Ints:
        """The shape of the parameters."""
        return ()

    def get_unsplittable_axes(self, shape: Ints) -> Ints:
        """Return the axes of `shape` that one call needs in full. Others may be chunked."""
        return ()

    def get_input_axes(self, shape: Ints) -> Ints:
        """Return the feature axes of an apply input of `shape`."""
        return self.get_unsplittable_axes(shape)

    def get_mask_axes(self, shape: Ints) -> Ints:
        """Return the axes that the mask of an apply input of `shape` may omit."""
        return self.get_input_axes(shape)

    def get_image_layout(self, direction: Direction = "apply") -> str | None:
        """Return `HWC` or `CHW` if the input is made of images, and otherwise None."""
        return None

    def get_shapes(
        self, direction: Direction = "apply", rank: int | None = None
    ) -> tuple[Shape, Shape]:
        """Return the input and result shapes. `rank` defaults to the minimum with a batch axis."""
        return (build_declared_shape(None, (), rank),) * 2

    def get_context_shape(self, shape: Shape) -> Shape:
        """Return the shape of the context for reverting data of `shape`."""
        lengths = get_context_lengths(self.build_formula("revert", len(shape)), shape)
        return tuple(f"context{axis}" if n is None else n for axis, n in enumerate(lengths))

    def get_result_dtype(self, direction: Direction, source: DType) -> DType:
        """Return the default result dtype for an input of dtype `source`."""
        is_set = self.dtype and direction == "apply"
        return parse_dtype(self.dtype) if is_set else self._get_default_dtype(source)

    def build_formula(self, direction: Direction, rank: int) -> Formula:
        """Return the steps of `direction`, broadcast for data of `rank`."""
        axes = self.get_unsplittable_axes((0,) * rank)
        return tuple(form.along(axes, rank) for form in self.build_forms(direction))

    def build_forms(self, direction: Direction) -> tuple[Form, ...]:
        """Return the elementwise steps of `direction`, with parameters in `feature_shape`."""
        return ()

    @property
    def has_custom_revert(self) -> bool:
        """Whether revert has separate parameters or a separate clip, and so is not the inverse."""
        return False

    @property
    def takes_context(self) -> bool:
        """Whether revert needs the window that was applied, as `context`."""
        return False

    def get_parameter_table(self) -> dict[str, Floats]:
        """Return flat per-feature arrays by parameter name, for diff and the web page."""
        return {}

    def expectation(self, *, is_measured: bool) -> Expectation:
        """Return the input statistics that the parameters imply, for drift without a summary.

        `is_measured` is true if their source is known to hold statistics instead of chosen
        constants.
        """
        return Expectation()

    def get_normalized_moments(self, mean: Floats, std: Floats) -> tuple[Any, Any]:
        """Return the mean and std of the training data after apply, given its `mean` and `std`."""
        return 0.0, 1.0

    def transform(self, data: Any, options: TransformOptions = APPLY) -> Any:
        """Apply or revert `data` with parsed `options`. The default equals `apply`."""
        if options.member is not None:
            return self.member(options.member).transform(data, options._replace(member=None))
        if options.context is not None:
            options = resolve_context(self, data, options)
        return get_transform_adapter(self, data, options).transform(self, data, options)

    def get_plan(
        self,
        data: Array,
        options: TransformOptions,
        on_cache_miss: Callable[[Any], None] | None = None,
    ) -> Plan:
        """Return the cached plan for the layout and dtype of `data`, or build it.

        Building may be slow, so `on_cache_miss` is first called with the normalizer.
        """
        if options.groups is not None or options.group is not None:
            raise self._create_no_groups_error()
        is_plain = options.mask is None and options.out is None and options.context is None
        cache_options = options if is_plain else make_options_key(options)
        key = self._token, data.shape, data.strides, data.dtype, cache_options
        if (plan := PLAN_CACHE.get(key)) is None:
            if on_cache_miss:
                on_cache_miss(self)
            plan = self._create_plan(data, options)
            self.member()._check_context(options, plan)
            PLAN_CACHE.put(key, plan, plan.nbytes)
        if options.context is None or plan.executor is None:
            return plan
        context = options.context
        if self.na is not None:  # The context is an input of apply.
            context = replace(context, data=replace_markers(context.data, self.na))
        return plan.with_context(
            context, self.get_mask_axes(data.shape) or self.get_unsplittable_axes(data.shape)
        )

    def create_marker_form(
        self, markers: Markers, shape: Ints, dtype: DType, columns: Columns | None
    ) -> Form | None:
        """Return the step that replaces `markers` in the columns that the normalizer changes.

        It broadcasts against an input of `shape`. Return None if no marker is a number.
        """
        if not (values := get_marker_values(markers, dtype)) or 0 in shape:
            return None
        axes = self.get_input_axes(shape)[-1:]
        width = shape[axes[0]] if axes else 1
        changed = self.get_modified_indices(columns, width) if axes else None
        if changed is None:
            return MarkerForm(np.array(values)).along((), len(shape))
        is_changed = np.isin(np.arange(width), changed)
        table = np.where(is_changed, np.array(values)[:, None], np.nan)
        return MarkerForm(table).along(axes, len(shape))

    def _create_plan(self, data: Array, options: TransformOptions) -> Plan:
        request = PlanRequest.from_call(data, options)
        markers = get_call_markers(self, options)
        form = self.create_marker_form(markers, data.shape, data.dtype, options.columns)
        plan = self._build_plan(request._replace(marker_form=form))
        return replace(plan, check_input=create_array_check(self, data.shape, options))

    @abstractmethod
    def _build_plan(self, request: PlanRequest) -> Plan:
        """Validate `request` and build its plan."""

    def __dask_tokenize__(self) -> tuple[str, str]:
        """Return a token for Dask, which would otherwise pickle the class and its fields."""
        return "normserve.Normalizer", self.digest

    def __post_init__(self) -> None:
        super().__post_init__()
        # The key of this normalizer in the plan cache, which must not keep it alive.
        self._set_frozen_field("_token", object())

    def _transform_with_defaults(self, data: object, options: TransformOptions) -> Any:
        # One row takes microseconds, so a NumPy array skips the adapter lookup.
        if type(data) is np.ndarray and not data.dtype.hasobject:
            if self.watcher is None:
                return self.get_plan(data, options).run(data)
            return self.watcher.run(self.get_plan(data, options), data, options)
        return self.transform(data, options)

    def _create_no_groups_error(self) -> InvalidGroup:
        return InvalidGroup(
            f"This {self.kind} has no statistics for each group. Fit it with by= or groups=."
        )

    def _check_context(self, options: TransformOptions, plan: Plan) -> None:
        takes_context = options.direction == "revert" and self.takes_context
        # Some columns of a recipe may be reverted without it.
        is_needed = takes_context and isinstance(plan.executor, ContextPass | None)
        if is_needed and options.context is None:
            raise NotRevertible(
                f"A {self.kind} cannot be reverted without context: the statistics of each sample "
                "are not stored. Pass the window that was applied as context."
            )
        if options.context is not None and not takes_context:
            raise InvalidTensor(
                f"The {options.direction} of this {self.kind} takes no context. That is only for "
                "the revert of a per_sample, or of a chain with one."
            )

    def _get_default_dtype(self, source: DType) -> DType:
        return get_default_result_dtype(source)

    def _resolve_result_dtype(self, request: PlanRequest) -> DType:
        requested_dtype = request.out_dtype
        return (
            self.get_result_dtype(request.direction, request.dtype)
            if requested_dtype is None
            else requested_dtype
        )
