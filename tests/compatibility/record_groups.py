"""`python -m tests.compatibility.record_groups DIRECTORY` records this release's grouped files.

Run it into a new directory whenever their formats change. Old directories never change.
"""

import json
import pickle
import sys
from pathlib import Path

import normserve
from tests.compatibility.record_recipes import FRACTIONS

NAMES = ["é", 7, "007", "a name of more than sixteen bytes"]
FITS = {
    "numbers": {"kind": "minmax", "groups": [3, -1] * 10, "unseen": "pooled"},
    "texts": {"kind": "standardize", "groups": NAMES * 5, "min_count": 5},
    "pairs": {"kind": "robust", "groups": list(zip(NAMES * 5, [1, 2] * 10, strict=True))},
    "chain": {"kind": "sqrt,fill,standardize", "groups": NAMES * 5},
}


def compute_outputs(normalizer, name):
    applied = normalizer.apply(FRACTIONS, groups=FITS[name]["groups"])
    reverted = normalizer.revert(applied, groups=FITS[name]["groups"])
    return {"apply": applied.tolist(), "revert": reverted.tolist()}


def main(directory):
    (directory := Path(directory)).mkdir()
    recorded = {}
    for name, spec in FITS.items():
        normalizer = normserve.fit(FRACTIONS, **spec)
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(normalizer))
        normserve.save(normalizer, directory / f"{name}.norm", summary=True)
        (directory / f"{name}.summary").write_bytes(normserve.dumps_summary(normalizer.summary))
        recorded[name] = compute_outputs(normalizer, name) | {"digest": normalizer.digest}
    (directory / "groups.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
