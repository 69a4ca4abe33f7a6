"""If numba's internals have changed, the NumPy backend runs after one warning."""

import subprocess
import sys

import pytest

from normserve.engine import compiler
from normserve_client import Client
from tests.support import Server

# Each simulates an incompatible release of numba.
CHANGES = {
    "cpu_target": "import numba.core.registry as moved; del moved.cpu_target",
    "llvmlite": "import sys; sys.modules['llvmlite'] = None",
    "normalize_signature": "import numba.core.sigutils as moved; del moved.normalize_signature",
}
SCRIPT = """
import normserve
for kind in ("standardize", "quantile"):
    print(normserve.fit([[1.0], [3.0]], kind=kind).apply([[2.5]]).item())
"""
WARNING = "numba cannot compile the kernels"


def run_script(change, warnings):
    command = [sys.executable, "-W", warnings, "-c", change + SCRIPT]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.system
@pytest.mark.parametrize("cause", CHANGES)
def test_the_numpy_backend_runs_after_one_warning(cause):
    result = run_script(CHANGES[cause], "always")
    assert result.stdout.split() == ["0.5", "0.75"], result.stderr
    [warning] = [line for line in result.stderr.splitlines() if WARNING in line]
    assert cause in warning


@pytest.mark.system
def test_no_numba_at_all_is_no_cause_for_a_warning():
    result = run_script("import sys; sys.modules['numba'] = None", "error")
    assert (result.stdout.split(), result.stderr) == (["0.5", "0.75"], "")


@pytest.mark.system
def test_where_warnings_are_errors_nothing_falls_back():
    result = run_script(CHANGES["cpu_target"], "error")
    assert (result.returncode, result.stdout) == (1, "")
    assert WARNING in result.stderr


def test_every_kernel_compiles_here(monkeypatch):
    monkeypatch.delenv("NORMSERVE_KERNELS", raising=False)
    compiler.warm_up_kernels()
    assert compiler.is_enabled()


@pytest.mark.service
def test_a_server_starts(tmp_path):
    start = "; import runpy; runpy.run_module('normserve_service', run_name='__main__')"
    command = (sys.executable, "-c", CHANGES["cpu_target"] + start)
    with Server(tmp_path, command=command) as server, Client(server.url) as client:
        client.fit("a", [[1.0], [3.0]], kind="standardize")
        assert client.apply("a", [[2.5]]).tolist() == [[0.5]]
    assert server.log.read_text().count(WARNING) == 1
