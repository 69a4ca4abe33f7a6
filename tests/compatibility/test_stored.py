"""The blobs and stores of every release load completely, and give the same results."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

import normserve
from normserve_client import Client
from normserve_service.store.backups import restore_backup
from tests.compatibility.record import PROBE, ROWS, compute_outputs
from tests.compatibility.record_postgres import ALL_TIME, NO_EXPIRY_FLAGS
from tests.support import NUMPY_BACKEND_ENV, Server, assert_close, wait_until

DIRECTORIES = sorted(path.parent for path in Path(__file__).parent.glob("*/outputs.json"))
DUMPS = sorted(Path(__file__).parent.glob("*/store.sql"))


def load_record(directory):
    return json.loads((directory / "outputs.json").read_text())


def test_there_is_a_record():
    assert DIRECTORIES
    assert DUMPS


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_blobs(directory):
    for name, recorded in load_record(directory).items():
        normalizer = normserve.load(directory / f"{name}.norm")
        assert (normalizer.digest, normalizer.stats) == (
            recorded["description"]["digest"],
            recorded["description"]["stats"],
        )
        for direction, actual in compute_outputs(normalizer).items():
            assert_close(actual, recorded[direction], 1e-12)


def assert_serves(client, normalizers):
    for name, recorded in normalizers.items():
        assert client.describe(f"{name}@prod").items() >= recorded["description"].items()
        assert_close(client.apply(f"{name}@prod", PROBE), recorded["apply"], 1e-12)
    extended = client.fit("sketched", ROWS, extend=True)
    assert (extended["version"], extended["stats"]["count"]) == (3, [2 * ROWS.size])


def assert_rollback_works(client, directory):
    """Old moves can be rolled back. From schema 5 on, there are comments and a policy too."""
    client.set_alias("sketched", "prod", 3)
    assert client.rollback("sketched", "prod")["version"] == 2
    if (file := directory / "released.json").exists():
        recorded = json.loads(file.read_text())
        assert client.drift_policy("released").items() >= recorded["policy"].items()
        moves = client.alias_history("released", "prod")["history"]
        assert all(
            actual.items() >= old.items()
            for actual, old in zip(moves, recorded["moves"], strict=True)
        )
        assert client.rollback("released", "prod")["version"] == 1


@pytest.mark.service
@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_stores(directory, tmp_path, location):
    if location.startswith("sqlite"):
        location = shutil.copy(directory / "store.sqlite", tmp_path)
    else:
        restore_backup(directory / "store.sqlite", location)
    with (
        Server(tmp_path, "--store", location, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        assert_serves(client, load_record(directory))
        assert_rollback_works(client, directory)


@pytest.mark.service
@pytest.mark.parametrize("dump", DUMPS, ids=lambda dump: dump.parent.name)
def test_postgresql_stores(dump, tmp_path, postgres):
    recorded, location = (
        json.loads(dump.with_name("stored.json").read_text()),
        postgres.create_database(),
    )
    with psycopg.connect(location) as connection:
        connection.execute(dump.read_text())
    with (
        Server(tmp_path, "--store", location, *NO_EXPIRY_FLAGS, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        drift = client.drift("standardize", window=ALL_TIME)
        for actual, before in zip(drift["features"], recorded["drift"]["features"], strict=True):
            assert actual["sample_size"] == before["sample_size"] > 0
            assert actual["mean_shift"] == pytest.approx(before["mean_shift"])
        assert_serves(client, recorded["normalizers"])
        assert_rollback_works(client, dump.parent)
        [move] = client.alias_history("robust", "prod")["history"]
        assert move.items() >= recorded["history"]["history"][0].items()
        description = client.commit_fit(recorded["open_fit"], 1)
        assert description["digest"] == recorded["normalizers"]["robust"]["description"]["digest"]

        def get_sample_size():
            return client.drift("standardize", window=ALL_TIME)["features"][0]["sample_size"]

        wait_until(
            lambda: (
                get_sample_size() == recorded["drift"]["features"][0]["sample_size"] + len(PROBE[0])
            )
        )


@pytest.mark.service
def test_old_and_new_drift_rows_of_one_bucket_are_joined(tmp_path):
    """Replicas of schemas 3 and 6 could write to the same bucket, each in its own table."""
    directory = Path(__file__).parent / "objects-1"
    expected = json.loads((directory / "objects.json").read_text())["store"]["drift"]["features"]
    location = shutil.copy(directory / "store.sqlite", tmp_path)
    with closing(sqlite3.connect(location)) as connection, connection:
        connection.execute("INSERT INTO drift SELECT * FROM drift_timelines")
        connection.execute("INSERT INTO drift VALUES ('chain', 1, '', 5, 0, 0, x'00')")
    with (
        Server(tmp_path, "--store", location, *NO_EXPIRY_FLAGS, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        actual = client.drift("chain", window=ALL_TIME)["features"]
    assert [feature["sample_size"] for feature in actual] == [
        2 * feature["sample_size"] for feature in expected
    ]
