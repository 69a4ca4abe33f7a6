"""Fuzz targets for the size estimation and the readers of Parquet, Arrow and Excel."""

import datetime
import io
import zipfile
from contextlib import suppress
from functools import cache

import polars as pl
import pyarrow as pa

import normserve
from normserve.data.transform_options import TransformOptions
from normserve.errors import NormserveError
from normserve.io.codecs import CODECS, READERS
from normserve.io.codecs.table_codecs import BoundedSink, write_results
from normserve_service.serving.transform import transform_batch
from tests.fuzz.base import LIMITS, Target, build_zip
from tests.tables import bombs
from tests.tables.test_workbooks import build_workbook

TEXTS = pa.array(["north", None, "süd", "north"])
OTHER_COLUMNS = [
    TEXTS.dictionary_encode(),
    pa.array([[1, 2], None, [], [3]]),
    pa.array([{"a": 1.5, "b": True}] * 4),
    pa.array([datetime.datetime(2024, 1, 2)] * 4),
    pa.array([1, None, 3, 4]).cast(pa.decimal128(22, 2)),
]
SHEET, STRINGS = "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"


@cache
def _get_fitted_normalizer():
    return normserve.fit([{"x": 1}, {"x": 3}], kind="standardize")


def create_table_parser(format):
    """Return a parser that streams, applies and writes the input in every table format."""

    def parse(data):
        codec = READERS[format]
        with suppress(NormserveError):
            stream = codec.create_stream(LIMITS)
            list(stream.feed(data[:99])), list(stream.feed(data[99:])), list(stream.finish())
        tables, reply_codec = codec.read_tables(data, LIMITS)
        results = list(
            transform_batch(_get_fitted_normalizer(), iter(tables), TransformOptions("apply"))
        )
        for target in (reply_codec, CODECS["csv"], CODECS["parquet"], CODECS["arrow"]):
            with suppress(NormserveError):
                write_results(results, target, BoundedSink(LIMITS))

    return parse


def _write_with_polars(write):
    write(pl.from_arrow(bombs.build_batch_with_x(OTHER_COLUMNS[0])), sink := io.BytesIO())
    return sink.getvalue()


def build_parquet_seeds():
    plain = {"compression": "none"}
    return [
        *(bombs.write_column_as_parquet(column, **plain) for column in OTHER_COLUMNS),
        bombs.write_column_as_parquet(bombs.build_repeated_text(100, bombs.TEXT)),
        bombs.write_delta_encoded_parquet(TEXTS, **plain),
        bombs.write_delta_encoded_parquet(pa.array([bombs.TEXT] * 100), data_page_version="2.0"),
        _write_with_polars(pl.DataFrame.write_parquet),
    ]


def build_arrow_seeds():
    runs = pa.RunEndEncodedArray.from_arrays([3, 4], ["a", "b"])
    columns = [*OTHER_COLUMNS, TEXTS.cast(pa.string_view()), runs]
    return [
        *(
            bombs.write_arrow_stream([bombs.build_batch_with_x(column)] * 2, None)
            for column in columns
        ),
        bombs.write_arrow_stream([bombs.build_batch_with_x(TEXTS)]),
        _write_with_polars(pl.DataFrame.write_ipc),
    ]


@cache
def _get_workbook_parts():
    rows = [["day", "x", "y"], [datetime.date(2024, 1, 2), 1.5, True], ["süd", 3, "#DIV/0!"]]
    with zipfile.ZipFile(io.BytesIO(build_workbook(Data=rows))) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "theme" not in name}


def fuzz_sheet(data):
    """The first line of `data` is the XML of a sheet, and the rest that of its shared strings."""
    cells, _, strings = data.partition(b"\n")
    create_table_parser("xlsx")(build_zip(_get_workbook_parts() | {SHEET: cells, STRINGS: strings}))


def build_sheet_seeds():
    strings = b'\n<sst uniqueCount="2"><si><t>x</t></si><si><r><t>y</t></r></si></sst>'
    shared = '<c t="s"><v>0</v></c><c t="s"><v>1</v></c></row><row r="3">'
    formulas = '<c><f>B3*2</f><v>6</v></c><c r="B3" t="str"><f>""</f><v></v></c>'
    return [
        _get_workbook_parts()[SHEET] + strings,
        bombs.build_sheet_xml(shared + formulas).encode() + strings,
    ]


TARGETS = {
    "parquet": Target(create_table_parser("parquet"), build_parquet_seeds),
    "arrow": Target(create_table_parser("arrow"), build_arrow_seeds),
    "xlsx": Target(fuzz_sheet, build_sheet_seeds),
}
