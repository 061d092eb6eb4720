"""The ready-made flows and the commands with `tracking`."""

import json
import sys
from datetime import UTC, date, datetime

import pandas as pd
import pytest
from prefect import flow

from prefect_hetero import HeteroError, MLflowTracking, Model
from prefect_hetero.cli import main
from prefect_hetero.flows import predict_flow, promotion, retrain_flow, train_flow
from prefect_hetero.flows.settings import Tracking
from prefect_hetero.flows.tracking import Tracker
from prefect_hetero.models.files import Folder, Latest
from tests.project.helpers import artifacts_of
from tests.project.test_block_parameters import received, saved
from tests.tracking.servers import Gateway


@pytest.fixture(scope="module")
def data(rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("flights") / "rows.parquet"
    rows.assign(late=(rows.miles + rows.stops > 6).astype("int8")).to_parquet(path)
    return str(path)


@pytest.fixture
def gateway(mlflow_server):
    with Gateway(mlflow_server, "Bearer hunter2") as running:
        running.block = MLflowTracking(tracking_uri=running.url, token="hunter2")
        yield running


def pointer(day):
    return Latest(f"runs/{day}", date(2026, 3, day), datetime(2026, 4, 1, tzinfo=UTC))


def test_nightly_logs_each_run_and_moves_the_alias_only_with_latest(
    cluster, gateway, mlflow_client, data, tmp_path
):
    out = tmp_path / "delays"

    def run(day, **options):
        options |= {"valid": data, "compare": "auc", "cluster": cluster.block(), "rounds": 2}
        return retrain_flow(
            data, "late", str(out), date=date(2026, 3, day), tracking=gateway.block, **options
        )

    def state():
        registered = mlflow_client.get_registered_model("delays")
        versions = mlflow_client.search_model_versions("name = 'delays'")
        return (out / "latest").read_text(), registered.aliases, len(versions)

    def report_of(day):
        [file] = out.glob(f"runs/2026-03-0{day}-*/report.json")
        return json.loads(file.read_text())

    first = run(2, floor=0.9)
    logged, before = first["mlflow"], state()
    assert (first["is_latest"], *before[1:]) == (True, {"champion": "1"}, 1)
    tracked = mlflow_client.get_run(logged["run_id"]).data
    assert (tracked.params["date"], tracked.params["data_path"]) == ("2026-03-02", data)
    assert (tracked.tags["gate"], tracked.metrics["gate-auc"]) == ("passed", first["gate"]["score"])
    assert tracked.tags["prefect.flow_run_id"] == first["run"]["id"]
    assert logged["run_id"] in artifacts_of(first["run"]["id"])["model-card"].data

    with pytest.raises(HeteroError, match="but the current one's is"):
        run(3, features=["night"])
    rejected = mlflow_client.get_run(report_of(3)["mlflow"]["run_id"]).data
    assert (rejected.tags["gate"], state()) == ("failed", before)

    gateway.is_down = lambda path: True
    with pytest.raises(
        HeteroError, match=r"not available.*log_model\(.*stay as they are"
    ) as caught:
        run(4)
    folder = report_of(4)["model"]
    assert (folder in str(caught.value), state()) == (True, before)
    assert Model.load(folder).features == Model.load(out / "latest").features


@pytest.fixture
def registered(prefect_api, logged, gateway, mlflow_client, tmp_path):
    """A tracker, and an output folder with the runs of days 1 to 3, which are versions 1 to 3."""
    mlflow_client.create_registered_model(name := tmp_path.name)
    source = mlflow_client.get_model_version("late", "1").source
    for day in (1, 2, 3):
        mlflow_client.create_model_version(name, source, logged.run_id)
        report = json.dumps({"mlflow": {"name": name, "version": day}}).encode()
        Folder(tmp_path / pointer(day).folder).write({"report.json": report})
    mlflow_client.set_registered_model_alias(name, "champion", "1")
    (tmp_path / "latest").write_bytes(pointer(1).to_bytes())
    root, tracker = Folder(tmp_path), Tracker(gateway.block, name, "champion")

    def positions():
        aliases = mlflow_client.get_registered_model(name).aliases
        return promotion.read_latest(root).day.day, int(aliases["champion"])

    return flow(lambda day: promotion.promote(root, pointer(day), tracker), name="move"), positions


def test_latest_is_put_back_if_the_alias_cannot_move(registered, gateway):
    promote, positions = registered
    gateway.is_down = lambda path: True
    with pytest.raises(HeteroError, match="`latest` stays as it was too"):
        promote(2)
    assert positions() == (1, 1)


def test_the_alias_follows_a_run_that_overtakes_this_one(registered, gateway, tmp_path):
    promote, positions = registered

    def overtake(path):
        (tmp_path / "latest").write_bytes(pointer(3).to_bytes())

    gateway.is_down = overtake
    promote(2)
    assert positions() == (3, 3)
    # From now on it is a backfill.
    assert (promote(2), positions()) == (False, (3, 3))


def test_the_commands_train_into_the_registry_and_score_from_it(
    cluster, mlflow_server, mlflow_client, data, rows, tmp_path, capsys
):
    cluster.block().save("for-mlflow", overwrite=True)
    shared = ["-v", "--cluster", "hetero-existing-cluster/for-mlflow", "--tracking", mlflow_server]
    out, scores = tmp_path / "by-command", tmp_path / "scores.parquet"
    training = ["--label", "late", "--rounds", "2", "--experiment", "commands", "--alias", "new"]
    assert main(["train", data, "--out", str(out), *training, *shared]) == 0
    assert "Logged models:/by-command/1 to the MLflow run http" in capsys.readouterr().out
    assert mlflow_client.get_experiment_by_name("commands")
    assert main(["predict", "models:/by-command@new", data, "--out", str(scores), *shared]) == 0
    pd.testing.assert_frame_equal(pd.read_parquet(scores), Model.load(out).predict(rows), atol=1e-6)


def test_wrong_settings_fail_before_a_cluster_starts(prefect_api, gateway, tmp_path, monkeypatch):
    def train(**options):
        train_flow("absent.csv", "late", str(tmp_path / "out"), **options)

    with pytest.raises(HeteroError, match="refused a request with no login"):
        train(tracking=gateway.url)
    with pytest.raises(HeteroError, match="Give `tracking` too"):
        train(alias="champion")
    with pytest.raises(HeteroError, match="'hetero-mlflow/absent' could not be loaded"):
        train(tracking="hetero-mlflow/absent")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(HeteroError, match="pip install"):
        train(tracking=gateway.block)


def test_a_saved_block_arrives_through_run_deployment_with_its_secret(prefect_api):
    block = saved(MLflowTracking(tracking_uri="http://127.0.0.1:5000", token="hunter2"))
    [arrived] = received(block, Tracking)
    assert arrived.token.get_secret_value() == "hunter2"


@pytest.mark.parametrize("ready", [train_flow, retrain_flow, predict_flow], ids=lambda f: f.name)
def test_the_form_lists_the_blocks_and_no_secret_is_stored(ready):
    assert "MLflowTracking" in json.dumps(ready.parameters.properties["tracking"])
    fields = {"tracking_uri": "http://127.0.0.1:5000", "token": "hunter2"}
    for given in (MLflowTracking(**fields), fields, "http://ada:hunter2@127.0.0.1"):
        assert "hunter2" not in json.dumps(ready.serialize_parameters({"tracking": given}))
