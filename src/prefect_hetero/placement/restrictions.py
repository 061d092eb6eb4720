"""How placement annotations become restrictions on the scheduler's tasks.

Dask documents the attributes of `TaskState`, but not that a plugin may change them.
"""

import pickle
import time
from collections.abc import Iterable
from dataclasses import replace

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState

from prefect_hetero._compat.handover import annotation_handed_over
from prefect_hetero.errors import PlacementError
from prefect_hetero.placement.annotation import (
    APPLIED,
    NESTED_PRIORITY,
    SENT,
    PlacementAnnotation,
    borrow,
)
from prefect_hetero.placement.policy import RunPolicy
from prefect_hetero.placement.pools import Resources, WorkerInfo, fits

# A task restricted to this worker, which does not exist, waits on the scheduler for admission.
GATE = "waiting-for-resources"
_MOVABLE = "hetero-movable"


def annotation_of(ts: TaskState) -> PlacementAnnotation | None:
    annotation = ts.annotations.get(APPLIED) if ts.annotations else None
    return PlacementAnnotation.from_dict(annotation) if annotation else None


def take_annotations(tasks: Iterable[TaskState]) -> dict[TaskState, PlacementAnnotation]:
    """Return each new task's annotation: the sender's, or that of a handover downstream of it."""
    annotations = {
        ts: PlacementAnnotation.from_dict(ts.annotations.pop(SENT))
        for ts in tasks
        if ts.annotations and SENT in ts.annotations
    }
    handed_over: set[TaskState] = set()
    ends = {
        ts: annotation for ts in annotations if (annotation := annotation_handed_over(ts.run_spec))
    }
    for end, producer in ends.items():
        annotation = replace(producer, run=annotations[end].run, held=annotations[end].held)
        upstream = list(end.dependencies)
        while upstream:
            ts = upstream.pop()
            if ts in annotations and ts not in handed_over:
                handed_over.add(ts)
                annotations[ts] = annotation
                if ts not in ends:
                    upstream.extend(ts.dependencies)
    return annotations


def confine(
    scheduler: Scheduler, ts: TaskState, annotation: PlacementAnnotation, run: RunPolicy
) -> None:
    """Restrict a new task to its annotation's pool, unless the user placed it by hand."""
    assert ts.annotations is not None
    ts.annotations[APPLIED] = annotation.to_dict()
    pool = run.resolve(annotation.pool)
    if ts.resource_restrictions:
        ts.resource_restrictions = dict(
            run.resolve(borrow(ts.resource_restrictions, annotation.held))
        )
    elif not ts.host_restrictions and all(
        address in scheduler.workers and fits(pool, scheduler.workers[address].resources)
        for address in ts.worker_restrictions or ()
    ):
        ts.resource_restrictions = dict(pool)
        if ts.loose_restrictions:
            # Dask would take "other workers" to mean those of any pool.
            ts.loose_restrictions, ts.annotations[_MOVABLE] = False, True
    if ts.priority and not holds_resources(ts):
        boost = 1 if ts.key == annotation.task and not annotation.held else NESTED_PRIORITY
        ts.priority = (ts.priority[0] - boost, *ts.priority[1:])


def holds_resources(ts: TaskState) -> bool:
    return any((ts.resource_restrictions or {}).values())


def is_gated(ts: TaskState) -> bool:
    return ts.worker_restrictions == {GATE}


def loosen(scheduler: Scheduler, ts: TaskState) -> bool:
    """Let a task that allows other workers go to the rest of its pool, once its own are gone."""
    movable = bool(ts.annotations and ts.annotations.get(_MOVABLE))
    if movable and ts.worker_restrictions and ts.worker_restrictions.isdisjoint(scheduler.workers):
        ts.worker_restrictions = None
        return True
    return False


def members(scheduler: Scheduler, pool: Resources) -> list[WorkerInfo]:
    workers = [
        WorkerInfo(ws.address, str(ws.name), ws.nthreads, ws.memory_limit or 0, dict(ws.resources))
        for ws in scheduler.workers.values()
        if fits(pool, ws.resources) and ws.status != Status.closing_gracefully
    ]
    return sorted(workers, key=lambda worker: (len(worker.name), worker.name))


def is_shuffle_barrier(ts: TaskState) -> bool:
    return isinstance(ts.key, str) and ts.key.startswith("shuffle-barrier-")


def pin_shuffle(scheduler: Scheduler, barrier: TaskState) -> None:
    """A P2P shuffle spreads its output over the workers named on its barrier, or else over all."""
    pool = members(scheduler, barrier.resource_restrictions or {})
    barrier.worker_restrictions = {worker.address for worker in pool} or None


def start(scheduler: Scheduler, ts: TaskState) -> None:
    """Try again to find a worker for a task that had none."""
    scheduler.transitions({ts.key: "processing"}, stimulus_id=f"hetero-start-{time.time()}")


def refuse(scheduler: Scheduler, ts: TaskState, message: str) -> None:
    """Fail a task that has no worker, and all that depends on it."""
    stimulus = f"hetero-refuse-{time.time()}"
    error = pickle.dumps(PlacementError(message))
    follow_up = scheduler.transition(ts.key, "erred", stimulus, exception=error, cause=ts.key)
    scheduler.transitions(follow_up, stimulus_id=stimulus)
