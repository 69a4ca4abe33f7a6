"""The compose file's topology as plain processes, from its own commands and configuration."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
from numba.core.caching import UserProvidedCacheLocator

from normserve.engine import kernels
from normserve_client import Client
from tests.faults.support import run_under_load, scale_for_soak
from tests.postgres import Postgres
from tests.support import (
    ROOT,
    build_divisor_spec,
    find_free_port,
    skip_unless_available,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.system


REPLICAS = ("replica-1", "replica-2")
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
# Remounts everything read-only, except for the directory that represents /tmp.
READ_ONLY = """
mount --bind "$TMPDIR" "$TMPDIR"
for each in $(findmnt -rn -o TARGET); do
    [ "$each" = "$TMPDIR" ] || mount -o remount,bind,ro "$each" 2>/dev/null
done
touch "$TMPDIR/../probe" 2>/dev/null && exit 1
exec "$@"
"""


@pytest.fixture(scope="module")
def services():
    program = shutil.which(
        "docker-compose", path=f"{PATH}{os.pathsep}{sys.prefix}/peers/compose/bin"
    )
    skip_unless_available(program, "docker-compose 2 or later")
    config = subprocess.check_output(
        [program, "config", "--format", "json"], cwd=ROOT, env={"PATH": PATH}
    )
    return json.loads(config)["services"]


def get_dockerfile_instruction(name):
    """Return the arguments of the Dockerfile's last instruction `name`."""
    return re.findall(
        rf"^{name} (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.M
    )[-1]


def test_only_the_balancer_is_published_and_only_on_loopback(services):
    published = {
        name: [port["host_ip"] for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    }
    assert published == {"balancer": ["127.0.0.1"]}
    assert services["postgres"]["volumes"][0]["type"] == "volume"
    assert all(services[name]["read_only"] for name in REPLICAS)
    assert int(get_dockerfile_instruction("USER").partition(":")[0]) > 0


def test_the_image_gives_its_user_the_directories_that_take_volumes():
    variables = dict(pair.split("=") for pair in shlex.split(get_dockerfile_instruction("ENV")))
    user, group = get_dockerfile_instruction("USER").split(":")
    command = shlex.split(get_dockerfile_instruction("RUN"))
    assert command[:6] == ["install", "-d", "-o", user, "-g", group]
    assert {get_dockerfile_instruction("VOLUME"), variables["NUMBA_CACHE_DIR"]} <= set(command[6:])


def copy_slow_kernels(scratch):
    """Create a kernel cache in `scratch` without the step kernels, and return its directory.

    The step kernels compile in a second.
    """
    cache = scratch / UserProvidedCacheLocator.get_suitable_cache_subpath(kernels.__file__)
    cache.mkdir(parents=True)
    for file in Path(kernels.__file__).parent.glob("__pycache__/*.nb[ci]"):
        if not file.name.startswith("steps."):
            shutil.copy(file, cache)
    return cache


@pytest.fixture
def topology(services, tmp_path):
    skip_unless_available(shutil.which("haproxy", path=PATH), "haproxy")
    skip_unless_available(subprocess.call("unshare -rm true", shell=True) == 0, "mount namespaces")
    postgres_environment = services["postgres"]["environment"]
    ports = {name: find_free_port() for name in (*REPLICAS, "balancer")}

    def rewrite_to_loopback(text):
        for name, port in ports.items():
            text = re.sub(rf"\b{name}:\d+", f"127.0.0.1:{port}", text)
        return text.replace("bind :8000", f"bind 127.0.0.1:{ports['balancer']}")

    def start_replica(name):
        (scratch := tmp_path / name).mkdir(exist_ok=True)
        env = dict(pair.split("=") for pair in shlex.split(get_dockerfile_instruction("ENV")))
        env |= {
            key: rewrite_to_loopback(value) for key, value in services[name]["environment"].items()
        }
        env |= {"PATH": PATH, "TMPDIR": str(scratch), "NUMBA_CACHE_DIR": str(scratch)}
        env |= {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        env |= {"NORMSERVE_HOST": "127.0.0.1", "NORMSERVE_PORT": str(ports[name])}
        # One compiles kernels as in a new container. The other, which restarts, saves the time.
        env |= {"NORMSERVE_KERNELS": "numpy"} if name == REPLICAS[0] else {}
        command = [
            "unshare",
            "-rm",
            "sh",
            "-c",
            READ_ONLY,
            "sh",
            *json.loads(get_dockerfile_instruction("ENTRYPOINT")),
        ]
        ready = f"http://127.0.0.1:{ports[name]}/readyz"
        process = stack.enter_context(
            start_process([*command, *services[name]["command"]], ready, tmp_path, env)
        )
        subprocess.run(
            json.loads(get_dockerfile_instruction("HEALTHCHECK").partition("CMD ")[2]),
            env=env,
            check=True,
        )
        return process

    with ExitStack() as stack:
        database = stack.enter_context(
            Postgres(
                postgres_environment["POSTGRES_USER"], postgres_environment["POSTGRES_PASSWORD"]
            )
        )
        database.create_database(postgres_environment["POSTGRES_DB"])
        ports["postgres"] = database.port
        cache = copy_slow_kernels(tmp_path / REPLICAS[1])
        replicas = {name: start_replica(name) for name in REPLICAS}
        assert list(cache.glob("steps.*.nbc"))
        [mounted] = services["balancer"]["volumes"]
        (config := tmp_path / "haproxy.cfg").write_text(
            rewrite_to_loopback(Path(mounted["source"]).read_text())
        )
        command = [
            word.replace(mounted["target"], str(config)) for word in services["balancer"]["command"]
        ]
        url = f"http://127.0.0.1:{ports['balancer']}"
        stack.enter_context(start_process(command, f"{url}/readyz", tmp_path, {"PATH": PATH}))
        yield url, replicas, start_replica
        for process in replicas.values():
            process.kill()


def test_a_replica_can_stop_or_die_without_a_failed_request(topology, report):
    url, replicas, start_replica = topology
    image = np.full((224 * 224 * 3, 1), 4, np.uint8)
    with Client(url, retries=0) as client, httpx.Client(base_url=url) as http:
        client.register("a", build_divisor_spec(2))

        def apply():
            assert (client.apply("a", image) == 2).all()

        def get_responding_replica():
            return (
                http.post("/v1/normalizers/a/apply", json=[4])
                .raise_for_status()
                .headers["X-Request-ID"]
                .partition("-")[0]
            )

        def write():
            return client.fit("b", [[1.0]], kind="maxabs")["version"]

        stop_methods = ["terminate", "kill"] * scale_for_soak(1, 10)
        with run_under_load(apply, get_responding_replica, write) as results:
            for number, stop_method in enumerate(stop_methods):
                if number:
                    replicas[REPLICAS[0]] = start_replica(REPLICAS[0])
                wait_until(
                    lambda: (
                        len({result for result in results[-50:] if isinstance(result, str)}) == 2
                    )
                )
                getattr(replicas[REPLICAS[0]], stop_method)()
                replicas[REPLICAS[0]].wait(60)
                time.sleep(scale_for_soak(0.3, 2))
        versions = [result for result in results if isinstance(result, int)]
        assert versions == list(range(1, len(versions) + 1))
    report(
        f"{len(stop_methods)} stops and kills: {len(results)} requests, none failed, "
        "no write doubled"
    )
