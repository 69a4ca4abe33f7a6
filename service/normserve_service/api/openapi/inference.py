"""The parts of the Open Inference Protocol that FastAPI cannot generate for OpenAPI."""

import copy

from normserve_service.api.inference.codec import DATATYPES, REQUEST_PARAMETERS
from normserve_service.api.openapi import schemas
from normserve_service.api.openapi.schemas import COUNT, FLAG, TEXT, Schema, make_array, make_ref

_MODEL_PATH = "/v2/models/{ref}"


def _build_object_schema(required: list[str], **properties: Schema) -> Schema:
    return {"type": "object", "required": required, "properties": properties}


_COLUMNS = TEXT | {"description": "The columns' names, with commas between them."}
_DTYPES = [*schemas.OUTPUT_DTYPE["enum"], *(name for name in DATATYPES if name != "BOOL")]
_PARAMETERS = {name: schemas.get_parser_schema(parse) for name, parse in REQUEST_PARAMETERS.items()}
SCHEMAS: Schema = {
    "InferTensor": _build_object_schema(
        ["name", "shape", "datatype"],
        name=TEXT,
        shape=make_array(COUNT),
        datatype={"enum": [*DATATYPES, "BYTES"], "description": "BYTES is for groups."},
        data=make_array({}, description="Row-major, flat or nested. NaN is null."),
        parameters=_build_object_schema([], binary_data_size=COUNT, columns=_COLUMNS),
    ),
    "InferRequest": _build_object_schema(
        ["inputs"],
        id=TEXT,
        inputs=make_array(make_ref("InferTensor"), minItems=1),
        outputs=make_array(
            _build_object_schema(
                ["name"], name=TEXT, parameters=_build_object_schema([], binary_data=FLAG)
            )
        ),
        parameters=_build_object_schema([], **_PARAMETERS | {"dtype": {"enum": _DTYPES}}),
    ),
    "InferReply": _build_object_schema(
        ["model_name", "model_version", "outputs"],
        id=TEXT,
        model_name=TEXT,
        model_version=TEXT,
        outputs=make_array(make_ref("InferTensor")),
        parameters=_build_object_schema(["version"], version=TEXT, stale=FLAG, unseen=COUNT),
    ),
    "InferError": _build_object_schema(["error"], error=TEXT, code=TEXT),
}


def add_inference_paths(paths: Schema) -> None:
    """Add infer to `paths`, and a `/versions/{version}` copy of each model route."""
    example = {"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1.0, 10.0]}]}
    length = {
        "name": "Inference-Header-Content-Length",
        "in": "header",
        "description": "The bytes of JSON before the binary tensors, once uncompressed.",
        "schema": COUNT,
    }
    binary = {"application/octet-stream": schemas.BINARY}
    request = {"application/json": {"schema": make_ref("InferRequest"), "example": example}}
    reply = {"application/json": {"schema": make_ref("InferReply")}}
    infer = {
        "tags": ["open inference protocol"],
        "operationId": "infer",
        "summary": "Infer",
        "description": "Apply or revert. For a multi, the inputs' names are its members.",
        "parameters": [*paths[_MODEL_PATH]["get"]["parameters"], length],
        "requestBody": {"required": True, "content": request | binary},
        "responses": {"200": {"description": "The results.", "content": reply | binary}},
    }
    paths[f"{_MODEL_PATH}/infer"] = {"post": infer}
    version = {"name": "version", "in": "path", "required": True, "schema": TEXT, "example": "1"}
    for path in [path for path in paths if path.startswith(_MODEL_PATH)]:
        [(method, operation)] = copy.deepcopy(paths[path]).items()
        operation["operationId"] += "_of_version"
        operation["parameters"].append(version)
        paths[path.replace(_MODEL_PATH, f"{_MODEL_PATH}/versions/{{version}}")] = {
            method: operation
        }
