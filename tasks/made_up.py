"""Synthetic files with the columns of the worked flows' data. They describe nothing real."""

from pathlib import Path

import numpy as np
import pandas as pd

from tasks.higgs import FEATURES, LABEL
from tasks.taxi import haversine_km

_NAMES_OF_2015 = {
    "pickup_datetime": "tpep_pickup_datetime",
    "dropoff_datetime": "tpep_dropoff_datetime",
    "rate_code": "RateCodeID",
}


def trips(year: int, rows: int) -> pd.DataFrame:
    """Return trips under that year's column names. One in fifty has no pickup location."""
    random = np.random.default_rng(year)
    north, east = random.normal(40.75, 0.03, (2, rows)), random.normal(-73.97, 0.03, (2, rows))
    miles = 0.8 * haversine_km(north[0], east[0], north[1], east[1])
    start = np.datetime64(f"{year}-01-01", "s") + random.integers(365 * 86_400, size=rows)
    frame = pd.DataFrame(
        {
            "pickup_datetime": start,
            "dropoff_datetime": start + (60 + 240 * miles).astype(int),
            "passenger_count": random.integers(1, 7, rows),
            "trip_distance": miles.round(2),
            "pickup_longitude": np.where(np.arange(rows) % 50, east[0].round(6), 0),
            "pickup_latitude": north[0].round(6),
            "rate_code": 1,
            "dropoff_longitude": east[1].round(6),
            "dropoff_latitude": north[1].round(6),
            "fare_amount": (2.5 + 2.5 * miles + random.exponential(1, rows)).round(1),
        }
    )
    return frame.rename(columns=_NAMES_OF_2015 if year >= 2015 else {})


def events(rows: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    x = random.standard_normal((len(FEATURES), rows)).round(4)
    signal = x[-3] + x[0] * x[-1] + random.standard_normal(rows) > 0
    return pd.DataFrame({LABEL: signal.astype("int8"), **dict(zip(FEATURES, x, strict=True))})


def flights(month: int, rows: int) -> pd.DataFrame:
    """Return one month's flights. About a quarter are late, and one in twenty has no wind speed."""
    random = np.random.default_rng(month)
    carriers, airports = np.array(["ZA", "MB", "QC", "DX", "KE"]), np.array([*"FBHADGCE"]) + "XX"
    carrier, (origin, destination) = (
        random.integers(5, size=rows),
        random.integers(8, size=(2, rows)),
    )
    minutes, wind = random.integers(28 * 24 * 60, size=rows), random.gamma(3, 4, rows).round(1)
    hour = minutes // 60 % 24
    risk = 1.2 * np.sin(2 * carrier) + np.cos(3 * origin) + hour / 8 + wind / 8 - 5
    return pd.DataFrame(
        {
            "departure": np.datetime64(f"2026-{month:02}-01", "us") + minutes.astype("m8[m]"),
            "carrier": carriers[carrier],
            "origin": airports[origin],
            "destination": airports[destination],
            "hour": hour,
            "distance": 200 + 170 * abs(origin - destination),
            "wind": np.where(random.random(rows) < 0.05, np.nan, wind),
            "arrival": np.where(risk + random.logistic(size=rows) > 0, "late", "on time"),
        }
    )


def write_flights(table: Path, rows: int = 3_000) -> None:
    """Write a Delta table, with one version for each of three months."""
    from deltalake import write_deltalake

    for month in (1, 2, 3):
        write_deltalake(table, flights(month, rows), mode="append" if month > 1 else "overwrite")


def write_made_up(folder: Path, rows: int = 2_000) -> None:
    """Write `taxi/`, the shards `higgs/train/` and `higgs/valid/`, and `higgs/new/` to score."""
    for name in ("taxi", "higgs/train", "higgs/valid", "higgs/new"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for year in (2013, 2015):
        trips(year, rows).to_csv(folder / f"taxi/yellow_{year}.csv", index=False)
    for seed, name in enumerate(["train/0", "train/1", "train/2", "valid/0"]):
        events(rows, seed).to_csv(folder / f"higgs/{name}.csv", index=False, header=False)
    new = events(rows, seed=9).drop(columns=LABEL)
    new.assign(event=range(rows), run=np.arange(rows) % 3).to_parquet(
        folder / "higgs/new/0.parquet"
    )
