"""The base class of the kinds without parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from normserve.data.adapters.column_matching import has_default_labels, should_match_by_name
from normserve.data.features import Shape, check_column_count, match_columns
from normserve.data.layout import Ints
from normserve.data.tensor import Batch, Tensor
from normserve.engine.operands import Operands
from normserve.engine.plan import PlanRequest
from normserve.errors import FeatureMismatch
from normserve.kinds.base import Kind, prepare_fit_input
from normserve.kinds.per_feature import describe_mismatch
from normserve.limits import Limits
from normserve.spec.columns import Columns
from normserve.spec.options import Spec
from normserve.stats.summary import ColumnSummary, Summary
from normserve.utils.messages import format_values


class StatelessKind(Kind):
    """A kind without parameters. If `columns` is set, it applies to those of the last axis.

    Its fit only records the data's column names.
    """

    can_be_step = True
    summary_class = ColumnSummary

    @property
    def feature_shape(self) -> Ints:
        return (len(self.columns),) if self.columns else ()

    def get_unsplittable_axes(self, shape: Ints) -> Ints:
        return get_last_axis(shape) if self.columns else ()

    @classmethod
    def is_fittable(cls) -> bool:
        return True

    @classmethod
    def is_fully_specified(cls, spec: Mapping[str, Any]) -> bool:
        return True

    @classmethod
    def get_fit_axes(cls, shape: Ints, fit_options: Spec) -> Ints:
        return get_last_axis(shape) if fit_options["select"] or fit_options["columns"] else ()

    @classmethod
    def summarize(cls, batch: Batch, fit_options: Spec, limits: Limits | None) -> ColumnSummary:
        return cls.summarize_columns(batch, fit_options)

    @classmethod
    def summarize_columns(cls, batch: Batch, fit_options: Spec) -> ColumnSummary:
        """Return the summary of `batch` without reading its values."""
        summary = ColumnSummary(cls.kind, cls.get_summary_options(fit_options))
        is_selected = bool(fit_options["select"] or fit_options["columns"])
        names = batch.columns if isinstance(batch, Tensor) else None
        if not is_selected and (not names or has_default_labels(names)):
            return summary
        tensor = cls._get_fit_input(batch, fit_options)
        return replace(summary, columns=tensor.columns, left_out=tensor.left_out)

    @classmethod
    def from_summary(cls, summary: Summary) -> Self:
        if not isinstance(summary, ColumnSummary):  # Stored pickles hold the base class.
            return cls.from_spec(summary.options)
        normalizer = cls.from_spec(summary.options | {"columns": summary.columns})
        if not summary.left_out:
            return normalizer
        warning = (
            f"Left out, as they are not numeric features: {format_values(summary.left_out, 64)}."
        )
        return replace(normalizer, warnings=(warning,))

    @classmethod
    def _get_fit_input(cls, batch: Batch, fit_options: Spec) -> Tensor:
        """Return the selected columns of `batch`."""
        return prepare_fit_input(
            cls.kind, batch, fit_options, lambda shape, _: get_last_axis(shape), None
        )[0]

    def _fix_width(self, shape: Shape) -> Shape:
        """Return `shape` with the number of `columns` as its last length, if `columns` is set."""
        return (*shape[:-1], len(self.columns)) if self.columns else shape

    def _match_columns(
        self, request: PlanRequest, operands: Operands, *, allows_subset: bool
    ) -> tuple[Operands, Columns | None]:
        """Return `operands` for the fitted columns of `request`, and the result's column names."""
        shape, names = request.layout.shape, request.columns
        if not self.columns or shape == (0,):
            return operands, names or self.columns
        axes = get_last_axis(shape)
        if names is None or not should_match_by_name(names, self.columns):
            if shape[-1:] != self.feature_shape:
                raise FeatureMismatch(describe_mismatch(shape, axes, self.feature_shape, -1, False))
            return operands, names or self.columns
        check_column_count(names, shape, axes)
        is_apply = request.direction == "apply"
        match = match_columns(
            self.column_indices,
            names,
            in_fitted_order=is_apply,
            subset=request.subset or not is_apply,
            keep_extra=request.keep_extra,
        )
        if not allows_subset and (missing := [name for name in self.columns if name not in names]):
            raise FeatureMismatch(
                f"This {self.kind} is samplewise, so it needs all of its columns, but "
                f"{format_values(missing)} are missing."
            )
        operands = replace(
            operands,
            column_axis=axes[-1],
            order=match.order,
            passthrough_mask=match.passthrough_mask,
        )
        return operands, match.columns


def get_last_axis(shape: Ints) -> Ints:
    """Return the index of the last axis of `shape` as a tuple, which is empty for a scalar."""
    return tuple(range(len(shape)))[-1:]
