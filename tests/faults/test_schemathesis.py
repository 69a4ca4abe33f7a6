import os
import subprocess
import sys
from pathlib import Path

import pytest

from normserve_client import Client
from tests.faults.support import scale_for_soak
from tests.support import NUMPY_BACKEND_ENV, Server

pytestmark = pytest.mark.system


# The others expect every request that fits the schema to succeed, or every other one to fail.
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance,ignored_auth"
)


def test_no_generated_request_gets_a_5xx_or_an_undocumented_reply(tmp_path, report):
    env = NUMPY_BACKEND_ENV | {"NORMSERVE_WRITE_KEYS": "key"}
    with Server(tmp_path, env=env) as server, Client(server.url, key="key") as client:
        client.fit("iris", [[1.0, 10.0], [3.0, 30.0]], kind="standardize")  # The examples' name.
        client.set_alias("iris", "keep", 1)
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += ["--checks", CHECKS, "--header", "Authorization: Bearer key", "--seed", "1"]
        command += ["--phases", scale_for_soak("examples,fuzzing", "examples,coverage,fuzzing")]
        command += ["--max-examples", scale_for_soak("3", "200"), "--suppress-health-check", "all"]
        hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py"))}
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | hooks, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stdout[-20_000:]
    report(next(line.strip() for line in result.stdout.splitlines() if " generated, " in line))
