"""The examples of `connect`. `tests/notebooks/test_kernel.py` runs the first in a kernel too."""

import sys

import pytest

from prefect_hetero import connect
from tests.examples.pages import PAGES, blocks_in, runs
from tests.examples.trips import TRIPS, write_trips
from tests.platforms.helpers import Process


@runs("notebooks", 1)
def test_the_notebook(example, cluster, tmp_path):
    write_trips(tmp_path / "trips")
    with connect(cluster.block()):
        rows, scores, mean, report = example.run().values
    assert (rows, mean) == (len(TRIPS), pytest.approx(TRIPS.fare.mean()))
    assert 0.4 < scores["rmse"] < 0.9
    assert {row.task: row.pool for row in report.tasks if row.worker} == {
        **dict.fromkeys(["read_data", "split_data", "evaluate"], "cpu"),
        **dict.fromkeys(["make_dmatrix", "train_xgboost", "mean_fare"], "gpu"),
    }


@runs("notebooks", 2)
def test_the_pipeline_names_a_cluster_that_its_tests_must_replace(example):
    assert example.run()["fares"].task_runner.cluster == "hetero-existing-cluster/prod"


@pytest.mark.slow
@runs("notebooks", 3)
def test_the_tests_pass(example, tmp_path):
    (tmp_path / "pipeline.py").write_text(blocks_in(PAGES["notebooks"].read_text())[1])
    command = [sys.executable, "-m", "pytest", "--durations=5", example.write("test_pipeline.py")]
    with Process(command, tmp_path / "log") as tests:
        assert tests.exit_code(170) == 0, tests.output
        assert "3 passed" in tests.output
