"""The example of scoring in one process."""

import pandas as pd
import xgboost

from prefect_hetero import Model
from tests.examples.pages import runs


@runs("prediction", 3)
def test_scoring_a_dict(example):
    trips = pd.DataFrame(
        {"distance": [2.5, 2.5], "passengers": 1, "borough": pd.Categorical(["Bronx", "Queens"])}
    )
    booster = xgboost.train({}, xgboost.DMatrix(trips, [8, 12], enable_categorical=True), 3)
    Model(booster).save("models/fares")
    (scores,) = example.run().values
    assert scores["prediction"].tolist() == booster.inplace_predict(trips)[1:].tolist()
