"""The store's contract, which every database must satisfy."""

import random
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from datetime import timedelta

import pytest

from normserve.errors import Conflict, NotFound, Unavailable, UnsupportedFormat
from normserve.refs import Ref
from normserve_service.store import open_store
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.records import IdempotencyKey, NewVersion, WriteReply, make_timestamp
from normserve_service.store.sqlite import is_wal_safe


@pytest.fixture
def store(location):
    with closing(open_store(location)) as opened:
        yield opened


def add_version(writes, blob=b"blob"):
    return WriteReply(
        writes.add_version("a", NewVersion("maxabs", "digest", blob, {"k": "v'; --"})).version
    )


@pytest.mark.service
def test_racing_writers_migrate_once_and_get_distinct_numbers(location):
    def write_versions(_):
        with closing(open_store(location)) as store:
            return [store.write(add_version).status for _ in range(5)]

    with ThreadPoolExecutor(6) as pool:
        numbers = [
            number
            for writer_numbers in pool.map(write_versions, range(6))
            for number in writer_numbers
        ]
    assert sorted(numbers) == list(range(1, 31))


@pytest.mark.service
def test_racing_replays_write_once(store):
    with ThreadPoolExecutor(6) as pool:
        replies = set(
            pool.map(lambda _: store.write(add_version, IdempotencyKey("key", "same")), range(6))
        )
    assert replies == {WriteReply(1)}


@pytest.mark.service
def test_a_failed_write_leaves_nothing(store):
    def add_then_fail(writes):
        add_version(writes)
        raise Conflict

    with pytest.raises(Conflict):
        store.write(add_then_fail, IdempotencyKey("key", "first"))
    with pytest.raises(NotFound):
        store.read(lambda reads: reads.read_blob(Ref("a")))
    assert store.read(ReadTransaction.get_revision_number) == 0
    assert store.write(add_version, IdempotencyKey("key", "second")) == WriteReply(1)
    assert store.read(lambda reads: reads.get_version(Ref("a"))).labels == {"k": "v'; --"}


@pytest.mark.service
@pytest.mark.parametrize(("hours", "version"), [(23, 1), (25, 2)])
def test_a_key_is_kept_for_a_day(store, hours, version):
    store.write(add_version, IdempotencyKey("key", "same"))
    with store.database.begin_write() as query:
        query("UPDATE replies SET created_at = ?", make_timestamp(ago=timedelta(hours=hours)))
    assert store.write(add_version, IdempotencyKey("key", "same")) == WriteReply(version)


@pytest.mark.service
def test_a_newer_store_is_refused(store, location):
    with store.database.begin_write() as query:
        query("INSERT INTO migrations VALUES (999)")
    with pytest.raises(UnsupportedFormat, match="schema 999"):
        open_store(location)


@pytest.mark.service
def test_a_newer_sqlite_file_keeps_every_byte(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "store.db", isolation_level=None)) as newer:
        if not is_wal_safe(sqlite3.sqlite_version_info):  # Either way, not the mode we would set.
            newer.execute("PRAGMA journal_mode = WAL")
        newer.execute("CREATE TABLE migrations AS SELECT 999 AS number")
    before = path.read_bytes()
    with pytest.raises(UnsupportedFormat, match="schema 999"):
        open_store(str(path))
    assert path.read_bytes() == before


@pytest.mark.service
def test_random_operations_agree_with_a_dict(store):
    rng, last_versions, versions, aliases = random.Random(0), Counter(), {}, {}

    def try_write(is_allowed, method, *arguments):
        with nullcontext() if is_allowed else pytest.raises((Conflict, NotFound)):
            store.write(lambda writes: (getattr(writes, method)(*arguments), WriteReply(0))[1])
        return is_allowed

    for _ in range(150):
        # These sort one way by code point, and another in most locales.
        name, alias, choice = rng.choice(["a", "B", "a-b", "a_a"]), rng.choice("xy"), rng.random()
        version = rng.randint(1, last_versions[name] + 1)
        aliased_versions = {target for (owner, _), target in aliases.items() if owner == name}
        if choice < 0.35:
            last_versions[name] += 1
            versions[name, last_versions[name]] = blob = rng.randbytes(20)
            try_write(True, "add_version", name, NewVersion("kind", "digest", blob, {}))
        elif choice < 0.55:
            if try_write((name, version) in versions, "set_alias", name, alias, version):
                aliases[name, alias] = version
        elif choice < 0.75:
            if try_write((name, alias) in aliases, "delete_alias", name, alias):
                del aliases[name, alias]
        elif choice < 0.95:
            if try_write(
                (name, version) in versions and version not in aliased_versions,
                "delete",
                name,
                version,
            ):
                del versions[name, version]
        elif try_write(
            name in dict(versions.keys()) and not aliased_versions, "delete", name, None
        ):
            versions = {key: blob for key, blob in versions.items() if key[0] != name}
        listed = store.read(lambda reads: reads.list_normalizers(after="", limit=9, labels={}))
        assert [(record.name, record.version) for record in listed] == list(
            dict(sorted(versions)).items()
        )
    assert (
        store.read(lambda reads: {key: reads.read_blob(Ref(*key)) for key in versions}) == versions
    )
    assert (
        store.read(lambda reads: {key: reads.get_alias_target(*key) for key in aliases}) == aliases
    )


@pytest.mark.service
def test_postgresql_commits_durably_whatever_its_default(postgres):
    url = postgres.create_database() + "?options=-csynchronous_commit%3Doff"
    with closing(open_store(url)) as store, store.database.begin_write() as query:
        assert query("SHOW synchronous_commit") == [("on",)]


@pytest.mark.service
def test_sqlite_is_durable_and_survives_being_full(tmp_path):
    with closing(open_store(str(tmp_path / "store.db"))) as store:
        with store.database.begin_read() as query:
            assert (query("PRAGMA synchronous"), query("PRAGMA foreign_keys")) == ([(3,)], [(1,)])
            query("PRAGMA max_page_count = 50")
        with pytest.raises(Unavailable, match="full"):
            store.write(lambda writes: add_version(writes, bytes(10**6)))
        assert store.write(add_version) == WriteReply(1)


def test_wal_is_used_only_where_it_cannot_corrupt():
    assert all(map(is_wal_safe, [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 52, 0)]))
    assert not any(map(is_wal_safe, [(3, 40, 1), (3, 44, 5), (3, 45, 9), (3, 50, 6), (3, 51, 2)]))
