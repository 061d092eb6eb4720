"""Groups of GPU workers that each train on their own copy of the rows."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from prefect import flow, task

from prefect_hetero import make_dmatrix, train_xgboost
from prefect_hetero.placement.context import require_context
from prefect_hetero.training.side_by_side import on_gpu_pool, run_side_by_side
from prefect_hetero.training.xgboost.attempt import train_on_group, workload_of
from prefect_hetero.training.xgboost.config import Hooks
from prefect_hetero.training.xgboost.plan import plan_training
from tests.failures.helpers import PARAMS, assert_clean, rows
from tests.models.test_kept_bins import uses
from tests.support import wait_until


class Trainings:
    """Jobs that are all the same, for as long as a function of the finished ones says so."""

    def __init__(self, plan, go_on, watch):
        self.plan, self.go_on, self.watch, self.done = plan, go_on, watch, []
        self.numbers = itertools.count()

    def take(self):
        return next(self.numbers) if self.go_on(self.done) else None

    def run(self, job, datasets, group):
        final = train_on_group(self.plan.config, datasets, group, self.watch)
        self.done.append((tuple(each.name for each in group.workers.values()), final.history))

    def give_up(self, job, error):
        raise error


@task(tags=["cpu"])
def side_by_side(matrix, go_on, size=1, rounds=2, watch=None):
    with on_gpu_pool(require_context("the test")).entered() as context:
        hooks = Hooks(metric=uses)
        plan = plan_training([matrix.dataset], {"train": 0}, PARAMS, rounds, context, hooks=hooks)
        jobs, workload = Trainings(plan, go_on, watch), workload_of(plan.config, [2000])
        run_side_by_side(jobs, plan.datasets, workload, context, workers_per_job=size)
    return jobs.done


def test_each_group_bins_all_the_rows_once_and_a_watcher_stops_a_training(cluster):
    def until_each_has_two(done):
        return min(sum(names == (f"gpu-{n}",) for names, _ in done) for n in range(2)) < 2

    @flow(task_runner=cluster.runner())
    def run():
        matrix = make_dmatrix.submit(rows.submit(0, 2000), label="y")
        stop = {"rounds": 10**6, "watch": lambda history: True}
        return [
            side_by_side.submit(matrix, until_each_has_two).result(),
            side_by_side.submit(matrix, lambda done: len(done) < 2, size=2).result(),
            side_by_side.submit(matrix, lambda done: not done, size=2, **stop).result(),
        ]

    alone, together, stopped = run()
    for group in [("gpu-0",), ("gpu-1",), ("gpu-0", "gpu-1")]:
        counts = [
            history["train"]["uses"][-1] for names, history in alone + together if names == group
        ]
        assert counts == list(range(2, 2 * len(counts) + 1, 2))
        assert len(counts) >= 2
    losses = [next(iter(history["train"].values())) for _, history in alone]
    assert losses == [pytest.approx(losses[0], rel=1e-9)] * len(losses)
    assert len(stopped[0][1]["train"]["uses"]) < 10**6
    assert_clean(cluster)


def test_endless_jobs_give_way_to_a_training_that_needs_all_the_gpus(cluster, tmp_path):
    def until_told(done):
        if done:
            (tmp_path / "begun").touch()
        return not (tmp_path / "enough").exists()

    @flow(task_runner=cluster.runner())
    def search():
        matrix = make_dmatrix.submit(rows.submit(0, 2000), label="y")
        return side_by_side.submit(matrix, until_told, rounds=20).result()

    @flow(task_runner=cluster.runner())
    def other():
        matrix = make_dmatrix.submit(rows.submit(0, 1000), label="y")
        return train_xgboost.submit(matrix, params=PARAMS, rounds=3, min_workers=2).result()

    with ThreadPoolExecutor(1) as thread:
        searching = thread.submit(copy_context().run, search)
        try:
            wait_until((tmp_path / "begun").exists, "the first job")
            assert other().booster.num_boosted_rounds() == 3
            assert not searching.done()
        finally:
            (tmp_path / "enough").touch()
        assert searching.result()
    assert_clean(cluster)
