"""Health checks and metrics. A worker responds only after loading its kernels and preloads."""

from collections.abc import Callable, Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.openmetrics.exposition import generate_latest as generate_openmetrics

from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.api.http.headers import filter_headers
from normserve_service.api.http.media import AcceptHeader
from normserve_service.api.rest.schemas import Health
from normserve_service.drift.inputs import DriftSummary
from normserve_service.store.records import VersionKey

_DRIFT_GAUGES = {
    "faults": "Faults of the pipeline that last, or that ended within five minutes.",
    "drifting_features": "Features that have drifted.",
    "sample_size": "Values of a feature that were sampled.",
    "max_psi": "The highest population stability index.",
    "max_mean_shift": "The largest shift of a mean, in fitted standard deviations.",
}
# The formats of /metrics, by media type and version. Every scraper supports the first.
_EXPOSITION_FORMATS: dict[tuple[str, str], Callable[[Any], bytes]] = {
    ("text/plain", "0.0.4"): generate_latest,
    ("text/plain", "1.0.0"): generate_latest,
    ("application/openmetrics-text", "1.0.0"): generate_openmetrics,
}

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def live() -> Health:
    """The process is alive."""
    return Health(status="ok")


@router.get("/readyz")
async def ready(service: CurrentService) -> Health:
    """The worker can serve, at least from its cache, and is not shutting down."""
    service.check_ready()
    return Health(status="ready")


class _StaticCollector(list[Metric]):
    def collect(self) -> list[Metric]:
        return self


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {name: {} for name, _ in _EXPOSITION_FORMATS}}},
)
async def metrics(request: Request, service: CurrentService, caller: CurrentCaller) -> Response:
    """For Prometheus, added up over this replica's workers."""
    families = _StaticCollector(await service.metrics.collect())
    overview = await service.reports.get_overview()
    families += build_drift_gauges(
        overview, service.reports.count_omitted_versions(caller.identity)
    )
    for family in families:
        family.samples = [
            sample
            for sample in family.samples
            if "name" not in sample.labels or caller.identity.can_access(sample.labels["name"])
        ]
    accepted = AcceptHeader(filter_headers(request.scope["headers"]).get(b"accept", b""))
    name, version = max(
        _EXPOSITION_FORMATS,
        key=lambda exposition: accepted.get_preference(exposition[0], {"version": exposition[1]}),
    )
    media_type = f"{name}; version={version}; charset=utf-8"
    return Response(_EXPOSITION_FORMATS[name, version](families), media_type=media_type)


def build_drift_gauges(
    overview: dict[VersionKey, DriftSummary], omitted_count: int
) -> Iterator[Metric]:
    text = "Versions that are in use, but have no drift gauges."
    yield GaugeMetricFamily("normserve_drift_omitted_versions", text, omitted_count)
    for field, text in _DRIFT_GAUGES.items():
        name = f"normserve_drift_{field.removeprefix('drifting_')}"
        gauge = GaugeMetricFamily(name, f"{text} Over the last hour.", labels=["name", "version"])
        for version_key, verdict in overview.items():
            gauge.add_metric([version_key.name, str(version_key.version)], getattr(verdict, field))
        yield gauge
