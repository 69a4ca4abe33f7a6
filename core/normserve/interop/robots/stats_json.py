"""The `meta/stats.json` of a dataset, which both LeRobot and GR00T write."""

from typing import Any

from normserve.errors import InvalidSpec
from normserve.interop.base import FileContent
from normserve.interop.robots.formulas import STATISTICS_BY_MODE
from normserve.interop.robots.members import is_statistics

_FINGERPRINTS = "__fingerprints__"


def get_features(content: FileContent, writer_name: str) -> dict[str, Any]:
    entries = content.require_entries(f"The statistics of {writer_name}")
    return {name: stats for name, stats in entries.items() if name != _FINGERPRINTS}


def list_writer_markers(entries: dict[str, object]) -> list[str]:
    """Return the writers with a marker in `entries`: GR00T's fingerprints, or LeRobot's count."""
    has_count = any(isinstance(entry, dict) and "count" in entry for entry in entries.values())
    writers = []
    if _FINGERPRINTS in entries:
        writers.append("gr00t")
    if has_count:
        writers.append("lerobot")
    return writers


def detect_writer(content: FileContent) -> str | None:
    """Return the writer of a stats.json, or None for other files. Raise if it is ambiguous."""
    entries = content.foreign_entries
    if not any(map(is_statistics, entries.values())):
        return None
    writers = list_writer_markers(entries)
    if len(writers) == 1:
        return writers[0]
    if not all(isinstance(entry, dict) for entry in entries.values()):
        return None
    raise InvalidSpec(
        "LeRobot and GR00T write the same stats.json but use different formulas, and this file "
        "does not identify its writer. Give format=lerobot or format=gr00t, and mode= as one of "
        f"{', '.join(STATISTICS_BY_MODE)}."
    )
