"""Stores many short strings in one buffer, without a Python object for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from normserve.data.dtypes import Array

_WORD_BYTES = 8
# `_PREFIX_MASKS[n]` keeps the first `n` bytes of a big-endian word.
_PREFIX_MASKS = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)
# The number of strings to copy at a time, since their byte indices take eight times their size.
_CHUNK_SIZE = 2**14


@dataclass(frozen=True, eq=False, slots=True)
class StringArray:
    """String `i` is the UTF-8 in `data[starts[i]:ends[i]]`. All three arrays are contiguous."""

    data: Array
    starts: Array
    ends: Array

    @staticmethod
    def from_strings(texts: Sequence[str]) -> StringArray:
        """Encode `texts`. An unpaired surrogate raises `UnicodeEncodeError`."""
        joined = "".join(texts)
        encoded = joined.encode()
        encoded_texts = texts if joined.isascii() else map(str.encode, texts)
        if len(texts) == 1:  # The fast path for one record.
            return StringArray.from_offsets(
                np.frombuffer(encoded, np.uint8), np.array([0, len(encoded)])
            )
        lengths = np.fromiter(map(len, encoded_texts), np.int64, len(texts))
        return StringArray.from_lengths(np.frombuffer(encoded, np.uint8), lengths)

    @staticmethod
    def from_offsets(data: Array, offsets: Array) -> StringArray:
        """Return the strings between adjacent `offsets` in `data`, as in Arrow's format."""
        return StringArray(data, offsets[:-1], offsets[1:])

    @staticmethod
    def from_lengths(data: Array, lengths: Array) -> StringArray:
        """Return the consecutive strings of `lengths` bytes in `data`."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return StringArray.from_offsets(data, offsets)

    @staticmethod
    def concatenate(parts: Sequence[StringArray]) -> StringArray:
        packed = [part.compact() for part in parts]
        return StringArray.from_lengths(
            np.concatenate([part.data for part in packed]),
            np.concatenate([part.lengths for part in packed]),
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: slice | Array) -> StringArray:
        """Return the strings at `index`: a slice without a step, or an array of indices."""
        return StringArray(self.data, self.starts[index], self.ends[index])

    @property
    def lengths(self) -> Array:
        return np.asarray(self.ends - self.starts)

    @property
    def nbytes(self) -> int:
        return int(self.ends.sum() - self.starts.sum()) + 2 * self.starts.nbytes

    def tolist(self) -> list[str]:
        data = self.data.data
        spans = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [str(data[start:end], "utf-8", "replace") for start, end in spans]

    def compact(self) -> StringArray:
        """Return the strings stored consecutively in a buffer without unused bytes."""
        lengths = self.lengths
        if lengths.sum() == len(self.data) and np.array_equal(self.starts[1:], self.ends[:-1]):
            return self
        packed = StringArray.from_lengths(np.empty(lengths.sum(), np.uint8), lengths)
        for first in range(0, len(self), _CHUNK_SIZE):
            chunk = slice(first, first + _CHUNK_SIZE)
            starts = packed.starts[chunk]
            end = packed.ends[chunk][-1]
            byte_indices = np.repeat(self.starts[chunk] - starts, lengths[chunk])
            byte_indices += np.arange(starts[0], end)
            packed.data[starts[0] : end] = self.data.take(byte_indices)
        return packed

    def argsort(self) -> Array:
        """Return the indices that sort the strings bytewise. They must be unique, without NUL."""
        padded = np.concatenate([self.data, np.zeros(_WORD_BYTES, np.uint8)])
        words = as_strided(padded[:_WORD_BYTES].view(">u8"), (len(self.data) + 1,), (1,))
        order = np.arange(len(self))
        depth = 0
        # Each round sorts the strings that are still tied, by tie rank and their next bytes.
        tied = order.copy()
        ties = np.zeros(len(self), np.uint64)
        while len(tied) > 1:
            width = (64 - int(ties[-1]).bit_length()) // 8
            members = order[tied]
            starts = self.starts[members] + depth
            ends = self.ends[members]
            keys = words[np.minimum(starts, ends)] & _PREFIX_MASKS[(ends - starts).clip(0, width)]
            keys >>= np.uint64(64 - 8 * width)
            differing_bits = int(keys.min() ^ keys.max()).bit_length()
            if (
                common_prefix_bytes := width - (differing_bits + 7) // 8
            ):  # Skip a common prefix, such as "shop-".
                depth += common_prefix_bytes
                continue
            keys |= ties << np.uint64(8 * width)
            by_key = keys.argsort()
            order[tied] = members[by_key]
            keys = keys[by_key]
            is_first = np.concatenate([[True], keys[1:] != keys[:-1], [True]])
            is_tied = ~(is_first[:-1] & is_first[1:])
            tied = tied[is_tied]
            ties = is_first[:-1][is_tied].cumsum(dtype=np.uint64)
            depth += width
        return order
