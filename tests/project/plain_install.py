"""The product as a new user gets it: the last commit, from a git URL, without the lock file.

`make test-install` runs these. They install into a new environment of the latest Python.
"""

import json
import os
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.support import ROOT, Server, scrape_metrics

pytestmark = pytest.mark.system

LATEST_PYTHON = os.environ.get("LATEST_PYTHON", "python3.15")
ROW_COUNT = 1_000_000
# Its batches hold each of 0 to 999,999 once, and twice that in the second column.
STREAM = "(np.arange(start, 10**6, 100.0)[:, None] * [1, 2] for start in range(100))"
# The row of the upper quartiles, and how far the sketch's rank error can move its result from 0.5.
UPPER_QUARTILES = [750_000, 1_500_000]
TOLERANCE = 0.01


def run_command(directory, *command):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_distribution(directory, url_fragment=""):
    """Install from the repository's URL into a new environment, and return its `bin` directory."""
    run_command(directory, LATEST_PYTHON, "-m", "venv", "venv")
    url = f"git+{ROOT.absolute().as_uri()}{url_fragment}"
    run_command(directory, "venv/bin/pip", "install", "--only-binary", ":all:", url)
    return directory / "venv/bin"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with `stream` at version 2, whose log must end without a warning."""
    directory = tmp_path_factory.mktemp("plain-install")
    programs = install_distribution(directory)
    env = {"PYTHONPATH": "", "PYTHONWARNINGS": "default"}
    with Server(directory, command=[programs / "normserve"], env=env) as running:
        program = f"""
import numpy as np, normserve_client
with normserve_client.Client("{running.url}") as client:
    client.fit("stream", {STREAM}, kind="robust")
    client.set_alias("stream", "prod", 1)
    client.fit("stream", {STREAM}, extend=True)
    client.set_alias("stream", "prod", 2)
"""
        run_command(directory, programs / "python", "-Werror", "-c", program)
        yield running
    lines = running.log.read_text().splitlines()
    assert lines
    assert [line for line in lines if not is_info_level(line)] == []


def is_info_level(log_line):
    return log_line.startswith("{") and json.loads(log_line)["level"] == "info"


def assert_scaled_quartiles(reply_text):
    np.testing.assert_allclose(json.loads(reply_text)["data"], [[0.5, 0.5]], atol=TOLERANCE)


def test_a_million_streamed_rows_are_fitted_and_extended(server):
    for version in (1, 2):
        description = httpx.get(f"{server.url}/v1/normalizers/stream@{version}").json()
        assert description["stats"]["count"] == [version * ROW_COUNT] * 2
        assert description["quantiles_exact"] is (version == 1)  # The store holds a sketch.
        np.testing.assert_allclose(description["spec"]["median"], [500_000, 1_000_000], rtol=0.004)


def test_repeated_applies_take_the_fast_path(server):
    with httpx.Client(base_url=server.url) as client:
        for _ in range(20):
            reply = client.post("/v1/normalizers/stream/apply", json=[UPPER_QUARTILES])
            assert_scaled_quartiles(reply.text)
    assert scrape_metrics(server.url)["normserve_shortcut_replies_total"] > 0


def test_curl_applies_with_an_offer_of_http_2(server, tmp_path):
    url = f"{server.url}/v1/normalizers/stream/apply"
    body = json.dumps([UPPER_QUARTILES])
    assert_scaled_quartiles(run_command(tmp_path, "curl", "-sS", "--http2", url, "--data", body))


def test_the_bodies_of_javas_client_arrive(server, tmp_path):
    url = f"{server.url}/v1/normalizers/stream"
    arguments = [f"{url}/apply", json.dumps([UPPER_QUARTILES])]
    arguments += [f"{url}/aliases/prod/rollback", '{"expected_version": 1}']
    output = run_command(tmp_path, "java", Path(__file__).parent / "java/Post.java", *arguments)
    applied, rolled_back = (line.split(" ", 1) for line in output.splitlines())
    assert (applied[0], rolled_back[0]) == ("200", "409")
    assert_scaled_quartiles(applied[1])
    assert httpx.get(f"{url}@prod").json()["version"] == 2


def test_the_light_install_fits_a_stream_of_any_size(tmp_path):
    programs = install_distribution(tmp_path, "#subdirectory=client")
    program = f"""
import itertools, numpy as np, normserve
batches = itertools.chain.from_iterable({STREAM} for _ in range(10))
normalizer = normserve.fit(batches, kind="robust")
assert not normalizer.quantiles_exact
print(normalizer.apply([{UPPER_QUARTILES}]).tolist())
"""
    output = run_command(tmp_path, programs / "python", "-Werror", "-c", program)
    np.testing.assert_allclose(json.loads(output), [[0.5, 0.5]], atol=TOLERANCE)
