"""The routes of drift reports, aggregates and policies, with their schemas."""

import time
from dataclasses import asdict
from http import HTTPStatus
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field, StrictInt, StrictStr

from normserve.drift.backlog import MAX_REQUEST_PARTS
from normserve.drift.faults import Fault
from normserve.drift.policy import Policy
from normserve.drift.report import DriftReport
from normserve.drift.timeline import Timeline
from normserve.errors import Conflict
from normserve.io.codecs.json_text import write_json
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.refs import Ref, check_name
from normserve.stats.profile import MAX_FEATURES
from normserve.utils.files import Buffer
from normserve_service.api.http.bodies import read_body
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService, NameText, RefText
from normserve_service.api.rest.idempotency import CurrentWrite
from normserve_service.api.rest.schemas import StrictModel, parse_json
from normserve_service.drift.client_aggregates import AggregatePart, parse_timelines
from normserve_service.drift.history import MAX_HISTORY_FEATURES, compute_history
from normserve_service.drift.inputs import WindowInputs
from normserve_service.drift.policies import check_ignored_features
from normserve_service.drift.windows import DEFAULT_WINDOW, WINDOW_PATTERN
from normserve_service.service import Service
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.records import WriteReply, format_timestamp
from normserve_service.store.writes import WriteTransaction

Status = Literal["ok", "drift", "insufficient_data"]
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
Duration = Annotated[str, Field(json_schema_extra={"pattern": f"^({WINDOW_PATTERN})?$"})]
Threshold = Annotated[float, Field(ge=0, le=1e12, strict=True)]
Share = Annotated[float, Field(ge=0, le=1, strict=True)]


class DriftQuery(StrictModel):
    window: Duration = Field(
        "", description=f"Such as 30s, 15m or 7d. The default is {DEFAULT_WINDOW}."
    )


class HistoryQuery(DriftQuery):
    step: Duration = Field("", description="The time of a point. By default, there are up to 61.")
    feature: list[str] = Field(
        default_factory=list,
        max_length=MAX_HISTORY_FEATURES,
        description="A name or an index, or `member/name`. Repeat it for several features.",
    )


class FeatureDrift(BaseModel):
    """A measure is null where the normalizer lacks the statistics, or there are no inputs."""

    index: int = Field(description="Row-major among the features, and for a multi its member's.")
    name: str | None
    member: str | None
    status: Status
    sample_size: int
    mean_shift: float | None = Field(description="In fitted standard deviations.")
    spread_ratio: float | None = Field(description="The live standard deviation over the fitted.")
    out_of_range: float | None = Field(description="The share outside the fitted range.")
    missing: float | None = Field(description="The share that is NaN.")
    psi: float | None = Field(description="The population stability index.")
    cause: str | None = Field(description="That of its fault, if any.", examples=["swapped"])


class DriftFault(BaseModel):
    """A break in the pipeline, as opposed to a shift of the data."""

    cause: str = Field(examples=["swapped"])
    member: str | None
    features: list[int] = Field(description="The `index` of each feature that it is in.")
    names: list[str | None] = Field(description="The `name` of each of those.")
    message: str
    since: Time = Field(description="The first sampled input that shows it.")
    until: Time | None = Field(description="When it ended, or null while it lasts.")


class Drift(BaseModel):
    name: str
    version: int
    window: str
    as_of: Time | None = Field(description="The newest input that was evaluated, or null if none.")
    status: Status
    rows_needed: int | None = Field(
        description="How many more rows or images a verdict needs. Null if none would give one."
    )
    findings: list[str] = Field(description="The faults and then the shifts, in plain words.")
    faults: list[DriftFault]
    features: list[FeatureDrift] = Field(description="With groups, of the normalized values.")
    unseen_share: float | None = Field(
        None, description="With groups, the share of rows that were in none of the fitted ones."
    )


class DriftPoint(BaseModel):
    """The verdict on the inputs of one step alone. Its numbers leave out ignored features."""

    start: Time
    end: Time
    status: Status
    drifting_features: int
    sample_size: int
    max_psi: float
    max_mean_shift: float
    faults: int
    features: list[FeatureDrift] = Field(
        description=f"Those asked for, or the {MAX_HISTORY_FEATURES} worst. The same in each point."
    )


class DriftHistory(BaseModel):
    name: str
    version: int
    window: str
    step: str
    points: list[DriftPoint] = Field(description="Oldest first. A step without inputs has none.")


class AggregatesPart(StrictModel):
    member: str | None = None
    of: Literal["features", "unseen_groups"] = "features"
    content: str = Field(description="Counts and moments over time, as base64.")


class Aggregates(StrictModel):
    """The aggregates of the inputs that a client has applied in its own process."""

    id: str = Field(max_length=64, description="A worker counts a repeated id only once.")
    digest: str = Field(max_length=64, description="That of the version that was applied.")
    clock: float = Field(
        ge=-1e12, le=1e12, strict=True, description="Now, in seconds on the clock of the parts."
    )
    parts: list[AggregatesPart] = Field(max_length=MAX_REQUEST_PARTS)


class DriftPolicy(StrictModel):
    """The threshold of each measure. An omitted field has its default."""

    mean_shift: Threshold = Policy.mean_shift
    psi: Threshold = Policy.psi
    out_of_range: Share = Policy.out_of_range
    missing: Share = Policy.missing
    unseen_share: Share = Policy.unseen_share
    ignore: list[StrictStr | StrictInt] = Field(
        default_factory=list,
        max_length=MAX_FEATURES,
        description="Features that are never evaluated: names, indexes, or `member/name`.",
    )


router = APIRouter(prefix="/v1/normalizers", tags=["drift"])


@router.get("/{ref}/drift", response_model=Drift)
async def drift(
    ref: RefText,
    query: Annotated[DriftQuery, Query()],
    service: CurrentService,
    caller: CurrentCaller,
) -> Response:
    """A sample of what apply was sent for this version lately, against the data of its fit."""
    report_inputs = await _load_report_inputs(service, ref, query)
    body = await caller.run_in_process(
        service.queues.describe_queue, _render_report, *report_inputs
    )
    return Response(body, media_type="application/json")


@router.get("/{ref}/drift/history", response_model=DriftHistory)
async def drift_history(
    ref: RefText,
    query: Annotated[HistoryQuery, Query()],
    service: CurrentService,
    caller: CurrentCaller,
) -> Response:
    """The measures over time. Each step of the window is evaluated separately."""
    report_inputs = await _load_report_inputs(service, ref, query)
    body = await caller.run_in_process(
        service.queues.describe_queue, _render_history, *report_inputs, query
    )
    return Response(body, media_type="application/json")


@router.post("/{ref}/drift/aggregates", status_code=HTTPStatus.NO_CONTENT)
async def add_drift_aggregates(
    ref: RefText,
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
    _: Annotated[StrictModel, Query()],
) -> Response:
    """Count inputs that a client has applied in its own process. A read key may do this."""
    sent_at = time.time()
    if not service.settings.drift:
        raise Conflict("This server runs with --no-drift, so it takes no aggregates.")
    resolved = await service.registry.resolve(Ref.parse(ref))
    body = await read_body(request.receive, dict(request.scope["headers"]), service.limits)
    aggregates_id, timelines = await caller.run_in_process(
        service.queues.select_for_body(body),
        _parse_aggregates,
        resolved.normalizer,
        body,
        service.limits,
    )
    shifted_timelines = [(member, timeline.shift_times(sent_at)) for member, timeline in timelines]
    service.recorder.receive_aggregates(resolved.version_key, aggregates_id, shifted_timelines)
    return Response(status_code=HTTPStatus.NO_CONTENT)


@router.get("/{name}/drift-policy", response_model=DriftPolicy)
async def drift_policy(
    name: NameText, service: CurrentService, _: Annotated[StrictModel, Query()]
) -> Response:
    """The thresholds and the ignored features of all versions of a name."""
    check_name(name)

    def read_policy(store: ReadTransaction) -> bytes:
        store.resolve_ref(Ref(name))
        return write_json(asdict(store.drift_policies.get(name)))

    return Response(await service.registry.read(read_policy), media_type="application/json")


@router.put("/{name}/drift-policy", response_model=DriftPolicy)
async def set_drift_policy(
    name: NameText, service: CurrentService, write: CurrentWrite, _: Annotated[StrictModel, Query()]
) -> Response:
    """Replace the policy. It also holds for the inputs that have come already."""
    check_name(name)
    policy = Policy(**(await write.read_json(DriftPolicy)).model_dump())
    async with service.queues.write_queue:
        await check_ignored_features(name, policy, service.registry, service.processes)

    def apply_change(store: WriteTransaction) -> WriteReply:
        store.resolve_ref(Ref(name))
        store.drift_policies.put(name, policy)
        return WriteReply(HTTPStatus.OK, write_json(asdict(policy)))

    return await write.commit(apply_change, affects_serving=False)


@router.delete("/{name}/drift-policy", status_code=HTTPStatus.NO_CONTENT)
async def delete_drift_policy(
    name: NameText, write: CurrentWrite, _: Annotated[StrictModel, Query()]
) -> Response:
    """Go back to the default policy."""
    check_name(name)

    def delete_policy(store: WriteTransaction) -> None:
        store.resolve_ref(Ref(name))
        store.drift_policies.delete(name)

    return await write.commit_removal(delete_policy, affects_serving=False)


async def _load_report_inputs(
    service: Service, ref: str, query: DriftQuery
) -> tuple[Normalizer, WindowInputs, dict[str, object]]:
    """Return the normalizer of `ref`, its inputs in the window, and the reply's common fields."""
    resolved = await service.registry.resolve(Ref.parse(ref))
    window = query.window or service.reports.default_window
    common_fields = {
        "name": resolved.version_key.name,
        "version": resolved.version,
        "window": window,
    }
    return (
        resolved.normalizer,
        await service.reports.read_inputs(resolved.version_key, window),
        common_fields,
    )


def _render_report(
    normalizer: Normalizer, inputs: WindowInputs, common_fields: dict[str, object]
) -> bytes:
    report = inputs.evaluate(normalizer)
    fields = {
        "as_of": _format_timestamp(inputs.get_last_input_time()),
        "status": report.status,
        "rows_needed": report.rows_needed,
        "findings": report.findings,
        "faults": [_describe_fault(fault, report) for fault in report.faults],
        "features": report.features,
    }
    unseen = {"unseen_share": report.unseen_share} if normalizer.group_count else {}
    return write_json(common_fields | fields | unseen)


def _describe_fault(fault: Fault, report: DriftReport) -> dict[str, object]:
    baseline, _ = report.sources[fault.member or ""]
    names = list(map(baseline.get_feature_name, fault.features))
    times = {"since": _format_timestamp(fault.since), "until": _format_timestamp(fault.until)}
    return fault._asdict() | times | {"names": names}


def _format_timestamp(unix_time: float | None) -> str | None:
    return None if unix_time is None else format_timestamp(unix_time)


def _parse_aggregates(
    normalizer: Normalizer, body: Buffer, limits: Limits
) -> tuple[str, list[tuple[str, Timeline]]]:
    aggregates = parse_json(Aggregates, body, limits)
    parts = [
        AggregatePart(part.member, part.of == "unseen_groups", part.content)
        for part in aggregates.parts
    ]
    return aggregates.id, parse_timelines(normalizer, aggregates.digest, aggregates.clock, parts)


def _render_history(
    normalizer: Normalizer,
    inputs: WindowInputs,
    common_fields: dict[str, object],
    query: HistoryQuery,
) -> bytes:
    return write_json(
        common_fields | compute_history(normalizer, inputs, query.step, query.feature)
    )
