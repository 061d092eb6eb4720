"""A thread belongs to the task that started it, or to nobody. Other clients' work is left alone."""

import builtins
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

from distributed import Event, get_client, secede, wait
from prefect import flow, task

from prefect_hetero.placement.annotation import APPLIED
from prefect_hetero.workers import load_once
from tests.support import wait_until


def owners(cluster, prefix):
    """Map the Dask keys that have a prefix to the name of the task whose annotation they carry."""

    def read(dask_scheduler):
        tasks = [ts for key, ts in dask_scheduler.tasks.items() if str(key).startswith(prefix)]
        return {ts.key: (ts.annotations or {}).get(APPLIED, {}).get("task") for ts in tasks}

    found = cluster.client.run_on_scheduler(read)
    return {key: owner and owner.rpartition("-")[0] for key, owner in found.items()}


def thread_runner():
    """Return a function that calls another in a new thread. It pickles by value."""

    def in_thread(function):
        results = []
        thread = threading.Thread(target=lambda: results.append(function()))
        thread.start()
        thread.join()
        return results[0]

    return in_thread


def test_a_plain_task_and_its_threads_are_untouched_by_a_task_on_the_same_worker(cluster, tmp_path):
    in_thread = thread_runner()

    @task
    def ours():
        # Like a library's own pool, which starts its thread for whoever calls it first.
        builtins.shared_pool = ThreadPoolExecutor(1)
        builtins.shared_pool.submit(int).result()
        (tmp_path / "started").touch()
        wait_until((tmp_path / "queued").exists, "the plain task to wait for this one's slot")
        # The plain task starts as a result of this call, from which Dask copies its context.
        secede()
        assert Event("submitted").wait(60)

    def theirs():
        client = get_client()

        def submit(name):
            return client.submit(int, 1, key=f"plain-{name}")

        copied = contextvars.copy_context()
        with vars(builtins).pop("shared_pool") as pool:
            futures = [
                submit("itself"),
                in_thread(lambda: submit("thread")),
                in_thread(lambda: copied.run(submit, "context")),
                pool.submit(submit, "pool").result(),
            ]
        secede()
        Event("submitted").set()
        assert Event("run ended").wait(60)
        return client.gather(futures)

    def is_queued(key):
        return any(cluster.client.run(lambda dask_worker: key in dask_worker.state.tasks).values())

    @flow(task_runner=cluster.runner())
    def run():
        future = ours.submit()
        wait_until((tmp_path / "started").exists, "our task to start")
        plain = cluster.client.submit(theirs, workers=["cpu-0"], pure=False)
        wait_until(lambda: is_queued(plain.key), "the plain task to reach the worker")
        (tmp_path / "queued").touch()
        future.result()
        return [plain]

    [plain] = run()
    found = owners(cluster, "plain-")
    Event("run ended", cluster.client).set()
    assert plain.result(timeout=60) == [1] * 4
    assert found == {f"plain-{name}": None for name in ("itself", "thread", "context", "pool")}


def test_a_key_that_another_client_submitted_first_stays_its_own(cluster):
    theirs = cluster.client.submit(int, 1, key="same-key")
    theirs.result()

    @flow(task_runner=cluster.runner())
    def run():
        return task(lambda: get_client().submit(int, 1, key="same-key").result()).submit().result()

    assert run() == 1
    assert owners(cluster, "same-key") == {"same-key": None}
    assert theirs.result() == 1


def test_each_thread_belongs_to_the_task_that_started_it_and_not_to_the_latest(cluster):
    in_thread = thread_runner()

    def work(name):
        client, loaded = get_client(), load_once("thing", object)

        def submit(how):
            assert load_once("thing", object) is loaded
            return client.submit(int, key=f"own-{how}-{name}")

        Event(f"running {name}").set()
        assert all(Event(f"running {each}").wait(60) for each in ("first", "second"))
        with ThreadPoolExecutor(1) as pool:
            pooled = pool.submit(submit, "pool").result()

        def from_dask_work():
            client = get_client()
            future = in_thread(lambda: client.submit(int, key=f"own-nested-{name}"))
            secede()
            future.result()
            Event(f"nested {name}").set()
            Event("looked").wait(60)

        nested = client.submit(from_dask_work, pure=False)
        return pooled, in_thread(lambda: in_thread(lambda: submit("thread"))), nested

    @flow(task_runner=cluster.runner())
    def run():
        futures = [task(work, name=name).submit(name) for name in ("first", "second")]
        for future in futures:
            wait(future.result()[:2])
        assert all(Event(f"nested {name}").wait(60) for name in ("first", "second"))
        found = owners(cluster, "own-")
        Event("looked").set()
        return found

    assert run() == {
        f"own-{how}-{name}": name
        for how in ("pool", "thread", "nested")
        for name in ("first", "second")
    }


def test_a_thread_that_outlives_its_task_belongs_to_nobody(cluster):
    @task
    def leave_a_thread():
        client = get_client()

        def later():
            Event("next task", client).wait(60)
            future = client.submit(int, key="late")
            future.result()
            Event("late", client).set()
            Event("seen", client).wait(60)

        threading.Thread(target=later, daemon=True).start()

    @task
    def next_task():
        Event("next task").set()
        assert Event("late").wait(60)

    @flow(task_runner=cluster.runner())
    def run():
        next_task.submit(wait_for=[leave_a_thread.submit()]).result()

    run()
    found = owners(cluster, "late")
    Event("seen", cluster.client).set()
    assert found == {"late": None}


def test_the_patches_of_threads_are_gone_after_the_run(cluster):
    def patched():
        methods = (threading.Thread.start, ThreadPoolExecutor.submit)
        return [hasattr(method, "__wrapped__") for method in methods]

    @flow(task_runner=cluster.runner())
    def run():
        return task(patched).submit().result()

    assert run() == [True, True]
    wait_until(lambda: not any(map(any, cluster.client.run(patched).values())), "them to be gone")
