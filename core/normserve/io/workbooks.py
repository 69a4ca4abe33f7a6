"""Converts a sheet of an Excel workbook to CSV, so that one reader detects tables in both."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from normserve.utils.imports import guard_optional_import

with guard_optional_import("python-calamine", "Reading a workbook"):
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from normserve.data.tables.number_format import UNCALCULATED_FORMULA, is_number
from normserve.errors import DecodeError, InvalidData, NormserveError
from normserve.io.size_estimation.workbook import CELL_BYTES, WorkbookSizeEstimator
from normserve.limits import Limits, MemoryCategory
from normserve.utils.messages import format_value, format_values

_ERROR_TYPE = re.compile(rb'(<(?:\w+:)?c\s[^<>]{0,200}?\bt=)"e"')
_FORMULA_WITHOUT_VALUE = re.compile(
    rb"<(?P<prefix>(?:\w{1,20}:)?)c(?P<attributes>(?:\s[^<>]{0,200}+)?)>\s*+"
    rb"<(?P=prefix)f\b[^<]*+(?:</(?P=prefix)f>\s*+)?"
    rb"(?P<value><(?P=prefix)v(?: ?/|></(?P=prefix)v)>\s*+)?</(?P=prefix)c>"
)


def convert_sheet_to_csv(
    parts: Mapping[str, bytes], sheet: str | None, decimal: str, limits: Limits
) -> bytes:
    """Return `sheet` as comma-separated UTF-8. `parts` are the XML files of the workbook's zip."""
    estimator = WorkbookSizeEstimator(limits)
    packed = io.BytesIO()
    # Pass calamine a new zip with only the estimated parts, because the input zip may hold more.
    with _translate_decode_errors(), zipfile.ZipFile(packed, "w") as archive:
        for name, content in parts.items():
            marked = _convert_errors_to_text(content)
            estimator.add_part(marked)
            archive.writestr(name, marked)
    estimator.finish()
    with (
        _translate_decode_errors(),
        CalamineWorkbook.from_filelike(io.BytesIO(packed.getvalue())) as workbook,
    ):
        rows = _read_sheet_rows(workbook, sheet, max(map(len, parts.values())), limits)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [_format_cell(value, decimal) for value in row] for row in rows
    )
    return text.getvalue().encode()


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except NormserveError, KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        raise DecodeError(f"The workbook is damaged: {format_value(str(error))}.") from error


def _convert_errors_to_text(content: bytes) -> bytes:
    """Convert errors and uncalculated formulas to text cells, as calamine reads them as empty."""
    return _ERROR_TYPE.sub(
        rb'\1"str"', _FORMULA_WITHOUT_VALUE.sub(_mark_uncalculated_formula, content)
    )


def _mark_uncalculated_formula(cell: re.Match[bytes]) -> bytes:
    prefix, attributes = cell["prefix"], cell["attributes"]
    if cell["value"] and b't="str"' in attributes:  # Its result is empty text.
        return cell[0]
    start = b"<%bc%b" % (prefix, re.sub(rb'\st="\w*"', b"", attributes))
    return start + b' t="str"><%bv>%b</%bv></%bc>' % (
        prefix,
        UNCALCULATED_FORMULA.encode(),
        prefix,
        prefix,
    )


def _read_sheet_rows(
    workbook: CalamineWorkbook, selected_sheet: str | None, max_part_bytes: int, limits: Limits
) -> list[list[Any]]:
    """Return the rows of `selected_sheet`, or if None of the first visible sheet with numbers."""
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets]
    if selected_sheet is None:
        candidates = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    else:
        by_number = {str(number): name for number, name in enumerate(names, 1)}
        sheet_name = selected_sheet if selected_sheet in names else by_number.get(selected_sheet)
        if sheet_name is None:
            raise InvalidData(
                f"The workbook has no sheet {format_value(selected_sheet)}, only "
                f"{format_values(names)}."
            )
        candidates = [sheet_name]
    rows: list[list[Any]] = []
    searched_bytes = 0
    for name in candidates:
        # Bound the total work: many sheets may each have the maximum size, or share one part.
        limits.check_size(
            MemoryCategory.PARSED, searched_bytes, "Searching the workbook for a sheet with numbers"
        )
        rows.clear()
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
            skip_empty_area=False
        )
        if any(is_number(str(value)) for row in rows for value in row):
            break
        searched_bytes += CELL_BYTES * sum(map(len, rows)) + max_part_bytes // 4
    return rows


def _format_cell(value: object, decimal: str) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    return value.isoformat(" ") if isinstance(value, datetime.datetime) else str(value)
