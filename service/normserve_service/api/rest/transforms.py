"""The routes `apply` and `revert`."""

import json
from collections.abc import Mapping
from typing import Any

from normserve.data.adapters.column_matching import make_unused_column_finder
from normserve.data.transform_options import TRANSFORM_OPTIONS, Direction, TransformOptions
from normserve.fitting.batches import configure_codec, get_read_markers
from normserve.io.codecs import detect_codec
from normserve.io.codecs.base import Codec
from normserve.io.codecs.records import RecordBody
from normserve.io.codecs.table_codecs import (
    TRANSFORMED_KEY,
    BoundedSink,
    TableCodec,
    write_record_table,
    write_results,
)
from normserve.io.files.sources import READ_OPTIONS
from normserve.limits import DEFAULT_LIMITS
from normserve.refs import Ref
from normserve.spec.options import parse_options
from normserve.utils.files import Buffer
from normserve_service.api.http import media
from normserve_service.api.http.queries import parse_query, parse_query_options
from normserve_service.api.http.transforms import TransformReply, TransformRequest, TransformRoute
from normserve_service.serving.transform import (
    IdentityEncoding,
    TensorResult,
    add_stored_markers,
    serve_batch,
)


def parse_transform_route(
    template: str, ref: str, direction: Direction, query: bytes
) -> TransformRoute:
    """Parse the ref and the query of an apply or a revert."""
    query_values = parse_query_options(parse_query(query), DEFAULT_LIMITS)
    parsed = parse_options(direction, TRANSFORM_OPTIONS | READ_OPTIONS, query_values)
    read_options = {name: parsed.pop(name) for name in READ_OPTIONS if name in parsed}
    options = TransformOptions(direction, na=get_read_markers(read_options), **parsed)
    return TransformRoute(template, _handle_request, Ref.parse(ref), options, read_options)


def _handle_request(request: TransformRequest) -> TransformReply:
    route, headers, body, resolved, limits, sampler = request
    request_media = media.parse_content_type(headers.get(b"content-type", b""))
    if request_media is None:
        request_media = media.get_default_media(detect_codec(body))
    response_media = media.negotiate_media(request_media, headers.get(b"accept", b""))
    read_options: Mapping[str, Any] = route.read_options or {}
    if isinstance(request_media.codec, TableCodec):
        read_options = add_stored_markers(read_options, resolved.normalizer, route.options)
    source = (
        configure_codec(request_media.codec, read_options) if read_options else request_media.codec
    )
    cost = source.estimate_decoding_cost(body)
    limits.announce_work(cost, holds_gil=cost > len(body))
    if isinstance(source, TableCodec):
        chunks, computed = _handle_table(request, source, response_media.codec)
    else:
        find_unused = make_unused_column_finder(resolved.normalizer, route.options)
        batch, dialect = source.read_body(body, limits, find_unused)
        target = dialect if response_media.codec is request_media.codec else response_media.codec
        result, computed = serve_batch(resolved, batch, route.options, target, limits, sampler)
        if isinstance(result, RecordBody) and isinstance(target, TableCodec):
            sink = BoundedSink(limits)
            write_record_table(result, target, sink, limits)
            chunks = [sink.getvalue()]
        else:
            chunks = target.write_body(result)
    return TransformReply([(b"content-type", response_media.media_type)], chunks, computed)


def _handle_table(
    request: TransformRequest, source: TableCodec, target: Codec
) -> tuple[list[Buffer], list[TensorResult]]:
    """Encode the full table, or only its transformed columns if `target` is a tensor codec."""
    route, _, body, resolved, limits, sampler = request
    tables, dialect = source.read_tables(body, limits)
    # A table is written in batches, so its codec's estimate for one tensor would be too high.
    encoding = IdentityEncoding() if isinstance(target, TableCodec) else target
    results, computed = serve_batch(
        resolved, iter(tables), route.options, encoding, limits, sampler
    )
    sink = BoundedSink(limits)
    if isinstance(target, TableCodec):
        metadata = {TRANSFORMED_KEY: json.dumps(results[0].transformed)}
        writer = dialect if target.name == source.name else target
        writer.write_tables(results, sink, metadata)
    else:
        write_results(results, target, sink, limits)
    return [sink.getvalue()], computed
