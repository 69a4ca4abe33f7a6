"""Fitting: batches become summaries, summaries merge, and a summary becomes a normalizer."""

from typing import Any

from normserve.data.adapters import DASK_ADAPTER, get_adapter
from normserve.data.markers import add_markers
from normserve.fitting.batches import (
    BatchStream,
    create_fit_reader,
    get_read_markers,
    pop_read_options,
)
from normserve.fitting.fitter import Fitter, summarize_batches
from normserve.kinds.registry import select_kind_variant, split_spec
from normserve.normalizer import Normalizer
from normserve.stats.summary import Summary
from normserve.utils.messages import check_type


def fit(
    data: Any,
    *,
    mask: Any = None,
    item: int | str | None = None,
    groups: Any = None,
    group: Any = None,
    **spec: Any,
) -> Normalizer:
    """Fit a normalizer on an array, a frame, records, a map of members, a path, or many of those.

    `spec` is the `kind` and its options; `select` fits only some of the named columns. NaN, and
    elements where `mask` is 0, are ignored. `item` selects the inputs from each batch of a data
    loader, by index or by key. A Dask collection is summarized on its workers.

    With `by`, one or more key columns, each group of rows gets separate statistics. For an array,
    pass one key per row in `groups`, or one `group` for all rows.

    >>> fit([[1.0, 10.0], [3.0, 30.0]], kind="minmax").apply([2.0, 30.0]).tolist()
    [0.5, 1.0]
    """
    return from_summary(summarize(data, mask=mask, item=item, groups=groups, group=group, **spec))


def summarize(
    data: Any,
    *,
    mask: Any = None,
    item: int | str | None = None,
    groups: Any = None,
    group: Any = None,
    **spec: Any,
) -> Summary:
    """Return a mergeable summary of `data`. `fit` is `from_summary` of this."""
    read_options = pop_read_options(spec)
    spec = add_markers(spec, get_read_markers(read_options))
    adapter = get_adapter(data)
    if (
        item is not None
        or not adapter.is_lazy(data)
        or not (groups is None or adapter is DASK_ADAPTER)
    ):
        batches = BatchStream(data, mask, spec, read_options, item=item, groups=groups, group=group)
        return summarize_batches(batches, spec)
    from normserve.fitting.cluster import summarize_parts

    spec |= adapter.infer_fit_options(data, create_fit_reader(spec, read_options))
    Fitter(spec)  # Validate the spec once here, instead of in each task.
    reader = create_fit_reader(spec, read_options)
    part_groups = None if groups is None else DASK_ADAPTER.split_lazy_groups(data, groups, reader)
    return summarize_parts(
        adapter.split_lazy_batches(data, mask, reader), spec, read_options, part_groups, group
    )


def from_summary(summary: Summary) -> Normalizer:
    """Return the normalizer that is fitted from `summary`."""
    check_type("summary", summary, Summary)
    kind, _ = split_spec({"kind": summary.kind})
    return select_kind_variant(kind, summary.has_groups).from_summary(summary.finalize())
