"""Runs work that holds the GIL in child processes, where it cannot stall the event loop.

A thread does not help: one call of a JSON parser, or one garbage collection of the objects that it
has created, blocks all other threads for its entire duration.
"""

import asyncio
import inspect
import logging
import os
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from normserve.errors import Unavailable
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve_service.runtime import channel, child
from normserve_service.runtime.admission import RequestLimits
from normserve_service.runtime.child import CallbackRequest, ChildLimits, JobResult
from normserve_service.runtime.fork_server import ForkServer, can_import_kinds, is_connected
from normserve_service.runtime.threads import ThreadPool

# An idle child is terminated after this long, which frees its memory.
_IDLE_TIMEOUT_SECONDS = 10
# Threads are created on demand, one per busy child. The work queues limit that number.
_MAX_CHILDREN = 4096
_FORK_SERVER_CHECK_SECONDS = 1

logger = logging.getLogger(__name__)


class ChildProcessDiedError(Unavailable):
    """A child process was killed during a job."""


@dataclass(frozen=True)
class WorkerCallback:
    """An argument that the child can call, but that runs on the worker's event loop.

    The function may be a coroutine function, and the child then waits for its result.
    """

    function: Callable[..., Any]

    def __call__(self, *arguments: object) -> Any:
        raise TypeError("A WorkerCallback can only be called in a child process.")


class ProcessPool:
    """A worker's child processes. Create it before the worker has a store or busy threads."""

    def __init__(self, initialize: Callable[[], None]) -> None:
        """`initialize` prepares a new interpreter to replace the fork server. It is pickled."""
        self._initialize = initialize
        self._loop = asyncio.get_running_loop()
        self._fork_server = ForkServer.from_fork(child.serve_jobs) if hasattr(os, "fork") else None
        self._threads = ThreadPool("child", _MAX_CHILDREN)
        # The idle children, most recently used last, each with its idle timer.
        self._idle: dict[_ChildHandle, asyncio.TimerHandle] = {}
        self._mark_idle(self._start_child())

    async def run[**Arguments, Result](
        self,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Call the module-level `function` in a child process. Cancellation kills the child.

        The arguments and the result are copied, except for `WorkerCallback` and `RequestLimits`.
        The first normalizer in `args` is sent only if the child has not cached it.
        """
        normalizer = next((argument for argument in args if isinstance(argument, Normalizer)), None)
        handle = self._acquire_child(normalizer)
        try:
            if normalizer is not None and handle.normalizer_ref() is not normalizer:
                (await self._run_job(handle, partial(child.cache_normalizer, normalizer))).unwrap()
                handle.normalizer_ref = weakref.ref(normalizer)
            job_result = await self._run_job(handle, partial(function, *args, **kwargs))
        except BaseException as error:
            if isinstance(error, ChildProcessDiedError):
                logger.error("A child process has died during a job.")
            handle.terminate()
            raise
        if job_result.exceeds_memory_limit:
            handle.terminate()
        else:
            self._mark_idle(handle)
        result: Result = job_result.unwrap()
        return result

    def run_blocking[**Arguments, Result](
        self,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Like `run`, but blocking. Call it from a thread other than the event loop's."""
        coroutine = self.run(function, *args, **kwargs)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def supervise_fork_server(self) -> None:
        """Replace a dead fork server before a request needs it, until cancelled."""
        while True:
            await asyncio.sleep(_FORK_SERVER_CHECK_SECONDS)
            with suppress(OSError):
                self._replace_dead_fork_server()

    def close(self) -> None:
        for handle in list(self._idle):
            self._mark_busy(handle).terminate()
        self._threads.close()
        if self._fork_server:
            self._fork_server.close()

    async def _run_job(self, handle: _ChildHandle, job: Callable[[], object]) -> JobResult:
        """Send `job`, and serve the child's callback requests until it returns a result."""
        callbacks: list[Callable[..., Any]] = []
        message = await self._threads.run(handle.send_and_receive, job, callbacks)
        while isinstance(message, CallbackRequest):
            callback_result = await _run_callback(
                callbacks[message.callback_index], message.arguments
            )
            message = await self._threads.run(handle.send_and_receive, callback_result, callbacks)
        return message

    def _acquire_child(self, normalizer: Normalizer | None) -> _ChildHandle:
        """Return an idle child, preferably one that has cached `normalizer`, or a new one."""
        try:
            self._replace_dead_fork_server()
            return self._acquire_idle_child(normalizer) or self._start_child()
        except OSError as error:
            raise Unavailable(f"The server cannot start a process: {error}. Try again.") from error

    def _acquire_idle_child(self, normalizer: Normalizer | None) -> _ChildHandle | None:
        while self._idle:
            newest_first = reversed(self._idle)
            handle = self._mark_busy(
                max(newest_first, key=lambda candidate: candidate.normalizer_ref() is normalizer)
            )
            if handle.is_alive():
                return handle
            handle.terminate()
        return None

    def _start_child(self) -> _ChildHandle:
        worker_socket, child_socket = socket.socketpair()
        if self._fork_server:
            with child_socket:
                return _ChildHandle(
                    worker_socket,
                    partial(
                        self._fork_server.kill_child, self._fork_server.start_child(child_socket)
                    ),
                )
        threading.Thread(target=child.serve_jobs, args=[child_socket], daemon=True).start()
        return _ChildHandle(worker_socket, lambda: None)

    def _replace_dead_fork_server(self) -> None:
        if self._fork_server is None or self._fork_server.is_alive():
            return
        dead_server = self._fork_server
        if can_import_kinds():
            self._fork_server = ForkServer.from_new_interpreter(child.serve_jobs, self._initialize)
            logger.error("The fork server has died, and is being replaced.")
        else:
            self._fork_server = None
            logger.error(
                "The fork server has died. A new one cannot import the kinds that are defined in "
                "__main__ or in a function, so threads do its work until a restart."
            )
        dead_server.close()
        # Without their server, they could not be killed when a request is cancelled.
        for orphan in list(self._idle):
            self._mark_busy(orphan).terminate()

    def _mark_idle(self, handle: _ChildHandle) -> None:
        self._idle[handle] = self._loop.call_later(
            _IDLE_TIMEOUT_SECONDS, self._retire_child, handle
        )

    def _mark_busy(self, handle: _ChildHandle) -> _ChildHandle:
        self._idle.pop(handle).cancel()
        return handle

    def _retire_child(self, handle: _ChildHandle) -> None:
        if len(self._idle) > 1:  # Keep the last one, with the modules that it has imported.
            self._mark_busy(handle).terminate()


class _ChildHandle:
    """The worker's handle to one child process."""

    def __init__(self, connection: socket.socket, kill: Callable[[], None]) -> None:
        self._connection, self._kill = connection, kill
        # A weak reference to the normalizer that the child has cached.
        self.normalizer_ref: Callable[[], Normalizer | None] = lambda: None

    def send_and_receive(
        self, message: object, callbacks: list[Callable[..., Any]]
    ) -> CallbackRequest | JobResult:
        """Send `message` and return the reply. Each `WorkerCallback` is appended to `callbacks`."""

        def reduce(value: object) -> Any:
            if isinstance(value, WorkerCallback):
                callbacks.append(value.function)
                return partial, (child.call_worker, len(callbacks) - 1)
            if isinstance(value, RequestLimits):
                base_limits = Limits(
                    **{field.name: getattr(value, field.name) for field in fields(Limits)}
                )
                return ChildLimits, (base_limits, WorkerCallback(value.acquire_memory))
            if isinstance(value, Normalizer) and value is self.normalizer_ref():
                return child.get_cached_normalizer, ()
            return NotImplemented

        try:
            channel.send_message(self._connection, message, reduce)
            reply: CallbackRequest | JobResult = channel.receive_message(self._connection)
        except (EOFError, OSError) as error:
            raise ChildProcessDiedError(
                "The child process for this request has died. The server may be short of memory. "
                "Try again."
            ) from error
        return reply

    def is_alive(self) -> bool:
        """Return whether an idle child is still running."""
        return is_connected(self._connection)

    def terminate(self) -> None:
        self._kill()
        with suppress(OSError):  # This wakes a thread that waits for the child.
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


async def _run_callback(callback: Callable[..., Any], arguments: tuple[object, ...]) -> JobResult:
    try:
        value = callback(*arguments)
        return JobResult(await value if inspect.isawaitable(value) else value)
    except Exception as error:
        return JobResult.from_error(error)
