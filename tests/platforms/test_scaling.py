"""Pools that grow and shrink, on a local cluster."""

import time

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from prefect import flow, task
from prefect.context import FlowRunContext

from prefect_hetero import (
    ExistingCluster,
    HeteroError,
    HeteroTaskRunner,
    LocalMixedCluster,
    PlacementError,
    ScalingError,
    make_dmatrix,
    read_data,
    scale,
    train_xgboost,
    tune_xgboost,
)
from prefect_hetero.clusters.adaptive.controller import AdaptiveController, StartupProblem
from prefect_hetero.clusters.adaptive.plugin import install
from prefect_hetero.clusters.adaptive.policy import PoolLimits
from prefect_hetero.clusters.rpc import SchedulerRPC
from tests.support import wait_until
from tests.witness import here, log_of, this_run

IDLE = 0.5


def names(pool):
    client = FlowRunContext.get().task_runner.client
    workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"].values()
    return sorted(worker["name"] for worker in workers if worker["name"].startswith(pool))


def stays(condition, seconds=5 * IDLE):
    """Only time can show that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.1)


def adaptive_runner(**settings):
    options = {"visible_devices": [], "scale_down_seconds": IDLE, "wait_seconds": 120}
    return HeteroTaskRunner(LocalMixedCluster(**options | settings))


def test_the_gpu_pool_goes_from_zero_to_two_and_back_around_a_training_and_a_search(
    prefect_api, tmp_path
):
    x = np.random.default_rng(0).random(400)
    pd.DataFrame({"x": x, "y": x > 0.5}).to_parquet(tmp_path / "rows.parquet")

    def space(trial):
        if trial.number == 1:
            wait_until((tmp_path / "go").exists, "the signal to end", 120)
        return {"max_depth": trial.suggest_int("max_depth", 2, 3)}

    @flow(task_runner=adaptive_runner(cpu_workers=1, gpu_workers=0, max_gpu_workers=2))
    def trains():
        frame = read_data.submit(tmp_path / "rows.parquet")
        frame.wait()
        assert (names("cpu"), names("gpu")) == (["cpu-0"], [])
        with pytest.raises(PlacementError, match="GPU=2"):
            task(here, tags=["dask-resource:GPU=2"]).submit().result()

        matrix = make_dmatrix.submit(frame, label="y")
        matrix.wait()
        stays(lambda: names("gpu") == ["gpu-0", "gpu-1"])
        model = train_xgboost.submit(matrix, rounds=5)
        del matrix
        model.wait()
        wait_until(lambda: not names("gpu"), "the GPU pool to shrink")
        assert names("cpu") == ["cpu-0"]

        scale("gpu", 1)
        matrix = make_dmatrix.submit(frame, label="y").result()
        scale("gpu", None)
        search = tune_xgboost.submit(
            matrix, evals={"train": matrix}, space=space, trials=2, rounds=2
        )
        wait_until(lambda: len(names("gpu")) == 2, "the GPU pool to grow for a search", 120)
        (tmp_path / "go").touch()
        assert list(search.result().trials.state) == ["COMPLETE"] * 2
        wait_until(lambda: len(names("gpu")) == 1, "the worker with only a copy to go")
        return model.result(), this_run()

    model, run = trains()
    assert model.booster.num_boosted_rounds() == 5
    wait_until(lambda: "200 on gpu-0, 200 on gpu-1" in log_of(run), "the matrix's log line")
    wait_until(lambda: "The GPU pool grows from 0 to 2." in log_of(run), "the pool's log line")


def test_each_pool_follows_its_own_demand_unless_scaled_manually(prefect_api, tmp_path):
    pd.DataFrame({"x": [1, 2, 3]}).to_parquet(tmp_path / "shard.parquet")

    @task
    def occupy():
        wait_until((tmp_path / "go").exists, "the signal to end", 120)
        return here()

    runner = adaptive_runner(cpu_workers=0, max_cpu_workers=2, gpu_workers=0, max_gpu_workers=2)

    @flow(task_runner=runner)
    def scales():
        assert task(here, tags=["gpu"]).submit().result() == "gpu-0"
        assert (names("cpu"), names("gpu")) == ([], ["gpu-0"])

        busy = [occupy.submit() for _ in range(3)]
        wait_until(lambda: len(names("cpu")) == 2, "the CPU pool to grow", 120)
        wait_until(lambda: not names("gpu"), "the GPU pool to shrink")
        (tmp_path / "go").touch()
        assert {future.result() for future in busy} <= {"cpu-0", "cpu-1"}

        scale("cpu", 2)
        stays(lambda: len(names("cpu")) == 2)
        with pytest.raises(ScalingError, match=r"maximum is 2\. Raise max_cpu_workers"):
            scale("cpu", 3)
        del busy
        scale("cpu", 1)
        assert len(names("cpu")) == 1

        shards = read_data.submit(tmp_path / "shard.parquet", node_local=True).result()
        reader = names("cpu")
        scale("cpu", None)
        stays(lambda: names("cpu") == reader)
        return shards.x.sum().compute()

    assert scales() == 6


class StuckPlatform:
    """A platform whose units never join."""

    def __init__(self, refusal=None):
        self._units, self._refusal = {}, refusal

    def units(self):
        return dict(self._units)

    def start(self, pool, count):
        if self._refusal:
            raise HeteroError(self._refusal)
        self._units |= {f"{pool}-{index}": pool for index in range(count)}

    def diagnose(self, unit):
        return StartupProblem(f"{unit} has no node.")


def test_the_error_says_why_workers_did_not_join(prefect_api):
    def limits(minimum):
        return {"gpu": PoolLimits.of("gpu", minimum, 2, {}, threads=1)}

    with (
        LocalCluster(n_workers=0, dashboard_address="127.0.0.1:0") as empty,
        SchedulerRPC(empty.scheduler_address) as scheduler,
    ):
        empty.sync(install, empty.scheduler)
        with pytest.raises(PlacementError, match=r"2 workers did not join .* gpu-0 has no node"):
            AdaptiveController(
                scheduler, StuckPlatform(), limits(2), 0, join_timeout=0.2
            ).start_minimum()

        @flow(
            task_runner=HeteroTaskRunner(ExistingCluster(address=scheduler.address, wait_seconds=3))
        )
        def waits():
            task(here, tags=["gpu"]).submit().result()

        with (
            AdaptiveController(
                scheduler, StuckPlatform("The quota is spent."), limits(0), 0, join_timeout=60
            ).running(),
            pytest.raises(PlacementError, match=r"GPU pool cannot grow\. The quota is spent"),
        ):
            waits()


def test_scaling_is_refused_at_once_where_others_start_the_workers(cluster):
    @flow(task_runner=cluster.runner())
    def scales():
        with pytest.raises(ScalingError, match="started by somebody else"):
            scale("gpu", 1)

    scales()


@pytest.mark.parametrize(
    ("pool", "n", "message"),
    [
        ("tpu", 1, "'cpu' or 'gpu'"),
        ("gpu", -1, "whole number"),
        ("gpu", 1.5, "whole number"),
        ("gpu", 1, "inside a flow"),
    ],
)
def test_bad_requests(pool, n, message):
    with pytest.raises(HeteroError, match=message):
        scale(pool, n)


@pytest.mark.parametrize("then", ["pass", "raise OSError('no driver')"], ids=["slow", "broken"])
def test_files_are_listed_while_the_gpu_worker_starts(prefect_api, tmp_path, then):
    pd.DataFrame({"a": [1, 2], "y": [0, 1]}).to_parquet(tmp_path / "rows.parquet")
    listed = tmp_path / "listed"
    waiting = f"import os, time\nwhile not os.path.exists({str(listed)!r}): time.sleep(0.05)"
    options = {"preload": [f"{waiting}\n{then}"]}
    block = LocalMixedCluster(cpu_workers=1, gpu_worker_options=options, wait_seconds=0)

    @flow(task_runner=HeteroTaskRunner(block))
    def run():
        frame = read_data.submit(tmp_path / "rows.parquet")
        frame.result(60)
        listed.touch()
        return then == "pass" and make_dmatrix.submit(frame, label="y").result().num_row()

    if then == "pass":
        assert run() == 2
    else:
        with pytest.raises(HeteroError, match="no driver"):
            run()
