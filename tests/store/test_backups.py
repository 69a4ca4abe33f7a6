import sqlite3
from contextlib import closing

import httpx
import pytest

from normserve_client import Client
from normserve_service.store import open_store
from normserve_service.store.backups import TABLES
from tests.store.test_store import add_version
from tests.support import NUMPY_BACKEND_ENV, Server, build_divisor_spec, run_cli

pytestmark = pytest.mark.service


def read_all_tables(location):
    with closing(open_store(str(location))) as store, store.database.begin_read() as query:
        tables = {name for (name,) in query(store.database.list_tables_sql)}
        assert tables == {*TABLES, "revision", "migrations"} - {"drift"}
        return {table: sorted(query(f"SELECT * FROM {table}")) for table in tables & set(TABLES)}


def test_everything_moves_to_postgresql_and_back(tmp_path, postgres):
    url = postgres.create_database()
    (tmp_path / "access.toml").write_text('[keys.ci]\nkey = "k"\nscope = "write"')
    with (
        Server(tmp_path, "--access-file", "access.toml", env=NUMPY_BACKEND_ENV) as server,
        Client(server.url, key="k") as client,
    ):
        cookies = httpx.post(f"{server.url}/ui/sign-in", data={"key": "k"}).cookies
        httpx.post(f"{server.url}/ui/sign-out", cookies=cookies)
        for number in range(1, 12):
            client.register("a", build_divisor_spec(number), labels={"run": f"é{number}"})
        client.register("B", build_divisor_spec(1))
        for version in (2, 3):
            client.set_alias("a", "prod", version)
        client.delete("a@11")
        client.delete("B", all=True)
        fit_id = client.open_fit("c", kind="minmax")
        client.put_part(fit_id, 1, [[1.0], [2.0]])
        assert "10 versions, 1 aliases" in run_cli(tmp_path, "backup", "first.db").stdout
    original = read_all_tables(server.store)
    assert all(original[table] for table in TABLES if not table.startswith("drift"))
    backup = (tmp_path / "first.db").read_bytes()

    with (
        Server(tmp_path, "--store", url, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        run_cli(tmp_path, "restore", "first.db", "--store", url)
        run_cli(tmp_path, "backup", "second.db", env={"NORMSERVE_STORE": url})
        assert client.apply("a@prod", [6.0]).tolist() == [2]
        assert [client.register(name, build_divisor_spec(99))["version"] for name in "aB"] == [
            12,
            2,
        ]
        assert client.commit_fit(fit_id, 1)["spec"]["max"] == [2]
    run_cli(tmp_path, "restore", "second.db", "--store", "again.db")
    assert read_all_tables(tmp_path / "again.db") == original
    assert (tmp_path / "first.db").read_bytes() == backup


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("backup new.db --store absent.db", "absent.db"),
        ("backup other.db", "--replace"),
        ("backup normserve.db --replace", "normserve.db"),
        ("backup new.db --store damaged.db", "a@1"),
        ("restore other.db", "new store"),
        ("restore notes.txt --store new.db", "not a database"),
    ],
)
def test_a_refusal_changes_no_file(tmp_path, arguments, expected_text):
    for name in ("normserve", "other", "damaged"):
        with closing(open_store(f"{tmp_path}/{name}.db")) as store:
            store.write(add_version)
    with closing(sqlite3.connect(tmp_path / "damaged.db")) as database, database:
        database.execute("UPDATE versions SET content = x'00'")
    (tmp_path / "notes.txt").write_text("These are somebody's notes. " * 10)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert expected_text in run_cli(tmp_path, *arguments.split(), fails=True).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
