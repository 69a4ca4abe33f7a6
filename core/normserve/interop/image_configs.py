"""The image settings in open_clip's `open_clip_config.json` and in timm's `config.json`."""

from normserve.data.parameters import parse_numbers
from normserve.errors import InvalidSpec
from normserve.interop.base import FileContent, Format
from normserve.kinds import Image
from normserve.origin import Origin
from normserve.spec.options import parse_value
from normserve.utils.messages import format_value

_OPEN_CLIP_NAME = "open_clip"
# OpenAI's constants, which open_clip uses if a key is missing or null.
_OPEN_CLIP_DEFAULTS = {
    "mean": [0.48145466, 0.4578275, 0.40821073],
    "std": [0.26862954, 0.26130258, 0.27577711],
}
_OPEN_CLIP_GEOMETRY_KEYS = ("size", "resize_mode", "interpolation", "fill_color")


def _is_open_clip_config(content: FileContent) -> bool:
    entries = content.foreign_entries
    model = entries.get("model_cfg")
    return "preprocess_cfg" in entries or (isinstance(model, dict) and "vision_cfg" in model)


def _read_open_clip(content: FileContent) -> Image:
    entries = content.require_entries("An open_clip_config.json")
    if entries.keys().isdisjoint(("preprocess_cfg", "model_cfg")):
        raise InvalidSpec("An open_clip_config.json must have a preprocess_cfg or a model_cfg.")
    settings = entries.get("preprocess_cfg") or {}
    if not isinstance(settings, dict):
        raise InvalidSpec(f"preprocess_cfg must be a map, but is {format_value(settings)}.")
    settings = {key: value for key, value in settings.items() if value is not None}
    mean, std = (
        parse_value(key, parse_numbers, (_OPEN_CLIP_DEFAULTS | settings)[key])
        for key in _OPEN_CLIP_DEFAULTS
    )
    geometry_text = ", ".join(
        f"{key} {format_value(settings[key])}"
        for key in _OPEN_CLIP_GEOMETRY_KEYS
        if key in settings
    )
    warnings = [
        f"Resize and crop are the caller's job{f': {geometry_text}' if geometry_text else ''}."
    ]
    if missing := [key for key in _OPEN_CLIP_DEFAULTS if key not in settings]:
        warnings.append(f"The file has no {' or '.join(missing)}, so OpenAI's constants are used.")
    return Image(
        # Repeat a single value for RGB. Otherwise it matches any axis, and CHW is accepted as HWC.
        mean=mean.repeat(3) if mean.size == 1 else mean,
        std=std,
        rescale=1 / 255,
        out_layout="CHW",
        warnings=tuple(warnings),
        origin=Origin(_OPEN_CLIP_NAME),
    )


OPEN_CLIP = Format(_OPEN_CLIP_NAME, matches_signature=_is_open_clip_config, read=_read_open_clip)


_TIMM_NAME = "timm"
_TIMM_SECTIONS = ("pretrained_cfg", "default_cfg")
_TIMM_GEOMETRY_KEYS = ("input_size", "crop_pct", "crop_mode", "interpolation")


def _is_timm_config(content: FileContent) -> bool:
    keys = content.foreign_entries.keys()
    # Older files have the settings at the top level.
    return not keys.isdisjoint(_TIMM_SECTIONS) or keys >= {"architecture", "input_size"}


def _read_timm(content: FileContent) -> Image:
    entries = content.require_entries("A timm config.json")
    settings = next((entries[key] for key in _TIMM_SECTIONS if key in entries), entries)
    if not isinstance(settings, dict) or not settings.keys() >= {"mean", "std"}:
        raise InvalidSpec(
            f"pretrained_cfg must have a mean and a std, but is {format_value(settings)}."
        )
    mean, std = (parse_value(key, parse_numbers, settings[key]) for key in ("mean", "std"))
    geometry_text = ", ".join(
        f"{key} {format_value(settings[key])}" for key in _TIMM_GEOMETRY_KEYS if key in settings
    )
    architecture = entries.get("architecture")
    details = {"architecture": architecture} if isinstance(architecture, str) else {}
    return Image(
        mean=mean,
        std=std,
        # The file's constants are implicitly for pixels from 0 to 1.
        rescale=1 / 255,
        out_layout="CHW",
        warnings=(
            f"Resize and crop are the caller's job{f': {geometry_text}' if geometry_text else ''}.",
        ),
        origin=Origin(_TIMM_NAME, details),
    )


TIMM = Format(_TIMM_NAME, matches_signature=_is_timm_config, read=_read_timm)
