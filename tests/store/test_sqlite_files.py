"""A SQLite store's files are private, and keep no deleted training value."""

import shutil
import sqlite3
import stat
from contextlib import closing

import numpy as np
import pytest

from normserve_client import Client
from tests.support import NUMPY_BACKEND_ENV, ROOT, Server, build_divisor_spec, run_cli, wait_until

pytestmark = pytest.mark.service


OLD_STORE = ROOT / "tests/compatibility/schema-6/store.sqlite"


def get_modes(path):
    return {
        file.name.removeprefix(path.name): stat.S_IMODE(file.stat().st_mode)
        for file in path.parent.glob(f"{path.name}*")
    }


def count_stored_values(path, values):
    content = b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))
    return sum(value.tobytes() in content for value in values.ravel())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("files"), env=NUMPY_BACKEND_ENV) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected


def test_a_new_store_a_backup_and_a_restored_store_are_private(server, client, name, tmp_path):
    client.register(name, build_divisor_spec(2))
    run_cli(tmp_path, "backup", "backup.db", "--store", server.store)
    run_cli(tmp_path, "restore", "backup.db", "--store", "restored.db")
    for path in (server.store, tmp_path / "backup.db", tmp_path / "restored.db"):
        assert set(get_modes(path).values()) == {0o600}


@pytest.mark.parametrize(("initial_mode", "expected_mode"), [(0o644, 0o600), (0o660, 0o660)])
def test_an_existing_store_is_restricted_and_purged(tmp_path, initial_mode, expected_mode):
    path = shutil.copy(OLD_STORE, tmp_path / "normserve.db")
    path.chmod(initial_mode)
    values = np.random.default_rng(1).normal(size=20_000)
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA secure_delete = OFF")
        database.execute("CREATE TABLE deleted AS SELECT ?", [values.tobytes()])
        database.execute("DROP TABLE deleted")
    assert count_stored_values(path, values[::100])
    with Server(tmp_path, env=NUMPY_BACKEND_ENV):
        assert get_modes(path).items() - {("-reserve", 0o600)} == {
            (suffix, expected_mode) for suffix in get_modes(path).keys() - {"-reserve"}
        }
        assert count_stored_values(path, values[::100]) == 0


@pytest.mark.parametrize("row_count", [10, 1000])
@pytest.mark.parametrize("removal", ["delete", "prune", "abandon_fit", "replace_part"])
def test_deleted_training_values_leave_every_file(server, client, name, removal, row_count):
    values = np.random.default_rng(list(name.encode())).normal(size=(row_count, 1))
    if removal in ("delete", "prune"):
        client.fit(name, values, kind="robust")
        client.register(name, build_divisor_spec(2))
    else:
        fit_id = client.open_fit(name, kind="robust")
        client.put_part(fit_id, 1, values)
    assert count_stored_values(server.store, values) > row_count // 2
    match removal:
        case "delete":
            client.delete(f"{name}@1")
        case "prune":
            client.prune(name, keep=1)
        case "abandon_fit":
            client.abandon_fit(fit_id)
        case "replace_part":
            client.put_part(fit_id, 1, [[1.0]])
    assert count_stored_values(server.store, values) == 0


def test_a_long_reader_only_delays_the_erasure(server, client, name):
    values = np.random.default_rng(2).normal(size=(100, 1))
    client.fit(name, values, kind="robust")
    with closing(sqlite3.connect(server.store, isolation_level=None)) as reader:
        if reader.execute("PRAGMA journal_mode").fetchone() != ("wal",):
            pytest.skip("With a rollback journal, a write waits for the reader.")
        reader.execute("BEGIN").execute("SELECT * FROM names").fetchall()
        client.delete(name, all=True)
    wait_until(lambda: count_stored_values(server.store, values) == 0)
