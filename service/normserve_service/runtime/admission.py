"""Admission control: limits on a worker's memory, fits and concurrency.

A request that exceeds the memory or fit limit gets an immediate 503.
"""

import asyncio
import threading
from asyncio import Semaphore
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

from normserve.errors import Unavailable
from normserve.limits import Limits, MemoryCategory
from normserve.utils.files import Buffer


@dataclass(eq=False)
class FitSlot:
    key_index: int
    cancel_scope: asyncio.Timeout
    # When data last arrived, or None once the body is complete.
    received_at: float | None = field(default_factory=monotonic)


class FitSlots:
    """Limits concurrent fits, and shares the slots fairly among keys.

    When no slot is free, a key may preempt a fit of a key that holds at least two more.
    """

    def __init__(self, max_fits: int) -> None:
        self._max_fits = max_fits
        self._slots: set[FitSlot] = set()

    def __len__(self) -> int:
        return len(self._slots)

    @asynccontextmanager
    async def acquire(self, key_index: int) -> AsyncIterator[FitSlot]:
        """Hold a slot. Raise `Unavailable` if none is free, or if this one is preempted."""
        if len(self._slots) >= self._max_fits:
            self._preempt_for(key_index)
        slot = FitSlot(key_index, asyncio.timeout(None))
        try:
            async with slot.cancel_scope:
                self._slots.add(slot)
                yield slot
        except TimeoutError:
            if not slot.cancel_scope.expired():
                raise
            raise Unavailable(
                f"The fit was cancelled, because this key held more than its share of the "
                f"{self._max_fits} concurrent fits (max_concurrent_fits). Try again."
            ) from None
        finally:
            self._slots.discard(slot)

    def _preempt_for(self, key_index: int) -> None:
        """Free a slot for `key_index`: cancel the longest stalled upload of the busiest key."""
        counts = Counter(slot.key_index for slot in self._slots)
        priorities = {
            slot: (-counts[slot.key_index], slot.received_at)
            for slot in self._slots
            if slot.received_at is not None and counts[slot.key_index] > counts[key_index] + 1
        }
        if not priorities:
            raise Unavailable(
                f"The server is busy with {len(self._slots)} fits (max_concurrent_fits). Try again."
            )
        preempted = min(priorities, key=priorities.__getitem__)
        self._slots.remove(preempted)
        preempted.cancel_scope.reschedule(0)


class PartialBodyTracker:
    """Limits the memory of partly received small bodies, by aborting those stalled longest.

    Rejecting the newest instead would let stalled clients block all others.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._nbytes = 0
        self._bytes_by_abort: OrderedDict[Callable[[], object], int] = OrderedDict()

    def add(self, abort: Callable[[], object], nbytes: int) -> None:
        """Track a body of `nbytes` until it is removed, or until `abort` is called."""
        self._bytes_by_abort[abort] = nbytes
        self._nbytes += nbytes
        while self._nbytes > self._max_bytes:
            abort_oldest = next(iter(self._bytes_by_abort))
            self.remove(abort_oldest)
            abort_oldest()

    def remove(self, abort: Callable[[], object]) -> None:
        self._nbytes -= self._bytes_by_abort.pop(abort, 0)


# Requests up to this size have a separate budget, so that large ones cannot starve them.
MAX_SMALL_REQUEST_BYTES = 2**20
_MIN_SMALL_BUDGET_BYTES = 64 * MAX_SMALL_REQUEST_BYTES
# Reservations up to this size are not counted, so that rows and health checks are always served.
_NEGLIGIBLE_BYTES = 2**16
# Copying this many bytes takes about a millisecond. Cheaper work is not worth a thread handoff.
_THREAD_COST_THRESHOLD = 4 * 2**20
# Above this cost, work that holds the GIL would stall the event loop even from a thread.
_PROCESS_COST_THRESHOLD = 8 * _THREAD_COST_THRESHOLD
# These are reserved chunk by chunk as the body arrives, so there is no work to offload.
_BODY_CATEGORIES = frozenset((MemoryCategory.BODY, MemoryCategory.DECOMPRESSED))


class NeedsThread(BaseException):
    """The work would block the event loop, so it must be restarted on a thread.

    It is not an `Exception`, which a decoder would report as a corrupt body.
    """


class NeedsProcess(NeedsThread):
    """The work would hold the GIL for too long, so it must be restarted in a child process."""


class AdmissionController:
    """Counts the bytes, fits and requests that one worker has in flight."""

    def __init__(self, max_bytes: int, max_fits: int) -> None:
        self._max_bytes = max_bytes
        self.fits = FitSlots(max_fits)
        self._lock = threading.Lock()
        self.bytes_in_flight = self.request_count = self._small_bytes = 0
        self._max_small_bytes = max(max_bytes // 2, _MIN_SMALL_BUDGET_BYTES)
        self.partial_bodies = PartialBodyTracker(self._max_small_bytes // 2)

    def resize_reservation(self, reserved_bytes: int, requested_bytes: int) -> None:
        """Resize `reserved_bytes` to `requested_bytes`, or raise `Unavailable`."""
        if max(reserved_bytes, requested_bytes) > _NEGLIGIBLE_BYTES:
            with self._lock:
                self.check_capacity(reserved_bytes, requested_bytes)
                self.bytes_in_flight += _count_large_bytes(requested_bytes) - _count_large_bytes(
                    reserved_bytes
                )
                self._small_bytes += _count_small_bytes(requested_bytes) - _count_small_bytes(
                    reserved_bytes
                )

    def check_capacity(self, reserved_bytes: int, requested_bytes: int) -> None:
        """Raise `Unavailable` if `requested_bytes` exceeds the free memory budget.

        A request is always admitted if no other request holds memory. Otherwise, one that is larger
        than the budget could never run.
        """
        if requested_bytes > MAX_SMALL_REQUEST_BYTES:
            other_bytes = self.bytes_in_flight - _count_large_bytes(reserved_bytes)
            budget_bytes = self._max_bytes
        else:
            other_bytes = self._small_bytes - _count_small_bytes(reserved_bytes)
            budget_bytes = self._max_small_bytes
        if (
            requested_bytes > reserved_bytes
            and other_bytes
            and other_bytes + requested_bytes > budget_bytes
        ):
            raise Unavailable(
                f"The server is busy: requests in flight may hold {self._max_bytes} bytes "
                "(max_in_flight_bytes). Try again."
            )


def _count_large_bytes(nbytes: int) -> int:
    return nbytes if nbytes > MAX_SMALL_REQUEST_BYTES else 0


def _count_small_bytes(nbytes: int) -> int:
    return nbytes if _NEGLIGIBLE_BYTES < nbytes <= MAX_SMALL_REQUEST_BYTES else 0


class RequestLimits(Limits):
    """The limits of one request. Its reservations count against the worker's memory budget."""

    is_on_event_loop: bool
    _admission: AdmissionController
    # The peak reserved bytes for each category.
    _reserved: dict[MemoryCategory, int]

    def __init__(
        self, limits: Limits, admission: AdmissionController, is_on_event_loop: bool
    ) -> None:
        # One update, since a frozen dataclass takes microseconds to set its fields individually.
        vars(self).update(
            vars(limits), is_on_event_loop=is_on_event_loop, _admission=admission, _reserved={}
        )

    @property
    def reserved_bytes(self) -> int:
        return sum(self._reserved.values())

    def check_size(self, category: MemoryCategory, nbytes: int, subject: str = "The body") -> None:
        if nbytes > min(MAX_SMALL_REQUEST_BYTES, self.max_body_bytes, self.max_result_bytes):
            super().check_size(category, nbytes, subject)
            self._admission.check_capacity(
                self.reserved_bytes, self.reserved_bytes + nbytes - self._reserved.get(category, 0)
            )

    def announce_work(self, cost: int, *, holds_gil: bool = False) -> None:
        if holds_gil and cost >= _PROCESS_COST_THRESHOLD:
            raise NeedsProcess
        if cost >= _THREAD_COST_THRESHOLD and self.is_on_event_loop:
            raise NeedsThread

    def reserve(self, category: MemoryCategory, nbytes: int, subject: str = "The body") -> None:
        if nbytes > min(_NEGLIGIBLE_BYTES, self.max_body_bytes, self.max_result_bytes):
            super().reserve(category, nbytes, subject)
            if category not in _BODY_CATEGORIES:  # Filling memory costs at least as much as a copy.
                self.announce_work(nbytes)
            self.acquire_memory(category, nbytes)

    def acquire_memory(self, category: MemoryCategory, nbytes: int) -> None:
        """Reserve `nbytes` in the worker's budget, without checking the per-request limits."""
        if (additional_bytes := nbytes - self._reserved.get(category, 0)) > 0:
            reserved_bytes = self.reserved_bytes
            self._admission.resize_reservation(reserved_bytes, reserved_bytes + additional_bytes)
            self._reserved[category] = nbytes

    def release(self) -> None:
        """Release all memory that the request has reserved."""
        if self._reserved:
            self._admission.resize_reservation(self.reserved_bytes, 0)
            self._reserved.clear()


class WorkQueues:
    """A separate queue for each type of work that waits for a thread or a child process."""

    def __init__(self, concurrency: int) -> None:
        """`concurrency` is the number of large requests that are processed at once."""
        self._small = Semaphore(2 * concurrency)
        self._large = Semaphore(concurrency)
        self.max_concurrent_bodies = 3 * concurrency
        # For creating versions, and for describing stored versions.
        self.write_queue = Semaphore(2 * concurrency)
        self.describe_queue = Semaphore(2 * concurrency)

    def select_for_body(self, body: Buffer) -> Semaphore:
        """Return the queue for an apply or a conversion, by the size of `body`."""
        return self._small if len(body) <= MAX_SMALL_REQUEST_BYTES else self._large
