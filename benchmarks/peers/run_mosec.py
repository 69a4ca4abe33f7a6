"""mosec with its msgpack mixin and the NumPy expression: one worker, with and without batching."""

import os
import sys
from typing import Any

import numpy as np
from mosec import Runtime, Server, Worker
from mosec.mixin import MsgpackMixin

from benchmarks.workloads import IMAGENET_MEAN, IMAGENET_STD, ROW_MEAN, ROW_STD

Message = dict[str, Any]


def normalize(tensors: list[Message]) -> list[Message]:
    dtype, shape = tensors[0]["dtype"], tensors[0]["shape"]
    mean, std = (IMAGENET_MEAN, IMAGENET_STD) if dtype == "uint8" else (ROW_MEAN, ROW_STD)
    batch = np.frombuffer(b"".join(item["data"] for item in tensors), dtype).reshape(-1, *shape)
    results = (batch.astype(np.float32, copy=False) - mean) / std
    return [{"dtype": "float32", "shape": shape, "data": item.tobytes()} for item in results]


class Single(MsgpackMixin, Worker):
    def forward(self, data: Message) -> Message:
        return normalize([data])[0]


class Batched(MsgpackMixin, Worker):
    def forward(self, data: list[Message]) -> list[Message]:
        return normalize(data)


def main(port: str, directory: str) -> None:
    os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=port, MOSEC_PATH=f"{directory}/mosec")
    os.environ.update(MOSEC_LOG_LEVEL="warning", MOSEC_TIMEOUT="30000")
    server = Server()
    routes = {"/1": [Runtime(Single, timeout=30)]}
    routes |= {
        f"/{size}": [Runtime(Batched, max_batch_size=size, max_wait_time=1, timeout=30)]
        for size in (8, 16)
    }
    server.register_runtime(routes)
    server.run()


if __name__ == "__main__":
    main(sys.argv.pop(1), sys.argv.pop(1))
