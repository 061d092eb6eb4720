"""Measures what memory the workers of a training have."""

import math
from collections.abc import Sequence

import xgboost
from distributed import Worker, get_worker

from prefect_hetero.clusters.gpus import current_gpu_now, free_cupy_pool
from prefect_hetero.clusters.rmm import in_bytes
from prefect_hetero.clusters.rmm_setup import settings_of, trim_rmm_pool
from prefect_hetero.clusters.versions import run_on_workers
from prefect_hetero.data.devices import is_on_gpu
from prefect_hetero.dataset.capacity import Memory
from prefect_hetero.dataset.partitions import Part
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.training.worker_group import Crew


def host_memory(crew: Crew) -> dict[str, Memory]:
    return {at: Memory(worker.name, worker.memory_limit) for at, (worker, _) in crew.items()}


def memory_of(crew: Crew, context: PlacementContext) -> dict[str, Memory]:
    """Return what each worker has now. For one that does not answer, its GPU's last figure."""
    gpus = {at: (worker, gpu) for at, (worker, gpu) in crew.items() if gpu}
    known = {
        at: Memory(w.name, w.memory_limit, gpu.free or math.inf) for at, (w, gpu) in gpus.items()
    }
    return host_memory(crew) | known | run_on_workers(context.client, measure, workers=list(gpus))


def measure(share: Sequence[Part] = (), dask_worker: Worker | None = None) -> Memory:
    """Return what this GPU worker would have if none of its share were on the GPU."""
    worker = dask_worker or get_worker()
    release_unused(worker)
    gpu, rmm = current_gpu_now(), settings_of(worker)
    assert gpu
    sizes = (rmm.get("rmm_pool_size"), rmm.get("rmm_maximum_pool_size"))
    pool, cap = (in_bytes(size, gpu.memory) if size else 0 for size in sizes)
    own = sum(array.nbytes for part in share for array in part.values() if is_on_gpu(array))
    if not gpu.memory:
        free = math.inf
    elif xgboost_uses_rmm():
        free = min(gpu.free + max(pool, own), cap or math.inf)
    else:
        # A pool keeps what is given back to it, and XGBoost allocates outside the pool.
        free = gpu.free + (0 if pool else own)
    limit, held = worker.memory_manager.memory_limit or 0, max(worker.state.nbytes - own, 0)
    return Memory(str(worker.name), limit, free, cap or math.inf, held, bool(share) and not own)


def release_unused(worker: Worker) -> None:
    """Hand back the GPU memory that allocators only keep, where they can."""
    free_cupy_pool()
    if settings_of(worker).get("rmm_async"):
        trim_rmm_pool()


def xgboost_uses_rmm() -> bool:
    """RAPIDS' conda build does, and PyPI's does not."""
    return bool(xgboost.build_info().get("USE_RMM"))
