"""Several processes on one store."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import httpx
import numpy as np
import pytest

from normserve_client import Client
from tests.faults.support import run_under_load, scale_for_soak
from tests.support import NUMPY_BACKEND_ENV, Server, assert_problem, build_divisor_spec

pytestmark = pytest.mark.system


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def replica_clients(request, tmp_path_factory):
    """Two replicas that start, and so migrate, at once."""
    directory = tmp_path_factory.mktemp("pair")
    store = (
        "store.db"
        if request.param == "sqlite"
        else request.getfixturevalue("postgres").create_database()
    )
    servers = [
        Server(directory, "--store", store, "--workers", count, env=NUMPY_BACKEND_ENV)
        for count in "21"
    ]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        list(pool.map(stack.enter_context, servers))
        yield [stack.enter_context(Client(server.url, retries=0)) for server in servers]


def test_racing_writers_get_distinct_versions(replica_clients, name, report):
    numbers = range(1, scale_for_soak(25, 1001))
    with ThreadPoolExecutor(8) as pool:
        descriptions = list(
            pool.map(lambda n: replica_clients[n % 2].fit(name, [[n]], kind="maxabs"), numbers)
        )
    assert sorted(description["version"] for description in descriptions) == list(numbers)
    for description in descriptions:
        assert (
            replica_clients[0].load(f"{name}@{description['version']}").spec == description["spec"]
        )
    report(f"{len(descriptions)} writes, each with its own number")


def test_racing_extends_lose_no_rows(replica_clients, name, report):
    numbers = range(1, scale_for_soak(25, 1001))
    replica_clients[0].fit(name, [[0.0]], kind="standardize")
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda n: replica_clients[n % 2].fit(name, [[float(n)]], extend=True), numbers)
        )
    stats = replica_clients[1].describe(name)["stats"]
    assert (stats["count"], stats["mean"]) == (
        [len(numbers) + 1],
        [pytest.approx(len(numbers) / 2)],
    )
    report(f"{len(numbers)} extends, no row lost")


def test_an_acknowledged_move_is_served_everywhere_at_once(replica_clients, name, report):
    replica_clients[0].register(name, build_divisor_spec(1))
    replica_clients[0].set_alias(name, "prod", 1)
    acknowledged = 1

    def read(client):
        min_version, result = acknowledged, client.transform(f"{name}@prod", [720.0])
        assert result.data[0] == 720 / result.version
        # An older version is allowed only after a store timeout (250 ms), and is marked stale.
        assert result.version >= min_version or result.stale
        return result.version, result.version < min_version

    with run_under_load(*(partial(read, client) for client in replica_clients * 2)) as results:
        for version in range(2, scale_for_soak(12, 502)):
            replica_clients[version % 2].register(name, build_divisor_spec(version))
            replica_clients[version % 2].set_alias(name, "prod", version)
            acknowledged = version
    assert len(set(results)) > 1
    report(
        f"{acknowledged - 1} moves, {len(results)} replies, {sum(old for _, old in results)} older "
        "than acknowledged"
    )


def test_a_rolled_back_database_does_not_pass_for_the_cached_one(tmp_path):
    with (
        Server(tmp_path, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
        closing(sqlite3.connect(server.store)) as live,
        closing(sqlite3.connect(":memory:")) as empty,
    ):
        live.backup(empty)
        for divisor in (2, 4):
            assert client.register("a", build_divisor_spec(divisor))["version"] == 1
            assert [client.apply("a", [8.0])[0] for _ in range(3)] == [8 / divisor] * 3
            empty.backup(live)


def test_the_cache_is_served_while_the_store_is_unavailable(tmp_path):
    with Server(tmp_path) as server, Client(server.url) as client:
        client.register("a", build_divisor_spec(2))
        assert not client.transform("a", [4.0]).stale
        with closing(sqlite3.connect(server.store, isolation_level=None)) as intruder:
            # Unlike a lock, this keeps readers out in every journal mode.
            intruder.execute("ALTER TABLE revision RENAME TO away")
            time.sleep(0.1)
            result = client.transform("a", [4.0])
            assert (result.stale, result.data.tolist()) == (True, [2])
            refused = httpx.put(f"{server.url}/v1/normalizers/a", json=build_divisor_spec(4))
            assert_problem(refused, 503, "unavailable")
            assert refused.headers["Retry-After"] == "1"
            client.ready()
            intruder.execute("ALTER TABLE away RENAME TO revision")
        client.register("a", build_divisor_spec(4))
        deadline = time.monotonic() + 30
        while (result := client.transform("a", [4.0])).stale and time.monotonic() < deadline:
            time.sleep(0.01)
        assert (result.stale, result.data.tolist()) == (False, [1])


def test_a_blob_damaged_in_the_store_is_never_served(server, http, name):
    http.put(f"/{name}", json=build_divisor_spec(2))
    with closing(sqlite3.connect(server.store)) as database, database:
        database.execute(
            "UPDATE versions SET content = substr(content, 1, 90) WHERE name = ?", [name]
        )
    assert_problem(http.post(f"/{name}/apply", json=[1]), 500, "error", "checksum")


def test_a_version_that_is_slow_to_load_is_waited_for(client, name):
    names = [f"feature {index}" for index in range(300_000)]
    x = np.ones((1, len(names)), np.uint8)
    for version in (1, 2):
        client.fit(name, x * version, kind="maxabs", columns=names)
        result = client.transform(name, x)
        assert (result.version, result.stale) == (version, False)
