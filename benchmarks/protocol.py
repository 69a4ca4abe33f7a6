"""The Open Inference Protocol: one worker on one core, against MLServer and PyTriton."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import httpx
import numpy as np

from benchmarks.load import PostRequest, compare_servers, get_server_core
from benchmarks.measure import NO_SHORTCUTS, OURS, ResultRow, report_speedup
from benchmarks.over_http import SHORTCUTS_OFF, start_normserve
from benchmarks.servers import AUTHORIZATION, run_peer_server
from benchmarks.workloads import make_images, make_rows

_HEADER_LENGTH_NAME = "Inference-Header-Content-Length"


def run() -> Iterator[ResultRow]:
    with ExitStack() as stack:
        ours = {
            OURS: start_normserve(stack),
            NO_SHORTCUTS: start_normserve(stack, env=SHORTCUTS_OFF),
        }
        for workload, name, peer, (body, headers) in (
            ("infer, one row of 64 as JSON", "row", "MLServer", _encode_json_row()),
            ("infer, one 224x224x3 image", "image", "PyTriton", _encode_binary_image()),
        ):
            path = f"/v2/models/{name}"
            with run_peer_server(peer.lower(), f"{path}/ready", core=get_server_core()) as server:
                posts = {
                    contender: PostRequest(f"{url}{path}/infer", body, headers | AUTHORIZATION)
                    for contender, url in (ours | {peer: server.url}).items()
                }
                yield report_speedup(workload, compare_servers(posts, decode_infer_result), peer, 8)


def build_row_infer_request(url: str) -> PostRequest:
    body, headers = _encode_json_row()
    return PostRequest(f"{url}/v2/models/row/infer", body, headers | AUTHORIZATION)


def _encode_json_row() -> tuple[bytes, dict[str, str]]:
    infer_input = {
        "name": "x",
        "shape": [1, 64],
        "datatype": "FP32",
        "data": make_rows(1).ravel().tolist(),
    }
    # MLServer calls the method that the output names.
    request = {"id": "7", "inputs": [infer_input], "outputs": [{"name": "transform"}]}
    return json.dumps(request).encode(), {"Content-Type": "application/json"}


def _encode_binary_image() -> tuple[bytes, dict[str, str]]:
    [image] = make_images(1)
    infer_input = {"name": "x", "shape": image.shape, "datatype": "UINT8"}
    infer_input["parameters"] = {"binary_data_size": image.nbytes}
    header = json.dumps(
        {"inputs": [infer_input], "parameters": {"binary_data_output": True}}
    ).encode()
    return header + image.tobytes(), {_HEADER_LENGTH_NAME: str(len(header))}


def decode_infer_result(reply: httpx.Response) -> Any:
    if _HEADER_LENGTH_NAME in reply.headers:
        return np.frombuffer(reply.content[int(reply.headers[_HEADER_LENGTH_NAME]) :], np.float32)
    return np.array(reply.json()["outputs"][0]["data"])
