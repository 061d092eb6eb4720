"""Data that is too large for the GPU workers."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost.dask
from distributed import get_client
from prefect import flow, task

from prefect_hetero import HeteroError, make_dmatrix, train_xgboost
from tests.failures.helpers import PARAMS, assert_clean, rows, table
from tests.support import wait_until
from tests.witness import log_of, pools_of, steps_run, this_run


def wide(seed):
    """Return 10 MB of rows, whose label is the sign of the first feature."""
    x = np.random.default_rng(seed).integers(-3, 3, (50_000, 49), dtype="int8")
    return pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] >= 0)


def test_too_large_a_matrix_is_refused_before_the_transfer_or_goes_to_disk(start_cluster):
    cluster = start_cluster(cpu=1, gpu=0)
    cluster.add_worker("gpu-0", "--memory-limit", "700MB")
    large = task(lambda: dd.from_map(wide, range(24)), name="large")

    @flow(task_runner=cluster.runner())
    def run(external_memory):
        matrix = make_dmatrix.submit(large.submit(), label="y", external_memory=external_memory)
        return train_xgboost.submit(
            matrix, params=PARAMS | {"eta": 1}, rounds=2
        ).result(), this_run()

    message = r"gpu-0 needs about 343\.\d+ MiB .* limit of 667\.57 MiB .* Add GPU workers"
    with steps_run(cluster) as steps, pytest.raises(HeteroError, match=message):
        run(False)
    assert (pools_of(steps, "pack"), pools_of(steps, "scatter")) == ({"cpu"}, set())

    model, run_id = run(None)
    assert model.history["train"]["logloss"][-1] < 0.05
    wait_until(lambda: "goes to external memory" in log_of(run_id), "the log to say so")
    assert_clean(cluster)
    assert not list(cluster.folder.rglob("page*"))


def test_external_memory_gives_the_same_model(cluster, tmp_path):
    def frame(seed, count):
        made = table(seed, count).assign(kind=lambda t: np.where(t.c > 1, "high", "low"))
        return dd.from_pandas(made.sort_values("kind"), npartitions=min(count, 4))

    @task(tags=["gpu"])
    def stock(matrix):
        xgboost.dask.train(get_client(), PARAMS, matrix, 1)

    @flow(task_runner=cluster.runner())
    def run():
        histories = []
        for external in (False, True):
            options = {"label": "y", "external_memory": external}
            train = make_dmatrix.submit(frame(0, 4000), **options)
            # One worker has no row of the second.
            sets = {"valid": frame(1, 1000), "one": frame(2, 1)}
            evals = {name: make_dmatrix.submit(each, **options) for name, each in sets.items()}
            folder = tmp_path / str(external)
            model = train_xgboost.submit(
                train, params=PARAMS, rounds=10, evals=evals, checkpoint=folder
            )
            histories.append(model.result().history["valid"]["logloss"])
        linear = train_xgboost.submit(train, params={"booster": "gblinear"})
        for future in (linear, stock.submit(train)):
            with pytest.raises(HeteroError, match="needs a matrix in memory"):
                future.result()
        return histories

    in_memory, external = run()
    assert external == pytest.approx(in_memory, rel=0.02)
    assert_clean(cluster)


class Exhaust(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        np.empty(2**50, "uint8")


def test_running_out_in_training_is_explained_and_not_repeated(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        matrix = make_dmatrix.submit(rows.submit(), label="y")
        with pytest.raises(HeteroError, match=r"Out of memory: the worker gpu-\d needs .* limit"):
            train_xgboost.submit(matrix, params=PARAMS, callbacks=[Exhaust()]).result()
        return train_xgboost.submit(matrix, params=PARAMS, rounds=2).result()

    assert run().booster.num_boosted_rounds() == 2
    assert_clean(cluster)
