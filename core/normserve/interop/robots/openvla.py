"""The `dataset_statistics.json` of OpenVLA and Octo, and the same map in OpenVLA's config."""

from functools import partial
from typing import Any

from normserve.errors import InvalidSpec
from normserve.interop.base import FileContent, Format, MemberValues
from normserve.interop.robots import formulas, stats_json
from normserve.interop.robots.formulas import Ecosystem
from normserve.interop.robots.members import (
    MODE_OPTION,
    build_members,
    choose_entry,
    is_statistics,
    resolve_modes,
)
from normserve.kinds import Multi
from normserve.origin import Origin
from normserve.spec import options

# Octo's names for the quantiles.
_QUANTILE_ALIASES = {"p01": "q01", "p99": "q99"}


def _is_dataset(value: object) -> bool:
    return isinstance(value, dict) and is_statistics(value.get("action"))


def _find_datasets(entries: dict[str, Any]) -> dict[str, Any]:
    """Return the datasets in `entries` by name.

    The name is empty if the file is a single dataset.
    """
    if _is_dataset(entries):
        return {"": entries}
    candidates = entries.get("norm_stats", entries)
    # openpi has `norm_stats` too, but with the features directly inside.
    is_map = isinstance(candidates, dict) and all(map(_is_dataset, candidates.values()))
    return candidates if is_map else {}


def _detect_writer(content: FileContent) -> str | None:
    entries = content.foreign_entries
    datasets = _find_datasets(entries)
    if not datasets:
        return None
    action = next(iter(datasets.values()))["action"]
    # A single dataset may be a stats.json of LeRobot or GR00T, whose markers take precedence.
    has_marker = "num_transitions" in entries or "mask" in action
    if "" in datasets and (stats_json.list_writer_markers(entries) or not has_marker):
        return None
    return "openvla" if "q01" in action else "octo"


def _read_dataset_statistics(
    ecosystem: Ecosystem,
    content: FileContent,
    mode: MemberValues | None = None,
    dataset: str | None = None,
) -> Multi:
    datasets = _find_datasets(content.require_entries(f"The statistics of {ecosystem.name}"))
    if not datasets:
        raise InvalidSpec("Expected a map of datasets that each have statistics for action.")
    dataset = choose_entry(datasets, "dataset", dataset)
    features = {
        name: {_QUANTILE_ALIASES.get(key, key): values for key, values in stats.items()}
        for name, stats in datasets[dataset].items()
        if isinstance(stats, dict)
    }
    members = build_members(ecosystem, features, resolve_modes(ecosystem, features, mode))
    details = {"mode": str(mode)} | ({"dataset": dataset} if dataset else {})
    return Multi(members=members, origin=Origin(ecosystem.name, details))


def _create_format(ecosystem: Ecosystem) -> Format:
    return Format(
        ecosystem.name,
        matches_signature=lambda content: _detect_writer(content) == ecosystem.name,
        read=partial(_read_dataset_statistics, ecosystem),
        read_options=MODE_OPTION | {"dataset": options.parse_text},
    )


OPENVLA, OCTO = _create_format(formulas.OPENVLA), _create_format(formulas.OCTO)
