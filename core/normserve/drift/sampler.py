"""Samples the inputs of apply within a processor time budget."""

import math
import random
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter, time
from typing import NamedTuple, Protocol

import numpy as np

from normserve.data.layout import Ints
from normserve.data.markers import replace_markers
from normserve.data.tensor import Tensor, get_mask_broadcast_shape
from normserve.drift.aggregates import InputAggregate
from normserve.drift.baseline import Baseline, is_watchable
from normserve.drift.metrics import EVIDENCE_PER_IMAGE
from normserve.drift.report import get_unseen_key
from normserve.drift.timeline import Timeline
from normserve.normalizer import Normalizer
from normserve.spec.columns import Columns
from normserve.stats.sampling import Sample, sample_rows

# The share of a worker's time for sampling, aggregating and storing, and the maximum total debt
# before sampling stops.
BUDGET_SHARE = 0.005
_MAX_CREDIT_SECONDS = 0.1
# The share of a worker's idle time that is added to the budget if many names need it.
_IDLE_SHARE = 0.1
# Names share the credit, but each gets at least enough for a few rounds. Storing one row costs as
# much as storing a thousand, so a name over budget resumes only once it has this margin.
_MIN_CREDIT_SECONDS = 0.025
_RESUME_MARGIN_SECONDS = 0.008
# Hundreds of names could accumulate seconds of debt, so a name is not sampled while its debt
# exceeds its share of this limit.
_MAX_TOTAL_DEBT_SECONDS = 0.5
# The second half of the credit is spread over this duration, so that sampling covers the full
# round.
_SPREAD_SECONDS = 2.0
# An input much larger than the last sampled one has many more rows, and bypasses the pause.
_PAUSE_BYPASS_FACTOR = 8
_PAUSE_BYPASS_BYTES = 2048
# Estimated aggregation costs, charged until the actual time has been measured.
_SECONDS_PER_VALUE = 4e-8
_SECONDS_PER_SAMPLE = 2e-6
_SECONDS_PER_SOURCE = 2e-3
# A name without debt is always sampled, so the number of names must be bounded too.
MAX_SAMPLED_NAMES = 512
_MAX_SAMPLE_ROWS = 4096
_MAX_SAMPLE_VALUES = 2**18
_PIXELS_PER_IMAGE = 128


class NamedKey(Protocol):
    """Identifies the applied normalizer. Keys with the same `name` share one budget."""

    @property
    def name(self) -> str: ...


class SampleSource[Key: NamedKey](NamedTuple):
    """The key of inputs that can be aggregated together."""

    version_key: Key
    member: str
    columns: Columns | None
    feature_shape: Ints


class _SamplingPlan[Key: NamedKey](NamedTuple):
    """How inputs of one shape are sampled."""

    source: SampleSource[Key]
    axes: Ints
    max_rows: int
    evidence: int
    # The shape as (rows, features), if the input is a plain table that is sampled in full.
    table_shape: Ints | None


class _Pause(NamedTuple):
    """Skips a name's inputs up to the time `until`, unless they exceed `max_bytes`."""

    until: float
    max_bytes: int


class SampleBuffer:
    """One source's samples in this round, their effective row count, and their estimated cost."""

    def __init__(self) -> None:
        # Pairs of (sampling time, sample).
        self.samples: list[tuple[float, Sample]] = []
        self.evidence = self.seconds = 0.0
        # Used only by a source that counts unseen groups, which has no samples.
        self.unseen_rows = self.row_count = 0
        self.counted_at = 0.0

    def to_timeline(
        self, columns: Columns | None, get_baseline: Callable[[], Baseline]
    ) -> Timeline:
        """Aggregate the samples. A count of unseen groups needs no baseline."""
        if not self.samples:
            return Timeline.from_aggregate(
                self.counted_at, InputAggregate.from_share(self.unseen_rows, self.row_count)
            )
        # Samples from threads and child processes arrive out of order.
        times, samples = zip(*sorted(self.samples, key=lambda entry: entry[0]), strict=True)
        row_times = np.repeat(times, [len(sample.values) for sample in samples])
        return Timeline.from_sample(
            _concatenate_samples(samples), columns, get_baseline(), self.evidence, row_times
        )


class Sampler[Key: NamedKey]:
    """Buffers samples of each name's inputs until `drain` is called.

    Each name accumulates a debt of processor time, and the budget repays all debts at an equal
    rate, so a busy or wide normalizer throttles only itself. As its debt grows, a name pauses
    between samples. Otherwise only the start of each round would be sampled, and a short fault
    would be missed.
    """

    def __init__(self, *, enabled: bool, clock: Callable[[], float] = time) -> None:
        self._enabled, self._clock = enabled, clock
        self._debts: dict[str, float] = {}
        # A name is sampled while its debt is below this limit, and is otherwise over budget.
        self._credit = _MAX_CREDIT_SECONDS
        self._over_budget: set[str] = set()
        # A name over budget resumes below this debt. `drain` checks every name against it.
        self._resume_debt_seconds = self._credit - _RESUME_MARGIN_SECONDS
        self._buffers: defaultdict[SampleSource[Key], SampleBuffer] = defaultdict(SampleBuffer)
        # Both are cleared in each round, which bounds their size.
        self._pauses: dict[str, _Pause] = {}
        self._plans: dict[tuple[object, ...], _SamplingPlan[Key]] = {}
        # Large requests are served, and so sampled, on threads.
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        """Whether there are no buffered samples and no debts."""
        return not (self._buffers or self._debts)

    def should_sample(self, name: str, nbytes: int = 0) -> bool:
        """Return whether the budget of `name` allows sampling an input of about `nbytes` now."""
        debts = self._debts
        pause = self._pauses.get(name)
        if pause and nbytes <= pause.max_bytes and perf_counter() < pause.until:
            return False
        has_budget = name not in self._over_budget and (
            len(debts) < MAX_SAMPLED_NAMES or name in debts
        )
        return has_budget and self._enabled

    def add_sample(
        self, version_key: Key, root_normalizer: Normalizer, member: str | None, tensor: Tensor
    ) -> None:
        """Sample `tensor`, an input of apply, without checking the budget."""
        started_at = perf_counter()
        data = tensor.data
        mask = tensor.mask
        key = (version_key, member, tensor.columns, data.shape)
        plan = self._plans.get(key)
        if plan is None:
            if not (data.size and is_watchable(root_normalizer.member(member))):
                return
            plan = self._plans[key] = _create_sampling_plan(
                version_key, root_normalizer, member, tensor
            )
        if mask is None and plan.table_shape:
            sample = Sample(data.reshape(plan.table_shape).copy())
        else:
            if mask is not None:
                mask_axes = root_normalizer.member(member).get_mask_axes(data.shape)
                mask = mask.reshape(get_mask_broadcast_shape(mask.shape, data.shape, mask_axes))
            sample = sample_rows(data, plan.axes, mask, plan.max_rows, random.random())
        # With groups, `tensor` is a result, in which a marker is an ordinary value.
        normalizer = root_normalizer.member(member)
        if normalizer.na and not normalizer.group_count:
            sample = sample._replace(values=replace_markers(sample.values, normalizer.na))
        # Cap the charge, so that a stall of the process is not attributed to this sample.
        self._buffer_sample(plan, sample, data.nbytes, min(perf_counter() - started_at, 2e-3))

    def add_grouped_sample(
        self,
        version_key: Key,
        root_normalizer: Normalizer,
        member: str | None,
        tensor: Tensor,
        result: Tensor,
        unseen_count: int,
    ) -> None:
        """Sample the `result` of a grouped apply, and count its `unseen_count` unseen rows."""
        mask, shape = tensor.mask, result.data.shape
        has_input_layout = tensor.data.shape == shape and tensor.columns in (None, result.columns)
        # A per-feature mask is in the input's column order, and integer results are rounded.
        is_mask_usable = mask is None or has_input_layout or mask.size < tensor.data.size
        if is_mask_usable and result.data.dtype.kind not in "iu":
            self.add_sample(version_key, root_normalizer, member, replace(result, mask=mask))
        row_count = (
            shape[0] if len(shape) > bool(root_normalizer.member(member).feature_shape) else 1
        )
        unseen_key = get_unseen_key(_resolve_member_name(root_normalizer, member))
        with self._lock:
            buffer = self._buffers[SampleSource(version_key, unseen_key, None, ())]
            buffer.unseen_rows += unseen_count
            buffer.row_count += row_count
            buffer.counted_at = self._clock()
        self.charge(version_key.name, _SECONDS_PER_SAMPLE)

    def _buffer_sample(
        self, plan: _SamplingPlan[Key], sample: Sample, nbytes: int, spent_seconds: float
    ) -> None:
        name = plan.source.version_key.name
        pending_seconds = sample.values.size * _SECONDS_PER_VALUE
        with self._lock:
            buffer = self._buffers[plan.source]
            overhead = _SECONDS_PER_SAMPLE if buffer.samples else _SECONDS_PER_SOURCE
            buffer.samples.append((self._clock(), sample))
            buffer.evidence += min(len(sample.values), plan.evidence)
            buffer.seconds += overhead + pending_seconds
        self.charge(name, spent_seconds + overhead + pending_seconds)
        self._pause_sampling(name, spent_seconds + _SECONDS_PER_SAMPLE + pending_seconds, nbytes)

    def _pause_sampling(self, name: str, cost: float, nbytes: int) -> None:
        """Pause `name` so that its credit lasts `_SPREAD_SECONDS` at `cost` seconds per sample."""
        remaining_credit = self._credit - self._debts.get(name, 0)
        if 0 < remaining_credit < self._credit / 2:
            until = perf_counter() + _SPREAD_SECONDS * cost / remaining_credit
            self._pauses[name] = _Pause(until, _PAUSE_BYPASS_FACTOR * nbytes + _PAUSE_BYPASS_BYTES)

    def merge_buffers(self, drained: dict[SampleSource[Key], SampleBuffer], nbytes: int) -> None:
        """Merge the buffers `drained` from a child process that sampled an input of `nbytes`."""
        for source, other in drained.items():
            with self._lock:
                buffer = self._buffers[source]
                buffer.samples += other.samples
                buffer.evidence += other.evidence
                buffer.seconds += other.seconds
                buffer.unseen_rows += other.unseen_rows
                buffer.row_count += other.row_count
                buffer.counted_at = max(buffer.counted_at, other.counted_at)
            self.charge_and_pause(source.version_key.name, other.seconds, nbytes)

    def charge_and_pause(self, name: str, seconds: float, nbytes: int) -> None:
        """Charge `seconds` spent elsewhere on an input of `nbytes`, and pause `name` if needed."""
        self.charge(name, seconds)
        self._pause_sampling(name, seconds, nbytes)

    def charge(self, name: str, seconds: float) -> None:
        """Add `seconds` to the debt of `name`. A negative value is a refund."""
        with self._lock:
            self._debts[name] = debt = self._debts.get(name, 0) + seconds
            if debt >= self._credit:
                self._over_budget.add(name)
            elif debt < self._resume_debt_seconds:
                self._over_budget.discard(name)

    def drain(self, elapsed: float, idle: float = 0) -> dict[SampleSource[Key], SampleBuffer]:
        """Return and clear the buffers, and repay debts with the budget of `elapsed` seconds.

        `idle` is the number of those seconds in which the process was idle. Part of it funds a
        separate budget for each of several names.
        """
        with self._lock:
            drained, self._buffers = dict(self._buffers), defaultdict(SampleBuffer)
            self._pauses = {}
            self._plans = {}
            budget = elapsed * BUDGET_SHARE
            self._repay_debts(min(budget + idle * _IDLE_SHARE, budget * len(self._debts)))
        return drained

    def _repay_debts(self, budget: float) -> None:
        name_count = max(1, len(self._debts))
        self._credit = max(_MAX_CREDIT_SECONDS / name_count, _MIN_CREDIT_SECONDS)
        for name in sorted(self._debts, key=self._debts.__getitem__):
            share = budget / len(self._debts)
            if share < self._debts[name]:
                self._debts = {name: debt - share for name, debt in self._debts.items()}
                break
            budget -= max(0, self._debts.pop(name))
        self._resume_debt_seconds = min(
            self._credit - _RESUME_MARGIN_SECONDS, _MAX_TOTAL_DEBT_SECONDS / name_count
        )
        self._over_budget = {
            name for name, debt in self._debts.items() if debt >= self._resume_debt_seconds
        }


def _create_sampling_plan[Key: NamedKey](
    version_key: Key, root_normalizer: Normalizer, member: str | None, tensor: Tensor
) -> _SamplingPlan[Key]:
    normalizer = root_normalizer.member(member)
    shape = tensor.data.shape
    axes = normalizer.get_input_axes(shape)
    source = SampleSource(
        version_key,
        _resolve_member_name(root_normalizer, member),
        tensor.columns,
        tuple(shape[axis] for axis in axes),
    )
    row_count = evidence = max(
        1, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // math.prod(source.feature_shape))
    )
    if normalizer.get_image_layout():
        image_count = math.prod(shape[:-3])
        row_count = min(row_count, image_count * _PIXELS_PER_IMAGE)
        evidence = image_count * EVIDENCE_PER_IMAGE
    is_table = axes == (len(shape) - 1,) and math.prod(shape[:-1]) <= row_count
    return _SamplingPlan(source, axes, row_count, evidence, (-1, shape[-1]) if is_table else None)


def _resolve_member_name(root_normalizer: Normalizer, member: str | None) -> str:
    """Return `member`, or the only member's name if the call omitted it."""
    return member or next(iter(root_normalizer.get_members("")))


def _concatenate_samples(samples: tuple[Sample, ...]) -> Sample:
    """Concatenate `samples` into one float64 sample."""
    parts, masks = zip(*samples, strict=True)
    with np.errstate(invalid="ignore"):
        values = np.concatenate(parts, dtype=np.float64, casting="unsafe")
    if all(mask is None for mask in masks):
        return Sample(values)
    valid_masks = [np.ones(part.shape, bool) if mask is None else mask for part, mask in samples]
    return Sample(values, np.concatenate(valid_masks))
