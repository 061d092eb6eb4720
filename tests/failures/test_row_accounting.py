"""Rows that are computed again are the same as before, or the run says that they are not."""

import threading
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_worker
from prefect import flow, task

from prefect_hetero import HeteroError, make_dmatrix, train_xgboost
from tests.failures.helpers import assert_clean, first_time
from tests.support import wait_until

ROWS = 20_000


def numbered():
    ids = np.arange(ROWS)
    return dd.from_pandas(pd.DataFrame({"x": ids % 97, "y": ids}), npartitions=8)


def shuffled_within(frame):
    return frame.map_partitions(lambda rows: rows.sample(frac=1))


def halved(frame):
    return frame.map_partitions(lambda rows: rows.sample(frac=0.5))


def shuffled_across(frame):
    keyed = frame.map_partitions(
        lambda rows: rows.assign(key=np.random.default_rng().random(len(rows)))
    )
    return keyed.shuffle("key")[["x", "y"]]


def shuffled_by_value(frame):
    return frame.shuffle("x")


@task
def prepare(step):
    return step(numbered())


def saving_labels(folder):
    """Return an objective that leaves the labels of each worker's rows in a folder."""

    def objective(scores, rows):
        from xgboost.collective import get_rank

        np.save(Path(folder, str(get_rank())), rows.get_label())
        return scores - rows.get_label(), np.ones(len(scores))

    return objective


def labels_in(folder):
    return [np.load(file) for file in folder.glob("*.npy")]


def test_a_lost_share_comes_back_with_the_same_rows_or_not_at_all(start_cluster, tmp_path):
    cluster = start_cluster(cpu=1, gpu=3)
    steps = [shuffled_within, shuffled_by_value, halved, shuffled_across]

    @flow(task_runner=cluster.runner())
    def run():
        matrices = {step: make_dmatrix.submit(prepare.submit(step), label="y") for step in steps}
        matrices = {step: future.result() for step, future in matrices.items()}
        cluster.kill("gpu-1")
        wait_until(lambda: len(cluster.workers()) == 3, "the worker to be missed")
        for step, matrix in matrices.items():
            (folder := tmp_path / step.__name__).mkdir()
            trained = train_xgboost.submit(matrix, rounds=1, objective=saving_labels(folder))
            if step in (halved, shuffled_across):
                with pytest.raises(HeteroError, match="before make_dmatrix is not deterministic"):
                    trained.result()
            else:
                trained.result()

    run()
    for step in (shuffled_within, shuffled_by_value):
        shares = labels_in(tmp_path / step.__name__)
        assert np.sort(np.concatenate(shares)).tolist() == list(range(ROWS))
        assert [len(each) for each in shares] == pytest.approx([ROWS / 2] * 2, rel=0.01)
        assert [each.mean() for each in shares] == pytest.approx([ROWS / 2] * 2, rel=0.01)
    assert_clean(cluster)


def stuck_at_the_end(step, folder):
    """After the step, the last partition to come names its worker in a file, and waits to die."""

    def check(rows):
        if next((n for n in range(8) if first_time(folder / f"seen-{n}")), None) == 7:
            (folder / f"stuck-{get_worker().name}").touch()
            threading.Event().wait()
        return rows

    return lambda frame: step(frame).map_partitions(check, meta=frame._meta)


@pytest.mark.parametrize("step", [shuffled_by_value, shuffled_across])
def test_a_shuffle_that_is_run_twice_gives_each_row_once(start_cluster, tmp_path, step):
    cluster = start_cluster(cpu=2, gpu=1)

    def has_some_rows():
        return any(at for key, at in cluster.client.who_has().items() if "scatter-" in str(key))

    @flow(task_runner=cluster.runner())
    def run():
        matrix = make_dmatrix.submit(prepare.submit(stuck_at_the_end(step, tmp_path)), label="y")
        [stuck] = wait_until(lambda: list(tmp_path.glob("stuck-*")), "the last partition")
        wait_until(has_some_rows, "some rows to reach the GPU worker")
        cluster.kill(stuck.name.removeprefix("stuck-"))
        matrix = matrix.result()
        train_xgboost.submit(matrix, rounds=1, objective=saving_labels(tmp_path)).result()

    if step is shuffled_across:
        with pytest.raises(HeteroError, match="before make_dmatrix is not deterministic"):
            run()
    else:
        run()
        assert np.sort(labels_in(tmp_path)[0]).tolist() == list(range(ROWS))
