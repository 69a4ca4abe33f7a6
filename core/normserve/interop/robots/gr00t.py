"""GR00T's statistics: a dataset's `stats.json`, or a checkpoint's, nested by embodiment."""

from dataclasses import replace
from typing import Any

from normserve.errors import InvalidSpec
from normserve.interop.base import FileContent, Format, MemberValues, PerMemberParser
from normserve.interop.robots import stats_json
from normserve.interop.robots.formulas import GR00T_N1, GR00T_N1_6, IDENTITY
from normserve.interop.robots.members import (
    MODE_OPTION,
    build_members,
    build_omission_warnings,
    choose_entry,
    is_statistics,
    resolve_modes,
)
from normserve.kinds import Multi
from normserve.normalizer import Normalizer
from normserve.origin import Origin
from normserve.spec import options
from normserve.spec.options import OneOf
from normserve.utils.messages import format_values

NAME = "gr00t"
_RELEASES = {"n1": GR00T_N1, "n1.5": GR00T_N1, "n1.6": GR00T_N1_6, "n1.7": GR00T_N1_6}
_MODALITIES = ("state", "action", "relative_action")


def _parse_release(value: object) -> str:
    """Parse a release, as in N1.5, n1.5 or 1.5."""
    return OneOf(*_RELEASES)("n" + str(value).lower().removeprefix("n"))


def _get_joint_groups(embodiment: object) -> dict[str, Any]:
    """Return the statistics of `embodiment` by names such as `state.left_arm`."""
    modalities = _get_dict(embodiment, "statistics") or embodiment
    return {
        f"{modality}.{group}": stats
        for modality in _MODALITIES
        for group, stats in _get_dict(modalities, modality).items()
        if isinstance(stats, dict)
    }


def _get_dict(value: object, key: str) -> dict[str, Any]:
    """Return `value[key]` if both are dicts, and otherwise an empty dict."""
    entry = value.get(key) if isinstance(value, dict) else None
    return entry if isinstance(entry, dict) else {}


def _find_embodiments(entries: dict[str, object]) -> dict[str, Any]:
    """Return the embodiments in `entries` by name. A dataset's stats.json has none."""
    # The metadata of a single embodiment contains its name.
    candidates = (
        {str(entries["embodiment_tag"]): entries} if "embodiment_tag" in entries else entries
    )
    return {
        name: embodiment
        for name, embodiment in candidates.items()
        if any(map(is_statistics, _get_joint_groups(embodiment).values()))
    }


def _matches_signature(content: FileContent) -> bool:
    return (
        bool(_find_embodiments(content.foreign_entries))
        or stats_json.detect_writer(content) == NAME
    )


def _read_gr00t(
    content: FileContent,
    mode: MemberValues | None = None,
    clip_outliers: MemberValues | None = None,
    release: str | None = None,
    embodiment: str | None = None,
) -> Multi:
    features, metadata = stats_json.get_features(content, NAME), {}
    if embodiments := _find_embodiments(features):
        embodiment = choose_entry(embodiments, "embodiment", embodiment)
        features, metadata = _get_joint_groups(embodiments[embodiment]), embodiments[embodiment]
        # Only N1 and N1.5 nest the statistics under this key. N1.7 has the formulas of N1.6.
        release = release or ("n1.5" if "statistics" in metadata else "n1.6")
    elif embodiment is not None:
        raise InvalidSpec("The file has no embodiments, so omit embodiment=.")
    # Without a release, `_check_release_independent` accepts only members on which all agree.
    ecosystem = _RELEASES[release] if release else GR00T_N1_6
    if clip_outliers is not None and ecosystem is not GR00T_N1_6:
        raise InvalidSpec(f"The release {release} has no clip_outliers. Only n1.6 and n1.7 do.")

    modes = resolve_modes(ecosystem, features, mode)
    for name in modes:
        # GR00T's use_percentiles does not apply to the statistics of relative actions.
        if name.startswith("relative_action") and modes[name] == "quantiles":
            modes[name] = "min_max"
    members = build_members(ecosystem, features, modes)
    for name, clips in (clip_outliers or MemberValues()).resolve("clip_outliers", features).items():
        # From N1.6 on, GR00T clips by default.
        is_enabled = ecosystem is GR00T_N1_6 if clips is None else clips
        if is_enabled and _is_clipped(name, modes.get(name, IDENTITY)):
            members[name] = replace(members[name], clip=(-1, 1))
    if release is None:
        _check_release_independent(members, build_members(GR00T_N1, features, modes))
    warnings = [*build_omission_warnings(features, modes), *_check_modalities(metadata, modes)]
    details = {"mode": str(mode), "release": release, "embodiment": embodiment}
    origin = Origin(NAME, {key: text for key, text in details.items() if text is not None})
    return Multi(members=members, warnings=tuple(warnings), origin=origin)


def _is_clipped(name: str, mode: str) -> bool:
    """Return whether N1.6 clips the member `name`: actions always, states in a range `mode`."""
    is_action = name.startswith(("action", "relative_action"))
    return mode != IDENTITY and (mode != "mean_std" or is_action)


def _check_release_independent(
    members: dict[str, Normalizer], n1_members: dict[str, Normalizer]
) -> None:
    """Raise `InvalidSpec` if N1 and N1.5 compute any member differently from later releases."""
    if names := [name for name in members if members[name] != n1_members[name]]:
        raise InvalidSpec(
            "The file does not state its GR00T release, and the formulas for "
            f"{format_values(names)} differ between releases. Give release= as one of "
            f"{', '.join(_RELEASES)}."
        )


def _check_modalities(metadata: dict[str, object], modes: dict[str, str]) -> list[str]:
    """Return warnings for the extra steps in `metadata`. Raise if one replaces normalization."""
    descriptions = _get_joint_groups(metadata.get("modalities"))
    normalized = {name: descriptions.get(name, {}) for name in modes if modes[name] != IDENTITY}
    if binary := [
        name for name, description in normalized.items() if description.get("continuous") is False
    ]:
        raise InvalidSpec(
            f"GR00T does not normalize {format_values(binary)}, but thresholds at 0.5, which is "
            "not supported. Pass each through, as in mode=min_max,NAME:identity."
        )
    warnings = []
    if rotations := [
        name for name, description in normalized.items() if description.get("rotation_type")
    ]:
        warnings.append(
            f"A policy that converts the rotations {format_values(rotations)} to another form "
            "uses that form's bounds, and not these statistics."
        )
    if relative := [name for name in normalized if name.startswith("relative_action.")]:
        warnings.append(
            f"A policy that predicts relative actions uses {format_values(relative)} for them. "
            "Taking the state from an action, and adding it again, is the caller's job."
        )
    return warnings


GR00T = Format(
    NAME,
    matches_signature=_matches_signature,
    read=_read_gr00t,
    read_options=MODE_OPTION
    | {
        "clip_outliers": PerMemberParser(options.flag),
        "release": _parse_release,
        "embodiment": options.parse_text,
    },
)
