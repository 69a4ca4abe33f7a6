"""The groups that any release has stored or pickled load, and give the same results."""

import json
import pickle

import pytest

import normserve
from tests.compatibility.record_groups import FITS, FRACTIONS, compute_outputs
from tests.compatibility.test_recipes import HERE, format_test_id
from tests.support import assert_close


@pytest.mark.parametrize("path", sorted(HERE.glob("groups-*/*.norm")), ids=format_test_id)
def test_blobs_pickles_and_summaries(path):
    recorded = json.loads(path.with_name("groups.json").read_text())[path.stem]
    loaded = normserve.load(path), pickle.loads(path.with_suffix(".pickle").read_bytes())
    for normalizer in loaded:
        assert normalizer.digest == recorded["digest"]
        for direction, actual in compute_outputs(normalizer, path.stem).items():
            assert_close(actual, recorded[direction], 1e-12)
    new_summary = normserve.summarize(FRACTIONS + 1, **FITS[path.stem])
    expected = normserve.from_summary(
        normserve.summarize(FRACTIONS, **FITS[path.stem]).merge(new_summary)
    )
    stored_summary = normserve.loads_summary(path.with_suffix(".summary").read_bytes())
    for summary in (stored_summary, *(normalizer.summary for normalizer in loaded)):
        merged = normserve.from_summary(summary.merge(new_summary))
        assert_close(
            *(compute_outputs(normalizer, path.stem)["apply"] for normalizer in (merged, expected)),
            1e-12,
        )
