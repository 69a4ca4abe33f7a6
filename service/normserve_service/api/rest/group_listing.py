"""The route that lists a version's groups."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from normserve.errors import InvalidGroup, NotFound
from normserve.io.codecs.json_text import write_json
from normserve.kinds.description import list_group_page
from normserve.normalizer import Normalizer
from normserve.refs import Ref
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService, RefText
from normserve_service.api.rest.schemas import StrictModel

router = APIRouter(prefix="/v1/normalizers", tags=["normalizers"])


class GroupsQuery(StrictModel):
    limit: int = Field(100, ge=1, le=1000)
    cursor: str = Field("", pattern="^[0-9]{0,10}$", description="The `next` of the page before.")
    group: str | None = Field(None, description="Only this group.")
    member: str | None = Field(None, description="The member of a multi.")


class Group(BaseModel):
    group: int | str | list[int | str] = Field(description="A list, if `by` has several columns.")
    row: int = Field(description="Its row of the parameters, which an exported model takes.")
    spec: dict[str, Any] = Field(description="The plain normalizer of this group.")


class GroupPage(BaseModel):
    items: list[Group]
    next: str | None
    total: int


@router.get("/{ref}/groups", response_model=GroupPage)
async def groups(
    ref: RefText,
    query: Annotated[GroupsQuery, Query()],
    service: CurrentService,
    caller: CurrentCaller,
) -> Response:
    """The groups of one version in order, each with its own parameters."""
    resolved = await service.registry.resolve(Ref.parse(ref))
    body = await caller.run_in_process(
        service.queues.describe_queue, _render_group_page, resolved.normalizer, query
    )
    headers = {"Normalizer-Version": str(resolved.version)}
    return Response(body, headers=headers, media_type="application/json")


def _render_group_page(root_normalizer: Normalizer, query: GroupsQuery) -> bytes:
    normalizer = root_normalizer.member(query.member)
    try:
        items, end = list_group_page(normalizer, int(query.cursor or 0), query.limit, query.group)
    except InvalidGroup as error:
        raise NotFound(str(error)) from None
    total = normalizer.group_count
    return write_json({"items": items, "next": None if end is None else str(end), "total": total})
