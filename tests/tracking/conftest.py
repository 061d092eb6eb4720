from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xgboost

from prefect_hetero import MLflowTracking, Model, log_model
from prefect_hetero.models.model import internals_of

TABLE = {"path": "https://ada:hunter2@lake/flights", "format": "delta", "version": 7}


@pytest.fixture(scope="session")
def mlflow_client(mlflow_server):
    from mlflow import MlflowClient

    return MlflowClient(mlflow_server, mlflow_server)


@pytest.fixture(scope="session")
def rows():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "miles": random.uniform(0, 9, 400),
            "stops": random.integers(4, size=400),
            "night": random.random(400) < 0.5,
            "carrier": pd.Categorical(random.choice(["AA", "007", "UA"], 400)),
        }
    )


@pytest.fixture(scope="session")
def model(rows):
    """A classifier that uses every feature, with a history and parameters that MLflow refuses."""
    late = rows.miles / 3 + rows.stops + rows.night + 2 * (rows.carrier == "007") > 4
    matrix = xgboost.DMatrix(rows, late, enable_categorical=True)
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, matrix, 8)
    booster.best_iteration = 5
    metadata = replace(
        internals_of(Model(booster)).metadata,
        parameters={"max_depth": 6, "interaction_constraints": [list(range(3000))]},
        sources=[TABLE],
    )
    history = {"valid": {"ndcg@5": [float("nan"), *np.linspace(0, 1, 1100).tolist()]}}
    return Model(booster, history, metadata)


@pytest.fixture(scope="session")
def logged(prefect_api, mlflow_server, model):
    """That model as `models:/late@champion`, logged outside any flow."""
    tracking = MLflowTracking(tracking_uri=mlflow_server, experiment="flights")
    return log_model(
        model, tracking=tracking, name="late", alias="champion", metrics={"test auc": 0.75}
    )
