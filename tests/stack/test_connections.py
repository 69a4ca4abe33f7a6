"""The limits on connections and the handling of `Upgrade` hold with and without the shortcuts."""

import json
import socket
from contextlib import suppress

import pytest

from normserve_client import Client
from tests.support import NUMPY_BACKEND_ENV, RawConnection, Server, build_divisor_spec

pytestmark = pytest.mark.service


OFFER = "Connection: Upgrade, HTTP2-Settings", "HTTP2-Settings: AAEAAEAA", "Upgrade: h2c"
MIB = 2**20


@pytest.fixture(scope="module", params=["--shortcuts", "--no-shortcuts"])
def server(request, tmp_path_factory):
    flags = request.param, "--body-timeout-seconds", "1"
    with Server(tmp_path_factory.mktemp("connections"), *flags, env=NUMPY_BACKEND_ENV) as running:
        yield running


@pytest.fixture
def client(server, name):
    """A client of a server on which `name` has three versions, and `prod` has moved from 1 to 2."""
    with Client(server.url) as session:
        for version in (1, 2, 3):
            session.register(name, build_divisor_spec(version))
        for version in (1, 2):
            session.set_alias(name, "prod", version)
        yield session


def test_a_request_that_offers_an_upgrade_keeps_its_body(server, client, name):
    with RawConnection(server.port) as connection:
        connection.post(f"/v1/normalizers/{name}@prod/apply", b"[[8]]", *OFFER)
        assert json.loads(connection.read_response()[1])["data"] == [[4]]
        rollback = f"/v1/normalizers/{name}/aliases/prod/rollback"
        connection.post(rollback, b'{"expected_version": 3}', *OFFER)
        assert connection.read_response()[0].status == 409
    assert client.describe(f"{name}@prod")["version"] == 2


@pytest.mark.parametrize("offer", [(), OFFER], ids=["plain", "upgrade"])
@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/normalizers/{name}/aliases/prod/rollback"),
        ("DELETE", "/v1/normalizers/{name}/aliases/prod"),
        ("DELETE", "/v1/normalizers/{name}@3"),
        ("GET", "/v1/normalizers/{name}"),
        ("POST", "/v2/repository/index"),
    ],
)
def test_a_request_whose_body_never_arrives_is_not_run(server, client, name, method, path, offer):
    head = RawConnection.build_head(path.format(name=name), 23, *offer).replace(
        b"POST", method.encode(), 1
    )
    with RawConnection(server.port) as stalled, RawConnection(server.port) as closed:
        stalled.send(head)
        closed.send(head)
        closed.shutdown(socket.SHUT_WR)
        assert stalled.read_response()[0].status == 408
    assert client.describe(f"{name}@prod")["version"] == 2
    assert client.describe(name)["version"] == 3


@pytest.mark.parametrize(
    "start",
    [
        b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n",
        b"POST /v1/normalizers/a/apply HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n1\r\n1\r\n0\r\n",
    ],
    ids=["headers", "trailers"],
)
@pytest.mark.parametrize("line_end", [b"", b"\r\nX-Padding: "], ids=["one line", "many lines"])
def test_endless_headers_are_cut_off(server, start, line_end):
    chunk, sent_bytes = (b"x" * 1000 + line_end) * 64, 0
    with RawConnection(server.port) as connection:
        connection.send(start + b"X-Padding: ")
        with suppress(ConnectionError):
            while sent_bytes < 64 * MIB:
                connection.send(chunk)
                sent_bytes += len(chunk)
    # The buffers of both sockets take some MiB before the sender notices.
    assert sent_bytes < 16 * MIB


def test_incomplete_headers_time_out(server):
    with RawConnection(server.port) as connection:
        connection.send(b"GET /healthz HTTP/1.1\r\n")
        assert connection.read() == b""


def test_a_repeated_host_is_refused_every_time(server, client, name):
    for _ in range(3):
        client.apply(name, [[8.0]])
        with RawConnection(server.port) as connection:
            connection.post(f"/v1/normalizers/{name}/apply", b"[[8]]", *["Host: 127.0.0.1"] * 2)
            assert connection.read_response()[0].status == 400
