"""A normalizer as a step of a scikit-learn Pipeline. It needs the extra `sklearn`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from normserve.data.adapters import get_adapter
from normserve.data.adapters.frames import FrameAdapter
from normserve.data.dtypes import Array
from normserve.data.row_groups import keys_to_list, to_keys
from normserve.data.string_array import StringArray
from normserve.data.tensor import Tensor
from normserve.errors import InvalidData, InvalidGroup
from normserve.fitting import from_summary, summarize
from normserve.fitting.batches import create_fit_reader
from normserve.normalizer import Normalizer
from normserve.serializer.pickles import reduce_normalizer
from normserve.spec.columns import Columns
from normserve.spec.options import Spec
from normserve.stats.summary import Summary
from normserve.utils.imports import guard_optional_import
from normserve.utils.messages import format_value
from normserve.utils.pickling import Reduction

with guard_optional_import("scikit-learn", "A step of a Pipeline", ModuleNotFoundError):
    from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data

__all__ = ["NormalizerTransformer"]

# Other dtypes are converted to the first one, as in scikit-learn's scalers.
_VALIDATION_OPTIONS: dict[str, Any] = {
    "dtype": (np.float64, np.float32),
    "ensure_all_finite": "allow-nan",
}


class NormalizerTransformer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Fits a `kind` with its `options`, or uses a prefitted `normalizer` unchanged.

    After `fit`, `normalizer_` is the normalizer to save or to register.

    A prefitted normalizer that reorders or drops columns returns its model's columns, in order.

    `partial_fit` of quantiles, as in `robust`, or of groups needs raw training values. A pickle
    holds them only with `summary=True`.
    """

    # The default for pickles that predate this parameter.
    summary = False

    def __init__(
        self,
        kind: str = "standardize",
        *,
        options: Mapping[str, Any] | None = None,
        normalizer: Normalizer | None = None,
        summary: bool = False,
    ) -> None:
        self.kind = kind
        self.options = options
        self.normalizer = normalizer
        self.summary = summary

    def fit(self, X: Any, y: Any = None) -> Self:
        rows = self._validate_rows(X, reset=True)
        self.normalizer_: Normalizer = self.normalizer or from_summary(self._summarize(rows))
        if self.normalizer is None:
            self._check_no_fitted_text(X)
        self._apply(rows[:1])  # Validates a prefitted normalizer against these columns.
        return self

    @available_if(lambda self: self.normalizer is None)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Update the fit with the rows of `X`."""
        if not hasattr(self, "normalizer_"):
            return self.fit(X)
        rows = self._validate_rows(X)
        if previous_summary := self.normalizer_.summary:
            self.normalizer_ = from_summary(previous_summary.merge(self._summarize(rows)))
        return self

    def transform(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._apply(self._validate_rows(X))

    def inverse_transform(self, X: Any) -> Array:
        check_is_fitted(self)
        _check_no_text_groups(X, self.normalizer_.by)
        rows: Array = check_array(X, **_VALIDATION_OPTIONS)
        if not self.normalizer_.reorders_columns:
            return self.normalizer_.revert(rows, **self._get_column_options())
        result: Array = self.normalizer_.revert(rows)
        names = self._get_feature_names()
        inputs = self.normalizer_.input_columns
        if names is None or inputs is None:
            return result
        columns = dict(zip(inputs, result.T, strict=True))
        dropped = np.full_like(result.T[0], np.nan)
        return np.column_stack([columns.get(name, dropped) for name in names])

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        names: Array = super().get_feature_names_out(input_features)
        if (indices := self.normalizer_.input_indices) is None:
            return names
        if self._get_feature_names() and self.normalizer_.output_columns:
            return np.array(self.normalizer_.output_columns, object)
        return names[indices[: int(self.normalizer_.get_shapes()[1][-1])]]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if not self.summary:
            return state
        return {
            name: _WithTrainingValues(value) if isinstance(value, Normalizer) else value
            for name, value in state.items()
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickling has removed the wrappers already, but copying has not.
        unwrapped = {
            name: value.normalizer if isinstance(value, _WithTrainingValues) else value
            for name, value in state.items()
        }
        super().__setstate__(unwrapped)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validate_rows(self, X: object, *, reset: bool = False) -> Array:
        if not reset:
            by = self.normalizer_.by
        else:
            by = (
                self.normalizer.by
                if self.normalizer
                else create_fit_reader(self._build_spec(), {}).by
            )
        _check_no_text_groups(X, by)
        rows: Array = validate_data(self, X, reset=reset, **_VALIDATION_OPTIONS)
        return rows

    def _check_no_fitted_text(self, X: object) -> None:
        """Raise `InvalidData` if a string column of `X` was fitted without being in `select`."""
        adapter = get_adapter(X)
        if not isinstance(adapter, FrameAdapter) or self._build_spec().get("select"):
            return
        fitted = self.normalizer_.columns
        for index, name in enumerate(adapter.get_column_names(X)):
            if (fitted is None or name in fitted) and adapter.is_declared_text(X, index):
                raise InvalidData(
                    f"The column {format_value(name)} is declared as text. Convert it to numbers, "
                    "name it in the option select, or pass it to another step of a "
                    "ColumnTransformer."
                )

    def _build_spec(self) -> Spec:
        return {"kind": self.kind, **(self.options or {})}

    def _summarize(self, rows: Array) -> Summary:
        return summarize(Tensor.of(rows, columns=self._get_feature_names()), **self._build_spec())

    def _apply(self, rows: Array) -> Array:
        names = self._get_feature_names()
        fitted = self.normalizer_.columns
        if self.normalizer_.reorders_columns:
            if names is None or (outputs := self.normalizer_.output_columns) is None:
                return self.normalizer_.apply(rows)
            return self.normalizer_.apply(rows, **self._get_column_options())[:, : len(outputs)]
        result = self.normalizer_.apply(rows, **self._get_column_options())
        if names is None or fitted is None or names == fitted:
            return result
        # A normalizer returns the fitted column order, but a transformer must keep the input's.
        order = [*fitted, *(name for name in names if name not in fitted)]
        indices = {name: index for index, name in enumerate(order)}
        return result[:, [indices[name] for name in names]]

    def _get_column_options(self) -> Spec:
        return {"columns": self._get_feature_names(), "extra": "keep"}

    def _get_feature_names(self) -> tuple[str, ...] | None:
        return tuple(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None


def _check_no_text_groups(X: Any, by: Columns | None) -> None:
    """Raise `InvalidGroup` for string keys in `by`, since a float array turns "007" into 7."""
    names = getattr(X, "column_names", getattr(X, "columns", ())) if by else ()
    for name in filter(list(names).__contains__, by or ()):
        keys = to_keys(X[name])
        if isinstance(keys, StringArray) and any(
            isinstance(key, str) for key in keys_to_list(keys)
        ):
            raise InvalidGroup(
                f"The column {format_value(name)} has text, but a step of a Pipeline outputs only "
                "numbers. Encode the groups in an earlier step, such as an OrdinalEncoder."
            )


@dataclass(frozen=True)
class _WithTrainingValues:
    """Pickles as `normalizer`, including its training values."""

    normalizer: Normalizer

    def __reduce__(self) -> Reduction:
        return reduce_normalizer(self.normalizer, summary=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
