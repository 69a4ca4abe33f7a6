"""Prepares the request with which the upload form fits or imports a file.

The browser then sends the file directly to a route below /v1, so it may have any size.
"""

import re
import zlib
from contextlib import suppress
from itertools import count
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request

from normserve.errors import DecodeError, NormserveError
from normserve.formats import detect_format, import_normalizer
from normserve.interop.base import FileContent
from normserve.io.codecs import CODECS, JSON, detect_codec
from normserve.io.codecs.json_text import read_json
from normserve.limits import Limits
from normserve.refs import Ref, check_name
from normserve.utils.files import Buffer
from normserve_service.api.http.bodies import read_body
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.api.http.root_path import add_root_path
from normserve_service.store.reads import ReadTransaction
from normserve_service.ui.forms import parse_option_text
from normserve_service.ui.rendering import render_text

router = APIRouter(prefix="/ui", include_in_schema=False)

# The length of the file prefix that the browser sends for format detection.
PREFIX_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
# Matches the start of a JSON data object, for a file whose prefix is too short to parse.
_DATA_MAP_PREFIX = re.compile(rb'\s*\{\s*"(?:data|dtype|shape|instances|signature_name|tensors)"')


@router.post("/recognize")
async def detect_file_type(
    request: Request, service: CurrentService, caller: CurrentCaller
) -> dict[str, bool]:
    """Detect from a file's prefix whether it is training data, and whether it is gzipped."""
    headers = dict(request.scope["headers"])
    prefix_limits = Limits(max_body_bytes=PREFIX_BYTES)
    prefix = await read_body(request.receive, headers, prefix_limits)
    return await caller.run_in_process(
        service.queues.describe_queue, _classify_prefix, prefix, service.limits
    )


@router.get("/normalizers/{name}/add")
async def plan_upload_request(
    name: str, service: CurrentService, caller: CurrentCaller, kind: str = "", options: str = ""
) -> dict[str, Any]:
    """Return the upload's method and URL, and a confirmation dialog if `name` exists."""
    check_name(name)

    def read_name_conflict(store: ReadTransaction) -> dict[str, object] | None:
        if store.get_latest_version(name) is None:
            return None
        candidates = (f"{name[:120]}-{number}" for number in count(2))
        # Also stop at an inaccessible name, so as not to leak whether it exists.
        can_access = caller.identity.can_access
        free_name = next(
            candidate
            for candidate in candidates
            if not (can_access(candidate) and store.get_latest_version(candidate))
        )
        return {
            "latest": store.get_version(Ref(name)),
            "aliases": store.get_aliases(name),
            "free_name": free_name if can_access(free_name) else None,
        }

    query = await caller.run_in_process(
        service.queues.describe_queue, _build_upload_query, kind, options
    )
    conflict = await service.registry.read(read_name_conflict)
    is_fit = bool(kind) or "kind" in query or "spec" in query
    suffix = "/fit" if is_fit else ""
    path = add_root_path(f"/v1/normalizers/{name}{suffix}")
    return {
        "method": "POST" if is_fit else "PUT",
        "url": f"{path}?{urlencode(query, doseq=True)}",
        "question": conflict and render_text("name_taken.html", **conflict),
    }


def _build_upload_query(selected_kind: str, options: str) -> dict[str, list[str]]:
    """Parse `options`, and add `selected_kind` unless they already specify a kind."""
    query = parse_option_text(options)
    spec = read_json(query["spec"][0].encode(), Limits()) if "spec" in query else {}
    if selected_kind and not (isinstance(spec, dict) and "kind" in spec):
        query.setdefault("kind", [selected_kind])
    return query


def _classify_prefix(prefix: Buffer, limits: Limits) -> dict[str, bool]:
    is_gzip = prefix[:2] == _GZIP_MAGIC
    if is_gzip:
        try:
            prefix = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(prefix, PREFIX_BYTES)
        except zlib.error as error:
            raise DecodeError(f"The gzip file is damaged: {error}.") from error
    if not prefix:
        raise DecodeError("The file is empty.")
    return {"is_gzip": is_gzip, "is_data": _is_data(FileContent(prefix, limits))}


def _is_data(content: FileContent) -> bool:
    """Return whether `content` is training data rather than a normalizer file.

    An unknown format returns False, because the import route gives the better error.
    """
    try:
        codec = detect_codec(content.data)
    except DecodeError:
        return False
    if codec is CODECS["npy"]:  # Kaldi statistics differ from data only in their shape.
        with suppress(NormserveError):
            import_normalizer(content.data, "kaldi", content.limits, {"with_std": True})
            return False
        return True
    with suppress(NormserveError):
        detect_format(content)
        return False
    if codec is JSON and content.text_head.lstrip().startswith(b"{"):
        # A config file would parse as a single record, which is not plausible training data.
        with suppress(NormserveError):
            return not content.entries.keys().isdisjoint(("data", "instances", "tensors"))
        return bool(_DATA_MAP_PREFIX.match(content.text_head))
    return True
