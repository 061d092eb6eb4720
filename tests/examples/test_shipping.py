"""The flight delays flow, against a real MLflow server, and its model scored in five ways."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost
from prefect import flow
from sklearn.metrics import average_precision_score

from flows.flights import COLUMNS, GateError, flight_delays
from prefect_hetero import MLflowTracking, Model, predict, read_data
from tasks import made_up
from tests.examples.pages import runs
from tests.tracking.servers import serving
from tests.worked.test_flows import deployed

pytestmark = pytest.mark.timeout(400)

URI, LATE = "models:/flight-delays@champion", "probability_late"
# A few rows of a later month, which lack some of the categories.
NEW = made_up.flights(4, 200).query("carrier != 'DX' and origin != 'AXX'")[COLUMNS["features"]]
RECORDS = json.loads(NEW.to_json(orient="records"))

ROW_BY_ROW = """
import json, sys
from prefect_hetero import Model

model = Model.load(sys.argv[1])
scores = [model.predict(row, output="probability") for row in json.load(sys.stdin)]
assert not {"prefect", "dask", "distributed"} & sys.modules.keys()
print(json.dumps([each[sys.argv[2]].item() for each in scores]))
"""


@pytest.fixture(scope="module")
def project(cluster, mlflow_server, tmp_path_factory):
    """A folder with the sample table, on a Prefect server that has the deployment's Block."""
    folder = tmp_path_factory.mktemp("flights")
    made_up.write_flights(folder / "sample/flights")
    MLflowTracking(tracking_uri=mlflow_server, experiment="hetero").save("team", overwrite=True)
    return folder


@pytest.fixture(scope="module")
def release(project, cluster):
    """Runs the flow with its deployment's parameters."""
    flow, parameters = deployed("release")
    paths = {name: str(project / parameters[name]) for name in ("table", "out")}
    return lambda **more: flow(**parameters | paths | {"cluster": cluster.block()} | more)


@pytest.fixture(scope="module")
def released(release):
    return release()


@pytest.fixture(scope="module")
def client(mlflow_server):
    from mlflow import MlflowClient

    return MlflowClient(mlflow_server, mlflow_server)


def test_five_ways_of_scoring_agree(released, project, cluster, mlflow_server, monkeypatch):
    import mlflow.artifacts
    import mlflow.pyfunc

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    NEW.to_parquet(rows := project / "new.parquet", index=False)

    @flow(task_runner=cluster.runner())
    def score():
        options = {"output": "probability", "storage": "hetero-mlflow/team"}
        return predict.submit(URI, read_data.submit(rows), **options).result().compute()

    logged = Path(mlflow.artifacts.download_artifacts(URI, dst_path=str(project / "logged")))
    (file,) = logged.rglob("model.ubj")
    booster = xgboost.Booster(model_file=file)
    texts = dict.fromkeys(["carrier", "origin", "destination"], "category")
    params = {"output": "probability"}
    with serving(URI, mlflow_server) as post:
        served = post({"dataframe_records": RECORDS, "params": params}).raise_for_status().json()
    command = [sys.executable, "-c", ROW_BY_ROW, URI, LATE]
    ways = {
        "row by row": json.loads(
            subprocess.check_output(command, input=json.dumps(RECORDS), text=True)
        ),
        "plain XGBoost": booster.predict(
            xgboost.DMatrix(NEW.astype(texts), enable_categorical=True)
        ),
        "plain XGBoost, row by row": [
            booster.inplace_predict(NEW.iloc[[at]].astype(texts)).item() for at in range(len(NEW))
        ],
        "pyfunc": mlflow.pyfunc.load_model(URI).predict(NEW, params)[LATE],
        "served": [row[LATE] for row in served["predictions"]],
    }
    by_task = score()[LATE]
    for name, scores in ways.items():
        np.testing.assert_allclose(scores, by_task, rtol=0, atol=1e-6, err_msg=name)

    # The comparison covers early stopping, missing values, and scores that differ.
    trained = len(Model.load(file.parent).history["valid"]["logloss"])
    assert booster.num_boosted_rounds() == trained - 10
    assert NEW["wind"].isna().any()
    assert by_task.std() > 0.2


def test_the_run_records_the_table_and_the_score_on_the_latest_flights(released, project, client):
    run = client.get_run(released["run_id"]).data
    flights = pd.concat([made_up.flights(month, 3_000) for month in (1, 2, 3)])
    latest = flights.nlargest(1_350, "departure")
    scores = Model.load(project / "output/flights").predict(latest, output="probability")[LATE]
    expected = average_precision_score(latest["arrival"] == "late", scores)
    assert run.metrics["test.aucpr"] == released["aucpr"] == pytest.approx(expected, abs=1e-3)
    assert run.tags["gate"] == "passed"
    manifest = json.loads((project / "output/flights/manifest.json").read_text())
    assert [(each["format"], each["version"]) for each in manifest["sources"]] == [("delta", 2)]
    assert manifest["rows"] == pytest.approx(9_000 * 0.85**2, abs=3)


def test_a_model_below_the_floor_is_kept_but_not_released(released, release, project, client):
    before = client.get_model_version_by_alias("flight-delays", "champion").version
    with pytest.raises(GateError, match=r"needs an aucpr of 0\.99"):
        release(min_aucpr=0.99, version=0, out=str(project / "rejected"))
    assert client.get_model_version_by_alias("flight-delays", "champion").version == before
    assert Model.load(project / "rejected").classes == ["on time", "late"]


@runs("shipping", 1)
def test_the_flow_as_a_function(example, released, project, cluster, client, monkeypatch):
    os.symlink(project / "sample", "sample")
    monkeypatch.setattr(flight_delays, "task_runner", cluster.runner())
    (result,) = example.run().values
    champion = client.get_model_version_by_alias("flight-delays", "champion")
    assert result["model"] == f"models:/flight-delays/{champion.version}" != released["model"]


@runs("shipping", 2)
def test_using_the_released_model(example, released, mlflow_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    (scores,) = example.run().values
    assert list(scores) == ["prediction", "probability_on time", LATE]
