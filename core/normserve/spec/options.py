"""Declares the options of a kind, and parses their values.

A parser takes a value from a spec and returns its canonical form, or raises `ValueError` with a
description of the expected value. It accepts its own results.
"""

import math
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from normserve.errors import InvalidSpec, NormserveError
from normserve.utils.messages import format_value, format_values

type Parser = Callable[[Any], Any]
type Spec = dict[str, Any]
type FeatureAxis = int | tuple[int, ...] | None
type Clip = tuple[float | None, float | None]


@dataclass(frozen=True)
class Option:
    """A parser, with its help text for `--help` and the OpenAPI document."""

    parse: Parser
    help: str

    def __call__(self, value: Any) -> Any:
        return self.parse(value)


def option(parse: Parser, default: Any, *, key: str | None = None) -> Any:
    """Declare an option field that `parse` validates. `key` is its spec key, if different."""
    return field(default=default, metadata={"parse": parse, "parameter": False, "key": key})


def parse_value(name: str, parse: Parser, value: object) -> Any:
    try:
        return parse(value)
    except NormserveError as error:
        raise InvalidSpec(f"Bad {name}. {error}") from error
    except (ValueError, OverflowError) as error:
        raise InvalidSpec(f"{name} must be {error}, but got {format_value(value)}.") from None


def parse_options(
    subject: str, parsers: Mapping[str, Parser], values: Mapping[str, object]
) -> Spec:
    """Parse `values` with `parsers`, skipping None. `subject` names the format or route."""
    values = {name: value for name, value in values.items() if value is not None}
    if unknown := [name for name in values if name not in parsers]:
        raise InvalidSpec(
            f"{subject} has no option {format_values(unknown)}. It takes "
            f"{', '.join(parsers) or 'none'}."
        )
    return {name: parse_value(name, parsers[name], value) for name, value in values.items()}


def parse_option_text(text: str) -> Any:
    """Parse `text` from a query or command line: commas separate a list, and `none` is null."""
    words = [_parse_scalar_text(word.strip()) for word in text.split(",")]
    return words if len(words) > 1 else words[0]


def _parse_scalar_text(text: str) -> bool | int | float | str | None:
    constants = {"none": None, "null": None, "true": True, "false": False}
    if text.lower() in constants:
        return constants[text.lower()]
    # Accept a fraction such as 1/255, which is the usual way to write `rescale`.
    if fraction := re.fullmatch(r"([0-9]{1,15})/([1-9][0-9]{0,15})", text):
        return int(fraction[1]) / int(fraction[2])
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text


def to_json_value(value: object) -> Any:
    """Convert a parsed `value` to JSON types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    return [to_json_value(item) for item in value] if isinstance(value, list | tuple) else value


def number(value: Any) -> float:
    is_real = isinstance(value, int | float | np.integer | np.floating) and not isinstance(
        value, bool
    )
    if not is_real or not -sys.float_info.max <= value <= sys.float_info.max:
        raise ValueError("a finite number")
    return float(value)


def parse_positive_number(value: Any) -> float:
    if number(value) <= 0:
        raise ValueError("above 0")
    return float(value)


def parse_non_negative_number(value: Any) -> float:
    if number(value) < 0:
        raise ValueError("0 or more")
    return float(value)


def parse_rank_interval(value: object) -> tuple[float, float]:
    low, high = parse_interval(value)
    if low < 0 or high > 1:
        raise ValueError("two ranks from 0 to 1, such as [0.25, 0.75]")
    return low, high


def count(value: Any) -> int:
    if not _is_integer(value) or not 0 <= value < 2**31:
        raise ValueError("an integer, 0 or more")
    return int(value)


def flag(value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError("true or false")
    return bool(value)


def parse_optional_flag(value: object) -> bool | None:
    """Parse a flag, with None for false so that the spec and the digest omit it."""
    return flag(value) or None


def parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


class OneOf:
    """A parser that accepts only the strings in `choices`."""

    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def __call__(self, value: Any) -> str:
        if not isinstance(value, str) or value not in self.choices:
            raise ValueError(" or ".join(self.choices))
        return value


def parse_interval(value: object) -> tuple[float, float]:
    try:
        low, high = map(number, _unpack_pair(value))
        if not 0 < high - low < math.inf:
            raise ValueError
    except ValueError:
        raise ValueError("[low, high]: two finite numbers, the lower first") from None
    return low, high


def parse_clip(value: object) -> Clip | None:
    try:
        low, high = _unpack_pair(value)
        low = None if low is None or low in (-math.inf, "-Infinity") else number(low)
        high = None if high is None or high in (math.inf, "Infinity") else number(high)
        if low is not None and high is not None and low > high:
            raise ValueError
    except ValueError:
        raise ValueError("[low, high] with the lower first, and null for an open end") from None
    return None if low is None and high is None else (low, high)


def get_clip_bounds(value: Clip | None) -> tuple[float, float]:
    low, high = value or (None, None)
    return -math.inf if low is None else low, math.inf if high is None else high


def parse_feature_axis(value: object) -> FeatureAxis:
    if value is None or (isinstance(value, str) and value.lower() == "none"):
        return None
    axes = tuple(value) if isinstance(value, list | tuple) else (value,)
    are_axes = all(_is_integer(axis) and abs(axis) < 64 for axis in axes)
    if not axes or not are_axes or len(set(axes)) != len(axes):
        raise ValueError("an axis, a list of different axes, or null")
    return int(axes[0]) if len(axes) == 1 else tuple(map(int, axes))


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _unpack_pair(value: object) -> tuple[Any, Any]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple):
        raise ValueError
    low, high = items
    return low, high
