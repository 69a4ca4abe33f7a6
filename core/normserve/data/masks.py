"""Matches the labelled columns of a mask to those of its data."""

from collections.abc import Sequence
from typing import Any

from normserve.data.conversion import as_array, get_type_names
from normserve.data.layout import Ints
from normserve.errors import FeatureMismatch
from normserve.utils.messages import format_values


def align_mask(
    mask: object, columns: Sequence[str] | None, shape: Ints, labels: tuple[str, ...] | None = None
) -> Any:
    """Return `mask` in the order of `columns`, which name the last axis of data of `shape`.

    `labels` name the columns of a mask that is an array. A mask without column labels is returned
    as it is, and so matches by position.
    """
    if mask is None or not columns or shape[-1:] != (len(columns),):
        return mask
    if (labels := labels or get_mask_labels(mask, len(shape))) is None:
        return mask
    indices = {label: index for index, label in enumerate(labels)}
    if not (missing := [name for name in columns if name not in indices]):
        return as_array(mask)[..., [indices[name] for name in columns]]
    has_default_labels = labels == tuple(map(str, range(len(labels))))
    # A single column with an unrelated name is a per-row mask.
    if has_default_labels or (len(labels) == 1 and len(missing) == len(columns)):
        return mask
    raise FeatureMismatch(
        f"The mask lacks the columns {format_values(missing)}. It has {format_values(labels)}. "
        "To match it by position, pass it as an array."
    )


def get_mask_labels(mask: Any, rank: int) -> tuple[str, ...] | None:
    """Return the labels of the last axis of a frame or a row that has `rank` axes."""
    types = get_type_names(mask.__class__)
    labels = None
    if rank == 2 and not types.isdisjoint(("pyarrow.Table", "pyarrow.RecordBatch")):
        labels = mask.column_names
    elif rank == 2 and not types.isdisjoint(("pandas.DataFrame", "polars.DataFrame")):
        labels = mask.columns
    elif rank == 1 and "pandas.Series" in types:
        labels = mask.index
    elif rank == 1 and isinstance(mask, tuple):
        labels = getattr(mask, "_fields", None)
    return None if labels is None else tuple(map(str, labels))
