"""Stops a worker whose supervisor has died, and reports a worker's failed start to it."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

_FAILURE_FILE = "failed"

logger = logging.getLogger(__name__)


def record_startup_failure(shared_directory: Path) -> None:
    """Record that a worker cannot start. uvicorn's supervisor then stops, but with status 0."""
    (shared_directory / _FAILURE_FILE).touch()


def has_startup_failure(shared_directory: Path) -> bool:
    return (shared_directory / _FAILURE_FILE).exists()


def watch_supervisor(grace_seconds: float) -> None:
    """If the supervisor exits, stop as on SIGTERM, and force an exit after `grace_seconds`."""
    if (supervisor := multiprocessing.parent_process()) is None:
        return

    def stop_on_supervisor_exit() -> None:
        supervisor.join()
        logger.warning("The supervisor has died, so this worker stops.")
        os.kill(os.getpid(), signal.SIGTERM)
        # No supervisor is left to kill a worker that hangs.
        time.sleep(grace_seconds + 1)
        os._exit(1)

    threading.Thread(
        target=stop_on_supervisor_exit, name="normserve-supervisor", daemon=True
    ).start()
