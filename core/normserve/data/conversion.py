"""Converts array-likes to NumPy arrays, and rejects types that NumPy would convert incorrectly."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from normserve.data.dtypes import Array, parse_dtype
from normserve.data.python_values import MAX_NUMPY_RANK, from_objects
from normserve.errors import InvalidTensor
from normserve.utils.messages import format_value

_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, range)
_BASIC_TYPES = frozenset((float, int, str, np.ndarray, list, tuple))
_MASKED_MESSAGE = (
    "A NumPy masked array marks missing elements, whereas normserve's mask marks valid ones. "
    "Pass x.data with mask=~x.mask, or x.astype(float).filled(numpy.nan), for each such x."
)
_HIDDEN_MASK_MESSAGE = (
    "This {} reads as a masked array, whose fill values would be read as data. "
    "Pass x[:].astype(float).filled(numpy.nan)."
)
_SPARSE_MESSAGE = (
    "A sparse matrix is not supported, because its zeros may become nonzero. Pass x.toarray()."
)
_TEXT_MESSAGE = (
    "Expected numbers, but got text. To use a file, read it first, as pandas.read_csv does."
)
# Error messages, keyed by the names that `get_type_names` returns.
_UNSUPPORTED_TYPES = {
    "builtins.str": _TEXT_MESSAGE,
    "pathlib.PurePath": _TEXT_MESSAGE,
    "numpy.MaskedArray": _MASKED_MESSAGE,
    "scipy.spmatrix": _SPARSE_MESSAGE,
    "scipy.sparray": _SPARSE_MESSAGE,
    "netCDF4.Dataset": (
        "A netCDF4 Dataset is a file of variables. Pass xarray.open_dataset(x.filepath())."
    ),
    "polars.LazyFrame": (
        "A lazy frame has no values yet. Pass frame.collect(), or its collect_batches()."
    ),
    "torch.Dataset": "A torch Dataset holds samples. Fit on DataLoader(dataset), with item=.",
}


@lru_cache(maxsize=256)
def get_type_names(data_type: type) -> frozenset[str]:
    """Return the names of `data_type` and its bases, as in `pandas.DataFrame`, without imports."""
    return frozenset(
        f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in data_type.__mro__
    )


def is_array_like(data: Any) -> bool:
    """Return whether `data` represents one array, so that a fit must not iterate over it."""
    names = get_type_names(data.__class__) - {"torch.Dataset"}  # An IterableDataset is a stream.
    return (
        hasattr(type(data), "__array__")
        or isinstance(data, memoryview)
        or not names.isdisjoint(_UNSUPPORTED_TYPES)
    )


@lru_cache(maxsize=256)
def is_list_type(data_type: type) -> bool:
    """Return whether NumPy converts `data_type` item by item, like a list, tuple or deque."""
    is_flat = issubclass(data_type, _FLAT_SEQUENCES) or hasattr(data_type, "__array__")
    return issubclass(data_type, Sequence) and not is_flat


def iter_non_basic_items(data: Any) -> Iterator[Any]:
    """Yield one item of each type outside `_BASIC_TYPES`, from every depth of nested lists."""
    level = data if is_list_type(data.__class__) else ()
    for _ in range(MAX_NUMPY_RANK):
        types = set(map(type, level))
        for item_type in types - _BASIC_TYPES:
            yield next(item for item in level if type(item) is item_type)
        if not (list_types := set(filter(is_list_type, types))):
            return
        # A row that starts with a number holds no arrays, or else NumPy rejects it as ragged.
        rows = (row for row in level if type(row) in list_types and row)
        level = list(chain.from_iterable(row for row in rows if type(row[0]) not in (float, int)))


def as_array(data: object) -> Array:
    """Return `data` as an array of a supported dtype, without a copy if it is one."""
    array = data if type(data) is np.ndarray else _convert_to_array(data)
    if array.dtype.kind == "O":
        cells = array.tolist()
        _check_items_supported(cells)
        return from_objects(cells) if array.size else np.empty(array.shape)
    parse_dtype(array.dtype)
    return array


def _convert_to_array(data: object) -> Array:
    _check_type_supported(type(data))
    _check_items_supported(data)
    return np.asarray(_to_unmasked_array(data))


def _to_unmasked_array(data: object) -> Array:
    try:
        array = np.asanyarray(data)
    except MemoryError:
        raise
    except Exception as error:  # Each library raises a different exception.
        raise InvalidTensor(
            f"Expected an array of numbers, but got {format_value(data)}: {error}"
        ) from error
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise InvalidTensor(_HIDDEN_MASK_MESSAGE.format(type(data).__name__))
    return array


def _check_type_supported(data_type: type) -> None:
    for name in get_type_names(data_type) & _UNSUPPORTED_TYPES.keys():
        raise InvalidTensor(_UNSUPPORTED_TYPES[name])


def _check_items_supported(data: object) -> None:
    """Raise `InvalidTensor` if the nested lists `data` hold an unsupported item at any depth."""
    for item in iter_non_basic_items(data):
        _check_type_supported(type(item))
        if hasattr(type(item), "__array__") and not isinstance(item, np.generic):
            _to_unmasked_array(item)
