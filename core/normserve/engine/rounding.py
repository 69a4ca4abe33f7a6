"""Per-feature bounds on the rounding error of a multi-step formula in float32."""

from typing import Any, NamedTuple

import numpy as np

from normserve.data.dtypes import Floats

UNIT_ROUNDOFF = 2.0**-24
# The tolerance of 2e-5 is 335 unit roundoffs. The rest is a margin for second-order terms.
_MAX_ERROR_UNITS = 300


class RoundingBound(NamedTuple):
    """The error of a value `y` is at most `UNIT_ROUNDOFF * (absolute + relative * |y|)`."""

    absolute: Any = 0.0
    relative: Any = 0.0
    # Whether each value is still an unmodified input, or one of `constants`.
    is_exact_input: Any = True
    # The fill values and bounds so far, whose rounding a function may magnify.
    constants: tuple[Floats, ...] = ()
    # Whether an affine step has run. Its overflow must be the result's, so no other may follow.
    is_scaled: Any = False

    @property
    def is_within_tolerance(self) -> bool:
        return bool(np.all(self.absolute + self.relative <= _MAX_ERROR_UNITS))

    def with_constants(self, *constants: Floats) -> RoundingBound:
        """Return the bound after a step that may replace values with `constants`."""
        too_large = np.any(
            [np.isfinite(constant) & (np.abs(constant) > 1e38) for constant in constants], axis=0
        )
        return self._replace(
            absolute=np.where(too_large, np.inf, self.absolute),
            relative=np.maximum(self.relative, 1),
            constants=self.constants + constants,
        )

    def select_by_mask(self, mask: Any, other: RoundingBound) -> RoundingBound:
        """Return this bound for the features in `mask`, and `other` for the rest."""
        return RoundingBound(
            np.where(mask, self.absolute, other.absolute),
            np.where(mask, self.relative, other.relative),
            np.where(mask, self.is_exact_input, other.is_exact_input),
            self.constants,
            np.where(mask, self.is_scaled, other.is_scaled),
        )


UNKNOWN_BOUND = RoundingBound(np.inf)
