"""Whole flows, with the scheduler's own records as proof of where each step ran."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xgboost
from distributed import get_client
from prefect import flow, task
from xgboost import dask as stock

from flows.headline import headline
from prefect_hetero import evaluate, make_dmatrix, predict, read_data, split_data, train_xgboost
from prefect_hetero.clusters.gpus import current_gpu
from prefect_hetero.flows import train_flow
from prefect_hetero.models.model import internals_of
from tasks.generated import generate
from tests.models.cases import TRAIN, VALID, spread
from tests.storage.servers import Quiet, web_server
from tests.witness import pools_of, steps_run


def workers_of(steps, word):
    return {worker for name, worker in steps if word in name}


@pytest.mark.quick
def test_the_headline_flow_reads_on_cpu_workers_and_trains_on_gpu_workers(cluster, tmp_path):
    generate(tmp_path / "train", files=200, rows=50, features=5)
    generate(tmp_path / "valid", files=2, rows=500, features=5, seed=1)
    with steps_run(cluster) as steps:
        paths = str(tmp_path / "train"), str(tmp_path / "valid")
        model = headline(*paths, rounds=15, max_depth=4, cluster=cluster.block())

    assert internals_of(model).metadata.rows == pd.read_parquet(tmp_path / "train")["ok"].sum()
    assert model.history["valid"]["auc"][-1] > 0.9
    on_gpu_pool = ("make_dmatrix", "scatter-", "statistics_of", "train_xgboost")
    assert pools_of(steps, *on_gpu_pool) == {"gpu"}
    others = [step for step in steps if not any(word in step[0] for word in on_gpu_pool)]
    assert pools_of(others, "") == {"cpu"}
    for word in ("read", "prepare", "pack", "slice"):
        assert pools_of(others, word) == {"cpu"}, word
    assert workers_of(steps, "train_xgboost_rank") == {"gpu-0", "gpu-1"}


@task(tags=["cpu"])
def drop_some(frame):
    """The last partitions are left with no rows."""
    return frame[frame["city"] != "Faro"][["a", "b", "value"]].map_partitions(cleaned)


def cleaned(partition):
    return partition.fillna(0)


@task(tags=["gpu"])
def fit_by_hand(frame, kind):
    on_gpu = current_gpu() is not None
    if on_gpu:
        import dask_cudf  # noqa: F401

        frame = frame.to_backend("cudf")
    client = get_client()
    rows = getattr(stock, kind)(client, frame[["a", "b"]], frame["value"])
    params = {"device": "cuda" if on_gpu else "cpu"}
    return stock.train(client, params, rows, 5, evals=[(rows, "train")], verbose_eval=False)


def check_training_by_hand(cluster, folder):
    for index, rows in enumerate(np.array_split(np.arange(len(TRAIN)), 6)):
        TRAIN.iloc[rows].reset_index(drop=True).to_parquet(folder / f"{index}.parquet")
    TRAIN[TRAIN["city"] == "Faro"].reset_index(drop=True).to_parquet(folder / "6.parquet")

    @flow(task_runner=cluster.runner())
    def by_hand():
        frame = drop_some.submit(read_data.submit(str(folder), files_per_partition=1))
        kinds = ("DaskDMatrix", "DaskQuantileDMatrix")
        return [fit_by_hand.submit(frame, kind).result() for kind in kinds]

    with steps_run(cluster) as steps:
        results = by_hand()
    assert pools_of(steps, "read", "cleaned") == {"cpu"}
    assert pools_of(steps, "fit_by_hand") == {"gpu"}
    # XGBoost gives its training step this name.
    assert {worker[:3] for name, worker in steps if name.startswith("fn-")} == {"gpu"}
    left = TRAIN[TRAIN["city"] != "Faro"].fillna({"a": 0})
    for result in results:
        errors = result["booster"].predict(xgboost.DMatrix(left[["a", "b"]])) - left["value"]
        assert result["history"]["train"]["rmse"][-1] == pytest.approx(errors.pow(2).mean() ** 0.5)


def test_a_users_own_gpu_task_trains_on_gpu_workers_alone(cluster, tmp_path):
    check_training_by_hand(cluster, tmp_path)


def test_split_train_predict_and_evaluate_each_in_its_pool(cluster, tmp_path):
    TRAIN.reset_index().to_parquet(tmp_path / "rows.parquet", row_group_size=500)
    other = xgboost.train({}, xgboost.DMatrix(VALID[["b", "a"]], VALID["value"]), 3)
    other.save_model(tmp_path / "other.json")

    @flow(task_runner=cluster.runner())
    def whole_job():
        frame = read_data.submit(str(tmp_path / "rows.parquet"))
        train, test = split_data.submit(frame, test=0.25, seed=3).result()
        rows = make_dmatrix.submit(train, label="answer", features=["a", "b", "city"])
        model = train_xgboost.submit(rows, rounds=5)
        scores = evaluate.submit(model, test).result()
        with steps_run(cluster) as on_cpu:
            classes = predict.submit(model, test, keep=["answer"]).result().compute()
        with steps_run(cluster) as on_gpu:
            tagged = predict.with_options(tags=["gpu"])
            values = tagged.submit(f"file://{tmp_path}/other.json", frame).result().compute()
        return scores, classes, values, on_cpu, on_gpu

    scores, classes, values, on_cpu, on_gpu = whole_job()
    assert len(classes) == 750
    assert scores["accuracy"] == pytest.approx((classes["answer"] == classes["prediction"]).mean())
    assert scores["auc"] > 0.85
    assert values["prediction"].tolist() == other.inplace_predict(TRAIN[["b", "a"]]).tolist()
    assert pools_of(on_cpu, "predict") == {"cpu"}
    assert pools_of(on_gpu, "predict") == {"gpu"}
    assert pools_of(on_gpu, "read") == {"cpu"}


def test_each_worker_loads_a_model_from_a_url_once(cluster, tmp_path):
    booster = xgboost.train({}, xgboost.DMatrix(VALID[["a"]], VALID["value"]), 2)
    booster.save_model(tmp_path / "model.ubj")

    def count_loads(dask_worker):
        from prefect_hetero.models import boosters

        dask_worker.loads, dask_worker.plain_load = [], boosters.load_booster
        boosters.load_booster = lambda raw: (
            dask_worker.loads.append(1) or dask_worker.plain_load(raw)
        )

    def stop_counting(dask_worker):
        from prefect_hetero.models import boosters

        boosters.load_booster = dask_worker.plain_load
        return len(dask_worker.loads)

    @flow(task_runner=cluster.runner())
    def score(url):
        scored = predict.with_options(tags=["gpu"]).submit(url, spread(TRAIN, 12)).result()
        cluster.client.run(count_loads)
        try:
            values = scored.compute()
        finally:
            loads = cluster.client.run(stop_counting)
        return values, loads

    with web_server(partial(Quiet, directory=tmp_path)) as site, steps_run(cluster) as steps:
        values, loads = score(f"{site}/model.ubj")
    assert values["prediction"].tolist() == booster.inplace_predict(TRAIN[["a"]]).tolist()
    assert pools_of(steps, "load_model") == {"cpu"}
    assert sum("predict" in name for name, _ in steps) > 12
    assert max(loads.values()) == 1


def test_the_ready_flow_takes_text_labels_and_text_features(cluster, tmp_path):
    for name, rows in (("train", TRAIN), ("valid", VALID)):
        rows[["a", "city", "band"]].to_csv(tmp_path / f"{name}.csv", index=False)
    paths = {"data": "train.csv", "valid": "valid.csv", "out": "model"}
    paths = {name: str(tmp_path / path) for name, path in paths.items()}
    report = train_flow(**paths, label="band", rounds=8, cluster=cluster.block())
    assert report["metrics"]["valid"]["mlogloss"] < 0.8
    manifest = json.loads((tmp_path / "model" / "manifest.json").read_text())
    assert (manifest["classes"], list(manifest["categories"])) == (["high", "low", "mid"], ["city"])
