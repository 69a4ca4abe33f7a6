"""The statistics of a LeRobot dataset: `stats.json`, or `episodes_stats.jsonl`."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from normserve.data.dtypes import Floats
from normserve.data.parameters import parse_numbers
from normserve.errors import InvalidSpec
from normserve.interop.base import FileContent, Format, MemberValues
from normserve.interop.robots import formulas, stats_json
from normserve.interop.robots.lerobot_processors import LEROBOT_PROCESSOR, read_processors
from normserve.interop.robots.members import (
    MODE_OPTION,
    build_members,
    build_omission_warnings,
    resolve_modes,
    with_warning,
)
from normserve.io.codecs.json_text import decode_text, read_json
from normserve.kinds import Multi
from normserve.origin import Origin
from normserve.spec.options import parse_value
from normserve.utils.messages import format_value, prefix_member_errors

NAME = "lerobot"
_IMAGE_WARNING = (
    "These are statistics of CHW images from 0 to 1. LeRobot's training replaces a camera's mean "
    "and std with ImageNet's by default, so the model may never have seen them."
)
_EPISODE_START = re.compile(
    rb'\s*\{\s*("episode_index"\s*:[^,{]+,\s*)?"stats"\s*:\s*\{\s*"[^"]*"\s*:\s*\{'
)
# The end of a line's object, if another follows. This cannot occur inside one JSON value.
_EPISODE_END = re.compile(r"\}(?=[ \t]*+[\r\n]\s*+\{)")
_MERGEABLE_STATISTICS = ("count", "mean", "std", "min", "max")


def _read_lerobot(content: FileContent, mode: MemberValues | None = None) -> Multi:
    """Read any of LeRobot's files."""
    if _is_episodes_file(content):
        return _read_episodes(content, mode)
    if LEROBOT_PROCESSOR.matches_signature(content):
        return read_processors(content, mode)
    return _build_multi(stats_json.get_features(content, NAME), mode, {})


def _build_multi(
    features: dict[str, Any], mode: MemberValues | None, details: dict[str, str]
) -> Multi:
    ecosystem = formulas.create_lerobot_ecosystem()
    modes = resolve_modes(ecosystem, features, mode)
    members = build_members(ecosystem, features, modes)
    for name in (name for name in modes if modes[name] != formulas.IDENTITY):
        statistic = formulas.STATISTICS_BY_MODE[modes[name]][0]
        if parse_numbers(features[name][statistic]).shape[1:] == (1, 1):
            members[name] = with_warning(members[name], _IMAGE_WARNING)
    origin = Origin(NAME, {"mode": str(mode)} | details)
    return Multi(members=members, warnings=build_omission_warnings(features, modes), origin=origin)


def _is_episodes_file(content: FileContent) -> bool:
    return bool(_EPISODE_START.match(content.text_head))


def _read_episodes(content: FileContent, mode: MemberValues | None = None) -> Multi:
    # Parsing one array applies the limits to all lines together, and preserves the line numbers.
    json_array = f"[{_EPISODE_END.sub('},', decode_text(content.data))}]"
    episodes = {}
    for line in read_json(json_array.encode(errors="replace"), content.limits):
        is_episode = isinstance(line, dict) and isinstance(line.get("stats"), dict)
        if not is_episode or not isinstance(line.get("episode_index"), int | float):
            raise InvalidSpec(
                f"Each line needs an episode_index and stats, but one is {format_value(line)}."
            )
        # As in LeRobot, a later line for an episode replaces an earlier one.
        episodes[line["episode_index"]] = line["stats"]
    episode_stats = defaultdict(list)
    for stats in episodes.values():
        for name, entry in stats.items():
            episode_stats[name].append(entry)
    features = {}
    for name in episode_stats:
        with prefix_member_errors(name):
            features[name] = _merge_episode_statistics(episode_stats[name])
    return _build_multi(features, mode, {"episodes": str(len(episodes))})


def _merge_episode_statistics(episode_stats: list[Any]) -> dict[str, Floats]:
    """Merge `episode_stats` into the statistics of all frames. Quantiles cannot be merged."""
    for entry in episode_stats:
        if not isinstance(entry, dict) or not entry.keys() >= set(_MERGEABLE_STATISTICS):
            raise InvalidSpec(
                f"Each episode needs {', '.join(_MERGEABLE_STATISTICS)}, but one has "
                f"{format_value(entry)}."
            )
    count, mean, std, minimum, maximum = (
        parse_value(
            f"{key} of the episodes", parse_numbers, [entry[key] for entry in episode_stats]
        )
        for key in _MERGEABLE_STATISTICS
    )
    if count.size != len(episode_stats) or not np.all(count >= 0) or not 0 < count.sum() < np.inf:
        raise InvalidSpec(
            "Each episode's count must be its number of frames, but got "
            f"{format_value(count.tolist())}."
        )
    if std.shape != mean.shape:
        raise InvalidSpec(f"mean has the shape {mean.shape[1:]}, but std has {std.shape[1:]}.")
    with np.errstate(all="ignore"):
        # Relative to the first episode, a constant feature keeps its exact mean and a std of 0.
        overall_mean = mean[0] + np.average(mean - mean[0], axis=0, weights=count.ravel())
        variance = np.average(std**2 + (mean - overall_mean) ** 2, axis=0, weights=count.ravel())
    return {
        "mean": overall_mean,
        "std": np.sqrt(variance),
        "min": minimum.min(0),
        "max": maximum.max(0),
    }


LEROBOT = Format(
    NAME,
    matches_signature=lambda content: stats_json.detect_writer(content) == NAME,
    read=_read_lerobot,
    read_options=MODE_OPTION,
)
LEROBOT_EPISODES = Format(
    "lerobot_episodes",
    matches_signature=_is_episodes_file,
    read=_read_episodes,
    read_options=MODE_OPTION,
)
