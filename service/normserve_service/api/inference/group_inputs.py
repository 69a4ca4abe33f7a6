"""Decodes the `groups` inputs of an infer request."""

import math
from dataclasses import replace

import numpy as np

from normserve.data.layout import Ints
from normserve.data.row_groups import Groups
from normserve.data.tensor import Tensor
from normserve.errors import InvalidGroup, InvalidTensor
from normserve.normalizer import Normalizer
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value, prefix_errors

GROUPS_INPUT = "groups"


def is_groups_name(name: str) -> bool:
    return name == GROUPS_INPUT or name.endswith(f"_{GROUPS_INPUT}")


def decode_bytes_elements(data: Buffer, count: int) -> list[bytes]:
    """Decode `count` BYTES elements, each prefixed by a little-endian 32-bit length."""
    content = bytes(data)
    texts: list[bytes] = []
    end = 0
    while end + 4 <= len(content) and len(texts) < count:
        start = end + 4
        end = start + int.from_bytes(content[end:start], "little")
        texts.append(content[start:end])
    if (len(texts), end) != (count, len(content)):
        raise InvalidTensor(f"Its {len(content)} bytes are not {count} length-prefixed strings.")
    return texts


def build_groups_tensor(values: object, shape: Ints) -> Tensor:
    """Return the flat or nested BYTES `values` as an empty tensor that carries only groups."""
    if isinstance(values, list) and all(isinstance(row, list) for row in values):
        values = [value for row in values for value in row]
    if not isinstance(values, list) or len(values) != math.prod(shape):
        raise InvalidTensor(
            f"The shape {list(shape)} does not match the data {format_value(values)}."
        )
    width = _count_group_columns(shape)
    columns = [
        Groups.from_values(values[index::width]).align_columns(None, 1).columns[0]
        for index in range(width)
    ]
    return Tensor(np.empty(0), groups=Groups(tuple(columns)))


def attach_groups(tensors: dict[str, Tensor], normalizer: Normalizer) -> dict[str, Tensor]:
    """Attach the input `groups`, or a multi's `MEMBER_groups`, to the matching `tensors`."""
    members = normalizer.named_members or {}
    # A model without groups may have an input of any name.
    groups_by_input = {
        name: _to_groups(name, tensors.pop(name))
        for name, tensor in list(tensors.items())
        if is_groups_name(name)
        and (tensor.groups is not None or (normalizer.group_count and name not in members))
    }
    used_names = set()
    for name, tensor in tensors.items():
        is_grouped = name not in members or members[name].groups is not None
        groups_name = f"{name}_{GROUPS_INPUT}"
        if groups_name not in groups_by_input and is_grouped:
            groups_name = GROUPS_INPUT
        if groups_name in groups_by_input:
            tensors[name] = replace(tensor, groups=groups_by_input[groups_name])
            used_names.add(groups_name)
    for name in groups_by_input.keys() - used_names:
        raise InvalidGroup(f"The input {format_value(name)} is the groups of no other input.")
    return tensors


def _to_groups(name: str, tensor: Tensor) -> Groups:
    with prefix_errors("In the input", name):
        data = tensor.data
        if tensor.groups is not None:
            return tensor.groups
        return Groups.from_values(data.reshape(-1, _count_group_columns(data.shape)))


def _count_group_columns(shape: Ints) -> int:
    if len(shape) not in (1, 2) or 0 in shape[1:]:
        raise InvalidGroup(f"Its shape must be [rows] or [rows, columns], but is {list(shape)}.")
    return math.prod(shape[1:])
