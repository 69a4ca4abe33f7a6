"""Promote, roll back and delete. GET previews a change, and POST applies exactly that change."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from normserve.drift.comparison import compare_normalizers
from normserve.errors import Conflict, InvalidInput
from normserve.normalizer import Normalizer
from normserve.refs import MAX_VERSION, check_alias, check_name
from normserve_service.api.http.dependencies import Caller, CurrentCaller, CurrentService
from normserve_service.api.http.root_path import add_root_path
from normserve_service.service import Service
from normserve_service.store.records import Version, WriteReply
from normserve_service.store.writes import MAX_COMMENT_LENGTH, WriteTransaction
from normserve_service.ui.changes import Change, Delete, Promote, RemoveAlias, RollBack
from normserve_service.ui.forms import read_form
from normserve_service.ui.rendering import create_renderer

router = APIRouter(prefix="/ui/normalizers/{name}", include_in_schema=False)

_METHODS = ["GET", "POST"]
_MAX_DISPLAYED_FEATURES = 8
_OUTDATED_MESSAGE = (
    "Nothing was done, because someone else has made a change since this page was shown. Here is "
    "what would happen now."
)

_VERSION_QUERY = Query(ge=1, le=MAX_VERSION)


@router.api_route("/promote", methods=_METHODS)
async def promote(
    name: str,
    alias: str,
    version: Annotated[int, _VERSION_QUERY],
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
) -> Response:
    change = Promote(check_name(name), check_alias(alias.strip()), version)
    return await _confirm_or_apply(change, request, service, caller)


@router.api_route("/rollback", methods=_METHODS)
async def roll_back(
    name: str, alias: str, request: Request, service: CurrentService, caller: CurrentCaller
) -> Response:
    change = RollBack(check_name(name), check_alias(alias))
    return await _confirm_or_apply(change, request, service, caller)


@router.api_route("/remove-alias", methods=_METHODS)
async def remove_alias(
    name: str, alias: str, request: Request, service: CurrentService, caller: CurrentCaller
) -> Response:
    change = RemoveAlias(check_name(name), check_alias(alias))
    return await _confirm_or_apply(change, request, service, caller)


@router.api_route("/delete", methods=_METHODS)
async def delete(
    name: str,
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
    version: Annotated[int | None, _VERSION_QUERY] = None,
) -> Response:
    return await _confirm_or_apply(Delete(check_name(name), version), request, service, caller)


async def _confirm_or_apply(
    change: Change, request: Request, service: Service, caller: Caller
) -> Response:
    form: dict[str, str] = {}
    status, problem = int(HTTPStatus.OK), None
    if request.method == "POST":
        form = await read_form(request, 2**15)
        apply_change = partial(_apply_confirmed_change, change, form)
        try:
            reply = await service.registry.write(
                apply_change, None, affects_serving=True, actor=caller.identity.actor
            )
            return RedirectResponse(add_root_path(reply.body.decode()), reply.status)
        except (Conflict, InvalidInput) as error:
            status, problem = error.status, str(error)
    effect = await service.registry.read(change.preview)
    compared_versions = [
        (record, await service.registry.load_version(record.version_key))
        for record in (effect.before, effect.after)
        if record and effect.before and effect.after
    ]
    in_use = await service.reports.list_used_versions(change.name) if effect.deleted else []
    render_page = partial(
        create_renderer(request, service),
        f"confirm/{change.action}.html",
        status,
        change=change,
        effect=effect,
        problem=problem,
        comment=form.get("comment", ""),
        max_comment_length=MAX_COMMENT_LENGTH,
        in_use=sorted(set(in_use).intersection(effect.deleted)),
    )
    return await caller.run_in_process(
        service.queues.describe_queue, _render_confirmation, render_page, compared_versions
    )


def _apply_confirmed_change(
    change: Change, form: dict[str, str], store: WriteTransaction
) -> WriteReply:
    # This runs inside the write transaction, so the check and the change are atomic.
    effect = change.preview(store)
    if effect.fingerprint != form.get("seen"):
        raise Conflict(_OUTDATED_MESSAGE)
    if len(effect.deleted) > 1 and form.get("name", "").strip() != change.name:
        raise InvalidInput(f"To delete all versions, type the name {change.name}.")
    path = change.apply(store, form.get("comment", "").strip() or None)
    return WriteReply(HTTPStatus.SEE_OTHER, path.encode())


def _render_confirmation(
    render_page: Callable[..., Response], compared_versions: list[tuple[Version, Normalizer]]
) -> Response:
    differences: dict[str, Any] | None = None
    if compared_versions:
        comparison = compare_normalizers(compared_versions[0][1], compared_versions[1][1])
        differences = {
            "options": comparison.options,
            "groups": comparison.groups,
            "features": comparison.features[:_MAX_DISPLAYED_FEATURES],
            "more": max(0, len(comparison.features) - _MAX_DISPLAYED_FEATURES),
        }
    return render_page(differences=differences)
