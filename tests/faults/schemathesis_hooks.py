"""Adds msgpack support to schemathesis. The OpenAPI document shows its `bin` type as base64."""

import base64
import json
from contextlib import suppress

import msgpack
import schemathesis


@schemathesis.hook
def before_load_schema(_, document):
    """Send other libraries' tensors without options, as the whole union is too wide to negate."""

    def use_request_tensor(schema):
        return json.loads(json.dumps(schema).replace("/MsgpackTensor", "/SentTensor"))

    schemas = document["components"]["schemas"]
    schemas["SentTensor"] = use_request_tensor(schemas["MsgpackTensor"])
    for form in schemas["SentTensor"]["anyOf"][1:]:
        form["properties"] = {name: form["properties"][name] for name in form["required"]}
    for path in document["paths"].values():
        for operation in path.values():
            if "requestBody" in operation:
                operation["requestBody"] = use_request_tensor(operation["requestBody"])


@schemathesis.serializer("application/vnd.msgpack")
def pack(_, value):
    if isinstance(value, dict) and isinstance(value.get("data"), str):
        with suppress(ValueError):
            value = value | {"data": base64.b64decode(value["data"])}
    with suppress(TypeError, ValueError, OverflowError):
        return msgpack.packb(value)
    return b""


@schemathesis.deserializer("application/vnd.msgpack")
def unpack(_, response):
    def encode_bytes_as_base64(entries):
        return {
            key: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for key, value in entries.items()
        }

    return msgpack.unpackb(response.content, object_hook=encode_bytes_as_base64)
