"""A worker's cache of loaded versions and of ref mappings, and its eviction policy."""

import asyncio
import math
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from normserve.normalizer import Normalizer
from normserve.refs import Ref
from normserve.utils.cache import BoundedCache
from normserve_service.store.records import VersionKey
from normserve_service.store.revisions import RefChanges

# Doubling an entry's use count raises its priority as much as this many seconds of recency.
_SECONDS_PER_DOUBLING = 30.0
# Use counts are kept for this many evicted keys, so that a popular key can regain its entry.
_MAX_EVICTED_KEYS = 4096
# Above this entry count, several entries are evicted at once, since eviction sorts all of them.
_BATCH_EVICTION_THRESHOLD = 256


@dataclass(slots=True, eq=False)
class _Entry[Value]:
    value: Value
    nbytes: int
    use_count: int
    used_at: float

    def get_priority(self) -> float:
        return self.used_at + _SECONDS_PER_DOUBLING * math.log2(1 + self.use_count)


class UsageCache[Key: Hashable, Value]:
    """A cache of up to `max_bytes` that evicts by frequency and recency of use.

    A new entry never evicts one of higher priority. Two entries that do not fit are kept beyond the
    limit: the newest, and the one of highest priority that was used more than once. So even an
    entry larger than `max_bytes` is not rebuilt for each use. A hit takes no lock.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._free_bytes = max_bytes, max_bytes
        self._entries: dict[Key, _Entry[Value]] = {}
        self._overflow_keys: set[Key] = set()
        self._evicted_use_counts: BoundedCache[Key, int] = BoundedCache(_MAX_EVICTED_KEYS)
        self._lock = threading.Lock()

    def list_keys(self) -> list[Key]:
        with self._lock:
            return list(self._entries)

    def peek(self, key: Key) -> Value | None:
        """Return the value of `key` or None, without recording a use."""
        entry = self._entries.get(key)
        return None if entry is None else entry.value

    def get(self, key: Key) -> Value | None:
        """Return the value of `key` or None, and record a use."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry.use_count += 1
        entry.used_at = monotonic()
        return entry.value

    def put(self, key: Key, value: Value, nbytes: int) -> None:
        """Add an entry of `nbytes`, or replace the value of `key` with one of the same size."""
        with self._lock:
            if entry := self._entries.get(key):
                entry.value = value
                return
            use_count = self._evicted_use_counts.get(key) or 0
            self._entries[key] = _Entry(value, nbytes, use_count, monotonic())
            self._free_bytes -= nbytes
            if self._free_bytes < 0:
                self._evict(newest_key=key)

    def transfer_uses(self, source_key: Key, target_key: Key) -> None:
        """Move half of the use count of `source_key` to its successor `target_key`."""
        if (source := self._entries.get(source_key)) and (target := self._entries.get(target_key)):
            half = source.use_count // 2
            source.use_count -= half
            target.use_count += half

    def _evict(self, newest_key: Key) -> None:
        entries = self._entries
        free_bytes = self._max_bytes
        unfitting_keys = []
        headroom_bytes = self._max_bytes // 16 if len(entries) > _BATCH_EVICTION_THRESHOLD else 0
        for key, entry in sorted(entries.items(), key=lambda item: -item[1].get_priority()):
            if entry.nbytes <= free_bytes - headroom_bytes:
                free_bytes -= entry.nbytes
            else:
                unfitting_keys.append(key)
        reused_keys = [
            key for key in unfitting_keys if key != newest_key and entries[key].use_count > 1
        ]
        self._free_bytes = free_bytes
        self._overflow_keys = {newest_key, *reused_keys[:1]}.intersection(unfitting_keys)
        for key in unfitting_keys:
            if key not in self._overflow_keys:
                self._evicted_use_counts.put(key, entries.pop(key).use_count, 1)


_REF_ENTRY_BYTES, _MAX_REF_CACHE_BYTES = 1024, 32 * 2**20


class ResolvedRef(NamedTuple):
    """The loaded version that a ref resolves to."""

    normalizer: Normalizer
    version_key: VersionKey
    # Whether the store is unavailable, so that the ref may have moved since it was read.
    stale: bool = False

    @property
    def version(self) -> int:
        return self.version_key.version


class VersionCache:
    """Caches versions and ref mappings. No mapping is older than `revision`.

    Refs are accessed only on the event loop. Versions may also be added from threads.
    """

    def __init__(self, max_bytes: int) -> None:
        # The revision at which each ref was read, and its version, or None if it had none.
        self._refs: UsageCache[Ref, tuple[int, VersionKey | None]] = UsageCache(
            _MAX_REF_CACHE_BYTES
        )
        self._versions: UsageCache[VersionKey, ResolvedRef] = UsageCache(max_bytes)
        self._pending_lookups: Counter[Ref] = Counter()
        # The version of each preloaded ref, exempt from eviction.
        self.preloaded: dict[Ref, ResolvedRef | None] = {}
        # The refs whose new version has to be loaded, each with its previous version.
        self.moved_refs: dict[Ref, VersionKey | None] = {}
        # The store's revision up to which all changes have been applied.
        self.revision = -1
        # Set when a ref is added to `moved_refs`.
        self.ref_moved = asyncio.Event()

    def peek_version(self, version_key: VersionKey) -> ResolvedRef | None:
        """Return the version if it is loaded. Versions are immutable, so it cannot be stale."""
        return self._versions.peek(version_key) or self._find_preloaded_version(version_key)

    def get_version(self, version_key: VersionKey) -> ResolvedRef | None:
        """Like `peek_version`, but record a use."""
        return self._versions.get(version_key) or self._find_preloaded_version(version_key)

    def resolve_at_revision(self, ref: Ref, revision: int) -> ResolvedRef | None:
        """Return the loaded version of `ref` if its mapping was read at `revision` or later."""
        entry = self._refs.get(ref)
        if entry and entry[1] and revision <= entry[0] <= self.revision:
            return self.get_version(entry[1])
        return None

    def get_last_known(self, ref: Ref) -> ResolvedRef | None:
        """Return the loaded version of `ref` as of `self.revision`, for use in an outage."""
        if entry := self._refs.peek(ref):
            return entry[1] and self.peek_version(entry[1])
        same_version = (
            resolved
            for resolved in self.preloaded.values()
            if resolved and ref[:2] == resolved.version_key[:2]
        )
        return self.preloaded.get(ref) or next(same_version, None)

    def add_version(self, resolved: ResolvedRef, blob_bytes: int) -> None:
        # Some kinds keep a second copy of their parameters, in the layout of their kernel.
        estimated_bytes = 4096 + 2 * blob_bytes + 64 * len(resolved.normalizer.columns or ())
        self._versions.put(resolved.version_key, resolved, estimated_bytes)

    @contextmanager
    def track_lookup(self, ref: Ref) -> Iterator[None]:
        """Apply changes to `ref` during its lookup, so that a late result cannot undo them."""
        self._pending_lookups[ref] += 1
        try:
            yield
        finally:
            self._pending_lookups[ref] -= 1
            if not self._pending_lookups[ref]:
                del self._pending_lookups[ref]

    def set_ref(self, ref: Ref, version_key: VersionKey | None, revision: int) -> None:
        """Record the version of `ref` at `revision`, unless a later revision's is recorded."""
        known_revision, previous = self._refs.peek(ref) or (-1, None)
        if revision < known_revision <= self.revision:
            return
        self._refs.put(ref, (revision, version_key), _REF_ENTRY_BYTES)
        if version_key is not None and ref.version is None:
            # Callers revert with the version number that apply returned, also in an outage.
            self.set_ref(Ref(ref.name, version_key.version), version_key, revision)
        if ref in self.preloaded:
            self.preloaded[ref] = version_key and self.peek_version(version_key)
        was_loaded = ref in self.preloaded or (previous and self.peek_version(previous))
        if version_key and version_key != previous and was_loaded:
            self.moved_refs.setdefault(ref, previous)
            self.ref_moved.set()

    def mark_missing(self, ref: Ref, revision: int) -> None:
        """Record that `ref` does not exist. An unknown ref gets no entry."""
        if ref in self.preloaded or self._refs.peek(ref):
            self.set_ref(ref, None, revision)

    def mark_loaded(self, ref: Ref, resolved: ResolvedRef) -> None:
        """Complete the move of `ref` to `resolved`, unless it has moved again since."""
        entry = self._refs.peek(ref)
        if entry and entry[1] == resolved.version_key:
            if previous := self.moved_refs.pop(ref, None):
                self._versions.transfer_uses(previous, resolved.version_key)
            if ref in self.preloaded:
                self.preloaded[ref] = resolved

    def apply_changes(self, changes: RefChanges) -> None:
        """Update the refs of the changed names, and advance `revision`."""
        if changes.revision < changes.since:
            # The database was restored to an earlier state, so any ref may have changed.
            self.revision = changes.revision
            self.moved_refs = dict.fromkeys(self._list_refs()) | self.moved_refs
        elif changes.revision > self.revision:
            self.revision = changes.revision
            for ref in self._list_refs() if changes.refs_by_name else ():
                if (refs := changes.refs_by_name.get(ref.name)) is not None:
                    self.set_ref(ref, refs.get(ref), changes.revision)

    def _list_refs(self) -> list[Ref]:
        return [*self._refs.list_keys(), *self.preloaded, *self._pending_lookups]

    def _find_preloaded_version(self, version_key: VersionKey) -> ResolvedRef | None:
        return next(
            (
                resolved
                for resolved in self.preloaded.values()
                if resolved and resolved.version_key == version_key
            ),
            None,
        )
