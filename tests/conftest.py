import gc
import os
import uuid
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, settings

from normserve_client import Client
from tests.faults.support import SOAK
from tests.postgres import Postgres
from tests.support import COMMAND, Server

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    # Hundreds of processes import the package, and would each compile it anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The idle threads of BLAS and torch spin, on cores that the other tests need.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Caches of the Hugging Face hub advise a timeout of decades, which overflows in its client.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "120"


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Add a worker, since many tests only wait: for a lease, a timeout or a round of drift."""
    return (yield) + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the million objects that the tests' imports make."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Put each test without the mark of a slower tier into the tier `unit`."""
    for item in items:
        if not any(item.get_closest_marker(tier) for tier in ("service", "system")):
            item.add_marker(pytest.mark.unit)


def pytest_runtest_setup(item):
    if item.get_closest_marker("unit") and {"server", "postgres", "location"} & {
        *item.fixturenames
    }:
        pytest.fail("A test that needs a server or a database must be marked `service`.")


@pytest.fixture(scope="session")
def corpus():
    directory = os.environ.get("NORMSERVE_CORPUS")
    if not directory:
        pytest.skip("NORMSERVE_CORPUS does not name the folder of outside files")
    return Path(directory)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The server that most tests share. It starts as a user's does, in a new interpreter."""
    with Server(tmp_path_factory.mktemp("server"), command=COMMAND) as running:
        yield running


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=f"{server.url}/v1/normalizers", timeout=60) as session:
        yield session


@pytest.fixture(scope="session")
def client(server):
    with Client(server.url) as session:
        yield session


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    """A new store of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/new folder/store.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def name():
    """A normalizer name that no other test uses."""
    return f"n{uuid.uuid4().hex[:12]}"


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed") if SOAK else ():
        for _, figure in report.user_properties:
            terminalreporter.line(f"{report.head_line}: {figure}")
