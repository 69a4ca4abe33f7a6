"""The base classes of all kinds, and the functions that prepare and summarize a fit's input."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np

from normserve.data.dtypes import Array, Floats, check_real_dtype
from normserve.data.features import (
    check_column_count,
    describe_features,
    find_column_indices,
    find_column_permutation,
    match_columns,
)
from normserve.data.layout import Ints
from normserve.data.markers import replace_markers
from normserve.data.tensor import Batch, Tensor, get_mask_broadcast_shape
from normserve.data.transform_options import Direction
from normserve.engine.form import AffineForm, Form
from normserve.engine.operands import Operands
from normserve.engine.plan import PlanRequest
from normserve.errors import InvalidData, InvalidSpec, NotRevertible, UnknownMember
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.spec.columns import Columns, parse_columns
from normserve.spec.frozen_spec import parse_field
from normserve.spec.options import Spec, get_clip_bounds, parse_value
from normserve.stats.moments import Moments
from normserve.stats.profile import compute_profile
from normserve.stats.quantiles import Quantiles
from normserve.stats.summary import FeatureSummary, Summary
from normserve.utils.messages import format_value, format_values


class Kind(Normalizer):
    """The base class of all kinds. Its class methods implement the fit."""

    # The type that `summarize` returns, which also determines the stored format of a summary.
    summary_class: ClassVar[type[Summary]] = Summary
    # Whether a batch is a map from member names to tensors, and whether it can be a table.
    takes_members: ClassVar[bool] = False
    fits_tables: ClassVar[bool] = False
    # Whether it can be a step or a branch of a recipe.
    can_be_step: ClassVar[bool] = False
    # Whether a fit validates the data, although its summary has no statistics.
    checks_data: ClassVar[bool] = False
    # Whether it is a recipe, whose spec contains the specs of its steps.
    has_steps: ClassVar[bool] = False

    @classmethod
    def parse_fit_options(cls, spec: Mapping[str, Any]) -> Spec:
        """Parse the fit options in `spec`, which has no `kind` key, and fill in the defaults."""
        if not cls.is_fittable():
            raise InvalidSpec(
                f"{cls.kind} cannot be fitted. Create it from a spec with its parameters."
            )
        select = spec.get("select")
        cls._check_keys({key: value for key, value in spec.items() if key != "select"})
        parsed: Spec = {
            "select": None if select is None else parse_value("select", parse_columns, select)
        }
        if parsed["select"] == ():
            raise InvalidSpec("select must name at least one column.")
        for name, field in cls.get_spec_fields().items():
            if not field.metadata["parameter"]:
                parsed[name] = parse_field(name, field, spec.get(name, field.default))
            elif name in spec:
                raise InvalidSpec(
                    f"{name} is a fitted parameter, so it cannot be passed to a fit. Remove it, or "
                    "create the normalizer from the spec alone, without data."
                )
        for name in ("dimensions", "na"):  # Omitted if unset, to match stored summaries.
            if parsed.get(name) is None:
                parsed.pop(name, None)
        parsed.pop("empty_columns", None)  # The fit determines them.
        return parsed

    @classmethod
    def get_summary_options(cls, fit_options: Spec) -> Spec:
        """Return the `fit_options` that two summaries must share. Columns are matched by name."""
        return {
            key: value for key, value in fit_options.items() if key not in ("columns", "select")
        }

    @classmethod
    def is_fittable(cls) -> bool:
        """Return whether the kind can learn its parameters from data."""
        return False

    @classmethod
    def is_fully_specified(cls, spec: Mapping[str, Any]) -> bool:
        """Return whether `spec` has no parameters left to fit."""
        fields = cls.get_spec_fields()
        return not cls.is_fittable() or any(
            fields[key].metadata["parameter"] for key in spec if key in fields
        )

    @classmethod
    def get_fit_axes(cls, shape: Ints, fit_options: Spec) -> Ints:
        """Return the feature axes of data of `shape`. A batch may be split along other axes."""
        raise NotImplementedError

    @classmethod
    def summarize(cls, batch: Batch, fit_options: Spec, limits: Limits | None) -> Summary:
        """Return the summary of one `batch`."""
        raise NotImplementedError

    @classmethod
    def from_summary(cls, summary: Any) -> Self:
        """Return the normalizer for a finalized `summary` of this kind."""
        raise NotImplementedError


_NO_FEATURES = np.zeros((), bool)


class FeatureKind(Kind):
    """A kind with an elementwise formula and per-feature parameters."""

    has_features = True
    summary_class = FeatureSummary
    # The number of axes that each parameter has before the feature axes.
    leading_axis_count: ClassVar[int] = 0

    @abstractmethod
    def forward_form(self) -> Form:
        """Return the form of apply, before `clip`."""

    def backward_form(self) -> Form:
        """Return the form of revert. The default is the inverse of an affine `forward_form`."""
        form = self.forward_form()
        if not isinstance(form, AffineForm):
            raise NotRevertible(f"A {self.kind} cannot be reverted.")
        return form.inverse()

    def build_forms(self, direction: Direction) -> tuple[Form, ...]:
        return self._apply_forms if direction == "apply" else self._revert_forms

    # Both are cached, so that planning a subset of columns takes time only for that subset.
    @cached_property
    def _apply_forms(self) -> tuple[Form, ...]:
        return (replace(self.forward_form(), clip=get_clip_bounds(self.clip)),)

    @cached_property
    def _revert_forms(self) -> tuple[Form, ...]:
        return (self.backward_form(),)

    def get_parameter_table(self) -> dict[str, Floats]:
        """Return each parameter. Of one with many rows, such as `quantiles`, return three rows."""
        table: dict[str, Floats] = {}
        for name, values in self.parameters.items():
            rows = values.reshape(-1, math.prod(self.feature_shape))
            selected_rows = {"lowest": rows[0], "middle": rows[len(rows) // 2], "highest": rows[-1]}
            table |= {name: rows[0]} if len(rows) == 1 else selected_rows
        return table

    def get_normalized_moments(self, mean: Floats, std: Floats) -> tuple[Any, Any]:
        if not isinstance(form := self.forward_form(), AffineForm):
            return super().get_normalized_moments(mean, std)
        table = form.table.reshape(4, -1)
        _, scale, gain, _ = table
        return form.run(mean.copy(), table), std * np.abs(gain / scale)

    @property
    def parameters(self) -> dict[str, Floats]:
        """The parameter arrays by name."""
        fields = self.get_spec_fields().values()
        return {
            field.name: getattr(self, field.name) for field in fields if field.metadata["parameter"]
        }

    def _check_parameter(self, name: str, is_valid: Array, requirement: str) -> None:
        """Raise if `is_valid` is false for any feature of the parameter `name`."""
        if not np.all(is_valid):
            is_invalid = ~np.asarray(is_valid)
            value = format_value(getattr(self, name)[..., is_invalid][..., 0].tolist())
            error_class = InvalidSpec if self.summary is None else InvalidData
            raise error_class(
                f"{name} must be {requirement}, but is {value} for "
                f"{describe_features(is_invalid, self.columns)}."
            )

    def _check_columns(self) -> None:
        shape = self.feature_shape
        if self.columns is not None and shape[-1:] != (len(self.columns),):
            width = f"{shape[-1]} features" if shape else "no feature axis"
            raise InvalidSpec(f"There are {len(self.columns)} column names, but {width}.")

    @classmethod
    def fitted(
        cls, summary: FeatureSummary, unscaled: Array = _NO_FEATURES, **parameters: Any
    ) -> Self:
        """Create the normalizer, with a warning for the `unscaled` features, which divide by 1."""
        warnings: tuple[str, ...] = (
            (format_constant_warning(unscaled, summary.columns),) if np.any(unscaled) else ()
        )
        return cls(
            **summary.options,
            **parameters,
            columns=summary.columns,
            empty_columns=summary.empty_columns or None,
            summary=summary,
            quantiles_exact=summary.quantiles.is_exact if summary.quantiles else None,
            warnings=warnings + build_column_warnings(summary),
        )

    @classmethod
    def is_fittable(cls) -> bool:
        return True

    @classmethod
    def summarize(cls, batch: Batch, fit_options: Spec, limits: Limits | None) -> Summary:
        tensor, axes = prepare_fit_input(cls.kind, batch, fit_options, cls.get_fit_axes, limits)
        options = cls.get_summary_options(fit_options)
        return summarize_tensor(
            cls.kind,
            options,
            tensor,
            axes,
            with_quantiles=cls.needs_quantiles(options),
            is_selected=bool(fit_options["columns"] or fit_options["select"]),
        )

    @classmethod
    def needs_quantiles(cls, fit_options: Spec) -> bool:
        return False

    def _bind_columns(
        self, request: PlanRequest, operands: Operands, axes: Ints
    ) -> tuple[Sequence[Form], Operands, Columns | None]:
        """Align the forms and `operands` with `request.columns`. Also return the result's names."""
        forms = self.build_forms(request.direction)
        if request.columns is not None:
            check_column_count(request.columns, operands.source.shape, axes)
        if request.columns is None or self.columns is None or request.columns == self.columns:
            return forms, operands, request.columns or self.columns
        is_apply = request.direction == "apply"
        match = match_columns(
            self.column_indices,
            request.columns,
            in_fitted_order=is_apply,
            subset=request.subset or not is_apply,
            keep_extra=request.keep_extra,
        )
        operands = replace(
            operands,
            column_axis=axes[-1],
            order=match.order,
            passthrough_mask=match.passthrough_mask,
        )
        return [form.take(match.features) for form in forms], operands, match.columns


def _find_long_integer_columns(
    names: Columns, data: Array, axes: Ints, moments: Moments
) -> Columns:
    """Return the `names` of integer columns that exceed 2^53, which are probably ids."""
    if not names or data.dtype.itemsize < 8:
        return ()
    largest = np.maximum(-moments.min, moments.max)
    # Tables arrive as float64, where an id looks like any large number. No id exceeds 128 bits.
    candidates = np.flatnonzero((largest >= 2.0**53) & (largest < 2.0**128))
    return tuple(
        names[index] for index in candidates if not np.any(data.take(index, axes[0]) % 1 > 0)
    )


def build_column_warnings(summary: FeatureSummary) -> tuple[str, ...]:
    """Return the warnings about columns that were dropped, or that probably should be."""
    empty = set(summary.empty)
    cases = {
        "Left out, as they are not numeric features": [
            name for name in summary.left_out if name not in empty
        ],
        "Left out, as they have no values": [name for name in summary.left_out if name in empty],
        "Rounded, as they are whole numbers past 2^53. If they are ids, select the other columns": (
            summary.long_integers
        ),
    }
    return tuple(f"{case}: {format_values(names, 64)}." for case, names in cases.items() if names)


def format_constant_warning(constant: Array, columns: Columns | None) -> str:
    return (
        f"Constant, so divided by 1 instead of by a spread: {describe_features(constant, columns)}."
    )


def prepare_fit_input(
    kind: str,
    batch: Batch,
    fit_options: Spec,
    get_fit_axes: Callable[[Ints, Spec], Ints],
    limits: Limits | None,
) -> tuple[Tensor, Ints]:
    """Validate `batch`. Return its selected columns with a boolean mask, and the feature axes."""
    if not isinstance(batch, Tensor):
        raise UnknownMember(
            f"A {kind} is fitted on one tensor, but got a map with the keys "
            f"{format_values(batch)}. For several tensors, use kind=multi."
        )
    columns, select = fit_options["columns"], fit_options["select"]
    data, mask, names = batch.data, batch.mask, batch.columns or columns
    check_real_dtype(data.dtype)
    axes = get_fit_axes(data.shape, fit_options)
    feature_shape = tuple(data.shape[axis] for axis in axes)
    if 0 in feature_shape:
        raise InvalidData(f"There are no features to fit: the data has the shape {data.shape}.")
    if limits is not None:
        limits.check_features(feature_shape, hint="Check feature_axis. ")
    if (select or columns) and not (axes and names):
        raise InvalidSpec("select and columns need a feature axis whose columns have names.")
    if names is not None:
        check_column_count(names, data.shape, axes)
    if mask is not None:
        mask_shape = get_mask_broadcast_shape(mask.shape, data.shape, axes)
        mask = mask.reshape(mask_shape).astype(bool, copy=False)
    tensor = replace(batch, columns=names, mask=mask)
    selected_columns = select or columns
    if selected_columns:
        tensor = select_columns(tensor, selected_columns, axes, exact=not select)
    return replace(tensor, data=replace_markers(tensor.data, fit_options.get("na"))), axes


def select_columns(tensor: Tensor, columns: Columns, axes: Ints, *, exact: bool) -> Tensor:
    """Return the `columns` of a named `tensor`. If `exact`, it must have no other columns."""
    if columns == tensor.columns:
        return tensor
    find_indices = find_column_permutation if exact else find_column_indices
    indices = find_indices(columns, tensor.columns or ())
    mask, axis = tensor.mask, axes[-1]
    if mask is not None and mask.shape[axis] > 1:
        mask = mask.take(indices, axis)
    return replace(tensor, data=tensor.data.take(indices, axis), columns=columns, mask=mask)


def summarize_tensor(
    kind: str, options: Spec, tensor: Tensor, axes: Ints, *, with_quantiles: bool, is_selected: bool
) -> FeatureSummary:
    """Return the summary of a `tensor` from `prepare_fit_input`.

    `is_selected` is true if the caller listed the columns explicitly.
    """
    data, mask = tensor.data, tensor.mask
    moments = Moments.from_array(data, axes, mask)
    implicit_columns = (
        tensor.columns if tensor.columns and len(axes) == 1 and not is_selected else ()
    )
    return FeatureSummary(
        kind,
        options,
        tensor.columns if axes else None,
        frozenset([data.ndim]),
        moments,
        Quantiles.from_array(data, axes, mask) if with_quantiles else None,
        tensor.left_out,
        compute_profile(data, axes, mask, moments),
        tuple(compress(implicit_columns, moments.count.ravel() == 0)),
        _find_long_integer_columns(implicit_columns, data, axes, moments),
    )
