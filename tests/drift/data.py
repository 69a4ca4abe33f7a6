"""Real tables and photographs, as scikit-learn ships them."""

from functools import cache

import numpy as np
from sklearn import datasets


@cache
def load_table(name):
    dataset = getattr(datasets, f"load_{name}")(**({"scaled": False} if name == "diabetes" else {}))
    return dataset.data, tuple(map(str, dataset.feature_names))


def draw_rows(rows, count, rng):
    return rows[rng.integers(len(rows), size=count)]


@cache
def _load_photographs():
    return np.array(datasets.load_sample_images().images)


def sample_crops(count, rng, size=32):
    photos = _load_photographs()
    origins = rng.integers(0, np.array(photos.shape[:3]) - [0, size, size], (count, 3))
    return np.array(
        [photos[photo, top : top + size, left : left + size] for photo, top, left in origins]
    )
