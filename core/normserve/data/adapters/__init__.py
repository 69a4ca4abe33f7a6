"""One adapter per container type. To add one, write a module and list it in `ADAPTERS`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from normserve.data.adapters.arrays import ArrayAdapter, TorchAdapter
from normserve.data.adapters.arrow import ArrowAdapter
from normserve.data.adapters.base import DataAdapter, InputSchema
from normserve.data.adapters.dask import DaskAdapter
from normserve.data.adapters.data_arrays import DataArrayAdapter, VariableAdapter
from normserve.data.adapters.datasets import DatasetAdapter
from normserve.data.adapters.members import MemberMapAdapter, is_member_map
from normserve.data.adapters.nested_lists import NestedListAdapter
from normserve.data.adapters.pandas import PandasAdapter
from normserve.data.adapters.polars import PolarsFrameAdapter, PolarsSeriesAdapter
from normserve.data.adapters.records import RecordAdapter
from normserve.data.adapters.rows import LabelledRowAdapter
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import InvalidTensor
from normserve.utils.messages import prefix_errors


def get_adapter(data: object, members: Collection[str] | None = None) -> DataAdapter:
    """Return the adapter for `data`. `members` are the member names of a multi."""
    if type(data) in (np.ndarray, Tensor):
        return ARRAY_ADAPTER
    if members and is_member_map(data, members):
        return MEMBER_MAP_ADAPTER
    for adapter in ADAPTERS:
        if adapter.supports_data(data):
            return adapter
    return ARRAY_ADAPTER


def get_transform_adapter(schema: InputSchema, data: Any, options: TransformOptions) -> DataAdapter:
    """Check `options` against `data`, and return the adapter for an apply or a revert."""
    if options.by_member is not None and not isinstance(data, Mapping):
        raise InvalidTensor(
            "Options can be maps by member only if the data is a map of members too."
        )
    if options.groups is not None:
        options.groups.check_index(data)
    return get_adapter(data, schema.named_members)


def resolve_context(schema: InputSchema, data: Any, options: TransformOptions) -> TransformOptions:
    """Return `options` with `context` converted from any container to a `Tensor`."""
    adapter = get_transform_adapter(schema, data, options)
    if options.context is None or adapter is MEMBER_MAP_ADAPTER:
        return options
    context = adapter.align_context(data, options.context)
    if adapter is DASK_ADAPTER and DASK_ADAPTER.is_array(data) and DASK_ADAPTER.is_array(context):
        return options._replace(context=Tensor(context))  # The context stays lazy too.
    # Records are unordered, so `options.columns` selects the context's fields too.
    context_adapter = get_adapter(context)
    are_records = adapter is RECORD_ADAPTER and context_adapter is RECORD_ADAPTER
    names = options.columns if are_records else None
    with prefix_errors("In the context"):
        # A context is an input of apply, so its columns are in the input's order.
        context_options = TransformOptions("apply", columns=names, subset=True)
        tensor = context_adapter.unpack(schema, context, context_options).batch
        if not isinstance(tensor, Tensor):
            raise InvalidTensor("Expected one tensor, but got a map of several.")
    return options._replace(context=tensor)


# The fallback for data that no other adapter supports.
ARRAY_ADAPTER = ArrayAdapter()
MEMBER_MAP_ADAPTER = MemberMapAdapter(get_adapter)
RECORD_ADAPTER = RecordAdapter()
DASK_ADAPTER = DaskAdapter()
# The first adapter that supports the data is used.
ADAPTERS: tuple[DataAdapter, ...] = (
    RECORD_ADAPTER,
    DatasetAdapter(MEMBER_MAP_ADAPTER),
    PandasAdapter(get_adapter),
    PolarsFrameAdapter(get_adapter),
    ArrowAdapter(get_adapter),
    LabelledRowAdapter(),
    PolarsSeriesAdapter(),
    TorchAdapter(),
    DataArrayAdapter(),
    VariableAdapter(),
    DASK_ADAPTER,
    MEMBER_MAP_ADAPTER,
    NestedListAdapter(get_adapter),
)
