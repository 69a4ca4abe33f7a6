"""Forecasts 2,674 series of very different sizes with one model, by scaling each on its own.

With a server running: python examples/forecasting.py [URL]
It needs pandas.
"""

import sys

import httpx
import numpy as np
import pandas as pd

from normserve_client import Client

SERIES, WEEKS, LAGS = 2674, 60, 4


def make_weekly_sales() -> pd.DataFrame:
    """Return synthetic sales, one row per series and week. All series share a seasonal period."""
    random = np.random.default_rng(0)
    level = np.exp(random.normal(4, 2, (SERIES, 1)))
    season = np.sin(np.arange(WEEKS) * np.pi / 4 + random.uniform(0, 7, (SERIES, 1)))
    sales = level * (1 + 0.3 * season + 0.02 * random.normal(size=season.shape))
    names = np.repeat([f"part-{number}" for number in range(SERIES)], WEEKS)
    weeks = np.tile(np.arange(WEEKS), SERIES)
    return pd.DataFrame({"series": names, "week": weeks, "sales": sales.ravel()})


def train_model(scaled: pd.DataFrame) -> np.ndarray:
    """Return the weights that predict a week from those before it, for all series alike."""
    history = scaled.pivot(index="series", columns="week", values="sales").to_numpy()
    windows = np.lib.stride_tricks.sliding_window_view(history, LAGS + 1, axis=1)
    windows = windows.reshape(-1, LAGS + 1)
    return np.linalg.lstsq(windows[:, :-1], windows[:, -1], rcond=None)[0]


def main(url: str = "http://127.0.0.1:8000") -> None:
    sales = make_weekly_sales()
    past, future = sales[sales["week"] < WEEKS - 1], sales[sales["week"] == WEEKS - 1]
    with Client(url) as client:
        description = client.fit(
            "weekly-sales", past, kind="standardize", by="series", select=["sales"]
        )
        ref = f"weekly-sales@{description['version']}"
        weights = train_model(client.load(ref).apply(past))
    print(f"{ref} has statistics for {description['spec']['group_count']} series.")

    # Serving: any mix of series, in any order, as plain JSON records.
    actual = future.sample(25, random_state=0).set_index("series")["sales"]
    recent = past[past["series"].isin(actual.index) & (past["week"] >= WEEKS - 1 - LAGS)]
    records = recent.sample(frac=1, random_state=0).to_dict("records")
    with httpx.Client(base_url=f"{url}/v1/normalizers/{ref}") as http:
        scaled = pd.DataFrame(http.post("/apply", json=records).raise_for_status().json())
        predicted = scaled.pivot(index="series", columns="week", values="sales") @ weights
        predictions = [{"series": name, "sales": value} for name, value in predicted.items()]
        forecast = pd.DataFrame(http.post("/revert", json=predictions).raise_for_status().json())
        error = http.post("/apply", json={"series": "part-9999", "sales": 1.0}).json()

    errors = (forecast.set_index("series")["sales"] / actual - 1).abs()
    low, high = actual.min(), actual.max()
    print(f"Sales from {low:.1f} to {high:.0f} are forecast within {errors.max():.1%}.")
    print(f"A new series is refused: {error['detail']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
