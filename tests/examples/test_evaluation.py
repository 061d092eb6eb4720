"""The examples of evaluating a model, and of drawing its predictions."""

import numpy as np
import pytest
import xgboost
from distributed import get_worker
from sklearn import metrics as sk

from prefect_hetero import Model, evaluate, publish_model_card
from prefect_hetero.models.metadata import ModelMetadata
from tests.examples.pages import in_a_flow, runs
from tests.examples.trips import FEATURES, TRIPS
from tests.models.cases import spread
from tests.project.helpers import artifacts_of
from tests.witness import this_run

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


@runs("reports", 3)
def test_a_model_card_from_other_rows(example, cluster, model):
    def body():
        example.run(model=model, test=spread(TEST), publish_model_card=publish_model_card)
        return this_run()

    card = artifacts_of(in_a_flow(cluster.runner(), body))["model-card"]
    assert "![Precision-recall curve]" in card.data
    assert "![Calibration]" in card.data
    assert card.description.endswith("The positive class is 'high'.")
