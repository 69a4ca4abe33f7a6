"""Reads stored aggregates, and caches drift summaries of a fair selection of versions in use."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

from normserve.drift.policy import Policy
from normserve.errors import NormserveError, NotFound, Unavailable
from normserve.refs import Ref
from normserve_service.access import AccessControl, Identity
from normserve_service.drift.inputs import FAULT_GRACE_SECONDS, DriftSummary, WindowInputs
from normserve_service.drift.windows import DEFAULT_WINDOW, Window, parse_duration
from normserve_service.runtime.processes import ChildProcessDiedError, ProcessPool
from normserve_service.serving.registry import Registry, load_stored_blob
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.records import VersionKey

# Bounds the labels of the gauges, and the work of computing them.
MAX_VERSIONS_PER_TEAM = 100
# The TTL of the summaries is this multiple of their total computation time, up to a minute.
_OVERVIEW_TTL_FACTOR = 20
_MAX_OVERVIEW_TTL_SECONDS = 60
# How long a scrape or the list page waits for a refresh.
_OVERVIEW_WAIT_SECONDS = 0.5
_MAX_SUMMARY_AGE_SECONDS = 600

logger = logging.getLogger(__name__)


def select_versions(
    recently_used: list[tuple[VersionKey, str | None]], get_team: Callable[[str], Hashable]
) -> tuple[list[VersionKey], Counter[str]]:
    """Return the selected versions, and the number of omitted versions of each name.

    `recently_used` has each version with its actor, the most recent first. Versions belong to one
    team if they have the same actor and `get_team` returns the same for their names. Within a team,
    every name gets one version before any name gets a second.
    """
    get_team = cache(get_team)
    version_counts: Counter[tuple[Hashable, str]] = Counter()
    ranked_by_team: defaultdict[Hashable, list[tuple[int, VersionKey]]] = defaultdict(list)
    for version_key, actor in recently_used:
        team = actor, get_team(version_key.name)
        ranked_by_team[team].append((version_counts[team, version_key.name], version_key))
        version_counts[team, version_key.name] += 1

    selected: list[VersionKey] = []
    omitted_counts: Counter[str] = Counter()
    for ranked in ranked_by_team.values():
        version_keys = [version_key for _, version_key in sorted(ranked, key=lambda pair: pair[0])]
        selected += version_keys[:MAX_VERSIONS_PER_TEAM]
        omitted_counts.update(
            version_key.name for version_key in version_keys[MAX_VERSIONS_PER_TEAM:]
        )
    return selected, omitted_counts


class _CachedSummary(NamedTuple):
    """A summary, with the fields that determine when it is recomputed."""

    # None if the evaluation failed.
    summary: DriftSummary | None
    policy: Policy
    # The monotonic time of the computation, and its duration.
    computed_at: float
    seconds: float


class DriftReporter:
    """Reads the stored aggregates for one worker, and caches their latest summaries."""

    def __init__(
        self,
        registry: Registry,
        processes: ProcessPool,
        access: AccessControl,
        retention_seconds: int,
    ) -> None:
        self._registry, self._processes, self._retention = registry, processes, retention_seconds
        self._access = access
        self._summaries: dict[VersionKey, _CachedSummary] = {}
        self._omitted_counts: Counter[str] = Counter()
        self._refresh_task: asyncio.Task[None] | None = None

    async def read_inputs(self, version_key: VersionKey, window: str) -> WindowInputs:
        parsed = Window.parse(window, self._retention)

        def read(store: ReadTransaction) -> WindowInputs:
            rows = store.drift.list_buckets_since(
                version_key, parsed.width, time.time() - parsed.seconds
            )
            return WindowInputs(rows, parsed, store.drift_policies.get(version_key.name))

        return await self._registry.read(read)

    async def list_used_versions(self, name: str) -> list[int]:
        """Return the versions of a name that have had inputs within the default window."""
        seconds, width = Window.parse(self.default_window, self._retention)
        since = time.time() - seconds
        return await self._registry.read(
            lambda store: store.drift.list_used_versions(name, width, since)
        )

    @property
    def default_window(self) -> str:
        is_retained = self._retention >= parse_duration(DEFAULT_WINDOW)
        return DEFAULT_WINDOW if is_retained else f"{self._retention}s"

    async def get_overview(self) -> dict[VersionKey, DriftSummary]:
        """Return summaries of the most recently used versions, or {} if the store is down.

        They are refreshed in the background. If that times out, the previous ones are returned.
        """
        self._refresh_task = self._refresh_task or asyncio.create_task(self._refresh())
        await asyncio.wait([self._refresh_task], timeout=_OVERVIEW_WAIT_SECONDS)
        oldest = time.monotonic() - _MAX_SUMMARY_AGE_SECONDS
        return {
            version_key: cached.summary
            for version_key, cached in self._summaries.items()
            if cached.summary and cached.computed_at > oldest
        }

    def count_omitted_versions(self, identity: Identity) -> int:
        """Count the versions in use that `identity` can access and `get_overview` omits."""
        return sum(
            count for name, count in self._omitted_counts.items() if identity.can_access(name)
        )

    def close(self) -> None:
        if self._refresh_task:
            self._refresh_task.cancel()

    async def _refresh(self) -> None:
        """Evaluate each version whose summary is missing, expired or for a different policy."""
        try:
            policies, self._omitted_counts = await self._registry.read(self._select_versions)
            summaries = self._summaries = {
                version_key: cached
                for version_key, cached in self._summaries.items()
                if version_key in policies
            }
            ttl_seconds = _OVERVIEW_TTL_FACTOR * sum(
                cached.seconds for cached in summaries.values()
            )
            oldest = time.monotonic() - min(ttl_seconds, _MAX_OVERVIEW_TTL_SECONDS)
            for version_key, policy in policies.items():
                previous = summaries.get(version_key)
                if previous is None or previous.computed_at < oldest or previous.policy != policy:
                    summaries[version_key] = await self._evaluate_version(version_key, policy)
        except NormserveError:
            self._summaries = {}
        finally:
            self._refresh_task = None

    def _select_versions(
        self, store: ReadTransaction
    ) -> tuple[dict[VersionKey, Policy], Counter[str]]:
        seconds, width = Window.parse(self.default_window, self._retention)
        recently_used = store.drift.list_recently_used(width, time.time() - seconds)
        version_keys, omitted_counts = select_versions(recently_used, self._access.get_team)
        policies = store.drift_policies.get_many({version_key.name for version_key in version_keys})
        return {
            version_key: policies[version_key.name] for version_key in version_keys
        }, omitted_counts

    async def _evaluate_version(self, version_key: VersionKey, policy: Policy) -> _CachedSummary:
        """Evaluate one version. A failure is logged, and does not affect other versions."""
        started_at = time.monotonic()
        ref = Ref(version_key.name, version_key.version)
        summary = None
        try:
            # The child process loads the blob, so that a scrape evicts nothing from the worker's
            # cache.
            blob = await self._registry.read(lambda store: store.read_blob(ref))
            inputs = await self.read_inputs(version_key, self.default_window)
            summary = await self._processes.run(
                _compute_summary, blob, inputs._replace(policy=policy)
            )
        except NotFound:
            pass  # It was deleted concurrently.
        except Exception as error:
            if isinstance(error, Unavailable) and not isinstance(error, ChildProcessDiedError):
                raise
            if version_key not in self._summaries or self._summaries[version_key].summary:
                logger.exception(
                    "%s@%d cannot be evaluated, and has no drift gauges.", *version_key[:2]
                )
        now = time.monotonic()
        return _CachedSummary(summary, policy, now, now - started_at)


def _compute_summary(blob: bytes, inputs: WindowInputs) -> DriftSummary:
    return DriftSummary.from_report(
        inputs.evaluate(load_stored_blob(blob)), time.time() - FAULT_GRACE_SECONDS
    )
