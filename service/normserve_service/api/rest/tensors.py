"""The route that re-encodes a tensor."""

from fastapi import APIRouter, Request, Response

from normserve.errors import InvalidInput
from normserve.io.codecs import CODECS, detect_codec, get_codec_by_name
from normserve.io.codecs.tensor_files import convert_tensor
from normserve.limits import Limits
from normserve.utils.files import Buffer
from normserve_service.api.http import media
from normserve_service.api.http.bodies import read_body
from normserve_service.api.http.dependencies import CurrentCaller, CurrentService
from normserve_service.api.http.queries import parse_query, parse_query_options

router = APIRouter(prefix="/v1/tensors", tags=["tensors"])


@router.post("/convert", response_class=Response)
async def convert(request: Request, service: CurrentService, caller: CurrentCaller) -> Response:
    """The same tensor in another encoding. Where that lacks its dtype, it is widened exactly."""
    limits, headers = service.limits, dict(request.scope["headers"])
    options = parse_query_options(parse_query(request.scope["query_string"]), limits)
    if "to" not in options:
        raise InvalidInput(f"to is required. Choose one of {', '.join(CODECS)}.")
    target = get_codec_by_name(options.pop("to"))
    content_type = headers.get(b"content-type", b"")
    media.parse_content_type(content_type)  # Reject an unknown type before reading the body.
    body = await read_body(request.receive, headers, limits)
    queue = service.queues.select_for_body(body)
    content = await caller.run_in_process(
        queue, _convert_body, body, content_type, target.name, limits, options
    )
    return Response(content, media_type=target.media_types[0])


def _convert_body(
    body: Buffer, content_type: bytes, target: str, limits: Limits, options: dict[str, object]
) -> Buffer:
    request_media = media.parse_content_type(content_type)
    source = request_media.codec if request_media else detect_codec(body)
    return convert_tensor(body, source, get_codec_by_name(target), limits, options)
