import os
import subprocess
import sys
import sysconfig
import tomllib
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from packaging.requirements import Requirement
from typer.main import get_command

import normserve
from normserve.data.adapters import pandas as pandas_adapter
from normserve.errors import UnsupportedFormat
from normserve_client import Client
from normserve_service.cli import app
from normserve_service.settings import Settings
from tests.support import NUMPY_BACKEND_ENV, ROOT, Server

pytestmark = pytest.mark.system


# Makes every package but these few, and the standard library, fail to import.
ONLY_THE_ESSENTIALS = """
import sys
ALLOWED = "normserve normserve_client numpy msgpack ml_dtypes httpx httpcore h11 idna certifi anyio"
class Absent:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in {*ALLOWED.split(), *sys.stdlib_module_names}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
import numpy as np, normserve
from normserve_client import Client
x = np.random.default_rng(0).normal(9, 2, (5000, 7)).astype("float32")
client, fitted = Client(sys.argv[1]), normserve.fit(x, kind="standardize")
assert client.fit(sys.argv[2], x, kind="standardize")["digest"] == fitted.digest
assert client.load(sys.argv[2]).apply(x).tobytes() == client.apply(sys.argv[2], x).tobytes()
print(fitted.digest)
"""


def run_python(*command, **options):
    return subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)


def list_modules(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


def test_the_core_and_client_give_the_same_bits_without_numba(server, client, name):
    result = run_python("-c", ONLY_THE_ESSENTIALS, server.url, name)
    assert result.stdout.strip() == client.describe(name)["digest"], result.stderr


def test_kernels_work_without_a_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    env = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    result = run_python(
        "-c",
        "import normserve; print(normserve.fit([[1.0], [3.0]], kind='standardize').mean)",
        env=os.environ | env,
    )
    assert result.stdout == "[2.]\n", result.stderr


def test_the_wheel_serves_outside_the_checkout(tmp_path):
    """It gets the dependencies of this environment, so that the test needs no package index."""
    assert (
        run_python(
            "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT
        ).returncode
        == 0
    )
    assert run_python("-m", "venv", "--without-pip", tmp_path / "venv").returncode == 0
    python = tmp_path / "venv/bin/python"
    [wheel] = tmp_path.glob("*.whl")
    assert (
        run_python(
            "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
        ).returncode
        == 0
    )
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    # A server would recompile every kernel here, so compile just one through the library.
    program = "import normserve as n; n.fit([[1.0], [3.0]], kind='standardize'); print(n.__file__)"
    module_path = subprocess.check_output(
        [python, "-Werror", "-c", program], cwd=tmp_path, text=True
    )
    assert module_path.startswith(str(packages))
    assert list_modules(packages / "normserve") == list_modules(ROOT / "core/normserve")
    with (
        Server(
            tmp_path, command=[tmp_path / "venv/bin/normserve"], env=NUMPY_BACKEND_ENV
        ) as server,
        Client(server.url) as client,
    ):
        client.fit("a", np.eye(2), kind="standardize")
        assert client.apply("a", [1.0, 0.0]).tolist() == [1, -1]


def test_every_setting_has_a_flag():
    secrets = {"read_keys", "write_keys", "ssl_keyfile_password"}  # A flag would show in `ps`.
    flags = {flag.name for flag in get_command(app).commands["serve"].params}
    assert flags == set(Settings.model_fields) - secrets


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--workers", "0"], "--workers or NORMSERVE_WORKERS"),
        (["--store", "mongodb://user:secret@x"], "'mongodb'"),
        (["--store", ":memory:"], "sqlite:///relative/path"),
        (["--store", "notes.txt"], "not a database"),
    ],
)
def test_a_bad_setting_is_one_line(tmp_path, arguments, expected_text):
    (tmp_path / "notes.txt").write_text("These are somebody's notes. " * 10)
    result = run_python("-m", "normserve_service", "serve", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert expected_text in result.stderr


def test_version():
    assert (
        run_python("-m", "normserve_service", "--version").stdout
        == f"normserve {normserve.__version__}\n"
    )


def test_the_doctests_are_collected_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('torch')")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = run_python(
        "-m", "pytest", "--collect-only", "-pno:cacheprovider", "core", cwd=ROOT, env=env
    )
    assert result.returncode == 0, result.stdout


def test_a_torch_module_names_the_extra_that_it_needs():
    program = "import sys; sys.modules['torch'] = None; import normserve, normserve.torch as t; "
    result = run_python("-c", program + "t.to_module(normserve.preset('imagenet'))")
    assert "UnsupportedFormat: A torch module needs the package torch" in result.stderr


@pytest.mark.parametrize("version", ["2.3.3", "3.0.0", "3.1.9", "3.2.0", "3.10.0", "4.0.0"])
def test_frames_are_accepted_from_the_pandas_releases_of_the_extra(version, monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    is_supported = version in Requirement(*extras["pandas"]).specifier
    monkeypatch.setattr(pd, "__version__", version)
    pandas_adapter._check_release.cache_clear()
    with nullcontext() if is_supported else pytest.raises(UnsupportedFormat, match=version):
        assert normserve.fit(pd.DataFrame({"a": [1.0, 3.0]}), kind="standardize").mean == [2]


def test_the_importers_of_other_tools_load_on_first_use(tmp_path):
    program = """
import sys, normserve
def print_importers():
    print(*sorted(name.split(".")[2] for name in sys.modules if "normserve.interop." in name))
normserve.save(normserve.preset("imagenet"), "a.norm")
normserve.load("a.norm")
print_importers()
normserve.loads(normserve.dumps(normserve.fit([[1.0], [2.0]], kind="minmax"), format="nd4j"))
normserve.from_sklearn
print_importers()
"""
    result = run_python("-c", program, cwd=tmp_path, env=os.environ | NUMPY_BACKEND_ENV)
    before, after = (set(line.split()) for line in result.stdout.splitlines())
    assert before == {"base", "native"}
    assert after >= {"nd4j", "sklearn", "huggingface"}
