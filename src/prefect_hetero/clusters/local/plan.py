"""Which workers a local cluster gets on a given machine. No I/O."""

from dataclasses import dataclass, replace
from typing import Any

from prefect_hetero.clusters.gpus import GPUInfo
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.clusters.rmm import (
    check_fits,
    dask_cuda_options,
    starvation_warning,
    with_bytes,
)
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.pools import GPU, show_resources

_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
# dask-cuda's default for a GPU that has memory of its own.
_DEFAULT_DEVICE_LIMIT = 0.8


@dataclass(frozen=True)
class WorkerPlan:
    """The arguments of each `Nanny`, and of the `CUDAWorker` that serves `devices`.

    Attributes:
        gpu_memory: The bytes of each device.
    """

    nannies: list[dict[str, Any]]
    cuda_worker: dict[str, Any]
    devices: list[str]
    counts: dict[str, int]
    warnings: tuple[str, ...]
    gpu_memory: dict[str, int]

    def cuda_workers(self) -> list[tuple[dict[str, Any], list[str]]]:
        """Return each `CUDAWorker`'s arguments and devices. Unequal GPUs get one each."""
        if not self.cuda_worker:
            return []
        options = {"device_memory_limit": _DEFAULT_DEVICE_LIMIT} | self.cuda_worker
        sizes = [self.gpu_memory[device] for device in self.devices]
        if len(set(sizes)) == 1:
            return [(with_bytes(options, sizes[0]) if sizes[0] else self.cuda_worker, self.devices)]
        return [
            (with_bytes(options, size) | {"name": f"{options['name']}-{index}"}, [device])
            for index, (device, size) in enumerate(zip(self.devices, sizes, strict=True))
        ]


def plan_workers(
    block: LocalMixedCluster, cores: int, memory: int, gpus: list[GPUInfo]
) -> WorkerPlan:
    gpu_count = (len(gpus) or 1) if block.gpu_workers is None else block.gpu_workers
    cpu_count = (
        max(cores // block.cpu_threads, 1) if block.cpu_workers is None else block.cpu_workers
    )
    _check_gpus(block, gpu_count, gpus)
    gpus = gpus[:gpu_count]

    # A limit reserves nothing and both pools are seldom full, so each may use all the memory.
    cpu_options = {
        **_LOOPBACK,
        "nthreads": block.cpu_threads,
        "memory_limit": block.cpu_memory_limit or memory // max(cpu_count, 1),
        "resources": block.cpu_resources,
    }
    gpu_options: dict[str, Any] = {
        **_LOOPBACK,
        "nthreads": block.gpu_threads or (1 if gpus else max(cores // max(gpu_count, 1), 1)),
        "memory_limit": block.gpu_memory_limit or memory // max(gpu_count, 1),
        "resources": {GPU: 1, **block.gpu_resources},
    }
    nannies = [_nanny(f"cpu-{i}", cpu_options | block.cpu_worker_options) for i in range(cpu_count)]
    cuda_worker: dict[str, Any] = {}
    if gpus:
        cuda_worker = gpu_options | _cuda_options(block) | block.gpu_worker_options
        cuda_worker |= {"name": "gpu" if gpu_count > 1 else "gpu-0"}
        if not isinstance(cuda_worker["resources"], str):
            cuda_worker["resources"] = show_resources(cuda_worker["resources"])
    else:
        nannies += [
            _nanny(f"gpu-{i}", gpu_options | block.gpu_worker_options) for i in range(gpu_count)
        ]

    warnings = []
    if block.rmm and gpu_count:
        warnings.append(starvation_warning(block.rmm, min((g.memory for g in gpus), default=0)))
    if gpu_count and not gpus and (unused := _cuda_options(block)):
        warnings.append(f"This machine has no GPU, so {', '.join(unused)} will not be applied.")
    counts = {"cpu": cpu_count, "gpu": gpu_count}
    sizes = {gpu.id: gpu.memory for gpu in gpus}
    return WorkerPlan(
        nannies, cuda_worker, list(sizes), counts, tuple(filter(None, warnings)), sizes
    )


def _check_gpus(block: LocalMixedCluster, gpu_count: int, gpus: list[GPUInfo]) -> None:
    if block.require_gpu and not gpus:
        raise HeteroError(
            "The cluster has require_gpu=True, but no GPU is visible on this machine. Check "
            "`nvidia-smi` and CUDA_VISIBLE_DEVICES, or turn require_gpu off to use the CPU."
        )
    if block.visible_devices and len(gpus) < len(block.visible_devices):
        raise HeteroError(
            f"visible_devices names {block.visible_devices}, but only {len(gpus)} of them can be "
            "found. `nvidia-smi -L` lists this machine's GPUs."
        )
    if gpus and gpu_count > len(gpus):
        raise HeteroError(
            f"gpu_workers is {gpu_count}, but {len(gpus)} GPU(s) are visible, and each worker "
            "needs one of its own. Lower it, or leave it empty."
        )
    if gpus and "CUDA_VISIBLE_DEVICES" in block.gpu_worker_options.get("env", {}):
        raise HeteroError(
            "The `env` of gpu_worker_options sets CUDA_VISIBLE_DEVICES, but each GPU worker needs "
            "a value of its own. Choose the GPUs with visible_devices."
        )
    if block.rmm:
        for gpu in gpus[:gpu_count]:
            check_fits(block.rmm, gpu.memory)


def _cuda_options(block: LocalMixedCluster) -> dict[str, Any]:
    options = {
        "device_memory_limit": block.device_memory_limit,
        "enable_cudf_spill": block.enable_cudf_spill,
        "enable_tcp_over_ucx": block.protocol == "ucx",
        "enable_nvlink": block.enable_nvlink,
    }
    return dask_cuda_options(block.rmm) | {name: value for name, value in options.items() if value}


def _nanny(name: str, options: dict[str, Any]) -> dict[str, Any]:
    # A worker that is not assigned a GPU must never open a CUDA context.
    return {**options, "name": name, "env": {"CUDA_VISIBLE_DEVICES": "", **options.get("env", {})}}


def split_plan(plan: WorkerPlan, names: list[str]) -> list[tuple[list[str], WorkerPlan]]:
    """Return the plans that start just these workers, each with its workers' names."""
    indexes = [index for index in range(len(plan.devices)) if f"gpu-{index}" in names]
    nannies = [nanny for nanny in plan.nannies if nanny["name"] in names]
    # dask-cuda numbers its workers from 0, so only the first GPUs can start together.
    together = len(indexes) > 1 and indexes == list(range(len(indexes)))
    first = replace(plan, nannies=nannies, cuda_worker={}, devices=[])
    if together:
        first = replace(first, cuda_worker=plan.cuda_worker, devices=plan.devices[: len(indexes)])
        return [(names, first)]
    plans = [([nanny["name"] for nanny in nannies], first)] if nannies else []
    for index in indexes:
        worker = plan.cuda_worker | {"name": f"gpu-{index}"}
        alone = replace(plan, nannies=[], cuda_worker=worker, devices=[plan.devices[index]])
        plans.append(([f"gpu-{index}"], alone))
    return plans
