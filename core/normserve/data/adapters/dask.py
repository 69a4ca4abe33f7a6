"""The adapter for Dask arrays and data frames. Results are lazy, and computed per block."""

from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.data.adapters.arrays import ArrayAdapter
from normserve.data.adapters.base import FitReader, Transformer
from normserve.data.adapters.column_matching import get_array_columns
from normserve.data.dtypes import Array
from normserve.data.layout import Ints
from normserve.data.masks import align_mask
from normserve.data.row_groups import Groups, check_group_count
from normserve.data.tensor import Tensor, get_mask_broadcast_shape
from normserve.data.transform_options import TransformOptions
from normserve.errors import InvalidGroup, InvalidTensor
from normserve.spec.columns import Columns

if TYPE_CHECKING:
    import dask.array as da


class DaskAdapter(ArrayAdapter):
    """In a client, or among other batches, a collection is computed and read as an array."""

    def supports_data(self, data: object) -> bool:
        return hasattr(type(data), "to_delayed")

    def is_array(self, data: Any) -> bool:
        return self.supports_data(data) and hasattr(data, "rechunk")

    def is_lazy(self, data: Any) -> bool:
        return True

    def split_lazy_batches(self, data: Any, mask: Any, reader: FitReader) -> list[tuple[Any, Any]]:
        import dask.array

        if not isinstance(data, dask.array.Array):
            _check_no_frame_mask(mask)
            return [(part, None) for part in data.to_delayed()]
        mask = align_mask(mask, reader.array_columns, data.shape)
        data, mask = _merge_chunks_along(data, mask, reader.get_feature_axes(data.shape))
        blocks = np.ravel(data.to_delayed())
        masks = [None] * len(blocks) if mask is None else np.ravel(mask.to_delayed())
        return list(zip(blocks, masks, strict=True))

    def split_lazy_groups(self, data: Any, groups: Any, reader: FitReader) -> list[Any]:
        """Split `groups` to match `split_lazy_batches`. Groups in a Dask array stay lazy."""
        from dask import delayed

        self._check_supports_groups(data)
        is_lazy = self.is_array(groups)
        groups = groups if is_lazy else Groups.from_values(groups)
        check_group_count(len(groups), data.shape)
        data, _ = _merge_chunks_along(data, None, reader.get_feature_axes(data.shape))
        row_ranges = pairwise(accumulate(data.chunks[0], initial=0))
        parts = [groups[start:stop] for start, stop in row_ranges]
        parts = parts if is_lazy else [delayed(part, traverse=False) for part in parts]
        return [parts[index[0]] for index in np.ndindex(data.numblocks)]

    def _check_supports_groups(self, data: Any) -> None:
        if not self.is_array(data) or np.isnan(data.shape[:1]).any():
            raise InvalidGroup(
                "groups= needs a Dask array of a known length, as after compute_chunk_sizes(). "
                "For a Dask data frame, name the group columns in the option by."
            )

    def transform(self, normalizer: Transformer, data: Any, options: TransformOptions) -> Any:
        import dask.array

        is_array = self.is_array(data)
        context = options.context
        if options.out is not None or not (is_array or options.columns is None):
            raise InvalidTensor(
                "A Dask collection does not support out, and a Dask data frame does not support "
                "columns."
            )
        if options.groups is not None:
            self._check_supports_groups(data)
        normalizer = normalizer.member()
        mask = options.mask
        options = options._replace(mask=None)
        transform = partial(_transform_block, normalizer=normalizer, options=options)
        if not is_array:
            _check_no_frame_mask(mask)
            if not hasattr(data, "_meta"):
                raise InvalidTensor("A Dask bag has no shape. Pass bag.map(normalizer.apply).")
            if context is not None or 0 in normalizer.get_unsplittable_axes((1, len(data.columns))):
                data = data.repartition(
                    npartitions=1
                )  # Rows depend on other rows, or on their index.
            return data.map_partitions(transform, meta=transform(data._meta))
        unsplittable_axes = normalizer.get_unsplittable_axes(data.shape)
        mask = align_mask(mask, get_array_columns(normalizer, data.shape, options), data.shape)
        data, mask = _merge_chunks_along(data, mask, unsplittable_axes)
        context_placeholder = context and Tensor(_broadcast_zeros(context.data), context.columns)
        placeholder = _create_placeholder(normalizer, data, options.columns)
        plan = normalizer.get_plan(placeholder, options._replace(context=context_placeholder))
        windows: tuple[Any, ...] = ()
        if context is not None:
            data, mask, windows = _align_context_chunks(normalizer, data, mask, context)
            options = options._replace(context=None)
            transform = partial(transform, options=options, context_columns=context.columns)
        chunks = data.chunks
        if plan.shape != placeholder.shape:  # Only unsplittable axes change length.
            chunks = [
                chunks[axis] if axis < data.ndim and axis not in unsplittable_axes else (length,)
                for axis, length in enumerate(plan.shape)
            ]
        return dask.array.map_blocks(
            transform,
            data,
            mask,
            *windows,
            chunks=chunks,
            new_axis=list(range(data.ndim, len(plan.shape))) or None,
            meta=np.empty((0,) * len(plan.shape), plan.dtype),
        )


def _check_no_frame_mask(mask: Any) -> None:
    if mask is not None:
        raise InvalidTensor("A Dask data frame takes no mask. Mark missing values with NaN.")


def _merge_chunks_along(data: da.Array, mask: Any, axes: Ints) -> tuple[Any, Any]:
    """Rechunk `data` into a single chunk along each of `axes`, and `mask` to match."""
    import dask.array

    if any(len(data.chunks[axis]) > 1 for axis in axes):
        data = data.rechunk(dict.fromkeys(axes, -1))
    if mask is None:
        return data, None
    mask = dask.array.asarray(mask)
    mask = mask.reshape(get_mask_broadcast_shape(mask.shape, data.shape, axes))
    return data, dask.array.broadcast_to(mask, data.shape).rechunk(data.chunks)


def _broadcast_zeros(data: da.Array | Array) -> Array:
    """Return zeros with the shape and dtype of `data`, without memory. Unknown lengths are 1."""
    shape = [1 if np.isnan(length) else length for length in data.shape]
    return np.broadcast_to(np.zeros((), data.dtype), shape)


def _create_placeholder(normalizer: Transformer, data: da.Array, columns: Columns | None) -> Array:
    """Return zeros like `data` for planning, with a fitted group key in the `by` columns."""
    zeros = _broadcast_zeros(data)
    by = normalizer.by
    groups = normalizer.groups
    if not (by and groups and columns and zeros.shape[-1:] == (len(columns),)):
        return zeros
    first = groups[0] if isinstance(groups[0], tuple) else (groups[0],)
    keys_by_column = {
        name: key for name, key in zip(by, first, strict=True) if isinstance(key, int)
    }
    row = np.array([keys_by_column.get(name, 0) for name in columns]).astype(data.dtype)
    return np.broadcast_to(row, zeros.shape)


def _align_context_chunks(
    normalizer: Transformer, data: Any, mask: Any, context: Tensor
) -> tuple[Any, Any, tuple[Any, Any]]:
    """Rechunk `data`, `mask`, and the data and mask of `context` so that their blocks align."""
    import dask.array

    axes = normalizer.get_unsplittable_axes(data.shape)
    merged_axes = (*axes, data.ndim - 1) if context.columns else axes
    data = data.rechunk(dict.fromkeys(merged_axes, -1))
    chunks = [
        -1 if axis in merged_axes else axis_chunks for axis, axis_chunks in enumerate(data.chunks)
    ]
    windows = _merge_chunks_along(
        dask.array.asarray(context.data).rechunk(chunks), context.mask, axes
    )
    return data, None if mask is None else mask.rechunk(data.chunks), windows


def _transform_block(
    data: Any,
    mask: Any = None,
    window: Any = None,
    window_mask: Any = None,
    *,
    normalizer: Transformer,
    options: TransformOptions,
    context_columns: Columns | None = None,
    block_info: Any = None,
) -> Any:
    if options.groups is not None and block_info:
        options = options._replace(
            groups=options.groups[slice(*block_info[0]["array-location"][0])]
        )
    if window is not None:
        options = options._replace(context=Tensor(window, context_columns, window_mask))
    return normalizer.transform(data, options._replace(mask=mask))
