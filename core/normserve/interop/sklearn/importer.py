"""`from_sklearn`: builds a normalizer from the translated steps, and verifies it on a sample."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.data.adapters import get_adapter
from normserve.data.adapters.column_matching import should_match_by_name
from normserve.data.adapters.frames import FrameAdapter
from normserve.data.dtypes import FLOAT64, Array
from normserve.data.features import find_column_indices
from normserve.data.tables.number_format import NumberFormat
from normserve.errors import InvalidData, InvalidSpec
from normserve.interop.sklearn.estimators import check_fitted, resolve_class_name
from normserve.interop.sklearn.pipelines import (
    SUPPORTED_CLASSES,
    Column,
    StepPath,
    Translator,
    chain_steps,
    iter_nested_steps,
)
from normserve.kinds.registry import from_spec
from normserve.normalizer import Normalizer
from normserve.origin import Origin
from normserve.spec.columns import Columns
from normserve.spec.options import Spec
from normserve.utils.messages import format_value, format_values, prefix_errors

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_REGRESSOR = "TransformedTargetRegressor"
# Both relative and absolute. A scaler that was fitted in float32 has rounded its factors.
_TOLERANCE, _FLOAT32_TOLERANCE = 1e-6, 2e-5


def from_sklearn(scaler: Any, *, skip: Iterable[str] = (), sample: Any = None) -> Normalizer:
    """Return the normalizer equivalent to the fitted transformer `scaler`, with its feature names.

    It supports the seven scalers, SimpleImputer and FunctionTransformer, and nested Pipelines and
    ColumnTransformers of those. A TransformedTargetRegressor gives the normalizer of its target.
    `skip` names branches to leave to the caller. `sample` holds rows on which the results must
    match those of `scaler`.
    """
    name = resolve_class_name(scaler, (*SUPPORTED_CLASSES, _REGRESSOR))
    transformer, is_flat = scaler, False
    if name == _REGRESSOR:
        check_fitted(scaler, "transformer_")
        transformer, is_flat = scaler.transformer_, scaler._training_dim == 1
    translator = Translator(
        _resolve_skipped_paths(transformer, skip), needs_inverse=name == _REGRESSOR
    )
    if is_flat and sample is not None:
        sample = np.reshape(sample, (-1, 1))
    inputs = _get_input_columns(transformer)
    # Stateless steps accept any number of columns.
    sources = inputs if isinstance(inputs, tuple) else range(inputs or _get_sample_width(sample))
    steps, columns = translator.translate(transformer, [Column(item) for item in sources])
    if all(item.source is None for item in columns):
        raise InvalidSpec(f"The {name} has no column left: all are dropped or skipped.")
    with prefix_errors(f"The {name} cannot be imported"):
        if is_flat:
            normalizer = from_spec(_build_elementwise_spec(steps))
        elif name == "Normalizer":
            normalizer = from_spec(
                steps[0] | {"columns": inputs if isinstance(inputs, tuple) else None}
            )
        else:
            normalizer = from_spec(_build_table_spec(steps, inputs))
    if shared_columns := [source for source in sources if source in translator.skipped_inputs]:
        normalizer = _protect_columns(normalizer, sources, shared_columns)
    if sample is not None:
        _verify_on_sample(normalizer, transformer, sample, columns)
    details = {"class": name}
    if translator.skipped_paths:
        details["skip"] = ", ".join(sorted(map("__".join, translator.skipped_paths)))
    warnings = (*normalizer.warnings, *translator.warnings)
    return replace(normalizer, origin=Origin("sklearn", details), warnings=warnings)


def _protect_columns(
    recipe: Normalizer, sources: Sequence[str | int], shared: list[str | int]
) -> Normalizer:
    """Return `recipe` with those of the `shared` columns that it changes listed in `read_only`."""
    indices = recipe.get_modified_indices(None, len(sources))
    changed = sources if indices is None else [sources[index] for index in indices]
    read_only = [source for source in changed if source in shared]
    return from_spec(recipe.get_settings() | {"read_only": read_only}) if read_only else recipe


def _resolve_skipped_paths(transformer: BaseEstimator, skip: Iterable[str]) -> frozenset[StepPath]:
    """Return the branch path of each name in `skip`, which is a full path or a unique suffix."""
    if not isinstance(skip, Iterable):
        raise InvalidSpec(
            f"skip must be a list of the names of branches, but got {format_value(skip)}."
        )
    branches = {
        "__".join(path): path for path, _, is_branch in iter_nested_steps(transformer) if is_branch
    }
    paths = set()
    for name in [skip] if isinstance(skip, str) else skip:
        suffix_matches = [
            branch_name for branch_name in branches if branch_name.endswith(f"__{name}")
        ]
        matches = [name] if isinstance(name, str) and name in branches else suffix_matches
        # An unfitted ColumnTransformer has no branches yet, and is rejected later.
        if len(matches) != 1 and not _is_unfitted(transformer):
            raise InvalidSpec(
                f"skip must name one branch, but {format_value(name)} names {len(matches)}. "
                f"The branches are: {format_values(matches or branches, 64) or 'none'}."
            )
        paths |= {branches[branch_name] for branch_name in matches}
    return frozenset(paths)


def _is_unfitted(transformer: BaseEstimator) -> bool:
    estimators = (
        transformer,
        *(part for _, part, is_branch in iter_nested_steps(transformer) if not is_branch),
    )
    return any(hasattr(x, "transformers") and not hasattr(x, "transformers_") for x in estimators)


def _get_input_columns(transformer: BaseEstimator) -> Columns | int | None:
    """Return the input's column names, or their number, from the first step that was fitted."""
    estimators = (transformer, *(part for _, part, _ in iter_nested_steps(transformer)))
    first = next(
        (estimator for estimator in estimators if hasattr(estimator, "n_features_in_")), None
    )
    names = tuple(getattr(first, "feature_names_in_", ()))
    return names or getattr(first, "n_features_in_", None)


def _get_sample_width(sample: Any) -> int:
    return 1 if sample is None else max(np.shape(sample)[1:], default=1)


def _build_table_spec(steps: list[Spec], inputs: Columns | int | None) -> Spec:
    """Return the spec of `steps` for a table with `inputs`: column names, a count or None."""
    spec = chain_steps(steps)
    if inputs is None:
        return spec
    if _has_parameters(spec):
        return spec | ({"columns": inputs} if isinstance(inputs, tuple) else {})
    is_recipe = "steps" in spec or "branches" in spec
    return (spec if is_recipe else {"kind": "chain", "steps": [spec]}) | {"inputs": inputs}


def _build_elementwise_spec(steps: list[Spec]) -> Spec:
    """Return the spec of single-feature `steps`, for data without a feature axis."""
    return chain_steps(
        [step | {"feature_axis": None} if _has_parameters(step) else step for step in steps]
    )


def _has_parameters(spec: Spec) -> bool:
    return any(isinstance(value, np.ndarray) for value in spec.values())


def _verify_on_sample(
    normalizer: Normalizer, transformer: BaseEstimator, sample: Any, columns: list[Column]
) -> None:
    """Raise `InvalidSpec` if `normalizer` and `transformer` give different results on `sample`."""
    indices = [index for index, entry in enumerate(columns) if entry.source is not None]
    sources = [columns[index].source for index in indices]
    try:
        # A step with copy=False would overwrite the caller's sample.
        result = transformer.transform(copy.deepcopy(sample))
        rows = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
        expected = rows[:, indices].astype(FLOAT64) if rows.shape[1:] == (len(columns),) else None
    except Exception as error:  # Its steps may raise anything.
        raise InvalidData(
            f"The transformer failed to convert sample to numbers: {error}"
        ) from error
    if expected is None or not len(expected):
        raise InvalidData(
            f"Expected rows of {len(columns)} columns from the transformer, but its result for "
            f"sample has the shape {rows.shape}."
        )
    with prefix_errors("In the sample"):
        actual = normalizer.apply(_convert_sample_to_array(normalizer, sample))
    tolerance = _TOLERANCE if actual.dtype == FLOAT64 else _FLOAT32_TOLERANCE
    match_mask = np.isclose(actual, expected, tolerance, tolerance, equal_nan=True)
    if not match_mask.all():
        row, column = np.argwhere(~match_mask)[0]
        raise InvalidSpec(
            f"The import differs from the original in {np.sum(~match_mask)} values of the sample. "
            f"In row {row} it gives {actual[row, column]} for the column "
            f"{format_value(sources[column])}, and the original gives {expected[row, column]}."
        )


def _convert_sample_to_array(normalizer: Normalizer, sample: Any) -> Array:
    """Return `sample` as an array of the model's inputs, with 0 in the unused columns."""
    required_indices = normalizer.input_indices
    adapter = get_adapter(sample)
    if isinstance(adapter, FrameAdapter):
        labels, names = adapter.get_column_names(sample), normalizer.input_columns
        width = len(names or labels)
        indices = list(range(width) if required_indices is None else required_indices.tolist())
        if names and should_match_by_name(labels, names):
            indices = find_column_indices(tuple(names[index] for index in indices), labels).tolist()
        values = adapter.read_columns(sample, indices, NumberFormat()).values
    else:
        rows = np.asarray(sample)
        width = rows.shape[1]
        values = rows if required_indices is None else rows[:, required_indices]
    # scikit-learn computes on integers in float64.
    array = np.zeros((len(values), width), values.dtype if values.dtype.kind == "f" else FLOAT64)
    array[:, slice(None) if required_indices is None else required_indices] = values
    return array
