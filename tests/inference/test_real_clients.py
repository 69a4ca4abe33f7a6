import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support import ROOT, find_free_port, skip_unless_available, start_process

pytestmark = pytest.mark.system


PYTHON = Path(sys.prefix, "peers/clients/bin/python")
EXAMPLE = ROOT / "examples/kserve_regression"


@pytest.fixture
def env(server):
    skip_unless_available(
        PYTHON.exists(), "Python 3.12 or 3.11, in which `make test` sets up KServe"
    )
    return os.environ | {"NORMSERVE_URL": server.url}


def test_the_clients_of_triton_and_kserve(env, tmp_path):
    tests = Path(__file__).with_name("real_clients.py")
    command = [
        PYTHON,
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        "-c",
        os.devnull,
        "-p",
        "no:cacheprovider",
    ]
    result = subprocess.run(
        [*command, tests], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_kserve_example_predicts_as_a_pipeline_does(env, server, tmp_path):
    subprocess.run([sys.executable, EXAMPLE / "train.py", server.url], cwd=tmp_path, check=True)
    predictor, transformer = find_free_port(), find_free_port()
    forward = ["--predictor_host", f"127.0.0.1:{predictor}", "--predictor_protocol", "v2"]
    features, target = load_diabetes(return_X_y=True, scaled=False)
    request_input = {
        "name": "x",
        "shape": [5, 10],
        "datatype": "FP64",
        "data": features[:5].ravel().tolist(),
    }
    with ExitStack() as stack:
        for script, port, extra_flags in (
            ("predictor", predictor, []),
            ("transformer", transformer, forward),
        ):
            flags = ["--http_port", str(port), "--enable_grpc", "false", *extra_flags]
            url = f"http://127.0.0.1:{port}/v2/models/diabetes"
            command = [PYTHON, EXAMPLE / f"{script}.py", *flags]
            stack.enter_context(start_process(command, f"{url}/ready", tmp_path, env))
        reply = httpx.post(f"{url}/infer", json={"inputs": [request_input]})

    assert reply.status_code == 200, reply.text
    reference = TransformedTargetRegressor(
        make_pipeline(StandardScaler(), Ridge()), transformer=StandardScaler()
    )
    expected = reference.fit(features, target).predict(features[:5])
    np.testing.assert_allclose(reply.json()["outputs"][0]["data"], expected, rtol=1e-9)
