"""A write whose worker is killed starts again, and leaves only its output."""

import os

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from prefect import flow, task

from prefect_hetero import HeteroError, write_data
from tests.failures.helpers import die, first_time

ROWS = pd.DataFrame({"n": range(100)})


def test_a_write_survives_the_loss_of_its_worker_before_and_after_the_commit(
    start_cluster, tmp_path
):
    cluster, outputs = start_cluster(cpu=3, gpu=0), tmp_path / "outputs"

    def die_in_the_middle(part):
        if first_time(tmp_path / "staged"):
            die()
        return part

    @task
    def write():
        frame = dd.from_pandas(ROWS, npartitions=2).map_partitions(die_in_the_middle, meta=ROWS)
        # The partitions are written in this process, so that the task dies with them.
        with dask.config.set(scheduler="sync"):
            write_data.fn(frame, outputs / "rows")
        if first_time(tmp_path / "committed"):
            die()
        with pytest.raises(HeteroError, match="exists already"):
            write_data.fn(frame, outputs / "rows")

    flow(lambda: write.submit().result(), task_runner=cluster.runner())()
    assert len(cluster.workers()) == 1
    assert os.listdir(outputs) == ["rows"]
    assert list(pd.read_parquet(outputs / "rows").n) == list(ROWS.n)
