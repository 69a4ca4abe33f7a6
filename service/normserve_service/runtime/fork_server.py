"""Forks child processes from a copy of the worker made before it had threads or a store.

A running worker cannot fork safely: its threads hold locks, and its SQLite connections must not be
shared. So it forks once at startup, and that copy forks all children. A child thus starts in
milliseconds, with the kernels loaded and with any kinds that the program has registered. If the
fork server is killed, a new interpreter replaces it.
"""

import itertools
import logging
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from normserve.kinds import KINDS

# A child id. With an attached descriptor it means "start", and without one "kill".
_COMMAND = struct.Struct("Q")
_RUN_PICKLED_CALL = "import pickle, sys; pickle.load(sys.stdin.buffer)()"

logger = logging.getLogger(__name__)


class ForkServer:
    """The process that starts and kills a worker's children. They all exit with the worker."""

    def __init__(self, control_socket: socket.socket, wait_for_exit: Callable[[], object]) -> None:
        self._control_socket, self._wait_for_exit = control_socket, wait_for_exit
        self._child_ids = itertools.count()

    @staticmethod
    def from_fork(serve: Callable[[socket.socket], None]) -> ForkServer:
        """Fork the server. Each of its children will run `serve` on its connection."""
        control_socket, server_socket = socket.socketpair()
        with server_socket:
            pid = _fork(lambda _: _serve_fork_requests(server_socket, serve), server_socket)
        return ForkServer(control_socket, partial(os.waitpid, pid, 0))

    @staticmethod
    def from_new_interpreter(
        serve: Callable[[socket.socket], None], initialize: Callable[[], None]
    ) -> ForkServer:
        """Start the server without forking. Commands are queued until `initialize` has returned."""
        control_socket, server_socket = socket.socketpair()
        with server_socket:
            call = partial(_run_replacement, server_socket.fileno(), serve, initialize, KINDS)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _RUN_PICKLED_CALL],
                stdin=subprocess.PIPE,
                pass_fds=[server_socket.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        if stdin := process.stdin:
            with suppress(BrokenPipeError), stdin:  # `is_alive` reports an early exit.
                stdin.write(pickle.dumps(call))
        return ForkServer(control_socket, process.wait)

    def is_alive(self) -> bool:
        return is_connected(self._control_socket)

    def start_child(self, connection: socket.socket) -> int:
        """Start a child that serves `connection`, and return its id."""
        child_id = next(self._child_ids)
        socket.send_fds(self._control_socket, [_COMMAND.pack(child_id)], [connection.fileno()])
        return child_id

    def kill_child(self, child_id: int) -> None:
        with suppress(OSError):  # Without its server, a child exits when its connection closes.
            self._control_socket.sendall(_COMMAND.pack(child_id))

    def close(self) -> None:
        self._control_socket.close()
        with suppress(ChildProcessError):
            self._wait_for_exit()


def can_import_kinds() -> bool:
    """Return whether a new interpreter can import every registered kind."""
    return not any(
        kind.__module__ in ("__main__", "__mp_main__") or "<locals>" in kind.__qualname__
        for kind in KINDS.values()
    )


def get_peak_memory_bytes() -> int:
    """Return this process's peak resident memory, or 0 on a system without fork."""
    if not hasattr(os, "fork"):
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _run_replacement(
    control_descriptor: int,
    serve: Callable[[socket.socket], None],
    initialize: Callable[[], None],
    kinds: dict[str, Any],
) -> None:
    KINDS.update(kinds)
    initialize()
    _serve_fork_requests(socket.socket(fileno=control_descriptor), serve)


def _serve_fork_requests(
    control_socket: socket.socket, serve: Callable[[socket.socket], None]
) -> None:
    """Start and kill children on commands from `control_socket`, until the worker disconnects."""
    # A signal to the process group must not kill jobs that the worker is still draining.
    signal.set_wakeup_fd(-1)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    # Only this process reaps the children, so none of these pids can have been reused.
    pids_by_child_id: dict[int, int] = {}
    try:
        while (command := socket.recv_fds(control_socket, _COMMAND.size, 1))[0]:
            [child_id] = _COMMAND.unpack(command[0])
            descriptors = command[1]
            if descriptors:
                # If the fork fails, the worker sees a closed connection.
                with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):
                    pids_by_child_id[child_id] = _fork(serve, connection)
            elif child_id in pids_by_child_id:
                _kill_and_reap(pids_by_child_id.pop(child_id))
    finally:
        for pid in pids_by_child_id.values():
            _kill_and_reap(pid)


def _fork(run: Callable[[socket.socket], None], connection: socket.socket) -> int:
    """Call `run` in a new process that inherits only `connection` and the standard streams."""
    # Python warns if other threads exist, but those that exist this early are idle.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if pid := os.fork():
            return pid
    try:
        os.closerange(3, connection.fileno())
        os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        run(connection)
    except Exception:
        logger.exception("A child process failed.")
    finally:
        os._exit(0)


def _kill_and_reap(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def is_connected(connection: socket.socket) -> bool:
    """Return whether the peer of `connection` is still connected. It must not be sending."""
    connection.setblocking(False)
    try:
        connection.recv(1)
    except BlockingIOError:
        connection.setblocking(True)
        return True
    except OSError:
        pass
    return False
