"""The KLL quantile sketch of one feature, in the byte format of Apache DataSketches.

The algorithm is that of Karnin, Lang and Liberty, "Optimal Quantile Approximation in Streams"
(2016). Level `h` holds items that each stand for `2**h` values. Compacting a level moves every
second item one level up, starting with the first or the second at random, which is unbiased.
"""

import hashlib
import math
import struct
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.errors import DecodeError

# At 99% confidence, this keeps the rank error of any one quantile within 0.15%.
SKETCH_K = 2000
# The number of items that a sketch retains.
_SAMPLE_SIZE = 6000
# A sketch discards most outliers, but a few of them can dominate a likelihood.
TAIL_SIZE = 500

_MIN_CAPACITY, _FAMILY = 8, 15
# The weights of more levels would not be exact in float64.
_MAX_LEVEL_COUNT = 53
_EMPTY_FLAG, _SORTED_FLAG, _SINGLE_VALUE_FLAG = 1, 2, 4
# The header's length in words, the version, the family, the flags, k and the minimum capacity.
_HEADER = struct.Struct("<BBBBHBx")
# The number of values, the least k of all merged sketches, and the number of levels.
_COUNTS = struct.Struct("<QHBx")
_NO_ITEMS = np.empty(0)


class Sketch(NamedTuple):
    """An immutable summary of finite values, from which their quantiles are estimated."""

    value_count: int
    minimum: float
    maximum: float
    # The sorted items of each level, the lightest first.
    levels: Sequence[Floats]

    @staticmethod
    def from_sorted(values: Floats) -> Sketch:
        """Return the exact sketch of sorted `values`. Merging it bounds its size."""
        if not len(values):
            return EMPTY_SKETCH
        return Sketch(len(values), float(values[0]), float(values[-1]), [values])

    @staticmethod
    def from_bytes(content: bytes) -> Sketch:
        """Read a serialized sketch. Raise `DecodeError` if its structure is inconsistent."""
        try:
            return _parse_sketch(content)
        except (struct.error, ValueError) as error:
            raise DecodeError(f"A quantile sketch is damaged: {error}.") from error

    def to_bytes(self) -> bytes:
        """Serialize a sketch that is within its capacity, as the result of `merge` is."""
        if self.value_count == 0:
            return _HEADER.pack(2, 1, _FAMILY, _EMPTY_FLAG, SKETCH_K, _MIN_CAPACITY)
        if self.value_count == 1:
            header = _HEADER.pack(2, 2, _FAMILY, _SINGLE_VALUE_FLAG, SKETCH_K, _MIN_CAPACITY)
            return header + struct.pack("<d", self.minimum)
        level_count, sizes = len(self.levels), [len(level) for level in self.levels]
        # The levels fill the end of a buffer whose length is the total capacity.
        starts = accumulate(sizes[:-1], initial=sum(_get_capacities(level_count)) - sum(sizes))
        parts = (
            _HEADER.pack(5, 1, _FAMILY, _SORTED_FLAG, SKETCH_K, _MIN_CAPACITY),
            _COUNTS.pack(self.value_count, SKETCH_K, level_count),
            struct.pack(f"<{level_count}I2d", *starts, self.minimum, self.maximum),
            np.concatenate(self.levels, dtype="<f8").data,
        )
        return b"".join(parts)

    def merge(self, other: Sketch) -> Sketch:
        """Return the sketch of the values of both. Equal arguments give equal results."""
        value_count = self.value_count + other.value_count
        pairs = zip_longest(self.levels, other.levels, fillvalue=_NO_ITEMS)
        levels = [_merge_sorted(first, second) for first, second in pairs]
        while (height := _find_level_to_compact(levels)) is not None:
            _compact_level(levels, height, value_count)
        minimum, maximum = min(self.minimum, other.minimum), max(self.maximum, other.maximum)
        return Sketch(value_count, minimum, maximum, levels)

    def estimate_quantiles(self, ranks: Floats) -> Floats:
        """Return for each of `ranks` the first item whose cumulative weight reaches that rank."""
        if self.value_count == 0:
            return np.full(len(ranks), np.nan)
        items = np.concatenate(self.levels)
        weights = np.repeat(2.0 ** np.arange(len(self.levels)), list(map(len, self.levels)))
        order = items.argsort(kind="stable")
        indices = weights[order].cumsum().searchsorted(np.ceil(ranks * self.value_count))
        quantiles: Floats = items[order[indices.clip(max=len(items) - 1)]]
        # Compaction may have dropped the extremes from the items.
        quantiles[ranks == 0] = self.minimum
        quantiles[ranks == 1] = self.maximum
        quantiles += 0.0  # A sort leaves -0.0 and 0.0 in any order, so both give 0.0.
        return quantiles

    def draw_weighted_sample(self, tails: Array) -> tuple[Floats, Floats]:
        """Return sorted values that stand for the sketch and its exact `tails`, with weights."""
        count = self.value_count
        low = tails[0, : min(TAIL_SIZE, count)]
        high = -tails[1, : max(0, min(TAIL_SIZE, count - TAIL_SIZE))][::-1]
        middle_count = count - len(low) - len(high)
        size = min(middle_count, _SAMPLE_SIZE)
        ranks = (TAIL_SIZE + (np.arange(size) + 0.5) * middle_count / max(size, 1)) / count
        middle = self.estimate_quantiles(ranks).clip(low[-1], high[0]) if size else ranks
        weights = np.repeat([1, middle_count / max(size, 1), 1], [len(low), size, len(high)])
        return np.concatenate([low, middle, high]), weights


EMPTY_SKETCH = Sketch(0, math.inf, -math.inf, (_NO_ITEMS,))


def merge_serialized(first: bytes, second: bytes) -> bytes:
    return Sketch.from_bytes(first).merge(Sketch.from_bytes(second)).to_bytes()


def count_checked_values(content: bytes) -> int:
    """Validate the items of the stored sketch `content`, and return its value count."""
    sketch = Sketch.from_bytes(content)
    for level in filter(len, sketch.levels):
        is_sorted = np.all(level[:-1] <= level[1:])
        is_bounded = (
            -math.inf < sketch.minimum <= level[0] <= level[-1] <= sketch.maximum < math.inf
        )
        if not (is_sorted and is_bounded):
            raise DecodeError(
                "A quantile sketch is damaged: its items are not sorted between finite extremes."
            )
    return sketch.value_count


@cache
def _get_capacities(level_count: int) -> tuple[int, ...]:
    """Return the capacity of each level. It shrinks by 2/3 a level, from k at the top."""
    depths = reversed(range(level_count))
    return tuple(max(_MIN_CAPACITY, (2 * SKETCH_K * 2**d // 3**d + 1) // 2) for d in depths)


def _merge_sorted(first: Floats, second: Floats) -> Floats:
    if not len(first) or not len(second):
        return first if len(first) else second
    items = np.concatenate([first, second])
    items.sort(kind="stable")  # It merges the two runs in linear time.
    return items


def _find_level_to_compact(levels: list[Floats]) -> int | None:
    """Return the height of the lowest full level, or None if `levels` are within capacity."""
    sizes, capacities = list(map(len, levels)), _get_capacities(len(levels))
    if sum(sizes) <= sum(capacities):
        return None
    return next(height for height, size in enumerate(sizes) if size >= capacities[height])


def _compact_level(levels: list[Floats], height: int, value_count: int) -> None:
    """Move half of the items at `height` one level up, in place. One stays if they are odd."""
    items = levels[height]
    odd_count = len(items) % 2
    # The random bit is a hash of the state, so a fit is repeatable and a sketch needs no seed.
    # Where values are tied, the median alone would give all parts of a fit the same bit.
    key_items = items[[0, len(items) // 2, -1]] + 0.0  # -0.0 hashes as 0.0.
    state = struct.pack("<5d", value_count, height, *key_items.tolist())
    offset = hashlib.blake2b(state, digest_size=1).digest()[0] % 2
    if height + 1 == len(levels):
        levels.append(_NO_ITEMS)
    levels[height] = items[:odd_count]
    levels[height + 1] = _merge_sorted(levels[height + 1], items[odd_count + offset :: 2])


def _parse_sketch(content: bytes) -> Sketch:
    word_count, _, family, flags, k, min_capacity = _HEADER.unpack_from(content)
    if (family, k, min_capacity) != (_FAMILY, SKETCH_K, _MIN_CAPACITY):
        raise ValueError(f"expected a KLL sketch with k={SKETCH_K}, got family {family} and k={k}")
    size_flags = flags & (_EMPTY_FLAG | _SINGLE_VALUE_FLAG)
    if (word_count, size_flags) == (5, 0):
        return _parse_levels(content, is_sorted=bool(flags & _SORTED_FLAG))
    values = np.frombuffer(content, "<f8", offset=_HEADER.size)
    if (word_count, size_flags, len(values)) not in (
        (2, _EMPTY_FLAG, 0),
        (2, _SINGLE_VALUE_FLAG, 1),
    ):
        raise ValueError(f"the flags {flags} do not match its {len(content)} bytes")
    return Sketch.from_sorted(values)


def _parse_levels(content: bytes, *, is_sorted: bool) -> Sketch:
    """Read a sketch of several values. `is_sorted` is about level 0, as the others always are."""
    value_count, _, level_count = _COUNTS.unpack_from(content, _HEADER.size)
    if not 1 <= level_count <= _MAX_LEVEL_COUNT:
        raise ValueError(f"it has {level_count} levels")
    table, table_offset = struct.Struct(f"<{level_count}I2d"), _HEADER.size + _COUNTS.size
    *starts, minimum, maximum = table.unpack_from(content, table_offset)
    # The copy aligns the items.
    items = np.frombuffer(content, "<f8", offset=table_offset + table.size).copy()
    bounds = [start - starts[0] for start in (*starts, sum(_get_capacities(level_count)))]
    if bounds != sorted(bounds) or bounds[-1] != len(items):
        raise ValueError(f"its table of levels does not match its {len(items)} items")
    levels = [items[start:end] for start, end in pairwise(bounds)]
    total_weight = sum(len(level) << height for height, level in enumerate(levels))
    if total_weight != value_count or value_count == 0:
        raise ValueError(f"its items weigh {total_weight}, but its count is {value_count}")
    if not is_sorted:
        levels[0].sort()
    return Sketch(value_count, minimum, maximum, levels)
