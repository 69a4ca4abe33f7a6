"""Computes the per-group statistics of one batch."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from normserve.data.dtypes import FLOAT64
from normserve.data.features import check_column_count
from normserve.data.layout import Ints
from normserve.data.row_groups import Groups, check_group_count
from normserve.data.tables.group_columns import build_missing_groups_error, extract_column_groups
from normserve.data.tensor import Tensor
from normserve.data.transform_options import APPLY
from normserve.engine.groups.names import GroupNames
from normserve.engine.plan import PlanRequest
from normserve.errors import InvalidData, InvalidGroup, InvalidTensor
from normserve.kinds.base import select_columns, summarize_tensor
from normserve.kinds.recipe_fit.stages import run_pipeline
from normserve.kinds.steps.circuit import StepPipeline
from normserve.limits import Limits
from normserve.spec.columns import Columns
from normserve.stats.group_moments import compute_group_moments
from normserve.stats.group_quantiles import GroupQuantiles
from normserve.stats.grouped_summary import (
    GroupCountChecker,
    GroupPart,
    GroupSample,
    GroupStatistics,
)
from normserve.stats.summary import FeatureSummary
from normserve.utils.messages import format_values


def extract_group_columns(tensor: Tensor, by: Columns | None) -> Groups | None:
    """Return the groups in the columns `by` of `tensor`, or None if it has no such column."""
    columns, data = tensor.columns or (), tensor.data
    if not by or set(by).isdisjoint(columns):
        return None
    check_column_count(columns, data.shape, ())
    if data.ndim > 2:
        raise InvalidGroup(
            f"In data of shape {data.shape}, a column has several values per index of axis 0. "
            f"Remove {format_values(by)} from the data, and pass groups=."
        )
    return extract_column_groups(
        columns, by, lambda name: np.atleast_2d(data)[:, columns.index(name)]
    )


def attach_groups(tensor: Tensor, by: Columns | None) -> Tensor:
    """Return `tensor` with validated groups, and without the columns `by`."""
    groups = extract_group_columns(tensor, by)
    if groups is not None:
        if tensor.groups is not None:
            raise InvalidGroup(
                f"The data has the column {format_values(by or ())}, so omit groups=."
            )
        feature_columns = tuple(name for name in tensor.columns or () if name not in (by or ()))
        if (mask := tensor.mask) is not None and mask.ndim < tensor.data.ndim:
            tensor = replace(tensor, mask=mask[..., None])
        tensor = select_columns(tensor, feature_columns, (tensor.data.ndim - 1,), exact=False)
    elif (groups := tensor.groups) is None:
        raise build_missing_groups_error(by, "groups=", (*(tensor.columns or ()), *tensor.left_out))
    check_group_count(len(groups), tensor.data.shape)
    return replace(tensor, groups=groups.align_columns(by, len(by or groups.columns)))


def summarize_groups(
    tensor: Tensor,
    axes: Ints,
    pooled: FeatureSummary,
    pipelines: Mapping[str, StepPipeline],
    limits: Limits | None,
) -> GroupPart:
    """Return the per-group statistics of the outputs of `pipelines` on `tensor`, by label.

    Quantiles are computed if the source with the same label in `pooled` has them.
    """
    groups = tensor.groups
    assert groups is not None
    if 0 in axes:
        raise InvalidTensor(
            "Axis 0 is the group axis, so it cannot be a feature axis too. Move the rows to axis 0."
        )
    if pooled.columns:
        tensor = select_columns(tensor, pooled.columns, axes, exact=False)
    sources = [pooled.sources[label] for label in pipelines]
    feature_count = sum(math.prod(source.moments.shape) for source in sources)
    check_count = GroupCountChecker(
        limits, feature_count, any(source.quantiles for source in sources)
    )
    names, rows = GroupNames.from_groups(groups, check_count)
    statistics = {}
    for (label, pipeline), source in zip(pipelines.items(), sources, strict=True):
        values, mask = run_pipeline(pipeline, tensor, axes)
        arguments = values, axes, mask, rows, len(names)
        statistics[label] = GroupStatistics(
            compute_group_moments(*arguments),
            GroupQuantiles.from_array(*arguments) if source.quantiles else None,
        )
    return GroupPart(
        names, statistics, GroupSample.from_array(tensor.data, axes, tensor.mask, rows)
    )


def summarize_normalized_sample(
    pipeline: StepPipeline, sample: GroupSample, pooled: FeatureSummary
) -> FeatureSummary | None:
    """Return the summary of `sample` after `pipeline`, or None if a step is samplewise."""
    if not len(sample.rows) or any(step.is_samplewise for step in pipeline.steps):
        return None
    values, axes = sample.values, tuple(range(1, sample.values.ndim))
    request = PlanRequest.from_call(values, APPLY)
    plan = (
        pipeline.plan(request, FLOAT64, axes, pipeline.bare_route("apply"))
        if axes
        else pipeline.plan_alike(request, FLOAT64, ())
    )
    try:
        result = plan.with_group_rows(sample.rows, 0).run(values)
    except InvalidData:  # A sparse group's values are outside the domain of the pooled steps.
        return None
    tensor = Tensor(np.where(np.isinf(result), np.nan, result), pooled.columns)
    return summarize_tensor(pooled.kind, {}, tensor, axes, with_quantiles=False, is_selected=True)
