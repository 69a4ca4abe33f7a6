"""The page of one version."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from normserve.errors import LimitExceeded, NormserveError
from normserve.formats import export_normalizer
from normserve.interop.registry import FORMATS
from normserve.normalizer import Normalizer
from normserve.refs import MAX_VERSION, Ref
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.runtime.admission import RequestLimits
from normserve_service.serving.cache import ResolvedRef
from normserve_service.store.reads import ReadTransaction
from normserve_service.ui.drift_panel import DriftPanel, read_panel
from normserve_service.ui.forms import parse_form, read_form_body
from normserve_service.ui.pagination import PageNumber, list_nearby_versions
from normserve_service.ui.releases_page import list_alias_rows
from normserve_service.ui.rendering import create_renderer, get_base_url
from normserve_service.ui.views import examples, group_lookup, trials

router = APIRouter(include_in_schema=False)

# With more features, trying every export format would be too slow.
_MAX_EXPORT_PROBE_FEATURES = 2000
_MAX_DISPLAYED_MOVES = 5


class _PageRequest(NamedTuple):
    """The parts of a page request that rendering needs in the child process."""

    url: str
    ref: str
    member: str
    group: str
    # The unparsed trial form.
    form_body: bytes
    has_keys: bool


@router.api_route("/ui/normalizers/{ref}", methods=["GET", "POST"])
async def show_version(
    ref: str,
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
    window: str = "",
    q: str = "",
    page: PageNumber = 1,
    member: str = "",
    group: str = "",
    moved: str = "",
    version: Annotated[int | None, Query(ge=1, le=MAX_VERSION)] = None,
) -> Response:
    """Render one version. A POST also transforms the trial rows, without side effects.

    Follow-up requests from the page pass `version`, because `ref` may have moved since.
    """
    parsed = Ref.parse(ref)
    displayed_ref = Ref(parsed.name, version) if version else parsed
    record, normalizer = await service.registry.describe(displayed_ref)
    panel = await read_panel(service, record, window, q, page)

    def read_releases(store: ReadTransaction) -> dict[str, object]:
        return {
            "versions": list_nearby_versions(store, record),
            "version_count": len(store.list_version_numbers(record.name)),
            "aliases": list_alias_rows(store, record.name, first=record.version),
            "moves": store.list_recent_moves(record.name, skip=0, limit=_MAX_DISPLAYED_MOVES),
        }

    releases = await service.registry.read(read_releases)
    trial_form = await _read_trial_form(request) if request.method == "POST" else b""
    render_page = partial(create_renderer(request, service), record=record, moved=moved, **releases)
    page_request = _PageRequest(
        get_base_url(request), ref, member, group, trial_form, service.access.has_keys
    )
    return await caller.run_in_process(
        service.queues.describe_queue,
        _render_version,
        render_page,
        normalizer,
        panel,
        page_request,
        service.limits,
    )


async def _read_trial_form(request: Request) -> bytes:
    try:
        return await read_form_body(request, trials.MAX_TRIAL_BYTES)
    except LimitExceeded as error:
        raise LimitExceeded(trials.TOO_LONG_MESSAGE) from error


def _render_version(
    render_page: Callable[..., Response],
    normalizer: Normalizer,
    panel: DriftPanel,
    page_request: _PageRequest,
    limits: RequestLimits,
) -> Response:
    form = parse_form(page_request.form_body)
    members = list(normalizer.named_members or ())
    member_name = (form.get("member", page_request.member) or members[0]) if members else None
    selected = normalizer.member(member_name) if members else normalizer
    if form:
        trial = trials.run_trial(
            ResolvedRef(normalizer, panel.version_key), member_name, form, limits
        )
    else:
        trial = trials.create_example_trial(selected)
    return render_page(
        "normalizer.html",
        ref=page_request.ref,
        members=members,
        member=member_name,
        options=selected.get_option_values(),
        groups=group_lookup.look_up_group(selected, page_request.group),
        downloads=_list_export_formats(normalizer),
        snippets=examples.build_snippets(
            selected, page_request.url, page_request.ref, member_name, page_request.has_keys
        ),
        trial=trial,
        takes_context=selected.takes_context,
        **panel.build_context(normalizer),
    )


def _list_export_formats(normalizer: Normalizer) -> list[str]:
    """Return the formats to which `normalizer` can be exported."""
    formats = ["native", "spec"]
    if (
        math.prod(normalizer.feature_shape) * max(1, normalizer.group_count)
        > _MAX_EXPORT_PROBE_FEATURES
    ):
        return formats
    for name in (name for name, entry in FORMATS.items() if entry.write and name not in formats):
        with suppress(NormserveError):
            export_normalizer(normalizer, name, {})
            formats.append(name)
    return formats
