"""The number format and missing-value markers of a table, and the options that set them."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.markers import Markers, get_marker_values
from normserve.errors import InvalidSpec
from normserve.spec.options import Option, count, parse_text
from normserve.utils.messages import format_value

_MISSING_WORDS = "NA N/A n/a na N.A. n.a. #N/A #NA <NA> NaN nan NAN -nan null NULL Null None none"
MISSING = ("", "?", "-", "--", "\\N", *_MISSING_WORDS.split())
# Placeholder for a workbook formula that was saved without its result.
UNCALCULATED_FORMULA = "#UNCALCULATED!"
BOOLEANS = {
    variant: digit
    for word, digit in (("True", "1"), ("False", "0"))
    for variant in (word, word.lower(), word.upper())
}
SPACES = " \xa0\u202f"
GROUPING_CHARACTERS = f".,'\N{RIGHT SINGLE QUOTATION MARK}{SPACES}"
UNIT_SYMBOLS = "%$€£¥₹₩₽₺₪₫฿₴₦₱"
_GROUPED_DIGITS = f"[0-9]{{1,3}}([{GROUPING_CHARACTERS}][0-9]{{3}})+([.,][0-9]+)?"
_DIGITS = f"(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+|{_GROUPED_DIGITS})"
_MINUS = "[-+\N{MINUS SIGN}]?"
_UNIT_SYMBOL = f"[{SPACES}]*[{UNIT_SYMBOLS}][{SPACES}]*"
# A number in any locale. The pattern is valid in both Python and Arrow (RE2).
NUMBER_LIKE = f"^{_MINUS}({_DIGITS}([eE][-+]?[0-9]+)?|[iI]nf(inity)?)$"
# A number with a currency or percent symbol. Parentheses make it negative, as in accounting.
NUMBER_WITH_UNIT = (
    f"^[(]?{_MINUS}({_UNIT_SYMBOL}[(]?{_MINUS}{_DIGITS}|{_DIGITS}[)]?{_UNIT_SYMBOL})[)]?$"
)
# For speed, the first alternative matches plain numbers and the lookahead rejects most other cells.
is_number = re.compile(
    r"-?[0-9]++(?:[.,][0-9]++)?\Z"
    rf"|(?![A-HJ-Za-hj-z]|[^;|]*+[;|])(?:{NUMBER_LIKE}|{NUMBER_WITH_UNIT})"
).match
_NAMED_CHARACTERS = {
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "comma": ",",
    "semicolon": ";",
    "point": ".",
    "apostrophe": "'",
}
# Offsets at which a spreadsheet would parse a formula. It may split a name at its own separator.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-+=@])""")


@dataclass(frozen=True)
class NumberFormat:
    # None until the decimal mark has been detected.
    decimal: str | None = None
    thousands: str | None = None
    # Missing-value markers in addition to `MISSING`: strings, or numbers such as -200.
    na: tuple[str, ...] = ()

    @staticmethod
    def from_options(options: Mapping[str, Any]) -> NumberFormat:
        thousands = options.get("thousands")
        decimal = options.get("decimal") or {".": ",", ",": "."}.get(thousands or "")
        if thousands and thousands == decimal:
            raise InvalidSpec("decimal and thousands must differ.")
        return NumberFormat(decimal, thousands, options.get("na", ()))

    @property
    def marks(self) -> tuple[str, str | None]:
        return self.decimal or ".", self.thousands

    @property
    def missing_words(self) -> tuple[str, ...]:
        return MISSING + self.na

    @property
    def grouping_characters(self) -> str:
        """The accepted thousands separators. All space characters are equivalent."""
        return SPACES if self.thousands in tuple(SPACES) else self.thousands or ""

    @property
    def grouped_pattern(self) -> str:
        groups = f"[0-9]{{1,3}}([{self.grouping_characters}][0-9]{{3}})+"
        return f"^{_MINUS}{groups}([{self.marks[0]}][0-9]*)?$"

    @property
    def markers(self) -> Markers:
        """The markers of `na`, with each number parsed in this number format."""
        return tuple(map(self._parse_marker, self.na))

    def _parse_marker(self, marker: str) -> float | str:
        digits = marker
        if self.thousands and re.match(self.grouped_pattern, marker):
            digits = re.sub(f"[{self.grouping_characters}]", "", marker)
        with suppress(ValueError):
            return float(digits.replace(",", "."))
        return marker

    def replace_markers_with_nan(self, numbers: Array) -> Array:
        """Replace the numeric markers in `numbers` with NaN, in place.

        They match by value, so -200 equals -200.0.
        """
        if self.na:
            for value in get_marker_values(self.markers, numbers.dtype):
                numbers[numbers == value] = np.nan
        return numbers


def format_option_hint(option: str, value: str) -> str:
    """Format `option=value` for an error hint, and quote `value` if its end is ambiguous."""
    is_plain = len(value) <= 40 and value.isprintable() and not re.search("[ '\"]|[.,;:)]$", value)
    return f"{option}={value if is_plain else format_value(value)}"


def escape_formula(name: str) -> str:
    """Insert an apostrophe in `name` wherever a spreadsheet would evaluate a formula."""
    return name if re.match(NUMBER_LIKE, name) else _FORMULA.sub(r"\1'", name)


def _parse_character(value: Any) -> str:
    character = _NAMED_CHARACTERS.get(parse_text(value), value)
    if len(character) != 1 or character.isalnum() or character in '"\r\n^]\\-':
        raise ValueError("one punctuation mark, or tab, space, comma or semicolon")
    return str(character)


def _parse_separator(value: object) -> str:
    if not (character := _parse_character(value)).isascii():
        raise ValueError("an ASCII character")
    return character


def _parse_header_row(value: object) -> int:
    words = {"none": 0, "false": 0, "true": 1}
    if isinstance(value, bool | str):
        value = words.get(str(value).lower(), int(value) if str(value).isdecimal() else value)
    try:
        return count(value)
    except ValueError:
        raise ValueError("the number of the header's row, counted from 1, or none") from None


def _parse_row_count(value: object) -> int:
    return count(int(value) if isinstance(value, str) and value.isdecimal() else value)


def _parse_decimal_mark(value: object) -> str:
    if (mark := _NAMED_CHARACTERS.get(parse_text(value), value)) not in (".", ","):
        raise ValueError("point or comma")
    return str(mark)


def _parse_comment_prefix(value: Any) -> str:
    if parse_text(value) not in ("none", "") and not re.fullmatch(
        r"[!#-'*/:-@^_|~]{1,3}|--", value
    ):
        raise ValueError("up to three punctuation marks, such as # or //, or none")
    return "" if value == "none" else str(value)


def _parse_sheet(value: object) -> str:
    return value if isinstance(value, str) else str(count(value))


def parse_markers(value: Any) -> tuple[str, ...]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(str(marker).strip() for marker in (value if is_collection else [value]))


def _parse_encoding(value: object) -> str:
    # `codecs.lookup` would import a module with the caller's name from the `encodings` package.
    name = parse_text(value).lower().replace("_", "-")
    if not re.fullmatch(
        r"(us-)?ascii|utf-?8|utf-(16|32)(-?[lb]e)?|latin-?1|iso-8859-([1-9]|1[03456])|(cp|windows-)125[0-8]|(cp|ibm)(437|850|852|866)|cp(874|932|949|950)|tis-620|shift-jis|euc-(jp|kr)|gbk|gb2312|gb18030|big5|koi8-[ru]|mac-roman|macintosh",
        name,
    ):
        raise ValueError("a text encoding such as utf-8, utf-16-le, cp1252 or gbk")
    return name


TABLE_OPTIONS = {
    "na": Option(
        parse_markers, "Further markers of missing values, such as -200. A fit stores them."
    ),
    "decimal": Option(_parse_decimal_mark, "The decimal mark: point or comma."),
    "thousands": Option(_parse_character, "The mark between thousands."),
}
_LAYOUT_OPTIONS = {
    "skip": Option(_parse_row_count, "CSV, xlsx: how many first rows to leave out."),
    "header": Option(
        _parse_header_row, "CSV, xlsx: the header's row, counted from 1 after skip, or none."
    ),
    "units": Option(_parse_row_count, "CSV, xlsx: how many rows under the header to leave out."),
    "footer": Option(_parse_row_count, "CSV, xlsx: how many last rows to leave out."),
    "comment": Option(
        _parse_comment_prefix, "CSV, xlsx: what starts a row that is a comment, such as #."
    ),
}
CSV_OPTIONS = {
    **TABLE_OPTIONS,
    "sep": Option(_parse_separator, "CSV: the separator, or tab, space, comma or semicolon."),
    **_LAYOUT_OPTIONS,
    "encoding": Option(_parse_encoding, "CSV: the text's encoding, such as cp1250 or gbk."),
}
WORKBOOK_OPTIONS = {
    **TABLE_OPTIONS,
    **_LAYOUT_OPTIONS,
    "sheet": Option(_parse_sheet, "xlsx: the sheet's name, or its number counted from 1."),
}
