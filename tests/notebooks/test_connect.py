"""`connect` in this process, on the shared cluster."""

import importlib
import json
import socket
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import Event, LocalCluster
from prefect import flow, get_client, task
from prefect.client.schemas.filters import ArtifactFilter
from prefect.context import FlowRunContext
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect_dask import get_dask_client

from prefect_hetero import (
    HeteroError,
    ScalingError,
    connect,
    load_once,
    make_dmatrix,
    offload,
    placement_report,
    pool_size,
    predict,
    publish_model_card,
    read_data,
    scale,
    train_xgboost,
    write_data,
    write_report,
)
from tests.examples.trips import PAID, write_trips
from tests.support import wait_until
from tests.witness import pool, pools_of, steps_run

on_cpu = task(pool, name="on_cpu")
on_gpu = task(lambda number=0: pool(), name="on_gpu", tags=["gpu"])


def in_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_tasks_are_placed_with_no_flow(cluster):
    @task
    def nested():
        return FlowRunContext.get(), on_gpu.submit().result()

    with connect(cluster.address) as connection:
        assert on_gpu.map(range(3)).result() == ["gpu"] * 3
        assert on_cpu.submit(wait_for=[on_gpu.submit()], return_state=True).result() == "cpu"
        assert nested.submit().result() == (None, "gpu")
        assert in_another_thread(lambda: on_gpu.submit().result()) == "gpu"
        frame = dd.from_pandas(pd.DataFrame({"x": range(12)}), npartitions=12)
        assert set(frame.map_partitions(pool, meta=(None, str)).compute()) == {"cpu"}
        with get_dask_client() as second:
            for client in (connection.client, second):
                assert set(client.gather(client.map(pool, range(9), pure=False))) == {"cpu"}
    with pytest.raises(RuntimeError, match="outside of a flow"):
        on_cpu.submit()


def test_our_tasks_and_helpers_work_in_the_current_folder(cluster, tmp_path, monkeypatch):
    with connect(cluster.block()), steps_run(cluster) as steps:
        monkeypatch.chdir(write_trips(tmp_path / "trips", PAID).parent)
        trips = read_data("trips")
        model = train_xgboost(make_dmatrix(trips, label="fare"), rounds=3)
        write_data(predict(model, trips), "scored")
        write_report("report", model)
        with warnings.catch_warnings(action="error"):
            publish_model_card(model, "notebook-card")
        assert (pool_size("cpu"), pool_size("gpu")) == (1, 2)
        with pytest.raises(ScalingError):
            scale("gpu", 3)
    assert pools_of(steps, "train_xgboost", "make_dmatrix") == {"gpu"}
    assert pools_of(steps, "read") == {"cpu"}
    assert len(pd.read_parquet(tmp_path / "scored")) == len(PAID)
    report = json.loads((tmp_path / "report" / "report.json").read_text())
    assert "train_xgboost" in [row["task"] for row in report["placement"]["tasks"]]
    cards = ArtifactFilter(key={"any_": ["notebook-card"]})
    assert get_client(sync_client=True).read_artifacts(artifact_filter=cards)
    wait_until(lambda: not cluster.keys(), "the cluster to drop the connection's data")


def test_closing_cancels_from_any_thread_and_may_be_repeated(cluster):
    connection = connect(cluster.block())
    matrix = make_dmatrix(dd.from_pandas(PAID), label="fare")
    waiting = task(lambda: Event("never").wait(), name="waiting").submit()
    in_another_thread(connection.close)
    connection.close()
    assert waiting.state.is_cancelled()
    assert repr(connection).startswith("<Closed connection")
    assert dd.from_pandas(PAID).fare.count().compute() == len(PAID)
    with pytest.raises(HeteroError, match="connection is closed"):
        connection.client  # noqa: B018
    with pytest.raises(HeteroError, match=r"connect\(\)"):
        placement_report()
    with connect(cluster.block()), pytest.raises(HeteroError, match="made it again"):
        train_xgboost(matrix)


def test_equal_data_of_a_closed_connection_is_not_reused(cluster):
    kept = []
    for _ in range(2):
        with connect(cluster.block()):
            kept.append(dd.from_pandas(PAID, npartitions=2).persist())
            assert kept[-1].fare.count().compute() == len(PAID)


def test_a_with_block_waits_for_its_tasks_unless_it_fails(cluster):
    with connect(cluster.block()):
        slow = task(lambda: time.sleep(0.3), name="slow").submit()
    assert slow.state.is_completed()
    with pytest.raises(KeyError), connect(cluster.block()):  # noqa: PT012
        waiting = task(lambda: Event("never").wait(), name="waiting").submit()
        raise KeyError
    assert waiting.state.is_cancelled()


def test_a_second_connection_shares_replaces_or_nests(cluster):
    first = connect(cluster.block())
    with connect(cluster.block()) as same:
        assert same.client is first.client
    client = first.client
    with connect(cluster.address) as outer:
        assert client.status == "closed"
        with connect() as unnamed:
            assert unnamed.client is outer.client
        with connect(cluster.block()) as inner:
            assert on_cpu.submit().wrapped_future.client is inner.client
        assert on_cpu.submit().wrapped_future.client is outer.client


def test_a_lost_connection_says_so_and_is_replaced(cluster):
    (lost := connect(cluster.block())).client.close()
    assert repr(lost).startswith("<Lost connection")
    with pytest.raises(HeteroError, match="was lost"):
        on_cpu.submit().result()
    with connect(cluster.block()):
        assert on_cpu.submit().result() == "cpu"


def test_a_live_cluster_stays_open(prefect_api):
    options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as live:
        connect(live).close()
        assert live.status.name == "running"


def test_connecting_inside_a_flow(cluster):
    run_id = task(lambda: (flow_run.id, pool()), name="run_id", tags=["gpu"])

    def body(*given):
        with connect(*given):
            assert run_id.submit().result() == (flow_run.id, "gpu")
        return task(lambda: 1, name="after").submit().result()

    assert flow(body, name="plain")(cluster.address) == 1
    assert flow(body, name="ours", task_runner=cluster.runner())() == 1


def test_a_task_on_a_worker_can_neither_make_nor_take_a_connection(cluster):
    with connect(cluster.block()) as connection:
        with pytest.raises(HeteroError, match="has its cluster already"):
            task(lambda: connect(), name="connecting").submit().result()
        with pytest.raises(HeteroError, match=r"belongs to the process.*get_client"):
            on_cpu.submit(connection)


def test_a_reloaded_module_is_sent_again(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # A module that holds a lock travels as source.
    source = "import threading, prefect\nL = threading.Lock()\n@prefect.task\ndef get(): return "
    (file := tmp_path / "reloaded_steps.py").write_text(f"{source}1")
    steps = importlib.import_module("reloaded_steps")
    try:
        with connect(cluster.block()):
            assert [steps.get.submit().result() for _ in range(2)] == [1, 1]
            file.write_text(f"{source}22")
            assert importlib.reload(steps).get.submit().result() == 22
    finally:
        del sys.modules["reloaded_steps"]


def test_workers_elsewhere_reach_a_loopback_server_through_this_process(
    cluster, prefect_api, monkeypatch
):
    monkeypatch.setattr(socket, "gethostname", lambda: "laptop")
    with connect(cluster.block()):
        future = task(lambda: str(get_client(sync_client=True).api_url), name="url").submit()
        assert future.result().rstrip("/") != prefect_api
        api = get_client(sync_client=True)
        wait_until(
            lambda: any(
                run.id == future.task_run_id and run.state_name == "Completed"
                for run in api.read_task_runs(sort="EXPECTED_START_TIME_DESC")
            ),
            "the task's state",
        )


def test_a_server_that_does_not_answer_is_named_before_a_cluster_starts(unanswered_url):
    with (
        temporary_settings({PREFECT_API_URL: unanswered_url}),
        pytest.raises(HeteroError, match="does not answer"),
    ):
        connect()


@pytest.fixture
def unanswered_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}/api"


def test_exiting_python_closes_the_connection(cluster, prefect_api, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_api)
    script = (
        "import time, prefect, prefect_hetero\n"
        f"prefect_hetero.connect({cluster.address!r})\n"
        "prefect.task(lambda: [time.sleep(0.1) for _ in range(6000)], name='sleep').submit()"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0
    assert "Closing cancels 1 unfinished task" in ended.stderr
    assert "Traceback" not in ended.stderr
    wait_until(lambda: not cluster.keys(), "the task to be dropped")


def test_offload_reaches_the_workers(cluster):
    loaded = task(lambda value: load_once("value", lambda: value), name="loaded")
    with connect(cluster.address):
        assert [loaded.submit(value).result() for value in (1, 2)] == [1, 1]
        offload("value")
        assert loaded.submit(3).result() == 3
