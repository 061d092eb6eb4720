"""What a search shows in Prefect and in MLflow, from a flow of one's own and from the command."""

import json

import dask.dataframe as dd
import pandas as pd
import pytest
from prefect import flow
from prefect.blocks.system import Secret

from prefect_hetero import (
    HeteroError,
    MLflowTracking,
    Model,
    make_dmatrix,
    tune_xgboost,
    write_report,
)
from prefect_hetero.cli import main
from prefect_hetero.flows import tune_flow
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.report.tracking import search as tracked_search
from prefect_hetero.training.tuning.result import FinishedTrial
from tests.failures.helpers import table
from tests.project.helpers import artifacts_of
from tests.support import wait_until
from tests.tracking.servers import Gateway
from tests.witness import this_run


def nested_runs(client, parent_id):
    experiment = client.get_run(parent_id).info.experiment_id
    runs = client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{parent_id}'")
    return sorted(runs, key=lambda run: int(run.data.tags["trial.number"]))


def test_any_flow_shows_its_search_and_keeps_it_while_mlflow_is_down(
    cluster, mlflow_server, tmp_path
):
    def space(trial):
        if trial.number == 2:
            raise ValueError("<b>no</b>")
        return {"max_depth": trial.suggest_int("max_depth", 1, 6)}

    @flow(task_runner=cluster.runner())
    def search(tracking):
        frames = (dd.from_pandas(table(seed, 500), npartitions=2) for seed in (0, 1))
        train, valid = (make_dmatrix.submit(frame, label="y") for frame in frames)
        result = tune_xgboost.submit(
            train, evals={"valid": valid}, space=space, trials=6, rounds=4, tracking=tracking
        ).result()
        return result, write_report(tmp_path, result), this_run()

    with Gateway(mlflow_server) as gateway:
        gateway.is_down = lambda path: True
        result, report, run = search(gateway.url)

    assert result.mlflow_run_id is None
    assert any("6 trials" in text and "MLflow" in text for text in report["placement"]["warnings"])
    shown = artifacts_of(run)
    assert shown["training-progress"].data == 100
    assert f"best valid logloss {result.value:.5g}" in shown["training-progress"].description
    rows = json.loads(shown["tuning-trials"].data)
    assert (len(rows), rows[0]["number"], rows[-1]["state"]) == (6, result.number, "FAIL")
    assert rows[-1]["error"].endswith("<b>no</b> ``")
    for picture in ("Search history", "Parameter importance"):
        assert f"![{picture}](data:" in shown["tuning-summary"].data
        assert picture in (tmp_path / "report.html").read_text()
    assert "<b>no" not in (tmp_path / "report.html").read_text()
    assert f"| max_depth | {result.params['max_depth']} |" in shown["model-card"].data
    assert list(pd.read_csv(tmp_path / "trials.csv")["state"]) == list(result.trials["state"])


def test_a_batch_that_failed_halfway_is_sent_again_and_makes_no_run_twice(
    mlflow_server, mlflow_client, monkeypatch
):
    monkeypatch.setattr(tracked_search, "_BATCH_SECONDS", 0.1)
    history = {"valid": {"ndcg@5": [0.5, 0.7]}}
    trials = [
        FinishedTrial(0, {"eta": 0.1}, 0.7, "COMPLETE", 2.0, history=history),
        FinishedTrial(1, {"eta": 0.2}, 0.7, "PRUNED", 1.0, history=history),
        FinishedTrial(2, {}, float("nan"), "FAIL", 0.0, error="out of memory"),
    ]
    with Gateway(mlflow_server, "Bearer hunter2") as gateway:
        context = PlacementContext(None, "")
        with pytest.raises(HeteroError, match="refused"):
            tracked_search.SearchTracker(
                MLflowTracking(tracking_uri=gateway.url), context
            ).__enter__()
        block = MLflowTracking(tracking_uri=gateway.url, token="hunter2")
        with tracked_search.SearchTracker(block, context) as tracker:
            # The first trial's run is made and filled, but cannot be ended.
            gateway.is_down = lambda path: path.endswith("runs/update")
            tracker.started(3, "valid ndcg@5", "maximize")
            for trial in trials:
                tracker.trial_finished(trial)
            wait_until(lambda: tracker._failure, "the batch to fail")
            gateway.is_down = lambda path: False

    runs = nested_runs(mlflow_client, tracker.run_id)
    assert [run.info.status for run in runs] == ["FINISHED", "KILLED", "FAILED"]
    assert (runs[0].data.params, runs[0].data.metrics["value"]) == ({"eta": "0.1"}, 0.7)
    points = mlflow_client.get_metric_history(runs[0].info.run_id, "valid-ndcg_at_5")
    assert [(point.step, point.value) for point in points] == [(0, 0.5), (1, 0.7)]
    assert runs[2].data.tags["trial.error"] == "out of memory"
    assert mlflow_client.get_run(tracker.run_id).info.status == "FINISHED"


def test_the_command_tunes_and_logs_its_trials_and_best_model_in_one_run(
    cluster, mlflow_server, mlflow_client, tmp_path, capsys
):
    table(rows=1000).to_csv(data := tmp_path / "rows.csv", index=False)
    Secret(value=f"sqlite:///{tmp_path}/study.db").save("study", overwrite=True)
    arguments = ["tune", data, "--label=y", "--out", tmp_path / "out", "--trials=3", "--rounds=3"]
    arguments += ["--param=learning_rate=0.5", "--study=secret/study", "--model-name=tuned", "-v"]
    arguments += ["--tracking", mlflow_server, "--cluster", cluster.address]
    assert main(list(map(str, arguments))) == 0

    report = json.loads((tmp_path / "out/report.json").read_text())
    best, trials = report["search"]["best"], pd.read_csv(tmp_path / "out/trials.csv")
    assert f"The best is trial {best['number']}, with valid logloss" in capsys.readouterr().out
    assert ("max_depth" in trials, "eta" in trials, report["rows"]) == (True, False, 800)
    assert (tmp_path / "study.db").exists()
    parent = mlflow_client.get_run(report["mlflow"]["run_id"])
    assert parent.data.params["best.max_depth"] == parent.data.params["max_depth"]
    assert parent.data.metrics["search.best_value"] == parent.data.metrics["best-valid-logloss"]
    assert parent.data.tags["prefect.flow_run_id"] == report["run"]["id"]
    assert parent.data.tags["model_folder"] == report["model"]
    runs = nested_runs(mlflow_client, parent.info.run_id)
    assert [run.data.metrics["value"] for run in runs] == pytest.approx(list(trials["value"]))
    registered = Model.load("models:/tuned/1", MLflowTracking(tracking_uri=mlflow_server))
    assert registered.history == Model.load(tmp_path / "out").history
    assert parent.info.run_id in artifacts_of(report["run"]["id"])["model-card"].data


def test_a_bad_space_or_study_is_refused_before_the_cluster_is_looked_for(prefect_api, tmp_path):
    given = {"data": "rows.csv", "label": "y", "out": str(tmp_path / "out")}
    given["cluster"] = "hetero-existing-cluster/never-saved"
    with pytest.raises(HeteroError, match="Did you mean 'max_depth'"):
        tune_flow(space={"max_dept": [3, 4]}, **given)
    with pytest.raises(HeteroError, match="Secret Block in `study`"):
        tune_flow(study=Secret(value={"url": "x"}), **given)
    assert not list(tmp_path.iterdir())
