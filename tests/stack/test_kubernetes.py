"""The manifests against Kubernetes' schemas, and their container as a plain process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from normserve_service.settings import Settings
from tests.faults.test_deployment import get_dockerfile_instruction
from tests.support import (
    NUMPY_BACKEND_ENV,
    ROOT,
    find_free_port,
    run_cli,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.system


FILES = sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
KINDS = {
    manifest["kind"]: manifest
    for file in FILES
    for manifest in yaml.safe_load_all(file.read_text())
}
POD = KINDS["Deployment"]["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]
SERVICE_LINK = "tcp://127.0.0.1:1"


def validate_manifests(*files):
    command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict", *files]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_manifests_fit_the_schemas(tmp_path):
    result = validate_manifests(*FILES)
    assert (result.returncode, result.stdout.count(" passed ")) == (0, len(KINDS)), result.stdout
    (misspelt := tmp_path / "a.yaml").write_text(FILES[0].read_text().replace("httpGet", "get"))
    assert validate_manifests(misspelt).returncode


def test_the_manifests_are_consistent():
    labels, [port] = POD["metadata"]["labels"], CONTAINER["ports"]
    assert KINDS["Service"]["spec"]["selector"] == labels
    assert KINDS["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert KINDS["Service"]["spec"]["ports"][0]["targetPort"] == port["name"]
    assert port["containerPort"] == int(get_dockerfile_instruction("EXPOSE"))
    assert get_dockerfile_instruction("USER").startswith(
        f"{POD['spec']['securityContext']['runAsUser']}:"
    )
    shutdown_seconds = sum(int(word) for word in CONTAINER["args"] if word.isdigit())
    assert shutdown_seconds < POD["spec"]["terminationGracePeriodSeconds"]


def get_container_env(secret):
    return {
        variable["name"]: secret[variable["valueFrom"]["secretKeyRef"]["key"]]
        for variable in CONTAINER["env"]
    }


def test_the_example_secret_opens_nothing(tmp_path):
    env = get_container_env(KINDS["Secret"]["stringData"] | {"store": "a.db"})
    env |= {"NORMSERVE_HOST": "0.0.0.0", "NORMSERVE_PORT": "0"}
    assert (
        "--allow-unauthenticated"
        in run_cli(tmp_path, *CONTAINER["args"], env=env, fails=True).stderr
    )


def test_the_container_passes_its_probes_and_drains(tmp_path):
    port, key = find_free_port(), "w" * 32
    secret = {"store": "a.db", "read-keys": "r" * 32, "write-keys": key}
    env = os.environ | NUMPY_BACKEND_ENV | get_container_env(secret) | {"NORMSERVE_PORT": str(port)}
    command = [sys.executable, "-m", "normserve_service", *CONTAINER["args"]]
    url = f"http://127.0.0.1:{port}"

    def probe(kind):
        return httpx.get(url + CONTAINER[f"{kind}Probe"]["httpGet"]["path"]).status_code

    with start_process(command, f"{url}/readyz", tmp_path, env) as process:
        assert [probe(kind) for kind in ("startup", "readiness", "liveness")] == [200] * 3
        assert httpx.get(f"{url}/v1/normalizers").status_code == 401
        process.terminate()
        wait_until(lambda: probe("readiness") == 503)
        assert probe("liveness") == 200
        listed = httpx.get(f"{url}/v1/normalizers", headers={"Authorization": f"Bearer {key}"})
        assert listed.status_code == 200
        process.kill()


@pytest.mark.parametrize(("variable_value", "port"), [(SERVICE_LINK, 8000), ("9000", 9000)])
def test_a_services_address_is_not_taken_for_the_port(monkeypatch, variable_value, port):
    monkeypatch.setenv("NORMSERVE_PORT", variable_value)
    assert Settings().port == port


def test_the_health_check_passes_over_a_services_address(server):
    *_, code = json.loads(get_dockerfile_instruction("HEALTHCHECK").partition("CMD ")[2])
    # The default port may be another program's on this machine.
    command = [sys.executable, "-c", code.replace(str(Settings().port), str(server.port))]
    assert subprocess.call(command, env={"NORMSERVE_PORT": SERVICE_LINK}) == 0
