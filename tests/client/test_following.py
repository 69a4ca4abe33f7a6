import asyncio

import httpx
import pytest

from normserve.errors import InvalidSpec, NotFound
from normserve_client import AsyncClient, Client
from tests.support import Server, wait_until

pytestmark = pytest.mark.service


def register_two_versions(client, name):
    for gain in (2, 3):
        client.register(name, {"kind": "affine", "gain": [gain]})
    client.set_alias(name, "prod", 1)


def test_it_follows_by_etag_and_outlives_the_server(tmp_path):
    statuses = []
    hooks = {"response": [lambda reply: statuses.append(reply.status_code)]}
    server = Server(tmp_path)
    with Client(server.url, event_hooks=hooks) as client:
        with server:
            register_two_versions(client, "a")
            follower = client.load("a@prod", follow=0.05)
            wait_until(lambda: httpx.codes.NOT_MODIFIED in statuses)
            assert (follower.apply([1.0]).tolist(), follower.ref) == ([2], "a@1")
            client.set_alias("a", "prod", 2)
            wait_until(lambda: follower.version == 2)
        follower.refresh()
        assert follower.stale
        assert follower.revert([3.0]).tolist() == [1]
        with server:
            client.set_alias("a", "prod", 1)
            wait_until(lambda: follower.version == 1 and not follower.stale)


def test_a_deleted_alias_keeps_its_version_and_says_so(client, name, caplog):
    register_two_versions(client, name)
    with client.load(f"{name}@prod", follow=True) as follower:
        client.delete_alias(name, "prod")
        follower.refresh()
    assert (follower.version, follower.stale) == (1, True)
    assert f"Keeping {name}@1" in caplog.text


def test_the_first_load_must_work(client, name):
    with pytest.raises(NotFound):
        client.load(name, follow=True)
    register_two_versions(client, name)
    with pytest.raises(InvalidSpec, match="follow"):
        client.load(name, follow=-1)


def test_an_async_follower_follows_an_alias(server, client, name):
    async def follow():
        async with AsyncClient(server.url) as other, asyncio.timeout(60):
            follower = await other.load(f"{name}@prod", follow=0.02)
            await other.set_alias(name, "prod", 2)
            while follower.version != 2:
                await asyncio.sleep(0.01)
        return follower.apply([1.0]).tolist()

    register_two_versions(client, name)
    assert asyncio.run(follow()) == [3]
