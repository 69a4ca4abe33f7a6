"""`python -m tests.compatibility.record DIRECTORY` records this release's blobs and store.

Run it into a new directory whenever the blob format or the schema changes. Never change an old one.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np

import normserve
from normserve.errors import NotRevertible
from normserve_client import Client
from tests.support import Server, run_cli

ROWS = np.random.default_rng(0).lognormal(size=(2100, 3))
PROBE = np.array([0.25, 1.0, 9.0, 2.0, 0.5, 0.125, 3.0, 0.75, 1.5]).reshape(1, 3, 3)


def make_normalizers():
    kinds = (
        "standardize",
        "minmax",
        "maxabs",
        "robust",
        "quantile",
        "power",
        "unit",
        "per_sample",
        "identity",
    )
    fitted = {kind: normserve.fit(ROWS[:20], kind=kind) for kind in kinds}
    members = [{"name": "x", "kind": "minmax", "columns": ["a", "b", "é"], "clip": [0, 1]}]
    stats = {"norm_stats": {"x": {"mean": [1, 2, 3], "std": [4, 5, 0]}}}
    return fitted | {
        "sketched": normserve.fit(ROWS, kind="robust", feature_axis=None),
        "multi": normserve.fit({"x": ROWS[:20]}, kind="multi", members=members),
        "image": normserve.fit(
            ROWS[:20].reshape(4, 5, 3), kind="image", out_layout="CHW", rescale=0.5
        ),
        "openpi": normserve.loads(json.dumps(stats), mode="mean_std"),
        "nd4j": normserve.loads(normserve.dumps(fitted["standardize"], format="nd4j")),
    }


def compute_outputs(normalizer):
    applied = normalizer.apply(PROBE)
    try:
        reverted = normalizer.revert(applied).tolist()
    except NotRevertible:
        reverted = None
    return {"apply": applied.tolist(), "revert": reverted}


@contextmanager
def open_named_client(directory, *flags):
    """Yield a client with a named key, on a server in `directory` with one ended session."""
    (directory / "access.toml").write_text('[keys.ci]\nkey = "key"\nscope = "write"')
    with (
        Server(directory, "--access-file", "access.toml", *flags) as server,
        Client(server.url, key="key") as client,
        httpx.Client(base_url=server.url) as browser,
    ):
        browser.post("/ui/sign-in", data={"key": "key"}), browser.post("/ui/sign-out")
        yield client


def record_release(client, directory):
    """Store a name with comments, a rollback and a drift policy, and record them."""
    for version in (1, 2, 3):
        client.fit("released", ROWS[: 20 * version], kind="minmax")
        client.set_alias("released", "prod", version, comment=f"Build é{version}")
    client.rollback("released", "prod", comment="Too wide")
    recorded = {
        "policy": client.set_drift_policy("released", psi=0.5, ignore=[1]),
        "moves": client.alias_history("released", "prod")["history"],
    }
    (directory / "released.json").write_text(json.dumps(recorded) + "\n")


def fill_store(client):
    """Store each normalizer as version 2 with an alias, and return its results."""
    recorded = {}
    for name, normalizer in make_normalizers().items():
        client.register(name, {"kind": "identity", "dtype": "float16"})
        client.register(name, normalizer, labels={"made": "for tests"})
        client.set_alias(name, "prod", 2)
        client.delete(f"{name}@1")
        recorded[name] = compute_outputs(normalizer) | {"description": client.describe(name)}
    return recorded


def main(directory):
    (directory := Path(directory).absolute()).mkdir()
    with (
        TemporaryDirectory() as temporary_directory,
        open_named_client(Path(temporary_directory)) as client,
    ):
        recorded = fill_store(client)
        record_release(client, directory)
        for name in recorded:
            (directory / f"{name}.norm").write_bytes(client.blob(name, summary=True))
        run_cli(temporary_directory, "backup", directory / "store.sqlite")
    (directory / "outputs.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
