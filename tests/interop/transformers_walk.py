"""Runs every image and video processor of the installed transformers, and prints the results.

The images have one colour, so resizing, tiling and patching change no value. Each class therefore
runs with its default geometry, and produces three values and those of its padding.
"""

import inspect
import json
import sys
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np

COLOUR = (40, 120, 230)
_CUSTOM_CONSTANTS = {
    "image_mean": [0.1, 0.2, 0.3],
    "image_std": [0.4, 0.5, 0.6],
    "rescale_factor": 1 / 128,
}
_ON = _CUSTOM_CONSTANTS | {"do_rescale": True, "do_normalize": True}
_UNMIXED = {"do_grayscale": False, "do_color_quantize": False}
CONFIGS = {
    "defaults": {},
    "own constants": _ON | _UNMIXED | {"norm_mean": [0.3, 0.2, 0.1]},
    "no rescale": _ON | _UNMIXED | {"do_rescale": False},
    "no normalize": _ON | _UNMIXED | {"do_normalize": False, "rescale": False},
    "padded": _ON | _UNMIXED | {"do_resize": False, "do_center_crop": False, "do_pad": True},
}
# Settings that some classes require.
_REQUIRED_SETTINGS = {
    "DPT": {"size_divisor": 32},
    "LayoutLMv": {"apply_ocr": False},
    "Ernie4_5_VLMoeVideo": {"draw_on_frames": False},
    "NemotronH_Omni_Reasoning_V3Video": {"norm_mean": [0.3, 0.2, 0.1], "norm_std": [0.6, 0.5, 0.4]},
}


# These only make the largest results smaller, which saves most of the time.
_SIZE_LIMITS = {
    (
        *("ConditionalDetr", "DeformableDetr", "Detr", "GroundingDino", "Mask2Former"),
        *("MaskFormer", "OneFormer", "RfDetr", "Yolos"),
    ): {"size": {"shortest_edge": 64, "longest_edge": 128}},
    (
        *("DepthPro", "Donut", "Nougat", "Owlv2", "PPChart", "PPDoc", "PPFormula", "Sam2", "Sam3"),
        "Sapiens",
    ): {"size": {"height": 96, "width": 96}},
    ("Idefics3", "SmolVLMImage", "UltraVBert"): {
        "size": {"longest_edge": 128},
        "max_image_size": {"longest_edge": 64},
    },
    ("Kosmos2_5", "Pix2Struct", "GraniteDocling"): {"max_patches": 4},
    ("PerceptionLMImage",): {"max_num_tiles": 2},
}


def _iter_processor_classes():
    from transformers import models

    for path in sorted(Path(models.__file__).parent.glob("*/*_processing_*.py")):
        if path.parent.name != "auto" and path.name.startswith(("image_", "video_")):
            module = import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            for name, candidate in vars(module).items():
                is_defined_here = (
                    inspect.isclass(candidate) and candidate.__module__ == module.__name__
                )
                if is_defined_here and hasattr(candidate, "from_dict"):
                    yield name, candidate


def _create_call_arguments(name):
    """Return the call arguments for the class `name`, with two images of different shapes."""
    wide, tall = (np.full((*shape, 3), COLOUR, np.uint8) for shape in ((56, 112), (112, 56)))
    if "VideoProcessor" in name:
        return {"videos": [np.stack([wide] * 4)], "do_sample_frames": False}
    if name.startswith("VitMatte"):
        return {"images": [wide], "trimaps": [wide[..., 0] * 0]}
    if name.startswith("VitPose"):
        return {"images": [wide], "boxes": [[[45, 18, 15, 20]]]}
    if name.startswith("Fuyu"):
        return {"images": [[wide]]}
    if name.startswith("Vilt"):
        return {"images": [wide, tall], "return_tensors": "pt"}
    return {"images": [wide, tall]}


def _to_arrays(output):
    if isinstance(output, list | tuple):
        return [array for item in output for array in _to_arrays(item)]
    return [np.asarray(output.float() if hasattr(output, "float") else output)]


def _run_processor(name, processor_class, config):
    processor = processor_class(**config)
    output = processor(**_create_call_arguments(name))
    if hasattr(output, "keys"):
        output = next(
            output[key] for key in output if key.startswith(("pixel_values", "image", "flat"))
        )
    arrays = _to_arrays(output)
    # The distinct values in order of first occurrence, which is the channel order.
    flat = np.concatenate([array.ravel() for array in arrays])
    starts = flat[np.flatnonzero(np.diff(flat, prepend=np.nan))]
    values, first = np.unique(starts[:200_000], return_index=True)
    rest = np.setdiff1d(starts, values)
    return {
        "saved": json.loads(processor.to_json_string()),
        "values": [*values[np.argsort(first)].tolist(), *rest.tolist()],
        "shape": arrays[0].shape,
    }


def main():
    warnings.simplefilter("ignore")
    runs = {}
    for name, processor_class in _iter_processor_classes():
        settings = {}
        for prefix, keys in (_REQUIRED_SETTINGS | _SIZE_LIMITS).items():
            settings |= keys if name.startswith(prefix) else {}
        runs[name] = {}
        for label, config in CONFIGS.items():
            try:
                run = _run_processor(name, processor_class, config | settings)
            except Exception as error:  # Some classes fail if a step is disabled.
                run = {"error": repr(error)}
            runs[name][label] = run | {"config": config | settings}
    json.dump(runs, sys.stdout)


if __name__ == "__main__":
    main()
