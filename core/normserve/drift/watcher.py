"""Samples the inputs of a normalizer in the process that applies it."""

import logging
import math
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, partial
from time import monotonic
from typing import NamedTuple, Protocol

import numpy as np

from normserve.data.adapters.base import RunnablePlan
from normserve.data.dtypes import Array
from normserve.data.layout import Ints, move_features_last
from normserve.data.markers import replace_markers
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TransformOptions
from normserve.drift.aggregates import InputAggregate
from normserve.drift.baseline import build_baselines
from normserve.drift.report import get_unseen_key
from normserve.drift.sampler import Sampler
from normserve.drift.timeline import Timeline
from normserve.normalizer import Normalizer
from normserve.stats.sampling import Sample
from normserve.utils.pickling import Reduction

# The interval between drains, and the maximum number of single-row values copied per round.
# Aggregating those takes about 1% of the interval.
ROUND_SECONDS = 2.0
_VALUES_PER_ROUND = 200_000
# The per-row overhead of copying and stacking, as an equivalent number of aggregated values.
_VALUES_PER_ROW = 16
# A report needs 100 rows, so this many rows at the start of a round are all sampled, if
# `_VALUES_PER_ROUND` allows.
_FIRST_ROWS = 128
# Further layouts in one round are sampled as batches are, so that they share one budget.
_MAX_LAYOUTS = 4

logger = logging.getLogger(__name__)


class MemberKey(NamedTuple):
    """The sampler key of a member, which gives each member a separate budget."""

    name: str


class WatcherOwner(Protocol):
    """Drains the watchers of one normalizer. It is pickled instead of them."""

    def notify_sampled(self) -> None: ...
    def notify_unwatched(self) -> None: ...
    def watcher(self, member: str) -> MemberWatcher: ...
    def close(self) -> None: ...


class _RowBuffer:
    """Copies of single rows of one layout, sampled at linearly increasing intervals.

    Slow traffic is therefore sampled in full, and a tight loop throughout the round.
    """

    __slots__ = (
        "columns",
        "copies",
        "dtype",
        "due_at",
        "interval",
        "interval_step",
        "shape",
        "unseen_count",
    )

    def __init__(self, template: Tensor, member_count: int) -> None:
        self.shape = template.data.shape
        self.dtype = template.data.dtype
        self.columns = template.columns
        self.copies: list[tuple[float, bytes]] = []
        self.due_at, self.unseen_count = 0.0, 0
        # Intervals that grow by `interval_step` add up to one round after `row_count` rows.
        row_count = _VALUES_PER_ROUND / member_count / (template.data.size + _VALUES_PER_ROW)
        self.interval_step = 2 * ROUND_SECONDS / row_count**2
        self.interval = -self.interval_step * min(row_count, _FIRST_ROWS)

    def add(self, now: float, row: Array) -> None:
        self.copies.append((now, row.tobytes()))
        self.interval += self.interval_step
        self.due_at = now + self.interval


class MemberWatcher:
    """Runs the plans of one member, and samples their inputs. Sampling never raises an error.

    Batches are sampled as on a server. For a single row, only the bytes are copied, and the rest of
    the work is deferred to `drain_timelines`.
    """

    def __init__(self, owner: WatcherOwner, sampling: SamplingSession, member: str) -> None:
        self._owner, self._sampling, self._member = owner, sampling, member
        self._normalizer = sampling.normalizer.member(member or None)
        # Keyed by plan. With groups, each call has a new plan, so the key is the result's layout.
        self.row_buffers: dict[Hashable, _RowBuffer] = {}
        self._is_one_row = lru_cache(256)(partial(_is_one_row, self._normalizer))
        self._has_failed = False

    def __reduce__(self) -> Reduction:
        return type(self._owner).watcher, (self._owner, self._member)

    def close(self) -> None:
        self._owner.close()

    def run(
        self, plan: RunnablePlan, data: Array, options: TransformOptions, out: Array | None = None
    ) -> Array:
        if (buffer := self.row_buffers.get(plan)) is not None:
            if (now := monotonic()) >= buffer.due_at:
                # `_RowBuffer.add`, inlined because the call alone would add 5% to the apply.
                buffer.copies.append((now, data.tobytes()))
                buffer.interval = interval = buffer.interval + buffer.interval_step
                buffer.due_at = now + interval
        elif plan.unseen_count is not None:
            result = plan.run(data, options.mask, out)
            self._try_sample(self._sample_grouped_result, plan, data, options, result)
            return result
        else:  # This comes first, since the result may overwrite the data.
            self._try_sample(self._sample_input, plan, data, options, None)
        return plan.run(data, options.mask, out)

    def drain_timelines(self) -> Iterator[tuple[str, Timeline]]:
        """Aggregate the copied single rows, and clear the row buffers."""
        drained, self.row_buffers = self.row_buffers, {}
        baseline = self._sampling.baselines[self._member]
        for buffer in [candidate for candidate in list(drained.values()) if candidate.copies]:
            times, copies = zip(*buffer.copies[:], strict=True)
            stacked = np.frombuffer(b"".join(copies), buffer.dtype).reshape(-1, *buffer.shape)
            if not baseline.has_groups:  # With groups, the rows are results.
                stacked = replace_markers(stacked, self._normalizer.na)
            axes = self._normalizer.get_input_axes(buffer.shape)
            values = move_features_last(stacked, tuple(axis + 1 for axis in axes))
            with np.errstate(invalid="ignore"):  # A signalling NaN.
                values = values.reshape(-1, *(buffer.shape[axis] for axis in axes)).astype(
                    np.float64
                )
            row_times = np.repeat(times, len(values) // len(times))
            sample = Sample(values)
            yield (
                self._member,
                Timeline.from_sample(sample, buffer.columns, baseline, len(values), row_times),
            )
            if baseline.has_groups:
                share = InputAggregate.from_share(min(buffer.unseen_count, len(times)), len(times))
                yield get_unseen_key(self._member), Timeline.from_aggregate(times[-1], share)

    def _try_sample(
        self,
        sample: Callable[..., None],
        plan: RunnablePlan,
        data: Array,
        options: TransformOptions,
        result: Array | None,
    ) -> None:
        if options.direction != "apply":
            return
        if not self._sampling.is_enabled:
            self._owner.notify_unwatched()
            return
        try:
            sample(plan, data, options, result)
        except Exception:
            if not self._has_failed:
                logger.exception("An input could not be sampled for drift.")
            self._has_failed = True

    def _sample_input(
        self, plan: RunnablePlan, data: Array, options: TransformOptions, _: None
    ) -> None:
        sampling = self._sampling
        if options.mask is None and self._can_buffer_row(data):
            self._create_row_buffer(plan, Tensor(data, options.columns)).add(monotonic(), data)
        elif sampling.sampler.should_sample(self._member, data.nbytes):
            tensor = Tensor(data, options.columns, options.mask)
            sampling.sampler.add_sample(*self._get_sample_source(), tensor)
        else:
            return
        self._owner.notify_sampled()

    def _sample_grouped_result(
        self, plan: RunnablePlan, data: Array, options: TransformOptions, result: Array
    ) -> None:
        sampler = self._sampling.sampler
        unseen_count = plan.unseen_count or 0
        layout = plan.shape, plan.dtype, plan.columns, options.mask is None
        buffer = self.row_buffers.get(layout)
        is_bufferable = buffer is None and options.mask is None and plan.dtype.kind not in "iu"
        if is_bufferable and self._can_buffer_row(result):
            buffer = self._create_row_buffer(layout, Tensor(result, plan.columns))
        if buffer is not None and (now := monotonic()) >= buffer.due_at:
            buffer.add(now, result)
            buffer.unseen_count += unseen_count
        elif buffer is None and sampler.should_sample(self._member, data.nbytes):
            tensor = Tensor(data, options.columns, options.mask)
            sampler.add_grouped_sample(
                *self._get_sample_source(), tensor, Tensor(result, plan.columns), unseen_count
            )
        else:
            return
        self._owner.notify_sampled()

    def _can_buffer_row(self, data: Array) -> bool:
        """Return whether `data` is a single row and another row buffer is allowed."""
        return self._is_one_row(data.shape) and len(self.row_buffers) < _MAX_LAYOUTS

    def _create_row_buffer(self, key: Hashable, template: Tensor) -> _RowBuffer:
        buffer = self.row_buffers[key] = _RowBuffer(template, len(self._sampling.baselines))
        return buffer

    def _get_sample_source(self) -> tuple[MemberKey, Normalizer, str | None]:
        return MemberKey(self._member), self._sampling.normalizer, self._member or None


def _is_one_row(normalizer: Normalizer, shape: Ints) -> bool:
    size = math.prod(shape)
    if not size or normalizer.get_image_layout():
        return False
    width = math.prod(shape[axis] for axis in normalizer.get_input_axes(shape))
    # One short sequence, or one row of a single feature, is as cheap to copy as a row.
    return size == width or (shape[0] == 1 and size <= 1024)


class SamplingSession:
    """The samples of all members of one normalizer. Times are those of the monotonic clock."""

    def __init__(self, owner: WatcherOwner, normalizer: Normalizer) -> None:
        self.normalizer = normalizer
        self.baselines = build_baselines(normalizer)
        self.is_enabled = True
        self.watchers = {name: MemberWatcher(owner, self, name) for name in self.baselines}
        self.reset()

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing for `drain` to do."""
        return self.sampler.is_idle and not any(
            watcher.row_buffers for watcher in self.watchers.values()
        )

    def reset(self) -> None:
        """Discard all samples. This acquires no lock, so it is safe after a fork."""
        self.sampler = Sampler[MemberKey](enabled=True, clock=monotonic)
        self._drained_at = monotonic()
        for watcher in self.watchers.values():
            watcher.row_buffers = {}

    def warm_up(self) -> None:
        """Load the aggregation kernels, so that they never compile concurrently with an apply."""
        for baseline in list(self.baselines.values())[:1]:
            zeros = np.zeros((1, baseline.feature_count))
            InputAggregate.from_values(zeros, zeros == 0, baseline, 1)

    def drain(self) -> Iterator[tuple[str, Timeline]]:
        """Yield (member, timeline) for all samples since the previous call."""
        last_drained_at, self._drained_at = self._drained_at, monotonic()
        for source, buffer in self.sampler.drain(self._drained_at - last_drained_at).items():
            get_baseline = partial(self.baselines.__getitem__, source.member)
            yield source.member, buffer.to_timeline(source.columns, get_baseline)
        for watcher in self.watchers.values():
            yield from watcher.drain_timelines()
