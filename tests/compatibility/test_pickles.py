"""The pickles of every release load completely, and give the same results."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import normserve
from normserve.kinds import KINDS
from tests.compatibility.record import ROWS, compute_outputs
from tests.compatibility.record_pickles import FITS, get_metadata
from tests.support import assert_close

DIRECTORIES = sorted(path.parent for path in Path(__file__).parent.glob("*/pickled.json"))
parametrize_directories = pytest.mark.parametrize(
    "directory", DIRECTORIES, ids=lambda directory: directory.name
)


def load_record(directory):
    return json.loads((directory / "pickled.json").read_text())


def load_pickle(path):
    return pickle.loads(path.read_bytes())


def test_every_kind_has_a_pickle():
    paths = Path(__file__).parent.glob("*/*.unused.pickle")
    assert {load_pickle(path).kind for path in paths} >= {
        name for name, kind in KINDS.items() if kind.__module__.startswith("normserve.")
    }


@parametrize_directories
@pytest.mark.parametrize("state", ["unused", "used"])
def test_normalizers(directory, state):
    for name, expected in load_record(directory)["normalizers"].items():
        normalizer = load_pickle(directory / f"{name}.{state}.pickle")
        for loaded in (normalizer, normserve.loads(normserve.dumps(normalizer))):
            assert get_metadata(loaded).items() <= expected.items()
            for direction, actual in compute_outputs(loaded).items():
                assert_close(actual, expected[direction], 1e-12)


@parametrize_directories
@pytest.mark.parametrize("suffix", ["summary.pickle", "summary"])
def test_summaries(directory, suffix):
    load = pickle.loads if suffix.endswith("pickle") else normserve.loads_summary
    for name, expected in load_record(directory)["summaries"].items():
        summary, (data, spec) = load((directory / f"{name}.{suffix}").read_bytes()), FITS[name]
        assert get_metadata(normserve.from_summary(summary)) == expected
        merged = normserve.from_summary(summary.merge(normserve.summarize(data, **spec)))
        member = {"member": "x"} if name == "multi" else {}
        refitted = normserve.fit([data, data], **spec)
        # A sketch's quantiles are estimates.
        assert_close(merged.apply(ROWS[:2], **member), refitted.apply(ROWS[:2], **member), 0.02)


@parametrize_directories
def test_the_transformer_and_a_tensor(directory):
    transformer = load_pickle(directory / "transformer.pickle")
    assert_close(transformer.transform(ROWS[:2]), load_record(directory)["transformer"], 1e-12)
    tensor = load_pickle(directory / "tensor.pickle")
    assert (tensor.columns, tensor.mask.tolist()) == (("a", "b", "é"), [True])
    assert np.array_equal(normserve.from_spec({"kind": "identity"}).apply(tensor), ROWS[:1])
