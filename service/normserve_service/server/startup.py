"""Worker startup: opens the store and loads the preloads, retrying while it is unavailable."""

import asyncio
import logging
import os
import signal
from pathlib import Path
from typing import NoReturn

from uvicorn.config import STARTUP_FAILURE

from normserve.errors import NormserveError, UnsupportedFormat
from normserve.refs import Ref
from normserve_service.runtime.supervisor import record_startup_failure
from normserve_service.service import Service
from normserve_service.store.database import StoreMisconfiguredError, StoreUnavailableError

_RETRY_SECONDS = 0.5

logger = logging.getLogger(__name__)


async def start_worker(service: Service) -> None:
    """Try to get ready once. Raise a permanent error, unless the replica is already running.

    A worker's failed start stops all workers, including those that still serve from their caches.
    """
    try:
        await _open_store_and_preload(service)
    except NormserveError as error:
        is_replica_running = _has_replica_started(service)
        if not (is_replica_running or isinstance(error, StoreUnavailableError)):
            raise
        logger.warning("A worker waits for the store: %s", error)
        if is_replica_running:
            # A replacement worker must not listen yet: it would reject refs that the other workers
            # have cached. uvicorn's handler would defer a signal until startup is complete.
            handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
            await wait_until_ready(service)
            signal.signal(signal.SIGTERM, handler)


async def wait_until_ready(service: Service) -> None:
    """Retry until ready, and log each new error. A permanent one stops a starting replica."""
    last_error_message = ""
    while not service.started.is_set():
        await asyncio.sleep(_RETRY_SECONDS)
        try:
            await _open_store_and_preload(service)
        except NormserveError as error:
            is_permanent = isinstance(error, StoreMisconfiguredError | UnsupportedFormat)
            if is_permanent and not _has_replica_started(service):
                _stop_replica(service, error)
            if not isinstance(error, StoreUnavailableError) and str(error) != last_error_message:
                last_error_message = str(error)
                logger.error("A worker cannot get ready: %s", last_error_message)


def _stop_replica(service: Service, error: NormserveError) -> NoReturn:
    logger.error("A worker stops, because it cannot use the store: %s", error)
    # No worker has been ready, so there are no requests to drain. With this status, uvicorn's
    # supervisor stops too, instead of replacing the worker.
    if marker_path := _get_ready_marker_path(service):
        record_startup_failure(marker_path.parent)
    os._exit(STARTUP_FAILURE)


def _has_replica_started(service: Service) -> bool:
    marker_path = _get_ready_marker_path(service)
    return marker_path is not None and marker_path.exists()


async def _open_store_and_preload(service: Service) -> None:
    await service.registry.open(service.settings.lease_ms)
    await service.registry.preload(map(Ref.parse, service.settings.get_list("preload")))
    service.started.set()
    if marker_path := _get_ready_marker_path(service):
        marker_path.touch()


def _get_ready_marker_path(service: Service) -> Path | None:
    """Return the path of the file that marks that a worker of this replica has been ready."""
    metrics_directory = service.settings.metrics_folder
    return (
        metrics_directory / "started"
        if metrics_directory and service.settings.workers > 1
        else None
    )
