"""The code snippets that run inside a flow, and the examples that use an existing cluster."""

import json
import logging
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xgboost
from prefect import task
from prefect_aws import AwsCredentials

from prefect_hetero import (
    ExistingCluster,
    Model,
    make_dmatrix,
    predict,
    read_data,
    train_kmeans,
    train_xgboost,
)
from prefect_hetero.flows import predict_flow, train_flow
from tasks.made_up import write_made_up
from tests.clusters import ProcessCluster
from tests.examples.pages import in_a_flow, runs
from tests.examples.trips import (
    PAID,
    ROWS,
    TRIPS,
    assert_scored_by,
    fare_booster,
    mean_error,
    write_trips,
)
from tests.project.helpers import artifacts_of, imported, logs_by_task
from tests.storage.servers import Quiet, web_server
from tests.support import wait_until
from tests.witness import pools_of, steps_run, this_run


@pytest.fixture(scope="module")
def prod(prefect_api, s3, tmp_path_factory):
    """The cluster that is saved as hetero-existing-cluster/prod."""
    with ProcessCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.block().save("prod", overwrite=True)
        yield cluster
        ExistingCluster.delete("prod")


@pytest.fixture
def credentials(s3):
    return AwsCredentials(
        aws_access_key_id=s3.owner["key"], aws_secret_access_key=s3.owner["secret"]
    )


@runs("placement", 1)
def test_tags_place_the_work(example, prod, tmp_path):
    write_trips(tmp_path / "trips")
    with steps_run(prod) as steps:
        assert example.run()["fares"]() == pytest.approx(PAID.fare.mean())
    assert pools_of(steps, "read_data", "clean") == {"cpu"}
    assert pools_of(steps, "mean_fare", "sum", "count") == {"gpu"}


@runs("deploying", 1)
def test_the_feature_step_trains_and_scores_rows_with_no_label(example, prod, tmp_path):
    hours = TRIPS.trip_id % 24
    trips = TRIPS.assign(pickup=pd.Timestamp("2026-03-01") + pd.to_timedelta(hours, "h"))
    write_trips(tmp_path / "trips", trips)
    write_trips(tmp_path / "new", trips.drop(columns="fare"))
    example.write("tasks/fares.py").with_name("__init__.py").touch()
    shared = {"prepare": "tasks.fares:prepare", "cluster": "hetero-existing-cluster/prod"}
    with imported(tmp_path, "tasks.fares"):
        report = train_flow("trips", "fare", "model", rounds=20, **shared)
        predict_flow("model", "new", "scores", keep=["trip_id", "hour"], **shared)
    assert (report["rows"], Model.load("model").features[-1]) == (len(PAID), "hour")
    scored = pd.read_parquet("scores").set_index("trip_id").sort_index()
    assert list(scored.hour) == list(hours)
    assert abs(scored.prediction - PAID.fare).mean() < 0.5


@runs("estimators", 2)
def test_kmeans(example, prod, tmp_path):
    def body():
        trips = read_data.submit(write_trips(tmp_path / "trips"))
        done = example.run(trips=trips, train_kmeans=train_kmeans, predict=predict)
        return done["model"].result().estimator, done["zones"].result().compute()

    centres, zones = in_a_flow(prod.runner(), body)
    places = TRIPS[["latitude", "longitude"]].to_numpy()
    nearest = np.linalg.norm(places[:, None] - centres, axis=2).argmin(axis=1)
    assert len(centres) == 20
    assert (zones.sort_values("trip_id")["prediction"] == nearest).mean() > 0.99


@runs("prediction", 2)
def test_predicting_on_the_gpu_pool(example, prod, tmp_path):
    def body():
        trips = read_data.submit(write_trips(tmp_path / "trips"))
        (scored,) = example.run(model=booster, trips=trips, predict=predict).values
        return scored.result().compute()

    booster = fare_booster()
    with steps_run(prod) as steps:
        scored = in_a_flow(prod.runner(), body)
    assert_scored_by(booster, scored.assign(trip_id=list(pd.read_parquet("trips").trip_id)))
    assert pools_of(steps, "predict", "score") == {"gpu"}


@runs("reports", 1)
def test_a_partitions_log_line_reaches_its_task(example, prod, tmp_path):
    clean = example.run(logging=logging)["clean"]
    write_trips(tmp_path / "trips", TRIPS.assign(fare=PAID.fare))

    @task
    def tidy(trips):
        return len(trips.repartition(npartitions=1).map_partitions(clean, meta=trips).compute())

    def body():
        return tidy.submit(read_data.submit("trips")).result(), this_run()

    rows, run = in_a_flow(prod.runner(), body)
    assert rows == len(PAID)
    wait_until(lambda: f"[cpu-0] {ROWS} rows" in logs_by_task(run).get("tidy", ()), "the line")


@runs("reports", 2)
def test_reports_in_a_flow_of_your_own(example, prod, s3, credentials, tmp_path, capsys):
    def body():
        trips = read_data.submit(write_trips(tmp_path / "trips"))
        matrix = make_dmatrix.submit(trips, label="fare")
        example.run(matrix=matrix, train_xgboost=train_xgboost, credentials=credentials)
        return this_run()

    run = in_a_flow(prod.runner(), body)
    stored = partial(s3.client("s3", s3.owner).get_object, Bucket="models")
    report = json.load(stored(Key="fares/report.json")["Body"])
    assert (report["label"], report["rows"], report["run"]["id"]) == ("fare", ROWS, run)
    assert b"make_dmatrix" in stored(Key="fares/report.html")["Body"].read()
    assert max(report["importance"], key=report["importance"].get) == "distance"
    assert "![Feature importance]" in artifacts_of(run)["model-card"].data
    table = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["train_xgboost", "gpu"] in table


@runs("storage", 2)
def test_s3_and_http(example, prod, credentials, tmp_path, monkeypatch):
    class RequiresToken(Quiet):
        def send_head(self):
            if self.headers["Authorization"] == "Bearer let-me-in":
                return super().send_head()
            self.send_error(401)

    def body():
        given = {"read_data": read_data, "url": f"{site}/trips.csv", "token": "let-me-in"}
        return [len(frame.result().compute()) for frame in example.run(**given).values]

    # While moto checks signatures, it answers any unsigned request with a 500. ACLs still apply.
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", float("inf"))
    credentials.save("lake", overwrite=True)
    TRIPS[:7].to_csv("trips.csv", index=False)
    with web_server(partial(RequiresToken, directory=tmp_path)) as site:
        assert in_a_flow(prod.runner(), body) == [ROWS, 100, 7]


@runs("storage", 3)
def test_node_local_shards(example, prod):
    def body():
        return example.run(read_data=read_data)["trips"].result().compute()

    write_trips(example.move("/scratch") / "trips")
    assert sorted(in_a_flow(prod.runner(), body).trip_id) == list(TRIPS.trip_id)


@runs("training", 2)
def test_a_custom_objective_metric_and_callback(example, prod, tmp_path):
    # This objective converges only if the errors are about 1, so scale the label down.
    rows = PAID.assign(fare=PAID.fare / 20)

    def body():
        trips = read_data.submit(write_trips(tmp_path / "trips", rows))
        matrix = make_dmatrix.submit(trips, label="fare")
        done = example.run(np=np, xgboost=xgboost, train_xgboost=train_xgboost, matrix=matrix)
        return done.values[-1].result()

    model = in_a_flow(prod.runner(), body)
    assert model.history["train"]["miss"][-1] == pytest.approx(mean_error(model, rows), abs=1e-4)
    assert mean_error(model, rows) < 0.025


def error_of_own_task(example, cluster, **options):
    fit, trips = example.run()["fit"], write_trips(example.folder / "trips", PAID)
    with steps_run(cluster) as steps:
        booster = in_a_flow(
            cluster.runner(), lambda: fit.submit(read_data.submit(trips), **options).result()
        )
    assert pools_of(steps, "fit", "train") == {"gpu"}
    assert booster.num_boosted_rounds() == 100
    return abs(booster.inplace_predict(PAID.drop(columns="fare")) - PAID.fare).mean()


@runs("training", 3)
def test_your_own_training_task(example, prod):
    assert error_of_own_task(example, prod, on_gpu=False) < 0.5


@pytest.mark.gpu
@runs("training", 3)
def test_your_own_training_task_on_a_gpu(example, start_cluster):
    assert error_of_own_task(example, start_cluster(on_gpus=True)) < 0.5


@runs("worked-flows", 2)
def test_higgs(example, prod):
    write_made_up(example.move("/scratch"), rows=500)
    (auc,) = example.run().values
    assert len(auc) == 100
    assert auc[-1] > 0.75
    assert Model.load("higgs").history["valid"]["auc"] == auc
