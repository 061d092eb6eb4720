"""A run that is cancelled or killed leaves true states, free GPUs and nothing else."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import xgboost.dask
from distributed import get_client
from prefect import flow, task
from prefect import get_client as prefect_client
from prefect.exceptions import ObjectNotFound

from prefect_hetero import make_dmatrix, train_xgboost
from tests.failures.helpers import PARAMS, assert_clean, rows
from tests.support import REPOSITORY, wait_until
from tests.witness import task_states, this_run

STOPPED = {
    "rows": ["Completed"],
    "make_dmatrix": ["Completed"],
    "train_xgboost": ["Cancelled"],
    "nested": ["Cancelled"],
}


@pytest.fixture
def temporary():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def launch(prefect_api, tmp_path, temporary):
    """Start the endless flow in a process of its own."""
    started = []

    def start(*arguments):
        settings = {"PREFECT_API_URL": prefect_api, "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
        command = [sys.executable, "-m", "tests.failures.endless", tmp_path, *arguments]
        environment = {**os.environ, **settings, "TMPDIR": str(temporary)}
        started.append(psutil.Popen(command, cwd=REPOSITORY, env=environment))
        return started[-1]

    yield start
    for process in started:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()
        process.wait()


@pytest.fixture
def saved(cluster):
    cluster.block().save("endless", overwrite=True)
    return "hetero-existing-cluster/endless"


def in_full_swing(process, folder):
    wait_until(lambda: (folder / "spinning").exists() or process.poll(), "the flow to be busy", 120)
    assert process.poll() is None
    return (folder / "run").read_text()


def flow_state(run):
    with prefect_client(sync_client=True) as client:
        return client.read_flow_run(run).state.name


def assert_trains(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        matrix = make_dmatrix.submit(rows.submit(), label="y")
        return train_xgboost.submit(matrix, params=PARAMS, rounds=3).result()

    assert run().booster.num_boosted_rounds() == 3


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_stops_the_runs_work_and_no_other(cluster, saved, launch, tmp_path, blow):
    others = cluster.client.submit(np.arange, 5, pure=False)
    process = launch(saved)
    run = in_full_swing(process, tmp_path)
    process.send_signal(blow)
    assert process.wait(60) != 0
    assert others.result().sum() == 10
    others.release()
    assert_clean(cluster)
    wait_until(lambda: task_states(run) == STOPPED | {"after": ["Cancelled"]}, "true states")
    assert flow_state(run) == "Crashed"


def test_cancelling_through_prefect(cluster, saved, launch, tmp_path, prefect_api):
    def deployment():
        with suppress(ObjectNotFound):
            return client.read_deployment_by_name("endless/served")

    process = launch(saved, "serve")
    with prefect_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(wait_until(deployment, "the deployment", 120).id)
    run = in_full_swing(process, tmp_path)
    command = [sys.executable, "-m", "prefect", "flow-run", "cancel", run]
    subprocess.run(command, env={**os.environ, "PREFECT_API_URL": prefect_api}, check=True)
    wait_until(lambda: flow_state(run) == "Cancelled", "the flow run to be Cancelled")
    assert_clean(cluster)
    wait_until(lambda: STOPPED.items() <= task_states(run).items(), "true states")


def test_a_killed_flow_frees_the_gpus_for_the_next(cluster, saved, launch, tmp_path):
    process = launch(saved)
    run = in_full_swing(process, tmp_path)
    process.kill()
    assert_trains(cluster)
    assert_clean(cluster)
    wait_until(lambda: task_states(run) == STOPPED, "the workers to report true states")


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGKILL], ids=["sigterm", "sigkill"])
def test_a_local_cluster_ends_with_its_flow(launch, tmp_path, temporary, blow):
    shared_memory = set(os.listdir("/dev/shm"))
    process = launch()
    in_full_swing(process, tmp_path)
    children = process.children(recursive=True)
    mapped = {each.path for child in children for each in child.memory_maps()}
    assert len(children) >= 3
    process.send_signal(blow)

    def is_gone(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, children)), "the workers to exit")
    process.wait(60)
    # That one is shared by all of Dask, which purges what dead processes left in it.
    assert {path.name for path in temporary.iterdir()} <= {"dask-scratch-space"}
    assert not {f"/dev/shm/{name}" for name in set(os.listdir("/dev/shm")) - shared_memory} & mapped


def test_a_timeout_stops_training_and_nested_work(cluster):
    @task(tags=["gpu"], timeout_seconds=4)
    def stock(frame):
        matrix = xgboost.dask.DaskDMatrix(get_client(), frame[["a", "b"]], frame.y)
        xgboost.dask.train(get_client(), PARAMS, matrix, 10**6, verbose_eval=False)

    def spin():
        while True:
            time.sleep(0.05)

    def is_idle():
        return not any(
            cluster.client.run(lambda dask_worker: len(dask_worker.active_keys)).values()
        )

    nested = task(lambda: get_client().submit(spin).result(), name="nested", timeout_seconds=1)

    @flow(task_runner=cluster.runner())
    def run():
        frame = rows.submit()
        matrix = make_dmatrix.submit(frame, label="y")
        ours = train_xgboost.with_options(timeout_seconds=3)
        for submit in (
            lambda: ours.submit(matrix, params=PARAMS, rounds=10**6),
            lambda: stock.submit(frame),
            nested.submit,
        ):
            with pytest.raises(TimeoutError):
                submit().result()
            wait_until(is_idle, "the work to stop")
        assert train_xgboost.submit(matrix, params=PARAMS, rounds=2).result()
        return this_run()

    run_id = run()
    assert_clean(cluster)
    expected = {
        "rows": ["Completed"],
        "make_dmatrix": ["Completed"],
        "train_xgboost": ["Completed", "TimedOut"],
        "stock": ["TimedOut"],
        "nested": ["TimedOut"],
    }
    wait_until(lambda: task_states(run_id) == expected, "true states")
