"""Parses the column names in a spec or a call."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from normserve.errors import InvalidTensor
from normserve.utils.messages import (
    format_value,
    format_values,
)

# Building a set of a million names would hold the GIL for a tenth of a second.
_MAX_SET_SIZE = 2**16


def parse_columns(value: Any) -> tuple[str, ...]:
    """Return the names in `value` as a tuple. Raise `InvalidTensor` for duplicates."""
    names = value.tolist() if hasattr(value, "tolist") else value
    types = set(map(type, names)) if isinstance(names, list | tuple) else {object}
    if not all(issubclass(name_type, str) for name_type in types):
        raise InvalidTensor(f"columns must be a list of names, but got {format_value(value)}.")
    if _has_duplicates(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise InvalidTensor(
            f"Column names must differ, but these repeat: {format_values(repeated)}."
        )
    try:
        "".join(names).encode()
    except UnicodeEncodeError as error:
        raise InvalidTensor(
            "A column name has an unpaired surrogate, so it is not valid Unicode."
        ) from error
    return tuple(names if types == {str} else map(str, names))


def _has_duplicates(names: Sequence[str]) -> bool:
    if len(names) > _MAX_SET_SIZE:
        hashes = np.fromiter((hash(name) for name in names), np.int64, len(names))
        if np.diff(np.sort(hashes)).all():
            return False
    return len(set(names)) != len(names)


type Columns = tuple[str, ...]
