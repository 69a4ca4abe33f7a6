"""A column of any Arrow type is used, passed through, or rejected with a `NormserveError`."""

from contextlib import suppress

import polars as pl
import pyarrow as pa
import pytest

import normserve
from normserve.errors import DecodeError, InvalidData, InvalidGroup, InvalidTensor, NormserveError
from tests.support import assert_problem
from tests.tables import bombs

SHOPS = pl.DataFrame(
    {"shop": ["a", "b", "a", "b"], "x": [1.0, 10, 3, 30]}, schema_overrides={"shop": pl.Categorical}
)
READERS = {
    "text/csv": pl.read_csv,
    "application/vnd.apache.parquet": pl.read_parquet,
    "application/vnd.apache.arrow.file": pl.read_ipc,
}
UNWRITABLE_CODES = (InvalidData.code, InvalidTensor.code)
UNUSUAL_COLUMNS = [
    pa.DictionaryArray.from_arrays([0, 0], pa.array([b"\xff"], pa.binary_view())),
    pa.DictionaryArray.from_arrays([0, 0], pa.array([["a"]], pa.list_(pa.string_view()))),
    pa.array([100, None], pa.decimal128(5, -2)),
    pa.array([(1, 2, 3)] * 2, pa.month_day_nano_interval()),
    pa.array([2**62, 0], pa.timestamp("s")),
    pa.array([{}, {}], pa.struct([])),
    pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array([1, 2])]),
    pa.RunEndEncodedArray.from_arrays([2], ["a"]),
]


@pytest.mark.service
@pytest.mark.parametrize("row_count", [4, 0])
@pytest.mark.parametrize("media_type", READERS)
def test_a_polars_categorical_is_a_group_column_and_passes_through(
    http, name, media_type, row_count
):
    content = SHOPS.write_ipc(None).getvalue()
    http.post(f"/{name}/fit?kind=standardize&by=shop", content=content).raise_for_status()
    content = SHOPS.head(row_count).write_ipc(None).getvalue()
    reply = http.post(f"/{name}/apply", content=content, headers={"Accept": media_type})
    result = READERS[media_type](reply.raise_for_status().content)
    assert result.rows() == [("a", -1), ("b", -1), ("a", 1), ("b", 1)][:row_count]


@pytest.mark.service
@pytest.mark.parametrize("column", UNUSUAL_COLUMNS, ids=lambda column: str(column.type))
def test_an_unusual_type_passes_through_arrow_and_causes_no_server_error(http, name, column):
    http.put(f"/{name}", json={"kind": "maxabs", "columns": ["x"], "max_abs": [2]})
    batch = bombs.build_batch_with_x(column)
    reply = http.post(f"/{name}/apply", content=bombs.write_arrow_stream([batch]))
    assert pa.ipc.open_stream(reply.content).read_next_batch()["other"].equals(column)
    for content in (bombs.write_arrow_stream([batch]), batch.schema.serialize().to_pybytes()):
        for media_type in READERS:
            reply = http.post(f"/{name}/apply", content=content, headers={"Accept": media_type})
            assert reply.status_code == 200 or reply.json()["code"] in UNWRITABLE_CODES


@pytest.mark.parametrize("column", UNUSUAL_COLUMNS, ids=lambda column: str(column.type))
def test_an_unusual_type_is_read_or_raises_normserve_error(column):
    rows = [{"x": 1, "other": 100}, {"x": 3, "other": 200}]
    batch = bombs.build_batch_with_x(column)
    for options in ({}, {"by": "other", "unseen": "pooled"}):
        fitted = normserve.fit(rows, kind="maxabs", **options)
        for batches in ([batch], []):
            table = pa.Table.from_batches(batches, batch.schema)
            with suppress(NormserveError):
                assert fitted.apply(table).shape == table.shape


def test_a_time_that_python_cannot_hold_is_no_group():
    with pytest.raises(InvalidGroup, match="timestamp"):
        normserve.fit([[1.0], [2.0]], kind="maxabs", groups=pa.array([2**62, 0], pa.timestamp("s")))


@pytest.mark.service
@pytest.mark.parametrize("scale", [39, -39, 2**30])
@pytest.mark.parametrize("wrap", [pa.array, bombs.wrap_in_list])
def test_a_decimal_with_an_impossible_scale_is_rejected(http, name, scale, wrap):
    column = wrap(pa.array([1], pa.decimal128(22, 0)).view(pa.decimal128(22, scale)))
    content = bombs.write_arrow_stream([bombs.build_batch_with_x(column)])
    reply = http.post(f"/{name}/fit?kind=maxabs", content=content)
    assert_problem(reply, DecodeError.status, DecodeError.code, "scale")
