"""The data and constants that all contenders share."""

import numpy as np
from numpy.typing import NDArray

IMAGENET_MEAN = np.array([123.675, 116.28, 103.53], np.float32)
IMAGENET_STD = np.array([58.395, 57.12, 57.375], np.float32)
IMAGE_SPEC = {"kind": "image", "mean": IMAGENET_MEAN.tolist(), "std": IMAGENET_STD.tolist()}

ROW_MEAN = np.linspace(-5, 5, 64, dtype=np.float32)
ROW_STD = np.linspace(0.5, 4, 64, dtype=np.float32)
ROW_NAMES = [f"feature_{number}" for number in range(64)]
ROW_SPEC = {"kind": "standardize", "mean": ROW_MEAN.tolist(), "std": ROW_STD.tolist()}
ROW_FILL = np.linspace(1, 2, 64, dtype=np.float32)
RECIPE_SPEC = {
    "kind": "chain",
    "steps": [{"kind": "fill", "value": ROW_FILL.tolist()}, {"kind": "log1p"}, ROW_SPEC],
}


def make_images(count: int) -> NDArray[np.uint8]:
    return np.random.default_rng(0).integers(0, 256, (count, 224, 224, 3), np.uint8)


def make_rows(count: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((count, 64), np.float32) * ROW_STD + ROW_MEAN


def check_agreement(results: dict[str, NDArray[np.floating]]) -> None:
    """Raise if `results` differ, since timings of different computations are not comparable."""
    first, *others = results
    for name in others:
        if not np.allclose(results[name], results[first], 2e-5, 2e-5, equal_nan=True):
            raise RuntimeError(f"The results of {name} differ from those of {first}.")
