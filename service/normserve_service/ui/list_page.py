"""The list of normalizers."""

import re
import time
from collections import Counter
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from normserve.kinds import KINDS
from normserve.refs import NAME_PATTERN, Ref
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.api.http.root_path import add_root_path
from normserve_service.store.reads import ReadTransaction
from normserve_service.ui.pagination import PageNumber, paginate
from normserve_service.ui.rendering import create_renderer, get_base_url
from normserve_service.ui.uploads import PREFIX_BYTES
from normserve_service.ui.views.drift import (
    IDLE,
    STATUSES,
    get_worst_status,
    group_statuses_by_name,
)

router = APIRouter(include_in_schema=False)


@router.get("/")
@router.get("/ui/")
async def redirect_to_list() -> Response:
    return RedirectResponse(add_root_path("/ui"))


@router.get("/ui")
async def list_normalizers(
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
    q: str = "",
    status: Literal["", "fault", "drift", "ok", "insufficient_data", "idle"] = "",
    sort: Literal["", "drift"] = "",
    page: PageNumber = 1,
    deleted: str = "",
) -> Response:
    overview = await service.reports.get_overview()
    search_text = q.strip().casefold()

    def read_context(store: ReadTransaction) -> dict[str, object]:
        visible = list(filter(caller.identity.can_access, store.list_names()))
        names = [name for name in visible if search_text in name.casefold()]
        # A drift summary may outlive its deleted version by a minute.
        used_names = {version_key.name for version_key in overview}.intersection(names)
        version_numbers = {name: set(store.list_version_numbers(name)) for name in used_names}
        version_statuses = group_statuses_by_name(
            {
                key: verdict
                for key, verdict in overview.items()
                if key.version in version_numbers.get(key.name, ())
            }
        )
        status_by_name = {
            name: get_worst_status(version_statuses[name]) if name in version_statuses else IDLE
            for name in names
        }
        matching_names = [name for name in names if status in ("", status_by_name[name])]
        if sort:
            matching_names.sort(key=lambda name: STATUSES.index(status_by_name[name]))
        listing = paginate(matching_names, page)
        listing["rows"] = [
            (store.get_version(Ref(name)), store.get_aliases(name), version_statuses.get(name, {}))
            for name in listing["rows"]
        ]
        is_deleted = re.fullmatch(NAME_PATTERN, deleted) and deleted not in visible
        return {
            "listing": listing,
            "is_empty": not visible,
            "counts": Counter(status_by_name.values()),
            "deleted": deleted if is_deleted and caller.identity.can_access(deleted) else "",
        }

    return await caller.run_in_process(
        service.queues.describe_queue,
        create_renderer(request, service),
        "index.html",
        **await service.registry.read(read_context),
        q=q,
        selected_status=status,
        statuses=STATUSES,
        sort=sort,
        read_at=time.time(),
        omitted_count=service.reports.count_omitted_versions(caller.identity),
        window=service.reports.default_window,
        kinds=[
            name
            for name, kind in KINDS.items()
            if kind.is_fittable() and kind.fits_tables and not kind.has_steps
        ],
        prefix_bytes=PREFIX_BYTES,
        url=get_base_url(request),
    )
