"""`prefect-hetero doctor`. It only looks: nothing is installed on the cluster."""

import argparse
from typing import Any

from dask.utils import format_bytes

from prefect_hetero.cli.common import cluster_of
from prefect_hetero.clusters.base import load_cluster
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.clusters.survey import Mismatch, ask_all, mismatches
from prefect_hetero.execution.connection import open_client
from prefect_hetero.placement.pools import (
    GPU,
    WorkerInfo,
    count_pools,
    show_resources,
    start_command,
)

# A dask-cuda worker has this plugin, but no GPU resource until a run gives it one.
_IS_DASK_CUDA = (
    "any(name.startswith('RMMSetup') for worker in __import__('distributed').Worker._instances "
    "for name in worker.plugins)"
)


def run(arguments: argparse.Namespace) -> int:
    given = cluster_of(arguments) or LocalMixedCluster()
    block = load_cluster(given) if isinstance(given, str) else given
    with block._open() as target, open_client(target) as client:
        address = client.scheduler.address
        here, scheduler, nodes = ask_all(client, "describe")
        is_dask_cuda = client.run(eval, _IS_DASK_CUDA, {})
        known = client.sync(client.scheduler.identity, n_workers=-1)["workers"]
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
        problems += _problems_of(worker, nodes[worker.address], here, block.require_gpu)
    if not any(worker.pool == "gpu" for worker in workers):
        remedy = start_command({GPU: 1}, address)
        problems.append(
            Mismatch(f"There is no GPU worker. Start one with `{remedy}`.", block.require_gpu)
        )
    problems += [Mismatch(warning, False) for warning in target.warnings]

    print()
    for problem in sorted(problems, key=lambda problem: not problem.fatal):
        print(f"{'Problem' if problem.fatal else 'Note'}: {problem.text}")
    if any(problem.fatal for problem in problems):
        return 1
    print("No problems found.")
    return 0


def _show(worker: WorkerInfo, node: dict[str, Any], here: dict[str, Any]) -> None:
    memory = format_bytes(worker.memory_limit) if worker.memory_limit else "unlimited"
    card = node["card"]
    gpu = (
        card
        and f"{card['name']}, {format_bytes(card['free'])} of {format_bytes(card['memory'])} free"
    )
    lines = {
        "pool": f"{worker.pool}, {worker.threads} thread(s), {memory} of memory",
        "resources": show_resources(worker.resources) or "none",
        "GPU memory": gpu or "no card",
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
    found = mismatches(who, node["versions"], here["versions"], True, is_gpu and bool(node["card"]))
    if is_gpu and "card_error" in node:
        found.append(Mismatch(f"{who} cannot use its card. {node['card_error']}", True))
    elif is_gpu and not node["card"]:
        found.append(Mismatch(f"{who} is in the GPU pool but has no card.", require_gpu))
    return found


def _packages(node: dict[str, Any]) -> str:
    return ", ".join(f"{name} {version}" for name, version in node["versions"].items() if version)
