"""`Expect: 100-continue`, with which a client sends its body only after an interim response."""

import numpy as np
import pytest

from tests.support import RawConnection, build_divisor_spec, pack_tensor

pytestmark = pytest.mark.service


EXPECT = "Expect: 100-continue"


@pytest.mark.parametrize(
    ("path", "length", "status"),
    [("/v1/normalizers/a/apply", 2**40, 413), ("/v1/normalizers/a/fit?kind=none", 9, 422)],
)
def test_an_early_refusal_closes_the_connection(server, path, length, status):
    with RawConnection(server.port) as connection:
        connection.send(connection.build_head(path, length, EXPECT))
        reply, _ = connection.read_response()
        assert (reply.status, reply.headers["Connection"]) == (status, "close")
        assert connection.read() == b""


def test_a_body_that_was_asked_for_leaves_it_open(server, client, name):
    client.register(name, build_divisor_spec(2))
    body, continue_response = pack_tensor(np.float32([[4]])), b"HTTP/1.1 100 Continue\r\n\r\n"
    with RawConnection(server.port) as connection:
        for ref, status in ((name, 200), ("absent", 404), (name, 200)):
            connection.send(
                connection.build_head(f"/v1/normalizers/{ref}/apply", len(body), EXPECT)
            )
            assert connection.read(len(continue_response)) == continue_response
            connection.send(body)
            assert connection.read_response()[0].status == status
