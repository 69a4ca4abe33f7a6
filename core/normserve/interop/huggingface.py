"""The configs of Hugging Face's transformers: image and video processors, and wav2vec2."""

import re
from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Floats
from normserve.data.parameters import parse_numbers
from normserve.errors import InvalidSpec
from normserve.interop.base import FileContent, Format
from normserve.interop.huggingface_classes import (
    BASE_PROCESSOR,
    PROCESSORS,
    UNSUPPORTED_PROCESSORS,
    ProcessorProfile,
)
from normserve.kinds import Identity, Image, PerSample
from normserve.normalizer import Normalizer
from normserve.origin import Origin
from normserve.spec import options
from normserve.spec.options import Spec, parse_value
from normserve.utils.messages import format_value, format_values

NAME = "huggingface"
# A video processor's file may also name the image processor that it was derived from.
_CLASS_KEYS = ("video_processor_type", "image_processor_type", "feature_extractor_type")
# The keys under which a processor's config nests the settings.
_SECTIONS = ("image_processor", "feature_extractor", "video_processor")
_IMAGE_KEYS = ("image_mean", "image_std", "do_normalize", "do_rescale")
_IDENTIFYING_KEYS = {*_CLASS_KEYS, *_SECTIONS, *_IMAGE_KEYS}
_WAV2VEC2_DEFAULTS = {
    "do_normalize": True,
    "feature_size": 1,
    "padding_side": "right",
    "padding_value": 0.0,
    "return_attention_mask": False,
    "sampling_rate": 16000,
}
_WAV2VEC2_EPSILON = 1e-7

# Switches of the steps that move pixels without changing their values, and their parameter keys.
_GEOMETRY_SWITCHES = {
    "do_sample_frames": ("fps", "num_frames"),
    "do_convert_rgb": (),
    "do_crop_margin": (),
    "do_align_long_axis": (),
    "do_affine_transform": (),
    "do_resize": ("size", "crop_pct", "resample", "min_pixels", "max_pixels"),
    "do_thumbnail": (),
    "do_center_crop": ("crop_size",),
    "do_image_splitting": (),
    "do_split_image": (),
    "do_pan_and_scan": (),
    "do_pad": ("pad_size",),
}
_LABEL_SWITCHES = ("do_reduce_labels", "do_convert_annotations")
# These keys change the results of certain classes, and are rejected for all other classes.
_CLASS_SPECIFIC_KEYS = ("rescale_offset", "offset", "include_top", "flip_channel_order")
# These steps mix the channels, so they are rejected even if they are a class's default.
_CHANNEL_MIXING_SWITCHES = ("do_grayscale", "do_color_quantize")


class _Config(NamedTuple):
    # The class name from the caller or the file. None if neither specifies one.
    processor: str | None
    settings: Spec

    @property
    def class_name(self) -> str | None:
        """Return the current name of the class, without a backend suffix."""
        if self.processor is None or self.processor.endswith("VideoProcessor"):
            return self.processor
        suffix = r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$"
        return re.sub(suffix, "", self.processor) + "ImageProcessor"

    @property
    def is_audio(self) -> bool:
        """Whether this is an audio config.

        Old image processors are also called feature extractors.
        """
        if self.class_name in PROCESSORS or self.class_name in UNSUPPORTED_PROCESSORS:
            return False
        is_extractor = (self.processor or "").endswith(("FeatureExtractor", "Wav2Vec2"))
        return "sampling_rate" in self.settings or (
            is_extractor and "image_mean" not in self.settings
        )

    def create_origin(self) -> Origin:
        return Origin(NAME, {"processor": self.processor} if self.processor else {})


def _read_huggingface(content: FileContent, processor: str | None = None) -> Normalizer:
    config = _parse_config(content.require_entries("A preprocessor_config.json"), processor)
    if config.is_audio:
        return _build_audio_normalizer(config)
    if config.class_name is None:
        return _build_image_normalizer(config, BASE_PROCESSOR)
    if config.class_name in PROCESSORS:
        return _build_image_normalizer(config, PROCESSORS[config.class_name])
    quoted_name = format_value(config.processor)
    reason = UNSUPPORTED_PROCESSORS.get(
        config.class_name, "is not a supported class, so its formula is unknown"
    )
    raise InvalidSpec(
        f"{quoted_name} {reason}. If the file is for a class that only rescales and normalizes, "
        "name a known one that does the same, as in processor=ViTImageProcessor, or register its "
        "constants as a spec of the kind image."
    )


def _parse_config(entries: Spec, processor: str | None) -> _Config:
    is_video = processor is not None and processor.endswith("VideoProcessor")
    sections = reversed(_SECTIONS) if is_video else _SECTIONS
    section = next((entries[key] for key in sections if key in entries), entries)
    if not isinstance(section, dict):
        raise InvalidSpec(
            f"The processor's settings must be a map, but are {format_value(section)}."
        )
    class_name = next((section[key] for key in _CLASS_KEYS if section.get(key) is not None), None)
    if class_name is not None:
        parse_value("The processor's class", options.parse_text, class_name)
    if processor is None and section.get("auto_map"):
        raise InvalidSpec(
            f"auto_map refers to custom code, {format_value(section['auto_map'])}, which is never "
            "executed. If it is equivalent to a supported class, name that with processor=."
        )
    processor_class = section.get("processor_class")
    if class_name is None and isinstance(processor_class, str) and "sampling_rate" not in section:
        class_name = processor_class.removesuffix("Processor") + "ImageProcessor"
    return _Config(processor or class_name, section)


def _build_image_normalizer(config: _Config, processor: ProcessorProfile) -> Image:
    settings = processor.resolve_settings(config.settings)
    _reject_unsupported_steps(config, processor, settings)
    settings |= processor.fixed

    def is_enabled(key: str) -> bool:
        # A missing key has its default, but transformers treats null as false.
        return settings.get(key) is not None and parse_value(key, options.flag, settings[key])

    def parse_channel_values(key: str) -> Floats:
        if settings.get(key) is None:
            raise InvalidSpec(
                f"The file has no {key}, and no class that has a default for it. Name the class, "
                "as in processor=ViTImageProcessor."
            )
        values: Floats = parse_value(key, parse_numbers, settings[key])
        return values

    mean, std, rescale = np.zeros(1), np.ones(1), 1.0
    if is_enabled("do_normalize"):
        mean, std = parse_channel_values("image_mean"), parse_channel_values("image_std")
    if is_enabled("do_rescale"):
        rescale = parse_value(
            "rescale_factor", options.parse_positive_number, settings["rescale_factor"]
        )
        mean = mean + (is_enabled("rescale_offset") or is_enabled("offset"))
    elif is_enabled("offset"):
        raise InvalidSpec("offset requires do_rescale, as in transformers.")
    if is_enabled("include_top"):
        with np.errstate(over="ignore"):  # `Image` rejects an infinite std.
            std = std * parse_channel_values("image_std")
    flips_channels = is_enabled("do_flip_channel_order")
    if flips_channels and not processor.flips_first:
        # The constants of `Image` are in the channel order of the result.
        mean, std = np.flip(mean), np.flip(std)
    # Repeat a single value for RGB. Otherwise it matches any axis, and CHW is accepted as HWC.
    is_grayscale = isinstance(settings.get("image_mean"), list) and len(settings["image_mean"]) == 1
    return Image(
        mean=np.repeat(mean, 3) if mean.size == std.size == 1 and not is_grayscale else mean,
        std=std,
        rescale=rescale,
        out_layout="CHW",
        reverse_channels=flips_channels,
        warnings=_build_image_warnings(config, processor, settings),
        origin=config.create_origin(),
    )


def _reject_unsupported_steps(config: _Config, processor: ProcessorProfile, settings: Spec) -> None:
    supported_keys = {
        *processor.defaults,
        *processor.fixed,
        *_GEOMETRY_SWITCHES,
        *_LABEL_SWITCHES,
    } - set(_CHANNEL_MIXING_SWITCHES)
    switches = [key for key in settings if key.startswith("do_") or key in _CLASS_SPECIFIC_KEYS]
    unsupported_keys = [key for key in switches if settings[key] and key not in supported_keys]
    layouts = {"data_format": "channels_first", "input_data_format": "channels_last"}
    unsupported_keys += [
        key
        for key, supported_layout in layouts.items()
        if settings.get(key) not in (None, supported_layout)
    ]
    # OwlViT reads this key, and other classes ignore it.
    if config.processor is None and settings.get("rescale") is False:
        unsupported_keys.append("rescale")
    if unsupported_keys:
        class_suffix = f" for {format_value(config.processor)}" if config.processor else ""
        raise InvalidSpec(
            f"The file or its class enables {format_values(unsupported_keys)}, which is not "
            f"supported{class_suffix}. Run that step yourself and set it to false in the file, or "
            "name the correct class with processor=."
        )


def _build_image_warnings(
    config: _Config, processor: ProcessorProfile, settings: Spec
) -> tuple[str, ...]:
    steps, file_settings = [], config.settings
    for switch, keys in _GEOMETRY_SWITCHES.items():
        parameter_text = ", ".join(
            f"{key} {format_value(file_settings[key])}" for key in keys if file_settings.get(key)
        )
        if file_settings.get(switch, bool(parameter_text)):
            step = switch.removeprefix("do_").replace("_", " ")
            steps.append(f"{step} ({parameter_text})" if parameter_text else step)
    step_text = "; ".join(steps)
    step_sentence = (
        f" The file asks for: {step_text}. The class's defaults may add more." if steps else ""
    )
    warnings = [
        f"Any resize, crop and padding of the processor is the caller's job.{step_sentence}"
    ]
    if settings.get("do_pad") and not processor.pads_pixels:
        warnings.append(
            "This class pads after it has normalized: pad the result with 0, not the pixels."
        )
    if processor.unsupported_steps:
        warnings.append(
            f"This class also {'; '.join(processor.unsupported_steps)}. That is not done here."
        )
    if config.processor is None:
        warnings.append(
            "The file names no class, so missing keys have the usual defaults, such as a rescale "
            "by 1/255. For those of a class, give processor=."
        )
    return tuple(warnings)


def _build_audio_normalizer(config: _Config) -> Normalizer:
    if config.processor not in (None, "Wav2Vec2", "Wav2Vec2FeatureExtractor"):
        raise InvalidSpec(
            f"{format_value(config.processor)} is an audio class whose feature extraction is not "
            "supported. Compute the features with transformers. To normalize them further, fit "
            "the kind standardize or use per_sample. For a class that only normalizes each "
            "waveform independently, give processor=Wav2Vec2FeatureExtractor."
        )
    unsupported_keys = config.settings.keys() - {*_WAV2VEC2_DEFAULTS, "processor_class"}
    if config.processor is None and unsupported_keys:
        raise InvalidSpec(
            "The only supported audio class is Wav2Vec2FeatureExtractor, which has no "
            f"{format_values(sorted(unsupported_keys))}."
        )
    settings = _WAV2VEC2_DEFAULTS | config.settings
    normalizes = parse_value("do_normalize", options.flag, settings["do_normalize"])
    returns_mask = parse_value(
        "return_attention_mask", options.flag, settings["return_attention_mask"]
    )
    if settings["feature_size"] != 1:
        raise InvalidSpec(
            f"feature_size must be 1, but is {format_value(settings['feature_size'])}."
        )
    if returns_mask and settings["padding_value"] != 0:
        raise InvalidSpec(
            "Masked elements are set to 0, but padding_value is "
            f"{format_value(settings['padding_value'])}."
        )
    rate = format_value(settings["sampling_rate"])
    warning = f"Resampling to {rate} Hz and padding are the caller's job."
    if returns_mask:
        warning += " Send a mask with padded batches."
    else:
        warning += " The model takes no mask, so the processor counts padding as data: send none."
    if not normalizes:
        return Identity(dtype="float32", warnings=(warning,), origin=config.create_origin())
    return PerSample(epsilon=_WAV2VEC2_EPSILON, warnings=(warning,), origin=config.create_origin())


HUGGINGFACE = Format(
    NAME,
    matches_signature=lambda content: not _IDENTIFYING_KEYS.isdisjoint(content.foreign_entries),
    read=_read_huggingface,
    read_options={"processor": options.parse_text},
)
