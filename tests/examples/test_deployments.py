"""Runs each shipped deployment in a new project, with its parameters, on the `laptop` cluster.

`tests/project/test_deployments.py` covers how a Prefect worker starts these flows.
"""

import json
from contextlib import chdir
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import yaml

from prefect_hetero import LocalMixedCluster, MLflowTracking, Model
from tests.project.helpers import imported, init
from tests.support import REPOSITORY

SHIPPED = yaml.safe_load((REPOSITORY / "deployments/prefect.yaml").read_text())
DEPLOYMENTS = {each["name"]: each for each in SHIPPED["deployments"]}


@pytest.fixture(scope="module")
def run(prefect_api, tmp_path_factory):
    """Run a deployment at most once. Some deployments read the output of others."""

    def save_laptop(name, block):
        if name == "laptop":
            block.save(name, overwrite=True)
        return block

    @cache
    def run(name):
        path, _, function = DEPLOYMENTS[name]["entrypoint"].partition(".py:")
        flow = getattr(import_module(path.replace("/", ".")), function)
        return flow(**DEPLOYMENTS[name]["parameters"])

    project = tmp_path_factory.mktemp("project")
    assert init(project).returncode == 0
    with chdir(project), imported(project, "deployments.samples") as samples:
        samples.write_samples()
        import_module("blocks.presets").save_presets(save_laptop)
        yield run
    LocalMixedCluster.delete("laptop")


def test_every_deployment_has_a_test():
    assert [name for name in DEPLOYMENTS if f"test_{name.replace('-', '_')}" not in globals()] == []


def test_on_demand(run):
    report = run("on-demand")
    model = Model.load("output/model")
    assert report["rows"] == pd.read_parquet("sample/train")["ok"].sum()
    assert model.booster.num_boosted_rounds() == 50
    assert model.history["valid"]["auc"][-1] > 0.9


def test_search(run):
    best = run("search")["search"]["best"]
    trials = pd.read_csv("output/tuned/trials.csv")
    assert (len(trials), trials["value"][best["number"]]) == (12, pytest.approx(best["value"]))
    assert max(Model.load("output/tuned").history["valid"]["auc"]) == best["value"] > 0.9


def test_batch(run):
    run("on-demand")
    run("batch")
    scored = pd.read_parquet("output/predictions")
    assert list(scored["label"]) == list(pd.read_parquet("sample/valid").query("ok")["label"])
    assert ((scored["prediction"] > 0.5) == scored["label"]).mean() > 0.8


def test_nightly(run):
    before = datetime.now(UTC)
    run("nightly")
    days = {str(time.date() - timedelta(days=1)) for time in (before, datetime.now(UTC))}
    assert json.loads(Path("output/nightly/latest").read_text())["day"] in days
    assert Model.load("output/nightly/latest").history["valid"]["auc"][-1] > 0.9


def test_years(run):
    result = run("years")
    assert result["rmse"] < result["rmse_of_mean"] / 2
    assert "Test RMSE" in Model.load("output/taxi").notes


def test_shards(run):
    run("shards")
    assert Model.load("output/higgs").history["valid"]["auc"][-1] > 0.75


def test_partitioned(run):
    run("shards")
    run("partitioned")
    model, new = Model.load("output/higgs"), pd.read_parquet("sample/higgs/new")
    scored = pd.read_parquet("output/higgs-scores").sort_values("event")
    assert list(scored["run"].astype(int)) == list(new["run"])
    expected = model.booster.inplace_predict(new[model.features])
    assert list(scored["prediction"]) == pytest.approx(list(expected), abs=1e-6)


def test_release(run, mlflow_server):
    MLflowTracking(tracking_uri=mlflow_server).save("team", overwrite=True)
    assert run("release")["aucpr"] >= 0.5
    champion = Model.load("models:/flight-delays@champion", "hetero-mlflow/team")
    assert champion.history == Model.load("output/flights").history


def test_scaling(run):
    run("scaling")
    samples = pd.read_csv("output/sweep/samples.csv")
    assert samples[["gpu_workers", "trees", "repeat"]].to_numpy().tolist() == [
        [1, 30, repeat] for repeat in (1, 2, 3)
    ]
    assert "<svg" in Path("output/sweep/sweep.html").read_text()
