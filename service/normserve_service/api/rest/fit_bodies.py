"""Summarizes the body of a fit as it arrives, in a child process."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import chain
from time import monotonic
from typing import Any, NamedTuple

from fastapi import Request

from normserve.data.markers import add_markers
from normserve.data.tensor import Batch, Tensor
from normserve.errors import InvalidInput
from normserve.fitting.batches import (
    add_text_markers,
    assign_group,
    configure_codec,
    create_fit_reader,
    get_read_markers,
)
from normserve.fitting.fitter import Fitter
from normserve.io.codecs import detect_codec
from normserve.io.codecs.base import Codec, TensorStream
from normserve.limits import Limits, MemoryCategory
from normserve.serializer.native import SUMMARY_HEADER, loads_summary
from normserve.spec.options import Spec
from normserve.stats.summary import Summary
from normserve.utils.files import Buffer
from normserve.utils.messages import prefix_errors
from normserve_service.api.http import media
from normserve_service.api.http.bodies import check_declared_length, iter_body_chunks
from normserve_service.api.http.headers import Headers
from normserve_service.api.rest.idempotency import WriteRequest
from normserve_service.runtime.processes import WorkerCallback
from normserve_service.service import Service

# The approximate size of the chunks that are sent to the child process.
_IPC_CHUNK_BYTES = 2**20


class FitBodyOptions(NamedTuple):
    """The options for reading the body of a fit."""

    # Called in the child, as parsing a long spec holds the GIL.
    load_spec: Callable[[], Spec]
    read_options: Mapping[str, Any]
    # The member that a bare tensor is for.
    member: str | None
    # The group that all of the data is in.
    group: str | None = None


async def summarize_body[Result](
    request: Request,
    service: Service,
    write: WriteRequest,
    body_options: FitBodyOptions,
    finish: Callable[[Summary], Result],
) -> Result:
    """Summarize the body and return `finish(summary)`, both in a child process.

    The body is data in any encoding, or a summary that the caller has computed.
    """
    headers, limits = dict(request.scope["headers"]), service.limits
    request_media = media.parse_content_type(headers.get(b"content-type", b""))
    if request_media and not request_media.codec.supports_streaming:
        check_declared_length(headers, limits)
    chunks = iter_body_chunks(request.receive, headers, limits)
    body_read = asyncio.Event()

    async def read_chunk() -> bytearray:
        buffer = bytearray()
        async for chunk in chunks:
            slot.received_at = monotonic()
            write.update_fingerprint(chunk)
            buffer += chunk
            if len(buffer) >= _IPC_CHUNK_BYTES:
                return buffer
        slot.received_at = None
        body_read.set()
        return buffer

    # No work queue is used, since a slow upload would block it. The fit slots bound concurrency.
    async with service.admission.fits.acquire(write.caller.identity.key_index) as slot:
        work = service.processes.run(
            _summarize_chunks, WorkerCallback(read_chunk), headers, body_options, limits, finish
        )
        return await write.caller.cancel_on_disconnect(work, body_read)


def _summarize_chunks[Result](
    read_chunk: Callable[[], bytearray],
    headers: Headers,
    body_options: FitBodyOptions,
    limits: Limits,
    finish: Callable[[Summary], Result],
) -> Result:
    spec = add_markers(body_options.load_spec(), get_read_markers(body_options.read_options))
    fitter = Fitter(spec, limits)
    first_chunk = read_chunk()
    chunks = chain([first_chunk], iter(read_chunk, b""))
    if first_chunk.startswith(SUMMARY_HEADER):
        fitter.merge(loads_summary(_join_chunks(chunks, limits), limits=limits))
    else:
        request_media = media.parse_content_type(headers.get(b"content-type", b""))
        codec = request_media.codec if request_media else detect_codec(first_chunk)
        _check_line_breaks(codec, headers, first_chunk)
        reader = create_fit_reader(spec, {})
        reader = reader.members.get(body_options.member) or reader
        codec = configure_codec(
            codec, add_text_markers(body_options.read_options, reader.number_format.na)
        )
        stream = codec.create_stream(limits, reader.selected_columns, reader.by)
        batch_number = 0
        stream.set_record_markers(reader.number_format.na)
        # `enumerate` would keep a reference to a batch while the next one arrives.
        for batch in _decode_batches(chunks, stream):
            batch_number += 1  # noqa: SIM113
            batch = _assign_to_member(
                assign_group(batch, body_options.group, reader), body_options.member
            )
            with prefix_errors(f"In batch {batch_number}") if batch_number > 1 else nullcontext():
                fitter.add(batch)
            del batch
    return finish(fitter.summary)


def _join_chunks(chunks: Iterator[bytearray], limits: Limits) -> Buffer:
    buffer = bytearray()
    for chunk in chunks:
        limits.reserve(MemoryCategory.BODY, len(buffer) + len(chunk))
        buffer += chunk
    return buffer


def _decode_batches(chunks: Iterator[bytearray], stream: TensorStream) -> Iterator[Batch]:
    for chunk in chunks:
        yield from stream.feed(chunk)
    yield from stream.finish()


def _assign_to_member(batch: Batch, member: str | None) -> Batch:
    if member is None:
        return batch
    if not isinstance(batch, Tensor):
        raise InvalidInput("member in the query is for a bare tensor, but the body has several.")
    return {member: batch}


def _check_line_breaks(codec: Codec, headers: Headers, first_chunk: bytearray) -> None:
    """Reject a CSV whose line breaks `curl -d @file` has removed, which would parse as one row."""
    is_from_curl = headers.get(b"content-type") == b"application/x-www-form-urlencoded"
    if (
        is_from_curl
        and codec.name == "csv"
        and b"\n" not in first_chunk
        and b"\r" not in first_chunk
    ):
        raise InvalidInput(
            "The CSV has no line breaks, as curl -d takes them out of a file. Send it with "
            "--data-binary."
        )
