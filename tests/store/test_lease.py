"""Lease expiry, on a manual clock."""

import asyncio
from collections import Counter
from contextlib import closing

import pytest

import normserve
from normserve.refs import Ref
from normserve_service.serving.registry import Registry
from normserve_service.store import open_database, open_store
from normserve_service.store.records import NewVersion, WriteReply
from normserve_service.store.store import Store
from tests.support import build_divisor_spec

LEASE_SECONDS = 10


def add_version(store):
    normalizer = normserve.from_spec(build_divisor_spec(2))
    version = NewVersion(normalizer.kind, normalizer.digest, normserve.dumps(normalizer), {})
    store.write(lambda writes: WriteReply(201, b"%d" % writes.add_version("a", version).version))


@pytest.mark.parametrize(
    ("elapsed_seconds", "expected_version"), [(LEASE_SECONDS - 0.001, 1), (LEASE_SECONDS, 2)]
)
def test_a_cached_ref_is_served_until_the_lease_expires(
    tmp_path, elapsed_seconds, expected_version
):
    location = str(tmp_path / "store.db")
    now = 100.0

    async def resolve_after_write(writer):
        nonlocal now
        store = Store(open_database(location))
        with closing(Registry(store, Counter(), cache_bytes=2**20, clock=lambda: now)) as registry:
            await registry.open(lease_ms=1000 * LEASE_SECONDS)
            assert (await registry.resolve(Ref("a"))).version == 1
            add_version(writer)
            now += elapsed_seconds
            return await registry.resolve(Ref("a"))

    with closing(open_store(location)) as writer:
        add_version(writer)
        resolved = asyncio.run(resolve_after_write(writer))
    assert (resolved.version, resolved.stale) == (expected_version, False)
