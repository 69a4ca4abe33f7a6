"""Report windows, durations, and the retention of each bucket width."""

import re
from typing import NamedTuple

from normserve.errors import InvalidInput
from normserve.utils.messages import format_value

DEFAULT_WINDOW = "1h"
WINDOW_PATTERN = "([1-9][0-9]{0,8})([smhd])"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Window(NamedTuple):
    """The duration of a report's window, which ends now, and its bucket width, in seconds."""

    seconds: int
    width: int

    @staticmethod
    def parse(text: str, retention_seconds: int) -> Window:
        """Parse `text` as a window, with the finest bucket width whose retention covers it."""
        seconds = parse_duration(text)
        for width, retention in get_retention_tiers(retention_seconds).items():
            if seconds <= retention:
                return Window(seconds, width)
        raise InvalidInput(
            f"Inputs are retained for {retention_seconds} seconds (drift_retention_seconds), but "
            f"window is {text}."
        )


def parse_duration(text: str, option: str = "window") -> int:
    if not (match := re.fullmatch(WINDOW_PATTERN, text)):
        raise InvalidInput(
            f"{option} must be a duration such as 30s, 15m, 1h or 7d, but is {format_value(text)}."
        )
    return int(match[1]) * _UNITS[match[2]]


def format_duration(seconds: int) -> str:
    """Format `seconds` for `parse_duration`, in the largest unit that divides it."""
    unit = next(unit for unit in reversed(_UNITS) if seconds % _UNITS[unit] == 0)
    return f"{seconds // _UNITS[unit]}{unit}"


def get_retention_tiers(retention_seconds: int) -> dict[int, int]:
    """Return the retention of each bucket width, finest first. Inputs count in every width."""
    retention = {5: 300, 60: 2 * 3600, 3600: retention_seconds}
    return {width: min(seconds, retention_seconds) for width, seconds in retention.items()}
