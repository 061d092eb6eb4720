"""`prefect-hetero doctor`. Without `--train` it only looks, and installs nothing on the cluster."""

import argparse
from typing import Any, cast

from dask.utils import format_bytes
from distributed import Client

from prefect_hetero._compat.dask_cluster import worker_plugin_names
from prefect_hetero.cli.common import cluster_of, print_notices
from prefect_hetero.clusters.base import ClusterBlock, ClusterSettings, Target, load_cluster
from prefect_hetero.clusters.existing import ExistingCluster
from prefect_hetero.clusters.gpus import GPUInfo, incompatibility
from prefect_hetero.clusters.lifecycle import open_cluster
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.clusters.versions import Mismatch, mismatches, probe_all
from prefect_hetero.execution.client import address_of, open_client
from prefect_hetero.placement.pools import (
    GPU,
    WorkerInfo,
    count_pools,
    show_resources,
    start_command,
)
from prefect_hetero.preload import worker_preload


def run(arguments: argparse.Namespace) -> int:
    given = cluster_of(arguments) or LocalMixedCluster()
    block = load_cluster(given) if isinstance(given, str) else given
    with open_cluster(block, worker_preload()) as target:
        with open_client(target) as client:
            address, problems = (
                client.scheduler.address,
                _inspect_cluster(client, block.require_gpu),
            )
        problems += [Mismatch(warning, False) for warning in target.warnings]
        print()
        if arguments.train and any(problem.fatal for problem in problems):
            print("No model is trained until these problems are solved.")
        elif arguments.train:
            print_notices(arguments)
            problems += [Mismatch(text, True) for text in _train(block, target, address)]

    for problem in sorted(problems, key=lambda problem: not problem.fatal):
        print(f"{'Problem' if problem.fatal else 'Note'}: {problem.text}")
    if any(problem.fatal for problem in problems):
        return 1
    print("No problems found.")
    return 0


def _train(block: ClusterBlock, target: Target, address: str) -> list[str]:
    from prefect_hetero.cli.doctor_training import check_training
    from prefect_hetero.runner import HeteroTaskRunner

    if isinstance(block, ExistingCluster):
        return check_training(HeteroTaskRunner(block))
    # The Block itself would start a second cluster.
    settings = {name: getattr(block, name) for name in ClusterSettings.model_fields}
    settings |= {"rmm": None} if target.rmm_applied else {}
    started = ExistingCluster(address=address, **settings)
    return check_training(HeteroTaskRunner(started, client_kwargs=target.client_options))


def _inspect_cluster(client: Client, require_gpu: bool) -> list[Mismatch]:
    """Print what each process has, and return the problems."""
    address = address_of(client)
    here, scheduler, nodes = probe_all(client, "describe")
    # A dask-cuda worker has this plugin, but no GPU resource until a run gives it one.
    is_dask_cuda = {
        at: any(name.startswith("RMMSetup") for name in names)
        for at, names in worker_plugin_names(client).items()
    }
    known = client.sync(cast(Any, client.scheduler).identity, n_workers=-1)["workers"]
    workers = [
        WorkerInfo(at, str(w["name"]), w["nthreads"], w["memory_limit"] or 0, resources)
        for at, w in known.items()
        if at in nodes
        for resources in [({GPU: 1} if is_dask_cuda.get(at) else {}) | w["resources"]]
    ]
    workers.sort(key=lambda worker: (worker.pool, len(worker.name), worker.name))

    print(f"Scheduler {address} on {scheduler['host']}, with {count_pools(workers)}")
    print(f"  packages    {_packages(scheduler)}\nThis process\n  packages    {_packages(here)}")
    problems = mismatches("The scheduler", scheduler["versions"], here["versions"], is_worker=False)
    for worker in workers:
        _show(worker, nodes[worker.address], here)
        problems += _problems_of(worker, nodes[worker.address], here, require_gpu)
    if not any(worker.pool == "gpu" for worker in workers):
        remedy = start_command({GPU: 1}, address)
        problems.append(
            Mismatch(f"There is no GPU worker. Start one with `{remedy}`.", require_gpu)
        )
    return problems


def _show(worker: WorkerInfo, node: dict[str, Any], here: dict[str, Any]) -> None:
    memory = format_bytes(worker.memory_limit) if worker.memory_limit else "unlimited"
    gpu = node["gpu"]
    gpu_memory = (
        gpu and f"{gpu['name']}, {format_bytes(gpu['free'])} of {format_bytes(gpu['memory'])} free"
    )
    lines = {
        "pool": f"{worker.pool}, {worker.threads} thread(s), {memory} of memory",
        "resources": show_resources(worker.resources) or "none",
        "GPU memory": gpu_memory or "no GPU",
        **({"CUDA": _cuda(gpu)} if gpu else {}),
        "interfaces": ", ".join(f"{name} {ip}" for name, ip in node["interfaces"].items()),
        "packages": "as this process" if node["versions"] == here["versions"] else _packages(node),
    }
    print(f"Worker {worker.name} on {node['host']} ({worker.address})")
    for title, text in lines.items():
        print(f"  {title:<12}{text}")


def _problems_of(
    worker: WorkerInfo, node: dict[str, Any], here: dict[str, Any], require_gpu: bool
) -> list[Mismatch]:
    who, is_gpu = f"The worker {worker.name}", worker.pool == "gpu"
    found = mismatches(who, node["versions"], here["versions"], True, is_gpu and bool(node["gpu"]))
    if is_gpu and "gpu_error" in node:
        found.append(Mismatch(f"{who} cannot use its GPU. {node['gpu_error']}", True))
    elif is_gpu and not node["gpu"]:
        found.append(Mismatch(f"{who} is in the GPU pool but has no GPU.", require_gpu))
    elif is_gpu:
        builds = node["gpu"]["builds"]
        gpu = GPUInfo(**{name: value for name, value in node["gpu"].items() if name != "builds"})
        if problem := incompatibility(gpu, builds):
            found.append(Mismatch(f"{who} cannot use its GPU. {problem}", True))
        elif len(set(builds.values())) > 1:
            text = f"{who} has builds for two CUDA versions. If they clash, use `gpu-cu12` there."
            found.append(Mismatch(text, False))
    return found


def _cuda(gpu: dict[str, Any]) -> str:
    newest = ".".join(map(str, gpu["cuda"] or ["unknown"]))
    builds = ", ".join(f"{name} for CUDA {major}" for name, major in gpu["builds"].items())
    return (
        f"driver {gpu['driver']} (up to CUDA {newest}), compute capability "
        f"{gpu['capability'] or 'unknown'}; {builds or 'no GPU libraries'}"
    )


def _packages(node: dict[str, Any]) -> str:
    return ", ".join(f"{name} {version}" for name, version in node["versions"].items() if version)
