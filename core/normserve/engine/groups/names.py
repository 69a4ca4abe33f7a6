"""The sorted, distinct groups of a fit, and the parsing of keys such as "7.0" as integers."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.row_groups import NULL_KEY, GroupName, Groups, Keys
from normserve.data.string_array import StringArray
from normserve.engine.groups.index import GroupIndex, parse_integer_keys
from normserve.errors import InvalidGroup
from normserve.utils.messages import format_value, join_truncated
from normserve.utils.pickling import Reduction

_POINT, _ZERO = b".0"


def strip_zero_fractions(keys: Keys) -> Keys:
    """Return `keys` with "7.0" or "7.00" shortened to "7". Without such texts, return `keys`."""
    if not isinstance(keys, StringArray):
        return keys
    # Each iteration removes one trailing zero from the texts that still have one.
    ends, candidates = keys.ends.copy(), np.flatnonzero(keys.lengths > 2)
    has_point = np.zeros(len(keys), bool)
    while (candidates := candidates[keys.data[ends[candidates] - 1] == _ZERO]).size:
        ends[candidates] -= 1
        has_point[candidates] = keys.data[ends[candidates] - 1] == _POINT
        candidates = candidates[ends[candidates] - keys.starts[candidates] > 2]
    indices = np.flatnonzero(has_point)
    if indices.size:
        is_number, _ = parse_integer_keys(
            StringArray(keys.data, keys.starts[indices], ends[indices] - 1)
        )
        indices = indices[is_number]
    if not indices.size:
        return keys
    stripped_ends = keys.ends.copy()
    stripped_ends[indices] = ends[indices] - 1
    return StringArray(keys.data, keys.starts, stripped_ends)


MAX_NAME_BYTES = 1024
_ITERATION_CHUNK_SIZE = 2**12


class GroupNames(Sequence[GroupName]):
    """A read-only list of groups: integers in ascending order, then strings in byte order.

    >>> names, rows = GroupNames.from_groups(Groups.from_values(["b", "10", 9, "007", 10.0]))
    >>> list(names), rows.tolist()
    ([9, 10, '007', 'b'], [3, 1, 0, 2, 1])
    """

    def __init__(self, groups: Groups) -> None:
        self.groups = groups

    @staticmethod
    def from_groups(
        groups: Groups, check_count: Callable[[int], object] = lambda _: None
    ) -> tuple[GroupNames, Array]:
        """Return the distinct `groups`, and each row's index among them. See `GroupIndex.add`."""
        index = GroupIndex.create()
        rows = index.add(groups, check_count)
        first_rows = np.empty(index.count, np.int64)
        # Assign in reverse, so that each group keeps its first row and names are read sequentially.
        first_rows[rows[::-1]] = np.arange(len(rows))[::-1]
        distinct = groups[first_rows]
        distinct.check_no_fractions()
        if len(distinct.columns) == 1:
            keys, order = _sort_keys(distinct.columns[0], first_rows)
            columns: tuple[Keys, ...] = (keys,)
        else:
            for column in distinct.columns:
                _reject_null_keys(column, first_rows)
            factorized_columns = [
                GroupNames.from_groups(Groups((column,))) for column in distinct.columns
            ]
            order = np.lexsort([ranks for _, ranks in factorized_columns[::-1]])
            columns = tuple(
                names.groups.columns[0][ranks[order]] for names, ranks in factorized_columns
            )
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order))
        return GroupNames(Groups(columns)), ranks.take(rows, out=rows, mode="clip")

    @cached_property
    def hash_index(self) -> GroupIndex:
        index = GroupIndex.create(len(self))
        index.add(self.groups)
        return index

    @cached_property
    def packed_columns(self) -> tuple[Keys, ...]:
        """The key columns in their stored representation."""
        return tuple(
            column.compact() if isinstance(column, StringArray) else column
            for column in self.groups.columns
        )

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the key columns, as specified in docs/format.md."""
        digest = hashlib.sha256()
        for column in self.packed_columns:
            numbers = column.lengths if isinstance(column, StringArray) else column
            digest.update(b"N" if numbers is column else b"T")
            digest.update(np.ascontiguousarray(numbers, "<i8").data)
            digest.update(column.data.data if isinstance(column, StringArray) else b"")
        return digest.hexdigest()

    @property
    def column_count(self) -> int:
        """The number of key columns."""
        return len(self.groups.columns)

    @property
    def is_integer(self) -> bool:
        return not any(isinstance(column, StringArray) for column in self.groups.columns)

    def tolist(self) -> list[Any]:
        """Return the names as JSON-compatible values."""
        return self.get_names(slice(None))

    def get_names(self, rows: Array | slice) -> list[Any]:
        """Return the names at the indices `rows`, as JSON-compatible values."""
        names: list[Any] = self.groups[rows].tolist()
        return names if self.column_count == 1 else list(map(list, names))

    def find_rows(self, groups: Groups) -> tuple[Array, int]:
        """Return the row index of each of `groups`, or -1, and the number of missing groups.

        A query or a CSV file may format the integer 7 as "7.0". That string matches the group 7,
        unless the fit had such strings as names in that column.
        """
        rows, missing_count = self.hash_index.find(groups)
        if not missing_count:
            return rows, 0
        missing = np.flatnonzero(rows < 0)
        columns = tuple(
            keys if has_zero_fractions else strip_zero_fractions(keys)
            for keys, has_zero_fractions in zip(
                groups[missing].columns, self._has_zero_fractions, strict=True
            )
        )
        rows[missing], missing_count = self.hash_index.find(Groups(columns))
        return rows, missing_count

    @cached_property
    def _has_zero_fractions(self) -> list[bool]:
        """Per column, whether any name is a string such as "7.0"."""
        return [strip_zero_fractions(keys) is not keys for keys in self.groups.columns]

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """Return the row index of the group `value`, whatever its type."""
        [row], _ = self.find_rows(
            Groups.from_name(value, self.column_count).align_columns(None, self.column_count)
        )
        if row not in range(len(self))[start:stop]:
            raise InvalidGroup(
                f"There is no group {format_value(value)} among the {len(self)} fitted groups."
            )
        return int(row)

    def __contains__(self, value: object) -> bool:
        try:
            return self.index(value) >= 0
        except InvalidGroup:
            return False

    def __len__(self) -> int:
        return len(self.groups)

    @overload
    def __getitem__(self, index: int) -> GroupName: ...
    @overload
    def __getitem__(self, index: slice) -> list[GroupName]: ...
    def __getitem__(self, index: int | slice) -> GroupName | list[GroupName]:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self.groups[rows : rows + 1].tolist()[0]
        return self.groups[np.arange(rows.start, rows.stop, rows.step)].tolist()

    def __iter__(self) -> Iterator[GroupName]:
        for start in range(0, len(self), _ITERATION_CHUNK_SIZE):
            yield from self[start : start + _ITERATION_CHUNK_SIZE]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, GroupNames):
            return self.digest == other.digest
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> Reduction:
        # The hash index depends on this process's seed.
        return GroupNames, (Groups(self.packed_columns),)

    def __repr__(self) -> str:
        return f"[{join_truncated(map(format_value, self[:10]), len(self))}]"


def check_group_names(keys: Keys) -> None:
    """Raise `InvalidGroup` if any of `keys` is an invalid name. String keys must be packed."""
    if not isinstance(keys, StringArray) or not len(keys):
        return
    if (longest := keys.lengths.max()) > MAX_NAME_BYTES:
        raise InvalidGroup(
            f"A group name may have at most {MAX_NAME_BYTES} bytes, but one has {longest}."
        )
    if not keys.data.all():
        raise InvalidGroup("A group name must not contain the character NUL.")
    try:
        str(keys.data.data, "utf-8")
    except UnicodeDecodeError:
        raise InvalidGroup("A group name must be valid UTF-8.") from None


def _reject_null_keys(keys: Keys, rows: Array) -> None:
    is_null = keys.starts == keys.ends if isinstance(keys, StringArray) else keys == NULL_KEY
    if is_null.any():
        raise InvalidGroup(
            f"The group at index {rows[is_null][0]} is null or empty. Give every row a group, or "
            "drop such rows."
        )


def _sort_keys(keys: Keys, rows: Array) -> tuple[Keys, Array]:
    """Return the distinct `keys` sorted, and their original indices. `rows` is used in errors."""
    _reject_null_keys(keys, rows)
    if isinstance(keys, StringArray):
        is_number, numbers = parse_integer_keys(keys)
        if not is_number.all():
            return _sort_text_keys(keys, is_number, numbers)
        keys = numbers
    order = keys.argsort()
    return keys[order], order


def _sort_text_keys(
    keys: StringArray, is_number: Array, numbers: Array
) -> tuple[StringArray, Array]:
    keys = keys.compact()
    check_group_names(keys)
    number_indices, text_indices = np.flatnonzero(is_number), np.flatnonzero(~is_number)
    order = np.concatenate(
        [number_indices[numbers.argsort()], text_indices[keys[text_indices].argsort()]]
    )
    return keys[order], order
