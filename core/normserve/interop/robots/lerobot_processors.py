"""The processors of a LeRobot checkpoint, which hold the modes, the epsilon and the statistics.

A processor is a JSON file and the safetensors files that it names. They are passed as one zip, so
the reader never accesses the file system. `read_checkpoint_bundle` builds that zip from a path.
"""

import io
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from normserve.errors import InvalidInput, InvalidSpec
from normserve.interop.base import FileContent, Format, MemberValues
from normserve.interop.robots import formulas
from normserve.interop.robots.formulas import IDENTITY, STATISTICS_BY_MODE
from normserve.interop.robots.members import MODE_OPTION, build_members, with_warning
from normserve.io.codecs import SAFETENSORS, zips
from normserve.kinds import Multi
from normserve.limits import Limits, MemoryCategory
from normserve.normalizer import Normalizer
from normserve.origin import Origin
from normserve.spec import options
from normserve.spec.options import OneOf, Spec, parse_value
from normserve.utils.files import read_bytes
from normserve.utils.messages import format_value, format_values, prefix_errors

_PROCESSOR_FILE_NAMES = ("policy_preprocessor.json", "policy_postprocessor.json")
# A step is identified by its name in LeRobot's registry, or by its class, which is never imported.
_NORMALIZING_STEPS = {
    *("normalizer_processor", "NormalizerProcessorStep"),
    *("unnormalizer_processor", "UnnormalizerProcessorStep"),
}
_STATE_FILE = re.compile(r"[^/\\:]{1,200}\.safetensors")
# A processor has a few kilobytes. Larger JSON files in a zip, such as tokenizers, are skipped.
_MAX_JSON_BYTES = 2**20


@dataclass(frozen=True)
class Step:
    name: str
    config: Spec
    # Set only for a normalizer step, and always a file name without a directory.
    state_file: str | None

    @property
    def is_normalizer(self) -> bool:
        return self.name in _NORMALIZING_STEPS


@dataclass(frozen=True)
class Processor:
    name: str
    steps: list[Step]
    # The contents of the state files that were found, by name.
    states: Mapping[str, bytes] = field(default_factory=dict)

    def get_state_file(self, name: str) -> bytes:
        if name not in self.states:
            raise InvalidInput(
                f"The statistics are in the state file {format_value(name)}, which is missing. It "
                "must be in the same directory as the processor's JSON, on disk if you give a "
                "path, or else in one zip."
            )
        return self.states[name]


def has_processor(content: FileContent) -> bool:
    if not content.head.startswith(zips.MAGIC):
        return _is_processor(content)
    with zips.open_zip(content.data) as archive:
        return bool(_read_zipped_processors(archive, content.limits))


def _parse_processors(content: FileContent) -> list[Processor]:
    """Return the processor in `content`, or all processors in a zip, preprocessors first."""
    if not has_processor(content):
        raise InvalidSpec("Expected a processor's JSON with its steps, or a zip that holds one.")
    if not content.head.startswith(zips.MAGIC):
        return [Processor("", _parse_steps(content))]
    processors, decompressed_bytes = [], 0
    with zips.open_zip(content.data) as archive:
        entry_names = set(archive.namelist())
        for name, entry_content in _read_zipped_processors(archive, content.limits).items():
            steps, states = _parse_steps(entry_content), {}
            for state_file in _list_state_files(steps):
                if (
                    entry_name := posixpath.join(posixpath.dirname(name), state_file)
                ) in entry_names:
                    decompressed_bytes += archive.getinfo(entry_name).file_size
                    content.limits.reserve(
                        MemoryCategory.DECOMPRESSED, decompressed_bytes, "The processors' state"
                    )
                    states[state_file] = zips.read_entry(archive, entry_name, content.limits)
            processors.append(Processor(name, steps, states))
    return sorted(processors, key=lambda processor: processor.name.endswith("postprocessor.json"))


def read_checkpoint_bundle(path: Path, limits: Limits) -> bytes:
    """Return the bytes of `path`, or a zip with the state files for a processor or a checkpoint."""
    processor_paths = [path / name for name in _PROCESSOR_FILE_NAMES if (path / name).is_file()]
    contents = {file: FileContent(read_bytes(file), limits) for file in processor_paths or [path]}
    if not processor_paths and not _may_be_processor(contents[path]):
        return bytes(contents[path].data)
    entries = {}
    for file, content in contents.items():
        entries[f"{file.name.removesuffix('.json').lstrip('.')}.json"] = bytes(content.data)
        for name in _list_state_files(_parse_steps(content)):
            # Symlinks are followed, since every file in the Hugging Face cache is one.
            if (state_path := file.with_name(name)).is_file():
                limits.reserve(
                    MemoryCategory.BODY,
                    state_path.stat().st_size,
                    f"The state file {format_value(name)}",
                )
                entries[name] = state_path.read_bytes()
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in entries.items():
            # A `ZipInfo` has a fixed timestamp, so the same files always give the same bytes.
            archive.writestr(zipfile.ZipInfo(name), data)
    return stream.getvalue()


def _may_be_processor(content: FileContent) -> bool:
    """Return whether `content` is a processor. It is parsed only if its head looks like one."""
    is_small = len(content.data) <= _MAX_JSON_BYTES
    return is_small and b'"steps"' in content.text_head and _is_processor(content)


def _is_processor(content: FileContent) -> bool:
    steps = content.foreign_entries.get("steps")
    return isinstance(steps, list) and any(
        isinstance(step, dict) and step.keys() & {"registry_name", "class"} for step in steps
    )


def _read_zipped_processors(archive: zipfile.ZipFile, limits: Limits) -> dict[str, FileContent]:
    entries = [
        entry
        for entry in archive.infolist()
        if entry.filename.endswith(".json") and entry.file_size <= _MAX_JSON_BYTES
    ]
    total_bytes = sum(entry.file_size for entry in entries)
    limits.reserve(MemoryCategory.DECOMPRESSED, total_bytes, "Once inflated, the zip's JSON")
    processors, parsed_bytes = {}, 0
    for name in (entry.filename for entry in entries):
        content = FileContent(zips.read_entry(archive, name, limits), limits)
        with prefix_errors("In", name):
            if _may_be_processor(content):
                processors[name], parsed_bytes = content, parsed_bytes + 100 * len(content.data)
                limits.reserve(MemoryCategory.DECODED, parsed_bytes, "Parsing the zip's processors")
    return processors


def _parse_steps(content: FileContent) -> list[Step]:
    entries_list = content.entries.get("steps")
    if not isinstance(entries_list, list):
        raise InvalidSpec(
            f"A processor's steps must be a list, but are {format_value(entries_list)}."
        )
    return list(map(_parse_step, entries_list))


def _parse_step(entry: Any) -> Step:
    name = (entry.get("registry_name") or entry.get("class")) if isinstance(entry, dict) else None
    if not isinstance(name, str) or not isinstance(entry.get("config") or {}, dict):
        raise InvalidSpec(
            f"A step must be a map of a registry_name and a config, but got {format_value(entry)}."
        )
    name = name.rpartition(".")[2] if name.startswith("lerobot.") else name
    state_file = entry.get("state_file") if name in _NORMALIZING_STEPS else None
    if state_file is not None and not (
        isinstance(state_file, str)
        and state_file.isprintable()
        and _STATE_FILE.fullmatch(state_file)
    ):
        raise InvalidSpec(
            "state_file must be a file name without a directory that ends in .safetensors, but is "
            f"{format_value(state_file)}. It is only looked up in the directory of its JSON."
        )
    return Step(name, entry.get("config") or {}, state_file)


def _list_state_files(steps: list[Step]) -> list[str]:
    return list(dict.fromkeys(step.state_file for step in steps if step.state_file))


_MODES = {
    "IDENTITY": IDENTITY,
    "MEAN_STD": "mean_std",
    "MIN_MAX": "min_max",
    "QUANTILES": "quantiles",
    "QUANTILE10": "quantiles10",
}
_FEATURE_TYPES = {"STATE", "VISUAL", "ENV", "ACTION", "REWARD", "LANGUAGE"}
# Steps that change neither values nor names.
_NO_OP_STEPS = ("to_batch_processor", "device_processor")
_IMAGE_WARNING = "LeRobot gives this member CHW images from 0 to 1."


def read_processors(content: FileContent, mode: MemberValues | None = None) -> Multi:
    """Read one processor, or all in a zip, which must agree on shared features."""
    processors = _parse_processors(content)
    normalizing = [(item, step) for item in processors for step in item.steps if step.is_normalizer]
    if not normalizing:
        names = format_values(step.name for item in processors for step in item.steps)
        raise InvalidSpec(
            f"Expected a normalizer_processor or an unnormalizer_processor, but the steps are "
            f"{names}."
        )
    overrides = (mode or MemberValues()).resolve(
        "mode", {name for _, step in normalizing for name in _parse_feature_types(step)}
    )
    members: dict[str, Normalizer] = {}
    for processor, step in normalizing:
        if sum(item.is_normalizer for item in processor.steps) > 1:
            raise InvalidSpec("A processor with several normalizer steps is not supported.")
        for name, member in _build_processor_members(
            processor, step, overrides, content.limits
        ).items():
            if members.setdefault(name, member) != member:
                raise InvalidSpec(
                    f"The processors {format_values(item.name for item in processors)} differ for "
                    f"{format_value(name)}. Read one at a time, with its state file."
                )
    origin = Origin("lerobot", {"file": "processor"} | ({"mode": str(mode)} if mode else {}))
    return Multi(members=members, warnings=_build_step_warnings(processors), origin=origin)


def _build_processor_members(
    processor: Processor, step: Step, overrides: dict[str, str | None], limits: Limits
) -> dict[str, Normalizer]:
    types = _parse_feature_types(step)
    modes = {name: overrides[name] or _resolve_mode(step, name, types[name]) for name in types}
    normalized_names = [name for name in modes if modes[name] != IDENTITY]
    stats = _read_step_statistics(processor, step, limits) if normalized_names else {}
    if missing := [name for name in normalized_names if name not in stats]:
        raise InvalidSpec(
            f"The processor should normalize {format_values(missing)}, but has statistics only for "
            f"{format_values(stats) or 'nothing'}. LeRobot would pass the raw values to the model. "
            "If that is intended, give mode=NAME:identity."
        )
    cameras = [name for name in normalized_names if types[name] == "VISUAL"]
    for name in cameras:
        # Training replaces only some of a camera's statistics, so the others may be inconsistent.
        used = {
            key: stats[name][key] for key in STATISTICS_BY_MODE[modes[name]] if key in stats[name]
        }
        stats[name] = {
            key: array.reshape(-1, 1, 1) if array.ndim == 1 else array
            for key, array in used.items()
        }
    epsilon = step.config.get("eps", formulas.LEROBOT_EPSILON)
    ecosystem = formulas.create_lerobot_ecosystem(
        parse_value("eps", options.parse_non_negative_number, epsilon)
    )
    members = build_members(ecosystem, dict.fromkeys(modes) | stats, modes)
    return members | {name: with_warning(members[name], _IMAGE_WARNING) for name in cameras}


def _parse_feature_types(step: Step) -> dict[str, str]:
    features = step.config.get("features")
    if not isinstance(features, dict) or not features:
        raise InvalidSpec(
            f"features must map names to their types, but is {format_value(features)}."
        )
    types = {}
    for name, feature in features.items():
        type_name = feature.get("type") if isinstance(feature, dict) else None
        feature_type = parse_value(
            f"The type of {format_value(name)}", options.parse_text, type_name
        )
        # LeRobot looks up an action's statistics under "action", whatever the feature's name.
        types["action" if feature_type == "ACTION" else name] = feature_type
    return types


def _resolve_mode(step: Step, name: str, feature_type: str) -> str:
    modes = step.config.get("norm_map")
    observation_keys = step.config.get("normalize_observation_keys")
    if not isinstance(modes, dict):
        raise InvalidSpec(f"norm_map must map types to modes, but is {format_value(modes)}.")
    if not isinstance(observation_keys, list | None):
        raise InvalidSpec(
            f"normalize_observation_keys must be a list, but is {format_value(observation_keys)}."
        )
    if observation_keys is not None and feature_type != "ACTION" and name not in observation_keys:
        return IDENTITY
    # A type without a mode is not normalized, which would also hide a misspelled type.
    if feature_type not in modes and (unknown := {feature_type, *modes} - _FEATURE_TYPES):
        raise InvalidSpec(
            f"norm_map has no mode for {format_value(name)}, and LeRobot has no feature type "
            f"{format_values(sorted(map(str, unknown)))}. Correct that, or give mode=NAME:MODE."
        )
    mode_name = modes.get(feature_type, "IDENTITY")
    return _MODES[
        parse_value(f"The mode of {format_value(feature_type)}", OneOf(*_MODES), mode_name)
    ]


def _read_step_statistics(
    processor: Processor, step: Step, limits: Limits
) -> dict[str, dict[str, Any]]:
    """Return the tensors in the state file of `step`, by feature and then by statistic."""
    if step.state_file is None:
        return {}
    state = processor.get_state_file(step.state_file)
    stats: dict[str, dict[str, Any]] = defaultdict(dict)
    with prefix_errors("In the state file", step.state_file):
        for key, array in SAFETENSORS.read_arrays(state, limits).items():
            feature, _, statistic = key.rpartition(".")
            if statistic != "mask" and array.dtype.kind != "c":
                with np.errstate(all="ignore"):
                    # LeRobot loads them as float32.
                    stats[feature][statistic] = array.astype(np.float32)
    return dict(stats)


def _build_step_warnings(processors: list[Processor]) -> tuple[str, ...]:
    names = dict.fromkeys(
        step.name
        for processor in processors
        for step in processor.steps
        if not step.is_normalizer
        and step.name not in _NO_OP_STEPS
        and step.config.get("enabled") is not False
        and step.config.get("rename_map") != {}
    )
    warning = f"The processor's other steps are the caller's job: {format_values(names, 32)}."
    return (warning,) if names else ()


LEROBOT_PROCESSOR = Format(
    "lerobot_processor",
    matches_signature=has_processor,
    read=read_processors,
    read_options=MODE_OPTION,
)
