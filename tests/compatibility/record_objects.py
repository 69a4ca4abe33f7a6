"""`python -m tests.compatibility.record_objects DIRECTORY` records torch modules, scikit-learn
steps, sketches and a store, each with recipes and groups.

Run it into a new directory whenever their formats change. Old directories never change.
"""

import json
import pickle
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import normserve
from normserve.sklearn import NormalizerTransformer
from normserve_client import Client
from tests.compatibility.record_postgres import ALL_TIME, NO_EXPIRY_FLAGS
from tests.support import Server, run_cli, wait_until

COLUMNS = ["a", "b", "é"]
# Skewed and without ties. No random stream is used, since a later NumPy may change it.
ROWS = (1 + np.arange(4500 * 3) * 7919 % 13_513 / 1000).reshape(-1, 3) ** 2
FRAME = pd.DataFrame(ROWS, columns=COLUMNS)
SHOPS = FRAME.assign(shop=[3, 8] * 2249 + [5, 5])
BRANCH = {"columns": ["b"], "kind": "fill,log1p,standardize", "strategy": "median"}
MEMBERS = [{"name": "x", "kind": "log1p,robust"}, {"name": "y", "kind": "standardize"}]
# The data and the spec of each fit. Those with all of the rows hold sketches.
FITS = {
    "standardize": (FRAME[:40], {"kind": "standardize"}),
    "quantile": (FRAME[:40], {"kind": "quantile", "distribution": "normal"}),
    "power": (FRAME[:40], {"kind": "power"}),
    "chain": (FRAME[:40], {"kind": "fill,log1p,standardize"}),
    "per_column": (
        FRAME[:40],
        {"kind": "per_column", "branches": [BRANCH], "rest": {"kind": "robust"}},
    ),
    "window": (FRAME[:40], {"kind": "log1p,per_sample"}),
    "groups": (SHOPS[:40], {"kind": "fill,standardize", "by": "shop", "unseen": "pooled"}),
    "sketched_chain": (FRAME[["a"]], {"kind": "clip,robust"}),
    "sketched_groups": (SHOPS[["a", "shop"]], {"kind": "robust", "by": "shop"}),
    "multi": ({"x": ROWS[:40], "y": ROWS[:40]}, {"kind": "multi", "members": MEMBERS}),
}
SKETCH_RANKS = np.linspace(0, 1, 101)[1:-1]


def make_normalizers():
    branches = [("range", MinMaxScaler(), ["é"]), ("scaled", StandardScaler(), ["a"])]
    normalizers = {name: normserve.fit(data, **spec) for name, (data, spec) in FITS.items()}
    return normalizers | {
        "imported": normserve.from_sklearn(ColumnTransformer(branches).fit(FRAME)),
        "image": normserve.preset("imagenet", out_layout="CHW"),
    }


def make_probe(name):
    """Return the array that the normalizer `name` is applied to, and the options of the call."""
    probe = ROWS[40:44, :1] if name.startswith("sketched") else ROWS[40:44]
    if name == "image":
        probe = probe.reshape(1, 2, 2, 3)
    options = {"member": "x"} if name == "multi" else {}
    return probe, options | ({"groups": [8, 3, 3, 8]} if name.endswith("groups") else {})


def apply_normalizer(normalizer, name):
    probe, options = make_probe(name)
    return normalizer.apply(probe, **options).tolist()


def run_module(module, name):
    """Return the results of a torch module in both directions, at its usual rank and another."""
    import torch

    probe, options = make_probe(name)
    data = torch.tensor(probe)
    if "groups" in options:
        options["groups"] = module.group_rows(options["groups"])
    normalized = module(data, **options)
    context = {"context": data} if name == "window" else {}
    return {
        "forward": normalized.tolist(),
        "revert": module.revert(normalized, **options, **context).tolist(),
        "other rank": module(data[:, None].float(), **options).tolist(),
    }


def record_modules(directory, normalizers):
    import torch

    from normserve.torch import to_module

    recorded = {}
    for name, normalizer in normalizers.items():
        module = to_module(normalizer)
        recorded[name] = run_module(module, name)
        (directory / f"{name}.module.pickle").write_bytes(pickle.dumps(module))
        torch.save(module.state_dict(), directory / f"{name}.state.pt")
    model = torch.nn.Sequential(to_module(normalizers["chain"]), torch.nn.ReLU()).half()
    torch.save(model, directory / "half.model.pt")
    return recorded


def get_transformer_data(name):
    return FITS[name][0] if name in FITS else FRAME


def record_transformers(directory, normalizers):
    transformers = {"imported": NormalizerTransformer(normalizer=normalizers["imported"])}
    for name in ("chain", "per_column", "groups", "sketched_chain"):
        options = dict(FITS[name][1])
        transformers[name] = NormalizerTransformer(options.pop("kind"), options=options)
    transformers["without_summary"] = NormalizerTransformer("fill,robust", summary=False)
    recorded = {}
    for name, transformer in transformers.items():
        data = get_transformer_data(name)
        recorded[name] = transformer.fit(data).transform(data[:4]).tolist()
        (directory / f"{name}.transformer.pickle").write_bytes(pickle.dumps(transformer))
    return recorded


def record_normalizers(directory, normalizers):
    recorded = {}
    for name, normalizer in normalizers.items():
        recorded[name] = {"digest": normalizer.digest, "apply": apply_normalizer(normalizer, name)}
        (directory / f"{name}.used.pickle").write_bytes(pickle.dumps(normalizer))
        normserve.save(normalizer, directory / f"{name}.norm", summary=True)
        normserve.save(normalizer, directory / f"{name}.json")
        if name in FITS:
            (directory / f"{name}.summary.pickle").write_bytes(pickle.dumps(normalizer.summary))
    tensor = normserve.Tensor.of(ROWS[:2], columns=COLUMNS, groups=["north", 7])
    (directory / "tensor.pickle").write_bytes(pickle.dumps(tensor))
    return recorded


def record_store(directory, normalizers):
    """Store each normalizer, an open fit with a sketched part, and samples for drift."""
    with (
        TemporaryDirectory() as scratch,
        Server(Path(scratch), *NO_EXPIRY_FLAGS) as server,
        Client(server.url) as client,
    ):
        for name, normalizer in normalizers.items():
            client.register(name, normalizer)
        open_fit = client.open_fit("parts", **FITS["sketched_groups"][1])
        client.put_part(open_fit, 1, FITS["sketched_groups"][0])
        client.apply("chain", ROWS[:200])
        wait_until(lambda: client.drift("chain")["features"][0]["sample_size"])
        drift = client.drift("chain", window=ALL_TIME)
        run_cli(scratch, "backup", directory / "store.sqlite")
    return {"open_fit": open_fit, "drift": drift}


def record_sketches(directory):
    """Record sketches that Apache DataSketches has written, with its own answers for them."""
    from datasketches import kll_doubles_sketch

    recorded = {}
    for count in (0, 1, 3, 2000, 2001, 400_000):
        sketch = kll_doubles_sketch(2000)
        sketch.update(np.random.default_rng(count).lognormal(size=count))
        (directory / f"{count}.kll").write_bytes(sketch.serialize())
        if count:
            quantiles = sketch.get_quantiles(SKETCH_RANKS.tolist(), True)
            recorded[count] = [sketch.get_min_value(), *quantiles, sketch.get_max_value()]
    return recorded


def main(directory):
    directory = Path(directory).absolute()
    directory.mkdir()
    normalizers = make_normalizers()
    recorded = {
        "normalizers": record_normalizers(directory, normalizers),
        "modules": record_modules(directory, normalizers),
        "transformers": record_transformers(directory, normalizers),
        "store": record_store(directory, normalizers),
        "sketches": record_sketches(directory),
    }
    (directory / "objects.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
