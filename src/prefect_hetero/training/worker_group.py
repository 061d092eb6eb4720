"""The workers that hold a matrix or train on it, and their cards."""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil
from distributed import Worker, get_worker

from prefect_hetero.clusters.adaptive.requests import fill_pool
from prefect_hetero.clusters.gpus import GPUInfo, current_gpu_now, fall_back_to_cpu, usable_gpu
from prefect_hetero.clusters.versions import run_on_workers
from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.errors import HeteroError, PlacementError
from prefect_hetero.placement.admission import Lease
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pools import GPU_MARKER, WorkerInfo, explain_no_worker
from prefect_hetero.placement.scheduler import PlacementPlugin

Crew = dict[str, tuple[WorkerInfo, GPUInfo | None]]

_POLL_SECONDS = 0.1


def wait_for_pool(context: PlacementContext, what: str, least: int = 1) -> list[WorkerInfo]:
    """Return the workers of the task's pool, once there are enough."""
    fill_pool(context)
    patience = context.ask(PlacementPlugin.patience)
    deadline = time.monotonic() + patience
    while len(workers := context.workers(context.annotation.pool)) < least:
        if time.monotonic() >= deadline:
            what += f", which runs on no fewer than {least} workers," * (least > 1)
            address = scheduler_address(context)
            found = context.workers()
            raise PlacementError(
                explain_no_worker(what, context.annotation.pool, found, address, patience)
            )
        pause(context)
    return workers


def muster(context: PlacementContext, workers: Sequence[WorkerInfo]) -> Crew:
    """Find the workers' cards. All must have one, or none."""
    if GPU_MARKER not in context.annotation.pool:
        return {worker.address: (worker, None) for worker in workers}
    cards = _ask_for_cards(context, workers)
    # One that has just died is taken to be like the others. What follows will notice its loss.
    usual = next((card and replace(card, uuid="") for card in cards.values()), None)
    crew = {worker.address: (worker, cards.get(worker.address, usual)) for worker in workers}
    without = [crew[address][0].name for address, card in cards.items() if card is None]
    for name in without:
        fall_back_to_cpu(context, name)
    if 0 < len(without) < len(cards):
        raise HeteroError(
            f"The GPU worker {without[0]} has no card, but others have, and XGBoost cannot train "
            "on both kinds at once. Repair or stop that worker."
        )
    return crew


def _ask_for_cards(
    context: PlacementContext, workers: Sequence[WorkerInfo]
) -> dict[str, GPUInfo | None]:
    silence = context.ask(PlacementPlugin.silence)
    deadline, cards = time.monotonic() + silence, {}
    unheard = [worker.address for worker in workers]
    while True:
        for address, found in run_on_workers(context.client, _own_card, workers=unheard).items():
            if isinstance(found, HeteroError):
                raise found
            cards[address] = found
        silent = [w for w in context.workers() if w.address in unheard and w.address not in cards]
        if not (unheard := [worker.address for worker in silent]):
            return cards
        if time.monotonic() > deadline:
            raise HeteroError(
                f"The GPU worker {silent[0].name} has been silent for over {silence:g} s. "
                "Restart it; if it is only busy in code that holds the GIL, raise silence_seconds."
            )
        pause(context)


def _own_card(dask_worker: Worker) -> GPUInfo | HeteroError | None:
    try:
        if not usable_gpu():
            return None
        # NCCL would choose an interface by itself, whatever the worker was told to listen on.
        for interface, addresses in psutil.net_if_addrs().items():
            if dask_worker.ip in [each.address for each in addresses]:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        return current_gpu_now()
    except HeteroError as error:
        return HeteroError(f"The GPU worker {dask_worker.name} cannot use its GPU. {error}")


def check_one_gpu_each(crew: Crew) -> None:
    """NCCL refuses two ranks on one GPU, and says only that it was used wrongly."""
    owners: dict[str, str] = {}
    for worker, gpu in crew.values():
        if gpu and gpu.uuid and owners.setdefault(gpu.uuid, worker.name) != worker.name:
            raise HeteroError(
                f"Each GPU worker needs a GPU of its own to train, but {owners[gpu.uuid]} and "
                f"{worker.name} both use {gpu.uuid}. Stop one, or start each with its own "
                "CUDA_VISIBLE_DEVICES."
            )


@contextmanager
def leased(
    context: PlacementContext, most: int | None, least: int, prefer: Sequence[str]
) -> Iterator[list[WorkerInfo]]:
    """Have workers of the task's pool to ourselves: all at once, in order of asking."""
    name = uuid.uuid4().hex
    request = Lease(
        context.annotation.run, context.lineage, context.annotation.pool, most, tuple(prefer)
    )
    try:
        wait_for_pool(context, "Training", least)
        if not (granted := context.ask(PlacementPlugin.lease, name, request)):
            log_notice("Training is waiting for GPU workers that other tasks are using.")
        while not granted:
            pause(context)
            wait_for_pool(context, "Training", least)
            granted = context.ask(PlacementPlugin.lease, name, request)
        yield [
            worker
            for worker in context.workers(context.annotation.pool)
            if worker.address in granted
        ]
    finally:
        with suppress(HeteroError):
            context.ask(PlacementPlugin.end_lease, name)


def own_worker(context: PlacementContext) -> list[str]:
    """Return the address of the worker that runs this task. In the flow's process there is none."""
    return [] if context.flow_client else [get_worker().contact_address or get_worker().address]


def scheduler_address(context: PlacementContext) -> str:
    return str(getattr(context.client.scheduler, "address", ""))


def pause(context: PlacementContext, seconds: float = _POLL_SECONDS) -> None:
    context.cancelled.wait(seconds)
    context.check_cancelled()
