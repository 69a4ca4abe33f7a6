"""The `norm_stats.json` of openpi."""

from normserve.interop.base import FileContent, Format, MemberValues
from normserve.interop.robots import formulas
from normserve.interop.robots.members import (
    MODE_OPTION,
    build_members,
    build_omission_warnings,
    resolve_modes,
)
from normserve.kinds import Multi
from normserve.origin import Origin


def _read_openpi(content: FileContent, mode: MemberValues | None = None) -> Multi:
    entries = content.require_entries("The statistics of openpi")
    features = entries.get("norm_stats", entries)
    modes = resolve_modes(formulas.OPENPI, features, mode)
    return Multi(
        members=build_members(formulas.OPENPI, features, modes),
        warnings=build_omission_warnings(features, modes),
        origin=Origin("openpi", {"mode": str(mode)}),
    )


OPENPI = Format(
    "openpi",
    matches_signature=lambda content: "norm_stats" in content.foreign_entries,
    read=_read_openpi,
    read_options=MODE_OPTION,
)
