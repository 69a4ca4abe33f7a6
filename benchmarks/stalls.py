"""The maximum latency of one row and of `/healthz` while the worker processes one huge request."""

import io
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import ResultRow
from benchmarks.servers import WRITE_KEY, run_normserve_server

_MAX_LATENCY_SECONDS, _PAUSE_SECONDS = 0.1, 0.002
_CHUNK_BYTES = 2**20
_MEMBER_COUNT, _BASE_PATH = 4096, "/v1/normalizers"

# The description, the request line (method and path), and the body.
Request = tuple[str, str, bytes]


def run() -> Iterator[ResultRow]:
    headers = {"Authorization": f"Bearer {WRITE_KEY}"}
    with (
        run_normserve_server() as (url, _),
        httpx.Client(base_url=url, headers=headers, timeout=300) as load_client,
        httpx.Client(base_url=url, headers=headers, timeout=300) as probe,
    ):
        load_client.put(
            f"{_BASE_PATH}/row", json={"kind": "maxabs", "max_abs": [2]}
        ).raise_for_status()
        probes = [
            lambda: probe.post(f"{_BASE_PATH}/row/apply", content=b"[[4]]").raise_for_status(),
            lambda: probe.get("/healthz").raise_for_status(),
        ]
        for workload, request_line, body in generate_requests():
            started_at = time.perf_counter()
            max_latency = measure_max_latency(
                partial(send_request, load_client, request_line, body), probes
            )
            duration_text = f"the request took {time.perf_counter() - started_at:.1f} s"
            figure, is_met = f"{max_latency * 1e3:.0f} ms", max_latency < _MAX_LATENCY_SECONDS
            yield ResultRow(
                f"Longest wait, {workload}",
                figure,
                result=duration_text,
                target="under 100 ms",
                is_met=is_met,
            )


def measure_max_latency(task: Callable[[], object], probes: list[Callable[[], object]]) -> float:
    latencies = []
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(task)
        while not (latencies and future.done()):
            for probe in probes:
                started_at = time.perf_counter()
                probe()
                latencies.append(time.perf_counter() - started_at)
            time.sleep(_PAUSE_SECONDS)
        future.result()
    return max(latencies)


def send_request(http: httpx.Client, request_line: str, body: bytes) -> None:
    """Stream `body` and discard the response in chunks, so that the probes do not stall."""
    method, path = request_line.split()
    # With a single buffer, httpx copies the remainder after each write, and holds the GIL
    # meanwhile.
    chunks = (body[start : start + _CHUNK_BYTES] for start in range(0, len(body), _CHUNK_BYTES))
    length = {"Content-Length": str(len(body))}
    with http.stream(method, path, content=chunks, headers=length) as reply:
        if reply.is_error:
            raise RuntimeError(f"{request_line} failed: {reply.read()!r}")
        for _ in reply.iter_raw():
            pass


def generate_requests() -> Iterator[Request]:
    """Yield the requests in order, as later ones use the normalizers that earlier ones store."""
    rng = np.random.default_rng(0)
    yield from _generate_quantile_requests(rng.normal(size=(1000, 5000)).astype("f4"))
    yield from _generate_encoding_requests(rng.normal(size=(15_000, 64)))
    yield from _generate_multi_requests(rng.normal(size=(8, 4)).astype("f4"))
    yield from _generate_wide_requests(1_000_000)
    yield "the OpenAPI document", "GET /openapi.json", b""
    yield "/metrics", "GET /metrics", b""
    yield "the list on the page", "GET /ui", b""


def _generate_quantile_requests(data: np.ndarray) -> Iterator[Request]:
    name, description = f"{_BASE_PATH}/quantile", "5,000 quantile features"
    yield f"a fit of {description}", f"POST {name}/fit?kind=quantile", _encode_msgpack(data)
    yield f"a description of {description}", f"GET {name}", b""
    yield f"the blob of {description}", f"GET {name}/blob?summary=true", b""
    yield f"ONNX of {description}", f"GET {name}/blob?format=onnx", b""
    yield f"one row of {description}", f"POST {name}/apply", _encode_msgpack(data[:1])
    yield f"200 rows of {description}", f"POST {name}/apply", _encode_msgpack(data[:200])
    yield f"the drift of {description}", f"GET {name}/drift", b""
    yield f"the page of {description}", "GET /ui/normalizers/quantile", b""
    yield f"a diff of {description}", "GET /ui/normalizers/quantile/compare?before=1&after=1", b""


def _generate_encoding_requests(data: np.ndarray) -> Iterator[Request]:
    names, rows = [f"c{index}" for index in range(data.shape[1])], data.tolist()
    records = [dict(zip(names, row, strict=True)) for row in rows]
    lines = [",".join(names), *(",".join(map(repr, row)) for row in rows)]
    tensor = {"name": "input", "datatype": "FP64", "shape": data.shape, "data": rows}
    pq.write_table(pa.table(list(data.T), names), parquet := io.BytesIO())
    fit, apply = f"POST {_BASE_PATH}/table/fit?kind=standardize", f"POST {_BASE_PATH}/table/apply"
    yield "a fit of 20 MB of JSON", fit, _encode_json(rows)
    yield "a fit of 20 MB of CSV", fit, "\n".join(lines).encode()
    yield "an apply of 20 MB of JSON", apply, _encode_json(rows)
    yield "the same as JSON records", apply, _encode_json(records)
    yield "the same as msgpack records", apply, msgpack.packb(records)
    yield "the same as lists in a msgpack map", apply, msgpack.packb({"data": rows})
    yield "the same as CSV", apply, "\n".join(lines).encode()
    yield "the same as Parquet", apply, parquet.getvalue()
    yield (
        "the same as a JSON infer",
        "POST /v2/models/table/infer",
        _encode_json({"inputs": [tensor]}),
    )
    yield "the same converted to JSON", "POST /v1/tensors/convert?to=json", _encode_msgpack(data)
    yield "an apply of 230 MB of msgpack", apply, _encode_msgpack(np.tile(data, (30, 1)))


def _generate_multi_requests(data: np.ndarray) -> Iterator[Request]:
    name, description = f"{_BASE_PATH}/multi", "4,096 members"
    member_spec = {"kind": "standardize", "mean": [1, 2, 3, 4], "std": [1, 2, 3, 4]}
    members = [{"name": f"m{number}"} | member_spec for number in range(_MEMBER_COUNT)]
    batch = msgpack.packb({"tensors": {member["name"]: _to_tensor_map(data) for member in members}})
    yield (
        f"a PUT of {description}",
        f"PUT {name}",
        _encode_json({"kind": "multi", "members": members}),
    )
    yield f"a description of {description}", f"GET {name}", b""
    yield f"an apply of {description}", f"POST {name}/apply", batch
    yield f"/v2 metadata of {description}", "GET /v2/models/multi", b""
    yield f"the drift of {description}", f"GET {name}/drift", b""


def _generate_wide_requests(count: int) -> Iterator[Request]:
    name, description = f"{_BASE_PATH}/wide", "a million named features"
    columns = [f"c{index}" for index in range(count)]
    spec = {"kind": "maxabs", "max_abs": [2.5] * count, "columns": columns}
    row = np.ones((1, count), "f2")
    yield f"a PUT of {description}", f"PUT {name}", _encode_json(spec)
    yield f"a description of {description}", f"GET {name}", b""
    yield f"one row of {description}", f"POST {name}/apply", _encode_msgpack(row)
    open_fit_body = _encode_json({"name": "wide", "spec": {"kind": "maxabs", "columns": columns}})
    yield f"opening a fit of {description}", "POST /v1/fits", open_fit_body


def _to_tensor_map(data: np.ndarray) -> dict[str, object]:
    return {"dtype": data.dtype.name, "shape": data.shape, "data": data.tobytes()}


def _encode_msgpack(data: np.ndarray) -> bytes:
    return msgpack.packb(_to_tensor_map(data))


def _encode_json(value: object) -> bytes:
    return json.dumps(value).encode()
