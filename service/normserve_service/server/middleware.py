"""The middleware for every request: access control, limits, metrics, logging and tracing."""

import logging
from time import perf_counter
from typing import Any
from urllib.parse import unquote

from starlette.types import ASGIApp, Receive, Scope, Send

from normserve_service.access import ANONYMOUS, Permission, get_required_permission
from normserve_service.api.http.bodies import discard_body
from normserve_service.api.http.headers import Headers, filter_headers
from normserve_service.api.http.root_path import ROOT_PATH
from normserve_service.api.http.transfer import Transfer
from normserve_service.api.http.transforms import TransformRoute
from normserve_service.runtime import logs
from normserve_service.runtime.tracing import ServerSpan
from normserve_service.server.error_responses import (
    build_error_response,
    build_method_not_allowed_response,
)
from normserve_service.server.transform_routes import (
    find_route,
    get_route_template,
    reject_encoded_slash,
    serve_route,
)
from normserve_service.service import Service

_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")

logger = logging.getLogger(__name__)


def authorize_transform_request(
    service: Service, raw_path: bytes, query: bytes, headers: Headers
) -> TransformRoute | None:
    """Authorize an apply, revert or infer request, and return its parsed route.

    The parser bypass calls this, so that it never makes access decisions itself. Its `headers`
    contain no cookie.
    """
    service.access.authenticate(headers).check_route(Permission.READ, unquote(raw_path))
    return find_route(raw_path, query)


class RequestMiddleware:
    """The ASGI application. It serves apply, revert and infer, and delegates the rest to `api`."""

    def __init__(self, api: ASGIApp) -> None:
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        state = scope["state"]
        method = scope["method"]
        path = scope["path"]
        service: Service = state["service"]
        headers = filter_headers(scope["headers"])
        template = get_route_template(path)
        required_permission = Permission.READ if template else get_required_permission(method, path)
        limits = service.create_request_limits(is_on_event_loop=template is not None)
        is_write = required_permission is Permission.WRITE
        transfer = Transfer(receive, send, headers, service, limits, is_write=is_write)
        receive = transfer.receive
        send = transfer.send
        service.admission.request_count += 1
        service.metrics.schedule_publish()
        request_id_token = logs.REQUEST_ID.set(transfer.id.decode())
        tracer = state["tracer"]
        span = tracer and ServerSpan.start(tracer, scope, is_known_method=method in _METHODS)
        routed_scope = scope
        try:
            ROOT_PATH.set(service.settings.root_path)
            identity = state["identity"] = (
                service.access.authenticate(headers) if required_permission else ANONYMOUS
            )
            if identity.session:
                await service.check_signed_in(identity.session)
            identity.check_route(required_permission, path)
            if template is None:
                reject_encoded_slash(scope["raw_path"])
                if method in ("GET", "HEAD"):
                    await discard_body(scope, receive)
                state["service"] = service._replace(limits=limits)
                routed_scope = _build_fastapi_scope(scope, service.settings.root_path)
                await self._api(routed_scope, receive, send)
            else:
                route = find_route(scope["raw_path"], scope["query_string"])
                if route and method == "POST":
                    if span:
                        span.set_ref(route.ref)
                    await serve_route(service, route, headers, limits, receive, send, state)
                else:
                    await build_method_not_allowed_response(method, "POST", path)(
                        scope, receive, send
                    )
        except Exception as error:
            if not transfer.status:
                await build_error_response(error, path)(scope, receive, send)
            else:
                logger.exception("An error occurred after the response had started.")
        finally:
            limits.release()
            service.admission.request_count -= 1
            template = template or getattr(routed_scope.get("route"), "path", None)
            _record_request(service, scope, template or "other", transfer, required_permission)
            if span:
                span.end(
                    template, transfer.status, transfer.id.decode(), _get_version_fields(state)
                )
            logs.REQUEST_ID.reset(request_id_token)


def _build_fastapi_scope(scope: Scope, root_path: str) -> Scope:
    """Return `scope` for FastAPI: with `root_path` prepended, and HEAD replaced by GET.

    uvicorn keeps the original scope, and so omits the body of a response to HEAD.
    """
    return {
        **scope,
        "method": "GET" if scope["method"] == "HEAD" else scope["method"],
        "root_path": root_path,
        "path": root_path + scope["path"],
        "raw_path": root_path.encode() + scope["raw_path"],
    }


def _get_version_fields(state: dict[str, Any]) -> dict[str, object]:
    """Return the name and number of the version that the request used or created, if any."""
    if version_key := state.get("served"):
        return {"name": version_key.name, "version": version_key.version}
    return dict(state.get("written", {}))


def _record_request(
    service: Service, scope: Scope, route: str, transfer: Transfer, required_permission: Permission
) -> None:
    """Record a finished request in the metrics. Log it if it is a write or `access_log` is set."""
    seconds = perf_counter() - transfer.started_at
    method = scope["method"]
    status = transfer.status
    method_label = method if method in _METHODS else "other"
    sent_bytes = 0 if method == "HEAD" else transfer.sent_bytes
    service.metrics.record_request(
        route, method_label, status, seconds, transfer.received_bytes, sent_bytes
    )
    if required_permission is Permission.WRITE or service.settings.access_log:
        # Omit the query and the headers, which may contain a key.
        fields: dict[str, Any] = {
            "method": method,
            "path": scope["path"][:512],
            "status": status,
            "seconds": round(seconds, 6),
            "client": (scope.get("client") or [None])[0],
        }
        state = scope["state"]
        if actor := state.get("identity", ANONYMOUS).actor:
            fields["actor"] = actor
        fields |= _get_version_fields(state)
        logger.info(
            "write" if required_permission is Permission.WRITE else "request",
            extra={"fields": fields},
        )
