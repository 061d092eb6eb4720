"""The helpers for users' own models."""

import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_client
from hypothesis import given
from hypothesis import strategies as st
from prefect import flow, task

from prefect_hetero import (
    HeteroError,
    gpu_memory,
    in_batches,
    load_once,
    offload,
    pool_size,
    seed_workers,
)
from tests.support import wait_until
from tests.witness import here

ROWS = pd.DataFrame({"x": range(7)}, index=[5, 5, 3, 9, 1, 1, 0])


def tag_rows(rows):
    return rows.assign(worker=here(), model=load_once("model", lambda: uuid.uuid4().hex))


@task(tags=["gpu"])
def models_used(offloads):
    frame = dd.from_pandas(pd.DataFrame({"x": range(120)}), npartitions=12)
    meta = {"x": "int64", "worker": "str", "model": "str"}
    seen = []
    for size, name in enumerate(offloads, 3):
        tagged = frame.map_partitions(in_batches, tag_rows, size=size, meta=meta).compute()
        seen.append(set(zip(tagged["worker"], tagged["model"], strict=True)))
        offload(name)
    return seen


def test_each_worker_loads_once_until_it_is_offloaded_or_the_run_ends(cluster):
    def names_held():
        from prefect_hetero.execution.resident import _slots
        from prefect_hetero.placement.run_state import run_states

        states = run_states._open.copy().values()
        return [name for state in states for name in state._resources.get(_slots, {})]

    def held():
        return [name for names in cluster.client.run(names_held).values() for name in names]

    @flow(task_runner=cluster.runner())
    def own_model():
        seen = models_used.submit(["other", "model", "other"]).result()
        assert held()
        offload()
        assert not held()
        models_used.submit(["other"]).result()
        return seen, pool_size("cpu"), pool_size("gpu"), gpu_memory()

    (first, second, third), *figures = own_model()
    assert len(first | second) == len(dict(first | second)) <= 2
    assert set(dict(first)) <= {"gpu-0", "gpu-1"}
    assert not third & (first | second)
    assert figures == [1, 2, {}]
    wait_until(lambda: not held(), "the run's models to be dropped")


def test_threads_share_one_load_and_a_failed_load_is_tried_again():
    loads, barrier = [], threading.Barrier(4)

    def load():
        loads.append(object())
        time.sleep(0.05)
        return loads[-1]

    def use(_):
        barrier.wait(30)
        return load_once("shared", load)

    with pytest.raises(ZeroDivisionError):
        load_once("shared", lambda: 1 / 0)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(use, range(4))) == loads * 4
    offload("shared")
    assert load_once("shared", list) == []
    offload()


def test_seeds_reach_every_worker_and_one_that_joins_later(start_cluster):
    cluster = start_cluster(cpu=1, gpu=0)

    def draws():
        return np.random.random(), random.getrandbits(32)

    @task
    def seed_from_a_task():
        seed_workers(8)
        return get_client().run(draws)

    @flow(task_runner=cluster.runner())
    def seeded():
        seed_workers(7)
        own = np.random.random()
        cluster.add_worker("gpu-late")
        # A worker takes its first task once all its plugins are set up.
        cluster.client.submit(len, [], workers="gpu-late", pure=False).result()
        return own, cluster.client.run(draws), seed_from_a_task.submit().result()

    own, first, second = seeded()
    assert own == np.random.RandomState(7).random()
    for seed, found in [(7, first), (8, second)]:
        assert [each[0] for each in found.values()] == [np.random.RandomState(seed).random()] * 2
        # Dask and Prefect draw from Python's generator too, one 32-bit word at a time.
        stream = random.Random(seed)
        early = {stream.getrandbits(32) for _ in range(10_000)}
        assert {each[1] for each in found.values()} <= early

    def plugins(dask_worker):
        return [name for name in dask_worker.plugins if "seed" in name]

    wait_until(lambda: not any(cluster.client.run(plugins).values()), "the seeder to be removed")


@given(st.integers(1, 9))
def test_batch_results_are_concatenated_in_row_order(size):
    sizes = []

    def doubled(batch):
        sizes.append(len(batch))
        return batch.reset_index(drop=True) * 2

    assert in_batches(ROWS, doubled, size).equals(ROWS * 2)
    assert (max(sizes), len(sizes)) == (min(size, 7), -(-7 // size))
    assert in_batches(ROWS, lambda batch: batch["x"].tolist(), size).equals(ROWS["x"])
    pairs = in_batches(ROWS["x"], lambda batch: np.c_[batch, -batch], size)
    assert pairs[1].equals(-ROWS["x"])
    assert in_batches(np.arange(7), np.negative, size).tolist() == list(range(0, -7, -1))
    assert in_batches(list("abcdefg"), lambda batch: batch, size) == list("abcdefg")
    assert in_batches(ROWS[:0], lambda batch: 1 / 0, size).empty


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: in_batches(ROWS, lambda batch: batch[1:], 4), "batch of 4 it gave 3"),
        (lambda: in_batches(ROWS, len), "no list, array or table"),
        (lambda: in_batches(ROWS, len, 0), "at least 1"),
        (lambda: in_batches(dd.from_pandas(ROWS, 1), len), "map_partitions"),
        (lambda: load_once("model", "model.pt"), "a function that loads"),
        (lambda: seed_workers(-1), "from 0 to"),
        (lambda: pool_size("tpu"), "'cpu' or 'gpu'"),
        (gpu_memory, "inside a flow"),
    ],
)
def test_invalid_arguments_give_clear_errors(call, message):
    with pytest.raises(HeteroError, match=message):
        call()
