from collections import UserList, deque, namedtuple
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import normserve
from normserve.errors import FeatureMismatch, InvalidData, InvalidTensor

TENTHS = normserve.from_spec({"kind": "maxabs", "max_abs": [10, 100], "columns": ["a", "b"]})
BANDS = pd.DataFrame([[1.0, 10, 100], [2, 20, 200]], columns=[450, 550, 650])
FRAME_TYPES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]


def as_dict(frame):
    return pa.table(frame).to_pydict()


@settings(max_examples=40)
@given(st.data())
def test_a_frame_in_any_blocks_gives_the_bits_of_its_matrix(data):
    dtypes = data.draw(
        st.lists(st.sampled_from(["f4", "f8", "i2", "i8", "?"]), min_size=1, max_size=7)
    )
    length = data.draw(st.sampled_from([0, 1, 5, 1500]))
    rng = np.random.default_rng(length)
    frame = pd.DataFrame(
        {f"c{index}": rng.normal(0, 9, length).astype(dtype) for index, dtype in enumerate(dtypes)}
    )
    fitted = data.draw(st.lists(st.sampled_from(list(frame)), min_size=1, unique=True))
    frame = (
        frame.copy() if data.draw(st.booleans()) else pd.concat([frame[[c]] for c in frame], axis=1)
    )
    spec = {"mean": rng.random(len(fitted)), "std": 1 + rng.random(len(fitted)), "columns": fitted}
    normalizer = normserve.from_spec({"kind": "standardize"} | spec)
    narrow = all(frame[name].dtype in ("f4", "i2") for name in fitted)
    matrix = normalizer.apply(frame[fitted].to_numpy("f4" if narrow else "f8"))
    before = frame.copy()
    expected = frame.assign(**dict(zip(fitted, matrix.T, strict=True)))
    pd.testing.assert_frame_equal(normalizer.apply(frame), expected, check_exact=True)
    pd.testing.assert_frame_equal(frame, before)
    assert normalizer.apply(pl.from_pandas(frame)).equals(pl.from_pandas(expected))
    assert normalizer.apply(pa.table(frame)).equals(pa.table(expected))


@pytest.mark.parametrize("make", FRAME_TYPES[1:])
def test_a_null_stays_a_null_and_nan_stays_nan(frontend, make):
    frame = make({"b": [None, 100], "note": ["", None], "a": [np.nan, None]})
    result = frontend.serve(TENTHS).apply(frame)
    assert type(result) is type(frame)
    assert str(as_dict(result)) == str({"b": [None, 1.0], "note": ["", None], "a": [np.nan, None]})
    rounded = frontend.serve(TENTHS).revert(make({"a": [0.5, None]}), dtype="int16")
    assert as_dict(rounded) == {"a": [5, None]}


@pytest.mark.parametrize("make", FRAME_TYPES)
def test_a_signalling_nan_is_missing_like_any_other(make):
    values = np.float32([5, 0])
    values.view("u4")[1] = 0x7F800001
    frame = make({"a": values, "b": [50, 100]})
    assert np.array_equal(TENTHS.apply(frame)["a"], [0.5, np.nan], equal_nan=True)
    assert normserve.fit(frame, kind="maxabs").max_abs.tolist() == [5, 100]
    with pytest.raises(InvalidTensor, match="mask"):
        TENTHS.apply(frame, mask=frame)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "u8"])
@pytest.mark.parametrize("start", [0, 3, 8, 21])
@pytest.mark.parametrize("chunks", [1, 2])
def test_a_slice_keeps_its_nulls_regardless_of_the_underlying_values(dtype, start, chunks):
    rng = np.random.default_rng(start)
    values = rng.integers(0, 99, 70).astype(dtype)
    nulls = rng.random(70) < 0.3
    bits = f"u{values.itemsize}"
    infinity = np.array(np.inf, f"f{values.itemsize}")
    values.view(bits)[nulls] = infinity.view(bits) + 1  # As a float, a signalling NaN.
    validity = pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    column = pa.Array.from_buffers(pa.array(values).type, 70, [validity, pa.py_buffer(values)])
    table = pa.table({"a": pa.chunked_array([column[start:]] * chunks)})
    frames = [table, table.to_pandas(types_mapper=pd.ArrowDtype)]
    if dtype != "f2":
        frames.append(pl.from_arrow(table, rechunk=False))
    halves = {"kind": "maxabs", "max_abs": [2], "columns": ["a"]}
    filled = {"kind": "fill", "value": [-1], "columns": ["a"]}
    cells = table["a"].to_pylist()
    for frame in frames:
        result = as_dict(normserve.from_spec(halves).apply(frame))
        assert result == {"a": [cell if cell is None else cell / 2 for cell in cells]}
        result = as_dict(normserve.from_spec(filled).apply(frame))
        assert result == {"a": [-1 if cell is None else cell for cell in cells]}


@pytest.mark.parametrize(
    ("input_dtype", "result_dtype"),
    [
        ("Int64", "Float64"),
        ("Float32", "Float64"),
        ("boolean", "Float64"),
        ("int64[pyarrow]", "double[pyarrow]"),
        (pd.ArrowDtype(pa.decimal128(5, 2)), "double[pyarrow]"),
        (object, "float64"),
        ("category", "float64"),
        (pd.SparseDtype(float), "float64"),
    ],
    ids=str,
)
def test_a_pandas_column_that_held_nulls_still_does(frontend, input_dtype, result_dtype):
    frame = pd.DataFrame({"a": pd.Series([1, None], dtype=input_dtype), "b": [100, 200]})
    expected = pd.DataFrame({"a": pd.Series([0.1, None], dtype=result_dtype), "b": [1.0, 2]})
    pd.testing.assert_frame_equal(frontend.serve(TENTHS).apply(frame), expected)
    assert frontend.fit(frame, kind="minmax", select=["a"]).stats["missing"] == [1]


def test_pandas_keeps_its_index_labels_attrs_and_class(frontend):
    class Spectra(pd.DataFrame):
        @property
        def _constructor(self):
            return Spectra

    frame = Spectra(BANDS[[650, 450, 550]]).set_axis(pd.Index(["x", "x"], name="site"))
    frame.columns.name = "nm"
    frame.attrs["unit"] = "sr"
    result = frontend.serve(frontend.fit(BANDS, kind="minmax")).apply(frame)
    assert (type(result), result.attrs) == (Spectra, {"unit": "sr"})
    pd.testing.assert_frame_equal(result, frame * 0 + np.array([[0.0], [1.0]]))


def test_other_columns_are_shared_but_a_write_reaches_only_one_frame():
    frame = pd.DataFrame(np.ones((3, 4)), columns=["x", "a", "y", "b"])
    result = TENTHS.apply(frame)
    assert np.shares_memory(result["y"].to_numpy(), frame["y"].to_numpy())
    result.iloc[0] = 7.0
    frame.iloc[1] = 8.0
    result.index.name = "changed"
    assert (frame["y"].tolist(), result["y"].tolist()) == ([1, 8, 1], [7, 1, 1])
    assert frame.index.name is None


def test_only_a_fitted_name_may_not_repeat():
    frame = pd.DataFrame([[1, 10, 2, 100]], columns=["x", "a", "x", "b"])
    assert TENTHS.apply(frame).to_numpy().tolist() == [[1, 1, 2, 1]]
    for call in (TENTHS.apply, lambda data: normserve.fit(data, kind="minmax", select=["a"])):
        with pytest.raises(InvalidTensor, match=": 'a'"):
            call(frame.set_axis(["a", "a", "x", "b"], axis=1))


def test_wide_integers_decimals_and_odd_columns_of_polars(frontend):
    frame = pl.DataFrame(
        [
            pl.Series("a", [10 * 2**70, None], pl.Int128),
            pl.Series("b", [Decimal("50.5"), None]),
            pl.Series("ids", [[2**100], []], pl.List(pl.Int128)),
            pl.Series("things", [object(), 1], pl.Object),
        ]
    )
    result = frontend.serve(TENTHS).apply(frame)
    assert result["a", "b"].rows() == [(2.0**70, 0.505), (None, None)]
    assert result["ids"].equals(frame["ids"])
    assert frontend.fit(frame, kind="maxabs").spec["max_abs"] == [10 * 2.0**70, 50.5]
    assert TENTHS.apply(pl.Series([10, None], dtype=pl.Int128))[0] == 1
    with pytest.raises(InvalidData, match="'ids'"):
        normserve.fit(frame, kind="maxabs", select=["ids"])


def test_arrow_keeps_its_metadata_and_still_reads_into_pandas():
    frame = pd.DataFrame({"a": pd.array([1, None]), "b": [1, 2]}, pd.Index([7, 9], name="id"))
    table = pa.concat_tables([pa.table(frame)] * 2)
    table = table.cast(table.schema.set(1, table.field(1).with_metadata({"unit": "m"})))
    result = TENTHS.apply(table)
    assert result.field("b").metadata == {b"unit": b"m"}
    assert result.to_pandas()["a"].fillna(9).to_dict() == {7: 0.1, 9: 9}
    assert normserve.fit(table, kind="minmax").columns == ("a", "b")


@pytest.mark.parametrize("make", FRAME_TYPES)
def test_a_missing_column_error_suggests_a_close_match(make):
    frame = make({"A ": [1], "b": [1]})
    for call in (TENTHS.apply, lambda data: normserve.fit(data, kind="minmax", select=["a"])):
        with pytest.raises(FeatureMismatch, match=r"'A '[^.]*'a'\?"):
            call(frame)


def test_a_mask_that_is_a_frame_matches_by_name():
    frame = pd.DataFrame({"b": [100.0, 200], "a": [10.0, 20]})
    mask = pd.DataFrame({"a": [True, False], "b": [True, True]})
    assert TENTHS.apply(frame, mask=mask).to_dict("list") == {"b": [1, 2], "a": [1, 0]}
    assert normserve.fit(frame, kind="minmax", mask=mask).spec["max"] == [200, 10]


def test_rows_match_by_name_whatever_their_labels(frontend):
    bands = frontend.serve(normserve.fit(BANDS, kind="maxabs"))
    first = BANDS[[650, 450, 550]].iloc[0]
    second = BANDS[[550, 650, 450]].iloc[1]
    assert bands.apply(first).tolist() == [0.5] * 3
    assert bands.apply([first, second]).tolist() == [[0.5] * 3, [1] * 3]
    assert bands.apply([[first], [second]]).tolist() == [[[0.5] * 3], [[1] * 3]]
    assert bands.apply([BANDS[[650, 450, 550]], BANDS]).tolist() == [[[0.5] * 3, [1] * 3]] * 2
    assert bands.revert([first * 0 + 1, second * 0]).tolist() == [[200, 2, 20], [0] * 3]
    assert bands.apply(pd.Series([1.0, 10, 100])).tolist() == [0.5] * 3
    assert bands.apply([first, np.float64([2, 20, 200])]).tolist() == [[0.5] * 3, [1] * 3]
    with pytest.raises(FeatureMismatch, match="'451'"):
        bands.apply(first.rename({450: 451}))
    for rows in ([first, second], iter([first, second])):
        assert frontend.fit(rows, kind="maxabs").spec["max_abs"] == [200, 2, 20]


def test_a_column_is_not_fitted_as_a_row():
    column = pd.Series([1.0, 3], name="a")
    for data in (column, column.rename(None), [column, column]):
        with pytest.raises(InvalidTensor, match="feature_axis=none"):
            normserve.fit(data, kind="minmax")
        assert normserve.fit(data, kind="minmax", feature_axis=None).stats["max"] == [3]


def test_a_row_of_mixed_types():
    row = pd.Series({"b": Decimal(50), "id": "007", "a": pd.NA})
    np.testing.assert_equal(TENTHS.apply(row), [np.nan, 0.5])
    assert TENTHS.apply(namedtuple("Row", "b a")(100, True)).tolist() == [0.1, 1]
    with pytest.raises(InvalidTensor, match=r"'a'.*'x'"):
        TENTHS.apply(row.fillna("x"))
    with pytest.raises(FeatureMismatch, match="to_frame"):
        TENTHS.revert(pd.Series([1.0, 2], name="a"))


@pytest.mark.service
def test_extend_rejects_a_new_column_as_http_does(client, http, name):
    frame = pd.DataFrame({"a": [1.0, 2], "new": [3.0, 4]})
    client.fit(name, frame[["a"]], kind="minmax")
    with pytest.raises(FeatureMismatch, match=r"'new'.*'a'.*select") as caught:
        client.fit(name, frame, extend=True)
    reply = http.post(f"/{name}/fit?extend=true", content=frame.to_parquet())
    assert reply.json()["detail"] == str(caught.value)
    assert client.fit(name, frame * 2, extend=True, select=["a"])["spec"]["max"] == [4]


def test_long_text_and_numeric_columns_are_distinguished():
    late = [None] * 9000 + ["2", 4]
    frame = pd.DataFrame({"city": "Ulm", "late": late, "note": [None] * 9001 + ["x"], "x": 1.0})
    fitted = normserve.fit(frame, kind="minmax")
    assert (fitted.columns, fitted.spec["max"]) == (("late", "x"), [4, 1])


@pytest.mark.parametrize("others", [{}, {"city": "Oslo"}])
@pytest.mark.parametrize("repeat_count", [1, 1000])
def test_the_array_of_a_result_is_in_the_order_of_the_frame(others, repeat_count):
    normalizer = normserve.from_spec(
        {"kind": "maxabs", "columns": ["b", "c", "a"], "max_abs": [2, 4, 8]}
    )
    frame = pd.DataFrame({"a": [8.0, 16.0], "b": [6.0, 8.0], "c": [20.0, 24.0], **others})
    result = normalizer.apply(pd.concat([frame] * repeat_count))
    numbers = result.select_dtypes("number") if others else result
    assert numbers.to_numpy().tolist() == [[1, 3, 5], [2, 4, 6]] * repeat_count
    assert (
        np.asarray(normalizer.revert(numbers)).tolist() == [[8, 6, 20], [16, 8, 24]] * repeat_count
    )


@pytest.mark.parametrize("make", FRAME_TYPES)
@pytest.mark.parametrize("make_mask", FRAME_TYPES)
def test_a_mask_from_another_library_matches_by_name(make, make_mask):
    frame = make({"b": [10.0, 30], "a": [1.0, 3]})
    mask = make_mask({"a": [True, False], "b": [True, True]})
    assert as_dict(TENTHS.apply(frame, mask=mask)) == {"b": [0.1, 0.3], "a": [0.1, 0]}
    assert normserve.fit(frame, kind="maxabs", mask=mask).spec["max_abs"] == [30, 1]


def test_a_mask_with_another_index_is_rejected():
    frame = pd.DataFrame({"a": [1.0, 5], "b": [10.0, 50]}, index=[7, 8])
    for data in (frame, frame.reset_index(drop=True), frame["a"]):
        mask = (data > 0)[::-1]
        spec = {"kind": "maxabs", "feature_axis": -1 if data.ndim > 1 else None}
        with pytest.raises(InvalidTensor, match=r"mask\.loc\[data\.index\]"):
            normserve.fit(data, mask=mask, **spec)
        with pytest.raises(InvalidTensor, match=r"mask\.loc\[data\.index\]"):
            normserve.fit(data, **spec).apply(data, mask=mask)
    # A mask with a default index matches by position.
    assert TENTHS.apply(frame, mask=pd.Series([True, False]))["a"].tolist() == [0.1, 0]


def test_row_labels_are_matched_against_mask_and_columns(frontend):
    tenths = frontend.serve(TENTHS)
    row = pd.Series({"b": 50.0, "a": 2.5})
    assert tenths.apply(row, mask=pd.Series({"a": True, "b": False})).tolist() == [0.25, 0]
    assert tenths.apply(row, columns=["b", "a"]).tolist() == [0.25, 0.5]
    with pytest.raises(FeatureMismatch, match=r"'b', 'a'.*columns="):
        tenths.apply(row, columns=["a", "b"])


def test_a_mask_of_another_length_is_rejected_with_nulls():
    frame = pl.DataFrame({"a": [10, None], "b": [100, 200]})
    with pytest.raises(normserve.NormserveError, match="mask"):
        TENTHS.apply(frame, dtype="int8", mask=[1, 0, 1])


def test_positions_are_rejected_in_a_frame_with_text(frontend):
    branch = {"columns": [1], "kind": "maxabs", "max_abs": [10]}
    second = frontend.serve(normserve.from_spec({"kind": "per_column", "branches": [branch]}))
    frame = pd.DataFrame({"t": ["x"], "a": [1.0], "b": [2.0]})
    assert second.apply(frame[["a", "b"]]).to_numpy().tolist() == [[1, 0.2]]
    with pytest.raises(FeatureMismatch, match=r"'t'.*branch"):
        second.apply(frame)


@pytest.mark.parametrize("sequence", [list, deque, UserList])
def test_a_row_is_matched_by_name_at_any_depth(sequence):
    row = pd.Series({"b": 50.0, "a": 2.5})
    assert TENTHS.apply(sequence([row])).tolist() == [[0.25, 0.5]]
    assert TENTHS.apply(sequence([dict(row)])) == [{"a": 0.25, "b": 0.5}]
    nested = [[[2.5, 50]], sequence([row])]
    assert TENTHS.apply(nested).tolist() == [[[0.25, 0.5]]] * 2
    assert normserve.fit(nested, kind="maxabs", columns=["a", "b"]).spec["max_abs"] == [2.5, 50]
    assert normserve.fit(sequence([BANDS[:1], BANDS]), kind="maxabs").max_abs[0] == 2
