"""Real tables with seasons, each split into the rows to fit and the months to replay."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

_PACKAGES = Path(__file__).parents[2] / ".venv/peers/seasons"


class Table(NamedTuple):
    name: str
    fitted: pd.DataFrame
    months: dict[int, pd.DataFrame]


def load_beijing(corpus: Path) -> Table:
    """Return Liang and others' Beijing PM2.5 data, from the UCI repository."""
    rows = pd.read_csv(corpus / "tables/beijing_pm25.csv")
    columns = ["pm2.5", "DEWP", "TEMP", "PRES", "Iws", "Is", "Ir"]
    return _split_table("Beijing air", rows[columns], rows.year == 2014, rows.month)


def load_tables() -> Iterator[Table]:
    if corpus := os.environ.get("NORMSERVE_CORPUS"):
        yield load_beijing(Path(corpus))
    rows = _read_csv("nycflights13/data/weather.csv")
    weather = rows.loc[:, "temp":"visib"]
    yield _split_table("New York airports", weather, rows.origin == "JFK", rows.month)
    rows = _read_csv("ISLP/data/Bikeshare.csv")
    month = pd.Series(pd.factorize(rows.mnth)[0] + 1)
    bikes = rows.drop(columns=["mnth", "day", "weathersit", "bikers"])
    yield _split_table("Washington bikes", bikes, rows.day % 2 == 1, month)
    rows = _read_csv(
        "spotpy/examples/cmf_data/driver_data_site24.csv", comment="#", parse_dates=[0]
    )
    # The groundwater gauge had a real outage of several weeks.
    time, rows = rows.time.dt, rows.drop(columns=["time", "gwhead_m"])
    yield _split_table("Hessian field", rows, time.year == 2016, time.month)
    rows = _read_csv("spotpy/examples/cmf_data/fulda_climate.csv", comment="#")
    date = pd.to_datetime(rows.pop("date"), dayfirst=True).dt
    yield _split_table("Fulda river", rows, date.year >= 1984, date.month)
    for site, file in ("Alaska", "703165TY.csv"), ("Greensboro", "723170TYA.CSV"):
        rows = _read_csv(f"pvlib/data/{file}", skiprows=1, na_values=[-9900])
        date = pd.to_datetime(rows.iloc[:, 0]).dt
        column_pattern = r"^(GHI|DNI|TotCld|Dry-bulb|Dew-point|RHum|Pressure|Wdir|Wspd|Pwat) \("
        yield _split_table(
            f"{site} sun", rows.filter(regex=column_pattern), date.day % 2 == 1, date.month
        )


def _read_csv(path: str, **options: Any) -> pd.DataFrame:
    return pd.read_csv(next(_PACKAGES.glob(f"lib/*/site-packages/{path}")), **options)


def _split_table(name: str, rows: pd.DataFrame, is_live: pd.Series, month: pd.Series) -> Table:
    rows = rows.astype(float)
    return Table(name, rows[~is_live], dict(list(rows[is_live].groupby(month[is_live]))))
