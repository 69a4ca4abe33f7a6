"""Decompression bombs in table formats. Each has a column x."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.tables.test_workbooks import BOOK, build_sheet_xml, replace_parts

TEXT = "t" * 10_000


def write_parquet(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **{"compression": "zstd"} | options)
    return sink.getvalue()


def write_arrow_stream(batches, compression="zstd", **options):
    options = pa.ipc.IpcWriteOptions(compression=compression, **options)
    with pa.ipc.new_stream(sink := io.BytesIO(), batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue()


def build_batch_with_x(column):
    return pa.record_batch({"x": np.ones(len(column), np.float32), "other": column})


def build_repeated_text(row_count, text=TEXT):
    return pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), [text])


def wrap_in_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def write_column_as_parquet(column, repeat_count=1, **options):
    table = pa.Table.from_batches([build_batch_with_x(column)] * repeat_count)
    return write_parquet(table, store_schema=False, write_statistics=False, **options)


def write_delta_encoded_parquet(column, repeat_count=1, **options):
    path = "other.list.element" if pa.types.is_list(column.type) else "other"
    encoding = {"use_dictionary": False, "column_encoding": {path: "DELTA_BYTE_ARRAY"}}
    return write_column_as_parquet(column, repeat_count, **encoding, **options)


def build_string_views(row_count):
    _, view, text = pa.array([TEXT], pa.string_view()).buffers()
    views = pa.py_buffer(view.to_pybytes()[:16] * row_count)
    return pa.Array.from_buffers(pa.string_view(), row_count, [None, views, text])


def write_parquet_with_false_size(row_count):
    """A file whose footer claims that its row group is tiny."""
    content = write_column_as_parquet(
        pa.array([TEXT] * 1000), row_count // 1000, use_dictionary=False
    )
    number = 2 * pq.read_metadata(io.BytesIO(content)).row_group(0).total_byte_size
    digits = [number >> shift & 127 for shift in range(0, number.bit_length(), 7)]
    true_size = bytes([*(digit | 128 for digit in digits[:-1]), digits[-1]])
    start, separator, end = content.rpartition(true_size)
    assert separator
    return start + b"\x82" + b"\x80" * (len(true_size) - 2) + b"\0" + end


def get_table_bomb_factories(size):
    """Return a factory for each bomb, which expands to about `size` bytes."""
    row_count = size // len(TEXT)
    names = pa.array([f"{number:040}" for number in range(100_000)])
    shared = build_batch_with_x(pa.DictionaryArray.from_arrays(np.zeros(1, np.int32), names))
    zeros = pa.record_batch({"x": np.zeros(size // 100 // 8)})
    overlapping = np.zeros(row_count, np.int32), np.full(row_count, 1250, np.int32), np.zeros(1250)
    return {
        "Parquet, one text in every row": lambda: write_column_as_parquet(
            build_repeated_text(row_count)
        ),
        "Parquet, one text all through a list": lambda: write_column_as_parquet(
            wrap_in_list(build_repeated_text(row_count))
        ),
        "Parquet, prefixes": lambda: write_delta_encoded_parquet(
            pa.array([TEXT] * 1000), row_count // 1000
        ),
        "Parquet, wide nulls": lambda: write_column_as_parquet(
            pa.nulls(1000, pa.binary(10**4)), row_count // 1000
        ),
        "Parquet, long lists": lambda: write_column_as_parquet(
            wrap_in_list(np.zeros(10**6)), size // 8_000_000
        ),
        "Parquet, a footer that lies": lambda: write_parquet_with_false_size(row_count),
        "Arrow, many batches": lambda: write_arrow_stream([zeros] * 100),
        "Arrow, a shared dictionary": lambda: write_arrow_stream([shared] * (size // 4_000_000)),
        "Arrow, one text in every row": lambda: write_arrow_stream(
            [build_batch_with_x(build_repeated_text(row_count))]
        ),
        "Arrow, one long text": lambda: write_arrow_stream(
            [build_batch_with_x(pa.array([b"t" * 2**20] * (size >> 20)))]
        ),
        "Arrow, views of a text": lambda: write_arrow_stream(
            [build_batch_with_x(build_string_views(row_count))]
        ),
        "Arrow, views of a list": lambda: write_arrow_stream(
            [build_batch_with_x(pa.ListViewArray.from_arrays(*overlapping))]
        ),
        "Arrow, a run": lambda: write_arrow_stream(
            [build_batch_with_x(pa.RunEndEncodedArray.from_arrays([row_count], [TEXT]))]
        ),
        "Arrow, empty batches": lambda: write_arrow_stream([zeros[:0]] * (size // 8000), None),
    }


def get_workbook_bomb_factories(size):
    """Return factories of workbooks with about `size` bytes of XML."""

    def with_sheet(cells):
        return replace_parts(BOOK, sheet=build_sheet_xml(cells))

    return {
        "workbook, deep": lambda: with_sheet(
            "<deeply-nested-element-that-stays-open>" * (size // 40)
        ),
        "workbook, many elements": lambda: replace_parts(
            BOOK, strings=f"<sst>{'<si/>' * (size // 5)}</sst>"
        ),
        "workbook, one long tag": lambda: with_sheet(
            "<c " + " ".join(f'a{number}=""' for number in range(size // 12)) + "/>"
        ),
        "workbook, many names": lambda: with_sheet(
            "".join(f"<a{number:036}/>" for number in range(size // 40))
        ),
    }
