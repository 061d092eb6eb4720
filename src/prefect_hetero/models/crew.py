"""The workers that hold a matrix or train on it, and their cards."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from prefect_hetero.clusters.cards import Card, visible_cards
from prefect_hetero.clusters.scaling.requests import fill_pool
from prefect_hetero.clusters.stand_in import stand_in
from prefect_hetero.errors import HeteroError, PlacementError
from prefect_hetero.placement.admission import Lease
from prefect_hetero.placement.pools import GPU_MARKER, WorkerInfo, explain_no_worker
from prefect_hetero.placement.scheduler import Coordinator
from prefect_hetero.placement.scope import Scope
from prefect_hetero.placement.telling import tell

Crew = dict[str, tuple[WorkerInfo, Card | None]]

_POLL_SECONDS = 0.1


def wait_for_pool(scope: Scope, what: str, least: int = 1) -> list[WorkerInfo]:
    """Return the workers of the task's pool, once there are enough."""
    fill_pool(scope)
    patience = scope.ask(Coordinator.patience)
    deadline = time.monotonic() + patience
    while len(workers := scope.workers(scope.label.pool)) < least:
        if time.monotonic() >= deadline:
            what += f", which runs on no fewer than {least} workers," * (least > 1)
            address = scheduler_address(scope)
            found = scope.workers()
            raise PlacementError(
                explain_no_worker(what, scope.label.pool, found, address, patience)
            )
        pause(scope)
    return workers


def muster(scope: Scope, workers: Sequence[WorkerInfo]) -> Crew:
    """Find the workers' cards. All must have one, or none."""
    if GPU_MARKER not in scope.label.pool:
        return {worker.address: (worker, None) for worker in workers}
    cards = scope.client.run(visible_cards, workers=[worker.address for worker in workers])
    crew = {w.address: (w, next(iter(cards[w.address]), None)) for w in workers}
    without = [worker.name for worker, card in crew.values() if card is None]
    for name in without:
        stand_in(scope, name)
    if 0 < len(without) < len(crew):
        raise HeteroError(
            f"The GPU worker {without[0]} has no card, but others have, and XGBoost cannot train "
            "on both kinds at once. Repair or stop that worker."
        )
    return crew


@contextmanager
def leased(
    scope: Scope, most: int | None, least: int, prefer: Sequence[str]
) -> Iterator[list[WorkerInfo]]:
    """Have workers of the task's pool to ourselves: all at once, in order of asking."""
    name = uuid.uuid4().hex
    request = Lease(scope.label.run, scope.lineage, scope.label.pool, most, tuple(prefer))
    try:
        wait_for_pool(scope, "Training", least)
        if not (granted := scope.ask(Coordinator.lease, name, request)):
            tell("Training is waiting for GPU workers that other tasks are using.")
        while not granted:
            pause(scope)
            wait_for_pool(scope, "Training", least)
            granted = scope.ask(Coordinator.lease, name, request)
        yield [worker for worker in scope.workers(scope.label.pool) if worker.address in granted]
    finally:
        with suppress(HeteroError):
            scope.ask(Coordinator.end_lease, name)


def scheduler_address(scope: Scope) -> str:
    return str(getattr(scope.client.scheduler, "address", ""))


def pause(scope: Scope, seconds: float = _POLL_SECONDS) -> None:
    scope.cancelled.wait(seconds)
    scope.check_cancelled()
