"""The routes of aliases: names such as `prod` that point at one version, and can move."""

from dataclasses import asdict
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from normserve.errors import InvalidInput
from normserve.io.codecs.json_text import write_json
from normserve.refs import MAX_VERSION, check_alias, check_name
from normserve_service.api.http.dependencies import (
    AliasText,
    CurrentCaller,
    CurrentService,
    NameText,
    build_json_response,
)
from normserve_service.api.rest.idempotency import CurrentWrite
from normserve_service.api.rest.schemas import (
    Alias,
    AliasHistory,
    AliasTarget,
    Comment,
    MoveRequest,
    RolledBack,
    StrictModel,
)
from normserve_service.store.records import AliasMove, WriteReply
from normserve_service.store.writes import WriteTransaction

router = APIRouter(prefix="/v1/normalizers/{name}/aliases/{alias}", tags=["aliases"])


class AliasRemoval(StrictModel):
    expected_version: int | None = Field(
        None, ge=1, le=MAX_VERSION, description="Fail with 409 unless the alias points here."
    )
    comment: Comment = None


@router.put("", response_model=Alias)
async def set_alias(
    name: NameText, alias: AliasText, write: CurrentWrite, _: Annotated[StrictModel, Query()]
) -> Response:
    """Point an alias at a version. Once this has answered, every worker serves that version."""
    check_name(name)
    check_alias(alias)
    target = await write.read_json(AliasTarget)

    def apply_change(store: WriteTransaction) -> WriteReply:
        store.set_alias(name, alias, target.version, target.expected_version, target.comment)
        reply = {"name": name, "alias": alias, "version": target.version}
        return WriteReply(HTTPStatus.OK, write_json(reply))

    return await write.commit(apply_change)


@router.post("/rollback", response_model=RolledBack)
async def roll_back(
    name: NameText, alias: AliasText, write: CurrentWrite, _: Annotated[StrictModel, Query()]
) -> Response:
    """Undo an alias's last move. A second rollback undoes the move before that.

    It is refused if there is no such move, or if its version has been deleted.
    """
    check_name(name)
    check_alias(alias)
    move_request = await write.read_json(MoveRequest, allow_empty=True)

    def apply_change(store: WriteTransaction) -> WriteReply:
        previous = store.get_alias_target(name, alias)
        version = store.roll_back_alias(
            name, alias, move_request.expected_version, move_request.comment
        )
        reply = {"name": name, "alias": alias, "version": version, "previous_version": previous}
        return WriteReply(HTTPStatus.OK, write_json(reply))

    return await write.commit(apply_change)


@router.get("", response_model=AliasHistory)
async def alias_history(
    name: NameText, alias: AliasText, service: CurrentService, caller: CurrentCaller
) -> Response:
    """Where an alias points, and every move that it has made."""
    check_name(name)
    check_alias(alias)
    moves = await service.registry.read(lambda store: store.list_alias_moves(name, alias))
    return await build_json_response(service, caller, _build_alias_history, name, alias, moves)


def _build_alias_history(name: str, alias: str, moves: list[AliasMove]) -> dict[str, object]:
    history = list(map(asdict, moves))
    return {"name": name, "alias": alias, "version": moves[-1].version, "history": history}


@router.delete("", status_code=HTTPStatus.NO_CONTENT)
async def delete_alias(
    name: NameText,
    alias: AliasText,
    query: Annotated[AliasRemoval, Query()],
    write: CurrentWrite,
) -> Response:
    """Remove an alias. Its history stays."""
    check_name(name)
    check_alias(alias)
    # Also honor an `expected_version` in the body, where PUT takes it.
    body = await write.read_json(AliasRemoval, allow_empty=True)
    expected = body.expected_version or query.expected_version
    if query.expected_version not in (None, expected):
        raise InvalidInput("expected_version is in the query and in the body, and they differ.")
    comment = body.comment or query.comment
    return await write.commit_removal(
        lambda store: store.delete_alias(name, alias, expected, comment)
    )
