"""The examples of the page on evaluating a model."""

import numpy as np
import pytest
import xgboost
from distributed import get_worker
from sklearn import metrics as sk

from prefect_hetero import Model, evaluate
from prefect_hetero.models.metadata import ModelMetadata
from tests.examples.pages import in_a_flow, runs
from tests.examples.trips import FEATURES, TRIPS
from tests.models.cases import spread

EXPENSIVE = (TRIPS.fare > 15).to_numpy()
TEST = TRIPS.assign(price=np.where(EXPENSIVE, "high", "low"))


@pytest.fixture(scope="module")
def model():
    matrix = xgboost.DMatrix(TRIPS[FEATURES], EXPENSIVE)
    booster = xgboost.train({"objective": "binary:logistic"}, matrix, 3)
    return Model(booster, None, ModelMetadata(FEATURES, "price", classes=["low", "high"]))


@runs("evaluation", 1)
def test_evaluating(example, cluster, model):
    usual, chosen = in_a_flow(
        cluster.runner(), lambda: example.run(model=model, test=spread(TEST)).values
    )
    scores = model.booster.inplace_predict(TRIPS[FEATURES])
    assert list(usual) == ["auc", "logloss", "accuracy"]
    assert usual["accuracy"] == pytest.approx(sk.accuracy_score(EXPENSIVE, scores > 0.5))
    assert chosen["aucpr"] == pytest.approx(sk.average_precision_score(EXPENSIVE, scores))


@runs("evaluation", 2)
def test_functions_run_on_a_cpu_worker(example, cluster, model):
    def gpus_here(y_true, y_pred):
        return get_worker().state.total_resources.get("GPU", 0)

    def body():
        on_gpus = evaluate.with_options(tags=["gpu"])
        where = on_gpus.submit(model, spread(TEST), metrics=gpus_here).result()
        return where, *example.run(model=model, test=spread(TEST), evaluate=evaluate).values

    where, found = in_a_flow(cluster.runner(), body)
    scores = model.booster.inplace_predict(TRIPS[FEATURES])
    assert where == {"gpus_here": 0}
    assert found == pytest.approx(
        {
            "auc": sk.roc_auc_score(EXPENSIVE, scores),
            "brier_score_loss": sk.brier_score_loss(EXPENSIVE, scores),
            "matthews_corrcoef": sk.matthews_corrcoef(EXPENSIVE, scores > 0.5),
            "precision_at_100": EXPENSIVE[scores.argsort()[-100:]].mean(),
        }
    )
