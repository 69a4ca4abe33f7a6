"""PyTriton with the NumPy expression: HTTP alone, and no metrics."""

import sys

import numpy as np
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

from benchmarks.workloads import IMAGENET_MEAN, IMAGENET_STD


def normalize(requests: list[dict[str, np.ndarray]]) -> list[dict[str, np.ndarray]]:
    return [
        {"y": (request["x"].astype(np.float32) - IMAGENET_MEAN) / IMAGENET_STD}
        for request in requests
    ]


def main(port: str, directory: str) -> None:
    config = TritonConfig(
        http_address="127.0.0.1", http_port=int(port), allow_grpc=False, allow_metrics=False
    )
    with Triton(config=config, workspace=f"{directory}/pytriton") as triton:
        triton.bind(
            "image",
            normalize,
            inputs=[Tensor(name="x", dtype=np.uint8, shape=(-1, -1, 3))],
            outputs=[Tensor(name="y", dtype=np.float32, shape=(-1, -1, 3))],
            config=ModelConfig(batching=False),
        )
        triton.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
