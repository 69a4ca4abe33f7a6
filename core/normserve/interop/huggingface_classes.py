"""The formula and the unsupported steps of each image and video processor of transformers.

A test checks every class of the installed transformers against its entry here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from normserve.spec.options import Spec


@dataclass(frozen=True)
class ProcessorProfile:
    """The behaviour of one processor class, in terms of its config keys."""

    # Every key that affects its results, with its default.
    defaults: Spec
    # Settings that are hard-coded in the class, and override the file.
    fixed: Spec = field(default_factory=dict)
    # From aliases to standard keys. An alias is read if the standard key is missing.
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    # From aliases to standard keys. An alias takes precedence over the standard key.
    overrides: Mapping[str, str] = field(default_factory=dict)
    # Whether it reverses the channels before it normalizes, and not after.
    flips_first: bool = False
    # Whether do_pad pads the input pixels. Most classes pad the result, which gives another border.
    pads_pixels: bool = False
    # Its steps other than resize and crop, as phrases that follow "This class".
    unsupported_steps: tuple[str, ...] = ()

    def resolve_settings(self, file_settings: Spec) -> Spec:
        """Return `file_settings` under the standard keys, with defaults for missing keys."""
        fallbacks, overrides = (
            {
                standard_key: file_settings[key]
                for key, standard_key in names.items()
                if key in file_settings
            }
            for names in (self.fallbacks, self.overrides)
        )
        return self.defaults | fallbacks | file_settings | overrides


def _list_class_names(images: str = "", videos: str = "") -> list[str]:
    """Return the class names for the space-separated model families in `images` and `videos`."""
    return [
        *(f"{family}ImageProcessor" for family in images.split()),
        *(f"{family}VideoProcessor" for family in videos.split()),
    ]


def _map_classes[T](value: T, images: str = "", videos: str = "") -> dict[str, T]:
    return dict.fromkeys(_list_class_names(images, videos), value)


def _create_defaults(mean: list[float], std: list[float]) -> Spec:
    return _BASE_DEFAULTS | {"image_mean": mean, "image_std": std}


# A class with only these keys has no step that normalizes.
_RESCALED: Spec = {"do_rescale": True, "rescale_factor": 1 / 255}
_BASE_DEFAULTS = _RESCALED | {"do_normalize": True}
_OFF = {"do_rescale": False, "do_normalize": False}
_HALF = _create_defaults([0.5] * 3, [0.5] * 3)
_UNIT = _create_defaults([0.0] * 3, [1.0] * 3)
_IMAGENET = _create_defaults([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_CLIP = _create_defaults([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])
# Older files have the last key of each of these, which transformers does not read.
_VIVIT = _HALF | {"rescale_factor": 1 / 127.5, "offset": True, "do_zero_centering": True}
_MOBILEVIT = _RESCALED | {"do_flip_channel_order": True, "do_flip_channels": True}

_DEFAULTS: dict[str, Spec] = {
    **_map_classes(
        _HALF,
        "Apertus1p5 Aria Beit ConvNext Cosmos3Edge DeepseekOcr2 DeiT DepthPro Donut DPT Fuyu "
        "Gemma3 Idefics2 Idefics3 Inkling2 Kimi_K25 LayoutLMv3 Lfm2Vl Llama4 MiniCPMOcr "
        "MiniCPMV4_6 Mllama MobileNetV1 MobileNetV2 Molmo2 MuseGlimmer NeoMME Ovis2_5 PerceptionLM "
        "Phi4Multimodal PI0 PPOCRV5ServerRec PPOCRV6SmallRec PromptDepthAnything Sam3 Siglip "
        "Siglip2 SmolVLM UltraVBert UnlimitedOcr VideoLlama3 VideoMAE Vilt ViT VitMatte ZoeDepth",
        videos="CohereCompass Cosmos3Edge HYV4VL Kimi_K25 MiniCPMOcr MiniCPMV4_6 Molmo3 "
        "MuseGlimmer Ovis2_5 PerceptionLM Qwen3VL SmolVLM VideoLlama3 VideoMAE",
    ),
    **_map_classes(
        _IMAGENET,
        "ConditionalDetr DeformableDetr Detr DINOv3ViT Eomt GroundingDino Levit Mask2Former "
        "MaskFormer Nougat OneFormer Perceiver PoolFormer Pvt RfDetr Sam Sam2 Sapiens2 Segformer "
        "SegGpt SLANeXt TextNet VitPose Yolos",
        videos="Sam2Video Timesformer Videomt VJEPA2",
    ),
    **_map_classes(
        _CLIP,
        "Bit Blip BridgeTower ChineseCLIP CLIP Cohere2Vision CohereCompass DeepseekVL "
        "DeepseekVLHybrid Emu3 Ernie4_5_VLMoe Ernie4_5_VL_Moe Flava Glm46V Glm4v Glm5Next Glmga "
        "GlmImage GotOcr2 GraniteDocling HunYuanVL HYV4VL Idefics Inkling Janus Llava LlavaNext "
        "LlavaOnevision MiniMaxM3VL NemotronH_Omni_Reasoning_V3 Ovis2 Owlv2 OwlViT PaddleOCRVL "
        "Pixtral PPChart2Table Qwen2VL Step3p7 VideoLlava",
        videos="Ernie4_5_VLMoe Glm46V Glm4v Glm5Next Glmga InstructBlipVideo InternVL "
        "LlavaNextVideo LlavaOnevision MiniMaxM3VL Qwen2VL VideoLlava",
    ),
    **_map_classes(
        _UNIT,
        "PPDocLayoutV2 PPDocLayoutV3 PPDocLayoutV4",
        videos="EmbeddingGemma2 Gemma4 Gemma4Unified",
    ),
    **_map_classes(
        _create_defaults([0.406, 0.456, 0.485], [0.225, 0.224, 0.229]), "PPLCNet PPOCRV5ServerDet"
    ),
    **_map_classes(_create_defaults([0.42, 0.411, 0.296], [0.213, 0.156, 0.143]), "CHMv2"),
    **_map_classes(_create_defaults([0.7931] * 3, [0.1738] * 3), "PPFormulaNet"),
    **_map_classes(
        _create_defaults([1.0] * 3, [1.0] * 3) | {"rescale_factor": 0.0078}, "Chameleon"
    ),
    **_map_classes(_BASE_DEFAULTS | {"do_normalize": False}, "GLPN Tipsv2 Tipsv2Dpt UVDoc"),
    **_map_classes(_UNIT | {"do_normalize": False}, "Gemma4 Gemma4Unified"),
    **_map_classes(_IMAGENET | {"do_normalize": False}, "RTDetr"),
    **_map_classes(_HALF | _OFF, videos="Molmo2"),
    **_map_classes(_BASE_DEFAULTS | _OFF, videos="NemotronH_Omni_Reasoning_V3 PeVideo"),
    **_map_classes(_HALF | {"rescale_offset": False, "include_top": True}, "EfficientNet"),
    **_map_classes(_HALF | {"do_flip_channel_order": True}, "Tvp"),
    **_map_classes(_HALF | {"do_color_quantize": True}, "ImageGPT"),
    **_map_classes(_VIVIT, "Vivit", videos="Vivit"),
    **_map_classes(_MOBILEVIT, "MobileViT"),
    **_map_classes(_RESCALED, "SuperPoint Swin2SR"),
    **_map_classes(_RESCALED | {"do_grayscale": True}, "EfficientLoFTR LightGlue SuperGlue"),
    **_map_classes({}, "LayoutLMv2"),
}

_FIXED: dict[str, Spec] = {
    **_map_classes(
        {"do_flip_channel_order": True},
        "LayoutLMv2 PPLCNet PPOCRV5ServerDet PPOCRV6SmallRec UVDoc",
    ),
    **_map_classes({"offset": False, "rescale_offset": True}, videos="Vivit"),
    **_map_classes(_BASE_DEFAULTS, videos="NemotronH_Omni_Reasoning_V3"),
    # These pad the result without a switch.
    **_map_classes(
        {"do_pad": True},
        "Emu3 Gemma4 Gemma4Unified Mask2Former MaskFormer OneFormer Siglip2",
        videos="EmbeddingGemma2 Gemma4 Gemma4Unified",
    ),
}

_DETECTORS = "ConditionalDetr DeformableDetr Detr GroundingDino RfDetr Yolos"
_NORM_KEYS = {"norm_mean": "image_mean", "norm_std": "image_std"}
_FALLBACKS = {
    **_map_classes({"pad_and_return_pixel_mask": "do_pad"}, _DETECTORS),
    **_map_classes(_NORM_KEYS, "NemotronH_Omni_Reasoning_V3"),
}
_OVERRIDES = {
    **_map_classes({"rescale": "do_rescale"}, "OwlViT Owlv2"),
    **_map_classes(_NORM_KEYS, videos="NemotronH_Omni_Reasoning_V3"),
}

_PADS_BY_DEFAULT = _list_class_names(
    f"{_DETECTORS} Apertus1p5 BridgeTower CHMv2 Idefics2 Idefics3 Lfm2Vl PI0 Pixtral "
    "PPOCRV5ServerRec PPOCRV6SmallRec Sam SLANeXt SmolVLM Tvp UltraVBert Vilt VitMatte",
    videos="SmolVLM",
)
_PADS_PIXELS = _list_class_names(
    "Aria DeepseekOcr2 DeepseekVL DeepseekVLHybrid Donut Eomt Fuyu Glm5Next Inkling Inkling2 Janus "
    "Kimi_K25 Llama4 Llava LlavaNext LlavaOnevision Mllama NeoMME Nougat Owlv2 Phi4Multimodal "
    "PPFormulaNet Sapiens2 Swin2SR UnlimitedOcr ZoeDepth",
    videos="Glm5Next Kimi_K25",
)

_UNSUPPORTED_STEPS = {
    "may pad the pixels before it normalizes": _PADS_PIXELS,
    "may split an image into tiles": _list_class_names(
        "Aria Cohere2Vision DeepseekOcr2 Eomt Gemma3 GotOcr2 GraniteDocling Idefics2 Idefics3 "
        "Lfm2Vl Llama4 LlavaNext LlavaOnevision MiniCPMOcr MiniCPMV4_6 Mllama Molmo2 Ovis2 "
        "PerceptionLM Phi4Multimodal SmolVLM Step3p7 UltraVBert UnlimitedOcr",
        videos="MiniCPMOcr MiniCPMV4_6",
    ),
    "adds tiles that are filled with 0, to even out a batch": _list_class_names(
        "GraniteDocling LlavaNext LlavaOnevision Mllama Phi4Multimodal"
    ),
    "cuts the result into patches": _list_class_names(
        "CohereCompass Cosmos3Edge Ernie4_5_VLMoe Ernie4_5_VL_Moe Fuyu Gemma4 Gemma4Unified Glm46V "
        "Glm4v Glm5Next Glmga GlmImage HunYuanVL HYV4VL Inkling Inkling2 Kimi_K25 Lfm2Vl "
        "MiniCPMOcr MiniCPMV4_6 MiniMaxM3VL Molmo2 MuseGlimmer NemotronH_Omni_Reasoning_V3 NeoMME "
        "Ovis2_5 PaddleOCRVL Qwen2VL Siglip2 VideoLlama3",
        videos="CohereCompass Cosmos3Edge EmbeddingGemma2 Ernie4_5_VLMoe Gemma4 Gemma4Unified "
        "Glm46V Glm4v Glm5Next Glmga HYV4VL Kimi_K25 MiniCPMOcr MiniCPMV4_6 MiniMaxM3VL Molmo2 "
        "Molmo3 MuseGlimmer Ovis2_5 Qwen2VL Qwen3VL VideoLlama3",
    ),
    "may sample the frames": [name for name in _DEFAULTS if name.endswith("VideoProcessor")],
    "joins neighbouring frames along the channels": _list_class_names(
        videos="NemotronH_Omni_Reasoning_V3"
    ),
    "draws the time on each frame": _list_class_names(videos="Ernie4_5_VLMoe"),
    "may drop patches that repeat": _list_class_names(videos="VideoLlama3"),
    "may crop the margins": _list_class_names("MiniCPMOcr Nougat PPFormulaNet"),
    "may rotate the page": _list_class_names("Donut Nougat PPFormulaNet"),
    "cuts out each person's box": _list_class_names("Sapiens2 VitPose"),
    "may read the text with OCR": _list_class_names("LayoutLMv2 LayoutLMv3"),
    "adds the rescaled trimap as a fourth channel": _list_class_names("VitMatte"),
    "scales the depth prompt": _list_class_names("PromptDepthAnything"),
    "prepares the prompt's images and masks": _list_class_names("SegGpt"),
    "may make codebook pixels and a mask, with other constants": _list_class_names("Flava"),
    "makes high_res_pixel_values, with other constants": _list_class_names("DeepseekVLHybrid"),
    "rounds each step to bfloat16, which changes the third digit": _list_class_names("Llama4"),
}

PROCESSORS = {
    name: ProcessorProfile(
        defaults | {"do_pad": name in _PADS_BY_DEFAULT},
        fixed=_FIXED.get(name, {}),
        fallbacks=_FALLBACKS.get(name, {}),
        overrides=_OVERRIDES.get(name, {}),
        flips_first=name == "PPOCRV6SmallRecImageProcessor",
        pads_pixels=name in _PADS_PIXELS,
        unsupported_steps=tuple(
            step for step, names in _UNSUPPORTED_STEPS.items() if name in names
        ),
    )
    for name, defaults in _DEFAULTS.items()
}
# For a file that names no class.
BASE_PROCESSOR = ProcessorProfile(_BASE_DEFAULTS)

# The classes that are rejected, each with the reason.
UNSUPPORTED_PROCESSORS = {
    **_map_classes(
        "standardizes each image by its own mean and deviation, as the kind per_sample does",
        "Kosmos2_5 Pix2Struct",
    ),
    **_map_classes("takes its constants from timm's config.json, so read that file", "TimmWrapper"),
}
