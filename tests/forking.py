"""Runs the `normserve` command in a process of its own, without the second that its imports take.

Each process is forked from one that has imported the service and done nothing else.
"""

import gc
import multiprocessing
import os
import runpy
import sys
from multiprocessing.context import ForkServerProcess
from pathlib import Path

multiprocessing.set_forkserver_preload(
    [
        "normserve_service.server.app",
        "normserve_service.cli",
        "normserve_service.server.runner",
        "normserve_client",
        "normserve.io.csv.reader",
        "chardet",
        "httpcore",
        "pandas",  # Arrow imports it wherever it is installed.
        "psycopg",
        "rich.console",
    ]
)


class ForkedCommand(ForkServerProcess):
    """A running command, with the methods of `Popen`. It appends its output to two files."""

    def __init__(self, arguments, directory, env, stdout, stderr):
        super().__init__(
            target=_run_command, args=(arguments, Path(directory).resolve(), env, stdout, stderr)
        )
        self.start()

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        assert self.exitcode is not None, f"The command still runs after {timeout} s."
        return self.exitcode


def _run_command(arguments, directory, env, stdout, stderr):
    gc.freeze()  # A collection would copy all the memory that this process shares.
    for path, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
    # multiprocessing has moved it to another descriptor, which uvicorn's workers would not get.
    sys.stdin = os.fdopen(0)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    runpy.run_module("normserve_service", run_name="__main__")
