"""Realistic CSV files give the right numbers, directly or with the options in an error hint."""

import ast
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import normserve
from normserve import Limits, load_tensor
from normserve.errors import InvalidData
from normserve.io.codecs import CODECS

# The lookbehind excludes R's `col.names=NA`, which is not an option of normserve.
_OPTION = r"(?<![\w.])\w+=(?:'[^']*'|\S+)"


def parse_suggestions(error):
    """Return each set of options that `error` suggests, as a user would type them."""
    matches = re.findall(rf"{_OPTION}(?: with {_OPTION})?", str(error))
    return [
        {
            name: ast.literal_eval(value) if value.startswith("'") else value
            for name, value in (pair.split("=", 1) for pair in suggestion.split(" with "))
        }
        for suggestion in matches
    ]


def follow_suggestions(content, max_errors, **options):
    """Yield the tensors from following every suggestion, through at most `max_errors` errors."""
    try:
        yield load_tensor(content, format="csv", **options)
    except InvalidData as error:
        for suggestion in parse_suggestions(error) if max_errors else ():
            yield from follow_suggestions(content, max_errors - 1, **options | suggestion)


def compute_means(tensor):
    names = tensor.columns or range(tensor.data.shape[1])
    return dict(zip(names, np.nanmean(tensor.data, axis=0).round(9).tolist(), strict=True))


COMMENTS = "# Sunshine\n# Sums, means, and a share\n" + "# A note on the sensor\n" * 16 + "#\n"
COMMENTS += "# period;total;share\n2024-01;10.5;0.5\n2024-02;20.5;0.7\n"
LOGGER = """"LOG","hut","model 1","7"
"when","n","volts","air"
"ts","count","V","deg C"
"","","mean","mean"
"2024-05-01 01:00:00",1,12.0,4.5
"2024-05-01 02:00:00",2,12.5,5.5
"2024-05-01 03:00:00",3,13.0,8.0
"""
INDICATORS = """"Source","Made-up indicators",

"Updated","2024-03-01",

"Place","Code","2019","2020","2021",
"Alder","ALD","400","450","470",
"Birch","BIR","90","80","70",
"Cedar","CED","110","130","180",
"""
NOTES = "time,air,wet\n" + "".join(f"d{day},{day}.5,{day}0\n" for day in range(1, 9))
NOTES += "\nair: in degrees\nwet: in percent\n"
BUOY = "day wind wave swell\n1 3.0 MM MM\n2 4.0 0.5 MM\n3 5.0 MM 7\n4 4.0 1.5 MM\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "kind,place\\time\t2023\t2022\t2021\nX,AA\t4.0\t4.5\t5.0\nX,BB\t7.5\t7.0\t7.5\n"
            "X,CC\t3.5\t3.5\t2.5\n",
            {"2023": 5, "2022": 5, "2021": 5},
        ),
        ("place,2020\nA,5\nB,7\n", {"2020": 6}),
        ("400.5,401,401.5\n0.1,0.2,0.3\n0.3,0.4,0.5\n", {"400.5": 0.2, "401": 0.3, "401.5": 0.4}),
        (LOGGER, {"n": 2, "volts": 12.5, "air": 6}),
        ("a,b,c\n,kg,\n1,2,3\n3,4,5\n", {"a": 2, "b": 3, "c": 4}),
        ("a,b\n1,kg\n1.5,2\n2.5,4\n", {"a": 2, "b": 3}),
        (INDICATORS, {"2019": 200, "2020": 220, "2021": 240}),
        ("Latitude,52.1\nLongitude,13.4\n\nday,v\nd1,5\nd2,7\nd3,9\n", {"v": 7}),
        ("Station,7\n1.5,2,3\n2.5,4,5\n", {0: 2, 1: 3, 2: 4}),
        ("Data of the upper station\n1.5 2\n2.5 4\n", {0: 2, 1: 3}),
        (NOTES, {"air": 5, "wet": 45}),
        ("n,a\nx,1\ny,3\nTotal,4\nSource: us\n", {"a": 2}),
        ("n,a\nx,1\ny,3\nTotal,4\nSource: us,\n", {"a": 2}),
        ("# Log\nn,a\nx,1\n#y,300\nz,3\n", {"a": 2}),
        ('a,b\n1,2\n# a 5" nail, "unclosed\n3,4\n', {"a": 2, "b": 3}),
        ("a\t\tb\n1\t\t2\n1001\t4\n", {"a": 501, "b": 3}),
        ('a,b\n"1,200",1.5\n"1,400",2.5\n', {"a": 1300, "b": 2}),
        ("v\n1 200\n1 400\n", {"v": 1300}),
        ('"a" "b"\n"1" 0.5 4\n"2" 1.5 6\n"3" 1 5\n', {"a": 1, "b": 5}),
    ],
)
def test_a_suggested_option_reads_the_file(text, expected):
    assert expected in [compute_means(tensor) for tensor in follow_suggestions(text.encode(), 1)]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (COMMENTS, {}, {"total": 15.5, "share": 0.6}),
        (COMMENTS, {"comment": "#"}, {"total": 15.5, "share": 0.6}),
        ("# a b\n1 2\n3 4\n", {}, {"a": 2, "b": 3}),
        ("// x\na,b\n#N/A,2\n  // y\n3,4\n", {"comment": "//"}, {"a": 3, "b": 3}),
        ("a,b\n#N/A,2\n3,4\n", {"comment": "#"}, {"a": 3, "b": 3}),
        (BUOY, {"na": "MM"}, {"day": 2.5, "wind": 4, "wave": 1, "swell": 7}),
        ("a \t b\tc\n1.5\t 2 3\n 2.5  4\t\t5\n", {}, {"a": 2, "b": 3, "c": 4}),
        ("name a b\nAnn 1.5 2\nBo 2.5 4\n", {}, {"a": 2, "b": 3}),
        (LOGGER, {"header": 2}, {"n": 2, "volts": 12.5, "air": 6}),
        (LOGGER, {"units": 2}, {"n": 2, "volts": 12.5, "air": 6}),
        ('junk "\n5,5\na,b\n1,2\n', {"skip": 2, "header": 1}, {"a": 1, "b": 2}),
        ('a,b\n"1,200.50",1\n"1,400",3\n99.5,5\n', {}, {"a": 900, "b": 3}),
        ("a;b\n1.200,50;1\n1.400;3\n99,5;5\n", {}, {"a": 900, "b": 3}),
        ("a;b\n1\xa0200,50;1\n799,5;3\n", {}, {"a": 1000, "b": 2}),
        ("a;b\n1'200.50;1\n799.5;3\n", {}, {"a": 1000, "b": 2}),
        (
            "day,close,shares\n01/02/2024,$10.50,100\n01/03/2024,$11.50,300\n",
            {},
            {"close": 11, "shares": 200},
        ),
        ('a\n"$1,200.50"\n($0.50)\n-$100\n$-100\n', {}, {"a": 250}),
        ("a;b\n10,5 €;5 %\n1.000,5 €;-1,5 %\n", {}, {"a": 505.5, "b": 1.75}),
        ("member,spend\nTrue,1\nFalse,2\nTRUE,6\nfalse,3\n", {}, {"member": 0.5, "spend": 3}),
        ("true,pred\n1,2\n3,4\n", {}, {"true": 2, "pred": 3}),
    ],
)
def test_a_file_is_read_without_errors(text, options, expected):
    assert compute_means(load_tensor(text.encode(), **options)) == expected


@pytest.mark.parametrize("repeats", [1, 200])
def test_short_and_long_tables_give_the_same_values(repeats):
    rows = "1.200,5 €; NA ;True; 007;5%\n -0,5 €;1,5e1;False;8;\n" * repeats
    tensor = load_tensor(f"a;b;c;d;e\n{rows}".encode())
    assert tensor.left_out == ("d",)
    expected = [[1200.5, np.nan, 1, 5], [-0.5, 15, 0, np.nan]]
    np.testing.assert_array_equal(tensor.data, expected * repeats)


@pytest.mark.parametrize("cell", ["(20)", "20-", "about 20"])
def test_an_ambiguous_number_is_not_suggested_as_missing(cell):
    with pytest.raises(InvalidData, match=r"Row 2 .* plain number") as caught:
        load_tensor(f"a,b\n{cell},2\n3,4\n5,6\n".encode())
    assert parse_suggestions(caught.value) == []


@pytest.mark.parametrize("cells", [["$1", "€2", "$3"], ["5%", "0.05", "6%"], ["5", "True", "7"]])
def test_a_column_with_mixed_units_is_rejected(cells):
    with pytest.raises(InvalidData, match=f"Row 3 .*'{re.escape(cells[1])}'"):
        load_tensor("\n".join(["a", *cells]).encode())


def test_comments_and_skipped_rows_may_span_blocks():
    rows = "".join(f'{row}.5,"x\n# y"\n# "open\n' for row in range(40))
    content = ('a "note\r\n' * 50 + f"a,b\n{rows}the end\n").encode()
    codec = CODECS["csv"].with_options({"skip": 50, "comment": "#", "footer": 1})
    stream = codec.create_stream(Limits(max_body_bytes=160))
    parts = [
        part
        for offset in range(0, len(content), 7)
        for part in stream.feed(content[offset : offset + 7])
    ]
    actual = np.concatenate([part.data for part in (*parts, *stream.finish())])
    assert actual.ravel().tolist() == [row + 0.5 for row in range(40)]


TRAITS = ("title", "preamble", "comments", "years", "bare", "units", "marker", "notes", "grouped")


@st.composite
def draw_csv_files(draw):
    """Draw a file with up to three traits, the numbers that it holds, and its header."""
    traits = draw(st.sets(st.sampled_from(TRAITS), max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    separator, has_labels = draw(st.sampled_from(",;\t ")), draw(st.booleans())
    height, width = draw(st.integers(4, 12)), draw(st.integers(2, 4))
    numbers = rng.integers(1, 6400, (height, width)) / 8
    cells = [[repr(number) for number in row] for row in numbers.tolist()]
    if "grouped" in traits:
        numbers[:, 0] = rng.integers(3000, 90_000, height)
        for row, number in zip(cells, numbers[:, 0], strict=True):
            row[0] = f'"{number:,.0f}"'
    if "marker" in traits:
        row = rng.integers(height)
        numbers[row, -1], cells[row][-1] = np.nan, "gap"
    names = [str(2020 - index) if "years" in traits else f"v{index}" for index in range(width)]
    top = [] if "bare" in traits else [names]
    if top and "units" in traits and "years" not in traits:
        top.append(list(rng.choice(["kg", "m", "s"], width)))
    labels = ["place", "text"][: len(top)] + [f"p{row}" for row in range(height)]
    rows = [[label] * has_labels + row for label, row in zip(labels, top + cells, strict=True)]
    lines = list(map(separator.join, rows))
    if "comments" in traits:
        lines.insert(len(lines) - 2, "# The sensor was moved, and cleaned")
        lines.insert(0, "# Made by a logger; do not edit")
    if "preamble" in traits:
        lines[:0] = [f"Station{separator}North", f"Height{separator}312", ""]
    if "title" in traits:
        # Right above the numbers, a title with a cell for each column would be a header.
        lines.insert(0, f"Readings of the year{',' * bool(top)} by place")
    if "notes" in traits:
        lines += [""] * draw(st.booleans()) + ["Source: our own", "Printed on 3 May, at noon"]
    return "\n".join([*lines, ""]), traits, numbers, tuple(names) if top else None


@settings(max_examples=200)
@given(draw_csv_files())
def test_one_of_the_suggested_options_reads_the_file(table):
    text, traits, numbers, names = table
    # Each trait may cause one error. A file that raises no error has only one interpretation.
    assert any(
        tensor.columns == names and np.array_equal(tensor.data, numbers, equal_nan=True)
        for tensor in follow_suggestions(text.encode(), len(traits) + (";" in text))
    ), text


def test_codes_are_left_out_unless_selected(tmp_path):
    (path := tmp_path / "a.csv").write_text("zip,amount\n02134,10\n00501,30\n94110,20\n")
    fitted = normserve.fit(path, kind="standardize")
    assert (fitted.columns, fitted.mean.tolist()) == (("amount",), [20])
    assert fitted.warnings == ("Left out, as they are not numeric features: 'zip'.",)
    assert normserve.fit(path, kind="minmax", select=["zip"]).spec["min"] == [501]
    assert load_tensor(b"a,b\n0,0.5\n10,00.5\n").data.tolist() == [[0, 0.5], [10, 0.5]]


def test_a_code_after_megabytes_of_numbers_is_rejected(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "zip,v\n" + "94110,1.000000001\n" * 300_000 + "02134,1\n"
    )
    with pytest.raises(InvalidData, match=r"Row 300002 .*'02134'.*select="):
        normserve.fit(path, kind="minmax")


@pytest.mark.service
def test_unnamed_columns_are_selected_to_match_the_feature_count(http, name):
    http.put(f"/{name}", json={"kind": "standardize", "mean": [1, 1], "std": [2, 2]})
    for body, expected in (
        ("03,5\n", "1,2\n"),
        ("007,3,5\n", "007,1,2\n"),
        ("$9,3,5\n", "$9,1,2\n"),
    ):
        headers = {"Content-Type": "text/csv"}
        assert http.post(f"/{name}/apply", content=body, headers=headers).text == expected


def test_long_integers_get_a_warning_unless_selected(tmp_path):
    (path := tmp_path / "a.csv").write_text("sim,v,mass\n89990000000000000001,1,0.5\n7,2,1e20\n")
    summary = normserve.loads_summary(
        normserve.dumps_summary(normserve.summarize(path, kind="minmax"))
    )
    [warning] = normserve.from_summary(summary).warnings
    assert re.fullmatch(r"Rounded.*2\^53.*: 'sim'\.", warning)
    assert normserve.fit(path, kind="minmax", select=["sim"]).warnings == ()


@pytest.mark.service
@pytest.mark.parametrize("kind", ["standardize", "quantile"])
def test_a_named_column_without_values_is_left_out(kind, tmp_path, client, name):
    (tmp_path / "a.csv").write_text("a,late,never\n1,,\n2,,NA\n")
    (tmp_path / "b.csv").write_text("a,late,never\n3,5,\n4,7,\n")
    fitted = normserve.fit(tmp_path, kind=kind)
    assert (fitted.columns, fitted.stats["missing"]) == (("a", "late"), [0, 2])
    assert fitted.warnings == ("Left out, as they have no values: 'never'.",)
    assert client.fit(name, tmp_path, kind=kind)["digest"] == fitted.digest
    assert client.fit(name, tmp_path, kind=kind, extend=True)["warnings"] == list(fitted.warnings)
    with pytest.raises(InvalidData, match=r"no values.*'never'"):
        normserve.fit(tmp_path, kind=kind, select=["a", "never"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("price\n1,200.50\n1,300.50\n", [1250.5]),
        ("price\n1.200,50\n1.300,50\n", [1250.5]),
        ("price\tn\n1.200 €\t1\n1.300 €\t3\n", [1250, 2]),
        ("price,n\n€1.250,1\n€1.750,3\n", [1.5, 2]),
    ],
)
def test_ambiguous_amounts_are_rejected_with_suggestions(text, expected):
    with pytest.raises(InvalidData, match="ambiguous"):
        load_tensor(text.encode(), format="csv")
    assert expected in [
        tensor.data.mean(0).tolist() for tensor in follow_suggestions(text.encode(), 1)
    ]
