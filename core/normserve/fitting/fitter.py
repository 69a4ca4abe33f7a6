"""Accumulates batches and summaries into one summary."""

from collections.abc import Mapping
from typing import Any

from normserve.data.tensor import Batch, Tensor
from normserve.errors import InvalidData
from normserve.fitting.batches import BatchStream
from normserve.kinds.registry import select_kind_variant, split_spec
from normserve.limits import Limits, MemoryCategory
from normserve.stats.summary import Summary


class Fitter:
    """Validates `spec` on creation, and then accumulates batches in constant memory."""

    def __init__(self, spec: Mapping[str, Any], limits: Limits | None = None) -> None:
        self._kind, rest = split_spec(spec)
        self._options = self._kind.parse_fit_options(rest)
        self._limits = limits
        self._summary: Summary | None = None

    def add(self, batch: Batch) -> None:
        kind = self._kind
        if isinstance(batch, Tensor):
            if batch.is_empty_list:
                return
            kind = select_kind_variant(kind, batch.groups is not None and not kind.takes_members)
        self._accumulate(kind.summarize(batch, self._options, self._limits))

    def merge(self, summary: Summary) -> None:
        """Merge a `summary` that was computed elsewhere for the same spec."""
        summary.check_options(self._kind.kind, self._kind.get_summary_options(self._options))
        selected_columns = self._options.get("select") or self._options.get("columns")
        if selected_columns := tuple(
            name for name in selected_columns or () if name not in self._options.get("by", ())
        ):
            summary = summary.select_columns(selected_columns, exact=not self._options["select"])
        self._accumulate(summary.inherit_markers(self._options).with_limits(self._limits))

    def _accumulate(self, summary: Summary) -> None:
        summary.check_finite()
        if self._summary:
            summary = self._summary.merge(summary)
            summary.check_finite()
        if self._limits is not None:
            subject = "quantile summary of so many features"
            subject = "summary of so many groups" if summary.has_groups else subject
            self._limits.reserve(MemoryCategory.SUMMARY, summary.nbytes, f"The {subject}")
        self._summary = summary

    @property
    def summary(self) -> Summary:
        if self._summary is None:
            raise InvalidData("There is no data to fit.")
        return self._summary.consolidate()


def summarize_batches(batches: BatchStream, spec: Mapping[str, Any]) -> Summary:
    """Return the merged summary of all `batches`."""
    fitter = Fitter({**spec, **batches.inferred_options})
    for batch in batches:
        with batches.prefix_errors():
            fitter.add(batch)
    return fitter.summary
