"""The recipes that any release has stored or pickled load, and give the same results."""

import json
import pickle
from pathlib import Path

import pytest

import normserve
from tests.compatibility.record_pickles import get_metadata
from tests.compatibility.record_recipes import FITS, FRACTIONS, compute_outputs
from tests.support import assert_close

HERE = Path(__file__).parent


def format_test_id(path):
    return f"{path.parent.name}/{path.name}"


@pytest.mark.parametrize("path", sorted(HERE.glob("recipes-*/*.norm")), ids=format_test_id)
def test_blobs_and_pickles(path):
    recorded = json.loads(path.with_name("recipes.json").read_text())[path.stem]
    pickled = path.with_suffix(".unused.pickle").read_bytes()
    for normalizer in (normserve.load(path), pickle.loads(pickled)):
        assert get_metadata(normalizer).items() <= recorded.items()
        for direction, actual in compute_outputs(normalizer).items():
            assert_close(actual, recorded[direction], 1e-12)


@pytest.mark.parametrize("path", sorted(HERE.glob("recipes-*/*.summary")), ids=format_test_id)
def test_summaries_merge_with_new_ones(path):
    spec = FITS[path.stem]
    expected = normserve.fit([FRACTIONS, FRACTIONS[:7]], **spec).apply(FRACTIONS)
    in_blob = normserve.load(path.with_suffix(".norm")).summary
    for summary in (normserve.loads_summary(path.read_bytes()), in_blob):
        merged = summary.merge(normserve.summarize(FRACTIONS[:7], **spec))
        assert_close(normserve.from_summary(merged).apply(FRACTIONS), expected, 1e-12)
