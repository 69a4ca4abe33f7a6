"""The dependency shared by all write routes: Idempotency-Key handling, and the commit."""

import asyncio
import hashlib
from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, Header, Request, Response
from pydantic import BaseModel

from normserve.utils.files import Buffer
from normserve_service.api.http.bodies import discard_body, read_body
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.api.http.root_path import get_route_path
from normserve_service.api.rest.descriptions import complete_description
from normserve_service.api.rest.schemas import parse_json
from normserve_service.store.records import IdempotencyKey, WriteReply
from normserve_service.store.replies import find_version_ref
from normserve_service.store.writes import WriteTransaction

_IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="For a day, the same request with the same key gets the first reply again.",
    ),
]


class WriteRequest:
    """One write request. Pass its entire body to `update_fingerprint`, to detect replays."""

    def __init__(
        self,
        request: Request,
        service: CurrentService,
        caller: CurrentCaller,
        key: _IdempotencyKey = None,
    ) -> None:
        self.caller = caller
        self._request = request
        self._service = service
        self._is_body_read = False
        self._key = key
        target = (request.method, get_route_path(request), request.scope["query_string"])
        self._fingerprint = hashlib.sha256(repr(target).encode())

    def update_fingerprint(self, chunk: Buffer) -> None:
        if self._key is not None:
            self._fingerprint.update(chunk)

    async def read_body(self) -> Buffer:
        request, service = self._request, self._service
        body = await read_body(request.receive, dict(request.scope["headers"]), service.limits)
        self._is_body_read = True
        await asyncio.to_thread(self.update_fingerprint, body)
        return body

    async def read_json[Model: BaseModel](
        self, model: type[Model], *, allow_empty: bool = False
    ) -> Model:
        service, body = self._service, await self.read_body()
        if allow_empty and not body:
            return model()
        async with service.queues.write_queue:
            return await service.processes.run(parse_json, model, body, service.limits)

    async def commit(
        self, change: Callable[[WriteTransaction], WriteReply], *, affects_serving: bool = True
    ) -> Response:
        """Run `change` in a transaction, and return its reply.

        `affects_serving` is False if the change cannot affect the result of an apply.
        """
        key = self._key
        idempotency = None if key is None else IdempotencyKey(key, self._fingerprint.hexdigest())
        service = self._service
        reply = await service.registry.write(
            change, idempotency, affects_serving=affects_serving, actor=self.caller.identity.actor
        )
        status, body, is_shortened = reply
        if written_ref := find_version_ref(body):
            self._request.state.written = {"name": written_ref.name, "version": written_ref.version}
        if written_ref and is_shortened:
            _, normalizer = await service.registry.describe(written_ref)
            async with service.queues.describe_queue:
                body = await service.processes.run(complete_description, normalizer, body)
        return Response(body, status, media_type="application/json" if body else None)

    async def commit_removal(
        self, removal: Callable[[WriteTransaction], None], *, affects_serving: bool = True
    ) -> Response:
        """Commit `removal`, and respond with 204 No Content."""
        if not self._is_body_read:
            await discard_body(self._request.scope, self._request.receive)

        def apply_change(store: WriteTransaction) -> WriteReply:
            removal(store)
            return WriteReply(HTTPStatus.NO_CONTENT)

        return await self.commit(apply_change, affects_serving=affects_serving)


CurrentWrite = Annotated[WriteRequest, Depends()]
