"""One step of a recipe, and the axes and columns that samplewise steps require."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from normserve.data.dtypes import Array
from normserve.data.layout import Ints
from normserve.data.transform_options import Direction
from normserve.engine.form import Form
from normserve.kinds.samplewise import SamplewiseKind
from normserve.normalizer import Normalizer


class Step(NamedTuple):
    """A normalizer inside a recipe, and the input columns that it works on."""

    # For example, `branch 2, step 1 (fill)`.
    label: str
    normalizer: Normalizer
    # In the order of the step's parameters. -1 disables the step for a column.
    column_indices: Array
    # For a grouped step: returns the forms that replace those of `normalizer`.
    get_group_forms: Callable[[Direction], tuple[Form, ...]] | None = None
    # For a quantile step: returns the form that runs before it in apply, if it needs one.
    get_snap_form: Callable[[], Form | None] | None = None

    @property
    def is_samplewise(self) -> bool:
        """Whether its result for one value depends on the other values of the sample."""
        return isinstance(self.normalizer, SamplewiseKind)

    @property
    def takes_context(self) -> bool:
        """Whether its revert needs the window that was applied."""
        return self.is_samplewise and self.normalizer.takes_context


def collect_sample_axes(steps: Iterable[Step], shape: Ints) -> Ints:
    """Return the axes of `shape` that the samplewise `steps` reduce over."""
    normalizers = (step.normalizer for step in steps if step.is_samplewise)
    return tuple(
        axis for normalizer in normalizers for axis in normalizer.get_unsplittable_axes(shape)
    )


def find_required_columns(steps: Sequence[Step], is_output: Array) -> Array:
    """Return a mask of the columns that `steps` read to compute those in `is_output`."""
    is_required = is_output.copy()
    for step in steps[::-1]:
        if step.is_samplewise and is_required[step.column_indices].any():
            is_required[step.column_indices] = True
    return is_required
