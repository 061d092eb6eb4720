"""The same jobs on a real card."""

import numpy as np
import pytest
from prefect import flow, task

from prefect_hetero import evaluate, make_dmatrix, predict, split_data, to_gpu, train_xgboost
from prefect_hetero.models import nvforest
from tests.clusters import ProcessCluster
from tests.models.cases import CASES, TRAIN, VALID, spread
from tests.models.test_flows import check_training_by_hand

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def with_card(prefect_api, tmp_path_factory):
    with ProcessCluster(tmp_path_factory.mktemp("cards"), cpu=1, gpu=1, on_gpus=True) as running:
        yield running


@task(tags=["gpu"])
def collect(frame):
    rows = frame.compute()
    return rows.to_pandas() if hasattr(rows, "to_pandas") else rows


@pytest.mark.parametrize("backend", ["pandas", "cudf"])
@pytest.mark.parametrize("name", ["regression", "base-margin", "multiclass-text", "ranking"])
def test_training_and_prediction_on_a_card(with_card, name, backend):
    case = CASES[name]

    @flow(task_runner=with_card.runner(require_gpu=True))
    def on_card():
        frames = [spread(TRAIN), spread(VALID)]
        train, valid = map(to_gpu.submit, frames) if backend == "cudf" else frames
        rows, held_out = (make_dmatrix.submit(f, **case.matrix_options()) for f in (train, valid))
        model = train_xgboost.submit(rows, evals={"valid": held_out}, **case.train_options())
        scored = predict.with_options(tags=["gpu"]).submit(model, valid, output="margin")
        return model.result(), collect.submit(scored).result()

    model, scored = on_card()
    assert model._recipe.device == "cuda"
    assert model.history["valid"][case.metric][-1] == pytest.approx(case.plain_score(), rel=0.1)
    own = model.booster.predict(case.plain_matrix(VALID), output_margin=True)
    np.testing.assert_allclose(scored.to_numpy().reshape(own.shape), own, atol=1e-4)


def test_a_cudf_frame_is_split_and_measured_as_a_pandas_one_is(with_card):
    @task(tags=["gpu"])
    def measure(frame):
        train, test = split_data.fn(frame)
        model = train_xgboost.fn(make_dmatrix.fn(train, label="answer", features=["a", "city"]))
        return model, evaluate.fn(model, test)

    @flow(task_runner=with_card.runner(require_gpu=True))
    def on_card():
        return measure.submit(to_gpu.submit(spread(TRAIN))).result()

    model, scores = on_card()
    assert scores == pytest.approx(evaluate.fn(model, split_data.fn(TRAIN)[1]), rel=1e-3)


def test_a_users_own_task_trains_on_dask_cudf(with_card, tmp_path):
    check_training_by_hand(with_card, tmp_path)


def test_nvforest_takes_the_model_and_agrees_with_xgboost():
    import cupy
    import xgboost

    pytest.importorskip("nvforest")
    rows = cupy.asarray(TRAIN[["a", "b"]].to_numpy("float32"))
    params = {"objective": "binary:logistic", "device": "cuda"}
    booster = xgboost.train(params, xgboost.DMatrix(rows, TRAIN["yes"].to_numpy()), 5)
    fast = nvforest.load(lambda: booster, rows, booster.inplace_predict)
    cupy.testing.assert_allclose(fast(rows)[:, 0], booster.inplace_predict(rows), atol=1e-5)
