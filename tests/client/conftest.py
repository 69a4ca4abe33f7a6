import asyncio
from contextlib import contextmanager

import pytest

from normserve_client import AsyncClient, Client


class SyncAdapter:
    """Lets one test drive either client."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        def call(*args, **kwargs):
            unwrapped_args = (
                argument._client if isinstance(argument, SyncAdapter) else argument
                for argument in args
            )
            return self._runner.run(getattr(self._client, name)(*unwrapped_args, **kwargs))

        return call


@contextmanager
def open_async_client(url, **options):
    with asyncio.Runner() as runner:
        client = AsyncClient(url, **options)
        try:
            yield SyncAdapter(client, runner)
        finally:
            runner.run(client.aclose())


@pytest.fixture(params=[Client, open_async_client])
def connect(request):
    return request.param
