"""A speed-optimized deployment of the handlers: granian's RSGI interface, with msgspec."""

import sys
from functools import partial
from typing import Any

import msgspec
from granian import Granian
from granian.constants import Interfaces

from benchmarks.peers.handlers import HANDLERS, PARAMETERS, apply_dense

_ENCODINGS = {
    "json": (msgspec.json, [("content-type", "application/json")]),
    "msgpack": (msgspec.msgpack, [("content-type", "application/vnd.msgpack")]),
}
_ROUTES = HANDLERS | {
    f"/v1/normalizers/{name}/apply": ("msgpack", partial(apply_dense, name)) for name in PARAMETERS
}


async def app(scope: Any, protocol: Any) -> None:
    if scope.method == "GET":
        protocol.write(200, [])
        return
    encoding, handler = _ROUTES[scope.path]
    codec, headers = _ENCODINGS[encoding]
    request = codec.decode(await protocol.read())
    protocol.write_bytes(200, headers, codec.encode(handler(request)))


if __name__ == "__main__":
    target, port = "benchmarks.peers.run_granian:app", int(sys.argv[1])
    Granian(target, port=port, interface=Interfaces.RSGI, websockets=False).serve()
