"""Trainings that want the same GPUs at the same time."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path

import xgboost
from distributed import get_worker
from prefect import flow, task

from prefect_hetero import make_dmatrix, train_xgboost
from tests.failures.helpers import PARAMS, assert_clean, rows
from tests.support import wait_until
from tests.witness import log_of, this_run


class Visit(xgboost.callback.TrainingCallback):
    """Writes down who trains where, and stays until the file `NAME.go` exists."""

    def __init__(self, folder, name):
        self.folder, self.name = str(folder), name

    def note(self, what):
        with Path(self.folder, "visits").open("a") as file:
            print(self.name, what, get_worker().name, file=file)

    def before_training(self, model):
        self.note("comes")
        wait_until(Path(self.folder, f"{self.name}.go").exists, "leave to go on", 120)
        return model

    def after_training(self, model):
        self.note("goes")
        return model


def visits(folder):
    path = folder / "visits"
    return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []


def train(folder, name, count=4000, **options):
    matrix = make_dmatrix.submit(rows.submit(0, count), label="y")
    matrix.wait()
    return lambda: train_xgboost.submit(
        matrix, params=PARAMS, rounds=3, callbacks=[Visit(folder, name)], **options
    )


def rows_seen(model):
    return round(4 * model.booster.trees_to_dataframe().Cover[0], -2)


def test_flows_queue_in_order_and_each_has_the_gpus_to_itself(cluster, tmp_path):
    runs = {}

    @flow(task_runner=cluster.runner())
    def run(name, count):
        start = train(tmp_path, name, count)
        runs[name] = this_run()
        wait_until((tmp_path / f"{name}.start").exists, "its turn to ask", 120)
        return start().result()

    with ThreadPoolExecutor(3) as threads:
        flows = [
            threads.submit(copy_context().run, run, *each)
            for each in [("a", 1000), ("b", 2000), ("c", 3000)]
        ]
        try:
            wait_until(lambda: len(runs) == 3, "three matrices")
            (tmp_path / "a.start").touch()
            wait_until(lambda: len(visits(tmp_path)) == 2, "the first to train")
            for name in "bc":
                (tmp_path / f"{name}.start").touch()
                wait_until(lambda n=name: "is waiting for" in log_of(runs[n]), "a logged wait")
        finally:
            for name in "abc":
                (tmp_path / f"{name}.start").touch()
                (tmp_path / f"{name}.go").touch()
        assert [rows_seen(each.result()) for each in flows] == [1000, 2000, 3000]
    order = [(name, what) for name, what, _ in visits(tmp_path)]
    assert [name for name, _ in order] == list("aaaabbbbcccc")
    assert_clean(cluster)


def test_tasks_take_separate_gpus_or_wait_for_all_of_them(cluster, tmp_path):
    @flow(task_runner=cluster.runner())
    def run():
        starts = [train(tmp_path, n, c, workers=1) for n, c in [("a", 1000), ("b", 2000)]]
        both = [train(tmp_path, name, 3000) for name in "cd"]
        futures = [start() for start in starts]
        side_by_side = wait_until(lambda: len(v := visits(tmp_path)) == 2 and v, "two at once")
        assert {worker for *_, worker in side_by_side} == {"gpu-0", "gpu-1"}
        futures += [start() for start in both]
        (tmp_path / "a.go").touch()
        futures[0].wait()
        # One GPU is free, but the next training needs both, and meanwhile keeps no task out.
        assert task(lambda: 1, name="elsewhere").submit().result() == 1
        assert {name for name, *_ in visits(tmp_path)} == {"a", "b"}
        for name in "bcd":
            (tmp_path / f"{name}.go").touch()
        return [rows_seen(future.result()) for future in futures]

    assert run() == [1000, 2000, 3000, 3000]
    assert "".join(name for name, *_ in visits(tmp_path)[4:]) in ("ccccdddd", "ddddcccc")
    assert_clean(cluster)
