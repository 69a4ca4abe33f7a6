"""A typical deployment of the handlers: async FastAPI routes, with `json` or msgpack."""

import json
from collections.abc import Callable
from typing import Any

import msgpack
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from benchmarks.peers.handlers import HANDLERS, PARAMETERS, apply_dense, to_array

_MSGPACK = "application/vnd.msgpack"
_ENCODINGS = {
    "json": (json.loads, json.dumps, "application/json"),
    "msgpack": (msgpack.unpackb, msgpack.packb, _MSGPACK),
}

app = FastAPI()


@app.post("/v1/normalizers/{name}/fit")
async def fit(name: str, request: Request) -> None:
    x = to_array(msgpack.unpackb(await request.body()))
    PARAMETERS[name] = await run_in_threadpool(lambda: (x.mean(axis=0), x.std(axis=0)))


@app.post("/v1/normalizers/{name}/apply")
async def apply(name: str, request: Request) -> Response:
    result = apply_dense(name, msgpack.unpackb(await request.body()))
    return Response(msgpack.packb(result), media_type=_MSGPACK)


def _add_route(path: str, encoding: str, handler: Callable[[Any], Any]) -> None:
    decode, encode, media_type = _ENCODINGS[encoding]

    @app.post(path)
    async def handle_request(request: Request) -> Response:
        return Response(encode(handler(decode(await request.body()))), media_type=media_type)


for path, (encoding, handler) in HANDLERS.items():
    _add_route(path, encoding, handler)
