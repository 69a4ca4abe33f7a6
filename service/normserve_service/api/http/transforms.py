"""The request handling shared by apply, revert and infer, under ASGI and the shortcuts."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from normserve.data.transform_options import TransformOptions
from normserve.drift.sampler import SampleBuffer, Sampler, SampleSource
from normserve.limits import MemoryCategory
from normserve.normalizer import Normalizer
from normserve.refs import Ref
from normserve.utils.files import Buffer
from normserve_service.api.http.headers import HeaderList, Headers
from normserve_service.runtime.admission import NeedsProcess, RequestLimits
from normserve_service.service import Service
from normserve_service.serving.cache import ResolvedRef
from normserve_service.serving.transform import TensorResult, count_unseen_rows
from normserve_service.store.records import VersionKey


class TransformRoute(NamedTuple):
    """The parsed URL of an apply, revert or infer request."""

    # The path template, which is the route's label in the metrics.
    template: str
    handler: Callable[[TransformRequest], TransformReply]
    ref: Ref
    options: TransformOptions
    # The options for reading a table.
    read_options: dict[str, Any] | None = None
    # For infer: the model name exactly as it appears in the URL.
    model: str | None = None


class TransformRequest(NamedTuple):
    """An admitted request, with its complete body and its resolved version."""

    route: TransformRoute
    headers: Headers
    body: Buffer
    resolved: ResolvedRef
    limits: RequestLimits
    sampler: Sampler[VersionKey]


class TransformReply(NamedTuple):
    """The headers and the body of a successful reply, and the tensors that were computed for it."""

    headers: HeaderList
    chunks: list[Buffer]
    computed: list[TensorResult]
    # The number of rows in no fitted group, which used the pooled statistics.
    unseen_count: int = 0


def handle_transform(request: TransformRequest) -> TransformReply:
    """Decode, transform and encode `request` synchronously.

    On the event loop, large work raises `NeedsThread` before it has any side effect.
    """
    request.limits.reserve(MemoryCategory.BODY, len(request.body))
    reply = request.route.handler(request)
    resolved = request.resolved
    reply.headers.append((b"normalizer-version", b"%d" % resolved.version_key.version))
    if resolved.stale:
        reply.headers.append((b"normalizer-stale", b"true"))
    if (unseen_count := count_unseen_rows(reply.computed)) is None:
        return reply
    reply.headers.append((b"normalizer-unseen", b"%d" % unseen_count))
    return reply._replace(unseen_count=unseen_count) if unseen_count else reply


async def handle_transform_off_loop(request: TransformRequest, service: Service) -> TransformReply:
    """Handle `request` on a thread, or in a child process if the work would hold the GIL."""
    route, headers, body, resolved, limits, sampler = request
    limits.is_on_event_loop = False
    async with service.queues.select_for_body(body):
        with suppress(NeedsProcess):
            return await service.apply_threads.run_shielded(partial(handle_transform, request))
        create_request = partial(TransformRequest, route, headers, body, resolved, limits)
        is_sampled = sampler.should_sample(resolved.version_key.name, len(body))
        reply, samples = await service.processes.run(
            _handle_transform_in_child, resolved.normalizer, create_request, is_sampled
        )
    sampler.merge_buffers(samples, len(body))
    return reply


def _handle_transform_in_child(
    _cached_normalizer: Normalizer,
    create_request: Callable[[Sampler[VersionKey]], TransformRequest],
    is_sampled: bool,
) -> tuple[TransformReply, dict[SampleSource[VersionKey], SampleBuffer]]:
    """Return the reply and the drift samples.

    `_cached_normalizer` is passed as a direct argument only so that the child caches it.
    """
    sampler = Sampler[VersionKey](enabled=is_sampled)
    return handle_transform(create_request(sampler))._replace(computed=[]), sampler.drain(0)
