"""Handwritten NumPy handlers, from a decoded request body to the response body."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.workloads import IMAGENET_MEAN, IMAGENET_STD, ROW_FILL, ROW_MEAN, ROW_NAMES, ROW_STD

PARAMETERS = {"row": (ROW_MEAN, ROW_STD), "image": (IMAGENET_MEAN, IMAGENET_STD)}


def to_array(tensor: dict) -> np.ndarray:
    return np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def apply_dense(name: str, tensor: dict) -> dict:
    mean, std = PARAMETERS[name]
    return _to_tensor_map((to_array(tensor).astype(np.float32, copy=False) - mean) / std)


def _to_tensor_map(y: np.ndarray) -> dict:
    return {"dtype": "float32", "shape": y.shape, "data": y.tobytes()}


def _standardize(x: np.ndarray) -> np.ndarray:
    return (x - ROW_MEAN) / ROW_STD


def _apply_recipe(x: np.ndarray) -> np.ndarray:
    return _standardize(np.log1p(np.where(np.isnan(x), ROW_FILL, x)))


def _apply_masked(tensor: dict) -> dict:
    return _to_tensor_map(np.where(to_array(tensor["mask"]), _standardize(to_array(tensor)), 0))


def _apply_members(body: dict) -> dict:
    tensors = body["tensors"]
    return {
        "tensors": {name: _to_tensor_map(_standardize(to_array(x))) for name, x in tensors.items()}
    }


def _apply_lists(rows: list) -> dict:
    return {"data": _standardize(np.array(rows)).tolist()}


def _apply_records(formula: Callable[[np.ndarray], np.ndarray], body: list | dict) -> list | dict:
    records = body if isinstance(body, list) else [body]
    y = formula(np.array([[record[name] for name in ROW_NAMES] for record in records], float))
    for record, row in zip(records, y.tolist(), strict=True):
        record.update(zip(ROW_NAMES, row, strict=True))
    return body


# By path: the encoding, and the handler.
HANDLERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "/records": ("json", partial(_apply_records, _standardize)),
    "/recipe": ("json", partial(_apply_records, _apply_recipe)),
    "/lists": ("json", _apply_lists),
    "/packed_records": ("msgpack", partial(_apply_records, _standardize)),
    "/masked": ("msgpack", _apply_masked),
    "/members": ("msgpack", _apply_members),
}
