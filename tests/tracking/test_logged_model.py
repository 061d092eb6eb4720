"""What `log_model` leaves in MLflow, and how that model scores."""

import json
import math
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from prefect_hetero import HeteroError, Model
from prefect_hetero.models.pyfunc import PyfuncModel
from prefect_hetero.report.tracking.packaging import signature_of, write_pyfunc
from tests.support import REPOSITORY


@pytest.fixture(scope="module")
def folder(logged, mlflow_client, tmp_path_factory):
    target = str(tmp_path_factory.mktemp("pyfunc"))
    return Path(mlflow_client.download_artifacts(logged.run_id, "model", target))


@pytest.fixture(scope="module")
def pyfunc(folder):
    return mlflow.pyfunc.load_model(str(folder))


def same(actual, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(actual), expected, atol=1e-6, check_dtype=False)


def test_the_run_has_the_parameters_the_history_and_the_data(logged, mlflow_client, mlflow_server):
    run = mlflow_client.get_run(logged.run_id)
    assert run.info.status == "FINISHED"
    assert mlflow_client.get_experiment(run.info.experiment_id).name == "flights"
    params = run.data.params
    assert (params["max_depth"], params["data_version"]) == ("6", "7")
    assert params["interaction_constraints"].startswith("[[0, 1, 2")
    curve = mlflow_client.get_metric_history(logged.run_id, "valid-ndcg_at_5")
    values = {point.step: point.value for point in curve}
    assert (sorted(values), math.isnan(values[0]), values[1100]) == (list(range(1101)), True, 1)
    # The best round is the third from the end.
    assert run.data.metrics["best-valid-ndcg_at_5"] == values[1098]
    assert run.data.metrics["test auc"] == 0.75
    [table] = run.inputs.dataset_inputs
    assert json.loads(table.dataset.source)["version"] == 7
    assert "hunter2" not in str(run.to_dictionary())
    assert (
        logged.url == f"{mlflow_server}/#/experiments/{run.info.experiment_id}/runs/{logged.run_id}"
    )
    version = mlflow_client.get_model_version_by_alias("late", "champion")
    assert (version.run_id, logged.model_uri) == (logged.run_id, f"models:/late/{version.version}")


def test_the_model_has_a_signature_and_pinned_requirements_and_no_pickle(folder, pyfunc, model):
    assert pyfunc.metadata.get_input_schema().required_input_names() == model.features
    assert pyfunc.metadata.get_output_schema().input_names() == ["prediction"]
    requirements = (folder / "requirements.txt").read_text().split()
    assert all(re.fullmatch(r"[\w-]+==[\w.]+", line) for line in requirements)
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert not [file for file in files if file.read_bytes().startswith(b"\x80")]
    assert "python_model" not in pyfunc.metadata.flavors["python_function"]


FORMS = {
    "as-trained": lambda rows: rows,
    "whole-numbers-for-floats": lambda rows: rows.astype({"miles": "int64"}),
    "floats-for-integers": lambda rows: rows.assign(stops=rows.stops + 0.75),
    "float32": lambda rows: rows.astype({"miles": "float32", "stops": "int8"}),
    "text": lambda rows: rows.astype({"carrier": "str"}),
    "other-categories": lambda rows: rows.assign(
        carrier=rows.carrier.cat.set_categories(["UA", "new", "007"])
    ),
    "nulls": lambda rows: rows.mask(np.eye(*rows.shape, dtype=bool)),
    "nullable-types": lambda rows: rows.convert_dtypes().mask(np.eye(*rows.shape, dtype=bool)),
    "one-row-of-nulls": lambda rows: pd.DataFrame([dict.fromkeys(rows)]),
    "extra-and-reordered": lambda rows: rows.assign(id="x").iloc[:, ::-1],
    "repeated-index": lambda rows: rows.set_axis([5] * len(rows)),
    "no-rows": lambda rows: rows[:0],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_pyfunc_scores_raw_rows_as_the_model_does(pyfunc, model, rows, form):
    given = FORMS[form](rows[:30])
    same(pyfunc.predict(given), model.predict(given))


def post(pyfunc, body):
    schema = pyfunc.metadata.get_input_schema()
    answer = invocations(json.dumps(body), "application/json", pyfunc, schema)
    return json.loads(answer.response)["predictions"]


@pytest.mark.parametrize("form", ["whole-numbers-for-floats", "floats-for-integers", "nulls"])
@pytest.mark.parametrize("count", [1, 30])
def test_every_json_format_of_the_scoring_server_gives_the_same(pyfunc, model, rows, form, count):
    given = FORMS[form](rows[:count])
    records, split = (json.loads(given.to_json(orient=each)) for each in ("records", "split"))
    columns = {name: [row[name] for row in records] for name in given}
    expected = model.predict(given, output="probability")
    for body in (
        {"dataframe_records": records},
        {"dataframe_split": split},
        {"instances": records},
        {"inputs": records},
        {"inputs": columns},
    ):
        same(post(pyfunc, body | {"params": {"output": "probability"}}), expected)


@pytest.mark.parametrize(
    ("change", "output", "message"),
    [
        (lambda rows: rows.drop(columns="stops"), "", "missing inputs.*stops"),
        (lambda rows: rows.assign(miles="far"), "", "miles"),
        (lambda rows: rows, "odds", "cannot give the output 'odds'"),
    ],
)
def test_bad_input_is_an_error_that_the_server_shows(pyfunc, rows, change, output, message):
    with pytest.raises(MlflowException, match=message) as caught:
        pyfunc.predict(change(rows), params={"output": output})
    assert caught.value.get_http_status_code() == 400


FRESH = """
import sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name in sys.argv[2:] else find(name, *more)
sys.path = [entry for entry in sys.path if not entry.endswith("/src")]
import mlflow.pyfunc
import pandas as pd

mlflow.pyfunc.load_model(sys.argv[1]).predict(pd.read_parquet("rows")).to_parquet("scores")
print(sys.modules["prefect_hetero"].__file__)
"""


def modules_outside(requirements):
    """List the installed modules that neither these requirements nor their own would install."""
    needed, waiting = {"prefect-hetero"}, list(map(Requirement, requirements))
    while waiting:
        each = waiting.pop()
        name = canonicalize_name(each.name)
        if name not in needed and (not each.marker or each.marker.evaluate({"extra": ""})):
            needed.add(name)
            waiting += map(Requirement, requires(name) or ())
    return [
        module
        for module, names in packages_distributions().items()
        if not needed & set(map(canonicalize_name, names)) and module not in sys.stdlib_module_names
    ]


def test_it_loads_with_its_requirements_alone(folder, model, rows, tmp_path):
    absent = modules_outside((folder / "requirements.txt").read_text().split())
    assert {"prefect", "dask", "distributed"} <= set(absent)
    rows.to_parquet(tmp_path / "rows")
    command = [sys.executable, "-c", FRESH, str(folder), *absent]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(folder))
    same(pd.read_parquet(tmp_path / "scores"), model.predict(rows))


@pytest.mark.parametrize("kind", ["xgboost", "forest", "kmeans"])
def test_every_kind_of_model_is_packaged(tmp_path, kind):
    shutil.unpack_archive(REPOSITORY / "tests/released/0.1.0.zip", tmp_path)
    packaged = write_pyfunc(Model.load(tmp_path / kind), tmp_path)
    scores = PyfuncModel(packaged.data_path).predict(pd.read_parquet(tmp_path / "rows.parquet"))
    same(scores, pd.read_parquet(tmp_path / f"{kind}.parquet"))
    signature = mlflow.models.ModelSignature.from_dict(packaged.signature)
    assert signature.outputs.input_names() == list(scores)
    assert ("treelite" in str(packaged.pip_requirements)) == (kind == "forest")


def test_a_model_without_feature_names_takes_columns_in_order(tmp_path):
    values = np.random.default_rng(0).random((20, 2))
    model = Model(xgboost.train({"nthread": 1}, xgboost.DMatrix(values, values[:, 0]), 2))
    assert signature_of(model)["inputs"] is None
    pyfunc = PyfuncModel(write_pyfunc(model, tmp_path).data_path)
    same(pyfunc.predict(values), model.predict(pd.DataFrame(values)))
    with pytest.raises(HeteroError, match="2 features"):
        pyfunc.predict(np.ones((1, 3)))
