"""A server span for each request, if an OpenTelemetry SDK is configured."""

import asyncio
from http import HTTPStatus
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from starlette.types import Scope

from normserve import __version__
from normserve.refs import Ref

# Probes and scrapes arrive every few seconds, and would dominate the traces.
_UNTRACED_PATHS = frozenset(
    ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/metrics")
)


def get_configured_tracer() -> Tracer | None:
    """Return the service's tracer, or None if there is no SDK or it is disabled."""
    tracer = trace.get_tracer("normserve", __version__)
    return None if isinstance(tracer, trace.ProxyTracer | trace.NoOpTracer) else tracer


async def flush_spans() -> None:
    """Export the pending spans. uvicorn exits by a signal, which skips the SDK's flush."""
    if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        await asyncio.to_thread(flush)


def get_trace_fields() -> dict[str, str]:
    """Return the current trace id and span id as log fields, or {} if there is no span."""
    span_context = trace.get_current_span().get_span_context()
    if not span_context.is_valid:
        return {}
    return {"trace_id": f"{span_context.trace_id:032x}", "span_id": f"{span_context.span_id:016x}"}


class ServerSpan:
    """One request's span. It continues the caller's trace, and is the current span until `end`."""

    def __init__(self, tracer: Tracer, scope: Scope, method: str) -> None:
        headers: dict[str, list[str]] = {}
        for name, value in scope["headers"]:
            headers.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
        parent_context = propagate.extract(headers, context.Context())
        # Omit the query and the headers, which may contain a key or a group name.
        attributes = {
            "http.request.method": method,
            "url.scheme": scope["scheme"],
            "url.path": scope["path"][:512],
        }
        self._method = "HTTP" if method == "_OTHER" else method
        self._span = tracer.start_span(self._method, parent_context, SpanKind.SERVER, attributes)
        self._token = context.attach(trace.set_span_in_context(self._span, parent_context))

    @staticmethod
    def start(tracer: Tracer, scope: Scope, *, is_known_method: bool) -> ServerSpan | None:
        if scope["path"] in _UNTRACED_PATHS:
            return None
        return ServerSpan(tracer, scope, scope["method"] if is_known_method else "_OTHER")

    def set_ref(self, ref: Ref) -> None:
        self._span.set_attributes({"normserve.name": ref.name, "normserve.ref": str(ref)})

    def end(
        self, route: str | None, status: int, request_id: str, version_fields: dict[str, Any]
    ) -> None:
        """End the span.

        `version_fields` identifies the version that the request used or created.
        """
        span = self._span
        span.set_attributes({f"normserve.{key}": value for key, value in version_fields.items()})
        span.set_attribute("normserve.request_id", request_id)
        if route:
            span.update_name(f"{self._method} {route}")
            span.set_attribute("http.route", route)
        if status:
            span.set_attribute("http.response.status_code", status)
        if not status or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            span.set_attribute("error.type", str(status or "no_reply"))
            span.set_status(StatusCode.ERROR)
        span.end()
        context.detach(self._token)
