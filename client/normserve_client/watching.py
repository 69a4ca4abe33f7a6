"""Sends the server drift aggregates of the inputs of a loaded normalizer."""

import asyncio
import base64
import logging
import os
import threading
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from multiprocessing.util import Finalize
from time import monotonic, thread_time
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from normserve.drift.backlog import MAX_REQUEST_BYTES, MAX_REQUEST_PARTS, Backlog
from normserve.drift.report import get_unseen_key
from normserve.drift.watcher import ROUND_SECONDS, MemberWatcher, SamplingSession
from normserve.errors import Unavailable
from normserve.normalizer import Normalizer
from normserve_client.calls import add_drift_aggregates
from normserve_client.exchange import RequestFlow


class EventLoopRunner:
    """Lets a thread run blocking calls on the event loop on which this object was created."""

    def __init__(self, run: Callable[[RequestFlow[Any], float], Coroutine[Any, Any, Any]]) -> None:
        self._run_async = run
        self._loop = asyncio.get_running_loop()

    def run(self, call: RequestFlow[Any], deadline: float) -> Any:
        if not self._loop.is_running():
            raise Unavailable("The event loop of the client is not running.")
        future = asyncio.run_coroutine_threadsafe(self._run_async(call, deadline), self._loop)
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                return None  # Waiting on the loop's thread would deadlock.
        try:
            return future.result(deadline)
        except TimeoutError:
            raise Unavailable("The event loop of the client is too busy.") from None


SEND_DEADLINE_SECONDS = 5.0
# The delay between rounds is this multiple of the work time, so wide multis are sent less often.
_IDLE_TO_WORK_RATIO, _MAX_ROUND_SECONDS = 50, 6.0
_IDLE_TIMEOUT_SECONDS = 10.0
# During an outage, aggregates are merged in time slots of this length.
_SLOT_SECONDS = 60

_watches: WeakValueDictionary[str, Watch] = WeakValueDictionary()
# A fork waits for this lock, so that a child inherits no lock that aggregation holds.
_aggregation_lock = threading.RLock()

logger = logging.getLogger("normserve_client")


class BlockingClient(Protocol):
    """The part of `Client` that a watch needs."""

    def _run(self, call: RequestFlow[Any], deadline: float | None = None) -> Any: ...
    def close(self) -> None: ...


class _AggregatePayload(NamedTuple):
    """The body of one request. The server uses `id` to detect duplicates."""

    id: str
    parts: list[dict[str, Any]]


class Watch:
    """Samples the inputs of one version, and sends their aggregates from a thread.

    The thread runs only while there are inputs. It makes its calls with `run`. If that is None, as
    after unpickling, it uses a client from `connect`. All copies in one process share one watch.
    """

    def __init__(
        self,
        ref: str,
        normalizer: Normalizer,
        connect: Callable[[], BlockingClient],
        run: Callable[[RequestFlow[Any], float], Any] | None = None,
        watch_id: str | None = None,
    ) -> None:
        self._ref = ref
        self._connect = connect
        self._run = run
        self._id = watch_id or uuid.uuid4().hex
        self._sampling = SamplingSession(self, normalizer)
        self._sampling.warm_up()
        self._should_warn_unwatched = False
        self.reset()
        _watches[self._id] = self

    def __reduce__(self) -> tuple[Any, ...]:
        sampling = self._sampling
        return _restore_watch, (
            self._id,
            self._ref,
            sampling.normalizer,
            self._connect,
            sampling.is_enabled,
        )

    def create_watched_normalizer(self) -> Normalizer:
        """Return the normalizer, with each member that has a baseline watched."""
        if not self._sampling.watchers:
            logger.warning("%s has no features that drift can watch.", self._ref)
        return self._sampling.normalizer.with_watchers(self._sampling.watchers)

    def watcher(self, member: str) -> MemberWatcher:
        return self._sampling.watchers[member]

    def reset(self) -> None:
        """Discard all samples, threads and connections, which after a fork belong to the parent."""
        self._sampling.reset()
        self._backlog: Backlog[str] = Backlog()
        self._pending_payload: _AggregatePayload | None = None
        self._private_client: BlockingClient | None = None
        self._thread_lock = threading.Lock()
        self._send_lock = threading.Lock()
        self._closed = threading.Event()
        self._is_failing = False
        self._finalizer: Finalize[None] | None = None

    def notify_sampled(self) -> None:
        """Start the thread, unless it is running."""
        if self._thread_lock.acquire(blocking=False):
            # Unlike atexit, this also runs when a worker of multiprocessing ends.
            self._finalizer = self._finalizer or Finalize(None, self.close, exitpriority=0)
            name = f"normserve watch {self._ref}"
            threading.Thread(target=self._send_periodically, name=name, daemon=True).start()

    def notify_unwatched(self) -> None:
        if self._should_warn_unwatched:
            self._should_warn_unwatched = False
            logger.warning("%s is no longer watched, as its client has been closed.", self._ref)

    def close_with_client(self) -> None:
        """Close the watch, and log one warning if the normalizer is applied afterwards."""
        self._should_warn_unwatched |= self._sampling.is_enabled
        self.close()

    def close(self) -> None:
        """Stop sampling, and send the remaining aggregates. They are lost if that fails."""
        self._sampling.is_enabled = False
        self._closed.set()
        self._run_round()
        self._release_resources()
        self._sampling.reset()
        self._backlog = Backlog()
        self._pending_payload = None

    def _send_periodically(self) -> None:
        delay = ROUND_SECONDS
        last_active_at = monotonic()
        while not self._closed.wait(delay) and monotonic() < last_active_at + _IDLE_TIMEOUT_SECONDS:
            if (seconds := self._run_round()) is not None:
                delay = min(max(ROUND_SECONDS, _IDLE_TO_WORK_RATIO * seconds), _MAX_ROUND_SECONDS)
                last_active_at = monotonic()
        self._release_resources()
        self._thread_lock.release()
        # A sample may have arrived just before the lock was released.
        if self._sampling.is_enabled and not self._sampling.is_idle:
            self.notify_sampled()

    def _release_resources(self) -> None:
        """Release the finalizer and the private client, so that an idle watch can be collected."""
        with self._send_lock:
            if self._finalizer:
                self._finalizer.cancel()
            if self._private_client:
                self._private_client.close()
            self._finalizer = self._private_client = None

    def _run_round(self) -> float | None:
        """Aggregate and send.

        Return the CPU seconds of aggregating, or None if there was no work.
        """
        with self._send_lock:
            if self._pending_payload is None and self._sampling.is_idle:
                return None
            seconds = 0.0
            try:
                seconds = self._aggregate()
                self._send_backlog()
            except Exception as error:  # No error may propagate to the caller of apply.
                if not self._is_failing:
                    logger.warning("The drift samples of %s were not sent: %s", self._ref, error)
                self._is_failing = True
            else:
                self._is_failing = False
            return seconds

    def _aggregate(self) -> float:
        with _aggregation_lock:
            started_at = thread_time()
            slot = int(monotonic() // _SLOT_SECONDS)
            self._backlog.add(
                ((member, slot), timeline) for member, timeline in self._sampling.drain()
            )
            return thread_time() - started_at

    def _send_backlog(self) -> None:
        """Send the backlog, oldest first. A failed payload is kept only after `Unavailable`."""
        self._pending_payload = self._pending_payload or self._pop_next_payload()
        while self._pending_payload:
            # The server converts times relative to `clock`, so the clock's epoch does not matter.
            metadata = {"digest": self._sampling.normalizer.digest, "clock": monotonic()}
            call = add_drift_aggregates(self._ref, self._pending_payload._asdict() | metadata)
            try:
                (self._run or self._run_on_private_client)(call, SEND_DEADLINE_SECONDS)
            except Unavailable:
                raise
            except Exception:
                self._pending_payload = self._pop_next_payload()
                raise
            self._pending_payload = self._pop_next_payload()

    def _run_on_private_client(self, call: RequestFlow[None], deadline: float) -> None:
        self._private_client = self._private_client or self._connect()
        self._private_client._run(call, deadline)

    def _pop_next_payload(self) -> _AggregatePayload | None:
        unseen = {get_unseen_key(member): member for member in self._sampling.watchers}
        parts = []
        nbytes = 0
        for key in self._backlog.list_keys()[:MAX_REQUEST_PARTS]:
            if nbytes < MAX_REQUEST_BYTES:
                timeline = self._backlog.pop(key)
                member = unseen.get(key[0], key[0])
                nbytes += timeline.nbytes
                content = base64.b64encode(timeline.dumps()).decode()
                part_type = "unseen_groups" if key[0] in unseen else "features"
                parts.append({"member": member or None, "of": part_type, "content": content})
        return _AggregatePayload(uuid.uuid4().hex, parts) if parts else None


def _restore_watch(
    watch_id: str,
    ref: str,
    normalizer: Normalizer,
    connect: Callable[[], BlockingClient],
    is_enabled: bool,
) -> Watch:
    """Return this process's watch for `watch_id`. A pool's worker unpickles it for every task."""
    watch = _watches.get(watch_id)
    if watch is None or (is_enabled and not watch._sampling.is_enabled):
        watch = Watch(ref, normalizer, connect, watch_id=watch_id)
        watch._sampling.is_enabled = is_enabled
    return watch


def _reset_after_fork() -> None:
    _aggregation_lock.release()
    for watch in list(_watches.values()):
        watch.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_aggregation_lock.acquire,
        after_in_parent=_aggregation_lock.release,
        after_in_child=_reset_after_fork,
    )
