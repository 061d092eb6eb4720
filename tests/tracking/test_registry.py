"""Logins, outages and models' URIs, in this process and on a cluster."""

import base64
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import mlflow
import pandas as pd
import pytest
from prefect import flow, get_client
from prefect.client.schemas.filters import ArtifactFilter

from prefect_hetero import HeteroError, MLflowTracking, Model, log_model, predict
from prefect_hetero.storage.mlflow.server import UnavailableError
from tests.tracking.servers import Gateway, free_port
from tests.witness import complete_log, this_run

TOKEN = "Bearer hunter2"
BASIC = f"Basic {base64.b64encode(b'ada:swordfish').decode()}"


def at_once(*loads):
    """Load each URI with its Block, all at the same time, and return the models or the errors."""
    with ThreadPoolExecutor(len(loads)) as pool:
        futures = [pool.submit(Model.load, *each) for each in loads]
    return [future.exception() or future.result() for future in futures]


def test_blocks_with_different_logins_work_at_once(logged, mlflow_server, model, rows):
    environment = dict(os.environ)
    with Gateway(mlflow_server, TOKEN) as first, Gateway(mlflow_server, BASIC) as second:
        basic = MLflowTracking(tracking_uri=second.url, username="ada", password="swordfish")
        *loaded, refused = at_once(
            (logged.model_uri, MLflowTracking(tracking_uri=first.url, token="hunter2")),
            (f"runs:/{logged.run_id}/model", basic),
            (logged.model_uri, MLflowTracking(tracking_uri=second.url, token="hunter2")),
        )
    for each in loaded:
        pd.testing.assert_frame_equal(each.predict(rows), model.predict(rows))
    assert "refused the credentials (HTTP 401)" in str(refused)
    assert "hunter2" not in str(refused)
    assert dict(os.environ) == environment


def test_what_is_not_in_the_registry_is_named(logged, mlflow_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    errors = at_once(["models:/lat@champion"], ["models:/late@best"], ["models:/late/99"])
    assert all(isinstance(error, HeteroError) for error in errors)
    assert "No model is registered as 'lat'" in str(errors[0])
    assert "no alias 'best'. It has 'champion'" in str(errors[1])
    assert "no version 99" in str(errors[2])


def test_a_server_that_is_down_or_silent_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        blocks = [
            MLflowTracking(tracking_uri=f"http://127.0.0.1:{port}", timeout_seconds=1)
            for port in (free_port(), silent.getsockname()[1])
        ]
        errors = at_once(*(("models:/late/1", block) for block in blocks))
    assert [type(error) for error in errors] == [UnavailableError] * 2
    assert "the connection failed" in str(errors[0])
    assert "does not answer" in str(errors[1])


def test_a_model_of_the_plain_xgboost_flavor_loads(
    mlflow_client, mlflow_server, model, rows, tmp_path
):
    mlflow.xgboost.save_model(model.booster, str(tmp_path / "model"), pip_requirements=["xgboost"])
    run = mlflow_client.create_run("0").info
    mlflow_client.log_artifacts(run.run_id, str(tmp_path))
    mlflow_client.create_registered_model("plain")
    mlflow_client.create_model_version("plain", f"runs:/{run.run_id}/model", run.run_id)
    loaded = Model.load("models:/plain/latest", MLflowTracking(tracking_uri=mlflow_server))
    pd.testing.assert_frame_equal(loaded.predict(rows), model.predict(rows))


def test_tasks_log_and_load_with_a_saved_block(cluster, mlflow_server, mlflow_client, model, rows):
    @flow(task_runner=cluster.runner())
    def ship(tracking):
        run = log_model.submit(model, tracking=tracking, name="shipped", alias="champion").result()
        frame, uri = dd.from_pandas(rows, npartitions=2), "models:/shipped@champion"
        scores = predict.with_options(tags=["gpu"]).submit(uri, frame, storage=tracking)
        with pytest.raises(HeteroError, match="MLFLOW_TRACKING_URI is not set"):
            predict.submit(uri, frame).result()
        return run, scores.result().compute(), this_run()

    with Gateway(mlflow_server, TOKEN) as gateway:
        MLflowTracking(tracking_uri=gateway.url, token="hunter2").save("team", overwrite=True)
        logged, scores, run = ship("hetero-mlflow/team")
    pd.testing.assert_frame_equal(scores, model.predict(rows), atol=1e-6)
    tracked = mlflow_client.get_run(logged.run_id)
    assert tracked.data.tags["prefect.flow_run_url"].endswith(f"/runs/flow-run/{run}")
    log = complete_log(run, "log_model", "predict")
    assert logged.url in log
    assert "models:/shipped@champion, which is version 1," in log
    assert "hunter2" not in log + str(tracked.to_dictionary())
    with get_client(sync_client=True) as client:
        wanted = ArtifactFilter(key={"any_": ["mlflow-run"]}, flow_run_id={"any_": [run]})
        [link] = client.read_artifacts(artifact_filter=wanted)
    assert logged.url in link.data
