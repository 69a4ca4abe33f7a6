"""The drift thresholds and the ignored features of one normalizer name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from normserve.data.dtypes import Array
from normserve.drift.baseline import Baseline
from normserve.errors import InvalidInput
from normserve.utils.messages import format_value

_SHARE_FIELDS = ("out_of_range", "missing", "unseen_share")


@dataclass(frozen=True)
class Policy:
    """The drift threshold of each metric, and the features that are excluded from evaluation."""

    mean_shift: float = 0.5
    psi: float = 0.25
    out_of_range: float = 0.1
    missing: float = 0.1
    unseen_share: float = 0.05
    # Names or indices. In a multi, "member/name" or "member/3" applies to that member only.
    ignore: tuple[str | int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("mean_shift", "psi", *_SHARE_FIELDS):
            value = getattr(self, name)
            is_share = name in _SHARE_FIELDS
            is_number = type(value) is int or (isinstance(value, float) and math.isfinite(value))
            if not (is_number and 0 <= value <= (1 if is_share else 1e300)):
                expected = "a share from 0 to 1" if is_share else "a number of 0 or more"
                raise InvalidInput(f"{name} must be {expected}, but is {format_value(value)}.")
        is_list = isinstance(self.ignore, list | tuple)
        if not (is_list and all(type(entry) in (str, int) for entry in self.ignore)):
            raise InvalidInput(
                "ignore must list the names or indexes of features, "
                f"but is {format_value(self.ignore)}."
            )
        object.__setattr__(self, "ignore", tuple(self.ignore))

    def get_ignored_mask(self, member: str, baseline: Baseline) -> Array:
        """Return the mask of the features of `member` that `ignore` matches."""
        if not (entries := set(self.ignore)):
            return np.zeros(baseline.feature_count, bool)
        return np.array(
            [bool(entries & names) for names in _list_feature_identifiers(member, baseline)]
        )

    def find_unknown_entries(self, baselines: Mapping[str, Baseline]) -> list[str | int]:
        """Return the entries of `ignore` that match no feature."""
        known = set().union(
            *(names for item in baselines.items() for names in _list_feature_identifiers(*item))
        )
        return [entry for entry in self.ignore if entry not in known]


def _list_feature_identifiers(member: str, baseline: Baseline) -> list[set[str | int]]:
    """Return, for each feature of `baseline`, the `ignore` entries that would match it."""
    identifiers_by_feature = []
    for index in range(baseline.feature_count):
        identifiers: set[str | int] = {index, baseline.get_feature_name(index) or index}
        identifiers_by_feature.append(
            identifiers | {f"{member}/{entry}" for entry in identifiers if member}
        )
    return identifiers_by_feature
