"""Holds a tabular model's numeric preprocessing in two normalizers, and runs them everywhere.

With a server running: python examples/tabular.py [URL]
It needs scikit-learn, pandas, onnx and onnxruntime, and also uses torch if that is installed.
"""

import json
import sys
from importlib.util import find_spec

import httpx
import numpy as np
import onnxruntime
import pandas as pd
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.datasets import load_diabetes
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    RobustScaler,
    StandardScaler,
)

import normserve
from normserve_client import Client

SKEWED, BOUNDED, OTHERS = ["s2", "s3", "s4", "bmi"], ["age", "bp"], ["s1", "s5", "s6"]
# The same preprocessing, as normserve fits it itself.
RECIPE = [
    {
        "columns": SKEWED,
        "kind": "chain",
        "steps": [
            {"kind": "fill", "strategy": "median"},
            {"kind": "log1p"},
            {"kind": "standardize"},
        ],
    },
    {"columns": BOUNDED, "kind": "minmax"},
    {"columns": OTHERS, "kind": "robust"},
]


def load_patients() -> tuple[pd.DataFrame, pd.Series]:
    """Return the unscaled diabetes data, with 10% of the skewed values set to NaN."""
    frame, progress = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    missing_mask = np.random.default_rng(0).random((len(frame), len(SKEWED))) < 0.1
    frame[SKEWED] = frame[SKEWED].mask(missing_mask)
    return frame.assign(sex=frame["sex"].map({1: "first", 2: "second"})), progress


def train_model(
    frame: pd.DataFrame, y: pd.Series
) -> tuple[ColumnTransformer, TransformedTargetRegressor]:
    log_scale = [FunctionTransformer(np.log1p, np.expm1), StandardScaler()]
    preprocessor = ColumnTransformer(
        [
            ("skewed", make_pipeline(SimpleImputer(strategy="median"), *log_scale), SKEWED),
            ("bounded", MinMaxScaler(), BOUNDED),
            ("others", RobustScaler(), OTHERS),
            ("categories", OneHotEncoder(), ["sex"]),
        ]
    )
    model = TransformedTargetRegressor(Ridge(), transformer=make_pipeline(*log_scale))
    return preprocessor, model.fit(preprocessor.fit_transform(frame), y)


def main(url: str = "http://127.0.0.1:8000") -> None:
    frame, progress = load_patients()
    train_frame, y, test_frame = frame[:350], progress[:350], frame[350:]
    preprocessor, model = train_model(train_frame, y)

    features = normserve.from_sklearn(preprocessor, skip=["categories"], sample=train_frame)
    target = normserve.from_sklearn(model, sample=y)
    order = list(features.output_columns)

    expected_features = preprocessor.transform(test_frame)
    scores, predictions = (
        model.regressor_.predict(expected_features),
        model.predict(expected_features),
    )

    def check_results(
        description: str, features_result: object, reverted: object, tolerance: float
    ) -> None:
        max_error = max(
            _compute_max_error(features_result, expected_features[:, : len(order)]),
            _compute_max_error(reverted, predictions),
        )
        if not max_error <= tolerance:
            sys.exit(f"{description} differs from scikit-learn by {max_error:.0e}")
        print(f"{description} matches scikit-learn within {max_error:.0e}")

    with Client(url) as client:
        client.register("patients", features)
        client.register("progress", target)
    with httpx.Client(base_url=f"{url}/v1/normalizers") as http:

        def post_json(path: str, body: object) -> dict:
            return http.post(path, json=body).raise_for_status().json()

        # JSON encodes a missing value as null. The field "sex" is passed through unchanged.
        records = json.loads(test_frame.to_json(orient="records", double_precision=15))
        replies = pd.DataFrame([post_json("/patients/apply", record) for record in records])
        reverted = [post_json("/progress/revert", [score])["data"][0] for score in scores.tolist()]
    check_results("One JSON record at a time", replies[order], reverted, 1e-9)

    batches = np.array_split(np.arange(len(train_frame)), 7)
    refitted = normserve.fit(
        (train_frame.iloc[indices] for indices in batches), kind="per_column", branches=RECIPE
    )
    refitted_target = normserve.fit(
        (y.to_numpy()[indices] for indices in batches), kind="log1p,standardize", feature_axis=None
    )
    check_results(
        "A fit in seven batches",
        refitted.apply(test_frame)[order],
        refitted_target.revert(scores),
        1e-9,
    )

    # A graph takes every column of the original by position, and does not read the skipped one.
    rows = test_frame.assign(sex=0)[list(features.input_columns)].to_numpy(np.float32)
    runtimes = {"ONNX Runtime": run_in_onnx} | (
        {"torch": run_in_torch} if find_spec("torch") else {}
    )
    for name, run in runtimes.items():
        check_results(
            name, run(features, "apply", rows), run(target, "revert", np.float32(scores)), 2e-5
        )


def run_in_onnx(normalizer: normserve.Normalizer, direction: str, x: np.ndarray) -> np.ndarray:
    graph = normserve.dumps(normalizer, format="onnx", direction=direction, rank=x.ndim)
    session = onnxruntime.InferenceSession(graph)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def run_in_torch(normalizer: normserve.Normalizer, direction: str, x: np.ndarray) -> np.ndarray:
    import torch

    from normserve.torch import to_module

    module = to_module(normalizer)
    return (module if direction == "apply" else module.revert)(torch.tensor(x)).numpy()


def _compute_max_error(ours: object, theirs: np.ndarray) -> float:
    """Return the largest difference, as a share of max(1, |theirs|). A NaN counts as infinite."""
    errors = np.abs(np.asarray(ours) - theirs) / np.maximum(1, np.abs(theirs))
    return float(np.nan_to_num(errors, nan=np.inf).max())


if __name__ == "__main__":
    main(*sys.argv[1:])
