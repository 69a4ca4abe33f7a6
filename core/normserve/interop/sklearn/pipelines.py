"""Translates nested Pipelines and ColumnTransformers into the steps of a recipe."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from normserve.errors import InvalidSpec
from normserve.interop.sklearn.estimators import (
    SCALERS,
    check_fitted,
    get_fill_values,
    resolve_class_name,
    translate_function,
    translate_scaler,
)
from normserve.spec.options import Spec
from normserve.utils.messages import format_value, prefix_errors

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import Pipeline

SUPPORTED_CLASSES = (
    *SCALERS,
    "SimpleImputer",
    "FunctionTransformer",
    "Pipeline",
    "ColumnTransformer",
)

# The step names from the outermost estimator down to a nested one.
StepPath = tuple[str, ...]


class Column(NamedTuple):
    """A column of the table that scikit-learn passes between steps."""

    # Its name or index in the input. None if a skipped branch produced the column.
    source: str | int | None
    skipped_branch: StepPath = ()
    is_sparse: bool = False


class Translation(NamedTuple):
    """The steps equivalent to an estimator, and its output columns, including skipped ones."""

    steps: list[Spec]
    columns: list[Column]


@dataclass
class Translator:
    """Traverses a fitted estimator, and tracks the columns through it."""

    skipped_paths: frozenset[StepPath] = frozenset()
    # Whether the estimator's inverse is used, as for the target of a regressor.
    needs_inverse: bool = False
    warnings: list[str] = field(default_factory=list)
    # The sources of the columns that the skipped branches read.
    skipped_inputs: set[str | int | None] = field(default_factory=set)

    def translate(self, estimator: Any, columns: list[Column], path: StepPath = ()) -> Translation:
        if is_passthrough(estimator):
            return Translation([], columns)
        with _with_step_context(path):
            name = resolve_class_name(estimator, SUPPORTED_CLASSES)
            if name == "ColumnTransformer":
                check_fitted(estimator, "transformers_")
            # A Pipeline only delegates this attribute to its first step.
            width = None if name == "Pipeline" else getattr(estimator, "n_features_in_", None)
            if width not in (None, len(columns)):
                raise InvalidSpec(
                    f"The {name} was fitted on {width} columns, but would receive {len(columns)}."
                )
        if name == "Pipeline":
            return self._translate_pipeline(estimator, columns, path)
        if name == "ColumnTransformer":
            return self._translate_column_transformer(estimator, columns, path)
        with _with_step_context(path):
            translation = self._translate_step(estimator, name, columns)
        skipped = dict.fromkeys(
            column.skipped_branch for column in columns if column.source is None
        )
        self.warnings += [
            f"The step {format_path(path)} also works on what the skipped "
            f"{format_path(branch)} gives. For those columns, that is left to the caller too."
            for branch in skipped
            if translation.steps
        ]
        return translation

    def _translate_pipeline(
        self, pipeline: Pipeline, columns: list[Column], path: StepPath
    ) -> Translation:
        steps: list[Spec] = []
        for label, step in pipeline.steps:
            new_steps, columns = self.translate(step, columns, (*path, label))
            steps += new_steps
        return Translation(steps, columns)

    def _translate_column_transformer(
        self, estimator: Any, columns: list[Column], path: StepPath
    ) -> Translation:
        branches: list[Spec] = []
        results: list[Column] = []
        owners: dict[int, StepPath] = {}
        for label, transformer, _ in estimator.transformers_:
            branch, output_slice = (*path, label), estimator.output_indices_[label]
            width = output_slice.stop - output_slice.start
            if not width:  # The branch is dropped, or selects no columns.
                continue
            # The fit has resolved names, slices, masks and callables to these indices.
            indices = estimator._transformer_to_input_indices[label]
            if branch in self.skipped_paths:
                self.skipped_inputs.update(columns[index].source for index in indices)
                results += [Column(None, branch)] * width
                continue
            steps, output_columns = self.translate(
                transformer, [columns[i] for i in indices], branch
            )
            with _with_step_context(branch):
                if len(output_columns) != width:
                    raise InvalidSpec(
                        f"The branch produced {width} columns in the fit, but its steps produce "
                        f"{len(output_columns)}."
                    )
                if (weight := (estimator.transformer_weights or {}).get(label)) is not None:
                    steps += _drop_skipped_parameters(
                        _build_weight_spec(weight, width), output_columns
                    )
            if _get_imported_indices(output_columns):
                _assign_column_owners(owners, columns, indices, branch)
                branches.append(
                    {"columns": _build_column_selection(columns, indices)} | chain_steps(steps)
                )
            results += output_columns
        results = [column._replace(is_sparse=estimator.sparse_output_) for column in results]
        return Translation([_build_per_column_spec(branches)] if branches else [], results)

    def _translate_step(
        self, estimator: BaseEstimator, name: str, columns: list[Column]
    ) -> Translation:
        if name == "SimpleImputer":
            return _translate_imputer(estimator, columns)
        if name == "FunctionTransformer":
            steps = translate_function(estimator, needs_inverse=self.needs_inverse)
            return Translation(steps, columns)
        if name == "QuantileTransformer" and any(column.is_sparse for column in columns):
            raise InvalidSpec(
                "The QuantileTransformer receives a sparse matrix, whose zeros it ignores. Fit "
                "the preceding ColumnTransformer with sparse_threshold=0."
            )
        skipped = [column.skipped_branch for column in columns if column.source is None]
        if name == "Normalizer" and skipped:
            raise InvalidSpec(
                "The Normalizer requires the output of the skipped branch "
                f"{format_path(skipped[0])}."
            )
        return Translation(
            _drop_skipped_parameters(translate_scaler(estimator, name), columns), columns
        )


def iter_nested_steps(estimator: Any, path: StepPath = ()) -> Iterator[tuple[StepPath, Any, bool]]:
    """Yield `(path, step, is_branch)` for every step nested in `estimator`, depth first."""
    for attribute in ("steps", "transformers_"):
        for label, part, *selection in getattr(estimator, attribute, ()):
            yield (*path, label), part, bool(selection)
            yield from iter_nested_steps(part, (*path, label))


def chain_steps(steps: list[Spec]) -> Spec:
    """Return one spec that runs `steps` in sequence."""
    if len(steps) > 1:
        return {"kind": "chain", "steps": steps}
    return steps[0] if steps else {"kind": "identity"}


def is_passthrough(estimator: object) -> bool:
    return estimator is None or (isinstance(estimator, str) and estimator == "passthrough")


def format_path(path: StepPath) -> str:
    """Return `path` in scikit-learn's notation, quoted for a message."""
    return format_value("__".join(path))


def _with_step_context(path: StepPath) -> AbstractContextManager[None]:
    return prefix_errors(f"In the step {format_path(path)}") if path else nullcontext()


def _get_imported_indices(columns: list[Column]) -> list[int]:
    """Return the indices of the `columns` that no skipped branch produced."""
    return [index for index, column in enumerate(columns) if column.source is not None]


def _drop_skipped_parameters(spec: Spec, columns: list[Column]) -> list[Spec]:
    """Return `[spec]` without the parameters of the skipped `columns`, or [] if all are skipped."""
    imported_indices = _get_imported_indices(columns)
    filtered_spec = {
        key: value[..., imported_indices] if isinstance(value, np.ndarray) else value
        for key, value in spec.items()
    }
    return [filtered_spec] if imported_indices else []


def _build_column_selection(columns: list[Column], indices: list[int]) -> list[str | int]:
    """Return a branch's `columns` option: names if any, or else indices among imported columns."""
    imported_positions = {
        index: position for position, index in enumerate(_get_imported_indices(columns))
    }
    selected = [
        (columns[index].source, imported_positions[index])
        for index in indices
        if index in imported_positions
    ]
    return [source if isinstance(source, str) else position for source, position in selected]


def _assign_column_owners(
    owners: dict[int, StepPath], columns: list[Column], indices: list[int], branch: StepPath
) -> None:
    for index in indices:
        if index in owners and (source := columns[index].source) is not None:
            raise InvalidSpec(
                f"The column {format_value(source)} is selected by both "
                f"{format_path(owners[index])} and {format_path(branch)}, but a normalizer outputs "
                "each column once. Exclude a branch with skip=."
            )
        owners[index] = branch


def _build_per_column_spec(branches: list[Spec]) -> Spec:
    return {"kind": "per_column", "order": "branches", "branches": branches}


def _translate_imputer(imputer: SimpleImputer, columns: list[Column]) -> Translation:
    """Return the fill step of `imputer`. It drops the `columns` that were empty in the fit."""
    values = get_fill_values(imputer)
    retained_indices = np.flatnonzero(~np.isnan(values)).tolist()
    results = [columns[index] for index in retained_indices]
    steps = _drop_skipped_parameters({"kind": "fill", "value": values[retained_indices]}, results)
    if steps and len(_get_imported_indices(results)) < len(_get_imported_indices(columns)):
        steps = [
            _build_per_column_spec(
                [{"columns": _build_column_selection(columns, retained_indices)} | steps[0]]
            )
        ]
    return Translation(steps, results)


def _build_weight_spec(weight: Any, width: int) -> Spec:
    if np.shape(weight) not in ((), (1,), (width,)):
        raise InvalidSpec(
            "The branch's weight must be a number, or one per column, but is "
            f"{format_value(weight)}."
        )
    return {"kind": "affine", "gain": np.broadcast_to(weight, width).astype(np.float64)}
