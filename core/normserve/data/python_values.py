"""Converts Python scalars and nested lists to arrays, and back.

Unlike NumPy, it never silently converts text, dates, None or bool.
"""

import math
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import batched, chain
from numbers import Real
from typing import Any

import numpy as np

from normserve.data.dtypes import BFLOAT16, FLOAT64, Array, DType
from normserve.data.layout import Ints
from normserve.errors import InvalidTensor, LimitExceeded
from normserve.utils.messages import format_value

_BUILTIN_NUMBER_TYPES = frozenset((float, int, bool))


@lru_cache(maxsize=256)
def is_number_type(cell_type: type) -> bool:
    """Return whether `cell_type` is a real number type. That includes bool, but not timedelta."""
    numbers = Real, Decimal, np.bool_, BFLOAT16.type
    return issubclass(cell_type, numbers) and cell_type is not np.timedelta64


def is_null_type(cell_type: type) -> bool:
    """Return whether `cell_type` is the type of None or of `pandas.NA`."""
    return cell_type.__name__ in ("NoneType", "NAType")


def read_cells(
    cells: Sequence[Any], create_error: Callable[[int], Exception]
) -> tuple[Array, Array | None]:
    """Return `cells` as float64 with NaN for nulls, and the null mask if there are nulls.

    `create_error` takes the index of a cell that float64 cannot represent.
    """
    types = set(map(type, cells))
    nulls = None
    if not types <= _BUILTIN_NUMBER_TYPES and (null_types := set(filter(is_null_type, types))):
        cells, nulls = _replace_nulls(cells, null_types)
        types -= null_types
    if types <= _BUILTIN_NUMBER_TYPES:
        try:  # This is three times as fast as np.array.
            return np.frombuffer(_get_packer(len(cells))(*cells)), nulls
        except struct.error:
            raise create_error(_find_invalid_cell(cells)) from None
    if not all(map(is_number_type, types)):
        raise create_error(_find_invalid_cell(cells))
    try:
        numbers = np.fromiter(map(float, cells), FLOAT64, len(cells))
    except OverflowError, ValueError:
        raise create_error(_find_invalid_cell(cells)) from None
    # A Decimal that is too large becomes infinity without an error.
    for index in np.isinf(numbers).nonzero()[0].tolist():
        if not _is_float_convertible(cells[index]):
            raise create_error(index)
    return numbers, nulls


def _replace_nulls(cells: Sequence[object], null_types: set[type]) -> tuple[list[Any], Array]:
    """Return `cells` with NaN for those of `null_types`, and the null mask."""
    filled = list(cells)
    null_mask = bytearray(len(cells))
    for index, cell in enumerate(cells):
        if type(cell) in null_types:
            filled[index] = math.nan
            null_mask[index] = True
    return filled, np.frombuffer(null_mask, bool)


@lru_cache(maxsize=256)
def _get_packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}d").pack


def _find_invalid_cell(cells: Sequence[object]) -> int:
    return next(index for index, cell in enumerate(cells) if not _is_float_convertible(cell))


def _is_float_convertible(cell: Any) -> bool:
    try:
        return is_number_type(cell.__class__) and (not math.isinf(cell) or cell == float(cell))
    except OverflowError, ValueError:
        return False


# JSON has no literals for these.
_NON_FINITE_VALUES = {None: math.nan, "NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
MAX_NUMPY_RANK = 32

# Takes the column names, if any, and the row width. Returns the indices of the unused columns.
type UnusedColumnFinder = Callable[[tuple[str, ...] | None, int], list[int]]


def from_nested(value: object, dtype: DType) -> Array:
    """Convert nested lists to an array. Raise `InvalidTensor` if `dtype` cannot hold a value."""
    shape, leaves = _flatten_lists(value)
    if dtype.kind == "c":
        if leaves and shape[-1:] != (2,):
            raise InvalidTensor("In lists, each complex number is a pair: [real, imaginary].")
        parts = _to_float_array(leaves, np.dtype(f"f{dtype.itemsize // 2}"))
        return parts.view(dtype.newbyteorder("=")).reshape(shape[:-1] if leaves else shape)
    convert = _to_integer_array if dtype.kind in "biu" else _to_float_array
    return convert(leaves, dtype).reshape(shape)


def from_objects(value: object) -> Array:
    """Convert nested lists of any numeric type to float64. None and `pandas.NA` become NaN."""
    shape, leaves = _flatten_lists(value)
    if str in set(map(type, leaves)):  # Accept the same strings as in JSON.
        leaves = [
            _NON_FINITE_VALUES.get(leaf, leaf) if type(leaf) is str else leaf for leaf in leaves
        ]
    numbers, _ = read_cells(
        leaves,
        lambda index: InvalidTensor(f"Expected a number, but got {format_value(leaves[index])}."),
    )
    return np.require(numbers, requirements="W").reshape(shape)


def has_non_numeric_cells(rows: object) -> bool:
    """Return whether `rows`, a row or a list of rows, holds a non-numeric scalar or a bool."""
    if not isinstance(rows, list | tuple) or not rows:
        return False
    is_nested = all(isinstance(row, list | tuple) for row in rows)
    cell_types: set[Any] = set(map(type, chain.from_iterable(rows) if is_nested else rows))
    return any(
        issubclass(cell_type, str | bool)
        or not (is_number_type(cell_type) or hasattr(cell_type, "__len__"))
        for cell_type in cell_types
    )


def clear_unused_cells(
    rows: object, columns: tuple[str, ...] | None, find_unused: UnusedColumnFinder
) -> Any:
    """Return `rows` with 0 in each unused column, if it `has_non_numeric_cells`."""
    if not has_non_numeric_cells(rows):
        return rows
    shape, cells = _flatten_lists(rows)
    width = shape[-1]
    if columns is not None and len(columns) != width:
        return rows
    for index in find_unused(columns, width):
        cells[index::width] = [0] * (len(cells) // width)
    return cells if len(shape) == 1 else list(map(list, batched(cells, width, strict=True)))


def to_nested(array: Array) -> Any:
    """Return lists for JSON: NaN is None, infinities are text, and complex numbers are pairs."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind in "biu":
        return array.tolist()
    numbers = array.astype(np.float64, copy=False)
    if np.isfinite(numbers).all():
        return numbers.tolist()
    cells = numbers.astype(object)
    cells[np.isnan(numbers)] = None
    cells[numbers == np.inf] = "Infinity"
    cells[numbers == -np.inf] = "-Infinity"
    return cells.tolist()


def _flatten_lists(value: Any) -> tuple[Ints, list[Any]]:
    shape: list[int] = []
    level = [value]
    while level and isinstance(level[0], list | tuple):
        length = len(level[0])
        for index, row in enumerate(level):
            if not isinstance(row, list | tuple) or len(row) != length:
                position = list(map(int, np.unravel_index(index, shape)))
                raise InvalidTensor(
                    f"The lists are ragged: the first has {length} items, "
                    f"but at {position} there is {format_value(row)}."
                )
        shape.append(length)
        if len(shape) > MAX_NUMPY_RANK:
            raise LimitExceeded(f"The lists are nested more than {MAX_NUMPY_RANK} deep.")
        level = list(chain.from_iterable(level))
    return tuple(shape), level


def _to_float_array(leaves: list[object], dtype: DType) -> Array:
    if not set(map(type, leaves)) <= {int, float}:
        leaves = [_parse_float(leaf) for leaf in leaves]
    try:
        wide = np.array(leaves, np.float64)
    except OverflowError as error:
        raise InvalidTensor("An integer is too large for float64.") from error
    if dtype == wide.dtype:
        return wide
    with np.errstate(over="ignore", invalid="ignore"):  # A signalling NaN is invalid.
        narrow = wide.astype(dtype)
    if (overflowed := np.isinf(narrow) & np.isfinite(wide)).any():
        raise InvalidTensor(f"{wide[overflowed][0]} is too large for {dtype.name}.")
    return narrow


def _parse_float(leaf: object) -> Any:
    if isinstance(leaf, int | float | np.integer | np.floating) and not isinstance(leaf, bool):
        return leaf
    if isinstance(leaf, str | None) and leaf in _NON_FINITE_VALUES:
        return _NON_FINITE_VALUES[leaf]
    hint = " For true and false, declare the tensor as bool." if isinstance(leaf, bool) else ""
    if isinstance(leaf, dict):
        hint = " Give records as a plain list, and not as the data of a tensor."
    raise InvalidTensor(f"Expected a number, but got {format_value(leaf)}.{hint}")


def _to_integer_array(leaves: list[Any], dtype: DType) -> Array:
    is_boolean = dtype.kind == "b"
    low, high = (0, 1) if is_boolean else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    exact_types = {int, bool} if is_boolean else {int}
    if not set(map(type, leaves)) <= exact_types or (
        leaves and not low <= min(leaves) <= max(leaves) <= high
    ):
        for leaf in leaves:
            is_integer = type(leaf) in exact_types or (
                isinstance(leaf, float) and leaf.is_integer()
            )
            if not is_integer or not low <= leaf <= high:
                raise InvalidTensor(
                    f"{dtype.name} holds integers from {low} to {high}, but got "
                    f"{format_value(leaf)}."
                )
        leaves = list(map(int, leaves))
    return np.array(leaves, dtype)
