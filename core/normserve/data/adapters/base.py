"""The adapter interface, and the protocols through which adapters use normalizers and fits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from normserve.data.conversion import get_type_names
from normserve.data.dtypes import Array, DType
from normserve.data.features import Dimensions
from normserve.data.layout import Ints
from normserve.data.markers import Markers, add_markers, get_marker_texts, get_spec_markers
from normserve.data.row_groups import GroupName, Groups
from normserve.data.tables.number_format import NumberFormat
from normserve.data.tables.records import NumericFieldSelector
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import Direction, TransformOptions
from normserve.errors import InvalidTensor
from normserve.spec.columns import Columns, parse_columns
from normserve.spec.grouping import parse_by, walk_specs
from normserve.spec.options import Spec, parse_value

if TYPE_CHECKING:
    from normserve.data.tables.numeric_columns import NumericColumnSelector


class Fittable(Protocol):
    """The methods of a kind that adapters use."""

    def get_spec_fields(self) -> Mapping[str, Any]: ...
    def parse_fit_options(self, spec: Mapping[str, Any]) -> Spec: ...
    def get_fit_axes(self, shape: Ints, fit_options: Spec) -> Ints: ...


class FitReader:
    """The input state of one fit, or of one of its members. `spec` is not yet validated."""

    def __init__(
        self,
        spec: Mapping[str, Any],
        number_format: NumberFormat,
        split_spec: Callable[[Mapping[str, Any]], tuple[Fittable, Spec]],
    ) -> None:
        self.spec = spec
        self._split_spec = split_spec
        self._call_number_format = number_format

    @cached_property
    def number_format(self) -> NumberFormat:
        """The call's number format, extended with the markers in the spec's `na`."""
        if len(self.members) == 1:
            return next(iter(self.members.values())).number_format
        markers = (*self._call_number_format.na, *get_marker_texts(get_spec_markers(self.spec)))
        return replace(self._call_number_format, na=tuple(dict.fromkeys(markers)))

    @cached_property
    def array_columns(self) -> Columns | None:
        """The column names that the spec assigns to an unnamed array."""
        if len(self.members) == 1:
            return next(iter(self.members.values())).array_columns
        columns = self.spec.get("columns")
        return None if columns is None else parse_value("columns", parse_columns, columns)

    @cached_property
    def selected_columns(self) -> Columns | None:
        """The table columns that the fit needs, so that other columns need not be parsed."""
        key = "select" if self.spec.get("select") is not None else "columns"
        if self.spec.get(key) is None:
            return None
        columns: Columns = parse_value(key, parse_columns, self.spec[key])
        return tuple(name for name in columns if name not in (self.by or ()))

    @cached_property
    def by(self) -> Columns | None:
        """The group key columns of the fit or of any of its steps."""
        if len(self.members) == 1:
            return next(iter(self.members.values())).by
        by_values = [part["by"] for part in walk_specs(self.spec) if part.get("by") is not None]
        if not by_values or ("kind" in self.spec and self.has_option("by")):  # A plugin's option.
            return None
        by: Columns = parse_value("by", parse_by, by_values[0])
        return by

    @cached_property
    def members(self) -> dict[Any, FitReader]:
        """A reader for each member of a multi, by its name."""
        member_specs = self.spec.get("members")
        specs = member_specs if isinstance(member_specs, list | tuple) else ()
        markers = get_spec_markers(self.spec)
        return {
            spec.get("name"): self.with_spec(
                add_markers({key: spec[key] for key in spec if key != "name"}, markers)
            )
            for spec in specs
            if isinstance(spec, Mapping) and isinstance(spec.get("name"), str)
        }

    @cached_property
    def numeric_columns(self) -> NumericColumnSelector:
        from normserve.data.tables.numeric_columns import NumericColumnSelector

        return NumericColumnSelector(self.selected_columns, by=self.by)

    @cached_property
    def numeric_fields(self) -> NumericFieldSelector:
        return NumericFieldSelector(self.selected_columns, self.by)

    def with_spec(self, spec: Mapping[str, Any]) -> FitReader:
        """Return a new reader for `spec`, with the same number format."""
        return FitReader(spec, self._call_number_format, self._split_spec)

    def has_option(self, name: str) -> bool:
        """Return whether the fit's kind has the option `name`."""
        return name in self._split_spec(self.spec)[0].get_spec_fields()

    def get_feature_axes(self, shape: Ints) -> Ints:
        """Return the feature axes of a batch of `shape`."""
        kind, rest = self._split_spec(self.spec)
        return kind.get_fit_axes(shape, kind.parse_fit_options(rest))


class InputSchema(Protocol):
    """The normalizer metadata that adapters use to select inputs. The client has only this."""

    @property
    def kind(self) -> str: ...
    @property
    def columns(self) -> Columns | None: ...
    @property
    def input_columns(self) -> Columns | None: ...
    @property
    def columns_without_statistics(self) -> Columns: ...
    @property
    def na(self) -> Markers | None: ...
    @property
    def has_features(self) -> bool: ...
    @property
    def by(self) -> Columns | None: ...
    @property
    def column_indices(self) -> Mapping[str, int]: ...
    @property
    def reorders_columns(self) -> bool: ...
    @property
    def selects_by_position(self) -> bool: ...
    @property
    def is_passthrough(self) -> bool: ...
    @property
    def named_axes(self) -> Dimensions | None: ...
    @property
    def named_members(self) -> Mapping[str, InputSchema] | None: ...
    def member(self, name: str | None = None) -> InputSchema: ...
    def get_input_axes(self, shape: Ints) -> Ints: ...
    def get_modified_indices(self, columns: Columns | None, width: int) -> list[int] | None: ...
    def get_output_indices(self, columns: Columns | None, width: int) -> list[int] | None: ...
    def get_unused_indices(self, columns: Columns | None, width: int) -> list[int]: ...
    def get_filled_indices(self, columns: Columns | None, width: int) -> list[int]: ...
    def get_copied_indices(self, columns: Columns | None, width: int) -> list[int]: ...
    def get_result_dtype(self, direction: Direction, source: DType) -> DType: ...


class RunnablePlan(Hashable, Protocol):
    """What adapters and watchers use of a plan, which transforms arrays of one layout and dtype."""

    @property
    def shape(self) -> Ints: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def columns(self) -> Columns | None: ...
    @property
    def unseen_count(self) -> int | None: ...
    def can_run_in_place(self, data: Array, out: Array) -> bool: ...
    def run(self, data: Array, mask: Array | None = None, out: Array | None = None) -> Array: ...


class Watcher(Protocol):
    """Runs a normalizer's plans on its behalf, and samples their inputs for drift."""

    def run(
        self, plan: RunnablePlan, data: Array, options: TransformOptions, out: Array | None = None
    ) -> Array: ...
    def close(self) -> None: ...


class Transformer(InputSchema, Protocol):
    """The methods of `Normalizer` that adapters use. They cannot import it from a higher layer."""

    def member(self, name: str | None = None) -> Transformer: ...
    def get_unsplittable_axes(self, shape: Ints) -> Ints: ...
    @property
    def watcher(self) -> Watcher | None: ...
    @property
    def feature_shape(self) -> Ints: ...
    @property
    def group_count(self) -> int: ...
    @property
    def groups(self) -> Sequence[GroupName] | None: ...
    def get_plan(
        self,
        data: Array,
        options: TransformOptions,
        on_cache_miss: Callable[[Any], None] | None = None,
    ) -> RunnablePlan: ...
    def transform(self, data: Any, options: TransformOptions) -> Any: ...


class UnpackedBatch(NamedTuple):
    """The numeric input, and the function that converts its result to the caller's container."""

    # A tensor, or for a multi a mapping from member names to tensors.
    batch: Any
    repack: Callable[[Any], Any]


class DataAdapter(ABC):
    """Extracts numeric data from one container type, and returns results in that type.

    `unpack` serves apply and revert, and `read_fit_batch` serves fit. The other methods have
    defaults.
    """

    # The supported types, as `get_type_names` formats them.
    type_names: frozenset[str] = frozenset()

    def supports_data(self, data: Any) -> bool:
        """Return whether this adapter handles `data`, without importing its library."""
        return not self.type_names.isdisjoint(get_type_names(data.__class__))

    @abstractmethod
    def unpack(self, schema: InputSchema, data: Any, options: TransformOptions) -> UnpackedBatch:
        """Extract the numeric input of an apply or a revert from `data`."""

    @abstractmethod
    def read_fit_batch(self, data: Any, mask: Any, reader: FitReader) -> Batch:
        """Extract the numeric input of a fit from `data`."""

    def transform(self, normalizer: Transformer, data: Any, options: TransformOptions) -> Any:
        """Apply or revert in this process. Override it to stay lazy or to avoid a copy."""
        check_no_out(options)
        tensor, repack = self.unpack(normalizer, data, options)
        return repack(run_tensor(normalizer, tensor, options))

    def align_context(self, data: Any, context: Any) -> Any:
        """Return `context` with its labelled axes in the same order as those of `data`."""
        return context

    def check_fit_groups(self, data: Any, groups: Groups, reader: FitReader) -> None:
        """Raise `InvalidGroup` if the labels of `groups` do not match the rows of `data`."""
        groups.check_index(data)

    def needs_schema(self, data: Any) -> bool:
        """Return whether `unpack` uses its `schema`, which a client must then fetch first."""
        return True

    def infer_fit_options(self, data: Any, reader: FitReader) -> Spec:
        """Return the fit options that are inferred from the first batch, `data`."""
        return {}

    def to_record(self, data: Any, reader: FitReader) -> dict[Any, Any] | None:
        """Return `data` as a record if it is one sample, so that a fit can batch records."""
        return None

    def is_lazy(self, data: Any) -> bool:
        """Return whether a fit should summarize `data` in tasks, via `split_lazy_batches`."""
        return False

    def split_lazy_batches(self, data: Any, mask: Any, reader: FitReader) -> list[tuple[Any, Any]]:
        """Return a delayed batch and its mask for each block of lazy `data`."""
        raise NotImplementedError


# Transforms one validated tensor. The service's implementation also reserves memory.
type TensorRunner = Callable[[Transformer, Tensor, TransformOptions], Tensor]


def run_tensor(normalizer: Transformer, tensor: Tensor, options: TransformOptions) -> Tensor:
    """Get the plan for `tensor` and run it."""
    options = options.for_tensor(tensor)
    plan = normalizer.get_plan(tensor.data, options)
    if normalizer.watcher is not None:
        return Tensor(normalizer.watcher.run(plan, tensor.data, options), plan.columns)
    return Tensor(plan.run(tensor.data, tensor.mask), plan.columns)


def check_no_out(options: TransformOptions) -> None:
    """Raise `InvalidTensor` if `options.out` is set, for results that are not NumPy arrays."""
    if options.out is not None:
        raise InvalidTensor("out is only supported if the result is a NumPy array.")
