"""Requests that repeat an earlier one skip the parser and ASGI, which must not show."""

import json
import socket
import time

import numpy as np
import pytest

from tests.support import RawConnection, pack_tensor

pytestmark = pytest.mark.service


OFFER = "Connection: Upgrade, HTTP2-Settings", "HTTP2-Settings: AAEAAEAA", "Upgrade: h2c"


def request(name, value, *headers):
    body = pack_tensor(np.float32([[value]]))
    return RawConnection.build_head(f"/v1/normalizers/{name}/apply", len(body), *headers) + body


@pytest.fixture
def wire(server, client, name):
    client.register(name, {"kind": "affine", "gain": [2]})
    with RawConnection(server.port) as opened:
        yield opened


def test_pipelined_requests_are_answered_in_order(wire, name):
    for _ in range(20):
        wire.send(request(name, 1) + request(name, 2) + request("absent", 3) + request(name, 4))
        assert [wire.read_last_float(), wire.read_last_float()] == [2, 4]
        assert json.loads(wire.read_response()[1])["code"] == "not_found"
        assert wire.read_last_float() == 8


def test_a_request_may_be_cut_anywhere(wire, name):
    whole = request(name, 3)
    for cut in range(len(whole)):
        wire.send(whole + whole[:cut])
        assert wire.read_last_float() == 6
        wire.send(whole[cut:])
        assert wire.read_last_float() == 6


def test_the_headers_are_the_same_and_close_is_honoured(wire, name):
    names = set()
    for _ in range(20):
        wire.send(request(name, 1))
        names.add(tuple(wire.read_response()[0].headers))
    assert len(names) == 1
    wire.send(request(name, 1, "Connection: close"))
    assert (wire.read_last_float(), wire.read()) == (2, b"")


def warmed(wire, whole):
    for _ in range(5):
        wire.send(whole)
        wire.read_response()
    return whole


def test_other_headers_may_differ_and_the_id_comes_back(wire, name):
    for number in range(20):
        traced = f"X-Request-ID: \tcall-{number} ", f"Cookie: visit={number}"
        wire.send(request(name, number, *traced))
        head, body = wire.read_response()
        assert head.headers["x-request-id"] == f"call-{number}"
        assert np.frombuffer(body[-4:], "f4") == 2 * number
    wire.send(request(name, 1, "X-Request-ID: not plain"))
    assert " " not in wire.read_response()[0].headers["x-request-id"]


def test_a_body_that_looks_like_a_known_request_is_only_a_body(wire, name):
    known = warmed(wire, request(name, 1))
    wire.send(RawConnection.build_head("/v1/tensors/convert?to=json", len(known)))
    time.sleep(0.05)
    wire.send(known)
    assert wire.read_response()[0].status == 400
    wire.send(request(name, 5))
    assert wire.read_last_float() == 10


def test_a_known_head_with_another_sort_of_body_goes_the_whole_way(wire, name):
    known = warmed(wire, request(name, 1))
    wire.send(known.replace(b"float32", b"float99"))
    assert wire.read_response()[0].status == 422


def test_a_body_may_come_long_after_its_known_head(wire, name):
    known = warmed(wire, request(name, 4))
    wire.send(known[:-3])
    time.sleep(0.3)
    wire.send(known[-3:])
    assert wire.read_last_float() == 8


def test_a_caller_that_has_stopped_sending_still_gets_its_reply(wire, name):
    wire.send(warmed(wire, request(name, 4)))
    wire.shutdown(socket.SHUT_WR)
    assert wire.read_last_float() == 8


def test_a_known_head_follows_a_new_version_at_once(wire, client, name):
    known = warmed(wire, request(name, 1))
    client.register(name, {"kind": "affine", "gain": [7]})
    wire.send(known)
    assert wire.read_last_float() == 7


def test_an_offer_of_http_2_is_passed_over(wire, name):
    for number in range(5):
        wire.send(request(name, number, *OFFER))
        assert wire.read_last_float() == 2 * number


@pytest.mark.parametrize("padding", [0, 10_000])
def test_an_offer_is_passed_over_wherever_its_packets_end(wire, name, padding):
    whole = request(name, 3, *OFFER, "X-Padding: " + "x" * padding)
    head_end = whole.index(b"\r\n\r\n") + 4
    for cut in (10, whole.index(b"h2c"), head_end - 1, head_end, head_end + 1, len(whole)):
        wire.send(whole[:cut])
        time.sleep(0.02)
        wire.send(whole[cut:])
        assert wire.read_last_float() == 6


def test_pipelined_offers_are_passed_over(wire, name):
    body = pack_tensor(np.float32([[4]]))
    chunked = RawConnection.build_head(f"/v1/normalizers/{name}/apply", 0, *OFFER).replace(
        b"Content-Length: 0", b"Transfer-Encoding: chunked"
    )
    chunked += b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    last = request(name, 5, *OFFER, "Connection: close")
    wire.send(
        request(name, 1) + request(name, 2, *OFFER) + request(name, 3, *OFFER) + chunked + last
    )
    assert [wire.read_last_float() for _ in range(5)] == [2, 4, 6, 8, 10]
    assert wire.read() == b""
