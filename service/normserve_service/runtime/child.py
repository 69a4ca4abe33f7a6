"""The main loop of a child process, which runs its worker's jobs one at a time."""

import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from normserve.errors import NormserveError
from normserve.limits import Limits, MemoryCategory
from normserve.normalizer import Normalizer
from normserve_service.runtime import channel
from normserve_service.runtime.admission import RequestLimits
from normserve_service.runtime.fork_server import get_peak_memory_bytes

_MAX_GROWTH_BYTES = 192 * 2**20


class JobResult(NamedTuple):
    """The return value or the exception of a job."""

    value: Any = None
    error: Exception | None = None
    # Whether the child has grown so much that it should be terminated to free its memory.
    exceeds_memory_limit: bool = False

    @staticmethod
    def from_error(error: Exception) -> JobResult:
        """Wrap `error` in a picklable result. An unexpected error keeps its traceback as text."""
        if isinstance(error, NormserveError):
            return JobResult(error=error)
        return JobResult(error=RuntimeError("".join(traceback.format_exception(error))))

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class CallbackRequest(NamedTuple):
    """A child's request to call a `WorkerCallback` in the worker."""

    callback_index: int
    arguments: tuple[Any, ...]


class ChildLimits(RequestLimits):
    """A request's limits in a child process. Reservations are forwarded to the worker."""

    _acquire_in_worker: Callable[[MemoryCategory, int], None]

    def __init__(
        self, limits: Limits, acquire_in_worker: Callable[[MemoryCategory, int], None]
    ) -> None:
        vars(self).update(
            vars(limits), is_on_event_loop=False, _reserved={}, _acquire_in_worker=acquire_in_worker
        )

    def check_size(self, category: MemoryCategory, nbytes: int, subject: str = "The body") -> None:
        Limits.check_size(self, category, nbytes, subject)

    def announce_work(self, cost: int, *, holds_gil: bool = False) -> None:
        """Nothing else runs in a child, so work may take any time."""

    def acquire_memory(self, category: MemoryCategory, nbytes: int) -> None:
        if nbytes > (reserved_bytes := self._reserved.get(category, 0)):
            # A round trip to the worker is slow, so over-reserve when growing in small steps.
            nbytes = max(nbytes, reserved_bytes + reserved_bytes // 16)
            self._acquire_in_worker(category, nbytes)
            self._reserved[category] = nbytes


# The child's connection and normalizer. Thread-local, since without fork a child is a thread.
_child_state = threading.local()


def serve_jobs(connection: socket.socket) -> None:
    """Run each job from `connection` and send its result, until the worker disconnects."""
    _child_state.connection = connection
    max_memory_bytes = get_peak_memory_bytes() + _MAX_GROWTH_BYTES
    with connection, suppress(EOFError, ConnectionError):
        while True:
            result = _run_job(channel.receive_message(connection))
            channel.send_message(
                connection,
                result._replace(exceeds_memory_limit=get_peak_memory_bytes() > max_memory_bytes),
            )
            del result


def _run_job(job: Callable[[], object]) -> JobResult:
    try:
        return JobResult(job())
    except Exception as error:
        return JobResult.from_error(error)


def call_worker(callback_index: int, *arguments: object) -> Any:
    """Call the job's callback at `callback_index` in the worker, and return its result."""
    channel.send_message(_child_state.connection, CallbackRequest(callback_index, arguments))
    return channel.receive_message(_child_state.connection).unwrap()


def cache_normalizer(normalizer: Normalizer) -> None:
    """Cache `normalizer`, and with it its plans, for the following jobs."""
    _child_state.normalizer = normalizer


def get_cached_normalizer() -> Normalizer:
    normalizer: Normalizer = _child_state.normalizer
    return normalizer
