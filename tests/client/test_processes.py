"""Clients and followers in forked and spawned workers, and calls with a deadline."""

import asyncio
import itertools
import multiprocessing
import pickle
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from normserve.errors import InvalidInput, NotFound, Unavailable
from normserve.utils import imports
from normserve_client import AsyncClient, Client, exchange
from tests.support import build_divisor_spec, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def run_in_workers(method, function, arguments):
    """Call `function` in a separate process for each of `arguments`, and return the results."""
    context = multiprocessing.get_context(method)
    results = context.Queue()
    workers = [
        context.Process(target=put_result, args=(results, function, worker_arguments))
        for worker_arguments in arguments
    ]
    for worker in workers:
        worker.start()
    worker_results = [results.get(timeout=90) for _ in workers]
    for worker in workers:
        worker.join()
    return worker_results


def put_result(results, function, arguments):
    try:
        results.put(function(*arguments))
    except Exception as error:
        results.put(repr(error))


def count_correct_results(client, name, number):
    x = np.full((1, 1), 2.0 * number)
    if isinstance(client, Client):
        with client:
            return sum(client.apply(name, x).item() == number for _ in range(50))

    async def count():
        return sum([(await client.apply(name, x)).item() == number for _ in range(50)])

    return asyncio.run(count())


@pytest.mark.service
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_do_not_share_connections(server, name, method):
    with Client(server.url, retries=0) as client:
        client.register(name, build_divisor_spec(2))
        counts = run_in_workers(
            method, count_correct_results, [(client, name, n) for n in range(3)]
        )
        assert counts == [50] * 3
        assert count_correct_results(client, name, 7) == 50


@pytest.mark.service
def test_async_client_workers_do_not_share_connections(server, name):
    with asyncio.Runner() as runner:
        client = AsyncClient(server.url, retries=0)
        runner.run(client.register(name, build_divisor_spec(2)))
        counts = run_in_workers(
            "fork", count_correct_results, [(client, name, n) for n in range(3)]
        )
        runner.run(client.aclose())
    assert counts == [50] * 3


def register_and_wait_for_version(client, follower, name):
    client.register(name, build_divisor_spec(4))
    wait_until(lambda: follower.version == 2)
    return follower.apply([[8.0]]).item(), follower.stale


@pytest.mark.service
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_follower_follows_in_a_worker(server, name, method):
    with Client(server.url) as client:
        client.register(name, build_divisor_spec(2))
        follower = client.load(name, follow=0.05)
        assert run_in_workers(
            method, register_and_wait_for_version, [(client, follower, name)]
        ) == [(2, False)]


@pytest.mark.service
def test_a_transport_that_was_used_is_not_shared(server):
    with Client(server.url, transport=httpx.HTTPTransport()) as client:
        assert run_in_workers("fork", Client.ready, [(client,)]) == [None]
        client.ready()
        assert "transport" in run_in_workers("fork", Client.ready, [(client,)])[0]


def use_a_new_client(url, transport):
    return Client(url, transport=transport).ready()


@pytest.mark.service
def test_a_transport_that_another_client_used_is_not_shared(server):
    with Client(server.url, transport=(transport := httpx.HTTPTransport())) as client:
        client.ready()
        assert "transport" in run_in_workers("fork", use_a_new_client, [(server.url, transport)])[0]


def count_follower_threads(name):
    return sum(thread.name == f"normserve {name}" for thread in threading.enumerate())


@pytest.mark.service
def test_copies_of_a_follower_end_when_dropped_or_with_their_client(server, name):
    with Client(server.url) as client:
        client.register(name, build_divisor_spec(2))
        pickled = pickle.dumps((client, client.load(name, follow=0.02)))
        wait_until(lambda: not count_follower_threads(name))
    client, follower = pickle.loads(pickled)
    with client, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: follower.refresh(), range(4)))
        assert (count_follower_threads(name), follower.stale) == (1, False)
    wait_until(lambda: not count_follower_threads(name))


@pytest.mark.service
def test_an_asyncio_follower_can_be_pickled_and_dropped(server, name):
    async def pickle_follower():
        async with AsyncClient(server.url) as client:
            await client.register(name, build_divisor_spec(2))
            return pickle.dumps((client, await client.load(name, follow=0.02)))

    async def follow(content):
        client, follower = pickle.loads(content)
        async with client, asyncio.timeout(60):
            await client.register(name, build_divisor_spec(4))
            while follower.version != 2:
                await asyncio.sleep(0.01)
            result, follower = follower.apply([[8.0]]).item(), weakref.ref(follower)
            while follower() or len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0.01)
        return result

    assert asyncio.run(follow(asyncio.run(pickle_follower()))) == 2


def test_a_fork_while_a_thread_looks_for_plugins_leaves_no_lock_held():
    def can_lock():
        return imports._lock.acquire(blocking=False)

    with imports._lock, ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_in_workers, "fork", can_lock, [()]).result() == [True]


@pytest.mark.service
def test_a_follower_keeps_the_deadline_of_its_load(server, client, name):
    client.register(name, build_divisor_spec(2))
    with Client(server.url, deadline=1e-9) as short_deadline_client:
        follower = short_deadline_client.load(name, follow=True, deadline=60)
        client.register(name, build_divisor_spec(4))
        follower.refresh()
        assert (follower.version, follower.stale) == (2, False)


@pytest.mark.service
def test_a_deadline_is_enforced_within_a_large_body(server, client, name, monkeypatch):
    client.register(name, build_divisor_spec(2))
    x = np.arange(2.0**18).reshape(-1, 1)
    np.testing.assert_array_equal(client.apply(name, x, deadline=60), x / 2)
    sent = []

    class SlowLink(httpx.BaseTransport):
        def handle_request(self, request):
            sent.extend(map(len, request.stream))

    monkeypatch.setattr(exchange, "monotonic", lambda: 100.0 * len(sent))
    with pytest.raises(Unavailable, match="deadline"):
        Client(server.url, transport=SlowLink()).apply(name, x, deadline=60)
    assert sum(sent) < x.nbytes / 10


@pytest.mark.service
def test_a_pickle_has_no_key_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("NORMSERVE_KEY", "a-secret-of-the-environment")
    with Client(server.url) as client:
        assert b"secret" not in pickle.dumps(client)


@pytest.fixture
def silent_url():
    """The URL of a port that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.service
def test_a_deadline_ends_a_call_that_timeouts_and_retries_would_not(silent_url, monkeypatch):
    async def call_async():
        async with AsyncClient(silent_url, timeout=None, retries=10**6) as client:
            await client.load("any", deadline=0.05)

    monkeypatch.setattr(time, "sleep", pytest.fail)
    with Client(silent_url, timeout=None, retries=10**6, deadline=0.05) as client:
        for call in (client.ready, lambda: client.fit("any", np.eye(2), kind="minmax")):
            with pytest.raises(Unavailable, match=r"deadline.* 1 attempt"):
                call()
    with pytest.raises(Unavailable, match="deadline"):
        asyncio.run(call_async())


@pytest.mark.service
def test_a_deadline_ends_an_endless_upload(client, name):
    with pytest.raises(Unavailable, match="deadline"):
        client.fit(name, itertools.repeat(np.eye(2)), kind="minmax", deadline=0.3)
    with pytest.raises(NotFound):
        client.describe(name)
    with pytest.raises(InvalidInput, match="deadline"):
        client.ready(deadline=0)
