"""An error about a CSV file names the cause, and its hint leads to the right numbers."""

import json
import shlex

import pytest

import normserve
from normserve import load_tensor
from normserve.errors import DecodeError, InvalidData
from tests.support import run_cli
from tests.tables.test_csv_detection import compute_means, parse_suggestions

BUOY = "#YY MM WSPD GST\n#yr mo m/s m/s\n2022 11 3.0 MM\n2022 12 5.0 6.0\n2022 10 7.0 8.0\n"
CARS = '18.0   8\t1\t"big red van"\n14.0   4\t3\t"blue car"\n'


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,MM\n1,2\n3,MM\n", {"na": "MM"}, {"a": 2, "MM": 2}),
        ("NA,EU\n1,2\n3,4\n", {}, {"NA": 2, "EU": 3}),
        ("day,MM\n2020-01-01,2\n2020-01-02,MM\n2020-01-03,4\n", {"na": "MM"}, {"MM": 3}),
        ("2020-01-01,MM\n2020-01-02,2\n2020-01-03,4\n", {"na": "MM"}, {0: 3}),
        ("id,x\nunknown,NA\nA1,3\nA2,5\n", {}, {"x": 4}),
        ('"x"\n"1" 10.5\n"2" 20.5\n', {}, {"x": 15.5}),
        ('"x","y"\n"14",10.5,1\n"9",20.5,2\n', {}, {"x": 15.5, "y": 1.5}),
        ('"x"\t"y"\n"a"\t1\tNA\n"b"\t3\t2\n', {}, {"x": 2, "y": 2}),
        ("# made by us\n# one more note here\n1.5 2\n2.5 4\n", {}, {0: 2, 1: 3}),
        ("% made by us\n% station 12 of 30\n1.5 2\n2.5 4\n", {}, {0: 2, 1: 3}),
        ('18.0   8  1\t"big red van"\n14.0   4  3\t"blue car"\n', {}, {0: 16, 1: 6, 2: 2}),
        ('a,b\n1,2\n3,"\n[1, 2]"\n', {"na": "[1, 2]"}, {"a": 2, "b": 2}),
        ('x\tpayload\n1\t{"a": 1}\n3\t{"a": 2}\n', {}, {"x": 2}),
        ('payload\tx\n{"a": 1}\t1\n{"a": 2}\t3\n', {}, {"x": 2}),
    ],
)
def test_a_file_needs_no_hint(text, options, expected):
    assert compute_means(load_tensor(text.encode(), **options)) == expected


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (BUOY, {"na": "MM"}, {"#YY": 2022, "MM": 11, "WSPD": 5, "GST": 7}),
        (BUOY, {"na": "MM", "comment": "#"}, {"YY": 2022, "MM": 11, "WSPD": 5, "GST": 7}),
        ("#made by\n#hourly data\n1.5 2\n2.5 4\n", {}, {0: 2, 1: 3}),
        ("x\n1 10.5\n2 20.5\n3 30.5\n", {}, {"x": 20.5}),
        ("a\tb\tc\tname\n" + CARS, {}, {"a": 16, "b": 6, "c": 2}),
        ("v\n1\n1,5\n3\n2\n", {}, {"v": 1.875}),
        ("a,b\n1,2\n.,3\n3,4\n", {}, {"a": 2, "b": 3}),
    ],
)
def test_every_hint_reads_the_file_and_one_gives_the_right_numbers(text, options, expected):
    with pytest.raises(InvalidData) as caught:
        load_tensor(text.encode(), **options)
    results = [
        load_tensor(text.encode(), **options | hint) for hint in parse_suggestions(caught.value)
    ]
    assert expected in map(compute_means, results)


@pytest.mark.parametrize("row_number", [2, 3, 6])
@pytest.mark.parametrize("row", ["Smith, John,Oslo,5", "Smith,Oslo,1,200"])
def test_an_extra_comma_is_not_reported_as_a_header_error(row, row_number):
    lines = ["name,city,v", "Ann,Ulm,6", "Bo,Ulm,7", "Cy,Graz,8", "Di,Graz,9"]
    lines.insert(row_number - 1, row)
    with pytest.raises(InvalidData, match=f"Row {row_number} .* quotes") as caught:
        load_tensor("\n".join(lines).encode())
    assert parse_suggestions(caught.value) == []


def test_a_range_in_a_numeric_column_suggests_select(tmp_path):
    (path := tmp_path / "a.csv").write_text("pages,v\n12,1\n422-528,2\n14,3\n")
    with pytest.raises(InvalidData, match=r"'422-528'.*select="):
        normserve.fit(path, kind="standardize")
    assert normserve.fit(path, kind="standardize", select=["v"]).spec["mean"] == [2]


@pytest.mark.service
@pytest.mark.parametrize("marker", ["#DIV/0!", "*", ".", "not known", "<LOD"])
def test_a_suggested_flag_can_be_pasted_into_a_shell(tmp_path, marker):
    (tmp_path / "a.csv").write_text(f"count,rate\n1,0.5\n2,{marker}\n3,1.5\n")
    arguments = "fit", "a.csv", "--kind", "standardize", "--json"
    message = run_cli(tmp_path, *arguments, fails=True).stderr
    flags = shlex.split(message.partition("Give ")[2].partition(" if ")[0], comments=True)
    assert flags == ["--na", marker]
    assert json.loads(run_cli(tmp_path, *arguments, *flags).stdout)["spec"]["mean"] == [2, 1]


@pytest.mark.parametrize(
    "document",
    [
        "[[1,2,3],\n[4,5,6]]",
        '{"a": 1}\n{"a": 3}\n```\n',
        json.dumps([[1.5, 2, 3]] * 9000, indent=1),
    ],
    ids=["rows", "lines", "long"],
)
@pytest.mark.parametrize(
    "preamble", ["// saved by the shop\n", "HTTP/1.1 200 OK\r\nAge: 1\r\n\r\n"]
)
def test_json_under_other_text_is_not_split_at_its_commas(preamble, document):
    with pytest.raises(DecodeError, match=f"JSON from line {preamble.count(chr(10)) + 1}"):
        load_tensor((preamble + document).encode())


def test_a_message_is_not_taken_for_a_header():
    with pytest.raises(DecodeError, match="Sorry, try later"):
        load_tensor(b"Sorry, try later")
    assert load_tensor(b"a,b\n").columns == ("a", "b")


@pytest.mark.service
def test_push_names_the_order_of_swapped_arguments(tmp_path, server):
    (tmp_path / "a.norm").touch()
    result = run_cli(tmp_path, "push", "a.norm", "prices", "--url", server.url, fails=True)
    assert "NAME FILE" in result.stderr
