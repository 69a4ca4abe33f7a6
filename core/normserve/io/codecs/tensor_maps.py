"""Validates decoded msgpack or JSON values and converts them to tensors."""

import math
from collections.abc import KeysView
from typing import Any, NamedTuple

import numpy as np

from normserve.data.dtypes import FLOAT64, Array, DType, get_dtype_name, parse_dtype
from normserve.data.layout import Ints, Layout
from normserve.data.python_values import UnusedColumnFinder, clear_unused_cells, from_nested
from normserve.data.row_groups import NULL_KEY, Groups
from normserve.data.string_array import StringArray
from normserve.data.tensor import Batch, Tensor
from normserve.errors import InvalidLayout, InvalidTensor
from normserve.io.codecs.records import BODY_FORMS_HINT
from normserve.limits import Limits, MemoryCategory
from normserve.spec.columns import parse_columns
from normserve.utils.files import Buffer
from normserve.utils.messages import (
    format_value,
    format_values,
    prefix_errors,
    prefix_member_errors,
)


def serialize_groups(groups: Groups) -> Array | list[Any]:
    """Return `groups` as an integer array if all keys are single integers, or else as a list."""
    groups.check_no_fractions()
    first, *others = groups.columns
    if isinstance(first, StringArray):
        return groups.tolist() if others else first.tolist()
    return groups.tolist() if others or (first == NULL_KEY).any() else first


class MapConvention(NamedTuple):
    """A convention for encoding an array as a map."""

    # The entries that identify the convention. A reply repeats them.
    markers: tuple[tuple[str, Any], ...]
    dtype_key: str


NATIVE = MapConvention((), "dtype")
MSGPACK_NUMPY = MapConvention((("nd", True), ("kind", b"")), "type")
OPENPI = MapConvention((("__ndarray__", True),), "dtype")

_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)
_ARRAY_KEYS = dict.fromkeys(("dtype", "shape", "data", "view")).keys()
_CONTEXT_KEYS = dict.fromkeys((*_ARRAY_KEYS, "columns", "mask", "left_out")).keys()
_TENSOR_KEYS = dict.fromkeys((*_CONTEXT_KEYS, "context", "groups")).keys()
_VIEW_KEYS = ("strides", "spread", "offset")


def detect_convention(value: object) -> MapConvention:
    """Return the convention of a tensor's map, or of the first of several tensors."""
    if isinstance(value, dict) and isinstance(value.get("tensors"), dict):
        value = next(iter(value["tensors"].values()), None)
    if not isinstance(value, dict):
        return NATIVE
    return MSGPACK_NUMPY if "nd" in value else OPENPI if "__ndarray__" in value else NATIVE


def parse_batch(
    value: object, limits: Limits, find_unused: UnusedColumnFinder | None = None
) -> Batch:
    """Check and convert a tensor, or `{"tensors": {member: tensor}}`."""
    if not isinstance(value, dict) or "tensors" not in value:
        if find_unused is not None:
            value = _clear_unused_columns(value, find_unused)
        return parse_tensor(value, limits)
    if len(value) > 1 or not isinstance(value["tensors"], dict):
        raise InvalidTensor(
            f"Expected only tensors, a map from members to tensors, but got {format_value(value)}. "
            f"{BODY_FORMS_HINT}"
        )
    batch, nbytes = {}, 0
    for name, member in value["tensors"].items():
        with prefix_member_errors(name):
            batch[name] = tensor = parse_tensor(member, limits)
        nbytes += tensor.data.nbytes + (tensor.context.data.nbytes if tensor.context else 0)
    limits.reserve(MemoryCategory.DECODED, nbytes, "The dense copy of the tensors")
    return batch


def _clear_unused_columns(value: object, find_unused: UnusedColumnFinder) -> Any:
    """Return bare rows, or a tensor's map of rows, with 0 in the unused columns."""
    if not isinstance(value, dict):
        return clear_unused_cells(value, None, find_unused)
    rows = value.get("data")
    # A flat list has the width of its `shape`, and a view has a layout of its own.
    if "view" in value or not (isinstance(rows, list) and rows and isinstance(rows[0], list)):
        return value
    columns = None if value.get("columns") is None else parse_columns(value["columns"])
    return value | {"data": clear_unused_cells(rows, columns, find_unused)}


def parse_tensor(value: object, limits: Limits, keys: KeysView[str] = _TENSOR_KEYS) -> Tensor:
    """Check and convert a tensor's map, or bare nested lists."""
    data = parse_array(value, limits, keys=keys)
    if not isinstance(value, dict):
        return Tensor(data)
    columns, mask = value.get("columns"), value.get("mask")
    if mask is not None:
        with prefix_errors("In the mask"):
            mask = parse_array(mask, limits, default=_BOOL)
    if (context := value.get("context")) is not None:
        with prefix_errors("In the context"):
            context = parse_tensor(context, limits, _CONTEXT_KEYS)
    if isinstance(groups := value.get("groups"), dict):
        with prefix_errors("In the groups"):
            groups = parse_array(groups, limits, default=_INT64)
    return Tensor(
        data,
        None if columns is None else parse_columns(columns),
        mask if mask is None or mask.dtype == _BOOL else Tensor.of(data, mask=mask).mask,
        parse_columns(value["left_out"]) if "left_out" in value else (),
        context,
        None if groups is None else Groups.from_values(groups),
    )


def parse_array(
    value: object, limits: Limits, *, default: DType = FLOAT64, keys: KeysView[str] = _ARRAY_KEYS
) -> Array:
    """Parse `value`: a map with `keys`, or nested lists.

    `default` is the dtype if it names none.
    """
    if isinstance(value, list):
        array = from_nested(value, default)
        limits.check_rank(array.shape)
        return array
    if not isinstance(value, dict) or "data" not in value:
        actual = (
            f"a map of {format_values(value)}"
            if isinstance(value, dict) and value
            else format_value(value)
        )
        raise InvalidTensor(
            f"Expected a tensor: a map of dtype, shape and data. Got {actual}. {BODY_FORMS_HINT}"
        )
    dtype_key = "dtype" if value.keys() <= keys else _check_foreign_keys(value, keys)
    data, dtype = value["data"], value.get(dtype_key)
    shape, view = value.get("shape"), value.get("view")
    if shape is not None:
        shape = _parse_integers("shape", shape)
        limits.check_rank(shape)
    if not isinstance(data, (bytes, memoryview)):
        buffer = from_nested(data, default if dtype is None else parse_dtype(dtype))
        limits.check_rank(buffer.shape)
    elif dtype is None or shape is None:
        raise InvalidTensor(f"Binary data needs a {dtype_key} and a shape.")
    else:
        buffer = _parse_binary_data(data, parse_dtype(dtype), shape, view is not None)
    shape = buffer.shape if shape is None else shape
    if view is not None:
        layout = _parse_view_layout(shape, view)
        limits.reserve(
            MemoryCategory.DECODED, layout.size * buffer.itemsize, "The dense copy of the view"
        )
        return layout.create_view(buffer.ravel())
    if buffer.shape != shape and buffer.shape != (count_elements(shape),):
        raise InvalidTensor(
            f"The shape is given as {list(shape)}, but the data has {list(buffer.shape)}."
        )
    return buffer.reshape(shape)


def count_elements(shape: Ints) -> int:
    """Return the element count of an untrusted `shape`, or raise if no array can have it."""
    count = math.prod(shape)
    return count if 0 < count < 2**32 and min(shape or (1,)) > 0 else Layout.create(shape).size


def _check_foreign_keys(value: dict[str, object], keys: KeysView[str]) -> str:
    """Validate the keys of `value` against its convention, and return the key of its dtype."""
    convention = detect_convention(value)
    known = (convention.dtype_key, *list(keys)[1:], *dict(convention.markers))
    if unknown := [key for key in value if key not in known]:
        raise InvalidTensor(
            f"A tensor has no key {format_values(unknown)}. It takes {', '.join(known)}. "
            f"A record with a field named data goes in a list. {BODY_FORMS_HINT}"
        )
    if convention is MSGPACK_NUMPY and value.get("kind"):
        raise InvalidTensor(
            "The array has an object or record dtype. Only numbers are read, and nothing is "
            "ever unpickled."
        )
    return convention.dtype_key


def _parse_binary_data(data: Buffer, dtype: DType, shape: Ints, is_view: bool) -> Array:
    expected = (len(data) // dtype.itemsize if is_view else count_elements(shape)) * dtype.itemsize
    if len(data) != expected:
        subject = "A buffer of whole" if is_view else f"Shape {list(shape)} of"
        raise InvalidTensor(
            f"{subject} {get_dtype_name(dtype)} elements takes {expected} bytes, "
            f"but data has {len(data)}: "
            + ("it is truncated." if len(data) < expected else "the rest is surplus.")
        )
    return view_bytes_as_array(data, dtype)


def view_bytes_as_array(data: Buffer, dtype: DType) -> Array:
    """Return a flat view of raw elements."""
    buffer = np.frombuffer(data, dtype)
    # argmax has less call overhead than max, which matters for a small mask.
    if dtype.kind == "b" and buffer.size and data[buffer.view(np.uint8).argmax()] > 1:
        raise InvalidTensor("bool data must be bytes of 0 or 1.")
    return buffer


def _parse_view_layout(shape: Ints, view: object) -> Layout:
    if not isinstance(view, dict) or not view.keys() <= set(_VIEW_KEYS):
        raise InvalidLayout(
            f"view is a map of {', '.join(_VIEW_KEYS)}, but got {format_value(view)}."
        )
    view_options = {
        key: _parse_integers(key, value) for key, value in view.items() if value is not None
    }
    return Layout.create(shape, **view_options)


def _parse_integers(name: str, value: object) -> Ints:
    if isinstance(value, list):
        if set(map(type, value)) <= {int}:
            return tuple(value)
        # Some JSON writers encode every number as a float.
        if all(type(item) is int or (type(item) is float and item.is_integer()) for item in value):
            return tuple(map(int, value))
    raise InvalidLayout(f"{name} must be a list of integers, but got {format_value(value)}.")
