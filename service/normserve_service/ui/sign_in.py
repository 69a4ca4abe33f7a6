"""Signing in and out."""

import re
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from normserve_service.access import COOKIE_NAME
from normserve_service.api.http.bodies import discard_body
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.api.http.root_path import add_root_path
from normserve_service.ui.forms import read_form
from normserve_service.ui.rendering import render_response

router = APIRouter(prefix="/ui", include_in_schema=False)

_SESSION_SECONDS = 12 * 3600


@router.api_route("/sign-in", methods=["GET", "POST"])
async def sign_in(request: Request, service: CurrentService) -> Response:
    """Exchange a key for a session cookie.

    Only a signed-in user's GET gets here, because others receive the form as a 401 response.
    """
    home = add_root_path("/ui")
    if request.method == "GET":
        return RedirectResponse(home, HTTPStatus.SEE_OTHER)
    service.access.check_origin(dict(request.scope["headers"]))
    form = await read_form(request, 2**14)
    # Redirect to the page that showed the form, if it is one of this service's pages.
    return_path = form.get("next") or "/" + request.headers.get("referer", "").split("/", 3)[-1]
    is_internal = re.fullmatch(re.escape(home) + r"(/normalizers/[!-~]*|\?[!-~]*)?", return_path)
    target = return_path if is_internal else home
    token = service.access.create_session_token(
        form.get("key", "").strip().encode(), _SESSION_SECONDS
    )
    if token is None:
        return render_response("sign_in.html", HTTPStatus.UNAUTHORIZED, next=target, failed=True)
    reply = RedirectResponse(target, HTTPStatus.SEE_OTHER)
    # Behind a proxy that terminates TLS, only the Origin header shows the scheme.
    secure = request.headers.get("origin", request.url.scheme).startswith("https")
    reply.set_cookie(
        COOKIE_NAME, token, _SESSION_SECONDS, secure=secure, **_get_cookie_attributes()
    )
    return reply


@router.post("/sign-out")
async def sign_out(request: Request, service: CurrentService, caller: CurrentCaller) -> Response:
    await discard_body(request.scope, request.receive)
    await service.sign_out(caller.identity)
    reply = RedirectResponse(add_root_path("/ui"), HTTPStatus.SEE_OTHER)
    reply.delete_cookie(COOKIE_NAME, **_get_cookie_attributes())
    return reply


def _get_cookie_attributes() -> dict[str, Any]:
    # Other applications behind the same proxy must not be sent the cookie.
    return {"path": add_root_path("") or "/", "httponly": True, "samesite": "strict"}
