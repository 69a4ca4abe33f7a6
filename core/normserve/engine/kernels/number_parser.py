"""The kernel that parses delimited decimal numbers."""

from typing import Any

from normserve.data.dtypes import Array
from normserve.engine.kernels.pointers import get_pointer, jit_inline


def parse_numbers(
    text: Array, cells: Array, powers: Array, separator: int, decimal_point: int
) -> int:
    """Parse the lines of `text` into `cells`. Return the row count, or -1 for unsupported input.

    Arrow's typed parser takes three to five times as long, hence this custom one. `text` must end
    in a newline. A number is accepted only if its digits and its power of ten are both exact in
    float64, because then one division rounds correctly (Clinger, 1990).
    """
    byte, out, powers_of_ten = get_pointer(text), get_pointer(cells), get_pointer(powers)
    offset, width = 0, cells.shape[1]
    for row in range(cells.shape[0]):
        for column in range(width):
            negative = byte[offset] == 45
            start = offset + negative
            digits, offset = _parse_digits(byte, start, 0)
            length, exponent = offset - start, 0
            if (
                length > 1 and byte[start] == 48 and byte[offset] != decimal_point
            ):  # An identifier with leading zeros, such as 007.
                return -1
            if byte[offset] == decimal_point:
                digits, end = _parse_digits(byte, offset + 1, digits)
                length, exponent, offset = length + end - offset - 1, offset + 1 - end, end
            if byte[offset] | 32 == 101:
                sign, start = 44 - byte[offset + 1], offset + 2
                power, offset = (
                    _parse_digits(byte, start, 0) if sign * sign == 1 else (0, start - 1)
                )
                exponent += sign * power if 0 < offset - start < 4 else 99
            offset += byte[offset] == 13
            if (
                not 0 < length < 19
                or digits > 2**53
                or abs(exponent) > 22
                or byte[offset] != (separator if column < width - 1 else 10)
            ):
                return -1
            number = (
                digits / powers_of_ten[-exponent]
                if exponent <= 0
                else digits * powers_of_ten[exponent]
            )
            out[row * width + column] = number * (1 - 2 * negative)
            offset += 1
        if offset == len(text):
            return row + 1
    return -1


@jit_inline
def _parse_digits(byte: Any, offset: int, number: int) -> tuple[int, int]:
    while 48 <= byte[offset] <= 57:
        number = number * 10 + (byte[offset] - 48)
        offset += 1
    return number, offset
