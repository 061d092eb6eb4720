"""Processes that are slow, stopped or paused, and not dead."""

import ctypes
import logging
import os
import signal
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import dask
import numpy as np
import pytest
from distributed import get_client
from distributed.worker import thread_state
from prefect import flow, task
from prefect.context import get_run_context
from prefect.settings import PREFECT_API_URL, temporary_settings
from xgboost.core import XGBoostError

from prefect_hetero import HeteroError, make_dmatrix, seed_workers, train_xgboost
from prefect_hetero.diagnostics.monitor import news
from prefect_hetero.utils import waiting
from tests.clusters import ProcessCluster
from tests.failures.helpers import assert_clean, rows
from tests.failures.test_prefect_features import Relay
from tests.project.helpers import imported, write_files
from tests.support import wait_until
from tests.witness import complete_log, here, log_of, this_run

SILENCE = 4

on_cpu, on_gpu = task(here), task(here, tags=["gpu"])


@pytest.fixture(scope="module")
def cluster(prefect_api, tmp_path_factory):
    """A cluster whose workers have done their imports, during which they may be silent."""
    with ProcessCluster(tmp_path_factory.mktemp("cluster")) as running:

        @flow(task_runner=running.runner())
        def warm_up():
            return [on_cpu.submit(), on_gpu.submit()]

        warm_up()
        yield running


@pytest.fixture
def heard(caplog):
    """Wait until the run has told its user something."""
    news.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, news.name):
        yield lambda text: wait_until(lambda: text in caplog.text, repr(text))
    news.removeHandler(caplog.handler)


@contextmanager
def stopped(cluster, *names):
    for name in names:
        cluster.signal(name, signal.SIGSTOP)
    try:
        yield
    finally:
        for name in names:
            cluster.signal(name, signal.SIGCONT)


@contextmanager
def paused(cluster, name):
    """Lower the worker's threshold, so that Dask's own memory monitor pauses it."""
    (address,) = (at for at, found in cluster.workers().items() if found == name)

    def set_threshold(fraction, status):
        def apply(dask_worker):
            dask_worker.memory_manager.memory_pause_fraction = fraction

        def current():
            return cluster.client.scheduler_info(n_workers=-1)["workers"][address]["status"]

        cluster.client.run(apply, workers=[address])
        wait_until(lambda: current() == status, f"{name} to be {status}")

    set_threshold(0.001, "paused")
    try:
        yield
    finally:
        set_threshold(0.8, "running")


@contextmanager
def on_log(text, action):
    """Act when the flow logs this, as its own thread is waiting."""

    class Handler(logging.Handler):
        def emit(self, record):
            if text in record.getMessage():
                action()

    logger, handler = logging.getLogger("prefect.flow_runs"), Handler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def test_a_wait_does_not_count_a_stall():
    answers = iter([False, False, True])

    def is_done():
        return next(answers)

    stalls = iter([2, 0])
    assert waiting.wait_until(is_done, 1.5, sleep=lambda _: hold_the_gil(next(stalls)))


def test_the_time_in_which_the_flow_is_stalled_is_nobodys_silence(cluster, tmp_path):
    @task(tags=["gpu"])
    def wait_for_go():
        (tmp_path / "started").touch()
        return wait_until((tmp_path / "go").exists, "leave to go on")

    @flow(task_runner=cluster.runner(silence_seconds=SILENCE))
    def run():
        future = wait_for_go.submit()
        wait_until((tmp_path / "started").exists, "the task to start")
        # A ping is under way when the stall begins, and the last heartbeats are old when it ends.
        with stopped(cluster, "scheduler", "gpu-0"):
            time.sleep(0.7)
            hold_the_gil(SILENCE + 1)
            cluster.signal("scheduler", signal.SIGCONT)
            time.sleep(0.7)
        (tmp_path / "go").touch()
        return future.result()

    assert run()


@pytest.mark.timeout(300)
def test_a_training_outlasts_stalls_that_are_longer_than_dasks_timeouts(cluster, tmp_path):
    def gradients(scores, matrix):
        (tmp_path / "started").touch()
        wait_until((tmp_path / "go").exists, "leave to go on", 200)
        return scores - matrix.get_label(), np.ones_like(scores)

    @flow(task_runner=cluster.runner())
    def run():
        matrix = make_dmatrix.submit(rows.submit(), label="y")
        model = train_xgboost.submit(matrix, objective=gradients, rounds=3)
        wait_until((tmp_path / "started").exists, "the training to start")
        with stopped(cluster, "gpu-0"):
            beside = on_cpu.submit()
            time.sleep(4)
            # A plain function runs in the scheduler's event loop, and so blocks it.
            cluster.client.run_on_scheduler(lambda: time.sleep(31))
        hold_the_gil(31)
        (tmp_path / "go").touch()
        return model.result().booster.num_boosted_rounds(), beside.result(), this_run()

    rounds, worker, run_id = run()
    assert (rounds, worker) == (3, "cpu-0")
    wait_until(lambda: "is silent. The run waits for it" in log_of(run_id), "the logged wait")
    assert_clean(cluster)


class SlowToLoad:
    """An objective that holds up the rank on gpu-1, before that joins the others."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        vars(self).update(state)
        if str(getattr(thread_state, "key", "")).startswith("train_xgboost_rank"):
            (self.folder / here()).touch()
            if here() == "gpu-1":
                wait_until((self.folder / "go").exists, "leave to go on")

    def __call__(self, scores, matrix):
        return scores - matrix.get_label(), np.ones_like(scores)


def test_a_rank_that_is_frozen_while_it_waits_for_its_peer_still_trains(start_cluster, tmp_path):
    cluster = start_cluster(gpu=2)

    @flow(task_runner=cluster.runner())
    def run():
        matrix = make_dmatrix.submit(rows.submit(), label="y")
        model = train_xgboost.submit(matrix, objective=SlowToLoad(tmp_path), rounds=3)
        wait_until(lambda: len(list(tmp_path.glob("gpu-*"))) == 2, "the ranks to start")
        for _ in range(10):
            with stopped(cluster, "gpu-0"):
                time.sleep(0.05)
            time.sleep(0.05)
        (tmp_path / "go").touch()
        return model.result().booster.num_boosted_rounds()

    assert run() == 3
    # XGBoost's tracker aborts its process if a rank leaves while they connect.
    assert sorted(cluster.workers().values()) == ["cpu-0", "gpu-0", "gpu-1"]
    assert_clean(cluster)


def test_a_broken_connection_between_ranks_costs_an_attempt(cluster, tmp_path):
    @flow(task_runner=cluster.runner())
    def run(breaks):
        def gradients(scores, matrix):
            if (count := len(list(tmp_path.iterdir()))) < breaks:
                (tmp_path / str(count)).touch()
                raise XGBoostError("[socket.h:79|00:00:00]: recv Interrupted system call")
            return scores - matrix.get_label(), np.ones_like(scores)

        matrix = make_dmatrix.submit(rows.submit(), label="y")
        return train_xgboost.submit(matrix, objective=gradients, rounds=3).result()

    assert run(1).booster.num_boosted_rounds() == 3
    with pytest.raises(HeteroError, match=r"Interrupted system call.* 4 times.* reach each other"):
        run(100)


def test_a_silent_scheduler_is_named_and_no_worker_is_blamed(cluster):
    seen = []

    @flow(task_runner=cluster.runner(silence_seconds=SILENCE))
    def run():
        seen.append(this_run())
        first = on_gpu.submit()
        first.wait()
        with stopped(cluster, "scheduler"):
            on_gpu.submit(wait_for=[first]).result()

    with pytest.raises(HeteroError, match=f"scheduler at {cluster.address} .* silent for over 4 s"):
        run()
    wait_until(lambda: "is silent. The run waits for it" in log_of(seen[0]), "the logged wait")
    assert_clean(cluster)


def test_a_run_that_waits_for_its_scheduler_says_so(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        with on_log("Waiting for the Dask scheduler", wake), stopped(cluster, "scheduler"):
            return on_cpu.submit().result()

    def wake():
        cluster.signal("scheduler", signal.SIGCONT)

    assert run() == "cpu-0"


def test_connections_outlast_dasks_own_limit_on_a_stalled_peer(cluster, heard):
    """Linux closes a connection whose data is left unread for this long. Dask allows no less."""

    @flow(task_runner=cluster.runner())
    def run():
        size = task(lambda data: len(data), name="size")
        size.submit(b"").wait()
        client = get_run_context().task_runner.client
        with stopped(cluster, "scheduler"):
            future, until = size.submit(os.urandom(2**19)), time.monotonic() + 14
            with pytest.warns(UserWarning, match="large graph"):
                in_graph = client.submit(len, os.urandom(2**25))
            heard("is silent. The run waits for it for up to 180 s")
            wait_until(lambda: time.monotonic() > until, "Dask's limit to pass")
        return future.result(), in_graph.result()

    with dask.config.set({"distributed.comm.timeouts.tcp": "11s"}):
        assert run() == (2**19, 2**25)


def test_a_worker_that_was_frozen_during_the_upload_still_gets_the_code(cluster, tmp_path):
    files = {
        "late_module.py": "WORD = 'found'",
        "late_steps.py": """
            from prefect import task

            @task(tags=["gpu"])
            def word():
                import late_module
                return late_module.WORD
        """,
    }

    @flow(task_runner=cluster.runner(silence_seconds=SILENCE))
    def run():
        on_cpu.submit().wait()
        with imported(write_files(tmp_path, files), "late_steps") as steps:
            with stopped(cluster, "gpu-0"):
                assert steps.word.with_options(tags=["cpu"]).submit().result() == "found"
            wait_until(has_code, "the code to arrive")
            return steps.word.submit().result(), this_run()

    def has_code():
        plugins = cluster.client.run(lambda dask_worker: set(dask_worker.plugins))
        return len({frozenset(names) for names in plugins.values()}) == 1

    word, run_id = run()
    assert word == "found"
    wait_until(lambda: "Waiting for up to 4 s for an answer" in log_of(run_id), "the logged wait")


def test_a_worker_that_dies_while_it_is_given_a_plugin_does_not_fail_the_run(cluster):
    cluster.add_worker("cpu-1")

    @flow(task_runner=cluster.runner())
    def run():
        get_run_context().task_runner.client  # noqa: B018
        cluster.signal("cpu-1", signal.SIGSTOP)
        seed_workers(1)
        return on_cpu.submit().result()

    try:
        with on_log("for an answer", lambda: cluster.kill("cpu-1")):
            assert run() == "cpu-0"
    finally:
        if "cpu-1" in cluster.processes:
            cluster.kill("cpu-1")


def test_a_task_waits_for_a_paused_worker_and_the_log_says_so(cluster, heard):
    @flow(task_runner=cluster.runner())
    def run():
        with paused(cluster, "cpu-0"):
            future = on_cpu.submit()
            heard("Dask has paused the worker cpu-0, which is short of memory. The run waits")
        return future.result(), this_run()

    worker, run_id = run()
    assert worker == "cpu-0"
    wait_until(lambda: "Dask has paused the worker cpu-0" in log_of(run_id), "the logged wait")


@pytest.mark.parametrize("when", ["before the task", "before its nested work"])
def test_the_wait_for_a_paused_worker_has_a_limit(cluster, tmp_path, when):
    @task(tags=["gpu"])
    def nested():
        (tmp_path / "started").touch()
        wait_until((tmp_path / "go").exists, "leave to go on")
        return get_client().submit(here, pure=False).result()

    @flow(task_runner=cluster.runner(silence_seconds=SILENCE))
    def run():
        if when == "before its nested work":
            future = nested.submit()
            wait_until((tmp_path / "started").exists, "the task to start")
        with paused(cluster, "gpu-0"):
            (tmp_path / "go").touch()
            (future if when == "before its nested work" else nested.submit()).result()

    with pytest.raises(HeteroError, match=r"needs the worker gpu-0, .* paused for over 4 s"):
        run()
    assert_clean(cluster)


def test_the_queue_for_a_gpu_that_is_paused_but_working_has_no_limit(cluster, heard, tmp_path):
    @task(tags=["gpu"])
    def long_task():
        (tmp_path / "started").touch()
        wait_until((tmp_path / "go").exists, "leave to go on")

    @flow(task_runner=cluster.runner(silence_seconds=SILENCE))
    def run():
        long_task.submit()
        wait_until((tmp_path / "started").exists, "the task to start")
        with paused(cluster, "gpu-0"):
            future, until = on_gpu.submit(), time.monotonic() + SILENCE + 1.5
            heard("The run's next tasks wait for those that are running")
            wait_until(lambda: time.monotonic() > until, "the limit to pass")
        (tmp_path / "go").touch()
        return future.result()

    assert run() == "gpu-0"


def test_a_workers_first_task_waits_for_an_api_that_is_away(cluster, prefect_api, heard):
    server = urlsplit(prefect_api)
    relays = [Relay((server.hostname, server.port))]
    port = relays[0].server_address[1]

    @flow(task_runner=cluster.runner())
    def run():
        on_cpu.submit().wait()
        relays[0].close()
        try:
            future = on_gpu.submit()
            heard("The worker gpu-0 waits for up to 180 s for the Prefect API")
        finally:
            relays.append(Relay(relays[0].target, port))
        return future.result(), this_run()

    try:
        with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{port}/api"}):
            worker, run_id = run()
        assert worker == "gpu-0"
        assert "for the Prefect API" in complete_log(run_id, "here")
    finally:
        relays[-1].close()
