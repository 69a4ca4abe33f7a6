"""A program written against a release works in every later one."""

import inspect
import re

import pytest

from normserve_client import AsyncClient, Client, calls
from normserve_service.server.app import create_api
from tests.project import surface
from tests.support import ROOT


@pytest.fixture(scope="module")
def current_surface():
    return set(surface.list_surface())


def test_nothing_public_is_removed_or_changed(current_surface):
    assert sorted(set(surface.PINNED.read_text().splitlines()) - current_surface) == []


def test_nothing_is_public_by_accident(current_surface):
    """If the addition is intended, run `python -m tests.project.surface`. It is then permanent."""
    assert sorted(current_surface - set(surface.PINNED.read_text().splitlines())) == []


@pytest.mark.parametrize("module", surface.MODULES, ids=lambda module: module.__name__)
def test_the_reference_names_all_that_is_exported(module):
    page = "http.md" if module.__name__.endswith("errors") else "reference.md"
    words = set(re.findall(r"\w+", (ROOT / "docs" / page).read_text()))
    codes = {name for name in module.__all__ if getattr(getattr(module, name), "code", 0) in words}
    assert set(module.__all__) - words - codes == set()


def test_every_route_has_a_method_in_both_clients():
    paths = create_api().openapi()["paths"]
    routes = {
        operation["operationId"]
        for path in paths
        if path.startswith(("/v1/normalizers", "/v1/fits"))
        for operation in paths[path].values()
    }
    routes = {"rollback" if name == "roll_back" else name for name in routes}
    assert routes <= dict(inspect.getmembers(calls)).keys() & set(dir(Client)) & set(
        dir(AsyncClient)
    )
