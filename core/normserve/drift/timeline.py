"""Live inputs as a few time segments, so that healthy traffic cannot mask a later fault."""

import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from normserve.data.dtypes import Floats
from normserve.drift.aggregates import InputAggregate, align_to_baseline
from normserve.drift.baseline import Baseline
from normserve.drift.change_points import (
    RunStatistics,
    compute_change_score,
    find_change_points,
    is_change,
)
from normserve.errors import InvalidInput
from normserve.spec.columns import Columns
from normserve.stats.sampling import Sample

_MAGIC = b"NST1"
_FEATURE_COUNT = struct.Struct("<I")
_TIMES = struct.Struct("<2d")
# A segment with fewer rows may belong to a change that is not yet detectable.
_MIN_STABLE_ROWS = 100


class TimeSegment(NamedTuple):
    """An aggregate of similar rows, with the Unix times of the first and the last."""

    start_time: float
    end_time: float
    aggregate: InputAggregate

    @staticmethod
    def merge_all(parts: Sequence[TimeSegment]) -> TimeSegment:
        start_time, end_time, aggregate = zip(*parts, strict=True)
        return TimeSegment(min(start_time), max(end_time), InputAggregate.merge_all(aggregate))


@dataclass(frozen=True, eq=False)
class Timeline:
    """One or more segments in time order, split at the strongest change points."""

    segments: tuple[TimeSegment, ...]

    @staticmethod
    def from_sample(
        sample: Sample, columns: Columns | None, baseline: Baseline, evidence: float, times: Floats
    ) -> Timeline:
        """Aggregate `sample`, whose rows are in arrival order. `times` has one entry per row."""
        values, valid_mask = align_to_baseline(sample, columns, baseline)
        change_points = find_change_points(
            values, valid_mask, _get_max_segments(baseline.feature_count) - 1
        )
        segments = []
        for start, stop in pairwise([0, *change_points, len(values)]):
            segment_evidence = evidence * (stop - start) / len(values)
            segment_times = times[start:stop]
            aggregate = InputAggregate.from_values(
                values[start:stop], valid_mask[start:stop], baseline, segment_evidence
            )
            segments.append(
                TimeSegment(float(segment_times.min()), float(segment_times.max()), aggregate)
            )
        return Timeline(tuple(segments))

    @staticmethod
    def from_aggregate(time: float, aggregate: InputAggregate) -> Timeline:
        return Timeline((TimeSegment(time, time, aggregate),))

    @staticmethod
    def merge_all(parts: Iterable[Timeline], max_segments: int | None = None) -> Timeline:
        """Concatenate `parts`, and merge the most similar adjacent segments to `max_segments`.

        `parts` is consumed lazily, so the timelines need not all be in memory.
        """
        segments: list[TimeSegment] = []
        scores: dict[tuple[TimeSegment, TimeSegment], float] = {}
        for part in parts:
            segments = sorted([*segments, *part.segments], key=lambda segment: segment[:2])
            limit = max_segments or _get_max_segments(len(segments[0].aggregate.counts))
            while len(segments) > 1:
                pairs = list(pairwise(segments))
                scores = {pair: scores.get(pair) or _compute_merge_cost(*pair) for pair in pairs}
                cost, index = min((scores[pair], index) for index, pair in enumerate(pairs))
                if cost > 0 and len(segments) <= limit:
                    break
                segments[index : index + 2] = [TimeSegment.merge_all(segments[index : index + 2])]
        return Timeline(tuple(segments))

    @cached_property
    def total(self) -> InputAggregate:
        return TimeSegment.merge_all(self.segments).aggregate

    @property
    def nbytes(self) -> int:
        return sum(segment.aggregate.nbytes for segment in self.segments)

    def shift_times(self, seconds: float) -> Timeline:
        """Return a copy with `seconds` added to all times."""
        shifted = (
            TimeSegment(start + seconds, end + seconds, aggregate)
            for start, end, aggregate in self.segments
        )
        return Timeline(tuple(shifted))

    def dumps(self) -> bytes:
        """Encode the magic bytes, the feature count, and the zlib-compressed segments."""
        parts = (
            _TIMES.pack(*segment[:2]) + segment.aggregate.to_bytes() for segment in self.segments
        )
        header = _FEATURE_COUNT.pack(len(self.segments[0].aggregate.counts))
        return _MAGIC + header + zlib.compress(b"".join(parts), zlib.Z_BEST_SPEED)

    @staticmethod
    def loads(content: bytes) -> Timeline:
        """Decode trusted `content` from the store, without validation."""
        [feature_count] = _FEATURE_COUNT.unpack_from(content, len(_MAGIC))
        return _unpack_timeline(
            zlib.decompress(content[len(_MAGIC) + _FEATURE_COUNT.size :]), feature_count
        )

    @staticmethod
    def parse(content: bytes, feature_count: int) -> Timeline:
        """Decode untrusted `content`. Raise `InvalidInput` unless valid for `feature_count`."""
        header = _MAGIC + _FEATURE_COUNT.pack(feature_count)
        if content[: len(header)] != header:
            raise InvalidInput(
                f"The header does not match drift aggregates of {feature_count} features."
            )
        segment_bytes = _get_segment_bytes(feature_count)
        max_segments = _get_max_segments(feature_count)
        decompressor = zlib.decompressobj()
        try:
            packed = decompressor.decompress(
                content[len(header) :], max_segments * segment_bytes + 1
            )
        except zlib.error as error:
            raise InvalidInput(f"Cannot decompress the drift aggregates: {error}.") from error
        if (
            not (packed and decompressor.eof)
            or decompressor.unused_data
            or len(packed) % segment_bytes
        ):
            raise InvalidInput(
                f"Drift aggregates must have 1 to {max_segments} complete time segments."
            )
        timeline = _unpack_timeline(packed, feature_count)
        for start_time, end_time, aggregate in timeline.segments:
            if not (math.isfinite(start_time) and start_time <= end_time < math.inf):
                raise InvalidInput(
                    "A time segment must have finite, ordered times, but starts at "
                    f"{start_time} and ends at {end_time}."
                )
            if not aggregate.is_plausible():
                raise InvalidInput(
                    "The counts and moments of a time segment contradict each other."
                )
        return timeline


def _get_max_segments(feature_count: int) -> int:
    return 6 if feature_count <= 128 else 3


def _get_segment_bytes(feature_count: int) -> int:
    return _TIMES.size + InputAggregate.get_packed_size(feature_count)


def _unpack_timeline(packed: bytes, feature_count: int) -> Timeline:
    segment_bytes = _get_segment_bytes(feature_count)
    segments = []
    for start in range(0, len(packed), segment_bytes):
        start_time, end_time = _TIMES.unpack_from(packed, start)
        aggregate = InputAggregate.from_bytes(
            packed[start + _TIMES.size : start + segment_bytes], feature_count
        )
        segments.append(TimeSegment(start_time, end_time, aggregate))
    return Timeline(tuple(segments))


def _compute_merge_cost(before: TimeSegment, after: TimeSegment) -> float:
    """Return the cost of merging `before` and `after`, or -1 if they are clearly similar."""
    score = float(
        compute_change_score(
            *(RunStatistics.from_moments(segment.aggregate.moments) for segment in (before, after))
        ).max()
    )
    min_rows, max_rows = sorted([before.aggregate.rows, after.aggregate.rows])
    if min_rows >= _MIN_STABLE_ROWS and not is_change(score, min_rows):
        return -1
    # Short segments are merged with each other first, until they have enough rows to show a change.
    return max(score, 0) + 2 * math.log(2 + max_rows)
