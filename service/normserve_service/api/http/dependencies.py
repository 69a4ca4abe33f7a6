"""FastAPI dependencies of the routes: the service, the caller, and path parameters."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import Depends, Path, Request, Response
from pydantic_core import to_json
from starlette.types import Receive

from normserve.errors import Truncated
from normserve.refs import NAME_PATTERN
from normserve_service.access import Identity
from normserve_service.runtime.processes import ProcessPool
from normserve_service.service import Service


class Caller:
    """Runs work for a request's caller, and cancels it if the caller disconnects.

    Waiting for a disconnect discards any unread part of the body, so read the body first.
    """

    def __init__(self, receive: Receive, processes: ProcessPool, identity: Identity) -> None:
        self._receive = receive
        self._processes = processes
        self.identity = identity

    async def run_in_process[**Arguments, Result](
        self,
        queue: asyncio.Semaphore,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Acquire `queue`, and call `function` in a child process."""

        async def run_queued() -> Result:
            async with queue:
                return await self._processes.run(function, *args, **kwargs)

        return await self.cancel_on_disconnect(run_queued())

    async def cancel_on_disconnect[Result](
        self, work: Coroutine[Any, Any, Result], body_read: asyncio.Event | None = None
    ) -> Result:
        """Return the result of `work`, or cancel it and raise `Truncated` on a disconnect.

        If `work` reads the request body, it must set `body_read` when it has finished reading.
        """
        work_task = asyncio.create_task(work)
        disconnect_task = asyncio.create_task(self._wait_for_disconnect(body_read))
        disconnect_task.add_done_callback(lambda _: work_task.cancel())
        try:
            return await work_task
        except asyncio.CancelledError:
            if not disconnect_task.done():
                raise
            raise Truncated("The connection was closed before the reply was ready.") from None
        finally:
            disconnect_task.cancel()

    async def _wait_for_disconnect(self, body_read: asyncio.Event | None) -> None:
        if body_read is not None:
            await body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass


async def _get_service(request: Request) -> Service:
    service: Service = request.state.service
    return service


async def _get_caller(request: Request) -> Caller:
    return Caller(request.receive, request.state.service.processes, request.state.identity)


CurrentService = Annotated[Service, Depends(_get_service)]
CurrentCaller = Annotated[Caller, Depends(_get_caller)]
# The patterns are only for OpenAPI. `normserve.refs` validates, with a better message.
NameText = Annotated[
    str, Path(examples=["iris"], json_schema_extra={"pattern": f"^{NAME_PATTERN}$"})
]
AliasText = Annotated[
    str, Path(examples=["prod"], json_schema_extra={"pattern": f"^{NAME_PATTERN}$"})
]
RefText = Annotated[
    str,
    Path(
        description="`name` or `name@latest`, `name@3`, or `name@alias`.",
        examples=["iris"],
        json_schema_extra={"pattern": f"^{NAME_PATTERN}(@{NAME_PATTERN})?$"},
    ),
]


async def build_json_response(
    service: Service, caller: Caller, build: Callable[..., object], *arguments: object
) -> Response:
    """Respond with `build(*arguments)` as JSON.

    The call and the serialization run in a child process, because the size of such a response, like
    a list of names or members, grows with the store.
    """
    body = await caller.run_in_process(
        service.queues.describe_queue, _build_json, build, *arguments
    )
    return Response(body, media_type="application/json")


def _build_json(build: Callable[..., object], *arguments: object) -> bytes:
    return to_json(build(*arguments))
