"""Lists the public API. `python -m tests.project.surface` regenerates `surface.txt`."""

import ast
import asyncio
import dataclasses
import inspect
import re
from pathlib import Path

import typer

import normserve
import normserve.interop.nd4j
import normserve.sklearn
import normserve.torch
import normserve_client
from normserve.interop.registry import FORMATS
from normserve.io.codecs import CODECS
from normserve.io.files.sources import READ_OPTIONS
from normserve.kinds import KINDS
from normserve.kinds.registry import PRESETS
from normserve.spec.grouping import GROUPING_OPTIONS
from normserve_client.calls import TransformOptions
from normserve_service.access.keys import FIELDS as ACCESS_FIELDS
from normserve_service.access.keys import SCOPES
from normserve_service.api.openapi.schemas import get_parser_schema
from normserve_service.api.rest.health import build_drift_gauges
from normserve_service.cli import app
from normserve_service.drift.inputs import DriftSummary
from normserve_service.runtime.admission import AdmissionController
from normserve_service.runtime.metrics import Metrics
from normserve_service.server.app import create_api
from normserve_service.settings import ENV_PREFIX, Settings
from normserve_service.store.records import VersionKey
from tests.support import ROOT

PINNED = Path(__file__).with_name("surface.txt")
MODULES = (
    normserve,
    normserve.errors,
    normserve.sklearn,
    normserve.torch,
    normserve.interop.nd4j,
    normserve_client,
)
PROVISIONAL = {"SERIALIZER", "Serializer", "Strategy", "register_kind"}
# Of these classes, the other members serve the kinds, and are provisional with them.
MEMBERS = {
    "Normalizer": "apply revert member kind spec digest stats summary warnings origin columns "
    "feature_shape quantiles_exact input_columns output_columns groups group group_rows pooled "
    "close",
    "Summary": "merge kind stats",
    "Tensor": "__init__ data columns mask context groups",
    "Limits": "__init__ max_body_bytes max_result_bytes max_rank max_features max_groups "
    "max_nesting",
    "Loaded": "normalizer version",
    "NormalizerTransformer": "__init__ fit partial_fit transform inverse_transform",
}


def list_surface():
    return sorted(
        {
            *iter_python_surface(),
            *iter_specs_and_formats(),
            *iter_http_surface(),
            *iter_cli_surface(),
            *iter_operations_surface(),
        }
    )


def iter_python_surface():
    yield from (f"python reading keyword {name}" for name in READ_OPTIONS)
    yield from (f"python client keyword {name}" for name in TransformOptions.__annotations__)
    yield from (f"python grouping keyword {name}" for name in GROUPING_OPTIONS)
    yield from iter_torch_surface()
    for module in MODULES:
        for name in set(module.__all__) - PROVISIONAL:
            path = f"python {module.__name__}.{name}"
            value = getattr(module, name)
            yield path
            if inspect.isfunction(value):
                yield from iter_parameters(path, value)
            elif inspect.isclass(value) and issubclass(value, Exception):
                yield f"{path} is {value.code}, {value.status}"
                yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-3])
            elif inspect.isclass(value) and value.__module__.startswith("normserve"):
                yield from iter_members(path, value)


def iter_torch_surface():
    """Yield the methods of what `to_module` returns, from its source, as torch may be absent."""
    source = ast.parse((ROOT / "core/normserve/interop/torch/modules.py").read_text())
    [module] = (node for node in source.body if getattr(node, "name", "") == "NormalizerModule")
    for method in module.body:
        if getattr(method, "name", "") in ("forward", "revert", "group_rows"):
            for index, node in enumerate(method.args.args[1:], start=1):
                yield f"python torch module {method.name} argument {index} {node.arg}"


def iter_members(path, cls):
    present = {*dir(cls), *(name for base in cls.__mro__ for name in inspect.get_annotations(base))}
    constructors = ["__init__"] if cls.__name__.endswith("Client") else []
    public = [name for name in present if not name.startswith("_")] + constructors
    for name in present.intersection(MEMBERS.get(cls.__name__, "").split() or public):
        yield f"{path}.{name}"
        if inspect.isfunction(member := getattr(cls, name, None)):
            yield from iter_parameters(f"{path}.{name}", member)


def iter_parameters(path, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            passing_style = (
                "keyword" if parameter.kind >= parameter.KEYWORD_ONLY else f"argument {index}"
            )
            has_literal_default = isinstance(parameter.default, str | int | float | tuple | None)
            default = f" = {parameter.default!r}" if has_literal_default else ""
            name = "**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name
            yield f"{path} {passing_style} {name}{default}"


def iter_specs_and_formats():
    yield from (f"preset {name}" for name in PRESETS)
    for name, kind in KINDS.items():
        yield f"kind {name}"
        for key, field in kind.get_spec_fields().items():
            default = "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
            yield f"kind {name} {key}{default}"
            yield from iter_json_names(
                f"kind {name} {key}", get_parser_schema(field.metadata["parse"])
            )
    for name, entry in FORMATS.items():
        for direction, handler, options in (
            ("read", entry.read, entry.read_options),
            ("write", entry.write, entry.write_options),
        ):
            yield from (
                f"format {name} {direction} {key}".strip() for key in ("", *options) if handler
            )
    for name, codec in CODECS.items():
        yield from (
            f"tensor format {name} {detail}" for detail in (*codec.media_types, *codec.options)
        )


def iter_http_surface():
    document = create_api().openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"http {method.upper()} {path}"
            yield f"{route} is {operation['operationId']}"
            for reply in operation["responses"].values():
                yield from (f"{route} answers {header}" for header in reply.get("headers", ()))
            for parameter in operation.get("parameters", ()):
                yield f"{route} {parameter['in']} {parameter['name']}"
    for name, schema in document["components"]["schemas"].items():
        if name == "GroupedSpec" or not name.endswith("Spec"):  # The kinds have their own lines.
            yield from iter_json_names(f"json {name}", schema)


def iter_json_names(path, schema):
    """Yield the keys and enum values of the JSON `schema`, at any depth."""
    yield from (f"{path} may be {choice}" for choice in schema.get("enum", ()))
    for key, inner in schema.get("properties", {}).items():
        yield f"{path} {key}"
        yield from iter_json_names(f"{path} {key}", inner)
    for inner in (*schema.get("anyOf", ()), schema.get("items")):
        if isinstance(inner, dict):
            yield from iter_json_names(path, inner)


def iter_cli_surface():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        for index, parameter in enumerate(command.params):
            if parameter.opts[0].startswith("-"):
                yield from (
                    f"command {name} {flag}"
                    for flag in (*parameter.opts, *parameter.secondary_opts)
                )
            else:
                yield f"command {name} argument {index} {parameter.name}"


def iter_operations_surface():
    yield from (f"variable {ENV_PREFIX}{name.upper()}" for name in Settings.model_fields)
    for directory in ("core", "client", "service"):
        yield from (f"variable {name}" for name in search_source(directory, r'"(NORMSERVE_\w+)"'))
    yield from (f"cause {name}" for name in search_source("core", r'Finding\(\s*"(\w+)"'))
    yield from (f"access file {name}" for name in ACCESS_FIELDS)
    yield from (f"access file scope may be {name}" for name in SCOPES)
    metrics = Metrics(AdmissionController(1, 1), None)
    metrics.record_request("route", "GET", 200, 0, 0, 0)
    gauges = build_drift_gauges({VersionKey("name", 1, ""): DriftSummary("ok", 0, 0, 0, 0, 0)}, 0)
    for family in (*asyncio.run(metrics.collect()), *gauges):
        yield f"metric {family.name} {family.type}"
        yield from (f"metric {family.name} label {key}" for key in family.samples[0].labels)


def search_source(directory, pattern):
    for path in (ROOT / directory).rglob("*.py"):
        yield from re.findall(pattern, path.read_text())


if __name__ == "__main__":
    PINNED.write_text("\n".join(list_surface()) + "\n")
