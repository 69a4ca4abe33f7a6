"""msgpack over HTTP: one worker on one core, against FastAPI, granian, mosec and bare ASGI."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import httpx
import msgpack
import numpy as np

from benchmarks.load import PostRequest, compare_servers, get_server_core
from benchmarks.measure import (
    NO_SHORTCUTS,
    OURS,
    ResultRow,
    find_fastest,
    pin_to_core,
    report_speed_share,
    report_speedup,
    report_time_ratio,
    time_calls,
)
from benchmarks.servers import (
    AUTHORIZATION,
    WRITE_KEY,
    run_normserve_server,
    run_peer_server,
    run_uvicorn_server,
)
from benchmarks.workloads import IMAGE_SPEC, ROW_SPEC, check_agreement, make_images, make_rows
from normserve_client import Client

PLAIN, GRANIAN, BARE = "plain FastAPI", "granian", "bare ASGI"
SHORTCUTS_OFF = {"NORMSERVE_SHORTCUTS": "false"}
_HEADERS = {"Content-Type": "application/vnd.msgpack"}
_MOSEC_ROUTES = {"mosec, unbatched": 1, "mosec, batches of 8": 8, "mosec, batches of 16": 16}


def run() -> Iterator[ResultRow]:
    core = get_server_core()
    with ExitStack() as stack:
        urls = start_contenders(stack)
        bare = stack.enter_context(run_uvicorn_server("bare_asgi", "/", core=core)).url
        mosec = stack.enter_context(run_peer_server("mosec", "/", core=core)).url

        def build_requests(name: str, data: Any) -> dict[str, PostRequest]:
            return {
                contender: build_apply_request(url, name, data) for contender, url in urls.items()
            }

        def add_mosec_requests(posts: dict[str, PostRequest]) -> dict[str, PostRequest]:
            routes = _MOSEC_ROUTES.items()
            return posts | {
                contender: posts[OURS]._replace(url=f"{mosec}/{route}")
                for contender, route in routes
            }

        workload = "HTTP, one 224x224x3 image"
        samples = compare_servers(
            add_mosec_requests(build_requests("image", make_images(1)[0])), decode_result
        )
        yield report_speedup(workload, samples, PLAIN, 8)
        yield report_speedup(workload, samples, GRANIAN)
        yield report_speedup(workload, samples, find_fastest(samples, _MOSEC_ROUTES), 4)

        posts = build_requests("row", make_rows(1))
        baseline_posts = {BARE: posts[OURS]._replace(url=f"{bare}/0")}
        workload = "HTTP, one row of 64"
        samples = compare_servers(add_mosec_requests(posts), decode_result, baseline_posts)
        yield report_speedup(workload, samples, PLAIN, 3.5)
        yield report_speedup(workload, samples, GRANIAN)
        yield report_speedup(workload, samples, find_fastest(samples, _MOSEC_ROUTES), 2.5)
        yield report_speed_share(workload, samples, BARE, 0.7)
        samples_without_shortcuts = {OURS: samples[NO_SHORTCUTS], PLAIN: samples[PLAIN]}
        yield report_speedup(f"{workload}, `--no-shortcuts`", samples_without_shortcuts, PLAIN, 2)

        varying = 'wrk.headers["X-Trace"] = tostring(n)'
        traced = {
            contender: posts[contender]._replace(varying=varying)
            for contender in (OURS, NO_SHORTCUTS, PLAIN)
        }
        yield report_speedup(
            f"{workload}, a header varies", compare_servers(traced, decode_result), PLAIN, 3.5
        )

        for workload, name, data in (
            ("HTTP, 32 images", "image", make_images(32)),
            ("HTTP, 10,000x64 rows", "row", make_rows(10_000)),
        ):
            posts = build_requests(name, data)
            baseline_posts = {BARE: posts[OURS]._replace(url=f"{bare}/{4 * data.size}")}
            samples = compare_servers(posts, decode_result, baseline_posts, connections=4)
            yield report_speedup(workload, samples, PLAIN)
            yield report_speedup(workload, samples, GRANIAN)
            yield report_speed_share(workload, samples, BARE, 0.7)
        yield _benchmark_client(urls[OURS])


def start_normserve(stack: ExitStack, **options: Any) -> str:
    """Start a normserve that serves `row` and `image`, and return its URL."""
    url = stack.enter_context(run_normserve_server(core=get_server_core(), **options)).url
    with Client(url, key=WRITE_KEY) as client:
        client.register("row", ROW_SPEC)
        client.register("image", IMAGE_SPEC)
    return url


def start_normserve_and_fastapi(stack: ExitStack) -> tuple[str, str]:
    """Start normserve and plain FastAPI, and return their URLs."""
    plain = run_uvicorn_server("plain_fastapi", "/openapi.json", core=get_server_core())
    return start_normserve(stack), stack.enter_context(plain).url


def start_contenders(stack: ExitStack) -> dict[str, str]:
    """Start normserve with and without shortcuts, FastAPI and granian, and return their URLs."""
    ours, plain = start_normserve_and_fastapi(stack)
    return {
        OURS: ours,
        NO_SHORTCUTS: start_normserve(stack, env=SHORTCUTS_OFF),
        PLAIN: plain,
        GRANIAN: stack.enter_context(run_peer_server("granian", "/", core=get_server_core())).url,
    }


def build_apply_request(url: str, name: str, data: Any) -> PostRequest:
    body = msgpack.packb({"dtype": data.dtype.name, "shape": data.shape, "data": data.tobytes()})
    return PostRequest(f"{url}/v1/normalizers/{name}/apply", body, _HEADERS | AUTHORIZATION)


def decode_result(reply: httpx.Response) -> Any:
    tensor = msgpack.unpackb(reply.content)
    return np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def _benchmark_client(url: str) -> ResultRow:
    [image], peer = make_images(1), "bare httpx"
    post = build_apply_request(url, "image", image)
    with pin_to_core(-1), Client(url, key=WRITE_KEY) as client, httpx.Client() as http:
        calls = {
            OURS: partial(client.apply, "image", image),
            peer: partial(http.post, post.url, content=post.body, headers=post.headers),
        }
        check_agreement({OURS: calls[OURS](), peer: decode_result(calls[peer]())})
        return report_time_ratio(
            "the Python client, one image", time_calls(calls, 41, 20), peer, 1.3
        )
