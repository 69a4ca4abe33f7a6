"""The change that a comparison reports, against the results of both normalizers."""

import math

import numpy as np
import pytest

import normserve
from normserve.drift.comparison import compare_normalizers


def measure_max_change(first, second, data, **options):
    return np.nanmax(abs(first.apply(data, **options) - second.apply(data, **options)))


@pytest.mark.parametrize(
    "spec",
    [
        *({"kind": kind} for kind in ("standardize", "robust", "quantile", "power", "clip")),
        {"kind": "per_column", "branches": [{"columns": ["b"], "kind": "clip"}]},
    ],
    ids=lambda spec: spec["kind"],
)
def test_a_change_in_the_tail_of_one_group_is_measured(spec):
    data, groups = np.random.default_rng(0).lognormal(0, 1.5, (3000, 2)), np.arange(3000) % 3
    # Only large values move, and in the group that has the largest of all.
    is_changed = (groups == groups[data[:, 1].argmax()]) & (data[:, 1] > 2)
    changed_data = data * np.where(is_changed[:, None], [1, 1.3], 1)
    options = {"groups": groups, "columns": ["a", "b"]}
    first, second = (normserve.fit(dataset, **spec, **options) for dataset in (data, changed_data))
    [changed] = compare_normalizers(first, second).groups[0]["changed_groups"]
    assert changed["effect"] == pytest.approx(
        measure_max_change(first, second, data, **options), rel=0.1
    )


@pytest.mark.parametrize("options", [{}, {"quantiles": [0.01, 0.99]}])
def test_a_wider_window_is_a_change_although_no_data_is_known(options):
    def make_window_normalizer(high):
        clip = {"kind": "clip", "low": -160, "high": high, **options}
        steps = [clip, {"kind": "standardize", "mean": 40, "std": 100}]
        return normserve.from_spec({"kind": "chain", "feature_axis": None, "steps": steps})

    assert compare_normalizers(
        make_window_normalizer(240), make_window_normalizer(400)
    ).get_max_effect() == pytest.approx(1.6)


def test_the_same_parameters_in_another_shape_have_an_infinite_effect():
    first, second = (
        normserve.from_spec({"kind": "maxabs", "max_abs": np.ones(shape), "feature_axis": [1, 2]})
        for shape in ((2, 3), (3, 2))
    )
    assert compare_normalizers(first, second).get_max_effect() == math.inf
