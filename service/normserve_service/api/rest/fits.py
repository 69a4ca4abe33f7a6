"""The routes of multipart fits, whose parts may come from many writers through any worker."""

import uuid
from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

import normserve
from normserve.errors import Conflict
from normserve.fitting.fitter import Fitter
from normserve.io.codecs.json_text import write_json
from normserve.limits import TRUSTED_LIMITS, Limits
from normserve.refs import check_name
from normserve.serializer.native import dumps_summary, loads_summary
from normserve.spec.options import parse_options
from normserve.stats.summary import Summary
from normserve.utils.files import Buffer
from normserve.utils.messages import join_truncated, prefix_errors
from normserve_service.api.http.dependencies import Caller, CurrentCaller, CurrentService
from normserve_service.api.http.queries import parse_labels, parse_query, pop_body_options
from normserve_service.api.rest.descriptions import VersionDescriber, prepare_version
from normserve_service.api.rest.fit_bodies import FitBodyOptions, summarize_body
from normserve_service.api.rest.idempotency import CurrentWrite
from normserve_service.api.rest.schemas import (
    MAX_PARTS,
    Commit,
    Description,
    FitProgress,
    NewFit,
    parse_json,
)
from normserve_service.runtime.processes import WorkerCallback
from normserve_service.service import Service
from normserve_service.store.open_fits import OpenFit
from normserve_service.store.records import NewVersion, WriteReply
from normserve_service.store.writes import WriteTransaction

router = APIRouter(prefix="/v1/fits", tags=["fits"])

FitId = Annotated[str, Path(pattern="^[0-9A-Za-z-]{1,64}$")]
PartNumber = Annotated[int, Path(ge=1, le=MAX_PARTS)]


@router.post("", status_code=HTTPStatus.CREATED, response_model=FitProgress)
async def open_fit(service: CurrentService, write: CurrentWrite, caller: CurrentCaller) -> Response:
    """Open a fit. It expires once nothing has been sent to it for a day."""
    body = await write.read_body()
    name, spec_json, labels = await caller.run_in_process(
        service.queues.write_queue, _parse_new_fit, body, service.limits
    )
    caller.identity.check_access(name)

    def apply_change(store: WriteTransaction) -> WriteReply:
        fit_id = uuid.uuid4().hex
        store.fits.open(fit_id, name, spec_json, labels, service.fit_idle_timeout)
        return WriteReply(HTTPStatus.CREATED, _render_progress(store.fits.get(fit_id)))

    return await write.commit(apply_change, affects_serving=False)


@router.put("/{id}/parts/{part}", response_model=FitProgress)
async def put_part(
    id: FitId, part: PartNumber, request: Request, service: CurrentService, write: CurrentWrite
) -> Response:
    """Send data as for a fit, or a summary of it. Sending a part again replaces it."""
    query = parse_query(request.scope["query_string"])
    option_values = pop_body_options(query, service.limits)
    parse_options("A part", {}, query)
    fit = await _get_visible_fit(id, service, write.caller)
    with prefix_errors(f"In part {part}"):
        body = FitBodyOptions(fit.parse_spec, *option_values)
        content = await summarize_body(request, service, write, body, dumps_summary)

    def apply_change(store: WriteTransaction) -> WriteReply:
        # Reject an unmergeable part now, so that its writer gets the error.
        others = [number for number in store.fits.get_uncommitted(id).parts if number != part]
        if others:
            other = others[0]
            with prefix_errors(f"Part {part} cannot be merged with part {other}"):
                service.processes.run_blocking(
                    _check_merge, store.fits.get_part(id, other), content
                )
        store.fits.put_part(id, part, content, service.fit_idle_timeout)
        return WriteReply(HTTPStatus.OK, _render_progress(store.fits.get(id)))

    return await write.commit(apply_change, affects_serving=False)


@router.post("/{id}/commit", status_code=HTTPStatus.CREATED, response_model=Description)
async def commit_fit(
    id: FitId, service: CurrentService, write: CurrentWrite, caller: CurrentCaller
) -> Response:
    """Merge parts 1 to `parts` into a new version. Repeating it gives the same version."""
    part_count = (await write.read_json(Commit)).parts
    fit = await _get_visible_fit(id, service, caller)
    _check_parts(fit, part_count)
    # Merging is slow, so it runs before the store is locked.
    prepared = None
    if not fit.reply:
        load_part = WorkerCallback(
            lambda number: service.registry.read(lambda store: store.fits.get_part(id, number))
        )
        prepared = await caller.run_in_process(
            service.queues.write_queue, _merge_parts, fit, load_part, service.limits
        )

    def apply_change(store: WriteTransaction) -> WriteReply:
        current_fit = store.fits.get(id)
        _check_parts(current_fit, part_count)
        if current_fit.reply is not None:
            return current_fit.reply
        if not prepared or current_fit.parts != fit.parts:
            raise Conflict("A part was replaced while the fit was being committed. Commit again.")
        record = store.add_version(fit.name, prepared[0])
        reply = WriteReply(HTTPStatus.CREATED, prepared[1].describe(record))
        store.fits.commit(id, record.version, reply, service.fit_idle_timeout)
        return reply

    return await write.commit(apply_change)


@router.get("/{id}", response_model=FitProgress)
async def fit_progress(id: FitId, service: CurrentService, caller: CurrentCaller) -> Response:
    """The parts received so far."""
    body = await service.registry.read(
        lambda store: _render_progress(store.fits.get(id, caller.identity.can_access))
    )
    return Response(body, media_type="application/json")


@router.delete("/{id}", status_code=HTTPStatus.NO_CONTENT)
async def abandon_fit(id: FitId, write: CurrentWrite) -> Response:
    """Delete a fit and its parts. A version that it has committed is kept."""
    return await write.commit_removal(
        lambda store: store.fits.abandon(id, write.caller.identity.can_access),
        affects_serving=False,
    )


async def _get_visible_fit(fit_id: str, service: Service, caller: Caller) -> OpenFit:
    return await service.registry.read(
        lambda store: store.fits.get(fit_id, caller.identity.can_access)
    )


def _parse_new_fit(body: Buffer, limits: Limits) -> tuple[str, str, dict[str, str]]:
    """Validate the `NewFit` in `body`, and return its name, its spec as JSON and its labels."""
    new_fit = parse_json(NewFit, body, limits)
    check_name(new_fit.name)
    texts = (f"{check_name(key, 'label key')}:{value}" for key, value in new_fit.labels.items())
    labels = parse_labels(texts)
    Fitter(new_fit.spec)
    return new_fit.name, write_json(new_fit.spec).decode(), labels


def _render_progress(fit: OpenFit) -> bytes:
    """Serialize `fit` as a `FitProgress`, embedding the stored spec JSON without parsing it."""
    leading_fields = write_json({"id": fit.id, "name": fit.name})
    trailing_fields = {
        "parts": list(fit.parts),
        "expires_at": fit.expires_at,
        "version": fit.version,
    }
    return b"".join(
        [
            leading_fields[:-1],
            b',"spec":',
            fit.spec_json.encode(),
            b",",
            write_json(trailing_fields)[1:],
        ]
    )


def _load_stored_summary(content: bytes | None) -> Summary:
    return loads_summary(content or b"", limits=TRUSTED_LIMITS)


def _check_merge(first: bytes | None, second: bytes) -> None:
    _load_stored_summary(first).merge(_load_stored_summary(second))


def _check_parts(fit: OpenFit, part_count: int) -> None:
    missing = [number for number in range(1, part_count + 1) if number not in fit.parts]
    extra = [number for number in fit.parts if number > part_count]
    for numbers, problem in ((missing, "are missing"), (extra, "would be left out")):
        if numbers:
            raise Conflict(
                f"The commit is for {part_count} parts, but these {problem}: "
                f"{join_truncated(map(str, numbers), len(numbers), 1000)}."
            )


def _merge_parts(
    fit: OpenFit, load_part: Callable[[int], bytes | None], limits: Limits
) -> tuple[NewVersion, VersionDescriber] | None:
    """Merge the parts of `fit` into a version. Return None if a concurrent commit removed them."""
    fitter = Fitter(fit.parse_spec(), limits)
    for number in fit.parts:
        if (content := load_part(number)) is None:
            return None
        with prefix_errors(f"In part {number}"):
            fitter.merge(_load_stored_summary(content))
    return prepare_version(normserve.from_summary(fitter.summary), fit.labels)
