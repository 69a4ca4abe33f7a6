"""The routes that add and delete versions."""

from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

import normserve
from normserve.errors import InvalidInput, InvalidName, InvalidSpec
from normserve.formats import import_normalizer
from normserve.io.codecs.json_text import write_json
from normserve.kinds.registry import find_kind, split_spec
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.refs import Ref, check_name
from normserve.spec.options import Spec, flag, parse_option_text, parse_value
from normserve.stats.summary import Summary
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value, prefix_errors
from normserve_service.api.http import queries
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService, NameText, RefText
from normserve_service.api.rest.descriptions import VersionDescriber, prepare_version
from normserve_service.api.rest.fit_bodies import FitBodyOptions, summarize_body
from normserve_service.api.rest.idempotency import CurrentWrite
from normserve_service.api.rest.schemas import Description, Prune, Pruned, StrictModel
from normserve_service.serving.pruning import plan_pruning
from normserve_service.serving.registry import load_stored_blob
from normserve_service.store.records import NewVersion, Version, WriteReply
from normserve_service.store.writes import WriteTransaction

router = APIRouter(prefix="/v1/normalizers", tags=["normalizers"])


class DeleteQuery(StrictModel):
    all: bool = Field(False, description="Needed to delete every version of a bare name.")


@router.post("/{name}/fit", status_code=HTTPStatus.CREATED, response_model=Description)
async def fit(
    name: NameText, request: Request, service: CurrentService, write: CurrentWrite
) -> Response:
    """Fit on the body, and store the result as a new version.

    msgpack tensors back to back, CSV and Arrow are consumed as they arrive, and may be of any
    length. The body may also be a summary from `normserve.dumps_summary`.
    """
    check_name(name)
    query, limits = queries.parse_query(request.scope["query_string"]), service.limits
    labels = queries.parse_labels(query.pop("label", ()))
    option_values = queries.pop_body_options(query, limits)
    extend = parse_value(
        "extend", flag, parse_option_text(",".join(query.pop("extend", ["false"])))
    )
    spec = queries.parse_spec(query, limits)
    if not extend:
        body = FitBodyOptions(spec.copy, *option_values)
        finish = partial(_prepare_from_summary, labels)
        prepared = await summarize_body(request, service, write, body, finish)
        return await write.commit(lambda store: _add_version(store, name, *prepared))

    _, latest = await service.registry.describe(Ref(name))
    async with service.queues.write_queue:
        spec = await service.processes.run(_build_extension_spec, name, latest, spec)
    summary = await summarize_body(
        request, service, write, FitBodyOptions(spec.copy, *option_values), _return_summary
    )

    def apply_change(store: WriteTransaction) -> WriteReply:
        # Read inside the transaction, so that a concurrent extend is not lost.
        blob = store.read_blob(Ref(name))
        prepared = service.processes.run_blocking(
            _prepare_extended_version, name, blob, spec, summary, labels, limits
        )
        return _add_version(store, name, *prepared)

    return await write.commit(apply_change)


def _add_version(
    store: WriteTransaction, name: str, new_version: NewVersion, describer: VersionDescriber
) -> WriteReply:
    return WriteReply(HTTPStatus.CREATED, describer.describe(store.add_version(name, new_version)))


def _prepare_from_summary(
    labels: dict[str, str], summary: Summary
) -> tuple[NewVersion, VersionDescriber]:
    return prepare_version(normserve.from_summary(summary), labels)


def _return_summary(summary: Summary) -> Summary:
    return summary


def _build_extension_spec(name: str, latest: Normalizer, spec: Spec) -> Spec:
    return _get_extendable_summary(name, latest, spec).fit_spec | spec


def _prepare_extended_version(
    name: str,
    blob: bytes,
    spec: Spec,
    added_summary: Summary,
    labels: dict[str, str],
    limits: Limits,
) -> tuple[NewVersion, VersionDescriber]:
    summary = _get_extendable_summary(name, load_stored_blob(blob), spec)
    return _prepare_from_summary(labels, summary.with_limits(limits).merge(added_summary))


def _get_extendable_summary(name: str, latest: Normalizer, spec: Spec) -> Summary:
    """Return the summary of `latest`. Raise if it has none, or if `spec` has different options."""
    summary = latest.summary
    with prefix_errors(f"{name!r} cannot be extended"):
        if summary is None:
            raise InvalidInput(
                "It has no summary: it was given or imported, or its kind learns nothing from data."
            )
        if find_kind(spec.get("kind", summary.kind)) is not find_kind(summary.kind):
            raise InvalidSpec(f"It is a {summary.kind}, but kind is {format_value(spec['kind'])}.")
        kind, options = split_spec(summary.fit_spec | spec)
        summary.check_options(kind.kind, kind.get_summary_options(kind.parse_fit_options(options)))
    return summary


@router.put(
    "/{name}",
    status_code=HTTPStatus.CREATED,
    response_model=Description,
    responses={200: {"model": Description, "description": "The latest version already is this."}},
)
async def register(
    name: NameText,
    request: Request,
    service: CurrentService,
    write: CurrentWrite,
    caller: CurrentCaller,
) -> Response:
    """Store a spec or a normalizer file as a new version, unless the latest version is the same.

    It is not the same if it lacks one of the labels.
    """
    check_name(name)
    query = queries.parse_query(request.scope["query_string"])
    labels = queries.parse_labels(query.pop("label", ()))
    options = queries.parse_query_options(query, service.limits)
    body = await write.read_body()
    new_version, describer = await caller.run_in_process(
        service.queues.write_queue, _prepare_imported_version, body, service.limits, options, labels
    )

    def describe_if_same(store: WriteTransaction, latest: Version) -> VersionDescriber | None:
        if latest.digest != new_version.digest:
            return None
        if latest.checksum == new_version.checksum:
            return describer
        return service.processes.run_blocking(
            _describe_if_redundant, store.read_blob(Ref(name)), new_version.blob
        )

    def apply_change(store: WriteTransaction) -> WriteReply:
        latest = store.get_latest_version(name) and store.get_version(Ref(name))
        if latest and (stored := describe_if_same(store, latest)):
            if labels.items() <= latest.labels.items():
                return WriteReply(HTTPStatus.OK, stored.describe(latest))
            # Labels are immutable, so add a version. Reuse the stored blob, which may have a
            # summary that `new_version` lacks.
            return _add_version(
                store, name, replace(new_version, blob=store.read_blob(Ref(name))), stored
            )
        return _add_version(store, name, new_version, describer)

    return await write.commit(apply_change)


def _prepare_imported_version(
    body: Buffer, limits: Limits, options: dict[str, Any], labels: dict[str, str]
) -> tuple[NewVersion, VersionDescriber]:
    format = options.pop("format", None)
    return prepare_version(import_normalizer(body, format, limits, options), labels)


def _describe_if_redundant(stored_blob: bytes, new_blob: bytes) -> VersionDescriber | None:
    """Describe `stored_blob`, or return None if `new_blob` adds a summary or an original file."""
    stored, new = load_stored_blob(stored_blob), load_stored_blob(new_blob)
    adds_file = new.origin and new.origin.content and new.origin != stored.origin
    adds_summary = new.summary and new_blob != normserve.dumps(stored, summary=False)
    return None if adds_file or adds_summary else VersionDescriber(stored)


@router.delete("/{ref}", status_code=HTTPStatus.NO_CONTENT)
async def delete(
    ref: RefText, query: Annotated[DeleteQuery, Query()], write: CurrentWrite
) -> Response:
    """Delete one version, as in `name@3`, or with `all=true` a whole name.

    It fails if an alias points at a version to delete. Version numbers are never used again.
    """
    name, version, _ = Ref.parse(ref)
    if version is None and ref != name:
        raise InvalidName(f"A version is deleted by its number, as in {name}@3, but got {ref!r}.")
    if query.all != (version is None):
        raise InvalidInput(
            f"Delete one version as {name}@3, or all of them as {name} with all=true."
        )
    return await write.commit_removal(lambda store: store.delete(name, version))


@router.post("/{name}/prune", response_model=Pruned)
async def prune(
    name: NameText, service: CurrentService, write: CurrentWrite, _: Annotated[StrictModel, Query()]
) -> Response:
    """Delete a name's old versions, all or none. One that an alias points at always stays."""
    check_name(name)
    prune_request = await write.read_json(Prune)
    plan = partial(
        plan_pruning, name=name, keep=prune_request.keep, keep_rollback=prune_request.keep_rollback
    )
    if prune_request.dry_run:
        planned = await service.registry.read(plan)
        return Response(write_json(planned._asdict()), media_type="application/json")

    def apply_change(store: WriteTransaction) -> WriteReply:
        planned = plan(store)
        store.delete_older_versions(name, planned.kept)
        return WriteReply(HTTPStatus.OK, write_json(planned._asdict()))

    return await write.commit(apply_change)
