"""A submitted task keeps alive all that its arguments point to, and only until it ends."""

import gc
from types import SimpleNamespace

import dask
import dask.array as da
import dask.dataframe as dd
from distributed import Event, get_client, wait
from prefect import flow, task, unmapped
from prefect_dask import get_dask_client

from prefect_hetero import make_dmatrix, train_xgboost
from tests.failures.helpers import PARAMS, assert_clean, rows, table
from tests.support import wait_until


@task
def gate(name):
    assert Event(name).wait(60)
    Event(name).clear()


def let_go(client, name):
    """Open a gate, once the scheduler has heard of all that this client has released."""
    gc.collect()
    client.submit(int, pure=False).result()
    Event(name, client).set()


def test_a_matrix_that_only_a_waiting_training_refers_to_is_kept(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        model = train_xgboost.submit(
            make_dmatrix.submit(rows.submit(), label="y").result(),
            params=PARAMS,
            rounds=2,
            wait_for=[gate.submit("matrix")],
        )
        let_go(get_client(), "matrix")
        return model.result().booster.num_boosted_rounds()

    assert run() == 2
    assert_clean(cluster)


def submit_every_kind(name):
    """Give tasks the only references to data in the cluster. Each of them comes to 40."""
    after, client = [gate.submit(name)], get_client()

    def forty(client=client):
        return client.submit(int, 40, pure=False)

    def frame(seed):
        return dd.from_pandas(table(seed, 40), npartitions=2).persist()

    def closing_over(future):
        return lambda: future.result()

    def submit(read, value):
        return task(lambda value: read(value), name="read").submit(value, wait_for=after)

    futures = {
        "future": submit(lambda value: value.result(), forty()),
        "scattered": submit(lambda value: value.result(), client.scatter(40, hash=False)),
        "frame": submit(len, frame(1)),
        "lazy": submit(lambda value: len(value.compute()), frame(2).assign(z=1)),
        "array": submit(lambda value: value.sum().compute(), da.ones(40, chunks=20).persist()),
        "delayed": submit(lambda value: value.compute(), dask.delayed(abs)(forty())),
        "parts": submit(len, dd.from_delayed([client.submit(table, 3, 40)], meta=table(3, 0))),
        "object": submit(
            lambda value: value["a"][0].b.result(), {"a": [SimpleNamespace(b=forty())]}
        ),
        "closure": task(closing_over(forty()), name="closure").submit(wait_for=after),
        "emptied": submit(lambda value: value[0].result(), emptied := [forty()]),
    }
    emptied.clear()
    with get_dask_client() as other:
        futures["closed client"] = submit(lambda value: value.result(), forty(other))
    futures["mapped"], futures["also mapped"] = task(lambda a, b: min(a.result(), len(b))).map(
        [forty(), forty()], unmapped(frame(4)), wait_for=after
    )
    let_go(client, name)
    return {kind: future.result(raise_on_failure=False) for kind, future in futures.items()}


def test_data_is_kept_wherever_in_the_arguments_it_is_and_whoever_submits(cluster):
    @flow(task_runner=cluster.runner())
    def run():
        return submit_every_kind("flow"), task(submit_every_kind).submit("task").result()

    for results in run():
        assert results == dict.fromkeys(results, 40)
    assert_clean(cluster)


def test_the_data_goes_when_the_task_has_ended_although_its_future_lives(cluster):
    def is_gone():
        gc.collect()
        held = cluster.keys()
        return "argument" not in held

    @flow(task_runner=cluster.runner())
    def run():
        task(lambda: None).submit().wait()
        wait(data := get_client().submit(int, 1, key="argument"))
        works = task(lambda value: value.result(), name="works").submit(data)
        fails = task(lambda value: 1 / 0, name="fails").submit(data)
        del data
        wait_until(is_gone, "the data to go")
        return works.result(), type(fails.result(raise_on_failure=False))

    assert run() == (1, ZeroDivisionError)
