"""PostgreSQL becomes unavailable under load, and recovers."""

import socketserver
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import psycopg
import pytest

from normserve.errors import NotFound, Unavailable
from normserve_client import Client
from normserve_service.store import open_store, postgres
from normserve_service.store.reads import ReadTransaction
from tests.faults.support import run_under_load, scale_for_soak
from tests.postgres import Postgres
from tests.support import (
    NUMPY_BACKEND_ENV,
    Server,
    assert_problem,
    build_divisor_spec,
    find_free_port,
    list_workers,
    run_cli,
    scrape_metrics,
    wait_until,
)

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def database():
    with Postgres() as instance:
        yield instance


@contextmanager
def stop_temporarily(database):
    database.stop()
    try:
        yield
    finally:
        database.start()


def test_cached_normalizers_are_served_through_every_outage(tmp_path, database, report):
    url = database.create_database()
    with (
        Server(tmp_path, "--store", url, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url, retries=0) as client,
    ):
        for name in ("a", "never"):
            client.register(name, build_divisor_spec(1))
        client.set_alias("a", "prod", 1)

        def apply():
            started_at, result = time.monotonic(), client.transform("a@prod", [720.0])
            assert result.data[0] == 720 / result.version
            return result.stale, time.monotonic() - started_at

        def try_register(version):
            with suppress(Unavailable):
                return client.register("a", build_divisor_spec(version))

        version, outages = 1, [stop_temporarily, Postgres.suspend] * scale_for_soak(1, 10)
        apply()
        with run_under_load(apply, apply) as results:
            for outage in outages:
                with outage(database):
                    wait_until(lambda: apply()[0])
                    assert client.revert(f"a@{version}", [1.0]).tolist() == [version]
                    refused = httpx.put(
                        f"{server.url}/v1/normalizers/a", json=build_divisor_spec(999), timeout=60
                    )
                    assert_problem(refused, 503, "unavailable")
                    with pytest.raises(Unavailable):
                        client.apply("never", [1.0])
                    client.ready()
                    time.sleep(scale_for_soak(0, 2))
                version += 1
                # The rejected write was not committed later.
                assert (
                    wait_until(lambda version=version: try_register(version))["version"] == version
                )
                client.set_alias("a", "prod", version)
                wait_until(lambda: not apply()[0])
        assert scrape_metrics(server.url)["normserve_store_errors_total"] > 0
    assert "s3cret" not in server.log.read_text()
    stale, slowest = sum(stale for stale, _ in results), max(seconds for _, seconds in results)
    report(
        f"{len(outages)} outages: {len(results)} applies, {stale} stale, none failed, slowest "
        f"{slowest:.2f} s"
    )


def test_a_preloaded_ref_needs_no_first_use_and_is_never_evicted(tmp_path, database):
    url = database.create_database()
    flags = ("--store", url, "--cache-bytes", "1")
    with Server(tmp_path, *flags, env=NUMPY_BACKEND_ENV) as server, Client(server.url) as client:
        for name in "abc":
            client.register(name, build_divisor_spec(2))
        client.set_alias("a", "prod", 1)
    env = NUMPY_BACKEND_ENV | {"NORMSERVE_PRELOAD": "a@prod"}
    with Server(tmp_path, *flags, env=env) as server, Client(server.url, retries=0) as client:
        client.apply("b", [1.0])
        client.apply("c", [1.0])
        with stop_temporarily(database):
            wait_until(lambda: client.transform("a@prod", [4.0]).stale)
            assert client.revert("a@1", [2.0]).tolist() == [4]
            with pytest.raises(Unavailable):
                client.apply("b", [1.0])
        # The worker detects the recovery without any request.
        wait_until(lambda: "available again" in server.log.read_text())
        client.delete_alias("a", "prod")
        with pytest.raises(NotFound):
            client.apply("a@prod", [1.0])
        time.sleep(0.1)
        with stop_temporarily(database), pytest.raises(Unavailable):
            client.apply("a@prod", [1.0])


def test_an_idle_worker_keeps_up_with_a_preloaded_alias(tmp_path, database):
    url = database.create_database()
    with (
        Server(tmp_path, "--store", url, env=NUMPY_BACKEND_ENV) as other,
        Client(other.url) as writer,
    ):
        for divisor in (1, 2):
            writer.register("a", build_divisor_spec(divisor))
        writer.set_alias("a", "prod", 1)
        with Server(tmp_path, "--store", url, "--preload", "a@prod", env=NUMPY_BACKEND_ENV) as idle:
            writer.set_alias("a", "prod", 2)
            wait_until(lambda: scrape_metrics(idle.url)["normserve_cache_misses_total"] > 1)
            time.sleep(1.5)
            with stop_temporarily(database), Client(idle.url, retries=0) as client:
                assert client.transform("a@prod", [4.0]).version == 2


@contextmanager
def start_replicas(directory, database):
    """Yield a client for each of two replicas, and the second replica's URL."""
    flags = "--store", database.create_database()
    with (
        Server(directory, *flags, env=NUMPY_BACKEND_ENV) as first,
        Server(directory, *flags, env=NUMPY_BACKEND_ENV) as second,
        Client(first.url, retries=0) as writer,
        Client(second.url, retries=0) as reader,
    ):
        yield writer, reader, second.url


def test_an_outage_never_restores_an_earlier_mapping(tmp_path, database):
    with start_replicas(tmp_path, database) as (writer, reader, _):
        for version in (1, 2):
            writer.register("p", build_divisor_spec(version))
            writer.set_alias("p", "prod", version)
        writer.set_alias("p", "canary", 1)
        writer.register("other", build_divisor_spec(8))
        for client in (writer, reader):
            for ref in ("p@prod", "p@2", "p", "p@canary", "other"):
                client.apply(ref, [1.0])
        writer.rollback("p", "prod")
        writer.delete("p@2")
        writer.delete_alias("p", "canary")
        reader.apply("other", [1.0])
        with stop_temporarily(database):
            for client in (writer, reader):
                wait_until(lambda client=client: client.transform("other", [1.0]).stale)
                for ref in ("p@prod", "p", "p@1"):
                    assert client.transform(ref, [1.0]).version == 1
                for ref in ("p@2", "p@canary"):
                    with pytest.raises(Unavailable):
                        client.apply(ref, [1.0])


def test_a_cached_alias_is_reloaded_without_a_request(tmp_path, database):
    def count_cache_misses():
        return scrape_metrics(reader_url)["normserve_cache_misses_total"]

    with start_replicas(tmp_path, database) as (writer, reader, reader_url):
        for version in (1, 2):
            writer.register("p", build_divisor_spec(version))
        writer.set_alias("p", "prod", 1)
        reader.apply("p@prod", [1.0])
        miss_count = count_cache_misses()
        writer.set_alias("p", "prod", 2)
        wait_until(lambda: count_cache_misses() > miss_count)
        reader.describe("p@2")  # It shares the load that is in progress.
        with stop_temporarily(database):
            assert reader.apply("p@prod", [4.0]).tolist() == [2]


def test_a_worker_that_dies_in_an_outage_does_not_take_the_others_along(tmp_path, database):
    with Server(
        tmp_path, "--store", database.create_database(), "--workers", "2", env=NUMPY_BACKEND_ENV
    ) as server:
        wait_until(lambda: server.log.read_text().count("startup complete") == 2)
        with stop_temporarily(database):
            list_workers(server)[0].kill()
            wait_until(lambda: "waits for the store" in server.log.read_text())
            assert httpx.get(f"{server.url}/readyz").is_success
        wait_until(lambda: scrape_metrics(server.url)["normserve_workers"] == 2)


def test_a_replacement_worker_waits_through_a_configuration_error(tmp_path, database):
    url, renamed = database.create_database(), "renamed_database"
    original = url.rpartition("/")[2]

    def rename_database(source, target):
        with psycopg.connect(database.get_url("postgres"), autocommit=True) as connection:
            connection.execute(f"ALTER DATABASE {source} ALLOW_CONNECTIONS false")
            sql = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
            connection.execute(sql, [source])
            connection.execute(f"ALTER DATABASE {source} RENAME TO {target}")
            connection.execute(f"ALTER DATABASE {target} ALLOW_CONNECTIONS true")

    with Server(tmp_path, "--store", url, "--workers", "2", env=NUMPY_BACKEND_ENV) as server:
        wait_until(lambda: server.log.read_text().count("startup complete") == 2)
        rename_database(original, renamed)
        list_workers(server)[0].kill()
        wait_until(lambda: "cannot get ready" in server.log.read_text())
        assert httpx.get(f"{server.url}/readyz").is_success
        rename_database(renamed, original)
        wait_until(lambda: server.log.read_text().count("startup complete") == 3)


class GermanStartupHandler(socketserver.BaseRequestHandler):
    """Answers as a PostgreSQL with `lc_messages=de_DE` does while it starts."""

    def handle(self):
        self.request.recv(1024)
        fields = b"SFATAL\0VFATAL\0C57P03\0Mdas Datenbanksystem startet\0\0"
        self.request.sendall(b"E" + (len(fields) + 4).to_bytes(4) + fields)


def test_a_translated_startup_message_is_an_outage(tmp_path):
    with socketserver.TCPServer(("127.0.0.1", 0), GermanStartupHandler) as database:
        threading.Thread(target=database.serve_forever, args=(0.01,), daemon=True).start()
        port = database.server_address[1]
        url = f"postgresql://user@127.0.0.1:{port}/store?sslmode=disable&gssencmode=disable"
        try:
            with Server(
                tmp_path, "--store", url, env=NUMPY_BACKEND_ENV, ready_path="healthz"
            ) as server:
                assert "das Datenbanksystem startet" in server.log.read_text()
                assert_problem(httpx.get(f"{server.url}/readyz"), 503, "unavailable")
        finally:
            database.shutdown()


def test_a_thread_does_not_wait_for_a_frozen_server_for_ever(database, monkeypatch):
    url = database.create_database() + "?connect_timeout=2"
    monkeypatch.setattr(postgres, "STATEMENT_TIMEOUT_SECONDS", 1.0)
    with closing(open_store(url)) as store:
        with database.suspend(), pytest.raises(Unavailable):
            store.read(ReadTransaction.get_revision_number)
        assert store.read(ReadTransaction.get_revision_number) == 0


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_replica_that_starts_in_an_outage_is_live_and_gets_ready(tmp_path, database, workers):
    url = database.create_database()
    flags = "--store", url, "--workers", workers
    with ExitStack() as stack:
        with stop_temporarily(database):
            server = stack.enter_context(
                Server(tmp_path, *flags, env=NUMPY_BACKEND_ENV, ready_path="healthz")
            )
            for path in ("readyz", "v1/normalizers/any"):
                assert_problem(httpx.get(f"{server.url}/{path}", timeout=60), 503, "unavailable")
        wait_until(lambda: httpx.get(f"{server.url}/readyz").is_success)
        with Client(server.url, retries=6) as client:
            client.register("half", build_divisor_spec(2))
            assert client.apply("half", [[1.0]]) == 0.5
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("suffix", "reason"),
    [
        ("?password=wrong", "authentication failed"),
        ("?sslmode=require", "SSL"),
        ("?sslmode=bogus", "bogus"),
        ("?sslmod=require", "sslmod"),
        ("?options=-cno_such_setting%3D1", "no_such_setting"),
        ("?connect_timeout=soon", "soon"),
        ("?require_auth=md5", "md5"),
        ("_absent", "_absent"),
    ],
)
def test_a_configuration_error_stops_the_start(tmp_path, database, suffix, reason):
    url = database.create_database() + suffix
    result = run_cli(tmp_path, "serve", "--port", find_free_port(), "--store", url, fails=True)
    assert reason in result.stderr
    assert "s3cret" not in result.stderr


def test_an_unreachable_host_does_not_mask_a_configuration_error(tmp_path, database):
    url = database.get_url("absent").replace("/absent", f",127.0.0.1:{find_free_port()}/absent")
    result = run_cli(tmp_path, "serve", "--port", find_free_port(), "--store", url, fails=True)
    assert "absent" in result.stderr


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_configuration_error_after_an_outage_stops_the_server(tmp_path, database, workers):
    flags = "--store", database.get_url("absent"), "--workers", workers
    with ExitStack() as stack:
        with stop_temporarily(database):
            server = stack.enter_context(
                Server(tmp_path, *flags, env=NUMPY_BACKEND_ENV, ready_path="healthz")
            )
        assert server.process.wait(60) > 0
    assert "absent" in server.log.read_text()


def test_the_busiest_name_is_still_cached_in_an_outage(tmp_path, database):
    wide = {"kind": "maxabs", "max_abs": [2.0] * 5000}
    flags = "--store", database.create_database(), "--cache-bytes", "400000"
    with (
        Server(tmp_path, *flags, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url, retries=0) as client,
    ):
        client.register("busy", build_divisor_spec(2))
        for number in range(15):
            for _ in range(10):
                client.apply("busy", [[1.0]])
            client.register(f"wide{number}", wide)
            client.apply(f"wide{number}", [[1.0] * 5000])
        with stop_temporarily(database):
            assert wait_until(lambda: client.transform("busy", [[1.0]]).stale)
            with pytest.raises(Unavailable):
                client.apply("wide0", [[1.0] * 5000])
