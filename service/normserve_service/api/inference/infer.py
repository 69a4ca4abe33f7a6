"""The route `infer`."""

import zlib
from collections.abc import Container
from dataclasses import replace
from typing import Any

from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import APPLY
from normserve.errors import InvalidInput, InvalidName, UnknownMember
from normserve.io.codecs import JSON
from normserve.normalizer import Normalizer
from normserve.refs import Ref
from normserve.utils.messages import format_value
from normserve_service.api.http.bodies import WINDOW_BITS
from normserve_service.api.http.headers import JSON_LENGTH
from normserve_service.api.http.media import negotiate_compression
from normserve_service.api.http.transforms import TransformReply, TransformRequest, TransformRoute
from normserve_service.api.inference import codec
from normserve_service.api.inference.codec import InferReply, InferRequest
from normserve_service.api.inference.group_inputs import attach_groups
from normserve_service.serving.transform import count_unseen_rows, serve_batch

DEFAULT_INPUT_NAME = "input"


def parse_model_ref(model: str, version: str | None) -> Ref:
    """Parse the name `model`, and the optional `version` from the path."""
    if version is None:
        return Ref.parse(model)
    name, _, selector = model.partition("@")
    if selector not in ("", version):
        raise InvalidName(
            f"The model {format_value(model)} names its version, so the path cannot too."
        )
    return Ref.parse(f"{name}@{version}")


def get_normalizers_by_input(normalizer: Normalizer) -> dict[str, Normalizer]:
    """Return the normalizer of each input name. The outputs have the same names."""
    members = normalizer.named_members
    return {DEFAULT_INPUT_NAME: normalizer} if members is None else dict(members)


def parse_infer_route(
    template: str, model: str, version: str | None, query: bytes
) -> TransformRoute:
    """Parse the URL of an infer request. Its options are in the body."""
    if query:
        raise InvalidInput("infer takes no query. Its options are the request's parameters.")
    return TransformRoute(
        template, _handle_infer, parse_model_ref(model, version), APPLY, model=model
    )


def _handle_infer(request: TransformRequest) -> TransformReply:
    route, headers, _, resolved, limits, sampler = request
    infer_request, tensors = _decode_request(request)
    parameters = codec.parse_parameters(infer_request.parameters, codec.REQUEST_PARAMETERS)
    all_binary = parameters.pop("binary_data_output", False)
    is_single_input = resolved.normalizer.named_members is None
    tensors = _attach_contexts(tensors, resolved.normalizer.named_members)
    tensors = attach_groups(tensors, resolved.normalizer)
    outputs = codec.choose_outputs(infer_request, list(tensors), is_single_input)
    batch: Batch
    if is_single_input:
        batch = tensors.popitem()[1]
    else:
        for name in tensors:
            resolved.normalizer.member(name)  # Raises for an unknown member.
        batch = {output.name: tensors[output.name] for output in outputs}

    encoding = negotiate_compression(headers.get(b"accept-encoding", b""))
    binary = {output.name: codec.is_binary_output(output, all_binary) for output in outputs}
    reply = InferReply(
        _build_reply_metadata(request, infer_request.id), binary, encoding is not None
    )
    options = route.options._replace(**parameters) if parameters else route.options
    result, computed = serve_batch(resolved, batch, options, reply, limits, sampler)
    if (unseen_count := count_unseen_rows(computed)) is not None:
        reply.metadata["parameters"]["unseen"] = unseen_count
    chunks = reply.encode(result)

    reply_headers = [
        (b"content-type", b"application/octet-stream" if chunks[1:] else b"application/json")
    ]
    if chunks[1:]:
        reply_headers.append((JSON_LENGTH, b"%d" % len(chunks[0])))
    if encoding is not None:
        reply_headers.append((b"content-encoding", encoding))
        compressor = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=WINDOW_BITS[encoding])
        chunks = [*map(compressor.compress, chunks), compressor.flush()]
    return TransformReply(reply_headers, chunks, computed)


def _attach_contexts(
    tensors: dict[str, Tensor], members: Container[str] | None
) -> dict[str, Tensor]:
    """Attach the input `context`, or a multi's `MEMBER_context`, to the matching tensor."""
    for name in list(tensors):
        context_name = "context" if members is None else f"{name}_context"
        if (
            name != context_name
            and name in tensors
            and context_name in tensors
            and context_name not in (members or ())
        ):
            tensors[name] = replace(tensors[name], context=tensors.pop(context_name))
    return tensors


def _decode_request(request: TransformRequest) -> tuple[InferRequest, dict[str, Tensor]]:
    body, limits = request.body, request.limits
    json_length = codec.parse_json_length(request.headers.get(JSON_LENGTH), body)
    parsing_cost = JSON.relative_cost * (len(body) if json_length is None else json_length)
    limits.announce_work(parsing_cost, holds_gil=True)
    limits.announce_work(len(body) + parsing_cost)
    if json_length != 0:
        return codec.read_request(body, json_length, limits)
    members = get_normalizers_by_input(request.resolved.normalizer)
    if len(members) != 1:
        raise UnknownMember("A body without a JSON header needs a model with one input.")
    return codec.read_raw_request(body, *members.popitem())


def _build_reply_metadata(request: TransformRequest, request_id: str | None) -> dict[str, Any]:
    """Return the reply's JSON fields, except `outputs`."""
    version = str(request.resolved.version)
    # KServe's client drops model_version, and keeps the parameters.
    parameters = (
        {"version": version, "stale": True} if request.resolved.stale else {"version": version}
    )
    metadata = {
        "model_name": request.route.model,
        "model_version": version,
        "parameters": parameters,
    }
    return metadata if request_id is None else {"id": request_id} | metadata
