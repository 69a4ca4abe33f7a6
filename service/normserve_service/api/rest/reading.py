"""The routes that list, describe and fetch versions."""

import hashlib
import re
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response

from normserve.errors import Forbidden, InvalidInput
from normserve.formats import export_normalizer
from normserve.interop.registry import FORMATS
from normserve.io.codecs.json_text import write_json
from normserve.normalizer import Normalizer
from normserve.refs import NAME_PATTERN, Ref, check_name
from normserve.spec.options import Spec, to_json_value
from normserve.utils.messages import format_value
from normserve_service.api.http.dependencies import (
    CurrentCaller,
    CurrentService,
    NameText,
    RefText,
    build_json_response,
)
from normserve_service.api.http.queries import parse_labels, parse_query, parse_query_options
from normserve_service.api.rest.descriptions import describe_version, get_version_info
from normserve_service.api.rest.schemas import Description, Page, PageQuery
from normserve_service.serving.registry import load_stored_blob
from normserve_service.store.records import Version

router = APIRouter(prefix="/v1/normalizers", tags=["normalizers"])

_PREFER_DESCRIPTION = "With return=minimal, a spec comes without the groups and their parameters."


@router.get("", response_model=Page)
async def list_normalizers(
    query: Annotated[PageQuery, Query()], service: CurrentService, caller: CurrentCaller
) -> Response:
    """For each name in order, its newest version that has the given labels."""
    labels, after = parse_labels(query.label), _validate_cursor(query, NAME_PATTERN)
    records = await service.registry.read(
        lambda store: store.list_normalizers(
            after=after, limit=query.limit + 1, labels=labels, is_visible=caller.identity.can_access
        )
    )
    return await build_json_response(
        service, caller, _build_version_page, records, query.limit, "name"
    )


@router.get("/{name}/versions", response_model=Page)
async def versions(
    name: NameText,
    query: Annotated[PageQuery, Query()],
    service: CurrentService,
    caller: CurrentCaller,
) -> Response:
    """The versions of one name that have the given labels, oldest first."""
    check_name(name)
    labels, after = parse_labels(query.label), int(_validate_cursor(query, "[0-9]{1,18}") or 0)
    records = await service.registry.read(
        lambda store: store.list_versions(name, after=after, limit=query.limit + 1, labels=labels)
    )
    return await build_json_response(
        service, caller, _build_version_page, records, query.limit, "version"
    )


@router.get("/{ref}", response_model=Description)
async def describe(ref: RefText, service: CurrentService, caller: CurrentCaller) -> Response:
    """One version: its spec, the statistics of its fit, and its warnings."""
    record, normalizer = await service.registry.describe(Ref.parse(ref))
    body = await caller.run_in_process(
        service.queues.describe_queue, describe_version, normalizer, record
    )
    headers = {"Normalizer-Version": str(record.version)}
    return Response(body, headers=headers, media_type="application/json")


@router.get("/{ref}/blob", response_class=Response)
async def blob(
    ref: RefText,
    request: Request,
    service: CurrentService,
    caller: CurrentCaller,
    if_none_match: Annotated[str, Header(alias="If-None-Match")] = "",
    prefer: Annotated[str, Header(alias="Prefer", description=_PREFER_DESCRIPTION)] = "",
) -> Response:
    """One version as a file, which `normserve.load` reads."""
    parsed = Ref.parse(ref)
    options = parse_query_options(parse_query(request.scope["query_string"]), service.limits)
    name = options.pop("format", "native")
    if name == "native":  # Quantile summaries hold raw training values.
        include_summary = options.setdefault("summary", False)
        if include_summary is not False and not caller.identity.can_write:
            raise Forbidden("A summary can hold raw training values, so it needs a write key.")
    resolved = await service.registry.resolve(parsed)
    source: Normalizer | bytes = resolved.normalizer
    if name == "native" and options["summary"] is not False and resolved.normalizer.group_count:
        # A worker does not keep each group's moments.
        source = await service.registry.read(
            lambda store: store.read_blob(Ref(*resolved.version_key[:2]))
        )
    is_brief = name == "spec" and not options and "return=minimal" in prefer
    content, checksum = await caller.run_in_process(
        service.queues.describe_queue, _export_with_checksum, source, name, options, is_brief
    )
    file_format = FORMATS[name]
    # The ETag includes the version, so it changes when an alias moves between equal versions.
    etag = f'"{resolved.version}-{checksum}"'
    headers = {
        "ETag": etag,
        "Cache-Control": "no-cache",
        "Normalizer-Version": str(resolved.version),
    }
    if resolved.stale:
        headers["Normalizer-Stale"] = "true"
    if {etag, "*"} & {tag.strip().removeprefix("W/") for tag in if_none_match.split(",")}:
        return Response(status_code=HTTPStatus.NOT_MODIFIED, headers=headers)
    filename = f"{parsed.name}-{resolved.version}{file_format.suffix}"
    headers["Content-Disposition"] = f'attachment; filename="{filename}"'
    return Response(content, headers=headers, media_type=file_format.media_type)


def _export_with_checksum(
    source: Normalizer | bytes, name: str, options: dict[str, object], is_brief: bool
) -> tuple[bytes, str]:
    normalizer = load_stored_blob(source) if isinstance(source, bytes) else source
    if is_brief:
        content = write_json(to_json_value(_build_minimal_spec(normalizer)))
    else:
        content = export_normalizer(normalizer, name, options)
    return content, hashlib.sha256(content).hexdigest()


def _build_minimal_spec(normalizer: Normalizer) -> Spec:
    """Return the spec for a client's input schema, with `empty_columns` that older specs lack."""
    if members := normalizer.named_members:
        specs = [{"name": name} | _build_minimal_spec(member) for name, member in members.items()]
        return {"kind": normalizer.kind, "members": specs}
    spec = normalizer.get_brief_settings()
    if empty_columns := normalizer.columns_without_statistics:
        spec["empty_columns"] = empty_columns
    return spec


def _validate_cursor(query: PageQuery, pattern: str) -> str:
    if (cursor := query.cursor) and not re.fullmatch(pattern, cursor):
        raise InvalidInput(
            f"cursor must be the `next` value of a page, but got {format_value(cursor)}."
        )
    return cursor


def _build_version_page(records: list[Version], limit: int, cursor_field: str) -> dict[str, object]:
    """Return a page of versions. `records` has `limit + 1` items if there is a next page."""
    cursor = str(getattr(records[limit - 1], cursor_field)) if len(records) > limit else None
    return {"items": [get_version_info(record) for record in records[:limit]], "next": cursor}
