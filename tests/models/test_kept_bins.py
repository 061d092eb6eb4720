"""Binned rows stay on their workers between trainings, until they or their room are not wanted."""

import gc

import numpy as np
import pytest
from distributed import get_client, get_worker
from hypothesis import given
from hypothesis import strategies as st
from prefect import flow, task

from prefect_hetero import make_dmatrix, train_xgboost
from prefect_hetero.dataset import capacity
from prefect_hetero.dataset.capacity import Memory, Tier, Workload
from prefect_hetero.execution.cache import Cache
from tests.failures.helpers import rows
from tests.models.cases import VALID
from tests.models.running import matrix, on_gpu_pool
from tests.support import wait_until


def uses(_, rows):
    """A metric that counts the rounds in which this very DMatrix has been scored."""
    rows.uses = getattr(rows, "uses", 0) + 1
    return "uses", rows.uses


def relabel(scores, rows):
    if get_worker().name == "gpu-1":
        rows.set_label(rows.get_label() * 0)
    return uses(scores, rows)


def kept_bytes():
    from prefect_hetero.execution.cache import cache

    return cache.nbytes(on_gpu=False)


def kept(client):
    return sum(client.run(kept_bytes).values())


@pytest.fixture(scope="module")
def results(cluster):
    def sequence():
        train, valid, found = matrix(), matrix(VALID, 2), {}

        def run(name, metric=uses, evals=None, **params):
            evals = {"train": train, "valid": valid} if evals is None else evals
            model = train_xgboost.fn(train, evals=evals, params=params, rounds=2, metric=metric)
            found[name] = model.history, model.predict(VALID).to_numpy()

        run("first")
        run("second")
        run("deeper", max_depth=8)
        run("other bins", max_bin=16)
        run("back")
        run("relabelled", relabel)
        run("after that")
        run("unscored", None, {})
        assert kept(get_client())
        return found

    return on_gpu_pool(cluster, {"sequence": sequence})["sequence"]


@pytest.mark.parametrize(
    ("name", "count"),
    [("first", 2), ("second", 4), ("deeper", 6), ("other bins", 2), ("back", 8), ("after that", 2)],
)
def test_rows_are_binned_once_for_each_max_bin_unless_a_function_changes_them(results, name, count):
    history, _ = results[name]
    assert history["train"]["uses"][-1] == history["valid"]["uses"][-1] == count


@pytest.mark.parametrize("name", ["second", "back", "after that", "unscored"])
def test_kept_rows_give_the_same_model(results, name):
    np.testing.assert_array_equal(results[name][1], results["first"][1])


def test_empty_evals_score_nothing(results):
    assert results["unscored"][0] == {}


def test_binned_rows_go_with_their_matrix_or_when_memory_is_short(cluster):
    def set_limit(limit, dask_worker):
        dask_worker.memory_manager.memory_limit = limit or int(
            dask_worker.monitor.get_process_memory() / 0.65
        )

    @task(tags=["gpu"])
    def run_all():
        client, made = get_client(), make_dmatrix.fn(rows.fn(0, 2000), label="y")
        train_xgboost.fn(made, rounds=1)
        assert kept(client)
        try:
            client.run(set_limit, None)
            wait_until(lambda: not kept(client), "the binned rows to make room")
        finally:
            client.run(set_limit, 4 * 10**9)
        train_xgboost.fn(made, rounds=1)
        assert kept(client)
        del made
        gc.collect()
        wait_until(lambda: not kept(client), "the binned rows to go with their matrix")

    flow(task_runner=cluster.runner())(lambda: run_all.submit().result())()


class Source:
    pass


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=12), st.integers(0, 40))
def test_shrinking_drops_the_fewest_and_oldest_values_of_one_device(values, room):
    cache, source = Cache(), Source()
    for key, (nbytes, on_gpu) in enumerate(values):
        cache.put(key, nbytes, nbytes, on_gpu, [source])
    cache.shrink_to(room, on_gpu=True)
    for key, (_, on_gpu) in enumerate(values):
        with_newer = sum(nbytes for nbytes, is_on_gpu in values[key:] if is_on_gpu)
        assert (cache.take(key) is None) == (on_gpu and with_newer > room)


def test_kept_rows_count_as_free_and_only_ample_room_is_left_to_them():
    workload, memory = Workload(1e8, 50), Memory("gpu-0", 500e9, gpu=80e9, cached=30e9)
    choice = capacity.choose_tier(workload, memory)
    assert "counting 27.94 GiB of binned rows from earlier trainings" in choice.reason
    spare = [capacity.spare_bytes(workload, memory, tier, on_gpu=True) for tier in Tier]
    assert 0 == spare[-1] < spare[0] < spare[2] < 80e9 - workload.bins - workload.state
