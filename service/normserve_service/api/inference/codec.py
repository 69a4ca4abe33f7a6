"""Decodes infer requests into validated tensors, and encodes the results."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from normserve.data.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    parse_output_dtype,
)
from normserve.data.layout import Ints
from normserve.data.python_values import from_nested
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import TRANSFORM_OPTIONS
from normserve.errors import DecodeError, InvalidInput, InvalidTensor
from normserve.io.codecs import JSON
from normserve.io.codecs.base import as_raw_bytes
from normserve.io.codecs.json_text import encode_array_json, read_json, write_json
from normserve.io.codecs.tensor_maps import count_elements, view_bytes_as_array
from normserve.limits import Limits
from normserve.normalizer import Normalizer
from normserve.spec import options
from normserve.spec.columns import parse_columns
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value, format_values, prefix_errors
from normserve_service.api.http.queries import parse_names
from normserve_service.api.inference.group_inputs import (
    build_groups_tensor,
    decode_bytes_elements,
    is_groups_name,
)

DATATYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{
        f"{sign}INT{bits}": np.dtype(f"{sign}int{bits}".lower())
        for sign in ("U", "")
        for bits in (8, 16, 32, 64)
    },
    "FP16": FLOAT16,
    "BF16": BFLOAT16,
    "FP32": FLOAT32,
    "FP64": FLOAT64,
}
DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}


_encode_json = msgspec.json.Encoder().encode


@dataclass(slots=True)
class InferReply:
    """Encodes results in the format that one request specified."""

    # The reply's JSON fields, except `outputs`.
    metadata: dict[str, Any]
    # For each output, in order: whether it is sent as binary data.
    is_binary_by_output: dict[str, bool]
    is_compressed: bool

    @property
    def relative_cost(self) -> int:
        # Compressing takes about as long as writing JSON does.
        is_raw = all(self.is_binary_by_output.values()) and not self.is_compressed
        return 1 if is_raw else JSON.relative_cost

    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int:
        count = math.prod(shape)
        is_binary = all(self.is_binary_by_output.values())
        return (
            count * dtype.itemsize if is_binary else JSON.estimate_encoding_memory((count,), dtype)
        )

    def encode(self, batch: Batch) -> list[Buffer]:
        """Return the JSON, and then the bytes of each binary output."""
        outputs, chunks = [], []
        for name, is_binary in self.is_binary_by_output.items():
            tensor = batch if isinstance(batch, Tensor) else batch[name]
            data = tensor.data
            parameters = _format_columns_parameter(tensor)
            output = {"name": name, "datatype": DATATYPE_NAMES[data.dtype], "shape": data.shape}
            if is_binary:
                chunks.append(as_raw_bytes(data))
                parameters["binary_data_size"] = data.nbytes
            else:
                output["data"] = msgspec.Raw(encode_array_json(data.ravel()))
            outputs.append(output | {"parameters": parameters} if parameters else output)
        return [_encode_json(self.metadata | {"outputs": outputs}), *chunks]


def _format_columns_parameter(tensor: Tensor) -> dict[str, object]:
    """Return the `columns` parameter of `tensor` as a string, since the protocol has no lists."""
    if tensor.columns is None:
        return {}
    joined = ",".join(tensor.columns)
    is_unambiguous = joined.count(",") < len(tensor.columns) and not joined.startswith('["')
    return {"columns": joined if is_unambiguous else write_json(tensor.columns).decode()}


Parameters = dict[str, Any]
Tensors = dict[str, Tensor]


class Input(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    data: Any = None
    parameters: Parameters | None = None


class Output(msgspec.Struct):
    name: str
    parameters: Parameters | None = None


class InferRequest(msgspec.Struct):
    """The JSON of an infer request. Unknown keys are allowed, because KServe sends one."""

    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: Parameters | None = None


def _parse_dtype(value: object) -> DType:
    with suppress(InvalidTensor):
        return parse_output_dtype(DATATYPES.get(value, value) if isinstance(value, str) else value)
    raise ValueError("a float or integer type, such as FP16 or INT32")


# An input's `name` and `columns` parameter replace these options.
_PER_INPUT_OPTIONS = ("member", "columns")
REQUEST_PARAMETERS: dict[str, options.Parser] = {
    "direction": options.OneOf("apply", "revert"),
    **{name: parse for name, parse in TRANSFORM_OPTIONS.items() if name not in _PER_INPUT_OPTIONS},
    "dtype": _parse_dtype,
    "binary_data_output": options.flag,
}
_INPUT_PARAMETERS: dict[str, options.Parser] = {
    "binary_data_size": options.count,
    "columns": options.parse_text,
}
_OUTPUT_PARAMETERS: dict[str, options.Parser] = {"binary_data": options.flag}
_PARAMETER_LOCATIONS = {
    **dict.fromkeys(REQUEST_PARAMETERS, "the request's parameters"),
    **dict.fromkeys(_INPUT_PARAMETERS, "an input's parameters"),
    **dict.fromkeys(_OUTPUT_PARAMETERS, "an output's parameters"),
    **dict.fromkeys(("parameters", "outputs"), "the request"),
}
# Common parameter names that are one edit away from a known one.
_TYPO_EXEMPTIONS = ("type", "extras")
_UNSUPPORTED_PARAMETERS = {
    "classification": "",
    "shared_memory_region": "",
    "mask": " Send masked data to /v1/normalizers/{ref}/apply.",
}


def parse_json_length(value: bytes | None, body: Buffer) -> int | None:
    """Parse the JSON length header `value`. Content-Type does not reliably mark a binary body."""
    if value is None:
        return None
    if not value.isdigit() or len(value) > 18 or int(value) > len(body):
        raise DecodeError(
            f"Inference-Header-Content-Length must be from 0 to the {len(body)} bytes of the "
            f"uncompressed body, but is {format_value(value.decode('latin-1'))}."
        )
    return int(value)


def read_request(
    body: Buffer, json_length: int | None, limits: Limits
) -> tuple[InferRequest, Tensors]:
    """Parse `body`, and return the request and its tensors by input name."""
    text = body if json_length is None else bytes(body[:json_length])
    request = _parse_request_json(text, limits)
    binary = memoryview(body)[len(text) :]
    tensors: Tensors = {}
    for request_input in request.inputs:
        if request_input.name in tensors:
            raise InvalidInput(f"The input {format_value(request_input.name)} is given twice.")
        with prefix_errors("In the input", request_input.name):
            tensors[request_input.name], binary = _decode_input(request_input, binary, limits)
    if not tensors:
        raise InvalidInput("inputs is empty.")
    if binary:
        raise DecodeError(f"{len(binary)} bytes at the end of the body belong to no input.")
    return request, tensors


def read_raw_request(
    body: Buffer, name: str, normalizer: Normalizer
) -> tuple[InferRequest, Tensors]:
    """Read `body` as raw FP32 values, in the input shape of `normalizer`."""
    shape, _ = normalizer.get_shapes()
    lengths = [axis if isinstance(axis, int) else -1 for axis in shape]
    row_bytes = FLOAT32.itemsize * abs(math.prod(lengths))
    if lengths.count(-1) > 1 or len(body) % row_bytes:
        raise InvalidTensor(
            "Without a JSON header, the body must be FP32 values that determine the shape "
            f"{lengths}, which {len(body)} bytes do not."
        )
    request = InferRequest([], parameters={"binary_data_output": True})
    return request, {name: Tensor(np.frombuffer(body, FLOAT32).reshape(lengths))}


def is_binary_output(output: Output, default: bool) -> bool:
    return bool(parse_parameters(output.parameters, _OUTPUT_PARAMETERS).get("binary_data", default))


def parse_parameters(
    parameters: Parameters | None, parsers: dict[str, options.Parser]
) -> Parameters:
    """Parse the `parameters` that have one of `parsers`. Others may be meant for a proxy."""
    parsed = {}
    for name, value in (parameters or {}).items():
        if name in parsers:
            parsed[name] = options.parse_value(name, parsers[name], value)
        else:
            _check_unknown_parameter(name)
    return parsed


def _check_unknown_parameter(name: str) -> None:
    """Reject a misspelled or misplaced parameter, since ignoring it would give wrong results."""
    if name in _UNSUPPORTED_PARAMETERS:
        raise InvalidInput(
            f"The parameter {name} is not supported by infer.{_UNSUPPORTED_PARAMETERS[name]}"
        )
    for known_name, location in _PARAMETER_LOCATIONS.items():
        if (
            name not in _TYPO_EXEMPTIONS
            and len(name) <= len(known_name) + 1
            and _is_typo(name.lower(), known_name)
        ):
            raise InvalidInput(
                f"{format_value(name)} is not valid here. Did you mean {known_name} in {location}?"
            )


def _is_typo(actual: str, expected: str) -> bool:
    """Return whether `actual` is within one edit or adjacent transposition of `expected`."""
    while actual and actual[:1] == expected[:1]:
        actual, expected = actual[1:], expected[1:]
    swapped = actual[1::-1] + actual[2:]
    return expected in (actual[1:], swapped) or expected[1:] in (actual, actual[1:])


def _parse_request_json(text: Buffer, limits: Limits) -> InferRequest:
    document = read_json(text, limits)
    try:
        request = msgspec.convert(document, InferRequest)
        # The reply echoes these strings, so they must be encodable as UTF-8.
        named_entries: list[Input | Output] = [*request.inputs, *(request.outputs or ())]
        "".join([request.id or "", *(entry.name for entry in named_entries)]).encode()
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInput(f"This is not an inference request: {error}.") from error
    for entries, model in [
        (document, InferRequest),
        *((entry, Input) for entry in document["inputs"]),
    ]:
        for key in entries.keys() - {*model.__struct_fields__, "model_name"}:
            _check_unknown_parameter(key)
    return request


def _decode_input(
    request_input: Input, binary: memoryview, limits: Limits
) -> tuple[Tensor, memoryview]:
    """Return the tensor of `request_input`, and the unconsumed rest of `binary`."""
    dtype = DATATYPES.get(request_input.datatype)
    shape = tuple(request_input.shape)
    if dtype is None and not (
        request_input.datatype == "BYTES" and is_groups_name(request_input.name)
    ):
        choices = ", ".join(DATATYPES)
        raise InvalidTensor(
            f"datatype must be one of {choices}, but is {format_value(request_input.datatype)}."
        )
    limits.check_rank(shape)
    count = count_elements(shape)
    parameters = parse_parameters(request_input.parameters, _INPUT_PARAMETERS)
    size = parameters.get("binary_data_size")
    if (size is None) == (request_input.data is None):
        raise InvalidTensor("It must have either data or the parameter binary_data_size.")
    if dtype is None:
        texts = request_input.data if size is None else decode_bytes_elements(binary[:size], count)
        return build_groups_tensor(texts, shape), binary[size or 0 :]
    if size is None:
        data = _decode_json_data(request_input.data, dtype, shape, count)
    elif size != count * dtype.itemsize or size > len(binary):
        raise InvalidTensor(
            f"{request_input.datatype} of shape {format_value(request_input.shape)} takes "
            f"{format_value(count * dtype.itemsize)} bytes, but binary_data_size is {size}, "
            f"and {len(binary)} follow the JSON."
        )
    else:
        data, binary = view_bytes_as_array(binary[:size], dtype), binary[size:]
    names = parameters.get("columns")
    columns = None if names is None else parse_columns(parse_names([names], limits))
    return Tensor(data.reshape(shape), columns), binary


def _decode_json_data(values: object, dtype: DType, shape: tuple[int, ...], count: int) -> Array:
    data = from_nested(values, dtype)
    if data.shape not in ((count,), shape):
        raise InvalidTensor(
            f"The shape {format_value(list(shape))} takes {format_value(count)} values, "
            f"flat or nested like it, but data has the shape {list(data.shape)}."
        )
    return data


def choose_outputs(request: InferRequest, inputs: list[str], allow_any_name: bool) -> list[Output]:
    """Return the outputs that `request` lists, or by default one for each of `inputs`."""
    outputs = request.outputs or [Output(name) for name in inputs]
    names = [output.name for output in outputs]
    if allow_any_name and len(inputs) + len(names) > 2:
        raise InvalidInput(
            "This model takes one input and gives one output, of any name, but the request has "
            f"the inputs {format_values(inputs)} and the outputs {format_values(names)}."
        )
    if not allow_any_name and (len(set(names)) < len(names) or not set(names) <= set(inputs)):
        raise InvalidInput(
            f"Each output must be one of the inputs {format_values(inputs)}, once, but they are "
            f"{format_values(names)}."
        )
    return outputs
