"""Splits a batch into frames that fit a server's body limit and memory."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from normserve.data.layout import Ints
from normserve.data.tensor import Batch, Tensor, get_mask_broadcast_shape
from normserve.kinds.multi import get_member_specs
from normserve.kinds.registry import find_kind, split_spec
from normserve.stats.summary import ColumnSummary

MAX_FRAME_BYTES = 8 * 2**20
# Bytes reserved for a frame's keys and shapes.
_ENVELOPE_BYTES = 1024


def split_batch(batch: Batch, spec: Mapping[str, Any]) -> Iterator[Batch]:
    """Split `batch` along non-feature axes into parts of at most about `MAX_FRAME_BYTES`."""
    members = get_member_specs(spec)
    if isinstance(batch, Tensor):
        yield from _split_tensor(batch, next(iter(members.values())) if len(members) == 1 else spec)
        return
    for name, tensor in batch.items():
        yield from ({name: frame} for frame in _split_tensor(tensor, members.get(name, {})))


def _split_tensor(batch: Tensor, spec: Mapping[str, Any]) -> Iterator[Tensor]:
    name_bytes = sum(len(name.encode()) + 5 for name in batch.columns or ())
    max_bytes = max(MAX_FRAME_BYTES - _ENVELOPE_BYTES - name_bytes, MAX_FRAME_BYTES // 2)
    # Only the server knows the feature axes of a kind that is not registered here.
    kind_class = find_kind(spec.get("kind"))
    if _count_bytes(batch) <= max_bytes or kind_class is None or kind_class.takes_members:
        return iter((batch,))
    kind, rest = split_spec({key: value for key, value in spec.items() if key != "name"})
    data = batch.data
    mask = batch.mask
    # Given parameters need only the column names, unless a top-level kind validates the data.
    is_checked = kind.checks_data or kind.summary_class is not ColumnSummary
    if kind.is_fully_specified(rest) and ("name" in spec or not is_checked):
        return iter((Tensor(data[:0], batch.columns, left_out=batch.left_out),))
    axes = kind.get_fit_axes(data.shape, kind.parse_fit_options(rest))
    mask = (
        None
        if mask is None
        else mask.reshape(get_mask_broadcast_shape(mask.shape, data.shape, axes))
    )
    return _split_along_samples(replace(batch, mask=mask), axes, max_bytes)


def _split_along_samples(batch: Tensor, feature_axes: Ints, max_bytes: int) -> Iterator[Tensor]:
    shape = batch.data.shape
    mask = batch.mask
    axis = next((axis for axis, n in enumerate(shape) if n > 1 and axis not in feature_axes), None)
    if axis is None or _count_bytes(batch) <= max_bytes:
        yield batch
        return
    step = max(1, shape[axis] * max_bytes // _count_bytes(batch))
    for start in range(0, shape[axis], step):
        part = (*[slice(None)] * axis, slice(start, start + step))
        chunk = replace(batch, data=batch.data[part], mask=None if mask is None else mask[part])
        if batch.groups is not None and axis == 0:
            chunk = replace(chunk, groups=batch.groups[part[0]])
        yield from _split_along_samples(chunk, feature_axes, max_bytes)


def _count_bytes(batch: Tensor) -> int:
    return sum(
        array.nbytes for array in (batch.data, batch.mask, batch.groups) if array is not None
    )
