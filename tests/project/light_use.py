"""Exercises every feature of the light install, and prints digests of the results as JSON.

Its arguments are a server's URL, an unused normalizer name, and an output directory.
"""

import asyncio
import hashlib
import json
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np

import normserve
from normserve_client import AsyncClient, Client

warnings.simplefilter("error")
url = sys.argv[1]
name = sys.argv[2]
directory = Path(sys.argv[3])
ROWS = np.float32(np.arange(1, 1501).reshape(500, 3) ** 2 % 97 + 1)
RECORDS = [{"id": f"{i:03}", "age": i % 7, "debt": i / 8 if i % 5 else None} for i in range(40)]
KINDS = ["standardize", "minmax", "maxabs", "robust", "quantile", "fill,sqrt,standardize"]
results = {}


def record_digest(key, value):
    data = value.tobytes() if isinstance(value, np.ndarray) else json.dumps(value).encode()
    results[key] = hashlib.sha256(data).hexdigest()


for kind in KINDS:
    fitted = normserve.fit(ROWS, kind=kind)
    normserve.save(fitted, directory / "saved.normalizer")
    loaded = normserve.load(directory / "saved.normalizer")
    record_digest(kind, loaded.digest)
    for dtype in (np.uint8, np.float16, ml_dtypes.bfloat16, np.float32, np.float64):
        record_digest(f"{kind} {np.dtype(dtype)}", loaded.apply(ROWS.astype(dtype)))
    record_digest(f"{kind} back", loaded.revert(loaded.apply(ROWS)))

for kind in ("unit", "per_sample"):
    record_digest(kind, normserve.from_spec({"kind": kind}).apply(ROWS))
record_digest("image", normserve.preset("imagenet").apply(np.uint8(ROWS.reshape(20, 25, 3))))
record_digest("stream", normserve.fit(iter(np.split(ROWS, 5)), kind="minmax").digest)
record_digest("many rows", normserve.fit(np.tile(ROWS, (40, 1)), kind="robust").digest)
record_digest(
    "records", normserve.fit(RECORDS, kind="minmax", select=["age", "debt"]).apply(RECORDS)
)
for suffix in ("npy", "npz", "json", "msgpack"):
    normserve.save_tensor(ROWS, directory / f"rows.{suffix}")
    record_digest(suffix, normserve.fit(directory / f"rows.{suffix}", kind="maxabs").digest)

with Client(url) as client:
    record_digest("fit", client.fit(name, ROWS, kind="robust")["digest"])
    record_digest("remote", client.apply(name, ROWS))
    assert client.load(name).apply(ROWS).tobytes() == client.apply(name, ROWS).tobytes()
    with Client(url) as watching:
        record_digest("watched", watching.load(name, watch=True).apply(ROWS))
    client.fit(name, RECORDS, kind="minmax", select=["age", "debt"])
    record_digest("remote records", client.apply(name, RECORDS))
    client.register(name, normserve.fit(ROWS, kind="standardize"))


async def apply_async():
    async with AsyncClient(url) as client:
        return await client.apply(name, ROWS)


record_digest("async", asyncio.run(apply_async()))
print(json.dumps(results))
