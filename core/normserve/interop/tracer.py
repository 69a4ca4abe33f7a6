"""Traces a normalizer's formula into a flat list of primitive operations, for the exporters.

The steps run on a `TracedArray`, which records each NumPy call instead of computing it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from normserve.data.dtypes import Array, DType
from normserve.data.transform_options import Direction
from normserve.engine.form import Form, Move, prepare
from normserve.engine.samples.context import ContextForm
from normserve.errors import NotExportable
from normserve.normalizer import Normalizer

Rewrites = Mapping[Any, Callable[..., Any]]

# These are recorded by their NumPy names, with operands that were cast to one dtype.
_UFUNCS = {
    *(np.add, np.subtract, np.multiply, np.divide, np.power, np.negative, np.absolute, np.floor),
    *(np.sqrt, np.exp, np.log, np.log1p, np.expm1, np.arcsinh, np.sinh),
    *(np.less, np.greater, np.equal),
}
_LOGICAL_OPERATIONS = {np.bitwise_and: "and", np.bitwise_or: "or", np.invert: "not"}


class Operation(NamedTuple):
    """One primitive. Besides `_UFUNCS` and `_LOGICAL_OPERATIONS`, the names are:

    `input`; `constant`, whose argument is an array; `astype`, `where` and `take`; `sum` and `max`
    over the axes in the argument, which are kept with a length of 1; and the names of a `Move`,
    whose argument is its axes. The argument of `pick` is its axis and the indices that it selects.

    A formula of windows also has `context`, the second input, with the first one's dtype and rank;
    `cumsum` and `take_along_axis`, whose argument is the axis; and `sort`. That sorts all values
    over the axes in its argument, none of them NaN, ascending along the last of those axes, and
    gives the others a length of 1.

    A per-group formula has `groups`, the last input: a vector of int64 row indices, which it
    broadcasts along axis 0 of the rank in its argument.
    """

    name: str
    # The indices of earlier operations in the list.
    inputs: tuple[int, ...]
    dtype: DType
    argument: Any = None


def trace_normalizer(
    normalizer: Normalizer, direction: Direction, rank: int, source: DType, rewrites: Rewrites
) -> list[Operation]:
    """Return the operations of `normalizer` for inputs of `rank` and dtype `source`.

    The last one is the result. `rewrites` expands the ufuncs that the exporter lacks into other
    NumPy calls.
    """
    target = normalizer.get_result_dtype(direction, source)
    formula = normalizer.build_formula(direction, rank)
    marker_form = _get_marker_form(normalizer, rank, source)
    if marker_form is not None and direction == "apply":
        formula = (marker_form, *formula)
    work_dtype, steps = prepare(formula, source, target)
    if target.kind in "biu" and (steps or target != source):
        raise NotExportable(
            "A graph cannot raise an error for NaN, so it would cast NaN to an arbitrary "
            f"{target.name}. Export it with a float dtype."
        )
    operations = [Operation("input", (), source)]
    x: Any = TracedArray(operations, {**_REWRITES, **rewrites}, 0)
    needs_context = any(isinstance(step, ContextForm) for step in steps)
    context = x.record_operation("context", [], source) if needs_context else None
    rows, valid_mask = _trace_group_rows(normalizer, x, rank)
    with np.errstate(all="ignore"):
        if context is not None and marker_form is not None:
            context = _replace_context_markers(context, marker_form)
        for step in steps:
            if isinstance(step, Move):
                argument = (*step.axes, step.places) if step.name == "pick" else step.axes
                x = x.record_operation(step.name, [x], x.dtype, argument)
            elif isinstance(step, ContextForm):
                x = step.run(x.astype(work_dtype), _trace_context_statistics(step, context, rows))
            else:
                x = step.run(x.astype(work_dtype), step.table_at(step.table, rows))
        x = x if valid_mask is None else np.where(valid_mask, x, np.nan)
    x.record_operation("astype", [x], target)
    return operations


def _get_marker_form(normalizer: Normalizer, rank: int, source: DType) -> Form | None:
    """Return the step that replaces the markers of `na` in an input to apply, if there are any."""
    if normalizer.na is None:
        return None
    declared_shape, _ = normalizer.get_shapes("apply", rank)
    shape = tuple(length if isinstance(length, int) else 1 for length in declared_shape)
    return normalizer.create_marker_form(normalizer.na, shape, source, None)


def _replace_context_markers(context: Any, marker_form: Form) -> Any:
    """Return `context` with its markers replaced by NaN. A float context keeps its dtype."""
    dtype = context.dtype if context.dtype.kind == "f" else np.dtype(np.float64)
    return marker_form.run(context.astype(dtype), marker_form.table.astype(dtype))


def _trace_group_rows(normalizer: Normalizer, x: Any, rank: int) -> tuple[Any, Any]:
    """Return the parameter row indices, and a mask of known groups if unseen ones must give NaN."""
    if not (group_count := normalizer.group_count):
        return None, None
    if 0 in normalizer.get_unsplittable_axes((0,) * rank):
        raise NotExportable(
            f"Groups are along axis 0, which is a feature axis for data of rank {rank}."
        )
    rows = x.record_operation("groups", [], np.dtype(np.int64), rank)
    valid_mask = (rows > -1) & (rows < group_count)
    parameter_rows = np.where(valid_mask, rows, group_count)
    return parameter_rows, None if normalizer.allows_unseen_groups else valid_mask


def _trace_context_statistics(step: ContextForm, context: Any, rows: Any) -> Any:
    window = context.astype(np.float64)
    for preceding_step in step.prepare_preceding_steps(context.dtype):
        window = preceding_step.run(window, preceding_step.table_at(preceding_step.table, rows))
    return step.align_to_data(*step.compute_center_and_scale(window, step.axes))


def _raise_unsupported(call: str) -> NoReturn:
    raise NotExportable(f"The formula uses {call}, which cannot be exported.")


class TracedArray(NDArrayOperatorsMixin):
    """The result of one operation. An in-place write rebinds it to a later operation."""

    def __init__(self, operations: list[Operation], rewrites: Rewrites, index: int) -> None:
        self._operations, self._rewrites, self._index = operations, rewrites, index
        self.dtype = operations[index].dtype

    def record_operation(
        self, name: str, inputs: list[Any], dtype: DType, argument: Any = None
    ) -> Any:
        indices = tuple(operand._index for operand in inputs)
        self._operations.append(Operation(name, indices, dtype, argument))
        return TracedArray(self._operations, self._rewrites, len(self._operations) - 1)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        if dtype == self.dtype:
            return TracedArray(self._operations, self._rewrites, self._index) if copy else self
        return self.record_operation("astype", [self], np.dtype(dtype))

    def take_from(self, table: Array) -> Any:
        return self.record_operation(
            "take", [self._to_traced(table, table.dtype), self.astype(np.int64)], table.dtype
        )

    def clip(self, low: Any = None, high: Any = None, out: Any = None) -> TracedArray:
        # The NaN handling of a runtime's clip operator is unspecified.
        x = self
        for bound, is_beyond, open_end in ((low, np.less, -np.inf), (high, np.greater, np.inf)):
            if bound is not None and not (np.isscalar(bound) and bound == open_end):
                x = x._select(is_beyond(x, bound), bound, x)
        return x._assign_to(out)

    def sum(self, axis: Any, keepdims: bool = False) -> Any:
        numbers = self.astype(np.int64 if self.dtype.kind == "b" else self.dtype)
        return numbers.reduce("sum", axis, keepdims)

    def reduce(self, name: str, axis: Any, keepdims: bool) -> Any:
        if axis is None or not keepdims:
            _raise_unsupported(f"a {name} without axis and keepdims")
        return self.record_operation(name, [self], self.dtype, tuple(np.atleast_1d(axis).tolist()))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        [out] = options.pop("out", [None])
        if method != "__call__" or options or ufunc in self._rewrites:
            call = ufunc if method == "__call__" else (ufunc, method)
            name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            return self._apply_rewrite(call, name, inputs, options)._assign_to(out)
        common_dtype = _get_common_dtype(inputs)
        if ufunc not in (
            _LOGICAL_OPERATIONS
            if common_dtype.kind == "b" and ufunc in _LOGICAL_OPERATIONS
            else _UFUNCS
        ):
            _raise_unsupported(f"numpy.{ufunc.__name__}")
        *input_dtypes, output_dtype = ufunc.resolve_dtypes((*[common_dtype] * len(inputs), None))
        operands = list(map(self._to_traced, inputs, input_dtypes, strict=True))
        return self.record_operation(
            _LOGICAL_OPERATIONS.get(ufunc, ufunc.__name__), operands, output_dtype
        )._assign_to(out)

    def __array_function__(self, function: Any, _: Any, inputs: Any, options: Any) -> Any:
        if function is np.where and len(inputs) == 3:
            return self._select(*inputs)
        return self._apply_rewrite(function, function.__name__, inputs, options)

    def __setitem__(self, condition: Any, values: Any) -> None:
        if getattr(condition, "dtype", None) != np.dtype(bool) or not np.isscalar(values):
            _raise_unsupported("an assignment other than x[condition] = number")
        self._select(condition, values, self)._assign_to(self)

    def __getitem__(self, _: object) -> NoReturn:
        _raise_unsupported("indexing")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        _raise_unsupported("numpy.asarray, or a function from outside NumPy")

    def __bool__(self) -> NoReturn:
        _raise_unsupported("a branch on the data's values")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _raise_unsupported(f"ndarray.{name}")

    def _apply_rewrite(self, call: Any, name: str, inputs: Any, options: Any) -> Any:
        if call not in self._rewrites:
            _raise_unsupported(f"numpy.{name}" + "".join(f" with {key}=" for key in options))
        try:
            return self._rewrites[call](*inputs, **options)
        except TypeError:
            _raise_unsupported(f"numpy.{name} with these arguments")

    def _select(self, condition: Any, *choices: Any) -> Any:
        dtype = _get_common_dtype(choices)
        operands = [
            self._to_traced(condition, np.dtype(bool)),
            *(self._to_traced(x, dtype) for x in choices),
        ]
        return self.record_operation("where", operands, dtype)

    def _to_traced(self, value: Any, dtype: DType) -> Any:
        if isinstance(value, TracedArray):
            return value.astype(dtype)
        values = np.asarray(value, dtype)
        # A table that is read many times is recorded once.
        for index, operation in enumerate(self._operations if values is value else ()):
            if operation.argument is values:
                return TracedArray(self._operations, self._rewrites, index)
        return self.record_operation("constant", [], dtype, values)

    def _assign_to(self, out: Any) -> TracedArray:
        if out is None:
            return self
        if not isinstance(out, TracedArray):
            _raise_unsupported("a separate array as out")
        out._index = self.astype(out.dtype)._index
        return out


def _get_common_dtype(operands: Any) -> DType:
    return np.result_type(*(getattr(operand, "dtype", operand) for operand in operands))


def _trace_nanmax(x: Any, axis: Any, keepdims: bool = False) -> Any:
    """Return the maximum of `x` along `axis`, or NaN if all are NaN. `max` never receives NaN."""
    largest = np.where(x == x, x, -np.inf).reduce("max", axis, keepdims)  # type: ignore[attr-defined]
    return np.where((x == x).sum(axis, keepdims) > 0, largest, np.nan)


def _trace_cumsum(x: Any, axis: int) -> Any:
    x = x.astype(np.int64 if x.dtype.kind == "b" else x.dtype)
    return x.record_operation("cumsum", [x], x.dtype, axis)


# The NumPy calls that are expanded into other calls.
_REWRITES: Rewrites = {
    np.not_equal: lambda a, b: ~(a == b),
    np.less_equal: lambda a, b: (a < b) | (a == b),
    np.greater_equal: lambda a, b: (a > b) | (a == b),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.square: lambda x: x * x,
    np.sign: lambda x: np.where(x > 0, 1, np.where(x < 0, -1, x)),
    np.hypot: lambda a, b: np.sqrt(a * a + b * b),
    np.maximum: lambda a, b: np.where((a > b) | (a != a), a, b),
    np.minimum: lambda a, b: np.where((a < b) | (a != a), a, b),
    np.clip: lambda x, low, high, out=None: x.clip(low, high, out),
    np.copyto: lambda x, values, where: np.where(where, values, x)._assign_to(x),  # type: ignore[attr-defined]
    np.sum: lambda x, axis, keepdims=False: x.sum(axis, keepdims),
    np.nansum: lambda x, axis, keepdims=False: np.where(x == x, x, 0).sum(axis, keepdims=keepdims),
    np.count_nonzero: lambda x, axis, keepdims=False: x.astype(bool).sum(axis, keepdims),
    np.take: lambda x, indices, axis: x.record_operation(
        "pick", [x], x.dtype, (axis, tuple(indices.tolist()))
    ),
    np.cumsum: _trace_cumsum,
    np.take_along_axis: lambda x, indices, axis: x.record_operation(
        "take_along_axis", [x, indices], x.dtype, axis
    ),
    (np.fmax, "reduce"): _trace_nanmax,
    (np.fmin, "reduce"): lambda x, axis, keepdims=False: -_trace_nanmax(-x, axis, keepdims),
}
