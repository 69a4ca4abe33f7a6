"""Hash tables from groups to their row indices.

The compiled table stores a two-word fingerprint per group. For an integer, or a string of up to 15
bytes, that is the key itself. For a longer string it is a randomly seeded 127-bit hash, so the
probability of a collision among a million groups is below 1e-26.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.row_groups import GroupName, Groups, Keys, parse_key
from normserve.data.string_array import StringArray
from normserve.engine import compiler
from normserve.engine.kernels.group_constants import INTEGER_TAG

# Rows are looked up in chunks, so that their fingerprints stay in the CPU cache.
_CHUNK_ROWS = 2**14
_INTEGER_TAGS = np.array([INTEGER_TAG], np.uint64)
# A table that fits the cache has a lower load factor, since each collision is a mispredicted
# branch.
_CACHED_SLOTS = 2**17
_SEED = secrets.randbits(63)


class GroupIndex(ABC):
    """Assigns consecutive row indices to groups, in insertion order."""

    count = 0

    @staticmethod
    def create(expected_count: int = 0) -> GroupIndex:
        return (
            _CompiledIndex(expected_count) if compiler.get_group_lookup_kernel() else _DictIndex()
        )

    def add(self, groups: Groups, check_count: Callable[[int], object] = lambda _: None) -> Array:
        """Return the row index of each of `groups`, inserting the new ones.

        `check_count` is called with the group count after each chunk.
        """
        rows = np.empty(len(groups), np.int64)
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            self.count += self._look_up_rows(groups[chunk], rows[chunk], insert_missing=True)
            check_count(self.count)
        return rows

    def find(self, groups: Groups) -> tuple[Array, int]:
        """Return the row index of each of `groups`, or -1, and the number of missing groups."""
        rows = np.empty(len(groups), np.int64)
        if len(rows) <= _CHUNK_ROWS:
            return rows, self._look_up_rows(groups, rows, insert_missing=False)
        chunks = (slice(start, start + _CHUNK_ROWS) for start in range(0, len(rows), _CHUNK_ROWS))
        return rows, sum(
            self._look_up_rows(groups[chunk], rows[chunk], insert_missing=False) for chunk in chunks
        )

    @abstractmethod
    def _look_up_rows(self, groups: Groups, rows: Array, *, insert_missing: bool) -> int:
        """Write the row indices of `groups` to `rows`, and return the number of new groups."""


class _DictIndex(GroupIndex):
    """The reference implementation of `_CompiledIndex`."""

    def __init__(self) -> None:
        self._rows: dict[GroupName, int] = {}

    def _look_up_rows(self, groups: Groups, rows: Array, *, insert_missing: bool) -> int:
        row_by_name = self._rows
        if insert_missing:
            rows[:] = [row_by_name.setdefault(name, len(row_by_name)) for name in groups.tolist()]
            return len(row_by_name) - self.count
        rows[:] = [row_by_name.get(name, -1) for name in groups.tolist()]
        return int(np.count_nonzero(rows < 0))


class _CompiledIndex(GroupIndex):
    """An open-addressing hash table with a load factor of at most 0.5."""

    def __init__(self, expected_count: int) -> None:
        self._kernel = compiler.get_group_lookup_kernel()
        self._fingerprint_kernel = compiler.get_fingerprint_kernel()
        self._fingerprints = np.empty((0, 2), np.uint64)
        self._resize_table(expected_count)

    def _resize_table(self, count: int) -> None:
        lows, highs = np.ascontiguousarray(self._fingerprints[: self.count].T)
        capacity = 1 << count.bit_length()
        slot_count = max(2 * capacity, min(16 * capacity, _CACHED_SLOTS))
        self._slots = np.full(slot_count, -1, np.int32)
        self._fingerprints = np.empty((capacity, 2), np.uint64)
        self._run_kernel(lows, highs, 0, np.empty(self.count, np.int64))

    def _look_up_rows(self, groups: Groups, rows: Array, *, insert_missing: bool) -> int:
        if insert_missing and self.count + len(rows) > len(self._fingerprints):
            self._resize_table(2 * self.count + len(rows))
        if len(groups.columns) == 1:
            lows, highs = _compute_fingerprints(groups.columns[0], self._fingerprint_kernel)
        else:  # Concatenate the fingerprints of the columns, and hash them as one string.
            words = [
                word
                for column in groups.columns
                for word in _compute_fingerprints(column, self._fingerprint_kernel)
            ]
            joined = np.stack(np.broadcast_arrays(*words), axis=1).view(np.uint8)
            offsets = np.arange(len(rows) + 1) * joined.shape[1]
            lows, highs = _compute_fingerprints(
                StringArray.from_offsets(joined.ravel(), offsets), self._fingerprint_kernel
            )
        return self._run_kernel(lows, highs, self.count if insert_missing else -1, rows)

    def _run_kernel(self, lows: Array, highs: Array, count: int, rows: Array) -> int:
        assert self._kernel is not None
        missing_count: int = self._kernel(
            lows, highs, _SEED, self._slots, self._fingerprints, count, rows
        )
        return missing_count


def _compute_fingerprints(keys: Keys, kernel: compiler.Kernel | None) -> tuple[Array, Array]:
    """Return the low and the high words of `keys`. Integer keys share a single high word."""
    if not isinstance(keys, StringArray):
        return keys.view(np.uint64), _INTEGER_TAGS
    assert kernel is not None
    fingerprints = np.empty((2, len(keys.starts)), np.uint64)
    kernel(keys.data, keys.starts, keys.ends, _SEED, fingerprints)
    return fingerprints[0], fingerprints[1]


def parse_integer_keys(texts: StringArray) -> tuple[Array, Array]:
    """Return a mask of the `texts` that are integer literals, and their values."""
    if (kernel := compiler.get_fingerprint_kernel()) is not None:
        lows, highs = _compute_fingerprints(texts, kernel)
        return highs == INTEGER_TAG, lows[highs == INTEGER_TAG].view(np.int64)
    keys = list(map(parse_key, texts.tolist()))
    is_integer = np.array([isinstance(key, int) for key in keys], bool)
    return is_integer, np.array([key for key in keys if isinstance(key, int)], np.int64)
