"""The calls whose results are recorded: each normalizer, on each dtype, layout and container."""

import dask.array
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xarray as xr

from normserve import NormserveError

COLUMNS = list("abcdefghijk")
GROUPS = ["north", 7, "é"]
DTYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", ">f4", ">i2"),
]
RESULT_DTYPES = ["float16", "bfloat16", "float32", "float64", "uint8", "int16", "int64"]
# Enough for several blocks and several threads.
LARGE_ELEMENT_COUNT = 2_200_000


def make_unaligned(array):
    buffer = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    buffer[...] = array
    return buffer


def make_stepped(array):
    return array.repeat(2, axis=0).repeat(3, axis=-1)[::2, ..., ::3]


def insert_missing(array):
    array = array.copy()
    array.flat[3::7] = np.nan
    return array


def make_mask(shape):
    return (np.arange(np.prod(shape)) % 3 != 1).reshape(shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "stepped": make_stepped,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "unaligned": make_unaligned,
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "one sample": lambda array: array[0],
    "one row": lambda array: array[:1],
    "empty": lambda array: array[:0],
    "missing": insert_missing,
}


def list_array_cases(data):
    """Yield the name, the input and the options of each call on an array."""
    for name in DTYPES:
        dtype = ml_dtypes.bfloat16 if name == "bfloat16" else name
        yield name, data.astype(dtype), {}
    for dtype in ("float32", "float64"):
        array = data.astype(dtype)
        for name, arrange in LAYOUTS.items():
            yield f"{dtype} {name}", arrange(array), {}
        for result_dtype in RESULT_DTYPES:
            yield f"{dtype} to {result_dtype}", array, {"dtype": result_dtype}
        yield f"{dtype} mask", array, {"mask": make_mask(array.shape)}
        yield f"{dtype} sample mask", array, {"mask": make_mask(array.shape[:-1])}
        yield f"{dtype} out", array, {"out": np.empty(array.shape, dtype, order="F")}
    repeat_count = LARGE_ELEMENT_COUNT // data.size
    yield "large", np.concatenate([data.astype("float32")] * repeat_count), {}
    yield "lists", data.tolist(), {}


def list_table_cases(data):
    """Yield the name, the input and the options of each call on data with column names."""
    frame = pd.DataFrame(insert_missing(data), columns=COLUMNS)
    mixed = frame[COLUMNS[::-1]].assign(label="text", id=2**60 + 1, a=data[:, 0].astype("int32"))
    records = pl.DataFrame(mixed).to_dicts()
    yield "columns", data[:, ::-1], {"columns": COLUMNS[::-1]}
    yield "extra", np.c_[data[:, :1], data], {"columns": ["z", *COLUMNS], "extra": "keep"}
    yield "record", records[1], {}
    yield "records", records, {}
    yield "pandas", frame, {}
    yield "pandas float32", frame.astype("float32"), {}
    yield "pandas mixed", mixed, {}
    yield "pandas nullable", frame.astype("Float64"), {}
    yield "pandas row", frame.iloc[1, ::-1], {}
    yield "polars", pl.DataFrame(mixed), {}
    yield "arrow", pa.Table.from_pandas(mixed), {}
    yield "xarray", xr.DataArray(data, {"feature": COLUMNS}, ["row", "feature"]), {}
    yield "dask", dask.array.from_array(data, chunks=(3, -1)), {}


def list_cases(normalizer, direction, data):
    yield from list_array_cases(data)
    if data.shape[1:] == (len(COLUMNS),) and not normalizer.named_members:
        yield from list_table_cases(data)
        subset = {"subset": True} if direction == "apply" else {}
        yield "subset", data[:, [4, 1]], {"columns": ["e", "b"], **subset}


def make_groups(row_count):
    return (GROUPS * row_count)[:row_count]


def count_rows(data, rank):
    is_one_sample = isinstance(data, dict | pd.Series) or getattr(data, "ndim", rank) < rank
    return 1 if is_one_sample else len(data)


def describe_values(array):
    """Return the dtype, shape and bytes of `array`. Of a large one, only some rows are kept."""
    shape = list(array.shape)
    if array.size > LARGE_ELEMENT_COUNT // 100:
        array = array[:: len(array) // 11]
    return {"dtype": array.dtype.name, "shape": shape, "data": array.tobytes()}


def describe_column(name, values):
    """Return a column's null rows, and its other values: as bytes if floats, else as a list."""
    column = pa.array(values, from_pandas=isinstance(values, pd.Series))
    present = column.drop_null()
    is_float = pa.types.is_floating(column.type)
    return {
        "name": name,
        "nulls": column.is_null().to_pylist(),
        "values": describe_values(present.to_numpy()) if is_float else present.to_pylist(),
    }


def describe_result(result):
    """Return a result of any container type as plain values that msgpack can hold."""
    container = f"{type(result).__module__.partition('.')[0]}.{type(result).__name__}"
    if isinstance(result, dict | list):
        result = pa.Table.from_pylist([result] if isinstance(result, dict) else result)
    if isinstance(result, pd.DataFrame):
        columns = [describe_column(name, values) for name, values in result.items()]
        return {"container": container, "columns": columns}
    if isinstance(result, pl.DataFrame | pa.Table):
        table = pa.table(result).combine_chunks()
        columns = [describe_column(name, table[name].chunk(0)) for name in table.column_names]
        return {"container": container, "columns": columns}
    return {"container": container, "values": describe_values(np.asarray(result))}


def compute_results(normalizer, direction, data, window):
    """Return the result of each case by its name. That of a refused call is the error's code.

    `data` is the input of `direction`, and `window` the context of a revert that needs one.
    """
    results = {}
    for name, case_data, options in list_cases(normalizer, direction, data):
        if normalizer.groups is not None:
            options = options | {"groups": make_groups(count_rows(case_data, data.ndim))}
        if window is not None:
            options = options | {"context": window}
        try:
            results[name] = describe_result(getattr(normalizer, direction)(case_data, **options))
        except NormserveError as error:
            results[name] = {"error": error.code}
    return results
