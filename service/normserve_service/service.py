"""The per-worker state that all routes share."""

import os
from datetime import timedelta
from threading import Event
from typing import NamedTuple

from normserve.drift.sampler import Sampler
from normserve.errors import Unauthorized, Unavailable
from normserve_service.access import AccessControl, Identity, Session
from normserve_service.drift.recorder import DriftRecorder
from normserve_service.drift.reports import DriftReporter
from normserve_service.runtime.admission import AdmissionController, RequestLimits, WorkQueues
from normserve_service.runtime.metrics import Metrics
from normserve_service.runtime.processes import ProcessPool
from normserve_service.runtime.threads import ThreadPool
from normserve_service.serving.registry import Registry
from normserve_service.settings import Settings
from normserve_service.store import open_database
from normserve_service.store.records import VersionKey
from normserve_service.store.store import Store


class Service(NamedTuple):
    """One worker's settings, store, caches, counters, threads and child processes."""

    settings: Settings
    access: AccessControl
    admission: AdmissionController
    metrics: Metrics
    registry: Registry
    sampler: Sampler[VersionKey]
    recorder: DriftRecorder
    reports: DriftReporter
    # A FastAPI route gets a copy of the service with the limits of its request.
    limits: RequestLimits
    queues: WorkQueues
    # For work that holds the GIL, and for applies that are large but release it.
    processes: ProcessPool
    apply_threads: ThreadPool
    # Set once the store is open and the preloads are loaded.
    started: Event
    # Set on a stop signal. The worker may keep serving while it drains.
    stopping: Event

    @staticmethod
    def open(settings: Settings, processes: ProcessPool) -> Service:
        access = AccessControl(settings)
        admission = AdmissionController(settings.max_in_flight_bytes, settings.max_concurrent_fits)
        store = Store(open_database(settings.store.get_secret_value()))
        metrics = Metrics(admission, settings.metrics_folder if settings.workers > 1 else None)
        registry = Registry(store, metrics.events, cache_bytes=settings.cache_bytes)
        sampler = Sampler[VersionKey](enabled=settings.drift)
        retention = settings.drift_retention_seconds
        queues = WorkQueues(max(2, min(8, os.cpu_count() or 1)))
        return Service(
            settings,
            access,
            admission,
            metrics,
            registry,
            sampler,
            DriftRecorder(sampler, registry, store, retention),
            DriftReporter(registry, processes, access, retention),
            RequestLimits(settings.to_limits(), admission, is_on_event_loop=False),
            queues,
            processes,
            ThreadPool("apply", queues.max_concurrent_bodies),
            Event(),
            Event(),
        )

    def check_ready(self) -> None:
        if not self.started.is_set():
            raise Unavailable("This replica has not opened its store, or loaded its preloads, yet.")
        if self.stopping.is_set():
            raise Unavailable("This replica is about to stop.")

    async def sign_out(self, identity: Identity) -> None:
        """End the session of `identity`, if any.

        After this returns, no replica accepts its cookie.
        """
        if identity.session:
            await self.registry.end_session(*identity.session)

    async def check_signed_in(self, session: Session) -> None:
        if await self.registry.read(lambda store: store.ended_sessions.contains(session.id)):
            raise Unauthorized("This sign-in has ended. Sign in again.")

    @property
    def fit_idle_timeout(self) -> timedelta:
        return timedelta(seconds=self.settings.fit_idle_seconds)

    def create_request_limits(self, *, is_on_event_loop: bool = False) -> RequestLimits:
        return RequestLimits(self.limits, self.admission, is_on_event_loop)

    async def close(self) -> None:
        await self.recorder.close()
        self.reports.close()
        self.apply_threads.close()
        self.processes.close()
        self.registry.close()
        self.metrics.publish()
