"""normserve-client, built and installed with only its declared dependencies."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import normserve
from normserve.utils.imports import EXTRAS
from tests.support import ROOT

pytestmark = pytest.mark.system


LIGHT, FULL = (
    tomllib.loads((ROOT / directory / "pyproject.toml").read_text())["project"]
    for directory in ("client", ".")
)
PRELUDE = "import numpy as np, normserve\nx = np.arange(6000.0).reshape(-1, 2)\n"


def iter_required_distributions(requirements):
    """Yield the installed distributions that meet `requirements`, transitively."""
    for requirement in map(Requirement, requirements or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield (installed := distribution(requirement.name))
            yield from iter_required_distributions(installed.requires)


def link_packages(requirements, packages):
    """Symlink `requirements` into the directory `packages`, so that no package index is needed."""
    for installed in iter_required_distributions(requirements):
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(installed.locate_file(top))


def run_command(*command):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The wheel is built from the source distribution, which verifies that too."""
    directory = tmp_path_factory.mktemp("light")
    run_command(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, ROOT / "client"
    )
    run_command(sys.executable, "-m", "venv", "--without-pip", directory / "venv")
    [packages] = directory.glob("venv/lib/*/site-packages")
    [wheel] = directory.glob("*.whl")
    link_packages(LIGHT["dependencies"], packages)
    pip = [sys.executable, "-m", "pip", "--python", directory / "venv/bin/python"]
    run_command(*pip, "install", "--no-index", "--no-compile", wheel)
    run_command(*pip, "check")
    return directory / "venv/bin/python"


def run_code(python, tmp_path, code):
    """Return the output of `code`, including the message of any `NormserveError`."""
    program = f"import os; os.chdir({str(tmp_path)!r})\n{PRELUDE}try:\n    exec({code!r})\n"
    return run_command(
        python, "-c", program + "except normserve.NormserveError as error: print(error)"
    )


def test_it_takes_less_than_100_mb_and_holds_no_service(python):
    [packages] = python.parent.parent.glob("lib/*/site-packages")
    assert int(run_command("du", "-smL", packages).split()[0]) < 100
    assert not (packages / "normserve_service").exists()


def test_it_gives_the_bits_of_the_full_install(python, server, name, tmp_path):
    program = Path(__file__).with_name("light_use.py")
    light = run_command(python, program, server.url, name, tmp_path)
    full = subprocess.check_output([sys.executable, program, server.url, f"{name}b", tmp_path])
    assert json.loads(light) == json.loads(full)


# These are imported only after their optional package has been checked.
GUARDED_MODULES = (
    "normserve.data.tables.cell_hints",
    "normserve.data.tables.column_runs",
    "normserve.data.tables.schemas",
    "normserve.data.tables.text_cells",
    "normserve.engine.kernels.",
    "normserve.fitting.cluster",
    "normserve.interop.onnx.",
    "normserve.interop.torch.",
    "normserve.io.csv.error_hints",
    "normserve.io.csv.header",
    "normserve.io.csv.sniffing",
    "normserve.io.csv.syntax",
    "normserve.io.size_estimation.",
)
IMPORT_ALL = """
import importlib, pkgutil, normserve, normserve_client
for top in (normserve, normserve_client):
    for module in pkgutil.walk_packages(top.__path__, top.__name__ + "."):
        try:
            importlib.import_module(module.name)
        except Exception as error:
            "with its extra" in str(error) or print(module.name)
"""


def test_every_module_imports_or_names_its_extra(python):
    failed = run_command(python, "-c", IMPORT_ALL).split()
    assert [module for module in failed if not module.startswith(GUARDED_MODULES)] == []


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("open('a.csv', 'w').write('a,b\\n1,2'); normserve.fit('a.csv', kind='minmax')", "tables"),
        (
            "open('a.csv', 'w', encoding='utf-16').write('a,b'); normserve.load_tensor('a.csv')",
            "tables",
        ),
        ("normserve.save_tensor(x, 'a.parquet')", "tables"),
        ("normserve.dumps_tensor(x, format='arrow')", "tables"),
        ("normserve.dumps_tensor([1], format='safetensors')", "safetensors"),
        ("open('a.png', 'w').close(); normserve.fit('a.png', kind='image')", "images"),
        ("open('a.tif', 'w').write('II*\\0'); normserve.fit('a.tif', kind='image')", "images"),
        ("normserve.dumps(normserve.preset('imagenet'), format='onnx')", "onnx"),
        ("import normserve.torch as t; t.to_module(normserve.preset('imagenet'))", "torch"),
    ],
)
def test_a_missing_package_is_named_with_its_extra(python, tmp_path, code, extra):
    assert f"pip install 'normserve-client[{extra}]'" in run_code(python, tmp_path, code)


def test_a_stream_of_any_size_gets_the_sketch_of_the_full_install(python, tmp_path):
    stream = "(np.arange(10**6, dtype=float)[:, None] * step for step in range(20))"
    code = f"normserve.save(normserve.fit({stream}, kind='robust'), 'a', summary=True)"
    assert run_code(python, tmp_path, code) == ""
    fitted = normserve.fit(eval(stream, {"np": np}), kind="robust")
    assert not fitted.quantiles_exact
    assert (tmp_path / "a").read_bytes() == normserve.dumps(fitted, summary=True)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_names_the_extra_for_tables(python, tmp_path, library):
    link_packages([library], tmp_path)
    frame = f"__import__('{library}').DataFrame({{'a': [1.0, None]}})"
    for code in (
        "normserve.fit({}, kind='minmax')",
        "normserve.fit([[1.0]], kind='maxabs').apply({})",
    ):
        assert "[tables]" in run_code(python, tmp_path, code.format(frame))


def test_the_two_distributions_agree():
    """An error names one extra for both, so each must have it, with the same bounds."""
    light = LIGHT["optional-dependencies"]
    full = FULL["optional-dependencies"]
    for extra, requirements in light.items():
        assert set(requirements) <= {*full[extra], *FULL["dependencies"]}
    assert set(LIGHT["dependencies"]) <= set(FULL["dependencies"])
    assert set(EXTRAS.values()) - set(light) == {"postgres"}
    assert (ROOT / "client/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
