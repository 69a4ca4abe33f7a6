"""Lets every worker serve an acknowledged write immediately, without a query per request.

A worker uses its cache for the lease duration, measured from when it started to read the store's
revision. A write waits that long after its commit before it is acknowledged, so by then every lease
that could predate the write has expired. Both read the duration from the store.

A renewal adopts a new revision only together with the ref changes that led to it. So in an outage,
the cache is never older than a revision that the worker has used.
"""

import asyncio
import logging
from collections.abc import Callable
from contextvars import Context
from time import monotonic
from typing import Any

from normserve.errors import Unavailable
from normserve_service.runtime.threads import ThreadPool
from normserve_service.serving.cache import VersionCache
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.revisions import RefChanges, Revision
from normserve_service.store.store import Store

# The store timeout of a request that could be served from the cache instead. It is raised to two
# lease durations for a remote store that needs a long lease.
STORE_TIMEOUT_SECONDS = 0.25
# Multiplies that timeout for a request that the cache cannot serve. After one such request has
# timed out, the following ones use the unmultiplied timeout.
_UNCACHED_TIMEOUT_FACTOR = 8
_RETRY_SECONDS = 0.1
_POLLS_PER_TIMEOUT = 5
# Renewals overlap, so that the lease stays valid even if each takes most of its duration.
_MAX_CONCURRENT_RENEWALS = 4

logger = logging.getLogger(__name__)


class Lease:
    """Tracks the store's revision for one worker, and until when it is valid.

    `clock` returns monotonic seconds, and determines when the lease expires.
    """

    def __init__(
        self,
        store: Store,
        cache: VersionCache,
        events: dict[str, int],
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._store = store
        self._cache = cache
        self._events = events
        self._clock = clock
        self._threads = ThreadPool("lease", _MAX_CONCURRENT_RENEWALS)
        # The renewals in progress, oldest first.
        self._renewals: list[asyncio.Task[None]] = []
        self._retry_timer: asyncio.TimerHandle | None = None
        self._renew_at = self._started_at = self._expires_at = self._last_response_at = 0.0
        # The time from the start of one renewal to that of the next.
        self._renewal_interval = self._timeout_seconds = STORE_TIMEOUT_SECONDS
        self._is_reachable = True
        self._has_timed_out = False
        self.revision = -1

    def is_valid(self) -> bool:
        """Return whether `revision` is valid now, and renew the lease if it expires soon."""
        now = self._clock()
        if now >= self._renew_at:
            self._start_renewal()
        return now < self._expires_at

    async def wait_until_valid(self) -> bool:
        """Wait for a valid lease. Return False on a timeout, and immediately during an outage."""
        called_at = self._clock()
        while self._is_reachable and self._expires_at <= called_at:
            if not self._renewals:
                self._start_renewal()
            last_response_at = self._last_response_at
            # A renewal that has to connect first may be overtaken by a later one.
            if (
                not await self.wait_with_timeout(*self._renewals)
                and last_response_at == self._last_response_at
            ):
                self._record_outage("it did not respond within the timeout")
        return self._expires_at > called_at

    async def wait_with_timeout(self, *futures: asyncio.Future[Any]) -> bool:
        """Return whether any of `futures` completes within the store timeout. None is cancelled."""
        # Poll in intervals, so that a stall of this process does not count against the store.
        for _ in range(_POLLS_PER_TIMEOUT):
            done, _ = await asyncio.wait(
                futures,
                timeout=self._timeout_seconds / _POLLS_PER_TIMEOUT,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if done:
                return True
        return False

    async def wait_while_reachable[Result](self, future: asyncio.Future[Result]) -> Result:
        """Wait for `future` without a timeout, as long as the store responds to lease renewals."""
        unresponsive_polls = 0
        try:
            while True:
                poll_seconds = self._timeout_seconds / _POLLS_PER_TIMEOUT
                done, _ = await asyncio.wait([future], timeout=poll_seconds)
                if done:
                    return future.result()
                self.is_valid()  # Starts a renewal if one is due.
                is_unresponsive = self._clock() - self._last_response_at > self._timeout_seconds
                unresponsive_polls = unresponsive_polls + 1 if is_unresponsive else 0
                timeout_factor = 1 if self._has_timed_out else _UNCACHED_TIMEOUT_FACTOR
                if unresponsive_polls >= _POLLS_PER_TIMEOUT * timeout_factor:
                    self._has_timed_out = True
                    self._record_outage("it did not respond within the timeout")
                    raise Unavailable("The store did not respond within the timeout.")
        finally:
            future.cancel()

    def close(self) -> None:
        for pending in (*self._renewals, self._retry_timer):
            if pending is not None:
                pending.cancel()
        self._threads.close()

    def _start_renewal(self) -> None:
        if len(self._renewals) < (_MAX_CONCURRENT_RENEWALS if self._is_reachable else 1):
            self._renew_at = self._clock() + self._renewal_interval
            renewal = asyncio.create_task(self._renew(), context=Context())
            self._renewals.append(renewal)
            renewal.add_done_callback(self._renewals.remove)

    async def _renew(self) -> None:
        started_at = self._clock()
        try:
            revision, changes = await self._threads.run(self._read_revision, self._cache.revision)
        except Unavailable as error:
            self._events["store_errors"] += 1
            if started_at > self._started_at:
                self._record_outage(str(error))
                self._schedule_retry()
            return
        if changes is not None:
            self._cache.apply_changes(changes)
        if started_at > self._started_at:
            self._extend(started_at, revision.number, revision.lease_ms / 1000)
        self._last_response_at = self._clock()
        self._has_timed_out = False
        if not self._is_reachable:
            logger.warning("The store is available again.")
        self._is_reachable = True

    def _read_revision(self, since: int) -> tuple[Revision, RefChanges | None]:
        """Return the store's revision, and the changes after `since` if it differs from that."""
        revision = self._store.read_single(ReadTransaction.get_revision)
        if revision.number == since:
            return revision, None
        changes = self._store.read_single(lambda store: store.read_ref_changes(since))
        return revision._replace(number=changes.revision), changes

    def _extend(self, started_at: float, revision: int, lease_seconds: float) -> None:
        self.revision = revision
        self._started_at = started_at
        self._expires_at = started_at + lease_seconds
        self._timeout_seconds = max(STORE_TIMEOUT_SECONDS, 2 * lease_seconds)
        # The next renewal may take twice as long as this one, and still be in time.
        slack = lease_seconds - 2 * (self._clock() - started_at)
        self._renewal_interval = min(
            max(slack, lease_seconds / (_MAX_CONCURRENT_RENEWALS + 1)), lease_seconds * 0.75
        )
        if len(self._renewals) == 1:
            self._renew_at = started_at + self._renewal_interval

    def _schedule_retry(self) -> None:
        """Schedule a renewal to detect the end of an outage, since no request waits for one."""
        if self._retry_timer is not None:
            self._retry_timer.cancel()
        self._retry_timer = asyncio.get_running_loop().call_later(
            _RETRY_SECONDS, self._start_renewal
        )

    def _record_outage(self, reason: str) -> None:
        if self._is_reachable:
            logger.warning("Serving from the cache, because the store is unavailable: %s", reason)
        self._is_reachable = False


async def wait_for_lease_expiry(seconds: float) -> None:
    # The loop's timers use a cached clock, and so may fire early.
    deadline = monotonic() + seconds
    while (remaining_seconds := deadline - monotonic()) > 0:
        await asyncio.sleep(remaining_seconds + 0.001)
