"""Synthetic trips, with the columns that the examples use."""

import numpy as np
import pandas as pd
import xgboost

ROWS = 1200
FEATURES = ["distance", "latitude", "longitude"]


def make_trips():
    """The fare is linear in the distance, with noise of 0.5. One trip in fifty has a fare of 0."""
    random, ids = np.random.default_rng(0), np.arange(ROWS)
    distance = random.uniform(1, 10, ROWS)
    fare = 2.5 + 2.5 * distance + random.normal(0, 0.5, ROWS)
    return pd.DataFrame(
        {
            "trip_id": ids,
            "year": 2024 + ids % 2,
            "distance": distance.round(3),
            "latitude": random.normal(40.75, 0.03, ROWS),
            "longitude": random.normal(-73.97, 0.03, ROWS),
            "fare": np.where(ids % 50, fare.round(2), 0),
        }
    )


TRIPS = make_trips()
PAID = TRIPS[TRIPS.fare > 0]


def write_trips(folder, frame=TRIPS):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(3):
        frame.iloc[index::3].to_parquet(folder / f"{index}.parquet", index=False)
    return folder


def fare_booster():
    return xgboost.train({"max_depth": 3}, xgboost.DMatrix(PAID[FEATURES], PAID.fare), 20)


def mean_error(model, frame=PAID):
    """Score a model with plain XGBoost. Always predicting the mean fare would miss by 5.6."""
    return abs(model.booster.inplace_predict(frame[model.features]) - frame.fare).mean()


def assert_scored_by(booster, scored):
    expected = booster.inplace_predict(TRIPS[FEATURES])
    np.testing.assert_allclose(scored.sort_values("trip_id")["prediction"], expected, rtol=1e-5)
