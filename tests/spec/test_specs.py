import hashlib
import json

import numpy as np
import pytest

import normserve
from normserve.errors import FeatureMismatch, InvalidData, InvalidSpec, NotRevertible

STANDARDIZE = {"kind": "standardize", "mean": [0, 1], "std": [1, 2]}
IMAGE = {"kind": "image", "mean": [0, 1], "std": [1, 2]}


@pytest.mark.parametrize(
    ("spec", "pattern"),
    [
        ([], r"spec.*\[\]"),
        ({}, "kind.*standardize"),
        ({"kind": "zscore"}, "'zscore'.*standardize"),
        ({"kind": "standardize"}, "mean.*std"),
        ({"kind": "standardize", "mean": [1]}, r"\bstd\b"),
        ({"kind": "minmax", "min": [1]}, r"\bmax\b"),
        (STANDARDIZE | {"stdev": 1}, "'stdev'"),
        (STANDARDIZE | {"summary": None}, "'summary'"),
        (STANDARDIZE | {"axis": 0}, r"\baxis\b.*feature_axis.*-1"),
        (STANDARDIZE | {"std": [1, 0]}, r"std.*0\.0.*feature 1"),
        (STANDARDIZE | {"std": [-1, 1]}, r"std.*-1\.0.*feature 0"),
        (STANDARDIZE | {"std": [1, np.inf]}, "std.*inf.*feature 1"),
        (STANDARDIZE | {"mean": [None, 1]}, "mean.*nan.*feature 0"),
        (STANDARDIZE | {"std": [1]}, r"mean.*\(2,\).*std.*\(1,\)"),
        (STANDARDIZE | {"std": ["1", "2"]}, "std.*'1'"),
        (STANDARDIZE | {"std": [True, True]}, "std.*True"),
        (STANDARDIZE | {"std": [[1], 2]}, r"std.*\[1\].*2"),
        (STANDARDIZE | {"mean": 0, "std": 1}, r"feature_axis=-1.*mean.*\(\).*feature_axis"),
        (STANDARDIZE | {"mean": [], "std": []}, r"mean.*\[\]"),
        (STANDARDIZE | {"feature_axis": None}, r"feature_axis=None.*mean.*\(2,\)"),
        (STANDARDIZE | {"feature_axis": [1, 2]}, r"feature_axis=\(1, 2\).*mean.*\(2,\)"),
        (STANDARDIZE | {"feature_axis": [1, 1]}, r"feature_axis.*\[1, 1\]"),
        (STANDARDIZE | {"feature_axis": 1.0}, r"feature_axis.*1\.0"),
        (STANDARDIZE | {"with_mean": "false"}, "with_mean.*'false'"),
        (STANDARDIZE | {"ddof": -1}, "ddof.*-1"),
        (STANDARDIZE | {"columns": ["a"]}, "1 column.*2 features"),
        (STANDARDIZE | {"columns": ["a", "a"]}, "columns.*: 'a'"),
        (STANDARDIZE | {"columns": "ab"}, "columns.*'ab'"),
        (STANDARDIZE | {"columns": ["a", "\ud800"]}, "surrogate"),
        (STANDARDIZE | {"clip": [1, 0]}, r"clip.*\[1, 0\]"),
        (STANDARDIZE | {"clip": [np.nan, 0]}, r"clip.*\[nan, 0\]"),
        (STANDARDIZE | {"dtype": "object"}, "dtype.*'object'"),
        (STANDARDIZE | {"dtype": "complex64"}, "dtype.*complex64"),
        ({"kind": "minmax", "min": [1], "max": [0]}, r"max.*min.*0\.0"),
        ({"kind": "minmax", "min": [-1e308], "max": [1e308]}, r"max.*min.*1e\+308"),
        ({"kind": "minmax", "min": [0], "max": [1], "range": [1, 1]}, r"range.*\[1, 1\]"),
        ({"kind": "minmax", "min": [0], "max": [1], "range": [0, 10**400]}, r"range.*\[0, 1000"),
        ({"kind": "maxabs", "max_abs": [0]}, r"max_abs.*0\.0"),
        ({"kind": "affine"}, "center.*scale.*gain.*shift"),
        ({"kind": "affine", "scale": [0]}, r"scale.*0\.0"),
        ({"kind": "affine", "scale": [1], "revert": {"scale": [0]}}, r"revert.*scale.*0\.0"),
        ({"kind": "affine", "scale": [1], "revert": {"center": [0, 1]}}, r"revert.*\(1,\).*\(2,\)"),
        ({"kind": "affine", "scale": [1], "revert": {"mean": [0]}}, "revert.*'mean'"),
        (IMAGE | {"feature_axis": -1}, "'feature_axis'"),
        (IMAGE | {"layout": "NHWC"}, "layout.*'NHWC'"),
        (IMAGE | {"std": [1, 2, 3]}, r"mean.*std.*\(2,\).*\(3,\)"),
        (IMAGE | {"std": [1, 1e-50]}, "std.*float32.*1e-50"),
        (IMAGE | {"mean": [1e39, 0]}, r"mean.*float32.*1e\+39"),
        (IMAGE | {"rescale": 0}, "rescale.* 0"),
        (IMAGE | {"rescale": 1e-320}, "mean.*rescale.*feature 1"),
        (IMAGE | {"columns": ["a", "b"], "reverse_channels": True}, "column"),
    ],
    ids=str,
)
def test_a_bad_spec_is_rejected_with_its_cause(spec, pattern):
    with pytest.raises(InvalidSpec, match=pattern):
        normserve.from_spec(spec)


@pytest.mark.parametrize(
    ("data", "spec", "error", "pattern"),
    [
        ([[1.0]], {"kind": "affine"}, InvalidSpec, "affine.*spec"),
        ([[1.0]], STANDARDIZE, InvalidSpec, "mean.*spec"),
        ([[1.0]], {"kind": "minmax", "feature_axis": 2}, FeatureMismatch, "feature_axis=2"),
        (
            [[1.0]],
            {"kind": "minmax", "feature_axis": [1, -1]},
            FeatureMismatch,
            r"feature_axis=\(1, -1\)",
        ),
        ([], {"kind": "minmax"}, InvalidData, "no data"),
        (np.empty((0, 2)), {"kind": "minmax"}, InvalidData, "features 0, 1"),
        (np.empty((2, 0)), {"kind": "minmax"}, InvalidData, r"\(2, 0\)"),
        (
            [np.ones((1, 2)), np.ones((1, 3))],
            {"kind": "minmax"},
            FeatureMismatch,
            r"batch 2.*\(2,\).*\(3,\)",
        ),
    ],
)
def test_a_bad_fit_is_rejected_with_its_cause(data, spec, error, pattern):
    with pytest.raises(error, match=pattern):
        normserve.fit(data, **spec)


def test_summaries_with_other_options_do_not_merge():
    first, second = (normserve.summarize([[1.0]], kind="standardize", ddof=ddof) for ddof in (0, 1))
    with pytest.raises(InvalidSpec, match=r"ddof.*0.*1"):
        first.merge(second)
    with pytest.raises(InvalidSpec, match=r"kind.*standardize.*minmax"):
        first.merge(normserve.summarize([[1.0]], kind="minmax"))


def test_the_digest_is_of_the_canonical_spec():
    terse = normserve.from_spec(STANDARDIZE)
    full = normserve.from_spec(
        STANDARDIZE | {"std": np.array([1, 2]), "feature_axis": [-1], "clip": None, "ddof": 0}
    )
    text = (
        '{"ddof":0,"feature_axis":-1,"kind":"standardize","mean":[0.0,1.0],"std":[1.0,2.0],'
        '"with_mean":true,"with_std":true}'
    )
    assert terse.spec == json.loads(text)
    assert terse.digest == full.digest == hashlib.sha256(text.encode()).hexdigest()
    assert terse != normserve.from_spec(STANDARDIZE | {"clip": [0, None]})


def test_a_normalizer_does_not_share_the_callers_arrays():
    std = np.ones(2)
    normalizer = normserve.from_spec(STANDARDIZE | {"std": std})
    std[:] = 5
    assert normalizer.apply([2.0, 2.0]).tolist() == [2, 1]


def test_an_unused_step_leaves_its_parameter_neutral():
    assert normserve.from_spec(STANDARDIZE | {"with_mean": False}).spec["mean"] == [0, 0]
    assert normserve.from_spec({"kind": "standardize", "mean": [3], "with_std": False}).spec[
        "std"
    ] == [1]


def test_affine_uses_custom_revert_parameters_and_clip():
    spec = {"kind": "affine", "scale": [4, 1], "gain": [1, 0]}
    with pytest.raises(NotRevertible, match="feature 1"):
        normserve.from_spec(spec).revert([0.0, 0.0])
    normalizer = normserve.from_spec(
        spec | {"revert": {"gain": [5, 0], "shift": [1, 9], "clip": [-1, 1]}}
    )
    for candidate in (
        normalizer,
        normserve.from_spec(normalizer.spec),
        normserve.loads(normserve.dumps(normalizer)),
    ):
        assert candidate.apply([8.0, 8.0]).tolist() == [2, 0]
        assert candidate.revert([[3.0, 3.0], [-0.5, 0.0]]).tolist() == [[6, 9], [-1.5, 9]]
    only_clipped = normserve.from_spec(
        {"kind": "affine", "scale": [4], "revert": {"clip": [None, 1]}}
    )
    assert only_clipped.revert([[-3.0], [3.0]]).tolist() == [[-12], [4]]
