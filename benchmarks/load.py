"""Generates load with wrk, pinned to a separate core, against servers on loopback."""

import json
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import httpx

from benchmarks.measure import Samples, list_cores, measure_interleaved
from benchmarks.workloads import check_agreement

_ROUNDS, _SECONDS, _CONNECTIONS = 9, 1, 16
# wrk's default function orders the headers differently in each run. A server would treat each round
# as a new client, whose first request for each name takes the slow path.
_FORMAT = r"""
function wrk.format(_, _, _, body)
    body = body or wrk.body
    local lines = {"Content-Length: " .. #body}
    for name, value in pairs(wrk.headers) do table.insert(lines, name .. ": " .. value) end
    table.sort(lines)
    local head = "POST " .. wrk.path .. " HTTP/1.1\r\n" .. table.concat(lines, "\r\n")
    return head .. "\r\n\r\n" .. body
end"""
_ROUND_ROBIN_SCRIPT = """
function init()
    n, all = 0, {wrk.format()}
    for i = 1, %d do
        local file = io.open("body" .. i, "rb")
        all[i + 1] = wrk.format(nil, nil, nil, file:read("*a"))
        file:close()
    end
end
function request() n = n %% #all + 1; return all[n] end"""
_HTTP = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


class PostRequest(NamedTuple):
    url: str
    body: bytes
    headers: Mapping[str, str]
    # Lua code that modifies `wrk` for each request. `n` is the request number.
    varying: str = ""
    # wrk sends `body` and these in round-robin order.
    more_bodies: Sequence[bytes] = ()

    def send(self) -> httpx.Response:
        reply = _HTTP.post(self.url, content=self.body, headers=self.headers)
        return reply.raise_for_status()


def get_server_core() -> int:
    if not shutil.which("wrk") or len(list_cores()) < 2:
        raise SystemExit("The HTTP benchmarks need two cores and wrk (apt-get install wrk).")
    return list_cores()[0]


def compare_servers(
    posts: Mapping[str, PostRequest],
    decode_result: Callable[[httpx.Response], Any],
    baselines: Mapping[str, PostRequest] | None = None,
    *,
    rounds: int = _ROUNDS,
    connections: int = _CONNECTIONS,
) -> Samples:
    """Check that the results of `posts` agree, and return seconds per request under full load.

    `baselines` compute nothing, so their results are not checked.
    """
    check_agreement({contender: decode_result(post.send()) for contender, post in posts.items()})
    all_posts = {**posts, **(baselines or {})}
    return measure_interleaved(
        {contender: partial(run_wrk, post, connections) for contender, post in all_posts.items()},
        rounds,
    )


def run_wrk(post: PostRequest, connections: int = _CONNECTIONS, seconds: int = _SECONDS) -> float:
    """Run wrk with `post` for `seconds`, and return the seconds per request."""
    script = [_FORMAT, 'wrk.body = io.open("body", "rb"):read("*a")']
    script += [
        f"wrk.headers[{json.dumps(key)}] = {json.dumps(value)}"
        for key, value in post.headers.items()
    ]
    if post.varying:
        script += [f"n = 0 function request() n = n + 1; {post.varying}; return wrk.format() end"]
    if post.more_bodies:
        script += [_ROUND_ROBIN_SCRIPT % len(post.more_bodies)]
    flags = [
        "--threads=1",
        f"--connections={connections}",
        f"--duration={seconds}s",
        "--timeout=60s",
    ]
    with TemporaryDirectory() as directory:
        Path(directory, "body").write_bytes(post.body)
        for number, body in enumerate(post.more_bodies, 1):
            Path(directory, f"body{number}").write_bytes(body)
        Path(directory, "post.lua").write_text("\n".join(script))
        command = [
            "taskset",
            "-c",
            str(list_cores()[-1]),
            "wrk",
            *flags,
            "--script=post.lua",
            post.url,
        ]
        report = subprocess.check_output(command, cwd=directory, text=True)
    # Wait for requests still in flight, so that they do not affect the next contender.
    post.send()
    rate = re.search(r"Requests/sec:\s+([\d.]+)", report)
    if rate is None or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"Requests failed:\n{report}")
    return 1 / float(rate[1])
