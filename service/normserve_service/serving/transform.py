"""Runs a decoded batch through a stored normalizer. All routes share this code."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from normserve.data.adapters.base import TensorRunner, Transformer, run_tensor
from normserve.data.adapters.column_matching import find_overwritten_columns
from normserve.data.adapters.members import get_member_options
from normserve.data.adapters.records import transform_records
from normserve.data.dtypes import FLOAT64, DType
from normserve.data.layout import Ints
from normserve.data.markers import get_marker_texts, replace_markers
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import TransformOptions
from normserve.drift.sampler import Sampler
from normserve.engine.plan import Plan
from normserve.errors import FeatureMismatch, InvalidInput, UnknownMember
from normserve.fitting.batches import add_text_markers
from normserve.io.codecs.records import BODY_FORMS_HINT, RecordBody
from normserve.limits import MemoryCategory
from normserve.normalizer import Normalizer
from normserve.utils.messages import prefix_member_errors
from normserve_service.runtime.admission import RequestLimits
from normserve_service.serving.cache import ResolvedRef
from normserve_service.serving.costs import (
    MEMBER_COST,
    estimate_execution_cost,
    estimate_matching_cost,
    estimate_planning_cost,
)
from normserve_service.store.records import VersionKey

if TYPE_CHECKING:
    from normserve.data.tables.table import Table

# Tensors, records, or the parts of one table.
type DecodedBatch = "Batch | RecordBody | Iterator[Table]"


class ResultEncoding(Protocol):
    """Estimates the cost and memory of encoding a result. Every `Codec` implements it."""

    @property
    def relative_cost(self) -> int: ...
    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int: ...


class IdentityEncoding:
    """The `ResultEncoding` of results that are returned in their in-memory form."""

    relative_cost = 1

    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int:
        return math.prod(shape) * dtype.itemsize


class TensorResult(NamedTuple):
    """One tensor of a batch, with its options, its plan and its result."""

    options: TransformOptions
    tensor: Tensor
    plan: Plan
    result: Tensor


def serve_batch(
    resolved: ResolvedRef,
    batch: DecodedBatch,
    options: TransformOptions,
    encoding: ResultEncoding,
    limits: RequestLimits,
    sampler: Sampler[VersionKey] | None,
) -> tuple[Any, list[TensorResult]]:
    """Apply or revert `batch` within `limits`, and offer the inputs of apply to `sampler`.

    Return a result of the same type as `batch`, and a `TensorResult` for each of its tensors.
    """
    tensor_results: list[TensorResult] = []
    result_bytes = execution_cost = 0

    def check_planning_cost(normalizer: Transformer) -> None:
        limits.announce_work(estimate_planning_cost(normalizer))

    def run_within_limits(
        normalizer: Transformer, tensor: Tensor, options: TransformOptions
    ) -> Tensor:
        nonlocal result_bytes, execution_cost
        plan = cast(
            Plan, normalizer.get_plan(tensor.data, options.for_tensor(tensor), check_planning_cost)
        )
        # A small broadcast view can represent a huge tensor, so reserve the result separately.
        result_bytes += encoding.estimate_encoding_memory(plan.shape, plan.dtype)
        limits.reserve(MemoryCategory.RESULT, result_bytes, "The result")
        execution_cost += (
            0 if tensor.context is None else tensor.context.data.size * FLOAT64.itemsize
        )
        execution_cost += estimate_execution_cost(plan, tensor.data.size)
        limits.announce_work(
            result_bytes * encoding.relative_cost + execution_cost,
            holds_gil=encoding.relative_cost > 1,
        )
        result = Tensor(plan.run(tensor.data, tensor.mask), plan.columns)
        tensor_results.append(TensorResult(options, tensor, plan, result))
        return result

    if isinstance(batch, dict):
        limits.announce_work(len(batch) * MEMBER_COST, holds_gil=True)
    elif not isinstance(batch, Tensor):
        limits.announce_work(
            estimate_matching_cost(resolved.normalizer, options.member), holds_gil=True
        )
    result = transform_batch(resolved.normalizer, batch, options, run_within_limits)
    if isinstance(result, map):  # The parts of a table.
        result = list(result)
    nbytes = tensor_results[-1].tensor.data.nbytes if tensor_results else 0
    if (
        sampler
        and options.direction == "apply"
        and sampler.should_sample(resolved.version_key.name, nbytes)
    ):
        for tensor_result in tensor_results:
            sample_source = resolved.version_key, resolved.normalizer, tensor_result.options.member
            if tensor_result.plan.unseen_count is None:
                sampler.add_sample(*sample_source, _replace_call_markers(tensor_result))
            else:
                sampler.add_grouped_sample(
                    *sample_source,
                    tensor_result.tensor,
                    tensor_result.result,
                    tensor_result.plan.unseen_count,
                )
    return result, tensor_results


def _replace_call_markers(tensor_result: TensorResult) -> Tensor:
    """Return the input with NaN for the request's `na`. The sampler handles the normalizer's."""
    tensor = tensor_result.tensor
    markers = tensor_result.options.na
    return replace(tensor, data=replace_markers(tensor.data, markers)) if markers else tensor


def count_unseen_rows(tensor_results: list[TensorResult]) -> int | None:
    """Count the rows that are in no fitted group. Return None if there are no groups."""
    total = None
    for tensor_result in tensor_results:
        if tensor_result.plan.unseen_count is not None:
            total = (total or 0) + tensor_result.plan.unseen_count
    return total


def add_stored_markers(
    read_options: Mapping[str, object], normalizer: Normalizer, options: TransformOptions
) -> Mapping[str, Any]:
    """Return `read_options` with the normalizer's `na` markers added, if the direction is apply."""
    members = normalizer.get_members(None)
    member = next(iter(members.values())) if len(members) == 1 else members.get(options.member)
    if member is None or member.na is None or options.direction != "apply":
        return read_options
    markers = member.na
    if member.keeps_markers:
        markers = tuple(marker for marker in markers if isinstance(marker, str))
    return add_text_markers(read_options, get_marker_texts(markers))


def transform_batch(
    normalizer: Normalizer,
    batch: DecodedBatch,
    options: TransformOptions,
    run: TensorRunner = run_tensor,
) -> Any:
    """Apply or revert a decoded `batch`. The parts of a table are transformed lazily."""
    if isinstance(batch, Tensor):
        return run(normalizer.member(options.member), _with_column_names(batch, options), options)
    if isinstance(batch, dict):
        return _transform_members(normalizer, batch, options, run)
    if isinstance(batch, RecordBody):
        return _transform_records(normalizer, batch, options, run)
    from normserve.data.adapters.table_transform import TableTransform

    if options.columns is not None:
        raise InvalidInput(
            "columns= cannot be used with a table, whose columns are named by its header."
        )
    transform = TableTransform(normalizer.member(options.member), options, run)
    return map(transform, transform.join_if_unsplittable(iter(batch)))


def _transform_members(
    normalizer: Normalizer, batch: dict[str, Tensor], options: TransformOptions, run: TensorRunner
) -> dict[str, Tensor]:
    if options.member is not None or options.columns is not None:
        raise InvalidInput(
            "member= and columns= require a bare tensor, but the data has several tensors."
        )
    if options.context is not None:
        raise InvalidInput("With several tensors, context must be a map by member name too.")
    results = {}
    for name, tensor in batch.items():
        member = normalizer.member(name)
        with prefix_member_errors(name):
            options_for_member = get_member_options(normalizer, name, options)._replace(member=name)
            results[name] = run(member, _with_column_names(tensor, options), options_for_member)
    return results


def _transform_records(
    normalizer: Normalizer, records: RecordBody, options: TransformOptions, run: TensorRunner
) -> RecordBody:
    result = RecordBody([], records.envelope, records.json)

    def run_and_record(
        transformer: Transformer, tensor: Tensor, options: TransformOptions
    ) -> Tensor:
        result.transformed = run(transformer, tensor, options)
        names = tensor.columns or ()
        changed = find_overwritten_columns(transformer, names, len(names), options)
        result.changed_fields = names if changed is None else [names[index] for index in changed]
        return result.transformed

    try:
        member = normalizer.member(options.member)
        result.rows = transform_records(member, records.rows, options, run_and_record)
    except (FeatureMismatch, UnknownMember) as error:
        fitted_columns = {
            name
            for candidate in normalizer.get_members("").values()
            for name in candidate.columns or ()
        }
        if fitted_columns.isdisjoint(records.rows[0]):  # The body may not be intended as records.
            raise type(error)(f"{error} {BODY_FORMS_HINT}") from error
        raise
    return result


def _with_column_names(tensor: Tensor, options: TransformOptions) -> Tensor:
    """Return `tensor` named by `options.columns`, for encodings without column names."""
    columns = tensor.columns or options.columns
    if options.columns not in (None, columns):
        raise InvalidInput("columns= differs from the column names in the data.")
    return tensor if columns is tensor.columns else replace(tensor, columns=columns)
