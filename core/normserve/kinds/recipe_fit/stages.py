"""Plans and computes the statistics that each fitted step of a recipe needs, in one pass.

Fixed steps run on the data until a column reaches a fitted step. A fitted `fill` is an exception:
it changes only missing values, which are counted and added afterwards.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from normserve.data.dtypes import FLOAT64, Array
from normserve.data.layout import Ints
from normserve.data.tensor import Tensor
from normserve.data.transform_options import APPLY
from normserve.engine.form import UNBOUNDED, AffineForm
from normserve.engine.plan import Plan, PlanRequest
from normserve.errors import InvalidSpec
from normserve.kinds.base import FeatureKind
from normserve.kinds.fill import Fill
from normserve.kinds.maxabs import MaxAbs
from normserve.kinds.minmax import MinMax
from normserve.kinds.robust import Robust
from normserve.kinds.standardize import Standardize
from normserve.kinds.steps.circuit import StepPipeline
from normserve.kinds.steps.step import Step, collect_sample_axes
from normserve.spec.columns import Columns
from normserve.spec.options import Spec
from normserve.stats.moments import Moments
from normserve.stats.quantiles import Quantiles
from normserve.stats.summary import FeatureSummary

# Moments propagate through these kinds exactly, without quantiles.
_AFFINE_KINDS = (Standardize, MinMax, MaxAbs, Robust)
# Elements per chunk: enough to amortize the overhead of a summary, with 16 MiB of scratch.
_CHUNK_SIZE = 2**21


class UnfittedStep(NamedTuple):
    kind: type[FeatureKind]
    options: Spec


class Stage(NamedTuple):
    """The plan for fitting one step."""

    column_indices: Array
    # The earlier fixed steps that run on the data.
    data_steps: list[Step]
    # The column indices, by label, of the earlier steps that the summary is propagated through.
    propagated_steps: dict[str, Array]
    # For each column, whether any of the propagated steps is not affine.
    is_nonlinear: Array
    needs_quantiles: bool

    @property
    def source_key(self) -> tuple[object, ...]:
        """A key that is equal for two stages if they can share one summary."""
        return self.column_indices.tobytes(), *(step.label for step in self.data_steps)


def plan_stages(
    step_columns: Mapping[str, Array],
    fixed_steps: Mapping[str, Step],
    unfitted: Mapping[str, UnfittedStep],
    width: int,
) -> dict[str, Stage]:
    """Return the stage of each `unfitted` step that has columns.

    Raise `InvalidSpec` if the recipe cannot be fitted in one pass.
    """
    # Per column, whether its values, or only its missing values, depend on a fitted step so far.
    is_fitted, awaits_fill, is_nonlinear = np.zeros((3, width), bool)
    mixing_labels = np.full(width, "", object)
    data_steps: list[Step] = []
    propagated: dict[str, Array] = {}
    stages = {}
    for label, indices in step_columns.items():
        step = fixed_steps.get(label)
        if step is None and indices.size:
            if mixing_label := next(filter(None, mixing_labels[indices]), None):
                raise InvalidSpec(
                    f"In {label}: The step cannot be fitted in one pass, because the samplewise "
                    f"{mixing_label} follows an earlier fitted step. Set the parameters of one of "
                    "the two fitted steps."
                )
            stages[label] = _create_stage(
                unfitted[label], indices, data_steps, propagated, is_nonlinear
            )
        only_fills, is_affine = _classify_step(step or unfitted[label])
        if step is None and only_fills:
            awaits_fill[indices] = True
        elif step is None:
            is_fitted[indices] = True
        elif step.is_samplewise and (is_fitted | awaits_fill)[indices].any():
            is_fitted[indices] = True
            mixing_labels[indices] = label
        elif isinstance(step.normalizer, Fill) and not only_fills:
            is_fitted[indices] |= awaits_fill[indices]
        if step is not None:
            is_disabled = is_fitted[indices] | (awaits_fill[indices] & only_fills)
            data_steps.append(step._replace(column_indices=np.where(is_disabled, -1, indices)))
        if not only_fills:
            propagated[label] = np.where(is_fitted[indices], indices, -1)
            is_nonlinear[indices] |= is_fitted[indices] & (not is_affine)
    return stages


def _classify_step(step: Step | UnfittedStep) -> tuple[bool, bool]:
    """Return whether `step` changes only missing values, and whether it is affine."""
    if isinstance(step, UnfittedStep):
        is_plain = step.options["clip"] is None
        return is_plain and step.kind is Fill, is_plain and step.kind in _AFFINE_KINDS
    if step.is_samplewise:
        return False, False
    forms = step.normalizer.build_forms("apply")
    only_fills = isinstance(step.normalizer, Fill) and len(forms) == 1
    is_affine = all(
        isinstance(form, AffineForm) and form.clip == form.input_clip == UNBOUNDED for form in forms
    )
    return only_fills, is_affine


def _create_stage(
    step: UnfittedStep,
    indices: Array,
    data_steps: list[Step],
    propagated: dict[str, Array],
    is_nonlinear: Array,
) -> Stage:
    # The last entry is for index -1, which marks a column that a step is disabled for.
    is_input = np.zeros(len(is_nonlinear) + 1, bool)
    is_input[indices] = True
    is_required = is_input.copy()
    upstream_steps = []
    for earlier in data_steps[::-1]:
        if is_required[earlier.column_indices].any():
            upstream_steps.append(earlier)
            is_required[earlier.column_indices] |= earlier.is_samplewise
    return Stage(
        indices,
        upstream_steps[::-1],
        {label: columns for label, columns in propagated.items() if is_input[columns].any()},
        is_nonlinear[indices],
        step.kind.needs_quantiles(step.options) or bool(is_nonlinear[indices].any()),
    )


def summarize_stages(
    stages: Mapping[str, Stage], raw: FeatureSummary, tensor: Tensor, axes: Ints
) -> dict[str, FeatureSummary]:
    """Return the summaries that `stages` need, each under the label of its first stage."""
    labels_by_source: dict[object, list[str]] = {}
    for label, stage in stages.items():
        labels_by_source.setdefault(stage.source_key, []).append(label)
    summaries = {}
    for labels in labels_by_source.values():
        stage = stages[labels[0]]
        pipeline = StepPipeline(
            stage.data_steps, raw.moments.shape, raw.columns, stage.column_indices
        )
        with_quantiles = any(stages[label].needs_quantiles for label in labels)
        moments, quantiles = _measure_output(pipeline, raw.moments, tensor, axes, with_quantiles)
        columns = pipeline.named(stage.column_indices)
        summaries[labels[0]] = FeatureSummary(raw.kind, {}, columns, raw.ranks, moments, quantiles)
    return summaries


def find_mixed_columns(
    stages: Mapping[str, Stage], raw: FeatureSummary, tensor: Tensor, axes: Ints, has_fill: bool
) -> Columns:
    """Return the names of the columns that affect the statistics of other columns in `stages`."""
    if not (tensor.columns and stages):
        return ()
    if not axes:
        return tensor.columns if has_fill else ()
    width = len(tensor.columns)
    # The last entry is for index -1, which marks a column that a step is disabled for.
    is_mixed = np.zeros(width + 1, bool)
    for stage in stages.values():
        has_values = np.append(raw.moments.count.reshape(-1, width).any(0), False)
        for step in stage.data_steps:
            if isinstance(step.normalizer, Fill):
                has_values[step.column_indices] = True
            elif step.is_samplewise and axes[-1] in step.normalizer.get_unsplittable_axes(
                tensor.data.shape
            ):
                is_mixed[step.column_indices] |= has_values[step.column_indices]
    return tuple(compress(tensor.columns, is_mixed))


def _measure_output(
    pipeline: StepPipeline, raw: Moments, tensor: Tensor, axes: Ints, with_quantiles: bool
) -> tuple[Moments, Quantiles | None]:
    """Return the statistics of the output of `pipeline` on `tensor`, computed in chunks."""
    moments, quantiles = [], None
    if not pipeline.steps:
        moments.append(raw.map(lambda array: array[..., pipeline.outputs]) if axes else raw)
    needs_data = pipeline.steps or with_quantiles
    chunks = _iter_output_chunks(pipeline, tensor, axes) if needs_data else ()
    for values, mask in chunks:
        if pipeline.steps:
            moments.append(Moments.from_array(values, axes, mask))
        if with_quantiles:
            chunk_quantiles = Quantiles.from_array(values, axes, mask)
            quantiles = chunk_quantiles if quantiles is None else quantiles.merge(chunk_quantiles)
    return Moments.from_parts(moments), quantiles


def run_pipeline(pipeline: StepPipeline, tensor: Tensor, axes: Ints) -> tuple[Array, Array | None]:
    """Return the complete output of `pipeline` on `tensor`, with its mask."""
    return next(
        _iter_output_chunks(pipeline, tensor, axes, extra_unsplit_axes=range(tensor.data.ndim))
    )


def _iter_output_chunks(
    pipeline: StepPipeline, tensor: Tensor, axes: Ints, extra_unsplit_axes: Iterable[int] = ()
) -> Iterator[tuple[Array, Array | None]]:
    """Yield the output of `pipeline` in chunks, with masks. Chunks reuse one buffer."""
    data, outputs = tensor.data, pipeline.outputs
    unsplit_axes = {*axes, *collect_sample_axes(pipeline.steps, data.shape), *extra_unsplit_axes}
    prepared: dict[Ints, tuple[Plan, Array]] = {}
    for index in iter_chunk_indices(data.shape, unsplit_axes):
        chunk = data[index]
        mask = None if tensor.mask is None else tensor.mask[index]
        if pipeline.steps:
            valid_mask = None if mask is None else np.broadcast_to(mask, chunk.shape)
            if chunk.shape not in prepared:
                prepared[chunk.shape] = _prepare_plan(pipeline, chunk, valid_mask, axes)
            plan, scratch = prepared[chunk.shape]
            chunk = plan.run(chunk, valid_mask, scratch)
        elif pipeline.moves_columns:
            chunk = chunk.take(outputs, axes[-1])
        if mask is not None and axes and mask.shape[axes[-1]] > 1:
            mask = mask.take(outputs, axes[-1])
        yield chunk, mask


def iter_chunk_indices(shape: Ints, unsplit_axes: set[int]) -> Iterator[tuple[Any, ...]]:
    """Yield indices that split the longest axis of `shape` that is not in `unsplit_axes`."""
    splittable = [axis for axis in range(len(shape)) if axis not in unsplit_axes]
    if not splittable or 0 in shape:
        yield (...,)
        return
    axis = max(splittable, key=shape.__getitem__)
    step = max(1, shape[axis] * _CHUNK_SIZE // int(np.prod(shape)))
    for start in range(0, shape[axis], step):
        yield (*[slice(None)] * axis, slice(start, start + step))


def _prepare_plan(
    pipeline: StepPipeline, chunk: Array, mask: Array | None, axes: Ints
) -> tuple[Plan, Array]:
    shape = list(chunk.shape)
    if axes:
        shape[axes[-1]] = len(pipeline.outputs)
    scratch = np.empty_like(chunk, FLOAT64, shape=shape, subok=False)
    request = PlanRequest.from_call(chunk, APPLY._replace(mask=mask, out=scratch))
    if not axes:
        return pipeline.plan_alike(request, FLOAT64, ()), scratch
    return pipeline.plan(request, FLOAT64, axes, pipeline.bare_route("apply")), scratch
