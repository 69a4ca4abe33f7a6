"""Resolves refs to loaded normalizers, through a cache that the lease keeps consistent."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

import normserve
from normserve.errors import NormserveError, NotFound, Unavailable
from normserve.limits import TRUSTED_LIMITS
from normserve.normalizer import Normalizer
from normserve.refs import Ref
from normserve.utils.messages import prefix_errors
from normserve_service.runtime.threads import ThreadPool
from normserve_service.serving.cache import ResolvedRef, VersionCache
from normserve_service.serving.lease import Lease, wait_for_lease_expiry
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.records import IdempotencyKey, Version, VersionKey, WriteReply
from normserve_service.store.revisions import RefChanges
from normserve_service.store.store import Store
from normserve_service.store.writes import WriteTransaction

WriteCallback = Callable[[WriteTransaction], WriteReply]

# How often a worker without requests checks the store for changes.
_POLL_SECONDS = 0.25


class Registry:
    """The asynchronous, cached interface to the store. It increments the counters in `events`."""

    def __init__(
        self,
        store: Store,
        events: dict[str, int],
        *,
        cache_bytes: int,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._store, self._events = store, events
        self._cache = VersionCache(cache_bytes)
        self._lease = Lease(store, self._cache, events, clock)
        # Ref lookups have a separate pool, so that they never queue behind a large blob.
        self._resolvers = ThreadPool("resolve", 2)
        self._readers = ThreadPool("read", 4)
        self._writer = ThreadPool("write", 1)
        self._in_flight: dict[Hashable, asyncio.Future[Any]] = {}

    async def open(self, lease_ms: int | None) -> None:
        """Create or migrate the store. Until then, store operations raise `Unavailable`."""
        revision = await self._writer.run(self._store.open, lease_ms)
        if self._cache.revision < 0:
            self._cache.revision = revision

    async def preload(self, refs: Iterable[Ref]) -> None:
        """Load `refs` now, and exempt their versions from eviction."""
        for ref in refs:
            with prefix_errors("A ref cannot be preloaded"):
                self._cache.preloaded[ref] = await self.resolve(ref)

    async def poll_for_changes(self) -> None:
        """Poll for changes, and load the versions that cached refs move to, until cancelled."""
        cache = self._cache
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(cache.ref_moved.wait(), _POLL_SECONDS)
            cache.ref_moved.clear()
            if not (self._lease.is_valid() or await self._lease.wait_until_valid()):
                continue
            for ref in list(cache.moved_refs):
                try:
                    await self._resolve_from_store(ref, self._start_lookup(ref))
                except Unavailable:
                    break
                except Exception:  # A request for this ref gets the same error, and reports it.
                    cache.moved_refs.pop(ref, None)

    def try_resolve_cached(self, ref: Ref) -> ResolvedRef | None:
        """Return the result of `resolve(ref)`, or None if that would require waiting."""
        return (
            self._cache.resolve_at_revision(ref, self._lease.revision)
            if self._lease.is_valid()
            else None
        )

    async def resolve(self, ref: Ref) -> ResolvedRef:
        """Return the version of `ref`, reflecting every write acknowledged before this call.

        While the store is unavailable, return its last known version, marked as stale.
        """
        has_lease = self._lease.is_valid() or await self._lease.wait_until_valid()
        if has_lease and (resolved := self._cache.resolve_at_revision(ref, self._lease.revision)):
            self._events["cache_hits"] += 1
            return resolved
        if self._cache.get_last_known(ref) is None:
            return await self._resolve_from_store(ref, self._start_lookup(ref, is_shared=has_lease))
        # Only the lookup has a timeout. Loading the version that it returns has none.
        if has_lease:
            lookup = self._start_lookup(ref, is_shared=True)
            if await self._lease.wait_with_timeout(lookup):
                with suppress(Unavailable):
                    return await self._resolve_from_store(ref, lookup)
            lookup.cancel()
        # The ref may have moved meanwhile, to a version that is not loaded.
        if (fallback := self._cache.get_last_known(ref)) is None:
            return await self._resolve_from_store(ref, self._start_lookup(ref))
        self._events["stale_replies"] += 1
        self._cache.get_version(fallback.version_key)
        return fallback._replace(stale=True)

    def get_cached(self, version_key: VersionKey) -> Normalizer | None:
        """Return the normalizer of `version_key` if it is cached."""
        resolved = self._cache.peek_version(version_key)
        return None if resolved is None else resolved.normalizer

    async def load_version(self, version_key: VersionKey) -> Normalizer:
        """Return the normalizer of `version_key`, loading it from the store on a cache miss."""
        if cached := self.get_cached(version_key):
            return cached
        return await self._wait_for_store(
            asyncio.shield(
                self._run_deduplicated(self._readers, self._load_from_store, version_key)
            )
        )

    async def read[Result](self, callback: Callable[[ReadTransaction], Result]) -> Result:
        """Run `callback` in one read transaction, on a thread."""
        since = self._cache.revision
        ref_changes: RefChanges | None = None

        def read_with_changes(store: ReadTransaction) -> Result:
            nonlocal ref_changes
            ref_changes = store.read_ref_changes(since)
            return callback(store)

        try:
            return await self._wait_for_store(
                self._readers.run(self._store.read, read_with_changes)
            )
        finally:
            # In an outage, the cache must not be older than this result, or than a `NotFound`.
            if ref_changes is not None:
                self._cache.apply_changes(ref_changes)

    async def write(
        self,
        callback: WriteCallback,
        idempotency: IdempotencyKey | None,
        *,
        affects_serving: bool,
        actor: str | None,
    ) -> WriteReply:
        """Run `callback` in a write transaction, and return its reply.

        If `affects_serving`, wait until no worker can serve the previous state. `actor` is the name
        of the caller's key, which is recorded with new versions and alias moves.
        """
        abandoned = threading.Event()
        ref_changes: RefChanges | None = None

        def write_unless_abandoned(store: WriteTransaction) -> WriteReply:
            nonlocal ref_changes
            reply = callback(store)
            ref_changes = store.read_ref_changes(self._cache.revision)
            if abandoned.is_set():  # The caller has received a 503, so roll back.
                raise Unavailable("The write was rolled back, because its request timed out.")
            return reply

        write_future = self._writer.run(
            self._store.write, write_unless_abandoned, idempotency, actor
        )
        try:
            reply = await self._wait_for_store(write_future)
        finally:
            abandoned.set()
        if ref_changes is not None:
            self._cache.apply_changes(ref_changes)
        if affects_serving:
            await wait_for_lease_expiry(self._store.wait_seconds)
        return reply

    async def end_session(self, session_id: str, expires_at: int) -> None:
        await self._wait_for_store(
            self._writer.run(self._store.end_session, session_id, expires_at)
        )

    async def describe(self, ref: Ref) -> tuple[Version, Normalizer]:
        """Return the current record of `ref`, with aliases and labels, and its normalizer."""
        record = await self.read(lambda store: store.get_version(ref))
        return record, await self.load_version(record.version_key)

    def close(self) -> None:
        self._lease.close()
        for threads in (self._resolvers, self._readers, self._writer):
            threads.close()
        self._store.close()

    async def _resolve_from_store(
        self, ref: Ref, lookup: asyncio.Future[VersionKey]
    ) -> ResolvedRef:
        self._events["cache_misses"] += 1
        version_key = await self._wait_for_store(lookup)
        try:
            resolved = ResolvedRef(await self.load_version(version_key), version_key)
        except NotFound:  # It was just deleted, so `ref` may resolve differently.
            return await self._resolve_from_store(ref, self._start_lookup(ref))
        self._cache.mark_loaded(ref, resolved)
        self._cache.get_version(version_key)
        return resolved

    def _start_lookup(self, ref: Ref, *, is_shared: bool = False) -> asyncio.Future[VersionKey]:
        """Start a task that resolves `ref` in the store and caches the result.

        With `is_shared`, which requires a valid lease, requests at one revision share one query.
        """

        async def look_up() -> VersionKey:
            revision = self._cache.revision
            with self._cache.track_lookup(ref):
                if is_shared:
                    query = self._run_deduplicated(
                        self._resolvers, self._read_version_key, ref, revision
                    )
                    query = asyncio.shield(query)
                else:
                    query = self._resolvers.run(self._read_version_key, ref, revision)
                result, ref_changes = await query
                self._cache.apply_changes(ref_changes)
                if isinstance(result, NotFound):
                    self._cache.mark_missing(ref, revision)
                    raise result
                self._cache.set_ref(ref, result, revision)
            return result

        return asyncio.create_task(look_up())

    async def _wait_for_store[Result](self, future: asyncio.Future[Result]) -> Result:
        """Wait for `future`. Raise `Unavailable` if the store becomes unreachable meanwhile."""
        try:
            return await self._lease.wait_while_reachable(future)
        except Unavailable:
            self._events["store_errors"] += 1
            raise

    def _run_deduplicated[Result](
        self, threads: ThreadPool, function: Callable[..., Result], *arguments: Hashable
    ) -> asyncio.Future[Result]:
        """Run `function` on `threads`, once for all concurrent calls with equal `arguments`."""

        def remove_finished(future: asyncio.Future[Result]) -> None:
            del self._in_flight[arguments]
            if not future.cancelled():
                future.exception()  # Mark it as retrieved, since no waiter may be left.

        if arguments not in self._in_flight:
            self._in_flight[arguments] = threads.run(function, *arguments)
            self._in_flight[arguments].add_done_callback(remove_finished)
        return self._in_flight[arguments]

    def _read_version_key(self, ref: Ref, since: int) -> tuple[VersionKey | NotFound, RefChanges]:
        """Return the version of `ref`, and then the changes after the revision `since`.

        The changes are at least as new as the version, so an older renewal cannot overwrite it.
        """
        result: VersionKey | NotFound
        try:
            result = self._store.read_single(lambda store: store.get_version_key(ref))
        except NotFound as error:
            result = error
        return result, self._store.read_single(lambda store: store.read_ref_changes(since))

    def _load_from_store(self, version_key: VersionKey) -> Normalizer:
        blob = self._store.read(
            lambda store: store.read_blob(Ref(version_key.name, version_key.version))
        )
        normalizer = load_stored_blob(blob).strip_for_serving()
        blob_bytes = len(blob)
        del blob  # With many groups, the blob and the warm-up each need hundreds of megabytes.
        normalizer.warm_up()
        self._cache.add_version(ResolvedRef(normalizer, version_key), blob_bytes)
        return normalizer


def load_stored_blob(blob: bytes) -> Normalizer:
    """Deserialize a `blob` from the store, with the limits for trusted data."""
    try:
        return normserve.loads(blob, limits=TRUSTED_LIMITS)
    except NormserveError as error:
        # This is a server error, unlike the 4xx that the same bytes would get in a request.
        raise NormserveError(f"The stored blob cannot be read. {error}") from error
