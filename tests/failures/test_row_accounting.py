"""Rows that are computed again are the same as before, or the run says that they are not."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_worker
from prefect import flow, task

from prefect_hetero import HeteroError, make_dmatrix, split_data, train_kmeans, train_xgboost
from tests.failures.helpers import assert_clean, first_time
from tests.support import wait_until
from tests.witness import pool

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


REORDERINGS = {
    "shuffle": shuffled_by_value,
    "sort": lambda frame: frame.sort_values("x"),
    "index": lambda frame: frame.assign(key=-frame.y).set_index("key"),
    "merge": lambda frame: frame.merge(frame[["y"]].assign(z=1), on="y", broadcast=False),
    "groups": lambda frame: frame.groupby("y").sum(split_out=4).reset_index(),
    "distinct": lambda frame: frame.drop_duplicates(),
}


@pytest.mark.parametrize("name", REORDERINGS)
def test_a_reordered_frame_is_packed_in_its_own_pool(cluster, tmp_path, name):
    def noted(rows):
        (tmp_path / f"on-{pool()}").touch()
        return rows

    def step(frame):
        return REORDERINGS[name](frame.map_partitions(noted, meta=frame._meta))

    @flow(task_runner=cluster.runner())
    def run():
        matrix = make_dmatrix.submit(prepare.submit(step), label="y", features=["x"])
        train_xgboost.submit(matrix, rounds=1, objective=saving_labels(tmp_path)).result()

    run()
    assert np.sort(np.concatenate(labels_in(tmp_path))).tolist() == list(range(ROWS))
    assert [file.name for file in tmp_path.glob("on-*")] == ["on-cpu"]


CONSUMERS = {
    "make_dmatrix": ("cpu", lambda frame: make_dmatrix.submit(frame, label="y").result()),
    "a direct call": ("cpu", lambda frame: make_dmatrix(frame.result(), label="y")),
    "train_kmeans": ("cpu", lambda frame: train_kmeans.submit(frame, clusters=2).result()),
    "split_data": ("gpu", lambda frame: split_data.submit(frame).result()),
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_a_departure_has_a_shuffle_from_the_other_pool_run_again(start_cluster, tmp_path, name):
    """The worker leaves before any row is shuffled, so only the check can repeat the shuffle."""
    cluster = start_cluster(cpu=1, gpu=1)
    cluster.add_worker("gpu-spare", resources="GPU=0.001")
    producer, consume = CONSUMERS[name]

    def held_up(rows):
        (tmp_path / f"on-{pool()}").touch()
        wait_until((tmp_path / "left").exists, "the spare worker to leave")
        return rows

    def step(frame):
        return shuffled_across(frame.map_partitions(held_up, meta=frame._meta))

    def remove_spare():
        wait_until(lambda: list(tmp_path.glob("on-*")), "the first partition")
        cluster.kill("gpu-spare")
        wait_until(lambda: len(cluster.workers()) == 2, "the worker to be missed")
        (tmp_path / "left").touch()

    @flow(task_runner=cluster.runner())
    def run():
        consume(prepare.with_options(tags=[producer]).submit(step))

    with ThreadPoolExecutor() as threads:
        removed = threads.submit(remove_spare)
        with pytest.raises(HeteroError, match="is not deterministic"):
            run()
        removed.result()
    assert [file.name for file in tmp_path.glob("on-*")] == [f"on-{producer}"]
