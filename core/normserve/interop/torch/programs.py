"""Converts a traced formula to plain values that `torch.compile` supports, and runs it in torch."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from normserve.data.dtypes import Array, DType, parse_dtype
from normserve.data.features import Shape
from normserve.data.layout import Ints
from normserve.data.transform_options import Direction
from normserve.errors import InvalidSpec, NotRevertible
from normserve.interop.tracer import Operation, trace_normalizer
from normserve.normalizer import Normalizer


def _pad_axis(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    # The widths come in pairs, from the last axis backwards.
    return torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - axes[0]) + [0, 1])


def _select_indices(x: Tensor, argument: tuple[int, tuple[int, ...]]) -> Tensor:
    axis, indices = argument
    return x.index_select(axis, torch.tensor(indices, device=x.device))


def _sort_samples(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Move `axes` last, flatten them into the last axis, sort that, and move them back."""
    trailing_axes = tuple(range(-len(axes), 0))
    sorted_values = x.movedim(axes, trailing_axes).flatten(trailing_axes[0]).sort().values
    return sorted_values.unflatten(-1, (*[1] * (len(axes) - 1), sorted_values.shape[-1])).movedim(
        trailing_axes, axes
    )


# Each takes the operation's inputs, and then its argument if it has one.
OPERATORS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "power": torch.pow,
    "negative": torch.neg,
    # torch.abs has a gradient of 0 at 0, which is wrong for a function that is mirrored there.
    "absolute": lambda x: torch.where(x < 0, -x, x + 0) if x.requires_grad else x.abs(),
    "floor": lambda x: x.detach().floor(),
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "arcsinh": torch.asinh,
    "sinh": torch.sinh,
    "less": torch.lt,
    "greater": torch.gt,
    "equal": torch.eq,
    "where": torch.where,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "take": lambda table, indices: table[indices],
    "astype": lambda x, dtype: x.to(dtype),
    "sum": lambda x, axes: x.sum(axes, keepdim=True),
    "max": lambda x, axes: x.amax(axes, keepdim=True),
    "cumsum": torch.cumsum,
    "sort": _sort_samples,
    "take_along_axis": lambda x, indices, axis: x.gather(axis, indices),
    "pick": _select_indices,
    "transpose": torch.permute,
    "flip": torch.flip,
    "crop": lambda x, axes: x.narrow(axes[0], 0, x.shape[axes[0]] - 1),
    "pad": _pad_axis,
}

# For the operators whose derivative depends on the data: a function of the result and the operands
# that is finite wherever the derivative is.
_SLOPE_INDICATORS: dict[str, Callable[..., Tensor]] = {
    "multiply": lambda y, a, b: y,
    "divide": lambda y, a, b: y / b,
    "power": lambda y, a, b: y + a ** (b - 1),
    "sqrt": lambda y, x: y + 1 / y,
    "exp": lambda y, x: y,
    "expm1": lambda y, x: y,
    "log": lambda y, x: y,
    "log1p": lambda y, x: y,
    "arcsinh": lambda y, x: y,
    "sinh": lambda y, x: y,
}


def compute_operation(name: str, operands: list[Any]) -> Tensor:
    """Return the operation `name` on `operands`, with a gradient of 0 where it would not be finite.

    A formula computes both branches of a `where`. The unselected branch gets a gradient of 0, but 0
    times an infinite derivative is NaN. So at those elements the operands are replaced by 1.
    """
    operator = OPERATORS[name]
    if name not in _SLOPE_INDICATORS or not any(operand.requires_grad for operand in operands):
        return operator(*operands)
    detached = [operand.detach() for operand in operands]
    result = operator(*detached)
    is_smooth = _SLOPE_INDICATORS[name](result, *detached).isfinite()
    smooth = operator(*[torch.where(is_smooth, operand, 1) for operand in operands])
    return torch.where(is_smooth, smooth, result)


# The key of a program: the direction, and the rank and dtype of the input.
type Signature = tuple[Direction, int, torch.dtype]

_PRETRACED_DTYPES = (torch.float32, torch.float64, torch.int64, torch.uint8)


class Instruction(NamedTuple):
    """An operation without NumPy's types. A constant has become a `buffer` or a `literal`."""

    name: str
    inputs: tuple[int, ...]
    arguments: tuple[Any, ...]
    # The indices of earlier results that no later instruction reads, which can be freed.
    released_inputs: tuple[int, ...]


class Program(NamedTuple):
    """The formula for one direction, rank and dtype, with its input shape."""

    shape: Shape
    # The axes along which the context may have any length, or None if there is no context.
    context_axes: Ints | None
    instructions: tuple[Instruction, ...]


class ProgramCache:
    """The programs of a normalizer of one tensor."""

    def __init__(self, normalizer: Normalizer) -> None:
        # Rebuilt from the spec, so that a model holds no summary of the data and no watcher.
        spec = {key: value for key, value in normalizer.get_settings().items() if key != "kind"}
        self.normalizer = type(normalizer).from_spec(spec)
        traces = dict(self._trace_default_signatures())
        tables = {
            _hash_table(operation.argument): operation.argument
            for operations in traces.values()
            for operation in operations
            if operation.name == "constant" and operation.argument.ndim
        }
        self._buffer_names = {key: f"table{index}" for index, key in enumerate(tables)}
        # The flat values that a module must hold as buffers. Other ranks only reshape them.
        self.tables = {self._buffer_names[key]: table.ravel() for key, table in tables.items()}
        self._pretraced = {key: self._build_program(key, trace) for key, trace in traces.items()}
        self._lazily_traced: dict[Signature, Program] = {}

    def get_group_rows(self, groups: object) -> Array:
        return self.normalizer.group_rows(groups)

    def get(self, signature: Signature) -> Program:
        # torch compares a pretraced program by value, so normalizers that differ only in their
        # parameters share compiled code. For any other program, it compiles each module again.
        return (
            self._pretraced[signature]
            if signature in self._pretraced
            else _get_lazy_program(self, *signature)
        )

    def _trace_default_signatures(self) -> Iterator[tuple[Signature, list[Operation]]]:
        """Yield the formula at its default rank, for dtypes that cover each working precision."""
        for direction, dtype in product(get_args(Direction.__value__), _PRETRACED_DTYPES):
            source = _to_numpy_dtype(dtype)
            if source.kind != "f" and self.normalizer.get_result_dtype(direction, source) == source:
                # An integer result may be unsupported, which must not prevent the float ones.
                continue
            with suppress(NotRevertible):
                signature = direction, len(self.normalizer.get_shapes(direction)[0]), dtype
                yield signature, self._trace(signature)

    def _trace(self, signature: Signature) -> list[Operation]:
        direction, rank, dtype = signature
        self.normalizer.get_shapes(direction, rank)  # Raises for an unsupported rank.
        return trace_normalizer(self.normalizer, direction, rank, _to_numpy_dtype(dtype), {})

    def _build_program(self, signature: Signature, operations: list[Operation]) -> Program:
        direction, rank, _ = signature
        shape, free_axes = self.normalizer.get_shapes(direction, rank)[0], None
        if any(operation.name == "context" for operation in operations):
            lengths = self.normalizer.get_context_shape(shape)
            free_axes = tuple(axis for axis in range(rank) if lengths[axis] != shape[axis])
        return Program(shape, free_axes, tuple(self._translate(operations)))

    def _translate(self, operations: list[Operation]) -> Iterator[Instruction]:
        last_use = {
            input_index: index
            for index, operation in enumerate(operations)
            for input_index in operation.inputs
        }
        for index, (name, inputs, dtype, argument) in enumerate(operations):
            arguments: tuple[Any, ...] = () if argument is None else (argument,)
            if name == "astype":
                arguments = (_to_torch_dtype(dtype),)
            elif name == "constant":
                buffer = self._buffer_names.get(_hash_table(argument))
                name, values = (
                    ("buffer", buffer) if buffer else ("literal", _to_flat_tuple(argument))
                )
                arguments = (values, _to_torch_dtype(dtype), argument.shape)
            released_inputs = tuple(
                {input_index for input_index in inputs if last_use[input_index] == index}
            )
            yield Instruction(name, inputs, arguments, released_inputs)


@torch.compiler.assume_constant_result
def _get_lazy_program(
    programs: ProgramCache, direction: Direction, rank: int, dtype: torch.dtype
) -> Program:
    """Return a program, traced on first use. `torch.compile` calls this without tracing NumPy."""
    if (signature := (direction, rank, dtype)) not in programs._lazily_traced:
        programs._lazily_traced[signature] = programs._build_program(
            signature, programs._trace(signature)
        )
    return programs._lazily_traced[signature]


def run_program(program: Program, inputs: Sequence[Tensor], module: torch.nn.Module) -> Tensor:
    """Run `program` on `inputs`: the data, any context and any groups. `module` has the tables."""
    results: list[Any] = []
    pending_inputs = list(inputs)
    for name, input_indices, arguments, released_inputs in program.instructions:
        if name in ("input", "context"):
            results.append(pending_inputs.pop(0))
        elif name == "groups":
            results.append(pending_inputs.pop(0).reshape([-1] + [1] * (arguments[0] - 1)))
        elif name == "buffer":
            results.append(_get_table_buffer(module, *arguments))
        elif name == "literal":
            results.append(_create_literal(inputs[0].device, *arguments))
        else:
            results.append(
                compute_operation(name, [*[results[index] for index in input_indices], *arguments])
            )
        for index in released_inputs:
            results[index] = None
    result: Tensor = results[-1]
    return result


def _to_torch_dtype(dtype: DType) -> torch.dtype:
    torch_dtype: torch.dtype = getattr(torch, dtype.name)
    return torch_dtype


def _to_numpy_dtype(dtype: torch.dtype) -> DType:
    return parse_dtype(str(dtype).removeprefix("torch."))


def _get_table_buffer(
    module: torch.nn.Module, name: str, dtype: torch.dtype, shape: Ints
) -> Tensor:
    table: Tensor = getattr(module, name)
    if table.dtype != dtype:
        raise InvalidSpec(
            f"The module's buffer {name} was cast from {dtype} to {table.dtype}, which loses "
            "precision of the parameters. Exclude this module from the code that casts buffers."
        )
    return table.view(shape)


def _create_literal(
    device: torch.device, values: tuple[float, ...], dtype: torch.dtype, shape: Ints
) -> Tensor:
    if len(values) == 1:  # Filling needs no copy from the host.
        return torch.full(shape, values[0], dtype=dtype, device=device)
    return torch.tensor(values, dtype=dtype, device=device).view(shape)


def _to_flat_tuple(table: Array) -> tuple[float, ...]:
    return tuple(table.ravel().tolist())


def _hash_table(table: Array) -> tuple[str, bytes]:
    return table.dtype.name, hashlib.sha256(table.tobytes()).digest()
