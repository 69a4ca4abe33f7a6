"""Chooses how steps run over buffers: fused in one compiled pass, or staged in NumPy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from normserve.data.dtypes import DType
from normserve.data.layout import NEW_AXIS, LayoutClass
from normserve.engine.form import Form, SampleForm, prepare
from normserve.engine.fused import FusedPass
from normserve.engine.groups.form import DirectPass, needs_group_rows
from normserve.engine.operands import Operands, Pass
from normserve.engine.samples.compiled import SamplePass
from normserve.engine.samples.context import ContextForm, ContextPass
from normserve.engine.staged import StagedPass
from normserve.engine.steps import align_markers


def plan_pass(
    forms: Sequence[Form], operands: Operands, source: DType, target: DType
) -> Pass | None:
    """Return the pass for steps that broadcast against the operands, or None if those are empty."""
    if not operands.source.size:
        return None
    if operands.marker_form is not None:
        forms = [align_markers(operands.marker_form, operands), *forms]
        operands = replace(operands, marker_form=None)
    if any(isinstance(form, ContextForm) for form in forms):
        later = partial(plan_pass, operands=operands, source=source, target=target)
        return ContextPass(forms, operands.source.shape, later)
    work, forms = prepare(forms, source, target)
    rank, order = operands.source.rank, None
    whole = {axis for form in forms if isinstance(form.core, SampleForm) for axis in form.core.axes}
    if whole or not rank:
        # A block holds whole samples when their axes come last.
        order = (NEW_AXIS, *sorted(range(rank), key=whole.__contains__))
    elif operands.target.layout_class is not LayoutClass.SIMPLE and not needs_group_rows(forms):
        # Writing in memory order makes one straight pass of two layouts that are permuted alike.
        # With groups, rows stay whole instead, so that each one's parameters are fetched once.
        order = operands.target.memory_order
    sample_size = math.prod(operands.source.shape[axis] for axis in whole)
    if order is not None:
        operands, forms = operands.permute_axes(order), [form.rearranged(order) for form in forms]
    forms = [replace(form, table=np.ascontiguousarray(form.table)) for form in forms]
    is_lone = len(forms) == 1 and operands.source.shape == operands.target.shape
    fused = FusedPass.of(forms[0], operands, source, target) if is_lone else None
    sampled = SamplePass.try_create(forms[0], operands, source, target) if is_lone else None
    direct = DirectPass.try_create(forms[0], operands, source, target) if is_lone else None
    return fused or sampled or direct or StagedPass(forms, operands, work, sample_size)
