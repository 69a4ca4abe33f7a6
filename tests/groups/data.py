"""A small table of shops, and reference results from pandas."""

import numpy as np
import pandas as pd

FEATURES = ["sales", "price"]
PANDAS_REFERENCES = {
    "standardize": lambda values: (values - values.mean()) / values.std(ddof=0),
    "minmax": lambda values: (values - values.min()) / (values.max() - values.min()),
    "maxabs": lambda values: values / values.abs().max(),
    "robust": lambda values: (
        (values - values.median()) / (values.quantile(0.75) - values.quantile(0.25))
    ),
}


def make_shops(rows=600, seed=0, names=("north", "south", "007", "7", "=1+1", "Zürich, Ost")):
    """Return rows of shops that differ in scale, with a few missing sales."""
    random = np.random.default_rng(seed)
    shop = random.integers(len(names), size=rows)
    sales = np.exp(random.normal(size=rows)) * 10.0 ** (shop % 6)
    sales[random.random(rows) < 0.05] = np.nan
    price = random.normal(size=rows) + 5 + shop
    return pd.DataFrame({"shop": np.array(names, object)[shop], "sales": sales, "price": price})


def compute_expected(frame, kind="standardize", by="shop", features=FEATURES):
    return frame.groupby(by)[features].transform(PANDAS_REFERENCES[kind]).to_numpy()


def assert_equal(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(np.asarray(actual, float), expected, tolerance, tolerance)
