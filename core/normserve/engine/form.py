"""The steps that a formula is made of. The engine, drift and the exporters all read them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from normserve.data.blocks import BLOCK_SIZE
from normserve.data.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    Floats,
    is_exact_in_float32,
)
from normserve.data.layout import NEW_AXIS, Ints, Layout
from normserve.engine.rounding import UNKNOWN_BOUND, RoundingBound
from normserve.engine.sample_statistics import Rule

type Bounds = tuple[float, float]

UNBOUNDED: Bounds = (-math.inf, math.inf)


class Move(NamedTuple):
    """A step that moves elements and computes nothing. The engine folds it into its strides."""

    # `pad` appends zeros along an axis, one deep, and `crop` takes them off.
    name: Literal["transpose", "flip", "pad", "crop", "pick"]
    # The new order of a transpose, and otherwise the one axis.
    axes: Ints
    # The indices that a `pick` takes along its axis. It has no view, and cannot be undone.
    places: Ints = ()

    def undone(self) -> Move:
        if self.name == "transpose":
            return Move(self.name, tuple(np.argsort(self.axes).tolist()))
        return (
            self
            if self.name == "flip"
            else Move("crop" if self.name == "pad" else "pad", self.axes)
        )

    def view(self, layout: Layout) -> Layout:
        """Return the layout after the move. That of a pad is new memory, and no view."""
        if self.name == "transpose":
            return layout.permute_axes(self.axes)
        if self.name == "pad":
            return Layout.create(tuple(n + (i in self.axes) for i, n in enumerate(layout.shape)))
        return layout.slice_axis(
            self.axes[0], slice(None, None, -1) if self.name == "flip" else slice(-1)
        )


@dataclass(frozen=True, eq=False)
class Form(ABC):
    """A step that computes each element, with parameters for each feature."""

    # Whether it needs the group of each row, as `table_at` takes it.
    takes_rows: ClassVar[bool] = False

    # The parameters, stacked along a first axis.
    table: Floats
    _: KW_ONLY
    clip: Bounds = UNBOUNDED
    input_clip: Bounds = UNBOUNDED
    # Names the step and the feature for an error in this column.
    blame: Callable[[int], str] | None = None

    @property
    def core(self) -> Form:
        """The step that computes: this one, unless it only says where another one runs."""
        return self

    @property
    def feature_shape(self) -> Ints:
        return self.table.shape[1:]

    def take(self, features: Array) -> Self:
        """Return the form of some features along the last feature axis."""
        return replace(self, table=self.table[..., features])

    def along(self, axes: Ints, rank: int) -> Self:
        """Return the form with its features on these axes, shaped to broadcast against data."""
        table = self.table.reshape(self.table.shape + (1,) * (rank - len(axes)))
        moved = np.moveaxis(table, range(1, len(axes) + 1), [axis + 1 for axis in axes])
        return replace(self, table=moved)

    def rearranged(self, order: Ints) -> Self:
        """Return the form for data whose axes are rearranged as by `Layout.rearranged`."""
        table = self.table.transpose(0, *(axis + 1 for axis in order if axis != NEW_AXIS))
        new = [place + 1 for place, axis in enumerate(order) if axis == NEW_AXIS]
        return replace(self, table=np.expand_dims(table, tuple(new)) if new else table)

    def for_source(self, source: DType) -> Self:
        """Return the form for data that came in this dtype."""
        return self

    def table_at(self, table: Any, rows: Array) -> Any:
        """Return the parameters for data in these groups, whose numbers broadcast against it."""
        return table

    def rounding(self, before: RoundingBound, table: Array) -> RoundingBound:
        """Return the error after this step in float32. `table` is its own, with flat features."""
        return UNKNOWN_BOUND

    def estimate_error(self, results: Floats) -> Floats:
        """Return a bound on any implementation's error in `results`, in unit roundoffs."""
        # Vectorized math libraries are accurate to 4 ulp.
        return 8 * np.abs(results)

    @abstractmethod
    def run(self, x: Array, table: Array) -> Array:
        """Overwrite `x` with its result and return it. `table` holds the parameters for `x`."""


@dataclass(frozen=True, eq=False)
class FunctionForm(Form):
    """A step of NumPy code. It gets float64 blocks, and parameters that broadcast against them."""

    function: Callable[..., Array]
    # The memory that the function itself holds on to.
    held_bytes: int = 0
    # Whether the function also takes `source`, the dtype that the data came in.
    takes_source: bool = False
    # The most values that it gets at once, which bounds the memory of its temporaries.
    block_size: int = BLOCK_SIZE // 4

    @staticmethod
    def of(function: Callable[..., Array], *parameters: ArrayLike) -> FunctionForm:
        return FunctionForm(np.array(np.broadcast_arrays(*parameters), np.float64), function)

    def for_source(self, source: DType) -> Self:
        if not self.takes_source:
            return self
        return replace(self, function=partial(self.function, source=source))

    def run(self, x: Array, table: Array) -> Array:
        if self.input_clip != UNBOUNDED:
            x.clip(*self.input_clip, out=x)
        return self.function(x, *table).clip(*self.clip, out=x)


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleForm(FunctionForm):
    """A function of whole samples. It gets the axes that make one up, in place of parameters."""

    axes: Ints
    # The rule that the function follows, if it is one that the sample kernel knows.
    rule: Rule | None = None
    block_size: int = BLOCK_SIZE // 2

    def rearranged(self, order: Ints) -> Self:
        return replace(super().rearranged(order), axes=tuple(sorted(map(order.index, self.axes))))

    def run(self, x: Array, table: Array) -> Array:
        result = self.function(x, self.axes)
        return x if result is x and self.clip == UNBOUNDED else result.clip(*self.clip, out=x)


@dataclass(frozen=True, eq=False)
class AffineForm(Form):
    """The step `(x - center) / scale * gain + shift`, which runs on the compiled kernel."""

    # The working precision, where the kind dictates one.
    precision: DType | None = None

    @staticmethod
    def of(
        center: ArrayLike, scale: ArrayLike, gain: ArrayLike = 1.0, shift: ArrayLike = 0.0
    ) -> AffineForm:
        table = np.array(np.broadcast_arrays(center, scale, gain, shift), dtype=np.float64)
        # Adding -0.0 changes nothing at all, whereas adding 0.0 turns -0.0 into 0.0.
        table[3] = np.where(table[3] == 0, -0.0, table[3])
        return AffineForm(table)

    def run(self, x: Array, table: Array) -> Array:
        """Compute the step in plain NumPy, as the twin of the affine kernel."""
        if self.input_clip != UNBOUNDED:
            x.clip(*self.input_clip, out=x)
        for row, operation in self._operations:
            operation(x, table[row], out=x)
        # np.clip would be free to turn -0.0 into 0.0.
        for bound, beyond, open_end in zip(
            self.clip, (np.less, np.greater), UNBOUNDED, strict=True
        ):
            if bound != open_end:
                np.copyto(x, bound, where=beyond(x, bound))
        return x

    @cached_property
    def _operations(self) -> list[tuple[int, np.ufunc]]:
        """The rows of the table that change any bit, each with its operation."""
        neutral = np.array([0.0, 1.0, 1.0, -0.0], self.table.dtype)
        return [
            (row, operation)
            for row, operation in enumerate((np.subtract, np.divide, np.multiply, np.add))
            if self.table[row].tobytes() != neutral[row].tobytes() * self.table[row].size
        ]

    def inverse(self) -> AffineForm:
        center, scale, gain, shift = self.table
        undone = AffineForm.of(shift + 0.0, gain, scale, center)
        # In float32, adding the center back would cancel most digits of a small result.
        return replace(undone, precision=FLOAT64)

    def work_dtype(self, source: DType, target: DType) -> DType:
        """Return float32 if the result stays within 2e-5 * max(1, |y|), and otherwise float64."""
        if self.precision is not None:
            return self.precision
        return FLOAT32 if _is_narrow(source, target) and self._is_safe_in_float32() else FLOAT64

    def for_result(self, work: DType, target: DType) -> Self:
        """Fold the division into the gain, as in float64 it takes longer than the memory does.

        That is exact for a power of two. Otherwise it is done only for a narrower float, whose
        rounding hides it, and only without a shift, which could cancel all the other digits.
        """
        if work != FLOAT64:
            return self
        center, scale, gain, shift = self.table
        with np.errstate(all="ignore"):
            ratio = gain / scale
        is_hidden = (shift == 0) & (target in (FLOAT32, FLOAT16, BFLOAT16))
        # Were only some of the powers folded, there would be a gain to read besides the division.
        is_exact = np.all(np.frexp(scale)[0] == 0.5)
        folds = (is_hidden | is_exact) & (abs(ratio) > 1e-300) & (abs(ratio) < 1e300)
        table = [center, np.where(folds, 1.0, scale), np.where(folds, ratio, gain), shift]
        return replace(self, table=np.array(table))

    def rounding(self, before: RoundingBound, table: Array) -> RoundingBound:
        if self.precision is not None:
            return UNKNOWN_BOUND
        center, scale, gain, shift = np.abs(table)
        # The input is at most |center| + |y - shift| / slope, and the step rounds six times.
        slope, relative = gain / scale, before.relative + 6
        absolute = slope * (before.absolute + (before.relative + 1) * center) + relative * shift
        in_range = (scale > 1e-25) & (scale < 1e25) & (gain >= 1) & (gain < 1e25)
        absolute = np.where(in_range & ~np.asarray(before.is_scaled), absolute, np.inf)
        after = RoundingBound(absolute, relative, False, before.constants, True)
        return before.select_by_mask(
            (center == 0) & (table[1] == 1) & (table[2] == 1) & (shift == 0), after
        )

    def estimate_error(self, results: Floats) -> Floats:
        errors: Floats = 4 * (np.abs(results) + np.abs(self.table[3]))
        return errors

    def _is_safe_in_float32(self) -> bool:
        # With u = 2**-24, rounding costs at most u * (|center * gain / scale| + 6|shift| + 6|y|),
        # and 2e-5 is 335 u. The other bounds keep every step clear of overflow and underflow.
        center, scale, gain, shift = np.abs(self.table)
        with np.errstate(all="ignore"):
            accurate = center / scale * gain + 6 * shift <= 300
        in_range = (scale > 1e-25) & (scale < 1e25) & (gain >= 1) & (gain < 1e25)
        return bool(np.all(accurate & in_range))


type Formula = tuple[Form | Move, ...]


def prepare[Step: Form | Move](
    steps: Sequence[Step], source: DType, target: DType
) -> tuple[DType, list[Step]]:
    """Return the working precision for these dtypes, and the steps as every path computes them."""
    forms = [step for step in steps if isinstance(step, Form)]
    lone = forms[0] if len(forms) == 1 and isinstance(forms[0], AffineForm) else None
    work = lone.work_dtype(source, target) if lone else _work_dtype(forms, source, target)

    def prepared(step: Any) -> Any:
        if not isinstance(step, Form):
            return step
        if lone is None:
            return replace(step.for_source(source), table=step.table.astype(work, copy=False))
        with np.errstate(over="ignore"):
            clip, input_clip = map(
                tuple, np.array([lone.clip, lone.input_clip]).astype(work).tolist()
            )
            table = lone.for_result(work, target).table.astype(work, copy=False)
        return replace(lone, table=table, clip=clip, input_clip=input_clip)

    return work, list(map(prepared, steps))


def _is_narrow(source: DType, target: DType) -> bool:
    return is_exact_in_float32(source) and target in (FLOAT32, FLOAT16, BFLOAT16)


def _work_dtype(forms: Sequence[Form], source: DType, target: DType) -> DType:
    """Return float32 if the error of all the steps together keeps the tolerance."""
    if not forms or not _is_narrow(source, target):
        return FLOAT64
    rounding = RoundingBound()
    with np.errstate(all="ignore"):
        for form in forms:
            flat = form.table.reshape(len(form.table), math.prod(form.feature_shape))
            rounding = form.rounding(rounding, flat)
    return FLOAT32 if rounding.is_within_tolerance else FLOAT64
