"""The example of docs/plugins.md, installed as a package would install it."""

import json
import os
import sys
import tomllib

import numpy as np
import pytest

from normserve.errors import UnsupportedFormat
from normserve_client import Client
from tests.interop.test_onnx import run_model
from tests.project.test_docs import find_code_blocks
from tests.support import ROOT, Server, assert_close, run_cli

pytestmark = pytest.mark.system


PAGE = ROOT / "docs/plugins.md"


@pytest.fixture
def plugin_env(tmp_path):
    (tmp_path / "log_scale.py").write_text(find_code_blocks(PAGE, "python")[0])
    groups = tomllib.loads(find_code_blocks(PAGE, "toml")[0])["project"]["entry-points"]
    info = tmp_path / "log_scale-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: log_scale\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n{name} = {target}\n"
            for group, entries in groups.items()
            for name, target in entries.items()
        )
    )
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}


def test_a_plugin_works_with_files_the_store_and_apply(plugin_env, tmp_path, client, name):
    with Server(tmp_path, env=plugin_env) as server, Client(server.url) as extended:
        extended.fit("a", [[1.0], [3.0]], kind="log_scale")
        blob = extended.blob("a")
        extended.register("b", blob)
        y = extended.apply("b", np.uint8([[2], [6]]), mask=[1, 0])
        assert_close(y, [[np.log(2)], [0]])
        assert extended.revert("b", y, dtype="uint8").tolist() == [[2], [0]]
        extended.fit("named", [[1.0, 2.0]], kind="log_scale", columns=["x", "y"])
        assert_close(extended.apply("named", [2.0, 0.0], columns=["y", "x"]), [0, np.log(2)])
    (tmp_path / "a.norm").write_bytes(blob)
    assert json.loads(run_cli(tmp_path, "inspect", "a.norm", "--json", env=plugin_env).stdout)[
        "spec"
    ]["unit"] == [2]
    with pytest.raises(UnsupportedFormat, match=r"com\.example\.LogScaleStrategy"):
        client.register(name, blob)


def test_a_plugin_is_exported_to_onnx_as_it_is(plugin_env, tmp_path):
    (tmp_path / "a.json").write_text('{"kind": "log_scale", "unit": [2, 5]}')
    x = np.float32([[0, 1e-6], [6, 50]])
    y = np.log1p(x / np.float32([2, 5]))
    for direction, inputs, expected in (("apply", x, y), ("revert", y, x)):
        path = tmp_path / f"{direction}.onnx"
        run_cli(
            tmp_path,
            "convert",
            "a.json",
            path.name,
            "--write",
            f"direction={direction}",
            env=plugin_env,
        )
        np.testing.assert_allclose(run_model(path.read_bytes(), inputs)[0], expected, 1e-6)


def test_a_broken_plugin_is_named(plugin_env, tmp_path):
    (tmp_path / "log_scale.py").write_text("raise ImportError('broken')")
    (tmp_path / "a.json").write_text('{"kind": "identity"}')
    assert (
        "entry point log_scale"
        in run_cli(tmp_path, "inspect", "a.json", env=plugin_env, fails=True).stderr
    )
