"""Selects the numeric columns of a table as its features."""

from dataclasses import replace

from normserve.data.tables.table import Table
from normserve.data.tables.text_cells import ColumnContent
from normserve.data.tensor import Tensor
from normserve.errors import InvalidData
from normserve.spec.columns import Columns
from normserve.utils.messages import format_values

# A column counts as numeric while it is empty. The first set is the default. The others apply to
# unnamed columns, if only they select the expected number of features.
_FEATURE_CONTENT_SETS = [
    {ColumnContent.EMPTY, ColumnContent.NUMBERS, *ambiguous_contents}
    for ambiguous_contents in (
        [ColumnContent.MARKED],
        [ColumnContent.MARKED, ColumnContent.CODES],
        [ColumnContent.CODES],
        [],
    )
]


class NumericColumnSelector:
    """Selects the numeric columns in successive chunks of a table, consistently across chunks."""

    def __init__(
        self,
        selected_columns: Columns | None = None,
        width: int | None = None,
        by: Columns | None = None,
    ) -> None:
        """`width` is the expected feature count. The `by` columns are never features."""
        self._by = by
        self._selected_columns = selected_columns
        self._width = len(selected_columns) if selected_columns else width
        self._contents = dict.fromkeys(by or (), ColumnContent.OTHER)
        self._is_first = True

    def find_feature_indices(self, table: Table) -> list[int]:
        """Return the indices of the feature columns in `table`, which is the next chunk."""
        if self._selected_columns is not None and table.names is not None:
            return table.find_column_indices(self._selected_columns)
        labels = list(map(table.get_column_label, range(len(table.arrays))))
        known = self._contents
        undecided_indices = [
            index
            for index, label in enumerate(labels)
            if known.get(label, ColumnContent.EMPTY) is ColumnContent.EMPTY
        ]
        classified = table.classify_columns(undecided_indices)
        contents = [classified.get(index) or known[label] for index, label in enumerate(labels)]
        known.update(zip(labels, contents, strict=True))
        choices = (
            [index for index, content in enumerate(contents) if content in choice]
            for choice in _FEATURE_CONTENT_SETS
        )
        indices = next(choices)
        if self._width and len(indices) != self._width:
            indices = next((other for other in choices if len(other) == self._width), indices)
        if not indices:
            hints = []
            if ColumnContent.CODES in contents:
                hints.append("Numbers with leading zeros are codes, unless select= names them.")
            if len(table.row_numbers):
                hints += table.row_hints(table.row_numbers[0])
            raise InvalidData(
                " ".join(
                    [f"The table has no numeric column among {format_values(labels)}.", *hints]
                )
            )
        return indices

    def extract_tensor(self, table: Table | Tensor) -> Tensor:
        """Return the features of `table`, with its groups and the names of the other columns."""
        if isinstance(table, Tensor):  # The reader parsed a block of plain numbers.
            labels = table.columns or [
                f"column {index + 1}" for index in range(table.data.shape[1])
            ]
            self._contents |= dict.fromkeys(labels, ColumnContent.NUMBERS)
            self._is_first = False
            return table
        table = table.align_names(self._selected_columns)
        is_first = self._is_first
        self._is_first = False
        indices = self.find_feature_indices(table)
        if not is_first and self._selected_columns is None:
            table.reject_codes(indices)
        is_selected_by_name = self._selected_columns is not None and table.names is not None
        other_indices = (
            () if is_selected_by_name else sorted(set(range(len(table.arrays))) - set(indices))
        )
        left_out = tuple(
            name
            for name in map(table.get_column_label, other_indices)
            if name not in (self._by or ())
        )
        groups = table.extract_groups(self._by)
        return replace(table.extract_numbers(indices), left_out=left_out, groups=groups)
