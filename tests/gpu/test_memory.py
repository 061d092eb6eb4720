"""The memory tiers, RMM, and GPUs that are full."""

from contextlib import contextmanager

import dask.dataframe as dd
import pytest
import xgboost.dask
from distributed import get_client, get_worker
from prefect import task

from prefect_hetero import HeteroError, RMMConfig, make_dmatrix, to_gpu, train_xgboost
from prefect_hetero.clusters.gpus import current_gpu_now
from prefect_hetero.models.model import internals_of
from tests.clusters import gpu_of
from tests.failures.helpers import PARAMS, assert_clean, rows
from tests.failures.test_memory import wide
from tests.gpu import simulator
from tests.gpu.helpers import gpu_workers, layout, run
from tests.models.cases import CASES, TRAIN, spread
from tests.support import wait_until
from tests.witness import log_of, this_run

pytestmark = pytest.mark.gpu

MB = 10**6


@contextmanager
def leaving_free(cluster, count):
    """Fill the first GPU until only so many bytes are free."""
    first = [gpu_workers(cluster)["gpu-0"]]

    def fill(dask_worker):
        import cupy
        import rmm

        from prefect_hetero.clusters.gpus import current_gpu_now

        cupy.get_default_memory_pool().free_all_blocks()
        dask_worker.taken = rmm.DeviceBuffer(size=current_gpu_now().free - count)

    cluster.client.run(fill, workers=first)
    try:
        yield
    finally:
        cluster.client.run(
            lambda dask_worker: vars(dask_worker).pop("taken") and None, workers=first
        )


def wide_matrix(cluster, **options):
    """Return a matrix of 20 MB for each GPU. Its bins and state are estimated at 112 MB."""
    frame = dd.from_map(wide, range(2 * len(gpu_workers(cluster))))
    return make_dmatrix.submit(frame, label="y", **options).result()


def train(matrix, **options):
    model = train_xgboost.submit(matrix, params=PARAMS | {"eta": 1}, rounds=2, **options).result()
    assert model.history.popitem()[1]["logloss"][-1] < 0.05
    assert "calibration" in internals_of(model).metadata.diagnostics
    return this_run()


def places(cluster, matrix):
    return {place for _, place in layout(cluster, matrix)}


def assert_logged(run_id, *texts):
    for text in texts:
        wait_until(lambda text=text: text in log_of(run_id), f"the log to say {text!r}", 20)


# At these sizes, real XGBoost's own needs for a context and its pools would decide instead.
@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("free", "place", "said"),
    [
        (300 * MB, "gpu", "Training keeps the rows in GPU memory: on gpu-0"),
        (150 * MB, "host", "Training streams the rows from the host, and bins them on the GPU"),
        (109 * MB, "disk", "Training uses external memory, which is slower: on gpu-0"),
    ],
)
def test_the_fullest_gpu_decides_the_tier_and_the_log_says_why(gpus, free, place, said):
    def body():
        matrix = wide_matrix(gpus)
        assert places(gpus, matrix) == {place}
        return train(matrix)

    with leaving_free(gpus, free):
        run_id = run(gpus, body)
    assert_logged(run_id, said, "the float32 rows take about 19.07 MiB", "MiB free")
    assert_clean(gpus)


@pytest.mark.simulated_gpu
def test_binned_rows_stay_on_the_gpu_and_count_in_the_estimate_until_it_fills_up(gpus):
    def kept():
        from prefect_hetero.execution.cache import cache

        return cache.nbytes(on_gpu=True)

    def body():
        matrix, first = wide_matrix(gpus), gpu_workers(gpus)["gpu-0"]
        train(matrix)
        run_id = train(matrix)
        assert gpus.client.run(kept)[first]
        with leaving_free(gpus, MB):
            wait_until(lambda: not gpus.client.run(kept)[first], "the binned rows to make room")
        return run_id

    assert_logged(run(gpus, body), "of binned rows from earlier trainings")


@pytest.mark.simulated_gpu
def test_rows_leave_the_gpu_when_all_the_matrices_of_a_training_need_the_room(gpus):
    def body():
        matrix, valid = wide_matrix(gpus), wide_matrix(gpus)
        assert places(gpus, matrix) == places(gpus, valid) == {"gpu"}
        run_id = train(matrix, evals={"valid": valid})
        assert places(gpus, matrix) == places(gpus, valid) == {"host"}
        return run_id

    with leaving_free(gpus, 330 * MB):
        assert_logged(run(gpus, body), "Training streams the rows", "take about 38.15 MiB")


@pytest.mark.simulated_gpu
def test_a_gpu_that_has_no_room_in_any_tier_is_named_before_rows_are_sent(gpus):
    message = r"Out of memory: the worker gpu-0 needs about 107\.\d+ MiB .* had 47\.68 MiB free"
    with leaving_free(gpus, 50 * MB), pytest.raises(HeteroError, match=message):
        run(gpus, lambda: wide_matrix(gpus))
    assert_clean(gpus)


@pytest.mark.simulated_gpu
def test_a_ranking_streams_whole_queries_from_the_host(gpus):
    case = CASES["ranking"]

    def body():
        matrix = make_dmatrix.submit(spread(TRAIN), **case.matrix_options()).result()
        model = train_xgboost.submit(matrix, workers=1, **case.train_options()).result()
        return places(gpus, matrix), model.history["train"]["ndcg"][-1]

    with leaving_free(gpus, 570_000):
        place, streamed = run(gpus, body)
    assert place == {"host"}
    assert run(gpus, body) == ({"gpu"}, pytest.approx(streamed, abs=1e-3))


@pytest.mark.simulated_gpu
def test_streamed_rows_serve_unbinned_sets_and_stock_xgboost(gpus):
    @task(tags=["gpu"])
    def stock(matrix):
        params = PARAMS | {"eta": 1, "device": "cuda"}
        return xgboost.dask.train(get_client(), params, matrix, 2, evals=[(matrix, "train")])

    def body():
        matrix = wide_matrix(gpus)
        assert places(gpus, matrix) == {"host"}
        assert stock.submit(matrix).result()["history"]["train"]["logloss"][-1] < 0.05
        # A continued model's validation rows are not binned, and one worker has none of them.
        one = make_dmatrix.submit(wide(9).head(1), label="y")
        model = train_xgboost.submit(matrix, params=PARAMS | {"eta": 1}, rounds=1)
        train(matrix, model=model, evals={"one": one})

    with leaving_free(gpus, 200 * MB):
        run(gpus, body)


class ReportPool(xgboost.callback.TrainingCallback):
    def after_training(self, model):
        from cuda.bindings import driver

        config = xgboost.get_config()
        if simulator.is_active() and config["use_cuda_async_pool"]:
            assert driver.default_pool.release_threshold
        model.set_attr(pooled=str(config["use_cuda_async_pool"] or config["use_rmm"]))
        return model


def test_external_memory_has_a_pool_and_gives_the_same_model(gpus):
    def body():
        matrices = (
            make_dmatrix.submit(rows.submit(), label="y", external_memory=e) for e in (0, 1)
        )
        options = {"params": PARAMS, "rounds": 10, "callbacks": [ReportPool()]}
        return [train_xgboost.submit(matrix, **options).result() for matrix in matrices]

    plain, external = run(gpus, body)
    assert external.booster.attr("pooled") == "True"
    scores = [model.history["train"]["logloss"] for model in (plain, external)]
    assert scores[1] == pytest.approx(scores[0], rel=0.02)


class Exhaust(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        import cupy
        import rmm

        if get_worker().name == "gpu-0":
            cupy.get_default_memory_pool().free_all_blocks()
            rmm.DeviceBuffer(size=2 * current_gpu_now().memory)


def test_a_gpu_that_fills_up_in_training_is_named_and_the_next_training_works(gpus):
    def body():
        matrix = make_dmatrix.submit(rows.submit(), label="y")
        with pytest.raises(HeteroError, match=r"Out of memory: the worker gpu-0 .* its GPU had"):
            train_xgboost.submit(matrix, params=PARAMS, callbacks=[Exhaust()]).result()
        return train_xgboost.submit(matrix, params=PARAMS, rounds=2).result()

    assert run(gpus, body, silence_seconds=15).booster.num_boosted_rounds() == 2
    assert_clean(gpus)


def test_a_partition_that_finds_its_gpu_full_fails_its_task(gpus, two_gpus):
    first, second = gpu_workers(gpus).values()

    def make():
        import cupy

        return cupy.zeros(400 * MB, "uint8")

    @task(tags=["gpu"])
    def move():
        client = get_client()
        return client.submit(len, client.submit(make, workers=[second]), workers=[first]).result()

    with leaving_free(gpus, 100 * MB), pytest.raises(MemoryError):
        run(gpus, lambda: move.submit().result())
    assert_clean(gpus)


@pytest.fixture
def plain_worker(start_cluster):
    """A cluster whose GPU worker is Dask's own, and not dask-cuda's."""
    cluster = start_cluster(gpu=0)
    cluster.add_worker("gpu-0", "--memory-limit", "2GB", env=gpu_of(0))
    return cluster


def test_a_plain_worker_gives_its_gpu_memory_back_and_then_keeps_to_an_rmm_cap(plain_worker):
    def pooled():
        import cupy

        return cupy.get_default_memory_pool().total_bytes()

    def in_pool():
        (found,) = plain_worker.client.run(
            pooled, workers=[*gpu_workers(plain_worker).values()]
        ).values()
        return found

    def hold():
        matrix = wide_matrix(plain_worker)
        assert in_pool() >= 20 * MB
        return places(plain_worker, matrix)

    assert run(plain_worker, hold) == {"gpu"}
    wait_until(lambda: in_pool() == 0, "CuPy's pool to be emptied")

    def capped():
        frame = to_gpu.submit(dd.from_map(wide, range(16)))
        matrix = make_dmatrix.submit(frame, label="y").result()
        return places(plain_worker, matrix), train(matrix)

    place, run_id = run(
        plain_worker, capped, rmm=RMMConfig(pool_size="64MB", maximum_pool_size="150MB")
    )
    assert place == {"host"}
    assert_logged(run_id, "but RMM's cap leaves only")


@pytest.mark.simulated_gpu
def test_what_the_asynchronous_allocator_only_keeps_counts_as_free(plain_worker):
    @task(tags=["gpu"])
    def peak():
        import rmm

        rmm.DeviceBuffer(size=current_gpu_now().free - 50 * MB)
        return current_gpu_now().free

    def body():
        assert peak.submit().result() == 50 * MB
        return places(plain_worker, wide_matrix(plain_worker))

    assert run(plain_worker, body, rmm=RMMConfig(async_alloc=True)) == {"gpu"}
