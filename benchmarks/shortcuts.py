"""The speedup of each shortcut: the full server against one with that shortcut disabled."""

import json
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.load import PostRequest, compare_servers
from benchmarks.measure import OURS, ResultRow, report_speedup
from benchmarks.over_http import build_apply_request, decode_result, start_normserve
from benchmarks.protocol import build_row_infer_request, decode_infer_result
from benchmarks.servers import AUTHORIZATION
from benchmarks.workloads import make_rows

_MIN_SPEEDUP = 1.15


def _build_msgpack_request(url: str) -> PostRequest:
    return build_apply_request(url, "row", make_rows(1))


def _build_json_request(url: str) -> PostRequest:
    """Build a request that no template serves, which isolates the parser bypass."""
    return PostRequest(
        _build_msgpack_request(url).url, json.dumps(make_rows(1).tolist()).encode(), AUTHORIZATION
    )


def run() -> Iterator[ResultRow]:
    with ExitStack() as stack:
        full_url = start_normserve(stack)
        for disabled_shortcut, workload, build_request, decode in (
            (
                "parser bypass",
                "a JSON row",
                _build_json_request,
                lambda reply: reply.json()["data"],
            ),
            ("write batching", "a msgpack row", _build_msgpack_request, decode_result),
            ("binary templates", "a msgpack row", _build_msgpack_request, decode_result),
            (
                "infer templates",
                "an infer of one row",
                build_row_infer_request,
                decode_infer_result,
            ),
        ):
            with ExitStack() as inner:
                other_url = start_normserve(
                    inner,
                    module="benchmarks.peers.disable_shortcut",
                    env={"DISABLED_SHORTCUT": disabled_shortcut},
                )
                samples = compare_servers(
                    {OURS: build_request(full_url), "without": build_request(other_url)}, decode
                )
            yield report_speedup(
                f"{disabled_shortcut}, {workload}", samples, "without", _MIN_SPEEDUP
            )
