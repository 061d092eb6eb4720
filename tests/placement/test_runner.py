"""Prefect's own features keep working under the runner."""

import asyncio
import threading
import time

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import prefect
import pytest
from distributed import Event, LocalCluster, get_client, get_worker
from prefect import allow_failure, flow, task, unmapped
from prefect.futures import as_completed, wait
from prefect.runtime import flow_run, task_run
from prefect.utilities.annotations import quote
from prefect_dask import DaskTaskRunner

from prefect_hetero import HeteroError, HeteroTaskRunner, PlacementError, placement_report
from tests.support import wait_until
from tests.witness import complete_log, here, log_of, pool, task_states, this_run

on_cpu, on_gpu = task(pool, name="on_cpu", tags=["cpu"]), task(pool, name="on_gpu", tags=["gpu"])
untagged = task(pool, name="untagged")


@task
def fail():
    raise KeyError("boom")


def test_tagged_tasks_land_on_their_pool_in_every_run(cluster):
    @flow(task_runner=HeteroTaskRunner(address=cluster.address))
    def run():
        with prefect.tags("gpu", "nightly"):
            ambient = [untagged.submit(), on_cpu.submit()]
        with dask.annotate(resources={"GPU": 1}):
            annotated = untagged.submit()
        optioned = on_cpu.with_options(tags=["dask-resource:GPU=1"]).submit()
        futures = [
            on_cpu.submit(),
            on_gpu.submit(),
            untagged.submit(),
            *ambient,
            annotated,
            optioned,
        ]
        return [future.result() for future in futures]

    for _ in range(6):
        assert run() == ["cpu", "gpu", "cpu", "gpu", "cpu", "gpu", "gpu"]


def test_mapped_tasks_run_in_order_and_each_has_its_own_outcome(cluster):
    @task
    def stamp(index):
        if index == 5:
            raise ValueError("five")
        # Too large for the scheduler to push to the flow.
        return time.monotonic(), index, bytes(10**5 if index == 9 else 0)

    @flow(task_runner=cluster.runner())
    def run():
        return [[each.result(raise_on_failure=False) for each in stamp.map(range(20))]]

    [results] = run()
    assert str(results.pop(5)) == "five"
    assert [index for _, index, _ in sorted(results)] == [*range(5), *range(6, 20)]
    assert len(results[8][2]) == 10**5


def test_dasks_profiler_sees_a_tasks_body_and_not_prefects_engine(cluster, tmp_path):
    def is_seen(*_):
        return threading.get_ident() in get_worker().active_threads

    def in_engine(*_):
        (tmp_path / "seen").write_text(str(is_seen()))

    @flow(task_runner=cluster.runner())
    def run():
        return task(is_seen, on_completion=[in_engine]).submit().result()

    assert run()
    assert (tmp_path / "seen").read_text() == "False"


def test_a_large_array_that_changes_between_maps_arrives_as_it_then_is(cluster):
    last = task(lambda index, array: array[-1], name="last")

    @flow(task_runner=cluster.runner())
    def run():
        array, futures = np.zeros(2**18), []
        for array[-1] in (1, 2):
            futures += last.map(range(3), unmapped(array))
        halves = [*np.r_[np.zeros(2**18), np.ones(2**18)].reshape(2, -1)] * 3
        return [each.result() for each in (*futures, *last.map(range(6), halves))]

    assert run() == [1, 1, 1, 2, 2, 2, 0, 1, 0, 1, 0, 1]


def test_map_wait_for_and_annotations(cluster, tmp_path):
    echo = task(lambda *values: values, name="echo", tags=["gpu"])
    write = task(lambda: (tmp_path / "done").touch(), name="write")
    check = task(lambda: (tmp_path / "done").exists(), name="check", tags=["gpu"])
    pair = task(lambda a, b: (a, b), name="pair")

    @flow(task_runner=cluster.runner())
    def run():
        assert check.submit(wait_for=[write.submit()]).result()
        mapped = pair.map([on_gpu.submit(), 2], unmapped([on_cpu.submit()]))
        assert mapped.result() == [("gpu", ["cpu"]), (2, ["cpu"])]
        assert len(list(as_completed(mapped))) == len(wait(mapped, timeout=30).done) == 2
        failed = fail.submit()
        quoted, error = echo.submit(quote([1]), allow_failure(failed)).result()
        assert (quoted, type(error)) == ([1], KeyError)
        blocked = pair.submit(1, pair.submit(1, failed))
        with pytest.raises(KeyError, match="boom"):
            blocked.result()
        assert blocked.state.name == "NotReady"

    run()


def test_tasks_that_share_a_large_argument_each_get_their_own_copy(cluster):
    @task
    def spoil(array, frame, text):
        seen = float(array.sum()), float(frame.n.sum()), len(text)
        array[:] = frame.loc[:, "n"] = -1
        return seen

    @flow(task_runner=cluster.runner())
    def run():
        array, text, futures = np.ones(2**18), "x" * 2**21, []
        frame = task(lambda: pd.DataFrame({"n": np.ones(2**18)}), name="frame").submit()
        for n in range(8):
            array[-1] = 1 + n // 4
            futures.append(spoil.submit(array, frame, text))
        seen = [future.result() for future in futures]
        sizes = cluster.client.run_on_scheduler(
            lambda dask_scheduler: [
                round(len(value) / 2**20)
                for run in dask_scheduler.plugins["prefect-hetero-run-store"]._runs.values()
                for value in run.shared.values()
            ]
        )
        return seen, sizes.count(2)

    # Two versions of the array, and the text, went to the scheduler to be shared.
    assert run() == ([(2**18 + n // 4, 2**18, 2**21) for n in range(8)], 3)


def test_async_tasks_retries_and_context(cluster):
    @task(tags=["gpu", "nightly"], retries=2)
    async def flaky():
        await asyncio.sleep(0)
        if task_run.run_count < 3:
            raise OSError("not yet")
        nested = get_client().submit(pool, pure=False).result()
        return nested, sorted(task_run.tags), flow_run.flow_name, flow_run.parameters

    @flow(task_runner=cluster.runner(), name="named")
    async def run(day):
        return flaky.submit().result(), this_run()

    result, run_id = asyncio.run(run("monday"))
    assert result == ("gpu", ["gpu", "nightly"], "named", {"day": "monday"})
    wait_until(lambda: task_states(run_id) == {"flaky": ["Completed"]}, "the state on the server")


def test_a_subflow_shares_the_cluster_and_its_data(cluster):
    @task(tags=["gpu"])
    def persist():
        return dd.from_pandas(pd.DataFrame({"n": range(10)}), npartitions=2).persist()

    total = task(lambda frame: int(frame.n.sum().compute()), name="total")

    @flow(task_runner=cluster.runner())
    def child():
        return persist.submit().result()

    @flow(task_runner=cluster.runner())
    def parent():
        frame = child()
        return total.submit(frame).result(), len(frame)

    assert parent() == (45, 10)


def test_an_unplaceable_task_is_a_failed_task_run_and_blocks_only_its_dependents(cluster):
    two = task(pool, name="two", tags=["dask-resource:GPU=2"], retries=3)
    recover = task(lambda error: type(error).__name__, name="recover")

    @flow(task_runner=cluster.runner(wait_seconds=0.5))
    def run():
        refused = two.submit()
        blocked, recovered = on_gpu.submit(refused), recover.submit(allow_failure(refused))
        for future in (refused, blocked):
            with pytest.raises(
                PlacementError, match=r"'two'.*GPU=2.*gpu-0 \(GPU=1\).*dask cuda worker"
            ):
                future.result()
        assert recovered.result() == "PlacementError"
        return this_run()

    run_id = run()
    expected = {"two": ["Failed"], "on_gpu": ["NotReady"], "recover": ["Completed"]}
    wait_until(lambda: task_states(run_id) == expected, f"the states {expected}")


def test_a_flow_that_returns_an_unplaceable_task_fails(cluster):
    @flow(task_runner=cluster.runner(wait_seconds=0, tag_resources={"big": {"MEMORY": 1e12}}))
    def run():
        return untagged.with_options(tags=["big"]).submit()

    assert run(return_state=True).is_failed()


def test_bad_tags_and_arguments_fail_at_submit(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        with pytest.raises(PlacementError, match="contradict"):
            untagged.with_options(tags=["cpu", "gpu"]).submit()
        with pytest.raises(HeteroError, match=r"'untagged'.*cannot be pickled"):
            untagged.submit(threading.Lock())
        with pytest.raises(HeteroError, match="result must be pickled"):
            task(lambda: get_client(), name="leak").submit().result()

    run()


def test_a_direct_call_runs_in_the_flow_and_is_warned_of(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        task(lambda: None, name="plain")()
        return task(lambda: threading.get_ident(), name="direct", tags=["gpu"])(), this_run()

    thread, run_id = run()
    assert thread == threading.get_ident()
    log = wait_until(lambda: "Finished" in (text := log_of(run_id)) and text, "the log")
    assert "'direct' has a placement tag, but was called directly" in log
    assert "'plain' has" not in log


def test_a_flow_that_ends_well_waits_for_the_tasks_that_it_left(cluster, tmp_path):
    @task
    def slow():
        Event("left-running").wait(60)
        (tmp_path / "done").touch()

    @flow(task_runner=cluster.runner())
    def run():
        with pytest.raises(TimeoutError):
            slow.submit().result(timeout=0.1)
        threading.Timer(1, Event("left-running", cluster.client).set).start()

    run()
    assert (tmp_path / "done").exists()


def test_the_cluster_parameter_wins_and_the_report_says_where_work_ran(cluster):
    cluster.block().save("for-this-run", overwrite=True)

    @task(tags=["gpu"])
    def fan_out():
        return get_client().gather(get_client().map(pool, range(5), pure=False))

    @flow(task_runner=HeteroTaskRunner("hetero-existing-cluster/never-saved"))
    def run(cluster=None):
        fan_out.submit(wait_for=[on_cpu.submit()]).result()
        return placement_report()

    for choice in (cluster.block(), "hetero-existing-cluster/for-this-run"):
        report = run(choice)
        rows = [(row.task, row.pool, row.cpu_steps, row.gpu_steps) for row in report.tasks]
        assert rows == [("on_cpu", "cpu", 0, 0), ("fan_out", "gpu", 0, 5)]
        assert "has no GPU" in report.warnings[0]
    with pytest.raises(HeteroError, match="never-saved"):
        run("some/other-meaning")


def test_a_queue_of_gpu_tasks_is_logged_once_and_hides_no_task_that_cannot_run(cluster, tmp_path):
    @task(tags=["gpu"])
    def held(_):
        wait_until((tmp_path / "go").exists, "the signal")

    @flow(task_runner=cluster.runner(wait_seconds=1))
    def run():
        futures = held.map(range(6))
        try:
            with pytest.raises(PlacementError, match="SSD"):
                task(here, tags=["dask-resource:SSD=1"]).submit().result(timeout=60)
            futures += held.map(range(2))
            wait_until(lambda: "held is waiting" in log_of(this_run()), "the notice", pause=0.25)
        finally:
            (tmp_path / "go").touch()
        futures.result()
        return this_run()

    log = complete_log(run(), "held")
    assert log.count("held is waiting") == log.count("gpu-0 has no GPU") == 1


def test_require_gpu_refuses_a_stand_in(cluster):
    @flow(task_runner=cluster.runner(require_gpu=True))
    def run():
        assert on_cpu.submit().result() == "cpu"
        on_gpu.submit().result()

    with pytest.raises(HeteroError, match=r"require_gpu=True.*has no GPU"):
        run()


def test_the_arguments_of_dask_task_runner_keep_their_meaning(prefect_api, tmp_path):
    runner = HeteroTaskRunner(
        cluster_class="distributed.LocalCluster",
        cluster_kwargs={"n_workers": 0, "processes": False, "dashboard_address": "127.0.0.1:0"},
        adapt_kwargs={"minimum": 0, "maximum": 1, "interval": "100ms"},
        client_kwargs={"name": "mine"},
        performance_report_path=str(tmp_path / "report.html"),
    )
    assert isinstance(runner, DaskTaskRunner)
    assert runner.duplicate() == runner

    @flow(task_runner=runner)
    def run():
        client = prefect.context.get_run_context().task_runner.client
        return task(here).submit().result(), client.id, client.cluster

    worker, client_id, made = run()
    assert (worker, "mine" in client_id, made.status.name) == (0, True, "closed")
    assert list(tmp_path.glob("report*.html"))


def test_a_live_cluster_of_gpu_workers_serves_both_pools_and_stays_open(prefect_api):
    options = {"processes": False, "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=1, resources={"GPU": 1}, **options) as live:

        @flow(task_runner=HeteroTaskRunner(live))
        def run():
            nested = task(lambda: dask.delayed(here)().compute(), name="nested")
            return [
                nested.with_options(tags=[t]).submit().result() for t in ("cpu", "gpu")
            ], this_run()

        workers, run_id = run()
        assert (workers, live.status.name) == ([0, 0], "running")
    wait_until(lambda: "serve as both pools" in log_of(run_id), "the log to say so")
