"""Puts a pretrained ResNet's own preprocessing inside it, so that it takes raw uint8 pixels.

Run it as: python examples/resnet.py [MODEL]
It needs torch and transformers, and scikit-learn for the photographs.
"""

import sys

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_images
from transformers import AutoImageProcessor, AutoModelForImageClassification

import normserve
from normserve.torch import to_module


class Classifier(torch.nn.Module):
    """Takes a batch of HWC pixels from 0 to 255, and gives logits."""

    def __init__(self, normalizer: normserve.Normalizer, network: torch.nn.Module) -> None:
        super().__init__()
        self.normalize, self.network = to_module(normalizer), network

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.network(pixel_values=self.normalize(pixels)).logits


@torch.no_grad()
def main(model: str = "microsoft/resnet-50") -> None:
    normalizer = normserve.load(hf_hub_download(model, "preprocessor_config.json"))
    network = AutoModelForImageClassification.from_pretrained(model)
    classifier = Classifier(normalizer, network).eval()

    # Resizing is the caller's job, so both sides get the same 224 x 224 pixels.
    photos = [Image.fromarray(array).resize((224, 224)) for array in load_sample_images().images]
    pixels = torch.from_numpy(np.stack(photos))
    processor = AutoImageProcessor.from_pretrained(model, backend="pil")
    processed = processor(photos, do_resize=False, do_center_crop=False, return_tensors="pt")
    theirs = network(**processed).logits

    exported = torch.export.export(classifier, (pixels,)).module()
    for name, ours in (("module", classifier(pixels)), ("exported program", exported(pixels))):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
        labels = [network.config.id2label[best] for best in ours.argmax(1).tolist()]
        print(f"The {name}'s logits match within {(ours - theirs).abs().max():.0e}: {labels}")


if __name__ == "__main__":
    main(*sys.argv[1:])
