"""Runs many of our steps inside one Prefect task, which spares the tests most of their time."""

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from prefect_hetero import make_dmatrix, train_xgboost
from tests.models.cases import TRAIN, VALID, spread
from tests.witness import complete_log, this_run


def on_gpu_pool(cluster, jobs):
    """Return each job's result or error by name, and the run's log once it is called for."""

    @task(tags=["gpu"], cache_policy=NO_CACHE)
    def run_all():
        results = {}
        for name, job in jobs.items():
            try:
                results[name] = job()
            except Exception as error:
                results[name] = error
        return results

    @flow(task_runner=cluster.runner())
    def jobs_flow():
        return [run_all.submit().result()], this_run()

    [results], run = jobs_flow()
    return Results(results, run)


class Results:
    def __init__(self, results, run):
        self._results, self._run = results, run

    def __getitem__(self, name):
        if isinstance(result := self._results[name], Exception):
            raise result
        return result

    def log(self):
        return complete_log(self._run, "run_all")


def matrix(frame=TRAIN, partitions=3, **options):
    options = {"label": "value", "features": ["a", "b", "city"], **options}
    return make_dmatrix.fn(spread(frame, partitions), **options)


def train(frame=TRAIN, valid=VALID, columns=None, **options):
    evals = {"valid": matrix(valid, 2, **columns or {})}
    return train_xgboost.fn(matrix(frame, **columns or {}), evals=evals, **{"rounds": 4, **options})
