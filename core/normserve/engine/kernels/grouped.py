"""Kernels for group lookup, per-group moments and per-group affine steps."""

from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.engine.kernels.group_constants import INTEGER_TAG, LANE_COUNT, LONG_TEXT_TAG
from normserve.engine.kernels.group_vectors import accumulate_lanes, scale_lanes
from normserve.engine.kernels.pointers import (
    get_pointer,
    jit_inline,
    load_unaligned,
    load_word,
    offset_pointer,
    prefetch,
    select,
)

# The prefetch distance in rows, so that the cache misses in a large table overlap.
_PREFETCH_ROWS = 16
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_ONE, _EIGHT, _HALF_WORD_BITS, _TAG_SHIFT = np.uint64(1), np.uint64(8), np.uint64(32), np.uint64(56)
_INTEGER_TAG, _LONG_TEXT_TAG = np.uint64(INTEGER_TAG), np.uint64(LONG_TEXT_TAG)
_MINUS, _ZERO = b"-0"
_MAX_INT64 = np.uint64(2**63 - 1)


def compute_fingerprints(
    data: Array, starts: Array, ends: Array, seed: Any, fingerprints: Array
) -> None:
    """Write a two-word fingerprint of each string to `fingerprints`; see `engine.groups.index`."""
    source = get_pointer(data)
    first = get_pointer(starts)
    last = get_pointer(ends)
    count = len(starts)
    lows = get_pointer(fingerprints)
    highs = offset_pointer(lows, fingerprints.shape[1])
    for i in range(count):
        text = offset_pointer(source, first[i])
        length = last[i] - first[i]
        readable_bytes = len(data) - first[i]
        is_number, low = _parse_integer(text, length)
        if is_number:
            high = _INTEGER_TAG
        elif length < 16:
            low = _load_partial_word(text, length, readable_bytes)
            high = (
                _load_partial_word(offset_pointer(text, 8), length - 8, readable_bytes - 8)
                | np.uint64(length) << _TAG_SHIFT
            )
        else:
            low, high = seed, _mix_bits(seed + np.uint64(length))
            for start in range(0, length, 8):
                word = _load_partial_word(
                    offset_pointer(text, start), length - start, readable_bytes - start
                )
                low, high = _mix_bits(low ^ word), _mix_bits(high + word) ^ low
            high |= _LONG_TEXT_TAG
        lows[i], highs[i] = low, high


@jit_inline
def _load_partial_word(text: Any, length: int, readable_bytes: int) -> Any:
    """Return up to 8 bytes of `text` as a word, reading at most `readable_bytes`."""
    if readable_bytes >= 8:
        byte_mask = (_ONE << np.uint64(8 * min(max(length, 0), 7))) - _ONE
        return load_word(text) & select(length >= 8, ~np.uint64(0), byte_mask)
    word = np.uint64(0)
    for byte_index in range(length):
        word |= np.uint64(text[byte_index]) << np.uint64(8 * byte_index)
    return word


@jit_inline
def _parse_integer(text: Any, length: int) -> Any:
    """Return whether `text` is an integer as defined by `row_groups.parse_key`, and its bits."""
    first = int(length > 0 and text[0] == _MINUS)
    end, value = first, np.uint64(0)
    while end < min(length, first + 19) and _ZERO <= text[end] <= _ZERO + 9:
        value = value * np.uint64(10) + np.uint64(text[end] - _ZERO)
        end += 1
    if end == first or end < length or (text[first] == _ZERO and end > 1) or value > _MAX_INT64:
        return False, value
    return True, select(first == 1, np.uint64(0) - value, value)


@jit_inline
def _mix_bits(word: Any) -> Any:
    word = (word ^ word >> _HALF_WORD_BITS) * _FIRST_MULTIPLIER
    word = (word ^ word >> np.uint64(29)) * _SECOND_MULTIPLIER
    return word ^ word >> _HALF_WORD_BITS


def look_up_rows(
    lows: Array, highs: Array, seed: Any, slots: Array, fingerprints: Array, count: int, rows: Array
) -> int:
    """Look up each key of `lows` and `highs` among the first `count` `fingerprints`, or insert it.

    The row indices are written to `rows`. `highs` may have one word for all keys. If `count` is -1,
    nothing is inserted, and a missing key gets the row -1. Return the number of missing keys.
    """
    low, high, row_pointer = get_pointer(lows), get_pointer(highs), get_pointer(rows)
    slot_rows, pairs = get_pointer(slots), get_pointer(fingerprints)
    step, slot_mask, missing_count = np.intp(len(highs) > 1), len(slots) - 1, 0
    for i in range(len(rows)):
        row_pointer[i] = (
            np.intp(_mix_bits(low[i] ^ _mix_bits(high[i * step] + seed)) >> _ONE) & slot_mask
        )
    for i in range(len(rows)):
        if i + 2 * _PREFETCH_ROWS < len(rows):
            prefetch(offset_pointer(slot_rows, row_pointer[i + 2 * _PREFETCH_ROWS]))
            for probe in range(2):  # A quarter of the keys are not in their first slot.
                prefetch(
                    offset_pointer(
                        pairs,
                        2
                        * np.intp(slot_rows[(row_pointer[i + _PREFETCH_ROWS] + probe) & slot_mask]),
                    )
                )
        slot, first, second = row_pointer[i], low[i], high[i * step]
        row: Any = np.intp(slot_rows[slot])
        while row >= 0 and (pairs[2 * row] != first or pairs[2 * row + 1] != second):
            slot = (slot + 1) & slot_mask
            row = np.intp(slot_rows[slot])
        if row < 0:
            if count >= 0:
                row = count + missing_count
                slot_rows[slot], pairs[2 * row], pairs[2 * row + 1] = row, first, second
            missing_count += 1
        row_pointer[i] = row
    return missing_count


def accumulate_group_moments(values: Array, rows: Array, state: Array) -> None:
    """Add `values`, of shape (rows, samples, features), to the `state` of each row's group.

    Per group and feature, `state` has the count, the first value, the mean's offset from that
    value, Welford's sum of squares, the minimum and the maximum.
    """
    _, sample_count, feature_count = values.shape
    x = get_pointer(values)
    row_pointer = get_pointer(rows)
    state_start = get_pointer(state)
    state_stride = state.shape[1]
    state_stride = state_stride * feature_count
    vectorized_count = feature_count - feature_count % LANE_COUNT
    for i in range(len(rows)):
        prefetched_state = offset_pointer(
            state_start, row_pointer[min(i + _PREFETCH_ROWS, len(rows) - 1)] * feature_count
        )
        for statistic_index in range(6):
            _prefetch_ends(
                offset_pointer(prefetched_state, statistic_index * state_stride), feature_count
            )
        for sample in range(sample_count):
            sample_values = offset_pointer(x, (i * sample_count + sample) * feature_count)
            group_state = offset_pointer(state_start, row_pointer[i] * feature_count)
            for feature in range(0, vectorized_count, LANE_COUNT):
                accumulate_lanes(
                    offset_pointer(group_state, feature),
                    state_stride,
                    offset_pointer(sample_values, feature),
                )
            for feature in range(vectorized_count, feature_count):
                if sample_values[feature] == sample_values[feature]:
                    _accumulate_value(
                        offset_pointer(group_state, feature), state_stride, sample_values[feature]
                    )


@jit_inline
def _prefetch_ends(row: Any, length: int) -> None:
    """Prefetch both ends of `row`, since even a short one may span two cache lines."""
    prefetch(row)
    prefetch(offset_pointer(row, length - 1))


@jit_inline
def _accumulate_value(group_state: Any, state_stride: int, value: float) -> None:
    count, mean = group_state[0] + 1, group_state[2 * state_stride]
    is_first = count == 1
    pivot = select(is_first, value, group_state[state_stride])
    low, high = group_state[4 * state_stride], group_state[5 * state_stride]
    delta = value - pivot - mean
    mean += delta / count
    group_state[0], group_state[state_stride], group_state[2 * state_stride] = count, pivot, mean
    group_state[3 * state_stride] += delta * (value - pivot - mean)
    group_state[4 * state_stride] = select(is_first | (value < low), value, low)
    group_state[5 * state_stride] = select(is_first | (value > high), value, high)


def run_group_affine(
    source: Array,
    target: Array,
    rows: Array,
    index_table: Array,
    steps: Array,
    centers: Array,
    scales: Array,
    gains: Array,
    shifts: Array,
) -> None:
    """Run the affine step in float64, on each row with the parameters of its group.

    The rows of `index_table` are the feature indices, the source offsets and the target offsets.
    `steps` has the group strides of the four parameter arrays (0 if all groups share one), the row
    strides of `source` and `target`, and the number of elements that fill complete vectors.
    """
    row_pointer, features, width = get_pointer(rows), get_pointer(index_table), index_table.shape[1]
    source_offsets = offset_pointer(features, width)
    target_offsets = offset_pointer(features, 2 * width)
    a, b, c, d = get_pointer(centers), get_pointer(scales), get_pointer(gains), get_pointer(shifts)
    a_step, b_step, c_step, d_step = steps[0], steps[1], steps[2], steps[3]
    source_step, target_step, vectorized_count = steps[4], steps[5], steps[6]
    for i in range(len(rows)):
        x = offset_pointer(get_pointer(source), i * source_step)
        y = offset_pointer(get_pointer(target), i * target_step)
        row, prefetched_row = row_pointer[i], row_pointer[min(i + _PREFETCH_ROWS, len(rows) - 1)]
        _prefetch_ends(offset_pointer(a, prefetched_row * a_step), a_step)
        _prefetch_ends(offset_pointer(b, prefetched_row * b_step), b_step)
        _prefetch_ends(offset_pointer(c, prefetched_row * c_step), c_step)
        _prefetch_ends(offset_pointer(d, prefetched_row * d_step), d_step)
        center, spread = offset_pointer(a, row * a_step), offset_pointer(b, row * b_step)
        gain, shift = offset_pointer(c, row * c_step), offset_pointer(d, row * d_step)
        for index in range(0, vectorized_count, LANE_COUNT):
            feature = features[index]
            lane_parameters = (
                offset_pointer(center, feature),
                offset_pointer(spread, feature),
                offset_pointer(gain, feature),
                offset_pointer(shift, feature),
            )
            scale_lanes(
                x,
                offset_pointer(source_offsets, index),
                y,
                offset_pointer(target_offsets, index),
                lane_parameters,
            )
        for index in range(vectorized_count, width):
            feature = features[index]
            if feature >= 0:
                y[target_offsets[index]] = (
                    load_unaligned(x, source_offsets[index]) - center[feature]
                ) / spread[feature] * gain[feature] + shift[feature]
