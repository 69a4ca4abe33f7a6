"""The buffer layouts of one call, and the protocol of the passes that run on them."""

from dataclasses import dataclass, replace
from typing import Protocol

from normserve.data.dtypes import Array, DType
from normserve.data.layout import Ints, Layout
from normserve.engine.form import Form


class Pass(Protocol):
    """Reads one flat buffer and writes another."""

    @property
    def nbytes(self) -> int:
        """The memory that the pass retains."""

    @property
    def in_place(self) -> bool:
        """Whether source and target may be one buffer."""

    def run(self, source: Array, target: Array, mask: Array | None) -> None: ...


@dataclass(frozen=True, eq=False)
class Operands:
    """Layouts of equal shape that map input elements to output elements."""

    source: Layout
    target: Layout
    mask: Layout | None = None
    mask_dtype: DType | None = None
    # With named columns: their axis, the input index of each output column, and a mask of the
    # passthrough columns. With an `order`, source and target may differ in width. Entries beyond
    # the target's width are columns that only a per-sample step reads.
    column_axis: int = 0
    order: Array | None = None
    passthrough_mask: Array | None = None
    # The current position of the original axis 0, along which rows have groups.
    row_axis: int = 0
    # The step that replaces the markers of `na`. It broadcasts against the source.
    marker_form: Form | None = None

    def get_views(
        self, source: Array, target: Array, mask: Array | None
    ) -> tuple[Array, Array, Array | None]:
        """Return the flat buffers as array views of the operands' shape."""
        mask = None if mask is None or self.mask is None else self.mask.create_view(mask)
        return self.source.create_view(source), self.target.create_view(target), mask

    def permute_axes(self, order: Ints) -> Operands:
        """Return the operands with their axes permuted by `order`, as in `Layout.permute_axes`."""
        return replace(
            self,
            source=self.source.permute_axes(order),
            target=self.target.permute_axes(order),
            mask=self.mask and self.mask.permute_axes(order),
            column_axis=order.index(self.column_axis) if self.source.rank else 0,
            row_axis=order.index(self.row_axis) if self.source.rank else 0,
        )
