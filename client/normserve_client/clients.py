"""The synchronous and the asynchronous client, which differ only in how they send and wait."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, Concatenate, Literal, Self, cast, get_args, overload

import httpx

from normserve.normalizer import Normalizer
from normserve.refs import Ref
from normserve.spec.options import flag, parse_value
from normserve.utils.files import Buffer
from normserve.utils.messages import check_type
from normserve_client import calls
from normserve_client.calls import Description
from normserve_client.connection import BaseClient
from normserve_client.copying import fetch_source_version, store_copy
from normserve_client.exchange import (
    BufferedResponse,
    Request,
    RequestFlow,
    SendResult,
    SlicedBody,
)
from normserve_client.following import AsyncFollower, Follower, Loaded, fetch_version
from normserve_client.watching import EventLoopRunner, Watch

# The options of httpx that may work only on an event loop.
_ASYNC_OPTIONS = ("auth", "event_hooks", "mounts", "transport")


def _make_sync_method[Result, **Arguments](
    call: Callable[Arguments, RequestFlow[Result]],
) -> Callable[Concatenate[Client, Arguments], Result]:
    def method(self: Client, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        deadline: Any = kwargs.pop("deadline", None)
        return self._run(call(*args, **kwargs), deadline)

    _copy_signature_and_docstring(method, call)
    return method


def _make_async_method[Result, **Arguments](
    call: Callable[Arguments, RequestFlow[Result]],
) -> Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Result]]:
    async def method(
        self: AsyncClient, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        deadline: Any = kwargs.pop("deadline", None)
        return await self._run(call(*args, **kwargs), deadline)

    _copy_signature_and_docstring(method, call)
    return method


def _copy_signature_and_docstring(
    method: Callable[..., object], call: Callable[..., object]
) -> None:
    """Give `method` the docstring and signature of `call`, for `help`."""
    signature = inspect.signature(call)
    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    deadline = inspect.Parameter(
        "deadline", self_parameter.KEYWORD_ONLY, default=None, annotation=float | None
    )
    parameters = [self_parameter, *signature.parameters.values(), deadline]
    result = get_args(signature.return_annotation)[-1]
    update_wrapper(method, call).__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=sorted(parameters, key=lambda parameter: parameter.kind),
        return_annotation=result,
    )


class Client(BaseClient[httpx.Client]):
    """A connection pool to one service. It is thread-safe, fork-safe and picklable.

    `url` and `key` default to `NORMSERVE_URL` and `NORMSERVE_KEY`, if they are set. `timeout`
    limits each network operation, and `deadline` an entire call including its retries. Both are in
    seconds, and every call also accepts a `deadline`.

    A call that gets no response, or a 502, 503 or 504, is retried up to `retries` times. A write
    still happens only once. Other keywords are passed to `httpx.Client`.
    """

    _pool_class = httpx.Client

    fit = _make_sync_method(calls.fit)
    open_fit = _make_sync_method(calls.open_fit)
    put_part = _make_sync_method(calls.put_part)
    commit_fit = _make_sync_method(calls.commit_fit)
    fit_progress = _make_sync_method(calls.fit_progress)
    abandon_fit = _make_sync_method(calls.abandon_fit)
    register = _make_sync_method(calls.register)
    apply = _make_sync_method(calls.apply)
    revert = _make_sync_method(calls.revert)
    transform = _make_sync_method(calls.transform)
    describe = _make_sync_method(calls.describe)
    drift = _make_sync_method(calls.drift)
    drift_history = _make_sync_method(calls.drift_history)
    add_drift_aggregates = _make_sync_method(calls.add_drift_aggregates)
    drift_policy = _make_sync_method(calls.drift_policy)
    set_drift_policy = _make_sync_method(calls.set_drift_policy)
    delete_drift_policy = _make_sync_method(calls.delete_drift_policy)
    groups = _make_sync_method(calls.groups)
    blob = _make_sync_method(calls.blob)
    list_normalizers = _make_sync_method(calls.list_normalizers)
    versions = _make_sync_method(calls.versions)
    delete = _make_sync_method(calls.delete)
    prune = _make_sync_method(calls.prune)
    set_alias = _make_sync_method(calls.set_alias)
    rollback = _make_sync_method(calls.rollback)
    delete_alias = _make_sync_method(calls.delete_alias)
    alias_history = _make_sync_method(calls.alias_history)
    ready = _make_sync_method(calls.ready)

    @overload
    def load(  # type: ignore[overload-overlap]
        self,
        ref: str,
        *,
        follow: Literal[False] = False,
        watch: bool = False,
        deadline: float | None = None,
    ) -> Normalizer: ...
    @overload
    def load(
        self, ref: str, *, follow: bool | float, watch: bool = False, deadline: float | None = None
    ) -> Follower: ...
    def load(
        self,
        ref: str,
        *,
        follow: bool | float = False,
        watch: bool = False,
        deadline: float | None = None,
    ) -> Normalizer | Follower:
        """Download the version `ref` for local use. Its results are bit-identical to the server's.

        With `follow`, `ref` is polled every 5 seconds, or every `follow` seconds if that is a
        number. Each poll has the same `deadline`. With `watch`, the inputs of apply are sampled for
        drift, and their aggregates are sent to the server every few seconds and on close.
        """
        loaded = cast(Loaded, self._run(fetch_version(ref), deadline))
        prepare = partial(self._watched, ref) if parse_value("watch", flag, watch) else None
        loaded = prepare(loaded) if prepare else loaded
        if follow is False:
            return loaded.normalizer
        run = partial(self._run, deadline=deadline)
        return Follower(ref, loaded, follow, run, self._adopt, prepare)

    def copy(
        self,
        ref: str,
        to: Self,
        *,
        name: str | None = None,
        summary: bool = False,
        deadline: float | None = None,
    ) -> Description:
        """Copy `ref` to the server of the client `to`, with its digest, labels and drift baseline.

        `name` is its name there. `summary` includes the raw values that extending may need.
        `deadline` applies separately to the download and to the upload.
        """
        check_type("to", to, Client)
        original = self._run(fetch_source_version(ref, summary), deadline)
        return to._run(store_copy(original, name), deadline)

    def close(self) -> None:
        self._close_watches()
        if self._close_followers():
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watched(self, ref: str, loaded: Loaded) -> Loaded:
        return _attach_watch(self, ref, loaded, self._run)

    def _run[Result](self, call: RequestFlow[Result], deadline: float | None = None) -> Result:
        steps = self._start_call(call, deadline)
        send_result: SendResult | None = None
        while True:
            try:
                step = steps.send(send_result)
            except StopIteration as stop:
                result: Result = stop.value
                return result
            if isinstance(step, Request):
                send_result = self._send(step)
            else:
                time.sleep(step)

    def _send(self, request: Request) -> SendResult:
        body = map(bytes, request.body()) if callable(request.body) else request.body
        httpx_request = self._pool.build_request(
            **self._build_request_arguments(request), content=body
        )
        httpx_request.stream = SlicedBody(request, cast(httpx.SyncByteStream, httpx_request.stream))
        try:
            with closing(self._pool.send(httpx_request, stream=True)) as response:
                return BufferedResponse(
                    response, list(request.iter_until_deadline(response.iter_bytes()))
                )
        except httpx.RequestError as error:
            return error


class AsyncClient(BaseClient[httpx.AsyncClient]):
    """The asyncio version of `Client`, with the same arguments and with awaitable methods."""

    _pool_class = httpx.AsyncClient

    fit = _make_async_method(calls.fit)
    open_fit = _make_async_method(calls.open_fit)
    put_part = _make_async_method(calls.put_part)
    commit_fit = _make_async_method(calls.commit_fit)
    fit_progress = _make_async_method(calls.fit_progress)
    abandon_fit = _make_async_method(calls.abandon_fit)
    register = _make_async_method(calls.register)
    apply = _make_async_method(calls.apply)
    revert = _make_async_method(calls.revert)
    transform = _make_async_method(calls.transform)
    describe = _make_async_method(calls.describe)
    drift = _make_async_method(calls.drift)
    drift_history = _make_async_method(calls.drift_history)
    add_drift_aggregates = _make_async_method(calls.add_drift_aggregates)
    drift_policy = _make_async_method(calls.drift_policy)
    set_drift_policy = _make_async_method(calls.set_drift_policy)
    delete_drift_policy = _make_async_method(calls.delete_drift_policy)
    groups = _make_async_method(calls.groups)
    blob = _make_async_method(calls.blob)
    list_normalizers = _make_async_method(calls.list_normalizers)
    versions = _make_async_method(calls.versions)
    delete = _make_async_method(calls.delete)
    prune = _make_async_method(calls.prune)
    set_alias = _make_async_method(calls.set_alias)
    rollback = _make_async_method(calls.rollback)
    delete_alias = _make_async_method(calls.delete_alias)
    alias_history = _make_async_method(calls.alias_history)
    ready = _make_async_method(calls.ready)

    @overload
    async def load(  # type: ignore[overload-overlap]
        self,
        ref: str,
        *,
        follow: Literal[False] = False,
        watch: bool = False,
        deadline: float | None = None,
    ) -> Normalizer: ...
    @overload
    async def load(
        self, ref: str, *, follow: bool | float, watch: bool = False, deadline: float | None = None
    ) -> AsyncFollower: ...
    async def load(
        self,
        ref: str,
        *,
        follow: bool | float = False,
        watch: bool = False,
        deadline: float | None = None,
    ) -> Normalizer | AsyncFollower:
        """Download the version `ref` for local use. Its results are bit-identical to the server's.

        With `follow`, `ref` is polled every 5 seconds, or every `follow` seconds if that is a
        number. Each poll has the same `deadline`. With `watch`, the inputs of apply are sampled for
        drift, and their aggregates are sent to the server every few seconds and on close.
        """
        loaded = cast(Loaded, await self._run(fetch_version(ref), deadline))
        prepare = partial(self._watched, ref) if parse_value("watch", flag, watch) else None
        loaded = prepare(loaded) if prepare else loaded
        if follow is False:
            return loaded.normalizer
        run = partial(self._run, deadline=deadline)
        return AsyncFollower(ref, loaded, follow, run, self._adopt, prepare)

    async def copy(
        self,
        ref: str,
        to: Self,
        *,
        name: str | None = None,
        summary: bool = False,
        deadline: float | None = None,
    ) -> Description:
        """Copy `ref` to the server of the client `to`, with its digest, labels and drift baseline.

        `name` is its name there. `summary` includes the raw values that extending may need.
        `deadline` applies separately to the download and to the upload.
        """
        check_type("to", to, AsyncClient)
        original = await self._run(fetch_source_version(ref, summary), deadline)
        return await to._run(store_copy(original, name), deadline)

    async def aclose(self) -> None:
        if self._watches:
            await asyncio.to_thread(self._close_watches)
        if self._close_followers():
            await self._pool.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _watched(self, ref: str, loaded: Loaded) -> Loaded:
        # If possible, the watch uses a private client, which works even while the loop is busy.
        needs_loop = any(self._options.get(name) for name in _ASYNC_OPTIONS)
        return _attach_watch(
            self, ref, loaded, EventLoopRunner(self._run).run if needs_loop else None
        )

    async def _run[Result](
        self, call: RequestFlow[Result], deadline: float | None = None
    ) -> Result:
        steps = self._start_call(call, deadline)
        send_result: SendResult | None = None
        while True:
            try:
                step = steps.send(send_result)
            except StopIteration as stop:
                result: Result = stop.value
                return result
            if isinstance(step, Request):
                send_result = await self._send(step)
            else:
                await asyncio.sleep(step)

    async def _send(self, request: Request) -> SendResult:
        body = _iter_async(request.body()) if callable(request.body) else request.body
        try:
            async with (
                asyncio.timeout(request.deadline_at and request.deadline_at - time.monotonic()),
                self._pool.stream(
                    **self._build_request_arguments(request), content=body
                ) as response,
            ):
                return BufferedResponse(response, [chunk async for chunk in response.aiter_bytes()])
        except TimeoutError:
            return httpx.TimeoutException("The deadline has passed.")
        except httpx.RequestError as error:
            return error


def _attach_watch(
    client: BaseClient[Any],
    ref: str,
    loaded: Loaded,
    run: Callable[[RequestFlow[Any], float], Any] | None,
) -> Loaded:
    """Return `loaded` with a `Watch` attached, which is closed with `client`."""
    pinned_ref = f"{Ref.parse(ref).name}@{loaded.version}"
    connect = partial(Client, **client.__getstate__())
    watch = Watch(pinned_ref, loaded.normalizer, connect, run)
    client._watches.add(watch)
    return replace(loaded, normalizer=watch.create_watched_normalizer())


async def _iter_async(chunks: Iterable[Buffer]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield bytes(chunk)
