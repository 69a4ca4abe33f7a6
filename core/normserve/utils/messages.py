"""Adds context to error messages, and formats untrusted values safely."""

import difflib
import reprlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import islice

from normserve.errors import InvalidInput, NormserveError


class prefix_errors(AbstractContextManager[None]):  # noqa: N801 (it is used as a function is)
    """Prepends `prefix`, such as `In batch 3`, to the message of an error raised inside.

    `name` follows the prefix. It is formatted only on an error, which keeps requests fast.
    """

    def __init__(self, prefix: str, name: str | None = None) -> None:
        self._prefix = prefix
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, NormserveError):
            prefix = (
                self._prefix if self._name is None else f"{self._prefix} {format_value(self._name)}"
            )
            raise type(error)(f"{prefix}: {error}") from error


def prefix_member_errors(name: str) -> prefix_errors:
    return prefix_errors("In the member", name)


_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 140
_repr.maxlevel = 3
_repr.maxlist = _repr.maxtuple = 16


def format_value(value: object) -> str:
    """Return the repr of `value`, escaped and truncated for use in a message or a log."""
    return _repr.repr(bytes(value[:140]) if isinstance(value, memoryview) else value)


def join_truncated(items: Iterable[str], total: int, max_items: int = 10) -> str:
    """Join the first `max_items` of `total` items with commas, and count the remainder."""
    joined = ", ".join(islice(items, max_items))
    return joined if total <= max_items else f"{joined} and {total - max_items} more"


def format_count(count: int, noun: str) -> str:
    """Return `1 group` or `2 groups`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_values(values: Iterable[object], max_items: int = 10) -> str:
    """Join up to `max_items` of `values`, each formatted by `format_value`."""
    values = list(values)
    return join_truncated(map(format_value, values), len(values), max_items)


def suggest_close_matches(missing: Iterable[str], candidates: Iterable[str]) -> str:
    """Return a suggestion, after a space, for each `missing` name close to one of `candidates`."""
    # Comparing names is slow, so bound the work that a request can cause.
    folded = {name[:64].strip().casefold(): name for name in islice(candidates, 500)}
    return "".join(
        f" Is {format_value(folded[close])} meant to be {format_value(name)}?"
        for name in islice(missing, 3)
        for close in difflib.get_close_matches(name[:64].strip().casefold(), folded, 1, 0.7)
    )


def check_type(name: str, value: object, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise InvalidInput(
            f"{name} must be a {expected_type.__name__}, but got {format_value(value)}."
        )
