"""Compares every image and video processor of the installed transformers with its import."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import normserve
from normserve.errors import InvalidSpec
from normserve.interop.huggingface_classes import PROCESSORS, UNSUPPORTED_PROCESSORS
from tests.interop import transformers_walk
from tests.support import skip_unless_available

pytestmark = pytest.mark.system


PIXEL = np.array([[transformers_walk.COLOUR]], np.uint8)
# With their defaults these mix the channels, and they have no step that normalizes.
MATCHERS = ("EfficientLoFTR", "LightGlue", "SuperGlue")
NEVER_NORMALIZE = (*MATCHERS, "LayoutLMv2", "MobileViT", "SuperPoint", "Swin2SR")


def run_all_processors():
    skip_unless_available(find_spec("torchvision"), "torchvision, which `make torch` installs")
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", transformers_walk.__file__]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def should_refuse(name, config):
    if name.removesuffix("Pil") in UNSUPPORTED_PROCESSORS:
        return True
    if name.startswith((*MATCHERS, "ImageGPT")) and "do_grayscale" not in config:
        return True
    return (name.startswith(NEVER_NORMALIZE) and config.get("do_normalize", False)) or (
        name.startswith("LayoutLMv2") and config.get("do_rescale", False)
    )


def describe_mismatch(name, run, config):
    """Return how the import of `config` differs from the `run` of the class `name`, or None."""
    try:
        normalizer = normserve.loads(json.dumps(config))
    except InvalidSpec as error:
        is_expected = should_refuse(name, run["config"]) and "processor=" in str(error)
        return None if is_expected else f"refused: {error}"
    if should_refuse(name, run["config"]):
        return "not refused"
    actual, expected = normalizer.apply(PIXEL).ravel(), np.array(run["values"])
    tolerance = 1e-2 if name.startswith("Llama4") else 1e-5
    matches = np.isclose(actual[:, None], expected, rtol=tolerance, atol=tolerance)
    if not matches.any(axis=1).all() or np.any(np.diff(matches.argmax(axis=1)) <= 0):
        return f"gives {actual}, but the class {expected[:6]}"
    padding, warnings = expected[~matches.any(axis=0)], " ".join(normalizer.warnings)
    # Under these constants, no pixel is normalized to 0.
    if run["config"].get("do_normalize") and run["config"]["do_rescale"]:
        if 0 in padding and "with 0" not in warnings:
            return "pads the result without a warning"
        is_centre_crop = run["saved"].get("do_center_crop")
        if np.any(padding) and not is_centre_crop and "pad the pixels before" not in warnings:
            return "pads the pixels without a warning"
    is_picture = len(run["shape"]) > 2 and run["shape"][-3] == 3 and min(run["shape"][-2:]) > 16
    if not is_picture and "This class also" not in warnings:
        return f"gives the shape {run['shape']} without a warning"
    return None


def test_every_class_matches_transformers_or_is_rejected():
    classes = run_all_processors()
    assert {name.removesuffix("Pil") for name in classes} == {*PROCESSORS, *UNSUPPORTED_PROCESSORS}
    mismatches = []
    for name, runs in classes.items():
        key = "video_processor_type" if "VideoProcessor" in name else "image_processor_type"
        # Only these may fail, so that a class that always fails is detected.
        for label in ("no rescale", "no normalize", "padded"):
            if "error" in runs[label]:
                del runs[label]
        for label, run in runs.items():
            if "error" in run and not should_refuse(name, run["config"]):
                mismatches.append(f"{name}, {label}: did not run: {run['error']}")
                continue
            # A file with only the configured keys, and the complete file that the class saves.
            for config in filter(None, (run["config"] | {key: name}, run.get("saved"))):
                if mismatch := describe_mismatch(name, run, config):
                    mismatches.append(f"{name}, {label}: {mismatch}")
    assert not mismatches, "\n".join(dict.fromkeys(mismatches))
