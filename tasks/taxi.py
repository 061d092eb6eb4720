"""Turns New York's taxi records into features, with the same code for pandas and cuDF.

The tasks have no tag of their own, so they run on CPU workers, or under `prefect.tags("gpu")` on
GPU workers.
"""

from functools import reduce
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
from dask.dataframe.utils import make_meta
from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

TIME = "datetime64[s]"
# The columns that we keep, each with its type and the other names that it has had.
COLUMNS = {
    "pickup_datetime": (TIME, "tpep_pickup_datetime", "trip_pickup_datetime"),
    "dropoff_datetime": (TIME, "tpep_dropoff_datetime", "trip_dropoff_datetime"),
    "passenger_count": ("int32",),
    "trip_distance": ("float32",),
    "rate_code": ("int32", "ratecodeid"),
    "pickup_longitude": ("float32", "start_lon"),
    "pickup_latitude": ("float32", "start_lat"),
    "dropoff_longitude": ("float32", "end_lon"),
    "dropoff_latitude": ("float32", "end_lat"),
    "fare_amount": ("float32", "fare_amt"),
}
COORDINATES = [name for name in COLUMNS if name.endswith("itude")]
# The lowest and highest valid values, grouped by the reason given for dropping a row.
LIMITS = {
    "fare": {"fare_amount": (0.01, 500)},
    "passenger count": {"passenger_count": (1, 6)},
    "coordinates": {name: (-75, -73) if "longitude" in name else (40, 42) for name in COORDINATES},
}
MISSING = -1
EARTH_RADIUS_KM = 6371.0
A_MONDAY = np.datetime64("1970-01-05", "s")


@task(cache_policy=NO_CACHE)
def normalise(trips: dd.DataFrame) -> dd.DataFrame:
    """Give every year the same columns, in 32 bits, with -1 for missing values.

    `trips` comes from `read_data(..., add_filename=True)`. The result is persisted on the
    workers, so that the files are parsed once.
    """
    sources = {
        name: [source for source in trips.columns if source.strip().lower() in (name, *others)]
        for name, (_, *others) in COLUMNS.items()
    }
    if not all(sources[name] for name in COORDINATES):
        raise _no_coordinates("These files have")
    if missing := [name for name, found in sources.items() if not found]:
        raise ValueError(f"Taxi records need {missing}, but these have {list(trips.columns)}.")
    needed = trips[[*(source for found in sources.values() for source in found), "filename"]]
    meta = _unify(make_meta(needed), sources)
    trips = needed.map_partitions(_unify, sources, meta=meta).persist()

    located = trips["pickup_longitude"] != MISSING
    by_file = trips.assign(located=located).groupby("filename")["located"].max().compute()
    by_file = by_file.to_pandas() if hasattr(by_file, "to_pandas") else by_file
    if files := sorted(name for name, any_located in by_file.items() if not any_located):
        raise _no_coordinates(f"{', '.join(files[:5])} {'have' if files[1:] else 'has'}")
    return trips.drop(columns="filename").persist()


@task(cache_policy=NO_CACHE)
def count_impossible(trips: dd.DataFrame) -> dict[str, int]:
    """Count the rows that `drop_impossible` drops, each under the first limit it violates."""
    violations = trips.map_partitions(_first_violation)
    total, by_limit = dask.compute(
        violations.size, [(violations == index).sum() for index in range(len(LIMITS))]
    )
    counts = dict(zip(LIMITS, map(int, by_limit), strict=True))
    reasons = ", ".join(f"{count:,} for their {what}" for what, count in counts.items())
    get_run_logger().info(f"Dropped {sum(counts.values()):,} of {total:,} trips: {reasons}.")
    return counts


@task(cache_policy=NO_CACHE)
def drop_impossible(trips: dd.DataFrame) -> dd.DataFrame:
    """Keep the trips whose fare, passenger count and coordinates are plausible."""
    return trips.map_partitions(lambda rows: rows[_first_violation(rows) == MISSING])


@task(cache_policy=NO_CACHE)
def add_features(trips: dd.DataFrame) -> dd.DataFrame:
    """Turn the two times into numbers, and add grid cells and the great-circle distance."""
    return trips.map_partitions(_with_features)


@task(cache_policy=NO_CACHE)
def rmse_of_mean(train: dd.DataFrame, test: dd.DataFrame, label: str) -> float:
    """Return the error of always predicting the training rows' mean, which a model must beat."""
    mean = float(train[label].astype("float64").mean().compute())
    return float(((test[label].astype("float64") - mean) ** 2).mean().compute()) ** 0.5


def haversine_km(latitude_1: Any, longitude_1: Any, latitude_2: Any, longitude_2: Any) -> Any:
    """Return the distance along the Earth's surface between places given in degrees."""
    north_1, north_2 = latitude_1 * (np.pi / 180), latitude_2 * (np.pi / 180)
    east = (longitude_2 - longitude_1) * (np.pi / 180)
    across = np.cos(north_1) * np.cos(north_2) * np.sin(east / 2) ** 2
    return 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.sin((north_2 - north_1) / 2) ** 2 + across))


def _unify(rows: Any, sources: dict[str, list[str]]) -> Any:
    """Merge each column's variants: a row has values only under its own year's column names."""
    columns = {}
    for name, (dtype, *_) in COLUMNS.items():
        each = [
            rows[source].astype(TIME if dtype == TIME else "float64") for source in sources[name]
        ]
        column = reduce(lambda first, other: first.where(first.notnull(), other), each)
        columns[name] = column if dtype == TIME else column.fillna(MISSING).astype(dtype)
    return rows[["filename"]].astype(str).assign(**columns)


def _first_violation(rows: Any) -> Any:
    """Return the index in LIMITS of the first limit that each row violates, or MISSING."""
    violations = rows["passenger_count"] * 0 + MISSING
    for index, limits in reversed(list(enumerate(LIMITS.values()))):
        for name, (low, high) in limits.items():
            violations = violations.where((rows[name] >= low) & (rows[name] <= high), index)
    return violations


def _with_features(rows: Any) -> Any:
    start, end = rows["pickup_datetime"], rows["dropoff_datetime"]
    times = {name: getattr(start.dt, name) for name in ("hour", "day", "month", "year")}
    # pandas and cuDF do not agree on a name for the day of the week.
    times["weekday"] = (start - A_MONDAY).dt.days % 7
    times["weekend"] = times["weekday"] // 5
    times["trip_seconds"] = (end - start).dt.total_seconds()
    exact = {name: rows[name].astype("float64") for name in COORDINATES}
    # As float32, 40.76 is 40.759998, which must not fall into the cell below.
    cells = {f"{name}_cell": np.floor((x * 100).round(3)) / 100 for name, x in exact.items()}
    ends = [
        exact[f"{side}_{n}"] for side in ("pickup", "dropoff") for n in ("latitude", "longitude")
    ]
    places = cells | {"haversine_km": haversine_km(*ends)}
    return rows.drop(columns=["pickup_datetime", "dropoff_datetime"]).assign(
        **{name: column.fillna(MISSING).astype("int32") for name, column in times.items()},
        **{name: column.astype("float32") for name, column in places.items()},
    )


def _no_coordinates(subject: str) -> ValueError:
    return ValueError(
        f"{subject} no pickup and dropoff coordinates, which the features need. From July 2016 on, "
        "the records name only zones. Use earlier months."
    )
