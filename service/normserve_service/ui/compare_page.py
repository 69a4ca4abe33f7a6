"""Two versions side by side."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from normserve.drift.comparison import compare_normalizers
from normserve.normalizer import Normalizer
from normserve.refs import Ref, check_name
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.store.records import Version
from normserve_service.ui.pagination import PageNumber, list_nearby_versions, paginate
from normserve_service.ui.rendering import create_renderer

router = APIRouter(include_in_schema=False)


@router.get("/ui/normalizers/{name}/compare")
async def show_comparison(
    name: str,
    before: str,
    after: str,
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
    page: PageNumber = 1,
) -> Response:
    check_name(name)
    refs = (Ref.parse(f"{name}@{selector.strip()}") for selector in (before, after))
    compared_versions = [await service.registry.describe(ref) for ref in refs]
    (first, _), (second, _) = compared_versions
    versions = await service.registry.read(lambda store: list_nearby_versions(store, first, second))
    render_page = partial(create_renderer(request, service), versions=versions)
    return await caller.run_in_process(
        service.queues.describe_queue, _render_comparison, render_page, compared_versions, page
    )


def _render_comparison(
    render_page: Callable[..., Response],
    compared_versions: list[tuple[Version, Normalizer]],
    page: int,
) -> Response:
    (first, old), (second, new) = compared_versions
    comparison = compare_normalizers(old, new)
    return render_page(
        "compare.html",
        before=first,
        after=second,
        options=comparison.options,
        groups=comparison.groups,
        features=paginate(comparison.features, page),
    )
