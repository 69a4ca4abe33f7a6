"""Common variants of a CSV file give the same result as a clean file."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import normserve
from normserve import Limits, NormserveError, load_tensor
from normserve.data.tensor import Tensor
from normserve.errors import InvalidData
from normserve.io.codecs import CODECS
from normserve.io.csv.reader import CsvReader
from tests.strategies import generators, use_numpy_backend

CLEAN = 'größe,name,price\n1.5,Ann,10\n,"Bo, Jr.",-2000.25\n3,Cy,30\n'
EXPECTED = [[1.5, 10], [np.nan, -2000.25], [3, 30]]
GERMAN = "größe;name;price\n1,5;Ann;10\n;Bo, Jr.;-2000,25\n3;Cy;30\n"
CSV_VARIANTS = {
    "clean": CLEAN.encode(),
    "semicolons and decimal commas": GERMAN.encode(),
    "Excel's sep line": f"sep=;\n{GERMAN}".encode(),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"')
    .replace("-2000.25", '"-2000,25"')
    .encode(),
    "tabs": GERMAN.replace(";", "\t").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "title": f"Prices, 2024\n\n{CLEAN}".encode(),
    "padded title": f"Prices,,\n,,\n{CLEAN}".encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n").encode(),
    "unnamed empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()).encode(),
    "trailing separators on the data": (
        CLEAN.replace("0\n", "0,\n").replace("25\n", "25,\n")
    ).encode(),
    "spaces": CLEAN.replace(",", " , ").replace("Bo , ", "Bo,").replace('" ,', '",').encode(),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}").encode(),
    "a line break in a cell": CLEAN.replace("Bo, ", "Bo\n").encode(),
    **{
        f"missing as {word}": CLEAN.replace("\n,", f"\n{word},").encode()
        for word in ("NA", "#N/A", "null", "?")
    },
}


@pytest.mark.parametrize("case", CSV_VARIANTS)
def test_a_csv_variant_gives_the_same_tensor(case):
    tensor = load_tensor(CSV_VARIANTS[case])
    assert (tensor.columns, tensor.left_out) == (("größe", "price"), ("name",))
    np.testing.assert_array_equal(tensor.data, EXPECTED)


@pytest.mark.parametrize(
    ("text", "options", "columns", "expected"),
    [
        ("1.5,2\n3,4\n", {}, None, [[1.5, 2], [3, 4]]),
        ("Title\n1.5,a,2\n3,b,4\n", {}, None, [[1.5, 2], [3, 4]]),
        ("NA,NA\n3,4.5\n", {}, None, [[np.nan] * 2, [3, 4.5]]),
        ("1.5   2e1\n 3.0   4\n", {}, None, [[1.5, 20], [3, 4]]),
        ("The title\na\n1\n2\n", {}, ("a",), [[1], [2]]),
        ("a\n1\n2\n", {}, ("a",), [[1], [2]]),
        ("0,1,2\n0.5,1.5,2.5\n", {}, ("0", "1", "2"), [[0.5, 1.5, 2.5]]),
        (",a\n0,5\n1,6\n", {}, ("a",), [[5], [6]]),
        ("t,a,b\nx,,\ny,1,2\n", {}, ("a", "b"), [[np.nan] * 2, [1, 2]]),
        ("day,a\n01.02.2024,5\n02.02.2024,6\n", {}, ("a",), [[5], [6]]),
        (
            "a;b\n-200;-200,0\nx;2,5\n",
            {"na": [-200, "x"]},
            ("a", "b"),
            [[np.nan] * 2, [np.nan, 2.5]],
        ),
        ("a;b\n1.234,5;1.000\n", {"thousands": "."}, ("a", "b"), [[1234.5, 1000]]),
        ("a;b\n1,234;2\n", {"decimal": ","}, ("a", "b"), [[1.234, 2]]),
        ("2019,2020\n1,2\n", {"header": 1}, ("2019", "2020"), [[1, 2]]),
        ("n,a\nx,1\ny,2\nTotal,3\n\n", {"footer": 1}, ("a",), [[1], [2]]),
        ("n,a\nx,1\ny,9\nTotal,3\n", {}, ("a",), [[1], [9], [3]]),
        ("0,1\n1,2\n", {"header": "none"}, None, [[0, 1], [1, 2]]),
    ],
)
def test_other_layouts(text, options, columns, expected):
    tensor = load_tensor(text.encode(), **options)
    assert tensor.columns == columns
    np.testing.assert_array_equal(tensor.data, expected)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("a,b\n1,2\n\n3,oops\n5,6\n", "Row 4 .*'oops'.*'b'.*na="),
        ('a,b\n1.5,"1,234"\n', "Row 2 .*'1,234'.*thousands=comma"),
        ("a;b\n1,5;2\n1.5;3\n", "Row . .*'1.5'.*decimal="),
        ("a;b\n1,234;2\n", "ambiguous.*1,234.*decimal="),
        ("a;b\n1.234;2\n", "ambiguous.*decimal="),
        ("value\n1,5\n2,5\n", "ambiguous.*sep="),
        ("2019,2020\n1,2\n", "ambiguous.*header=1"),
        ("1,oops\n2,3\n4,5\n", "ambiguous.*header="),
        ("a,b\nkg,m\n1,2\n3,4\n", "ambiguous.*header="),
        ("a,b\n1,2\n3\n5,6\n", "Row 3 has 1 cells"),
        ("a,b\n1,2\n3,4,5\n5,6\n", "Row 3 has 3 cells"),
        ("n,a\nx,1\ny,2\nTotal,3\n", "Row 4, 'Total'.*footer=1"),
        ("a,b\n#DIV/0!,2\n3,4\n5,6\n", "Row 2 .*'#DIV/0!'"),
        ('a,b\n1,x\n2,"y\n3,z\n', "row 3 .*quote"),
        ('a,b\n1,x\n2,"y\n3,"z"\n4,w\n', "row 3 .*quote"),
        ("name,v\nA,n.d.\nB,2\nC,3\nD,4\n", "ambiguous.*'n.d.'.*header=1"),
        ("a\noops\n3\n5\n", "ambiguous.*'oops'"),
        ("a,b\n1,oops\n3,4\n5,6\n", "Row 2 .*'oops'"),
        ("x,400,410,420\nA,1.5,2.5,3.5\nB,1.1,2.1,3.1\n", "ambiguous.*header=1"),
        ("a,b\nx,y\n", "numeric.*'a', 'b'"),
        ("a,b\n4,1.5,2\n7,3,4\n", "ambiguous.* R\\b.*header=1"),
    ],
)
def test_ambiguous_and_malformed_files_are_rejected(text, pattern):
    with pytest.raises(InvalidData, match=pattern):
        load_tensor(text.encode())


def test_the_hint_for_r_row_names_reads_the_file():
    content = b"a,b\n4,1.5,2\n7,3,4\n"
    with pytest.raises(InvalidData, match=r"col\.names=NA"):
        load_tensor(content, header=1)
    assert load_tensor(b'"",' + content).data.tolist() == [[1.5, 2], [3, 4]]


@given(
    st.integers(1, 90), st.sampled_from(["utf-8", "utf-16"]), st.sampled_from(["\n", "\r\n", "\r"])
)
def test_blocks_may_end_anywhere(size, encoding, newline):
    header, rows = CLEAN.replace("Bo, ", 'Bo\n""x"",\n').replace("Cy", 'Cy 5" nail').split("\n", 1)
    content = f"{header}\n{rows * 9}".replace("\n", newline).encode(encoding)
    stream = CODECS["csv"].create_stream(Limits(max_body_bytes=110))
    parts = [
        part
        for start in range(0, len(content), size)
        for part in stream.feed(content[start : start + size])
    ]
    assert len(parts) > 1
    np.testing.assert_array_equal(
        np.concatenate([part.data for part in (*parts, *stream.finish())]), EXPECTED * 9
    )


@given(
    generators,
    st.sampled_from(["%g", "%.3f", "%.8e", "%d", "%.17g", "%r"]),
    st.sampled_from([0, 0, 5, 30]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_the_number_kernel_rounds_as_python_does(rng, number_format, spread, newline):
    cells = [
        [number_format % float(number) for number in row]
        for row in rng.normal(0, 100, (30, 3)) * 10.0 ** rng.integers(-spread, spread + 1, (30, 3))
    ]
    text = newline.join(["a,b,c", *map(",".join, cells)]).encode()
    expected = [list(map(float, row)) for row in cells]
    [part] = CsvReader({}, Limits(), numbers_only=True).feed(text, is_last=True)
    assert isinstance(part, Tensor) or spread or number_format in ("%.17g", "%r")
    assert (
        part if isinstance(part, Tensor) else part.extract_numbers(range(3))
    ).data.tolist() == expected
    with use_numpy_backend():
        assert load_tensor(text).data.tolist() == expected


def test_columns_are_classified_over_all_blocks_of_a_long_file(tmp_path):
    rows = "".join(f"{number},,0.5\n" for number in range(400_000))
    path = tmp_path / "long.csv.gz"
    path.write_bytes(gzip.compress(f"id,note,x\n{rows}1,late remark,2\n".encode(), 1))
    normalizer = normserve.fit(path, kind="minmax")
    assert (normalizer.columns, normalizer.stats["count"]) == (("id", "x"), [400_001] * 2)
    assert "'note'" in normalizer.warnings[0]
    (tmp_path / "stray.csv").write_text(f"id,x\n{rows.replace(',,', ',')}1,oops\n")
    with pytest.raises(InvalidData, match=r"stray\.csv.*Row 400002 .*'oops'"):
        normserve.fit(tmp_path / "stray.csv", kind="minmax")
    assert normserve.fit(tmp_path / "stray.csv", kind="minmax", select=["id"]).stats["count"] == [
        400_001
    ]


@pytest.mark.service
def test_real_tables_have_the_statistics_of_their_manifest(corpus, http, name):
    files = [
        file
        for file in json.loads((corpus / "manifest.json").read_text())
        if "population_stats" in file
    ]
    assert len(files) == 2
    for file in files:
        description = http.post(
            f"/{name}/fit?kind=standardize", content=(corpus / file["file"]).read_bytes()
        ).json()
        assert description["spec"]["columns"] == list(file["population_stats"])
        for statistic in ("count", "mean", "std", "min", "max"):
            expected = [column[statistic] for column in file["population_stats"].values()]
            np.testing.assert_allclose(description["stats"][statistic], expected, rtol=1e-12)


@pytest.mark.parametrize("header", [2, 9])
def test_an_empty_header_row_is_rejected(header):
    with pytest.raises(InvalidData, match=f"header={header}.*empty"):
        load_tensor(b"a,b\n\n1,2\n", header=header)


def test_an_invalid_byte_after_a_utf8_bom_is_rejected():
    with pytest.raises(NormserveError, match="encoding="):
        normserve.loads_tensor(b"\xef\xbb\xbf100,x\n1,\xe9\n3,x\n", format="csv")


def test_a_padded_header_over_row_names_is_refused():
    rows = "1,0.5,7\n2,1.5,4\n3,2.5,9\n"
    with pytest.raises(InvalidData, match=r"row names.*header=1"):
        load_tensor(f"a,b,\n{rows}".encode())
    assert load_tensor(f",a,b\n{rows}".encode()).columns == ("a", "b")
    assert "b" in load_tensor(f"a,b,\n{rows}".encode(), header=1).columns
