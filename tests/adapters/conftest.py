import importlib.util
import uuid
from functools import partial
from types import SimpleNamespace

import pytest

import normserve
from tests.support import skip_unless_available


@pytest.fixture(params=["library", pytest.param("client", marks=pytest.mark.service)])
def frontend(request):
    """The library or a client behind one interface, because each adapter must serve both."""
    if request.param == "library":
        return SimpleNamespace(serve=lambda normalizer: normalizer, fit=normserve.fit)
    client = request.getfixturevalue("client")

    def serve(normalizer):
        client.register(name := f"n{uuid.uuid4().hex}", normalizer)
        return SimpleNamespace(
            apply=partial(client.apply, name), revert=partial(client.revert, name)
        )

    def fit(data, **spec):
        client.fit(name := f"n{uuid.uuid4().hex}", data, **spec)
        return client.load(name)

    return SimpleNamespace(serve=serve, fit=fit)


@pytest.fixture
def torch():
    skip_unless_available(importlib.util.find_spec("torch"), "torch")
    return importlib.import_module("torch")
