"""Adapters for NumPy arrays, array-likes and CPU torch tensors. All return NumPy arrays."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from normserve.data.adapters.base import (
    DataAdapter,
    FitReader,
    InputSchema,
    Transformer,
    UnpackedBatch,
)
from normserve.data.adapters.column_matching import get_array_columns, make_unused_column_finder
from normserve.data.dtypes import BFLOAT16, Array
from normserve.data.masks import align_mask
from normserve.data.python_values import clear_unused_cells, has_non_numeric_cells
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import InvalidTensor
from normserve.spec.columns import Columns


class ArrayAdapter(DataAdapter):
    """The base class of adapters whose result is a NumPy array."""

    def to_array_like(self, data: Any) -> Any:
        """Return `data` in a form that NumPy converts correctly."""
        return data

    def to_tensor(self, schema: InputSchema, data: Any, options: TransformOptions) -> Tensor:
        """Return `data` as a tensor with its column names and mask, for an apply or a revert."""
        data, mask, mask_columns = _split_mask(self.to_array_like(data), options.mask)
        if find_unused := make_unused_column_finder(schema, options):
            rows = _unpack_objects(data)
            if (cleared := clear_unused_cells(rows, options.columns, find_unused)) is not rows:
                data = np.array(cleared, object)
        tensor = Tensor.of(data)
        if options.columns is not None:
            tensor = replace(tensor, columns=options.columns)
        if mask is None:
            return tensor
        shape = tensor.data.shape
        columns = tensor.columns or get_array_columns(schema, shape, options)
        return Tensor.of(tensor, mask=align_mask(mask, columns, shape, mask_columns))

    def unpack(self, schema: InputSchema, data: Any, options: TransformOptions) -> UnpackedBatch:
        return UnpackedBatch(self.to_tensor(schema, data, options), attrgetter("data"))

    def read_fit_batch(self, data: Any, mask: Any, reader: FitReader) -> Tensor:
        data, mask, mask_columns = _split_mask(self.to_array_like(data), mask)
        tensor = Tensor.of(data)
        columns = tensor.columns or reader.array_columns
        return Tensor.of(tensor, mask=align_mask(mask, columns, tensor.data.shape, mask_columns))

    def transform(self, normalizer: Transformer, data: Any, options: TransformOptions) -> Array:
        return transform_tensor(normalizer, self.to_tensor(normalizer, data, options), options)

    def needs_schema(self, data: Any) -> bool:
        if isinstance(data, Tensor):
            return data.mask_columns is not None
        return has_non_numeric_cells(_unpack_objects(data))


def _unpack_objects(data: Any) -> Any:
    """Return a non-empty object array as nested lists, and any other `data` unchanged."""
    is_objects = type(data) is np.ndarray and data.dtype.hasobject and data.size
    return data.tolist() if is_objects else data


def _split_mask(data: Any, mask: Any) -> tuple[Any, Any, Columns | None]:
    """Return `data` without its mask, the effective mask, and that mask's column names."""
    if not isinstance(data, Tensor) or data.mask is None:
        return data, mask, None
    unmasked = replace(data, mask=None, mask_columns=None)
    return (unmasked, data.mask, data.mask_columns) if mask is None else (unmasked, mask, None)


def transform_tensor(normalizer: Transformer, tensor: Tensor, options: TransformOptions) -> Array:
    """Transform `tensor`, into `options.out` if it is set. `out` may overlap the input."""
    out = options.out
    if out is not None and tensor.mask is not None and np.may_share_memory(tensor.mask, out):
        tensor = replace(tensor, mask=tensor.mask.copy())
    data = tensor.data
    options = options.for_tensor(tensor)
    plan = normalizer.get_plan(data, options)
    if out is not None and np.may_share_memory(data, out) and not plan.can_run_in_place(data, out):
        data = data.copy()  # Otherwise the output would overwrite unread input.
        plan = normalizer.get_plan(data, options)
    if normalizer.watcher is not None:
        return normalizer.watcher.run(plan, data, options, out)
    return plan.run(data, tensor.mask, out)


class TorchAdapter(ArrayAdapter):
    type_names = frozenset({"torch.Tensor"})

    def to_array_like(self, data: Any) -> Any:
        import torch

        if data.device.type != "cpu":
            raise InvalidTensor(f"This tensor is on the device {data.device}. Pass x.cpu().")
        if data.is_nested:
            raise InvalidTensor("A nested tensor has no single shape. Pass each of x.unbind().")
        if data.layout != torch.strided:
            raise InvalidTensor("This tensor is not dense. Pass x.to_dense().")
        if isinstance(data, torch.masked.MaskedTensor):
            raise InvalidTensor(
                "A torch MaskedTensor is not supported. Pass x.to_tensor(torch.nan)."
            )
        detached = data.detach().resolve_conj().resolve_neg()
        if detached.dtype == torch.bfloat16:  # torch cannot convert bfloat16 to NumPy.
            return detached.view(torch.int16).numpy().view(BFLOAT16)
        return detached
