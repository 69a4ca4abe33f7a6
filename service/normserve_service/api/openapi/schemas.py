"""JSON Schemas and examples for the bodies without a pydantic model: tensors and specs."""

import base64
import inspect
from dataclasses import MISSING, Field
from typing import Any

import numpy as np

from normserve.data.dtypes import DTYPES, parse_output_dtype
from normserve.data.features import parse_dimensions
from normserve.data.markers import parse_na
from normserve.data.parameters import parse_numbers, parse_output_dtype_name
from normserve.data.tensor import Tensor
from normserve.data.transform_options import parse_group
from normserve.interop.base import PerMemberParser
from normserve.io.codecs import CODECS, JSON, MSGPACK
from normserve.kinds import KINDS
from normserve.kinds.multi import parse_members
from normserve.kinds.recipes import parse_inputs
from normserve.kinds.registry import PRESETS, parse_spec_list
from normserve.kinds.steps.nested_specs import parse_nested_spec
from normserve.normalizer import Normalizer
from normserve.spec import options
from normserve.spec.columns import parse_columns
from normserve.spec.grouping import GROUPING_OPTIONS, parse_by, parse_min_count

type Schema = dict[str, Any]


def make_ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def make_array(item: Schema, **constraints: object) -> Schema:
    return {"type": "array", "items": item, **constraints}


def _make_pair(item: Schema) -> Schema:
    return make_array(item, minItems=2, maxItems=2)


def _make_closed_object(description: str, required: list[str], properties: Schema) -> Schema:
    return {
        "type": "object",
        "description": description,
        "required": required,
        "properties": properties,
        "additionalProperties": False,
    }


TEXT = {"type": "string"}
FLAG = {"type": "boolean"}
COUNT = {"type": "integer", "minimum": 0}
OUTPUT_DTYPE = {
    "type": "string",
    "enum": [name for name, dtype in DTYPES.items() if dtype.kind not in "bc"],
}
_INTEGERS = make_array({"type": "integer"})
_NAMES = make_array(TEXT, uniqueItems=True)
_SHAPE = make_array(COUNT)
_DTYPE = TEXT | {"description": f"One of {', '.join(DTYPES)}, or a NumPy string such as `>i2`."}
_BYTES = TEXT | {"contentMediaType": "application/octet-stream"}
_BIN = _BYTES | {
    "description": "A msgpack `bin`: row-major, and little-endian unless the dtype says "
    "otherwise. Examples show it in base64.",
}
BINARY = {"schema": _BYTES}
_MEMBER = {"type": "object", "required": ["name"], "description": "A spec, and its `name`."}
_PART = {
    "type": "object",
    "required": ["kind"],
    "description": "The spec of a step or a branch. Its `columns` are names or positions.",
}
_GROUP = {"type": ["string", "integer"]}
_GROUPS = make_array({"anyOf": [_GROUP, make_array(_GROUP)]})
_MARKER = {"type": ["number", "string"]}
_SCHEMA_BY_PARSER: dict[object, Schema] = {
    parse_numbers: make_ref("Numbers"),
    options.parse_positive_number: {"type": "number", "exclusiveMinimum": 0},
    options.parse_non_negative_number: {"type": "number", "minimum": 0},
    options.parse_rank_interval: _make_pair({"type": "number", "minimum": 0, "maximum": 1}),
    options.count: COUNT,
    options.parse_optional_flag: FLAG,
    options.flag: FLAG,
    options.parse_interval: _make_pair({"type": "number"}),
    options.parse_clip: _make_pair({"type": ["number", "null"]}),
    options.parse_feature_axis: {"anyOf": [{"type": ["integer", "null"]}, _INTEGERS]},
    parse_output_dtype_name: OUTPUT_DTYPE,
    parse_output_dtype: OUTPUT_DTYPE,
    parse_columns: _NAMES,
    options.parse_text: TEXT,
    parse_by: _NAMES,
    parse_na: {"anyOf": [_MARKER, make_array(_MARKER)]},
    parse_group: TEXT,
    parse_min_count: COUNT | {"minimum": 1},
    parse_members: make_array(_MEMBER),
    parse_spec_list: make_array(_PART),
    parse_nested_spec: _PART,
    parse_inputs: {"anyOf": [_NAMES, {"type": "integer", "minimum": 1}]},
    parse_dimensions: make_array(
        _make_closed_object("A feature axis.", ["name"], {"name": TEXT, "labels": _NAMES})
    ),
}


def get_parser_schema(parse: options.Parser) -> Schema:
    if isinstance(parse, options.Option):
        return get_parser_schema(parse.parse)
    if isinstance(parse, options.OneOf):
        return {"type": "string", "enum": list(parse.choices)}
    if isinstance(parse, PerMemberParser):
        return TEXT | {"description": "One value, or `member:value` with commas between."}
    return _SCHEMA_BY_PARSER.get(parse, {})


def _build_body_schema(tensor: str) -> Schema:
    members = {"type": "object", "additionalProperties": make_ref(tensor)}
    multi_tensor = _make_closed_object(
        "For the members of a multi.", ["tensors"], {"tensors": members}
    )
    return {"anyOf": [make_ref(tensor), multi_tensor, make_ref("Records")]}


def build_field_schema(field: Field[Any]) -> Schema:
    schema = get_parser_schema(field.metadata["parse"])
    has_default = field.default not in (None, MISSING)
    return schema | {"default": options.to_json_value(field.default)} if has_default else schema


def _build_spec_schema(kind: type[Normalizer]) -> Schema:
    fields = kind.get_spec_fields()
    required = ["kind", *(name for name, field in fields.items() if field.default is MISSING)]
    properties = {name: build_field_schema(field) for name, field in fields.items()}
    return _make_closed_object(
        inspect.getdoc(kind) or "", required, {"kind": {"const": kind.kind}} | properties
    )


def _build_grouped_spec_schema() -> Schema:
    properties = {name: get_parser_schema(option) for name, option in GROUPING_OPTIONS.items()}
    count = COUNT | {"description": "In place of the groups and their parameters, past 1,000."}
    return {
        "type": "object",
        "description": "The spec of a kind or a recipe, whose parameters have a row for each of "
        "the `groups`. Each step's `pooled` has those of all the data.",
        "required": ["kind"],
        "anyOf": [{"required": ["groups"]}, {"required": ["group_count"]}],
        "properties": {"kind": TEXT, "groups": _GROUPS, "group_count": count} | properties,
    }


def _build_metadata_properties(tensor: str) -> Schema:
    context = make_ref(tensor) | {
        "description": "To revert a per_sample: the window that was applied."
    }
    groups = {
        "anyOf": [_GROUPS, make_ref(tensor)],
        "description": "The group of each index of axis 0.",
    }
    inner = {"mask": make_ref(tensor), "context": context, "groups": groups}
    return {"columns": _NAMES, **inner, "view": make_ref("View"), "left_out": _NAMES}


def _build_msgpack_tensor_schema(
    description: str, required: list[str], extra_properties: Schema
) -> Schema:
    properties = (
        extra_properties
        | {"shape": _SHAPE, "data": _BIN}
        | _build_metadata_properties("MsgpackTensor")
    )
    return _make_closed_object(description, [*required, "shape", "data"], properties)


def build_component_schemas() -> dict[str, Schema]:
    """Return the schemas of specs and tensors, keyed by the names that `make_ref` takes."""
    specs = {f"{kind.__name__}Spec": _build_spec_schema(kind) for kind in KINDS.values()}
    not_finite = {"enum": ["Infinity", "-Infinity", "NaN"]}
    cell = {"anyOf": [{"type": ["number", "boolean", "null"]}, not_finite, make_ref("NestedLists")]}
    data = {"anyOf": [make_ref("NestedLists"), cell]}
    json_map = _make_closed_object(
        "The dtype is float64 unless it is given. In a mask, 1 marks the valid elements.",
        ["data"],
        {"dtype": _DTYPE, "shape": _SHAPE, "data": data} | _build_metadata_properties("JsonTensor"),
    )
    msgpack_maps = [
        _build_msgpack_tensor_schema(
            "In a mask, 1 marks the valid elements.", ["dtype"], {"dtype": _DTYPE}
        ),
        _build_msgpack_tensor_schema(
            "As msgpack-numpy packs an array. The reply is packed the same way.",
            ["nd", "type"],
            {"nd": {"const": True}, "type": _DTYPE, "kind": {"const": ""}},
        ),
        _build_msgpack_tensor_schema(
            "As openpi packs an array. The reply is packed the same way.",
            ["__ndarray__", "dtype"],
            {"__ndarray__": {"const": True}, "dtype": _DTYPE},
        ),
    ]
    record = {"type": "object", "description": "Fields by name. Those not fitted pass through."}
    no_tensor = {"propertyNames": {"not": {"enum": ["data", "tensors"]}}}
    wrapped: Schema = {"instances": {"anyOf": [make_ref("NestedLists"), make_array(record)]}}
    wrapped |= {key: {"description": "Passes through."} for key in ("signature_name", "parameters")}
    instances = _make_closed_object(
        "Rows or records, returned in the same form.", ["instances"], wrapped
    )
    return specs | {
        "Records": {"anyOf": [record | no_tensor, make_array(record), instances]},
        "GroupedSpec": _build_grouped_spec_schema(),
        "Spec": {"oneOf": [*map(make_ref, specs), make_ref("GroupedSpec")]},
        "Preset": {
            "type": "object",
            "description": "Well-known constants. Other keys are options of `image`, or `bits`.",
            "required": ["preset"],
            "properties": {"preset": {"enum": list(PRESETS)}},
        },
        "Numbers": {"anyOf": [{"type": "number"}, make_array(make_ref("Numbers"), minItems=1)]},
        "NestedLists": make_array(cell, description="NaN is null, and the infinities are text."),
        "View": _make_closed_object(
            "Makes `data` a buffer in which index `i` is at "
            "`sum((i[k] * spread[k] + offset[k]) * strides[k])`, counted in elements.",
            [],
            dict.fromkeys(("strides", "spread", "offset"), _INTEGERS),
        ),
        "JsonTensor": {"anyOf": [json_map, make_ref("NestedLists")]},
        "MsgpackTensor": {"anyOf": msgpack_maps},
    }


def build_tensor_content(rows: list[list[float]]) -> Schema:
    """Return the `content` of a tensor body, with `rows` as the example in each encoding."""
    array = np.array(rows, np.float32)
    metadata = {"dtype": "float32", "shape": list(array.shape)}
    packed = b"".join(MSGPACK.encode(Tensor(array)))
    binary = {
        "summary": f"{rows} as float32",
        "description": f"The whole body, in hex: `{packed.hex()}`",
        "value": metadata | {"data": base64.b64encode(array.tobytes()).decode()},
    }
    text = {
        "map": {"value": metadata | {"data": rows}},
        "bare lists": {"value": rows},
        "records": {"value": [dict(zip("ab", row, strict=True)) for row in rows]},
    }
    content_by_codec: dict[object, Schema] = {
        JSON: {"schema": _build_body_schema("JsonTensor"), "examples": text},
        MSGPACK: {"schema": _build_body_schema("MsgpackTensor"), "examples": {"map": binary}},
    }
    # JSON is first, because it can be edited on the /docs page.
    codecs = (JSON, *CODECS.values())
    return {codec.media_types[0]: content_by_codec.get(codec, BINARY) for codec in codecs}
