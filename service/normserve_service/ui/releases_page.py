"""All versions of a name, its aliases, and their history."""

from fastapi import APIRouter, Request, Response

from normserve.refs import Ref, check_name
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.store.reads import ReadTransaction
from normserve_service.ui.changes import find_rollback_target
from normserve_service.ui.pagination import PAGE_ROWS, PageNumber, paginate
from normserve_service.ui.rendering import create_renderer

router = APIRouter(include_in_schema=False)


@router.get("/ui/normalizers/{name}/versions")
async def show_releases(
    name: str,
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
    page: PageNumber = 1,
    history: PageNumber = 1,
    deleted: int = 0,
) -> Response:
    check_name(name)

    def read_context(store: ReadTransaction) -> dict[str, object]:
        numbers = store.list_version_numbers(name)[::-1]
        versions = paginate(numbers, page)
        versions["rows"] = [store.get_version(Ref(name, number)) for number in versions["rows"]]
        moves = store.list_recent_moves(name, skip=(history - 1) * PAGE_ROWS, limit=PAGE_ROWS + 1)
        return {
            "versions": versions,
            "latest": numbers[:2],
            "aliases": list_alias_rows(store, name),
            "moves": moves[:PAGE_ROWS],
            "has_older_moves": len(moves) > PAGE_ROWS,
            "deleted": deleted not in numbers and deleted,
        }

    context = await service.registry.read(read_context)
    render_page = create_renderer(request, service)
    return await caller.run_in_process(
        service.queues.describe_queue,
        render_page,
        "releases.html",
        name=name,
        history=history,
        **context,
    )


def list_alias_rows(store: ReadTransaction, name: str, first: int = 0) -> dict[str, object]:
    """Return a page of aliases, each with its version and the one that it can be rolled back to.

    The aliases of version `first` come first, then those of the newest versions.
    """
    aliases = sorted(store.get_aliases(name).items(), key=lambda item: (item[1] != first, -item[1]))
    alias_page = paginate(aliases, 1)
    rows = [
        (alias, version, find_rollback_target(store, name, alias))
        for alias, version in alias_page["rows"]
    ]
    return alias_page | {"rows": rows}
