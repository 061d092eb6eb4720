"""A flow's own modules reach a cluster that shares no folder or Python path with it."""

import os

import pytest
from prefect import flow, task

from prefect_hetero import HeteroError, HeteroTaskRunner, PlacementError
from tests.project.helpers import imported, logs_by_task, write_files
from tests.support import wait_until
from tests.witness import here, on_scheduler, task_states, this_run

PROJECT = {
    "tasks/__init__.py": "",
    "tasks/plain.py": """
        from dataclasses import dataclass
        from pathlib import Path

        # This would fail on a worker, where the top level of this module has no reason to run.
        WORD = Path(__file__).with_name("word.txt").read_text()
        Path(__file__).with_name("word.txt").unlink()

        @dataclass
        class Note:
            text: str

        def word(*_):
            return WORD
    """,
    "tasks/kinds.py": """
        import enum

        class Kind(enum.Enum):
            ONLY = "{word}"
    """,
    "tasks/cached.py": """
        import functools
        import threading

        LOCK = threading.Lock()

        @functools.cache
        def word(*_):
            with LOCK:
                return "{word}"
    """,
    "tasks/late/deep.py": """
        from ..kinds import Kind

        WORD = Kind.ONLY.value
    """,
    "tasks/unused.py": "SECRET = 'not-for-workers'",
    ".env": "PASSWORD=not-for-workers",
    "tasks/steps.py": """
        import tasks.plain
        from distributed import get_client
        from prefect import task
        from tasks import cached
        from tasks.kinds import Kind
        from tasks.plain import Note, word

        def import_late(*_):
            import tasks.late.deep
            return tasks.late.deep.WORD

        @task(tags=["cpu"])
        def every_way(kind):
            from . import kinds

            assert kind is kinds.Kind.ONLY
            functions = [word, tasks.plain.word, cached.word, import_late]
            client = get_client()
            nested = client.gather([client.submit(each, pure=False) for each in functions])
            return {*nested, *(each() for each in functions)}, Note(word()), Kind.ONLY
    """,
    "pipeline.py": """
        from prefect import flow, tags
        from prefect.context import get_run_context
        from tasks import cached, kinds, plain, steps

        @flow
        def run(tag="gpu", meanwhile=lambda: None):
            words, note, kind = steps.every_way.submit(kinds.Kind.ONLY).result()
            assert (note, kind) == (plain.Note(plain.WORD), kinds.Kind.ONLY)
            meanwhile()
            words |= steps.every_way.with_options(tags=[tag]).submit(kind).result()[0]
            client = get_run_context().task_runner.client
            in_flow = [plain.word, cached.word, steps.import_late]
            return words | {client.submit(each, pure=False).result() for each in in_flow}
    """,
}

# Stands for a firewall between one worker and the Prefect API.
FIREWALL = """
    import sys

    def refuse(event, args):
        if event == "socket.connect" and args[1][1] == {port}:
            raise ConnectionRefusedError("Refused by the firewall")

    sys.addaudithook(refuse)
"""


def run_project(folder, word, runner, **parameters):
    files = {name: text.replace("{word}", word) for name, text in PROJECT.items()}
    write_files(folder, files | {"tasks/word.txt": word})
    with imported(folder, "pipeline") as pipeline:
        return pipeline.run.with_options(task_runner=runner)(**parameters)


def bundles(scheduler):
    return [each._bundle.files for each in scheduler.plugins.values() if hasattr(each, "_bundle")]


def test_each_run_gets_its_own_current_code_and_leaves_none(cluster, tmp_path):
    def other_project():
        (sent,) = on_scheduler(cluster, bundles)
        assert "tasks.cached" in sent
        assert "not-for-workers" not in repr(sent)
        assert run_project(tmp_path / "b", "other", cluster.runner(wait_seconds=61)) == {"other"}

    assert run_project(tmp_path / "a", "old", cluster.runner(), meanwhile=other_project) == {"old"}
    assert run_project(tmp_path / "a", "new", cluster.runner()) == {"new"}

    left = "[m for m in list(__import__('sys').modules) if m.startswith(('_project_', 'tasks'))]"
    wait_until(lambda: not any(cluster.client.run(eval, left).values()), "the code to be dropped")
    assert not cluster.client.run_on_scheduler(eval, left)


def test_a_flow_module_that_holds_a_lock_and_a_cache_travels_too(cluster, tmp_path):
    source = """
        import functools, threading
        from prefect import flow, task

        LOCK = threading.Lock()

        @functools.lru_cache
        def double(x):
            return 2 * x

        @task
        def step(x):
            with LOCK:
                return double(x)

        @flow
        def run():
            return step.map([1, 2]).result()
    """
    with imported(write_files(tmp_path, {"single.py": source}), "single") as single:
        assert single.run.with_options(task_runner=cluster.runner())() == [2, 4]


def test_a_worker_that_lacks_a_package_is_named_before_the_task_starts(cluster, tmp_path):
    folder = write_files(tmp_path / "site-packages", {"only_here.py": "def f(): return 1"})
    with imported(folder, "only_here") as package:

        @flow(task_runner=cluster.runner())
        def run():
            task(lambda: package.f(), name="needy", tags=["gpu"]).submit().result()

        with pytest.raises(PlacementError, match=r"'needy' needs only_here, which gpu-0, gpu-1 c"):
            run()
    assert len(cluster.workers()) == 3


def test_a_late_worker_with_no_settings_and_no_route_to_the_api(cluster, prefect_api, tmp_path):
    port = prefect_api.split(":")[2].partition("/")[0]
    extra = write_files(tmp_path / "extra", {"firewall.py": FIREWALL.format(port=port)})

    def add_worker():
        path = os.pathsep.join(filter(None, [str(extra), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": path, "PREFECT_HOME": str(tmp_path / "home")}
        cluster.add_worker("late", "--preload", "firewall", resources="LATE=1", env=settings)

    @task(tags=["dask-resource:LATE=1"], log_prints=True)
    def speak():
        print("heard from afar")
        return here()

    @flow(task_runner=HeteroTaskRunner(cluster.block()))
    def run():
        assert speak.submit().result() == "late"
        return this_run()

    try:
        late = {"tag": "dask-resource:LATE=1", "meanwhile": add_worker}
        assert run_project(tmp_path / "a", "late", cluster.runner(), **late) == {"late"}

        run_id = run()
        wait_until(lambda: task_states(run_id) == {"speak": ["Completed"]}, "the task's state")
        wait_until(lambda: "heard from afar" in logs_by_task(run_id).get("speak", ()), "its log")
        wait_until(
            lambda: "go through the Dask scheduler" in str(logs_by_task(run_id).get("")),
            "the flow's log to mention the tunnel",
        )

        write_files(extra, {"xgboost-1.7.0.dist-info/METADATA": "Name: xgboost\nVersion: 1.7.0"})
        with pytest.raises(HeteroError, match=r"worker late \(tcp.*\) has xgboost 1.7.0, but the"):
            run()
    finally:
        if "late" in cluster.processes:
            cluster.kill("late")
        wait_until(lambda: "late" not in cluster.workers().values(), "the worker to leave")


def test_an_api_that_cannot_be_relayed_gives_a_clear_error(cluster):
    def reach():
        import socket
        from contextlib import ExitStack

        from prefect.context import SettingsContext
        from prefect.settings import PREFECT_API_URL, temporary_settings

        from prefect_hetero.execution.api_route import find_api

        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            url = f"https://ada:hunter2@127.0.0.1:{unused.getsockname()[1]}/api"
            with temporary_settings({PREFECT_API_URL: url}):
                find_api(SettingsContext.get(), None, None, ExitStack())

    with pytest.raises(HeteroError, match=r"worker .pu-\d cannot reach.*PREFECT_API_URL") as caught:
        cluster.client.submit(reach, pure=False).result()
    assert "hunter2" not in str(caught.value)
