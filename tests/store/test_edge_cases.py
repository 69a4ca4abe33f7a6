"""Edge cases of the store: standbys, schemas, publications, large blobs and leases."""

from contextlib import closing

import httpx
import numpy as np
import psycopg
import pytest

from normserve.errors import Unavailable, UnsupportedFormat
from normserve.refs import Ref
from normserve_client import Client
from normserve_service.store import open_database, open_store
from normserve_service.store.records import NewVersion, WriteReply
from tests.postgres import Postgres
from tests.support import NUMPY_BACKEND_ENV, Server, build_divisor_spec, wait_until

pytestmark = pytest.mark.service


def add_version(store, content=b"blob"):
    def write_version(writes):
        return WriteReply(
            writes.add_version("a", NewVersion("kind", "digest", content, {})).version
        )

    return store.write(write_version).status


def execute_sql(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(sql)


def test_a_standby_is_never_used():
    with Postgres() as primary, closing(open_store(url := primary.create_database())) as first:
        add_version(first)
        with primary.start_standby() as standby:
            add_version(first)
            primary_address, standby_address = (
                f"127.0.0.1:{instance.port}" for instance in (primary, standby)
            )
            for query in ("", "?target_session_attrs=prefer-standby"):
                with closing(
                    open_store(
                        url.replace(primary_address, f"{standby_address},{primary_address}") + query
                    )
                ) as second:
                    assert second.read(lambda reads: reads.get_latest_version("a")) == 2
            with pytest.raises(Unavailable, match="standby"):
                open_store(url.replace(primary_address, standby_address))


def test_the_store_stays_in_its_schema(postgres):
    with closing(open_store(url := postgres.create_database())) as first:
        add_version(first)
        execute_sql(url, "CREATE SCHEMA AUTHORIZATION tester")
        with closing(open_store(url)) as second:
            assert [add_version(second), add_version(first)] == [2, 3]


def test_a_publication_of_all_tables_stops_no_write(postgres):
    with closing(open_store(url := postgres.create_database())) as store:
        execute_sql(
            url, "SET client_min_messages = error; CREATE PUBLICATION everything FOR ALL TABLES"
        )
        assert add_version(store) == 1
        store.write(lambda writes: WriteReply(204, writes.delete("a", None) or b""))
        assert add_version(store) == 2


def test_another_applications_table_is_named(location):
    with closing(open_database(location)) as database, database.begin_write() as query:
        query("CREATE TABLE migrations (id TEXT)")
    with pytest.raises(UnsupportedFormat, match=r"\bmigrations\b.*search_path"):
        open_store(location)


def test_a_blob_of_several_chunks_round_trips(location, monkeypatch):
    monkeypatch.setattr("normserve_service.store.database._CHUNK_BYTES", 1000)
    with closing(open_store(location)) as store:
        for size in (999, 1000, 1001, 3500):
            ref = Ref("a", add_version(store, content := np.random.default_rng(0).bytes(size)))
            assert store.read(lambda reads, ref=ref: reads.read_blob(ref)) == content


def test_all_replicas_keep_to_the_lease_that_one_has_set(tmp_path, location):
    with (
        Server(tmp_path, "--store", location, env=NUMPY_BACKEND_ENV) as writer,
        Server(tmp_path, "--store", location, "--lease-ms", "400", env=NUMPY_BACKEND_ENV) as reader,
        Client(writer.url) as writing,
        Client(reader.url) as reading,
    ):
        for number in range(1, 5):
            writing.register("a", build_divisor_spec(number))
            assert reading.transform("a", [[1.0]]).version == number


def test_a_stored_reply_is_truncated_and_deleted_with_its_name(tmp_path, location):
    def list_reply_sizes():
        with closing(open_database(location)) as database, database.begin_read() as query:
            return [len(body) for (body,) in query("SELECT body FROM replies")]

    body = np.random.default_rng(0).normal(size=(3, 500)).tolist()
    with Server(tmp_path, "--store", location, env=NUMPY_BACKEND_ENV) as server:
        root = f"{server.url}/v1/normalizers/wide"
        first, replayed = (
            httpx.post(
                f"{root}/fit?kind=minmax&label=spec:{{", json=body, headers={"Idempotency-Key": "k"}
            )
            for _ in range(2)
        )
        assert (replayed.status_code, replayed.content) == (201, first.content)
        assert list_reply_sizes()[0] < 500 < 50_000 < len(first.content)
        httpx.delete(f"{root}?all=true").raise_for_status()
        assert list_reply_sizes() == []


def test_drift_writes_of_a_wide_name_are_throttled_and_lose_no_sample(tmp_path):
    def get_sample_size(client):
        return client.drift("wide")["features"][0]["sample_size"]

    x = np.random.default_rng(0).normal(size=(50, 1000))
    with Server(tmp_path, env=NUMPY_BACKEND_ENV) as server, Client(server.url) as client:
        for name, data in (("wide", x), ("narrow", x[:, :1])):
            client.fit(name, data, kind="standardize")
        client.apply("wide", x)
        wait_until(lambda: get_sample_size(client))

        def is_narrow_stored():
            client.apply("wide", x[:1])
            client.apply("narrow", x[:, :1])
            return client.drift("narrow")["features"][0]["sample_size"] >= 2000

        wait_until(is_narrow_stored)
        assert get_sample_size(client) == 50
    with Server(tmp_path, env=NUMPY_BACKEND_ENV) as server, Client(server.url) as client:
        assert get_sample_size(client) > 50
