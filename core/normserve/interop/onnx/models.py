"""Builds ONNX models: a graph of the traced operations, its inputs and outputs, and metadata."""

import json
import math
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper

from normserve.data.dtypes import BFLOAT16, FLOAT32, Array, DType, parse_dtype
from normserve.data.features import Shape
from normserve.data.transform_options import Direction
from normserve.errors import InvalidSpec, NotExportable
from normserve.interop.base import MemberValues
from normserve.interop.tracer import Operation, Rewrites, trace_normalizer
from normserve.normalizer import Normalizer
from normserve.utils.messages import prefix_member_errors
from normserve.utils.version import __version__

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "absolute": "Abs",
    "floor": "Floor",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "less": "Less",
    "greater": "Greater",
    "equal": "Equal",
    "where": "Where",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "take": "Gather",
}
# Each operator, and the first opset in which its axes are an input instead of an attribute.
_REDUCTIONS = {"sum": ("ReduceSum", 13), "max": ("ReduceMax", 18)}


def _expand_log1p(x: Any) -> Any:
    # Kahan's method: dividing by `rounded - 1` cancels the rounding error.
    rounded = x + 1
    return np.where((rounded == 1) | (x == np.inf), x, np.log(rounded) * (x / (rounded - 1)))


def _expand_expm1(x: Any) -> Any:
    rounded = np.exp(x)
    corrected = np.where(abs(x) > 0.5, rounded - 1, (rounded - 1) * x / np.log(rounded))
    return np.where(rounded == 1, x, corrected)


def _expand_arcsinh(x: Any) -> Any:
    magnitude = abs(x)
    # The square of a large value would overflow, and adding 1 to it has no effect anyway.
    small = np.log1p(magnitude + magnitude * magnitude / (1 + np.sqrt(1 + magnitude * magnitude)))
    result = np.where(magnitude > 1e9, np.log(magnitude) + math.log(2), small)
    return np.where(x < 0, -result, result)


def _expand_sinh(x: Any) -> Any:
    exp_minus_one, root = np.expm1(abs(x)), np.exp(abs(x) / 2)
    result = np.where(
        abs(x) > 20, root / 2 * root, (exp_minus_one + exp_minus_one / (exp_minus_one + 1)) / 2
    )
    return np.where(x < 0, -result, result)


# The primitives that ONNX lacks, or that ONNX Runtime lacks in float64.
REWRITES: Rewrites = {
    np.log1p: _expand_log1p,
    np.expm1: _expand_expm1,
    np.arcsinh: _expand_arcsinh,
    np.sinh: _expand_sinh,
}


class GraphBuilder:
    """Collects the nodes and constants of a model."""

    def __init__(self, opset: int, prefix: str) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        # Prevents name collisions when this graph is merged with another model.
        self._prefix = prefix

    def add_operations(
        self, operations: list[Operation], sources: list[str], result: str, rank: int
    ) -> None:
        """Add the nodes for `operations`, from the input names `sources` to the output `result`."""
        names = list(sources)
        if operations[len(sources) - 1].name == "groups":
            names[-1] = self._add_node("Reshape", names[-1:], [-1] + [1] * (rank - 1))
        for operation in operations[len(sources) :]:
            names.append(
                self._translate_operation(operation, [names[i] for i in operation.inputs], rank)
            )
        self.nodes.append(helper.make_node("Identity", names[-1:], [result], f"normserve/{result}"))

    def _translate_operation(self, operation: Operation, inputs: list[str], rank: int) -> str:
        name, _, dtype, argument = operation
        match name:
            case "constant":
                return self._add_constant(argument)
            case "astype":
                return self._add_node("Cast", inputs, to=helper.np_dtype_to_tensor_dtype(dtype))
            case "sum" | "max":
                return self._add_reduction(name, inputs, argument)
            case "cumsum":
                return self._add_node("CumSum", inputs, argument)
            case "take_along_axis":
                return self._add_node("GatherElements", inputs, axis=argument)
            case "sort":
                return self._add_sort(inputs[0], argument, rank)
            case "transpose":
                return self._add_node("Transpose", inputs, perm=argument)
            case "flip":
                return self._add_node(
                    "Slice", inputs, [-1], [np.iinfo(np.int64).min], argument, [-1]
                )
            case "crop":
                return self._add_node("Slice", inputs, [0], [-1], argument)
            case "pick":
                return self._add_node("Gather", inputs, argument[1], axis=argument[0])
            case "pad":
                return self._add_node(
                    "Pad", inputs, [i - rank in argument for i in range(2 * rank)]
                )
        return self._add_node(_OPERATORS[name], inputs)

    def _add_reduction(self, name: str, inputs: list[str], axes: tuple[int, ...]) -> str:
        operator, min_opset = _REDUCTIONS[name]
        if self.opset < min_opset:
            return self._add_node(operator, inputs, axes=axes)
        return self._add_node(operator, inputs, axes)

    def _add_sort(self, x: str, axes: tuple[int, ...], rank: int) -> str:
        """Move `axes` last, flatten them, and sort them ascending with TopK."""
        order = [axis for axis in range(rank) if axis not in axes] + list(axes)
        size = self._add_node(
            "ReduceProd", [self._add_node("Gather", [self._add_node("Shape", [x])], axes)]
        )
        # In a Reshape, 0 copies the input's length.
        leading_shape = self._add_constant(
            np.array([axis in axes for axis in order[:-1]], np.int64)
        )
        shape = self._add_node("Concat", [leading_shape, size], axis=0)
        flattened = self._add_node("Reshape", [self._add_node("Transpose", [x], perm=order), shape])
        sorted_name = self._add_node("TopK", [flattened, size], largest=0)
        self.nodes[-1].output.append(f"{sorted_name}/places")
        return self._add_node("Transpose", [sorted_name], perm=np.argsort(order).tolist())

    def _add_constant(self, values: Array) -> str:
        name = f"{self._prefix}/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(values, name))
        return name

    def _add_node(
        self, operator: str, inputs: list[str], *integer_inputs: ArrayLike, **attributes: Any
    ) -> str:
        """Add a node and return its name. `integer_inputs` are appended as int64 constants."""
        name = f"{self._prefix}/{operator}{len(self.nodes)}"
        inputs = inputs + [
            self._add_constant(np.array(values, np.int64)) for values in integer_inputs
        ]
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name


_MIN_OPSET, _DEFAULT_OPSET, _BFLOAT16_OPSET, _MAX_RANK = 11, 13, 13, 32
_UNSET = MemberValues()


def build_model(
    normalizer: Normalizer,
    *,
    direction: Direction = "apply",
    member: str | None = None,
    input_dtype: MemberValues = _UNSET,
    rank: MemberValues = _UNSET,
    opset: int = _DEFAULT_OPSET,
) -> ModelProto:
    if not _MIN_OPSET <= opset <= defs.onnx_opset_version():
        raise InvalidSpec(
            f"opset must be from {_MIN_OPSET} to {defs.onnx_opset_version()}, but is {opset}."
        )
    selected = normalizer if member is None else normalizer.member(member)
    input_name, output_name = (
        ("raw", "normalized") if direction == "apply" else ("normalized", "raw")
    )
    members = selected.get_members(input_name)
    outputs = {
        name: output_name if part is selected else f"{name}_{output_name}"
        for name, part in members.items()
    }
    if not members or not members.keys().isdisjoint(outputs.values()):
        raise NotExportable(
            "The multi is empty, or a member's name equals an output name. Export each member "
            "with member=."
        )
    dtypes, ranks = input_dtype.resolve("input_dtype", members), rank.resolve("rank", members)

    graph, inputs, results = GraphBuilder(opset, f"normserve/{direction}"), [], []
    groups = {}
    for name, part in members.items():
        source = parse_dtype(dtypes[name] or FLOAT32)
        prefix = "" if part is selected else f"{name}_"
        with prefix_member_errors(name) if prefix else nullcontext():
            if ranks[name] is not None and not 1 <= ranks[name] <= _MAX_RANK:
                raise InvalidSpec(f"rank must be from 1 to {_MAX_RANK}, but is {ranks[name]}.")
            input_shape, output_shape = part.get_shapes(direction, ranks[name])
            operations = trace_normalizer(part, direction, len(input_shape), source, REWRITES)
            target = operations[-1].dtype
            if BFLOAT16 in (source, target) and opset < _BFLOAT16_OPSET:
                raise NotExportable(f"bfloat16 needs opset={_BFLOAT16_OPSET} or later.")
        member_inputs = [_make_value_info(name, source, input_shape, prefix)]
        if direction == "revert" and part.takes_context:
            member_inputs.append(
                _make_value_info(
                    f"{prefix}context", source, part.get_context_shape(input_shape), prefix
                )
            )
        if part.groups is not None:
            member_inputs.append(
                _make_value_info(f"{prefix}groups", np.dtype(np.int64), input_shape[:1], prefix)
            )
            groups[member_inputs[-1].name] = part.groups.tolist()
        graph.add_operations(
            operations, [value.name for value in member_inputs], outputs[name], len(input_shape)
        )
        inputs += member_inputs
        results.append(_make_value_info(outputs[name], target, output_shape, prefix))

    if len({value.name for value in inputs}) < len(inputs):
        raise NotExportable(
            "A member's name equals an input name of another member. Export each member with "
            "member=."
        )
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, f"normserve {direction}", inputs, results, graph.constants),
        opset_imports=opsets,
        # The default, which is the latest IR version, would exclude older runtimes.
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="normserve",
        producer_version=__version__,
    )
    metadata = {"digest": normalizer.digest}
    raw = {name: part.input_columns for name, part in members.items() if part.columns}
    normalized = {name: part.output_columns for name, part in members.items() if part.columns}
    input_columns, output_columns = (raw, normalized) if direction == "apply" else (normalized, raw)
    if input_columns:
        metadata["columns"] = json.dumps(input_columns)
    if output_columns != input_columns:
        metadata["output_columns"] = json.dumps(output_columns)
    if groups:
        metadata["groups"] = json.dumps(groups)
    helper.set_model_props(
        model, {f"normserve.{direction}.{key}": metadata[key] for key in metadata}
    )
    return model


def _make_value_info(name: str, dtype: DType, shape: Shape, axis_prefix: str) -> ValueInfoProto:
    # Symbolic axes of one name must have equal lengths, which those of different members need not.
    axes = [axis if isinstance(axis, int) else axis_prefix + axis for axis in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), axes)
