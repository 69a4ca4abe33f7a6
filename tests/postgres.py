"""A real PostgreSQL server on loopback, in a temporary directory."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support import find_free_port, skip_unless_available, wait_until

_SHARED_MEMORY_DIRECTORY = "/dev/shm"


def _find_bin_directory():
    # Debian keeps them off the PATH.
    candidates = [
        *map(Path, filter(None, [shutil.which("initdb")])),
        *Path("/usr/lib/postgresql").glob("*/bin/initdb"),
    ]
    skip_unless_available(candidates, "PostgreSQL's server programs (apt-get install postgresql)")
    return candidates[0].resolve().parent


def _create_directory(*, on_disk):
    """Create a directory, in tmpfs unless `on_disk`: a disk can take half a minute to delete it.

    It is outside pytest's temporary directory, which only its owner may access.
    """
    has_space = (
        os.access(_SHARED_MEMORY_DIRECTORY, os.W_OK)
        and shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free > 4 * 2**30
    )
    parent = _SHARED_MEMORY_DIRECTORY if has_space and not on_disk else None
    return Path(tempfile.mkdtemp(prefix="normserve-postgres-", dir=parent))


class Postgres:
    def __init__(self, user="tester", password="s3cret", *, fsync=False):
        # The tests crash processes, and never the machine, so they need not wait for the disk.
        self._fsync = fsync
        self._bin_directory = _find_bin_directory()
        self.port = find_free_port()
        self._user = user
        self._password = password
        # It refuses to run as root.
        self._user_options = {"user": "nobody"} if os.geteuid() == 0 else {}

    def __enter__(self):
        self.directory = _create_directory(on_disk=self._fsync)
        (self.directory / "password").write_text(self._password)
        if self._user_options:
            shutil.chown(self.directory, **self._user_options)
        options = [
            "--no-sync",
            "--auth=scram-sha-256",
            "--pwfile=password",
            "--encoding=UTF8",
            "--locale=C",
        ]
        subprocess.run(
            [self._bin_directory / "initdb", *options, f"--username={self._user}", "data"],
            cwd=self.directory,
            check=True,
            capture_output=True,
            **self._user_options,
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        command = [
            self._bin_directory / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
            f"--fsync={self._fsync}",
        ]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self.directory, stderr=log, **self._user_options
            )
        self._wait_until_ready(self.port)

    def stop(self):
        """Stop immediately, without a checkpoint, as in a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)

    @contextmanager
    def suspend(self):
        server = psutil.Process(self.process.pid)
        server.suspend()
        processes = [server, *server.children()]
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):  # A backend may have exited meanwhile.
                    process.suspend()
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    @contextmanager
    def start_standby(self):
        """Yield a second server with a snapshot of this one, which receives no later writes."""
        other = Postgres(self._user, self._password)
        other.directory = _create_directory(on_disk=self._fsync)
        if self._user_options:
            shutil.chown(other.directory, **self._user_options)
        command = [
            self._bin_directory / "pg_basebackup",
            "-N",
            "-c",
            "fast",
            "-D",
            "data",
            "-d",
            self.get_url(""),
        ]
        subprocess.run(
            command, cwd=other.directory, check=True, capture_output=True, **self._user_options
        )
        (other.directory / "data/standby.signal").touch()
        other.start()
        try:
            yield other
        finally:
            other.__exit__()

    @contextmanager
    def start_pgbouncer(self, pool_mode):
        """Yield the port of a PgBouncer for this server, which drops the parameter `options`."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        skip_unless_available(program, "pgbouncer")
        port = find_free_port()
        (self.directory / "users.txt").write_text(f'"{self._user}" "{self._password}"\n')
        (self.directory / f"{port}.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users.txt\n"
            f"pool_mode = {pool_mode}\nignore_startup_parameters = options\n"
        )
        command = [program, "--quiet", f"{port}.ini"]
        with subprocess.Popen(command, cwd=self.directory, **self._user_options) as process:
            try:
                self._wait_until_ready(port)
                yield port
            finally:
                process.kill()

    def _wait_until_ready(self, port):
        command = [self._bin_directory / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
        wait_until(lambda: subprocess.call(command) == 0)

    def get_url(self, database):
        return f"postgresql://{self._user}:{self._password}@127.0.0.1:{self.port}/{database}"

    def create_database(self, name=None):
        name = name or f"d{uuid.uuid4().hex}"
        with psycopg.connect(self.get_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def dump(self, url):
        """Return the database at `url` as SQL, without comments and psql meta-commands."""
        command = [
            self._bin_directory / "pg_dump",
            "--inserts",
            "--no-owner",
            "--no-privileges",
            url,
        ]
        lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
        return "".join(line for line in lines if line.strip() and not line.startswith(("--", "\\")))
