"""A pool of chosen workers. It reaches into the resources of the scheduler and of those workers."""

import hashlib
from collections.abc import Sequence

from distributed import Scheduler, Worker

from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pools import MARKER_PREFIX, Resources


def subset(context: PlacementContext, addresses: Sequence[str]) -> Resources:
    """Mark these workers, and return the pool that has just them.

    Dask cannot take a resource away, so the marker is named after its workers: it is never wrong
    later, and the same workers never get a second one.
    """
    digest = hashlib.sha256(" ".join(sorted(addresses)).encode()).hexdigest()
    marker = f"{MARKER_PREFIX}subset-{digest[:12]}"
    context.client.run(_on_worker, marker, workers=list(addresses))
    context.client.run_on_scheduler(_on_scheduler, marker, list(addresses))
    return {marker: 0}


def _on_worker(marker: str, dask_worker: Worker) -> None:
    dask_worker.state.total_resources[marker] = dask_worker.state.available_resources[marker] = 1


def _on_scheduler(marker: str, addresses: list[str], dask_scheduler: Scheduler) -> None:
    for address in addresses:
        worker = dask_scheduler.workers[address]
        # Adding a resource forgets what running tasks hold of the others.
        used = dict(worker.used_resources)
        dask_scheduler.add_resources(address, {marker: 1})
        worker.used_resources.update(used)
