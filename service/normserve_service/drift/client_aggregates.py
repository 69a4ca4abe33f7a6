"""Validates the drift aggregates that a client computed in its own process."""

import base64
import binascii
from typing import NamedTuple

from normserve.drift.backlog import MAX_REQUEST_BYTES
from normserve.drift.baseline import Baseline, build_baselines
from normserve.drift.report import get_unseen_key
from normserve.drift.timeline import Timeline
from normserve.errors import Conflict, InvalidInput, LimitExceeded, UnknownMember
from normserve.normalizer import Normalizer
from normserve.utils.messages import format_value, format_values, prefix_errors

# No client's budget allows more rows per minute. A much larger count would saturate a bucket, which
# would then reject real inputs.
_MAX_PART_ROWS = 2**24


class AggregatePart(NamedTuple):
    """One member's uploaded timeline: of its features, or of its share of unseen groups."""

    member: str | None
    is_of_unseen_groups: bool
    # A timeline in base64.
    content: str


def parse_timelines(
    normalizer: Normalizer, digest: str, clock: float, parts: list[AggregatePart]
) -> list[tuple[str, Timeline]]:
    """Validate `parts`, and return (storage member key, timeline) for each.

    The returned times are relative to `clock`, the client's time when it sent the request.
    """
    if digest != normalizer.digest:
        raise Conflict(
            f"These aggregates are for the digest {format_value(digest)}, but this version has "
            f"{normalizer.digest}. Load it again."
        )
    member_baselines = build_baselines(normalizer)
    timelines = []
    nbytes = 0
    for number, part in enumerate(parts, start=1):
        # The decompressed size of one part is bounded by the normalizer's feature count.
        if nbytes >= MAX_REQUEST_BYTES:
            raise LimitExceeded(
                f"The parts before the last take {nbytes} bytes once decoded, and the limit is "
                f"{MAX_REQUEST_BYTES}. Send fewer parts per request."
            )
        with prefix_errors(f"In part {number}"):
            member, timeline = _parse_part(part, member_baselines)
            if any(segment.end_time > clock for segment in timeline.segments):
                raise InvalidInput(f"A segment ends at a later time than `clock` ({clock}).")
        nbytes += timeline.nbytes
        timelines.append((member, timeline.shift_times(-clock)))
    return timelines


def _parse_part(part: AggregatePart, member_baselines: dict[str, Baseline]) -> tuple[str, Timeline]:
    member = part.member or ""
    if member not in member_baselines:
        watched = format_values(name or None for name in member_baselines) or "none"
        raise UnknownMember(
            f"The member {format_value(part.member)} is not watched. Watched members: {watched}."
        )
    try:
        content = base64.b64decode(part.content, validate=True)
    except (binascii.Error, ValueError) as error:
        raise InvalidInput(f"content must be base64: {error}.") from error
    if not part.is_of_unseen_groups:
        timeline = Timeline.parse(content, member_baselines[member].feature_count)
        rows = sum(segment.aggregate.rows for segment in timeline.segments)
        if rows > _MAX_PART_ROWS:
            raise LimitExceeded(f"A part may count {_MAX_PART_ROWS} rows, but counts {rows:.0f}.")
        return member, timeline
    if not member_baselines[member].has_groups:
        raise InvalidInput("The part counts unseen groups, but the normalizer has no groups.")
    timeline = Timeline.parse(content, 1)
    for _, _, aggregate in timeline.segments:
        moments = aggregate.moments
        if not (moments.count[0] == aggregate.rows and moments.min[0] >= 0 and moments.max[0] <= 1):
            raise InvalidInput("The share of rows in unseen groups must be from 0 to 1.")
    return get_unseen_key(member), timeline
