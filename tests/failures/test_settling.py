"""Every future settles, whether the fault is before, in or after Prefect's engine, or is ours."""

import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import date
from uuid import uuid4

import dask
import prefect
import pytest
from distributed import Event, get_client, wait
from prefect import flow, states, task
from prefect.settings import get_current_settings

from prefect_hetero import Model
from prefect_hetero.flows import retrain_flow
from tests.failures.helpers import assert_clean, table
from tests.project.helpers import artifacts_of
from tests.support import wait_until
from tests.witness import complete_log, here, here_async, task_states, this_run


def throw(error):
    raise error


class Unreadable:
    """It pickles, but unpickling it raises an error."""

    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        return throw, (self.error,)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


def test_a_task_ends_in_a_recorded_state_wherever_it_fails(cluster):
    def named(name, function=int, **options):
        return task(lambda *args: function(*args), name=name, **options)

    @flow(task_runner=cluster.runner())
    def run():
        workers = cluster.workers()
        futures = {
            "typo": named("storage", result_storage="local-file-system/typo").submit(),
            "no_such": named("name", task_run_name="{no_such}").submit(),
            "bad input": named("input").submit(Unreadable(OSError("bad input"))),
            "long long": named("long").submit(Unreadable(ValueError("long " * 10_000))),
            "SystemExit(3)": named("exit", sys.exit).submit(3),
            "SystemExit(4)": named("input exit").submit(Unreadable(SystemExit(4))),
            "lock": named("state", lambda: states.Completed(data=threading.Lock())).submit(),
            "": named("text", lambda: throw(Unprintable())).submit(),
        }
        after = [named("after").submit(wait_for=[future]) for future in futures.values()]
        for words, future in futures.items():
            future.wait(60)
            assert future.state.is_failed() or future.state.is_crashed(), words
            assert words in future.state.message
            assert "Long error message" not in future.state.message
        for future in after:
            future.wait(60)
            assert future.state.name == "NotReady"
        assert cluster.workers() == workers
        return this_run()

    run_id = run()

    def recorded():
        found = task_states(run_id)
        ended = [name for name, each in found.items() if each in (["Failed"], ["Crashed"])]
        return len(ended) == 8 and found.get("after") == ["NotReady"] * 8

    wait_until(recorded, "the server to have the last states", pause=0.25)
    assert_clean(cluster)


def test_a_future_settles_although_recording_its_state_fails(cluster):
    @task(tags=["dask-resource:SSD=1"], on_failure=[lambda *_: sys.exit("in a hook")])
    def unplaceable():
        pass

    @flow(task_runner=cluster.runner(wait_seconds=0))
    def run():
        with pytest.raises(Exception, match="SSD=1"):
            unplaceable.submit().result(timeout=60)
        return this_run()

    assert "recording that in Prefect failed: SystemExit: in a hook" in complete_log(run())


def test_a_callback_that_waits_or_fails_holds_up_no_future(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        first = task(lambda: Event("callbacks").wait(60), name="first").submit()
        second = task(lambda _: 2, name="second").submit(first)
        seen = []
        first.add_done_callback(lambda _: sys.exit())
        first.add_done_callback(lambda _: seen.append(second.result(timeout=30)))
        Event("callbacks", cluster.client).set()
        return wait_until(lambda: seen, "the callback", 30)

    assert run() == [2]


def test_futures_settle_when_the_flow_closes_its_own_client(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        future = task(here, tags=["dask-resource:SSD=1"]).submit()
        get_client().close()
        future.wait(30)
        return future.state.name

    assert run() == "Crashed"
    assert_clean(cluster)
    assert dask.delayed(7).compute() == 7


def test_dask_computes_locally_again_after_runs_that_overlapped(cluster):
    first_began, second_began = threading.Event(), threading.Event()

    @flow(task_runner=cluster.runner())
    def run(began, until):
        task(here).submit().wait()
        began()
        wait_until(until, "the other run")

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(run, first_began.set, second_began.is_set)
        wait_until(first_began.is_set, "the first run")
        run(second_began.set, first.done)
        first.result()
    assert dask.delayed(7).compute() == 7


@pytest.mark.parametrize("kind", [ValueError, OSError, EOFError])
def test_an_unreadable_dependency_fails_its_own_task_and_no_other(cluster, kind):
    @task(tags=["gpu"])
    def fetch_together():
        client = get_client()
        made = [
            client.submit(lambda: Unreadable(kind("unreadable")), workers=["gpu-0"], pure=False),
            client.submit(int, 7, workers=["gpu-0"], pure=False),
        ]
        wait(made)
        # One graph, so that the other worker asks for both values in one message.
        bad, good = client.map(str, made, workers=["gpu-1"])
        return good.result(timeout=30), bad.exception(timeout=30)

    @flow(task_runner=cluster.runner())
    def run():
        return fetch_together.submit().result()

    good, error = run()
    assert (good, type(error), str(error)) == ("7", kind, "unreadable")
    assert_clean(cluster)


def servers_database():
    """Open the SQLite file of the tests' own Prefect server."""
    url = get_current_settings().server.database.connection_url.get_secret_value()
    return closing(sqlite3.connect(url.partition(":///")[2], timeout=60))


def test_a_tag_needs_a_write_to_the_servers_database_only_if_it_has_a_limit(cluster):
    api, limited = prefect.get_client(sync_client=True), ["limited", "also? limited"]
    for tag in limited:
        api.create_concurrency_limit(tag, 0)

    @flow(task_runner=cluster.runner())
    def run():
        for tag in limited:
            with pytest.raises(Exception, match="concurrency slots"):
                task(here, tags=["gpu", tag]).submit().result(timeout=30)
        with servers_database() as database:
            database.execute("BEGIN IMMEDIATE")
            tasks = [task(each, tags=["gpu", str(uuid4())]) for each in (here, here_async)]
            return [each.submit().result(timeout=30)[:3] for each in tasks]

    assert run() == ["gpu", "gpu"]


@contextmanager
def refusing_artifacts():
    with servers_database() as database:
        database.execute(
            "CREATE TRIGGER refuse BEFORE INSERT ON artifact BEGIN SELECT RAISE(ABORT, 'no'); END"
        )
        try:
            yield
        finally:
            database.execute("DROP TRIGGER refuse")


def test_an_artifact_that_is_refused_is_a_warning_and_latest_moves(cluster, tmp_path):
    table(rows=200).to_parquet(data := str(tmp_path / "rows.parquet"))
    options = {"date": date(2026, 3, 1), "rounds": 2, "cluster": cluster.block()}
    with refusing_artifacts():
        report = retrain_flow(data, "y", str(tmp_path / "out"), **options)

    assert report["is_latest"]
    assert Model.load(tmp_path / "out" / "latest").booster.num_boosted_rounds() == 2
    assert not artifacts_of(report["run"]["id"])
    log = complete_log(report["run"]["id"])
    for key in ("model-card", "placement", "training-progress"):
        assert f"The artifact {key!r} could not be published" in log
