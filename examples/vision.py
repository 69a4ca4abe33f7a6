"""Serves a pretrained model's own preprocessing, and checks it against transformers.

With a server running: python examples/vision.py [URL] [MODEL] [PHOTO]
It needs transformers, and scikit-learn for the default photograph.
"""

import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers import AutoImageProcessor

from normserve_client import Client


def main(
    url: str = "http://127.0.0.1:8000", model: str = "microsoft/resnet-50", photo: str = ""
) -> None:
    config = Path(hf_hub_download(model, "preprocessor_config.json"))
    # Resizing is the caller's job, so both sides get the same 224 x 224 pixels.
    pixels = np.asarray(
        _open_photo(photo).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
    )

    with Client(url) as client:
        description = client.register("vision", config.read_bytes())
        ours = client.apply(f"vision@{description['version']}", pixels[np.newaxis])
    print(*description["warnings"], sep="\n")

    processor = AutoImageProcessor.from_pretrained(model, backend="pil")
    theirs = processor(pixels, do_resize=False, do_center_crop=False, return_tensors="np")
    np.testing.assert_allclose(ours, theirs["pixel_values"], rtol=0, atol=1e-5, strict=True)
    difference = np.abs(ours - theirs["pixel_values"]).max()
    print(f"{ours.shape} matches {type(processor).__name__} within {difference:.0e}")


def _open_photo(photo: str) -> Image.Image:
    if photo:
        return Image.open(photo)
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image("china.jpg"))


if __name__ == "__main__":
    main(*sys.argv[1:])
