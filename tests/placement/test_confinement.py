"""A tag places a task, and all the Dask work that the task starts or leaves lazy."""

import gc
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Event, Lock, get_client, rejoin, secede, wait, worker_client
from prefect import flow, task
from prefect_dask import get_dask_client

from tests.support import wait_until
from tests.witness import here, pool, pools_of, steps_run


def numbers(rows=60, parts=6):
    frame = pd.DataFrame({"n": np.arange(rows), "group": np.arange(rows) % 7})
    return dd.from_pandas(frame, npartitions=parts)


def stamped(frame, column):
    """Add a column that names the pool which computed each row."""
    meta = frame._meta.assign(**{column: "x"})
    return frame.map_partitions(lambda part: part.assign(**{column: pool()}), meta=meta)


def gpu_block(_):
    return np.array([pool() == "gpu"])


@task
def all_kinds_of_work():
    client = get_client()
    with ThreadPoolExecutor(1) as threads:
        from_thread = threads.submit(lambda: client.submit(pool, pure=False)).result()
    with get_dask_client() as other:
        from_other_client = other.submit(pool, pure=False).result()
    shuffled = stamped(numbers().shuffle("group", shuffle_method="p2p"), "at")
    rechunked = da.ones((8, 8), chunks=(2, 8)).rechunk((8, 2), method="p2p")
    assert rechunked.sum().compute() == 64
    assert numbers().merge(numbers(), on="n", shuffle_method="p2p").n.sum().compute() == 1770
    return {
        pool(),
        from_thread.result(),
        from_other_client,
        *shuffled.compute()["at"],
        *stamped(numbers().sort_values("group"), "at").compute()["at"],
        *dask.compute(*[dask.delayed(pool)(i) for i in range(6)]),
        *db.range(6, npartitions=3).map(pool).compute(),
        *client.gather(client.map(pool, range(6), pure=False)),
        dask.delayed(lambda: dask.delayed(pool)().compute())().compute(),
    }


@pytest.mark.parametrize(("tags", "expected"), [([], "cpu"), (["gpu"], "gpu")])
def test_all_the_work_that_a_task_starts_stays_in_its_pool(cluster, tags, expected):
    @flow(task_runner=cluster.runner())
    def run():
        return all_kinds_of_work.with_options(tags=tags).submit().result()

    with steps_run(cluster) as steps:
        assert run() == {expected}
    assert pools_of(steps, "shuffle") == pools_of(steps, "") == {expected}
    wait_until(lambda: not cluster.keys(), "the scheduler to forget the run")


@pytest.mark.parametrize(("producer", "consumer"), [("cpu", "gpu"), ("gpu", "cpu")])
def test_a_lazy_result_is_computed_in_the_pool_that_made_it(cluster, producer, consumer):
    @task(tags=[producer])
    def make():
        return {
            "frame": stamped(numbers(), "made"),
            "sorted": stamped(numbers(), "made").set_index("group"),
            "array": da.zeros(4, chunks=1).map_blocks(gpu_block, dtype=bool),
            "delayed": dask.delayed(pool)(),
            "bag": db.range(4, npartitions=2).map(pool),
        }

    @task(tags=[consumer])
    def take(lazy):
        frame = stamped(lazy["frame"][["made"]], "taken").compute()
        assert len(lazy["frame"]) == len(lazy["sorted"]) == 60
        on_gpu = lazy["array"].map_blocks(lambda b: np.r_[b, gpu_block(b)], dtype=bool).compute()
        as_array = lazy["frame"]["made"].to_dask_array().map_blocks(np.copy).compute()
        made = {*frame.made, *lazy["sorted"].made.compute(), *as_array, *lazy["bag"].map(str)}
        made |= {dask.delayed(str)(lazy["delayed"]).compute()}
        pools = np.where(on_gpu, "gpu", "cpu")
        return made | set(pools[::2]), set(frame.taken) | set(pools[1::2])

    @flow(task_runner=cluster.runner())
    def run():
        lazy = make.submit()
        assert set(lazy.result()["frame"].compute().made) == {producer}
        # Once by its future, and once by way of the flow.
        return take.submit(lazy).result(), take.submit(lazy.result()).result()

    with steps_run(cluster) as steps:
        assert run() == (({producer}, {consumer}),) * 2
    assert pools_of(steps, "lambda") == {"cpu", "gpu"}
    assert pools_of(steps, "shuffle", "quantile") == {producer}


def test_column_selection_reaches_a_read_in_the_other_pool(cluster, tmp_path):
    def read(index, columns=None):
        (tmp_path / f"{index}-{pool()}-{'+'.join(columns or ['all'])}").touch()
        return pd.DataFrame({"a": [1], "b": [2]})[columns or ["a", "b"]]

    make = task(lambda: dd.from_map(read, [0, 1], meta={"a": int, "b": int}), name="make")
    take = task(lambda frame: frame["b"].sum().compute(), name="take", tags=["gpu"])

    @flow(task_runner=cluster.runner())
    def run():
        return take.submit(make.submit()).result()

    assert run() == 4
    assert {path.name for path in tmp_path.iterdir()} == {"0-cpu-b", "1-cpu-b"}


def test_persisted_data_outlives_its_task_but_not_its_last_user(cluster):
    @task(tags=["gpu"])
    def persist():
        return stamped(numbers(), "made").persist(), get_client().submit(here, pure=False)

    @task
    def use(both):
        wait(both[0])
        return len(both[0]), both[1].result()[:3]

    @flow(task_runner=cluster.runner())
    def run():
        both = persist.submit()
        assert use.submit(both).result() == use.submit(both).result() == (60, "gpu")
        frame = both.result()[0]
        del both
        assert set(frame.compute().made) == {"gpu"}
        del frame
        wait_until(lambda: (gc.collect(), cluster.keys())[1] == [], "the data to be released")

    run()


def test_more_waiting_tasks_than_threads_do_not_deadlock(cluster):
    @task
    def nest(n):
        with Lock("one-at-a-time"):
            total = da.arange(n + 1, chunks=2).sum().compute()
        client = get_client()
        # The ways in which code written for plain Dask avoids a deadlock keep working.
        asks_again = client.submit(pool, pure=False, resources={"GPU": 1})
        secede()
        assert asks_again.result() == "gpu"
        rejoin()
        with worker_client() as inner:
            return int(total) + inner.submit(len, [], pure=False).result()

    @flow(task_runner=cluster.runner())
    def run():
        on_gpu = nest.with_options(tags=["gpu"]).map(range(6)).result()
        return on_gpu, nest.map(range(4)).result()

    assert run() == ([0, 1, 3, 6, 10, 15], [0, 1, 3, 6])


def test_a_task_can_wait_for_tasks_of_its_own_while_every_gpu_is_held(cluster):
    inner = task(pool, tags=["gpu"])

    @flow(task_runner=cluster.runner())
    def subflow():
        return inner.submit().result()

    @task(tags=["gpu"])
    def outer(n):
        Event(f"outer-{n}").set()
        assert Event(f"outer-{1 - n}").wait(60)
        return inner.submit().result(), task(pool).submit().result(), subflow()

    @flow(task_runner=cluster.runner())
    def run():
        return outer.map([0, 1]).result()

    assert run() == [("gpu", "cpu", "gpu")] * 2


def test_gpu_tasks_go_to_free_gpus_and_queue_when_there_is_none(cluster):
    @task(tags=["gpu"])
    def hold(n, _):
        Event(f"holding-{n}").set()
        Event("let-go").wait(60)
        return here()

    @flow(task_runner=cluster.runner())
    def run():
        # Dask alone would send all three to the worker that holds their input.
        big = task(lambda: bytes(10**7), name="big", tags=["gpu"]).submit()
        futures = [hold.submit(n, big) for n in range(3)]
        started = [Event(f"holding-{n}", cluster.client) for n in range(3)]
        wait_until(lambda: sum(event.is_set() for event in started) == 2, "two to start")
        assert task(pool).submit().result() == "cpu"
        running = [f for f, event in zip(futures, started, strict=True) if event.is_set()]
        Event("let-go", cluster.client).set()
        assert all(future.result().startswith("gpu") for future in futures)
        return sorted(future.result() for future in running)

    assert run() == ["gpu-0", "gpu-1"]


def test_other_clients_work_is_left_alone(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        task(pool).submit().result()
        future = cluster.client.submit(sum, [1, 2], pure=False)
        assert future.result() == 3
        return future

    future = run()
    key = future.key
    restrictions = cluster.client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.tasks[key].resource_restrictions
    )
    assert not restrictions
    assert future.result() == 3
