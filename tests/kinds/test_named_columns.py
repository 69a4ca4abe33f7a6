"""A plan for a few named columns does no work for the other fitted ones."""

import pickle
import tracemalloc

import numpy as np
import pytest

import normserve

WIDTH = 20_000
ONES = np.ones(WIDTH)
SPECS = [
    {"kind": "standardize", "mean": ONES, "std": ONES},
    {"kind": "power", "lambdas": ONES, "mean": ONES, "std": ONES},
    {"kind": "quantile", "quantiles": np.outer([1, 3], ONES), "distribution": "normal"},
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec["kind"])
def test_a_new_plan_allocates_nothing_for_all_features(spec):
    normalizer = normserve.from_spec(spec | {"columns": [f"c{i}" for i in range(WIDTH)]})
    unused = len(pickle.dumps(normalizer))

    def round_trip(name):
        y = normalizer.apply([[2.0]], columns=[name], subset=True)
        assert normalizer.revert(y, columns=[name]).item() == pytest.approx(2)

    round_trip("c1")
    tracemalloc.start()
    try:
        round_trip("c2")
        assert tracemalloc.get_traced_memory()[1] < ONES.nbytes / 2
    finally:
        tracemalloc.stop()
    assert len(pickle.dumps(normalizer)) == unused
