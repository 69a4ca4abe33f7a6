"""The protocol's routes other than infer: health, metadata and the list of models."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

import normserve
from normserve.data.dtypes import FLOAT32
from normserve.normalizer import Normalizer
from normserve.refs import MAX_VERSION, Ref
from normserve_service.api.http.bodies import discard_body
from normserve_service.api.http.dependencies import (
    CurrentCaller,
    CurrentService,
    RefText,
    build_json_response,
)
from normserve_service.api.inference.codec import DATATYPE_NAMES
from normserve_service.api.inference.group_inputs import GROUPS_INPUT
from normserve_service.api.inference.infer import get_normalizers_by_input, parse_model_ref
from normserve_service.service import Service
from normserve_service.serving.cache import ResolvedRef
from normserve_service.store.records import Version

router = APIRouter(prefix="/v2", tags=["open inference protocol"])

_PLATFORM = "normserve"


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ServerHealth(BaseModel):
    """The specification and its clients disagree on the key, so both are returned."""

    live: bool
    ready: bool


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ModelReady(BaseModel):
    name: str
    ready: bool


class IndexEntry(BaseModel):
    name: str
    version: str
    state: str


@router.get("/", include_in_schema=False)
@router.get("")
async def server_metadata() -> ServerMetadata:
    """The server's name, version and extensions."""
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return ServerMetadata(name=_PLATFORM, version=normserve.__version__, extensions=extensions)


@router.get("/health/live")
async def server_live() -> ServerHealth:
    """As `/healthz`."""
    return ServerHealth(live=True, ready=True)


@router.get("/health/ready")
async def server_ready(service: CurrentService) -> ServerHealth:
    """As `/readyz`."""
    service.check_ready()
    return ServerHealth(live=True, ready=True)


@router.post("/repository/index", response_model=list[IndexEntry])
async def repository_index(
    request: Request, service: CurrentService, caller: CurrentCaller
) -> Response:
    """Every name, with its latest version."""
    await discard_body(request.scope, request.receive)
    records = await service.registry.read(
        lambda store: store.list_normalizers(
            after="", limit=MAX_VERSION, labels={}, is_visible=caller.identity.can_access
        )
    )
    return await build_json_response(service, caller, _build_index, records)


def _build_index(records: list[Version]) -> list[IndexEntry]:
    return [
        IndexEntry(name=record.name, version=str(record.version), state="READY")
        for record in records
    ]


@router.get("/models/{ref}/versions/{version}", include_in_schema=False)
@router.get("/models/{ref}", response_model=ModelMetadata)
async def model_metadata(
    ref: RefText, request: Request, service: CurrentService, caller: CurrentCaller
) -> Response:
    """The usual tensors of apply. Any numeric datatype is taken, and further batch axes."""
    parsed, resolved = await _resolve_model(ref, request, service)
    versions = [str(resolved.version)]
    if parsed == Ref(parsed.name) and not resolved.stale:
        records = await service.registry.read(
            lambda store: store.list_versions(parsed.name, after=0, limit=MAX_VERSION, labels={})
        )
        versions = [str(record.version) for record in records]
    return await build_json_response(
        service, caller, _build_model_metadata, resolved.normalizer, ref, versions
    )


def _build_model_metadata(normalizer: Normalizer, ref: str, versions: list[str]) -> ModelMetadata:
    inputs, outputs = _describe_tensors(normalizer)
    return ModelMetadata(
        name=ref, versions=versions, platform=_PLATFORM, inputs=inputs, outputs=outputs
    )


@router.get("/models/{ref}/versions/{version}/ready", include_in_schema=False)
@router.get("/models/{ref}/ready")
async def model_ready(ref: RefText, request: Request, service: CurrentService) -> ModelReady:
    """Load the model if necessary. An unknown model is a 404."""
    await _resolve_model(ref, request, service)
    return ModelReady(name=ref, ready=True)


@router.get("/models/{ref}/versions/{version}/config", include_in_schema=False)
@router.get("/models/{ref}/config", response_model=dict[str, Any])
async def model_config(
    ref: RefText, request: Request, service: CurrentService, caller: CurrentCaller
) -> Response:
    """The metadata in the form of Triton's model configuration."""
    _, resolved = await _resolve_model(ref, request, service)
    return await build_json_response(
        service, caller, _build_model_config, resolved.normalizer, ref, resolved.version
    )


def _build_model_config(normalizer: Normalizer, ref: str, version: int) -> dict[str, object]:
    inputs, outputs = (
        [
            {"name": tensor.name, "data_type": _format_config_type(tensor), "dims": tensor.shape}
            for tensor in tensors
        ]
        for tensors in _describe_tensors(normalizer)
    )
    parameters = {"kind": normalizer.kind, "version": str(version)}
    return {
        "name": ref,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        # In Triton's terms: the dims include the batch axis.
        "max_batch_size": 0,
        "input": inputs,
        "output": outputs,
        "parameters": {key: {"string_value": value} for key, value in parameters.items()},
    }


def _format_config_type(tensor: TensorMetadata) -> str:
    return "TYPE_STRING" if tensor.datatype == "BYTES" else f"TYPE_{tensor.datatype}"


async def _resolve_model(model: str, request: Request, service: Service) -> tuple[Ref, ResolvedRef]:
    ref = parse_model_ref(model, request.path_params.get("version"))
    return ref, await service.registry.resolve(ref)


def _describe_tensors(normalizer: Normalizer) -> tuple[list[TensorMetadata], list[TensorMetadata]]:
    inputs, outputs = [], []
    for name, member in get_normalizers_by_input(normalizer).items():
        input_shape, output_shape = (
            [axis if isinstance(axis, int) else -1 for axis in shape]
            for shape in member.get_shapes()
        )
        output_datatype = DATATYPE_NAMES[member.get_result_dtype("apply", FLOAT32)]
        inputs.append(TensorMetadata(name=name, datatype="FP32", shape=input_shape))
        outputs.append(TensorMetadata(name=name, datatype=output_datatype, shape=output_shape))
        if member.groups is not None:
            groups_name = GROUPS_INPUT if member is normalizer else f"{name}_{GROUPS_INPUT}"
            shape = [-1, member.groups.column_count] if member.groups.column_count > 1 else [-1]
            datatype = "INT64" if member.groups.is_integer else "BYTES"
            inputs.append(TensorMetadata(name=groups_name, datatype=datatype, shape=shape))
    return inputs, outputs
