"""`python -m tests.compatibility.record_results DIRECTORY` records what this release computes.

The record holds its own inputs, so it does not depend on NumPy's random streams. Run it into a new
directory. Old directories never change.
"""

import lzma
import sys
from pathlib import Path

import msgpack
import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    PowerTransformer,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)

import normserve
from tests.compatibility.result_cases import (
    COLUMNS,
    compute_results,
    describe_values,
    make_groups,
)

TRAINING_ROW_COUNT, LIVE_ROW_COUNT = 150, 7
NAMED = {"columns": COLUMNS}
GROUPED = NAMED | {"groups": make_groups(TRAINING_ROW_COUNT)}
BRANCHES = [
    {"columns": ["b", "a"], "kind": "fill,log1p,standardize", "strategy": "median"},
    {"columns": ["e"], "kind": "clip,minmax"},
]
# The data set and the spec of each fit.
FITS = {
    "standardize": ("table", NAMED | {"kind": "standardize"}),
    "standardize unnamed": ("table", {"kind": "standardize", "ddof": 1, "clip": [-1, 1.5]}),
    "standardize offset": ("offset", NAMED | {"kind": "standardize"}),
    "standardize scalar": ("cube", {"kind": "standardize", "feature_axis": None}),
    "standardize middle axis": ("cube", {"kind": "standardize", "feature_axis": 1}),
    "standardize two axes": ("cube", {"kind": "standardize", "feature_axis": [2, 1]}),
    "standardize half": ("table", NAMED | {"kind": "standardize", "dtype": "float16"}),
    "minmax": ("table", NAMED | {"kind": "minmax", "range": [-1, 1]}),
    "minmax quantiles": ("table", NAMED | {"kind": "minmax", "quantiles": [0.01, 0.99]}),
    "maxabs": ("table", NAMED | {"kind": "maxabs"}),
    "robust": ("table", NAMED | {"kind": "robust"}),
    "quantile": ("table", NAMED | {"kind": "quantile", "n_quantiles": 40}),
    "quantile normal": (
        "table",
        NAMED | {"kind": "quantile", "n_quantiles": 40, "distribution": "normal"},
    ),
    "yeo-johnson": ("table", NAMED | {"kind": "power"}),
    "box-cox": ("table", NAMED | {"kind": "power", "method": "box-cox"}),
    **{f"unit {norm}": ("table", {"kind": "unit", "norm": norm}) for norm in ("l1", "l2", "max")},
    "per_sample": ("cube", {"kind": "per_sample", "epsilon": 1e-5}),
    "per_sample median": ("cube", {"kind": "per_sample", "center": "median", "scale": "mad"}),
    "per_sample last": (
        "cube",
        {"kind": "per_sample", "over": 1, "center": "last", "scale": "mean_abs"},
    ),
    "per_sample stretch": (
        "cube",
        {"kind": "per_sample", "over": [1, 2], "quantiles": [0.1, 0.9], "clip": [0, 1]},
    ),
    "identity": ("table", {"kind": "identity"}),
    "image": ("images", {"kind": "image", "rescale": 1 / 255, "out_layout": "CHW"}),
    "image padded": ("images", {"kind": "image", "reverse_channels": True, "pad": True}),
    "fill": ("table", NAMED | {"kind": "fill"}),
    "clip": ("table", NAMED | {"kind": "clip"}),
    **{kind: ("table", NAMED | {"kind": kind}) for kind in ("log", "log1p", "sqrt", "asinh")},
    "symlog": ("table", NAMED | {"kind": "symlog"}),
    "logit": ("shares", NAMED | {"kind": "logit"}),
    "chain": ("table", NAMED | {"kind": "fill,log1p,standardize"}),
    "chain long": ("table", NAMED | {"kind": "clip,fill,sqrt,robust,symlog,minmax"}),
    "chain quantile": ("table", NAMED | {"kind": "log1p,quantile", "n_quantiles": 40}),
    "chain window": ("cube", {"kind": "log1p,per_sample"}),
    "per_column": (
        "table",
        NAMED | {"kind": "per_column", "branches": BRANCHES, "rest": {"kind": "maxabs"}},
    ),
    "per_column partial": ("table", NAMED | {"kind": "per_column", "branches": BRANCHES}),
    "groups": ("table", GROUPED | {"kind": "standardize"}),
    "groups robust": ("table", GROUPED | {"kind": "robust"}),
    "groups chain": ("table", GROUPED | {"kind": "fill,log1p,minmax", "unseen": "pooled"}),
}
AFFINE = {"kind": "affine", "center": 3, "scale": 7, "gain": [0.5] * 11, "shift": -1}
SPECS = {
    "affine": ("table", AFFINE),
    "affine own revert": ("table", AFFINE | {"revert": {"clip": [-1, 4], "gain": 3}}),
    "imagenet": ("images", {"preset": "imagenet", "out_layout": "CHW"}),
    "vgg16": ("images", {"preset": "vgg16"}),
    "multi": ("table", {"kind": "multi", "members": [AFFINE | {"name": "x"}]}),
}


def make_data_sets():
    random = np.random.default_rng(26)
    row_count = TRAINING_ROW_COUNT + LIVE_ROW_COUNT
    table = (1 + random.lognormal(2.5, 0.7, (row_count, len(COLUMNS)))).clip(max=120)
    table[:, 2] = table[:, 2] // 10 + 1  # A column with ties.
    return {
        "table": table,
        "offset": 100 + table / 1e4,
        "shares": table / 121,
        "cube": random.uniform(1, 120, (row_count, 3, 10)),
        "images": random.integers(0, 128, (row_count, 2, 5, 3)).astype(np.float64),
    }


def fit_estimators(table):
    frame = pd.DataFrame(table, columns=COLUMNS)
    skewed = make_pipeline(SimpleImputer(), FunctionTransformer(np.log1p), StandardScaler())
    branches = [("skewed", skewed, ["k", "b"]), ("range", MinMaxScaler(), ["a"])]
    return {
        "sklearn columns": ColumnTransformer(branches).fit(frame),
        "sklearn remainder": ColumnTransformer(branches, remainder=RobustScaler()).fit(frame),
        "sklearn quantile": QuantileTransformer(n_quantiles=40).fit(frame),
        "sklearn power": PowerTransformer().fit(frame),
    }


def make_normalizers(training_sets):
    """Yield the name, the data set and the value of each normalizer."""
    for name, (data_set, spec) in FITS.items():
        yield name, data_set, normserve.fit(training_sets[data_set], **spec)
    for name, (data_set, spec) in SPECS.items():
        yield name, data_set, normserve.from_spec(spec)
    for name, estimator in fit_estimators(training_sets["table"]).items():
        yield name, "table", normserve.from_sklearn(estimator)


def record_normalizer(normalizer, live_data):
    groups = {} if normalizer.groups is None else {"groups": make_groups(len(live_data))}
    normalized = normalizer.apply(live_data, dtype="float64", **groups)
    window = live_data if normalizer.takes_context else None
    return {
        "blob": normserve.dumps(normalizer, summary=False),
        "digest": normalizer.digest,
        "takes_context": normalizer.takes_context,
        "inputs": {"apply": describe_values(live_data), "revert": describe_values(normalized)},
        "apply": compute_results(normalizer, "apply", live_data, None),
        "revert": compute_results(normalizer, "revert", normalized, window),
    }


def main(directory):
    data_sets = make_data_sets()
    training_sets = {name: data[:TRAINING_ROW_COUNT] for name, data in data_sets.items()}
    record = {
        "training_sets": {name: describe_values(data) for name, data in training_sets.items()},
        "normalizers": {
            name: record_normalizer(normalizer, data_sets[data_set][TRAINING_ROW_COUNT:])
            for name, data_set, normalizer in make_normalizers(training_sets)
        },
    }
    Path(directory).mkdir()
    Path(directory, "results.msgpack.xz").write_bytes(lzma.compress(msgpack.packb(record)))


if __name__ == "__main__":
    main(*sys.argv[1:])
