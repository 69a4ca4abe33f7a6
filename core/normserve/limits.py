"""Limits on the memory that untrusted input may cause to be allocated."""

import math
from collections.abc import Sized
from dataclasses import dataclass
from enum import IntEnum, auto

from normserve.errors import LimitExceeded
from normserve.utils.messages import format_value


class MemoryCategory(IntEnum):
    """The purpose of an allocation. A request may hold memory in every category at once."""

    BODY = auto()
    # A body after its Content-Encoding is decoded.
    DECOMPRESSED = auto()
    # One chunk of a streamed body: a frame, a batch or a zip entry.
    FRAME = auto()
    # The objects that a parser creates.
    PARSED = auto()
    # The tensors and tables decoded from a body.
    DECODED = auto()
    SUMMARY = auto()
    RESULT = auto()


# These are limited by max_body_bytes, and the other categories by max_result_bytes.
_BODY_CATEGORIES = frozenset(
    (MemoryCategory.BODY, MemoryCategory.DECOMPRESSED, MemoryCategory.FRAME)
)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Size limits, checked before allocation. Each is also a setting of the service."""

    max_body_bytes: int = 256 * 2**20
    max_result_bytes: int = 2**30
    max_rank: int = 16
    max_features: int = 1_000_000
    max_groups: int = 1_000_000
    max_nesting: int = 32

    def reserve(self, category: MemoryCategory, nbytes: int, subject: str = "The body") -> None:
        """Reserve `nbytes` before allocating, or raise `LimitExceeded` about `subject`.

        A later call for the same `category` replaces an earlier one, so a growing buffer reserves
        its new total.
        """
        if category in _BODY_CATEGORIES:
            if nbytes > self.max_body_bytes:
                raise LimitExceeded(
                    f"{subject} is larger than {self.max_body_bytes} bytes (max_body_bytes). "
                    "Send the data in smaller batches."
                )
        elif nbytes > self.max_result_bytes:
            raise LimitExceeded(
                f"{subject} would take {nbytes} bytes, but at most {self.max_result_bytes} are "
                "allowed (max_result_bytes). Send the data in smaller batches."
            )

    def check_size(self, category: MemoryCategory, nbytes: int, subject: str = "The body") -> None:
        """Check `nbytes` like `reserve`, but reserve nothing, as the bytes may never arrive."""
        Limits.reserve(self, category, nbytes, subject)

    def announce_work(self, cost: int, *, holds_gil: bool = False) -> None:
        """Announce upcoming work that takes as long as copying `cost` bytes.

        This is a no-op. The server overrides it to move long work off the event loop.
        """

    def check_rank(self, shape: Sized) -> None:
        if len(shape) > self.max_rank:
            raise LimitExceeded(
                f"A tensor may have {self.max_rank} axes (max_rank), but this has {len(shape)}."
            )

    def check_features(self, feature_shape: tuple[int, ...], *, hint: str = "") -> None:
        """Raise `LimitExceeded` above `max_features`. `hint` describes a likely cause."""
        if (count := math.prod(feature_shape)) > self.max_features:
            raise LimitExceeded(
                f"A normalizer may have {self.max_features} features (max_features), but this has "
                f"{count}, in the shape {format_value(feature_shape)}. {hint}To allow them, raise "
                f"that limit: pass limits=normserve.Limits(max_features={count}) in the library, "
                "or set NORMSERVE_MAX_FEATURES for a server."
            )

    def check_groups(self, count: int) -> None:
        """Raise `LimitExceeded` if `count`, which may be a running total, exceeds `max_groups`."""
        if count > self.max_groups:
            raise LimitExceeded(
                f"A normalizer may have {self.max_groups} groups (max_groups), but this has at "
                f"least {count}. To allow more, raise that limit: pass "
                "limits=normserve.Limits(max_groups=...) in the library, or give a server "
                "--max-groups."
            )

    def check_nesting(self, depth: int) -> None:
        if depth > self.max_nesting:
            raise LimitExceeded(
                f"The body is nested more than {self.max_nesting} deep (max_nesting)."
            )


DEFAULT_LIMITS = Limits()
# For local files, whose size is the caller's responsibility.
LOCAL_LIMITS = Limits(max_result_bytes=2**36, max_rank=30, max_groups=2**30)
# For data that a server has stored or sent, which has already passed that server's limits.
TRUSTED_LIMITS = Limits(max_result_bytes=2**62, max_rank=32, max_features=2**31, max_groups=2**30)
