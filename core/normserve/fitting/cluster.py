"""Fits on Dask, whose scheduler distributes and retries the tasks."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import dask

from normserve.fitting.batches import BatchStream
from normserve.fitting.fitter import summarize_batches
from normserve.spec.options import Spec
from normserve.stats.summary import Summary
from normserve.utils.messages import format_value, prefix_errors

_FAN_IN = 8


def summarize_parts(
    parts: Iterable[tuple[Any, Any]],
    spec: Spec,
    read_options: Spec,
    groups: Sequence[Any] | None = None,
    group: Any = None,
) -> Summary:
    """Summarize each (data, mask) pair of `parts` in a task, and merge the summaries in a tree.

    `groups` has one entry per part. `group` applies to all parts.
    """
    summarize = partial(_summarize_part, spec=spec, read_options=read_options, group=group)
    level = [
        dask.delayed(summarize)(data, mask, groups and groups[index], index + 1)
        for index, (data, mask) in enumerate(parts)
    ]
    while len(level) > 1:
        level = [
            dask.delayed(_merge_summaries)(*level[start : start + _FAN_IN])
            for start in range(0, len(level), _FAN_IN)
        ]
    summary: Summary = level[0].compute()[1]
    return summary


def _summarize_part(
    data: Any, mask: Any, groups: Any, number: int, spec: Spec, read_options: Spec, group: Any
) -> tuple[str, Summary]:
    is_file = isinstance(data, Path)
    error_prefix = f"In {format_value(str(data))}" if is_file else f"In block {number}"
    with nullcontext() if is_file else prefix_errors(error_prefix):
        batches = BatchStream(data, mask, spec, read_options, groups=groups, group=group)
        return error_prefix, summarize_batches(batches, spec).compact()


def _merge_summaries(*parts: tuple[str, Summary]) -> tuple[str, Summary]:
    first, merged = parts[0]
    for error_prefix, summary in parts[1:]:
        with prefix_errors(error_prefix):
            merged = merged.merge(summary)
    return first, merged.compact()
