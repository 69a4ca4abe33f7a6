"""Fuzz targets for drift aggregates and the policy. Accepted input is also evaluated."""

import base64
import zlib
from dataclasses import asdict
from functools import cache

import numpy as np

import normserve
from normserve.drift.aggregates import InputAggregate
from normserve.drift.baseline import build_baselines
from normserve.drift.policy import Policy
from normserve.drift.report import evaluate_drift
from normserve.drift.timeline import Timeline
from normserve.errors import NormserveError
from normserve.io.codecs.json_text import write_json
from normserve.stats.sampling import Sample
from normserve_service.api.rest.drift import DriftPolicy
from normserve_service.api.rest.schemas import parse_json
from normserve_service.drift.client_aggregates import AggregatePart, parse_timelines
from normserve_service.drift.inputs import DriftSummary
from tests.fuzz.base import LIMITS, Target, create_json_seeds

CLOCK = 1e6
_HEAD_BYTES = 8
_RANDOM = np.random.default_rng(0)
FITTED_ROWS = np.column_stack(
    [_RANDOM.normal(50, 5, 400), _RANDOM.exponential(3, 400), _RANDOM.random(400) > 0.9]
)


@cache
def _get_watched_normalizers():
    """Return normalizers of three features, each with another sort of baseline."""
    return [
        normserve.fit(FITTED_ROWS, kind="standardize", columns=["a", "b", "c"]),
        normserve.fit(FITTED_ROWS, kind="standardize", groups=np.arange(400) % 2),
        normserve.from_spec({"kind": "minmax", "min": [0, 1, 2], "max": [99, 9, 2]}),
        normserve.preset("imagenet"),
    ]


def _build_timeline(rows, normalizer):
    times = np.arange(len(rows), dtype=float)
    return Timeline.from_sample(
        Sample(rows), None, build_baselines(normalizer)[""], len(rows), times
    )


@cache
def _build_healthy_timeline(normalizer):
    return _build_timeline(FITTED_ROWS, normalizer)


def _evaluate_timeline(normalizer, member, timeline, policy=None):
    """Evaluate `timeline` after a storage round trip: alone, and after healthy inputs."""
    stored = Timeline.loads(timeline.dumps())
    for before in ([], [stored if member else _build_healthy_timeline(normalizer)]):
        report = evaluate_drift(build_baselines(normalizer), {member: [*before, stored]}, policy)
        assert report.findings or report.status == "ok"
        write_json([report.features, report.rows_needed, report.unseen_share])
        assert np.isfinite(DriftSummary.from_report(report, 0)[1:]).all()


def _receive_aggregate(normalizer, content, is_of_unseen_groups=False):
    part = AggregatePart(None, is_of_unseen_groups, base64.b64encode(content).decode())
    [(member, timeline)] = parse_timelines(normalizer, normalizer.digest, CLOCK, [part])
    # The recorder drops segments older than its retention period.
    if all(segment.start_time > -2 * CLOCK for segment in timeline.segments):
        _evaluate_timeline(normalizer, member, timeline.shift_times(2 * CLOCK))


def fuzz_aggregates(data):
    """The first byte chooses the normalizer, and whether the rest is still to be compressed."""
    choice, content = int.from_bytes(data[:1]), data[8:]
    if not choice & 8:
        content = content[:_HEAD_BYTES] + zlib.compress(content[_HEAD_BYTES:])
    _receive_aggregate(
        _get_watched_normalizers()[choice % 4], content, is_of_unseen_groups=bool(choice & 4)
    )


def build_aggregate_seeds():
    def build_seed(choice, timeline):
        content = timeline.dumps()
        if not choice & 8:
            content = content[:_HEAD_BYTES] + zlib.decompress(content[_HEAD_BYTES:])
        # The padding keeps the numbers aligned.
        return bytes([choice]).ljust(8) + content

    faulty = (FITTED_ROWS * [1000, 1, 1], FITTED_ROWS[:, ::-1], FITTED_ROWS * [1, 0, np.nan])
    seeds = [
        build_seed(choice, _build_timeline(rows, normalizer))
        for choice, normalizer in enumerate(_get_watched_normalizers())
        for rows in (*faulty, np.vstack([FITTED_ROWS, FITTED_ROWS - 999]))
    ]
    unseen = Timeline.from_aggregate(1, InputAggregate.from_share(50, 200))
    return [
        *seeds,
        build_seed(5, unseen),
        build_seed(8, _build_healthy_timeline(_get_watched_normalizers()[0])),
    ]


def fuzz_live_rows(data):
    """Check that the server accepts a client's aggregates of any rows.

    `data` holds a factor and a shift for the fitted rows, and then rows to be repeated.
    """
    numbers = np.frombuffer(data[: len(data) // 24 * 24], "<f8").reshape(-1, 3)
    if len(numbers) < 3:
        return
    with np.errstate(all="ignore"):
        rows = np.vstack([FITTED_ROWS * numbers[0] + numbers[1], np.tile(numbers[2:], (20, 1))])
    normalizer = _get_watched_normalizers()[len(numbers) % 4]
    try:
        _receive_aggregate(normalizer, _build_timeline(rows, normalizer).dumps())
    except NormserveError as error:
        raise AssertionError("The aggregates of real rows were rejected.") from error


def build_row_seeds():
    factors = ([1, 1, 1], [1e3, 1, 0], [0.2, 1 / 255, -1], [1, 1e300, 1e-300])
    rows = (
        [values, [0, 32, 0], *[[-999, np.nan, 1]] * repeat_count]
        for repeat_count, values in enumerate(factors, 1)
    )
    return [np.array(values, "<f8").tobytes() for values in rows]


def fuzz_policy(data):
    request_policy = parse_json(DriftPolicy, data, LIMITS)
    parsed, normalizer = Policy(**request_policy.model_dump()), _get_watched_normalizers()[0]
    assert parse_json(DriftPolicy, write_json(asdict(parsed)), LIMITS) == request_policy
    parsed.find_unknown_entries(build_baselines(normalizer))
    _evaluate_timeline(normalizer, "", _build_timeline(FITTED_ROWS * [1, 9, 1], normalizer), parsed)


TARGETS = {
    "aggregates": Target(fuzz_aggregates, build_aggregate_seeds),
    "live_rows": Target(fuzz_live_rows, build_row_seeds),
    "policy": Target(
        fuzz_policy, create_json_seeds(asdict(Policy(ignore=("a", 2, "m/b"))), {"psi": 0})
    ),
}
