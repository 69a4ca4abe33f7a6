"""Builds the OpenAPI document: FastAPI's routes, plus apply, revert, infer and raw bodies."""

import json
from collections.abc import Mapping
from dataclasses import MISSING
from typing import Any

from fastapi import FastAPI, Request
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse

from normserve.data.transform_options import TRANSFORM_OPTIONS
from normserve.interop.registry import FORMATS
from normserve.io.codecs import CODECS, READERS
from normserve.io.files.sources import READ_OPTIONS
from normserve.kinds import KINDS
from normserve.spec.grouping import GROUPING_OPTIONS
from normserve.spec.options import Option, Parser
from normserve_service.access import get_required_permission
from normserve_service.api.http import problems
from normserve_service.api.http.root_path import add_root_path
from normserve_service.api.openapi import inference, schemas
from normserve_service.api.openapi.schemas import (
    BINARY,
    FLAG,
    TEXT,
    Schema,
    build_tensor_content,
    make_ref,
)
from normserve_service.api.rest.drift import Aggregates
from normserve_service.api.rest.schemas import (
    AliasTarget,
    Commit,
    MoveRequest,
    NewFit,
    Problem,
    Prune,
)

_DESCRIPTION = """Fits, stores and applies tensor normalizers.

Tensors travel as msgpack (`application/vnd.msgpack`, `application/msgpack` or
`application/x-msgpack`) or as JSON. A reply uses the request's encoding unless `Accept` names
another. Bodies may be compressed with gzip or deflate. Errors are RFC 9457 problems."""

_ROOT = "/v1/normalizers"
_RAW_ROWS, _NORMALIZED_ROWS = [[1.0, 10.0], [3.0, 30.0]], [[-1.0, -1.0], [1.0, 1.0]]
_ERROR_DESCRIPTIONS = {
    400: "The body cannot be decoded.",
    401: "The key is missing or unknown.",
    403: "The key may only read or is for other names, or the request comes from another site.",
    404: "There is no such normalizer, version or alias.",
    406: "`Accept` rejects every encoding.",
    408: "The body timed out.",
    409: "The request conflicts with the state of an alias, a fit, a version or the server.",
    413: "The request exceeds a limit.",
    415: "The media type or format is not supported.",
    422: "The request is well-formed, but invalid.",
    503: "The store is unavailable, or the server is busy. Retry after `Retry-After` seconds.",
}
_VERSION_HEADER = {
    "description": "The version used.",
    "required": True,
    "schema": {"type": "integer"},
}
_STALE_HEADER = {
    "description": "`true` when the store is unavailable, so the ref may have moved.",
    "schema": TEXT,
}
_UNSEEN_HEADER = {
    "description": "With groups: how many rows were in none of the fitted ones.",
    "schema": schemas.COUNT,
}
_VERSION_HEADERS = {"Normalizer-Version": _VERSION_HEADER, "Normalizer-Stale": _STALE_HEADER}
_PROBLEM = {problems.MEDIA_TYPE: {"schema": make_ref("Problem")}}
_PROTOCOL_ERROR = {"application/json": {"schema": make_ref("InferError")}}


def serve_document(request: Request) -> JSONResponse:
    """Respond with the document. Starlette runs this synchronous function on a thread."""
    servers = {"servers": [{"url": root}]} if (root := add_root_path("")) else {}
    return JSONResponse(request.app.openapi() | servers)


def build_document(api: FastAPI) -> dict[str, Any]:
    """Return the OpenAPI document of the whole service."""
    document = get_openapi(
        title=api.title, version=api.version, description=_DESCRIPTION, routes=api.routes
    )
    document["info"]["license"] = {"name": "Apache-2.0", "identifier": "Apache-2.0"}
    paths, components = document["paths"], document["components"]["schemas"]
    del components["HTTPValidationError"], components["ValidationError"]
    components |= schemas.build_component_schemas() | inference.SCHEMAS
    for model in (AliasTarget, Commit, MoveRequest, NewFit, Problem, Prune):
        components[model.__name__] = model.model_json_schema()
    aggregates = Aggregates.model_json_schema(ref_template="#/components/schemas/{model}")
    components |= aggregates.pop("$defs") | {"Aggregates": aggregates}
    components["Description"]["properties"]["spec"] = make_ref("Spec")

    # To OpenAPI, templates that differ only in a parameter's name are one path.
    register = paths.pop(f"{_ROOT}/{{name}}")["put"]
    register["parameters"][0]["name"] = "ref"
    paths[f"{_ROOT}/{{ref}}"]["put"] = register
    _describe_files(register, paths[f"{_ROOT}/{{ref}}/blob"]["get"])
    _describe_fit(paths[f"{_ROOT}/{{name}}/fit"]["post"])
    _describe_releases(paths)
    _describe_multipart_fit(paths)
    _describe_drift(paths)
    _describe_convert(paths["/v1/tensors/convert"]["post"])
    for path in (f"{_ROOT}/{{ref}}", f"{_ROOT}/{{ref}}/groups"):
        paths[path]["get"]["responses"]["200"]["headers"] = {"Normalizer-Version": _VERSION_HEADER}
    ref_parameter = paths[f"{_ROOT}/{{ref}}"]["get"]["parameters"][0]
    transforms = {
        f"{_ROOT}/{{ref}}/{direction}": {
            "post": _build_transform_operation(direction, ref_parameter)
        }
        for direction in ("apply", "revert")
    }
    inference.add_inference_paths(paths)
    document["paths"] = transforms | paths
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if path.startswith("/v1/"):
                _describe_errors(operation, method)
            elif path.startswith(("/v2/models", "/v2/repository")):
                _describe_protocol_errors(operation)
            _describe_access(operation, method, path)
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document


def _describe_releases(paths: Schema) -> None:
    alias = f"{_ROOT}/{{name}}/aliases/{{alias}}"
    optional = {"required": False}
    paths[alias]["put"]["requestBody"] = _build_json_body("AliasTarget")
    paths[f"{alias}/rollback"]["post"]["requestBody"] = _build_json_body("MoveRequest") | optional
    paths[f"{_ROOT}/{{name}}/prune"]["post"]["requestBody"] = _build_json_body("Prune")


def _describe_drift(paths: Schema) -> None:
    paths[f"{_ROOT}/{{name}}/drift-policy"]["put"]["requestBody"] = _build_json_body("DriftPolicy")
    aggregates = paths[f"{_ROOT}/{{ref}}/drift/aggregates"]["post"]
    aggregates["requestBody"] = _build_json_body("Aggregates")
    _add_errors(aggregates, _PROBLEM, 409)


def _build_data_body(rows: list[list[float]]) -> Schema:
    """Return a request body with `rows` as its example, including the read-only formats."""
    read_only = {READERS[name].media_types[0]: BINARY for name in READERS if name not in CODECS}
    return _build_request_body(build_tensor_content(rows) | read_only)


def _build_request_body(content: Schema) -> Schema:
    return {"required": True, "content": content}


def _build_json_body(model: str) -> Schema:
    return _build_request_body({"application/json": {"schema": make_ref(model)}})


def _build_query_parameter(name: str, description: str, schema: Schema, **extra: object) -> Schema:
    return {"name": name, "in": "query", "description": description, "schema": schema, **extra}


_TEXT_LIST = schemas.make_array(TEXT)
# `branches` and `rest` hold specs, and the others cannot be fitted.
_NOT_IN_QUERIES = ("branches", "rest", "inputs", "order", "empty_columns")
_LABEL_PARAMETER = _build_query_parameter(
    "label", "`key:value`. Repeat it for several labels.", _TEXT_LIST
)


def _build_option_parameters(table: Mapping[str, Option]) -> list[Schema]:
    """Return the query parameters for a table of options."""
    return [
        _build_query_parameter(name, option.help, schemas.get_parser_schema(option), explode=False)
        for name, option in table.items()
    ]


_BODY_PARAMETERS = _build_option_parameters(
    {name: TRANSFORM_OPTIONS[name] for name in ("member", "group")}
)
# Request bodies are never image files.
_READ_PARAMETERS = _build_option_parameters(
    {name: option for name, option in READ_OPTIONS.items() if name != "image_mode"}
)


def _build_format_parameters(options_by_format: Mapping[str, Mapping[str, Parser]]) -> list[Schema]:
    """Return the query parameters for the options of several formats."""
    parsers = {
        name: parse for options in options_by_format.values() for name, parse in options.items()
    }
    parameters = []
    for name, parse in parsers.items():
        format_names = ", ".join(
            format_name
            for format_name in options_by_format
            if name in options_by_format[format_name]
        )
        parameters.append(
            _build_query_parameter(name, f"For {format_names}.", schemas.get_parser_schema(parse))
        )
    return parameters


def _describe_multipart_fit(paths: Schema) -> None:
    paths["/v1/fits"]["post"]["requestBody"] = _build_json_body("NewFit")
    paths["/v1/fits/{id}/commit"]["post"]["requestBody"] = _build_json_body("Commit")
    part = paths["/v1/fits/{id}/parts/{part}"]["put"]
    part["parameters"] += [*_BODY_PARAMETERS, *_READ_PARAMETERS]
    part["requestBody"] = _build_data_body(_RAW_ROWS)
    part["requestBody"]["content"]["application/octet-stream"] = BINARY


def _describe_convert(operation: Schema) -> None:
    encodings = {"enum": list(CODECS)}
    operation["parameters"] = [
        _build_query_parameter(
            "to", "The encoding of the reply.", encodings, required=True, example="json"
        ),
        _build_query_parameter("complex", "Give real numbers an imaginary part of 0.", FLAG),
        *_build_format_parameters({name: codec.options for name, codec in CODECS.items()}),
    ]
    operation["requestBody"] = _build_data_body(_RAW_ROWS)
    operation["responses"]["200"] = {
        "description": "The tensor.",
        "content": build_tensor_content(_RAW_ROWS),
    }


def _build_transform_operation(direction: str, ref_parameter: Schema) -> Schema:
    is_apply = direction == "apply"
    return {
        "tags": ["tensors"],
        "operationId": direction,
        "summary": direction.title(),
        "description": (
            "Normalize a tensor. Named columns come out in the fitted order."
            if is_apply
            else "Undo apply. Named columns may be any of the fitted ones, and keep their order."
        ),
        "parameters": [
            ref_parameter,
            *_build_option_parameters(TRANSFORM_OPTIONS),
            *_READ_PARAMETERS,
        ],
        "requestBody": _build_data_body(_RAW_ROWS if is_apply else _NORMALIZED_ROWS),
        "responses": {
            "200": {
                "description": "The result, dense and row-major.",
                "headers": _VERSION_HEADERS | {"Normalizer-Unseen": _UNSEEN_HEADER},
                "content": build_tensor_content(_NORMALIZED_ROWS if is_apply else _RAW_ROWS),
            }
        },
    }


def _describe_fit(operation: Schema) -> None:
    fittable_kinds = {name: kind for name, kind in KINDS.items() if kind.is_fittable()}
    options = {
        name: field
        for kind in fittable_kinds.values()
        for name, field in kind.get_spec_fields().items()
        if not field.metadata["parameter"]
        and field.default is not MISSING
        and name not in _NOT_IN_QUERIES
        and name not in READ_OPTIONS
    }
    kind_pattern = f"({'|'.join(fittable_kinds)})"
    chain_schema = TEXT | {"pattern": f"^{kind_pattern}(,{kind_pattern})+$"}
    kind_names = TEXT | {"anyOf": [{"enum": list(fittable_kinds)}, chain_schema]}
    operation["parameters"] += [
        _build_query_parameter(
            "kind",
            "Required, here or in `spec`. Several with commas between make a chain.",
            kind_names,
            example="standardize",
        ),
        _build_query_parameter("spec", "The kind and its options as one JSON object.", TEXT),
        _build_query_parameter(
            "select", "Fit only these of the named columns.", _TEXT_LIST, explode=False
        ),
        _build_query_parameter("extend", "Add the data to the latest version's summary.", FLAG),
        _LABEL_PARAMETER,
        *_build_option_parameters(GROUPING_OPTIONS),
        *_BODY_PARAMETERS,
        *_READ_PARAMETERS,
    ]
    for name, field in options.items():
        kinds = ", ".join(
            kind for kind in fittable_kinds if name in fittable_kinds[kind].get_spec_fields()
        )
        text, schema = f"For {kinds}.", dict(schemas.build_field_schema(field))
        # With a schema default, /docs would also send the option for kinds that reject it.
        if "default" in schema:
            text += f" The default is `{json.dumps(schema.pop('default'))}`."
        operation["parameters"].append(_build_query_parameter(name, text, schema, explode=False))
    operation["requestBody"] = _build_data_body(_RAW_ROWS)


def _describe_files(register: Schema, blob: Schema) -> None:
    foreign = [
        {"type": "object", "description": "Another tool's file.", "not": {"required": ["kind"]}},
        {"type": "array", "description": "MindSpore's list of operations.", "items": {}},
    ]
    spec = {
        "schema": {"anyOf": [make_ref("Spec"), make_ref("Preset"), *foreign]},
        "example": {"kind": "standardize", "mean": [2.0, 20.0], "std": [1.0, 10.0]},
    }
    files = {"application/json": spec, "application/octet-stream": BINARY}
    readers = {name: entry.read_options for name, entry in FORMATS.items() if entry.read}
    writers = {name: entry.write_options for name, entry in FORMATS.items() if entry.write}
    register["parameters"] += [
        _build_query_parameter(
            "format", "Detected from the content by default.", {"enum": list(readers)}
        ),
        _LABEL_PARAMETER,
        *_build_format_parameters(readers),
    ]
    blob["parameters"] += [
        _build_query_parameter(
            "format", "The file's format.", {"enum": list(writers), "default": "native"}
        ),
        *_build_format_parameters(writers),
    ]
    register["requestBody"] = _build_request_body(files | {"application/vnd.msgpack": spec})
    headers = _VERSION_HEADERS | {"ETag": {"required": True, "schema": TEXT}}
    file_description = f"The file, in one of the formats {', '.join(writers)}."
    unchanged_description = "It still has the ETag in `If-None-Match`."
    blob["responses"]["200"] = {
        "description": file_description,
        "headers": headers,
        "content": files,
    }
    blob["responses"]["304"] = {"description": unchanged_description, "headers": headers}


def _add_errors(operation: Schema, content: Schema, *statuses: int) -> None:
    for status in statuses:
        operation["responses"][str(status)] = {
            "description": _ERROR_DESCRIPTIONS[status],
            "content": content,
        }


def _describe_errors(operation: Schema, method: str) -> None:
    statuses = {404, 422, 503}
    if "requestBody" in operation or operation["operationId"] == "delete_alias":
        statuses |= {400, 408, 413, 415}
    if operation["operationId"] == "blob":
        statuses.add(415)
    if operation["operationId"] in ("apply", "revert"):
        statuses.add(406)
    may_conflict = ("set_alias", "roll_back", "put_part", "commit_fit")
    if method == "delete" or operation["operationId"] in may_conflict:
        statuses.add(409)
    _add_errors(operation, _PROBLEM, *sorted(statuses))


def _describe_protocol_errors(operation: Schema) -> None:
    responses = operation["responses"]
    responses.pop("422", None)
    _add_errors(operation, _PROTOCOL_ERROR, 400, 404, 408, 413, 415, 503)
    responses["400"]["description"] = "The request is malformed, or does not suit the model."


def _describe_access(operation: Schema, method: str, path: str) -> None:
    content = _PROTOCOL_ERROR if path.startswith("/v2") else _PROBLEM
    if get_required_permission(method.upper(), path):
        operation["security"] = [{"key": []}]
        _add_errors(operation, content, 401, 403)
    elif "ready" in path:
        _add_errors(operation, content, 503)
