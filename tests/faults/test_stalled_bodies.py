"""Memory is reserved for the received bytes of a body, not for its declared length."""

import gzip
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from normserve_service.runtime.resources import raise_descriptor_limit
from tests.faults.support import scale_for_soak
from tests.support import (
    NUMPY_BACKEND_ENV,
    RawConnection,
    Server,
    assert_problem,
    build_divisor_spec,
    measure_memory_growth,
    pack_tensor,
    scrape_metrics,
    unpack_tensor,
    wait_until,
)

pytestmark = pytest.mark.system


MIB = 2**20
APPLY = "/v1/normalizers/a/apply"
BODY = pack_tensor(np.full((240_000, 1), 200, np.uint32))


@pytest.fixture
def server(tmp_path, request):
    flags = ("--max-in-flight-bytes", str(64 * MIB), getattr(request, "param", "--shortcuts"))
    with Server(tmp_path, *flags, env=NUMPY_BACKEND_ENV) as server:
        httpx.put(f"{server.url}/v1/normalizers/a", json=build_divisor_spec(2)).raise_for_status()
        yield server
    assert "Traceback" not in server.log.read_text()


def apply(server, row_count):
    return httpx.post(
        server.url + APPLY, content=pack_tensor(np.ones((row_count, 1), np.float32)), timeout=60
    )


@pytest.mark.parametrize(
    ("server", "body", "headers"),
    [
        ("--shortcuts", BODY, []),
        ("--no-shortcuts", BODY, []),
        (
            "--shortcuts",
            gzip.compress(pack_tensor(np.ones((120_000, 1), np.float32))),
            ["Content-Encoding: gzip"],
        ),
    ],
    indirect=["server"],
    ids=["plain", "no shortcuts", "gzip"],
)
def test_the_bodies_that_have_stalled_longest_make_room(server, body, headers, report):
    raise_descriptor_limit()
    with measure_memory_growth(server) as growth, ExitStack() as stack:
        connections = []
        for _ in range(scale_for_soak(25, 100)):
            for _ in range(20):
                connections.append(connection := stack.enter_context(RawConnection(server.port)))
                connection.send(connection.build_head(APPLY, len(body), *headers) + body[:-4])
            assert len(unpack_tensor(apply(server, 100_000))) == 100_000
        oldest, problem = connections[0].read_response()
        assert (oldest.status, oldest.headers["Retry-After"]) == (503, "1")
        assert b"stalled" in problem
        connections[-1].send(body[-4:])
        assert connections[-1].read_response()[0].status == 200
        assert len(unpack_tensor(apply(server, MIB))) == MIB
    # Even 500 of the compressed bodies are 229 MiB.
    assert growth.nbytes < 160 * MIB
    report(f"{len(connections)} stalled bodies: {growth.nbytes // MIB} MiB more")


def test_a_declared_length_claims_nothing(server):
    with ExitStack() as stack:
        for path in (APPLY, APPLY, "/v1/tensors/convert?to=npy"):
            connection = stack.enter_context(RawConnection(server.port))
            connection.send(connection.build_head(path, 256 * MIB))
        assert len(unpack_tensor(apply(server, MIB))) == MIB
        wait_until(lambda: scrape_metrics(server.url)["normserve_bytes_in_flight"] == 0)

        connection.send(bytes(62 * MIB))
        wait_until(lambda: scrape_metrics(server.url)["normserve_bytes_in_flight"] >= 62 * MIB)
        assert_problem(apply(server, MIB), 503, "unavailable", "max_in_flight_bytes")
        # A body that does not fit into the budget is rejected before it is sent.
        late = stack.enter_context(RawConnection(server.port))
        late.send(late.build_head(APPLY, 4 * MIB))
        assert late.read_response()[0].status == 503
