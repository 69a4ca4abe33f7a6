"""Estimates the decoded size of an Excel workbook before calamine reads it."""

import re
from collections import Counter
from xml.parsers import expat

from normserve.errors import LimitExceeded
from normserve.limits import Limits, MemoryCategory

# The memory that calamine and Python use per cell of a sheet's bounding box, even if empty.
CELL_BYTES = 96
# A shared string is copied for each referencing cell: in calamine, in Python, and twice as CSV.
_TEXT_COPIES = 4
_REFERENCE = re.compile("([A-Za-z]{1,3})([0-9]{1,9})")
# Any element may be a list item, such as a style or a shared string.
_ELEMENT_BYTES = CELL_BYTES // 2
# The XML parser buffers each open element, each distinct name and the complete current tag.
_MAX_DEPTH, _MAX_NAMES, _MAX_TAG_BYTES = 256, 2**14, 2**22
_CHUNK_BYTES = 2**18


class WorkbookSizeEstimator:
    """Estimates a workbook's size from its XML. calamine has no limit, and aborts on out-of-memory.

    A small file can need much memory, with two distant cells or one long string in many cells.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._max_cell_count = self._declared_string_count = self._element_count = 0
        self._string_lengths: list[int] = []
        self._string_uses: Counter[int] = Counter()

    def add_part(self, xml: bytes) -> None:
        """Add the part `xml` to the estimate, and reserve the memory."""
        self._element_count += xml.count(b"<") - xml.count(b"</")
        self._reserve(0)
        self._depth = 0
        self._row = self._column = self._height = self._width = self._string_count = 0
        self._is_shared = self._in_string = False
        self._value: list[str] | None = None
        names: dict[str, str] = {}
        parser = expat.ParserCreate(intern=names)
        parser.buffer_text = True
        parser.StartElementHandler = self._handle_element_start
        parser.EndElementHandler = self._handle_element_end
        parser.CharacterDataHandler = self._handle_characters
        parser.StartDoctypeDeclHandler = _reject_doctype
        for start in range(0, len(xml), _CHUNK_BYTES):
            parser.Parse(xml[start : start + _CHUNK_BYTES], False)
            if self._depth > _MAX_DEPTH:
                raise LimitExceeded(f"The workbook's XML is nested more than {_MAX_DEPTH} deep.")
            if len(names) > _MAX_NAMES:
                raise LimitExceeded(f"The workbook's XML has more than {_MAX_NAMES} names.")
            if start - parser.CurrentByteIndex > _MAX_TAG_BYTES:
                raise LimitExceeded(f"The workbook's XML has a tag of over {_MAX_TAG_BYTES} bytes.")
        parser.Parse(b"", True)
        self._max_cell_count = max(self._max_cell_count, self._height * self._width)

    def finish(self) -> None:
        """Reserve memory for the shared strings too, which may precede or follow their cells."""
        lengths = self._string_lengths
        string_bytes = sum(
            uses * lengths[index]
            for index, uses in self._string_uses.items()
            if index < len(lengths)
        )
        self._reserve(string_bytes)

    def _reserve(self, string_bytes: int) -> None:
        cell_bytes = CELL_BYTES * (self._max_cell_count + self._declared_string_count)
        nbytes = max(cell_bytes, _ELEMENT_BYTES * self._element_count) + _TEXT_COPIES * string_bytes
        self._limits.reserve(MemoryCategory.PARSED, nbytes, "The workbook, once read,")

    def _handle_element_start(self, name: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        match name.rpartition(":")[2]:
            case "c":
                self._column = self._column + 1
                self._is_shared = attributes.get("t") == "s"
                if "r" in attributes:
                    self._row, self._column = _parse_cell_reference(attributes["r"])
            case "v" | "is":
                self._height = max(self._height, self._row)
                self._width = max(self._width, self._column)
                self._value = [] if self._is_shared else None
            case "row":
                self._row = int(attributes.get("r", self._row + 1))
                self._column = 0
            case "si":
                self._in_string = True
                self._string_count += 1
                self._string_lengths += [0] * (self._string_count - len(self._string_lengths))
            case "sst":
                self._declared_string_count += abs(int(attributes.get("uniqueCount", 0)))

    def _handle_characters(self, text: str) -> None:
        if self._in_string:
            self._string_lengths[self._string_count - 1] += len(text.encode())
        elif self._value is not None:
            self._value.append(text)

    def _handle_element_end(self, name: str) -> None:
        self._depth -= 1
        if self._value is not None:
            # calamine uses string 0 for an invalid index.
            index = "".join(self._value)
            self._string_uses[int(index) if index.isascii() and index.isdecimal() else 0] += 1
            self._value = None
        self._in_string = self._in_string and name.rpartition(":")[2] != "si"


def _parse_cell_reference(reference: str) -> tuple[int, int]:
    """Return the row and the column of a cell such as AB12, counted from 1."""
    if not (match := _REFERENCE.fullmatch(reference)):
        raise ValueError(f"invalid cell reference {reference}")
    column = 0
    for letter in match[1].upper():
        column = 26 * column + ord(letter) - ord("A") + 1
    return int(match[2]), column


def _reject_doctype(*_: object) -> None:
    raise ValueError("its XML declares entities")
