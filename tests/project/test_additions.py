"""A new kind, format and database each take one file and one table entry."""

import subprocess
import sys

import httpx
import numpy as np
import pytest

import normserve
from normserve_client import Client
from tests.support import ROOT, Server, import_onnxruntime, wait_until

pytestmark = pytest.mark.system


COMMAND = (sys.executable, "-m", "tests.project.additions")
ENV = {"PYTHONPATH": str(ROOT)}
X = np.float32([[0, 10], [4, 30]])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("additions")
    with Server(directory, "--store", "memory://", command=COMMAND, env=ENV) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.url) as session:
        yield session


def test_the_kind(server, client):
    description = client.fit(
        "a", np.tile(X, (100, 1)), kind="midrange", factor=0.5, columns=["x", "y"]
    )
    assert (description["spec"]["middle"], description["stats"]["count"]) == ([2, 20], [200, 200])
    assert client.apply("a", X[:, ::-1], columns=["y", "x"]).tolist() == [[-1, -5], [1, 5]]
    assert client.revert("a", [[5]], columns=["y"], dtype="uint8").tolist() == [[30]]
    client.apply("a", np.tile(X, (200, 1)) * 1000)
    wait_until(lambda: client.drift("a")["status"] == "drift")
    for page in ("/ui", "/ui/normalizers/a", "/openapi.json"):
        assert "midrange" in httpx.get(server.url + page).text


def test_the_kind_is_exported_to_onnx(client):
    client.fit("exported", X, kind="midrange", factor=0.5)
    graph = import_onnxruntime().InferenceSession(client.blob("exported", format="onnx"))
    assert graph.run(None, {"raw": X})[0].tolist() == [[-1, -5], [1, 5]]


def test_the_format(server, client, tmp_path):
    client.fit("b", X, kind="minmax")
    content = client.blob("b", format="two_lines", title="007")
    assert content == b"#two 007\n0.0 10.0\n4.0 20.0"
    assert client.register("c", content)["spec"]["std"] == [4, 20]
    assert "format=two_lines" in httpx.get(f"{server.url}/ui/normalizers/b").text
    pull = [*COMMAND, "pull", "c", "--url", server.url, "-o", "c.two", "--write", "title=007"]
    subprocess.run(pull, cwd=tmp_path, env=ENV, check=True)
    assert (tmp_path / "c.two").read_bytes() == content
    subprocess.run([*COMMAND, "convert", "c.two", "c.json"], cwd=tmp_path, env=ENV, check=True)
    assert normserve.load(tmp_path / "c.json") == client.load("c")


def test_the_database(server, client):
    for _ in range(2):
        client.fit("d", X, kind="maxabs", labels={"run": "1"})
    client.set_alias("d", "prod", 1)
    client.delete("d@2")
    [listed] = client.versions("d")
    assert (listed["version"], listed["aliases"], listed["labels"]) == (1, ["prod"], {"run": "1"})
    assert not server.store.exists()
