"""Converts records, which are maps from field names to values, to numeric arrays."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.markers import replace_text_markers
from normserve.data.python_values import is_null_type, is_number_type, read_cells
from normserve.data.tables.group_columns import extract_record_groups
from normserve.data.tensor import Tensor
from normserve.errors import FeatureMismatch, InvalidData, InvalidTensor
from normserve.spec.columns import Columns, parse_columns
from normserve.utils.messages import format_value, format_values, suggest_close_matches

type Record = dict[Any, Any]

_ONLY_DICTS = frozenset({dict})


def as_dicts(rows: Sequence[Any], first_record_number: int = 1) -> Sequence[Record]:
    """Return `rows` as plain dicts, because a defaultdict or a Counter supplies absent fields."""
    if _ONLY_DICTS.issuperset(map(type, rows)):
        return rows
    for number, row in enumerate(rows, first_record_number):
        if not isinstance(row, Mapping):
            raise InvalidTensor(
                f"Record {number} must be a map like the others, not {format_value(row)}."
            )
    return list(map(dict, rows))


def get_field_keys(rows: Iterable[Record]) -> dict[str, Any]:
    """Map each field name in `rows` to its key. The name is `str(key)`, such as "450" for 450."""
    keys = dict.fromkeys(chain.from_iterable(rows))
    by_name = dict(zip(map(str, keys), keys, strict=True))
    if len(by_name) < len(keys):
        parse_columns(list(map(str, keys)))
    return by_name


def gather_cells(rows: Sequence[Record], keys: Sequence[object]) -> Sequence[Any]:
    """Return the values of `keys` in row-major order. An absent key raises `KeyError`."""
    get_values = itemgetter(*keys)
    if len(keys) == 1:
        return list(map(get_values, rows))
    return (
        get_values(rows[0]) if len(rows) == 1 else list(chain.from_iterable(map(get_values, rows)))
    )


def read_fields(
    cells: Sequence[object], names: Columns, first_record_number: int = 1
) -> tuple[Array, Array | None]:
    """Convert the `cells` from `gather_cells` to a matrix and a null mask, or None for no nulls."""

    def build_error(index: int) -> InvalidData:
        row, column_index = divmod(index, len(names))
        return InvalidData(
            f"Record {first_record_number + row} has {format_value(cells[index])} in the numeric "
            f"field {format_value(names[column_index])}. Give a number within float64, or null if "
            "it is missing."
        )

    numbers, nulls = read_cells(cells, build_error)
    shape = -1, len(names)
    return numbers.reshape(shape), None if nulls is None else nulls.reshape(shape)


def check_fields(
    rows: Sequence[Record], names: Collection[str], fix_hint: str, first_record_number: int = 1
) -> None:
    """Raise `FeatureMismatch` for the first record in `rows` that lacks one of `names`."""
    for number, row in enumerate(rows, first_record_number):
        present_names = dict.fromkeys(map(str, row))
        if missing := [name for name in names if name not in present_names]:
            suggestion = suggest_close_matches(
                missing, (name for name in present_names if name not in names)
            )
            noun = "field" if len(missing) == 1 else "fields"
            raise FeatureMismatch(
                f"Record {number} lacks the fitted {noun} {format_values(missing)}.{suggestion} "
                f"{fix_hint}"
            )


def _replace_markers(rows: Sequence[Record], markers: tuple[str, ...]) -> Sequence[Record]:
    if not markers:
        return rows
    return [
        dict(zip(row, replace_text_markers(list(row.values()), markers), strict=True))
        for row in rows
    ]


class NumericFieldSelector:
    """Selects the numeric fields in the record batches of one fit, consistently across batches.

    A field is numeric if at least half of its first values are numbers. Every record must have it.
    """

    _HINT = "Give null for a missing value, or choose the fields with select=."

    def __init__(self, selected_columns: Columns | None = None, by: Columns | None = None) -> None:
        self._selected_columns = selected_columns
        self._by = by
        # None while a field has had only nulls, in which case it counts as numeric.
        self._is_numeric: dict[str, bool | None] = dict.fromkeys(selected_columns or (), True)
        self._columns = selected_columns
        self._record_count = 0

    def extract_tensor(self, rows: Sequence[object], markers: tuple[str, ...] = ()) -> Tensor:
        """Return the numeric fields of the next batch, in which `markers` are read as null.

        Errors count records across batches.
        """
        if not rows:
            return Tensor(np.empty(0))
        first_record_number = self._record_count + 1
        self._record_count += len(rows)
        rows = as_dicts(rows, first_record_number)
        groups = extract_record_groups(rows, self._by, first_record_number)
        rows = _replace_markers(rows, markers)
        keys = {
            name: key for name, key in get_field_keys(rows).items() if name not in (self._by or ())
        }
        if self._selected_columns is None:
            self._classify_fields(rows, keys)
        names = self._columns = self._get_numeric_names()
        record_keys = [keys.get(name, name) for name in names]
        try:
            cells = gather_cells(rows, record_keys)
        except KeyError:
            required = dict.fromkeys(name for name in names if self._is_numeric[name])
            check_fields(rows, required, self._HINT, first_record_number)
            cells = [row.get(key) for row in rows for key in record_keys]
        numbers, _ = read_fields(cells, names, first_record_number)
        fitted = set(names)
        left_out = parse_columns([name for name in self._is_numeric if name not in fitted])
        return Tensor(numbers, names, left_out=left_out, groups=groups)

    def _classify_fields(self, rows: Sequence[Record], keys: Mapping[str, object]) -> None:
        # Each record may have different fields, so avoid a lookup of every field in every record.
        undecided = {key for name, key in keys.items() if self._is_numeric.get(name) is None}
        if not undecided:
            return
        types = map(type, chain.from_iterable(map(dict.values, rows)))
        numeric_margin: dict[Any, int] = {}
        for (key, cell_type), count in Counter(
            zip(chain.from_iterable(rows), types, strict=True)
        ).items():
            if not is_null_type(cell_type):
                numeric_margin[key] = numeric_margin.get(key, 0) + (
                    count if is_number_type(cell_type) else -count
                )
        for name, key in keys.items():
            if key in undecided:
                self._is_numeric[name] = numeric_margin[key] >= 0 if key in numeric_margin else None

    def _get_numeric_names(self) -> Columns:
        known = self._is_numeric if self._columns is None else dict.fromkeys(self._columns)
        if late_names := [
            name for name, numeric in self._is_numeric.items() if numeric and name not in known
        ]:
            raise FeatureMismatch(
                f"Earlier records lack the numeric fields {format_values(late_names)}."
                f"{suggest_close_matches(known, late_names)} {self._HINT}"
            )
        if not (names := [name for name in known if self._is_numeric[name] is not False]):
            raise InvalidData(
                f"The records have no numeric field among {format_values(self._is_numeric)}."
            )
        return parse_columns(names)
