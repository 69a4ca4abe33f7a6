"""Answers a request with a known head at once, without ASGI and without a task."""

import logging
from collections.abc import Hashable
from time import perf_counter
from typing import Any, cast

from normserve.drift.baseline import is_watchable
from normserve.errors import NormserveError
from normserve.utils.cache import BoundedCache
from normserve.utils.files import Buffer
from normserve_service.api.http.headers import JSON_LENGTH, choose_request_id
from normserve_service.api.http.transforms import TransformReply, TransformRequest, handle_transform
from normserve_service.runtime.admission import NeedsThread
from normserve_service.server.shortcuts.infer_templates import InferTemplate, usual_infer
from normserve_service.server.shortcuts.known_heads import Admit, KnownHead, KnownHeads
from normserve_service.server.shortcuts.reply_templates import BinaryTemplate, WireReply, wire_reply
from normserve_service.service import Service
from normserve_service.serving.cache import ResolvedRef

_TEMPLATE_CACHE_BYTES, _KEY_BYTES = 64 * 2**20, 512
# Any more time goes into work that a template would do too, or into a stall of the whole process.
_LONGEST_DETOUR_SECONDS = 8e-5

logger = logging.getLogger(__name__)


class DirectReplies:
    """One worker's known heads and reply templates."""

    def __init__(self, service: Service, admit: Admit) -> None:
        self._service, self._events = service, service.metrics.events
        self.heads = KnownHeads(admit)
        # A template or None if the form has none, and whether drift watches its tensors.
        self._templates: BoundedCache[Hashable, tuple[Any, bool]] = BoundedCache(
            _TEMPLATE_CACHE_BYTES
        )

    def reply(self, known: KnownHead, body: bytes, given_id: bytes | None) -> WireReply | None:
        """Return the reply, or None if the request has to wait for something or is refused."""
        started, service = perf_counter(), self._service
        if (resolved := service.registry.try_resolve_cached(known.route.ref)) is None:
            return None
        try:
            headers, pieces = self._reply(known, body, resolved)
        except NormserveError, NeedsThread:  # The middleware meets it again, and deals with it.
            return None
        except Exception:
            self._events["shortcut_failures"] += 1
            logger.exception("A shortcut failed, so the request goes the whole way.")
            return None
        self._events["shortcut_replies"] += 1
        self._events["cache_hits"] += 1
        seconds, sent = perf_counter() - started, sum(map(len, pieces))
        service.metrics.record_request(known.route.template, "POST", 200, seconds, len(body), sent)
        return b"%bx-request-id: %b\r\n" % (headers, choose_request_id(given_id)), pieces

    def _reply(self, known: KnownHead, body: bytes, resolved: ResolvedRef) -> WireReply:
        """Fill in the template for this form of request, or else answer in the general way."""
        service, stamp = self._service, resolved.version_key
        is_json_infer = known.route.model and JSON_LENGTH not in known.headers
        infer = usual_infer(body, service.limits) if is_json_infer else None
        key = known, stamp, len(body) if infer is None else infer.form(body)
        if entry := self._templates.get(key):
            template, is_watched = entry
            if template is None:
                return wire_reply(*self._respond(known, body, resolved)[:2])
            # A template takes no sample for drift, so it stands aside while one is wanted.
            if is_watched and service.sampler.should_sample(stamp.name, len(body)):
                return self._sampled_reply(known, body, resolved)
            if filled := template.fill(infer or body):
                self._events["template_replies"] += 1
                return cast(WireReply, filled)
        # A template needs the data's place in the body, and a memoryview is decoded without a copy.
        reply = self._respond(known, memoryview(body), resolved)
        made = None
        if not resolved.normalizer.group_count:  # Such a plan is for one request's groups.
            made = InferTemplate.of(infer, reply) if infer else BinaryTemplate.of(body, reply)
        nbytes = _KEY_BYTES + (len(body) if infer else 0) + (made.nbytes if made else 0)
        self._templates.put(key, (made, bool(made and _is_watched(resolved, reply))), nbytes)
        return wire_reply(reply.headers, reply.chunks)

    def _sampled_reply(self, known: KnownHead, body: bytes, resolved: ResolvedRef) -> WireReply:
        """Answer in the general way. For one row, that costs far more than the sample itself."""
        began = perf_counter()
        reply = wire_reply(*self._respond(known, body, resolved)[:2])
        spent = min(perf_counter() - began, _LONGEST_DETOUR_SECONDS)
        self._service.sampler.charge_and_pause(resolved.version_key.name, spent, len(body))
        return reply

    def _respond(self, known: KnownHead, body: Buffer, resolved: ResolvedRef) -> TransformReply:
        limits, sampler = (
            self._service.create_request_limits(is_on_event_loop=True),
            self._service.sampler,
        )
        try:
            reply = handle_transform(
                TransformRequest(known.route, known.headers, body, resolved, limits, sampler)
            )
        finally:
            limits.release()
        self._events["unseen_group_rows"] += reply.unseen_count
        return reply


def _is_watched(resolved: ResolvedRef, reply: TransformReply) -> bool:
    options = reply.computed[0].options
    return options.direction == "apply" and is_watchable(resolved.normalizer.member(options.member))
