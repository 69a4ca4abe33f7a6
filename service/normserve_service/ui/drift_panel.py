"""The drift panel of a version's page, which the page polls."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from normserve.drift.policy import Policy
from normserve.errors import NotFound
from normserve.normalizer import Normalizer
from normserve.refs import MAX_VERSION, Ref
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.drift.inputs import FAULT_GRACE_SECONDS, DriftSummary, WindowInputs
from normserve_service.drift.windows import parse_duration
from normserve_service.service import Service
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.records import Version, VersionKey
from normserve_service.ui.pagination import PageNumber
from normserve_service.ui.rendering import create_renderer
from normserve_service.ui.views.drift import (
    build_feature_rows,
    build_history_chart,
    get_display_status,
)

router = APIRouter(include_in_schema=False)

_WINDOWS = ("5m", "1h", "1d", "7d")


class DriftPanel(NamedTuple):
    """A version's stored inputs, with the window, search and page to display."""

    version_key: VersionKey
    inputs: WindowInputs
    # A Unix time.
    read_at: float
    window: str
    windows: list[str]
    is_sampled: bool
    search: str
    page: int

    def build_context(self, normalizer: Normalizer) -> dict[str, object]:
        """Evaluate drift, and return the template context. Call this in a child process."""
        report = self.inputs.evaluate(normalizer)
        policy, default_policy = asdict(report.policy), asdict(Policy())
        return {
            "normalizer": normalizer,
            "report": report,
            "verdict": get_display_status(
                DriftSummary.from_report(report, self.read_at - FAULT_GRACE_SECONDS)
            ),
            "policy": {key: value for key, value in policy.items() if value != default_policy[key]},
            "chart": build_history_chart(normalizer, self.inputs, self.read_at),
            "newest": self.inputs.get_last_input_time(),
            "features": build_feature_rows(report, normalizer, self.search, self.page),
            "q": self.search,
            "read_at": self.read_at,
            "window": self.window,
            "windows": self.windows,
            "is_sampled": self.is_sampled,
        }


async def read_panel(
    service: Service, record: Version, window: str, search: str, page: int
) -> DriftPanel:
    version_key, settings = record.version_key, service.settings
    window = window or service.reports.default_window
    inputs = await service.reports.read_inputs(version_key, window)
    retained_windows = [
        candidate
        for candidate in _WINDOWS
        if parse_duration(candidate) <= settings.drift_retention_seconds
    ]
    return DriftPanel(
        version_key, inputs, time.time(), window, retained_windows, settings.drift, search, page
    )


@router.get("/ui/normalizers/{ref}/drift")
async def show_drift_panel(
    ref: str,
    version: Annotated[int, Query(ge=1, le=MAX_VERSION)],
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
    window: str = "",
    q: str = "",
    page: PageNumber = 1,
) -> Response:
    """Render the panel for `version`, even if `ref` now resolves to a different one."""
    parsed = Ref.parse(ref)

    def resolve_current_version(store: ReadTransaction) -> int | None:
        try:
            return store.resolve_ref(parsed)
        except NotFound:
            return None

    record, normalizer = await service.registry.describe(Ref(parsed.name, version))
    panel = await read_panel(service, record, window, q, page)
    current_version = await service.registry.read(resolve_current_version)
    render_page = partial(
        create_renderer(request, service), ref=ref, record=record, current_version=current_version
    )
    return await caller.run_in_process(
        service.queues.describe_queue, _render_panel, render_page, normalizer, panel
    )


def _render_panel(
    render_page: Callable[..., Response], normalizer: Normalizer, panel: DriftPanel
) -> Response:
    return render_page("drift.html", **panel.build_context(normalizer))
