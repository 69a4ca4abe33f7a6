"""Size estimates are tight enough that tables within the limit are read."""

import io

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from normserve import Limits
from normserve.errors import DecodeError, LimitExceeded
from normserve.io.codecs import CODECS
from normserve.io.codecs.table_codecs import BoundedSink
from tests.tables import bombs

LIMITS = Limits(max_result_bytes=2**24)
ROWS = 40_000
# If every string were as long as the longest, or as its page, they would far exceed the limit.
TEXTS = pa.array(
    [
        bombs.TEXT,
        None,
        *(f"https://example.org/{index * 7919 % 30_011}" for index in range(ROWS - 2)),
    ]
)


def read_table(format, body, limits=LIMITS):
    return pa.concat_tables(
        table.to_arrow() for table in CODECS[format].read_tables(body, limits)[0]
    )


@pytest.mark.system
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    "write", [bombs.write_column_as_parquet, bombs.write_delta_encoded_parquet]
)
def test_parquet_text_size_estimate_is_close(write, version, compression):
    for column in (TEXTS, pa.ListArray.from_arrays(np.arange(0, ROWS + 1, 4), TEXTS)):
        body = write(column, compression=compression, data_page_version=version)
        assert read_table("parquet", body)["other"].to_pylist() == column.to_pylist()
        with pytest.raises(LimitExceeded, match=r"Parquet.*max_result_bytes"):
            read_table("parquet", body, Limits(max_result_bytes=TEXTS.nbytes * 3 // 4))


@pytest.mark.parametrize(
    "kind",
    [pa.string(), pa.large_binary(), pa.string_view(), pa.json_(), pa.dictionary("i4", "str")],
)
def test_parquet_is_read_whatever_type_its_text_had_and_when_its_dictionary_fills(kind):
    table = pa.table({"text": TEXTS.cast(kind)})
    for options in ({}, {"dictionary_pagesize_limit": 2**17}, {"row_group_size": 9000}):
        assert (
            read_table("parquet", bombs.write_parquet(table, **options))[0].to_pylist()
            == table[0].to_pylist()
        )


def test_parquet_from_polars_is_read():
    frame = pl.DataFrame({"text": TEXTS, "kind": ["a", "b"] * (ROWS // 2), "x": np.arange(ROWS)})
    frame.write_parquet(sink := io.BytesIO())
    assert read_table("parquet", sink.getvalue()).to_pydict() == frame.to_dict(as_series=False)


def test_a_footer_of_many_empty_structs_is_rejected():
    # Field 4 is the list of row groups, and this one has 2**17.
    footer = b"\x49\xfc\x80\x80\x08" + bytes(2**17)
    with pytest.raises(LimitExceeded, match=r"Parquet.*max_result_bytes"):
        read_table("parquet", b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1")


def test_a_damaged_page_header_is_named():
    body = bombs.write_column_as_parquet(TEXTS)
    with pytest.raises(DecodeError, match="damaged"):
        read_table("parquet", body[:4] + b"\xff" * 20 + body[24:])


@pytest.mark.parametrize("has_deltas", [False, True])
def test_an_arrow_stream_may_replace_or_extend_its_dictionary(has_deltas):
    names = [f"name {number}" for number in range(50)]
    columns = [
        pa.DictionaryArray.from_arrays([index, 0], names[: index + 1]) for index in range(50)
    ]
    body = bombs.write_arrow_stream(
        list(map(bombs.build_batch_with_x, columns)), emit_dictionary_deltas=has_deltas
    )
    reader = CODECS["arrow"].create_reader(LIMITS)
    tables = [
        table
        for index in range(0, len(body), 99)
        for table in reader.feed(body[index : index + 99])
    ]
    assert [table.arrays[1].to_pylist() for table in tables] == [[name, "name 0"] for name in names]


@pytest.mark.parametrize("format", ["csv", "arrow", "parquet"])
def test_every_writer_stops_at_the_limit(format):
    table = pa.table({"x": np.random.default_rng(0).random(ROWS)})
    tables, _ = CODECS["parquet"].read_tables(bombs.write_parquet(table), LIMITS)
    with pytest.raises(LimitExceeded, match="max_result_bytes"):
        CODECS[format].write_tables(tables, BoundedSink(Limits(max_result_bytes=2**16)))


@pytest.mark.parametrize(("length", "error"), [(2**30, LimitExceeded), (-(2**31), DecodeError)])
def test_the_length_that_a_view_has_under_a_null_counts(length, error):
    views = pa.py_buffer(np.array([length, 0, 0, 0], "<i4"))
    column = pa.Array.from_buffers(pa.string_view(), 1, [pa.py_buffer(b"\0"), views])
    with pytest.raises(error):
        read_table("arrow", bombs.write_arrow_stream([bombs.build_batch_with_x(column)]))
