"""`python -m tests.compatibility.record_recipes DIRECTORY` records this release's recipe files.

Run it into a new directory whenever their formats change. Old directories never change.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np

import normserve
from tests.compatibility.record import ROWS
from tests.compatibility.record_pickles import get_metadata

FRACTIONS = ROWS[:20] / (1 + ROWS[:20])
FRACTIONS[::4, 1] = np.nan
_LOGGED = {"columns": ["b"], "kind": "fill,log1p,standardize", "strategy": "median"}
FITS = {
    "fill": {"kind": "fill"},
    "clip": {"kind": "clip"},
    **{kind: {"kind": kind} for kind in ("log", "log1p", "sqrt", "asinh", "logit", "symlog")},
    "chain": {"kind": "clip,fill,sqrt,minmax"},
    "per_column": {
        "kind": "per_column",
        "columns": ["a", "b", "é"],
        "branches": [_LOGGED],
        "rest": {"kind": "robust"},
    },
}
_MODEL = {
    "kind": "per_column",
    "order": "branches",
    "inputs": ["a", "b", "é"],
    "branches": [{"columns": [2, 1], "kind": "clip", "low": [None, 0.5]}],
}


def compute_outputs(normalizer):
    applied = normalizer.apply(FRACTIONS[:3])
    return {"apply": applied.tolist(), "revert": normalizer.revert(applied).tolist()}


def main(directory):
    (directory := Path(directory)).mkdir()
    normalizers = {name: normserve.fit(FRACTIONS, **spec) for name, spec in FITS.items()}
    recorded = {}
    for name, normalizer in (normalizers | {"model": normserve.from_spec(_MODEL)}).items():
        (directory / f"{name}.unused.pickle").write_bytes(pickle.dumps(normalizer))
        normserve.save(normalizer, directory / f"{name}.norm", summary=True)
        recorded[name] = compute_outputs(normalizer) | get_metadata(normalizer)
        if summary := normalizer.summary:
            (directory / f"{name}.summary").write_bytes(normserve.dumps_summary(summary))
    (directory / "recipes.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
