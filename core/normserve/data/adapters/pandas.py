"""The adapter for pandas frames.

pandas stores columns of one dtype in a block of shape (columns, rows). Its public API works column
by column, which costs more than the arithmetic, so this module reads and builds blocks directly.
Blocks are internal, so only `SUPPORTED_RELEASES` of pandas are accepted.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.data.adapters.frames import DEFAULT_NUMBER_FORMAT, FrameAdapter, Matrix
from normserve.data.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, DType
from normserve.data.row_groups import Groups
from normserve.data.tables.group_columns import extract_column_groups
from normserve.data.tables.number_format import NumberFormat
from normserve.errors import UnsupportedFormat
from normserve.spec.columns import Columns

if TYPE_CHECKING:
    import pandas as pd
    from pandas.core.internals.blocks import Block
    from pandas.core.internals.managers import BlockManager

    from normserve.data.tables.table import Table

# The extra `pandas` of both distributions has the same range.
SUPPORTED_RELEASES = ("3.0", "3.1")
# The number of values to copy from a block at a time, so that the copy stays in the CPU cache.
_CHUNK_SIZE = 2**15
# From this row count on, copying column by column is worth one call per column.
_MIN_LONG_COLUMN_ROWS = 1024


class PandasAdapter(FrameAdapter):
    type_names = frozenset({"pandas.DataFrame"})

    def get_column_names(self, frame: pd.DataFrame) -> Columns:
        return tuple(map(str, frame.columns.tolist()))

    def read_groups(self, frame: pd.DataFrame, names: Columns, by: Columns | None) -> Groups | None:
        """Return the groups in `by`, which as in `groupby` may name index levels."""
        levels = [name for name in by or () if name not in names and name in frame.index.names]

        def get_column(name: str) -> Any:
            is_level = name in levels
            return (
                frame.index.get_level_values(name)
                if is_level
                else _get_column(frame, names.index(name))
            )

        return extract_column_groups((*names, *levels), by, get_column) if by else None

    def get_numeric_type_flags(self, frame: pd.DataFrame) -> list[bool]:
        manager = _get_manager(frame)
        flags = [
            _is_numpy_block(block, "biuf") or _is_nullable(block.dtype) for block in manager.blocks
        ]
        return [flags[number] for number in manager.blknos.tolist()]

    def is_declared_text(self, frame: pd.DataFrame, index: int) -> bool:
        from pandas.api.types import infer_dtype

        # An object column of numbers and some text is "mixed", and so is read as numbers.
        return bool(infer_dtype(_get_column(frame, index), skipna=True) == "string")

    def to_table(
        self, frame: pd.DataFrame, indices: Sequence[int], number_format: NumberFormat
    ) -> Table:
        from normserve.data.tables.frames import convert_pandas_column
        from normserve.data.tables.table import Table

        names = self.get_column_names(frame)
        arrays = [convert_pandas_column(_get_column(frame, index)) for index in indices]
        return Table(arrays, [names[index] for index in indices], frame.index, number_format)

    def read_columns(
        self,
        frame: pd.DataFrame,
        indices: Sequence[int],
        number_format: NumberFormat = DEFAULT_NUMBER_FORMAT,
    ) -> Matrix:
        manager = _get_manager(frame)
        index_array = np.array(indices, np.intp)
        block_locations = manager.blklocs[index_array].tolist()
        by_block: dict[int, list[int]] = {}
        if len(distinct_numbers := set(block_numbers := manager.blknos[index_array].tolist())) == 1:
            block = manager.blocks[block_numbers[0]]
            first = block_locations[0]
            is_contiguous = block_locations == list(range(first, first + len(block_locations)))
            if is_contiguous and _is_numpy_block(block, "f") and block.dtype in (FLOAT32, FLOAT64):
                return Matrix(block.values[first : first + len(block_locations)].T)
        for column, number in enumerate(block_numbers):
            by_block.setdefault(number, []).append(column)
        dtypes = [_get_numpy_dtype(manager.blocks[number]) for number in distinct_numbers]
        matrix = self.allocate_matrix(len(frame), len(indices), dtypes)
        for number, columns in by_block.items():
            block = manager.blocks[number]
            if _is_numpy_block(block, "biuf"):
                _copy_columns(
                    block.values,
                    [block_locations[column] for column in columns],
                    matrix.values.T,
                    columns,
                )
            else:
                for column in columns:
                    matrix.set_column(
                        column, *self._read_column(frame, indices[column], number_format)
                    )
        return matrix

    def select_columns(self, frame: pd.DataFrame, indices: list[int]) -> pd.DataFrame:
        return frame.take(indices, axis=1)

    def replace_columns(
        self, frame: pd.DataFrame, indices: Sequence[int], result: Matrix
    ) -> pd.DataFrame:
        manager = _get_manager(frame)
        index_array = np.array(indices, np.intp)
        blocks = list(_iter_result_blocks(manager, index_array, result))
        if len(indices) < len(frame.columns):
            blocks += _iter_passthrough_blocks(manager, index_array)
        result_manager = type(manager).from_blocks(blocks, [axis.view() for axis in manager.axes])
        return frame._constructor_from_mgr(result_manager, axes=result_manager.axes).__finalize__(
            frame
        )

    def _read_column(
        self, frame: pd.DataFrame, index: int, number_format: NumberFormat
    ) -> tuple[Array, Array | None]:
        column = _get_column(frame, index)
        if not _is_nullable(column.dtype):
            values, nulls = self.read_through_table(frame, index, number_format)
            return values, nulls if hasattr(column.dtype, "pyarrow_dtype") else None
        # A masked array's `to_numpy` takes ten microseconds, regardless of its length.
        if hasattr(column, "_mask"):
            return column._data, column._mask if np.count_nonzero(column._mask) else None
        from normserve.data.arrow_columns import to_values_and_nulls

        return to_values_and_nulls(column.__arrow_array__())


def _get_manager(frame: pd.DataFrame) -> BlockManager:
    _check_release()
    return frame._mgr


@cache
def _check_release() -> None:
    from pandas import __version__ as version

    if ".".join(version.split(".")[:2]) not in SUPPORTED_RELEASES:
        raise UnsupportedFormat(
            f"pandas {version} is installed, but normserve supports the frames of pandas "
            f"{' and '.join(SUPPORTED_RELEASES)}. Install normserve with its extra pandas, or "
            "pass pyarrow.table(frame) instead."
        )


def _is_numpy_block(block: Block, kinds: str) -> bool:
    return type(block.values) is np.ndarray and block.dtype.kind in kinds


def _is_nullable(dtype: Any) -> bool:
    """Return whether `dtype` is a nullable numeric type, such as Int64 or float[pyarrow]."""
    return hasattr(dtype, "numpy_dtype") and dtype.kind in "biuf"


def _get_numpy_dtype(block: Block) -> DType:
    dtype = block.dtype.numpy_dtype if _is_nullable(block.dtype) else block.dtype
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "iuf" else FLOAT64


def _get_column(frame: pd.DataFrame, index: int) -> Any:
    manager = _get_manager(frame)
    return manager.blocks[manager.blknos[index]].iget(manager.blklocs[index])


def _copy_columns(
    block: Array, source_indices: list[int], target: Array, columns: list[int]
) -> None:
    """Copy `block[source_indices]` to `target[columns]`. Both have shape (columns, rows)."""
    length = block.shape[1]
    if len(source_indices) == 1 or (
        length >= _MIN_LONG_COLUMN_ROWS and block.strides[1] == block.itemsize
    ):
        for source, column in zip(source_indices, columns, strict=True):
            target[column] = block[source]
        return
    step = max(1, _CHUNK_SIZE // len(source_indices))
    sources = np.array(source_indices)
    targets = np.array(columns)
    for start in range(0, length, step):
        target[targets, start : start + step] = block[sources, start : start + step]


def _iter_result_blocks(manager: BlockManager, indices: Array, result: Matrix) -> Iterator[Block]:
    """Yield the pandas blocks of `result`. A nullable column stays nullable."""
    from pandas._libs.internals import BlockPlacement
    from pandas.core.internals.blocks import new_block_2d

    input_blocks = manager.blocks
    numbers = manager.blknos[indices].tolist()
    if not any(hasattr(input_blocks[number].dtype, "numpy_dtype") for number in set(numbers)):
        for part in _split_ascending_runs(indices, len(result.values)):
            yield new_block_2d(result.values.T[part], BlockPlacement(indices[part]))
        return
    for column, (index, number) in enumerate(zip(indices.tolist(), numbers, strict=True)):
        values = _to_dtype_family(input_blocks[number].dtype, *result.flatten_columns(column))
        yield new_block_2d(values, BlockPlacement(slice(index, index + 1)))


def _split_ascending_runs(indices: Array, length: int) -> list[slice | Array]:
    """Split `indices` into ascending runs, since `to_numpy` expects a single block to be sorted.

    Columns of a short `length` are sorted by copying. Long ones become several blocks, without a
    copy.
    """
    starts = (np.flatnonzero(indices[1:] < indices[:-1]) + 1).tolist()
    if starts and length < _MIN_LONG_COLUMN_ROWS:
        return [np.argsort(indices)]
    return [slice(*ends) for ends in pairwise([0, *starts, len(indices)])]


def _to_dtype_family(dtype: Any, values: Array, nulls: Array | None) -> Any:
    """Return `values` in the family of `dtype`: Arrow-backed, nullable or NumPy."""
    from pandas import arrays

    if hasattr(dtype, "pyarrow_dtype"):
        from normserve.data.arrow_columns import to_arrow_array

        return arrays.ArrowExtensionArray(to_arrow_array(values, nulls))
    if not _is_nullable(dtype):
        return values[None]
    nullable = arrays.FloatingArray if values.dtype.kind == "f" else arrays.IntegerArray
    values = values.astype(FLOAT32) if values.dtype == FLOAT16 else values
    return nullable(values, np.zeros(len(values), bool) if nulls is None else nulls)


def _iter_passthrough_blocks(manager: BlockManager, indices: Array) -> Iterator[Block]:
    """Yield views of the columns not in `indices`, which pandas copies on write."""
    numbers = manager.blknos[indices]
    counts = np.bincount(numbers, minlength=len(manager.blocks)).tolist()
    for number, block in enumerate(manager.blocks):
        if not counts[number]:
            yield block.copy(deep=False)
        elif counts[number] < (width := block.shape[0]):
            replaced_locations = sorted(manager.blklocs[indices[numbers == number]].tolist())
            for before, after in zip(
                [-1, *replaced_locations], [*replaced_locations, width], strict=True
            ):
                if after > before + 1:
                    yield block.slice_block_columns(slice(before + 1, after))
