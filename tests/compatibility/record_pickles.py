"""`python -m tests.compatibility.record_pickles DIRECTORY` records what this release pickles.

Run it into a new directory whenever the format of pickles changes. Old directories never change.
"""

import json
import pickle
import sys
from pathlib import Path

import normserve
from normserve.sklearn import NormalizerTransformer
from tests.compatibility.record import ROWS, compute_outputs, make_normalizers

MEMBERS = [{"name": "x", "kind": "robust"}, {"name": "y", "kind": "identity"}]
# The data and the spec of each summary.
FITS = {
    "moments": (ROWS[:20], {"kind": "standardize", "columns": ["a", "b", "é"]}),
    "exact": (ROWS[:20], {"kind": "quantile"}),
    "sketched": (ROWS, {"kind": "robust", "feature_axis": None}),
    "stateless": (ROWS[:20], {"kind": "unit"}),
    "multi": ({"x": ROWS[:20]}, {"kind": "multi", "members": MEMBERS}),
}


def get_metadata(normalizer):
    origin = normalizer.origin and normalizer.origin.format
    metadata = {"digest": normalizer.digest, "stats": normalizer.stats, "origin": origin}
    return metadata | {"warnings": list(normalizer.warnings)}


def main(directory):
    (directory := Path(directory)).mkdir()
    recorded = {"normalizers": {}, "summaries": {}}
    affine = {"kind": "affine", "center": [1, 2, 3], "gain": 2, "revert": {"clip": [0, 9]}}
    normalizers = make_normalizers() | {
        "affine": normserve.from_spec(affine),
        "quantile_normal": normserve.fit(ROWS[:20], kind="quantile", distribution="normal"),
    }
    for name, normalizer in normalizers.items():
        # One that has been used also holds what it has cached.
        (directory / f"{name}.unused.pickle").write_bytes(pickle.dumps(normalizer))
        recorded["normalizers"][name] = compute_outputs(normalizer) | get_metadata(normalizer)
        (directory / f"{name}.used.pickle").write_bytes(pickle.dumps(normalizer))
    for name, (data, spec) in FITS.items():
        summary = normserve.summarize(data, **spec).compact()
        (directory / f"{name}.summary.pickle").write_bytes(pickle.dumps(summary))
        (directory / f"{name}.summary").write_bytes(normserve.dumps_summary(summary))
        recorded["summaries"][name] = get_metadata(normserve.from_summary(summary))
    transformer = NormalizerTransformer("robust").fit(ROWS[:20])
    (directory / "transformer.pickle").write_bytes(pickle.dumps(transformer))
    recorded["transformer"] = transformer.transform(ROWS[:2]).tolist()
    tensor = normserve.Tensor.of(ROWS[:1], columns=["a", "b", "é"], mask=[True])
    (directory / "tensor.pickle").write_bytes(pickle.dumps(tensor))
    (directory / "pickled.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
