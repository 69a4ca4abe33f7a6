"""A lease renewal's reply arrives after that of a later query, and then an outage begins."""

import asyncio
import threading
from collections import Counter
from contextlib import asynccontextmanager, closing, contextmanager, suppress

import pytest

import normserve
from normserve.errors import NotFound, Unavailable
from normserve.refs import Ref
from normserve_service.serving.registry import Registry
from normserve_service.store import open_database, open_store
from normserve_service.store.database import StoreUnavailableError
from normserve_service.store.records import NewVersion, WriteReply
from normserve_service.store.store import Store
from tests.support import build_divisor_spec

pytestmark = pytest.mark.system


PROD = Ref("p", alias="prod")


class FaultyDatabase:
    """Wraps a database. It can be unreachable, and can delay the replies of lease renewals."""

    def __init__(self, database):
        self._database = database
        self.column_types, self.list_tables_sql = database.column_types, database.list_tables_sql
        self.begin_write, self.close = database.begin_write, database.close
        self.is_reachable = True
        self.delays_renewals = False
        self.renewal_delayed, self.renewals_released = threading.Event(), threading.Event()

    @contextmanager
    def begin_read(self):
        if not self.is_reachable:
            raise StoreUnavailableError("The database is unreachable.")
        statements = []
        with self._database.begin_read() as query:
            yield lambda sql, *values: statements.append(sql) or query(sql, *values)
        is_renewal = "lease" in threading.current_thread().name
        if is_renewal and self.delays_renewals and "changed_at" in statements[-1]:
            self.renewal_delayed.set()
            self.renewals_released.wait(60)


def commit_change(store, change):
    def apply_change(writes):
        change(writes)
        return WriteReply(200, b"")

    store.write(apply_change)


def add_version(store, divisor):
    normalizer = normserve.from_spec(build_divisor_spec(divisor))
    version = NewVersion(normalizer.kind, normalizer.digest, normserve.dumps(normalizer), {})
    commit_change(store, lambda writes: writes.add_version("p", version))


@asynccontextmanager
async def open_registry(database):
    with closing(Registry(Store(database), Counter(), cache_bytes=2**20)) as registry:
        await registry.open(None)
        try:
            yield registry
        finally:
            database.renewals_released.set()


async def look_up_version(registry):
    return (await registry.resolve(PROD)).version


async def describe_version(registry):
    return (await registry.describe(PROD))[0].version


@pytest.mark.parametrize("read_version", [look_up_version, describe_version])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_late_renewal_does_not_undo_what_a_request_has_seen(tmp_path, read_version, is_deleted):
    location = str(tmp_path / "store.db")
    database = FaultyDatabase(open_database(location))

    async def get_version_in_outage(store):
        async with open_registry(database) as registry:
            await registry.resolve(Ref("p", 2))
            if read_version is describe_version:
                await registry.resolve(PROD)
            database.delays_renewals = True
            commit_change(store, lambda writes: writes.set_alias("p", "prod", 2))
            while not database.renewal_delayed.is_set():
                registry.try_resolve_cached(PROD)
                await asyncio.sleep(0.001)
            database.delays_renewals = False
            if is_deleted:
                commit_change(store, lambda writes: writes.delete_alias("p", "prod"))
                with pytest.raises(NotFound):
                    await read_version(registry)
            else:
                commit_change(store, lambda writes: writes.roll_back_alias("p", "prod"))
                assert await read_version(registry) == 1
            database.is_reachable = False
            database.renewals_released.set()
            with suppress(Unavailable):
                while not (await registry.resolve(PROD)).stale:
                    await asyncio.sleep(0.001)
                await asyncio.sleep(0.01)  # The delayed renewal completes.
                return (await registry.resolve(PROD)).version
            return None

    with closing(open_store(location)) as store:
        for divisor in (1, 2):
            add_version(store, divisor)
        commit_change(store, lambda writes: writes.set_alias("p", "prod", 1))
        assert asyncio.run(get_version_in_outage(store)) == (None if is_deleted else 1)
