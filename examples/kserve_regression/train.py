"""Fits a normalizer and a regression on scikit-learn's diabetes data.

With a server running: python examples/kserve_regression/train.py [URL]
It stores the normalizer as diabetes@prod, and the model's weights in weights.npz.
"""

import sys

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

from normserve_client import Client


def main(url: str = "http://127.0.0.1:8000") -> None:
    features, target = load_diabetes(return_X_y=True, scaled=False)
    data = {"features": features, "target": target[:, np.newaxis]}
    members = [{"name": name, "kind": "standardize"} for name in data]
    with Client(url) as client:
        version = client.fit("diabetes", data, kind="multi", members=members)["version"]
        scaled = client.apply(f"diabetes@{version}", data)
        model = Ridge().fit(scaled["features"], scaled["target"].ravel())
        np.savez("weights.npz", coefficients=model.coef_, intercept=model.intercept_)
        client.set_alias("diabetes", "prod", version)


if __name__ == "__main__":
    main(*sys.argv[1:])
