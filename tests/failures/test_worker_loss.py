"""Workers and schedulers that die or freeze under ordinary tasks."""

import os
import signal
import socket
import threading

import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import get_client, wait
from prefect import flow, task

from prefect_hetero import (
    ExistingCluster,
    HeteroError,
    HeteroTaskRunner,
    PlacementError,
    make_dmatrix,
    read_data,
)
from tests.failures.helpers import assert_clean, die, first_time, table
from tests.support import wait_until
from tests.witness import here, log_of, task_states, this_run


@pytest.mark.parametrize("stage", ["reading", "shuffling"])
def test_a_killed_cpu_worker_costs_no_rows(start_cluster, tmp_path, stage):
    cluster = start_cluster(cpu=2, gpu=1)
    whole = table().assign(id=range(4000))
    for n in range(8):
        whole[n::8].to_parquet(tmp_path / f"{n}.parquet", index=False)

    def trap(part, when, partition_info=None):
        is_due = when == stage and partition_info and partition_info["number"] == 5
        if is_due and first_time(tmp_path / "killed"):
            die()
        return part

    @task
    def mix(frame):
        frame = frame.map_partitions(trap, "reading", meta=frame._meta)
        frame = frame.shuffle("id", shuffle_method="p2p")
        return frame.map_partitions(trap, "shuffling", meta=frame._meta)

    collect = task(lambda frame: sorted(frame.compute().id), name="collect", tags=["gpu"])

    @flow(task_runner=cluster.runner())
    def run():
        frame = read_data.submit(str(tmp_path / "*.parquet"), files_per_partition=1)
        return collect.submit(mix.submit(frame)).result()

    assert run() == list(range(4000))
    assert len(cluster.workers()) == 2
    assert_clean(cluster)


def test_a_lost_result_fails_if_its_input_has_failed_since(start_cluster, tmp_path):
    cluster = start_cluster(cpu=3, gpu=0)

    def works_once():
        if not first_time(tmp_path / "ran"):
            raise ValueError("not again")
        return 1

    @task
    def lose_in_turn():
        client = get_client()
        pids = client.run(os.getpid)
        first, second = (at for at, pid in pids.items() if pid != os.getpid())
        on_first, on_second = (
            {"workers": [at], "allow_other_workers": True, "pure": False} for at in (first, second)
        )
        source = client.submit(works_once, **on_first)
        wait(source)
        near = client.submit(abs, source, **on_second)
        far = client.submit(abs, client.submit(abs, source, **on_second), **on_second)
        wait([near, far])
        # The source is lost only if the second worker gives up its copy.
        client.run_on_scheduler(
            lambda dask_scheduler, key: dask_scheduler.request_remove_replicas(
                second, [key], stimulus_id="test"
            ),
            key=source.key,
        )
        os.kill(pids[first], signal.SIGKILL)
        wait_until(lambda: source.status == "error", "the source to fail")
        assert near.status == far.status == "finished"
        os.kill(pids[second], signal.SIGKILL)
        wait_until(lambda: near.status == far.status == "error", "the lost results to fail")
        return [str(future.exception()) for future in (near, far)]

    @flow(task_runner=cluster.runner())
    def run():
        return lose_in_turn.submit().result()

    assert run() == ["not again"] * 2
    assert_clean(cluster)


def test_finished_tasks_do_not_run_again_and_the_interrupted_one_does(start_cluster, tmp_path):
    cluster = start_cluster(cpu=1, gpu=0)

    @task
    def append(n):
        with open(tmp_path / "lines", "a") as file:
            print(n, file=file)
        return n

    @task
    def tenth(earlier):
        if first_time(tmp_path / "killed"):
            die()
        return sum(earlier), here()

    @flow(task_runner=cluster.runner())
    def run():
        last = tenth.submit(append.map(range(9)))
        wait_until(lambda: not cluster.workers(), "the worker to die")
        cluster.add_worker("cpu-1")
        return last.result(), this_run()

    result, run_id = run()
    assert result == (36, "cpu-1")
    assert sorted((tmp_path / "lines").read_text().split()) == list("012345678")
    wait_until(lambda: "starting again (attempt 2)" in log_of(run_id), "the log to say so")
    done = {"append": ["Completed"] * 9, "tenth": ["Completed"]}
    wait_until(lambda: task_states(run_id) == done, "true states")


def test_a_task_that_kills_every_worker_is_given_up(start_cluster):
    cluster = start_cluster(cpu=5, gpu=0)
    seen = []

    @flow(task_runner=cluster.runner())
    def run():
        seen.append(this_run())
        return task(die, retries=5).submit().result()

    with pytest.raises(HeteroError, match=r"worker running this task died 4 times, last cpu-\d"):
        run()
    wait_until(lambda: task_states(seen[0]) == {"die": ["Crashed"]}, "the task run to be Crashed")
    assert len(cluster.workers()) == 1
    assert_clean(cluster)


def test_a_gpu_task_goes_on_to_another_gpu_until_the_pool_is_gone(start_cluster, tmp_path):
    cluster = start_cluster(cpu=1, gpu=2)

    @task(tags=["gpu"], retries=1)
    def unlucky():
        if first_time(tmp_path / "killed"):
            die()
        return here()

    @flow(task_runner=cluster.runner(wait_seconds=1))
    def run():
        assert unlucky.submit().result().startswith("gpu")
        task(die, tags=["gpu"]).submit().result()

    with pytest.raises(PlacementError, match=r"none joined within 1 s.*1 CPU worker and 0 GPU"):
        run()
    assert_clean(cluster)


def test_a_frozen_worker_fails_the_run_and_the_cluster_serves_the_next(start_cluster, tmp_path):
    cluster = start_cluster(cpu=1, gpu=1)
    seen = []

    @task(tags=["cpu"])
    def on_the_gpu_pool():
        make_dmatrix(table(), label="y")

    @task(tags=["gpu"])
    def freeze():
        signal.raise_signal(signal.SIGSTOP)

    @flow(task_runner=cluster.runner(silence_seconds=5))
    def run(work):
        seen.append(this_run())
        return work.submit().result()

    with pytest.raises(HeteroError, match=r"gpu-0 .* silent for over 5 s"):
        run(freeze)
    wait_until(lambda: task_states(seen[0]) == {"freeze": ["Crashed"]}, "a true state")
    # It is still frozen, but this run has no need of it.
    assert run(task(here)) == "cpu-0"
    with pytest.raises(HeteroError, match=r"gpu-0 has been silent for over 5 s"):
        run(on_the_gpu_pool)
    cluster.signal("gpu-0", signal.SIGCONT)
    assert_clean(cluster)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_scheduler_is_named(start_cluster, tmp_path, blow):
    cluster = start_cluster(cpu=1, gpu=0)
    seen = []

    @task
    def busy():
        (tmp_path / "started").touch()
        wait_until(lambda: False, "ever", 120)

    @flow(task_runner=cluster.runner(silence_seconds=5))
    def run():
        seen.append(this_run())
        future = busy.submit()
        wait_until((tmp_path / "started").exists, "the task to start")
        cluster.signal("scheduler", blow)
        future.result()

    with pytest.raises(HeteroError, match=cluster.address):
        run()
    wait_until(lambda: task_states(seen[0]) == {"busy": ["Crashed"]}, "a true state")


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "mute"])
def test_a_scheduler_that_was_never_there_is_named(prefect_api, listens):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"tcp://127.0.0.1:{port.getsockname()[1]}"

        @flow(task_runner=HeteroTaskRunner(ExistingCluster(address=address, wait_seconds=1)))
        def run():
            task(here).submit()

        with pytest.raises(HeteroError, match=f"Could not connect .* {address}"):
            run()


class TwoPartError(Exception):
    """It pickles, but does not unpickle."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_any_error_arrives_with_its_traceback(cluster):
    def blow_up(kind):
        if kind == "locked":
            raise ValueError("cannot travel", threading.Lock())
        raise TwoPartError("this", "that") if kind == "two-part" else KeyError("plain")

    @task
    def nested(kind):
        frame = dd.from_pandas(pd.DataFrame({"n": [1]}))
        return frame.map_partitions(lambda _: blow_up(kind), meta=frame._meta).compute()

    submitted = task(lambda kind: get_client().submit(blow_up, kind).result(), name="submitted")

    @flow(task_runner=cluster.runner())
    def run():
        words = {"locked": "cannot travel", "two-part": "this and that", "plain": "plain"}
        for kind, text in words.items():
            for work in (task(blow_up), nested, submitted):
                with pytest.raises(Exception, match=text) as caught:
                    work.submit(kind).result()
                assert "blow_up" in str(caught.getrepr())
        ignored = task(blow_up).submit("locked")
        ignored.wait()
        return ignored

    state = run(return_state=True)
    assert state.is_failed()
    assert "1/1 states failed" in state.message
    assert_clean(cluster)


def test_an_input_that_cannot_be_unpickled_fails_only_the_work_that_needs_it(cluster):
    class Unopenable:
        def __reduce__(self):
            return int, ("this is no number",)

    @task(tags=["gpu"])
    def move(make):
        client = get_client()
        made = client.submit(lambda: make(), workers=["gpu-0"], pure=False)
        return client.submit(lambda value: value + 1, made, workers=["gpu-1"]).result()

    @flow(task_runner=cluster.runner())
    def run():
        with pytest.raises(ValueError, match="this is no number"):
            move.submit(Unopenable).result()
        return move.submit(int).result()

    assert run() == 1
    assert_clean(cluster)
