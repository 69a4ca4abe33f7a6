"""Too many, too large and too slow requests, and a shutdown under load."""

import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import psutil
import pytest

from normserve_client import Client
from tests.faults.support import run_under_load, scale_for_soak
from tests.support import (
    MSGPACK,
    NUMPY_BACKEND_ENV,
    RawConnection,
    Server,
    assert_problem,
    build_divisor_spec,
    pack_tensor,
    scrape_metrics,
    wait_until,
)

pytestmark = pytest.mark.system


MIB = 2**20
MAX_BODY_BYTES, MAX_IN_FLIGHT_BYTES = scale_for_soak(8, 256) * MIB, scale_for_soak(64, 1024) * MIB
APPLY = "/v1/normalizers/a/apply"
ROW = pack_tensor(np.float32([[4]]))


def start_server(directory, *flags):
    server = Server(directory, *map(str, flags)).__enter__()
    with Client(server.url) as client:
        client.register("a", build_divisor_spec(2))
        client.apply("a", np.ones((MIB, 1), np.float32))
    return server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = (
        "--max-body-bytes",
        MAX_BODY_BYTES,
        "--max-in-flight-bytes",
        MAX_IN_FLIGHT_BYTES,
        "--max-concurrent-fits",
        2,
    )
    with ExitStack() as stack:
        yield stack.push(start_server(tmp_path_factory.mktemp("overload"), *limits))


def get_resident_bytes(server):
    return psutil.Process(server.process.pid).memory_info().rss


def test_many_connections_and_bodies_at_the_limit(server, report):
    body = pack_tensor(np.ones(((MAX_BODY_BYTES - 100) // 4, 1), np.float32))
    before = get_resident_bytes(server)

    def send(number):
        # Half of the requests have no Content-Length.
        view = memoryview(body)
        chunks = (bytes(view[start : start + MIB]) for start in range(0, len(body), MIB))
        headers = MSGPACK | ({"Content-Length": str(len(body))} if number % 2 else {})
        with http.stream("POST", APPLY, content=chunks, headers=headers) as reply:
            size = sum(map(len, reply.iter_raw()))
        is_complete = 0 <= size - len(body) < 8  # A reply is padded, to align its data.
        assert is_complete if reply.is_success else reply.headers["Retry-After"] == "1"
        return reply.status_code

    def check_health():
        assert http.get("/readyz").is_success
        assert http.post(APPLY, content=ROW).is_success
        return get_resident_bytes(server)

    with ExitStack() as stack:
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=120))
        connections = [stack.enter_context(RawConnection(server.port)) for _ in range(512)]
        with run_under_load(check_health) as sizes, ThreadPoolExecutor(32) as pool:
            statuses = pool.map(send, range(scale_for_soak(64, 96)))
            for connection in connections:
                connection.post(APPLY, ROW)
            assert {connection.read_last_float() for connection in connections} == {2}
            statuses = Counter(statuses)
        assert send(0) == 200
    assert statuses.keys() == {200, 503}
    wait_until(lambda: scrape_metrics(server.url)["normserve_bytes_in_flight"] == 0)
    # The allocator keeps up to 64 MiB that was freed, and each connection has its buffers.
    assert max(sizes) - before < MAX_IN_FLIGHT_BYTES + 128 * MIB
    report(
        f"{dict(statuses)}: {(max(sizes) - before) // MIB} MiB more, "
        f"with a limit of {MAX_IN_FLIGHT_BYTES // MIB}"
    )


def test_a_refusal_is_sent_even_if_the_bodies_fill_the_bound_to_its_last_byte(tmp_path):
    body = pack_tensor(np.ones((MIB, 1), np.float32))
    with ExitStack() as stack:
        server = stack.push(start_server(tmp_path, "--max-in-flight-bytes", 2 * len(body)))
        stalled = stack.enter_context(RawConnection(server.port))
        stalled.send(stalled.build_head(APPLY, len(body)) + body[:-1])
        wait_until(lambda: scrape_metrics(server.url)["normserve_bytes_in_flight"] >= len(body) - 1)
        reply = httpx.post(server.url + APPLY, content=body, headers=MSGPACK)
        assert_problem(reply, 503, "unavailable", "max_in_flight_bytes")


def test_good_bad_and_abandoned_requests_leave_memory_flat(server, report):
    rng, batch = random.Random(0), 100

    def send(count):
        with RawConnection(server.port) as connection:
            for _ in range(count // batch):
                for _ in range(batch - 3):
                    connection.post(APPLY, ROW)
                # Each of these is new to some cache.
                rows = rng.randrange(1, 200)
                connection.post(
                    APPLY,
                    pack_tensor(np.full((rows, 1), 4, np.float32)),
                    f"Accept: x/{rng.random()}",
                )
                connection.post(f"/v1/normalizers/n{rng.getrandbits(60)}/apply", ROW)
                connection.post(APPLY, b"[" + rng.randbytes(20), "Content-Type: application/json")
                assert Counter(
                    connection.read_response()[0].status // 100 for _ in range(batch)
                ) == {
                    2: batch - 2,
                    4: 2,
                }
                with RawConnection(server.port) as other:
                    other.send(
                        other.build_head(
                            rng.choice([APPLY, "/v1/normalizers/b/fit?kind=minmax"]), 99
                        )
                    )
        return get_resident_bytes(server)

    tenth = scale_for_soak(500, 100_000)
    sizes = [send(tenth) for _ in range(11)]
    # The caches fill up first, to their bounds.
    assert sizes[-1] - sizes[5] < 16 * MIB
    report(f"MiB after each {tenth} requests: {[size // MIB for size in sizes]}")


def test_fits_over_the_limit_get_a_503(server):
    fit = "/v1/normalizers/b/fit?kind=minmax"
    wait_until(lambda: scrape_metrics(server.url)["normserve_fits_in_flight"] == 0)
    with RawConnection(server.port) as first, RawConnection(server.port) as second:
        for connection in (first, second):
            connection.send(connection.build_head(fit, len(ROW)))
        wait_until(lambda: scrape_metrics(server.url)["normserve_fits_in_flight"] == 2)
        assert_problem(
            httpx.post(server.url + fit, content=ROW), 503, "unavailable", "max_concurrent_fits"
        )
        first.send(ROW)
        assert first.read_response()[0].status == 201
        assert httpx.post(server.url + fit, content=ROW).status_code == 201


def test_stalled_fits_of_one_key_do_not_block_another_key(tmp_path):
    def post_fit(key):
        return httpx.post(
            server.url + path, content=ROW, headers={"Authorization": f"Bearer {key}"}
        )

    def count_fits():
        return scrape_metrics(server.url, headers={"Authorization": "Bearer b"})[
            "normserve_fits_in_flight"
        ]

    path, env = (
        "/v1/normalizers/b/fit?kind=minmax",
        NUMPY_BACKEND_ENV | {"NORMSERVE_WRITE_KEYS": "a,b"},
    )
    with (
        Server(tmp_path, "--max-concurrent-fits", 2, env=env) as server,
        RawConnection(server.port) as oldest,
        RawConnection(server.port) as newest,
    ):
        for count, connection in enumerate((oldest, newest), start=1):
            connection.send(connection.build_head(path, len(ROW), "Authorization: Bearer a"))
            wait_until(lambda count=count: count_fits() == count)
        assert_problem(post_fit("a"), 503, "unavailable", "max_concurrent_fits")
        assert post_fit("b").status_code == 201
        head, _ = oldest.read_response()
        assert (head.status, head.headers["Retry-After"]) == (503, "1")
        newest.send(ROW)
        assert newest.read_response()[0].status == 201
        assert count_fits() == 0


def test_slow_clients_are_disconnected(tmp_path):
    with ExitStack() as stack:
        server = stack.push(start_server(tmp_path, "--body-timeout-seconds", 0.5))
        large_body = pack_tensor(np.ones((2**24, 1), np.uint8))

        def open_connection():
            """Each is opened just before its use, since the timeout runs from then on."""
            return stack.enter_context(RawConnection(server.port))

        silent = open_connection()
        half_a_head = open_connection()
        half_a_head.send(b"POST /v1/nor")
        endless_head = open_connection()
        with suppress(OSError):
            endless_head.send(b"POST / HTTP/1.1\r\nLong: " + b"a" * 2**24)
            pytest.fail("The head was taken whole.")
        not_reading = open_connection()
        not_reading.post(APPLY, large_body)
        dripping = open_connection()
        dripping.send(dripping.build_head(APPLY, 1000))
        with suppress(OSError):
            for _ in range(8):
                time.sleep(0.1)
                dripping.send(b" ")
        assert dripping.read_response()[0].status == 408
        assert (silent.read(), half_a_head.read()) == (b"", b"")
        wait_until(lambda: scrape_metrics(server.url)["normserve_bytes_in_flight"] == 0)
        with suppress(ConnectionResetError):
            assert len(not_reading.read()) < 2**26


def test_sigterm_finishes_requests_in_flight_but_only_until_the_deadline(tmp_path):
    with ExitStack() as stack:
        server = stack.push(start_server(tmp_path, "--drain-seconds", 1, "--shutdown-seconds", 2))
        finishing, stuck, probe = (
            stack.enter_context(RawConnection(server.port)) for _ in range(3)
        )
        for connection in (finishing, stuck):
            connection.send(connection.build_head(APPLY, len(ROW)) + ROW[:5])
        probe.post(APPLY, ROW)
        probe.read_response()
        server.process.terminate()
        with httpx.Client(base_url=server.url) as http:
            wait_until(lambda: http.get("/readyz").status_code == 503)

        def is_refusing_connections():
            with socket.socket() as attempt:
                return attempt.connect_ex(("127.0.0.1", server.port))

        wait_until(is_refusing_connections)
        finishing.send(ROW[5:])
        assert finishing.read_last_float() == 2
        server.process.wait(50)  # The stuck body alone would hold it for 60 s.
