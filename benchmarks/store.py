"""Throughput with a high-latency PostgreSQL, and the WAL volume that drift writes."""

import asyncio
import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import psycopg

from benchmarks.load import PostRequest, get_server_core, run_wrk
from benchmarks.measure import OURS, ResultRow, list_cores, measure_interleaved, report_speed_share
from benchmarks.servers import AUTHORIZATION, WRITE_KEY, run_normserve_server
from benchmarks.workloads import ROW_SPEC
from normserve.data.tensor import Tensor
from normserve.io.codecs import MSGPACK
from normserve_client import Client
from tests.postgres import Postgres
from tests.support import find_free_port

_WAL_MEASUREMENT_SECONDS, _LOCAL_STORE = 240, "PostgreSQL on loopback"


def run() -> Iterator[ResultRow]:
    with Postgres(fsync=True) as postgres:
        yield _benchmark_remote_store(postgres, milliseconds=15, lease_ms=40)
        yield _benchmark_remote_store(postgres, milliseconds=80, lease_ms=300)
        yield _measure_wal_volume(postgres.create_database())


def _benchmark_remote_store(postgres: Postgres, milliseconds: int, lease_ms: int) -> ResultRow:
    location, env = postgres.create_database(), {"NORMSERVE_LEASE_MS": str(lease_ms)}
    body = b"".join(MSGPACK.encode(Tensor(np.ones((1, 64), np.float32))))
    headers = {"Content-Type": MSGPACK.media_types[0]} | AUTHORIZATION
    serve = partial(run_normserve_server, core=get_server_core(), env=env)
    with (
        _run_delay_proxy(postgres.port, milliseconds / 1000) as port,
        serve(store=location) as (local_url, _),
        serve(store=location.replace(f":{postgres.port}/", f":{port}/")) as (delayed_url, _),
        Client(local_url, key=WRITE_KEY) as client,
    ):
        client.register("row", ROW_SPEC)
        posts = {
            contender: PostRequest(f"{url}/v1/normalizers/row/apply", body, headers)
            for contender, url in ((OURS, delayed_url), (_LOCAL_STORE, local_url))
        }
        samples = measure_interleaved(
            {contender: partial(run_wrk, post) for contender, post in posts.items()}, 9
        )
        if "Normalizer-Stale" in posts[OURS].send().headers:
            raise AssertionError("The replica behind the proxy responded with Normalizer-Stale.")
    workload = f"One row, PostgreSQL {milliseconds} ms away, a lease of {lease_ms} ms"
    return report_speed_share(workload, samples, _LOCAL_STORE, 0.8)


@contextmanager
def _run_delay_proxy(upstream: int, round_trip: float) -> Iterator[int]:
    """Yield the port of a loopback proxy to `upstream` that adds `round_trip` seconds."""
    port = find_free_port()
    proxy = multiprocessing.Process(target=_relay_forever, args=(port, upstream, round_trip / 2))
    proxy.start()
    try:
        yield port
    finally:
        proxy.terminate()
        proxy.join()


def _relay_forever(port: int, upstream: int, delay: float) -> None:
    async def relay(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        call_later = partial(asyncio.get_running_loop().call_later, delay)
        with suppress(OSError):
            while data := await source.read(2**16):
                call_later(target.write, data)
        call_later(target.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", upstream)
        await asyncio.gather(relay(reader, upstream_writer), relay(upstream_reader, writer))

    async def serve() -> None:
        await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()

    os.sched_setaffinity(0, list_cores()[-1:])
    asyncio.run(serve())


def _measure_wal_volume(location: str) -> ResultRow:
    random = np.random.default_rng(0)
    with (
        run_normserve_server(store=location) as (url, _),
        Client(url, key=WRITE_KEY) as client,
        psycopg.connect(location, autocommit=True) as connection,
    ):

        def read_wal_position() -> int:
            [(nbytes,)] = connection.execute("SELECT pg_current_wal_lsn() - '0/0'")
            return int(nbytes)

        client.fit("wide", random.normal(size=(2000, 1000)), kind="standardize")
        before, end = read_wal_position(), time.monotonic() + _WAL_MEASUREMENT_SECONDS
        while time.monotonic() < end:
            client.apply("wide", random.normal(size=(8, 1000)))
            time.sleep(0.02)
        daily_gigabytes = (read_wal_position() - before) * 86400 / _WAL_MEASUREMENT_SECONDS / 1e9
    workload = "Log written for drift in a day, one busy name of 1,000 features"
    return ResultRow(
        workload, f"{daily_gigabytes:.2f} GB", target="under 1.1 GB", is_met=daily_gigabytes < 1.1
    )
