import datetime
import io
import zipfile

import openpyxl
import pytest

import normserve
from normserve import Limits, load_tensor
from normserve.errors import DecodeError, InvalidData, LimitExceeded, UnsupportedFormat
from normserve.io.codecs.table_codecs import XlsxCodec


def build_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(sink := io.BytesIO())
    return sink.getvalue()


def replace_parts(content, **parts):
    """Return the workbook with other XML for its first sheet or its shared strings."""
    paths = {"sheet": "xl/worksheets/sheet1.xml", "strings": "xl/sharedStrings.xml"}
    with zipfile.ZipFile(io.BytesIO(content)) as old:
        entries = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for name, part in (entries | {paths[key]: xml for key, xml in parts.items()}).items():
            new.writestr(name, part)
    return sink.getvalue()


ROWS = [
    ["day", "x", "zip", "member"],
    [datetime.date(2024, 1, 2), 1, "02134", True],
    [datetime.datetime(2024, 1, 3, 12, 30), 3.0, "94110", False],
]
BOOK = build_workbook(
    Cover=[["Read me"]], Data=[["Sales of the year"], [], *ROWS], Old=[["x"], [0.125]]
)


@pytest.mark.service
def test_a_workbook_is_a_file_and_a_body(tmp_path, http, name):
    (tmp_path / "book.xlsx").write_bytes(BOOK)
    (tmp_path / "~$book.xlsx").write_bytes(b"Excel's lock")
    fitted = normserve.fit(tmp_path, kind="standardize")
    assert (fitted.columns, fitted.mean.tolist()) == (("x", "member"), [2, 0.5])
    assert (
        http.post(f"/{name}/fit?kind=standardize", content=BOOK).json()["digest"] == fitted.digest
    )
    headers = dict.fromkeys(("Content-Type", "Accept"), XlsxCodec.media_types[0])
    reply = http.post(f"/{name}/apply", content=BOOK, headers=headers)
    assert reply.headers["Content-Type"] == "text/csv"
    assert reply.text == "day,x,zip,member\n2024-01-02,-1,02134,1\n2024-01-03 12:30:00,1,94110,-1\n"
    with pytest.raises(UnsupportedFormat, match="csv"):
        normserve.save_tensor([[1.0]], tmp_path / "new.xlsx")


def test_a_sheet_is_picked_by_name_or_number():
    for sheet in ("Old", 3, "3"):
        assert load_tensor(BOOK, sheet=sheet).data.tolist() == [[0.125]]
    with pytest.raises(InvalidData, match=r"'New'.*'Cover', 'Data', 'Old'"):
        load_tensor(BOOK, sheet="New")


def test_rows_are_counted_as_in_the_sheet():
    content = build_workbook(A=[[], ["a", "b"], ["kg", "m"], [1, 2], [3, "#DIV/0!"], [5, 6]])
    with pytest.raises(InvalidData, match="header=2 with units=1"):
        load_tensor(content)
    with pytest.raises(InvalidData, match=r"Row 5 .*'#DIV/0!'"):
        load_tensor(content, units=1)
    assert load_tensor(content, skip=5).data.tolist() == [[5, 6]]


def build_sheet_xml(cells):
    return f"<worksheet><sheetData><row>{cells}</row></sheetData></worksheet>"


def test_a_formula_without_its_result_is_not_a_missing_value():
    with pytest.raises(InvalidData, match=r"Row 4 .* 'b'.*formula"):
        load_tensor(build_workbook(A=[["a", "b"], [1, 2], [3, 4], [5, "=A4+1"], [7, 8]]))
    rows = ["<c><v>1</v></c><c><v>2</v></c>"] * 2 + ["<c><v>3</v></c>{}"]

    def read_last_cell(cell):
        content = replace_parts(BOOK, sheet=build_sheet_xml("</row><row>".join(rows).format(cell)))
        return str(load_tensor(content).data[-1, -1])

    assert read_last_cell("<c><f>A3*2</f><v>6</v></c>") == "6.0"
    assert read_last_cell('<c t="str"><f>""</f><v></v></c>') == "nan"
    for cell in ('<c t="str"><f>A3*2</f></c>', '<c><f t="shared" si="0"/></c>'):
        with pytest.raises(InvalidData, match="formula"):
            read_last_cell(cell)


@pytest.mark.parametrize(
    "parts",
    [
        {"sheet": build_sheet_xml('<c r="A1"><v>1</v></c><c r="ZZ9000"><v>1</v></c>')},
        {
            "sheet": build_sheet_xml('<c t="s"><v>0</v></c>' * 1000),
            "strings": f"<sst><si><t>{'x' * 30_000}</t></si></sst>",
        },
        {"strings": '<sst uniqueCount="9000000"></sst>'},
        {"sheet": build_sheet_xml(" " * 2**21)},
    ],
    ids=["cells far apart", "a long text in many cells", "many texts declared", "inflates"],
)
def test_a_small_workbook_cannot_ask_for_much_memory(parts):
    with pytest.raises(LimitExceeded, match="workbook"):
        load_tensor(
            replace_parts(BOOK, **parts),
            limits=Limits(max_body_bytes=2**20, max_result_bytes=2**24),
        )


@pytest.mark.parametrize(
    "content",
    [
        BOOK[:-40],
        replace_parts(BOOK, sheet="<a>"),
        replace_parts(BOOK, sheet=build_sheet_xml('<c r="?"/>')),
    ],
    ids=["cut", "XML", "reference"],
)
def test_a_damaged_workbook_is_named(content):
    with pytest.raises(DecodeError, match="damaged"):
        load_tensor(content)
