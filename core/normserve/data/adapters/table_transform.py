"""Applies a normalizer to a `Table`, and passes its other columns through."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from normserve.data.adapters.base import TensorRunner, Transformer, run_tensor
from normserve.data.adapters.column_matching import (
    ColumnMatch,
    check_empty_columns,
    find_fitted_indices,
    find_overwritten_columns,
    get_default_labels,
    get_result_nulls,
    get_result_order,
    is_matched_by_name,
    match_by_position,
    prepare_nulls,
)
from normserve.data.adapters.long_integers import check_long_integers
from normserve.data.dtypes import Array
from normserve.data.tables.numeric_columns import NumericColumnSelector
from normserve.data.tables.table import Table
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import FeatureMismatch
from normserve.spec.columns import Columns


class TableTransform:
    """Transforms one table from a file or a request body, or its chunks in sequence."""

    def __init__(
        self, normalizer: Transformer, options: TransformOptions, run: TensorRunner = run_tensor
    ) -> None:
        self._normalizer = normalizer
        self._options = options
        self._run = run
        self._by = normalizer.by

    @cached_property
    def _numeric(self) -> NumericColumnSelector:
        width = next(reversed(self._normalizer.feature_shape), None)
        return NumericColumnSelector(width=width, by=self._by)

    def __call__(self, table: Table) -> Table:
        named = table.align_names(self._normalizer.columns)
        match = self._match_columns(named)
        indices = match.indices
        columns = None if named.names else get_default_labels(self._normalizer, len(indices))
        groups = table.align_names(self._by).extract_groups(self._by)
        numbers, nulls = _read_numbers(named, match)
        tensor = Tensor(numbers.data, columns or numbers.columns, groups=groups)
        tensor, nulls = prepare_nulls(self._normalizer, tensor, nulls, self._options)
        result = self._run(self._normalizer, tensor, self._options).data
        if result.shape != tensor.data.shape:
            raise FeatureMismatch(
                f"A {self._normalizer.kind} that changes the shape cannot be used on a table."
            )
        check_long_integers(
            self._normalizer,
            tensor.columns,
            result,
            self._options,
            lambda index: named.has_long_integers(indices[index]),
        )
        nulls = None if nulls is None else get_result_nulls(result, nulls)
        computed = table.replace_columns(indices, result, nulls)
        changed = find_overwritten_columns(
            self._normalizer, tensor.columns, len(indices), self._options
        )
        if changed is None:
            return self._order_columns(computed, match, tensor.columns)
        nulls = None if nulls is None else nulls[:, changed]
        table = table.replace_columns(
            [indices[index] for index in changed], result[:, changed], nulls
        )
        return self._order_columns(replace(table, computed=computed), match, tensor.columns)

    def join_if_unsplittable(self, parts: Iterator[Table]) -> Iterator[Table]:
        """Yield `parts` unchanged, or concatenated if the transform depends on other rows."""
        for part in parts:
            axes = self._normalizer.get_unsplittable_axes((len(part.row_numbers), len(part.arrays)))
            is_unsplittable = 0 in axes or self._options.context is not None
            yield Table.concatenate([part, *parts]) if is_unsplittable else part

    def _match_columns(self, table: Table) -> ColumnMatch:
        """Find the columns to transform: by name in the fitted order, or else by position."""
        normalizer = self._normalizer
        direction = self._options.direction
        if table.names is not None and is_matched_by_name(normalizer, table.names, direction):
            indices = find_fitted_indices(normalizer, tuple(table.names), self._options)
            read_numbers = partial(_read_numeric_column, table)
            check_empty_columns(normalizer, table.names, self._options, read_numbers)
            return ColumnMatch.from_names(indices)
        labels = list(map(table.get_column_label, range(len(table.arrays))))
        find_numeric = partial(self._numeric.find_feature_indices, table)
        return match_by_position(normalizer, labels, direction, find_numeric)

    def _order_columns(self, table: Table, match: ColumnMatch, columns: Columns | None) -> Table:
        """Return `table` with its columns in the recipe's `order`, if it defines one."""
        normalizer = self._normalizer
        direction = self._options.direction
        outputs = normalizer.get_output_indices(columns, len(match.indices))
        if outputs is not None and direction == "apply":
            # A tensor encoding receives only the model's columns.
            model_indices = [match.indices[column] for column in outputs]
            computed = replace(table.computed or table, transformed=model_indices)
            table = replace(table, computed=computed)
        order = get_result_order(normalizer, match, columns, len(table.arrays), direction)
        if order is None:
            return table
        if table.names is not None and not table.names[0]:
            order = list(dict.fromkeys([0, *order]))  # CSV readers expect an index to be first.
        return table.permute_columns(order)


def _read_numeric_column(table: Table, index: int) -> Array | None:
    return table.extract_numbers([index]).data if table.is_numeric(index) else None


def _read_numbers(table: Table, match: ColumnMatch) -> tuple[Tensor, Array | None]:
    """Return the matched columns as numbers, and their null mask if there are nulls."""
    if match.read_indices == match.indices:
        return table.extract_numbers(match.indices), table.get_null_mask(match.indices)
    indices, columns = np.unique(match.read_indices, return_inverse=True)
    numbers = table.extract_numbers(indices.tolist())
    nulls = table.get_null_mask(indices.tolist())
    names = tuple(map(table.get_column_label, match.indices)) if table.names else None
    return Tensor(numbers.data[:, columns], names), None if nulls is None else nulls[:, columns]
