"""The contract of every kind. A new kind adds its specs here."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest

import normserve
from normserve.errors import NotRevertible
from normserve.kinds import KINDS
from tests.strategies import REAL_DTYPES, generate_values
from tests.support import assert_close, assert_same_bits

FITTED = [
    {"kind": "standardize"},
    {"kind": "standardize", "ddof": 1, "with_mean": False, "feature_axis": [2, 1]},
    {"kind": "standardize", "with_std": False, "feature_axis": None},
    {"kind": "minmax", "range": [-1, 3], "columns": ["a", "b", "c"]},
    {"kind": "maxabs", "feature_axis": 1},
    {"kind": "robust", "feature_axis": [3, 1]},
    {"kind": "minmax", "quantiles": [0.1, 0.9], "feature_axis": None},
    {"kind": "quantile", "columns": ["a", "b", "c"]},
    {"kind": "quantile", "distribution": "normal", "n_quantiles": 50, "feature_axis": [3, 2]},
    {"kind": "power"},
    {"kind": "power", "standardize": False, "feature_axis": 1},
    {
        "kind": "image",
        "rescale": 1 / 255,
        "out_layout": "CHW",
        "reverse_channels": True,
        "pad": True,
    },
    {"kind": "image", "layout": "CHW"},
    {"kind": "fill"},
    {"kind": "fill", "strategy": "median", "feature_axis": [1, 3]},
    {"kind": "clip", "quantiles": [0, 1], "columns": ["a", "b", "c"]},
    {"kind": "fill,asinh,standardize"},
    {
        "kind": "chain",
        "steps": [{"kind": "minmax"}, {"kind": "symlog"}, {"kind": "robust"}],
        "feature_axis": [3, 1],
    },
    {"kind": "chain", "steps": [{"kind": "symlog"}, {"kind": "maxabs", "feature_axis": None}]},
    {
        "kind": "per_column",
        "branches": [{"columns": [0], "kind": "asinh,power"}],
        "rest": {"kind": "identity"},
        "feature_axis": 1,
    },
    {
        "kind": "per_column",
        "columns": ["a", "b", "c"],
        "branches": [{"columns": ["c"], "kind": "quantile"}],
        "rest": {"kind": "minmax"},
    },
]
STATELESS = [{"kind": "unit", "norm": "l1"}, {"kind": "per_sample", "over": [1, 3], "epsilon": 0.1}]
PRESPECIFIED = [
    *STATELESS,
    {"kind": "identity", "dtype": "float32"},
    {"kind": "affine", "center": [1, 2, 3], "scale": [2, -4, 8], "gain": 3, "shift": [0, 1, 0]},
    {"kind": "clip", "low": [None, -1e30, 0], "high": [1e30, None, None]},
    {"kind": "asinh"},
    {"kind": "symlog", "columns": ["a", "b", "c"]},
    {
        "kind": "per_column",
        "order": "branches",
        "branches": [{"columns": [2], "kind": "asinh"}],
        "rest": {"kind": "maxabs", "max_abs": [2, 4]},
    },
]
# These reject some values, so the data is first mapped into their domain.
BOUNDED = [{"kind": kind} for kind in ("log", "log1p", "sqrt", "logit")]
PRESPECIFIED += [
    {
        "kind": "chain",
        "steps": [
            {"kind": "clip", "low": 1, "high": 120},
            {"kind": "maxabs", "max_abs": 128, "feature_axis": None},
            spec,
        ],
    }
    for spec in BOUNDED
]


@pytest.fixture
def batch():
    data = np.random.default_rng(0).normal(50, 10, (40, 4, 5, 3)).astype(np.float32)
    data[..., 1] = 7
    data.flags.writeable = False
    return data


@pytest.fixture(params=FITTED + PRESPECIFIED, ids=str)
def normalizer(request, batch):
    spec = request.param
    return normserve.fit(batch, **spec) if spec in FITTED else normserve.from_spec(spec)


def test_every_kind_is_covered():
    kinds = {spec["kind"] for spec in FITTED + PRESPECIFIED + BOUNDED if "," not in spec["kind"]}
    assert kinds | {"multi"} == set(KINDS)


@pytest.mark.parametrize("spec", FITTED, ids=str)
def test_any_split_gives_the_same_fit(spec, batch):
    single_fit = normserve.fit(batch, **spec)
    parts = [batch[:1], batch[1:1], batch[1:30], batch[30:]]
    first, second, third, fourth = (
        normserve.loads_summary(normserve.dumps_summary(normserve.summarize(part, **spec)))
        for part in parts
    )
    merged = normserve.from_summary(fourth.merge(second).merge(first.merge(third)))
    for other in (normserve.fit(iter(parts), **spec), normserve.fit(parts, **spec), merged):
        for statistic, expected in single_fit.stats.items():
            np.testing.assert_allclose(other.stats[statistic], expected, rtol=1e-13)
        assert other.warnings == single_fit.warnings
        assert_close(other.apply(batch), single_fit.apply(batch), 1e-6)


def test_a_sample_ignores_its_batch(normalizer, batch):
    assert_same_bits(normalizer.apply(batch[3:4]), normalizer.apply(batch)[3:4])


def test_revert_undoes_apply(normalizer, batch):
    if normalizer.kind in ("unit", "per_sample"):
        with pytest.raises(NotRevertible, match=normalizer.kind):
            normalizer.revert(batch)
    else:
        assert_close(normalizer.revert(normalizer.apply(batch)), batch)


def test_an_empty_batch_gives_an_empty_result(normalizer, batch):
    assert normalizer.apply(batch[:0]).shape == (0, *normalizer.apply(batch).shape[1:])
    assert normalizer.apply([]).shape == (0,)


def test_nan_stays_nan_and_masked_elements_are_zero(normalizer, batch):
    unknown = np.full_like(batch, np.nan)
    fills = "'fill'" in str(normalizer.spec)
    assert np.isnan(normalizer.apply(unknown)).sum() == (0 if fills else batch.size)
    assert not normalizer.apply(unknown, mask=np.zeros(batch.shape, bool)).any()


@pytest.mark.system
@pytest.mark.parametrize("dtype", [*REAL_DTYPES, np.dtype(">f8"), np.dtype(">i4")], ids=str)
def test_every_dtype_is_accepted(normalizer, batch, dtype):
    x = generate_values(np.random.default_rng(1), batch.shape, dtype)
    result = normalizer.apply(x)
    wide = dtype.name == "float64" and normalizer.kind not in ("image", "identity")
    assert result.dtype == (np.float64 if wide else np.float32)
    assert_close(result, normalizer.apply(x.astype(np.float64)))


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda n: normserve.from_spec(json.loads(json.dumps(n.spec))),
        lambda n: normserve.loads(normserve.dumps(n)),
        lambda n: normserve.loads(normserve.dumps(n, format="spec")),
        lambda n: pickle.loads(pickle.dumps(n)),
        copy.deepcopy,
    ],
)
def test_a_copy_gives_the_same_bits(normalizer, batch, round_trip):
    restored, result = round_trip(normalizer), normalizer.apply(batch)
    assert (restored, restored.digest, restored.spec) == (
        normalizer,
        normalizer.digest,
        normalizer.spec,
    )
    assert_same_bits(restored.apply(batch), result)
    if normalizer.kind not in ("unit", "per_sample"):
        assert_same_bits(restored.revert(result), normalizer.revert(result))


def test_the_native_blob_keeps_everything(normalizer):
    blob = normserve.dumps(normalizer, summary=True)
    restored = normserve.loads(blob)
    assert (restored.stats, restored.warnings) == (normalizer.stats, normalizer.warnings)
    assert normserve.dumps(restored, summary=True) == blob
    if restored.summary:
        assert (
            normserve.from_summary(restored.summary.merge(normalizer.summary)).kind == restored.kind
        )


def test_it_is_frozen(normalizer):
    with pytest.raises(dataclasses.FrozenInstanceError):
        normalizer.clip = (0, 1)
    arrays = [
        value for value in normalizer.get_settings().values() if isinstance(value, np.ndarray)
    ]
    assert not any(array.flags.writeable for array in arrays)
