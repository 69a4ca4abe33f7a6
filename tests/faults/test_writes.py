"""An acknowledged write is durable, and every other write is atomic."""

import itertools
import random
import resource
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

import normserve
from normserve.errors import Unavailable
from normserve.refs import Ref
from normserve_client import Client
from normserve_service.store import open_store
from tests.faults.support import run_under_load, scale_for_soak
from tests.support import (
    NUMPY_BACKEND_ENV,
    Server,
    assert_problem,
    build_divisor_spec,
    skip_unless_available,
    wait_until,
)

pytestmark = pytest.mark.system


def make_wide_normalizer(number, feature_count=20_000):
    return normserve.from_spec({"kind": "maxabs", "max_abs": np.full(feature_count, number)})


def test_kills_during_writes(tmp_path, location, report):
    acknowledged, numbers, rng = {}, itertools.count(1), random.Random(0)

    def write(client):
        with suppress(Unavailable):
            sent = make_wide_normalizer(next(numbers))
            version = client.register("a", sent)["version"]
            assert acknowledged.setdefault(version, sent.max_abs[0]) == sent.max_abs[0]

    for _ in range(kills := scale_for_soak(2, 200)):
        with (
            Server(tmp_path, "--store", location, env=NUMPY_BACKEND_ENV) as server,
            Client(server.url, retries=0) as client,
            run_under_load(*[lambda client=client: write(client)] * 4),
        ):
            wait_until(lambda before=len(acknowledged): len(acknowledged) > before)  # noqa: B008
            time.sleep(rng.uniform(0, 0.15))
            server.process.kill()

    with closing(open_store(location)) as store:
        stored = store.read(lambda reads: reads.list_versions("a", after=0, limit=10**6, labels={}))
        for record in stored:
            loaded = normserve.loads(
                store.read(lambda reads, at=record.version: reads.read_blob(Ref("a", at)))
            )
            assert loaded.digest == record.digest
            assert acknowledged.get(record.version, loaded.max_abs[0]) == loaded.max_abs[0]
        assert acknowledged.keys() <= {record.version for record in stored}
        if location.startswith("sqlite"):
            with store.database.begin_read() as query:
                assert query("PRAGMA integrity_check") == [("ok",)]
    report(f"{kills} kills: {len(acknowledged)} acknowledged of {len(stored)} stored, all whole")


@contextmanager
def serve_on_small_disk(directory, size, sqlite_version=sqlite3.sqlite_version_info):
    """Run a server on a tmpfs of `size`, which only its mount namespace sees."""
    skip_unless_available(subprocess.call("unshare -rm true", shell=True) == 0, "mount namespaces")
    (disk := directory / "disk").mkdir()
    program = (
        f"import sqlite3; sqlite3.sqlite_version_info = {sqlite_version}\n"
        "from normserve_service.cli import main; main()"
    )
    mount = f'mount -t tmpfs -o size={size} disk disk && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", mount, "sh", sys.executable, "-c", program]
    with (
        Server(
            directory, "--store", "disk/store.db", command=command, env=NUMPY_BACKEND_ENV
        ) as server,
        Client(server.url, retries=0) as client,
    ):
        yield server, client, Path(f"/proc/{server.process.pid}/root{disk}")


def fill_disk(disk):
    with (disk / "filler").open("ab", buffering=0) as filler, pytest.raises(OSError, match="space"):
        filler.writelines(itertools.repeat(bytes(4096), 4096))


@pytest.mark.parametrize(
    ("feature_count", "disk_size"), [(300, "1m"), (20_000, "3m"), (100_000, "12m")]
)
@pytest.mark.parametrize("sqlite_version", [(3, 51, 3), (3, 40, 1)], ids=["wal", "journal"])
def test_delete_and_prune_free_a_full_disk(tmp_path, feature_count, disk_size, sqlite_version):
    def register_until_full():
        for number in range(3, 500):
            client.register("a", make_wide_normalizer(number, feature_count))

    with serve_on_small_disk(tmp_path, disk_size, sqlite_version) as (_, client, disk):
        client.register("a", make_wide_normalizer(1, feature_count))
        client.set_alias(
            "a", "prod", client.register("a", make_wide_normalizer(2, feature_count))["version"]
        )
        with pytest.raises(Unavailable, match="full"):
            register_until_full()
        client.delete("a@3")
        client.delete("a@4")
        client.register(
            "a", make_wide_normalizer(client.describe("a")["version"] + 1, feature_count)
        )
        fill_disk(disk)
        client.delete("a@1")
        fill_disk(disk)
        client.delete_alias("a", "prod")
        fill_disk(disk)
        [latest] = client.prune("a", keep=1, keep_rollback=False)["kept"]
        assert client.register("a", make_wide_normalizer(4, feature_count))["version"] == latest + 1
        assert (
            client.load(f"a@{latest}").digest == make_wide_normalizer(latest, feature_count).digest
        )


def test_a_full_disk_gives_an_error_and_harms_nothing(tmp_path):
    with serve_on_small_disk(tmp_path, "2m") as (server, client, disk):
        (disk / "filler").write_bytes(bytes(10**6))
        client.register("a", build_divisor_spec(2))
        refused = httpx.put(
            f"{server.url}/v1/normalizers/a",
            content=normserve.dumps(make_wide_normalizer(4, 150_000)),
        )
        assert_problem(refused, 503, "unavailable", "full")
        assert client.apply("a", [4.0]).tolist() == [2]
        assert len(client.versions("a")) == 1
        (disk / "filler").unlink()
        assert client.register("a", make_wide_normalizer(4, 150_000))["version"] == 2


def test_a_write_that_fails_halfway_is_rolled_back(tmp_path):
    with Server(tmp_path, env=NUMPY_BACKEND_ENV) as server, Client(server.url, retries=0) as client:
        description = client.register("a", build_divisor_spec(2))
        size = server.store.stat().st_size
        resource.prlimit(
            server.process.pid, resource.RLIMIT_FSIZE, (size + 50_000, resource.RLIM_INFINITY)
        )
        with pytest.raises(Unavailable):
            client.register("a", make_wide_normalizer(4))
        assert client.describe("a") == description
    with closing(sqlite3.connect(server.store)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_write_waits_for_a_long_reader_and_keeps_no_apply_waiting(tmp_path):
    with (
        Server(tmp_path, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url, retries=0) as client,
        closing(sqlite3.connect(server.store, isolation_level=None)) as backup,
        ThreadPoolExecutor() as pool,
    ):
        client.register("a", build_divisor_spec(2))
        backup.execute("BEGIN").execute("SELECT * FROM versions").fetchall()
        writing = pool.submit(client.register, "a", build_divisor_spec(4))
        time.sleep(2.5)  # Longer than the timeout for an unresponsive store.
        assert not client.transform("a@1", [4.0]).stale
        backup.execute("COMMIT")
        assert writing.result()["version"] == 2
