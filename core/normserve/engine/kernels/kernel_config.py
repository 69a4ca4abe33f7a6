"""The configuration of the affine kernel, as integers that it can branch on."""

from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

from normserve.data.dtypes import DTYPES, FLOAT32, FLOAT64, DType

# A `KernelConfig` encodes a dtype as its index in this tuple.
REAL_DTYPES = tuple(dtype for dtype in DTYPES.values() if dtype.kind != "c")
# The rows of a parameter table. The last exists only if there are passthrough columns.
CENTER, SCALE, GAIN, SHIFT, PASSTHROUGH = range(5)


class AccessPattern(IntEnum):
    """The memory access pattern of a line."""

    DENSE = 0
    STRIDED = 1
    # Every third byte: one channel of RGB pixels.
    EVERY_THIRD = 2
    # All elements have the same address.
    BROADCAST = 3
    # Each feature has an extra byte offset, which reorders the columns.
    REORDERED = 4


class KernelConfig(NamedTuple):
    """The options of the affine kernel: integers in a plan, run-time values in the general loop."""

    source: Any
    target: Any
    # A bit mask of the table rows that vary along a line.
    varying_rows: Any
    divides: Any = False
    # Whether there is a gain or a shift.
    gains: Any = False
    clips: Any = False
    source_access: Any = AccessPattern.DENSE
    target_access: Any = AccessPattern.DENSE
    is_byte_swapped: Any = False
    clips_input: Any = False
    has_passthrough: Any = False
    # The itemsize of the mask, or 0 without a mask.
    mask_itemsize: Any = 0
    mask_access: Any = AccessPattern.DENSE

    def can_replace(self, other: KernelConfig) -> bool:
        """Return whether this config gives the same bits as `other`, possibly with no-op steps."""
        widened = other._replace(
            varying_rows=other.varying_rows | self.varying_rows,
            divides=other.divides or self.divides,
            gains=other.gains or self.gains,
            clips=other.clips or self.clips,
        )
        # If no row varies, the table may be shorter than the line.
        return widened == self and bool(self.varying_rows) == bool(other.varying_rows)


def _create_configs(
    pairs: str, varying: list[tuple[int, ...]], source_accesses: list[AccessPattern], **steps: bool
) -> list[KernelConfig]:
    """Return the product of the arguments. `pairs` is like `uint8>float32 int32>float32`."""
    codes = [
        [REAL_DTYPES.index(DTYPES[name]) for name in pair.split(">")] for pair in pairs.split()
    ]
    return [
        KernelConfig(source, target, sum(1 << row for row in rows), source_access=access, **steps)
        for (source, target), rows, access in product(codes, varying, source_accesses)
    ]


_APPLY, _REVERT = [(), (CENTER, SCALE)], [(), (GAIN, SHIFT)]
_DENSE, _DENSE_OR_STRIDED = [AccessPattern.DENSE], [AccessPattern.DENSE, AccessPattern.STRIDED]
_SINGLE, _HALF = "uint8>float32 float32>float32", "uint8>float16 uint8>bfloat16"
_INTEGERS = "int32>float32 uint32>float32 int64>float32"
_NARROWING, _WIDENING = "float64>float32 float64>uint8", "uint8>float64 float32>float64"
_ALL_STEPS = {"divides": True, "gains": True, "clips": True}

# Per working precision, the configs that get a specialized, branch-free loop.
SPECIALIZED_CONFIGS = {
    FLOAT32: [
        *_create_configs(_SINGLE, _APPLY, _DENSE_OR_STRIDED, divides=True),
        *_create_configs(_HALF, _APPLY, _DENSE, divides=True),
        *_create_configs(f"uint8>float32 {_HALF}", [()], [AccessPattern.EVERY_THIRD], divides=True),
        *_create_configs(_SINGLE, _APPLY, _DENSE, **_ALL_STEPS),
    ],
    FLOAT64: [
        *_create_configs(
            f"{_SINGLE} float32>uint8 float64>float64", _REVERT, _DENSE_OR_STRIDED, gains=True
        ),
        *_create_configs(f"{_NARROWING} {_WIDENING}", _REVERT, _DENSE, gains=True),
        *_create_configs("float32>float32", [(GAIN, SHIFT)], _DENSE, gains=True, clips_input=True),
        # An apply whose division is folded into the gain.
        *_create_configs(
            f"{_SINGLE} {_INTEGERS} float64>float32", [(CENTER, GAIN)], _DENSE, gains=True
        ),
        *_create_configs(_NARROWING, _REVERT, [AccessPattern.STRIDED], gains=True),
        *_create_configs(
            "float32>float32 float64>float32", [(CENTER, GAIN)], [AccessPattern.STRIDED], gains=True
        ),
        *_create_configs(_INTEGERS, [()], _DENSE, gains=True),
        *_create_configs("float64>float64", _APPLY, _DENSE_OR_STRIDED, divides=True),
        *_create_configs(_WIDENING, _APPLY, _DENSE, divides=True),
        *_create_configs("float64>float64", _APPLY, _DENSE, **_ALL_STEPS),
    ],
}


def find_specialized_loop(config: KernelConfig, work_dtype: DType) -> int:
    """Return the index in `SPECIALIZED_CONFIGS` that can run `config`, or -1 if there is none."""
    return next(
        (
            index
            for index, specialized in enumerate(SPECIALIZED_CONFIGS[work_dtype])
            if specialized.can_replace(config)
        ),
        -1,
    )
