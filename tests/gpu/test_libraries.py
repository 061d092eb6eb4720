"""nvForest and PyTorch, which the simulator does not imitate."""

import pytest
from prefect import flow, task

from prefect_hetero import (
    HeteroTaskRunner,
    LocalMixedCluster,
    RMMConfig,
    evaluate,
    gpu_memory,
    in_batches,
    load_once,
    seed_workers,
    train_forest,
)
from prefect_hetero.models.model import internals_of
from tests.models.cases import TRAIN, VALID, spread
from tests.worked.test_estimators import ASKED, FEATURES, PLACES

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu, pytest.mark.usefixtures("prefect_api")]


def one_gpu(**settings):
    return LocalMixedCluster(cpu_workers=1, gpu_workers=1, require_gpu=True, **settings)


def test_nvforest_and_treelite_agree_on_a_forest_from_cuml():
    pytest.importorskip("cuml")

    @flow(task_runner=HeteroTaskRunner(one_gpu()))
    def on_gpu():
        for label, metric, good in [("value", "rmse", (0, 1)), ("band", "accuracy", (0.7, 1))]:
            model = train_forest.submit(spread(TRAIN), label=label, features=FEATURES).result()
            assert internals_of(model).metadata.device == "cuda"
            by_treelite, by_nvforest = (
                evaluate.with_options(tags=[pool]).submit(model, spread(VALID)).result()[metric]
                for pool in ("cpu", "gpu")
            )
            assert good[0] < by_treelite < good[1]
            assert by_nvforest == pytest.approx(by_treelite, rel=1e-3)

    on_gpu()


@task(tags=["gpu"])
def use_the_gpu():
    import cupy
    import rmm.statistics
    import torch

    draws = float(torch.rand(1, device="cuda")), float(cupy.random.random())
    with rmm.statistics.statistics():
        held = torch.zeros(2**20, device="cuda"), cupy.zeros(2**20, "float32")
        assert rmm.statistics.get_statistics().current_bytes >= sum(each.nbytes for each in held)
    network = load_once("network", lambda: torch.nn.Linear(2, 1).cuda())
    scores = in_batches(ASKED[PLACES], lambda b: network(torch.tensor(b.values).cuda())[:, 0], 32)
    assert scores.index.equals(ASKED.index)
    return draws


def test_pytorch_and_cupy_are_seeded_and_allocate_from_the_pool(start_cluster):
    pytest.importorskip("torch")
    rmm = RMMConfig(pool_size="1GB", torch_allocator=True, cupy_allocator=True)

    @flow(task_runner=HeteroTaskRunner())
    def own_model(cluster):
        seed_workers(3)
        draws = use_the_gpu.submit().result()
        (memory,) = gpu_memory().values()
        assert 10**9 <= memory["used"] < memory["total"]
        return draws

    existing = start_cluster(cpu=1, gpu=1, on_gpus=True).block(rmm=rmm)
    assert own_model(one_gpu(rmm=rmm)) == own_model(existing)
