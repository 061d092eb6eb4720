"""The examples of the MLflow page, against a real server."""

import mlflow
import pandas as pd
import pytest

from prefect_hetero import Model, log_model
from tests.examples.pages import runs
from tests.examples.trips import TRIPS, fare_booster


@pytest.fixture(scope="module")
def model():
    return Model(fare_booster())


@runs("mlflow", 1)
def test_logging_and_loading(example, prefect_api, mlflow_server, model):
    example.source = example.source.replace("http://127.0.0.1:5000", mlflow_server)
    outcome = example.run(model=model)
    assert outcome["run"].model_uri.startswith("models:/fares/")
    pd.testing.assert_frame_equal(outcome["champion"].predict(TRIPS), model.predict(TRIPS))


@runs("mlflow", 2)
def test_the_pyfunc(example, mlflow_server, model):
    example.source = example.source.replace("http://127.0.0.1:5000", mlflow_server)
    if not mlflow.MlflowClient(mlflow_server).search_registered_models("name = 'fares'"):
        log_model.fn(model, tracking=mlflow_server, name="fares", alias="champion")
    try:
        scores = example.run(rows=TRIPS).values[-1]
    finally:
        mlflow.set_tracking_uri(None)
    pd.testing.assert_frame_equal(scores, model.predict(TRIPS, output="contributions"))
