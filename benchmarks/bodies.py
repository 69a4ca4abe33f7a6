"""Request bodies that bypass the reply templates, each against a handwritten NumPy handler.

Consecutive requests differ in their values, and in the order of a record's fields.
"""

import csv
import io
import json
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import httpx
import msgpack
import numpy as np

import normserve
from benchmarks.load import PostRequest, compare_servers, run_wrk
from benchmarks.measure import (
    NO_SHORTCUTS,
    OURS,
    ResultRow,
    Samples,
    measure_interleaved,
    report_speed_share,
    report_speedup,
)
from benchmarks.over_http import GRANIAN, PLAIN, decode_result, start_contenders
from benchmarks.recipes import CHAIN, make_skewed_rows
from benchmarks.servers import AUTHORIZATION, WRITE_KEY
from benchmarks.workloads import RECIPE_SPEC, ROW_NAMES, ROW_SPEC, make_rows
from normserve_client import Client

_BODY_COUNT, _ROUNDS = 256, 7
_JSON, _MSGPACK = "application/json", "application/vnd.msgpack"
_shuffler = random.Random(0)


class BodyFormat(NamedTuple):
    """A request encoder and the matching response decoder."""

    media_type: str
    encode: Callable[[Any], bytes]
    decode: Callable[[httpx.Response], Any]


class BenchmarkCase(NamedTuple):
    workload: str
    name: str
    body_format: BodyFormat
    # The path of the peers' handler. `peer_format` is set if they use a different format.
    handler: str
    min_speedup: float = 0
    peer_format: BodyFormat | None = None


def _to_tensor_map(x: Any) -> dict[str, Any]:
    return {"dtype": x.dtype.name, "shape": x.shape, "data": x.tobytes()}


def _to_records(x: Any) -> Any:
    records = [
        dict(_shuffler.sample(list(zip(ROW_NAMES, row, strict=True)), 64)) for row in x.tolist()
    ]
    return records[0] if len(records) == 1 else records


def _encode_records_with_nulls(x: Any) -> bytes:
    """Encode JSON records of non-negative values, with about 10% of the fields null."""
    positive = np.where(np.abs(x) % 0.01 < 0.001, np.nan, np.abs(x))
    return json.dumps(_to_records(positive)).encode().replace(b"NaN", b"null")


def _records_to_array(records: Any) -> Any:
    record_list = records if isinstance(records, list) else [records]
    return np.array([[float(record[name]) for name in ROW_NAMES] for record in record_list])


def _encode_csv(x: Any) -> bytes:
    order = _shuffler.sample(range(64), 64)
    lines = [np.array(ROW_NAMES)[order], *x[:, order]]
    return "".join(",".join(map(str, line)) + "\n" for line in lines).encode()


def _decode_members(reply: httpx.Response) -> Any:
    tensors = msgpack.unpackb(reply.content)["tensors"]
    return [np.frombuffer(tensors[name]["data"], np.float32) for name in "xy"]


LISTS = BodyFormat(
    _JSON, lambda x: json.dumps(x.tolist()).encode(), lambda reply: reply.json()["data"]
)
RECORDS = BodyFormat(
    _JSON,
    lambda x: json.dumps(_to_records(x)).encode(),
    lambda reply: _records_to_array(reply.json()),
)
SKEWED_RECORDS = RECORDS._replace(encode=_encode_records_with_nulls)
PACKED_RECORDS = BodyFormat(
    _MSGPACK,
    lambda x: msgpack.packb(_to_records(x)),
    lambda reply: _records_to_array(msgpack.unpackb(reply.content)),
)
DENSE = BodyFormat(_MSGPACK, lambda x: msgpack.packb(_to_tensor_map(x)), decode_result)
MASKED = BodyFormat(
    _MSGPACK,
    lambda x: msgpack.packb(_to_tensor_map(x) | {"mask": _to_tensor_map(x > -4)}),
    decode_result,
)
MEMBERS = BodyFormat(
    _MSGPACK,
    lambda x: msgpack.packb({"tensors": {"x": _to_tensor_map(x), "y": _to_tensor_map(-x)}}),
    _decode_members,
)
CSV = BodyFormat(
    "text/csv",
    _encode_csv,
    lambda reply: _records_to_array(list(csv.DictReader(io.StringIO(reply.text)))),
)

CASES = (
    BenchmarkCase("JSON record", "named", RECORDS, "records", 4),
    BenchmarkCase(f"JSON record through `{CHAIN}`", "recipe", SKEWED_RECORDS, "recipe"),
    BenchmarkCase("JSON list", "row", LISTS, "lists", 5),
    BenchmarkCase("msgpack record", "named", PACKED_RECORDS, "packed_records"),
    BenchmarkCase("msgpack with a mask", "row", MASKED, "masked", 3),
    BenchmarkCase("msgpack, two members", "pair", MEMBERS, "members", 3),
    BenchmarkCase(
        "CSV, against their msgpack", "named", CSV, "v1/normalizers/row/apply", 0.15, DENSE
    ),
)


def run() -> Iterator[ResultRow]:
    with ExitStack() as stack:
        urls = start_contenders(stack)
        for contender in (OURS, NO_SHORTCUTS):
            _register_normalizers(urls[contender])
        for case in CASES:
            for max_rows, size in ((1, "one row"), (4, "1 to 4 rows")):
                workload, samples = (
                    f"{case.workload}, {size} of 64",
                    _measure_case(case, urls, max_rows),
                )
                yield report_speedup(workload, samples, PLAIN, case.min_speedup)
                yield report_speedup(workload, samples, GRANIAN)
        yield _benchmark_chain_record(urls[OURS])


def _register_normalizers(url: str) -> None:
    with Client(url, key=WRITE_KEY) as client:
        client.register("named", ROW_SPEC | {"columns": ROW_NAMES})
        client.register("recipe", RECIPE_SPEC | {"columns": ROW_NAMES})
        members = [ROW_SPEC | {"name": name} for name in "xy"]
        client.register("pair", {"kind": "multi", "members": members})


def _benchmark_chain_record(url: str) -> ResultRow:
    """Time a recipe against `standardize` on the same server. A tenth of the fields are null."""
    x, posts = make_skewed_rows(_BODY_COUNT), {}
    first, *others = (RECORDS.encode(row).replace(b"NaN", b"null") for row in x[:, None])
    for contender, kind in ((OURS, CHAIN), ("`standardize`", "standardize")):
        name, fitted = kind.replace(",", "-"), normserve.fit(x, kind=kind, columns=ROW_NAMES)
        with Client(url, key=WRITE_KEY) as client:
            client.register(name, fitted)
        headers = {"Content-Type": _JSON} | AUTHORIZATION
        posts[contender] = PostRequest(
            f"{url}/v1/normalizers/{name}/apply", first, headers, more_bodies=others
        )
        expected = fitted.apply(json.loads(first))
        if posts[contender].send().json() != expected:
            raise AssertionError(f"The server's {kind} differs from the library's.")
    samples = measure_interleaved(
        {contender: partial(run_wrk, post) for contender, post in posts.items()}, 9
    )
    return report_speed_share(f"JSON record of 64, `{CHAIN}`", samples, "`standardize`", 0.7)


def _measure_case(case: BenchmarkCase, urls: dict[str, str], max_rows: int) -> Samples:
    data = make_rows(_BODY_COUNT + max_rows)
    batches = [data[n : n + _shuffler.randint(1, max_rows)] for n in range(_BODY_COUNT)]
    posts, decoders = {}, {}
    for contender, url in urls.items():
        is_ours = contender in (OURS, NO_SHORTCUTS)
        body_format = case.body_format if is_ours else case.peer_format or case.body_format
        path = f"v1/normalizers/{case.name}/apply" if is_ours else case.handler
        first, *others = map(body_format.encode, batches)
        headers = {"Content-Type": body_format.media_type} | AUTHORIZATION
        posts[contender] = PostRequest(f"{url}/{path}", first, headers, more_bodies=others)
        decoders[posts[contender].url] = body_format.decode
    return compare_servers(posts, lambda reply: decoders[str(reply.url)](reply), rounds=_ROUNDS)
