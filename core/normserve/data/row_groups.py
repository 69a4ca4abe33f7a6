"""Reads the group key of each row from any container.

A key is a string or an integer. 7, 7.0 and "7" are one group. "007" and "7.0" are two others.
"""

import json
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.data.conversion import get_type_names
from normserve.data.dtypes import Array
from normserve.data.python_values import is_null_type, is_number_type
from normserve.data.string_array import StringArray
from normserve.errors import InvalidGroup
from normserve.utils.messages import format_value, format_values

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

# Contiguous int64, where null is `NULL_KEY`, or strings, where null is the empty string.
type Keys = Array | StringArray
type Key = int | str | None

NULL_KEY = -(2**63)
MAX_INTEGER_KEY = 2**63 - 1
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,18}")
_KEY_TYPE_MESSAGE = "A group is text or an integer"


def to_keys(values: Any) -> Keys:
    """Return the keys in `values`: a list, an array, or a pandas, Polars or Arrow column."""
    if isinstance(values, StringArray):
        return values
    if isinstance(values, list | tuple):
        return _from_cells(values)
    names = get_type_names(values.__class__)
    if "numpy.MaskedArray" in names:
        return _from_cells(values.tolist())
    if "polars.Series" in names:
        return _from_polars(values)
    if not names.isdisjoint(("pyarrow.Array", "pyarrow.ChunkedArray")):
        return _from_arrow(values)
    if not names.isdisjoint(("pandas.Series", "pandas.Index", "pandas.ExtensionArray")):
        return _from_pandas(getattr(values, "array", values))
    return _from_array(np.asarray(values))


def parse_key(text: str) -> Key:
    """Return `text` as an integer key if it is a canonical integer, or None if it is empty."""
    is_number = _INTEGER_PATTERN.fullmatch(text) and abs(int(text)) <= MAX_INTEGER_KEY
    return int(text) if is_number else text or None


def keys_to_list(keys: Keys) -> list[Key]:
    """Return `keys` as Python values, with None for a null."""
    if isinstance(keys, StringArray):
        return list(map(parse_key, keys.tolist()))
    return [None if key == NULL_KEY else key for key in keys.tolist()]


def concatenate_keys(parts: Sequence[Keys]) -> Keys:
    numbers = [part for part in parts if not isinstance(part, StringArray)]
    if len(numbers) == len(parts):
        return np.concatenate(numbers)
    return StringArray.concatenate(
        [part if isinstance(part, StringArray) else _format_integer_keys(part) for part in parts]
    )


def _format_integer_keys(numbers: Array) -> StringArray:
    return _from_fixed_width(np.where(numbers == NULL_KEY, b"", numbers.astype("S20")))


def _from_cells(cells: Sequence[Any]) -> Keys:
    types = set(map(type, cells))
    if types <= {int}:
        try:
            return np.array(cells, np.int64)
        except OverflowError:
            pass
    try:
        return StringArray.from_strings(cells if types == {str} else list(map(_format_key, cells)))
    except UnicodeError as error:
        raise InvalidGroup(f"A group's name must be Unicode text: {error.args[-1]}.") from None


def _format_key(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes | memoryview):
        return str(cell, "utf-8")
    if is_null_type(type(cell)):
        return ""
    if isinstance(cell, bool | np.bool_) or not is_number_type(cell.__class__):
        raise InvalidGroup(
            f"{_KEY_TYPE_MESSAGE}, but got {format_value(cell)}. Convert it to one of those."
        )
    if isinstance(cell, int | np.integer):
        if abs(int(cell)) >= 2**1024:  # Python limits the digits of int-to-str conversion.
            raise InvalidGroup(
                f"{_KEY_TYPE_MESSAGE}, but got an integer that is too long, with over 300 digits."
            )
        return str(int(cell))
    if isinstance(cell, Decimal) and cell.is_finite() and cell == cell.to_integral_value():
        return _format_key(int(cell) if cell.adjusted() < 400 else 2**1024)
    [key] = _from_floats(np.array([cell], cell.dtype if isinstance(cell, np.floating) else float))
    return "" if key == NULL_KEY else str(key)


def _from_array(array: Array) -> Keys:
    if array.ndim != 1:
        raise InvalidGroup(f"Expected one group for each row, but got the shape {array.shape}.")
    kind = array.dtype.kind
    if kind == "i" or (kind == "u" and (array.itemsize < 8 or array.max(initial=0) < 2**63)):
        return np.require(array, np.int64, ["C", "A"])
    if kind == "f":
        return _from_floats(array)
    if kind == "U":
        code_points = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).view(np.uint32)
        if code_points.size and code_points.max() < 128:
            return _from_fixed_width(code_points.astype(np.uint8).view(f"S{array.itemsize // 4}"))
    if kind in "mM" and array.size:  # Their `tolist` may return integers.
        _format_key(array[0])
    return _from_cells(array.tolist())


def _from_fixed_width(array: Array) -> StringArray:
    starts = np.arange(0, array.nbytes, array.itemsize)
    return StringArray(array.view(np.uint8), starts, starts + np.char.str_len(array))


def _from_floats(array: Array) -> Array:
    exact_limit = 2.0 ** (np.finfo(array.dtype).nmant + 1)
    is_null = np.isnan(array)
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        is_integer = (np.trunc(array) == array) & (np.abs(array) < exact_limit)
    if (is_invalid := ~is_null & ~is_integer).any():
        value = array[is_invalid.argmax()]
        if not value.is_integer():
            raise create_fraction_error(float(value))
        raise InvalidGroup(
            f"The group {value:.0f} has the dtype {array.dtype.name}, which may have rounded it. "
            "Pass the groups as integers or as text."
        )
    numbers = np.where(is_null, 0, array).astype(np.int64)
    numbers[is_null] = NULL_KEY
    return numbers


def create_fraction_error(value: object) -> InvalidGroup:
    return InvalidGroup(f"{_KEY_TYPE_MESSAGE}, but {format_value(value)} is fractional.")


def _from_pandas(array: Any) -> Keys:
    if hasattr(array, "categories"):
        used = array.remove_unused_categories() if array.categories.dtype.kind == "f" else array
        return _decode_dictionary(to_keys(used.categories), used.codes)
    if hasattr(array, "_pa_array"):
        return _from_arrow(array.__arrow_array__())
    if hasattr(array, "_mask") and array.dtype.kind in "iu" and array.isna().any():
        return _from_cells(array.tolist())  # NumPy would convert them to floats.
    return _from_array(np.asarray(array))


def _from_polars(series: pl.Series) -> Keys:
    if series.dtype.is_numeric() and not series.null_count() and "128" not in str(series.dtype):
        return to_keys(series.to_list() if series.dtype.is_decimal() else series.to_numpy())
    needs_python_values = series.dtype.is_object() or "128" in str(series.dtype)
    return _from_cells(series.to_list()) if needs_python_values else _from_arrow(series.to_arrow())


def _from_arrow(array: pa.Array | pa.ChunkedArray) -> Keys:
    import pyarrow as pa

    from normserve.data.arrow_columns import combine_chunks

    array = combine_chunks(array) if isinstance(array, pa.ChunkedArray) else array
    arrow_type = array.type
    if pa.types.is_dictionary(arrow_type) and pa.types.is_floating(arrow_type.value_type):
        return _from_arrow(array.dictionary_decode())
    if pa.types.is_dictionary(arrow_type):
        codes = array.indices.cast(pa.int64())
        codes = codes.fill_null(-1) if codes.null_count else codes
        return _decode_dictionary(_from_arrow(array.dictionary), codes.to_numpy())
    if arrow_type in (pa.string(), pa.large_string(), pa.string_view()) and len(array):
        array = array.cast(pa.large_string())
        array = array.fill_null("") if array.null_count else array
        _, offsets, data = array.buffers()
        ends = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        return StringArray.from_offsets(np.frombuffer(data or b"", np.uint8), ends)
    if pa.types.is_floating(arrow_type) or (
        pa.types.is_integer(arrow_type) and not array.null_count
    ):
        return _from_array(array.to_numpy(zero_copy_only=False))
    try:
        cells = array.to_pylist()
    except (ValueError, OverflowError) as error:  # Python cannot represent every date and time.
        raise InvalidGroup(
            f"{_KEY_TYPE_MESSAGE}, but got a column of {format_value(str(arrow_type))}."
        ) from error
    return _from_cells(cells)


def _decode_dictionary(values: Keys, codes: Array) -> Keys:
    """Return `values[codes]`, where the code -1 is a null."""
    if isinstance(values, StringArray):
        return StringArray(values.data, np.append(values.starts, 0), np.append(values.ends, 0))[
            codes
        ]
    return np.asarray(np.append(values, NULL_KEY)[codes])


# With several columns in `by`, a name is a tuple.
type GroupName = Key | tuple[Key, ...]

_FRACTION_PATTERN = re.compile(r"[-+]?[0-9]*[.,][0-9]*[1-9][0-9]*([eE][-+]?[0-9]+)?")


@dataclass(frozen=True, eq=False, slots=True)
class Groups:
    """The group of each row: one key column, or several that form a composite key."""

    columns: tuple[Keys, ...]
    # The column names, if the keys came from a frame.
    labels: tuple[str, ...] | None = None
    # Whether the keys are from an untyped file, in which the text 7.5 may be a number.
    is_untyped: bool = False
    # The pandas or xarray index of the keys, which must equal that of the data.
    index: Any = None
    # The xarray dimension of the keys.
    dimension: Hashable | None = None

    @staticmethod
    def from_values(values: Any) -> Groups:
        """Read `values`: one key column, or rows or a frame of composite keys."""
        if isinstance(values, Groups):
            return values
        if isinstance(values, str | bytes | dict | set) or not _is_iterable(values):
            raise InvalidGroup(
                f"groups must list the group of each row, but got {format_value(values)}. For one "
                "group of all rows use group=, and for the name of a column, by=."
            )
        if hasattr(type(values), "isel") and hasattr(values, "dims") and hasattr(values, "shape"):
            dimension = values.dims[0]
            index = getattr(values, "indexes", {}).get(dimension)
            return replace(Groups.from_values(np.asarray(values)), index=index, dimension=dimension)
        index = values.index if hasattr(type(values), "iloc") else None
        if labels := list(getattr(values, "column_names", getattr(values, "columns", ()))):
            columns = tuple(to_keys(values[label]) for label in labels)
            return Groups(columns, tuple(map(str, labels)), index=index)
        if len(getattr(values, "shape", ())) == 2 and values.shape[1]:
            return Groups(tuple(map(to_keys, np.asarray(values).T)))
        if "MultiIndex" in type(values).__name__ or not hasattr(values, "__array__"):
            values = list(values)
        if not (isinstance(values, list) and values and isinstance(values[0], list | tuple)):
            return Groups((to_keys(values),), index=index)
        width = len(values[0])
        if not width or not all(
            isinstance(row, list | tuple) and len(row) == width for row in values
        ):
            raise InvalidGroup(f"Each group must be a list of {width or 'some'} values.")
        return Groups(tuple(map(to_keys, zip(*values, strict=True))))

    @staticmethod
    def from_name(name: object, width: int | None = None) -> Groups:
        """Read one group's `name`. If `width` > 1, a string is a JSON list or comma-separated."""
        if isinstance(name, str) and width not in (None, 1):
            text = name
            name = name.split(",")
            with suppress(ValueError, RecursionError):
                name = json.loads(text) if text.startswith("[") else name
        parts = name if isinstance(name, list | tuple) and name else [name]
        return Groups(tuple(to_keys([part]) for part in parts))

    @staticmethod
    def concatenate(parts: Sequence[Groups]) -> Groups:
        if len(widths := {len(part.columns) for part in parts}) > 1:
            raise InvalidGroup(
                f"The groups differ in their number of columns: {format_values(widths)}."
            )
        columns = zip(*(part.columns for part in parts), strict=True)
        return Groups(tuple(map(concatenate_keys, columns)))

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: slice | Array) -> Groups:
        """Return the groups at `index`: a slice without a step, or an array of indices."""
        return replace(self, columns=tuple(column[index] for column in self.columns), index=None)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns)

    def repeat_first(self, count: int) -> Groups:
        """Return the first group, repeated `count` times."""
        return self[np.zeros(count, np.intp)]

    def tolist(self) -> list[GroupName]:
        key_lists = [keys_to_list(column) for column in self.columns]
        return list(zip(*key_lists, strict=True)) if len(key_lists) > 1 else list(key_lists[0])

    def align_columns(self, by: tuple[str, ...] | None, width: int) -> Groups:
        """Check that there are `width` key columns, and return them in the order of `by`."""
        if len(self.columns) != width:
            if not len(self):  # An empty list does not determine the number of key columns.
                return Groups(self.columns[:1] * width)
            by_suffix = f" ({format_values(by)})" if by else ""
            raise InvalidGroup(
                f"A group here has {width} {'value' if width == 1 else 'values'}{by_suffix}, but "
                f"got {len(self.columns)}."
            )
        if not (self.labels and by) or set(self.labels).isdisjoint(by):
            return self
        if set(self.labels) != set(by):
            raise InvalidGroup(
                f"The groups have the columns {format_values(self.labels)}, but by is "
                f"{format_values(by)}."
            )
        return Groups(tuple(self.columns[self.labels.index(name)] for name in by))

    def check_index(self, data: Any) -> None:
        """Raise `InvalidGroup` if the pandas indexes of the groups and `data` differ."""
        if self.index is None or not hasattr(type(data), "iloc") or hasattr(data, "dask"):
            return
        # If the lengths differ, `data` may be one row. If not, the count check fails later.
        if len(self.index) == len(data) and not self.index.equals(data.index):
            raise InvalidGroup(
                "The groups have another index than the data. Align them with "
                "groups.loc[data.index], or to match by position, pass groups.to_numpy()."
            )

    def check_no_fractions(self) -> None:
        """Raise `InvalidGroup` for a key such as 7.5 from an untyped file."""
        for column in self.columns if self.is_untyped else ():
            if not isinstance(column, StringArray):
                continue
            compacted = column.compact()
            data = compacted.data
            separator_offsets = np.flatnonzero((data == ord(".")) | (data == ord(",")))
            candidates = compacted[
                np.unique(compacted.ends.searchsorted(separator_offsets, side="right"))
            ]
            for text in filter(_FRACTION_PATTERN.fullmatch, candidates.tolist()):
                raise InvalidGroup(
                    f"{create_fraction_error(text)} If it is a name, use a file with types, "
                    "like Parquet."
                )


def _is_iterable(values: object) -> bool:
    return bool(np.iterable(values))


def check_group_count(count: int, shape: tuple[int, ...]) -> None:
    """Raise `InvalidGroup` unless `count` equals `shape[0]`."""
    if shape[:1] != (count,):
        raise InvalidGroup(
            f"There are {count} groups for data of shape {shape}. Give one for each index of "
            "axis 0."
        )
