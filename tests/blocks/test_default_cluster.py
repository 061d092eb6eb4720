"""The cluster that a run starts on its own machine, as a user's first flow meets it."""

import signal
import threading
from functools import partial

import dask
import pandas as pd
import pytest
import xgboost
from distributed import get_worker
from prefect import flow, task
from prefect_dask import get_dask_client

from prefect_hetero import (
    HeteroTaskRunner,
    LocalMixedCluster,
    Model,
    read_data,
    split_data,
    write_data,
)
from prefect_hetero.flows import train_flow
from tasks.generated import generate
from tests.data.helpers import command
from tests.support import wait_until
from tests.witness import log_of, pool


@pytest.fixture
def rows(prefect_api, tmp_path):
    generate(tmp_path / "rows", files=3, rows=400, features=4)
    return str(tmp_path / "rows")


@task
def count(frame):
    """Return the rows, the pool that this task's own Dask work ran in, and the task's worker."""
    return len(frame.compute()), dask.delayed(pool)().compute(), get_worker().name


def test_tasks_compute_split_and_write(rows, tmp_path):
    @flow(task_runner=HeteroTaskRunner())
    def run():
        with get_dask_client() as client:
            assert client.submit(pool).result() == "cpu"
        frame = read_data.submit(rows)
        for tag in ("cpu", "gpu"):
            assert count.with_options(tags=[tag]).submit(frame).result()[:2] == (1200, tag)
        for name, half in zip("ab", split_data.submit(frame, test=0.25).result(), strict=True):
            write_data.submit(half, str(tmp_path / name)).result()

    run()
    train, test = (pd.read_parquet(tmp_path / name) for name in "ab")
    assert len(test) == pytest.approx(300, abs=50)
    assert sorted([*train.x0, *test.x0]) == sorted(pd.read_parquet(rows).x0)


def test_workers_that_start_later_compute_too(rows):
    empty = LocalMixedCluster(cpu_workers=0, max_cpu_workers=1, gpu_workers=0, max_gpu_workers=1)

    @flow(task_runner=HeteroTaskRunner(empty))
    def run():
        frame = read_data.submit(rows)
        counts = [count.with_options(tags=[tag]).submit(frame) for tag in ("cpu", "gpu")]
        return [each.result() for each in counts]

    assert run() == [(1200, "cpu", "cpu-0"), (1200, "gpu", "gpu-0")]


def test_checkpoints_are_written_though_the_cpu_pool_starts_empty(rows, tmp_path):
    out = tmp_path / "model"
    growing = LocalMixedCluster(cpu_workers=0, max_cpu_workers=2, gpu_workers=1)
    train = partial(train_flow, rows, "label", str(out), params={"max_depth": 2}, cluster=growing)
    ended = threading.Event()

    def checkpoints():
        return [int(file.stem.partition("-")[2]) for file in out.glob("checkpoints/round-*.ubj")]

    def press_ctrl_c():
        try:
            wait_until(lambda: checkpoints() or ended.is_set(), "a checkpoint", seconds=90)
        finally:
            if not ended.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_ctrl_c).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            train(rounds=10**6)
    finally:
        ended.set()

    reached = max(checkpoints())
    run = train(rounds=reached + 3, resume=True)["run"]["id"]
    wait_until(lambda: f"checkpoint at round {reached}." in log_of(run), "the resumption")
    assert Model.load(out).booster.num_boosted_rounds() == reached + 3


def test_the_predict_command_needs_no_cluster(rows, tmp_path):
    frame = pd.read_parquet(rows)
    features = frame[["x0", "x1", "x2"]]
    booster = xgboost.train({}, xgboost.DMatrix(features, frame["label"]), 3)
    booster.save_model(model := tmp_path / "model.ubj")
    code, printed = command("predict", model, rows, "--out", tmp_path / "scores")
    assert code == 0, printed
    scores = pd.read_parquet(tmp_path / "scores")["prediction"]
    assert list(scores) == pytest.approx(list(booster.inplace_predict(features)), abs=1e-6)
