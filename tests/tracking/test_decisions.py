"""The Block, names and URIs, without a server."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.entities import Metric
from mlflow.utils.validation import _validate_batch_log_data
from pydantic import ValidationError

from prefect_hetero import HDFS, HeteroError, MLflowTracking, Model, log_model
from prefect_hetero.models.registry import LOADER_MODULE, file_of, parse_model_uri
from prefect_hetero.report.tracking.content import data_params, valid_keys
from prefect_hetero.storage.mlflow.block import server_of
from prefect_hetero.storage.stores import Store

URI = "http://127.0.0.1:5000"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tracking_uri": "https://ada:hunter2@mlflow"}, "may not hold a password"),
        ({"tracking_uri": "https://hunter2@mlflow"}, "may not hold a password"),
        ({"tracking_uri": "https://mlflow?token=hunter2"}, "may not hold a password"),
        ({"tracking_uri": "postgresql://db/runs?password=hunter2"}, "may not hold a password"),
        ({"tracking_uri": "localhost:5000"}, "needs a scheme"),
        ({"tracking_uri": f"{URI}/#/experiments/1"}, "without the part"),
        ({"token": "hunter2", "username": "ada", "password": "hunter2"}, "not both"),
        ({"password": "hunter2"}, "go together"),
        ({"token": "hunter2\nmore"}, "one line"),
        ({"tokn": "hunter2"}, "Did you mean 'token'"),
    ],
)
def test_a_wrong_block_is_refused_without_quoting_its_secret(fields, message):
    with pytest.raises(ValidationError, match=message) as caught:
        MLflowTracking(**{"tracking_uri": URI, **fields})
    assert "hunter2" not in str(caught.value)


def test_fields_that_were_cleared_in_the_form_are_unset():
    block = MLflowTracking(tracking_uri=URI, token="hunter2\n", username="", password="")
    assert (block.token.get_secret_value(), block.username, block.password) == (
        "hunter2",
        None,
        None,
    )
    assert "hunter2" not in f"{block!r} {block.model_dump_json()} {server_of(block)!r}"


def test_a_block_replaces_the_server_and_the_login_of_the_environment():
    inherited = {"MLFLOW_REGISTRY_URI": "other", "MLFLOW_TRACKING_PASSWORD": "old", "HOME": "/a"}
    server = server_of(MLflowTracking(tracking_uri=URI, token="new"))
    assert server.environment(inherited) == {
        "HOME": "/a",
        "MLFLOW_TRACKING_URI": URI,
        "MLFLOW_TRACKING_TOKEN": "new",
    }


def test_the_block_leaves_local_folders_usable(tmp_path):
    store = Store(MLflowTracking(tracking_uri=URI))
    assert store.open(tmp_path)[1] == str(tmp_path)
    with pytest.raises(HeteroError, match="a Block for MLflow"):
        store.open("s3://bucket/checkpoints")


@given(st.lists(st.text("aA@./ _é[\n") | st.text("a./", min_size=235, max_size=260)))
def test_any_names_become_distinct_names_that_mlflow_accepts(names):
    keys = valid_keys(names)
    assert len({key.lower() for key in keys}) == len(names)
    _validate_batch_log_data([Metric(key, 0.0, 0, 0) for key in keys], [], [])


def test_the_versions_of_several_sources_are_listed_in_order():
    sources = [{"path": "a", "format": "delta", "version": 0}, {"path": "b.csv"}]
    assert data_params(sources) == {
        "data_path": ["a", "b.csv"],
        "data_format": ["delta", None],
        "data_version": [0, None],
    }


@pytest.mark.parametrize(
    ("uri", "parts"),
    [
        ("models:/a b@c@champion", ("a b@c", "champion", None)),
        ("models:/delays/3", ("delays", None, "3")),
        ("models:/delays/latest", ("delays", None, None)),
        ("runs:/0a1b/model", (None, None, None)),
    ],
)
def test_uris_are_taken_apart(uri, parts):
    parsed = parse_model_uri(uri)
    assert (parsed.name, parsed.alias, parsed.version) == parts


@pytest.mark.parametrize(
    ("uri", "storage", "message"),
    [
        ("models:/delays", None, "models:/NAME@ALIAS"),
        ("models:/delays@", None, "models:/NAME@ALIAS"),
        ("models:/delays/1", None, "MLFLOW_TRACKING_URI is not set"),
        ("models:/delays/1", HDFS(), "must be an MLflowTracking Block.*but is a HDFS"),
    ],
)
def test_a_model_that_cannot_be_found_is_explained(uri, storage, message):
    with pytest.raises(HeteroError, match=message):
        Model.load(uri, storage)


@pytest.mark.parametrize(
    "flavors",
    [
        {},
        {"sklearn": {}, "python_function": {"loader_module": "mlflow.sklearn"}},
        {"xgboost": {"data": "model.pkl"}},
        {"python_function": {"loader_module": LOADER_MODULE, "data": "../elsewhere"}},
    ],
)
def test_other_flavors_are_refused(flavors):
    with pytest.raises(HeteroError, match="pickles are never opened"):
        file_of(flavors, "models:/a/1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tracking": "team"}, "such as 'hetero-mlflow/team'"),
        ({"tracking": "http://ada:hunter2@127.0.0.1"}, "may not hold a password"),
        ({"tracking": None}, "but is a NoneType"),
        ({"alias": "champion"}, "Give `name` too"),
        ({"name": "a/b"}, "without '/'"),
        ({"name": "a", "alias": "latest"}, "reserves"),
        ({"name": "a", "alias": "@champion"}, "letters, digits"),
        ({"metrics": {"auc": "high"}}, "must hold numbers"),
        ({"tags": ["a"]}, "must be a dict"),
    ],
)
def test_wrong_arguments_are_refused_before_any_request(model, arguments, message):
    with pytest.raises(HeteroError, match=message):
        log_model.fn(model, **{"tracking": MLflowTracking(tracking_uri=URI), **arguments})


def test_a_missing_extra_gives_the_line_that_installs_it(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(HeteroError, match=r"pip install 'prefect-hetero\[mlflow\]'"):
        log_model.fn(model, tracking=MLflowTracking(tracking_uri=URI))


@pytest.mark.slow
def test_the_blocks_are_registered_without_importing_mlflow():
    script = "import sys, prefect_hetero._blocks; sys.exit('mlflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
