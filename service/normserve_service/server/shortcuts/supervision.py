"""Makes uvicorn's supervisor notice a worker that exits during a health check.

uvicorn waits out the whole timeout for the answer to its ping, even if the worker is gone.
"""

from time import monotonic

from uvicorn.supervisors import multiprocess

_POLL_SECONDS = 0.1


class WorkerProcess(multiprocess.Process):
    def is_alive(self, timeout: float = 5) -> bool:
        """Return whether the worker answers a ping within `timeout`, or False once it exits."""
        deadline = monotonic() + timeout
        try:
            self.parent_conn.send(b"ping")
            while self.process.is_alive() and monotonic() < deadline:
                if self.parent_conn.poll(_POLL_SECONDS):
                    self.parent_conn.recv()
                    return True
        except OSError, EOFError:
            pass
        return False


def install_worker_process_class() -> None:
    """Make the supervisor use `WorkerProcess`. uvicorn has no setting for the class."""
    multiprocess.Process = WorkerProcess  # type: ignore[misc]
