"""Imported Hugging Face configs, against the processors of transformers."""

import json
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import normserve
from normserve.errors import FeatureMismatch, InvalidSpec
from normserve.interop.huggingface_classes import PROCESSORS
from tests.interop.support import assert_all_interfaces_read
from tests.support import assert_close, run_example

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
NO_GEOMETRY = {"do_resize": False, "do_center_crop": False, "do_pad": False}
CUSTOM_CONSTANTS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
VARIATIONS = [
    {},
    CUSTOM_CONSTANTS | {"do_normalize": True},
    {"image_mean": 0.3, "image_std": 0.2, "rescale_factor": 1 / 128},
    {"do_rescale": False},
    {"do_normalize": False},
    {"do_rescale": None, "do_normalize": None},
]
# The families whose geometry steps can be disabled. test_huggingface_walk.py runs all families.
FAMILIES = """
Beit Bit Blip BridgeTower ChineseCLIP CLIP ConditionalDetr ConvNext DeformableDetr DeiT Detr Donut
DPT EfficientNet Gemma3 GLPN GroundingDino Levit Llava Mask2Former MaskFormer MobileNetV1
MobileNetV2 MobileViT Nougat OwlViT Perceiver PoolFormer Pvt RTDetr Sam Segformer Siglip Swin2SR
TextNet VideoMAE Vilt ViT Vivit Yolos
"""
SPECIAL = [
    ("EfficientNet", CUSTOM_CONSTANTS | {"rescale_offset": True}),
    ("EfficientNet", CUSTOM_CONSTANTS | {"include_top": False}),
    ("MobileViT", {"do_flip_channel_order": False}),
    ("Vivit", {"offset": False}),
    ("OwlViT", {"rescale": False, "do_rescale": True}),
]


def load_config(config, **options):
    return normserve.loads(json.dumps(config), **options)


@cache
def get_model_directories():
    from transformers import models

    return {
        path.name.replace("_", ""): path.name for path in Path(models.__file__).parent.iterdir()
    }


def run_transformers_processor(family, config):
    # Import from the model's module, since the package exports some classes only if torch is
    # installed.
    directory = get_model_directories()[family.lower()]
    module_prefix, class_suffix = ("", "") if family == "Vivit" else ("pil_", "Pil")
    module = import_module(
        f"transformers.models.{directory}.image_processing_{module_prefix}{directory}"
    )
    video = family in ("VideoMAE", "Vivit")
    processor = getattr(module, f"{family}ImageProcessor{class_suffix}")
    no_geometry = dict(NO_GEOMETRY)
    if family in ("Donut", "Nougat"):
        no_geometry |= {"do_thumbnail": False} | (
            {"do_crop_margin": False} if family == "Nougat" else {}
        )
    with warnings.catch_warnings(action="ignore"):
        output = processor.from_dict(config | no_geometry)(
            [PIXELS] if video else PIXELS, return_tensors="np"
        )
    return np.reshape(output["pixel_values"], (3, 64, 64))


@pytest.mark.system
@pytest.mark.parametrize(
    ("family", "config"),
    [(family, config) for family in FAMILIES.split() for config in VARIATIONS] + SPECIAL,
    ids=str,
)
def test_every_class_matches_transformers_or_is_rejected(family, config):
    named = config | {"image_processor_type": f"{family}ImageProcessor"}
    never_normalizes = "do_normalize" not in PROCESSORS[f"{family}ImageProcessor"].defaults
    if (never_normalizes and config.get("do_normalize")) or (
        family == "Vivit" and not config.get("do_rescale", True)
    ):
        with pytest.raises(InvalidSpec, match=r"do_normalize|offset"):
            load_config(named)
        return
    normalizer = load_config(named)
    assert_close(normalizer.apply(PIXELS), run_transformers_processor(family, config), 1e-5)
    assert (normalizer.revert(normalizer.apply(PIXELS), dtype="uint8") == PIXELS).all()


@pytest.mark.parametrize(
    "config",
    [
        {"feature_extractor_type": "ViTFeatureExtractor"},
        {"image_processor_type": "ViTImageProcessorFast"},
        {"image_processor": {"image_processor_type": "ViTImageProcessor"}, "patch_size": 4},
        {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    ],
)
def test_the_ways_to_name_a_class(config):
    assert load_config(config) == load_config(
        {"size": 1}, format="huggingface", processor="ViTImageProcessor"
    )
    assert load_config(config).origin.format == "huggingface"


def test_a_single_mean_does_not_let_chw_pass_for_hwc():
    with pytest.raises(FeatureMismatch, match="CHW"):
        load_config({"image_processor_type": "RTDetrImageProcessor"}).apply(
            PIXELS.transpose(2, 0, 1)
        )


@pytest.mark.parametrize(
    ("config", "is_named"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, True),
        ({"image_processor_type": "DetrImageProcessor", "do_pad": False}, False),
        ({"image_processor_type": "DPTImageProcessor", "do_pad": True}, True),
        ({"image_processor_type": "DPTImageProcessor"}, False),
        ({"image_processor_type": "ViTImageProcessor", "do_pad": True}, True),
        (CUSTOM_CONSTANTS | {"do_pad": True}, True),
        ({"image_processor_type": "DonutImageProcessor", "do_pad": True}, False),
    ],
)
def test_padding_that_comes_after_is_named(config, is_named):
    assert (
        any("pad the result with 0" in warning for warning in load_config(config).warnings)
        == is_named
    )


@pytest.mark.service
def test_a_video_processor_is_a_separate_class(http, name, tmp_path):
    video = {"video_processor_type": "VivitVideoProcessor", "do_normalize": True}
    normalizer = assert_all_interfaces_read(http, name, tmp_path, json.dumps(video).encode())
    clip = np.array([0, 255], np.uint8).repeat(3).reshape(2, 1, 1, 3)
    assert_close(normalizer.apply(clip), np.repeat([-3, 1], 3).reshape(2, 3, 1, 1))
    both = {"image_processor": CUSTOM_CONSTANTS, "video_processor": video}
    assert load_config({"video_processor": video}) == normalizer
    assert load_config(both, processor="VivitVideoProcessor") == normalizer
    assert load_config(both) == load_config(CUSTOM_CONSTANTS)


def test_unsupported_steps_are_named_in_a_warning():
    assert (
        "patches" in load_config({"image_processor_type": "Qwen2VLImageProcessorFast"}).warnings[1]
    )
    assert "tiles" in load_config({"image_processor_type": "LlavaNextImageProcessor"}).warnings[1]


def test_an_audio_config_gets_an_audio_hint():
    with pytest.raises(InvalidSpec, match="per_sample") as raised:
        load_config({"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": 16000})
    assert "image" not in str(raised.value)


def test_resize_and_crop_are_named():
    config = {"do_resize": True, "size": 256, "do_center_crop": True, "crop_size": 224}
    [warning] = load_config(config | {"image_processor_type": "CLIPImageProcessor"}).warnings
    assert "caller's job" in warning
    assert "resize (size 256); center crop (crop_size 224)" in warning


@pytest.mark.parametrize(
    ("config", "mentions"),
    [
        (
            CUSTOM_CONSTANTS | {"image_processor_type": "NewImageProcessor"},
            "NewImageProcessor.*processor=",
        ),
        (
            CUSTOM_CONSTANTS | {"video_processor_type": "NewVideoProcessor"},
            "NewVideoProcessor.*processor=",
        ),
        ({"image_processor_type": "Pix2StructImageProcessor"}, r"Pix2Struct.*per_sample"),
        ({"image_processor_type": "SuperGlueImageProcessor"}, "do_grayscale"),
        (CUSTOM_CONSTANTS | {"rescale": False}, "'rescale'.*processor="),
        ({"feature_extractor_type": "WhisperFeatureExtractor"}, "WhisperFeatureExtractor"),
        ({"do_normalize": True, "sampling_rate": 1, "num_mel_bins": 80}, "num_mel_bins"),
        ({"do_normalize": True}, "processor="),
        (CUSTOM_CONSTANTS | {"auto_map": {"AutoImageProcessor": "my.Own"}}, "my.Own"),
        (CUSTOM_CONSTANTS | {"processor_class": "Kosmos2_5Processor"}, "Kosmos2_5"),
        (CUSTOM_CONSTANTS | {"do_flip_channel_order": True}, "do_flip_channel_order"),
        (
            CUSTOM_CONSTANTS
            | {"image_processor_type": "ViTImageProcessor", "rescale_offset": True},
            "offset",
        ),
        (CUSTOM_CONSTANTS | {"do_color_quantize": True}, "do_color_quantize"),
        (CUSTOM_CONSTANTS | {"data_format": "channels_last"}, "data_format"),
        (CUSTOM_CONSTANTS | {"do_normalize": "yes"}, "do_normalize"),
        (CUSTOM_CONSTANTS | {"rescale_factor": 0}, "rescale_factor"),
        (CUSTOM_CONSTANTS | {"image_std": [1, 0, 1]}, "std"),
        (CUSTOM_CONSTANTS | {"image_mean": [1, 2]}, "shapes"),
        ({"image_processor_type": ["x"]}, "class"),
        ({"image_processor": 1}, "map"),
        (
            {
                "sampling_rate": 1,
                "do_normalize": True,
                "return_attention_mask": True,
                "padding_value": 1,
            },
            "padding_value",
        ),
    ],
)
def test_unsupported_settings_are_rejected_by_name(config, mentions):
    with pytest.raises(InvalidSpec, match=mentions):
        load_config(config)


@pytest.mark.parametrize("normalizes", [True, False])
@pytest.mark.parametrize("masks", [True, False])
def test_wav2vec2(masks, normalizes):
    from transformers import Wav2Vec2FeatureExtractor

    extractor = Wav2Vec2FeatureExtractor(return_attention_mask=masks, do_normalize=normalizes)
    quiet = np.random.default_rng(0).normal(1e-3, 3e-4, (2, 50)).astype("f4")
    quiet[1, 30:] = 0
    output = extractor(
        [quiet[0], quiet[1, :30]], padding=True, sampling_rate=16000, return_tensors="np"
    )
    normalizer = normserve.loads(extractor.to_json_string())
    assert_close(normalizer.apply(quiet, mask=output.get("attention_mask")), output["input_values"])


@pytest.mark.parametrize("section", ["pretrained_cfg", None])
def test_timm(section):
    settings = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "input_size": [3, 8, 8]}
    normalizer = load_config(
        {"architecture": "net"} | ({section: settings} if section else settings)
    )
    expected = (PIXELS - 255 * np.array(settings["mean"])) / (255 * np.array(settings["std"]))
    assert_close(normalizer.apply(PIXELS), expected.transpose(2, 0, 1))
    assert normalizer.origin.describe() == {"format": "timm", "architecture": "net"}
    assert "input_size [3, 8, 8]" in normalizer.warnings[0]


@pytest.mark.system
def test_real_configs(corpus):
    normalizers = {
        path.name.split("--")[1][:3]: normserve.load(path) for path in corpus.glob("configs/hf/*")
    }
    assert normalizers.pop("wav").spec["epsilon"] == 1e-7
    assert_close(normalizers.pop("vit").apply(PIXELS), PIXELS.transpose(2, 0, 1) / 127.5 - 1)
    assert set(normalizers.values()) == {normserve.preset("imagenet", out_layout="CHW")}


@pytest.mark.system
@pytest.mark.parametrize("model", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_the_vision_example(server, model):
    output = run_example("vision.py", server.url, model)
    assert "(1, 3, 224, 224) matches" in output
